"""From the network's raw outputs to numbers that mean the same for every prefix."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn import functional

_FIT_SLACK = 1.5
"""How far below that of a typical logged reply a fit logit may be before it costs much."""


class Details(dict[str, Any]):
    """What the model makes of one candidate. It is a plain dict, whose keys are attributes too."""

    score: float
    """What candidates are ranked by. It compares the candidates of one prefix, and has no unit."""
    advantage: float
    """How much the reply is expected to change the outcome, in outcome units. 0 if the logs showed nothing."""
    fit: float
    """From 0 to 1. Above 0.5, it is more like what the logs say here than what they say in similar dialogues."""
    uncertainty: float
    """From 0 to 1. Near 0.1 for text like the logs', and above 0.5 for text that is unlike them."""
    labels: dict[str, dict[str, float]]
    """Only for a model with label heads: the chance of each class of each label."""
    vetoed: bool
    """Only for such a model: whether a label rules the candidate out."""

    FIELDS = ("score", "advantage", "fit", "uncertainty")

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Calibration(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    fit_slope: float
    fit_intercept: float
    typical_fit: float
    """The median calibrated logit of logged replies. It is high where the logs always say the same thing."""
    trust: float
    """How much of the predicted advantage held up on held-out dialogues."""
    advantage_mean: float
    advantage_scale: float
    novelty_mean: float
    novelty_deviation: float

    def apply(self, fit: Tensor, advantage: Tensor, novelty: Tensor) -> Tensor:
        """The fields of `Details`, stacked on a new last axis."""
        logit, advantage = self.fit_slope * fit + self.fit_intercept, self.trust * advantage
        # The advantage was only ever shown logged replies, so its praise for a reply that is out of place is
        # discounted. A good fit earns next to nothing, as it would copy the logs' bad habits; a poor one costs.
        in_place = functional.logsigmoid(logit - self.typical_fit + _FIT_SLACK)
        score = torch.minimum(advantage, advantage * in_place.exp()) + in_place
        uncertainty = torch.sigmoid((novelty - self.novelty_mean) / self.novelty_deviation - 2)
        return torch.stack(
            [score, self.advantage_mean + self.advantage_scale * advantage, logit.sigmoid(), uncertainty], -1
        )

"""The score's formula: from a network's raw outputs to numbers that mean the same for every prefix."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn import functional

VETO_COST = 1000
"""A veto takes this off a score. No two other scores differ by as much."""
_FIT_SLACK = 1.5
"""A fit logit may be this far below that of a typical logged reply before it costs much."""


def score(relative_fit: Tensor, advantage: Tensor) -> Tensor:
    """Combine the fit logit, less that of a typical logged reply, with the trusted advantage.

    The advantage was only ever shown logged replies, so its praise for a reply that is out of place is discounted.
    A good fit earns next to nothing, as it would copy the logs' bad habits, but a poor one costs.
    """
    log_in_place = functional.logsigmoid(relative_fit + _FIT_SLACK)
    return torch.minimum(advantage, advantage * log_in_place.exp()) + log_in_place


class Calibration(BaseModel):
    """These numbers are fitted on held-out dialogues by `Validation.calibrate`, and saved with the model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    fit_slope: float
    fit_intercept: float
    typical_fit: float
    """This is the median calibrated logit of logged replies. It is high where the logs always say the same thing."""
    trust: float
    """This much of the predicted advantage held up on held-out dialogues."""
    advantage_mean: float
    advantage_scale: float
    novelty_mean: float
    novelty_deviation: float

    def apply(self, fit: Tensor, advantage: Tensor, novelty: Tensor) -> Tensor:
        """Return `Details.FIELDS`, stacked on a new last axis."""
        fit_logit = self.fit_slope * fit + self.fit_intercept
        trusted = self.trust * advantage
        fields = {
            "score": score(fit_logit - self.typical_fit, trusted),
            "advantage": self.advantage_mean + self.advantage_scale * trusted,
            "fit": fit_logit.sigmoid(),
            "uncertainty": torch.sigmoid((novelty - self.novelty_mean) / self.novelty_deviation - 2),
        }
        return torch.stack([fields[name] for name in Details.FIELDS], -1)


class Details(dict[str, Any]):
    """This is what the model makes of one candidate: a plain dict, whose keys are attributes too."""

    score: float
    """Candidates are ranked by this. It compares the candidates of one prefix, and has no unit."""
    advantage: float
    """The reply is expected to change the outcome by this, in outcome units. It is 0 if the logs showed nothing."""
    fit: float
    """Above 0.5, the reply is more like what the logs say here than what they say in similar dialogues."""
    uncertainty: float
    """This is near 0.1 for text like the logs', and from 0.5 to 1 for text that is unlike them."""
    labels: dict[str, dict[str, float]]
    """A model with label heads gives the chance of each class of each label."""
    vetoed: bool
    """Such a model also says whether a label rules the candidate out."""

    FIELDS = ("score", "advantage", "fit", "uncertainty")

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

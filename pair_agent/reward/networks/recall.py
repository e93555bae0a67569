"""Each candidate searches the prefix: has it been answered already, or said already?

A recurrent state is slow to learn all that a dialogue has settled. A search needs only to match two messages.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pair_agent.reward.batch import Batch, History, on

_HEADS, _HEAD_SIZE = 4, 32
"""A reply may ask for several things, and a message may give several."""
_SHARPNESS = (4.0, 16.0)
"""How fast likeness falls with the cosine: one for paraphrases, and one for near copies."""
RECALLS = _HEADS + 2 * len(_SHARPNESS)


class Recall(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.question, self.answer = nn.Linear(width, _HEADS * _HEAD_SIZE), nn.Linear(width, _HEADS * _HEAD_SIZE)

    def forward(self, batch: Batch, history: History, actions: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """What each search found, (RECALLS, A, P); and logits for "this answers that", (messages heard, A).

        `actions` is (A, width), and `directions` has a row for each text of the table.
        """
        heard, spoken = np.flatnonzero(batch.heard), np.flatnonzero(batch.spoken)
        device, offered = actions.device, directions[on(actions.device, batch.candidates)]
        sharpness = on(device, np.array(_SHARPNESS, np.float32))[:, None, None]

        def found(positions: np.ndarray, evidence: Tensor) -> Tensor:
            held = (positions[:, None] >= batch.starts[batch.dialogues]) & (positions[:, None] < batch.ends)
            return (evidence @ on(device, held).float()).log1p()

        def likeness(positions: np.ndarray) -> Tensor:
            cosines = offered @ history.directions.index_select(0, on(device, positions)).T
            return found(positions, 2 * ((cosines - 1) * sharpness).exp())

        questions, keys = self.question(actions), self.answer(history.states.index_select(0, on(device, heard)))
        answers = torch.einsum("ahd,mhd->ham", *(x.unflatten(1, (_HEADS, _HEAD_SIZE)) for x in (questions, keys))) / 4
        recalls = [found(heard, functional.softplus(answers - 1)), likeness(heard), likeness(spoken)]
        return torch.cat(recalls), answers.logsumexp(0).T

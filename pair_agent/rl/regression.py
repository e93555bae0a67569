"""Notice that earlier tasks have got worse, and undo it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from pair_agent.rl.ewc import EWC

Verdict = Literal["passed", "rolled back", "strengthened", "accepted"]


class Stateful(Protocol):
    """This is a module, an optimiser, or an adapter round the part of a large model that is being trained."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def relative_drop(before: float, after: float) -> float:
    """Return the share of a score that was lost; 0 if none was, or if there was nothing to lose."""
    return max(before - after, 0) / abs(before) if before else 0.0


class RegressionGuard:
    """This compares each earlier task's score, higher being better, with the best that it has had.

    After a drop of over `tolerance`, it restores `parts` to the last check that passed, if `roll_back`, and makes
    `ewc`, if given, four times as strong. It cannot loop: it steps in at most `retries` times for each new task,
    and then accepts the drop, and measures later ones from there. Tasks that never reached `floor` are not guarded.
    """

    def __init__(
        self,
        parts: Sequence[Stateful],
        ewc: EWC | None = None,
        *,
        tolerance: float = 0.15,
        retries: int = 3,
        roll_back: bool = True,
        floor: float = float("-inf"),
    ) -> None:
        self.parts = parts
        self.ewc = ewc
        self.tolerance = tolerance
        self.retries = retries
        self.roll_back = roll_back
        self.floor = floor
        self.best: dict[str, float] = {}
        self.used = 0
        self.snapshot: list[dict[str, Any]] = []

    def remember(self, task: str, score: float) -> None:
        """Guard a task from now on. The present weights, which earned `score`, become the ones to roll back to."""
        if task not in self.best:
            self.used = 0
        self._keep({task: score})

    def dropped(self, scores: Mapping[str, float]) -> list[str]:
        """Return the guarded tasks among `scores` that have lost more than the tolerance."""
        guarded = [task for task, best in self.best.items() if task in scores and best >= self.floor]
        return [task for task in guarded if relative_drop(self.best[task], scores[task]) > self.tolerance + 1e-9]

    def check(self, scores: Mapping[str, float]) -> Verdict:
        """Judge the present weights by their scores on remembered tasks, and act on the verdict."""
        scores = {task: score for task, score in scores.items() if task in self.best}
        dropped = self.dropped(scores)
        if not dropped:
            self._keep(scores)
            return "passed"
        if self.used >= self.retries or not (self.roll_back or self.ewc):
            self.best.update({task: scores[task] for task in dropped})
            self._keep(scores)
            return "accepted"
        self.used += 1
        if self.ewc:
            self.ewc.strength *= 4
        if not self.roll_back:
            return "strengthened"
        for part, state in zip(self.parts, self.snapshot, strict=True):
            part.load_state_dict(copy.deepcopy(state))  # an optimiser would otherwise adopt the snapshot's tensors
        return "rolled back"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "used": self.used, "snapshot": self.snapshot}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _keep(self, scores: Mapping[str, float]) -> None:
        self.best.update({task: max(score, self.best.get(task, score)) for task, score in scores.items()})
        if self.roll_back:
            self.snapshot = [copy.deepcopy(part.state_dict()) for part in self.parts]

"""V(prefix) and Q(prefix, action), cross-fitted, so that no dialogue is judged by a model that saw its outcome.

Both are ridge regressions on running sums of message vectors. Logs give one noisy label for a whole dialogue, which
a linear model uses better than a network does; and one pass gathers the sums that all folds need.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from pair_agent.dialogue import ROLES
from pair_agent.progress import progress
from pair_agent.reward.encoded import Encoded, Floats
from pair_agent.reward.texts import Index, spans

FOLDS = 5
_COMPONENTS = 64
_CROSSED = 20
"""Components of the history that Q multiplies with those of the action."""
_SLOW, _FAST = 0.98, 0.4
"""How much of a running sum is left after each message."""
_PENALTIES = np.logspace(1, 7, 13)
_CHUNK_ACTIONS = 4096


class Features:
    """Describes prefixes by the principal components of their messages. It knows no outcome."""

    def __init__(self, encoded: Encoded, rng: np.random.Generator) -> None:
        self.encoded, self.turns = encoded, encoded.turns
        sample = encoded.table.vectors[encoded.training_rows(20_000, rng)].astype(np.float32)
        self._mean = sample.mean(0)
        variances, axes = np.linalg.eigh((sample - self._mean).T @ (sample - self._mean) / len(sample))
        variances, axes = variances[::-1][:_COMPONENTS].clip(0), axes[:, ::-1][:, :_COMPONENTS]
        self._axes = axes / np.sqrt(variances.mean() + 1e-12)  # not whitened: the main axes deserve less shrinking

    def chunks(self, dialogues: Index, with_action: bool) -> Iterator[tuple[Index, NDArray[np.float32]]]:
        """The actions of whole dialogues, and their features: (actions, features). The first feature is 1."""
        counts = np.diff(self.turns.action_starts)[dialogues]
        for chunk in np.split(dialogues, np.flatnonzero(np.diff(np.cumsum(counts) // _CHUNK_ACTIONS)) + 1):
            if len(chunk):
                rows = [self._of(dialogue, with_action) for dialogue in chunk]
                yield spans(self.turns.action_starts, chunk)[0], np.concatenate(rows, dtype=np.float32)

    def _of(self, dialogue: int, with_action: bool) -> Floats:
        turns = self.turns
        start, end = turns.starts[dialogue : dialogue + 2]
        actions = turns.actions[slice(*turns.action_starts[dialogue : dialogue + 2])] - start
        roles = turns.roles[start:end, None]
        texts = (self.encoded.table.vectors[self.encoded.rows[start:end]] - self._mean) @ self._axes
        texts = np.hstack([np.full((end - start, 1), 3.0), texts])
        agent, user = roles == ROLES.index("agent"), roles == ROLES.index("user")
        sides = np.hstack([texts * ~agent, texts * agent])
        # The leading zero delays each sum by a message: a prefix does not hold its action.
        slow, fast = (lfilter([0, 1], [1, -rate], sides, axis=0)[actions] for rate in (_SLOW, _FAST))
        opening = texts[user.argmax()] * (actions[:, None] > user.argmax()) * user.any()
        blocks = [np.ones((len(actions), 1)), slow, fast, opening]
        if with_action:
            history, action = slow[:, :_CROSSED], texts[actions]
            crossed = history[:, :, None] * action[:, None, :_CROSSED] / 3
            blocks += [action, crossed.reshape(len(actions), -1)]
        return np.hstack(blocks)


@dataclass
class _Sums:
    """Over one fold, with x the features of a step and x' those of the next."""

    squares: Floats
    """x x^T"""
    returns: Floats
    """x * return"""
    system: Floats
    target: Floats
    """The fold's share of the equations `system @ weights = target`."""


def cross_fit(features: Features, rewards: Floats, returns: Floats, gamma: float, q: bool = False) -> Floats:
    """For each action, V of its prefix, or with `q`, Q of both. Actions whose `returns` are NaN get NaN.

    V is regressed on returns. Q is the fixed point of fitted Q evaluation, Q <- reward + gamma * Q(next), which
    for a linear model is one system of equations.
    """
    turns = features.turns
    labelled = np.isfinite(returns[turns.action_starts[:-1]])
    folds = np.where(turns.logs.splits == "train", (turns.logs.clusters % FOLDS).astype(int), FOLDS)
    members = [np.flatnonzero(labelled & (folds == fold)) for fold in range(FOLDS + 1)]
    values = np.full(len(returns), np.nan)
    with progress("Fitting Q" if q else "Fitting V(prefix)", 2 * FOLDS + 1) as advance:
        sums = {}
        for fold in range(FOLDS):
            if len(members[fold]):
                sums[fold] = _gather(features, members[fold], rewards, returns, gamma, q)
            advance()
        for fold, dialogues in enumerate(members):
            others = [total for other, total in sums.items() if other != fold]
            seen = returns[np.isin(turns.dialogue_of, np.flatnonzero(labelled & (folds != fold) & (folds < FOLDS)))]
            weights = _solve(others, _best_penalty(others)) if others else None
            for actions, x in features.chunks(dialogues, q):
                values[actions] = 0 if weights is None else (x @ weights).clip(seen.min(), seen.max())
            advance()
    return values


def _gather(features: Features, dialogues: Index, rewards: Floats, returns: Floats, gamma: float, q: bool) -> _Sums:
    totals: list[Floats] = []
    for actions, x in features.chunks(dialogues, q):
        squares, moments = (x.T @ x).astype(float), x.T @ returns[actions]
        parts = [squares, moments, squares, moments]
        if q:
            goes_on = np.diff(features.turns.dialogue_of[actions]) == 0
            parts[2:] = squares - gamma * (x[:-1][goes_on].T @ x[1:][goes_on]), x.T @ rewards[actions]
        totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
    return _Sums(*totals)


def _solve(folds: list[_Sums], penalty: float) -> Floats:
    system = np.sum([fold.system for fold in folds], axis=0)
    ridge = np.full(len(system), penalty)
    ridge[0] = 0
    return np.linalg.solve(system + np.diag(ridge), np.sum([fold.target for fold in folds], axis=0))


def _best_penalty(folds: list[_Sums]) -> float:
    """By an inner cross-validation, as even this choice must not see the outcomes of the fold to be judged."""
    if len(folds) < 2:
        return _PENALTIES[-1]
    errors = np.zeros(len(_PENALTIES))
    for held_out, *rest in (folds[turn:] + folds[:turn] for turn in range(len(folds))):
        for index, penalty in enumerate(_PENALTIES):
            weights = _solve(rest, penalty)
            errors[index] += weights @ held_out.squares @ weights - 2 * weights @ held_out.returns
    return _PENALTIES[errors.argmin()]

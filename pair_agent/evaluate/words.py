"""Ridge regression on words and word pairs. It is the prefix-blind reward model, and what V(prefix) knows of names."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import lsqr

from pair_agent.reward.text import SHAPE_BITS, Floats, Grams, Index

_COLUMNS = 1 << 16
_PENALTIES = (3000, 300, 30, 3, 0.3)


def word_matrix(grams: Grams, offsets: Index) -> csr_array:
    """(texts, columns), with rows of length 1."""
    counts = np.diff(offsets)
    values = np.repeat(counts.clip(1) ** -0.5, counts)
    return csr_array((values, (grams >> SHAPE_BITS) % _COLUMNS, offsets), shape=(len(counts), _COLUMNS))


class WordModel(NamedTuple):
    weights: Floats
    intercept: float

    @classmethod
    def fit(cls, x: csr_array, y: Floats, penalty: float) -> "WordModel":
        """Rows whose `y` is NaN are passed over."""
        if not (known := np.isfinite(y)).any():
            return cls(np.zeros(_COLUMNS), 0.0)
        mean = y[known].mean()
        return cls(lsqr(x[known], y[known] - mean, penalty**0.5, atol=1e-3, btol=1e-3, iter_lim=60)[0], mean)

    def predict(self, x: csr_array) -> Floats:
        return x @ self.weights + self.intercept


def cross_fit_words(x: csr_array, y: Floats, folds: Index) -> tuple[Floats, float]:
    """Each row as predicted from the other folds, and the penalty: it is lowered for as long as that helps."""
    best, best_error = (np.zeros(len(y)), float(_PENALTIES[0])), np.inf
    for penalty in _PENALTIES:
        predictions = np.zeros(len(y))
        for fold in np.unique(folds):
            own = folds == fold
            predictions[own] = WordModel.fit(x, np.where(own, np.nan, y), penalty).predict(x[own])
        if (error := np.nansum((predictions - y) ** 2)) >= best_error:
            break
        best, best_error = (predictions, penalty), error
    return best

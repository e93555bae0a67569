"""Logistic regression on hashed features, for the parts of PAIR that are linear."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit

from pair_agent.reward.text import Floats, Index, offsets_of, segment_ids


class LinearModel(NamedTuple):
    """The model has a weight for each known hash and each output. Other hashes count for nothing."""

    hashes: Index  # (features,) sorted
    weights: Floats  # (features, outputs)

    def __call__(self, rows: Sequence[Index]) -> Floats:
        """Return the logits, (rows, outputs), of rows of distinct hashes."""
        return design_matrix(rows, self.hashes) @ self.weights


def design_matrix(rows: Sequence[Index], hashes: Index) -> csr_array:
    """Mark which of the sorted `hashes` each row has: (rows, hashes)."""
    given = np.concatenate([np.empty(0, np.int64), *rows])
    columns = np.searchsorted(hashes, given)
    known = columns < len(hashes)
    known[known] = hashes[columns[known]] == given[known]
    row_of = segment_ids(offsets_of([len(row) for row in rows]))
    return csr_array((np.ones(known.sum()), (row_of[known], columns[known])), shape=(len(rows), len(hashes)))


def fit_logistic(features: csr_array, labels: Floats, penalty: float, prior: Floats | None = None) -> Floats:
    """Return the weights that best predict labels from 0 to 1. The L2 `penalty` pulls them to `prior`, or to zero."""
    centre = np.zeros(features.shape[1]) if prior is None else prior

    def loss(weights: Floats) -> tuple[float, Floats]:
        logits, shift = features @ weights, weights - centre
        value = np.logaddexp(0, logits).sum() - labels @ logits + penalty / 2 * shift @ shift
        return value, (expit(logits) - labels) @ features + penalty * shift

    return minimize(loss, centre, jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-6}).x

"""Early stopping's measures, without the cost of scikit-learn's input checks in every epoch."""

import numpy as np

from bpfast.arrays import Array


def accuracy(truth: Array, predicted: Array, weights: Array | None) -> float:
    """The share of rows that are wholly right."""
    right = truth == predicted
    right = right if right.ndim == 1 else right.all(axis=1)
    if weights is None:
        return np.count_nonzero(right) / len(right)
    return float(weights[right].sum() / weights.sum())


class RSquared:
    """R² against fixed targets, averaged over outputs, with `sklearn.metrics.r2_score`'s rules."""

    def __init__(self, truth: Array, weights: Array | None) -> None:
        self._truth = truth.astype(np.float64)
        self._weights = np.ones(len(truth)) if weights is None else weights
        spread = self._squares(np.average(self._truth, axis=0, weights=weights))
        self._constant = spread == 0
        self._spread = np.where(self._constant, 1, spread)

    def _squares(self, predicted: Array) -> Array:
        miss = self._truth - predicted
        return np.einsum("r,rc,rc->c", self._weights, miss, miss)

    def __call__(self, predicted: Array) -> float:
        unexplained = self._squares(predicted) / self._spread
        np.copyto(unexplained, unexplained != 0, where=self._constant)
        return 1 - float(unexplained.sum()) / len(unexplained)

"""Early stopping's measures, without the cost of scikit-learn's input checks in every epoch."""

import numpy as np

from bpfast.data.arrays import Array


def accuracy(truth: Array, predicted: Array, weights: Array | None) -> float:
    """The share of rows that are wholly right."""
    right = truth == predicted
    right = right if right.ndim == 1 else right.all(axis=1)
    if weights is None:
        return np.count_nonzero(right) / len(right)
    return float(weights[right].sum() / weights.sum())


def r_squared(errors: Array, spreads: Array) -> float:
    """The mean over outputs, from sums of squares. A constant output scores 1 if met, else 0."""
    pairs = zip(errors.tolist(), spreads.tolist(), strict=True)
    return 1 - sum(error / spread if spread else error != 0 for error, spread in pairs) / len(
        errors
    )


class RSquared:
    """R² against fixed targets."""

    def __init__(self, truth: Array, weights: Array | None) -> None:
        self._truth = truth.astype(np.float64)
        self._weights = np.ones(len(truth)) if weights is None else weights
        self._spread = self._squares(np.average(self._truth, axis=0, weights=weights))

    def _squares(self, predicted: Array) -> Array:
        miss = self._truth - predicted
        return np.einsum("r,rc,rc->c", self._weights, miss, miss)

    def __call__(self, predicted: Array) -> float:
        return r_squared(self._squares(predicted), self._spread)

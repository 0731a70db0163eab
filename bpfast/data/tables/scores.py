"""What levels and words say about the target, where they are too many to have an input each.

Each is a linear model whose outputs become inputs. A training row gets the outputs of a model that
was fitted without it, so the network trusts them no more than new rows will bear out. The network's
width, and so the cost of a step, then does not grow with the table.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from bpfast.codec import records
from bpfast.data.arrays import Array

# Words are scored on this many folds, each of several of the levels' folds.
_WORD_FOLDS = 5
# Bounds on the rows' worth of the overall mean that is mixed into each level's.
_PRIOR_ROWS = (0.01, 100.0)
# The ridge penalty on texts of unit length, and where its solver stops.
_PENALTY, _ITERATIONS, _TOLERANCE = 0.3, 15, 0.001
# So many of the commonest words also have an input each, through which they can interact.
_FLAGGED_WORDS = 64


class Targets(NamedTuple):
    """What scores are fitted to, for each training row."""

    signals: Array  # columns of zero mean and unit variance
    weights: Array  # of mean 1
    folds: Array  # numbers from 0


def level_means(codes: Array, count: int, targets: Targets) -> tuple[Array, Array]:
    """Each level's shrunken mean signals and log count; and those of each row, without its fold.

    `codes` are below `count`, or -1. The table has a last row of zeros for -1.
    """
    signals, weights, folds = targets
    codes = codes % (count + 1)
    weights = np.where(codes < count, weights, 0)

    def totals(rows: Array | slice) -> Array:
        columns = (weights[rows], *(weights[rows] * signals[rows].T))
        return np.array([np.bincount(codes[rows], each, count + 1) for each in columns]).T

    whole = totals(slice(None))
    # The prior that the spread within levels and between them calls for.
    explained = (whole[:-1, 1:] ** 2 / whole[:-1, :1]).sum()
    total, rows = (weights * signals.T**2).sum(), np.count_nonzero(weights)
    noise = max(total - explained, 0) / weights.sum() * rows / max(1, rows - count)
    prior = np.clip(noise / max(total / weights.sum() - noise, 1e-9), *_PRIOR_ROWS)
    sizes = np.log1p(np.bincount(codes, codes < count, count + 1)) / 4

    def table(sums: Array) -> Array:
        means = sums[:, 1:] / (sums[:, :1] + prior)
        return np.column_stack([means, sizes]).astype(np.float32)

    held_out = np.empty((len(codes), signals.shape[1] + 1), np.float32)
    for fold in range(folds.max() + 1):
        chosen = np.flatnonzero(folds == fold)
        held_out[chosen] = table(whole - totals(chosen))[codes[chosen]]
    return table(whole), held_out


@dataclass
class Vocabulary(records.Record, kind="Vocabulary"):
    """The hashed words that recur, in rising order, and each one's row of `weights`.

    `flagged` are the places of those that have an input of their own.
    """

    _stored = records.required(
        dict.fromkeys(("hashes", "flagged"), records.array("i"))
        | {"weights": records.array("f", (2,))}
    )
    hashes: Array
    weights: Array
    flagged: Array

    @classmethod
    def fit(cls, words: Any, least: int, targets: Targets) -> tuple["Vocabulary | None", Array]:
        """From `words.hashed` for each row. Also gives the rows' inputs."""
        hashes, counts = np.unique(words.indices, return_counts=True)
        hashes, counts = hashes[counts >= least], counts[counts >= least]
        if not len(hashes):
            return None, np.empty((words.shape[0], 0))
        flagged = np.sort(np.argsort(-counts, kind="stable")[:_FLAGGED_WORDS])
        vocabulary = cls(hashes.astype(np.int64), np.empty((0, 0)), flagged)
        known = vocabulary._known(words)
        scores = np.zeros((words.shape[0], targets.signals.shape[1]), np.float32)
        total: Any = 0
        for fold in range(_WORD_FOLDS):
            chosen = np.flatnonzero(targets.folds % _WORD_FOLDS == fold)
            weights = _ridge(known, np.delete(np.arange(len(scores)), chosen), targets)
            scores[chosen], total = known[chosen] @ weights, total + weights
        vocabulary.weights = (total / _WORD_FOLDS).astype(np.float32)
        return vocabulary, np.hstack([scores, vocabulary._flags(known)])

    def _check_whole(self) -> None:
        count = len(self.hashes)
        within = ((self.flagged >= 0) & (self.flagged < count)).all()
        if not (0 < count == len(self.weights) and within and np.isfinite(self.weights).all()):
            raise ValueError("A column's words do not fit their weights.")

    @property
    def width(self) -> int:
        return self.weights.shape[1] + len(self.flagged)

    def inputs(self, words: Any) -> Array:
        known = self._known(words)
        return np.hstack([known @ self.weights, self._flags(known)])

    def _known(self, words: Any) -> Any:
        """A column for each word of the vocabulary, with each text scaled to unit length."""
        places = self.hashes.searchsorted(words.indices)
        known = self.hashes.take(places, mode="clip") == words.indices
        starts = np.concatenate([[0], np.cumsum(known)])[words.indptr]
        lengths = np.diff(starts)
        values = 1 / np.sqrt(np.repeat(lengths, lengths), dtype=np.float32)
        return csr_array((values, places[known], starts), (len(lengths), len(self.hashes)))

    def _flags(self, known: Any) -> Array:
        return known[:, self.flagged].toarray()


def _ridge(known: Any, rows: Array, targets: Targets) -> Array:
    """By conjugate gradients, for all signals at once.

    SciPy's solvers take one at a time, and their sums depend on the number of BLAS threads.
    """
    X, weights = known[rows], targets.weights[rows, None]
    residual = X.T @ (weights * targets.signals[rows])
    solution, direction = np.zeros_like(residual), residual
    size = first_size = (residual**2).sum(axis=0)
    for _ in range(_ITERATIONS):
        if (size <= _TOLERANCE**2 * first_size).all():
            break
        product = X.T @ (weights * (X @ direction)) + _PENALTY * direction
        step = size / np.maximum((direction * product).sum(axis=0), 1e-300)
        solution, residual = solution + step * direction, residual - step * product
        size, last_size = (residual**2).sum(axis=0), size
        direction = residual + size / np.maximum(last_size, 1e-300) * direction
    return solution

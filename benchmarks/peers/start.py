"""The starting weights and batches of the peers that bring none of their own."""

from itertools import pairwise

import numpy as np

from benchmarks.cases import Case


def weights(case: Case, dtype: np.dtype) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each layer's weights and biases, as the estimators draw them."""
    random, layers = np.random.RandomState(0), []
    for fan_in, fan_out in pairwise(case.sizes):
        bound = np.sqrt((2 if case.activation == "logistic" else 6) / (fan_in + fan_out))
        matrix = random.uniform(-bound, bound, (fan_in, fan_out))
        layers.append((matrix.astype(dtype), random.uniform(-bound, bound, fan_out).astype(dtype)))
    return layers


def batches(case: Case) -> np.ndarray:
    """The rows of every step, of shape (steps, batch). The peers are not timed on shuffling."""
    random = np.random.default_rng(0)
    orders = [random.permutation(case.rows) for _ in range(case.epochs)]
    return np.concatenate(orders).reshape(case.steps, case.batch)


def last_epoch(case: Case, losses: np.ndarray) -> float:
    return float(np.mean(losses[-case.rows // case.batch :]))

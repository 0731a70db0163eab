"""bpfast and scikit-learn, each timed over a whole `fit`."""

from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import best_of


def train_bpfast(case: Case, folder: Path | None, precision: str) -> tuple[float, float]:
    import bpfast

    _, X, y = case.load(folder, precision)
    return best_of(lambda: case.estimator(bpfast, precision=precision).fit(X, y).loss_)


def train_bpfast_densely(case: Case, folder: Path | None, precision: str) -> tuple[float, float]:
    """With no zeros skipped, so that every operation counted is one that was done."""
    from bpfast import engine

    engine.kernels(np.dtype(precision)).skip_zeros(False)
    return train_bpfast(case, folder, precision)


def train_sklearn(case: Case, folder: Path | None, precision: str) -> tuple[float, float]:
    from sklearn import neural_network

    _, X, y = case.load(folder, precision)
    return best_of(lambda: float(case.estimator(neural_network).fit(X, y).loss_), 2)

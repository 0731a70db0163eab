"""Online backpropagation and sparse autoencoders."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cases, datasets
from benchmarks.peers import with_fann, with_jax
from benchmarks.report import Table
from benchmarks.timing import at_its_best, best_of, isolated
from examples.edge_detectors import whitened_patches


def train_online(case: cases.Case, folder: Path | None, precision: str) -> tuple[float, float]:
    from bpfast import Network

    _, X, y = case.load(folder, precision)
    T = np.eye(case.sizes[-1], dtype=X.dtype)[y]
    return best_of(
        lambda: (
            Network(case.sizes, precision=precision, random_state=0)
            .train(X, T, epochs=case.epochs)
            .loss[-1]
        )
    )


def fit_autoencoder(X: np.ndarray, units: int, settings: dict[str, Any]) -> tuple[float, float]:
    from bpfast import SparseAutoencoder

    model = SparseAutoencoder(units, tol=0, random_state=0, **settings)
    return best_of(lambda: model.fit(X).loss_, 2)


def run(options: Namespace) -> Iterator[Table]:
    """Online SGD beside JAX and FANN, and autoencoders beside JAX under SciPy's L-BFGS."""
    table = Table("Online SGD in float32 (µs a row)")
    for case in cases.ONLINE:
        arguments = (case, options.data, "float32")
        ours, theirs = (
            isolated(train_online, *arguments),
            {"jax": at_its_best(with_jax.train, *arguments)},
        )
        if with_fann.LIBRARY:
            theirs["fann"] = isolated(with_fann.train, *arguments)
        table.add_race(case.name, ours, theirs, 1e6 / case.steps)
    yield table

    table = Table("A sparse autoencoder's fit on 10,000 rows in float64 (seconds)")
    digits = np.clip(datasets.load("mnist", options.data, 10_000, 784, 10)[1][0], 0, 1)
    for X, units, settings in (
        (
            whitened_patches(),
            25,
            {"sparsity_target": 0.01, "weight_decay": 1e-4, "max_iter": 400},
        ),
        (digits, 196, {"sparsity_target": 0.1, "weight_decay": 3e-3, "max_iter": 50}),
    ):
        theirs = {"jax": at_its_best(with_jax.autoencoder, X, units, settings, large=units > 100)}
        name = f"{X.shape[1]}-{units}-{X.shape[1]}, {settings['max_iter']} iterations"
        table.add_race(name, isolated(fit_autoencoder, X, units, settings), theirs, 1)
    yield table

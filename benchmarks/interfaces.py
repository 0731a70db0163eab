"""The estimators' other calls, each beside the fastest peer that does the same job."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks import datasets
from benchmarks.cases import Case
from benchmarks.report import Table
from benchmarks.timing import at_its_best, best_of, isolated, peak, per_call, reading

OURS, THEIRS = "bpfast", "sklearn.neural_network"


def sparse_rows(name: str, folder: Path | None) -> tuple[Any, np.ndarray]:
    if name == "sms" and folder is not None:
        texts, y = datasets.read_table(folder, "sms")
        return TfidfVectorizer().fit_transform(texts.iloc[:, 0].fillna("")), y
    rows, columns = (5574, 8713) if name == "sms" else (50_000, 100_000)
    X = scipy.sparse.random_array((rows, columns), density=50 / 100_000, format="csr", rng=0)
    return X, X @ np.random.default_rng(0).normal(size=columns) > 0


def fit(
    library: str, case: Case, folder: Path | None, settings: dict[str, Any]
) -> tuple[float, float]:
    sparse = case.data in ("sms", "sparse")
    X, y = sparse_rows(case.data, folder) if sparse else case.load(folder, "float64")[1:]
    model = case.estimator(import_module(library), **settings)
    seconds, _ = best_of(lambda: model.fit(X, y), 1 if case.data == "sparse" else 3)
    return seconds / model.n_iter_, model.loss_


def partial_fit(library: str, case: Case) -> tuple[float]:
    _, X, y = case._replace(rows=200).load(None, "float64")
    model = case.estimator(import_module(library), batch_size="auto")
    model.partial_fit(X, y, **({"classes": np.unique(y)} if case.sizes[-1] > 1 else {}))
    X, y = X[: case.batch], y[: case.batch]
    return (per_call(lambda: model.partial_fit(X, y)),)


def race(table: Table, name: str, scale: float, work: Callable[..., Any], *arguments: Any) -> None:
    theirs = {"sklearn": at_its_best(work, THEIRS, *arguments, large="100,000" in name)}
    table.add_race(name, isolated(work, OURS, *arguments), theirs, scale)


def add_floors(table: Table, arithmetic: float, size: int) -> None:
    """Give the last row its arithmetic at the peak, and its time to read `size` bytes, in µs."""
    table.rows[-1] |= {"arithmetic": 1e6 * arithmetic, "reading": 1e6 * isolated(reading, size)}


def drop_in(options: Namespace) -> Iterator[Table]:
    """Sparse, L-BFGS, small and early-stopping fits, and partial_fit, beside scikit-learn."""
    table, folder = Table("Fits in float64 (ms an iteration)"), options.data
    letter, wine = (
        Case((16, 100, 26), 200, 20_000, 30, "letter"),
        Case((11, 100, 1), 200, 4898, 100, "wine"),
    )
    digits = Case((64, 100, 10), 200, 1797, 100, "digits")
    lbfgs, early = {"solver": "lbfgs", "tol": 0}, {"early_stopping": True}
    for name, case, settings in (
        ("sparse, TF-IDF of sms", Case((0, 100, 2), 200, 0, 5, "sms"), {}),
        ("sparse, 50,000 × 100,000", Case((0, 100, 2), 200, 0, 1, "sparse"), {}),
        ("L-BFGS, letter", letter, lbfgs),
        ("L-BFGS, wine", wine, lbfgs),
        ("defaults, 150 rows", Case((4, 100, 3), 150, 150, 200, "iris"), {"n_iter_no_change": 10}),
        ("early stopping, letter", letter, early),
        ("early stopping, digits", digits, early),
        ("early stopping, wine", wine, early),
    ):
        race(table, name, 1e3, fit, case, folder, settings)
    for case in (letter, digits, wine):
        plain, watched = isolated(with_and_without_early_stopping, case, folder)
        table.notes.append(
            f"On {case.data}, an epoch with early stopping takes {watched / plain:.2f} of the "
            f"time of one without."
        )
    yield table

    table, most = Table("partial_fit in float64 (µs a call)"), isolated(peak, "float64")
    for sizes in ((16, 100, 26), (64, 100, 10), (11, 100, 1), (784, 100, 10)):
        for case in (Case(sizes, rows, rows, 1) for rows in (1, 32)):
            race(table, case.name, 1e6, partial_fit, case)
            # The model's weights, their copy in the workspace, and Adam's two moments.
            add_floors(table, case.operations / most, 4 * 8 * case.weights)
    yield table


def with_and_without_early_stopping(case: Case, folder: Path | None) -> tuple[float, float]:
    # In turns, so that a change in the machine's state reaches both.
    times = [
        [fit(OURS, case, folder, {"early_stopping": on})[0] for on in (False, True)]
        for _ in range(3)
    ]
    plain, watched = np.min(times, axis=0)
    return plain, watched

"""The remaining public calls, at a small and a large size."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks.cases import Case
from benchmarks.report import Table
from benchmarks.timing import isolated, per_call

Calls = dict[str, Callable[[], Any]]


def _bpfast(model: Any, X: np.ndarray, y: np.ndarray, path: Path) -> Calls:
    import bpfast

    bpfast.save(model, path)
    return {
        "load": partial(bpfast.load, path),
        "save": partial(bpfast.save, model, path),
    } | _estimator(model, X, y)


def _estimator(model: Any, X: np.ndarray, y: np.ndarray) -> Calls:
    return {
        "predict": partial(model.predict, X),
        "predict_log_proba": partial(model.predict_log_proba, X),
        "score": partial(model.score, X, y),
    }


def _sklearn(model: Any, X: np.ndarray, y: np.ndarray, path: Path) -> Calls:
    from sklearn import neural_network

    theirs = neural_network.MLPClassifier(model.hidden_layer_sizes)
    joblib.dump(theirs.partial_fit(X, y, classes=model.classes_), path)
    files = {"load": partial(joblib.load, path), "save": partial(joblib.dump, theirs, path)}
    return files | _estimator(theirs, X, y)


def measure(library: Callable[..., Calls], case: Case) -> dict[str, float]:
    import bpfast

    _, X, y = case.load(None, "float32")
    model = case.estimator(bpfast, batch_size=200).fit(X, y)
    with tempfile.TemporaryDirectory() as folder:
        calls = library(model, X[: case.batch], y[: case.batch], Path(folder, "model"))
        return {name: per_call(call, 0.03) for name, call in calls.items()}


def run(options: Namespace) -> Iterator[Table]:
    """Labels, scores and files beside scikit-learn and joblib."""
    table = Table("Other calls in float32 (µs a call)")
    for case in (Case((16, 100, 26), 32, 1000, 1), Case((200, 512, 256, 10), 5000, 5000, 1)):
        ours = isolated(measure, _bpfast, case)
        theirs = [isolated(measure, _sklearn, case, cores=cores) for cores in (None, 1)]
        for name, seconds in ours.items():
            best = min(each[name] for each in theirs)
            row = {"case": f"{name}, {case.name}", "bpfast": 1e6 * seconds, "sklearn": 1e6 * best}
            table.add(row | {"ratio": best / seconds})
    yield table

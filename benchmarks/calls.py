"""The remaining public calls, at a small and a large size."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone

from benchmarks.cases import Case
from benchmarks.report import Table
from benchmarks.timing import isolated, per_call

Calls = dict[str, Callable[[], Any]]
CASES = (Case((16, 100, 26), 32, 1000, 1), Case((200, 512, 256, 10), 5000, 5000, 1))


def _bpfast(model: Any, X: np.ndarray, y: np.ndarray, path: Path) -> Calls:
    import bpfast

    bpfast.save(model, path)
    return {
        "load": partial(bpfast.load, path),
        "save": partial(bpfast.save, model, path),
    } | _estimator(model, X, y)


def _estimator(model: Any, X: np.ndarray, y: np.ndarray) -> Calls:
    # A data frame holds its values by columns.
    frame, labels = pd.DataFrame(np.asfortranarray(X)), pd.Series(y).map("class {}".format)
    return {
        "fit, 3 epochs, a data frame": partial(
            clone(model).set_params(max_iter=3).fit, frame, labels
        ),
        "partial_fit, a data frame": partial(
            clone(model).partial_fit, frame, labels, classes=np.unique(labels)
        ),
        "predict, a data frame": partial(model.predict, frame),
        "predict, lists": partial(model.predict, X.tolist()),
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


def unrivalled(case: Case) -> dict[str, float]:
    """The calls that no peer has."""
    import torch  # noqa: F401 - so that its import is not timed

    import bpfast

    _, X, y = case.load(None, "float32")
    model = case.estimator(bpfast, batch_size=200).fit(X, y)
    net, hidden, rows = model.network_, case.sizes[1:-1], X[: case.batch]
    theirs, module = bpfast.to_sklearn(model), bpfast.to_torch(net)
    coder = bpfast.SparseAutoencoder(hidden[0], solver="adam", max_iter=1, decoder="linear").fit(X)
    stack = bpfast.StackedAutoencoderClassifier(hidden, max_iter=2)
    table = bpfast.TabularRegressor(effort=0.1, quantiles=(0.1, 0.9)).fit(X[:1000], X[:1000, 0])
    small = bpfast.Network((case.sizes[0], 4, 1))
    calls: Calls = {
        "to_onnx": partial(bpfast.to_onnx, model),
        "to_sklearn": partial(bpfast.to_sklearn, model),
        "from_sklearn": partial(bpfast.from_sklearn, theirs),
        "to_torch": partial(bpfast.to_torch, net),
        "from_torch": partial(bpfast.from_torch, module),
        "Handle, opened and closed": lambda: bpfast.Handle(net).close(),
        "check_gradient, 4 hidden units": partial(bpfast.check_gradient, small, X[:8], X[:8, 0]),
        "autoencoder's transform": partial(coder.transform, rows),
        "autoencoder's inverse_transform": partial(coder.inverse_transform, coder.transform(rows)),
        "autoencoder's score_samples": partial(coder.score_samples, rows),
        "autoencoder's partial_fit": partial(coder.partial_fit, rows),
        "stack's fit, 2 iterations": partial(stack.fit, np.abs(np.tanh(X[:1000])), y[:1000]),
        "stack's predict_proba": partial(stack.predict_proba, rows),
        "tabular predict_quantiles": partial(table.predict_quantiles, rows),
        "tabular to_onnx": partial(bpfast.to_onnx, table),
    }
    return {name: per_call(call, 0.01) for name, call in calls.items()}


def run(options: Namespace) -> Iterator[Table]:
    """Frames, labels, scores and files beside scikit-learn, and the calls that have no peer."""
    table = Table("Other calls in float32 (µs a call)")
    for case in CASES:
        ours = isolated(measure, _bpfast, case)
        theirs = [isolated(measure, _sklearn, case, cores=cores) for cores in (None, 1)]
        for name, seconds in ours.items():
            best = min(each[name] for each in theirs)
            row = {"case": f"{name}, {case.name}", "bpfast": 1e6 * seconds, "sklearn": 1e6 * best}
            table.add(row | {"ratio": best / seconds})
    yield table

    table = Table("Calls with no peer in float32 (µs a call)")
    times = {case.name: isolated(unrivalled, case) for case in CASES}
    for name in times[CASES[0].name]:
        table.add({"case": name} | {case: 1e6 * found[name] for case, found in times.items()})
    yield table

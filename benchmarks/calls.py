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

    net, T = model.network_, np.eye(model.n_outputs_, dtype=X.dtype)[y]
    bpfast.save(model, path)
    return {
        "forward": partial(net.forward, X),
        "error_signals": partial(net.error_signals, X, T),
        "loss_and_gradient": partial(net.loss_and_gradient, X, T),
        "input_gradient": partial(net.input_gradient, X),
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


def _jax(model: Any, X: np.ndarray, y: np.ndarray, path: Path) -> Calls:
    import jax

    def outputs(layers: Any, x: Any, nudges: Any = None) -> list[Any]:
        values = [x]
        for number, (w, b) in enumerate(layers):
            s = values[-1] @ w + b + (nudges[number] if nudges else 0)
            values.append(jax.nn.relu(s) if number < len(layers) - 1 else jax.nn.log_softmax(s))
        return values

    def loss(layers: Any, x: Any, t: Any, nudges: Any = None) -> Any:
        return -(t * outputs(layers, x, nudges)[-1]).sum()

    def signals(layers: Any, x: Any, t: Any) -> Any:
        return jax.grad(loss, 3)(
            layers, x, t, [jax.numpy.zeros((len(x), len(b))) for _, b in layers]
        )

    layers = list(zip(model.coefs_, model.intercepts_, strict=True))
    arguments = jax.device_put((layers, X, np.eye(model.n_outputs_, dtype=X.dtype)[y]))
    functions = {
        "forward": lambda layers, x, _: outputs(layers, x)[1:],
        "error_signals": signals,
        "loss_and_gradient": jax.value_and_grad(loss),
        "input_gradient": jax.grad(
            lambda layers, x, _: jax.numpy.exp(outputs(layers, x)[-1][:, 0]).sum(), 1
        ),
    }

    def call(compiled: Any) -> Any:
        return jax.block_until_ready(compiled(*arguments))

    return {name: partial(call, jax.jit(function)) for name, function in functions.items()}


def measure(library: Callable[..., Calls], case: Case) -> dict[str, float]:
    import bpfast

    _, X, y = case.load(None, "float32")
    model = case.estimator(bpfast, batch_size=200).fit(X, y)
    with tempfile.TemporaryDirectory() as folder:
        calls = library(model, X[: case.batch], y[: case.batch], Path(folder, "model"))
        return {name: per_call(call, 0.03) for name, call in calls.items()}


def run(options: Namespace) -> Iterator[Table]:
    """Gradients and signals beside JAX; labels, scores and files beside scikit-learn and joblib."""
    table = Table("Other calls in float32 (µs a call)")
    for case in (Case((16, 100, 26), 32, 1000, 1), Case((200, 512, 256, 10), 5000, 5000, 1)):
        ours = isolated(measure, _bpfast, case)
        for peer, library in (("jax", _jax), ("sklearn", _sklearn)):
            results = [isolated(measure, library, case, cores=cores) for cores in (None, 1)]
            for name in results[0]:
                best = min(result[name] for result in results)
                row = {"case": f"{name}, {case.name}", "bpfast": 1e6 * ours[name], "peer": peer}
                table.add(row | {"its time": 1e6 * best, "ratio": best / ours[name]})
    yield table

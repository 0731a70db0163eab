"""Small data sets, and comparisons of fitted models."""

import itertools

import numpy as np
import pytest

KINDS = ["binary", "multiclass", "multilabel", "regression", "multioutput"]


class _Polars:
    """polars, which has no build for a free-threaded Python. There its tests are skipped."""

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)  # the collector's own questions
        return getattr(pytest.importorskip("polars"), name)


pl = _Polars()


def make(kind="multiclass", rows=200, inputs=4, seed=0):
    random = np.random.RandomState(seed)
    X = random.randn(rows, inputs)
    scores = X @ random.randn(inputs, 3) / np.sqrt(inputs) + random.randn(rows, 3) / 5
    return X, {
        "binary": np.where(scores[:, 0] > 0, "yes", "no"),
        "multiclass": scores.argmax(axis=1) * 10 - 5,
        "multilabel": (scores > 0).astype(int),
        "regression": scores[:, 0],
        "multioutput": scores,
    }[kind]


def mlp(library, kind="multiclass", **parameters):
    regresses = kind in ("regression", "multioutput")
    defaults = {"hidden_layer_sizes": (10,), "max_iter": 10, "random_state": 0}
    return (library.MLPRegressor if regresses else library.MLPClassifier)(**defaults | parameters)


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def weights_of(model):
    if hasattr(model, "networks_"):
        return np.concatenate([weights_of(network) for network in model.networks_])
    network = getattr(model, "network_", model)
    theirs = not hasattr(network, "weights")
    arrays = model.coefs_ + model.intercepts_ if theirs else itertools.chain(*network.groups())
    return np.concatenate([np.ravel(array) for array in arrays])


def assert_same_model(ours, theirs, tolerance=0):
    np.testing.assert_allclose(
        weights_of(ours), weights_of(theirs), rtol=0, atol=tolerance, equal_nan=False
    )


def classes_for(kind, y):
    """The keyword arguments of a first partial_fit."""
    if kind in ("regression", "multioutput"):
        return {}
    return {"classes": np.unique(y) if y.ndim == 1 else range(y.shape[1])}

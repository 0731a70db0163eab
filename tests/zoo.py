"""One small fitted model of each kind, on rows that never change."""

import numpy as np
import pandas as pd

import bpfast

X = (np.arange(240).reshape(60, 4) ** 2 * 37 % 101) / 100
TEXT = np.array(["low", "mid", "high"], object)[(X[:, 0] * 2.9).astype(int)]
NUMBERS = X[:, :2] - X[:, 2:]
FRAME = pd.DataFrame(
    {
        "size": np.where(X[:, 1] > 0.1, X[:, 0], np.nan),
        "shade": TEXT[::-1],
        "day": np.datetime64("2024-01-01") + np.arange(60).astype("m8[D]"),
    }
)
SMALL = {"hidden_layer_sizes": (5,), "random_state": 0}


def trained_network():
    net = bpfast.Network(
        (4, 5, 3, 2),
        activation=["tanh", "elu"],
        output_activation="identity",
        loss="huber",
        huber_delta=0.2,
        random_state=0,
    )
    net.train(X, NUMBERS, epochs=3, solver="adam", batch_size=8)
    return net


MODELS = {
    "Network": trained_network,
    "MLPClassifier": lambda: bpfast.MLPClassifier(
        max_iter=3,
        early_stopping=True,
        dropout=0.1,
        class_weight={"low": 2},
        batch_size=16,
        warm_start=True,
        **SMALL,
    ).fit(X, TEXT),
    "MLPRegressor": lambda: bpfast.MLPRegressor(
        solver="sgd", n_iter_no_change=np.inf, batch_size=16, precision="float32", **SMALL
    ).partial_fit(X, NUMBERS),
    "SparseAutoencoder": lambda: bpfast.SparseAutoencoder(3, max_iter=3, random_state=0).fit(X),
    "StackedAutoencoderClassifier": lambda: bpfast.StackedAutoencoderClassifier(
        max_iter=3, **SMALL
    ).fit(X, TEXT),
    "TabularClassifier": lambda: bpfast.TabularClassifier(n_members=2, effort=0.1, **SMALL).fit(
        FRAME, TEXT
    ),
    "TabularRegressor": lambda: bpfast.TabularRegressor(n_members=2, effort=0.1, **SMALL).fit(
        FRAME, NUMBERS
    ),
}


def outputs(model):
    rows = FRAME if hasattr(model, "networks_") else X
    method = next(
        name for name in ("predict_proba", "transform", "predict") if hasattr(model, name)
    )
    return getattr(model, method)(rows)


def train_on(model):
    """Train a model that can resume for a little longer."""
    if isinstance(model, bpfast.Network):
        model.train(X, NUMBERS, epochs=2, solver="adam", batch_size=8)
    elif isinstance(model, bpfast.MLPClassifier):
        model.fit(X, TEXT)
    elif isinstance(model, bpfast.MLPRegressor):
        model.partial_fit(X, NUMBERS)
    return model

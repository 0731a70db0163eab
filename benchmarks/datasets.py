"""The rows that the benchmarks and examples train on."""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, load_iris

from examples import mnist

Rows = tuple[Any, np.ndarray]


def read_table(folder: Path, name: str) -> Rows:
    """A gzipped CSV file as a data frame, and its `target` column."""
    import pandas as pd

    frame = pd.read_csv(folder / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    return frame.drop(columns="target"), frame["target"].to_numpy()


def synthetic(rows: int, inputs: int, outputs: int, zeros: float = 0.0) -> Rows:
    """Normal inputs with this share of zeros, labelled by a random network.

    One output is a regression target.
    """
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, inputs))
    if zeros:
        X[random.random(X.shape) < zeros] = 0
    hidden = np.tanh(X @ random.normal(size=(inputs, 32)) / np.sqrt(inputs))
    scores = hidden @ random.normal(size=(32, outputs)) / 4
    if outputs == 1:
        return X, scores[:, 0]
    labels = scores.argmax(axis=1)
    labels[:outputs] = range(outputs)
    return X, labels


def load(
    name: str, folder: Path | None, rows: int, inputs: int, outputs: int, zeros: float = 0.0
) -> tuple[str, Rows]:
    """The first `rows` of a set, ready to train on, and the set's name.

    Synthetic rows stand in for a set that needs a folder, when there is none.
    """
    if name == "iris":
        X, y = load_iris(return_X_y=True)
    elif name == "digits":
        X, y = load_digits(return_X_y=True)
    elif name == "synthetic" or folder is None:
        return "synthetic", synthetic(rows, inputs, outputs, zeros)
    elif name == "mnist":
        X, y = mnist.read(folder)
    else:
        X, y = read_table(folder, name)
        X = X.to_numpy(float)
    if name != "mnist":
        X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-9)
    y = np.unique(y, return_inverse=True)[1] if outputs > 1 else (y - y.mean()) / y.std()
    return name, (np.ascontiguousarray(X[:rows]), y[:rows])

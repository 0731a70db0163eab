"""The rows that the benchmarks and examples train on."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, load_iris, load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

Rows = tuple[Any, np.ndarray]


def read_table(folder: Path, name: str) -> Rows:
    """A gzipped CSV file as a data frame, and its `target` column."""
    import pandas as pd

    frame = pd.read_csv(folder / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    return frame.drop(columns="target"), frame["target"].to_numpy()


def read_mnist(folder: Path, part: str = "train") -> Rows:
    """Pixels in [0, 1], and labels. `part` is "train" or "t10k"."""

    def read(kind: str, header: int) -> np.ndarray:
        with gzip.open(folder / "mnist" / f"{part}-{kind}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784) / 255, read("labels-idx1", 8).astype(int)


def photograph_patches(count: int = 10_000, size: int = 8) -> np.ndarray:
    """Patches of scikit-learn's two photographs, whitened, and scaled to [0.1, 0.9]."""
    patches = []
    for seed, image in enumerate(load_sample_images().images):
        grey = image.mean(axis=2)
        # The filter of Olshausen and Field (1997): flat spectrum, with the highest noise cut off.
        frequency = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, grey.shape), indexing="ij"))
        white = np.fft.ifft2(np.fft.fft2(grey) * frequency * np.exp(-((frequency / 0.3) ** 4))).real
        white = white[size:-size, size:-size] / white.std()
        patches.append(
            extract_patches_2d(white, (size, size), max_patches=count // 2, random_state=seed)
        )
    X = np.concatenate(patches).reshape(count, -1)
    X -= X.mean(axis=1, keepdims=True)
    return 0.5 + 0.4 * np.clip(X / (3 * X.std()), -1, 1)


def synthetic(rows: int, inputs: int, outputs: int) -> Rows:
    """Normal inputs, labelled by a random network. One output is a regression target."""
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, inputs))
    hidden = np.tanh(X @ random.normal(size=(inputs, 32)) / np.sqrt(inputs))
    scores = hidden @ random.normal(size=(32, outputs)) / 4
    if outputs == 1:
        return X, scores[:, 0]
    labels = scores.argmax(axis=1)
    labels[:outputs] = range(outputs)
    return X, labels


def load(name: str, folder: Path | None, rows: int, inputs: int, outputs: int) -> tuple[str, Rows]:
    """The first `rows` of a set, ready to train on, and the set's name.

    Synthetic rows stand in for a set that needs a folder, when there is none.
    """
    if name == "iris":
        X, y = load_iris(return_X_y=True)
    elif name == "digits":
        X, y = load_digits(return_X_y=True)
    elif name == "synthetic" or folder is None:
        return "synthetic", synthetic(rows, inputs, outputs)
    elif name == "mnist":
        X, y = read_mnist(folder)
    else:
        X, y = read_table(folder, name)
        X = X.to_numpy(float)
    if name != "mnist":
        X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-9)
    y = np.unique(y, return_inverse=True)[1] if outputs > 1 else (y - y.mean()) / y.std()
    return name, (np.ascontiguousarray(X[:rows]), y[:rows])

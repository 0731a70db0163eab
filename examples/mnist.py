"""Reads MNIST for the other examples, from the folder that `--data` names."""

import argparse
import gzip
from pathlib import Path

import numpy as np


def read(folder: Path, part: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Pixels in [0, 1], and labels. `part` is "train" or "t10k"."""

    def content(kind: str, header: int) -> np.ndarray:
        with gzip.open(folder / "mnist" / f"{part}-{kind}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    return content("images-idx3", 16).reshape(-1, 784) / 255, content("labels-idx1", 8).astype(int)


def load(part: str = "train") -> tuple[np.ndarray, np.ndarray]:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/, with its IDX files")
    return read(parser.parse_args().data, part)

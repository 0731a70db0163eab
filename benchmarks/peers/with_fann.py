"""FANN's incremental training in float32, through ctypes."""

import ctypes
from ctypes.util import find_library
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import best_of

LIBRARY = find_library("floatfann")
_INCREMENTAL, _SIGMOID, _LINEAR_ERROR = 0, 3, 0


def train(case: Case, folder: Path | None, precision: str) -> tuple[float, float]:
    fann, pointer = ctypes.CDLL(LIBRARY), ctypes.c_void_p
    fann.fann_create_standard_array.restype = fann.fann_create_train_from_callback.restype = pointer
    fann.fann_train_epoch.restype = ctypes.c_float
    _, X, y = case.load(folder, "float32")
    T = np.eye(case.sizes[-1], dtype=np.float32)[y]

    @ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, pointer, pointer)
    def fill(row: int, _inputs: int, _outputs: int, x: int, t: int) -> None:
        ctypes.memmove(x, X[row].ctypes.data, X[row].nbytes)
        ctypes.memmove(t, T[row].ctypes.data, T[row].nbytes)

    rows = pointer(fann.fann_create_train_from_callback(len(X), X.shape[1], T.shape[1], fill))

    def run() -> float:
        sizes = (ctypes.c_uint * len(case.sizes))(*case.sizes)
        net = pointer(fann.fann_create_standard_array(len(sizes), sizes))
        fann.fann_set_training_algorithm(net, _INCREMENTAL)
        fann.fann_set_train_error_function(net, _LINEAR_ERROR)
        fann.fann_set_activation_function_hidden(net, _SIGMOID)
        fann.fann_set_activation_function_output(net, _SIGMOID)
        fann.fann_set_learning_rate(net, ctypes.c_float(0.1))
        errors = [fann.fann_train_epoch(net, rows) for _ in range(case.epochs)]
        fann.fann_destroy(net)
        return errors[-1] * T.shape[1] / 2

    return best_of(run)

"""The functions that compiled callers get, called here through ctypes."""

import ctypes
from ctypes import CFUNCTYPE, c_int, c_ssize_t, c_void_p

import numpy as np
import pytest
from problems import SOLVERS, Problem, assert_close, assert_same_bits

from bpfast import engine

OK, BAD_ROWS, OVERFLOW, UNAVAILABLE = range(4)
EVERYTHING = {"norm": True, "residual": True, "dropout": 0.2, "noise": 0.1, "label_smoothing": 0.1}


class Model(ctypes.Structure):
    _fields_ = (
        ("sizes", c_ssize_t * 3),
        ("state", c_void_p),
        ("predict", CFUNCTYPE(c_int, c_void_p, c_void_p, c_ssize_t, c_void_p, c_int)),
        ("train_step", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_ssize_t, c_void_p, c_int)),
    )


def model_of(caller):
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return Model.from_address(pointer_of(caller.capsule, b"bpfast.Model.1"))


def train_step(model, X, T):
    return model.train_step(model.state, X.ctypes.data, T.ctypes.data, len(X), None, X.itemsize)


def predict(model, X):
    Y = np.empty((len(X), model.sizes[1]), X.dtype)
    assert model.predict(model.state, X.ctypes.data, len(X), Y.ctypes.data, X.itemsize) == OK
    return Y


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize("hidden", ["relu", "gelu"])
def test_a_caller_trains_and_predicts_as_the_other_ways_in(target, dtype, batch_size, hidden):
    problem = Problem.draw((9, 40, 40, 3), 60, dtype, hidden, **EVERYTHING)
    method = SOLVERS["adamw"].having(batch_size, clip_norm=0.5, average=0.8, cosine_steps=50)
    workspace = problem.workspace(method)
    caller = problem.kernels.Caller(workspace)
    model = model_of(caller)
    for X, T in zip(*(np.split(a, 60 // batch_size) for a in (problem.X, problem.T)), strict=True):
        predict(model, problem.X[:7])
        assert train_step(model, X, T) == OK
    outputs = predict(model, problem.X)
    caller.close()
    assert train_step(model, X, T) == UNAVAILABLE
    assert not caller.overflowed
    assert_same_bits(problem.stored(workspace.store_average), problem.run(method)[0])
    problem.arrays = problem.stored(workspace.store)
    assert_close([outputs], [problem.predict()], dtype)


def test_a_caller_does_not_predict_in_bfloat16():
    problem = Problem.draw((64, 200, 96, 10), 128, np.float32, "relu")
    kernels = engine.kernels(np.dtype(np.float32), True)
    caller = kernels.Caller(problem.workspace(SOLVERS["adam"].having(64), kernels=kernels))
    assert_same_bits([predict(model_of(caller), problem.X)], [problem.predict()])


def test_a_caller_remembers_an_overflow():
    problem = Problem.draw((3, 2), 4, np.float32, output="identity", loss="squared_error")
    caller = problem.kernels.Caller(problem.workspace(SOLVERS["sgd"].having(learning_rate=0)))
    model = model_of(caller)
    assert train_step(model, problem.X, problem.T * np.nan) == BAD_ROWS
    assert not caller.overflowed
    assert train_step(model, problem.X, problem.T * 1e30) == OVERFLOW
    assert train_step(model, problem.X, problem.T) == OK
    assert caller.overflowed


def test_an_overflow_in_prediction_counts_until_the_next_call():
    problem = Problem.draw((3, 2), 4, np.float32, output="exp", loss="poisson")
    caller = problem.kernels.Caller(problem.workspace(SOLVERS["sgd"]))
    model, X, Y = model_of(caller), problem.X * 1e30, np.empty_like(problem.T)
    assert model.predict(model.state, X.ctypes.data, 4, Y.ctypes.data, 4) == OVERFLOW
    assert caller.overflowed
    predict(model, problem.X)
    assert not caller.overflowed

"""Layouts, bounds and sizes: nothing outside the user's arrays is touched."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from problems import SOLVERS, Problem, assert_same_bits

from bpfast import engine
from bpfast.engine.rows import source


def forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded(array, at_end=True):
    """A copy that ends, or begins, at a page which may not be read."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    first = page + (size - array.nbytes) * at_end
    copy = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@given(
    st.lists(st.integers(1, 140), min_size=2, max_size=4),
    st.integers(1, 20) | st.just(200),
    st.sampled_from([1, 0.1]),
    st.booleans(),
    st.integers(1, 3),
)
def test_arrays_beside_a_guard_page_are_not_overread(
    target, dtype, sizes, rows, density, at_end, threads
):
    problem = Problem.draw(
        sizes, rows, dtype, "relu", density=density, weighted=True, norm=rows % 2
    )
    sparse, by_columns = scipy.sparse.csr_array(problem.X), guarded(problem.X.T, at_end).T

    def results():
        trained = problem.run(SOLVERS["adam"], threads=[threads])[0]
        return [problem.predict(), problem.predict(sparse), problem.predict(by_columns), *trained]

    expected = results()
    for holder, names in (
        (problem, ("X", "T", "sample_weight")),
        (sparse, ("data", "indices", "indptr")),
    ):
        for name in names:
            setattr(holder, name, guarded(getattr(holder, name), at_end))
    problem.arrays = [guarded(array, at_end) for array in problem.arrays]
    assert_same_bits(results(), expected)


@given(st.integers(1, 70), st.integers(1, 70))
def test_storing_weights_writes_nothing_past_them(target, dtype, fan_in, fan_out):
    problem = Problem.draw((fan_in, fan_out), 1, dtype)
    stored = [guarded(0 * array) for array in problem.arrays]
    problem.workspace("loss").store(stored)
    assert_same_bits(stored, problem.arrays)


@given(
    st.sampled_from(sorted(source.READABLE_DTYPES, key=lambda dtype: dtype.str)),
    st.sampled_from("CF"),
    st.tuples(*[st.sampled_from([1, 2, -1, -3])] * 2),
    st.integers(0, 17),
    st.integers(1, 40),
)
def test_any_dtype_order_stride_and_offset_gives_the_same_bits(
    target, dtype, stored, order, steps, offset, width
):
    problem = Problem.draw((width, 9, 2), 21, dtype)
    problem.X = (
        np.random.RandomState(0)
        .randint(0 if stored.kind == "u" else -99, 100, problem.X.shape)
        .astype(dtype)
    )
    room = np.zeros(63 * 3 * width + offset, stored)[offset:].reshape((63, 3 * width), order=order)
    X = room[:: steps[0], :: steps[1]][:21, :width]
    X[:] = problem.X
    assert_same_bits([problem.predict(X)], [problem.predict()])
    assert_same_bits(problem.run(SOLVERS["sgd"], X=X)[0], problem.run(SOLVERS["sgd"])[0])


def test_every_float16_is_read_exactly(target):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    finite = np.isfinite(values[:, 0])
    copy = Problem.draw((1, 1), 1, np.float64, output="identity")
    copy.arrays = [np.ones((1, 1)), np.zeros(1)]
    np.testing.assert_array_equal(copy.predict(values[finite]), values[finite])
    assert not any(
        engine.kernels(np.dtype(float)).is_finite(source.dense(row[None]))
        for row in values[~finite]
    )


def test_more_than_two_to_the_31_elements_work():
    X = np.zeros((2**21 + 8, 2**10), np.uint8)
    X[-1, -1] = 3
    problem = Problem.draw((X.shape[1], 1), 1, np.float32, output="identity", loss="squared_error")
    problem["biases.0"][:], problem.T = 0, np.broadcast_to(np.float32(0), (len(X), 1))
    last = 3 * problem["weights.0"][-1, 0]
    assert problem.predict(X)[-2:, 0].tolist() == [0, last]
    assert problem.gradient([2], X=X)[1][0][-1, 0] == pytest.approx(3 * last / len(X))


def test_sums_over_ten_million_float32_rows_stay_accurate():
    problem = Problem.draw(
        (2, 3, 2),
        1000,
        np.float32,
        "sigmoid",
        "sigmoid",
        "squared_error",
        sparsity_target=0.05,
        sparsity_weight=3,
    )
    expected_loss, expected, _ = problem.expected_gradient()
    problem.X, problem.T = (np.tile(array, (10_000, 1)) for array in (problem.X, problem.T))
    loss, gradient = problem.gradient([2])
    for ours, exact in zip([loss, *gradient], [expected_loss, *expected], strict=True):
        assert np.abs(ours - exact).max() <= 1e-5 * np.abs(exact).max()

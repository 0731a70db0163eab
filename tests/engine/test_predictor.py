"""Prediction from the user's own arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import twin
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Inputs, Problem, assert_close, assert_same_bits, widths
from scipy.special import expit


@given(
    st.lists(widths, min_size=3, max_size=4),
    st.sampled_from([0, 1, 3, 4, 16, 193]),
    st.sampled_from(["relu", "sigmoid", "tanh", "gelu"]),
    st.sampled_from([np.nan, np.inf, -np.inf]),
    st.sampled_from([1, 0.1, 0]),
    st.booleans(),
    st.booleans(),
)
def test_a_parameter_that_is_not_finite_fails_any_prediction(
    target, dtype, sizes, rows, hidden, value, density, sparse, norm
):
    problem = Problem.draw(sizes, rows, dtype, hidden, "sigmoid", density=density, norm=norm)
    X, random = scipy.sparse.csr_array(problem.X) if sparse else None, np.random.RandomState(0)
    for array in problem.arrays:
        place = random.randint(array.size)
        array.flat[place] = value
        assert problem.predict(X) is None
        array.flat[place] = 0
    assert problem.predict(X).shape == (rows, sizes[-1])


@given(
    st.lists(st.sampled_from([257, 700, 1030]), min_size=2, max_size=3),
    st.sampled_from([1, 2, 7, 30, 95, 150]),
    st.sampled_from(["relu", "tanh"]),
    st.sampled_from(
        [{}, {"norm": True}, {"residual": True}, {"inputs": Inputs((3, 9, 4), True, 50)}]
    ),
    st.booleans(),
    st.integers(2, 5),
)
@settings(max_examples=12)
def test_threads_that_divide_wide_layers_give_the_same_bits(
    target, dtype, sizes, rows, hidden, extra, sparse, threads
):
    problem = Problem.draw([1030, *sizes, 3], rows, dtype, hidden, density=0.3, **extra)
    X = scipy.sparse.csr_array(problem.X) if sparse else None
    outputs = problem.predict(X, threads)
    assert_close([outputs], [problem.expected_outputs()], dtype)
    assert_same_bits([outputs], [problem.predict(X)])
    problem["weights.1"][-1, -1] = -np.inf
    assert problem.predict(X, threads) is None


@pytest.mark.parametrize("rows", [1, 7, 30, 150])
@pytest.mark.parametrize("unit", [0, 1999])
def test_a_relu_cannot_hide_an_infinite_weight_in_any_block(target, rows, unit):
    # The first inputs are dense and the last are zeros, so only some blocks are packed.
    problem = Problem.draw((2000, 130, 2), rows, np.float32, "relu")
    problem.X[:, :1000], problem.X[:, 1000:] = 1, 0
    problem["weights.0"][unit, -1] = -np.inf
    assert problem.predict() is None


@pytest.mark.parametrize("rows", [5, 2000])
@pytest.mark.parametrize("step", [1, 2, -1])
@pytest.mark.parametrize("extra", [{}, {"inputs": Inputs((), True, 0)}])
@pytest.mark.parametrize("sizes", [(48, 150, 20, 3), (67, 150, 3), (67, 2, 3)])
def test_rows_that_are_read_in_place_are_left_alone(target, dtype, rows, step, extra, sizes):
    problem = Problem.draw(sizes, 2 * rows, dtype, "relu", density=0.3, **extra)
    # What lies between the rows must not count.
    wider = np.pad(problem.X, [(0, 0), (0, 9)], constant_values=np.nan)
    X, before = wider[::step, :-9], wider.copy()
    outputs = problem.predict(X, 2)
    np.testing.assert_array_equal(wider, before)
    assert_close([outputs], [problem.expected_outputs()[::step]], dtype)
    assert_same_bits([outputs[:100]], [problem.predict(np.asfortranarray(X[:100]))])
    problem["weights.1"][-1, -1] = -np.inf
    assert problem.predict(X, 2) is None


def test_many_callers_share_the_parked_threads():
    problem = Problem.draw((1100, 1100, 3), 2, np.float32, "relu")
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda n: problem.predict(threads=2 + n % 3), range(300)))
    assert_same_bits(results, [problem.predict()] * 300)


def test_a_row_that_is_not_finite_fails_a_divided_prediction():
    problem = Problem.draw((1100, 1100, 3), 2, np.float32, "relu")
    problem.X[1, 5] = np.inf
    assert problem.predict(threads=2) is None


def test_a_huge_first_layer_is_checked_as_far_as_sparse_rows_read_it():
    problem = Problem.draw((20_000, 64, 2), 20, np.float32, "relu", density=0.001)
    X = abs(scipy.sparse.csr_array(problem.X))
    problem["weights.0"][X.indices[0], 5] = -np.inf
    assert problem.predict(X) is None


@pytest.mark.parametrize("rows", [1, 40])
def test_an_infinite_sum_of_finite_terms_may_still_saturate(target, rows):
    problem = Problem.draw((2, 3, 2), rows, np.float32, "sigmoid")
    problem.X[:], problem["weights.0"][:] = 1e30, 1e30
    assert_close([problem.predict()], [problem.expected_outputs()], np.float32)


def test_both_of_two_probabilities_keep_their_digits(target, dtype):
    problem = Problem.draw((1, 1), 321, dtype, output="sigmoid")
    problem.X[:, 0], problem["weights.0"][:], problem["biases.0"][:] = (
        np.linspace(-80, 80, 321),
        1,
        0,
    )
    expected = expit(problem.X.astype(float) * [-1, 1])
    outputs = problem.predict(complement=True)
    np.testing.assert_allclose(outputs, expected, rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(outputs[:, 1:], problem.predict())


@pytest.mark.parametrize("output", ["relu", "softmax", "identity"])
def test_raw_outputs_stop_before_the_last_activation(dtype, output):
    problem, order = Problem.draw((5, 9, 4), 30, dtype, output=output), np.array([7, 7, 2])
    sums = twin.forward(problem.graph, problem.arrays, problem.X).values[-2]
    assert_close([problem.predict(raw=True, order=order)], [sums[order]], dtype)


@pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning")
def test_a_predictor_knows_its_own_arrays():
    problem = Problem.draw((4, 4, 4), 1, np.float64)
    predictor = problem.kernels.Predictor(problem.graph, problem.arrays)
    weights, biases = problem.arrays[:2], problem.arrays[2:]
    assert predictor.reads(weights, biases, [])
    assert not predictor.reads(weights)
    assert not predictor.reads(weights, biases, biases)
    assert not predictor.reads(weights, tuple(biases))
    assert not predictor.reads(weights, biases[::-1])
    biases[0].dtype = np.int64
    assert not predictor.reads(weights, biases)

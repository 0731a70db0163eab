"""The dense chain's kernels against their NumPy twins, on every target."""

import numpy as np
import pytest
import scipy.sparse
import twin
from hypothesis import given
from hypothesis import strategies as st
from problems import (
    SMOOTH_SOLVERS,
    SOLVERS,
    Problem,
    assert_close,
    assert_same_bits,
    densities,
    heights,
    shapes,
    smooth,
    widths,
)


@pytest.mark.parametrize("hidden", twin.HIDDEN)
@pytest.mark.parametrize(("output", "loss"), twin.PAIRINGS)
def test_every_activation_and_loss_has_the_twins_gradient(target, dtype, hidden, output, loss):
    problem = Problem.draw((5, 19, 7, 3), 21, dtype, hidden, output, loss, weighted=True, alpha=0.3)
    problem.check_gradient()


@given(
    shapes,
    heights,
    st.sampled_from(twin.HIDDEN),
    st.sampled_from(twin.OUTPUTS),
    densities,
    st.booleans(),
)
def test_predictions_are_the_twins(target, dtype, sizes, rows, hidden, output, density, sparse):
    problem = Problem.draw(sizes, rows, dtype, hidden, output, density=density)
    outputs = problem.predict(scipy.sparse.csr_array(problem.X) if sparse else problem.X)
    assert outputs.dtype == dtype
    assert_close([outputs], [problem.expected_outputs()], dtype)


@given(shapes, heights, smooth, densities, st.booleans(), st.integers(1, 4))
def test_gradients_are_the_twins(target, dtype, sizes, rows, hidden, density, sparse, threads):
    problem = Problem.draw(
        sizes, rows, dtype, hidden, "sigmoid", density=density, weight_decay=0.01
    )
    problem.check_gradient(sparse=sparse, threads=[threads])


@pytest.mark.parametrize("rows", range(1, 18))
def test_a_few_rows_through_wide_layers_have_the_twins_gradient(target, dtype, rows):
    Problem.draw((9, 37, 300, 20), rows, dtype, "tanh").check_gradient(threads=[2])


@given(
    shapes,
    heights,
    st.sampled_from(SMOOTH_SOLVERS),
    densities,
    st.booleans(),
    st.sampled_from([0, 0.1]),
)
def test_training_is_the_twins(target, dtype, sizes, batch_size, name, density, sparse, alpha):
    hidden = "relu" if dtype == np.float64 else "tanh"
    problem = Problem.draw(
        sizes,
        2 * batch_size + 3,
        dtype,
        hidden,
        density=density,
        weighted=True,
        alpha=alpha,
        mean_weight=1.3,
    )
    problem.check_training(SOLVERS[name].having(batch_size), sparse=sparse)


@pytest.mark.parametrize("rule", twin.SOLVERS)
@pytest.mark.parametrize("rows", [1, 40, 1500])
def test_every_solver_is_the_twins(target, rule, rows):
    Problem.draw((9, 20, 3), rows, np.float64).check_training(SOLVERS[rule], epochs=8)


@pytest.mark.parametrize("density", [1, 0.05])
@pytest.mark.parametrize(
    ("sizes", "rows"),
    [((1100, 530, 600, 9), 50), ((20, 1030, 1100), 400), ((600, 700, 3), 2), ((500, 800), 150)],
)
def test_layers_wider_than_a_cache_block_are_the_twins(target, dtype, sizes, rows, density):
    problem = Problem.draw(sizes, rows, dtype, density=density)
    problem.check_gradient(threads=[3])
    assert_close([problem.predict()], [problem.expected_outputs()], dtype)


def test_mostly_idle_relu_layers_are_the_twins(target):
    problem = Problem.draw((70, 600, 200, 130, 5), 90, np.float64, "relu", density=0.1)
    for biases in problem.arrays[4:]:
        biases[np.arange(len(biases)) % 50 > 9] -= 5
    problem.check_gradient(threads=[2])


@given(
    st.lists(widths | st.sampled_from([256, 300, 520]), min_size=2, max_size=4),
    heights,
    st.lists(st.sampled_from([1, 2, 3, 4, 5, 16]), min_size=1, max_size=3),
    densities,
    st.booleans(),
    st.sampled_from([0, 0.2]),
)
def test_any_threads_give_the_same_bits(
    target, dtype, sizes, batch_size, threads, density, sparse, dropout
):
    problem = Problem.draw(
        sizes, 2 * batch_size + 1, dtype, "relu", density=density, alpha=0.1, dropout=dropout
    )
    problem.check_threads(SOLVERS["adam"].having(batch_size), threads, sparse=sparse)


@pytest.mark.parametrize("threads", [[2], [3, 8], [4, 1, 16], [6, 2]])
@pytest.mark.parametrize("last_batch", [1, 17, 199])
@pytest.mark.parametrize(
    ("sizes", "batch_size"),
    [((16, 100, 26), 200), ((30, 150, 140, 1), 900), ((900, 400, 90, 3), 24), ((9, 9, 2), 2500)],
)
def test_replicas_stay_true_as_the_team_and_the_batch_change(
    sizes, batch_size, last_batch, threads
):
    problem = Problem.draw(
        sizes, 3 * batch_size + last_batch, np.float32, "relu", "identity", "huber"
    )
    problem.check_threads(SOLVERS["sgd"].having(batch_size), threads, epochs=2)


@given(shapes, st.integers(5, 500), densities, st.booleans())
def test_a_rows_prediction_does_not_depend_on_the_other_rows(
    target, dtype, sizes, rows, density, norm
):
    problem = Problem.draw(sizes, rows, dtype, "relu", density=density, norm=norm)
    assert_same_bits([problem.predict(problem.X[3:4])], [problem.predict(threads=2)[3:4]])


def test_relu_passes_nan_on(target, dtype):
    problem = Problem.draw((3, 20, 2), 8, dtype, "relu")
    problem["biases.0"][0] = np.nan
    assert np.isnan(problem.gradient()[0])

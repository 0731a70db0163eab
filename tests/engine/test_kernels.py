"""The kernels against their NumPy twins, on every target."""

import numpy as np
import pytest
import scipy.sparse
import twin
from hypothesis import given
from hypothesis import strategies as st
from problems import SOLVERS, Problem, assert_close, assert_same_bits

from bpfast.training.solver import Solver

GRADIENT = Solver("gradient")
# Around the edges of every vector, tile, panel, chunk and shard.
EDGES = sorted({edge + step for edge in (2, 4, 8, 12, 16, 32, 48, 64, 128) for step in (-1, 0, 1)})
widths = st.sampled_from(EDGES) | st.integers(1, 200)
shapes = st.lists(widths, min_size=2, max_size=5)
heights = st.sampled_from([*EDGES, 191, 192, 193, 385, 1025, 1300]) | st.integers(1, 100)
densities = st.sampled_from([1, 0.3, 0.03])
# Smooth, so that no unit can round to the other side of a kink.
smooth = st.sampled_from(["identity", "sigmoid", "tanh", "elu", "softplus"])


def check_gradient_against_twin(problem, dtype, **options):
    gradient, (loss,) = problem.run(GRADIENT, **options)
    expected_loss, expected, _ = problem.expected_gradient()
    assert_close([loss, *gradient], [expected_loss, *expected], dtype)


@pytest.mark.parametrize("hidden", twin.HIDDEN)
@pytest.mark.parametrize(("output", "loss"), twin.PAIRINGS)
def test_every_activation_and_loss_has_the_twins_gradient(target, dtype, hidden, output, loss):
    problem = Problem.draw((5, 19, 7, 3), 21, dtype, hidden, output, loss, weighted=True, alpha=0.3)
    check_gradient_against_twin(problem, dtype)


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
    outputs = problem.layers.propagate(scipy.sparse.csr_array(problem.X) if sparse else problem.X)
    expected = twin.forward(problem.weights, problem.biases, problem.activations, problem.X)[1][-1]
    assert outputs.dtype == dtype
    assert_close([outputs], [expected], dtype)


@given(shapes, heights, smooth, densities, st.booleans(), st.integers(1, 4))
def test_gradients_are_the_twins(target, dtype, sizes, rows, hidden, density, sparse, threads):
    problem = Problem.draw(
        sizes, rows, dtype, hidden, "sigmoid", density=density, weight_decay=0.01
    )
    check_gradient_against_twin(problem, dtype, sparse=sparse, threads=[threads])


@given(
    shapes,
    heights,
    st.sampled_from(list(SOLVERS)),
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
    solver = SOLVERS[name]._replace(batch_size=batch_size)
    arrays, losses = problem.run(solver, epochs=2, sparse=sparse)
    expected, expected_losses = problem.expected(solver, epochs=2)
    assert_close([losses, *arrays], [expected_losses, *expected], dtype)


@pytest.mark.parametrize("density", [1, 0.05])
@pytest.mark.parametrize(
    ("sizes", "rows"),
    [((1100, 530, 600, 9), 50), ((20, 1030, 1100), 400), ((600, 700, 3), 2), ((500, 800), 150)],
)
def test_layers_wider_than_a_cache_block_are_the_twins(target, dtype, sizes, rows, density):
    problem = Problem.draw(sizes, rows, dtype, density=density)
    check_gradient_against_twin(problem, dtype, threads=[3])
    expected = twin.forward(problem.weights, problem.biases, problem.activations, problem.X)[1][-1]
    assert_close([problem.layers.propagate(problem.X)], [expected], dtype)


def test_mostly_idle_relu_layers_are_the_twins(target):
    problem = Problem.draw((70, 600, 200, 130, 5), 90, np.float64, "relu", density=0.1)
    for biases in problem.biases:
        biases[np.arange(len(biases)) % 50 > 9] -= 5
    check_gradient_against_twin(problem, np.float64, threads=[2])


@pytest.mark.parametrize("rows", [1, 40, 1500])
def test_rprop_is_the_twins(target, rows):
    problem, solver = Problem.draw((9, 20, 3), rows, np.float64), Solver("rprop", 0.01)
    assert_close(problem.run(solver, 8)[0], problem.expected(solver, 8)[0], np.float64)


@pytest.mark.parametrize("batch_size", [7, 100, 1500])
@pytest.mark.parametrize(
    "extra", [{"dropout": 0.25, "dropout_seed": 5}, {"sparsity_target": 0.1, "sparsity_weight": 3}]
)
def test_dropout_and_sparsity_are_the_twins(target, dtype, batch_size, extra):
    problem = Problem.draw((9, 37, 18, 4), 2 * batch_size + 5, dtype, "sigmoid", **extra)
    solver = SOLVERS["momentum"]._replace(batch_size=batch_size, rate_factors=np.linspace(1, 0, 6))
    arrays, losses = problem.run(solver, 2, threads=[2])
    expected, expected_losses = problem.expected(solver, 2)
    assert_close([losses, *arrays], [expected_losses, *expected], dtype)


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
    solver = SOLVERS["adam"]._replace(batch_size=batch_size)
    alone, losses_alone = problem.run(solver, sparse=sparse)
    together, losses = problem.run(solver, threads=threads, sparse=sparse)
    assert_same_bits([losses, *together], [losses_alone, *alone])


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
    solver = SOLVERS["sgd"]._replace(batch_size=batch_size)
    alone, losses_alone = problem.run(solver, 2)
    together, losses = problem.run(solver, 2, threads)
    assert_same_bits([losses, *together], [losses_alone, *alone])


@given(shapes, st.integers(5, 500), densities)
def test_a_rows_prediction_does_not_depend_on_the_other_rows(target, dtype, sizes, rows, density):
    problem = Problem.draw(sizes, rows, dtype, "relu", density=density)
    together = problem.layers.propagate(problem.X)
    assert_same_bits([problem.layers.propagate(problem.X[3:4])], [together[3:4]])


def test_relu_passes_nan_on(target, dtype):
    problem = Problem.draw((3, 20, 2), 8, dtype, "relu")
    problem.biases[0][0] = np.nan
    assert np.isnan(problem.run(GRADIENT)[1][0])

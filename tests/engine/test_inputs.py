"""The periodic embedding, the learned scales and the lookup of levels."""

import numpy as np
import pytest
import scipy.sparse
import twin
from hypothesis import given
from hypothesis import strategies as st
from problems import (
    SMOOTH_SOLVERS,
    SOLVERS,
    Inputs,
    Problem,
    assert_close,
    assert_same_bits,
    finish_epoch,
    heights,
    smooth,
    widths,
)

from bpfast import engine
from bpfast.engine import Plan
from bpfast.engine.rows import source

ALL = Inputs((3, 4, 16), True, 40)
EXTRAS = [{}, {"dropout": 0.2}, {"noise": 0.1}, {"residual": True}]


@st.composite
def networks(draw, hidden=smooth):
    """Sizes, and the settings of `Problem.draw`."""
    sizes = draw(st.lists(widths | st.just(400), min_size=2, max_size=4))
    maps = st.tuples(st.integers(1, 7), st.integers(1, min(sizes[0], 40)), st.integers(1, 35))
    inputs = Inputs(draw(maps | st.just(())), draw(st.booleans()), draw(widths | st.just(0)))
    settings = {"inputs": inputs, "hidden": draw(hidden), "output": "sigmoid"}
    return sizes, settings | draw(st.sampled_from(EXTRAS))


with_kinks = networks(st.sampled_from(["relu", "tanh"]))


@given(networks(), heights, st.booleans(), st.integers(1, 3))
def test_gradients_are_the_twins(target, dtype, network, rows, sparse, threads):
    problem = Problem.draw(network[0], rows, dtype, weighted=True, alpha=0.1, **network[1])
    problem.check_gradient(sparse=sparse, threads=[threads])


@given(with_kinks, st.sampled_from(SMOOTH_SOLVERS), heights, st.sampled_from([0, 0.2]))
def test_training_is_the_twins(target, network, rule, batch_size, clip_norm):
    problem = Problem.draw(network[0], batch_size + 3, np.float64, alpha=0.1, **network[1])
    method = SOLVERS[rule].having(batch_size, learning_rate=0.003, clip_norm=clip_norm, average=0.5)
    problem.check_training(method, epochs=1)


@pytest.mark.parametrize("batch_size", [1, 100, 1500])
@pytest.mark.parametrize("rule", twin.SOLVERS)
def test_each_solver_trains_them_as_the_twin(batch_size, rule):
    problem = Problem.draw((9, 37, 4), 2 * batch_size + 5, np.float64, "relu", inputs=ALL)
    problem.check_training(SOLVERS[rule].having(batch_size), threads=[2])


@given(with_kinks, st.sampled_from(["muon", "sgd"]), heights, st.integers(2, 6))
def test_any_threads_give_the_same_bits(target, dtype, network, rule, batch_size, threads):
    problem = Problem.draw(network[0], batch_size + 7, dtype, **network[1])
    problem.check_threads(SOLVERS[rule].having(batch_size), [threads, 2])


@given(with_kinks, heights, st.booleans())
def test_predictions_and_losses_are_the_twins(target, dtype, network, rows, sparse):
    problem = Problem.draw(network[0], rows, dtype, **network[1])
    outputs = problem.predict(scipy.sparse.csr_array(problem.X) if sparse else None, threads=2)
    loss = finish_epoch(problem.workspace("loss", sparse=sparse))
    expected = [problem.expected_outputs(), problem.expected_gradient()[0]]
    assert_close([outputs, loss], expected, dtype)


def test_gradients_are_the_central_differences_of_the_loss():
    Problem.draw((7, 7, 3), 30, np.float64, inputs=ALL, alpha=0.2).check_differences()


@pytest.mark.parametrize("copied", [3, 5, 8])
def test_codes_give_the_bits_of_their_one_hot_columns(target, dtype, copied, random):
    # The levels may start within the copied columns, at their end, or within a code.
    problem = Problem.draw((5, 20, 3), 200, dtype, inputs=ALL)
    starts = [copied, 12, 13, 45]
    codes = random.randint(-1, np.diff(starts), (200, 3))
    one_hot = [codes[:, [n]] == np.arange(width) for n, width in enumerate(np.diff(starts))]
    problem.X = np.hstack([problem.X[:, :copied], *one_hot])
    narrow = np.hstack([problem.X[:, :copied], codes.astype(dtype)])
    X = source.expanded(narrow, copied, 0, starts, np.empty((3, 0)), 1)
    method = SOLVERS["muon"].having(128)
    assert_same_bits(problem.run(method, X=X, threads=[2])[0], problem.run(method)[0])
    assert_same_bits([problem.predict(X)], [problem.predict()])


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_any_parameter_that_is_not_finite_fails_a_prediction(target, rows, value):
    problem = Problem.draw((7, 20, 3), rows, np.float32, "relu", inputs=ALL)
    problem.X[:, -1] = 0
    assert problem.predict() is not None
    for array in problem.arrays:
        before, array.flat[-1] = array.flat[-1], value
        assert problem.predict() is None
        array.flat[-1] = before


@pytest.mark.parametrize(
    ("settings", "goal", "message"),
    [
        ({"inputs": Inputs((3, 8, 2))}, "loss", "but needs"),
        ({"inputs": Inputs((3, 2, 2))}, "signals", "No error signals reach X"),
        ({"inputs": Inputs(levels=2)}, "backward", "No error signals reach X"),
        ({"inputs": Inputs(levels=2), "sparsity_weight": 1}, "loss", "or one lookup"),
    ],
)
def test_what_they_cannot_do_is_refused(settings, goal, message):
    with pytest.raises(ValueError, match=message):
        Problem.draw((7, 5, 3), 9, np.float64, **settings).workspace(goal)


def test_the_levels_may_not_be_all_of_x():
    graph = Problem.draw((7, 3), 9, np.float64, inputs=Inputs(levels=4)).graph._replace(inputs=4)
    with pytest.raises(ValueError, match="at least one of X's columns"):
        engine.kernels(np.dtype(float)).Workspace(Plan(graph, "loss"))

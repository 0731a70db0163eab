"""Graphs that mix every operation, under every goal and every option of the update."""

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
from scipy import stats

from bpfast import engine
from bpfast.engine import Graph, Objective, Operation, Parameter, Plan
from bpfast.engine.platform.team import Team
from bpfast.engine.rows import source

SPARSITY = {"sparsity_target": 0.1, "sparsity_weight": 0.5}
FEATURES = {
    "norm": {"norm": True},
    "residual": {"residual": True},
    "dropout": {"dropout": 0.25, "dropout_seed": 5},
    "noise": {"noise": 0.3},
    "scale": {"inputs": Inputs(scaled=True)},
    "smoothing": {"label_smoothing": 0.2},
    "sparsity": SPARSITY,
    "deep sparsity": {**SPARSITY, "sparse_layer": 1},
}
FEATURES["all"] = {name: value for some in FEATURES.values() for name, value in some.items()}
OPTIONS = {
    "clipping": {"clip_norm": 0.2},
    "average": {"average": 0.7},
    "schedule": {"warmup_steps": 1.5, "cosine_steps": 5},
}


@st.composite
def graphs(draw, hidden=smooth, width=widths):
    """Sizes, and the settings of `Problem.draw`. Widths repeat, so that layers can be added."""
    # The norm of two units magnifies rounding without bound.
    pool = draw(st.lists(width.filter(lambda units: units > 6), min_size=1, max_size=2))
    sizes = [*draw(st.lists(st.sampled_from(pool), min_size=3, max_size=4)), draw(widths)]
    settings = {"hidden": draw(hidden), "output": draw(st.sampled_from(["softmax", "sigmoid"]))}
    for feature in sorted(draw(st.sets(st.sampled_from(list(FEATURES))))):
        settings |= FEATURES[feature]
    if "sparsity_weight" in settings:
        settings["hidden"] = "sigmoid"
    return sizes, settings


@st.composite
def methods(draw):
    method = SOLVERS[draw(st.sampled_from(SMOOTH_SOLVERS))].having(draw(heights))
    for option in sorted(draw(st.sets(st.sampled_from(list(OPTIONS))))):
        method = method.having(**OPTIONS[option])
    return method


# In float64 no unit rounds to the other side of ReLU's kink.
any_graphs = graphs(st.sampled_from([*twin.HIDDEN, "relu", "relu"]))
wide_graphs = graphs(
    st.sampled_from(["relu", "gelu", "tanh"]), widths | st.sampled_from([300, 520])
)


@given(graphs(), heights, st.booleans(), st.integers(1, 3))
def test_gradients_are_the_twins(target, dtype, graph, rows, sparse, threads):
    problem = Problem.draw(graph[0], rows, dtype, weighted=True, alpha=0.1, **graph[1])
    problem.check_gradient(sparse=sparse, threads=[threads])


@given(any_graphs, methods(), st.booleans())
def test_training_is_the_twins(target, graph, method, sparse):
    problem = Problem.draw(graph[0], 2 * method.batch_size + 1, np.float64, **graph[1])
    problem.check_training(method.having(learning_rate=0.003), sparse=sparse)


@given(wide_graphs, methods(), st.lists(st.integers(1, 6), min_size=1, max_size=3), st.booleans())
def test_any_threads_give_the_same_bits(target, dtype, graph, method, threads, sparse):
    problem = Problem.draw(graph[0], method.batch_size + 7, dtype, alpha=0.1, **graph[1])
    problem.check_threads(method, threads, sparse=sparse)


@given(any_graphs, heights, st.booleans())
def test_predictions_are_the_twins(target, dtype, graph, rows, sparse):
    problem = Problem.draw(graph[0], rows, dtype, **graph[1])
    outputs = problem.predict(scipy.sparse.csr_array(problem.X) if sparse else None)
    assert_close([outputs], [problem.expected_outputs()], dtype)


@given(any_graphs, st.integers(1, 300), st.booleans(), st.integers(1, 3))
def test_losses_and_error_signals_are_the_twins(target, graph, rows, sparse, threads):
    problem = Problem.draw(graph[0], rows, np.float64, **graph[1])
    loss, _, expected = problem.expected_gradient()
    for goal in ("loss", "signals"):
        workspace = problem.workspace(goal, threads, sparse=sparse)
        assert_close([finish_epoch(workspace, [threads])], [loss], np.float64)
    buffers = [o.inputs[0] for o in problem.graph.operations if o.kind == "activation"]
    for buffer in buffers if sparse else [0, *buffers]:
        signals = np.empty_like(expected[buffer])
        workspace.store_error_signals(buffer, signals)
        assert_close([signals], [expected[buffer]], np.float64)


@given(any_graphs, heights, st.integers(1, 3))
def test_one_pass_gives_the_gradient_and_the_inputs_signals(target, graph, rows, threads):
    problem = Problem.draw(graph[0], rows, np.float64, **graph[1])
    workspace, team = problem.workspace("backward", threads), Team(threads)
    signals, start = np.empty_like(problem.X), 0
    workspace.rewind()
    while count := workspace.advance(1, team, threads):
        workspace.store_error_signals(0, signals[start : start + count])
        start += count
    assert_close([signals], problem.expected_gradient()[2][:1], np.float64)
    assert_same_bits(problem.stored(workspace.store_gradient), problem.gradient()[1])


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("hidden", ["gelu", "silu"])
def test_gradients_are_the_central_differences_of_the_loss(feature, hidden):
    if "sparsity_weight" in FEATURES[feature]:
        hidden = "sigmoid"  # the term needs means between 0 and 1
    problem = Problem.draw((7, 7, 7, 3), 30, np.float64, hidden, alpha=0.2, **FEATURES[feature])
    problem.check_differences()


@pytest.mark.parametrize("batch_size", [1, 100, 1500])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_trains_as_the_twin(target, dtype, batch_size, feature):
    settings = FEATURES[feature]
    problem = Problem.draw((9, 37, 37, 4), 2 * batch_size + 5, dtype, "sigmoid", **settings)
    problem.check_training(SOLVERS["momentum"].having(batch_size, learning_rate=0.003), threads=[2])


@pytest.mark.parametrize("batch_size", [1, 100, 1500])
@pytest.mark.parametrize("rule", twin.SOLVERS)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_of_each_solver_is_the_twins(batch_size, rule, option):
    problem = Problem.draw((9, 37, 4), 2 * batch_size + 5, np.float64, norm=True, alpha=0.1)
    problem.check_training(SOLVERS[rule].having(batch_size, **OPTIONS[option]), threads=[2])


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("rule", ["sgd", "adamw"])
def test_each_parameter_has_its_own_rate_and_decay(batch_size, rule):
    problem = Problem.draw((9, 20, 4), 24, np.float64, norm=True, alpha=0.5)
    parameters = [
        parameter._replace(rate_factor=number / 2, decay_factor=number % 3)
        for number, parameter in enumerate(problem.graph.parameters)
    ]
    problem.graph = problem.graph._replace(parameters=tuple(parameters))
    problem.check_training(SOLVERS[rule].having(batch_size))


def test_the_table_of_parameters_may_be_in_any_order():
    problem = Problem.draw((9, 20, 20, 4), 200, np.float64, norm=True)
    inputs, operations, parameters = problem.graph
    last = len(parameters) - 1
    operations = [o._replace(parameters=tuple(last - p for p in o.parameters)) for o in operations]
    problem.graph = Graph(inputs, tuple(operations), parameters[::-1])
    problem.arrays.reverse()
    problem.check_training(SOLVERS["adam"].having(64), threads=[2])


def test_sparsity_holds_beyond_the_rows_that_are_kept():
    settings = {**SPARSITY, "norm": True, "sparse_layer": 1, "noise": 0.1}
    problem = Problem.draw((3, 300, 300, 2), 2500, np.float64, "sigmoid", **settings)
    problem["gains.1"][:] /= 4  # a mean near 1 would magnify rounding
    problem.check_gradient(threads=[2])


def test_given_means_replace_the_measured_ones():
    means = np.linspace(0.1, 0.9, 20)
    problem = Problem.draw((9, 20, 4), 50, np.float64, "sigmoid", unit_means=means, **SPARSITY)
    problem.check_gradient()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("extra", [{}, {"label_smoothing": 0.1}, SPARSITY])
def test_noise_leaves_targets_that_are_the_inputs_clean(target, dtype, sparse, extra):
    problem = Problem.draw((21, 9, 21), 60, dtype, "sigmoid", "sigmoid", noise=0.5, **extra)
    problem.T = problem.X = abs(problem.X)
    problem.check_training(SOLVERS["sgd"].having(16), sparse=sparse, threads=[2])


def test_the_noise_is_normal_and_new_at_each_step():
    first, second = (twin.normal_draws(0, step, (500, 400)) for step in (0, 1))
    assert stats.kstest(first.ravel(), "norm").pvalue > 0.01
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs((one * other).mean()) < 0.01


@given(widths, heights, st.sampled_from([0, 0.1]))
def test_each_output_has_weights_for_its_two_terms(target, dtype, outputs, rows, smoothing):
    weights = np.random.RandomState(0).uniform(0, 3, (2, outputs))
    settings = {"output_weights": weights, "label_smoothing": smoothing, "weighted": True}
    Problem.draw((5, 8, outputs), rows, dtype, output="sigmoid", **settings).check_gradient()


def test_class_numbers_are_smoothed_like_one_hot_rows(target, dtype):
    problem = Problem.draw((5, 8, 19), 40, dtype, label_smoothing=0.1)
    classes = problem.T.argmax(axis=1).astype(np.int32)
    problem.T = np.eye(19)[classes]
    loss, gradient, _ = problem.expected_gradient()
    problem.T = source.labels(classes, 19)
    assert_close([problem.gradient()[0], *problem.gradient()[1]], [loss, *gradient], dtype)


def test_the_norm_keeps_its_digits_beside_a_large_mean(target):
    problem = Problem.draw((5, 40, 3), 20, np.float32, norm=True)
    expected = problem.expected_outputs()
    problem["biases.0"][:] += 1000
    np.testing.assert_allclose(problem.predict(), expected, atol=1e-3)


def test_a_gradient_whose_squares_overflow_is_still_clipped(target):
    problem = Problem.draw((5, 3), 8, np.float32, output="identity", loss="linear")
    problem.T *= 1e25
    problem.check_training(SOLVERS["sgd"].having(clip_norm=1.0))


DENSE, END = Operation("dense", (0,), (0, 1)), Operation("activation", (1,), (), "identity")
TABLE = (Parameter("w", (3, 3)), Parameter("b", (3,)))


@pytest.mark.parametrize(
    ("operations", "parameters", "message"),
    [
        ((DENSE,), TABLE, "ends with an activation"),
        ((DENSE, END._replace(function="swish")), TABLE, "no activation 'swish'"),
        ((DENSE, Operation("pool", (1,)), END), TABLE, "no operation 'pool'"),
        ((DENSE, END._replace(inputs=(0,))), TABLE, "must read buffer 1"),
        ((DENSE, Operation("add", (1, 1)), END), TABLE, "earlier dense operation"),
        ((DENSE, Operation("add", (1,)), END), TABLE, "needs 2 inputs"),
        ((DENSE, END), (*TABLE, TABLE[1]), "exactly one operation"),
        ((DENSE, END), (TABLE[0], Parameter("b", (4,))), "but needs"),
        ((DENSE, END), (Parameter("w", (3, 0)), Parameter("b", (0,))), "but needs"),
        ((DENSE, END._replace(function="softmax"), END._replace(inputs=(2,))), TABLE, "softmax"),
        (
            (DENSE, END._replace(function="tanh"), Operation("activation", (2,), (), "softmax")),
            TABLE,
            "writes over",
        ),
    ],
)
def test_a_graph_that_makes_no_sense_is_refused(operations, parameters, message):
    with pytest.raises(ValueError, match=message):
        engine.kernels(np.dtype(float)).Workspace(
            Plan(Graph(3, operations, parameters), "gradient")
        )


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Objective("hinge"), "no loss 'hinge'"),
        (Objective("poisson"), "needs an output activation"),
        (Objective(noise=1), "noise operation"),
        (Objective(sparsity_weight=1), "sparsity operation"),
        (Objective(output_weights=np.ones((2, 2))), "cross-entropy under a sigmoid"),
        (Objective("cross_entropy", output_weights=np.ones((2, 3))), r"shape \(2, 2\)"),
    ],
)
def test_an_objective_that_does_not_fit_is_refused_and_changes_nothing(objective, message):
    workspace = Problem.draw((3, 4, 2), 9, np.float64, output="sigmoid").workspace("loss")
    before = finish_epoch(workspace)
    with pytest.raises(ValueError, match=message):
        workspace.configure(objective)
    assert finish_epoch(workspace) == before

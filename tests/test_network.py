import itertools
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import twin
from problems import SOLVERS, Problem
from samples import assert_same_model, make, weights_of

from bpfast import Network, check_gradient
from bpfast.data.arrays import FLOAT64
from bpfast.engine import Objective
from bpfast.gradient_check import relative_difference
from bpfast.training.examples import examples_for

XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]


def network_of(problem):
    *hidden, output = (each.function for each in problem.graph.operations if each.function)
    layers = len(hidden) + 1
    weights, biases = problem.arrays[:layers], problem.arrays[layers : 2 * layers]
    net = Network(
        (len(weights[0]), *map(len, biases)),
        activation=hidden,
        output_activation=output,
        loss=problem.objective.loss,
        huber_delta=0.3,
        quantile=0.3,
    )
    net.weights, net.biases = weights, biases
    return net


def test_mazurs_worked_example(target):
    net, x, t = Network((2, 2, 2)), [[0.05, 0.10]], [[0.01, 0.99]]
    net.weights = [[[0.15, 0.25], [0.20, 0.30]], [[0.40, 0.50], [0.45, 0.55]]]
    net.biases = [[0.35, 0.35], [0.60, 0.60]]
    assert round(net.train(x, t, epochs=1, learning_rate=0.5).loss[0], 9) == 0.298371109
    assert net.weights[0][:, 0].round(9).tolist() == [0.149780716, 0.199561432]
    assert net.weights[0].round(8).ravel()[1:].tolist() == [0.24975114, 0.19956143, 0.29950229]
    assert net.weights[1].round(9).tolist() == [
        [0.35891648, 0.511301270],
        [0.408666186, 0.561370121],
    ]
    assert round(net.loss_and_gradient(x, t)[0], 9) == 0.280471447


def test_han_and_kambers_worked_example(target):
    net, x = Network((3, 2, 1)), [[1, 0, 1]]
    net.weights[0][:], net.biases[0][:] = [[0.2, -0.3], [0.4, 0.1], [-0.5, 0.2]], [-0.4, 0.2]
    net.weights[1][:], net.biases[1][:] = [[-0.3], [-0.2]], 0.1
    output = net.predict(x).item()
    assert round(output, 3) == 0.474
    # The book's 0.1311 comes from the output rounded to 0.474. Unrounded, the signal is 0.13117.
    assert net.error_signals(x, [1])[1].item() == pytest.approx(
        output * (1 - output) ** 2, rel=1e-14
    )
    assert int(net.error_signals(x, [1])[1].item() * 10**4) == 1311
    net.train(x, [1], epochs=1, learning_rate=0.9)
    assert net.weights[1].round(3).tolist() == [[-0.261], [-0.138]]
    assert net.biases[1].round(3) == 0.218


@pytest.mark.parametrize("hidden", twin.HIDDEN)
@pytest.mark.parametrize(("output", "loss"), [p for p in twin.PAIRINGS if p[1] != "linear"])
def test_gradients_match_central_differences(hidden, output, loss):
    problem = Problem.draw((3, 5, 4, 3), 6, np.float64, hidden, output, loss)
    net = network_of(problem)
    assert check_gradient(net, problem.X, problem.T) < 1e-8
    assert check_gradient(net, problem.X, problem.T, weight_decay=0.1) < 1e-8
    examples = examples_for(net.bind(FLOAT64), problem.X, problem.T, loss)
    assert relative_difference(net, examples, problem.objective._replace(dropout=0.3)) < 1e-8
    net.activation = ("sigmoid", hidden)
    sparse = problem.objective._replace(weight_decay=0.1, sparsity_target=0.05, sparsity_weight=3)
    assert relative_difference(net, examples, sparse) < 1e-8


def test_the_published_gradient_check_holds(random):
    X = random.uniform(0.1, 0.9, (10, 16))
    net = Network((16, 5, 16), random_state=0)
    objective = Objective(weight_decay=1e-4, sparsity_target=0.01, sparsity_weight=3)
    examples = examples_for(net.bind(FLOAT64), X, X, net.loss)
    assert relative_difference(net, examples, objective, epsilon=1e-4) < 1e-9


def test_check_gradient_notices_a_kink():
    net = Network((1, 1, 1), activation="relu", init="uniform", init_scale=0)
    net.weights[1][:] = 1
    assert check_gradient(net, [[1]], [1]) > 0.1


@pytest.mark.parametrize("rows", [1, 700])
def test_each_step_of_the_method_is_the_twins(rows):
    problem = Problem.draw((6, 20, 9, 3), rows, np.float64, reduction="sum")
    net, (loss, gradient, signals) = network_of(problem), problem.expected_gradient()
    outputs = twin.forward(problem.graph, problem.arrays, problem.X).values[::2]
    signals = [signals[buffer] for buffer in (1, 3, 5)]
    our_loss, weights, biases = net.loss_and_gradient(problem.X, problem.T, reduction="sum")
    ours = [
        our_loss,
        *net.forward(problem.X),
        *net.error_signals(problem.X, problem.T),
        *weights,
        *biases,
    ]
    for actual, expected in zip(ours, [loss, *outputs, *signals, *gradient], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("sizes", [(4, 3), (4, 9, 6, 3)])
@pytest.mark.parametrize("output", twin.OUTPUTS)
def test_input_gradient_matches_central_differences(output, sizes):
    X, net = make(rows=300)[0], Network(sizes, output_activation=output, random_state=0)
    numeric = [
        (net.predict(X + step) - net.predict(X - step))[:, 1] / 2e-6 for step in 1e-6 * np.eye(4)
    ]
    np.testing.assert_allclose(net.input_gradient(X, 1), np.transpose(numeric), atol=1e-7)


def test_equal_starting_weights_stay_equal_and_random_ones_do_not():
    equal, unequal = Network((2, 3, 1)), Network((2, 3, 1), init="normal", random_state=0)
    for array in equal.weights + equal.biases:
        array[:] = 0.3
    for net in (equal, unequal):
        net.train(*XOR, epochs=300, solver="adam", learning_rate=0.1, batch_size=None)
    assert not np.ptp(equal.weights[0], axis=1).any()
    assert not np.allclose(equal.weights[0], 0.3)
    assert np.ptp(unequal.weights[0], axis=1).min() > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.5},
        {"momentum": 0.9},
        {"batch_size": None, "reduction": "sum", "learning_rate": 1},
        {"solver": "adam", "batch_size": 2, "learning_rate": 0.02},
        {"solver": "rprop"},
        {"solver": "lbfgs"},
    ],
)
def test_xor_is_learnt_to_the_target_error(options):
    net = Network((2, 5, 1), random_state=0)
    history = net.train(*XOR, epochs=50_000, target_error=1e-3, **options)
    assert history.converged
    assert history.loss[-1] <= 1e-3 < min(history.loss[:-1])
    assert history.epochs == len(history.loss)
    assert net.predict(XOR[0]).round().ravel().tolist() == XOR[1]


@pytest.mark.parametrize(
    ("batch_size", "reduction"), list(itertools.product([1, 7, None], ["mean", "sum"]))
)
def test_updates_are_the_textbooks(batch_size, reduction):
    problem = Problem.draw(
        (3, 6, 2),
        20,
        np.float64,
        "sigmoid",
        "sigmoid",
        "squared_error",
        weighted=True,
        weight_decay=0.01,
        reduction=reduction,
    )
    if reduction == "mean":
        problem.objective = problem.objective._replace(mean_weight=problem.sample_weight.mean())
    expected, _ = problem.expected(
        SOLVERS["momentum"].having(batch_size, learning_rate=0.1, momentum=0.5), 3
    )
    net = network_of(problem)
    net.train(
        problem.X,
        problem.T,
        epochs=3,
        batch_size=batch_size,
        momentum=0.5,
        weight_decay=0.01,
        reduction=reduction,
        sample_weight=problem.sample_weight,
        shuffle=False,
    )
    np.testing.assert_allclose(
        weights_of(net), np.concatenate([a.ravel() for a in expected]), atol=1e-13
    )


@pytest.mark.parametrize(
    "options", [{"momentum": 0.9}, {"solver": "adam", "batch_size": 16}, {"solver": "rprop"}]
)
def test_a_second_train_goes_on_from_the_first(options):
    X, T = make("multilabel")
    whole, parts = (Network((4, 6, 3), random_state=0) for _ in range(2))
    whole.train(X, T, epochs=6, **options)
    parts.train(X, T, epochs=2, **options)
    parts.train(X, T, epochs=2, **options)
    parts = pickle.loads(pickle.dumps(parts))
    parts.train(X, T, epochs=2, **options)
    assert_same_model(parts, whole)
    assert parts.loss_curve == whole.loss_curve


@pytest.mark.parametrize(
    ("init", "scale", "deviation", "has_biases"),
    [
        ("glorot", None, (2 / 500) ** 0.5, False),
        ("he", None, 0.1, False),
        ("uniform", None, 0.1 / 3**0.5, True),
        ("uniform", 3, 3**0.5, True),
        ("normal", None, 0.01, True),
        ("normal", 2, 2, True),
    ],
)
def test_starting_weights_have_their_stated_spread(init, scale, deviation, has_biases):
    net = Network((200, 300), init=init, init_scale=scale, random_state=0)
    assert net.weights[0].std() == pytest.approx(deviation, rel=0.01)
    assert net.biases[0].any() == has_biases


def test_weights_written_in_place_or_replaced_take_effect():
    net = Network((2, 1), output_activation="identity", precision="float32")
    net.predict([[1, 1]])
    net.weights[0].ravel()[:] = 2
    assert net.predict([[1, 1]]) == 4
    net.weights[0] = shared = np.asfortranarray([[1], [5]])
    assert net.predict([[1, 1]]) == 6
    shared[0] = 2
    assert net.predict([[1, 1]]) == 7


def test_frames_and_a_vector_of_targets_are_taken():
    X, y = make("regression")
    first, second = (Network((4, 3, 1), random_state=0) for _ in range(2))
    first.train(pd.DataFrame(X), pd.Series(y), epochs=2)
    second.train(X, y[:, None], epochs=2)
    assert_same_model(first, second)


def test_auto_precision_is_fixed_by_the_first_training():
    net = Network((2, 1), precision="auto")
    net.train(np.float32(XOR[0]), XOR[1], epochs=1)
    net.train(np.float64(XOR[0]), XOR[1], epochs=1)
    assert net.weights[0].dtype == np.float32


def test_a_minimum_above_the_target_error_is_not_convergence():
    history = Network((2, 1), random_state=0).train(
        *XOR, epochs=500, solver="lbfgs", target_error=0.01
    )
    assert history.epochs < 500
    assert not history.converged


def test_verbose_shows_a_bar_with_the_loss(capsys):
    history = Network((2, 1)).train(*XOR, epochs=3, verbose=True)
    assert f"loss={history.loss[-1]:.6g}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: Network((2, 2), loss="cross_entropy", output_activation="tanh"),
            "'cross_entropy' makes no sense with output_activation='tanh'",
        ),
        (lambda: Network((2, 2), loss="poisson"), "'poisson' makes no sense"),
        (lambda: Network((2, 1), output_activation="softmax"), "no sense with one output"),
        (lambda: Network((2,)), "'layer_sizes'"),
        (
            lambda: Network((2, 3, 1), activation=["relu", "tanh"]),
            "2 names, but there are 1 hidden",
        ),
        (lambda: Network((2, 1), init_scale=1), "init_scale needs"),
        (lambda: Network((2, 1)).train(*XOR, epochs=0), "'epochs'"),
        (
            lambda: Network((2, 1)).train(*XOR, epochs=1, solver="adam", momentum=0.5),
            "momentum needs",
        ),
        (
            lambda: Network((2, 2)).train(*XOR, epochs=1),
            "T has 1 columns, but the network has 2 outputs",
        ),
        (lambda: Network((3, 1)).predict(XOR[0]), "X has 2 columns, but the network has 3 inputs"),
        (lambda: Network((2, 1)).train(XOR[0], [0], epochs=1), "T has 1 rows, but X has 4"),
        (
            lambda: Network((2, 1), loss="cross_entropy").train(XOR[0], [0, 1, 2, 3], epochs=1),
            r"T in \[0, 1\]",
        ),
        (
            lambda: Network((2, 2), loss="cross_entropy", output_activation="softmax").train(
                XOR[0], XOR[0], epochs=1
            ),
            "sum to 1",
        ),
        (lambda: Network((2, 1)).input_gradient(XOR[0], 1), "outputs are 0 to 0"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_network_imports_neither_scikit_learn_nor_scipy():
    program = (
        "import sys, bpfast; bpfast.Network((1, 2, 1)).train([[1]], [1], epochs=1);"
        "sys.exit('sklearn' in sys.modules or 'scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_refused_change_of_solver_keeps_the_old_solvers_state():
    refused, untouched = (Network((2, 4, 1), random_state=0) for _ in range(2))
    for net in (refused, untouched):
        net.train(*XOR, epochs=3, solver="adam")
    kept, refused.weights[0][0, 0] = refused.weights[0][0, 0], np.nan
    with pytest.raises(ValueError, match=r"weights\[0\] contains NaN"):
        refused.train(*XOR, epochs=1, solver="rprop")
    refused.weights[0][0, 0] = kept
    for net in (refused, untouched):
        net.train(*XOR, epochs=3, solver="adam")
    assert_same_model(refused, untouched)

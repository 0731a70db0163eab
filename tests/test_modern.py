"""The modern MLP's layers and training, through each door."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from samples import assert_same_model, make, mlp, weights_of

import bpfast

X, y = make(rows=120)
LABELS = (y + 5) // 10
LAYERS = {"activation": "gelu", "layer_norm": True, "residual": True}
TRAINING = {
    "weight_decay": 0.1,
    "clip_norm": 0.5,
    "average": 0.9,
    "dropout": 0.1,
    "label_smoothing": 0.1,
}


def network(sizes=(4, 8, 8, 3), **settings):
    usual = {"output_activation": "softmax", "loss": "cross_entropy", "random_state": 0}
    return bpfast.Network(sizes, **usual | LAYERS | settings)


def test_parameters_are_the_models_own_arrays_by_name():
    net = network()
    parameters, before = net.parameters, net.predict(X)
    assert list(parameters)[:5] == ["weights.0", "biases.0", "gains.0", "shifts.0", "weights.1"]
    assert len(parameters) == 10
    parameters["gains.1"] *= 2
    assert not np.allclose(net.predict(X), before)
    net.train(X, LABELS, epochs=1)
    assert all(net.parameters[name] is array for name, array in parameters.items())
    assert parameters["shifts.0"].any()


def test_forward_gives_each_layer_with_its_residual():
    net = network(activation="relu", layer_norm=False)
    x, first, second, outputs = net.forward(X)
    np.testing.assert_allclose(
        second, first + np.maximum(first @ net.weights[1] + net.biases[1], 0), atol=1e-14
    )
    np.testing.assert_array_equal(outputs, net.predict(x))


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_the_gradient_check_covers_gains_and_shifts(activation):
    net = network(activation=activation)
    assert bpfast.check_gradient(net, X[:9], LABELS[:9], weight_decay=0.1) < 1e-8


def test_the_sparsity_term_is_in_the_loss_and_its_gradient():
    net, terms = network(activation="sigmoid"), {"sparsity_target": 0.1, "sparsity_weight": 3}
    means = net.forward(X)[1].mean(axis=0)
    divergence = (0.1 * np.log(0.1 / means) + 0.9 * np.log(0.9 / (1 - means))).sum()
    plain, sparse = (net.loss_and_gradient(X, LABELS, **each)[0] for each in ({}, terms))
    assert sparse - plain == pytest.approx(3 * divergence)
    assert bpfast.check_gradient(net, X[:9], LABELS[:9], **terms) < 1e-8


@pytest.mark.parametrize("hold", [list, np.uint8, np.float32, lambda t: t[:, None]])
def test_class_numbers_are_their_one_hot_rows(hold):
    numbered, one_hot = network(), network()
    numbered.train(X, hold(LABELS), epochs=2)
    one_hot.train(X, np.eye(3)[LABELS], epochs=2)
    assert_same_model(numbered, one_hot)


@pytest.mark.parametrize("solver", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("precision", ["float64", "float32", "bfloat16"])
def test_short_calls_a_file_and_a_pickle_all_equal_one_long_call(solver, precision, tmp_path):
    whole, parts = (network(precision=precision) for _ in range(2))
    options = TRAINING | {"solver": solver, "batch_size": 32}
    whole.train(X, LABELS, epochs=4, **options)
    parts.train(X, LABELS, epochs=1, **options)
    parts.train(X, LABELS, epochs=1, **options)
    bpfast.save(parts, tmp_path / "net")
    parts = bpfast.load(tmp_path / "net")
    parts.train(X, LABELS, epochs=1, **options)
    parts = pickle.loads(pickle.dumps(parts))
    parts.train(X, LABELS, epochs=1, **options)
    assert_same_model(parts, whole)
    assert parts.loss_curve == whole.loss_curve


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "options", [{}, {"solver": "adam", "dropout": 0.2, "clip_norm": 0.1}], ids=str
)
def test_the_short_cut_of_repeated_calls_changes_no_bit(rows, options):
    quick, slow = network(), network()
    for step, rate in enumerate([0.1, 0.1, 0.05, None, 0.1]):
        part = slice(step, step + rows)
        for net in (quick, slow := copy.deepcopy(slow)):
            net.train(X[part], LABELS[part], epochs=1, batch_size=8, learning_rate=rate, **options)
            net.biases[0] += 0.01
    assert_same_model(quick, slow)
    assert quick.loss_curve == slow.loss_curve


def test_an_edit_restarts_the_running_mean():
    net = network()
    net.train(X, LABELS, epochs=2, average=0.99)
    net.weights[0][:] = 7
    net.train(X, LABELS, epochs=1, average=0.99, learning_rate=1e-12)
    np.testing.assert_allclose(net.weights[0], 7)


@pytest.mark.parametrize("average", [None, 0.8])
def test_validation_stops_with_the_best_weights(average, random):
    net, noise = network(), random.randint(3, size=120)
    history = net.train(
        X[:60],
        noise[:60],
        epochs=500,
        solver="adamw",
        learning_rate=0.02,
        batch_size=10,
        average=average,
        validation=(X[60:], noise[60:]),
        patience=4,
    )
    assert history.converged
    assert history.epochs == len(history.validation_loss) == np.argmin(history.validation_loss) + 5
    assert net.loss_and_gradient(X[60:], noise[60:])[0] == pytest.approx(
        min(history.validation_loss)
    )


@pytest.mark.parametrize("solver", ["lbfgs", "bfgs", "adamw", "muon"])
@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
def test_each_solver_trains_the_modern_layers(solver, hold):
    model = mlp(
        bpfast,
        hidden_layer_sizes=(16, 16),
        solver=solver,
        learning_rate_init=0.02,
        max_iter=60,
        label_smoothing=0.05,
        weight_decay=1e-4,
        **LAYERS,
    )
    assert model.fit(hold(X), y).score(X, y) > 0.95
    assert model.network_.parameters["shifts.1"].any()


def test_a_handle_takes_every_option():
    options = TRAINING | {"schedule": "cosine", "warmup": 0.1, "betas": (0.8, 0.9), "steps": 9}
    net = network()
    before = weights_of(net)
    bpfast.Handle(net, solver="adamw", batch_size=4, **options).close()
    np.testing.assert_array_equal(weights_of(net), before)


def train(**options):
    return lambda net: net.train(X, options.pop("T", LABELS), epochs=1, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *(
            (train(solver="lbfgs", **{name: 0.5}), f"{name} needs a solver")
            for name in ("dropout", "clip_norm", "average", "warmup")
        ),
        (train(solver="rprop", schedule="cosine"), "cosine schedule needs"),
        (train(betas=(0.5, 0.5)), "betas needs"),
        (train(solver="adam", betas=(0.5,)), "'betas'"),
        (train(patience=3), "patience needs validation"),
        (train(validation=(X[:, :3], LABELS)), "In validation: X has 3 columns"),
        (train(T=LABELS + 1), "class numbers from 0 to 2, but row .* holds 3"),
        (train(T=LABELS / 4), "class numbers from 0 to 2"),
        (lambda net: net.step(X, np.ones((120, 3)), "lbfgs"), "'solver'"),
        (lambda net: net.backward(X, LABELS), "output_gradient has 1 columns"),
        (lambda net: net.step(X, np.full((120, 3), np.nan)), "output_gradient contains NaN"),
        (lambda net: net.loss_and_gradient(X, LABELS, sparsity_weight=1), "sigmoid units"),
        (lambda net: net.loss_and_gradient(X, LABELS, weight_decay=[1]), "'weight_decay'"),
        (lambda net: bpfast.Handle(net, schedule="cosine"), "number of steps"),
        (
            lambda _: network(loss="huber").train(X, LABELS, epochs=1, label_smoothing=0.1),
            "label_smoothing needs",
        ),
        (
            lambda _: mlp(bpfast, warm_start=True).fit(X, y).set_params(layer_norm=True).fit(X, y),
            "layer_norm is now True",
        ),
    ],
)
def test_what_makes_no_sense_is_refused_by_name_before_any_change(call, message):
    net, twin = network(), network()
    with pytest.raises(ValueError, match=message):
        call(net)
    assert net.train(X, LABELS, epochs=1).loss == twin.train(X, LABELS, epochs=1).loss


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [
        ((4, 8, 8, 1), 5),
        ((4, 8, 8, 7), 1),
        ((30, 90, 90, 7), 700),
        ((9, 700, 700, 3), 90),
        ((3000, 5, 40), 30),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_jacobian_is_each_outputs_input_gradient(sizes, rows, threads, random, monkeypatch):
    monkeypatch.setattr(bpfast.threads, "_cores_during", lambda *_: 3)
    net = network(sizes, output_activation="tanh", loss="huber", n_threads=threads)
    inputs = random.randn(rows, sizes[0])
    expected = np.stack([net.input_gradient(inputs, k) for k in range(sizes[-1])], axis=1)
    np.testing.assert_allclose(net.jacobian(inputs), expected, rtol=0, atol=1e-13)


STUDIES = {
    "error_signals": lambda net, X, T: net.error_signals(X, T),
    "loss_and_gradient": lambda net, X, T: net.loss_and_gradient(X, T, 0.1),
    "input_gradient": lambda net, X, T: net.input_gradient(X, 1),
    "jacobian": lambda net, X, T: net.jacobian(X),
    "backward": lambda net, X, T: net.backward(X, T),
}
CHANGES = {
    "nothing": lambda net: None,
    "a weight": lambda net: net.gains[0].fill(2),
    "an array": lambda net: net.weights.__setitem__(1, 2 * net.weights[1]),
    "the activation": lambda net: setattr(net, "activation", "tanh"),
    "the loss": lambda net: setattr(net, "loss", "huber"),
    "the precision": lambda net: setattr(net, "precision", "float32"),
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_repeated_study_equals_a_first_one(study, change):
    net, T = network(), np.eye(3)[LABELS]
    study(net, X[:9], T[:9])
    change(net)
    for rows in (slice(9, 18), slice(18, 27), slice(4), slice(0, 8, 2)):
        np.testing.assert_equal(
            study(net, X[rows], T[rows]), study(copy.deepcopy(net), X[rows], T[rows])
        )


@pytest.mark.parametrize("name", STUDIES)
def test_a_repeated_study_refuses_what_a_first_one_does(name):
    net, T, study = network(), np.eye(3)[LABELS[:9]], STUDIES[name]
    bad = [(X[:9] * np.nan, T, "X contains NaN")]
    if name in ("error_signals", "loss_and_gradient"):
        bad += [
            (X[:9], 2 * T, r"in \[0, 1\]"),
            (X[:9], T / 2, "sum to 1"),
            (X[:9], T * np.nan, "NaN"),
        ]
    for rows, targets, message in bad:
        study(net, X[:9], T)
        with pytest.raises(ValueError, match=message):
            study(net, rows, targets)
    study(net, X[:9], T)
    net.weights[1][0, 0] = np.nan
    with pytest.raises(ValueError, match=r"weights\[1\] contains NaN"):
        study(net, X[:9], T)

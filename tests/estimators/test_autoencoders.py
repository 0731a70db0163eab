import numpy as np
import pytest
import scipy.sparse
import twin
from problems import graph_of
from samples import assert_same_model
from sklearn.datasets import load_digits

from bpfast import SparseAutoencoder, StackedAutoencoderClassifier
from bpfast.engine import Objective

X, y = load_digits(return_X_y=True)
X = X / 16


@pytest.mark.parametrize(("decoder", "output"), [("sigmoid", "sigmoid"), ("linear", "identity")])
def test_the_loss_is_the_stated_objective_over_the_whole_set(decoder, output):
    model = SparseAutoencoder(9, decoder=decoder, max_iter=15, random_state=0).fit(X)
    network = model.network_
    objective = Objective(weight_decay=1e-4, sparsity_target=0.01, sparsity_weight=3)
    graph = graph_of((64, 9, 64), "sigmoid", output, sparse_layer=0)
    expected = twin.backpropagate(graph, network.weights + network.biases, objective, X, X)[0]
    assert model.loss_ == model.loss_curve_[-1] == pytest.approx(expected, rel=1e-12)
    assert model.n_iter_ == 15
    assert model.components_.shape == (9, 64)


def test_weights_start_within_the_stated_bound_and_biases_at_zero():
    network = SparseAutoencoder(30, tol=1e9, random_state=0).fit(X).network_
    assert np.abs(network.weights[0]).max() == pytest.approx(np.sqrt(6 / 95), rel=2e-3)
    assert not network.biases[0].any()


@pytest.mark.parametrize("solver", ["lbfgs", "adam", "sgd"])
def test_codes_are_sparse_and_reconstruct_the_input(solver):
    rate = 0.02 if solver == "adam" else None
    model = SparseAutoencoder(
        30,
        sparsity_target=0.1,
        solver=solver,
        max_iter=150,
        learning_rate_init=rate,
        random_state=0,
    ).fit(X)
    codes = model.transform(X)
    error = ((model.inverse_transform(codes) - X) ** 2).sum(axis=1).mean() / 2
    assert codes.mean(axis=0) == pytest.approx(0.1, abs=0.02)
    assert error < X.var(axis=0).sum() / 4
    assert model.score(X) == pytest.approx(-error)


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_saturated_units_keep_the_loss_finite(solver, precision):
    rows = 1e4 + X[:100]
    model = SparseAutoencoder(
        decoder="linear", solver=solver, max_iter=3, precision=precision, random_state=0
    ).fit(rows)
    assert (model.transform(rows) == 1).all(axis=0).any()
    assert np.isfinite(model.loss_curve_).all()


@pytest.mark.parametrize("model", [SparseAutoencoder(), StackedAutoencoderClassifier()])
@pytest.mark.parametrize("rows", [X * 16, X - 0.5])
def test_the_sigmoid_decoder_refuses_input_outside_its_range(model, rows):
    with pytest.raises(ValueError, match=r"\[0, 1\].*MinMaxScaler.*decoder='linear'"):
        model.fit(rows, y)


def test_sparse_input_gives_the_dense_result():
    sparse, dense = (
        SparseAutoencoder(max_iter=10, random_state=0).fit(rows)
        for rows in (scipy.sparse.csc_array(X), X)
    )
    assert_same_model(sparse, dense, 1e-9)


def test_the_stack_is_pretrained_layer_by_layer_and_then_fine_tuned():
    settings = {
        "hidden_layer_sizes": (32, 16),
        "max_iter": 60,
        "weight_decay": 1e-4,
        "random_state": 0,
    }
    labels = np.array(list("abcdefghij"))[y]
    frozen = StackedAutoencoderClassifier(fine_tune=False, **settings).fit(X[::2], labels[::2])
    for codes in frozen.network_.forward(X)[1:3]:
        assert codes.mean() == pytest.approx(0.1, abs=0.02)
    tuned = StackedAutoencoderClassifier(**settings).fit(X[::2], labels[::2])
    assert tuned.loss_curve_[:60] == frozen.loss_curve_
    assert tuned.score(X[1::2], labels[1::2]) > max(0.9, frozen.score(X[1::2], labels[1::2]))

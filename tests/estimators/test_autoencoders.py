from functools import partial

import numpy as np
import pytest
import scipy.sparse
import twin
from problems import graph_of
from samples import assert_same_model
from sklearn.datasets import load_digits, load_wine, make_moons
from sklearn.preprocessing import minmax_scale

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


@pytest.mark.parametrize("load", [load_wine, partial(make_moons, 100, noise=0.1, random_state=0)])
def test_the_stacks_default_decay_lets_it_learn_a_small_table(load):
    data = load()
    rows, labels = data if isinstance(data, tuple) else (data.data, data.target)
    model = StackedAutoencoderClassifier((30, 30), random_state=0)
    assert model.fit(minmax_scale(rows), labels).score(minmax_scale(rows), labels) > 0.95


def test_a_deep_autoencoder_has_its_sparsity_term_on_the_code():
    model = SparseAutoencoder(
        6, hidden_layer_sizes=(30, 20), sparsity_target=0.2, max_iter=100, random_state=0
    ).fit(X)
    codes = model.transform(X)
    assert model.network_.layer_sizes == (64, 30, 20, 6, 20, 30, 64)
    assert codes.mean(axis=0) == pytest.approx(0.2, abs=0.02)
    np.testing.assert_allclose(model.inverse_transform(codes), model.network_.predict(X))
    assert len(model.get_feature_names_out()) == 6


@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
def test_score_samples_marks_rows_unlike_those_of_training(hold, random):
    model = SparseAutoencoder(sparsity_target=0.1, max_iter=60, random_state=0).fit(X)
    odd = random.permutation(X[:50].T).T
    scores = model.score_samples(hold(np.r_[X, odd]))
    np.testing.assert_allclose(scores[:-50], -((model.network_.predict(X) - X) ** 2).sum(1) / 2)
    assert scores[-50:].max() < np.quantile(scores[:-50], 0.01)


@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
def test_noise_teaches_an_autoencoder_to_remove_it(hold, random):
    settings = {"solver": "adam", "learning_rate_init": 0.02, "max_iter": 40, "random_state": 0}
    noisy = X + 0.5 * random.randn(*X.shape)
    plain, denoising = (
        SparseAutoencoder(40, sparsity_weight=0, noise=noise, **settings).fit(hold(X))
        for noise in (0, 0.5)
    )
    errors = [((model.network_.predict(noisy) - X) ** 2).mean() for model in (plain, denoising)]
    assert errors[1] < 0.8 * errors[0]
    with pytest.raises(ValueError, match="noise needs a solver such as"):
        SparseAutoencoder(noise=0.1).fit(X)


def test_calls_of_partial_fit_equal_one_fit():
    settings = {"solver": "adam", "noise": 0.1, "hidden_layer_sizes": 9, "random_state": 0}
    model = SparseAutoencoder(4, max_iter=2, **settings).fit(X).partial_fit(X).partial_fit(X)
    assert_same_model(model, SparseAutoencoder(4, max_iter=4, **settings).fit(X))
    assert not hasattr(SparseAutoencoder(), "partial_fit")
    with pytest.raises(ValueError, match="For a new shape"):
        model.set_params(n_components=5).partial_fit(X)

"""What the MLP estimators have beyond scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import twin
from problems import graph_of
from samples import KINDS, assert_same_model, make, mlp
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

import bpfast


@pytest.mark.parametrize(
    ("kind", "class_weight"),
    [
        ("multiclass", "balanced"),
        ("multiclass", {5: 4}),
        ("binary", {"no": 0.1}),
    ],
)
def test_class_weight_is_the_matching_sample_weight(kind, class_weight):
    X, y = make(kind)
    expected = mlp(bpfast, batch_size=32).fit(X, y, compute_sample_weight(class_weight, y))
    assert_same_model(
        mlp(bpfast, batch_size=32, class_weight=class_weight).fit(X, y), expected, 1e-12
    )


@pytest.mark.parametrize(
    ("class_weight", "expected"), [("balanced", [0.5, 0.5]), ({1: 9}, [0.25, 0.5])]
)
@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csr_array])
def test_class_weights_act_on_each_labels_own_term(class_weight, expected, hold):
    Y = np.column_stack([np.arange(200) < 50, np.arange(200) < 20]).astype(int)
    model = mlp(bpfast, solver="lbfgs", max_iter=99, tol=1e-9, class_weight=class_weight)
    assert model.fit(np.zeros((200, 1)), hold(Y)).predict_proba([[0]])[0] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize(
    ("labels", "key"), [(["1", "2"], "2"), (["1", "2"], 2), (["01", "1"], "1"), ([1.0, 2.0], 2)]
)
def test_a_class_weight_finds_its_label_in_any_spelling(labels, key):
    model = mlp(bpfast, solver="lbfgs", class_weight={key: 9}).fit(np.zeros((40, 1)), labels * 20)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.9, abs=1e-3)


def test_a_class_weight_for_no_class_is_refused():
    with pytest.raises(ValueError, match=r"class_weight has the keys \['maybe'\]"):
        mlp(bpfast, class_weight={"maybe": 2, "no": 1}).fit(*make("binary"))


@pytest.mark.parametrize("kind", KINDS)
def test_own_validation_rows_are_scored_and_all_of_x_is_trained_on(kind, random):
    X, y = make(kind, 260)
    weights = random.rand(60)
    model = mlp(bpfast, kind, early_stopping=True)
    model.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:], sample_weight_val=weights)
    assert model.best_validation_score_ == pytest.approx(model.score(X[200:], y[200:], weights))
    assert model.loss_curve_ == mlp(bpfast, kind).fit(X[:200], y[:200]).loss_curve_


@pytest.mark.parametrize(
    ("scoring", "measure"),
    [
        ("loss", lambda model, X, y: -metrics.log_loss(y, model.predict_proba(X))),
        ("f1_macro", lambda model, X, y: metrics.f1_score(y, model.predict(X), average="macro")),
        (None, lambda model, X, y: model.predict_proba(X)[:, 0].std()),
    ],
)
def test_scoring_chooses_the_weights(scoring, measure):
    X, y = make()
    X = pd.DataFrame(X, columns=list("abcd"))
    model = mlp(
        bpfast, early_stopping=True, scoring=scoring or measure, learning_rate_init=0.1
    ).fit(X, y)
    rows = model.network_.state.split[1]
    assert measure(model, X.iloc[rows], y[rows]) == pytest.approx(max(model.validation_scores_))


def test_dropout_regularises_training_and_not_prediction(random):
    X, y = random.randn(100, 20), random.randint(2, size=100)
    plain, dropped = (
        mlp(bpfast, hidden_layer_sizes=50, max_iter=200, dropout=rate).fit(X, y)
        for rate in (0, 0.7)
    )
    assert dropped.loss_ > 1.5 * plain.loss_
    expected = twin.forward(
        graph_of((20, 50, 1), "relu", "sigmoid"), dropped.coefs_ + dropped.intercepts_, X
    ).values[-1]
    np.testing.assert_allclose(dropped.predict_proba(X)[:, 1:], expected)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_max_time_stops_with_a_usable_model(solver):
    X, y = make(rows=100_000)
    model = mlp(
        bpfast, solver=solver, hidden_layer_sizes=50, max_iter=10**6, tol=0, max_time=1e-6
    ).fit(X, y)
    assert model.n_iter_ == 1
    assert model.t_ < len(X)
    assert np.isfinite(model.predict_proba(X[:5])).all()


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "selu", "softplus"])
def test_more_activations_learn(activation):
    X, _ = make()
    model = mlp(bpfast, "regression", activation=activation, solver="lbfgs", max_iter=200)
    assert model.fit(X, X[:, 0] ** 2).score(X, X[:, 0] ** 2) > 0.99


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"loss": "absolute_error"}, 0.5),
        ({"loss": "quantile", "quantile": 0.8}, 0.81),
        ({"loss": "huber", "huber_delta": 0.1}, 0.505),
    ],
)
def test_robust_losses_find_their_statistic(parameters, expected):
    y = np.r_[np.linspace(0, 1, 990), np.full(10, 1000)]
    model = mlp(bpfast, "regression", max_iter=300, n_iter_no_change=np.inf, **parameters)
    assert model.fit(np.zeros((1000, 1)), y).predict([[0]]) == pytest.approx(expected, abs=0.02)


def test_network_shares_the_estimators_arrays():
    X, y = make()
    model = mlp(bpfast).fit(X, y)
    assert model.network_.weights is model.coefs_
    model.intercepts_ = [b + 1 for b in model.intercepts_]
    np.testing.assert_array_equal(model.network_.forward(X)[-1], model.predict_proba(X))
    assert model.network_.input_gradient(X, 2).shape == X.shape

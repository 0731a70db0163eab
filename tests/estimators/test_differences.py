"""Where bpfast differs from scikit-learn on purpose: each right result."""

import numpy as np
import pytest
from samples import KINDS, assert_same_model, classes_for, make, mlp, weights_of
from sklearn.exceptions import ConvergenceWarning

import bpfast


def test_lbfgs_reports_the_loss_summed_over_outputs():
    X, y = make("multioutput")
    model = mlp(bpfast, "multioutput", solver="lbfgs", alpha=0).fit(X, y)
    assert model.loss_ == pytest.approx(((model.predict(X) - y) ** 2).sum(axis=1).mean() / 2)


def test_lbfgs_sees_an_unclipped_loss():
    model = mlp(bpfast, hidden_layer_sizes=(), solver="lbfgs", warm_start=True, tol=1e9, alpha=0)
    model.coefs_, model.intercepts_ = [np.array([[-500.0]])], [np.zeros(1)]
    assert model.fit([[-1], [1]], [0, 1]).loss_ == pytest.approx(500)


def test_weights_count_in_batches_of_one(random):
    X, y = random.randn(200, 4), np.arange(200) % 2
    model = mlp(bpfast, batch_size=1, alpha=0).fit(X, y, np.where(y, 100, 1))
    assert model.predict_proba(X)[:, 1].mean() > 0.95


def test_weights_count_across_calls_of_partial_fit():
    model, X = mlp(bpfast, learning_rate_init=0.01), np.zeros((1, 1))
    for step in range(1000):
        model.partial_fit(X, [step % 2], [9 if step % 2 else 1], classes=[0, 1])
    assert model.predict_proba(X)[0, 1] == pytest.approx(0.9, abs=0.02)


def test_rows_of_weight_zero_have_no_influence():
    (X, y), (other_X, other_y) = make(), make(seed=1)
    counts = np.arange(200) % 10 == 0
    other_X[counts], other_y[counts] = X[counts], y[counts]
    first, second = (
        mlp(bpfast, batch_size=10).fit(*data, counts) for data in ((X, y), (other_X, other_y))
    )
    assert_same_model(first, second)
    assert first.loss_curve_[-1] < first.loss_curve_[0]


def test_a_negative_weight_is_refused():
    with pytest.raises(ValueError, match="sample_weight must not be negative"):
        mlp(bpfast).fit(*make(), np.r_[-1, np.ones(199)])


@pytest.mark.parametrize("early_stopping", [False, True])
def test_divergence_raises_in_its_epoch_and_keeps_nothing(early_stopping, capsys):
    X, y = make("regression")
    model = mlp(
        bpfast,
        "regression",
        solver="sgd",
        batch_size=32,
        max_iter=200,
        verbose=True,
        early_stopping=early_stopping,
        activation="identity",
    )
    with pytest.raises(ValueError, match=r"non-finite.*lower the learning rate"):
        model.fit(X, y * 1e6)
    assert capsys.readouterr().out.count("Iteration") < 3
    assert not hasattr(model, "coefs_")


def test_a_partial_fit_that_diverges_leaves_the_weights_and_can_go_on():
    X, y = make("regression")
    model = mlp(bpfast, "regression", solver="sgd", batch_size=8).partial_fit(X, y)
    before = weights_of(model)
    with pytest.raises(ValueError, match="non-finite"):
        model.partial_fit(X, y * 1e200)
    np.testing.assert_array_equal(weights_of(model), before)
    assert model.partial_fit(X, y).loss_ < model.loss_curve_[0]


def test_early_stopping_rescues_weights_from_before_a_divergence():
    X, y = make("regression")

    def score_then_spoil(model, X_val, y_val):
        y[:] = 1e200
        return model.score(X_val, y_val)

    model = mlp(
        bpfast,
        "regression",
        solver="sgd",
        batch_size=2,
        early_stopping=True,
        scoring=score_then_spoil,
    )
    with pytest.warns(ConvergenceWarning, match="diverged in iteration 2"):
        model.fit(X, y)
    assert model.score(*make("regression")) > 0


@pytest.mark.parametrize(
    "parameters", [{}, {"solver": "sgd", "learning_rate": "invscaling"}, {"dropout": 0.2}]
)
@pytest.mark.parametrize("kind", KINDS)
def test_twenty_calls_of_one_epoch_equal_one_fit(kind, parameters):
    X, y = make(kind)
    parameters = parameters | {"batch_size": 32, "n_iter_no_change": np.inf}
    whole = mlp(bpfast, kind, max_iter=20, **parameters).fit(X, y)
    warm, partial = (
        mlp(bpfast, kind, max_iter=1, warm_start=True, **parameters),
        mlp(bpfast, kind, **parameters),
    )
    for _ in range(20):
        warm.fit(X, y)
        partial.partial_fit(X, y, **classes_for(kind, y))
    for model in (warm, partial):
        assert_same_model(model, whole)
        assert (model.loss_curve_, model.t_, model.n_iter_) == (whole.loss_curve_, whole.t_, 1)


def test_a_warm_fit_on_new_data_has_fresh_patience():
    X, y = make("regression")
    model = mlp(bpfast, "regression", max_iter=2000, warm_start=True, learning_rate_init=0.01).fit(
        X, y
    )
    assert model.n_iter_ < 2000
    assert model.fit(X, -5 * y).score(X, -5 * y) > 0.9
    assert model.best_loss_ == min(model.loss_curve_[-model.n_iter_ :])


def test_a_warm_fit_keeps_its_validation_rows():
    seen = []
    model = mlp(
        bpfast,
        max_iter=1,
        warm_start=True,
        early_stopping=True,
        scoring=lambda _, X, y: seen.append(X) or 0,
    )
    model.fit(*make()).fit(*make())
    np.testing.assert_array_equal(*seen)


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate_init": 0.1},
        {"alpha": 9},
        {"beta_1": 0},
        {"beta_2": 0.5},
        {"epsilon": 1},
        {"batch_size": 7},
        {"solver": "sgd"},
        {"dropout": 0.5},
        {"activation": "tanh"},
        {"class_weight": {-5: 9}},
    ],
)
def test_set_params_takes_effect_between_calls(change):
    X, y = make()
    changed, unchanged = (mlp(bpfast).partial_fit(X, y, classes=np.unique(y)) for _ in range(2))
    changed.set_params(**change).partial_fit(X, y)
    assert np.abs(weights_of(changed) - weights_of(unchanged.partial_fit(X, y))).max() > 1e-5


def test_a_changed_shape_is_not_ignored():
    model = mlp(bpfast, warm_start=True).fit(*make()).set_params(hidden_layer_sizes=3)
    with pytest.raises(ValueError, match="hidden_layer_sizes is now 3"):
        model.fit(*make())


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_log_probabilities_stay_finite(kind):
    X, y = make(kind)
    logs = mlp(bpfast, kind).fit(X, y).predict_log_proba(X * 1e4)
    assert np.isfinite(logs).all()
    assert logs.min() < -1000


@pytest.mark.parametrize("kind", KINDS)
def test_training_starts_from_assigned_weights(kind):
    X, y = make(kind)
    trained = mlp(bpfast, kind, max_iter=100).fit(X, y)
    model = mlp(bpfast, kind, hidden_layer_sizes=100, learning_rate_init=1e-9)
    model.coefs_, model.intercepts_ = (
        [w.copy() for w in trained.coefs_],
        [b.copy() for b in trained.intercepts_],
    )
    assert_same_model(model.partial_fit(X, y, **classes_for(kind, y)), trained, 1e-8)


def test_lbfgs_has_a_loss_curve_and_prints_it(capsys):
    model = mlp(bpfast, solver="lbfgs", verbose=True).fit(*make())
    assert len(model.loss_curve_) == model.n_iter_ == 10
    assert model.loss_curve_ == sorted(model.loss_curve_, reverse=True)
    assert f"Iteration 10, loss = {model.loss_:.8f}" in capsys.readouterr().out


def test_lbfgs_stops_early():
    X, y = make()
    model = mlp(bpfast, solver="lbfgs", early_stopping=True, n_iter_no_change=3, max_iter=200).fit(
        X, y
    )
    rows = model.network_.state.split[1]
    assert model.n_iter_ == len(model.validation_scores_) < 30
    assert (
        model.score(X[rows], y[rows])
        == model.best_validation_score_
        == max(model.validation_scores_)
    )

"""The same seed gives the installed scikit-learn's model."""

import inspect

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from samples import KINDS, assert_same_model, classes_for, make, mlp
from sklearn import neural_network

import bpfast

ACTIVATIONS = ["identity", "logistic", "tanh", "relu"]
# inputs, hidden layers, rows, batch size
SIZES = [
    (1, (1,), 9, 2),
    (3, (), 50, 1),
    (7, 17, 203, "auto"),
    (33, (65, 3), 131, 64),
    (16, (16, 32, 15), 97, 13),
    (130, (100,), 1301, 1200),
]
ATTRIBUTES = ["n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "n_features_in_"]
CURVES = ["loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"]
SINCE_1_7 = pytest.mark.skipif(
    "loss" not in neural_network.MLPRegressor().get_params(),
    reason="scikit-learn's MLPs have losses and sample weights from version 1.7",
)


def fit_both(kind, X, y, sample_weight=None, **parameters):
    models = (
        mlp(library, kind, **{"alpha": 0.1} | parameters) for library in (bpfast, neural_network)
    )
    weights = {} if sample_weight is None else {"sample_weight": sample_weight}
    return [model.fit(X, y, **weights) for model in models]


def assert_agree(ours, theirs, X, tolerance=1e-10):
    assert_same_model(ours, theirs, tolerance)
    for name in ATTRIBUTES:
        assert getattr(ours, name) == getattr(theirs, name), name
    for name in CURVES:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=tolerance), name
    for method in (
        ("predict_proba", "predict_log_proba") if hasattr(ours, "classes_") else ("predict",)
    ):
        actual, expected = getattr(ours, method)(X), getattr(theirs, method)(X)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=10 * tolerance, strict=True)


@pytest.mark.parametrize(("inputs", "hidden", "rows", "batch_size"), SIZES)
@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_sizes_agree(target, kind, solver, inputs, hidden, rows, batch_size):
    X, y = make(kind, rows, inputs)
    ours, theirs = fit_both(
        kind,
        X,
        y,
        solver=solver,
        hidden_layer_sizes=hidden,
        batch_size=batch_size,
        max_iter=20 if rows < 1000 else 5,
    )
    assert_agree(ours, theirs, X)
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))
    assert ours.predict(X).dtype == theirs.predict(X).dtype


@given(
    st.sampled_from(KINDS),
    st.fixed_dictionaries(
        {
            "activation": st.sampled_from(ACTIVATIONS),
            "solver": st.sampled_from(["sgd", "adam"]),
            "learning_rate": st.sampled_from(["constant", "invscaling", "adaptive"]),
            "momentum": st.sampled_from([0, 0.5]),
            "nesterovs_momentum": st.booleans(),
            "shuffle": st.booleans(),
            "early_stopping": st.booleans(),
            "tol": st.sampled_from([1e-4, 0.03]),
            "n_iter_no_change": st.sampled_from([1, 3, np.inf]),
            "beta_1": st.sampled_from([0, 0.9]),
            "power_t": st.sampled_from([0.1, 0.5]),
            "random_state": st.integers(0, 99),
        }
    ),
)
def test_any_settings_agree(kind, parameters):
    X, y = make(kind, 110)
    y = y == "yes" if kind == "binary" else y  # scikit-learn 1.6 cannot stop early on text labels
    assert_agree(
        *fit_both(kind, X, y, batch_size=32, max_iter=30, learning_rate_init=0.01, **parameters), X
    )


@pytest.mark.parametrize("kind", KINDS)
def test_float32_agrees(target, kind):
    X, y = make(kind, 230, 9)
    X = X.astype(np.float32)
    ours, theirs = fit_both(kind, X, y, activation="tanh", batch_size=50)
    assert_agree(ours, theirs, X, 5e-5)
    assert ours.coefs_[0].dtype == np.float32
    for dtype in (np.float32, np.float64):
        assert ours.predict(X.astype(dtype)).dtype == theirs.predict(X.astype(dtype)).dtype


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel", "regression"])
def test_lbfgs_agrees(kind, activation):
    X, y = make(kind)
    ours, theirs = fit_both(kind, X, y, solver="lbfgs", activation=activation, max_iter=25)
    assert_same_model(ours, theirs, 1e-8)
    assert (ours.n_iter_, ours.loss_) == (theirs.n_iter_, pytest.approx(theirs.loss_, abs=1e-8))


def test_lbfgs_stops_at_max_fun_where_scikit_learn_does():
    ours, theirs = fit_both("multiclass", *make(), solver="lbfgs", max_iter=100, max_fun=7)
    assert ours.n_iter_ == theirs.n_iter_ < 10


@SINCE_1_7
@pytest.mark.parametrize("outputs", [1, 3])
def test_poisson_agrees(outputs, random):
    X, _ = make()
    y = random.poisson(np.exp(X[:, :outputs])).squeeze()
    assert_agree(*fit_both("regression", X, y, loss="poisson", batch_size=64), X)


@SINCE_1_7
@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_sample_weights_agree_with_one_batch(kind, early_stopping, random):
    X, y = make(kind, 150)
    assert_agree(*fit_both(kind, X, y, 3 * random.rand(150), early_stopping=early_stopping), X)


@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_sparse_rows_agree(target, solver):
    X = scipy.sparse.random_array((230, 300), density=0.03, format="csr", rng=0)
    assert_agree(*fit_both("multiclass", X, make(rows=230)[1], solver=solver, batch_size=50), X)


@pytest.mark.parametrize("kind", KINDS)
def test_partial_fit_agrees_on_a_stream(kind):
    X, y = make(kind)
    models = [mlp(library, kind, alpha=0.1, shuffle=False) for library in (bpfast, neural_network)]
    for model in models:
        for rows in np.split(np.arange(200), [30, 60, 90, 91, 92, 150]):
            model.partial_fit(X[rows], y[rows], **classes_for(kind, y))
    assert_agree(*models, X)


def test_a_shared_random_state_is_left_where_scikit_learn_leaves_it():
    streams = [np.random.RandomState(3), np.random.RandomState(3)]
    for library, stream in zip((bpfast, neural_network), streams, strict=True):
        mlp(library, random_state=stream, early_stopping=True).fit(*make())
    assert streams[0].rand() == streams[1].rand()


@pytest.mark.parametrize("parameters", [{"learning_rate": "adaptive"}, {"early_stopping": True}])
def test_verbose_prints_the_same_lines(parameters, capsys):
    printed = []
    for library in (bpfast, neural_network):
        mlp(
            library,
            solver="sgd",
            verbose=True,
            tol=1,
            n_iter_no_change=1,
            max_iter=50,
            **parameters,
        ).fit(*make())
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "Stopping." in printed[0]


@SINCE_1_7
@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
@pytest.mark.parametrize("method", ["__init__", "fit", "partial_fit"])
def test_signatures_begin_with_scikit_learns(name, method):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(
                getattr(getattr(library, name)(), method)
            ).parameters.values()
        ]
        for library in (bpfast, neural_network)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "labels",
    [
        [True, False],
        [3.0, -1.0, 7.0],
        ["b", "a", "c"],
        np.array(["b", "a", "c"], object),
        np.array([7, 200], np.uint8),
        [5],
    ],
)
def test_any_label_type_comes_back(labels):
    X, _ = make(rows=30)
    y = np.resize(labels, 30)
    ours, theirs = fit_both("multiclass", X, y)
    np.testing.assert_array_equal(ours.classes_, theirs.classes_, strict=True)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X))


def test_sparse_multilabel_targets_give_sparse_predictions():
    X, y = make("multilabel")
    ours, theirs = fit_both("multilabel", X, scipy.sparse.csr_array(y))
    assert_same_model(ours, theirs, 1e-10)
    assert (ours.predict(X) != theirs.predict(X)).nnz == 0

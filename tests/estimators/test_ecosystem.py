"""The estimators among scikit-learn's checks, tests and tools."""

import copy
import os
import pickle
import re
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from samples import assert_same_model, make, mlp
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bpfast
from bpfast.threads import allowed_threads

SMALL = {"n_members": 2, "hidden_layer_sizes": 16}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        bpfast.MLPClassifier(),
        bpfast.MLPRegressor(),
        bpfast.MLPClassifier(solver="lbfgs", max_iter=15),
        bpfast.MLPRegressor(solver="sgd", learning_rate_init=0.01, activation="tanh"),
        bpfast.SparseAutoencoder(5, decoder="linear", max_iter=20),
        bpfast.SparseAutoencoder(5, decoder="linear", max_iter=20, solver="adam"),
        bpfast.StackedAutoencoderClassifier((8, 6), decoder="linear", max_iter=40),
        bpfast.TabularClassifier(**SMALL),
        bpfast.TabularRegressor(**SMALL),
    ]
)
def test_estimator_checks_pass(estimator, check):
    check(estimator)


# scikit-learn's tests that read its private state, and the one about a deliberate difference:
# bpfast raises an error where training diverges at once.
NOT_FOR_US = {
    "test_gradient",
    "test_learning_rate_warmstart",
    "test_adaptive_learning_rate",
    "test_mlp_diverging_loss",
}
SWAP = """
import sys, pytest, bpfast, sklearn.neural_network as theirs
theirs.MLPClassifier, theirs.MLPRegressor = bpfast.MLPClassifier, bpfast.MLPRegressor
pytest.main("--pyargs sklearn.neural_network.tests.test_mlp -rA --tb=no".split())
"""


def test_scikit_learns_own_mlp_tests_pass(tmp_path):
    printed = subprocess.run(
        [sys.executable, "-c", SWAP], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert set(re.findall(r"^(?:FAILED|ERROR) \S*::(\w+)", printed, re.M)) == NOT_FOR_US
    assert printed.count("\nPASSED") > 50


def test_grid_search_in_parallel_equals_the_serial_one():
    pipeline = make_pipeline(StandardScaler(), mlp(bpfast))
    scores = [
        GridSearchCV(
            pipeline, {"mlpclassifier__alpha": [0, 10]}, cv=2, n_jobs=jobs, scoring="neg_log_loss"
        )
        .fit(*make())
        .cv_results_["mean_test_score"]
        for jobs in (None, -1)
    ]
    np.testing.assert_array_equal(*scores)


@pytest.mark.skipif("OMP_NUM_THREADS" in os.environ, reason="joblib passes the user's limit on")
def test_joblib_workers_do_not_oversubscribe_the_cores():
    assert set(
        joblib.Parallel(n_jobs=-1)(joblib.delayed(allowed_threads)(None) for _ in range(4))
    ) == {1}


def test_calibration_and_bagging_work():
    X, y = make()
    assert CalibratedClassifierCV(mlp(bpfast, solver="lbfgs"), cv=2).fit(X, y).score(X, y) > 0.7
    X, y = make("regression")
    assert (
        BaggingRegressor(mlp(bpfast, "regression", solver="lbfgs"), 3, random_state=0)
        .fit(X, y)
        .score(X, y)
        > 0.8
    )


def test_autoencoders_work_in_a_pipeline():
    X, y = make()
    coder = bpfast.SparseAutoencoder(8, sparsity_target=0.3, random_state=0)
    pipeline = make_pipeline(
        MinMaxScaler(), coder, bpfast.StackedAutoencoderClassifier(8, random_state=0)
    )
    assert pipeline.set_output(transform="pandas").fit(X, y).score(X, y) > 0.8
    assert pipeline[-1].feature_names_in_[0] == "sparseautoencoder0"


def test_metadata_is_routed(random):
    (X, y), weights = make(), random.rand(200)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = make_pipeline(mlp(bpfast).set_fit_request(sample_weight="w")).fit(X, y, w=weights)
    assert_same_model(routed[0], mlp(bpfast).fit(X, y, weights))


def test_feature_names_are_checked():
    X, y = make()
    model = mlp(bpfast).fit(pd.DataFrame(X, columns=list("abcd")), y)
    with pytest.warns(UserWarning, match="valid feature names"):
        model.predict(X)
    with pytest.raises(ValueError, match="same order"):
        model.predict(pd.DataFrame(X, columns=list("bacd")))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_resumes_like_the_original_and_apart_from_it(duplicate):
    X, y = make()
    model = mlp(bpfast, batch_size=32).partial_fit(X, y, classes=np.unique(y))
    other = duplicate(model)
    assert_same_model(other.partial_fit(X, y), model.partial_fit(X, y))
    assert len(model.loss_curve_) == 2
    assert not hasattr(clone(model), "coefs_")


def test_a_model_mapped_read_only_predicts_and_trains(tmp_path):
    X, y = make()
    model = mlp(bpfast, warm_start=True, early_stopping=True).fit(X, y)
    joblib.dump(model, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    np.testing.assert_array_equal(mapped.predict_proba(X), model.predict_proba(X))
    assert_same_model(mapped.fit(X, y), model.fit(X, y))


@pytest.mark.subprocess
def test_with_no_callback_protocol_a_fit_works_and_callbacks_say_what_they_need():
    program = """
import sys, pytest, sklearn.base, sklearn.metrics, sklearn.model_selection
sys.modules["sklearn.callback"] = None
import bpfast
model = bpfast.MLPClassifier(solver="lbfgs").fit([[0], [1]], [0, 1])
with pytest.raises(ImportError, match="scikit-learn 1.9 or later"):
    model.set_callbacks(object())
"""
    subprocess.run([sys.executable, "-c", program], check=True)

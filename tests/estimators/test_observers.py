import inspect

import numpy as np
import pytest
from samples import assert_same_model, make, mlp, weights_of
from sklearn import config_context

import bpfast

protocol = pytest.importorskip("sklearn.callback", reason="scikit-learn has callbacks from 1.9")


class StopAfter(protocol.FitCallback):
    def __init__(self, iterations):
        self.left, self.events, self.copies = iterations, [], []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append("begin")

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.events.append("end")
        self.copies.append(fitted_estimator)
        self.left -= 1
        return self.left <= 0


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_a_callback_sees_each_iterations_model_and_can_stop(solver):
    callback = StopAfter(3)
    model = mlp(bpfast, solver=solver).set_callbacks(callback).fit(*make())
    assert callback.events == ["setup", "begin", *["begin", "end"] * 3, "end", "teardown"]
    assert_same_model(model, mlp(bpfast, solver=solver, max_iter=3).fit(*make()))
    assert_same_model(callback.copies[0], mlp(bpfast, solver=solver, max_iter=1).fit(*make()))


@pytest.mark.parametrize(
    "model",
    [
        bpfast.SparseAutoencoder(decoder="linear"),
        bpfast.StackedAutoencoderClassifier(5, decoder="linear"),
        bpfast.TabularClassifier(),
    ],
)
def test_a_callback_stops_the_other_estimators(model):
    callback = StopAfter(3)
    model.set_callbacks(callback).fit(*make())
    assert callback.events.count("begin") == callback.events.count("end") == 4
    assert not np.array_equal(weights_of(callback.copies[0]), weights_of(callback.copies[2]))


@pytest.mark.parametrize("model", [mlp(bpfast), bpfast.TabularClassifier()])
def test_weights_are_not_routed_to_a_callback_that_takes_none(model):
    (X, y), callback = make(), StopAfter(2)
    with config_context(enable_metadata_routing=True):
        model.set_callbacks(callback).fit(X, y, sample_weight=1 + np.arange(len(y)) % 3)
    assert callback.events.count("end") == 3


def test_scikit_learns_callbacks_work(capsys):
    X, y = make()
    # scikit-learn 1.10 renamed the monitor's argument and its log.
    older = "scoring" in inspect.signature(protocol.ScoringMonitor).parameters
    monitor = protocol.ScoringMonitor(**{"scoring" if older else "scoring_train": "accuracy"})
    model = mlp(bpfast).set_callbacks(protocol.ProgressBar(), monitor).fit(X, y)
    scores = [
        entry["accuracy"]
        for entry in getattr(monitor.get_logs(), "data" if older else "train_scores")
    ]
    assert len(scores) == 11
    assert model.score(X, y) in scores
    assert "100%" in capsys.readouterr().out

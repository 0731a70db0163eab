import os
import signal

import dask.array as da
import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from samples import KINDS, assert_same_model, make, mlp
from sklearn.callback import FitCallback
from sklearn.model_selection import GridSearchCV

import bpfast

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
CHUNKS = (90, 1, 0, 109)


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(silence_logs=60, **options) as cluster, Client(cluster) as client:
        yield client


def spread(X, chunks=CHUNKS):
    return da.from_array(X, (chunks, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_lbfgs_equals_the_local_fit(client, kind, random):
    (X, y), weights = make(kind), random.rand(200)
    settings = {"solver": "lbfgs", "alpha": 0.1} | (
        {"class_weight": "balanced"} if kind == "multiclass" else {}
    )
    remote = bpfast.distributed.fit(
        mlp(bpfast, kind, **settings), spread(X), da.from_array(y, 70), weights
    )
    local = mlp(bpfast, kind, **settings).fit(X, y, weights)
    assert_same_model(remote, local, 1e-10)
    assert remote.loss_curve_ == pytest.approx(local.loss_curve_, abs=1e-10)
    assert remote.score(X, y) == pytest.approx(local.score(X, y))


def test_the_autoencoders_means_are_those_of_the_whole_set(client, random):
    X = np.sort(random.rand(200, 6), axis=0)
    remote = bpfast.distributed.fit(
        bpfast.SparseAutoencoder(4, max_iter=8, random_state=0), spread(X)
    )
    assert_same_model(remote, bpfast.SparseAutoencoder(4, max_iter=8, random_state=0).fit(X), 1e-10)


def test_the_autoencoder_learns_by_adam(client, random):
    X, settings = (
        random.rand(600, 6),
        {
            "solver": "adam",
            "batch_size": 20,
            "max_iter": 10,
            "learning_rate_init": 0.02,
            "random_state": 0,
        },
    )
    remote = bpfast.distributed.fit(bpfast.SparseAutoencoder(4, **settings), spread(X, 300))
    assert remote.loss_ < 1.2 * bpfast.SparseAutoencoder(4, **settings).fit(X).loss_


@pytest.mark.parametrize(("solver", "rate"), [("adam", 0.003), ("sgd", 0.01)])
def test_averaging_keeps_up_with_the_local_fit_on_rows_sorted_by_class(client, solver, rate):
    X, y = make(rows=12_000)
    order = np.argsort(y[:6000])
    settings = {
        "solver": solver,
        "learning_rate_init": rate,
        "max_iter": 15,
        "hidden_layer_sizes": 30,
    }
    remote = bpfast.distributed.fit(mlp(bpfast, **settings), spread(X[order], 1500), y[order])
    local = mlp(bpfast, **settings).fit(X[order], y[order])
    assert remote.score(X[6000:], y[6000:]) > local.score(X[6000:], y[6000:]) - 0.01
    assert remote.t_ == local.t_


@pytest.mark.parametrize(
    ("kind", "scoring"), [("binary", None), ("multioutput", None), ("regression", "loss")]
)
def test_early_stopping_scores_rows_held_out_of_each_chunk(client, kind, scoring):
    X, y = make(kind)
    model = mlp(
        bpfast, kind, early_stopping=True, scoring=scoring, validation_fraction=0.2, max_iter=3
    )
    bpfast.distributed.fit(model, spread(X, 100), y)
    held = np.concatenate([np.random.RandomState(seed).permutation(100) < 20 for seed in range(2)])
    expected = (
        -((model.predict(X[held]) - y[held]) ** 2).mean() / 2
        if scoring
        else model.score(X[held], y[held])
    )
    assert model.best_validation_score_ == pytest.approx(expected)
    assert model.t_ == 3 * 160


class KillAWorker(FitCallback):
    def __init__(self, client):
        self.client, self.calls = client, 0

    def setup(self, estimator, context): ...
    def teardown(self, estimator, context): ...
    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context):
        self.calls += 1
        if self.calls == 2:
            held = self.client.has_what()
            os.kill(
                self.client.run(os.getpid)[max(held, key=lambda w: len(held[w]))], signal.SIGKILL
            )


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_a_killed_worker_does_not_change_the_result(client, solver):
    X, y = make()
    client.wait_for_workers(2)
    before = set(client.run(os.getpid).values())
    calm = bpfast.distributed.fit(mlp(bpfast, solver=solver, max_iter=5), spread(X), y)
    shaken = mlp(bpfast, solver=solver, max_iter=5).set_callbacks(KillAWorker(client))
    assert_same_model(bpfast.distributed.fit(shaken, spread(X), y), calm)
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != before


def test_rows_are_made_on_the_workers_and_stay_there(client):
    here = os.getpid()

    def rows(block):
        assert os.getpid() != here
        return block

    X, y = make()
    lazy = spread(X, 50).map_blocks(rows, meta=X[:0])
    assert bpfast.distributed.fit(mlp(bpfast, max_iter=2), lazy, y).n_iter_ == 2


def test_bad_rows_on_a_worker_leave_the_estimator_unfitted(client):
    X, y = make()
    X[150, 2], model = np.nan, mlp(bpfast)
    with pytest.raises(ValueError, match="X contains NaN"):
        bpfast.distributed.fit(model, spread(X), y)
    assert vars(model) == vars(mlp(bpfast))


def test_grid_search_runs_on_joblibs_dask_back_end(client):
    def search():
        return GridSearchCV(mlp(bpfast), {"alpha": [0, 9]}, cv=2, scoring="neg_log_loss").fit(
            *make()
        )

    with joblib.parallel_config("dask", n_jobs=2):
        remote = search()
    np.testing.assert_array_equal(
        remote.cv_results_["mean_test_score"], search().cv_results_["mean_test_score"]
    )

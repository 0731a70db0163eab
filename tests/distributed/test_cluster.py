import os
import signal
import threading
import time

import dask.array as da
import joblib
import numpy as np
import psutil
import pytest
from distributed import wait
from samples import assert_same_model, make, mlp
from sklearn.model_selection import GridSearchCV

import bpfast
from bpfast.distributed.cluster import Cluster

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
protocol = pytest.importorskip("sklearn.callback", reason="scikit-learn has callbacks from 1.9")
X, Y = make(rows=6000)


class AfterTwoEpochs(protocol.FitCallback):
    def __init__(self, action):
        # The lock shows that no callback is sent to a worker.
        self.action, self.calls, self.lock = action, 0, threading.Lock()

    def setup(self, estimator, context): ...
    def teardown(self, estimator, context): ...
    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context):
        self.calls += 1
        return self.calls == 2 and self.action()


def fitted(model):
    return bpfast.distributed.fit(model, da.from_array(X, 1500), da.from_array(Y, 2000))


def held_keys(client):
    return {key for held in client.has_what().values() for key in held}


def keys_once_settled(client, expected):
    for _ in range(200):
        keys = held_keys(client)
        if keys == expected:
            break
        time.sleep(0.05)
    return keys


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_a_killed_worker_does_not_change_the_result(client, layouts, solver):
    def kill():
        held = client.has_what()
        psutil.Process(client.run(os.getpid)[max(held, key=lambda w: len(held[w]))]).kill()

    before = set(client.run(os.getpid).values())
    calm, shaken = (mlp(bpfast, solver=solver, max_iter=4, batch_size=20) for _ in range(2))
    assert_same_model(fitted(calm), fitted(shaken.set_callbacks(AfterTwoEpochs(kill))))
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != before


@pytest.mark.parametrize("options", [{"solver": "lbfgs"}, {}, {"average": 0.9}])
def test_a_client_may_take_results_directly_from_the_workers(client, layouts, monkeypatch, options):
    # Arrays then arrive as views into a message, at any offset.
    usual, direct = (mlp(bpfast, max_iter=2, batch_size=20, **options) for _ in range(2))
    fitted(usual)
    monkeypatch.setattr(client, "direct_to_workers", True)
    assert_same_model(fitted(direct), usual)


def test_a_callback_can_stop_the_fit(client):
    assert fitted(mlp(bpfast).set_callbacks(AfterTwoEpochs(lambda: True))).n_iter_ == 2


def test_an_interrupt_keeps_the_progress_and_frees_the_cluster(client, layouts):
    model = mlp(bpfast, batch_size=20, warm_start=True)
    model.set_callbacks(AfterTwoEpochs(lambda: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt) as caught:
        fitted(model)
    assert (model.n_iter_, model.t_) == (2, 12_000)
    assert keys_once_settled(client, set()) == set()
    assert caught.traceback  # which still holds the fit's frames
    assert fitted(model.set_params(max_iter=1)).t_ == 18_000


def test_a_fit_keeps_only_its_blocks_and_then_only_what_the_user_persisted(client, layouts):
    rows, during = da.from_array(X, 1500).persist(), []
    users = {future.key for future in wait(rows).done}

    def look():
        sizes = client.nbytes(summary=False)
        during.append(sum(sizes.get(key, 0) for key in held_keys(client) - users))

    model = mlp(bpfast, batch_size=20, max_iter=3).set_callbacks(AfterTwoEpochs(look))
    bpfast.distributed.fit(model, rows, Y)
    assert X.nbytes < during[0] < 1.5 * X.nbytes
    assert keys_once_settled(client, users) == users
    np.testing.assert_array_equal(rows.compute(), X)


def test_a_large_value_is_shared_whole_with_no_warning(client):
    values = np.arange(1_500_000)
    with Cluster() as cluster:
        np.testing.assert_array_equal(cluster.share(values).result(), values)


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

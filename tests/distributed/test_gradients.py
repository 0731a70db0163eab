import dask.array as da
import numpy as np
import pytest
from samples import KINDS, assert_same_model, make, mlp
from scipy import sparse

import bpfast

pytestmark = pytest.mark.usefixtures("client")
CHUNKS = ((90, 1, 0, 108, 1), 3)


@pytest.mark.parametrize("kind", KINDS)
def test_lbfgs_equals_the_local_fit(kind, random):
    (X, y), weights = make(kind), random.rand(200)
    settings = {"solver": "lbfgs", "alpha": 0.1, "max_iter": 5}
    if kind not in ("regression", "multioutput"):
        settings["class_weight"] = "balanced"
    lazy = da.from_array(X, CHUNKS), da.from_array(y, 70), da.from_array(weights, 60)
    remote = bpfast.distributed.fit(mlp(bpfast, kind, **settings), *lazy)
    local = mlp(bpfast, kind, **settings).fit(X, y, weights)
    assert_same_model(remote, local, 1e-10)
    assert remote.loss_curve_ == pytest.approx(local.loss_curve_, abs=1e-10)
    assert remote.score(X, y) == pytest.approx(local.score(X, y))


def test_bfgs_goes_on_from_a_local_fit():
    X, y = make("regression")
    remote, local = (
        mlp(bpfast, "regression", solver="bfgs", max_iter=4, warm_start=True, layer_norm=True).fit(
            X, y
        )
        for _ in range(2)
    )
    bpfast.distributed.fit(remote, da.from_array(X, CHUNKS), y)
    assert_same_model(remote, local.fit(X, y), 1e-10)


def test_sparse_rows_and_labels_with_a_weight_for_each_label():
    X, y = make("multilabel")
    X, y = sparse.csr_matrix(X * (X > 0)), sparse.csr_matrix(y)
    settings = {"solver": "lbfgs", "max_iter": 5, "class_weight": {0: 3, 2: 0.5}}
    lazy = (da.from_array(each, (15, 2), asarray=False) for each in (X, y))
    remote = bpfast.distributed.fit(mlp(bpfast, **settings), *lazy)
    assert_same_model(remote, mlp(bpfast, **settings).fit(X, y), 1e-10)
    assert sparse.issparse(remote.predict(X))


@pytest.mark.parametrize("sides", [(), (5,)])
def test_the_autoencoders_means_are_those_of_the_whole_set(sides, random):
    X = np.sort(random.rand(200, 6), axis=0)
    remote, local = (
        bpfast.SparseAutoencoder(4, max_iter=6, random_state=0, hidden_layer_sizes=sides)
        for _ in range(2)
    )
    bpfast.distributed.fit(remote, da.from_array(X, CHUNKS))
    assert_same_model(remote, local.fit(X), 1e-10)

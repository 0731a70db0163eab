import dask.array as da
import numpy as np
import pytest
from samples import assert_same_model, make, mlp

import bpfast

pytestmark = pytest.mark.usefixtures("client")


@pytest.mark.parametrize(
    ("kind", "scoring", "solver"),
    [
        ("binary", None, "adam"),
        ("multilabel", "loss", "sgd"),
        ("multioutput", None, "adam"),
        ("regression", "loss", "lbfgs"),
    ],
)
def test_the_scores_are_those_of_the_local_fit(kind, scoring, solver, random):
    (X, y), weights = make(kind), random.rand(200) * (np.arange(200) >= 50)
    settings = {"early_stopping": True, "scoring": scoring, "solver": solver, "max_iter": 3}
    remote, local = mlp(bpfast, kind, **settings), mlp(bpfast, kind, **settings).fit(X, y, weights)
    bpfast.distributed.fit(remote, da.from_array(X, 50), y, weights)
    assert remote.validation_scores_ == pytest.approx(local.validation_scores_, abs=1e-10)
    assert_same_model(remote, local, 1e-10)


def test_trained_rows_are_never_held_out_in_a_later_fit(random, layouts):
    X, y = make(rows=3000)
    model = mlp(bpfast, early_stopping=True, warm_start=True, batch_size=20, max_iter=3)
    held = []
    for chunks in (1000, 170, 3000):
        order = random.permutation(3000)
        bpfast.distributed.fit(model, da.from_array(X[order], chunks), y[order])
        held.append(set(order[model.network_.state.split[1]]))
        rows = list(held[-1])
        assert model.best_validation_score_ == pytest.approx(model.score(X[rows], y[rows]))
    assert held[0] >= held[1] >= held[2]
    assert len(held[2]) > 280
    assert layouts[-1].shards == 2
    with pytest.raises(ValueError, match="rows that the model has not trained on"):
        bpfast.distributed.fit(model.set_params(validation_fraction=0.3), da.from_array(X), y)
    bpfast.distributed.fit(model.set_params(validation_fraction=0.05), da.from_array(X), y)
    assert len(model.network_.state.split[1]) == 150
    assert held[0] > set(model.network_.state.split[1])

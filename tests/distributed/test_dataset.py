import copy
import os

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from samples import assert_same_model, make, mlp
from sklearn.exceptions import DataConversionWarning

import bpfast

pytestmark = pytest.mark.usefixtures("client")
X, LABELS = make()
NUMBERS, INDICATORS, ONES = make("regression")[1], make("multilabel")[1], np.ones(200)


def spoilt(values, value, dtype=None):
    values = values.astype(dtype or values.dtype)
    values[(150, 2)[: values.ndim]] = value
    return values


def masked(values):
    return np.ma.array(values, mask=spoilt(np.zeros(values.shape, bool), True))


def lazy(values, rows=60):
    return values if values is None else da.from_array(values, rows, asarray=False)


BAD = {
    "NaN in X": ("multiclass", spoilt(X, np.nan), LABELS, None),
    "infinity in X": ("regression", spoilt(X, -np.inf), NUMBERS, None),
    "text in X": ("multiclass", spoilt(X, "a", object), LABELS, None),
    "masked X": ("multiclass", masked(X), LABELS, None),
    "no y": ("multiclass", X, None, None),
    "short y": ("multiclass", X, LABELS[1:], None),
    "masked labels": ("multiclass", X, masked(LABELS), None),
    "masked numbers": ("regression", X, masked(NUMBERS), None),
    "a missing label": ("multiclass", X, spoilt(LABELS.astype(str), None, object), None),
    "a NaN label": ("multiclass", X, spoilt(LABELS, np.nan, float), None),
    "a continuous label": ("multiclass", X, spoilt(LABELS, 0.5, float), None),
    "a 2 among indicators": ("multilabel", X, spoilt(INDICATORS, 2), None),
    "NaN in y": ("regression", X, spoilt(NUMBERS, np.nan), None),
    "a negative weight": ("multiclass", X, LABELS, spoilt(ONES, -1)),
    "a NaN weight": ("multiclass", X, LABELS, spoilt(ONES, np.nan)),
    "masked weights": ("multiclass", X, LABELS, masked(ONES)),
    "zero weights": ("multiclass", X, LABELS, 0 * ONES),
    "weights whose sum overflows": ("multiclass", X, LABELS, 1e306 * ONES),
    "short weights": ("multiclass", X, LABELS, ONES[1:]),
    "a column of weights": ("multiclass", X, LABELS, ONES[:, None]),
}


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_bad_input_gets_the_local_fits_error_and_changes_nothing(case, is_lazy):
    kind, rows, *rest = BAD[case]
    with pytest.raises(ValueError) as local:  # noqa: PT011 - whatever it says
        mlp(bpfast, kind).fit(rows, *rest)
    model = mlp(bpfast, kind)
    with pytest.raises(ValueError) as remote:  # noqa: PT011
        bpfast.distributed.fit(model, lazy(rows, 45), *(map(lazy, rest) if is_lazy else rest))
    assert str(remote.value) == str(local.value)
    assert vars(model) == vars(mlp(bpfast, kind))


@pytest.mark.parametrize(
    ("rows", "message"),
    [(X, "must be a Dask array"), (lazy(X[:, 0]), "Expected 2D"), (lazy(X[:0]), "0 sample")],
)
def test_x_must_be_a_dask_table_with_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        bpfast.distributed.fit(mlp(bpfast), rows, LABELS)


def test_the_first_bad_row_is_the_one_named():
    rows = spoilt(X, np.nan)
    rows[70, 1] = np.inf
    with pytest.raises(ValueError, match="infinity in row 70, column 1"):
        bpfast.distributed.fit(bpfast.SparseAutoencoder(decoder="linear"), lazy(rows, 3))


def test_the_sigmoid_decoder_refuses_values_beyond_its_range():
    with pytest.raises(ValueError, match="X runs from 0 to 7"):
        bpfast.distributed.fit(bpfast.SparseAutoencoder(), lazy(spoilt(0 * np.abs(X), 7)))


def test_a_refused_warm_fit_leaves_the_model_to_go_on_as_it_would_have():
    model = mlp(bpfast, warm_start=True, max_iter=2).fit(X, LABELS)
    twin = copy.deepcopy(model)
    model.set_params(early_stopping=True, scoring="f1_macro")
    with pytest.raises(ValueError, match="scoring must be None or 'loss'"):
        bpfast.distributed.fit(model, lazy(X), LABELS)
    assert_same_model(model.set_params(early_stopping=False).fit(X, LABELS), twin.fit(X, LABELS))


@pytest.mark.parametrize("form", [list, pd.Series, lambda y: lazy(y.astype(object), 7)])
def test_labels_come_in_any_form_even_where_a_chunk_has_one_class(form):
    y = np.sort(LABELS).astype(str)
    remote = bpfast.distributed.fit(mlp(bpfast, max_iter=1), lazy(X), form(y), 2.0)
    assert_same_model(remote, mlp(bpfast, max_iter=1).fit(X, y, 2.0))
    assert remote.classes_.tolist() == ["-5", "15", "5"]


def test_a_column_of_labels_gets_the_local_fits_warning():
    with pytest.warns(DataConversionWarning):
        remote = bpfast.distributed.fit(mlp(bpfast, max_iter=1), lazy(X), lazy(LABELS[:, None]))
    assert_same_model(remote, mlp(bpfast, max_iter=1).fit(X, LABELS))


def test_rows_are_made_on_the_workers_even_in_chunks_of_unknown_size():
    here = os.getpid()

    def made(block):
        assert os.getpid() != here
        return block

    rows, keep = lazy(X).map_blocks(made, meta=X[:0]), X[:, 0] > 0
    rows = rows[lazy(keep)]
    remote = bpfast.distributed.fit(mlp(bpfast, max_iter=1), rows, LABELS[keep])
    assert_same_model(remote, mlp(bpfast, max_iter=1).fit(X[keep], LABELS[keep]))
    assert np.isnan(rows.shape[0])

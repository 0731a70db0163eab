"""Early stopping never scores a row that the model has trained on."""

import copy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from samples import mlp

import bpfast
from bpfast.engine.rows import row_filter

# Each row's target is its number.
X, y = np.random.RandomState(0).randn(900, 5).astype(np.float32), np.arange(900.0)
HELD = []


def note_rows(model, X, y):
    HELD.append(set(y.astype(int).tolist()))
    return 0


def stopping(model=None, **parameters):
    model = model or mlp(bpfast, "regression", max_iter=1)
    return model.set_params(warm_start=True, early_stopping=True, scoring=note_rows, **parameters)


def held_in(model, rows, hold=np.asarray):
    model.fit(hold(X[rows]), y[rows])
    return HELD[-1]


@given(
    st.lists(
        st.tuples(
            st.integers(0, 600),
            st.sampled_from(
                [np.float32, np.float64, np.asfortranarray, scipy.sparse.csr_array, pd.DataFrame]
            ),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_no_order_or_choice_of_rows_holds_out_a_trained_one(calls):
    model, trained, random = stopping(), set(), np.random.RandomState(0)
    for first, hold in calls:
        rows = first + random.permutation(300)
        if len(set(rows.tolist()) - trained) < 12:
            break
        held = held_in(model, rows, hold)
        assert 8 <= len(held) <= 30
        assert not held & trained
        trained |= set(rows.tolist()) - held


def test_shuffled_rows_keep_their_validation_rows_in_a_copy_too(random):
    model = stopping()
    first = held_in(model, np.arange(900))
    again = held_in(copy.deepcopy(model), random.permutation(900))
    assert again <= first
    assert len(again) >= 87


@pytest.mark.parametrize(
    "train",
    [
        lambda model: model.fit(X[:500], y[:500]),
        lambda model: [
            model.partial_fit(X[at : at + 5], y[at : at + 5]) for at in range(0, 500, 5)
        ],
        lambda model: model.fit(X[:9], y[:9]).network_.train(
            X[:500], y[:500] / 500, epochs=1, solver="adam"
        ),
    ],
    ids=["fit", "partial_fit", "train"],
)
def test_rows_trained_on_without_early_stopping_count_too(train, tmp_path):
    train(model := mlp(bpfast, "regression", max_iter=1))
    bpfast.save(model, tmp_path / "model")
    model = stopping(bpfast.load(tmp_path / "model"))
    with pytest.raises(ValueError, match="only 0 of these 500 rows"):
        model.fit(X[:500], y[:500])
    assert min(held_in(model, np.arange(900))) >= 500


def test_a_smaller_validation_fraction_takes_effect_and_a_larger_one_is_refused():
    model, rows = stopping(validation_fraction=0.2), np.arange(900)
    first = held_in(model, rows)
    with pytest.raises(ValueError, match="Lower validation_fraction"):
        held_in(model.set_params(validation_fraction=0.25), rows)
    second = held_in(model.set_params(validation_fraction=0.1), rows)
    assert second < first
    assert len(second) == 90


def test_a_table_of_few_different_rows_can_still_be_split(random):
    model = stopping()
    for _ in range(2):
        model.fit(random.randint(2, size=(900, 3)), y)
    assert len(HELD[-1]) == 90


def test_the_filter_finds_every_row_added_and_few_others(random):
    filters, added = [], random.randint(2**32, size=60_000, dtype=np.uint32)
    for part in np.array_split(added, 500):
        row_filter.add(filters, part)
    size = sum(each.nbytes for each in filters)
    row_filter.add(filters, added[-1000:])
    assert row_filter.contains(filters, added).all()
    assert row_filter.contains(filters, added + 1).mean() < 0.03
    assert sum(each.nbytes for each in filters) == size < 12 * len(added)

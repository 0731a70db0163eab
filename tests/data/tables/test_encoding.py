"""What a network can learn from each kind of column, and what it makes of new cells."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from bpfast import TabularClassifier, TabularRegressor
from bpfast.data.tables import scores

QUICK = {"n_members": 1, "hidden_layer_sizes": 32, "effort": 0.3, "random_state": 0}


def column(values):
    return pd.DataFrame({"a": values})


def held_out_score(values, y, kind=TabularRegressor):
    X, cut = column(values), len(y) * 3 // 4
    return kind(**QUICK).fit(X[:cut], y[:cut]).score(X[cut:], y[cut:])


def test_numbers_in_mixed_units_are_each_learnt(random):
    grams = random.uniform(100, 9000, 1200)
    cells = [f"{g:.0f} g" if n % 2 else f"{g / 1000:.2f} kg" for n, g in enumerate(grams)]
    assert held_out_score(cells, grams) > 0.98


def test_words_among_numbers_differ_and_a_new_one_is_a_gap(random):
    y = random.uniform(0, 10, 900)
    cells = np.where(y < 1, "<1", np.where(y > 9, ">9", y.round(2).astype(str)))
    model = TabularRegressor(**QUICK).fit(column(cells), y)
    low, high, new, gap = model.predict(column(["<1", ">9", "pending", None]))
    assert (low, high) == pytest.approx((0.5, 9.5), abs=0.4)
    assert new == gap


@pytest.mark.parametrize("spell", ["shop {}".format, "{:06}".format, str])
def test_levels_past_the_limit_of_inputs_are_learnt_from(random, spell):
    shops = random.randint(3000, size=30_000)
    assert held_out_score(list(map(spell, shops)), random.randn(3000)[shops]) > 0.95


def test_many_levels_tell_many_classes(random):
    shops = random.randint(3000, size=30_000)
    labels = random.randint(25, size=3000)[shops]
    assert held_out_score([f"c{n}" for n in shops], labels, TabularClassifier) > 0.95


def test_many_levels_that_say_nothing_are_not_trusted(random):
    cells = [f"c{n}" for n in random.randint(4000, size=20_000)]
    assert held_out_score(cells, random.randn(20_000)) > -0.01


def test_the_network_stays_narrow_as_the_levels_grow(random):
    X = column([f"c{n}" for n in random.randint(20_000, size=60_000)])
    model = TabularRegressor(**QUICK | {"effort": 0.01}).fit(X, random.randn(60_000))
    assert model.networks_[0].layer_sizes[0] < 10


def test_words_are_learnt_from_in_any_case_and_order(random):
    vocabulary = np.array([f"{a}{b}x" for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"])
    words = np.array([random.permutation(256)[:6] for _ in range(2400)])
    texts = [" ".join(vocabulary[row]) for row in words]
    texts[1800:] = [text.upper().replace(" ", ", ") for text in texts[1800:]]
    assert held_out_score(texts, random.randn(256)[words].sum(axis=1)) > 0.8


@given(st.integers(0, 100))
def test_a_rows_level_mean_does_not_depend_on_its_own_target(seed):
    random = np.random.RandomState(seed)
    codes, signals = np.r_[np.arange(5).repeat(4), -1], random.randn(21, 2)
    targets = scores.Targets(signals, np.ones(21), random.permutation(21) % 10)
    table, held_out = scores.level_means(codes, 5, targets)
    folds = targets.folds
    for row in range(20):
        others = signals[(codes == codes[row]) & (folds != folds[row])].sum(axis=0)
        np.testing.assert_allclose(
            held_out[row, 0] * others[1], held_out[row, 1] * others[0], atol=1e-5
        )
    assert not table[-1].any()
    assert not held_out[20].any()


def test_the_words_weights_are_those_of_ridge_regression(random):
    X = (random.rand(60, 6) < 0.4) / 2
    targets = scores.Targets(random.randn(60, 2), random.rand(60) + 0.5, np.arange(60))
    weighted = X.T * targets.weights
    expected = np.linalg.solve(weighted @ X + 0.3 * np.eye(6), weighted @ targets.signals)
    np.testing.assert_allclose(
        scores._ridge(csr_array(X), np.arange(60), targets), expected, atol=2e-3
    )


@pytest.mark.parametrize("step", [10**6, 1])
def test_a_long_code_that_became_a_float_is_found_or_refused(random, step):
    codes, rows = 1234567890123456789 + step * np.arange(3), random.randint(3, size=300)
    model = TabularRegressor(categorical_features=["a"], **QUICK).fit(column(codes[rows]), rows)
    rounded = column([*codes.tolist(), np.nan]).astype(float)
    if step == 1:
        with pytest.raises(ValueError, match="too few digits to tell its codes apart"):
            model.predict(rounded)
    else:
        assert model.predict(rounded)[:3] == pytest.approx([0, 1, 2], abs=0.1)
        model.fit(column(codes[rows].astype(float)), rows)
        assert model.predict(column(codes)) == pytest.approx([0, 1, 2], abs=0.1)


@pytest.mark.parametrize(
    ("days", "series"),
    [
        (365, lambda day: day),
        (1095, lambda day: -day),
        (730, lambda day: 20 * np.exp(day / 250)),
        (730, lambda day: day / 10 + 60 * np.sin(day / 58.13)),
        (140, lambda day: day + 50 * (day % 7 == 3)),
    ],
)
def test_a_forecast_beats_carrying_the_last_value_on(random, days, series):
    X = column(pd.date_range("2021-01-01", periods=days + 45))
    truth = series(np.arange(days + 45.0))
    y = truth[:days] + 3 * random.randn(days)
    forecast = TabularRegressor(n_members=2, random_state=0).fit(X[:days], y).predict(X[days:])
    assert abs(forecast - truth[days:]).mean() < abs(truth[days - 1] - truth[days:]).mean()


def test_a_random_walk_is_forecast_as_its_last_level(random):
    X, y = column(pd.date_range("2021-01-01", periods=1400)), random.randn(1000).cumsum()
    forecast = TabularRegressor(n_members=2, random_state=0).fit(X[:1000], y).predict(X[1000:])
    assert abs(forecast - y[-15:].mean()).max() < 3


def test_opening_hours_follow_the_clocks_of_the_training_zone(random):
    minutes = pd.to_timedelta(random.randint(2 * 525_600, size=3000), "min")
    times = (pd.Timestamp("2022-01-01", tz="UTC") + minutes).tz_convert("America/Los_Angeles")
    is_open = (times.hour >= 9) & (times.hour < 17)
    model = TabularClassifier(**QUICK).fit(column(times[:2000]), is_open[:2000])
    assert model.score(column(times[2000:].tz_convert("Asia/Tokyo")), is_open[2000:]) > 0.98


@pytest.mark.parametrize("stray", [pd.Timestamp("2024-01-01"), "2024-01-01", "12 lb", [1], 0])
def test_whatever_strays_into_a_training_column_is_a_gap(random, stray):
    y = np.arange(100.0)
    for cells in (list(y / 7), list(pd.Timestamp("2020-01-01") + pd.to_timedelta(y, "D"))):
        X = column([stray, *cells[1:]])
        assert TabularRegressor(**QUICK).fit(X, y).score(X[1:], y[1:]) > 0.5

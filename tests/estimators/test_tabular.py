import datetime
import pickle
import tracemalloc
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_model, make, pl
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss

import bpfast
from bpfast import TabularClassifier, TabularRegressor
from bpfast.data.tables.frames import Frame
from bpfast.engine.rows import source
from bpfast.estimators.tabular import budget, members, race
from bpfast.model.layers import Layers

QUICK = {"n_members": 2, "hidden_layer_sizes": 32, "effort": 0.3, "random_state": 0}


def survey(rows=600, seed=0):
    """A table in which every column adds 1 to the target when its condition holds."""
    random = np.random.RandomState(seed)
    frame = pd.DataFrame(
        {
            "income": np.exp(random.randn(rows) * 3 + 10),
            "town": random.choice(["Bath", "Hull", "York", None], rows),
            "grade": pd.Categorical(random.choice([1, 2, 3], rows)),
            "owner": pd.array(random.choice([True, False, None], rows), "boolean"),
            "children": pd.array(random.choice([0, 1, 2, None], rows), "Int64"),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.randint(900, size=rows), "D"),
        }
    )
    conditions = [
        frame.income > 2e4,
        frame.town.isna(),
        frame.grade == 2,
        frame.owner.fillna(False),
        frame.children.isna(),
        frame.joined.dt.day_of_week == 5,
    ]
    return frame, np.sum(np.array(conditions, float), axis=0)


def widened(rows):
    """What the engine makes of a source, through a layer that changes nothing."""
    identity = np.eye(rows.shape[1], dtype=rows.dtype)
    return Layers([identity], [0 * identity[0]], (), "identity").propagate(rows)


@given(
    st.integers(0, 20),
    st.lists(st.integers(1, 40), max_size=4),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
)
def test_expanded_rows_are_the_twins(target, dtype, copied, ramps, levels):
    random = np.random.RandomState(0)
    values = np.hstack(
        [random.randn(9, copied + len(ramps)), random.randint(-1, 20, (9, len(levels)))]
    )
    knots, starts = random.randn(3, sum(ramps)), np.cumsum([copied, *ramps, *levels])
    x = np.repeat(values[:, copied : copied + len(ramps)], ramps, axis=1)
    codes = [values[:, [n - len(levels)]] == np.arange(count) for n, count in enumerate(levels)]
    expected = np.hstack(
        [values[:, :copied], np.clip((x - knots[0]) * knots[1], 0, 0.3) + knots[2], *codes]
    )
    rows = source.expanded(values.astype(dtype), copied, len(ramps), starts, knots, 0.3)
    np.testing.assert_allclose(widened(rows), expected, atol=30 * np.finfo(dtype).eps)


def test_every_kind_of_column_is_learnt():
    (X, y), (X_test, y_test) = survey(3000), survey(seed=1)
    assert (
        TabularRegressor(n_members=1, hidden_layer_sizes=64, random_state=0)
        .fit(X, y)
        .score(X_test, y_test)
        > 0.97
    )


def test_every_container_gives_the_same_model():
    X, y = survey(200)
    expected = TabularRegressor(**QUICK).fit(X, y)
    plain = X.astype({"grade": int})
    for other, marks in [
        (pl.from_pandas(plain), ["grade"]),
        (plain.convert_dtypes(dtype_backend="pyarrow"), [2]),
        (plain.astype(object), [False, False, True, False, False, False]),
        (plain.to_numpy(), [2]),
        (plain.to_numpy().tolist(), [2]),
        (plain.assign(joined=X.joined.dt.strftime("%Y-%m-%d"), income=X.income.map(repr)), [2]),
        (plain.astype(object).to_dict("records"), ["grade"]),
        (pa.table(plain), pd.Index(["grade"])),
        (
            plain.assign(
                joined=X.joined.dt.tz_localize("UTC"),
                income=X.income.map(Decimal),
            ),
            [2],
        ),
        (
            plain.assign(joined=X.joined.dt.date, town=X.town.fillna(""), grade=plain.grade * 1.0),
            [2],
        ),
    ]:
        model = TabularRegressor(categorical_features=marks, **QUICK).fit(other, y)
        assert_same_model(model, expected)
        np.testing.assert_array_equal(model.predict(other), expected.predict(X))


def test_a_word_among_many_numbers_is_a_gap():
    X, y = make("regression")
    X[::9, 0] = np.nan
    words = X.astype(object)
    words[::9, 0] = "?"
    assert_same_model(TabularRegressor(**QUICK).fit(words, y), TabularRegressor(**QUICK).fit(X, y))


def test_spaces_and_unicode_forms_do_not_make_new_levels():
    model = TabularClassifier(**QUICK).fit([["café"], ["tea"]] * 30, [0, 1] * 30)
    np.testing.assert_array_equal(
        model.predict_proba([[" cafe\u0301"], ["ｔｅａ "]]),
        model.predict_proba([["café"], ["tea"]]),
    )


def test_an_exact_value_that_behaves_unlike_its_neighbours_is_learnt(random):
    amounts = random.randint(200, size=(8000, 1))
    model = TabularClassifier(**QUICK).fit(amounts, np.isin(amounts[:, 0], [57, 131]))
    assert np.flatnonzero(model.predict(np.arange(200)[:, None])).tolist() == [57, 131]


def test_new_levels_gaps_and_extra_or_reordered_columns_just_work():
    X, y = survey()
    model = TabularRegressor(**QUICK).fit(X.assign(empty=np.nan, constant="same"), y)
    new = X[:5].assign(
        empty="text", constant=None, town="Leeds", income=None, joined=pd.NaT, grade=9
    )
    predictions = model.predict(new)
    assert ((predictions > -1) & (predictions < 7)).all()
    np.testing.assert_array_equal(model.predict(new.assign(more=1).iloc[:, ::-1]), predictions)


def test_constant_empty_and_id_columns_add_no_inputs():
    X, y = survey()
    noisy = X.assign(empty=None, constant=7, same="x", id=[f"row {n}" for n in range(len(X))])
    assert_same_model(TabularRegressor(**QUICK).fit(noisy, y), TabularRegressor(**QUICK).fit(X, y))


def test_a_table_with_nothing_to_learn_predicts_the_mean():
    assert TabularRegressor(**QUICK).fit(np.ones((60, 2)), np.arange(60)).predict(
        [[1, 1]]
    ) == pytest.approx(29.5, abs=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.assign(income=np.inf), "'income' of X contains infinity"),
        (lambda X: X.drop(columns="town"), r"lacks the columns \['town'\]"),
        (lambda X: X.assign(income="high"), "'income' of X must hold numbers, but it holds 'high'"),
        (lambda X: X.assign(joined=3), "'joined' of X must hold times"),
        (lambda X: X.assign(income=X.joined), "'income' of X must hold numbers"),
    ],
)
def test_a_bad_column_is_named(change, message):
    X, y = survey(100)
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**QUICK).fit(X, y).predict(change(X))


def test_the_wide_table_is_never_held(random):
    X = random.randint(100, size=(20_000, 10))
    tracemalloc.start()
    model = TabularRegressor(
        n_members=1, hidden_layer_sizes=4, effort=0.01, categorical_features=range(10)
    )
    model.fit(X, X[:, 0]).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    width = model.networks_[0].layer_sizes[0]
    assert width > 1000
    assert peak < len(X) * width * 4 / 4


def test_thirty_rows_with_text_labels_and_tiny_classes():
    X = [[n, datetime.date(2020, 1, 1 + n)] for n in range(30)]
    y = ["one"] + ["two"] * 2 + ["rest"] * 27
    assert TabularClassifier(random_state=0).fit(X, y).predict(X).tolist() == y


@pytest.fixture
def splits(monkeypatch):
    """Each member's training rows and validation rows."""
    found, job_for = [], race.job_for

    def record(member, schedule):
        found.append((member.kept.rows, member.score.part.rows))
        return job_for(member, schedule)

    monkeypatch.setattr(race, "job_for", record)
    return found


def test_a_class_of_one_row_is_never_held_out(splits):
    X, y = make()
    y[7] = 99
    TabularClassifier(n_members=12, effort=0.01).fit(X, y)
    assert all(7 in kept for kept, _ in splits)
    assert set(np.concatenate([held for _, held in splits])) == set(range(len(y))) - {7}


@pytest.mark.parametrize("count", [2, 7, 60])
def test_no_group_is_on_both_sides_of_a_split(random, splits, count):
    X, y = make()
    groups = np.array([f"patient {n}" for n in random.randint(count, size=len(y))])
    TabularClassifier(effort=0.01).fit(X, y, groups=groups)
    assert len(splits) == 8
    for kept, held in splits:
        assert len(kept) + len(held) == len(y)
        assert not set(groups[kept]) & set(groups[held])


@pytest.mark.parametrize("groups", [[1] * 200, [1, 2], [None, 1] * 100])
def test_bad_groups_are_refused(groups):
    with pytest.raises(ValueError, match="groups"):
        TabularClassifier().fit(*make(), groups=groups)


def test_members_side_by_side_give_the_same_bits_as_in_turn():
    X, y = survey()
    one, two = (TabularRegressor(effort=0.2, n_threads=n, random_state=0).fit(X, y) for n in (1, 2))
    np.testing.assert_array_equal(one.predict(X), two.predict(X))


def test_one_telling_column_among_many_is_found_and_is_the_important_one(random):
    X = random.randn(1500, 300)
    y = X[:, 17] + 0.5 * random.randn(1500)
    model = TabularRegressor(n_members=4, random_state=0).fit(X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.7
    assert model.feature_importances_.argmax() == 17
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_one_telling_category_is_found_among_300(random):
    codes = random.randint(4, size=(1500, 300))
    X, y = np.array(list("abcd"))[codes], codes[:, 17] + 0.68 * random.randn(1500)
    model = TabularRegressor(random_state=0).fit(X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.64  # the noise allows 0.73
    assert model.feature_importances_.argmax() == 17


def test_categories_that_matter_only_together_are_learned_beside_one_that_matters_alone(random):
    codes = random.randint(2, size=(1000, 10))
    X, y = np.array(["a", "b"])[codes], 2.0 * (codes[:, 0] ^ codes[:, 1]) + codes[:, 2]
    model = TabularRegressor(n_members=4, effort=0.3, random_state=0).fit(X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.95


def test_several_labels_a_row_each_get_their_probability(random):
    X = random.randn(4000, 3)
    chances = 1 / (1 + np.exp(-3 * X + [0, 2, 4]))
    Y = (random.rand(4000, 3) < chances).astype(int)
    model = TabularClassifier(**QUICK).fit(X, Y)
    assert abs(model.predict_proba(X) - chances).mean() < 0.03
    np.testing.assert_array_equal(model.predict(X), model.predict_proba(X) > 0.5)


def test_class_weights_multiply_the_odds_of_each_of_several_labels(random):
    X = random.randn(600, 2)
    Y = (X + random.randn(600, 2) > [0, 2]).astype(int)
    plain, balanced, named, silenced = (
        TabularClassifier(class_weight=weights, **QUICK | {"n_members": 1})
        .fit(X, Y)
        .predict_proba(X)
        for weights in (None, "balanced", {1: 5}, {1: 0})
    )
    for chances, factors in [(balanced, 1 / Y.mean(axis=0) - 1), (named, [1, 5])]:
        odds = plain / (1 - plain) * factors
        np.testing.assert_allclose(chances, odds / (1 + odds), rtol=1e-6)
    assert silenced[:, 1].max() < 1e-20


@pytest.mark.parametrize(("loss", "factor"), [("poisson", 1), ("absolute_error", np.log(2))])
def test_a_loss_decides_between_the_mean_and_the_median(random, loss, factor):
    X = random.rand(6000, 1) * 4 + 1
    model = TabularRegressor(loss=loss, **QUICK).fit(X, random.exponential(X[:, 0]))
    assert (model.predict(X) / X[:, 0]).mean() == pytest.approx(factor, rel=0.08)


def test_a_target_that_is_never_negative_gets_no_negative_prediction(random):
    X = random.randn(600, 2)
    y = np.maximum(X[:, 0], 0) * random.exponential(size=600)
    model = TabularRegressor(quantiles=[0.01], **QUICK).fit(X, y)
    assert model.predict(3 * X).min() == model.predict_quantiles(3 * X).min() == 0
    with pytest.raises(ValueError, match="loss='poisson' needs y >= 0"):
        TabularRegressor(loss="poisson").fit(X, y - 1)


def test_quantiles_cover_their_share_of_low_and_high_predictions(random, tmp_path):
    X = random.rand(14_000, 3)
    y = np.exp(3 * X[:, 0]) * (1 + 0.3 * X[:, 1] * random.randn(14_000))
    settings = QUICK | {"n_members": 4}
    model = TabularRegressor(quantiles=(0.05, 0.5, 0.95), **settings).fit(X[:8000], y[:8000])
    plain = TabularRegressor(**settings).fit(X[:8000], y[:8000])
    X, y = X[8000:], y[8000:]
    low, middle, high = model.predict_quantiles(X).T
    assert ((low <= middle) & (middle <= high)).all()
    covered = (low <= y) & (y <= high)
    assert 0.88 <= covered.mean() <= 0.92
    assert covered[middle > np.quantile(middle, 0.8)].mean() >= 0.85
    assert covered[X[:, 1] > 0.8].mean() >= 0.8
    np.testing.assert_array_equal(model.predict(X), plain.predict(X))
    bpfast.save(model, tmp_path / "model")
    np.testing.assert_array_equal(bpfast.load(tmp_path / "model").predict_quantiles(X)[:, 0], low)
    with pytest.raises(ValueError, match="needs a fit with quantiles"):
        plain.predict_quantiles(X)


def test_the_intervals_of_a_small_table_widen_with_the_errors(random):
    X = random.randn(4400, 2)
    y = np.exp(X[:, 0] + random.randn(4400))
    model = TabularRegressor(quantiles=(0.05, 0.95), effort=0.2, random_state=0)
    low, high = model.fit(X[:400], y[:400]).predict_quantiles(X[400:]).T
    covered = (low <= y[400:]) & (y[400:] <= high)
    assert 0.86 <= covered.mean() <= 0.95
    assert covered[X[400:, 0] > 0.84].mean() >= 0.8


@pytest.mark.parametrize("rows", [1, 5, 60])
def test_few_rows_and_several_targets_have_quantiles(random, rows):
    X = random.randn(rows, 2)
    model = TabularRegressor(quantiles=(0.1, 0.9), **QUICK).fit(X, np.c_[X, np.ones(rows)])
    quantiles = model.predict_quantiles(X)
    assert quantiles.shape == (rows, 3, 2)
    assert (quantiles[..., 0] <= quantiles[..., 1]).all()


def test_a_label_that_no_row_has_is_unlikely(random):
    X = random.randn(300, 2)
    model = TabularClassifier(**QUICK).fit(X, (X > [0, 99]).astype(int))
    assert model.predict_proba(X)[:, 1].mean() < 0.02


def test_one_dict_is_predicted_as_its_row_of_a_frame(random):
    X, y = survey()
    X = X.drop(columns="joined").assign(shop=[f"Shop {n // 2}" for n in X.index])
    model = TabularRegressor(**QUICK).fit(X, y)
    X.loc[:3, "town"] = ["YORK", "Leeds", None, "Bath"]
    alone = [model.predict([row])[0] for row in X[:40].to_dict("records")]
    np.testing.assert_allclose(alone, model.predict(X)[:40], atol=1e-5)
    with pytest.raises(ValueError, match="'income' of X contains infinity"):
        model.predict([X[:1].to_dict("records")[0] | {"income": np.inf}])


@pytest.mark.parametrize("more_numbers", [0, 30])
def test_the_short_cut_for_one_dict_encodes_as_a_frame_does(random, more_numbers):
    X, _ = survey(2000)
    X = X.drop(columns="joined").assign(
        shop=[f"Shop {n // 2}" for n in X.index],
        fee=random.randint(60, size=2000) / 10,
        **{f"x{n}": random.randn(2000) for n in range(more_numbers)},
    )
    encoding = TabularRegressor(n_members=1, effort=0.01).fit(X, X.fee == 2.3).encoding_
    assert len(encoding.columns[list(X).index("fee")].scales[0].specials)
    X.loc[:3, "income"] = [1e300, -1e300, np.nan, 0]
    expected = encoding.apply(Frame(X), range(X.shape[1]), np.dtype("f4"))
    rows = X[:300].astype(object).where(X.notna(), None).to_dict("records")
    found = [encoding.row_encoder.encode(row, expected.dtype)[0] for row in rows]
    np.testing.assert_allclose(found, expected[:300], rtol=1e-6, atol=1e-7)


def test_probabilities_are_calibrated_over_the_whole_range_of_risk(random):
    risks = np.array([0.004, 0.03, 0.1, 0.5, 0.9, 0.98])
    group = random.choice(6, 20_000, p=[0.6, 0.2, 0.05, 0.05, 0.05, 0.05])
    X, y = np.c_[group, random.randn(20_000)], random.rand(20_000) < risks[group]
    model = TabularClassifier(categorical_features=[0], effort=0.5, random_state=0)
    chances = model.fit(X, y).predict_proba(X)
    for number, risk in enumerate(risks):
        rarer = int(risk < 0.5)
        seen = (y[group == number] == rarer).mean()
        assert chances[group == number, rarer].mean() == pytest.approx(seen, rel=0.25)


def test_probabilities_of_many_classes_are_calibrated(random):
    X = random.randn(10_000, 3)
    truth = softmax(X @ random.randn(3, 15) - np.log(np.arange(1, 16)), axis=1)
    y = (random.rand(10_000, 1) > truth.cumsum(axis=1)).sum(axis=1)
    chances = TabularClassifier(**QUICK).fit(X, y).predict_proba(X)
    bands = np.digitize(chances, [0.003, 0.01, 0.03, 0.1, 0.3, 0.7])
    for band in range(1, 7):
        within = bands == band
        assert chances[within].mean() == pytest.approx(truth[within].mean(), rel=0.2)


def test_a_table_too_small_to_hold_rows_out_is_not_overconfident(random):
    X, y = random.randn(1040, 5), random.rand(1040) < 0.25
    model = TabularClassifier(n_members=2, random_state=0).fit(X[:40], y[:40])
    assert log_loss(y[40:], model.predict_proba(X[40:])) < 1.1 * log_loss(y, np.full(1040, 0.25))


def test_copies_of_few_rows_give_their_own_rates():
    X, y, copies = [["a"], ["a"], ["b"], ["b"]], [0, 1, 0, 1], [4980, 20, 700, 300]
    # The rare rate varies by 15% from seed to seed, which is less than its own standard error.
    models = (TabularClassifier(random_state=seed).fit(X, y, copies) for seed in range(16))
    chances = np.mean([model.predict_proba([["a"], ["b"]]) for model in models], axis=0)
    assert chances[:, 1] == pytest.approx([0.004, 0.3], rel=0.1)


def test_several_targets_of_any_scale_are_predicted():
    X, y = make("multioutput", 600)
    scales = np.array([1e-200, 1, 1e200])
    predictions = TabularRegressor(**QUICK).fit(X, y * scales).predict(X)
    assert (np.abs(predictions / scales - y).mean(axis=0) < 0.25).all()


def test_weights_shift_the_decision_and_zero_weights_remove_rows(random):
    X, y = random.randn(400, 2), random.randint(2, size=400)
    assert TabularClassifier(class_weight={1: 20}, **QUICK).fit(X, y).predict(X).mean() > 0.95
    assert TabularClassifier(**QUICK).fit(X, y, 1 + 19 * (y == 0)).predict(X).mean() < 0.05
    kept = TabularClassifier(**QUICK).fit(X, y, np.arange(400) < 300)
    assert_same_model(kept, TabularClassifier(**QUICK).fit(X[:300], y[:300]))


def test_own_validation_rows_choose_the_checkpoint():
    X, y = make("regression", 400)
    scores = [
        TabularRegressor(**QUICK)
        .fit(X[:300], y[:300], X_val=X[300:], y_val=sign * y[300:])
        .score(X, y)
        for sign in (1, -1)
    ]
    assert scores[0] > 0.8 > 0.5 > scores[1]


def test_a_time_that_is_up_at_once_still_gives_a_trained_model():
    X, y = make("regression", 2000)
    model = TabularRegressor(effort=1000, max_time=1e-6, n_threads=2, random_state=0).fit(X, y)
    assert len(model.loss_curve_) == len(model.networks_) <= 2
    assert model.score(X, y) > 0.8


def test_ample_time_changes_nothing():
    X, y = make()
    ample, unlimited = (TabularClassifier(max_time=t, **QUICK).fit(X, y) for t in (1e6, None))
    np.testing.assert_array_equal(ample.predict_proba(X), unlimited.predict_proba(X))


@pytest.mark.parametrize(("left", "share"), [(100, 20), (3.5, 3.5 / 3), (0.5, 0.5)])
def test_short_time_goes_to_fewer_members_with_whole_schedules(monkeypatch, left, share):
    monkeypatch.setattr(budget, "perf_counter", lambda: 0.0)
    usual, time = members.Schedule(40, 50), budget.Budget(left)
    time.record(40, usual, seconds=2.0)
    rounds, steps, deadline = time.plan(usual, 5, needed=True)
    assert deadline == pytest.approx(share)
    assert 0.8 * min(share, 2) < rounds * steps / 1000 <= min(share, 2)
    assert (time.plan(usual, 5, needed=False) is None) == (left < 1)


def test_the_kinds_of_the_columns_are_listed_and_printed(random, capsys):
    X, y = survey(200)
    X = X.assign(
        price=[f"{value:.2f} €".replace(".", ",") for value in random.rand(200)],
        due=X.joined.dt.strftime("%d/%m/%Y"),
        note=[" ".join(random.choice(["late", "paid", "called", "again"], 6)) for _ in X.index],
        id=[f"row {n}" for n in X.index],
    )
    kinds = TabularRegressor(verbose=True, **QUICK).fit(X, y).column_kinds_
    assert list(kinds) == list(X)
    assert " ".join(kinds.values()) == (
        "number category category number number time number time text ignored"
    )
    printed = capsys.readouterr()
    assert "price: number, with a decimal comma, in €\ndue: time, day first\n" in printed.out
    assert "loss=" in printed.err


def test_a_row_is_predicted_alike_alone_in_any_holder_and_after_saving(random, tmp_path):
    X, y = survey(300)
    X = X.assign(
        weight=[f"{n} {unit}" for n, unit in zip(X.index, ["kg", "lb", "kg"] * 100, strict=True)],
        level=["<10", ">300", *random.rand(8).astype(str)] * 30,
        note=[" ".join(random.choice(["late", "paid", "called", "again"], 6)) for _ in X.index],
        pair=[f"c{n // 2}" for n in X.index],
        seen=X.joined.dt.tz_localize("America/New_York"),
    )
    model = TabularClassifier(**QUICK).fit(X, y)
    expected = model.predict_proba(X)
    bpfast.save(model, tmp_path / "model")
    for copy in (bpfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(X), expected)
    for row in range(0, 300, 37):
        one = X[row : row + 1]
        for held in (one, one.to_dict("records"), pl.from_pandas(one), pa.table(one)):
            np.testing.assert_allclose(model.predict_proba(held)[0], expected[row], atol=1e-5)


def test_a_key_that_a_dict_lacks_is_a_gap_whatever_its_neighbours_hold():
    X, y = survey(100)
    model = TabularRegressor(**QUICK).fit(X[["income", "town"]], y)
    whole = {"town": "Bath", "income": 5, "note": "unused"}
    for row in ({"town": "Hull"}, {"income": 9e4}, {}):
        (expected,) = model.predict([{"town": None, "income": None} | row])
        assert model.predict([row])[0] == pytest.approx(expected, rel=1e-5)
        assert model.predict([row, whole])[0] == pytest.approx(expected, rel=1e-5)


def test_a_misspelt_key_is_refused_whatever_its_neighbours_hold():
    X, y = survey(100)
    X, misspelt = X[["income", "town"]], {"town": "Hull", "incme": 5}
    model = TabularRegressor(**QUICK).fit(X, y)
    for rows in ([misspelt], [{"town": "Bath", "income": 5}, misspelt]):
        message = rf"Row {len(rows) - 1} of X lacks the columns \['income'\].*\['incme'\]"
        with pytest.raises(ValueError, match=message):
            model.predict(rows)
        with pytest.raises(ValueError, match=message):
            TabularRegressor(**QUICK).fit(X, y, X_val=rows, y_val=y[: len(rows)])


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        *(([False, True], dtype) for dtype in ("boolean", "category", "bool[pyarrow]")),
        *(([3, 7], dtype) for dtype in ("Int64", "int64[pyarrow]")),
        ([2**60, 2**60 + 1], "Int64"),
        ([1.0, 2.0], "Float64"),
    ],
)
def test_labels_in_a_pandas_dtype_keep_their_type(labels, dtype):
    X, y = [[-1.0], [1.0]] * 10, pd.Series(labels * 10, dtype=dtype)
    for model in (TabularClassifier(**QUICK), bpfast.MLPClassifier(solver="lbfgs", random_state=0)):
        predicted = model.fit(X, y).predict(X[:2])
        assert (predicted.tolist(), predicted.dtype) == (labels, np.array(labels).dtype)
        with pytest.raises(ValueError, match="y contains NaN"):
            model.fit(X, y.shift())


@pytest.mark.parametrize(
    "names",
    [
        [2, 0, 1],
        [1.5, "a", None],
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
        pd.date_range("2024-01-01", periods=3),
        pd.date_range("2024-01-01", periods=3, tz="Asia/Tokyo"),
        pd.period_range("2024-01", periods=3, freq="M"),
        pd.interval_range(0, 3),
    ],
)
def test_columns_with_names_of_any_type_are_found_by_name(random, tmp_path, names):
    X = pd.DataFrame(random.randint(5, size=(100, 3)), columns=names)
    model = TabularRegressor(categorical_features=X.columns[:1], **QUICK).fit(X, X.iloc[:, 0])
    bpfast.save(model, tmp_path / "model")
    for each in (model, bpfast.load(tmp_path / "model").fit(X, X.iloc[:, 0])):
        assert list(each.column_kinds_.values()) == ["category", "number", "number"]
    for each in (model, bpfast.load(tmp_path / "model")):
        np.testing.assert_array_equal(each.predict(X.iloc[:, ::-1]), model.predict(X))


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match=r"several columns with each of the names \['a'\]"):
        TabularRegressor().fit(pd.DataFrame(np.eye(3), columns=list("aba")), [1, 2, 3])


def test_a_model_of_format_1_reads_its_columns_as_it_did():
    folder = Path(__file__).parents[1] / "formats" / "fixtures" / "1"
    X = pd.read_csv(folder / "spellings.csv", dtype={"answer": str}, keep_default_na=False)
    expected = X.pop("predicted")
    model = bpfast.load(folder / "spellings.bpfast")
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)
    assert " ".join(model.column_kinds_.values()) == "category number time number category ignored"


def test_defaults_beat_boosting_on_a_smooth_target(random):
    X = random.rand(3000, 6)
    y = (
        10 * np.sin(np.pi * X[:, 0] * X[:, 1])
        + 20 * (X[:, 2] - 0.5) ** 2
        + 10 * X[:, 3]
        + random.randn(3000)
    )
    ours, theirs = (
        kind(random_state=0).fit(X[:1500], y[:1500]).score(X[1500:], y[1500:])
        for kind in (TabularRegressor, HistGradientBoostingRegressor)
    )
    assert ours > theirs

"""The tabular estimators' defaults, beside CatBoost's and scikit-learn's gradient boosting's."""

import timeit
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

from benchmarks import datasets
from benchmarks.report import Table
from benchmarks.timing import best_of, isolated

BESIDE_CATBOOST = (
    *("bank_marketing", "bike_sharing", "churn", "communities_crime", "concrete", "coupon"),
    *("covertype", "diabetes130", "diamonds", "flight_delay", "online_shoppers"),
    *("polish_bankruptcy", "splice"),
)
BESIDE_BOOSTING, SPLITS = ("letter", "magic", "adult", "protein", "wine"), 3
REGRESSIONS = {"bike_sharing", "communities_crime", "concrete", "diamonds", "protein", "wine"}
# Predicted probabilities are compared with what happened within each of these bands.
BANDS = (0, 0.003, 0.01, 0.03, 0.1, 0.3, 0.7, 0.9, 1)
# With fewer events than this expected in a band, chance would be most of its figure.
LEAST_EVENTS = 10
# Real tables, the last two with a rare class.
RELIABILITY_TABLES = ("letter", "adult", "bank_marketing", "online_shoppers")


def _split(library: str, name: str, folder: Path, seed: int) -> list[Any]:
    X, y = datasets.read_table(folder, name)
    text = list(X.select_dtypes(exclude=["number", "bool"]))
    if library == "boosting":
        X = X.astype(dict.fromkeys(text, "category"))
    elif library == "catboost":
        X = X.fillna(dict.fromkeys(text, ""))
    strata = None if name in REGRESSIONS else y
    return train_test_split(X, y, test_size=0.25, random_state=seed, stratify=strata)


def _model(library: str, name: str, X: Any, seed: int) -> Any:
    import bpfast

    task = "Regressor" if name in REGRESSIONS else "Classifier"
    if library == "boosting":
        return getattr(ensemble, f"HistGradientBoosting{task}")(random_state=seed)
    if library == "catboost":
        import catboost

        text = list(X.select_dtypes(exclude=["number", "bool"]))
        kind = getattr(catboost, f"CatBoost{task}")
        return kind(cat_features=text, verbose=0, allow_writing_files=False)
    effort = 0.25 if library == "quick" else 1
    return getattr(bpfast, f"Tabular{task}")(effort=effort, random_state=seed)


def measure(library: str, name: str, folder: Path, splits: int = 1) -> dict[str, float]:
    """Each the mean over the splits. A regression's loss and error are both its RMSE."""

    def one(seed: int) -> tuple[float, ...]:
        X, X_test, y, y_test = _split(library, name, folder, seed)
        seconds, model = best_of(lambda: _model(library, name, X, seed).fit(X, y), 1)
        if name in REGRESSIONS:
            rmse = root_mean_squared_error(y_test, model.predict(X_test))
            return rmse, rmse, np.nan, seconds
        chances = model.predict_proba(X_test)
        auc = roc_auc_score(y_test, chances[:, 1]) if chances.shape[1] == 2 else np.nan
        return log_loss(y_test, chances), 1 - model.score(X_test, y_test), 1 - auc, seconds

    means = np.mean([one(seed) for seed in range(splits)], axis=0).tolist()
    return dict(zip(("loss", "error", "1 - AUC", "seconds"), means, strict=True))


def prediction_times(library: str, name: str, folder: Path) -> list[float]:
    """Seconds for one row, in the form that each library takes fastest, and for all test rows."""
    X, X_test, y, _ = _split(library, name, folder, 0)
    predict = _model(library, name, X, 0).fit(X, y).predict_proba
    row = X_test[:1].to_dict("records")
    row = [list(row[0].values())] if library == "catboost" else row
    return [
        min(timeit.repeat(lambda rows=rows: predict(rows), number=number)) / number
        for rows, number in ((row, 200), (X_test, 1))
    ]


def reliability(name: str, folder: Path) -> dict[str, str]:
    """In each band: the mean predicted probability, and the share of those cases that came true.

    Of two classes the rarer counts, and of more classes all do.
    """
    X, X_test, y, y_test = _split("bpfast", name, folder, 0)
    model = _model("bpfast", name, X, 0).fit(X, y)
    chances, events = model.predict_proba(X_test), y_test[:, None] == model.classes_
    if len(model.classes_) == 2:
        rarer = events.sum(axis=0).argmin()
        chances, events = chances[:, rarer], events[:, rarer]
    row = {}
    for low, high in pairwise(BANDS):
        within = (chances > low) & (chances <= high)
        enough = chances[within].sum() >= LEAST_EVENTS
        row[f"{100 * low:g}–{100 * high:g}%"] = (
            f"{100 * chances[within].mean():#.3g}, {100 * events[within].mean():#.3g}"
            if enough
            else ""
        )
    return row


def _beside_catboost(folder: Path) -> Table:
    table = Table("Beside CatBoost")
    for name in BESIDE_CATBOOST:
        ours, quick, theirs = (
            isolated(measure, library, name, folder) for library in ("bpfast", "quick", "catboost")
        )
        ratios = {f"{key} ÷ CatBoost's": ours[key] / theirs[key] for key in ("loss", "1 - AUC")}
        table.add(
            {"case": name, "loss": ours["loss"], **ratios}
            | {"fit, s": ours["seconds"], "CatBoost's fit, s": theirs["seconds"]}
            | {"fit ÷ CatBoost's": ours["seconds"] / theirs["seconds"]}
            | {f"effort=0.25: {key}": quick[key] / theirs[key] for key in ("loss", "seconds")}
        )
    for column in table.rows[0]:
        if "÷" in column or "effort" in column:
            table.note_mean(column, column)
    return table


def _beside_boosting(folder: Path) -> Table:
    table = Table(f"Beside scikit-learn's boosting, the mean of {SPLITS} splits")
    for name in BESIDE_BOOSTING:
        ours, theirs = (
            isolated(measure, library, name, folder, SPLITS) for library in ("bpfast", "boosting")
        )
        table.add(
            {"case": name, "error or RMSE": ours["error"], "boosting's": theirs["error"]}
            | {"error ÷ boosting's": ours["error"] / theirs["error"]}
            | {"fit, s": ours["seconds"], "boosting's fit, s": theirs["seconds"]}
        )
    table.note_mean("error ÷ boosting's", "error ÷ boosting's")
    return table


def run(options: Namespace) -> Iterator[Table]:
    """Loss, time and calibration on real tables. Needs --data."""
    if options.data is None:
        print("The tables suite needs --data.")
        return
    yield _beside_catboost(options.data)
    yield _beside_boosting(options.data)
    table = Table("Prediction on bank_marketing")
    for library in ("bpfast", "catboost"):
        one, many = isolated(prediction_times, library, "bank_marketing", options.data)
        table.add({"case": library, "one row, µs": one * 1e6, "all test rows, ms": many * 1e3})
    yield table
    table = Table("Reliability: predicted and observed, in %, by the predicted probability")
    for name in RELIABILITY_TABLES:
        table.add({"case": name} | isolated(reliability, name, options.data))
    yield table

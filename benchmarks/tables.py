"""The tabular estimators' defaults, beside gradient boosting's and scikit-learn's MLP's."""

import cProfile
import pstats
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble, neural_network
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import datasets
from benchmarks.report import Table
from benchmarks.timing import best_of, isolated

TASKS = {
    "letter": "Classifier",
    "magic": "Classifier",
    "adult": "Classifier",
    "protein": "Regressor",
    "wine": "Regressor",
}
SPLITS = 3
# Predicted probabilities are compared with what happened within each of these bands.
BANDS = (0, 0.003, 0.01, 0.03, 0.1, 0.3, 0.7, 0.9, 1)
# With fewer events than this expected in a band, chance would be most of its figure.
LEAST_EVENTS = 10
# Real tables, the last two with a rare class.
RELIABILITY_TABLES = ("letter", "adult", "bank_marketing", "online_shoppers")


def _model(library: str, task: str, seed: int) -> Any:
    import bpfast

    if library == "bpfast":
        return getattr(bpfast, f"Tabular{task}")(random_state=seed)
    if library == "boosting":
        return getattr(ensemble, f"HistGradientBoosting{task}")(random_state=seed)
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return make_pipeline(encoder, getattr(neural_network, f"MLP{task}")(random_state=seed))


def measure(library: str, name: str, folder: Path, splits: int) -> np.ndarray:
    """Error or RMSE, log loss, and seconds to fit, each the mean over the splits."""
    (X, y), classifies = datasets.read_table(folder, name), TASKS[name] == "Classifier"
    if library == "boosting":
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))

    def one(seed: int) -> tuple[float, float, float]:
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, test_size=0.25, random_state=seed, stratify=y if classifies else None
        )
        seconds, model = best_of(
            lambda: _model(library, TASKS[name], seed).fit(X_train, y_train), 1
        )
        if classifies:
            return (
                1 - model.score(X_test, y_test),
                log_loss(y_test, model.predict_proba(X_test)),
                seconds,
            )
        return root_mean_squared_error(y_test, model.predict(X_test)), np.nan, seconds

    return np.mean([one(seed) for seed in range(splits)], axis=0)


def reliability(name: str, folder: Path) -> dict[str, str]:
    """In each band: the mean predicted probability, and the share of those cases that came true.

    Of two classes the rarer counts, and of more classes all do.
    """
    X, y = datasets.read_table(folder, name)
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, test_size=0.25, random_state=0, stratify=y
    )
    model = _model("bpfast", "Classifier", 0).fit(X_train, y_train)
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


def share_outside_kernels(name: str, folder: Path) -> float:
    """Of a fit's time, all but that of the calls that train and predict in the engine."""
    profile, model = cProfile.Profile(), _model("bpfast", TASKS[name], 0)
    seconds, _ = best_of(partial(profile.runcall, model.fit, *datasets.read_table(folder, name)), 1)
    calls = pstats.Stats(profile).get_stats_profile().func_profiles
    return 1 - (calls["_paced"].tottime + calls["propagate"].tottime) / seconds


def run(options: Namespace) -> Iterator[Table]:
    """Error, log loss and fit time on five real tables, and calibration. Needs --data."""
    if options.data is None:
        print("The tables suite needs --data.")
        return
    table = Table(f"Tables, the mean of {SPLITS} splits")
    for name in TASKS:
        ours, boosting = (
            isolated(measure, library, name, options.data, SPLITS)
            for library in ("bpfast", "boosting")
        )
        mlp_seconds = isolated(measure, "mlp", name, options.data, 1)[2]
        table.add(
            {
                "case": name,
                "error or RMSE": ours[0],
                "boosting's": boosting[0],
                "error ÷ boosting's": ours[0] / boosting[0],
                "log loss ÷ boosting's": ours[1] / boosting[1],
                "fit, s": ours[2],
                "boosting's fit, s": boosting[2],
                "fit ÷ sklearn MLP's": ours[2] / mlp_seconds,
                "outside kernels": f"{isolated(share_outside_kernels, name, options.data):.0%}",
            }
        )
    for column in ("error ÷ boosting's", "log loss ÷ boosting's", "fit ÷ sklearn MLP's"):
        table.note_mean(column, column)
    yield table
    table = Table("Reliability: predicted and observed, in %, by the predicted probability")
    for name in RELIABILITY_TABLES:
        table.add({"case": name} | isolated(reliability, name, options.data))
    yield table

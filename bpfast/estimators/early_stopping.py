"""An MLP estimator's validation rows, and the function that scores the network on them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import train_test_split

from bpfast.data.arrays import Array, as_sample_weight, finite_source
from bpfast.estimators.base import check_lengths
from bpfast.training.objective import Examples
from bpfast.training.trainer import evaluate

if TYPE_CHECKING:
    from bpfast.estimators.mlp import MLP, Targets


def split_rows(model: "MLP", targets: "Targets") -> tuple[Array, Array]:
    """The training rows, in their present order, and the validation rows."""
    state, count = model.network_.state, targets.source.shape[0]
    if state.split is None or sum(map(len, state.split)) != count:
        training, validation = train_test_split(
            np.arange(count),
            random_state=state.random,
            test_size=model.validation_fraction,
            stratify=model._strata(targets),
        )
        if len(validation) < 2:
            raise ValueError(
                "The validation set is too small: it needs 2 rows. Raise validation_fraction, "
                "or pass more rows."
            )
        state.split = training, validation
    state.split = np.require(state.split[0], requirements="W"), state.split[1]
    return state.split


def own_rows_scorer(
    model: "MLP", X: Any, y: Any, sample_weight: Any, like: "Targets", dtype: np.dtype
) -> Callable[[], float]:
    table = model._table(X)
    labels = model._as_y(y, "y_val")
    check_lengths(table, labels, "y_val")
    finite_source(table, "X_val", dtype)
    weights = as_sample_weight(sample_weight, table.shape[0], "sample_weight_val")
    targets = model._encode(labels, weights, dtype, like)
    if targets.source.shape[1] != like.source.shape[1]:
        raise ValueError(
            f"y_val has {targets.source.shape[1]} columns, but y has {like.source.shape[1]}."
        )
    return scorer_for(model, X, table, targets, None, dtype)


def scorer_for(
    model: "MLP", X: Any, table: Any, targets: "Targets", rows: Array | None, dtype: np.dtype
) -> Callable[[], float]:
    """A function that scores the network's present weights on these rows, or on all."""
    network = model.network_

    def pick(values: Any) -> Any:
        return values if values is None or rows is None else getattr(values, "iloc", values)[rows]

    weights = pick(targets.sample_weight)
    if weights is not None and not weights.any():
        raise ValueError("The validation rows' sample weights are all zero.")
    if model.scoring is None:
        score = model._default_score(pick(targets.encoded), weights)
        return lambda: score(network.propagate(table, rows))
    if model.scoring == "loss":
        examples = Examples(
            finite_source(table, "X", dtype), targets.source, targets.sample_weight, rows
        )
        objective = model._loss()._replace(mean_weight=1.0 if weights is None else weights.mean())
        return lambda: -evaluate(network, dtype, examples, objective)
    scorer = check_scoring(model, model.scoring)
    X_val, y_val = pick(X if "feature_names_in_" in vars(model) else table), pick(targets.y)
    extra = {} if weights is None else {"sample_weight": weights}
    return lambda: scorer(model, X_val, y_val, **extra)

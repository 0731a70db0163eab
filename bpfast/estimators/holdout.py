"""Early stopping's validation rows, and the function that scores a network on them."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import train_test_split

from bpfast.data.arrays import Array, finite_source
from bpfast.data.coding import Coding, Targets
from bpfast.engine import Objective
from bpfast.engine.platform.atomic import Claim
from bpfast.engine.rows import row_filter
from bpfast.network import Network
from bpfast.training.examples import Examples
from bpfast.training.state import TrainingState
from bpfast.training.sweep import evaluate

Validation = Callable[[Network], float]


class HoldOut(NamedTuple):
    """What an estimator asks of its validation rows."""

    state: TrainingState
    fraction: float
    coding: Coding
    dtype: np.dtype
    scoring: Any
    loss: Objective  # with no penalty
    estimator_with: Callable[[Network], Any]  # for a scorer of scikit-learn's kind


def split_rows(request: HoldOut, fingerprints: Array, strata: Array | None) -> dict[str, Any]:
    """A `FitJob.split`, none of whose validation rows the model has trained on.

    The same rows in the same order keep their split, and the order of its training rows.
    """
    state, count = request.state, len(fingerprints)
    origin, wanted = (
        (zlib.crc32(fingerprints.data), float(request.fraction)),
        request.fraction * count,
    )
    # A model of format 1 knows its rows only by their number.
    checksum, fraction = state.split_origin or origin
    if state.split is None or sum(map(len, state.split)) != count or checksum != origin[0]:
        unseen = np.flatnonzero(~row_filter.contains(state.trained_rows, fingerprints))
    elif len(unseen := state.split[1]) == math.ceil(wanted) or state.split_origin == origin:
        return {"split": (np.array(state.split[0], np.intp), unseen), "split_origin": origin}
    if len(unseen) == count:
        training, validation = _drawn(unseen, request.fraction, strata, state)
    else:
        # Where only the rows have changed, their count may vary by chance.
        least = wanted / 4 if state.split_origin and fraction == origin[1] else 0.9 * wanted
        validation = _among_unseen(unseen, fingerprints, least)
        if len(validation) > math.ceil(wanted) > 1:
            some = None if strata is None else strata[validation]
            spare = some is not None and min(*np.bincount(some), len(some) - wanted - 1) >= 2
            validation = _drawn(validation, math.ceil(wanted), some if spare else None, state)[1]
        training = np.delete(np.arange(count), validation)
    if min(len(validation), math.ceil(wanted)) < 2:
        raise ValueError(
            "The validation set is too small: it needs 2 rows. Raise validation_fraction, "
            "or pass more rows."
        )
    return {"split": (training, validation), "split_origin": origin}


def _among_unseen(unseen: Array, fingerprints: Array, least: float) -> Array:
    if len(unseen) >= least:
        return unseen
    # Where rows recur, as in a few categorical columns, a new model's split would part them too.
    _, places, counts = np.unique(fingerprints, return_inverse=True, return_counts=True)
    if 2 * len(counts) <= len(fingerprints):
        return np.union1d(unseen, np.flatnonzero(counts[places] > 1))
    raise ValueError(
        f"early_stopping needs validation rows that the model has not trained on, but only "
        f"{len(unseen)} of these {len(fingerprints)} rows are such. Lower validation_fraction, "
        f"pass X_val and y_val, or fit with warm_start=False."
    )


def _drawn(rows: Array, size: float, strata: Array | None, state: TrainingState) -> list[Array]:
    if strata is not None and np.bincount(strata).min() < 2:
        # A class too rare to split is named in the error as scikit-learn names it.
        strata = strata.astype(bool).astype(str)
    return train_test_split(rows, random_state=state.random, test_size=size, stratify=strata)


def scorer_for(
    request: HoldOut, X: Any, table: Any, targets: Targets, rows: Array | None = None
) -> Validation:
    """A function that scores a network on these rows, or on all. X is for the user's scorer."""

    def pick(values: Any) -> Any:
        return values if values is None or rows is None else getattr(values, "iloc", values)[rows]

    weights = pick(targets.sample_weight)
    if weights is not None and not weights.any():
        raise ValueError("The validation rows' sample weights are all zero.")
    if request.scoring is None:
        score = request.coding.scorer(pick(targets.encoded), weights)
        return lambda network: score(network.propagate(table, rows))
    if request.scoring == "loss":
        inputs = finite_source(table, "X", request.dtype)
        examples = Examples(inputs, targets.source, targets.sample_weight, rows)
        loss = request.loss._replace(mean_weight=1.0 if weights is None else weights.mean())
        return lambda network: -evaluate(network, network.bind(request.dtype), examples, loss)
    scorer, X_val, y_val = check_scoring(scoring=request.scoring), pick(X), pick(targets.y)
    extra = {} if weights is None else {"sample_weight": weights}

    def score_a_copy(network: Any) -> float:
        estimator = request.estimator_with(network)
        # A scorer that fitted its estimator would be called again by that fit, without end.
        with Claim(estimator):
            return scorer(estimator, X_val, y_val, **extra)

    return score_a_copy

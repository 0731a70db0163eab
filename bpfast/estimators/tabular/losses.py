"""The losses that members train on, with what validation needs of each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logit, softmax

from bpfast.data.arrays import Array

# The share of each label that is spread over all classes. More would blur the small risks.
SMOOTHING = 0.02
_TINY = 1e-7


class Loss(NamedTuple):
    """`gains` scores each row, from a member's raw outputs and the truth. Higher is better."""

    activation: str
    name: str
    gains: Callable[[Array, Array], Array]
    activate: Callable[[Array], Array] = np.asarray
    to_raw: Callable[[Array], Array] = np.asarray
    smoothing: float = 0.0


def _class_gains(raw: Array, truth: Array) -> Array:
    # Classes come first in memory, where NumPy reduces over a few of them quickly.
    logs = log_softmax(np.ascontiguousarray(raw.T), axis=0)
    return (1 - SMOOTHING) * logs[truth, np.arange(len(truth))] + SMOOTHING * logs.mean(axis=0)


def _label_gains(raw: Array, truth: Array) -> Array:
    return (log_expit(-raw) + (truth * (1 - SMOOTHING) + SMOOTHING / 2) * raw).sum(axis=1)


def _log(values: Array) -> Array:
    return np.log(np.maximum(values, 1e-30))


CLASSES = Loss(
    "softmax", "cross_entropy", _class_gains, lambda raw: softmax(raw, axis=-1), _log, SMOOTHING
)
LABELS = Loss(
    "sigmoid",
    "cross_entropy",
    _label_gains,
    expit,
    lambda chances: logit(np.clip(chances, _TINY, 1 - _TINY)),
    SMOOTHING,
)
REGRESSION = {
    "squared_error": Loss("identity", "squared_error", lambda s, y: -((s - y) ** 2).sum(axis=1)),
    "absolute_error": Loss("identity", "absolute_error", lambda s, y: -abs(s - y).sum(axis=1)),
    "poisson": Loss("exp", "poisson", lambda s, y: (y * s - np.exp(s)).sum(axis=1), np.exp, _log),
}

"""TabularClassifier and TabularRegressor."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.random import RandomState
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_consistent_length

from bpfast import rules
from bpfast.codec import records
from bpfast.codec.records import Field
from bpfast.data.arrays import FLOAT64, Array, as_table, finite_source
from bpfast.data.labels import CLASS_WEIGHT, Labels, as_y, single_labels
from bpfast.engine.rows import source as sources
from bpfast.estimators import docstrings
from bpfast.estimators.base import fitted
from bpfast.estimators.tabular.calibration import SMOOTHING, Calibration
from bpfast.estimators.tabular.ensemble import Ensemble
from bpfast.estimators.tabular.parts import FOLDS, Part


@docstrings.fill
class TabularClassifier(ClassifierMixin, Ensemble, kind="TabularClassifier", public=True):
    """A classifier for raw tables that needs no scaling, encoding or tuning.

    Parameters
    ----------
    {tabular parameters}
    class_weight : "balanced" or dict, optional
        Multiplies each row's weight by its class's.
    {tabular rest}
    classes_ : ndarray of shape (n_classes,)

    Examples
    --------
    >>> from bpfast import TabularClassifier
    >>> X = [[1.5, "red"], [None, "red"], [80.0, "blue"], [95.0, None]]
    >>> model = TabularClassifier(random_state=0).fit(X, ["small", "small", "large", "large"])
    >>> model.predict([[90, "green"]]).tolist()
    ['large']
    """

    _rules: ClassVar[Mapping[str, rules.Rule]] = {**Ensemble._rules, "class_weight": CLASS_WEIGHT}
    _fitted: ClassVar[Mapping[str, Field]] = {
        **Ensemble._fitted,
        "classes_": fitted(records.LABELS),
        "calibration": fitted(rules.NONE | records.instance(Calibration), "_calibration"),
    }
    _caches = ("_class_weights",)
    _essential = (*Ensemble._essential, "classes_")
    _output = ("softmax", "cross_entropy")
    _smoothing = SMOOTHING
    # None until the members are trained, and in models of format 1.
    _calibration: Calibration | None = None
    class_weight: Any

    def __init__(
        self,
        *,
        n_members: int = 5,
        hidden_layer_sizes: int | Sequence[int] = (128, 256),
        effort: float = 1.0,
        max_time: float | None = None,
        categorical_features: Collection[Hashable] | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        verbose: bool = False,
        precision: str = "auto",
        n_threads: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._keep(locals())

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, of shape (n_samples, n_classes)."""
        self = self._pinned()
        means = self._mean_outputs(X)
        return np.divide(means, means.sum(axis=1, keepdims=True), order="C")

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, finite even where a probability rounds to 0."""
        return np.log(np.maximum(self.predict_proba(X), np.finfo(np.float32).tiny))

    def predict(self, X: Any) -> Array:
        """The likeliest class of each row."""
        self = self._pinned()
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _truth(self, y: Any, weights: Array, name: str) -> tuple[Array, Array]:
        if name == "y":
            self.classes_, codes = single_labels(y, self)
            self._calibration = None
        else:
            codes = Labels.encode(as_y(y, self, name), self.classes_, False, name).values
        check_consistent_length(weights, codes)
        if self.class_weight is None:
            return codes, weights
        if name == "y":
            labels = Labels(codes, len(self.classes_))
            self._class_weights = labels.class_weights(self.class_weight, self.classes_, weights)
        return codes, weights * self._class_weights[codes]

    def _targets(self, training: Part) -> sources.Source:
        return sources.labels(training.truth, len(self.classes_))

    def _folds(self, training: Part, random: RandomState) -> Array:
        # Stratified. A class too small to give each fold a row is never held out.
        codes = training.truth[training.rows]
        order = random.permutation(len(codes))
        order = order[np.argsort(codes[order], kind="stable")]
        folds = np.empty(len(codes), int)
        folds[order] = np.arange(len(codes)) % FOLDS
        return np.where(np.bincount(codes)[codes] < FOLDS // 2, -1, folds)

    def _gains(self, outputs: Array, truth: Array) -> Array:
        # Classes come first in memory, where NumPy reduces over a few of them quickly.
        logs = log_softmax(np.ascontiguousarray(outputs.T), axis=0)
        return (1 - SMOOTHING) * logs[truth, np.arange(len(truth))] + SMOOTHING * logs.mean(axis=0)

    def _spare_folds(self, training: Part) -> list[tuple[Part, Part]]:
        return list(training.weight_folds())

    def _calibrate(
        self, training: Part, held_out: Sequence[tuple[Part, Array]], counted: bool
    ) -> None:
        # With one row in each class, only their number can temper the probabilities.
        held_out = held_out or [(training, training.outputs(self.networks_[0]))]
        parts = [part for part, _ in held_out]
        codes = np.concatenate([part.truth[part.rows] for part in parts])
        weights = np.concatenate([part.weights[part.rows] for part in parts])
        if not counted:  # The weights have any scale, and members may share their rows.
            weights *= len(np.unique(np.concatenate([p.rows for p in parts]))) / weights.sum()
        chances = softmax(np.concatenate([outputs for _, outputs in held_out]), axis=1)
        totals = np.bincount(training.truth, training.weights, len(self.classes_))
        self._calibration = Calibration.fit(chances, codes, weights, totals)

    def _calibrated(self, outputs: Array) -> Array:
        return outputs if self._calibration is None else self._calibration.apply(outputs)

    def _check_whole(self) -> None:
        super()._check_whole()
        biases = None if self._calibration is None else len(self._calibration.biases)
        if biases not in (None, len(getattr(self, "classes_", ()))):
            raise ValueError("The calibration does not fit the classes.")


@docstrings.fill
class TabularRegressor(RegressorMixin, Ensemble, kind="TabularRegressor", public=True):
    """A regressor for raw tables that needs no scaling, encoding or tuning.

    Parameters
    ----------
    {tabular parameters}
    {tabular rest}

    Examples
    --------
    >>> from bpfast import TabularRegressor
    >>> X = [[area, town] for area in range(40, 140) for town in ("Bath", "Hull")]
    >>> y = [area * (6000 if town == "Bath" else 2000) for area, town in X]
    >>> model = TabularRegressor(random_state=0).fit(X, y)
    >>> model.predict([[100, "Hull"]]).round(-4)
    array([200000.])
    """

    _fitted: ClassVar[Mapping[str, Field]] = {
        **Ensemble._fitted,
        "target_mean": fitted(records.array("f"), "_target_mean"),
        "target_spread": fitted(records.array("f"), "_target_spread"),
        "flat_targets": fitted(rules.BOOLEAN, "_flat"),
    }
    _essential = (*Ensemble._essential, "_target_mean", "_target_spread", "_flat")
    _output = ("identity", "squared_error")

    def __init__(
        self,
        *,
        n_members: int = 5,
        hidden_layer_sizes: int | Sequence[int] = (128, 256),
        effort: float = 1.0,
        max_time: float | None = None,
        categorical_features: Collection[Hashable] | None = None,
        verbose: bool = False,
        precision: str = "auto",
        n_threads: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._keep(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> Array:
        """The targets, in the shape that y had."""
        self = self._pinned()
        targets = self._mean_outputs(X) * self._target_spread + self._target_mean
        return targets.ravel() if self._flat else targets

    def _truth(self, y: Any, weights: Array, name: str) -> tuple[Array, Array]:
        values = as_y(y, self, name, numeric=True, flatten=False)
        table = np.asarray(as_table(values, name, column=True), FLOAT64)
        finite_source(table, name, FLOAT64)
        if name == "y":
            self._flat = values.ndim == 1
        elif table.shape[1] != len(self._target_mean):
            raise ValueError(
                f"y_val has {table.shape[1]} columns, but y has {len(self._target_mean)}."
            )
        return table, weights

    def _standardized(self, part: Part, learn: bool) -> Part:
        if learn:
            # In units of the largest value, so that no square overflows.
            truth, weights = part.truth[part.rows], part.weights[part.rows]
            unit = np.maximum(np.abs(truth).max(axis=0), np.finfo(float).tiny)
            mean = np.average(truth / unit, axis=0, weights=weights)
            spread = np.sqrt(np.average((truth / unit - mean) ** 2, axis=0, weights=weights))
            self._target_mean, self._target_spread = mean * unit, spread * unit
        truth = np.zeros_like(part.truth)
        spread = np.where(self._target_spread > 0, self._target_spread, np.inf)
        truth[part.rows] = part.truth[part.rows] / spread - self._target_mean / spread
        return part._replace(truth=truth)

    def _targets(self, training: Part) -> sources.Source:
        return sources.dense(training.truth)

    def _gains(self, outputs: Array, truth: Array) -> Array:
        return -((outputs - truth) ** 2).sum(axis=1)

"""What TabularClassifier and TabularRegressor share."""

import math
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bpfast import rules
from bpfast.codec import records
from bpfast.codec.records import Field
from bpfast.data.arrays import DTYPES, FLOAT32, Array, as_sample_weight, mean_weight
from bpfast.data.tables.columns import Column, Table
from bpfast.data.tables.encoding import Encoding
from bpfast.engine import Objective
from bpfast.engine.rows.source import Source
from bpfast.estimators.base import Estimator, check_lengths, check_validation_arguments, fitted
from bpfast.estimators.observers import observing
from bpfast.estimators.tabular.members import ROUNDS, START, Member, job_for
from bpfast.model.initialization import drawn
from bpfast.network import Network
from bpfast.training.examples import Examples
from bpfast.training.loop import Fit
from bpfast.training.transaction import Transaction

# Each member is validated on one of this many folds, of at most so many rows.
FOLDS, _MOST_VALIDATION = 10, 20_000
# With fewer different rows than this, none can be spared for validation.
_FEW_ROWS = 50


class Part(NamedTuple):
    """Some rows of an encoded table. `truth` and `weights` are those of all its rows."""

    inputs: Source
    truth: Array
    weights: Array
    rows: Array


class Ensemble(Estimator):
    """A table in, trained members out. Subclasses deal with the targets."""

    _rules: ClassVar[Mapping[str, rules.Rule]] = rules.COMMON | {
        "n_members": rules.COUNT,
        "hidden_layer_sizes": rules.COUNT | rules.sequence_of(rules.COUNT),
        "effort": rules.number(0, 1e4, "(]"),
        "max_time": rules.NONE | rules.POSITIVE,
        "categorical_features": rules.NONE
        | rules.sequence_of(
            rules.integer(0) | rules.BOOLEAN | rules.Rule("a name", lambda v: isinstance(v, str))
        ),
        "verbose": rules.VERBOSE,
    }
    _fitted: ClassVar[Mapping[str, Field]] = {
        "networks_": fitted(records.list_of(records.instance(Network))),
        "encoding_": fitted(records.instance(Encoding)),
    }
    _essential: ClassVar[tuple[str, ...]] = (*_fitted, "n_features_in_")
    _output: ClassVar[tuple[str, str]]  # the activation and the loss
    n_members: int
    hidden_layer_sizes: Any
    effort: float
    max_time: float | None
    categorical_features: Any
    verbose: bool
    n_threads: int | None
    random_state: Any
    networks_: list[Network]
    encoding_: Encoding

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def loss_curve_(self) -> list[float]:
        return [loss for network in self.networks_ for loss in network.loss_curve]

    # What a subclass provides.

    def _truth(self, y: Any, weights: Array, name: str) -> tuple[Array, Array]:
        """The targets as numbers, and the rows' weights. "y" is learnt from, and "y_val" not."""
        raise NotImplementedError

    def _standardized(self, part: Part, learn: bool) -> Part:
        return part

    def _targets(self, training: Part) -> Source:
        raise NotImplementedError

    def _smoothing(self, training: Part, validated: bool) -> float:
        return 0.0

    def _score(self, outputs: Array, truth: Array, weights: Array) -> float:
        """Of a member's outputs before their activation. Higher is better."""
        raise NotImplementedError

    def _folds(self, training: Part, random: RandomState) -> Array:
        """Each training row's fold, or -1 for a row that every member needs."""
        return random.permutation(len(training.rows)) % FOLDS

    def _calibrate(self, outputs: Array, truth: Array, weights: Array) -> None:
        """Replace the members by adjusted ones, given their outputs for their validation rows."""

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Train on a table.

        Parameters
        ----------
        X : pandas or polars data frame, or array-like of shape (n_samples, n_features)
            Numbers, text, categories, booleans and times, with any gaps.
        y : array-like of shape (n_samples,), or (n_samples, n_targets) for the regressor
        sample_weight : array-like of shape (n_samples,), optional
        X_val, y_val, sample_weight_val : optional
            Rows to validate every member on, in place of random tenths of X. Pass them where rows
            come in groups or in order of time.

        Returns
        -------
        self
        """
        check_validation_arguments(X_val, y_val, sample_weight_val)
        self._transact(Ensemble._fit, (X, y, sample_weight), (X_val, y_val, sample_weight_val))
        return self

    def _fit(
        self, transaction: Transaction, data: tuple[Any, Any, Any], validation: tuple[Any, Any, Any]
    ) -> None:
        self._check_parameters()
        end = perf_counter() + (self.max_time or math.inf)
        training, own = self._standardized(self._part(*data, "y"), learn=True), None
        if validation[0] is not None:
            own = self._standardized(self._part(*validation, "y_val"), learn=False)
        random = check_random_state(self.random_state)
        transaction.protect_stream(random)
        folds = None
        if own is None and len(training.rows) >= _FEW_ROWS:
            folds = self._folds(training, random)
            folds = folds if np.isin(range(FOLDS), folds).all() else None
        targets = self._targets(training)
        smoothing = self._smoothing(training, own is not None or folds is not None)
        sizes = (
            training.inputs.shape[1],
            *rules.as_sizes(self.hidden_layer_sizes),
            targets.shape[1],
        )
        self.networks_ = []
        held_out: list[tuple[Array, Array, Array]] = []
        iterations = self.n_members * ROUNDS
        with observing(transaction.visible, iterations, data, self.verbose) as observers:
            for number in range(self.n_members):
                if number and (observers.stopped or perf_counter() > end):
                    break
                rows, held = training.rows, own
                if folds is not None:
                    chosen = np.flatnonzero(folds == number % FOLDS)
                    chosen = random.permutation(chosen)[:_MOST_VALIDATION]
                    rows, held = (
                        np.delete(rows, chosen),
                        training._replace(rows=rows[np.sort(chosen)]),
                    )
                network = self._new_member(sizes, random)
                examples = Examples(training.inputs, targets, training.weights, rows)
                objective = Objective(
                    self._output[1],
                    mean_weight=training.weights[rows].mean(),
                    label_smoothing=smoothing,
                )
                score = None if held is None else partial(self._score_on, held)
                deadline = perf_counter() + (end - perf_counter()) / (self.n_members - number)
                job, watcher = job_for(
                    Member(network, examples, objective, score, self.effort, deadline)
                )
                # A new list, since other threads may be predicting with the last one.
                self.networks_ = [*self.networks_, network]
                Fit(job, transaction, [watcher, *observers.watchers]).run()
                if held is not None:
                    held_out.append(_outcome(network, held))
            if held_out:
                self._calibrate(*map(np.concatenate, zip(*held_out, strict=True)))
            transaction.commit([])

    def _score_on(self, part: Part, network: Network) -> float:
        return self._score(*_outcome(network, part))

    def _new_member(self, sizes: tuple[int, ...], random: RandomState) -> Network:
        return Network(
            sizes,
            activation="relu",
            output_activation=self._output[0],
            loss=self._output[1],
            init=drawn(START, self._training_dtype()),
            precision=self.precision,
            n_threads=self.n_threads,
            random_state=random.randint(2**31),
        )

    def _part(self, X: Any, y: Any, sample_weight: Any, name: str) -> Part:
        table = Table(X)
        weights = as_sample_weight(1 if sample_weight is None else sample_weight, table.shape[0])
        assert weights is not None
        truth, weights = self._truth(y, weights, name)
        check_lengths(table, truth, name)
        mean_weight(weights.sum(), len(weights))
        rows = np.flatnonzero(weights)
        if name != "y":
            return Part(self._encode(X, table, self._training_dtype()), truth, weights, rows)
        self._check_names(X, table, reset=True)
        columns = list(table.columns())
        for number in self._declared(table):
            columns[number].declared = True
        rows, weights = _merge_if_few(columns, truth, weights, rows)
        self.encoding_ = Encoding.fit(columns, truth, rows)
        return Part(
            self.encoding_.apply(columns, table.shape[0], self._training_dtype()),
            truth,
            weights,
            rows,
        )

    def _check_names(self, X: Any, table: Table, reset: bool) -> None:
        like = np.empty((0, table.shape[1])) if table.names is None else X
        validate_data(self, like, reset=reset, skip_check_array=True)

    def _training_dtype(self) -> np.dtype:
        return DTYPES.get(self.precision, FLOAT32)

    def _declared(self, table: Table) -> list[int]:
        """The places of `categorical_features`."""
        marks, width = (
            list(() if self.categorical_features is None else self.categorical_features),
            table.shape[1],
        )
        if marks and all(map(rules.BOOLEAN.accepts, marks)):
            if len(marks) != width:
                raise ValueError(
                    f"categorical_features has {len(marks)} flags, but X has {width} columns."
                )
            return np.flatnonzero(marks).tolist()
        places = {name: number for number, name in enumerate(table.names or ())}
        places |= {number: number for number in range(width)}
        unknown = [mark for mark in marks if mark not in places]
        if unknown:
            raise ValueError(f"categorical_features names {unknown}, which X does not have.")
        return [places[mark] for mark in marks]

    def _encode(self, X: Any, table: Table, dtype: np.dtype) -> Source:
        names = getattr(self, "feature_names_in_", None)
        if names is not None and table.names is not None:
            return self.encoding_.apply(table.columns(list(names)), table.shape[0], dtype)
        self._check_names(X, table, reset=False)
        return self.encoding_.apply(table.columns(), table.shape[0], dtype)

    def _mean_outputs(self, X: Any) -> Array:
        check_is_fitted(self, "networks_")
        inputs = self._encode(X, Table(X), self.networks_[0].weights[0].dtype)
        total: Any = np.float64(0)
        for network in self.networks_:
            network.n_threads = self.n_threads
            total = total + network.propagate(inputs)
        return np.asarray(total / len(self.networks_))


def _outcome(network: Network, part: Part) -> tuple[Array, Array, Array]:
    outputs = network.propagate(part.inputs, part.rows, raw=True)
    return outputs, part.truth[part.rows], part.weights[part.rows]


def _merge_if_few(
    columns: list[Column], truth: Array, weights: Array, rows: Array
) -> tuple[Array, Array]:
    """Where few rows differ, one of each in a fixed order, with the weight of all its copies.

    Holding out a copy would validate on a training row, and holding out all would lose the row.
    """
    for some in (rows[: 20 * _FEW_ROWS], rows):  # the first look settles it for most tables
        groups = np.unique(truth[some], axis=0, return_inverse=True)[1].ravel()
        for column in columns:
            levels, places = column.take(some).levels()
            ranks = np.unique(levels, return_inverse=True)[1][places]
            groups = np.unique(groups * len(levels) + ranks, return_inverse=True)[1]
            if groups.max() + 1 >= _FEW_ROWS:
                return rows, weights
    kept, merged = rows[np.unique(groups, return_index=True)[1]], np.zeros_like(weights)
    merged[kept] = np.bincount(groups, weights[rows])
    return kept, merged

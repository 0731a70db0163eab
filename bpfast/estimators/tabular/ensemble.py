"""What TabularClassifier and TabularRegressor share."""

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bpfast import rules
from bpfast.codec import records
from bpfast.codec.migrations import Fields
from bpfast.codec.records import Field
from bpfast.data.arrays import DTYPES, FLOAT32, Array, as_sample_weight, mean_weight
from bpfast.data.tables.encoding import Encoding, signals_of
from bpfast.data.tables.frames import NAME, Frame, plain_name
from bpfast.data.tables.inference import infer
from bpfast.data.tables.scores import Targets
from bpfast.engine import Objective
from bpfast.engine.rows.source import Source
from bpfast.estimators.base import Estimator, check_lengths, check_validation_arguments, fitted
from bpfast.estimators.observers import observing
from bpfast.estimators.tabular.budget import Budget
from bpfast.estimators.tabular.members import (
    ROUNDS,
    START,
    Member,
    Schedule,
    job_for,
    usual_schedule,
)
from bpfast.estimators.tabular.parts import FEW_ROWS, FOLDS, Part, Validation, merged_if_few
from bpfast.model.initialization import drawn
from bpfast.network import Network
from bpfast.training.examples import Examples
from bpfast.training.loop import Fit
from bpfast.training.transaction import Transaction

# Under a time limit, scales are fitted to this many cells for each second, which takes about a
# tenth of it, but to at least so many rows.
_CELLS_A_SECOND, _LEAST_SAMPLE = 1e6, 2000


class Ensemble(Estimator):
    """A table in, trained members out. Subclasses deal with the targets."""

    _rules: ClassVar[Mapping[str, rules.Rule]] = rules.COMMON | {
        "n_members": rules.COUNT,
        "hidden_layer_sizes": rules.COUNT | rules.sequence_of(rules.COUNT),
        "effort": rules.number(0, 1e4, "(]"),
        "max_time": rules.NONE | rules.POSITIVE,
        "categorical_features": rules.NONE | rules.sequence_of(NAME),
        "verbose": rules.VERBOSE,
    }
    _fitted: ClassVar[Mapping[str, Field]] = {
        "networks_": fitted(records.list_of(records.instance(Network))),
        "encoding_": fitted(records.instance(Encoding)),
    }
    _essential: ClassVar[tuple[str, ...]] = (*_fitted, "n_features_in_")
    _output: ClassVar[tuple[str, str]]  # the activation and the loss
    _smoothing: ClassVar[float] = 0.0
    n_members: int
    hidden_layer_sizes: Any
    effort: float
    max_time: float | None
    categorical_features: Any
    verbose: bool
    n_threads: int | None
    random_state: Any
    n_features_in_: int
    networks_: list[Network]
    encoding_: Encoding

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def loss_curve_(self) -> list[float]:
        return [loss for network in self.networks_ for loss in network.loss_curve]

    @property
    def column_kinds_(self) -> dict[Any, str]:
        return self.encoding_.kinds

    def _to_fields(self) -> Fields:
        fields = super()._to_fields()
        marks = fields["categorical_features"]
        # A name that no file can hold, such as a pandas Period, is found by its text too.
        if rules.sequence_of(NAME).accepts(marks) and any(plain_name(m) != m for m in marks):
            fields["categorical_features"] = list(map(plain_name, marks))
        return fields

    def _check_whole(self) -> None:
        super()._check_whole()
        if self.__sklearn_is_fitted__() and (
            len(self.encoding_.columns) != self.n_features_in_
            or any(network.layer_sizes[0] != self.encoding_.width for network in self.networks_)
        ):
            raise ValueError("The encoding of the columns does not fit the networks.")

    # What a subclass provides.

    def _truth(self, y: Any, weights: Array, name: str) -> tuple[Array, Array]:
        """The targets as numbers, and the rows' weights. "y" is learnt from, and "y_val" not."""
        raise NotImplementedError

    def _standardized(self, part: Part, learn: bool) -> Part:
        return part

    def _targets(self, training: Part) -> Source:
        raise NotImplementedError

    def _gains(self, outputs: Array, truth: Array) -> Array:
        """Each row's score, from a member's outputs before their activation. Higher is better."""
        raise NotImplementedError

    def _folds(self, training: Part, random: RandomState) -> Array:
        """Each training row's fold, or -1 for a row that every member needs."""
        return random.permutation(len(training.rows)) % FOLDS

    def _spare_folds(self, training: Part) -> list[tuple[Part, Part]]:
        """Where members are not validated: the rows of more networks, to calibrate by."""
        return []

    def _calibrate(
        self, training: Part, held_out: Sequence[tuple[Part, Array]], counted: bool
    ) -> None:
        """Learn from rows that networks were trained without, and their outputs for those.

        `counted` says that a weight is a number of copies of its row.
        """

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
        X : data frame, list of dicts, or array-like of shape (n_samples, n_features)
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
        budget = Budget(perf_counter() + (self.max_time or math.inf))
        training, own = self._standardized(self._training_part(*data), learn=True), None
        if validation[0] is not None:
            own = self._standardized(self._validation_part(*validation), learn=False)
        if self.verbose:
            print(self.encoding_.describe())
        random = check_random_state(self.random_state)
        transaction.protect_stream(random)
        folds = None
        if own is None and len(training.rows) >= FEW_ROWS:
            folds = self._folds(training, random)
            folds = folds if np.isin(range(FOLDS), folds).all() else None
        spares = self._spare_folds(training) if own is None and folds is None else []
        self.networks_ = []
        held_out: list[tuple[Part, Array]] = []
        iterations = self.n_members * ROUNDS
        with observing(transaction.visible, iterations, data, self.verbose) as observers:
            for number in range(self.n_members):
                kept, held = training, own
                if folds is not None:
                    kept, held = training.without_fold(folds, number, random)
                if budget.needs_trial:
                    budget.try_out(self._member(kept, held, 0))
                usual = usual_schedule(len(kept.rows), self.effort)
                planned = budget.plan(usual, self.n_members - number + len(spares), not number)
                if planned is None or observers.stopped:
                    break
                schedule, start = planned, perf_counter()
                member = self._member(kept, held, random.randint(2**31))
                job, watcher = job_for(member, schedule)
                # A new list, since other threads may be predicting with the last one.
                self.networks_ = [*self.networks_, member.network]
                history = Fit(job, transaction, [watcher, *observers.watchers]).run()
                budget.record(history.epochs, schedule, perf_counter() - start)
                if isinstance(member.score, Validation):
                    held_out.append((member.score.part, member.score.fair_outputs(member.network)))
            # These end on their last weights, as the members that they stand for do.
            at_once = Schedule(1, schedule.rounds * schedule.steps)
            for kept, held in [] if observers.stopped else spares:
                spare = self._member(kept, None, random.randint(2**31))
                Fit(job_for(spare, at_once)[0], Transaction()).run()
                held_out.append((held, held.outputs(spare.network)))
            self._calibrate(training, held_out, counted=bool(spares))
            transaction.commit([])

    def _member(self, kept: Part, held: Part | None, seed: int) -> Member:
        targets = self._targets(kept)
        network = Network(
            (kept.inputs.shape[1], *rules.as_sizes(self.hidden_layer_sizes), targets.shape[1]),
            activation="relu",
            output_activation=self._output[0],
            loss=self._output[1],
            init=drawn(START, self._training_dtype()),
            precision=self.precision,
            n_threads=self.n_threads,
            random_state=seed,
        )
        objective = Objective(
            self._output[1],
            mean_weight=kept.weights[kept.rows].mean(),
            label_smoothing=self._smoothing,
        )
        examples = Examples(kept.inputs, targets, kept.weights, kept.rows)
        score = None if held is None else Validation(held, self._gains)
        return Member(network, examples, objective, score)

    def _labelled(self, frame: Frame, y: Any, sample_weight: Any, name: str) -> tuple[Array, Array]:
        weights = as_sample_weight(1 if sample_weight is None else sample_weight, frame.shape[0])
        assert weights is not None
        truth, weights = self._truth(y, weights, name)
        check_lengths(frame, truth, name)
        mean_weight(weights.sum(), len(weights))
        return truth, weights

    def _training_part(self, X: Any, y: Any, sample_weight: Any) -> Part:
        """Decide how the columns are read and encoded. Rows of weight zero have no say."""
        frame = Frame(X)
        truth, weights = self._labelled(frame, y, sample_weight, "y")
        self._record_names(frame)
        columns = [frame.column(place) for place in range(frame.shape[1])]
        if not weights.all():
            rows = np.flatnonzero(weights)
            columns, truth, weights = [c.take(rows) for c in columns], truth[rows], weights[rows]
        signals, declared = signals_of(truth), frame.marked(self.categorical_features)
        readings = [infer(column, signals, n in declared) for n, column in enumerate(columns)]
        if (merged := merged_if_few(columns, readings, truth, weights)) is not None:
            rows, weights = merged
            columns, truth = [column.take(rows) for column in columns], truth[rows]
            signals = signals_of(truth)
        targets = Targets(signals, weights / weights.mean(), RandomState(0).permutation(len(truth)))
        sample = max(_LEAST_SAMPLE, (self.max_time or math.inf) * _CELLS_A_SECOND / len(columns))
        self.encoding_, inputs = Encoding.fit(
            frame.names, readings, columns, targets, self._training_dtype(), sample
        )
        return Part(inputs, truth, weights, np.arange(len(truth)))

    def _validation_part(self, X: Any, y: Any, sample_weight: Any) -> Part:
        frame = Frame(X)
        truth, weights = self._labelled(frame, y, sample_weight, "y_val")
        inputs = self._encode(X, frame, self._training_dtype())
        return Part(inputs, truth, weights, np.flatnonzero(weights))

    def _record_names(self, frame: Frame) -> None:
        self.n_features_in_ = frame.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if frame.names is not None:
            frame.find(frame.names)
            if frame.has_text_names:
                self.feature_names_in_ = np.array(frame.names, object)

    def _training_dtype(self) -> np.dtype:
        return DTYPES.get(self.precision, FLOAT32)

    def _encode(self, X: Any, frame: Frame, dtype: np.dtype) -> Source:
        names, places = self.encoding_.names, range(self.n_features_in_)
        if frame.is_dicts or (names is not None and frame.names is not None):
            return self.encoding_.apply(frame, frame.find(names or places), dtype)
        like = X if frame.has_text_names else np.empty((0, frame.shape[1]))
        validate_data(self, like, reset=False, skip_check_array=True)
        return self.encoding_.apply(frame, places, dtype)

    def _mean_outputs(self, X: Any) -> Array:
        check_is_fitted(self, "networks_")
        inputs = self._encode(X, Frame(X, quick=True), self.networks_[0].weights[0].dtype)
        total: Any = np.float64(0)
        for network in self.networks_:
            network.n_threads = self.n_threads
            total = total + self._calibrated(network.propagate(inputs))
        return np.asarray(total / len(self.networks_))

    def _calibrated(self, outputs: Array) -> Array:
        return outputs

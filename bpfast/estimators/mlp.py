"""What MLPClassifier and MLPRegressor share."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import is_, itemgetter
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from bpfast import catalog, rules
from bpfast.codec import records
from bpfast.codec.records import Field
from bpfast.data.arrays import Array, as_sample_weight, finite_source, mean_weight, training_dtype
from bpfast.data.coding import Coding
from bpfast.data.labels import as_y
from bpfast.engine import Objective
from bpfast.engine.platform.atomic import Claim
from bpfast.estimators.attributes import ON_NETWORK, OnNetwork
from bpfast.estimators.base import Estimator, check_lengths, check_validation_arguments, fitted
from bpfast.estimators.datasets import Dataset, LocalDataset
from bpfast.estimators.holdout import HoldOut, Validation, scorer_for
from bpfast.estimators.monitor import Monitor
from bpfast.estimators.observers import has_callbacks, observing
from bpfast.estimators.parameters import RULES, objective_and_solver
from bpfast.model.initialization import Start, drawn, given, glorot
from bpfast.model.layers import Layers
from bpfast.network import Network
from bpfast.training.job import NO_SPLIT, Call, FitJob, check_size
from bpfast.training.loop import Fit, Watcher
from bpfast.training.repeat import Repeat
from bpfast.training.transaction import Transaction

_OWN_ROWS = (None, None, None)
# What an estimator has from the moment that it holds a network.
_HISTORY = {
    "network_": fitted(records.instance(Network)),
    "n_iter_": fitted(rules.integer(0)),
    "t_": fitted(rules.integer(0)),
    "best_loss_": fitted(rules.NONE | records.FLOAT),
    "best_validation_score_": fitted(rules.NONE | records.FLOAT),
    "validation_scores_": fitted(rules.NONE | records.list_of(records.FLOAT)),
    "stalled_epochs": fitted(rules.integer(0), "_no_improvement_count"),
    "rate_cuts": fitted(
        rules.Rule("a count", lambda v: v in range(1000) and type(v) is int), "_rate_cuts"
    ),
    "weight_seen": fitted(records.pair(records.FLOAT, rules.integer(0)), "_weight_seen"),
    "first_hidden_layer_sizes": fitted(rules.sequence_of(rules.COUNT), "_first_hidden_sizes"),
}


class _Stream(NamedTuple):
    """What a call of `partial_fit` leaves for the next."""

    read_parameters: Callable[[dict[str, Any]], tuple[Any, ...]]
    parameters: tuple[Any, ...]
    shape: tuple[int, int]  # of X
    read_y: Callable[[Any], Any]
    coding: Coding
    repeat: Repeat


class MLP(Estimator):
    """Turns parameters and data into a `FitJob`. Subclasses deal with the targets."""

    _rules: ClassVar[Mapping[str, rules.Rule]] = RULES
    _fitted: ClassVar[Mapping[str, Field]] = {
        **_HISTORY,
        "n_layers_": fitted(rules.COUNT),
        "n_outputs_": fitted(rules.COUNT),
        "loss_": fitted(records.FLOAT),
        # These are the estimator's own only until it holds a network.
        "coefs_": fitted(records.MATRICES),
        "intercepts_": fitted(records.VECTORS),
        "out_activation_": fitted(records.TEXT),
        "loss_curve_": fitted(records.list_of(records.FLOAT)),
    }
    _essential: ClassVar[tuple[str, ...]] = tuple(
        field.attribute or name for name, field in _HISTORY.items()
    )
    _caches = ("_stream",)
    _numeric_targets: ClassVar[bool]

    hidden_layer_sizes: Any
    activation: str
    solver: str
    alpha: float
    batch_size: Any
    learning_rate: str
    learning_rate_init: float
    max_iter: int
    shuffle: bool
    random_state: Any
    tol: float
    warm_start: bool
    momentum: float
    nesterovs_momentum: bool
    early_stopping: bool
    validation_fraction: float
    beta_1: float
    beta_2: float
    epsilon: float
    max_fun: int
    scoring: Any
    dropout: float
    layer_norm: bool
    residual: bool
    weight_decay: float
    warmup: float
    clip_norm: float | None
    average: float | None
    max_time: float | None
    n_threads: int | None

    coefs_ = OnNetwork("weights")
    intercepts_ = OnNetwork("biases")
    out_activation_ = OnNetwork("output_activation")
    loss_curve_ = OnNetwork("loss_curve")
    network_: Network
    n_iter_: int
    t_: int
    loss_: float
    best_loss_: float | None
    validation_scores_: list[float] | None
    best_validation_score_: float | None
    _no_improvement_count: int
    _rate_cuts: int
    _weight_seen: tuple[float, int]  # the sum of the weights that partial_fit has had, and rows
    _stream: _Stream | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        state = self.__dict__
        return "network_" in state or ("coefs_" in state and "intercepts_" in state)

    def _tidy(self) -> None:
        if "network_" not in vars(self) and self.__sklearn_is_fitted__():
            self.coefs_, self.intercepts_ = (
                [np.asarray(array, np.result_type(np.asarray(array), 1.0)) for array in group]
                for group in (self.coefs_, self.intercepts_)
            )

    def _y_reader(self, name: str = "y") -> Callable[[Any], Any]:
        """Gives y as a vector or a table, with its form checked. It pickles without the model."""
        return partial(as_y, owner=type(self).__name__, name=name, numeric=self._numeric_targets)

    # What a subclass provides.

    def _coding(
        self, data: Dataset, y: Any, fresh: bool, incremental: bool, classes: Any
    ) -> Coding:
        """Decide how y is encoded, and record what the model learns from it."""
        raise NotImplementedError

    def _loss(self) -> Objective:
        """The loss, with no penalty."""
        raise NotImplementedError

    def _suit_start(self, network: Network, data: Dataset) -> None:
        """Adjust newly drawn weights to the targets."""

    def _default_output(self, outputs: int) -> str:
        """The output activation of weights that a user assigned."""
        raise NotImplementedError

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Train on X and y.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative, and not all zero.
        X_val, y_val, sample_weight_val : array-like, optional
            Rows for `early_stopping` to score, in place of a share of X.

        Returns
        -------
        self
        """
        validation = (X_val, y_val, sample_weight_val)
        check_validation_arguments(*validation)
        if X_val is not None and not self.early_stopping:
            raise ValueError("X_val is for early stopping, but early_stopping is False.")
        return self.fit_dataset(LocalDataset(X, y, sample_weight, self.n_threads), validation)

    def fit_dataset(self, data: Dataset, validation: tuple[Any, Any, Any] = _OWN_ROWS) -> Self:
        """`fit`, on rows that may lie elsewhere."""
        goes_on = self.warm_start is True or self.warm_start is np.True_
        self._transact(MLP._fit, data, validation, goes_on=goes_on)
        return self

    def _fit(self, transaction: Transaction, data: Dataset, validation: tuple[Any, ...]) -> None:
        start = perf_counter()
        job = self._job(transaction, data, validation, False, None)[0]
        job = job._replace(deadline=start + (self.max_time or math.inf))
        self._run(transaction, job, data, Monitor(self), True)

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Self:
        data, stream = LocalDataset(X, y, sample_weight), self._stream
        if (
            stream is not None
            and all(map(is_, stream.read_parameters(self.__dict__), stream.parameters))
            and stream.repeat.is_current()
            and (classes is None or np.array_equal(classes, stream.coding[0]))
            and not has_callbacks(self)
            and type(table := self._table(X)) is np.ndarray
            and table.shape == stream.shape
        ):
            with Claim(self):
                self._repeat(stream, data, table)
        else:
            self._transact(MLP._step, data, classes, goes_on=True)
        return self

    def _step(self, transaction: Transaction, data: Dataset, classes: Any) -> None:
        job, coding = self._job(transaction, data, _OWN_ROWS, True, classes)
        repeat = Repeat.of(self._run(transaction, job, data, self._carried_monitor(), False))
        if repeat is not None:
            shape = job.examples.inputs.shape
            read = itemgetter(*[*self._rules, "network_", *{"classes_"} & vars(self).keys()])
            transaction.visible._stream = _Stream(  # noqa: SLF001 - the estimator behind this draft
                read, read(vars(self)), shape, self._y_reader(), coding, repeat
            )

    def _repeat(self, stream: _Stream, data: LocalDataset, table: Array) -> None:
        """`partial_fit`, where only the rows have changed since the last one."""
        repeat, monitor = stream.repeat, self._carried_monitor()
        data.read_y(stream.read_y)
        examples = data.examples(table, stream.coding, repeat.dtype)
        (total, rows), objective = self._weight_seen, repeat.objective
        total, rows = total + examples.total_weight, rows + len(table)
        if total / rows != objective.mean_weight:
            objective = objective._replace(mean_weight=mean_weight(total, rows))

        def report(loss: float) -> Call:
            monitor.judge(1, loss, None)
            attributes = monitor.attributes(1, loss, len(table), None)
            attributes["_weight_seen"] = total, rows
            return self.__dict__.update, attributes

        repeat.run(examples, objective, monitor.first(repeat.update), report)

    def _carried_monitor(self) -> Monitor:
        # Only partial_fit goes on with the patience, the best loss and the adaptive rate.
        if self.best_loss_ is None:
            return Monitor(self)
        return Monitor(self, self.best_loss_, self._no_improvement_count, self._rate_cuts)

    def _run(
        self, transaction: Transaction, job: FitJob, data: Dataset, monitor: Monitor, warns: bool
    ) -> Fit:
        def report(fit: Fit) -> None:
            history, rows = fit.history, fit.trainer.rows_done if job.solver.rule else 0
            self.__dict__.update(
                monitor.attributes(history.epochs, history.final_loss, rows, fit.checkpoint)
            )

        job = job._replace(solver=job.solver._replace(update=monitor.first(job.solver.update)))
        with observing(transaction.visible, job.epochs, data.arguments, False) as observers:
            watchers: list[Watcher] = [monitor, *observers.watchers]
            fit = Fit(job, transaction, watchers, report, monitor.conclude if warns else None)
            fit.run()
        return fit

    def _job(
        self,
        transaction: Transaction,
        data: Dataset,
        validation: tuple[Any, ...],
        incremental: bool,
        classes: Any,
    ) -> tuple[FitJob, Coding]:
        """Check everything, and describe the training."""
        self._check_parameters()
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        fresh = not (self.__sklearn_is_fitted__() and (incremental or self.warm_start))
        network = None if fresh else vars(self).get("network_")
        if network is not None:
            Claim(network.state)  # refused at once if another call has it
        table = self._table(data.X, reset=fresh or "n_features_in_" not in vars(self))
        coding = self._coding(data, data.read_y(self._y_reader()), fresh, incremental, classes)
        dtype = getattr(network, "dtype", None)
        dtype = training_dtype(self.precision, table, self.solver) if dtype is None else dtype
        examples = data.examples(table, coding, dtype)
        random = check_random_state(self.random_state) if network is None else network.state.random
        transaction.protect_stream(random)
        if network is None:
            network = self._first_network(table, coding, random, fresh)
            if fresh:
                self._suit_start(network, data)
        self._check_layers(network, table, coding)

        loss = self._loss()._replace(output_weights=coding.output_weights)
        score, split = None, NO_SPLIT
        if self.early_stopping:
            asked = self.validation_fraction, coding, dtype, self.scoring, loss, self._holding
            request = HoldOut(network.state, *asked)
            if validation[0] is None:
                examples, split, score = data.hold_out(request, "feature_names_in_" in vars(self))
            else:
                score = self._own_rows_scorer(request, *validation)
        loss = loss._replace(mean_weight=self._mean_weight(examples, incremental), alpha=self.alpha)
        job = FitJob(
            network,
            dtype,
            examples,
            *objective_and_solver(self, loss, examples.row_count),
            1 if incremental else self.max_iter,
            data.trainer,
            validation=score,
            settings=self._network_settings(coding.output_activation),
            split=split,
            keeps="workspace" if incremental or self.warm_start else "moments",
        )
        self._stream = None
        return job, coding

    def _own_rows_scorer(self, request: HoldOut, X: Any, y: Any, sample_weight: Any) -> Validation:
        table, y = self._table(X), self._y_reader("y_val")(y)
        check_lengths(table, y, "y_val")
        finite_source(table, "X_val", request.dtype)
        weights = as_sample_weight(sample_weight, table.shape[0], "sample_weight_val")
        targets = request.coding.encode(y, weights, request.dtype, "y_val")
        return scorer_for(
            request, X if "feature_names_in_" in vars(self) else table, table, targets
        )

    def _holding(self, network: Network) -> Self:
        """A shallow copy with this network."""
        view = self.__copy__()
        view.network_ = network
        return view

    def _first_network(self, table: Any, coding: Coding, random: Any, fresh: bool) -> Network:
        if not fresh:
            return self._adopt_assigned_weights(random, coding.output_activation)
        sizes = (table.shape[1], *rules.as_sizes(self.hidden_layer_sizes), coding.output_count)
        check_size(self.solver, sizes)
        scheme = glorot(2 if self.activation in ("logistic", "sigmoid") else 6, zero_biases=False)
        start = drawn(scheme, training_dtype(self.precision, table))
        return self._begin(sizes, start, coding.output_activation, random)

    def _check_layers(self, network: Network, table: Any, coding: Coding) -> None:
        sizes, inputs, outputs = network.layer_sizes, table.shape[1], coding.output_count
        if (sizes[0], sizes[-1]) != (inputs, outputs):
            raise ValueError(
                f"The weights are for {sizes[0]} features and {sizes[-1]} outputs, but X and y "
                f"need {inputs} and {outputs}."
            )
        if rules.as_sizes(self.hidden_layer_sizes) not in (self._first_hidden_sizes, sizes[1:-1]):
            raise ValueError(
                f"hidden_layer_sizes is now {self.hidden_layer_sizes}, but training goes on from "
                f"hidden layers of {sizes[1:-1]}. For a new shape, fit with warm_start=False."
            )
        if len(sizes) > 2 and network.layer_norm != self.layer_norm:
            raise ValueError(
                f"layer_norm is now {self.layer_norm}, but training goes on from layers that "
                f"differ in that. For new layers, fit with warm_start=False."
            )
        self.n_layers_, self.n_outputs_ = len(sizes), outputs

    def _network_settings(self, output_activation: str) -> dict[str, Any]:
        loss = self._loss()
        shape = catalog.LOSSES[loss.loss].shape
        return {
            "activation": self.activation,
            "output_activation": output_activation,
            "loss": loss.loss,
            "residual": self.residual,
            "n_threads": self.n_threads,
        } | ({shape: loss.loss_shape} if shape else {})

    def _begin(
        self, sizes: tuple[int, ...], start: Start, output_activation: str, random: RandomState
    ) -> Network:
        """Hold a new network, and no history."""
        settings = self._network_settings(output_activation)
        settings |= {"layer_norm": self.layer_norm, "precision": self.precision}
        network = Network(sizes, init=start, random_state=random, **settings)
        self._first_hidden_sizes, self._weight_seen = (
            rules.as_sizes(self.hidden_layer_sizes),
            (0.0, 0),
        )
        self.n_iter_ = self.t_ = self._no_improvement_count = self._rate_cuts = 0
        self.best_loss_, self.validation_scores_, self.best_validation_score_ = math.inf, None, None
        # In this order, weights that a user assigned are there for another thread at every moment.
        self.network_ = network
        for name in ON_NETWORK:
            self.__dict__.pop(name, None)
        return network

    def _adopt_assigned_weights(self, random: RandomState, output: str | None = None) -> Network:
        sizes = Layers(self.coefs_, self.intercepts_, self.activation, "identity").layer_sizes
        output = output or vars(self).get("out_activation_") or self._default_output(sizes[-1])
        return self._begin(sizes, given(self.coefs_, self.intercepts_), output, random)

    def fitted_network(self) -> Network:
        """`network_`, ready to predict. Weights that a user assigned get one here."""
        if "network_" not in self.__dict__:
            if not self.__sklearn_is_fitted__():
                raise NotFittedError(
                    f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
                )
            self._check_parameters()
            self._adopt_assigned_weights(check_random_state(self.random_state))
        network = self.network_
        network.n_threads = self.n_threads
        return network

    def _outputs(self, X: Any, complement: bool = False) -> Array:
        network = self.fitted_network()
        if (short_cut := network.short_cut) and "feature_names_in_" not in self.__dict__:
            outputs = short_cut.run(network, X, None, False, complement)
            if outputs is not None:
                return outputs
        table = self._table(X)
        # As `_pinned` would, at less cost to one row.
        if self.network_ is not network:
            return self._outputs(X, complement)
        return network.propagate(table, None, False, complement)

    def _mean_weight(self, examples: Any, incremental: bool) -> float:
        total, rows = examples.total_weight, examples.row_count
        if incremental:
            total, rows = total + self._weight_seen[0], rows + self._weight_seen[1]
        self._weight_seen = (total, rows) if incremental else (0.0, 0)
        return mean_weight(total, rows)

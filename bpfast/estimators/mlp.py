"""What MLPClassifier and MLPRegressor share."""

import math
import warnings
from collections.abc import Callable, Mapping
from operator import is_, itemgetter
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer_names
from sklearn.utils import Tags, check_random_state

from bpfast import records, rules
from bpfast.data.arrays import Array, as_sample_weight, finite_source, mean_weight, training_dtype
from bpfast.engine.source import Source
from bpfast.estimators.attributes import ON_NETWORK, OnNetwork
from bpfast.estimators.base import Estimator, check_lengths, check_validation_arguments
from bpfast.estimators.early_stopping import own_rows_scorer, scorer_for, split_rows
from bpfast.estimators.session import Session
from bpfast.model.initialization import draw_layers, glorot
from bpfast.model.layers import Layers
from bpfast.network import Network
from bpfast.training.objective import Examples, Objective
from bpfast.training.solver import Solver
from bpfast.training.trainer import Trainer

# SciPy's default, which scikit-learn leaves alone: 1e7 machine epsilons.
_LBFGS_LOSS_TOLERANCE = 1e7 * float(np.finfo(np.float64).eps)
_AUTO_BATCH = 200
# What an estimator has from the moment that it holds a network.
_HISTORY = {
    "network_": records.instance(Network),
    **dict.fromkeys(("n_iter_", "t_", "_no_improvement_count"), rules.integer(0)),
    "_rate_cuts": rules.Rule("a count", lambda value: value in range(1000) and type(value) is int),
    **dict.fromkeys(("best_loss_", "best_validation_score_"), rules.NONE | records.FLOAT),
    "validation_scores_": rules.NONE | records.list_of(records.FLOAT),
    "_weight_seen": records.pair(records.FLOAT, rules.integer(0)),
    "_hidden_sizes_at_start": rules.sequence_of(rules.COUNT),
}


class Targets(NamedTuple):
    """Checked targets."""

    y: Any  # as the user's scorer expects them
    encoded: Any  # as the default score compares them
    source: Source
    output_activation: str
    sample_weight: Array | None


class _Stream(NamedTuple):
    """What a call of `partial_fit` leaves for the next."""

    read_parameters: Callable[[dict[str, Any]], tuple[Any, ...]]
    parameters: tuple[Any, ...]
    shapes: tuple[tuple[int, int], tuple[int, int]]  # of the inputs and the targets
    trainer: Trainer


def is_stochastic(model: "MLP") -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='sgd' or 'adam', but solver is 'lbfgs'.")
    return True


class MLP(Estimator):
    """Parameters and data in, a trained `Network` out. Subclasses deal with the targets."""

    _rules: ClassVar[Mapping[str, rules.Rule]] = rules.COMMON | {
        "hidden_layer_sizes": rules.COUNT | rules.sequence_of(rules.COUNT),
        "activation": rules.one_of(*rules.HIDDEN_ACTIVATIONS),
        "solver": rules.one_of("lbfgs", "sgd", "adam"),
        "alpha": rules.NON_NEGATIVE,
        "batch_size": rules.one_of("auto") | rules.COUNT,
        "learning_rate": rules.one_of("constant", "invscaling", "adaptive"),
        "learning_rate_init": rules.POSITIVE,
        "power_t": rules.NON_NEGATIVE,
        "max_iter": rules.COUNT,
        "shuffle": rules.BOOLEAN,
        "tol": rules.NON_NEGATIVE,
        "verbose": rules.VERBOSE,
        "warm_start": rules.BOOLEAN,
        "momentum": rules.number(0, 1, "[]"),
        "nesterovs_momentum": rules.BOOLEAN,
        "early_stopping": rules.BOOLEAN,
        "validation_fraction": rules.FRACTION,
        "beta_1": rules.FRACTION,
        "beta_2": rules.FRACTION,
        "epsilon": rules.POSITIVE,
        "n_iter_no_change": rules.COUNT
        | rules.Rule("infinity", lambda value: isinstance(value, float) and value == math.inf),
        "max_fun": rules.COUNT,
        "scoring": rules.NONE
        | rules.CALLABLE
        | rules.one_of("loss", *get_scorer_names())._replace(words="'loss', or a scorer's name"),
        "dropout": rules.FRACTION,
        "max_time": rules.NONE | rules.POSITIVE,
    }

    _fitted: ClassVar[Mapping[str, rules.Rule]] = {
        **_HISTORY,
        **dict.fromkeys(("n_layers_", "n_outputs_"), rules.COUNT),
        "loss_": records.FLOAT,
        "coefs_": records.MATRICES,
        "intercepts_": records.VECTORS,
        "out_activation_": records.TEXT,
        "loss_curve_": records.list_of(records.FLOAT),
    }
    _essential: ClassVar[tuple[str, ...]] = tuple(_HISTORY)
    _caches = (*Estimator._caches, "_stream")

    hidden_layer_sizes: Any
    activation: str
    solver: str
    alpha: float
    batch_size: Any
    learning_rate: str
    learning_rate_init: float
    power_t: float
    max_iter: int
    shuffle: bool
    random_state: Any
    tol: float
    verbose: bool | int
    warm_start: bool
    momentum: float
    nesterovs_momentum: bool
    early_stopping: bool
    validation_fraction: float
    beta_1: float
    beta_2: float
    epsilon: float
    n_iter_no_change: float
    max_fun: int
    scoring: Any
    dropout: float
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

    # What a subclass provides.

    def _as_y(self, y: Any, name: str) -> Any:
        """y as a vector or a table, with its form checked."""
        raise NotImplementedError

    def _learn_targets(self, y: Any, fresh: bool, incremental: bool, classes: Any) -> Any:
        """Check the form of y, and record what the model learns from it."""
        raise NotImplementedError

    def _encode(
        self, y: Any, weights: Array | None, dtype: np.dtype, like: Targets | None
    ) -> Targets:
        """The targets for a result of `_learn_targets`, or for validation rows `like` those."""
        raise NotImplementedError

    def _loss(self) -> Objective:
        """The loss, with no penalty."""
        raise NotImplementedError

    def _default_score(self, encoded: Any, weights: Array | None) -> Callable[[Array], float]:
        """A function from the network's outputs to their score."""
        raise NotImplementedError

    def _default_output(self, outputs: int) -> str:
        """The output activation of weights that a user assigned."""
        raise NotImplementedError

    def _strata(self, targets: Targets) -> Array | None:
        return None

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
        self._transact(MLP._train, X, y, sample_weight, False, None, validation)
        if not self.warm_start:
            self.network_.state.release()
        return self

    def _train(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        incremental: bool,
        classes: Any,
        validation: tuple[Any, Any, Any] = (None, None, None),
    ) -> None:
        start, score = perf_counter(), None
        trainer = self._resume(X, y, sample_weight, classes) if incremental else None
        if trainer is None:
            trainer, score = self._prepare(X, y, sample_weight, incremental, classes, validation)
        if self.max_time is not None and not incremental:
            trainer.deadline = start + self.max_time
        Session(self, trainer, score, incremental).run((X, y, sample_weight))

    def _resume(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Trainer | None:
        """The last `partial_fit`'s trainer on these rows, if nothing else has changed since."""
        stream = self._stream
        if not (
            stream is not None
            and type(X) is np.ndarray
            and X.shape == stream.shapes[0]
            and all(map(is_, stream.read_parameters(self.__dict__), stream.parameters))
            and stream.trainer.layers is vars(self).get("network_")
            and stream.trainer.can_resume()
        ):
            return None
        trainer, labels = stream.trainer, self._learn_targets(y, False, True, classes)
        examples, _ = self._examples(self._table(X), labels, sample_weight, trainer.dtype)
        if examples.targets.shape != stream.shapes[1]:
            return None
        trainer.resume(examples, self._mean_weight(examples, True))
        return trainer

    def _examples(
        self, table: Any, labels: Any, sample_weight: Any, dtype: np.dtype
    ) -> tuple[Examples, Targets]:
        check_lengths(table, labels, "y")
        inputs = finite_source(table, "X", dtype)
        targets = self._encode(labels, as_sample_weight(sample_weight, table.shape[0]), dtype, None)
        return Examples(inputs, targets.source, targets.sample_weight), targets

    def _prepare(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        incremental: bool,
        classes: Any,
        validation: tuple[Any, Any, Any],
    ) -> tuple[Trainer, Callable[[], float] | None]:
        """Check everything. Returns the trainer and, under early stopping, what scores it."""
        fresh = self._starts_afresh(incremental)
        table = self._table(X, reset=fresh or "n_features_in_" not in vars(self))
        labels = self._learn_targets(y, fresh, incremental, classes)
        dtype = self._dtype(table, fresh)
        examples, targets = self._examples(table, labels, sample_weight, dtype)
        network = self._network_for(table, targets, fresh)

        score = None
        if validation[0] is not None:
            score = own_rows_scorer(self, *validation, targets, dtype)
        elif self.early_stopping:
            training_rows, rows = split_rows(self, targets)
            examples = examples._replace(rows=training_rows)
            score = scorer_for(self, X, table, targets, rows, dtype)

        objective = self._loss()._replace(
            mean_weight=self._mean_weight(examples, incremental),
            alpha=self.alpha,
            dropout=self.dropout,
        )
        solver, epochs = self._solver(examples.row_count), 1 if incremental else self.max_iter
        trainer = Trainer(network, dtype, examples, objective, solver, network.state, epochs)
        network.dtype, self._stream = dtype, None
        if incremental and not examples.inputs.is_sparse:
            read = itemgetter(*self._rules)
            self._stream = _Stream(
                read, read(vars(self)), (table.shape, targets.source.shape), trainer
            )
        return trainer, score

    def _starts_afresh(self, incremental: bool) -> bool:
        """Also checks the parameters."""
        self._check_parameters()
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if self.dropout and self.solver == "lbfgs":
            raise rules.ParameterError("dropout needs solver='sgd' or 'adam', not 'lbfgs'.")
        return not (self.__sklearn_is_fitted__() and (incremental or self.warm_start))

    def _dtype(self, table: Any, fresh: bool) -> np.dtype:
        fixed = None if fresh or "network_" not in vars(self) else self.network_.dtype
        return training_dtype(self.precision, table, self.solver) if fixed is None else fixed

    def _chunk_examples(self, table: Any, y: Any, sample_weight: Any, dtype: np.dtype) -> Examples:
        return self._examples(table, self._as_y(y, "y"), sample_weight, dtype)[0]

    def _network_for(self, table: Any, targets: Targets, fresh: bool) -> Network:
        inputs, outputs = table.shape[1], targets.source.shape[1]
        hidden = rules.as_sizes(self.hidden_layer_sizes)
        if fresh:
            random = check_random_state(self.random_state)
            scheme = glorot(
                2 if self.activation in ("logistic", "sigmoid") else 6, zero_biases=False
            )
            sizes = (inputs, *hidden, outputs)
            weights, biases = draw_layers(
                sizes, scheme, random, training_dtype(self.precision, table)
            )
            self._hold(weights, biases, targets.output_activation, random)
        elif "network_" not in vars(self):
            self._adopt_assigned_weights(targets.output_activation)
        network = self.network_
        sizes = network.layer_sizes
        if (sizes[0], sizes[-1]) != (inputs, outputs):
            raise ValueError(
                f"The weights are for {sizes[0]} features and {sizes[-1]} outputs, but X and y "
                f"need {inputs} and {outputs}."
            )
        if hidden not in (self._hidden_sizes_at_start, sizes[1:-1]):
            raise ValueError(
                f"hidden_layer_sizes is now {self.hidden_layer_sizes}, but training goes on from "
                f"hidden layers of {sizes[1:-1]}. For a new shape, fit with warm_start=False."
            )
        loss = self._loss()
        network.activation, network.n_threads = self.activation, self.n_threads
        network.output_activation, network.loss = targets.output_activation, loss.loss
        if loss.loss == "huber":
            network.huber_delta = loss.loss_shape
        elif loss.loss == "quantile":
            network.quantile = loss.loss_shape
        self.n_layers_, self.n_outputs_ = len(sizes), outputs
        return network

    def _hold(self, weights: Any, biases: Any, output_activation: str, random: Any) -> None:
        """Begin with a new network, and no history."""
        for name in ON_NETWORK:
            self.__dict__.pop(name, None)
        layers = Layers(
            weights, biases, self.activation, output_activation, self.precision, self.n_threads
        )
        self.network_ = Network.around(layers, self._loss().loss, random)
        self._hidden_sizes_at_start = rules.as_sizes(self.hidden_layer_sizes)
        self.n_iter_ = self.t_ = self._no_improvement_count = self._rate_cuts = 0
        self.best_loss_, self.validation_scores_, self.best_validation_score_ = math.inf, None, None
        self._weight_seen = (0.0, 0)

    def _adopt_assigned_weights(self, output_activation: str | None = None) -> None:
        self._check_parameters()
        sizes = Layers(self.coefs_, self.intercepts_, self.activation, "identity").layer_sizes
        output = (
            output_activation
            or vars(self).get("out_activation_")
            or self._default_output(sizes[-1])
        )
        self._hold(self.coefs_, self.intercepts_, output, check_random_state(self.random_state))

    def _fitted_network(self) -> Network:
        if "network_" not in self.__dict__:
            if not self.__sklearn_is_fitted__():
                raise NotFittedError(
                    f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
                )
            self._adopt_assigned_weights()
        network = self.network_
        network.n_threads = self.n_threads
        return network

    def _mean_weight(self, examples: Examples, incremental: bool) -> float:
        weights, rows = examples.sample_weight, examples.row_count
        total = float(rows)
        if weights is not None:
            total = float((weights if examples.rows is None else weights[examples.rows]).sum())
        if incremental:
            total, rows = total + self._weight_seen[0], rows + self._weight_seen[1]
        self._weight_seen = (total, rows) if incremental else (0.0, 0)
        return mean_weight(total, rows)

    def _solver(self, rows: int) -> Solver:
        if self.solver == "lbfgs":
            return Solver(
                "lbfgs",
                gradient_tolerance=self.tol,
                loss_tolerance=_LBFGS_LOSS_TOLERANCE,
                max_evaluations=self.max_fun,
            )
        batch_size = _AUTO_BATCH if self.batch_size == "auto" else int(self.batch_size)
        if batch_size > rows and self.batch_size != "auto":
            warnings.warn(
                f"Got `batch_size` {batch_size}, larger than the sample size, {rows}. It is going "
                f"to be clipped.",
                stacklevel=5,
            )
        return Solver(
            self.solver,
            self.learning_rate_init,
            batch_size,
            self.shuffle,
            self.momentum if self.solver == "sgd" else self.beta_1,
            self.nesterovs_momentum,
            self.beta_2,
            self.epsilon,
        )

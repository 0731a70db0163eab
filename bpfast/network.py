"""Backpropagation as the textbook states it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike

from bpfast import records, rules
from bpfast.data.arrays import (
    DTYPES,
    FLOAT64,
    Array,
    as_sample_weight,
    as_table,
    finite_source,
    is_finite,
    is_sparse,
    mean_weight,
    training_dtype,
)
from bpfast.data.targets import check_targets
from bpfast.engine import source as sources
from bpfast.model.initialization import SCHEMES, draw_layers
from bpfast.model.layers import Layers
from bpfast.threads import Exclusive
from bpfast.training import loop
from bpfast.training.loop import History, Watcher
from bpfast.training.objective import Examples, Objective
from bpfast.training.progress import progress_bar
from bpfast.training.solver import USUAL_RATES, Solver, solver_for
from bpfast.training.state import TrainingState, empty_like_layers
from bpfast.training.trainer import Trainer

_HIDDEN = rules.one_of(*rules.HIDDEN_ACTIVATIONS)
RULES = rules.COMMON | {
    "layer_sizes": rules.sequence_of(rules.COUNT, least=2),
    "activation": _HIDDEN | rules.sequence_of(_HIDDEN),
    "output_activation": rules.one_of(*rules.OUTPUT_ACTIVATIONS),
    "loss": rules.one_of(*rules.LOSSES),
    "init": rules.one_of(*SCHEMES),
    "init_scale": rules.NONE | rules.NON_NEGATIVE,
    "huber_delta": rules.POSITIVE,
    "quantile": rules.OPEN_FRACTION,
    "epochs": rules.COUNT,
    "solver": rules.one_of(*USUAL_RATES),
    "learning_rate": rules.NONE | rules.POSITIVE,
    "batch_size": rules.NONE | rules.COUNT,
    "momentum": rules.FRACTION,
    "weight_decay": rules.NON_NEGATIVE,
    "reduction": rules.one_of("mean", "sum"),
    "target_error": rules.NONE | rules.NON_NEGATIVE,
    "shuffle": rules.BOOLEAN,
    "verbose": rules.VERBOSE,
}
_SETTINGS = ("activation", "output_activation", "loss", "huber_delta", "quantile", "n_threads")
# Rows whose error signals are worked out at once.
_SIGNAL_ROWS = 256


class Network(Layers):
    """A fully connected network, trained by backpropagation.

    Parameters
    ----------
    layer_sizes : sequence of int
        The number of inputs, of each hidden layer's units, and of outputs.
    activation : str or sequence of str, default="sigmoid"
        One name, or one for each hidden layer: "sigmoid" (also called "logistic"), "tanh",
        "relu", "leaky_relu", "elu", "selu", "softplus" or "identity".
    output_activation : {"sigmoid", "identity", "tanh", "softmax", "exp"}, default="sigmoid"
    loss : str, default="squared_error"
        Summed over a row's outputs. "squared_error" is ½ (t − y)². It, "absolute_error", "huber"
        and "quantile" go with any output. "cross_entropy" needs "sigmoid" or "softmax", and
        "poisson" needs "exp".
    init : {"glorot", "he", "uniform", "normal"}, default="glorot"
        "glorot" is uniform in ±√(6 / (fan_in + fan_out)), and "he" normal with the deviation
        √(2 / fan_in); their biases start at 0. The other two draw the biases like the weights.
    init_scale : float, optional
        The bound of "uniform" (0.1 by default), or the deviation of "normal" (0.01).
    huber_delta : float, default=1.0
        The error at which the Huber loss turns from quadratic to linear.
    quantile : float, default=0.5
        The quantile that the quantile loss estimates.
    precision : {"float64", "float32", "bfloat16", "auto"}, default="float64"
        "bfloat16" is float32, with training's large products in bfloat16 where the processor has
        it. "auto" is float32 if the first rows trained on are, except with L-BFGS.
    n_threads : int, optional
        The most threads to use. The result does not depend on it.
    random_state : int or numpy.random.RandomState, optional
        Seeds the starting weights and the shuffles.

    Attributes
    ----------
    weights, biases : list of ndarray
        Of shapes (fan_in, fan_out) and (fan_out,). Read them, write into them or replace them.
    loss_curve : list of float
        The loss of every epoch of every call to `train`.

    Examples
    --------
    >>> from bpfast import Network
    >>> X, T = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> net = Network((2, 4, 1), random_state=0)
    >>> net.train(X, T, epochs=20_000, learning_rate=0.5, target_error=0.002).converged
    True
    >>> net.predict(X).round().ravel()
    array([0., 1., 1., 0.])
    """

    _fields: ClassVar[Mapping[str, rules.Rule]] = {
        **{name: RULES[name] for name in (*_SETTINGS, "precision")},
        "weights": records.MATRICES,
        "biases": records.VECTORS,
        "dtype": rules.NONE | records.instance(np.dtype),
        "loss_curve": records.list_of(records.FLOAT),
        "state": records.instance(TrainingState),
    }

    def __init__(
        self,
        layer_sizes: Sequence[int],
        *,
        activation: str | Sequence[str] = "sigmoid",
        output_activation: str = "sigmoid",
        loss: str = "squared_error",
        init: str = "glorot",
        init_scale: float | None = None,
        huber_delta: float = 1.0,
        quantile: float = 0.5,
        precision: str = "float64",
        n_threads: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        rules.check("Network", RULES, locals())
        if init_scale is not None and init not in ("uniform", "normal"):
            raise rules.ParameterError(
                f"init_scale needs init='uniform' or init='normal', but init is {init!r}."
            )
        random = (
            random_state if isinstance(random_state, RandomState) else RandomState(random_state)
        )
        dtype = DTYPES.get(precision, FLOAT64)
        weights, biases = draw_layers(layer_sizes, SCHEMES[init](init_scale), random, dtype)
        super().__init__(weights, biases, activation, output_activation, precision, n_threads)
        self._begin(loss, random)
        self.huber_delta, self.quantile = huber_delta, quantile
        self.objective()

    def _begin(self, loss: str, random: RandomState) -> None:
        self.loss, self.huber_delta, self.quantile = loss, 1.0, 0.5
        self.loss_curve: list[float] = []
        self.state = TrainingState(random)

    @classmethod
    def around(cls, layers: Layers, loss: str, random: RandomState) -> Self:
        """A network on the arrays and settings of `layers`, unchecked. For the estimators."""
        network = cls.__new__(cls)
        network.__dict__.update(vars(layers))
        network._begin(loss, random)
        return network

    def _check_whole(self) -> None:
        self.objective()
        self.refuse_non_finite(FLOAT64)

    def __repr__(self) -> str:
        return (
            f"Network({self.layer_sizes}, activation={self.activation!r}, "
            f"output_activation={self.output_activation!r}, loss={self.loss!r})"
        )

    def predict(self, X: ArrayLike) -> Array:
        """The outputs, of shape (rows, outputs)."""
        return self.propagate(as_table(X, "X"))

    def forward(self, X: ArrayLike) -> list[Array]:
        """Every layer's outputs, the input first.

        Examples
        --------
        >>> [y.shape for y in Network((2, 4, 1)).forward([[0, 1]])]
        [(1, 2), (1, 4), (1, 1)]
        """
        outputs = [as_table(X, "X")]
        for number in range(len(self.layer_sizes) - 1):
            outputs.append(self.section(number, number + 1).propagate(outputs[-1]))
        if not is_sparse(outputs[0]):
            outputs[0] = outputs[0].astype(outputs[1].dtype)
        return outputs

    def error_signals(self, X: ArrayLike, T: ArrayLike) -> list[Array]:
        """δ = −∂E/∂s for each layer after the input, each of shape (rows, units).

        An online update is then Δw = η δ y, where y is the output of the layer before.

        Examples
        --------
        >>> net = Network((1, 1), output_activation="identity", init="uniform", init_scale=0)
        >>> net.error_signals([[1]], [3])
        [array([[3.]])]
        """
        table = as_table(X, "X")
        dtype = self.dtype_for(table)
        examples = self.examples(table, T, dtype)
        return self._signals(examples, self.objective(), dtype, range(1, len(self.layer_sizes)))

    def input_gradient(self, X: ArrayLike, output: int = 0) -> Array:
        """∂y[output]/∂x for each row, of shape (rows, inputs).

        Examples
        --------
        >>> net = Network((2, 1), output_activation="identity")
        >>> net.weights[0][:, 0] = 3, -1
        >>> net.input_gradient([[5, 7]])
        array([[ 3., -1.]])
        """
        table, sizes = as_table(X, "X"), self.layer_sizes
        if not (rules.integer(-sizes[-1]).accepts(output) and output < sizes[-1]):
            raise rules.ParameterError(
                f"output is {output!r}, but the network's outputs are 0 to {sizes[-1] - 1}."
            )
        dtype = self.dtype_for(table)
        chosen = np.broadcast_to(np.int32(output % sizes[-1]), table.shape[:1])
        examples = Examples(self._inputs(table, dtype), sources.labels(chosen, sizes[-1]))
        (signals,) = self._signals(examples, Objective("linear"), dtype, [1])
        back = Layers(
            [np.transpose(self.weights[0])],
            [np.zeros(sizes[0])],
            (),
            "identity",
            dtype.name,
            self.n_threads,
        )
        return back.propagate(signals)

    def _signals(
        self, examples: Examples, objective: Objective, dtype: np.dtype, numbers: Sequence[int]
    ) -> list[Array]:
        sizes = self.layer_sizes
        signals = {n: np.empty((examples.row_count, sizes[n]), dtype) for n in numbers}
        solver = Solver("signals", batch_size=_SIGNAL_ROWS)
        with Trainer(self, dtype, examples, objective._replace(reduction="sum"), solver) as trainer:
            trainer.error_signals(signals)
        _refuse_overflow(signals.values(), "error signals")
        return list(signals.values())

    def loss_and_gradient(
        self, X: ArrayLike, T: ArrayLike, weight_decay: float = 0.0, reduction: str = "mean"
    ) -> tuple[float, list[Array], list[Array]]:
        """The loss over all rows, its gradient for each weight array, and for each bias array.

        Examples
        --------
        >>> net = Network((1, 1), output_activation="identity", init="uniform", init_scale=0)
        >>> net.loss_and_gradient([[2]], [3])
        (4.5, [array([[-6.]])], [array([-3.])])
        """
        rules.check("loss_and_gradient", RULES, locals())
        table = as_table(X, "X")
        dtype = self.dtype_for(table)
        objective = self.objective()._replace(weight_decay=weight_decay, reduction=reduction)
        examples = self.examples(table, T, dtype)
        weights, biases = gradient = empty_like_layers(self.layer_sizes, dtype)
        with Trainer(self, dtype, examples, objective, Solver("gradient")) as trainer:
            loss = trainer.gradient(gradient)
        _refuse_overflow(weights + biases, "loss and gradient", loss)
        return loss, weights, biases

    def train(
        self,
        X: ArrayLike,
        T: ArrayLike,
        *,
        epochs: int,
        solver: str = "sgd",
        learning_rate: float | None = None,
        batch_size: int | None = 1,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        reduction: str = "mean",
        target_error: float | None = None,
        sample_weight: ArrayLike | None = None,
        shuffle: bool = True,
        verbose: bool = False,
    ) -> History:
        """Train, going on from the weights and the solver state that the last call left.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, inputs)
        T : array-like of shape (rows, outputs), or (rows,) for one output
        epochs : int
            The most to run. Under L-BFGS, an epoch is an iteration.
        solver : {"sgd", "adam", "rprop", "lbfgs"}, default="sgd"
            The last two always use the whole set. "rprop" is iRprop−.
        learning_rate : float, optional
            η. By default 0.1 for "sgd", 0.001 for "adam", and a first step of 0.01 for "rprop".
        batch_size : int or None, default=1
            Rows for each update: 1 is online learning, and None the whole set.
        momentum : float, default=0.0
            For "sgd": v ← momentum·v − η·g, then w ← w + v.
        weight_decay : float, default=0.0
            λ, which adds (λ/2) Σ w² to each batch's loss. Biases do not decay.
        reduction : {"mean", "sum"}, default="mean"
            Whether a batch's loss and gradient are averaged or summed over its rows.
        target_error : float, optional
            Stop once an epoch's loss is at or below this.
        sample_weight : array-like of shape (rows,), optional
            Multiplies each row's loss. Under "mean", the weights are divided by their mean.
        shuffle : bool, default=True
            Whether each epoch takes the rows in a new order.
        verbose : bool, default=False
            Whether to show a progress bar with the loss.

        Returns
        -------
        History
            With `loss`, one value an epoch, and `epochs`. `converged` says that `target_error` was
            reached or, without one, that L-BFGS found a minimum.
        """
        rules.check("train", RULES, locals())
        table = as_table(X, "X")
        dtype = training_dtype(self.precision, table, solver) if self.dtype is None else self.dtype
        weights = as_sample_weight(sample_weight, table.shape[0])
        objective = self.objective()._replace(weight_decay=weight_decay, reduction=reduction)
        if weights is not None:
            mean = mean_weight(weights.sum(), len(weights))
            objective = objective._replace(mean_weight=mean if reduction == "mean" else 1.0)
        examples = self.examples(table, T, dtype)._replace(sample_weight=weights)

        if solver in ("rprop", "lbfgs") or (batch_size or examples.row_count) >= examples.row_count:
            batch_size, shuffle = None, False
        settings = solver_for(solver, learning_rate, batch_size, shuffle, momentum)
        watchers: list[Watcher] = [self.loss_curve.append]
        if target_error is not None:
            watchers.append(lambda loss: loss <= target_error)
        with ExitStack() as stack:
            if verbose:
                watchers.append(stack.enter_context(progress_bar(epochs)))
            stack.enter_context(Exclusive(self.state))
            trainer = Trainer(self, dtype, examples, objective, settings, self.state, epochs)
            self.dtype = dtype
            with trainer:
                history = loop.fit(trainer, epochs, watchers)
        if target_error is not None:
            history.converged = history.final_loss <= target_error
        return history

    def objective(self) -> Objective:
        """The network's loss, once it is known to make sense with its output activation."""
        rules.check("Network", RULES, {name: vars(self)[name] for name in _SETTINGS})
        outputs, _ = self.layer_sizes[-1], self.activations  # each checks the arrays
        if self.output_activation not in rules.LOSSES[self.loss]:
            raise rules.ParameterError(
                f"loss={self.loss!r} makes no sense with output_activation="
                f"{self.output_activation!r}. It needs one of {rules.LOSSES[self.loss]}."
            )
        if self.output_activation == "softmax" and outputs == 1:
            raise rules.ParameterError(
                "output_activation='softmax' makes no sense with one output, which would always "
                "be 1. Use 'sigmoid', or one output for each class."
            )
        return Objective(self.loss, self.quantile if self.loss == "quantile" else self.huber_delta)

    def _inputs(self, table: Any, dtype: np.dtype) -> sources.Source:
        inputs = self.layer_sizes[0]
        if table.shape[1] != inputs:
            raise ValueError(
                f"X has {table.shape[1]} columns, but the network has {inputs} inputs."
            )
        return finite_source(table, "X", dtype)

    def examples(self, table: Any, T: ArrayLike, dtype: np.dtype) -> Examples:
        """A result of `as_table` and its targets, checked against the network."""
        inputs, targets = self._inputs(table, dtype), as_table(T, "T", column=True)
        if targets.shape[0] != table.shape[0]:
            raise ValueError(f"T has {targets.shape[0]} rows, but X has {table.shape[0]}.")
        if targets.shape[1] != self.layer_sizes[-1]:
            raise ValueError(
                f"T has {targets.shape[1]} columns, but the network has "
                f"{self.layer_sizes[-1]} outputs."
            )
        source = inputs if targets is table else finite_source(targets, "T", dtype)
        check_targets(targets, "T", self.loss, self.output_activation)
        return Examples(inputs, source)


def _refuse_overflow(arrays: Iterable[Array], what: str, loss: float = 0.0) -> None:
    if not (math.isfinite(loss) and all(map(is_finite, arrays))):
        raise ValueError(f"The {what} overflow. Scale X and T down, or use float64.")

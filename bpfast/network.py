"""Backpropagation as the textbook states it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from operator import attrgetter, is_
from typing import Any, ClassVar

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike

from bpfast import catalog, rules
from bpfast.codec import records
from bpfast.data.arrays import (
    DTYPES,
    FLOAT64,
    Array,
    as_sample_weight,
    as_table,
    fingerprinted_source,
    finite_source,
    is_finite,
    is_sparse,
    mean_weight,
    training_dtype,
)
from bpfast.data.targets import as_class_numbers, check_targets
from bpfast.engine import Objective
from bpfast.engine.rows import source as sources
from bpfast.model import layers
from bpfast.model.graph import empty_parameters, graph_of
from bpfast.model.initialization import SCHEMES, Start, drawn
from bpfast.model.layers import Binding
from bpfast.training import solver as solvers
from bpfast.training.examples import Examples
from bpfast.training.job import FitJob
from bpfast.training.loop import Fit, History, Watcher, warn_of_rescue
from bpfast.training.progress import progress_bar
from bpfast.training.solver import BETAS, Options
from bpfast.training.state import Trainable, TrainingState
from bpfast.training.sweep import Sweep, Task, evaluate
from bpfast.training.trainer import Trainer
from bpfast.training.transaction import Transaction

_LOSS_SETTINGS = {
    "loss": rules.one_of(*catalog.LOSSES),
    "huber_delta": rules.POSITIVE,
    "quantile": rules.OPEN_FRACTION,
}
_SETTINGS = layers.SETTINGS | _LOSS_SETTINGS
_settings_of = attrgetter(*_SETTINGS)
_INIT = rules.one_of(*SCHEMES)
RULES = {
    **rules.COMMON,
    **_SETTINGS,
    **solvers.RULES,
    "layer_norm": rules.BOOLEAN,
    "layer_sizes": rules.sequence_of(rules.COUNT, least=2),
    # The estimators pass a `Start` of their own.
    "init": (_INIT | rules.CALLABLE)._replace(words=_INIT.words),
    "init_scale": rules.NONE | rules.NON_NEGATIVE,
    "epochs": rules.COUNT,
    "solver": rules.one_of(*catalog.SOLVERS),
    "learning_rate": rules.NONE | rules.POSITIVE,
    "batch_size": rules.NONE | rules.COUNT,
    "momentum": rules.FRACTION,
    "betas": rules.Rule(
        "two numbers in [0, 1)",
        lambda value: rules.sequence_of(rules.FRACTION).accepts(value) and len(value) == 2,
    ),
    "schedule": rules.one_of("constant", "cosine"),
    "label_smoothing": rules.FRACTION,
    "validation": rules.NONE
    | rules.Rule("a pair (X, T)", lambda v: isinstance(v, tuple | list) and len(v) == 2),
    "patience": rules.NONE | rules.COUNT,
    "reduction": rules.one_of("mean", "sum"),
    "target_error": rules.NONE | rules.NON_NEGATIVE,
    "shuffle": rules.BOOLEAN,
    "verbose": rules.VERBOSE,
}
# Rows whose error signals are worked out at once.
_SIGNALS = Task("signals", batch_size=256)


class Network(Trainable, kind="Network", public=True):
    """A fully connected network, trained by backpropagation.

    Parameters
    ----------
    layer_sizes : sequence of int
        The number of inputs, of each hidden layer's units, and of outputs.
    activation : str or sequence of str, default="sigmoid"
        One name, or one for each hidden layer: "sigmoid" (also called "logistic"), "tanh",
        "relu", "leaky_relu", "elu", "selu", "softplus", "gelu", "silu" or "identity".
    output_activation : {"sigmoid", "identity", "tanh", "softmax", "exp"}, default="sigmoid"
    loss : str, default="squared_error"
        Summed over a row's outputs. "squared_error" is ½ (t − y)². It, "absolute_error", "huber"
        and "quantile" go with any output. "cross_entropy" needs "sigmoid" or "softmax", and
        "poisson" needs "exp".
    layer_norm : bool, default=False
        Whether each hidden layer is f(norm(xW + b)), with a gain and a shift for each unit.
    residual : bool, default=False
        Whether each hidden layer after the first, if as wide as its input, adds that input to its
        output.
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
    parameters : dict of ndarray
        Those arrays, and the gains and shifts, by name: "weights.0", "biases.0", "gains.0"...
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

    _stored: ClassVar[Mapping[str, records.Field]] = {
        **Trainable._stored,
        **records.required(_LOSS_SETTINGS),
    }
    _caches = (*Trainable._caches, "_checked")
    _checked: tuple[tuple[object, ...], Objective] | None = None

    def __init__(
        self,
        layer_sizes: Sequence[int],
        *,
        activation: str | Sequence[str] = "sigmoid",
        output_activation: str = "sigmoid",
        loss: str = "squared_error",
        layer_norm: bool = False,
        residual: bool = False,
        init: str | Start = "glorot",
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
        if isinstance(init, str):
            init = drawn(SCHEMES[init](init_scale), DTYPES.get(precision, FLOAT64))
        weights, biases = init(layer_sizes, random)
        super().__init__(
            weights,
            biases,
            activation,
            output_activation,
            precision,
            n_threads,
            layer_norm,
            residual,
        )
        self.loss, self.huber_delta, self.quantile = loss, huber_delta, quantile
        self.loss_curve, self.state = [], TrainingState(random)
        self.architecture()
        self.objective()

    def _check_whole(self) -> None:
        self.architecture()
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
        return self.steadily(Network._forward, as_table(X, "X"))

    def _forward(self, table: Any) -> list[Array]:
        outputs = [table]
        for number in range(len(self.weights)):
            outputs.append(self.propagate(outputs[-1], part=range(number, number + 1)))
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
        return self.steadily(Network._error_signals, as_table(X, "X"), T)

    def _error_signals(self, table: Any, T: ArrayLike) -> list[Array]:
        binding, objective = self.bind(table.dtype, of_rows=True), self.objective()
        operations = graph_of(binding.architecture).operations
        sums = [each.inputs[0] for each in operations if each.kind == "activation"]
        widths = dict(zip(sums, binding.architecture.layer_sizes[1:], strict=True))
        return self._signals(binding, self.examples(binding, table, T), objective, widths)

    def input_gradient(self, X: ArrayLike, output: int = 0) -> Array:
        """∂y[output]/∂x for each row, of shape (rows, inputs).

        Examples
        --------
        >>> net = Network((2, 1), output_activation="identity")
        >>> net.weights[0][:, 0] = 3, -1
        >>> net.input_gradient([[5, 7]])
        array([[ 3., -1.]])
        """
        return self.steadily(Network._input_gradient, as_table(X, "X"), output)

    def _input_gradient(self, table: Any, output: int) -> Array:
        binding = self.bind(table.dtype, of_rows=True)
        sizes = binding.architecture.layer_sizes
        if not (rules.integer(-sizes[-1]).accepts(output) and output < sizes[-1]):
            raise rules.ParameterError(
                f"output is {output!r}, but the network's outputs are 0 to {sizes[-1] - 1}."
            )
        chosen = np.broadcast_to(np.int32(output % sizes[-1]), table.shape[:1])
        _check_width(binding, table)
        # The result is as large as dense rows, whatever X is.
        inputs = finite_source(table.toarray() if is_sparse(table) else table, "X", binding.dtype)
        examples = Examples(inputs, sources.labels(chosen, sizes[-1]))
        return self._signals(binding, examples, Objective("linear"), {0: sizes[0]})[0]

    def _signals(
        self, binding: Binding, examples: Examples, objective: Objective, widths: dict[int, int]
    ) -> list[Array]:
        signals = {n: np.empty((examples.row_count, w), binding.dtype) for n, w in widths.items()}
        objective = objective._replace(reduction="sum")
        with Sweep.prepare(self, binding, examples, objective, _SIGNALS) as sweep:
            sweep.error_signals(signals)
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
        binding = self.bind(table.dtype, of_rows=True)
        objective = self.objective()._replace(weight_decay=weight_decay, reduction=reduction)
        examples = self.examples(binding, table, T)
        gradient = empty_parameters(graph_of(binding.architecture), binding.dtype)
        with Sweep.prepare(self, binding, examples, objective, Task("gradient")) as sweep:
            loss = sweep.gradient(gradient)
        _refuse_overflow(gradient, "loss and gradient", loss)
        groups = self.grouped(gradient)
        return loss, groups["weights"], groups["biases"]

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
        betas: tuple[float, float] = BETAS,
        schedule: str = "constant",
        warmup: float = 0.0,
        clip_norm: float | None = None,
        average: float | None = None,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
        patience: int | None = None,
    ) -> History:
        """Train, going on from the weights and the solver state that the last call left.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, inputs)
        T : array-like of shape (rows, outputs), or (rows,) for one output
            Under a softmax, it may be each row's class number.
        epochs : int
            The most to run. Under L-BFGS and BFGS, an epoch is an iteration.
        solver : {"sgd", "adam", "adamw", "rprop", "lbfgs", "bfgs"}, default="sgd"
            The last three always use the whole set. "rprop" is iRprop−, and "adamw" is PyTorch's.
        learning_rate : float, optional
            η. By default 0.1 for "sgd", a first step of 0.01 for "rprop", and otherwise 0.001.
        batch_size : int or None, default=1
            Rows for each update: 1 is online learning, and None the whole set.
        momentum : float, default=0.0
            For "sgd": v ← momentum·v − η·g, then w ← w + v.
        weight_decay : float, default=0.0
            λ, which adds (λ/2) Σ w² to each batch's loss. Under "adamw", each step instead takes
            η·λ·w off each weight. Biases, gains and shifts do not decay.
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
        betas : (float, float), default=(0.9, 0.999)
            Adam's and AdamW's.
        schedule : {"constant", "cosine"}, default="constant"
            "cosine" takes the rate down to 0 over this call's steps.
        warmup : float, default=0.0
            The share of this call's steps over which the rate first rises.
        clip_norm : float, optional
            A longer gradient, over all parameters, is scaled down to this length.
        average : float, optional
            The decay of a running mean of the weights, which is what gets validated and kept.
        dropout : float, default=0.0
            The share of hidden units dropped in training.
        label_smoothing : float, default=0.0
            The share of each target that is spread evenly over the classes.
        validation : (X, T), optional
            Rows whose mean loss is measured after each epoch. The best weights are kept.
        patience : int, optional
            Stop after so many epochs in a row with no lower validation loss.

        Returns
        -------
        History
            With `loss` and `validation_loss`, one value an epoch, and `epochs`. `converged` says
            that `target_error` was reached or, without one, that `patience` ran out or a minimum
            was found.
        """
        rules.check("train", RULES, locals())
        table = as_table(X, "X")
        dtype = training_dtype(self.precision, table, solver) if self.dtype is None else self.dtype
        weights = as_sample_weight(sample_weight, table.shape[0])
        objective, binding = self.objective()._replace(reduction=reduction), self.bind(dtype)
        if weights is not None:
            mean = mean_weight(weights.sum(), len(weights))
            objective = objective._replace(mean_weight=mean if reduction == "mean" else 1.0)
        examples = self.examples(binding, table, T, weights, bool(self.state.trained_rows))
        if (batch_size or examples.row_count) >= examples.row_count:
            batch_size, shuffle = None, False
        options = Options(
            *(solver, learning_rate, batch_size, shuffle, momentum, betas, weight_decay),
            *(schedule, warmup, clip_norm, average, dropout, label_smoothing),
        )
        job = FitJob(self, dtype, examples, *options.apply(objective), epochs, Trainer)
        watchers: list[Watcher] = []
        if target_error is not None:
            watchers.append(lambda fit: fit.history.final_loss <= target_error)
        if validation is not None:
            job = job._replace(validation=self._validation(binding, *validation))
            watchers.append(_validation_watcher(patience or math.inf))
        elif patience is not None:
            raise rules.ParameterError("patience needs validation=(X, T).")
        with Transaction() as transaction, ExitStack() as stack:
            if verbose:
                watchers.append(stack.enter_context(progress_bar(epochs)))
            history = Fit(job, transaction, watchers, conclude=warn_of_rescue).run()
        if target_error is not None:
            history.converged = history.final_loss <= target_error
        return history

    def _validation(self, binding: Binding, X: ArrayLike, T: ArrayLike) -> Callable[[Any], float]:
        try:
            examples, loss = self.examples(binding, as_table(X, "X"), T), self.objective()
        except ValueError as error:
            raise ValueError(f"In validation: {error}") from None
        return lambda model: -evaluate(model, model.bind(binding.dtype), examples, loss)

    def objective(self) -> Objective:
        """The network's loss, once it is known to make sense with its output activation."""
        if self.output_activation == "softmax" and np.shape(self.biases[-1]) == (1,):
            raise rules.ParameterError(
                "output_activation='softmax' makes no sense with one output, which would always "
                "be 1. Use 'sigmoid', or one output for each class."
            )
        settings, checked = _settings_of(self), self._checked
        if checked is not None and all(map(is_, settings, checked[0])):
            return checked[1]
        rules.check("Network", RULES, dict(zip(_SETTINGS, settings, strict=True)))
        loss = catalog.LOSSES[self.loss]
        if self.output_activation not in loss.outputs:
            raise rules.ParameterError(
                f"loss={self.loss!r} makes no sense with output_activation="
                f"{self.output_activation!r}. It needs one of {loss.outputs}."
            )
        objective = Objective(self.loss, getattr(self, loss.shape) if loss.shape else 0.0)
        self._checked = settings, objective
        return objective

    def examples(
        self,
        binding: Binding,
        table: Any,
        T: ArrayLike,
        sample_weight: Array | None = None,
        fingerprinted: bool = False,
    ) -> Examples:
        """A result of `as_table` and its targets, checked against the network."""
        _check_width(binding, table)
        dtype, outputs = binding.dtype, binding.architecture.layer_sizes[-1]
        inputs, fingerprints = (
            fingerprinted_source(table, "X", dtype)
            if fingerprinted
            else (finite_source(table, "X", dtype), None)
        )
        targets = as_table(T, "T", column=True)
        if targets.shape[0] != table.shape[0]:
            raise ValueError(f"T has {targets.shape[0]} rows, but X has {table.shape[0]}.")
        if targets.shape[1] == 1 and self.output_activation == "softmax":
            source = sources.labels(as_class_numbers(targets, "T", outputs), outputs)
            return Examples(inputs, source, sample_weight, None, fingerprints)
        if targets.shape[1] != outputs:
            raise ValueError(
                f"T has {targets.shape[1]} columns, but the network has {outputs} outputs."
            )
        source = inputs if targets is table else finite_source(targets, "T", dtype)
        check_targets(targets, "T", self.loss, self.output_activation)
        return Examples(inputs, source, sample_weight, None, fingerprints)


def _validation_watcher(patience: float) -> Watcher:
    def watch(fit: Fit) -> bool:
        assert fit.checkpoint is not None
        fit.history.validation_loss.append(-fit.checkpoint.scores[-1])
        return fit.checkpoint.epochs_since_best >= patience

    return watch


def _check_width(binding: Binding, table: Any) -> None:
    inputs = binding.architecture.layer_sizes[0]
    if table.shape[1] != inputs:
        raise ValueError(f"X has {table.shape[1]} columns, but the network has {inputs} inputs.")


def _refuse_overflow(arrays: Iterable[Array], what: str, loss: float = 0.0) -> None:
    if not (math.isfinite(loss) and all(map(is_finite, arrays))):
        raise ValueError(f"The {what} overflow. Scale X and T down, or use float64.")

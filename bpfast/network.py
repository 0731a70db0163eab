"""Backpropagation as the textbook states it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter, is_
from time import perf_counter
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
    is_sparse,
    mean_weight,
    training_dtype,
)
from bpfast.engine import Objective
from bpfast.model.initialization import SCHEMES, Start, drawn
from bpfast.model.layers import Binding
from bpfast.training import study
from bpfast.training.arguments import LOSS_SETTINGS, RULES, SETTINGS, STEP_RULES, penalized
from bpfast.training.examples import examples_for
from bpfast.training.job import FitJob
from bpfast.training.loop import Fit, History, Watcher, warn_of_rescue
from bpfast.training.progress import progress_bar
from bpfast.training.repeat import Repeat
from bpfast.training.solver import BETAS, Options
from bpfast.training.state import Trainable, TrainingState
from bpfast.training.sweep import evaluate
from bpfast.training.trainer import Trainer
from bpfast.training.transaction import Transaction

_settings_of = attrgetter(*SETTINGS)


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
        it. "auto" is float32 if the first rows trained on are, except with L-BFGS and BFGS.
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
        **records.required(LOSS_SETTINGS),
    }
    _caches = (*Trainable._caches, "_checked", "_last_call")
    _checked: tuple[tuple[object, ...], Objective] | None = None
    # The arguments of the last short training call, the shape of its X, and its short cut.
    _last_call: tuple[tuple[object, ...], tuple[int, int], Repeat] | None = None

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
        short_cut = self.short_cut
        outputs = short_cut.run(self, X, None, False, False) if short_cut else None
        return self.propagate(as_table(X, "X")) if outputs is None else outputs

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
            outputs.append(
                self.propagate(outputs[-1], None, False, False, range(number, number + 1))
            )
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
        call = "error_signals", _settings_of(self)
        return (study.again(self, call, X, T) or self._study(call, X, T, 0.0, "sum", 0.01, 0.0))[1]

    def _study(self, call: study.Call, X: ArrayLike, T: ArrayLike, *terms: Any) -> study.Result:
        table = as_table(X, "X")
        binding = self.bind(table.dtype, None, True)
        objective = penalized(self.objective(), binding.architecture, *terms)
        examples = examples_for(binding, table, T, objective.loss)
        return study.run(self, call, binding, examples, objective, X, T)

    def input_gradient(self, X: ArrayLike, output: int = 0) -> Array:
        """∂y[output]/∂x for each row, of shape (rows, inputs).

        Examples
        --------
        >>> net = Network((2, 1), output_activation="identity")
        >>> net.weights[0][:, 0] = 3, -1
        >>> net.input_gradient([[5, 7]])
        array([[ 3., -1.]])
        """
        call = "input_gradient", _settings_of(self), output
        if result := study.again(self, call, X, None):
            return result[1][0]
        rows = study.dense_rows(as_table(X, "X"))
        binding = self.bind(rows.dtype, None, True)
        outputs = binding.architecture.layer_sizes[-1]
        if not (isinstance(output, int | np.integer) and -outputs <= output < outputs):
            raise rules.ParameterError(
                f"output is {output!r}, but the network's outputs are 0 to {outputs - 1}."
            )
        chosen = np.full(len(rows), output % outputs, np.int32)
        return study.input_gradient(self, call, binding, rows, chosen)

    def jacobian(self, X: ArrayLike) -> Array:
        """∂y/∂x for each row, of shape (rows, outputs, inputs).

        Examples
        --------
        >>> Network((2, 4, 3)).jacobian([[5, 7]]).shape
        (1, 3, 2)
        """
        rows = study.dense_rows(as_table(X, "X"))
        return self.steadily(study.jacobian, ("jacobian", _settings_of(self)), rows)

    def loss_and_gradient(
        self,
        X: ArrayLike,
        T: ArrayLike,
        weight_decay: float = 0.0,
        reduction: str = "mean",
        *,
        sparsity_target: float = 0.01,
        sparsity_weight: float = 0.0,
    ) -> tuple[float, list[Array], list[Array]]:
        """The loss over all rows, its gradient for each weight array, and for each bias array.

        With ρ = `sparsity_target` and β = `sparsity_weight`, the loss gains β Σ_j KL(ρ ‖ ρ̂_j),
        where ρ̂_j is the mean output of unit j of the first hidden layer, a sigmoid. For the
        gradient of gains and shifts too, use `backward`.

        Examples
        --------
        >>> net = Network((1, 1), output_activation="identity", init="uniform", init_scale=0)
        >>> net.loss_and_gradient([[2]], [3])
        (4.5, [array([[-6.]])], [array([-3.])])
        """
        terms = weight_decay, reduction, sparsity_target, sparsity_weight
        call = "loss_and_gradient", _settings_of(self), terms
        loss, _, gradient = study.again(self, call, X, T) or self._study(call, X, T, *terms)
        count = len(self.weights)
        return loss, gradient[:count], gradient[count : 2 * count]

    def backward(self, X: ArrayLike, output_gradient: ArrayLike) -> tuple[dict[str, Array], Array]:
        """The gradient of a loss of your own, from its gradient for `predict(X)`.

        Returns
        -------
        gradients : dict of ndarray
            With the keys of `parameters`, summed over the rows.
        input_gradient : ndarray of shape (rows, inputs)

        Examples
        --------
        >>> net = Network((1, 1), output_activation="identity")
        >>> net.backward([[2], [3]], [[1], [10]])[0]
        {'weights.0': array([[32.]]), 'biases.0': array([11.])}
        """
        return study.backward(self, ("backward", _settings_of(self)), X, output_gradient)

    def step(
        self,
        X: ArrayLike,
        output_gradient: ArrayLike,
        solver: str = "adamw",
        learning_rate: float | None = None,
        *,
        momentum: float = 0.0,
        betas: tuple[float, float] = BETAS,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        """Make one update along the gradients of `backward`. The solver's state carries over.

        The other parameters are those of `train`.

        Examples
        --------
        >>> net = Network((1, 1), output_activation="identity", init="uniform", init_scale=0)
        >>> net.step([[2]], [[-1]], solver="sgd", learning_rate=0.1)
        >>> net.parameters
        {'weights.0': array([[0.2]]), 'biases.0': array([0.1])}
        """
        call = "step", solver, momentum, betas, weight_decay, clip_norm
        if self._repeat(call, X, output_gradient, solver, learning_rate) is not None:
            return
        rules.check("step", STEP_RULES, locals())
        table, binding = self._table_to_train(X, solver)
        examples = examples_for(binding, table, output_gradient, None, None, self._tracks_rows())
        options = Options(solver, learning_rate, None, False, momentum, betas, weight_decay)
        parts = options._replace(clip_norm=clip_norm).apply(study.LINEAR)
        job = FitJob(self, binding.dtype, examples, *parts, 1, Trainer, records_loss=False)
        with Transaction() as transaction:
            self._run(Fit(job, transaction), call)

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
        max_time: float | None = None,
    ) -> History:
        """Train, going on from the weights and the solver state that the last call left.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, inputs)
        T : array-like of shape (rows, outputs), or (rows,) for one output
            Under a softmax, it may be each row's class number.
        epochs : int
            The most to run. Under L-BFGS and BFGS, an epoch is an iteration.
        solver : {"sgd", "adam", "adamw", "muon", "rprop", "lbfgs", "bfgs"}, default="sgd"
            The last three always use the whole set. "rprop" is iRprop−. "adamw" is PyTorch's, and
            so is "muon", which moves the hidden layers' matrices and leaves all else to AdamW.
        learning_rate : float, optional
            η. By default 0.1 for "sgd", a first step of 0.01 for "rprop", and otherwise 0.001.
        batch_size : int or None, default=1
            Rows for each update: 1 is online learning, and None the whole set.
        momentum : float, default=0.0
            For "sgd": v ← momentum·v − η·g, then w ← w + v.
        weight_decay : float, default=0.0
            λ, which adds (λ/2) Σ w² to each batch's loss. Under "adamw" and "muon", each step
            instead takes η·λ·w off each weight. Biases, gains and shifts do not decay.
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
            The fraction of this call's steps over which the rate first rises.
        clip_norm : float, optional
            A longer gradient, over all parameters, is scaled down to this length.
        average : float, optional
            The decay of a running mean of the weights, which is what gets validated and kept.
        dropout : float, default=0.0
            The fraction of hidden units dropped in training.
        label_smoothing : float, default=0.0
            The fraction of each target that is spread evenly over the classes.
        validation : (X, T), optional
            Rows whose mean loss is measured after each epoch. The best weights are kept.
        patience : int, optional
            Stop after so many epochs in a row with no lower validation loss.
        max_time : float, optional
            Seconds after which to stop, inside an epoch if need be.

        Returns
        -------
        History
            With `loss` and `validation_loss`, one value an epoch, and `epochs`. `converged` says
            that `target_error` was reached or, without one, that `patience` ran out or a minimum
            was found.
        """
        call = (
            *(epochs, solver, batch_size, momentum, weight_decay, reduction, target_error),
            *(sample_weight, shuffle, verbose, betas, schedule, warmup, clip_norm, average),
            *(dropout, label_smoothing, validation, patience, max_time, self.objective()),
        )
        if (result := self._repeat(call, X, T, solver, learning_rate)) is not None:
            return History([result], False, [], result)
        rules.check("train", RULES, locals())
        deadline = perf_counter() + (max_time or math.inf)
        table, binding = self._table_to_train(X, solver)
        weights = as_sample_weight(sample_weight, table.shape[0])
        objective = self.objective()._replace(reduction=reduction)
        if weights is not None:
            mean = mean_weight(weights.sum(), len(weights))
            objective = objective._replace(mean_weight=mean if reduction == "mean" else 1.0)
        examples = examples_for(
            binding, table, T, self.loss, weights, self._tracks_rows(), self.count_threads
        )
        if (batch_size or examples.row_count) >= examples.row_count:
            batch_size, shuffle = None, False
        options = Options(
            *(solver, learning_rate, batch_size, shuffle, momentum, betas, weight_decay),
            *(schedule, warmup, clip_norm, average, dropout, label_smoothing),
        )
        job = FitJob(
            self, binding.dtype, examples, *options.apply(objective), epochs, Trainer, deadline
        )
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
            fit = Fit(job, transaction, watchers, conclude=partial(warn_of_rescue, depth=5))
            history = self._run(fit, None if watchers or weights is not None else call)
        if target_error is not None:
            history.converged = history.final_loss <= target_error
        return history

    def _table_to_train(self, X: ArrayLike, solver: str) -> tuple[Any, Binding]:
        table = as_table(X, "X")
        dtype = training_dtype(self.precision, table, solver) if self.dtype is None else self.dtype
        return table, self.bind(dtype)

    def _tracks_rows(self) -> bool:
        """Whether this is an estimator's network, which knows the rows that it has trained on."""
        return len(self.state.trained_rows) > 0

    def _run(self, fit: Fit, call: tuple[object, ...] | None) -> History:
        """Run a fit. With its `call`, the next one with those arguments may take a short cut."""
        self._last_call, history = None, fit.run()
        if call is not None and (repeat := Repeat.of(fit)) is not None:
            self._last_call = call, fit.job.examples.inputs.shape, repeat
        return history

    def _repeat(
        self, call: tuple[object, ...], X: Any, T: Any, solver: str, learning_rate: Any
    ) -> float | None:
        """The loss, if only the rows and the learning rate have changed since the last call."""
        if self._last_call is None or not all(map(is_, call, self._last_call[0])):
            return None
        (_, shape, repeat), table = self._last_call, as_table(X, "X")
        rate = catalog.SOLVERS[solver].rate if learning_rate is None else learning_rate
        usual = isinstance(rate, float) and 0 < rate < math.inf and type(table) is np.ndarray
        if not (usual and table.shape == shape and repeat.is_current()):
            return None
        objective, update = repeat.objective, repeat.update
        loss = None if objective.loss == "linear" else objective.loss
        examples = examples_for(repeat.binding, table, T, loss, None, self._tracks_rows())
        if rate != update.learning_rate:
            update = update._replace(learning_rate=rate)
        return repeat.run(examples, objective, update)

    def _validation(self, binding: Binding, X: ArrayLike, T: ArrayLike) -> Callable[[Any], float]:
        try:
            examples = examples_for(binding, as_table(X, "X"), T, self.loss)
        except ValueError as error:
            raise ValueError(f"In validation: {error}") from None
        loss = self.objective()
        return lambda model: -evaluate(model, model.bind(binding.dtype), examples, loss)

    def objective(self) -> Objective:
        """The network's loss, once it is known to make sense with its output activation."""
        settings, checked = _settings_of(self), self._checked
        if checked is not None and all(map(is_, settings, checked[0])):
            return checked[1]
        rules.check("Network", RULES, dict(zip(SETTINGS, settings, strict=True)))
        loss = catalog.LOSSES[self.loss]
        if self.output_activation not in loss.outputs:
            raise rules.ParameterError(
                f"loss={self.loss!r} makes no sense with output_activation="
                f"{self.output_activation!r}. It needs one of {loss.outputs}."
            )
        objective = Objective(self.loss, getattr(self, loss.shape) if loss.shape else 0.0)
        self._checked = settings, objective
        return objective


def _validation_watcher(patience: float) -> Watcher:
    def watch(fit: Fit) -> bool:
        assert fit.checkpoint is not None
        fit.history.validation_loss.append(-fit.checkpoint.scores[-1])
        return fit.checkpoint.epochs_since_best >= patience

    return watch

"""Runs an objective and a solver on the engine, an epoch at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, is_
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from bpfast import engine
from bpfast.data.arrays import Array
from bpfast.engine import Plan
from bpfast.engine.shuffle import Shuffler
from bpfast.engine.team import Team
from bpfast.model.layers import Layers
from bpfast.training.objective import Examples, Objective
from bpfast.training.pacing import Pacer, useful_threads, work_per_row
from bpfast.training.solver import Solver
from bpfast.training.state import Moment, TrainingState

if TYPE_CHECKING:
    from bpfast.engine.interface import Embedding

_is_writable = attrgetter("flags.writeable")


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message
            or "Solver produced non-finite parameter weights. The input data may contain large "
            "values and need to be preprocessed. Scale the inputs and targets, lower the "
            "learning rate, or use float64."
        )


class Trains(Protocol):
    """What the fit loop and its rules need of a trainer, here or on a cluster."""

    dtype: np.dtype
    solver: Solver
    arrays: Moment
    deadline: float
    rows_done: int

    @property
    def layers(self) -> Layers: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: Any, error: Any, trace: Any, /) -> None: ...
    def run(self) -> float: ...
    def gradient(self, gradient: Moment, at: Moment | None = None) -> float: ...
    def set_learning_rate(self, rate: float) -> None: ...
    def publish(self) -> None: ...
    def adopt(self, values: Moment) -> None: ...
    def abandon(self) -> None: ...


class Trainer:
    """One call's training. As a context, it ends its threads and hands the weights back.

    The weights move in a private workspace, and reach `layers` only through `publish`. With no
    `state`, nothing is remembered and nothing is published. `epochs` is only a hint.
    """

    def __init__(
        self,
        layers: Layers,
        dtype: np.dtype,
        examples: Examples,
        objective: Objective,
        solver: Solver,
        state: TrainingState | None = None,
        epochs: int = 1,
    ) -> None:
        self.layers, self.dtype, self.solver, self._state = layers, dtype, solver, state
        self.row_count = rows = examples.row_count
        self.deadline = math.inf
        self._moves = state is not None and solver.name != "lbfgs"
        # L-BFGS's line search needs a gradient that is true to the loss.
        kernels = self._kernels = engine.kernels(
            dtype, self._moves and layers.precision == "bfloat16"
        )
        inputs, sizes = examples.inputs, layers.layer_sizes
        batch_size = min(solver.batch_size or rows, rows)
        row_work = work_per_row(sizes, batch_size, inputs.mean_stored())
        threads = useful_threads(row_work, batch_size, rows * min(epochs, 1000))
        if threads > 1:
            parts = kernels.most_threads(sizes, batch_size, inputs.is_sparse)
            threads = min(threads, parts, layers.count_threads())
        plan = Plan(sizes, layers.activations, solver.rule, batch_size, threads)
        plan = plan._replace(sparsity=bool(objective.sparsity_weight), drift=bool(objective.drift))
        if inputs.is_sparse:
            # Rounded up, so that the next call can usually keep the workspace.
            stored = inputs.most_stored(kernels.block_rows(sizes, batch_size, True))
            plan = plan._replace(sparse=True, stored=1 << stored.bit_length())
        self.arrays, self._claimed = layers.arrays_as(dtype), False
        if state is not None and state.solver not in (None, solver.name):
            # Another solver's state is about to go, so bad weights must be refused first.
            layers.refuse_non_finite(dtype)
        if state is not None and self._moves:
            self.workspace = state.workspace(solver.name, plan, kernels)
        else:
            self.workspace = kernels.Workspace(plan)
            if state is not None:
                state.forget_solver()
        self._team, self._pacer = Team(threads), Pacer(threads, row_work)
        self._brief = threads == 1 and self._pacer.rows >= rows
        self._order, self._shuffle, self._seed = examples.rows, None, 0
        self._load()
        if state is not None:
            self._lease = state.lease = object()
            if objective.dropout:
                self._seed = state.draw_dropout_seed()
            if solver.shuffle:
                self._order = state.order_of(rows) if self._order is None else self._order
                self._shuffle = Shuffler(state.random, self._order)
        self._configure(objective)
        self._bind(examples)

    def _load(self) -> None:
        self._unpublished = False
        if not self.workspace.load(*self.arrays):
            self.layers.refuse_non_finite(self.dtype)

    def _configure(self, objective: Objective) -> None:
        self.objective = objective
        self.workspace.configure(
            objective._replace(dropout_seed=self._seed or objective.dropout_seed), self.solver
        )

    def _bind(self, examples: Examples) -> None:
        self.rows_done = 0
        self.workspace.bind(examples.inputs, examples.targets, examples.sample_weight, self._order)

    def can_resume(self) -> bool:
        """Whether the layers still hold this trainer's arrays, and nothing else has trained."""
        layers, (weights, biases) = self.layers, self.arrays
        return (
            self._state is not None
            and self._state.lease is self._lease
            and len(layers.weights) == len(layers.biases) == len(weights)
            and all(map(is_, (*layers.weights, *layers.biases), weights + biases))
            and all(map(_is_writable, weights + biases))
        )

    def resume(self, examples: Examples, mean_weight: float) -> None:
        """Begin another call, with no new set-up, on dense examples of the same shape."""
        if mean_weight != self.objective.mean_weight:
            self._configure(self.objective._replace(mean_weight=mean_weight))
        self._load()
        self._bind(examples)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._team.close()
        self.workspace.unbind()
        if kind is None or self.workspace.is_finite():
            self.publish()
        else:
            self.abandon()

    def publish(self) -> None:
        """Write the weights to `layers`: in place, except over arrays that cannot take them."""
        if not self._unpublished:
            return
        if not self.workspace.is_finite():
            self.abandon()
            raise DivergenceError
        if not self._claimed:
            self._claim_arrays()
        self.workspace.store(*self.arrays)
        self._unpublished = False

    def adopt(self, values: Moment) -> None:
        """Publish these weights and biases instead of the trained ones."""
        self.workspace.load(*values)
        self._unpublished = True
        self.publish()

    def _claim_arrays(self) -> None:
        # A read-only array, or one that serves twice, gives way to a copy.
        seen = set()
        for arrays in self.arrays:
            for number, array in enumerate(arrays):
                if not array.flags.writeable or id(array) in seen:
                    arrays[number] = array.copy()
                seen.add(id(array))
        layers, (weights, biases) = self.layers, self.arrays
        if type(layers.weights) is list and type(layers.biases) is list:
            layers.weights[:], layers.biases[:] = weights, biases
        else:
            layers.weights, layers.biases = list(weights), list(biases)
        self._claimed = True

    def abandon(self) -> None:
        """Drop the unpublished weights, and the moments that went with them."""
        self._unpublished = False
        if self._state is not None:
            self._state.forget_solver()

    def set_learning_rate(self, rate: float) -> None:
        self.workspace.set_learning_rate(rate)

    @contextmanager
    def lent(self) -> Iterator["Embedding"]:
        """The workspace, for compiled callers."""
        steps, embedding = self.workspace.steps, self._kernels.Embedding(self.workspace)
        try:
            yield embedding
        finally:
            embedding.close()
            if self.workspace.steps != steps:
                self._unpublished, self.layers.dtype = True, self.dtype

    def run(self) -> float:
        """One epoch, cut short only by `deadline`. Returns its loss, which may not be finite."""
        if self._shuffle is not None:
            self._shuffle()
        self._unpublished = self._moves
        workspace = self.workspace
        workspace.rewind()
        rows = workspace.advance(self.row_count, self._team, 1) if self._brief else self._paced()
        self.rows_done += rows
        return workspace.loss()

    def _paced(self) -> int:
        pacer, done, now = self._pacer, 0, perf_counter()
        while done < self.row_count:
            start = now
            rows = self.workspace.advance(pacer.rows, self._team, pacer.threads)
            now = perf_counter()
            pacer.record(rows, now - start)
            done += rows
            if now > self.deadline and self._moves:
                break
        return done

    def gradient(self, gradient: Moment, at: Moment | None = None) -> float:
        """Fill `gradient` with that of the whole set, at these weights. Returns the loss."""
        if at is not None:
            self.workspace.load(*at)
        loss = self.run()
        self.workspace.store(*gradient, 1)
        return loss

    def error_signals(self, signals: dict[int, Array]) -> None:
        """Fill the array of each numbered layer with its error signals, row by row."""
        self.workspace.rewind()
        start = 0
        while start < self.row_count:
            stop = start + self.workspace.advance(1, self._team, self._pacer.threads)
            for number, array in signals.items():
                self.workspace.store_error_signals(number, array[start:stop])
            start = stop


def evaluate(layers: Layers, dtype: np.dtype, examples: Examples, objective: Objective) -> float:
    """The objective's value on all of the examples."""
    with Trainer(layers, dtype, examples, objective, Solver("evaluate")) as trainer:
        return trainer.run()

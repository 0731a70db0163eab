"""Runs an objective and a solver on the engine, an epoch at a time."""

import math
from time import perf_counter
from types import TracebackType
from typing import Self

import numpy as np

from bpfast import engine
from bpfast.arrays import Array
from bpfast.engine import Plan
from bpfast.engine.shuffle import Shuffler
from bpfast.engine.team import Team
from bpfast.layers import Layers
from bpfast.training.objective import Examples, Objective
from bpfast.training.pacing import Pacer, useful_threads, work_per_row
from bpfast.training.solver import Solver
from bpfast.training.state import Moment, TrainingState


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message
            or "Solver produced non-finite parameter weights. The input data may contain large "
            "values and need to be preprocessed. Scale the inputs and targets, lower the "
            "learning rate, or use float64."
        )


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
        self.layers, self.dtype, self.objective, self.solver = layers, dtype, objective, solver
        self.row_count = rows = examples.row_count
        self.rows_done = 0
        self.deadline = math.inf
        self._state = state
        self._moves = state is not None and solver.name != "lbfgs"
        self._unpublished = False

        # L-BFGS and its line search need a gradient that is true to the loss.
        kernels = engine.kernels(dtype, self._moves and layers.precision == "bfloat16")
        inputs, sizes = examples.inputs, layers.layer_sizes
        batch_size = min(solver.batch_size or rows, rows)
        row_work = work_per_row(sizes, batch_size, inputs.mean_stored())
        threads = useful_threads(row_work, batch_size, rows * min(epochs, 1000))
        threads = min(threads, layers.count_threads()) if threads > 1 else 1
        stored = 0
        if inputs.is_sparse:
            # Rounded up, so that the next call can usually keep the workspace.
            stored = 1 << inputs.most_stored(kernels.block_rows(sizes, batch_size, True)).bit_length()
        sparsity = bool(objective.sparsity_weight)
        plan = Plan(
            sizes, layers.activations, solver.rule, batch_size, threads, inputs.is_sparse, stored, sparsity
        )
        if state is not None and self._moves:
            self.workspace = state.workspace(solver.name, plan, kernels)
        else:
            self.workspace = kernels.Workspace(plan)
        self.reload()

        order, self._shuffle = examples.rows, None
        if state is not None and solver.shuffle:
            order = state.order_of(rows) if order is None else order
            self._shuffle = Shuffler(state.random, order)
        if state is not None and objective.dropout:
            objective = objective._replace(dropout_seed=state.draw_dropout_seed())
        self.workspace.configure(objective, solver)
        self.workspace.bind(inputs, examples.targets, examples.sample_weight, order)
        self._team, self._pacer = Team(threads), Pacer(threads, row_work)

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

    def reload(self) -> None:
        """Go on from the weights that `layers` holds now."""
        self.arrays = self.layers.arrays_as(self.dtype)
        self.workspace.load(*self.arrays)
        self._unpublished = False
        if not self.workspace.is_finite():
            self.layers.refuse_non_finite(self.dtype)

    def publish(self) -> None:
        """Write the weights to `layers`: in place, except over arrays that cannot take them."""
        if not self._unpublished:
            return
        if not self.workspace.is_finite():
            self.abandon()
            raise DivergenceError
        self.workspace.store(*self._writable_arrays())
        self._unpublished = False

    def adopt(self, values: Moment) -> None:
        """Publish these weights and biases instead of the trained ones."""
        self.workspace.load(*values)
        self._unpublished = True
        self.publish()

    def _writable_arrays(self) -> Moment:
        layers, seen = self.layers, set()
        for arrays in self.arrays:
            for number, array in enumerate(arrays):
                if not array.flags.writeable or id(array) in seen:
                    arrays[number] = array.copy()
                seen.add(id(array))
        weights, biases = self.arrays
        if type(layers.weights) is list and type(layers.biases) is list:
            layers.weights[:], layers.biases[:] = weights, biases
        else:
            layers.weights, layers.biases = list(weights), list(biases)
        return weights, biases

    def abandon(self) -> None:
        """Drop the unpublished weights, and the moments that went with them."""
        self._unpublished = False
        if self._state is not None:
            self._state.forget_solver()

    def run(self) -> float:
        """One epoch, cut short only by `deadline`. Returns its loss, which may not be finite."""
        workspace, pacer, left = self.workspace, self._pacer, self.row_count
        if self._shuffle is not None:
            self._shuffle()
        workspace.rewind()
        self._unpublished = self._moves
        now = perf_counter()
        while left:
            start = now
            rows = workspace.advance(pacer.rows, self._team, pacer.threads)
            now = perf_counter()
            pacer.record(rows, now - start)
            left -= rows
            if now > self.deadline and self._moves:
                break
        rows = self.row_count - left
        self.rows_done += rows
        error, penalty = workspace.losses()
        error *= self.objective.error_factor
        return (error / rows if self.objective.reduction == "mean" else error) + penalty / rows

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

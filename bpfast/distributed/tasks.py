"""What runs on the workers. Each task is a pure function, so a lost one can run again."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from bpfast.data.arrays import Array, as_table, is_sparse
from bpfast.model.layers import Layers
from bpfast.training.flat import flatten, unflatten
from bpfast.training.objective import Examples, Objective
from bpfast.training.solver import Solver
from bpfast.training.state import TrainingState
from bpfast.training.trainer import Trainer, evaluate


class Chunk(NamedTuple):
    """A worker's rows. `y` and `weights` may be None."""

    X: Any
    y: Any
    weights: Any

    @property
    def table(self) -> Any:
        # An array that has moved between workers need not be aligned any more.
        return as_table(self.X, "X")

    def take(self, rows: slice | Array) -> "Chunk":
        return Chunk(*(None if part is None else part[rows] for part in self))


class Job(NamedTuple):
    """What is the same for every task of a fit."""

    estimator: Any  # with no network: it only checks and encodes a chunk
    layers: Layers  # with no arrays: only their settings
    sizes: tuple[int, ...]
    dtype: np.dtype
    objective: Objective

    def examples(self, chunk: Chunk) -> Examples:
        return self.estimator._chunk_examples(chunk.table, chunk.y, chunk.weights, self.dtype)

    def at(self, point: Array) -> Layers:
        """Layers on a copy of these flat weights."""
        like = self.layers
        arrays = unflatten(point.astype(self.dtype), self.sizes)
        return Layers(
            *arrays, like.activation, like.output_activation, like.precision, like.n_threads
        )


class Progress(NamedTuple):
    """The flat weights, then each of the solver's moments, and its count of steps."""

    values: Array
    steps: int


def make_chunk(X: Any, y: Any, weights: Any) -> Chunk:
    return Chunk(as_table(X, "X"), y, weights)


def split(chunk: Chunk, count: int, seed: int, validation: bool) -> Chunk:
    """`count` rows for validation, or the others."""
    held = RandomState(seed).permutation(chunk.X.shape[0]) < count
    return chunk.take(np.flatnonzero(held == validation))


def total(*parts: Array) -> Array:
    return np.asarray(np.sum(parts, axis=0, dtype=np.float64))


def unit_sums(chunk: Chunk, job: Job, point: Array, rows_at_once: int = 8192) -> Array:
    """The sums of the first hidden layer's outputs, and then the number of rows."""
    encoder, rows = job.at(point).section(0, 1), chunk.X.shape[0]
    pieces = (
        chunk.take(slice(start, start + rows_at_once)).table
        for start in range(0, rows, rows_at_once)
    )
    return np.append(sum(encoder.propagate(x).sum(axis=0, dtype=np.float64) for x in pieces), rows)


def gradient(chunk: Chunk, job: Job, point: Array, rows: slice, sums: Array | None) -> Array:
    """The gradient, the loss and a 1, each times the number of rows."""
    examples = job.examples(chunk.take(rows))
    objective = job.objective._replace(
        unit_means=None if sums is None else sums[:-1] / sums[-1], dropout=0.0
    )
    result = np.empty(len(point), job.dtype)
    with Trainer(job.at(point), job.dtype, examples, objective, Solver("gradient")) as trainer:
        loss = trainer.gradient(unflatten(result, job.sizes))
    with np.errstate(over="ignore"):
        return np.append(result, [loss, 1]) * examples.row_count


def train(
    chunk: Chunk,
    job: Job,
    start: Progress,
    rows: slice,
    solver: Solver,
    seed: int,
    gradients: tuple[Array, Array] | None,
) -> Array:
    """One pass. Returns `Progress.values`, flat, the loss and a 1, each times the number of rows.

    `gradients` are results of `gradient`: this chunk's, and the total of all.
    """
    examples, layers = job.examples(chunk.take(rows)), job.at(start.values[0])
    state = TrainingState(RandomState(seed))
    state.solver, state.steps = solver.name, start.steps
    state.moments = [unflatten(moment, job.sizes) for moment in start.values[1:]]
    objective = job.objective
    if gradients is not None:
        own, shared = (sums[:-2] / sums[-1] for sums in gradients)
        objective = objective._replace(drift=unflatten((own - shared).astype(job.dtype), job.sizes))
    with Trainer(layers, job.dtype, examples, objective, solver, state) as trainer:
        loss = trainer.run()
    state.release()
    flat = [flatten(arrays) for arrays in (trainer.arrays, *state.moments)]
    with np.errstate(over="ignore"):
        return np.concatenate([*flat, [loss, 1]]) * examples.row_count


def loss_sum(chunk: Chunk, job: Job, point: Array) -> Array:
    """The weighted sum of the rows' losses, and the sum of their weights."""
    examples = job.examples(chunk)
    objective = job.estimator._loss()._replace(reduction="sum")
    loss = evaluate(job.at(point), job.dtype, examples, objective)
    return np.array([loss, weight_sum(chunk, job)])


def weight_sum(chunk: Chunk, job: Job) -> float:
    """Also checks the chunk."""
    examples = job.examples(chunk)
    return examples.row_count if examples.sample_weight is None else examples.sample_weight.sum()


def score_sums(chunk: Chunk, job: Job, point: Array) -> Array:
    """For a classifier, the weights of the right rows and of all. For a regressor, for each
    output: the weighted sum of squared errors, the total weight, and y's mean and variance.
    """
    estimator = job.estimator
    _, targets = estimator._examples(
        chunk.table, estimator._as_y(chunk.y, "y"), chunk.weights, job.dtype
    )
    weights = np.ones(chunk.X.shape[0]) if targets.sample_weight is None else targets.sample_weight
    outputs, whole = job.at(point).propagate(chunk.table), weights.sum()
    if hasattr(estimator, "classes_"):
        share = estimator._default_score(targets.encoded, weights)(outputs) if whole else 0
        return np.array([share * whole, whole])
    truth = targets.encoded.toarray() if is_sparse(targets.encoded) else targets.encoded
    mean = weights @ truth / (whole or 1)
    spread = weights @ (truth - mean) ** 2 / (whole or 1)
    return np.array([weights @ (truth - outputs) ** 2, np.full(len(mean), whole), mean, spread])


def class_totals(chunk: Chunk) -> tuple[Array, Array]:
    """The labels in a chunk, and the weight of each."""
    labels, codes = np.unique(chunk.y, return_inverse=True)
    return labels, np.bincount(codes.ravel(), chunk.weights)

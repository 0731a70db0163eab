"""The exact gradient of all rows, summed over the chunks, for the quasi-Newton solvers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bpfast.data.arrays import Array, pieces
from bpfast.distributed.chunks import Chunk
from bpfast.distributed.replica import Replica
from bpfast.engine import Update
from bpfast.engine.platform.atomic import copy_arrays
from bpfast.model.graph import unflatten
from bpfast.model.layers import Binding, Layers, OutputOverflowError
from bpfast.training.job import Call, FitJob
from bpfast.training.state import NO_PROGRESS
from bpfast.training.sweep import Sweep, Task


class GradientTrainer:
    """The `Trains` of a job whose solver runs on the client, and holds the parameters."""

    rows_done = 0

    def __init__(self, job: FitJob, model: Layers, binding: Binding) -> None:
        self._job, self._cluster = job, job.examples.cluster
        self._replica = self._cluster.share(Replica.of(job, model, binding))
        self._chunks = self._cluster.map(_aligned, job.examples.chunks)
        job.examples.chunks.clear()
        self.store: Callable[[list[Array]], None] = partial(copy_arrays, binding.arrays)

    def gradient(self, point: Array, gradient: Array) -> float:
        cluster, examples = self._cluster, self._job.examples
        with np.errstate(over="ignore"):
            at = cluster.share(point.astype(self._job.dtype))
        shared = {"replica": self._replica, "point": at, "all_rows": examples.row_count}
        if self._job.objective.sparsity_weight:
            shared["means"] = cluster.total(cluster.map(_unit_means, self._chunks, **shared))
        sums = cluster.total(cluster.map(_gradient, self._chunks, **shared)).result()
        gradient[:] = sums[:-1]
        return float(sums[-1])

    def run(self, pause: Callable[[], bool]) -> float:
        raise TypeError(f"{self._job.solver.name} has no epochs.")

    def set_update(self, update: Update) -> None:
        raise TypeError(f"{self._job.solver.name} has no learning rate.")

    def threads(self) -> tuple[None, int]:
        return None, 1

    def is_finite(self) -> bool:
        return True

    def state(self, final: bool) -> tuple[dict[str, Any], list[Call]]:
        return {"progress": NO_PROGRESS}, []

    def close(self) -> None:
        self._chunks.clear()


def _aligned(chunk: Chunk) -> Chunk:
    """Spares each gradient a copy of rows that came to their worker unaligned."""
    return chunk._replace(X=chunk.table())


def _unit_means(chunk: Chunk, replica: Replica, point: Array, all_rows: int) -> Array:
    """The chunk's term of the mean outputs of the units that are to be sparse."""
    model, encoder = replica.model.holding(replica.arrays(point)), range(replica.sparse_layer + 1)
    try:
        outputs = (model.propagate(piece, part=encoder) for piece in pieces(chunk.table()))
        return np.asarray(sum(each.sum(axis=0, dtype=np.float64) for each in outputs)) / all_rows
    except OutputOverflowError:
        return np.full(model.layer_sizes[encoder.stop], np.nan)


def _gradient(
    chunk: Chunk, replica: Replica, point: Array, all_rows: int, means: Array | None = None
) -> Array:
    """The chunk's term of the flat gradient, and then of the loss."""
    share, model = chunk.row_count / all_rows, replica.model
    objective = replica.objective_for(share)._replace(unit_means=means)
    examples, task = replica.examples(chunk), Task("gradient", sparse_layer=replica.sparse_layer)
    gradient = np.empty(len(point), replica.dtype)
    with Sweep.prepare(model, model.bind(replica.dtype), examples, objective, task) as sweep:
        loss = sweep.gradient(unflatten(gradient, replica.graph), replica.arrays(point))
    return np.append(gradient, loss) * share

"""A trainer for the one fit loop, whose epochs and gradients run on a cluster."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Self

import numpy as np

from bpfast.data.arrays import Array
from bpfast.distributed import tasks
from bpfast.distributed.tasks import Job, Progress
from bpfast.network import Network
from bpfast.training.flat import flatten, unflatten
from bpfast.training.solver import Solver
from bpfast.training.state import Moment
from bpfast.training.trainer import DivergenceError

# Results that one task adds up.
_FAN_IN = 8
# The most steps that a chunk takes between two averages, and the fewest rows in one of them.
_LOCAL_STEPS, _LEAST_BATCH = 50, 8
# Bounds the rise in Adam's rate that makes up for the way in which chunks share a batch.
_MOST_BOOST = 3.0


class Cluster:
    """Chunks on workers, with their row counts, and ways to work on all of them."""

    def __init__(self, client: Any, chunks: list[Any], counts: list[int]) -> None:
        self.client, self.chunks, self.counts = client, chunks, counts

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return self.client.submit(work, *arguments, pure=False)

    def share(self, value: Any) -> Any:
        # As a task, the scheduler keeps it. A scattered value would die with its worker.
        return self.submit(_Constant(value))

    def each(self, work: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [self.submit(work, chunk, *arguments) for chunk in self.chunks]

    def total(self, parts: Sequence[Any]) -> Any:
        """The sum, in a tree whose shape does not depend on the workers."""
        while len(parts) > 1:
            groups = (parts[start : start + _FAN_IN] for start in range(0, len(parts), _FAN_IN))
            parts = [self.submit(tasks.total, *group) for group in groups]
        return parts[0]


class _Constant:
    """A value that Dask does not search for futures, or take apart."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value


class RemoteTrainer:
    """Stands in for `Trainer`. The network always holds the latest finite weights."""

    def __init__(self, cluster: Cluster, network: Network, job: Job, solver: Solver) -> None:
        self.layers, self.dtype, self.solver = network, job.dtype, solver
        self.deadline, self.rows_done = math.inf, 0
        self._cluster, self._job, self._rate = cluster, job, solver.learning_rate
        self._shared_job = cluster.share(job)
        network.weights, network.biases = self.arrays = network.arrays_as(job.dtype)
        network.state.release()
        if network.state.solver != solver.name:
            network.state.forget_solver()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def publish(self) -> None:
        pass

    def abandon(self) -> None:
        self.layers.state.forget_solver()

    def adopt(self, values: Moment) -> None:
        flat = flatten(values)
        if not np.isfinite(flat).all():
            raise DivergenceError
        self.layers.weights, self.layers.biases = self.arrays = unflatten(flat, self._job.sizes)

    def set_learning_rate(self, rate: float) -> None:
        self._rate = rate

    def _gradients(self, point: Array, rows: slice) -> list[Any]:
        cluster, shared, sums = self._cluster, self._cluster.share(point), None
        if self._job.objective.sparsity_weight and self.solver.name == "lbfgs":
            sums = cluster.total(cluster.each(tasks.unit_sums, self._shared_job, shared))
        return cluster.each(tasks.gradient, self._shared_job, shared, rows, sums)

    def gradient(self, gradient: Moment, at: Moment | None = None) -> float:
        parts = self._gradients(flatten(at or self.arrays), slice(None))
        sums = self._cluster.total(parts).result()
        means = unflatten(sums[:-2] / sums[-1], self._job.sizes)
        for target, values in zip(gradient[0] + gradient[1], means[0] + means[1], strict=True):
            target[:] = values
        return float(sums[-2] / sums[-1])

    def run(self) -> float:
        """An epoch, in rounds: every chunk trains on a share of its rows, and all are averaged."""
        counts, batch = self._cluster.counts, self.solver.batch_size or sum(self._cluster.counts)
        # The chunks share each batch, so that an epoch has as many steps as on one machine. The
        # sparsity term needs whole batches for its means.
        least = batch if self._job.objective.sparsity_weight else min(batch, _LEAST_BATCH)
        steps = math.ceil(sum(counts) / max(batch, least * len(counts)))
        rounds = min(math.ceil(steps / _LOCAL_STEPS), *counts)
        loss, before = 0.0, self.rows_done
        for number in self.layers.state.random.permutation(rounds).tolist():
            loss += self._round(slice(number, None, rounds), math.ceil(steps / rounds), batch)
            if not math.isfinite(loss) or perf_counter() > self.deadline:
                break
        return loss / (self.rows_done - before)

    def _round(self, rows: slice, steps: int, batch: int) -> float:
        cluster, state, sizes = self._cluster, self.layers.state, self._job.sizes
        point = flatten(self.arrays)
        start = cluster.share(
            Progress(np.array([point, *map(flatten, state.moments)]), state.steps)
        )
        # Chunks may differ, as when rows are sorted by class. So each one's gradient is shifted
        # to agree with the whole set's at the start of the round.
        own = self._gradients(point, rows) if len(cluster.chunks) > 1 else None
        shared = own and cluster.total(own)
        parts = []
        for number, (chunk, count) in enumerate(zip(cluster.chunks, cluster.counts, strict=True)):
            local_batch = math.ceil(len(range(count)[rows]) / steps)
            # Adam's steps shrink with the noise of a smaller batch, and may be fewer too.
            fewer = max(1, local_batch * len(cluster.chunks) / batch)
            boost = min(_MOST_BOOST, fewer * math.sqrt(max(1, batch / local_batch)))
            boost = boost if self.solver.name == "adam" else 1
            solver = self.solver._replace(batch_size=local_batch, learning_rate=self._rate * boost)
            seed, gradients = state.random.randint(2**31), own and (own[number], shared)
            parts.append(
                cluster.submit(
                    tasks.train, chunk, self._shared_job, start, rows, solver, seed, gradients
                )
            )
        sums = cluster.total(parts).result()
        self.rows_done += round(sums[-1])
        with np.errstate(over="ignore"):
            means = (sums[:-2] / sums[-1]).astype(self.dtype).reshape(-1, len(point))
        self.adopt(unflatten(means[0], sizes))
        state.solver, state.steps = self.solver.name, state.steps + steps
        state.moments = [unflatten(moment, sizes) for moment in means[1:]]
        return float(sums[-2])

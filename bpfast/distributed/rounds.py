"""SGD and Adam on a cluster, as the client directs them: each epoch is a series of rounds."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from bpfast.data.arrays import Array
from bpfast.distributed.layout import Load, layout_for
from bpfast.distributed.replica import Replica
from bpfast.distributed.shards import Assignment, State, merge, train
from bpfast.distributed.shuffle import deal
from bpfast.engine import Update
from bpfast.engine.platform.atomic import copy_arrays
from bpfast.engine.rows.draws import shuffle
from bpfast.model.graph import graph_of, parameter_count, unflatten
from bpfast.model.layers import Binding, Layers
from bpfast.training.job import Call, FitJob
from bpfast.training.pacing import work_per_row
from bpfast.training.trainer import dropout_seed

# Rounds that follow each other on the cluster before the client takes the weights. A lost worker
# costs at most these.
_CHAINED_ROUNDS = 8


class RoundTrainer:
    """The `Trains` of a job whose solver runs on the workers."""

    def __init__(self, job: FitJob, model: Layers, binding: Binding) -> None:
        examples, state, solver = job.examples, job.model.state, job.solver
        self._job, self._cluster, self._update = job, examples.cluster, solver.update
        self._graph, rows = graph_of(binding.architecture), examples.row_count
        self._batch_size = min(solver.batch_size or rows, rows)
        stored = sum(size.stored for size in examples.sizes) / rows
        row_work = work_per_row(binding.architecture.layer_sizes, self._batch_size, stored)
        nbytes = sum(size.nbytes for size in examples.sizes)
        # Under a sparsity term, SGD's shards made half the progress of the local fit.
        averages_well = not (solver.name == "sgd" and job.objective.sparsity_weight)
        size = rows, nbytes, self._batch_size, job.epochs, parameter_count(self._graph)
        layout = self._layout = layout_for(Load(*size, row_work, averages_well))
        draws = job.objective.dropout or job.objective.noise
        self._dropout_seed = dropout_seed(state) if draws else state.dropout_seed
        self._order: Array | None = None
        if layout.as_local and solver.shuffle:
            self._order = state.order_for(rows) if examples.rows is None else examples.rows
        mixes = not layout.as_local and (solver.shuffle or layout.blocks > 1)
        seed = self._draw() if mixes else None
        self._blocks = deal(examples, layout.blocks, seed, self._cluster.workers())
        examples.chunks.clear()  # the blocks take their place in the workers' memory
        replica = Replica.of(job, model, binding)
        objective = replica.objective_for(layout.batch_size / self._batch_size)
        self._replica = self._cluster.share(replica._replace(objective=objective))
        self._state = State.first(state, solver, binding.arrays)
        self._rows_before = self._epochs = self._steps_planned = 0

    def _draw(self) -> int:
        job = self._job
        return int(job.model.state.random.randint(2**31)) if job.solver.shuffle else 0

    @property
    def rows_done(self) -> int:
        return self._rows_before + self._state.rows

    @property
    def store(self) -> Callable[[list[Array]], None]:
        point, mean = self._state.point, self._state.mean
        # What came straight from a worker need not be aligned.
        flat = np.require(point if mean is None else mean, requirements="A")
        return partial(copy_arrays, unflatten(flat, self._graph))

    def set_update(self, update: Update) -> None:
        self._update = update

    def run(self, pause: Callable[[], bool]) -> float:
        self._rows_before, self._state = self.rows_done, self._state._replace(rows=0, loss=0.0)
        self._epochs += 1
        rounds = deque(self._rounds_of_epoch())
        while rounds and math.isfinite(self._state.loss):
            chain = deque([self._cluster.share(self._state)])
            for _ in range(min(len(rounds), _CHAINED_ROUNDS)):
                first_block, rows = rounds.popleft()
                is_last = not rounds and self._epochs == self._job.epochs
                chain.append(self._submit_round(chain[-1], first_block, rows, is_last))
            chain.popleft()
            while len(chain) > 1:
                self._cluster.wait([chain[0]])
                if pause():
                    rounds.clear()
                    break
                chain.popleft()
            self._state = chain[0].result()
            if rounds and math.isfinite(self._state.loss) and pause():
                break
        # If the rounds' momentum overflows the weights at the start, no row is trained on.
        return self._state.loss / self._state.rows if self.is_finite() else math.nan

    def _rounds_of_epoch(self) -> list[tuple[int, slice | Array]]:
        """Each round's first block, and the rows that it takes from that and the next ones."""
        job, layout = self._job, self._layout
        parts = [slice(*ends) for ends in pairwise([*layout.cuts, None])]
        if not layout.as_local:
            rounds = [(n, part) for n in range(0, layout.blocks, layout.shards) for part in parts]
            order = np.arange(len(rounds))
            if job.solver.shuffle:
                shuffle(job.model.state.random, order)
            return [rounds[number] for number in order]
        if self._order is not None:
            shuffle(job.model.state.random, self._order)
        if job.examples.rows is not None:
            # The block holds only the training rows, in rising order.
            places = np.sort(job.examples.rows).searchsorted(job.examples.rows)
            return [(0, places[part]) for part in parts]
        return [(0, part if self._order is None else self._order[part].copy()) for part in parts]

    def _submit_round(
        self, start: Any, first_block: int, rows: slice | Array, is_last: bool
    ) -> Any:
        layout, block_rows = self._layout, self._job.examples.row_count // self._layout.blocks
        count = len(range(block_rows)[rows] if isinstance(rows, slice) else rows)
        steps = math.ceil(count / layout.batch_size)
        solver = self._job.solver._replace(
            update=self._update_for(steps, is_last),
            batch_size=layout.batch_size,
            shuffle=self._job.solver.shuffle and not layout.as_local,
        )
        self._steps_planned += steps
        results = []
        for shard, (block, worker) in enumerate(self._blocks[first_block:][: layout.shards]):
            masks = None if self._dropout_seed is None else (self._dropout_seed + shard) % 2**31
            task = Assignment(rows, solver, self._draw() if solver.shuffle else 0, masks)
            results.append(
                self._cluster.submit(train, block, self._replica, start, task, worker=worker)
            )
        if layout.shards == 1:
            return results[0]
        return self._cluster.submit(merge, start, *results, worker=worker)

    def _update_for(self, steps: int, is_last: bool) -> Update:
        """The settings of a shard for the next round, with the schedule in its own steps."""
        update, layout, rows = self._update, self._layout, self._job.examples.row_count
        shard_steps = (
            layout.blocks // layout.shards * math.ceil(rows // layout.blocks / layout.batch_size)
        )
        pace = shard_steps / math.ceil(rows / self._batch_size)
        update = update._replace(
            first_step=update.first_step * pace - self._steps_planned,
            warmup_steps=update.warmup_steps * pace,
            cosine_steps=update.cosine_steps * pace,
            average=update.average ** (1 / pace),
        )
        if layout.shards == 1:
            return update
        if self._job.solver.name != "sgd":
            # These solvers divide by the gradient's size, which grows with a smaller batch's noise.
            boost = math.sqrt(self._batch_size / layout.batch_size)
            update = update._replace(learning_rate=update.learning_rate * boost)
        if is_last and not update.cosine_steps:
            # The shards settle, so that the result carries none of their extra noise.
            update = update._replace(first_step=0, warmup_steps=0, cosine_steps=steps + 1)
        return update

    def gradient(self, point: Array, gradient: Array) -> float:
        raise TypeError(f"{self._job.solver.name} takes no gradient of all rows.")

    def threads(self) -> tuple[None, int]:
        return None, 1

    def is_finite(self) -> bool:
        return math.isfinite(self._state.loss)

    def state(self, final: bool) -> tuple[dict[str, Any], list[Call]]:
        changes = self._state.attributes(self._graph) | {"dropout_seed": self._dropout_seed}
        if final and self._order is not None and self._job.examples.rows is None:
            return changes | {"order": self._order}, []
        return changes, []

    def close(self) -> None:
        self._blocks.clear()

"""A job as a worker gets it, from which each task makes a small local job of its own."""

from typing import NamedTuple, Self

import numpy as np

from bpfast.data.arrays import Array
from bpfast.data.coding import Coding
from bpfast.distributed.chunks import Chunk
from bpfast.engine import Graph, Objective
from bpfast.model.graph import graph_of, unflatten
from bpfast.model.layers import Binding, Layers
from bpfast.training.examples import Examples
from bpfast.training.job import FitJob


class Replica(NamedTuple):
    """What is the same for every task: the model, with no training state, and its objective."""

    model: Layers
    graph: Graph
    dtype: np.dtype
    coding: Coding | None
    objective: Objective
    sparse_layer: int

    @classmethod
    def of(cls, job: FitJob, model: Layers, binding: Binding) -> Self:
        graph, coding = graph_of(binding.architecture), job.examples.coding
        return cls(model.still(), graph, job.dtype, coding, job.objective, job.sparse_layer)

    def arrays(self, flat: Array) -> list[Array]:
        """A flat value for each parameter, as the engine reads it. It must not be written to."""
        return unflatten(np.require(flat, self.dtype, ["C", "A"]), self.graph)

    def examples(self, chunk: Chunk) -> Examples:
        return chunk.examples(self.coding, self.dtype)

    def objective_for(self, share: float) -> Objective:
        """For batches that are this share of the job's. The engine divides alpha by their rows."""
        return self.objective._replace(alpha=self.objective.alpha * share)

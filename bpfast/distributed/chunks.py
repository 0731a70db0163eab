"""Checked rows on the workers, and what the client knows of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bpfast.data.arrays import Array, as_sample_weight, as_source, as_table, is_sparse
from bpfast.data.coding import Coding, Targets
from bpfast.distributed.cluster import Cluster
from bpfast.training.examples import Examples


class Chunk(NamedTuple):
    """Checked rows. `y` holds class numbers, not labels, and `weights` include the classes'."""

    X: Any
    y: Any = None  # None where the rows are their own targets
    weights: Array | None = None

    @property
    def row_count(self) -> int:
        return self.X.shape[0]

    def take(self, rows: slice | Array) -> "Chunk":
        return Chunk(*(None if part is None else part[rows] for part in self))

    # An array that has moved between workers need not be aligned any more, so these read it anew.

    def table(self) -> Any:
        return as_table(self.X, "X")

    def targets(self, coding: Coding, dtype: np.dtype) -> Targets:
        return coding.encode(self.y, as_sample_weight(self.weights, self.row_count), dtype)

    def examples(self, coding: Coding | None, dtype: np.dtype) -> Examples:
        inputs = as_source(self.table(), "X")
        if coding is None:
            return Examples(inputs, inputs)
        targets = self.targets(coding, dtype)
        return Examples(inputs, targets.source, targets.sample_weight)


class Size(NamedTuple):
    """How much a chunk holds."""

    rows: int
    weight: float
    stored: int  # values of X
    nbytes: int


def size_of(chunk: Chunk) -> Size:
    weight = chunk.row_count if chunk.weights is None else chunk.weights.sum()
    nbytes = sum(_nbytes(part) for part in chunk if part is not None)
    return Size(chunk.row_count, float(weight), chunk.X.size, nbytes)


def _nbytes(values: Any) -> int:
    return values.data.nbytes + values.indices.nbytes if is_sparse(values) else values.nbytes


@dataclass
class ClusterExamples:
    """A `FitJob`'s examples, as futures of `Chunk`s, none of which is empty."""

    cluster: Cluster
    chunks: list[Any]
    sizes: list[Size]
    coding: Coding | None  # of `Chunk.y`
    dtype: np.dtype
    fingerprints: Array | None = None
    # Where these are some of the user's rows: their numbers, in the order to train on them.
    rows: Array | None = None

    @property
    def row_count(self) -> int:
        return sum(size.rows for size in self.sizes)

    @property
    def total_weight(self) -> float:
        return sum(size.weight for size in self.sizes)

    @property
    def bounds(self) -> list[int]:
        """Each chunk's first row, and then the number of rows."""
        return np.cumsum([0, *(size.rows for size in self.sizes)]).tolist()

    def only(self, rows: Array) -> "ClusterExamples":
        """These of all the rows. The chunks hold them in rising order."""
        cluster, chosen = self.cluster, np.zeros(self.row_count, bool)
        chosen[rows] = True
        masks = np.split(chosen, self.bounds[1:-1])
        chunks = [
            cluster.submit(_chosen_rows, chunk, np.packbits(mask))
            for chunk, mask in zip(self.chunks, masks, strict=True)
            if mask.any()
        ]
        sizes = cluster.gather(cluster.map(size_of, chunks))
        fingerprints = None if self.fingerprints is None else self.fingerprints[rows]
        return ClusterExamples(cluster, chunks, sizes, self.coding, self.dtype, fingerprints, rows)


def _chosen_rows(chunk: Chunk, bits: Array) -> Chunk:
    return chunk.take(np.flatnonzero(np.unpackbits(bits)))

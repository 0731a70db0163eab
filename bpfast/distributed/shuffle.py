"""The one shuffle: the chunks' rows are dealt into blocks, each a fair sample of all of them.

A block depends only on the rows, their order and the seed: not on the chunks or the workers.
"""

from typing import Any

import numpy as np
from scipy import sparse

from bpfast.data.arrays import Array, is_sparse
from bpfast.distributed.chunks import Chunk, ClusterExamples


def deal(
    examples: ClusterExamples, count: int, seed: int | None, workers: list[str]
) -> list[tuple[Any, str | None]]:
    """`count` blocks as futures, each with its worker. Their sizes differ by a row at most.

    With no seed, the rows of each block keep their order.
    """
    cluster, blocks = examples.cluster, {}
    homes: list[str | None] = [*workers[:count]] or [None]
    for first, worker in enumerate(homes):
        # One task cuts all that a worker needs from a chunk, where the chunk lies.
        numbers = range(first, count, len(homes))
        shared = {"numbers": numbers, "count": count, "seed": seed or 0, "dtype": examples.dtype}
        cuts = cluster.map(_cut, examples.chunks, examples.bounds[:-1], **shared)
        for number in numbers:
            blocks[number] = cluster.submit(_join, number, seed, *cuts, worker=worker), worker
    return [blocks[number] for number in range(count)]


def rows_dealt(first_row: int, rows: int, number: int, count: int, seed: int) -> Array:
    """The rows of a chunk that go to block `number` of `count`.

    Each run of `count` rows of the whole set gives one to each block, beginning with a random one.
    """
    runs = np.arange(first_row // count, (first_row + rows - 1) // count + 1)
    draws = np.random.PCG64(seed).advance(int(runs[0])).random_raw(len(runs))
    places = runs * count + ((draws >> 1).astype(np.int64) % count + number) % count - first_row
    return places[(places >= 0) & (places < rows)]


def _cut(
    chunk: Chunk, first_row: int, numbers: range, count: int, seed: int, dtype: np.dtype
) -> dict[int, Chunk]:
    parts = {}
    for number in numbers:
        part = chunk.take(rows_dealt(first_row, chunk.row_count, number, count, seed))
        # The engine would round them in the same way, and fewer bytes travel.
        narrows = part.X.dtype.itemsize > dtype.itemsize
        parts[number] = part._replace(X=part.X.astype(dtype)) if narrows else part
    return parts


def _join(number: int, seed: int | None, *cuts: dict[int, Chunk]) -> Chunk:
    parts = [cut[number] for cut in cuts]
    places = np.arange(sum(part.row_count for part in parts))
    if seed is not None:
        np.random.default_rng([seed, number]).shuffle(places)
    return Chunk(*(_stacked(arrays, places) for arrays in zip(*parts, strict=True)))


def _stacked(arrays: tuple[Any, ...], places: Array) -> Any:
    """The rows of all the arrays, each put in its place."""
    if arrays[0] is None:
        return None
    if any(map(is_sparse, arrays)):
        return sparse.vstack(list(map(sparse.csr_array, arrays)), "csr")[places.argsort()]
    dtype = np.result_type(*{array.dtype for array in arrays})
    stacked, start = np.empty((len(places), *arrays[0].shape[1:]), dtype), 0
    for array in arrays:
        stacked[places[start : start + len(array)]] = array
        start += len(array)
    return stacked

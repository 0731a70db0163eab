"""The targets that each loss is defined for."""

import math
from typing import Any

import numpy as np

from bpfast import catalog, engine
from bpfast.data.arrays import FLOAT64, Array, as_source, is_sparse
from bpfast.engine.rows.source import Source

# Wide enough for probabilities that were rounded to float32.
_SUM_TOLERANCE = 1e-4


def as_class_numbers(column: Any, name: str, classes: int) -> Array:
    """A table of one column, as int32 class numbers."""
    values = (column.toarray() if is_sparse(column) else column)[:, 0]
    low, high, _ = extremes(column, as_source(column, name))
    whole = values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
    if not (whole and low >= 0 and high < classes):
        row = np.argmin((values == np.rint(values)) & (values >= 0) & (values < classes))
        raise ValueError(
            f"{name} has 1 column, so it must hold class numbers from 0 to {classes - 1}, but "
            f"row {row} holds {values[row]:g}."
        )
    return values.astype(np.int32)


def extremes(table: Any, source: Source) -> tuple[float, float, float]:
    """A finite table's least and greatest value, and the sum of a row that is farthest from 1."""
    if not source.is_sparse:
        return engine.kernels(FLOAT64).extremes(source)
    # Where indices repeat, a value is the sum of several stored ones.
    table = table.copy()
    table.sum_duplicates()
    low, high, farthest = engine.kernels(FLOAT64).extremes(as_source(table, "X"))
    has_zeros = table.nnz < table.shape[0] * table.shape[1]
    return (min(low, 0), max(high, 0), farthest) if has_zeros else (low, high, farthest)


def bounds(loss: str | None, output_activation: str) -> tuple[float, float, float]:
    """The least and the greatest target of a loss, and how far a row of them may sum from 1."""
    wanted = "any" if loss is None else catalog.LOSSES[loss].targets
    if wanted == "probabilities":
        return 0, 1, _SUM_TOLERANCE if output_activation == "softmax" else math.inf
    return 0 if wanted == "counts" else -math.inf, math.inf, math.inf


def check_targets(table: Any, source: Source, name: str, loss: str, output_activation: str) -> None:
    """Raise a `ValueError` if a finite table holds targets that `loss` cannot take."""
    least, most, slack = bounds(loss, output_activation)
    if least == -math.inf:
        return
    low, high, farthest = extremes(table, source)
    if low < least or high > most:
        wanted = ">= 0" if most == math.inf else "in [0, 1]"
        raise ValueError(
            f"loss={loss!r} needs {name} {wanted}, but it holds {low if low < least else high:g}."
        )
    if abs(farthest - 1) > slack:
        raise ValueError(
            f"A softmax's cross-entropy needs each row of {name} to sum to 1, but one sums to "
            f"{farthest:g}. For several labels a row, use output_activation='sigmoid'."
        )

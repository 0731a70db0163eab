"""From data as people hold it to sources that the kernels can read, copying only when needed."""

import copy
import math
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpfast import catalog, engine
from bpfast.engine.rows import source as sources
from bpfast.engine.rows.source import READABLE_DTYPES, Source

Array = NDArray[Any]
# Gives the most threads for a pass over many rows. None means one.
CountThreads = Callable[[], int] | None
FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT64: np.dtype = np.dtype(np.float64)
# The dtype of the weights in each fixed precision.
DTYPES = {"float64": FLOAT64, "float32": FLOAT32, "bfloat16": FLOAT32}

# Values in each piece of a table that is examined with NumPy: bounds the temporaries.
_PIECE = 1 << 18
_CACHE_LINE = 64
# A smaller array stays in the first cache, where its alignment hardly matters.
_LEAST_ALIGNED = 1 << 15
# The bytes of the largest array that is copied only to be read faster.
_MOST_COPIED = 1 << 29


def training_dtype(precision: str, table: Any, solver: str | None = None) -> np.dtype:
    """Under "auto", float32 for float32 rows, unless a line search needs more."""
    single = table.dtype.char == "f" and solver not in catalog.QUASI_NEWTON
    return DTYPES.get(precision, FLOAT32 if single else FLOAT64)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """As `np.empty`, but no vector that prediction loads from it spans two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_ALIGNED:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def realigned(array: Array) -> Array:
    """An array's values, laid out as by `aligned_empty`. Mapped memory stays where it is."""
    if type(array) is not np.ndarray or array.nbytes < _LEAST_ALIGNED or not array.flags.writeable:
        return array
    moved = aligned_empty(array.shape, array.dtype)
    moved[:] = array
    return moved


def is_sparse(values: object) -> bool:
    # Whoever holds a sparse matrix has imported SciPy already.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(values))


def is_missing(value: Any) -> bool:
    """Whether one object is None, NaN, NaT or pandas' NA."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # NA has no truth value
        return True


def as_numbers(values: Any, name: str) -> Array:
    """`values` as an aligned array of a dtype that the kernels read."""
    if type(values) is np.ndarray and values.dtype in READABLE_DTYPES and values.flags.aligned:
        return values
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values. Fill them or drop their rows first.")
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        if array.dtype.kind == "b":
            return array.view(np.uint8)
        with np.errstate(over="ignore"):
            return np.require(array, None if array.dtype in READABLE_DTYPES else FLOAT64, "A")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers with none missing, but: {error}"
        ) from error


def plain_numbers(values: Any) -> Array | None:
    """The array of a list or a data frame that holds only integers and floats, or else None."""
    if type(values) is _class_in("pandas", "DataFrame"):
        dtypes = values.dtypes.tolist()
        if all(isinstance(dtype, np.dtype) and dtype in READABLE_DTYPES for dtype in dtypes):
            return np.asarray(values.to_numpy())
    elif type(values) is _class_in("polars", "DataFrame"):
        if all(map(_is_polars_number, values.dtypes)):
            return np.asarray(values)
    elif type(values) is list:
        with suppress(ValueError):  # its rows differ in length
            array = np.asarray(values)
            return array.astype(FLOAT64, copy=False) if array.dtype in READABLE_DTYPES else None
    return None


def plain_vector(values: Any) -> Array | None:
    """The array of a series of numbers, or of a list of all numbers or all texts, or else None."""
    if type(values) is list:
        types = set(map(type, values))
        is_plain = types <= {bool, int, float} or types == {str}
    elif type(values) is _class_in("pandas", "Series"):
        is_plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
    else:
        is_plain = type(values) is _class_in("polars", "Series") and _is_polars_number(values.dtype)
    return np.asarray(values) if is_plain else None


def _is_polars_number(dtype: Any) -> bool:
    return bool(dtype.is_float() or dtype.is_integer())


def _class_in(library: str, name: str) -> object:
    return getattr(sys.modules.get(library), name, None)


def as_csr(matrix: Any, name: str) -> Any:
    """A sparse matrix of any format as compressed rows. The matrix itself is left alone."""
    if matrix.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, but it has {matrix.ndim}.")
    # SciPy's conversions trust the indices. Those of compressed rows are checked in the engine.
    if matrix.format in ("csc", "bsr"):
        matrix = copy.copy(matrix)
        matrix.check_format()
    elif matrix.format == "coo":
        matrix = type(matrix)((matrix.data, matrix.coords), shape=matrix.shape)
    return matrix.tocsr()


def as_table(values: Any, name: str, *, column: bool = False) -> Any:
    """A readable two-dimensional array or CSR matrix. With `column`, a vector is one column."""
    table = as_csr(values, name) if is_sparse(values) else as_numbers(values, name)
    if column and table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2:
        raise ValueError(
            f"{name} must have 2 dimensions, (rows, columns), but its shape is {table.shape}. "
            f"Write a single row as [row]."
        )
    if 0 in table.shape:
        raise ValueError(f"{name} is empty: its shape is {table.shape}.")
    return table


def as_source(table: Any, name: str) -> Source:
    """A result of `as_table`, described for the kernels."""
    if isinstance(table, np.ndarray):
        return sources.dense(table)
    if isinstance(table, Source):
        return table
    narrow = table.indices.dtype == table.indptr.dtype == np.int32
    indices, indptr = (
        np.require(array, np.int32 if narrow else np.int64, ["C", "A"])
        for array in (table.indices, table.indptr)
    )
    source = sources.sparse(as_numbers(table.data, name), indices, indptr, table.shape[1])
    if source.shape != table.shape:
        raise ValueError(f"{name} is corrupt: its indptr does not fit its shape, {table.shape}.")
    return source


def row_major(source: Source) -> Source:
    """The same rows, copied if they lie by columns, unless they are very many or in a mapped file.

    That is how a data frame holds them. Each value of a shuffled row then misses the cache.
    """
    array = memory = source.owners
    if not isinstance(array, np.ndarray) or not 0 < abs(array.strides[0]) < abs(array.strides[1]):
        return source
    while isinstance(memory, np.ndarray):
        memory = memory.base
    if array.nbytes > _MOST_COPIED or isinstance(memory, mmap.mmap):
        return source
    return sources.dense(np.ascontiguousarray(array))


def pieces(table: Any) -> Iterator[Any]:
    """A table's rows, in pieces of bounded size."""
    rows = table.shape[0] if is_sparse(table) else max(1, _PIECE // table.shape[1])
    return (table[start : start + rows] for start in range(0, table.shape[0], rows))


def refuse_non_finite(table: Any, name: str, dtype: np.dtype, first_row: int = 0) -> None:
    """Raise a `ValueError` that names the first value which is not finite in `dtype`, if any.

    `first_row` is the table's place in a larger one.
    """
    if isinstance(table, Source):
        return
    for piece in pieces(table):
        entries = piece.tocoo() if is_sparse(piece) else None
        values = piece if entries is None else entries.data
        with np.errstate(over="ignore"):
            finite = np.isfinite(
                values if np.can_cast(values.dtype, dtype) else values.astype(dtype)
            )
        if not finite.all():
            place = np.unravel_index(finite.argmin(), finite.shape)
            row, column = place if entries is None else (entries.row[place], entries.col[place])
            value = values[place]
            what = "NaN" if np.isnan(value) else "infinity"
            if np.isfinite(value):
                what = f"{value:g}, which overflows to infinity in {dtype},"
            raise ValueError(
                f"Input {name} contains {what} in row {first_row + row}, column {column}."
            )
        first_row += piece.shape[0]


def finite_source(
    table: Any, name: str, dtype: np.dtype, first_row: int = 0, count_threads: CountThreads = None
) -> Source:
    """As `as_source`, after checking that every value is finite in `dtype`."""
    source = as_source(table, name)
    if not engine.kernels(dtype).is_finite(source, count_threads):
        refuse_non_finite(table, name, dtype, first_row)
    return source


def fingerprinted_source(
    table: Any, name: str, dtype: np.dtype, first_row: int = 0, count_threads: CountThreads = None
) -> tuple[Source, Array]:
    """As `finite_source`, with a number for each row that depends only on its values."""
    source = as_source(table, name)
    fingerprints = engine.kernels(dtype).fingerprints(source, count_threads)
    if fingerprints is None:
        refuse_non_finite(table, name, dtype, first_row)
        raise ValueError(f"Input {name} changed while it was being checked.")
    return source, fingerprints


def as_sample_weight(
    values: Any, rows: int, name: str = "sample_weight", first_row: int = 0
) -> Array | None:
    """One finite, non-negative float64 for each row. A single number stands for all."""
    if values is None:
        return None
    weights = as_numbers(values, name)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"{name} has shape {weights.shape}, but there are {rows} rows.")
    weights = np.ascontiguousarray(weights if weights.ndim else np.full(rows, weights), FLOAT64)
    with np.errstate(over="ignore", invalid="ignore"):
        total = weights.sum()
    if not np.isfinite(total):
        refuse_non_finite(weights[:, None], name, FLOAT64, first_row)
        raise ValueError(f"The sum of {name} overflows. Scale the weights down.")
    if weights.min() < 0:
        raise ValueError(f"{name} must not be negative, but it holds {weights.min():g}.")
    return weights


def mean_weight(total: float, rows: int) -> float:
    if total == 0:
        raise ValueError("Sample weights must contain at least one number that is not zero.")
    return total / rows

# What the checks of targets and results need to know of their values, at little cost to a few rows.
#
# Needs: platform/sizes, matmul/layout, matmul/packing, rows/conversion, rows/fingerprints,
#     api/arrays, api/scans

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs

from bpfast.engine.platform.simd cimport (
    LANES,
    first_lane,
    load,
    max_across,
    maximum,
    real,
    splat,
    sum_across,
    vec,
)
from bpfast.engine.rows.source cimport DENSE, SPARSE, Source, View


cdef struct Range:
    double low
    double high
    double total             # of one row


cdef inline void take_in(Range* found, const View* view, const char* values,
                         Py_ssize_t count) noexcept nogil:
    cdef real[PIECE] room
    cdef const real* piece
    cdef Py_ssize_t first, at, size
    cdef vec v, sums, high = splat(found.high), minus_low = splat(-found.low)
    for first from 0 <= first < count by PIECE:
        size, sums = min(PIECE, count - first), splat(0)
        piece = piece_of(view, values + first * view.column_bytes, size, room)
        for at from 0 <= at < size & -LANES by LANES:
            v = load(piece + at)
            high, minus_low, sums = maximum(high, v), maximum(minus_low, -v), sums + v
        found.total += first_lane(sum_across(sums))
        for at in range(size & -LANES, size):
            found.low, found.high = min(found.low, piece[at]), max(found.high, piece[at])
            found.total += piece[at]
    found.low = min(found.low, -first_lane(max_across(minus_low)))
    found.high = max(found.high, first_lane(max_across(high)))


def extremes(Source source not None):
    """A finite source's least and greatest stored value, and its row sum farthest from 1."""
    cdef const View* view = &source.view
    cdef Range found = Range(INFINITY, -INFINITY, 0)
    cdef Py_ssize_t row, rows = slice_rows(source)
    cdef double farthest = 1
    cdef Span stored
    if not (view.form == DENSE or source.is_sparse):
        raise ValueError("Only dense and sparse rows have extremes.")
    for row in range(view.height):
        found.total = 0
        if view.form == SPARSE:
            stored = stored_in(view, Span(row, row + 1))
            take_in(&found, view, view.values + stored.begin * view.column_bytes,
                    stored.end - stored.begin)
        else:
            take_in(&found, view, view.values + row * view.row_bytes, view.width)
        if fabs(found.total - 1) > fabs(farthest - 1):
            farthest = found.total
        if row % rows == rows - 1:
            PyErr_CheckSignals()
    return found.low, found.high, farthest


def are_finite(list arrays not None):
    """Whether all of these are, each C-contiguous and in this precision."""
    for array in arrays:
        if not (cnp.PyArray_Check(array) and cnp.PyArray_ISCARRAY_RO(array)
                and cnp.PyArray_TYPE(array) == TYPE_NUMBER):
            raise ValueError(f"Each array must be C-contiguous, and of {DTYPE}.")
        if not all_finite(<const real*>cnp.PyArray_DATA(array), cnp.PyArray_SIZE(array)):
            return False
    return True

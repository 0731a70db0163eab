# Passes over a whole source, in slices between which Python can handle a signal.
#
# Needs: platform/sizes, matmul/layout, rows/conversion, rows/fingerprints, api/arrays

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint32_t

from bpfast.engine.platform.simd cimport real
from bpfast.engine.rows.source cimport DENSE, SPARSE, Source

import numpy as np


cdef inline Py_ssize_t slice_rows(Source source) noexcept:
    return 1 + <Py_ssize_t>(SLICE_WORK / (1.0 + source.mean_stored()))


def is_finite(Source source not None):
    """Whether every value of a source is finite in this precision."""
    cdef Py_ssize_t row, height = source.view.height, rows = slice_rows(source)
    cdef bint finite = True
    for row from 0 <= row < height by rows:
        with nogil:
            finite = view_is_finite(source.view, Span(row, min(row + rows, height)))
        if not finite:
            break
        PyErr_CheckSignals()
    return finite


def fingerprints(Source source not None):
    """A hash of each row of a dense or sparse source, or None if any value is not finite."""
    cdef Py_ssize_t row, rows = slice_rows(source)
    cdef cnp.npy_intp height = source.view.height
    cdef real[::1] zeros
    cdef real* room = NULL
    cdef bint finite = True
    if source.view.form == SPARSE:
        zeros = np.zeros(source.view.width + 1, DTYPE)
        room = &zeros[0]
    elif source.view.form != DENSE:
        raise ValueError("Only dense and sparse rows have fingerprints.")
    result = cnp.PyArray_ZEROS(1, &height, cnp.NPY_UINT32, 0)
    cdef uint32_t* hashes = <uint32_t*>cnp.PyArray_DATA(result)
    for row from 0 <= row < height by rows:
        with nogil:
            finite = fingerprint_rows(source.view, Span(row, min(row + rows, height)), hashes, room)
        if not finite:
            return None
        PyErr_CheckSignals()
    return result

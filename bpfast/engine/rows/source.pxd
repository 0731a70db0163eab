from libc.stdint cimport int32_t, int64_t


cdef enum Element:
    # The floating types come first.
    FLOAT32, FLOAT64, FLOAT16, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64


cdef enum Form:
    DENSE, SPARSE, LABELS, EXPANDED


cdef struct View:
    # A source, as the kernels read it without the GIL.
    Form form
    Element element
    int item_size
    bint swapped             # the other byte order
    Py_ssize_t height
    Py_ssize_t width
    const char* values
    Py_ssize_t row_bytes
    Py_ssize_t column_bytes
    const void* indptr       # SPARSE: compressed rows, with 64-bit indices if `wide`
    const void* indices
    bint wide
    Py_ssize_t stored
    Py_ssize_t copied        # EXPANDED: as the arguments of `expanded`
    Py_ssize_t ramped
    Py_ssize_t coded
    const int32_t* starts
    const void* knots
    double ramp_height


cdef class Source:
    cdef View view
    cdef readonly object owners
    cdef readonly object dtype
    cpdef double mean_stored(self) noexcept
    cdef int describe(self, values) except -1
    cdef int check_order(self, const Py_ssize_t* order, Py_ssize_t count) except -1


cdef inline Py_ssize_t index_at(const View* view, const void* array,
                                Py_ssize_t at) noexcept nogil:
    return (<const int64_t*>array)[at] if view.wide else (<const int32_t*>array)[at]


cdef Source dense_source(values)

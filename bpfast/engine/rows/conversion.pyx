# A source's values, of any dtype, in the working precision; and whether they are finite there.
#
# Needs: platform/sizes, matmul/layout, matmul/packing

from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport (
    int8_t,
    int16_t,
    int32_t,
    int64_t,
    uint8_t,
    uint16_t,
    uint32_t,
    uint64_t,
)
from libc.stdlib cimport llabs

from bpfast.engine.platform.simd cimport real
from bpfast.engine.rows.source cimport (
    EXPANDED,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    LABELS,
    SPARSE,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Element,
    View,
    index_at,
)

ctypedef fused number:
    float
    double
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    int8_t
    int16_t
    int32_t
    int64_t


cdef inline void convert_typed(const number* values, Py_ssize_t step, Py_ssize_t count,
                               real* target) noexcept nogil:
    cdef Py_ssize_t at
    if step == sizeof(number):
        for at in range(count):
            target[at] = <real>values[at]
    else:
        for at in range(count):
            target[at] = <real>(<const number*>(<const char*>values + at * step))[0]


cdef inline real from_half(uint16_t half) noexcept nogil:
    # IEEE 754 binary16: a sign, 5 bits of exponent and 10 of fraction.
    cdef int exponent = half >> 10 & 31, fraction = half & 1023
    cdef double size = ldexp(fraction | 1024, exponent - 25) if exponent else ldexp(fraction, -24)
    if exponent == 31:
        size = NAN if fraction else INFINITY
    return -size if half >> 15 else size


cdef void convert_native(Element element, const char* values, Py_ssize_t step, Py_ssize_t count,
                         real* target) noexcept nogil:
    cdef Py_ssize_t at
    if element == FLOAT32:
        convert_typed(<const float*>values, step, count, target)
    elif element == FLOAT64:
        convert_typed(<const double*>values, step, count, target)
    elif element == UINT8:
        convert_typed(<const uint8_t*>values, step, count, target)
    elif element == UINT16:
        convert_typed(<const uint16_t*>values, step, count, target)
    elif element == UINT32:
        convert_typed(<const uint32_t*>values, step, count, target)
    elif element == UINT64:
        convert_typed(<const uint64_t*>values, step, count, target)
    elif element == INT8:
        convert_typed(<const int8_t*>values, step, count, target)
    elif element == INT16:
        convert_typed(<const int16_t*>values, step, count, target)
    elif element == INT32:
        convert_typed(<const int32_t*>values, step, count, target)
    elif element == FLOAT16:
        for at in range(count):
            target[at] = from_half((<const uint16_t*>(values + at * step))[0])
    elif element == INT64:
        convert_typed(<const int64_t*>values, step, count, target)


cdef inline void convert(const View* view, const char* values, Py_ssize_t count,
                         real* target) noexcept nogil:
    cdef uint64_t turned = 0
    cdef Py_ssize_t at, byte, last = min(view.item_size, 8) - 1
    if not view.swapped:
        convert_native(view.element, values, view.column_bytes, count, target)
        return
    for at in range(count):
        for byte in range(last + 1):
            (<char*>&turned)[byte] = values[at * view.column_bytes + last - byte]
        convert_native(view.element, <const char*>&turned, 0, 1, target + at)


cdef inline bint holds_reals(const View* view) noexcept nogil:
    return view.element == (FLOAT32 if sizeof(real) == 4 else FLOAT64) and not view.swapped


cdef inline bint is_native(const View* view) noexcept nogil:
    return holds_reals(view) and view.column_bytes == sizeof(real)


cdef inline bint has_native_columns(const View* view) noexcept nogil:
    # As those of a data frame are.
    return holds_reals(view) and view.row_bytes == sizeof(real)


cdef bint line_is_finite(const View* view, const char* values, Py_ssize_t count) noexcept nogil:
    cdef real[PIECE] piece
    cdef Py_ssize_t at
    if is_native(view):
        return all_finite(<const real*>values, count)
    for at from 0 <= at < count by PIECE:
        convert(view, values + at * view.column_bytes, min(PIECE, count - at), piece)
        if not all_finite(piece, min(PIECE, count - at)):
            return False
    return True


cdef inline Span stored_in(const View* view, Span rows) noexcept nogil:
    # The indices were checked, but a callback or another thread can still write to them.
    cdef Py_ssize_t end = min(max(index_at(view, view.indptr, rows.end), 0), view.stored)
    return Span(min(max(index_at(view, view.indptr, rows.begin), 0), end), end)


cdef bint view_is_finite(View view, Span rows) noexcept nogil:
    # Whether the rows are finite in the working precision. Reads them in memory's order.
    cdef Py_ssize_t line, lines = rows.end - rows.begin, count = view.width
    cdef const char* values = view.values + rows.begin * view.row_bytes
    cdef Span stored
    if view.form == LABELS or view.form == EXPANDED or view.element > FLOAT16:
        return True
    if view.form == SPARSE:
        stored = stored_in(&view, rows)
        return line_is_finite(&view, view.values + stored.begin * view.column_bytes,
                              stored.end - stored.begin)
    if llabs(view.column_bytes) > llabs(view.row_bytes):
        lines, count = count, lines
        view.row_bytes, view.column_bytes = view.column_bytes, view.row_bytes
    if view.row_bytes == count * view.column_bytes:
        lines, count = 1, lines * count
    for line in range(lines):
        if not line_is_finite(&view, values + line * view.row_bytes, count):
            return False
    return True

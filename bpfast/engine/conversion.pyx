# A table's values, of any dtype, in the working precision; and whether they are finite there.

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

from bpfast.engine.simd cimport (
    LANES,
    first_lane,
    fma,
    load,
    load_first,
    real,
    splat,
    sum_across,
    vec,
)
from bpfast.engine.source cimport (
    EXPANDED,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    LABELS,
    SPARSE,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Element,
    Table,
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
    else:
        convert_typed(<const int64_t*>values, step, count, target)


cdef inline void convert(const Table* table, const char* values, Py_ssize_t count,
                         real* target) noexcept nogil:
    cdef uint64_t turned = 0
    cdef Py_ssize_t at, byte, last = min(table.item_size, 8) - 1
    if not table.swapped:
        convert_native(table.element, values, table.column_bytes, count, target)
        return
    for at in range(count):
        for byte in range(last + 1):
            (<char*>&turned)[byte] = values[at * table.column_bytes + last - byte]
        convert_native(table.element, <const char*>&turned, 0, 1, target + at)


cdef inline bint is_native(const Table* table) noexcept nogil:
    return (table.element == (FLOAT32 if sizeof(real) == 4 else FLOAT64)
            and table.column_bytes == sizeof(real) and not table.swapped)


cdef bint all_finite(const real* values, Py_ssize_t count) noexcept nogil:
    # Zero times a finite number is zero, and times any other is NaN.
    cdef vec[4] sums
    cdef Py_ssize_t at, whole = count & -(4 * LANES)
    cdef int chain
    for chain in range(4):
        sums[chain] = splat(0)
    for at from 0 <= at < whole by 4 * LANES:
        for chain in range(4):
            sums[chain] = fma(load(values + at + chain * LANES), splat(0), sums[chain])
    for at from whole <= at < count by LANES:
        sums[0] = fma(load_first(values + at, lanes_left(count, at)), splat(0), sums[0])
    return first_lane(sum_across(sums[0] + sums[1] + sums[2] + sums[3])) == 0


cdef bint line_is_finite(const Table* table, const char* values, Py_ssize_t count) noexcept nogil:
    cdef real[1024] piece
    cdef Py_ssize_t at
    if is_native(table):
        return all_finite(<const real*>values, count)
    for at in range(0, count, 1024):
        convert(table, values + at * table.column_bytes, min(1024, count - at), piece)
        if not all_finite(piece, min(1024, count - at)):
            return False
    return True


cdef inline Span stored_in(const Table* table, Span rows) noexcept nogil:
    # The indices were checked, but a callback or another thread can still write to them.
    cdef Py_ssize_t end = min(max(index_at(table, table.indptr, rows.end), 0), table.stored)
    return Span(min(max(index_at(table, table.indptr, rows.begin), 0), end), end)


cdef bint table_is_finite(Table table, Span rows) noexcept nogil:
    # Whether the rows are finite in the working precision. Reads them in memory's order.
    cdef Py_ssize_t line, lines = rows.end - rows.begin, count = table.width
    cdef const char* values = table.values + rows.begin * table.row_bytes
    cdef Span stored
    if table.form in (LABELS, EXPANDED) or table.element not in (FLOAT16, FLOAT32, FLOAT64):
        return True
    if table.form == SPARSE:
        stored = stored_in(&table, rows)
        return line_is_finite(&table, table.values + stored.begin * table.column_bytes,
                              stored.end - stored.begin)
    if llabs(table.column_bytes) > llabs(table.row_bytes):
        lines, count = count, lines
        table.row_bytes, table.column_bytes = table.column_bytes, table.row_bytes
    if table.row_bytes == count * table.column_bytes:
        lines, count = 1, lines * count
    for line in range(lines):
        if not line_is_finite(&table, values + line * table.row_bytes, count):
            return False
    return True

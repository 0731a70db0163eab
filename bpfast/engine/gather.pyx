# From the user's table, in any dtype and layout, to padded rows in the working precision.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from bpfast.engine.simd cimport (
    LANES,
    first_lane,
    fma,
    load,
    load_first,
    prefetch,
    real,
    splat,
    store,
    store_first,
    sum_across,
    vec,
)
from bpfast.engine.source cimport (
    EXPANDED,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    LABELS,
    SPARSE,
    UINT8,
    UINT16,
    Table,
    index_at,
    number,
)

cdef enum:
    # A table below the first size stays in cache. Of a larger one, the second is kept in flight.
    CACHED_BYTES = 1 << 18
    BYTES_AHEAD = 8192


cdef struct Selection:
    # Row r of a block is row order[first + r] of the table, or first + r with no order.
    const Py_ssize_t* order
    Py_ssize_t first
    Py_ssize_t end           # of the whole order


cdef inline Py_ssize_t selected(const Selection* selection, Py_ssize_t row) noexcept nogil:
    row += selection.first
    return row if selection.order == NULL else selection.order[row]


cdef inline void convert_typed(const number* values, Py_ssize_t step, Py_ssize_t count,
                               real* target) noexcept nogil:
    cdef Py_ssize_t at
    if step == sizeof(number):
        for at in range(count):
            target[at] = <real>values[at]
    else:
        for at in range(count):
            target[at] = <real>(<const number*>(<const char*>values + at * step))[0]


cdef void convert(const Table* table, const char* values, Py_ssize_t count,
                  real* target) noexcept nogil:
    cdef Py_ssize_t step = table.column_bytes
    if table.element == FLOAT32:
        convert_typed(<const float*>values, step, count, target)
    elif table.element == FLOAT64:
        convert_typed(<const double*>values, step, count, target)
    elif table.element == UINT8:
        convert_typed(<const uint8_t*>values, step, count, target)
    elif table.element == INT8:
        convert_typed(<const int8_t*>values, step, count, target)
    elif table.element == UINT16:
        convert_typed(<const uint16_t*>values, step, count, target)
    elif table.element == INT16:
        convert_typed(<const int16_t*>values, step, count, target)
    elif table.element == INT32:
        convert_typed(<const int32_t*>values, step, count, target)
    else:
        convert_typed(<const int64_t*>values, step, count, target)


cdef inline bint is_native(const Table* table) noexcept nogil:
    return (table.element == (FLOAT32 if sizeof(real) == 4 else FLOAT64)
            and table.column_bytes == sizeof(real))


cdef void gather_labels(const Table* table, Selection selection, Span rows,
                        Rows target) noexcept nogil:
    cdef real rest = table.smoothing / table.width, peak = 1 - table.smoothing + rest
    cdef Py_ssize_t row, column, row_bytes = table.row_bytes
    cdef const char* values = table.values
    cdef int32_t label
    cdef vec background
    for column from 0 <= column < target.width by LANES:
        background = within(target.width, column, splat(rest), 0)
        for row in range(rows.begin, rows.end):
            store(row_of(&target, row) + column, background)
    for row in range(rows.begin, rows.end):
        label = (<const int32_t*>(values + selected(&selection, row) * row_bytes))[0]
        if 0 <= label < target.width:
            row_of(&target, row)[label] = peak


cdef void gather_sparse(const Table* table, const Selection* selection, Span rows,
                        const Rows* target) noexcept nogil:
    # A dense target, as for sparse multilabel targets, gets the zeros filled in.
    cdef Py_ssize_t row, at, begin, count, place = 0
    cdef real value
    for row in range(rows.end):
        begin = index_at(table, table.indptr, selected(selection, row))
        count = index_at(table, table.indptr, selected(selection, row) + 1) - begin
        if row >= rows.begin and target.extents == NULL:
            memset(row_of(target, row), 0, padded(table.width) * sizeof(real))
            for at in range(begin, begin + count):
                convert(table, table.values + at * table.column_bytes, 1, &value)
                row_of(target, row)[index_at(table, table.indices, at)] += value
        elif row >= rows.begin:
            target.extents[row] = Span(place, place + count)
            convert(table, table.values + begin * table.column_bytes, count, target.data + place)
            for at in range(count):
                target.index[place + at] = <int>index_at(table, table.indices, begin + at)
        place += count


cdef void gather_expanded(const Table* table, Selection selection, Span rows,
                          Rows target) noexcept nogil:
    cdef const int32_t* starts = table.starts
    cdef Py_ssize_t row, at, column, ramps = starts[table.ramped] - table.copied
    cdef const real* knots = <const real*>table.knots
    cdef const real* values
    cdef const real* knot
    cdef real* wide
    cdef vec rise, height = splat(table.ramp_height)
    cdef int count
    for row in range(rows.begin, rows.end):
        if row + 4 < rows.end:
            prefetch(table.values + selected(&selection, row + 4) * table.row_bytes)
        values = <const real*>(table.values + selected(&selection, row) * table.row_bytes)
        wide = row_of(&target, row)
        for column from starts[table.ramped] & -LANES <= column < target.width by LANES:
            store(wide + column, splat(0))
        if table.copied:
            copy_padded(wide, values, table.copied)
        values += table.copied
        for at in range(table.ramped):
            for column from starts[at] <= column < starts[at + 1] by LANES:
                count, knot = lanes_left(starts[at + 1], column), knots + column - table.copied
                rise = (splat(values[at]) - load_first(knot, count)) * load_first(knot + ramps, count)
                store_first(wide + column,
                            clamp(rise, splat(0), height) + load_first(knot + 2 * ramps, count), count)
        for at in range(table.ramped, table.ramped + table.coded):
            if 0 <= values[at] < starts[at + 1] - starts[at]:
                wide[starts[at] + <Py_ssize_t>values[at]] = 1


cdef int check_readable(const Table* table) except -1:
    if table.form == EXPANDED and table.element != (FLOAT32 if sizeof(real) == 4 else FLOAT64):
        raise ValueError("Expanded rows must be in the working precision.")
    return 0


cdef void gather_dense(const Table* table, Selection selection, Span rows,
                       Rows target) noexcept nogil:
    cdef bint native = is_native(table)
    cdef Py_ssize_t row, at, row_bytes = table.row_bytes, length = target.width * table.column_bytes
    cdef const char* values = table.values
    cdef const char* coming
    cdef real* copy
    # Shuffled rows miss the cache, so each is asked for well before it is copied.
    if selection.order == NULL or not 0 < length <= llabs(row_bytes) or (
            table.height * length < CACHED_BYTES):
        length = 0
    length = min(length, BYTES_AHEAD)
    cdef Py_ssize_t ahead = BYTES_AHEAD // (length + 2 * CACHE_LINE) + 1
    for row in range(rows.begin, rows.end):
        if length and selection.first + row + ahead < selection.end:
            coming = values + selected(&selection, row + ahead) * row_bytes
            for at from 0 <= at < length by CACHE_LINE:
                prefetch(coming + at)
            prefetch(coming + length - 1)
        copy = row_of(&target, row)
        if native:
            copy_padded(copy, <const real*>(values + selected(&selection, row) * row_bytes),
                        target.width)
        else:
            store(copy + padded(target.width) - LANES, splat(0))
            convert(table, values + selected(&selection, row) * row_bytes, target.width, copy)


cdef inline void gather(const Table* table, Selection selection, Span rows,
                        Rows target) noexcept nogil:
    if table.form == LABELS:
        gather_labels(table, selection, rows, target)
    elif table.form == SPARSE:
        gather_sparse(table, &selection, rows, &target)
    elif table.form == EXPANDED:
        gather_expanded(table, selection, rows, target)
    else:
        gather_dense(table, selection, rows, target)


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


cdef bint table_is_finite(Table table, Span rows) noexcept nogil:
    # Whether the rows are finite in the working precision. Reads them in memory's order.
    cdef Py_ssize_t line, lines = rows.end - rows.begin, count = table.width
    cdef const char* values = table.values + rows.begin * table.row_bytes
    if table.form in (LABELS, EXPANDED) or (table.element != FLOAT32 and table.element != FLOAT64):
        return True
    if table.form == SPARSE:
        line = index_at(&table, table.indptr, rows.begin)
        return line_is_finite(&table, table.values + line * table.column_bytes,
                              index_at(&table, table.indptr, rows.end) - line)
    if llabs(table.column_bytes) > llabs(table.row_bytes):
        lines, count = count, lines
        table.row_bytes, table.column_bytes = table.column_bytes, table.row_bytes
    if table.row_bytes == count * table.column_bytes:
        lines, count = 1, lines * count
    for line in range(lines):
        if not line_is_finite(&table, values + line * table.row_bytes, count):
            return False
    return True

# From the user's table, in any form, to a block of padded rows.

from libc.stdint cimport int32_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from bpfast.engine.simd cimport (
    LANES,
    load,
    load_first,
    prefetch,
    real,
    splat,
    store,
    store_first,
    vec,
)
from bpfast.engine.source cimport (
    EXPANDED,
    FLOAT32,
    FLOAT64,
    LABELS,
    SPARSE,
    Table,
    index_at,
)

cdef enum:
    # So much of a table is kept on its way from memory.
    BYTES_AHEAD = 8192


cdef struct Selection:
    # Row r of a block is row order[first + r] of the table, or first + r with no order.
    const Py_ssize_t* order
    Py_ssize_t first
    Py_ssize_t end           # of the whole order


cdef inline Py_ssize_t selected(const Selection* selection, Py_ssize_t row) noexcept nogil:
    row += selection.first
    return row if selection.order == NULL else selection.order[row]


cdef void gather_labels(const Table* table, Selection selection, Span rows,
                        Rows target) noexcept nogil:
    cdef real rest = table.smoothing / table.width, peak = 1 - table.smoothing + rest
    cdef Py_ssize_t row, column, row_bytes = table.row_bytes, last = padded(target.width) - LANES
    cdef const char* values = table.values
    cdef int32_t label
    cdef vec end = within(target.width, last, splat(rest), 0)
    for row in range(rows.begin, rows.end):
        for column from 0 <= column < last by LANES:
            store(row_of(&target, row) + column, splat(rest))
        store(row_of(&target, row) + last, end)
        label = (<const int32_t*>(values + selected(&selection, row) * row_bytes))[0]
        if 0 <= label < target.width:
            row_of(&target, row)[label] = peak


cdef inline int column_at(const Table* table, Py_ssize_t at) noexcept nogil:
    return <int>min(<size_t>index_at(table, table.indices, at), <size_t>table.width - 1)


cdef void gather_sparse(const Table* table, const Selection* selection, Span rows,
                        const Rows* target) noexcept nogil:
    # A dense target, as for sparse multilabel targets, gets the zeros filled in.
    cdef Py_ssize_t row, at, count, place = 0
    cdef Span stored
    cdef real value
    for row in range(rows.end):
        stored = stored_in(table, Span(selected(selection, row), selected(selection, row) + 1))
        count = min(stored.end - stored.begin, target.room - place)
        if row >= rows.begin and target.extents == NULL:
            memset(row_of(target, row), 0, padded(table.width) * sizeof(real))
            for at in range(stored.begin, stored.end):
                convert(table, table.values + at * table.column_bytes, 1, &value)
                row_of(target, row)[column_at(table, at)] += value
        elif row >= rows.begin:
            target.extents[row] = Span(place, place + count)
            convert(table, table.values + stored.begin * table.column_bytes, count,
                    target.data + place)
            for at in range(count):
                target.index[place + at] = column_at(table, stored.begin + at)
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
                rise = splat(values[at]) - load_first(knot, count)
                rise = clamp(rise * load_first(knot + ramps, count), splat(0), height)
                store_first(wide + column, rise + load_first(knot + 2 * ramps, count), count)
        for at in range(table.ramped, table.ramped + table.coded):
            if 0 <= values[at] < starts[at + 1] - starts[at]:
                wide[starts[at] + <Py_ssize_t>values[at]] = 1


cdef int check_readable(const Table* table) except -1:
    if table.form == EXPANDED and table.element != (FLOAT32 if sizeof(real) == 4 else FLOAT64):
        raise ValueError("Expanded rows must be in the working precision.")
    return 0


cdef inline const char* row_at(const Table* table, const Selection* selection,
                               Py_ssize_t row) noexcept nogil:
    # A row past the end of the order stands for its last.
    row = min(row, selection.end - 1 - selection.first)
    return table.values + selected(selection, row) * table.row_bytes


cdef inline Py_ssize_t rows_ahead(const Table* table) noexcept nogil:
    # Shuffled rows miss the cache, so each is asked for well before it is copied.
    return BYTES_AHEAD // (table.width * table.item_size + 2 * CACHE_LINE) + 1


cdef void gather_native(Table table, Selection selection, Span rows, Rows target) noexcept nogil:
    cdef Py_ssize_t row, column, last = padded(target.width) - LANES, ahead = rows_ahead(&table)
    cdef const real* values
    cdef const real* coming
    for row in range(rows.begin, rows.end):
        values = <const real*>row_at(&table, &selection, row)
        coming = <const real*>row_at(&table, &selection, row + ahead)
        for column from 0 <= column < last by LANES:
            prefetch(coming + column)
            store(row_of(&target, row) + column, load(values + column))
        prefetch(coming + last)
        prefetch(coming + target.width - 1)
        store(row_of(&target, row) + last, load_first(values + last, <int>(target.width - last)))


cdef void gather_converted(const Table* table, Selection selection, Span rows,
                           Rows target) noexcept nogil:
    cdef Py_ssize_t row, at, length = target.width * table.column_bytes, ahead = rows_ahead(table)
    cdef const char* coming
    length = min(length, BYTES_AHEAD) if 0 < length <= llabs(table.row_bytes) else 1
    for row in range(rows.begin, rows.end):
        coming = row_at(table, &selection, row + ahead)
        for at from 0 <= at < length by CACHE_LINE:
            prefetch(coming + at)
        prefetch(coming + length - 1)
        store(row_of(&target, row) + padded(target.width) - LANES, splat(0))
        convert(table, row_at(table, &selection, row), target.width, row_of(&target, row))


cdef inline void gather(const Table* table, Selection selection, Span rows,
                        Rows target) noexcept nogil:
    if table.form == LABELS:
        gather_labels(table, selection, rows, target)
    elif table.form == SPARSE:
        gather_sparse(table, &selection, rows, &target)
    elif table.form == EXPANDED:
        gather_expanded(table, selection, rows, target)
    elif is_native(table):
        gather_native(table[0], selection, rows, target)
    else:
        gather_converted(table, selection, rows, target)

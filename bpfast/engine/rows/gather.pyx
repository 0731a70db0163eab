# From the user's rows, in any form, to a block of padded rows.
#
# Needs: platform/sizes, platform/elementary, matmul/layout, matmul/packing, rows/conversion

from libc.stdint cimport int32_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from bpfast.engine.platform.simd cimport (
    LANES,
    load,
    load_first,
    lowest_bit,
    nonzero_lanes,
    prefetch,
    real,
    splat,
    store,
    store_first,
    vec,
    word,
)
from bpfast.engine.rows.source cimport EXPANDED, LABELS, SPARSE, View, index_at


cdef struct Selection:
    # Row r of a block is row order[first + r] of the source, or first + r with no order.
    const Py_ssize_t* order
    Py_ssize_t first
    Py_ssize_t end           # of the whole order


cdef inline Py_ssize_t selected(const Selection* selection, Py_ssize_t row) noexcept nogil:
    row += selection.first
    return row if selection.order == NULL else selection.order[row]


cdef inline const char* row_at(const View* view, const Selection* selection,
                               Py_ssize_t row) noexcept nogil:
    # A row past the end of the order stands for its last.
    row = min(row, selection.end - 1 - selection.first)
    return view.values + selected(selection, row) * view.row_bytes


cdef inline bint is_cached(const View* view) noexcept nogil:
    return view.height * llabs(view.row_bytes) <= FETCHED_BYTES


cdef void gather_labels(View view, Selection selection, Span rows, Rows target) noexcept nogil:
    cdef Py_ssize_t row, column, last = padded(target.width) - LANES
    cdef Py_ssize_t ahead = BYTES_AHEAD // (2 * CACHE_LINE)
    for row in range(rows.begin, rows.end):
        if not is_cached(&view):
            prefetch(row_at(&view, &selection, row + ahead))
        for column from 0 <= column < last by LANES:
            store(row_of(&target, row) + column, splat(0))
        store(row_of(&target, row) + last, splat(0))
        column = (<const int32_t*>row_at(&view, &selection, row))[0]
        if 0 <= column < target.width:
            row_of(&target, row)[column] = 1


cdef inline int column_at(const View* view, Py_ssize_t at) noexcept nogil:
    return <int>min(<size_t>index_at(view, view.indices, at), <size_t>view.width - 1)


cdef void gather_sparse(const View* view, const Selection* selection, Span rows,
                        const Rows* target) noexcept nogil:
    # A dense target, as for sparse multilabel targets, gets the zeros filled in.
    cdef Py_ssize_t row, at, count, place = 0
    cdef Span stored
    cdef real value
    for row in range(rows.end):
        stored = stored_in(view, Span(selected(selection, row), selected(selection, row) + 1))
        count = min(stored.end - stored.begin, target.room - place)
        if row >= rows.begin and target.extents == NULL:
            memset(row_of(target, row), 0, padded(view.width) * sizeof(real))
            for at in range(stored.begin, stored.end):
                convert(view, view.values + at * view.column_bytes, 1, &value)
                row_of(target, row)[column_at(view, at)] += value
        elif row >= rows.begin:
            target.extents[row] = Span(place, place + count)
            convert(view, view.values + stored.begin * view.column_bytes, count,
                    target.data + place)
            for at in range(count):
                target.index[place + at] = column_at(view, stored.begin + at)
        place += count


cdef inline Py_ssize_t coded_column(const View* view, const real* values,
                                    Py_ssize_t at) noexcept nogil:
    # Where a row's code has its 1, or -1 for nowhere.
    cdef real code = values[view.copied + at]
    if 0 <= code < view.starts[at + 1] - view.starts[at]:
        return view.starts[at] + <Py_ssize_t>code
    return -1


cdef void gather_expanded(const View* view, Selection selection, Span rows,
                          Rows target) noexcept nogil:
    cdef const int32_t* starts = view.starts
    cdef Py_ssize_t row, at, column, ramps = starts[view.ramped] - view.copied
    cdef const real* knots = <const real*>view.knots
    cdef const real* values
    cdef const real* knot
    cdef real* wide
    cdef vec rise, height = splat(view.ramp_height)
    cdef int count
    for row in range(rows.begin, rows.end):
        prefetch(row_at(view, &selection, row + 4))
        values = <const real*>(view.values + selected(&selection, row) * view.row_bytes)
        wide = row_of(&target, row)
        for column from starts[view.ramped] & -LANES <= column < target.width by LANES:
            store(wide + column, splat(0))
        if view.copied:
            copy_padded(wide, values, view.copied)
        for at in range(view.ramped):
            for column from starts[at] <= column < starts[at + 1] by LANES:
                count, knot = lanes_left(starts[at + 1], column), knots + column - view.copied
                rise = splat(values[view.copied + at]) - load_first(knot, count)
                rise = clamp(rise * load_first(knot + ramps, count), splat(0), height)
                store_first(wide + column, rise + load_first(knot + 2 * ramps, count), count)
        for at in range(view.ramped, view.ramped + view.coded):
            column = coded_column(view, values, at)
            if column >= 0:
                wide[column] = 1


cdef int check_readable(const View* view) except -1:
    if view.form == EXPANDED and not holds_reals(view):
        raise ValueError("Expanded rows must be in the working precision.")
    return 0


cdef inline Py_ssize_t rows_ahead(const View* view) noexcept nogil:
    # Shuffled rows miss the cache, so each is asked for well before it is copied.
    return BYTES_AHEAD // (view.width * view.item_size + 2 * CACHE_LINE) + 1


cdef void gather_native(View view, Selection selection, Span rows, Rows target) noexcept nogil:
    cdef Py_ssize_t row, column, last = padded(target.width) - LANES, ahead = rows_ahead(&view)
    cdef const real* values
    cdef const real* coming
    for row in range(rows.begin, rows.end):
        values = <const real*>row_at(&view, &selection, row)
        if is_cached(&view):
            copy_padded(row_of(&target, row), values, target.width)
            continue
        coming = <const real*>row_at(&view, &selection, row + ahead)
        for column from 0 <= column < last by LANES:
            prefetch(coming + column)
            store(row_of(&target, row) + column, load(values + column))
        prefetch(coming + last)
        prefetch(coming + target.width - 1)
        store(row_of(&target, row) + last, load_first(values + last, <int>(target.width - last)))


cdef void gather_converted(const View* view, Selection selection, Span rows,
                           Rows target) noexcept nogil:
    cdef Py_ssize_t row, at, length = target.width * view.column_bytes, ahead = rows_ahead(view)
    cdef const char* coming
    length = min(length, BYTES_AHEAD) if 0 < length <= llabs(view.row_bytes) else 1
    for row in range(rows.begin, rows.end):
        coming = row_at(view, &selection, row + ahead)
        for at from 0 <= at < length by CACHE_LINE:
            prefetch(coming + at)
        prefetch(coming + length - 1)
        store(row_of(&target, row) + padded(target.width) - LANES, splat(0))
        convert(view, row_at(view, &selection, row), target.width, row_of(&target, row))


cdef inline void gather(const View* view, Selection selection, Span rows,
                        Rows target) noexcept nogil:
    if view.form == LABELS:
        gather_labels(view[0], selection, rows, target)
    elif view.form == SPARSE:
        gather_sparse(view, &selection, rows, &target)
    elif view.form == EXPANDED:
        gather_expanded(view, selection, rows, target)
    elif is_native(view):
        gather_native(view[0], selection, rows, target)
    elif selection.order == NULL and has_native_columns(view):
        transpose(<const real*>view.values + selection.first + rows.begin,
                  view.column_bytes // <Py_ssize_t>sizeof(real), target.width,
                  rows.end - rows.begin, row_of(&target, rows.begin), target.stride, True)
    else:
        gather_converted(view, selection, rows, target)


cdef inline Py_ssize_t append_level(const Rows* levels, Py_ssize_t place, Py_ssize_t column,
                                    real value) noexcept nogil:
    levels.data[place], levels.index[place] = value, <int>column
    return place + 1


cdef void gather_levels(View view, Selection selection, Span rows, Rows leading,
                        Rows levels) noexcept nogil:
    # The leading columns to dense rows, and the rest to sparse ones. Each row is gathered whole
    # where its levels will lie, so those need the room of whole rows. Codes are never widened.
    cdef Py_ssize_t row, column, at, first, codes = 0, place = rows.begin * stride_for(view.width)
    cdef const real* values
    cdef word live
    if view.form == EXPANDED and view.starts[view.ramped] >= leading.width:
        codes, view.coded, view.width = view.coded, 0, view.starts[view.ramped]
    for row in range(rows.begin, rows.end):
        first, values = place, levels.data + place
        gather(&view, Selection(selection.order, selection.first + row, selection.end), Span(0, 1),
               rows_at(levels.data + first, 1, view.width))
        copy_padded(row_of(&leading, row), values, leading.width)
        for column from leading.width <= column < view.width by LANES:
            live = nonzero_lanes(load_first(values + column, lanes_left(view.width, column)))
            while live:
                at, live = column + lowest_bit(live), live & (live - 1)
                place = append_level(&levels, place, at - leading.width, values[at])
        for at in range(view.ramped, view.ramped + codes):
            column = coded_column(&view, <const real*>row_at(&view, &selection, row), at)
            if column >= 0:
                place = append_level(&levels, place, column - leading.width, 1)
        levels.extents[row] = Span(first, place)

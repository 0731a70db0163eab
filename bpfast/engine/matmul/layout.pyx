# How rows and weights lie in memory.
#
# Needs: platform/sizes, platform/arena

from bpfast.engine.platform.simd cimport (
    LANES,
    lane_numbers,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
    vec,
    where_greater,
)


cdef struct Span:
    Py_ssize_t begin
    Py_ssize_t end


cdef struct Patch:
    Span rows
    Span columns


cdef struct Rows:
    # Dense: row r starts at data + r * stride, and zeros pad it to whole vectors.
    # Sparse, where `extents` is set: row r is data[extents[r]], in columns index[extents[r]].
    real* data
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t stride
    Span* extents
    int* index
    Py_ssize_t room          # for so many values


cdef struct Panels:
    # Columns in groups of PANEL. Each group is contiguous and padded to whole vectors, so
    # that a tile streams through it. Where `plain` is set, this is instead a user's array.
    real* data
    Py_ssize_t height
    Py_ssize_t width
    bint plain


cdef struct Weights:
    # A parameter's values. A vector is one padded row.
    Panels panels            # (fan_in, fan_out), or the reverse where `transposed`
    bint transposed


cdef inline Py_ssize_t padded(Py_ssize_t width) noexcept nogil:
    return (width + LANES - 1) & -LANES


cdef inline int lanes_left(Py_ssize_t width, Py_ssize_t column) noexcept nogil:
    return <int>min(width - column, LANES)


cdef inline vec within(Py_ssize_t width, Py_ssize_t column, vec v, real padding) noexcept nogil:
    # v, with `padding` in the lanes that lie past the row's end.
    return where_greater(splat(width - column), lane_numbers(), v, splat(padding))


cdef inline real* row_of(const Rows* rows, Py_ssize_t row) noexcept nogil:
    return rows.data + row * rows.stride


cdef inline Py_ssize_t panel_width(const Panels* matrix, Py_ssize_t column) noexcept nogil:
    return min(PANEL, padded(matrix.width) - column)


cdef inline Py_ssize_t panel_stride(const Panels* matrix, Py_ssize_t column) noexcept nogil:
    return matrix.width if matrix.plain else panel_width(matrix, column)


cdef inline real* panel_at(const Panels* matrix, Py_ssize_t column) noexcept nogil:
    return matrix.data + (column if matrix.plain else column * matrix.height)


cdef inline void copy_padded(real* target, const real* values, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t column, last = (width - 1) & -LANES
    for column from 0 <= column < last by LANES:
        store(target + column, load(values + column))
    store(target + last, load_first(values + last, <int>(width - last)))


cdef inline void copy_unpadded(real* target, const real* values, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t column, whole = width & -LANES
    for column from 0 <= column < whole by LANES:
        store(target + column, load(values + column))
    if whole < width:
        store_first(target + whole, load(values + whole), width - whole)


cdef inline void add_to(real* target, const real* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at
    for at from 0 <= at < count by LANES:
        store(target + at, load(target + at) + load(values + at))


cdef inline bint is_narrow(Py_ssize_t fan_in, Py_ssize_t fan_out) noexcept nogil:
    # Such weights are kept transposed, so that their vectors are not mostly padding.
    cdef Py_ssize_t saved = fan_in * padded(fan_out) - fan_out * padded(fan_in)
    return saved >= 16 * LANES and 4 * saved >= fan_in * padded(fan_out)


cdef inline Span part_of(Py_ssize_t count, Py_ssize_t unit, Py_ssize_t part,
                         Py_ssize_t parts) noexcept nogil:
    # One of `parts` near-equal pieces of range(count), cut at multiples of `unit`.
    if parts == 1:
        return Span(0, count)
    cdef Py_ssize_t units = (count + unit - 1) // unit
    return Span(min(count, (units * part + parts - 1) // parts * unit),
                min(count, (units * (part + 1) + parts - 1) // parts * unit))


cdef inline Py_ssize_t stride_for(Py_ssize_t width) noexcept nogil:
    # Long rows take an odd number of cache lines, so that a column spreads over all sets.
    cdef Py_ssize_t line = CACHE_LINE // sizeof(real), stride = padded(width)
    return (round_up(stride, line) // line | 1) * line if stride >= 8 * line else stride


cdef inline Rows rows_at(real* data, Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    return Rows(data, height, width, stride_for(width), NULL, NULL, 0)


cdef Rows take_rows(Arena* arena, Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    return rows_at(take_reals(arena, height * stride_for(width)), height, width)


cdef Rows take_sparse_rows(Arena* arena, Py_ssize_t height, Py_ssize_t width,
                           Py_ssize_t stored) noexcept nogil:
    cdef Rows rows = Rows(take_reals(arena, stored), height, width, 0, NULL, NULL, stored)
    rows.extents = <Span*>take(arena, height, sizeof(Span))
    rows.index = <int*>take(arena, stored, sizeof(int))
    return rows

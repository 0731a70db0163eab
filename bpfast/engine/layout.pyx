# How rows, weights and layers lie in memory, and how their work is divided.

from libc.stdint cimport uintptr_t
from libc.string cimport memset

from bpfast.engine.simd cimport LANES, REGISTERS, load, load_first, real, store

cdef enum:
    CACHE_LINE = 64
    # An array of up to this size stays in the second cache from one step to the next.
    CACHED_BYTES = 600000
    # Vectors across a tile of several rows: as many as leave it six rows of registers.
    TILE_VECTORS = REGISTERS // 8
    # Vectors across a tile of one row: enough sums in flight to hide an fma's latency.
    ROW_VECTORS = 8
    PANEL = ROW_VECTORS * LANES
    # Below this many rows, copying weights to a better layout costs more than it saves.
    FEW_ROWS = 4
    # Rows of a panel that are updated at once, while their gradient is in the first cache.
    CHUNK = 12
    # Skipping zeros takes a band of chunks instead, to reuse what it brings to that cache.
    BAND = 20 * CHUNK

cdef bint poisons = False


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
    # Columns in groups of `panel`. Each group is contiguous and padded to whole vectors, so
    # that a tile streams through it. Where `plain` is set, this is instead a user's array.
    real* data
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t panel
    bint plain


cdef struct Layer:
    # A layer's input is the layer before it in memory. The first holds only `y`: the rows of X.
    int activation
    Panels weights           # (fan_in, fan_out), or the reverse where `transposed`
    bint transposed
    real* biases
    real* penalty            # the sparsity term's part of each unit's error signal, or NULL
    Rows y
    Rows delta


cdef struct Arena:
    # Hands out pieces of one allocation. With no memory yet, it only counts.
    char* memory
    size_t used


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    return (count + unit - 1) // unit * unit


cdef inline Py_ssize_t padded(Py_ssize_t width) noexcept nogil:
    return (width + LANES - 1) & -LANES


cdef inline int lanes_left(Py_ssize_t width, Py_ssize_t column) noexcept nogil:
    return <int>min(width - column, LANES)


cdef inline real* row_of(const Rows* rows, Py_ssize_t row) noexcept nogil:
    return rows.data + row * rows.stride


cdef inline Py_ssize_t panel_width(const Panels* matrix, Py_ssize_t column) noexcept nogil:
    return min(matrix.panel, padded(matrix.width) - column)


cdef inline Py_ssize_t panel_stride(const Panels* matrix, Py_ssize_t column) noexcept nogil:
    return matrix.width if matrix.plain else panel_width(matrix, column)


cdef inline real* panel_at(const Panels* matrix, Py_ssize_t column) noexcept nogil:
    return matrix.data + (column if matrix.plain else column * matrix.height)


cdef inline void copy_padded(real* target, const real* values, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t column, last = (width - 1) & -LANES
    for column from 0 <= column < last by LANES:
        store(target + column, load(values + column))
    store(target + last, load_first(values + last, <int>(width - last)))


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


cdef void* take(Arena* arena, size_t count, size_t item_size) noexcept nogil:
    # The spare line keeps arrays of a round size from sharing their cache sets.
    cdef void* piece = arena.memory + arena.used if arena.memory != NULL else NULL
    arena.used += round_up(count * item_size, CACHE_LINE) + CACHE_LINE
    return piece


cdef void* take_zeros(Arena* arena, size_t count, size_t item_size) noexcept nogil:
    cdef void* piece = take(arena, count, item_size)
    return memset(piece, 0, count * item_size) if piece != NULL else NULL


cdef Arena arena_in(char* memory, size_t size) noexcept nogil:
    # `memory` has a cache line more than the size, to be aligned within.
    if poisons:
        memset(memory, 0xff, size + CACHE_LINE)
    return Arena(memory + (-<uintptr_t>memory & (CACHE_LINE - 1)), 0)


cdef inline real* take_reals(Arena* arena, size_t count) noexcept nogil:
    return <real*>take(arena, count, sizeof(real))


cdef Rows take_rows(Arena* arena, Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    # Long rows take an odd number of cache lines, so that a column spreads over all sets.
    cdef Py_ssize_t line = CACHE_LINE // sizeof(real), stride = padded(width)
    if stride >= 8 * line:
        stride = (round_up(stride, line) // line | 1) * line
    return Rows(take_reals(arena, height * stride), height, width, stride, NULL, NULL, 0)


cdef Rows take_sparse_rows(Arena* arena, Py_ssize_t height, Py_ssize_t width,
                           Py_ssize_t stored) noexcept nogil:
    cdef Rows rows = Rows(take_reals(arena, stored), height, width, 0, NULL, NULL, stored)
    rows.extents = <Span*>take(arena, height, sizeof(Span))
    rows.index = <int*>take(arena, stored, sizeof(int))
    return rows

# What is done to a product's operands before the tile meets them: a note of where A is not zero,
# and, in bfloat16, rounding into pairs.

from bpfast.engine.simd cimport (
    LANES,
    PAIRS,
    WORD_BITS,
    count_bits,
    load,
    nonzero_lanes,
    pair_across,
    pair_down,
    push_nonzero,
    real,
    splat,
    store,
    vec,
    word,
)

cdef enum:
    # Rows of B in a block. With as many columns of A, it has to fit the second cache.
    DEPTH = 512
    # Skipping zeros has a price, which is paid back if a tile keeps at most this many terms of
    # every 16, and a term is at least so many vectors wide.
    MOST_LIVE = 12
    LEAST_SKIPPED_VECTORS = 4
    LEAST_SKIPPED_DEPTH = 48
    # Rounding into pairs is paid back by a product of at least this size each way.
    LEAST_PAIRED = 32

cdef bint skips_zeros = True


cdef struct Scratch:
    # A thread's own.
    real* panel              # a packed panel of B; between products, a row's or a chunk's values
    real* descents
    real* pairs              # a block of A in bfloat16
    word* live               # a bit for each element of a block of A


cdef Scratch take_scratch(Arena* arena, Py_ssize_t rows, Py_ssize_t widest) noexcept nogil:
    # For products of up to `rows` rows, on layers of up to `widest` units.
    cdef Py_ssize_t depth = min(DEPTH, round_up(widest, WORD_BITS))
    cdef Scratch scratch
    rows = round_up(rows, WORD_BITS)
    scratch.panel = take_reals(arena, max(depth, rows) * TILE_VECTORS * LANES)
    scratch.descents = take_reals(arena, CHUNK * ROW_VECTORS * LANES)
    scratch.pairs = take_reals(arena, PAIRS * rows * (depth // 2 + LANES))
    scratch.live = <word*>take(arena, rows * depth // WORD_BITS, sizeof(word))
    return scratch


cdef inline bint is_paired(Py_ssize_t rows, Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    return PAIRS and min(rows, depth, columns) >= LEAST_PAIRED


cdef bint has_zeros_to_skip(const Rows* x, Span rows, Span columns, int down, int across,
                            Py_ssize_t other_width) noexcept nogil:
    # Guesses from a few rows whether enough boxes of `down` by `across` values are all zero.
    # A wrong guess costs time and changes no result.
    cdef Py_ssize_t row, column, boxes = 0, live = 0, end = min(rows.begin + TILE_ROWS, rows.end)
    cdef word lanes, spread
    cdef int shift
    if not skips_zeros or other_width <= (LEAST_SKIPPED_VECTORS - 1) * LANES:
        return False
    across = min(across, LANES)
    for column from columns.begin <= column < columns.end by 3 * LANES:
        spread = 0
        for row in range(rows.begin, end):
            lanes = nonzero_lanes(load(row_of(x, row) + column))
            for shift in range(across):
                spread |= lanes >> shift
            if down == 1 or row == end - 1:
                live += count_bits(spread & ((1 << (LANES - across + 1)) - 1))
                boxes += min(LANES - across + 1, columns.end - column)
                spread = 0
    return 16 * live <= MOST_LIVE * boxes


cdef void mark_rows(const real* a, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t depth,
                    word* live) noexcept nogil:
    # Bit k of live[w, r] says that a[r, w * WORD_BITS + k] is not zero.
    cdef Py_ssize_t row, k, column, end
    cdef word marks
    for row in range(rows):
        for k from 0 <= k < depth by WORD_BITS:
            marks, end = 0, min(WORD_BITS, depth - k)
            for column from 0 <= column < end by LANES:
                marks |= nonzero_lanes(load(a + row * stride + k + column)) << column
            # An infinity leaves NaN in the padding, whose marks would point past the end of B.
            live[k // WORD_BITS * rows + row] = marks & (~<word>0 >> (WORD_BITS - end))


cdef void mark_columns(const real* a, Py_ssize_t stride, Py_ssize_t depth, Py_ssize_t columns,
                       word* live) noexcept nogil:
    # Bit k of live[w, c] says that a[w * WORD_BITS + k, c] is not zero. Its rows are padded.
    cdef Py_ssize_t row, k, column
    cdef vec marks
    for k from 0 <= k < depth by WORD_BITS:
        for column from 0 <= column < columns by LANES:
            marks = splat(0)
            for row in range(min(k + WORD_BITS, depth) - 1, k - 1, -1):
                marks = push_nonzero(marks, load(a + row * stride + column))
            store(<real*>live + k // WORD_BITS * padded(columns) + column, marks)


cdef void pair_rows(const real* x, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t width,
                    real* target, Py_ssize_t target_stride) noexcept nogil:
    # Each lane of target[r] holds x[2 r] and x[2 r + 1] in bfloat16. The target may be x.
    cdef Py_ssize_t row, column
    for row in range(0, rows, 2):
        for column from 0 <= column < width by LANES:
            store(target + column, pair_down(
                load(x + column), load(x + stride + column) if row + 1 < rows else splat(0)))
        x += 2 * stride
        target += target_stride


cdef void pair_columns(const real* x, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t width,
                       real* target, Py_ssize_t target_stride) noexcept nogil:
    # target[:, c] holds x[:, 2 c] and x[:, 2 c + 1] in bfloat16.
    cdef Py_ssize_t _, column
    for _ in range(rows):
        for column from 0 <= column < width by 2 * LANES:
            store(target + column // 2, pair_across(
                load(x + column), load(x + column + LANES) if column + LANES < width else splat(0)))
        x += stride
        target += target_stride

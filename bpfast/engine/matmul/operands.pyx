# What is done to a product's operands before the tile meets them: a note of where A is not zero,
# and, in bfloat16, rounding into pairs.
#
# Needs: platform/sizes, platform/arena, matmul/layout, matmul/tile

from libc.stdint cimport uint64_t

from bpfast.engine.platform.simd cimport (
    LANES,
    PAIRS,
    WORD_BITS,
    count_bits,
    load,
    load_first,
    lowest_bit,
    nonzero_lanes,
    pair_across,
    pair_down,
    push_nonzero,
    real,
    splat,
    store,
    vec,
    zip_high,
    zip_low,
)

cdef bint skips_zeros = True


cdef struct Product:
    # c = finish(start + a @ b), or a @ b.T where `transposed`
    const Rows* a
    const Panels* b
    bint transposed
    const real* start        # or NULL for zeros. It may be c itself
    Py_ssize_t start_stride  # 0 starts every row alike
    const Rows* c
    int finish
    const real* gate


cdef struct Scratch:
    # A thread's own.
    real* panel              # a packed panel of B; between products, a row's or a chunk's values
    real* descents           # a band of the descent,
    real* stack              # and its sums over some of the shards
    real* sums               # a panel of C, unfinished
    real* pairs              # a block of A in bfloat16
    uint64_t* live           # a bit for each element of a block of A
    real* check              # a vector that turns NaN once a value is found not to be finite
    bint rounds              # whether products may round to bfloat16
    int thread


cdef void take_scratch(Scratch* scratch, Arena* arena, Py_ssize_t rows, Py_ssize_t widest,
                       Py_ssize_t shards, int thread) noexcept nogil:
    # For products of up to `rows` rows in so many shards, on layers of up to `widest` units.
    cdef Py_ssize_t depth = min(DEPTH, round_up(widest, MARKS))
    cdef Py_ssize_t width = min(padded(widest), PANEL), band = min(depth, BAND) * width
    rows = round_up(rows, MARKS)
    scratch.panel = take_reals(arena, max(depth, rows) * width)
    scratch.descents = take_reals(arena, band)
    scratch.stack = take_reals(arena, band * lowest_bit(shards))
    scratch.sums = take_reals(arena, rows * width * (widest > MARKS))
    scratch.pairs = take_reals(arena, PAIRS * rows * (depth // 2 + LANES))
    scratch.live = <uint64_t*>take(arena, (rows // MARKS + shards) * depth, sizeof(uint64_t))
    scratch.check = take_zero_reals(arena, LANES)
    scratch.rounds, scratch.thread = True, thread


cdef inline bint is_paired(const Scratch* scratch, Py_ssize_t rows, Py_ssize_t depth,
                           Py_ssize_t columns) noexcept nogil:
    return PAIRS and scratch.rounds and min(rows, depth, columns) >= LEAST_PAIRED


cdef bint has_zeros_to_skip(const Strip* s, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t columns,
                            Py_ssize_t other_width) noexcept nogil:
    # Guesses from a sample. A wrong guess costs time and changes no result.
    cdef Py_ssize_t vectors = padded(other_width) // LANES, row, column = 0, seen = 0, live = 0
    if not skips_zeros or vectors < LEAST_SKIPPED_VECTORS:
        return False
    for row in range(SAMPLED_VECTORS):
        live += count_bits(nonzero_lanes(
            load_first(s.a + row * rows // SAMPLED_VECTORS * stride + column,
                       lanes_left(columns, column))))
        seen += lanes_left(columns, column)
        column += (columns // (SAMPLED_VECTORS * LANES) + 1) * LANES
        column = column if column < columns else 0
    if rows < FEW_ROWS:
        return 100 * live <= MOST_LIVE_ALONE_PERCENT * seen
    # A tile of one row takes as long over a few vectors as over all that it can hold.
    return (100 * live * round_up(vectors, ROW_VECTORS)
            <= (MOST_LIVE_PAIRS_PERCENT if s.paired else MOST_LIVE_PERCENT) * seen * vectors)


cdef inline Py_ssize_t words_for(Py_ssize_t terms) noexcept nogil:
    return (terms + MARKS - 1) // MARKS


cdef inline uint64_t marks_of(const real* a, Py_ssize_t count) noexcept nogil:
    cdef uint64_t marks = 0
    cdef Py_ssize_t column, whole = count & -LANES
    for column from 0 <= column < whole by LANES:
        marks |= <uint64_t>nonzero_lanes(load(a + column)) << column
    if whole < count:
        marks |= <uint64_t>nonzero_lanes(load_first(a + whole, <int>(count - whole))) << whole
    return marks


cdef void mark_rows(const real* a, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t depth,
                    uint64_t* live) noexcept nogil:
    # Bit k of live[w, r] says that a[r, w * MARKS + k] is not zero.
    cdef Py_ssize_t row, w, whole = depth // MARKS
    for row in range(rows):
        for w in range(whole):
            live[w * rows + row] = marks_of(a + row * stride + w * MARKS, MARKS)
        if depth % MARKS:
            live[whole * rows + row] = marks_of(a + row * stride + whole * MARKS, depth % MARKS)


cdef inline vec marks_down(const real* a, Py_ssize_t stride, Py_ssize_t first,
                           Py_ssize_t depth) noexcept nogil:
    cdef vec marks = splat(0)
    cdef Py_ssize_t row
    for row in range(min(first + WORD_BITS, depth) - 1, first - 1, -1):
        marks = push_nonzero(marks, load(a + row * stride))
    return marks


cdef void mark_columns(const real* a, Py_ssize_t stride, Py_ssize_t depth, Py_ssize_t columns,
                       uint64_t* live) noexcept nogil:
    # Bit k of live[w, c] says that a[w * MARKS + k, c] is not zero. Its rows are padded.
    cdef Py_ssize_t k, column
    cdef vec low, high
    for k from 0 <= k < depth by MARKS:
        for column from 0 <= column < columns by LANES:
            low = marks_down(a + column, stride, k, depth)
            if WORD_BITS == MARKS:
                store(<real*>live, low)
            else:
                high = marks_down(a + column, stride, k + WORD_BITS, depth)
                store(<real*>live, zip_low(low, high))
                store(<real*>live + LANES, zip_high(low, high))
            live += LANES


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

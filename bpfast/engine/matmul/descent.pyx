# The descent, which is minus the gradient: x.T @ delta, summed pairwise over shards of the rows.
#
# Needs: platform/sizes, matmul/layout, matmul/tile, matmul/operands

from libc.stdint cimport uint64_t

from bpfast.engine.platform.simd cimport LANES, load, real, splat, store, vec


cdef struct Factors:
    # A matrix's descent is left.T @ right, and a vector's is the sum of right's rows.
    bint is_matrix
    const Rows* left         # where sparse, it comes transposed
    const Rows* right


cdef struct Shards:
    # Shard i is the rows from edges[i * step] to the next shard's. The count is a power of two.
    const Py_ssize_t* edges
    Py_ssize_t step
    Py_ssize_t count


cdef void sum_rows(const real* x, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t width,
                   real* target) noexcept nogil:
    # target = x.sum(axis=0), in four chains to hide the latency.
    cdef Py_ssize_t row, column, whole = rows & -4
    cdef vec[4] sums
    cdef int chain
    for column from 0 <= column < width by LANES:
        for chain in range(4):
            sums[chain] = splat(0)
        for row in range(0, whole, 4):
            for chain in range(4):
                sums[chain] += load(x + (row + chain) * stride + column)
        for row in range(whole, rows):
            sums[0] += load(x + row * stride + column)
        store(target + column, (sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline Py_ssize_t rows_in(Shards shards, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    return shards.edges[end * shards.step] - shards.edges[first * shards.step]


cdef inline Py_ssize_t terms_of(const Strip* s, Shards shards, Py_ssize_t shard) noexcept nogil:
    return (rows_in(shards, shard, shard + 1) + s.paired) >> s.paired


cdef inline bint is_sparse(const Factors* f) noexcept nogil:
    return f.is_matrix and f.left.extents != NULL


cdef inline void take_left(Strip* s, const Factors* f, Shards shards, Span units,
                           const Scratch* scratch) noexcept nogil:
    # A = left[the shards' rows, units].T
    cdef const Rows* x = f.left
    cdef Py_ssize_t count = units.end - units.begin, stride = padded(count) | LANES, shard, depth
    cdef const real* a
    cdef uint64_t* live
    s.a, s.a_row, s.a_step, s.extents, s.index = NULL, 1, 0, NULL, NULL
    s.live, s.live_stride, s.paired = NULL, padded(count), False
    s.start, s.start_stride, s.gate, s.ahead = ZEROS, 0, NULL, Prefetch(NULL, NULL, NULL)
    s.depth = rows_in(shards, 0, shards.count)
    if not f.is_matrix:
        return
    if x.extents != NULL:
        s.a, s.a_row, s.extents, s.index = x.data, 0, x.extents + units.begin, x.index
        return
    s.a, s.a_step = row_of(x, shards.edges[0]) + units.begin, x.stride
    s.paired = is_paired(scratch, x.width, x.height, f.right.width)
    if s.paired:
        pair_rows(s.a, s.a_step, s.depth, count, scratch.pairs, stride)
        s.a, s.a_step, s.depth = scratch.pairs, stride, (s.depth + 1) // 2
    if (s.depth >= LEAST_MARKED_ROWS * shards.count
            and has_zeros_to_skip(s, s.a_step, s.depth, count, f.right.width)):
        s.live, live, a = scratch.live, scratch.live, s.a
        for shard in range(shards.count):
            depth = terms_of(s, shards, shard)
            mark_columns(a, s.a_step, depth, count, live)
            a, live = a + depth * s.a_step, live + words_for(depth) * s.live_stride


cdef inline void take_right(Strip* s, const Factors* f, Shards shards, Py_ssize_t column,
                            const Scratch* scratch) noexcept nogil:
    # B = right[the shards' rows, one panel]
    cdef Py_ssize_t row
    s.b, s.b_stride = row_of(f.right, shards.edges[0]) + column, f.right.stride
    s.width = s.c_stride = min(PANEL, padded(f.right.width) - column)
    if s.paired:
        pair_rows(s.b, s.b_stride, rows_in(shards, 0, shards.count), s.width,
                  scratch.panel, s.width)
        s.b, s.b_stride = scratch.panel, s.width
    elif s.live != NULL and s.b_stride * sizeof(real) >= FAR_ROWS and f.left.width >= BAND:
        for row in range(rows_in(shards, 0, shards.count)):
            copy_unpadded(scratch.panel + row * s.width, s.b + row * s.b_stride, s.width)
        s.b, s.b_stride = scratch.panel, s.width


cdef inline Py_ssize_t band_of(const Strip* s) noexcept nogil:
    # The rows of the descent to work out at once: whole chunks that stay in the first cache,
    # unless that cache is needed for one word's rows of B after another.
    return BAND if s.live != NULL and s.depth > MARKS else CHUNK * (PANEL // <int>s.width)


cdef inline void shard_descent(Strip* s, bint is_matrix, Py_ssize_t units, Py_ssize_t terms,
                               real* target, real* spare) noexcept nogil:
    # target = x.T @ delta, or delta.sum(axis=0), over the next shard's rows. Given `spare` room,
    # this is added to the target instead.
    s.depth, s.c, s.sums, s.finish = terms, target, spare, STORE if spare == NULL else ADD
    if is_matrix:
        multiply_strip(s, Span(0, units))
        s.a += terms * s.a_step
    else:
        sum_rows(s.b, s.b_stride, terms, s.width, target if spare == NULL else spare)
        if spare != NULL:
            add_to(target, spare, s.width)
    s.b += terms * s.b_stride
    if s.live != NULL:
        s.live += words_for(terms) * s.live_stride


cdef void pairwise_descent(Strip* s, bint is_matrix, Py_ssize_t units, const Shards* shards,
                           Py_ssize_t first, Py_ssize_t count, real* target,
                           real* stack) noexcept nogil:
    # The descent of the first half of `count` shards, plus that of the second half.
    cdef Py_ssize_t shard, half = count // 2, size = units * s.width
    if count <= 2:
        for shard in range(count):
            shard_descent(s, is_matrix, units, terms_of(s, shards[0], first + shard), target,
                          stack if shard else NULL)
        return
    pairwise_descent(s, is_matrix, units, shards, first, half, target, stack)
    pairwise_descent(s, is_matrix, units, shards, first + half, half, stack, stack + size)
    add_to(target, stack, size)


cdef inline void descent(Strip* s, bint is_matrix, Shards shards, Span units, real* target,
                         real* stack) noexcept nogil:
    # Some rows of one panel of the descent. They count from the first that take_left took.
    cdef const real* a = s.a
    cdef const real* b = s.b
    cdef const Span* extents = s.extents
    cdef const uint64_t* live = s.live
    cdef Py_ssize_t depth = s.depth
    if is_matrix:
        s.a += units.begin * s.a_row
    if s.extents != NULL:
        s.extents += units.begin
    if s.live != NULL:
        s.live += units.begin
    pairwise_descent(s, is_matrix, units.end - units.begin, &shards, 0, shards.count, target, stack)
    s.a, s.b, s.extents, s.live, s.depth = a, b, extents, live, depth

# The weight gradient, and its sums over shards and blocks. `descent` is minus the gradient.

from bpfast.engine.simd cimport LANES, load, real, splat, store, vec


cdef struct Parameter:
    # A layer's weights or biases. The descent is left.T @ right, or the sum of right's rows.
    Panels values
    const Rows* left
    const Rows* right
    Py_ssize_t size
    real* moments[2]         # the solver's state, laid out like the values, as are the next four
    real* earlier            # the descent of the batch's earlier blocks,
    real* carry              # and what rounding took from that sum
    real* drift              # added to each step's descent, or NULL
    real* partials           # the descent of each shard, or NULL to sum over all rows at once
    double* penalties        # one for each chunk, so that no sum depends on the threads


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


cdef inline Strip take_left(const Parameter* p, Span rows, Span units,
                            const Scratch* scratch) noexcept nogil:
    # A = left[rows, units].T. A sparse left comes transposed already.
    cdef const Rows* x = p.left
    cdef Py_ssize_t count = units.end - units.begin, stride = padded(count) | LANES
    cdef Strip s
    s.depth, s.extents, s.live, s.paired = rows.end - rows.begin, NULL, NULL, False
    s.a, s.a_row, s.a_step, s.index, s.live_stride = NULL, 1, 0, NULL, padded(count)
    s.start, s.start_stride, s.finish = ZEROS, 0, STORE
    if x == NULL:
        return s
    if x.extents != NULL:
        s.a, s.a_row, s.extents, s.index = x.data, 0, x.extents + units.begin, x.index
        return s
    s.a, s.a_step = row_of(x, rows.begin) + units.begin, x.stride
    if scratch == NULL:
        return s
    s.paired = is_paired(x.width, s.depth, p.values.width)
    if s.paired:
        pair_rows(s.a, s.a_step, s.depth, count, scratch.pairs, stride)
        s.a, s.a_step, s.depth = scratch.pairs, stride, (s.depth + 1) // 2
    if s.depth >= FEW_ROWS and has_zeros_to_skip(s.a, s.a_step, s.depth, count, p.values.width):
        mark_columns(s.a, s.a_step, s.depth, count, scratch.live)
        s.live = scratch.live
    return s


cdef inline void take_right(Strip* s, const Parameter* p, Span rows, Py_ssize_t column,
                            const Scratch* scratch) noexcept nogil:
    # B = right[rows, one panel]
    s.b, s.b_stride = row_of(p.right, rows.begin) + column, p.right.stride
    s.width = s.c_stride = panel_width(&p.values, column)
    if s.paired:
        pair_rows(s.b, s.b_stride, rows.end - rows.begin, s.width, scratch.panel, s.width)
        s.b, s.b_stride = scratch.panel, s.width


cdef inline void descent(Strip s, Span units, real* target) noexcept nogil:
    # x.T @ delta, for some of A's rows. With no x, as for biases, the sum of delta's rows.
    if s.a == NULL:
        sum_rows(s.b, s.b_stride, s.depth, s.width, target)
        return
    s.a, s.c = s.a + units.begin * s.a_row, target
    if s.extents != NULL:
        s.extents += units.begin
    if s.live != NULL:
        s.live += units.begin
    multiply_strip(&s, Span(0, units.end - units.begin))


cdef void shard_descent(const Parameter* p, Py_ssize_t shard, Span rows) noexcept nogil:
    cdef Span units = Span(0, p.values.height)
    cdef Strip s = take_left(p, rows, units, NULL)
    cdef Py_ssize_t column
    for column from 0 <= column < p.values.width by p.values.panel:
        take_right(&s, p, rows, column, NULL)
        descent(s, units, p.partials + shard * p.size + column * p.values.height)


cdef inline void add_shards(const Parameter* p, Py_ssize_t shards, Span part,
                            real* target) noexcept nogil:
    cdef Py_ssize_t at, shard
    cdef vec total
    for at from part.begin <= at < part.end by LANES:
        total = load(p.partials + at)
        for shard in range(1, shards):
            total += load(p.partials + shard * p.size + at)
        store(target + at - part.begin, total)


cdef void add_blocks(const Parameter* p, bint closes, Span part, real* descents) noexcept nogil:
    # Kahan's sum over a batch's blocks. The last block takes the total, and leaves zeros.
    cdef Py_ssize_t at
    cdef vec before, addend, after
    cdef real* earlier = p.earlier + part.begin
    cdef real* carry = p.carry + part.begin
    for at from 0 <= at < part.end - part.begin by LANES:
        before, addend = load(earlier + at), load(descents + at) + load(carry + at)
        after = before + addend
        store(descents + at, after)
        store(earlier + at, splat(0) if closes else after)
        store(carry + at, splat(0) if closes else addend - (after - before))


cdef inline Py_ssize_t chunks_of(const Parameter* p) noexcept nogil:
    return (p.values.height + CHUNK - 1) // CHUNK


cdef inline Py_ssize_t penalty_count(const Parameter* p) noexcept nogil:
    return chunks_of(p) * ((p.values.width + p.values.panel - 1) // p.values.panel)

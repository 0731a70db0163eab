# The weight gradient, and its sums over shards and blocks. `descent` is minus the gradient.

from libc.stdint cimport uint64_t

from bpfast.engine.simd cimport LANES, load, real, splat, store, vec

cdef enum:
    # Rows of a weight matrix in a cache block: whole bands, and no more than DEPTH.
    BLOCK_UNITS = 2 * BAND
    # In a shard of fewer rows, a tile of one row has too few terms to pay for its start.
    LEAST_MARKED_ROWS = 16
    # Rows so many bytes apart take a page each, and a word of them too many page addresses.
    FAR_ROWS = 3072


cdef struct Parameter:
    # A layer's weights or biases. The descent is left.T @ right, or the sum of right's rows.
    Panels values
    const Rows* left
    const Rows* right
    Py_ssize_t size
    Py_ssize_t shards        # the most whose descents are summed pairwise. With several,
    Py_ssize_t place         # the values start here in a replica
    real* moments[2]         # the solver's state, laid out like the values, as are the next three
    real* earlier            # the descent of the batch's earlier blocks,
    real* carry              # and what rounding took from that sum
    real* drift              # added to each step's descent, or NULL
    double* penalties        # one for each chunk, so that no sum depends on the threads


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


cdef inline void add_to(real* target, const real* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at
    for at from 0 <= at < count by LANES:
        store(target + at, load(target + at) + load(values + at))


cdef inline Py_ssize_t rows_in(Shards shards, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    return shards.edges[end * shards.step] - shards.edges[first * shards.step]


cdef inline Py_ssize_t terms_of(const Strip* s, Shards shards, Py_ssize_t shard) noexcept nogil:
    return (rows_in(shards, shard, shard + 1) + s.paired) >> s.paired


cdef inline Strip take_left(const Parameter* p, Shards shards, Span units,
                            const Scratch* scratch) noexcept nogil:
    # A = left[the shards' rows, units].T. A sparse left comes transposed already.
    cdef const Rows* x = p.left
    cdef Py_ssize_t count = units.end - units.begin, stride = padded(count) | LANES, shard, depth
    cdef const real* a
    cdef uint64_t* live
    cdef Strip s = Strip(
        a=NULL, a_row=1, a_step=0, extents=NULL, index=NULL, live=NULL, live_stride=padded(count),
        paired=False, depth=rows_in(shards, 0, shards.count), b=NULL, b_stride=0, width=0,
        start=&ZEROS[0], start_stride=0, c=NULL, c_stride=0, sums=NULL,
        wanted=Wanted(NULL, NULL, NULL), finish=STORE, gate=NULL)
    if x == NULL:
        return s
    if x.extents != NULL:
        s.a, s.a_row, s.extents, s.index = x.data, 0, x.extents + units.begin, x.index
        return s
    s.a, s.a_step = row_of(x, shards.edges[0]) + units.begin, x.stride
    s.paired = is_paired(x.width, x.height, p.values.width)
    if s.paired:
        pair_rows(s.a, s.a_step, s.depth, count, scratch.pairs, stride)
        s.a, s.a_step, s.depth = scratch.pairs, stride, (s.depth + 1) // 2
    if (s.depth >= LEAST_MARKED_ROWS * shards.count
            and has_zeros_to_skip(&s, s.a_step, s.depth, count, p.values.width)):
        s.live, live, a = scratch.live, scratch.live, s.a
        for shard in range(shards.count):
            depth = terms_of(&s, shards, shard)
            mark_columns(a, s.a_step, depth, count, live)
            a, live = a + depth * s.a_step, live + words_for(depth) * s.live_stride
    return s


cdef inline void take_right(Strip* s, const Parameter* p, Shards shards, Py_ssize_t column,
                            const Scratch* scratch) noexcept nogil:
    # B = right[the shards' rows, one panel]
    cdef Py_ssize_t row
    s.b, s.b_stride = row_of(p.right, shards.edges[0]) + column, p.right.stride
    s.width = s.c_stride = panel_width(&p.values, column)
    if s.paired:
        pair_rows(s.b, s.b_stride, rows_in(shards, 0, shards.count), s.width,
                  scratch.panel, s.width)
        s.b, s.b_stride = scratch.panel, s.width
    elif s.live != NULL and s.b_stride * sizeof(real) >= FAR_ROWS and p.values.height >= BAND:
        for row in range(rows_in(shards, 0, shards.count)):
            copy_unpadded(scratch.panel + row * s.width, s.b + row * s.b_stride, s.width)
        s.b, s.b_stride = scratch.panel, s.width


cdef inline Py_ssize_t band_of(const Strip* s) noexcept nogil:
    # The rows of the descent to work out at once: whole chunks that stay in the first cache,
    # unless that cache is needed for one word's rows of B after another.
    return BAND if s.live != NULL and s.depth > MARKS else CHUNK * (PANEL // <int>s.width)


cdef inline void descent(Strip s, Shards shards, Span units, real* target,
                         real* stack) noexcept nogil:
    # x.T @ delta, for some of A's rows. With no x, as for biases, the sum of delta's rows.
    # Like the bits of a counter, two sums over equally many shards carry into one.
    cdef Py_ssize_t shard, carries, size = (units.end - units.begin) * s.width
    cdef real* vacant = target
    cdef real* below
    if s.a != NULL:
        s.a += units.begin * s.a_row
    if s.extents != NULL:
        s.extents += units.begin
    if s.live != NULL:
        s.live += units.begin
    for shard in range(shards.count):
        s.depth, s.c, s.sums, s.finish = terms_of(&s, shards, shard), vacant, NULL, STORE
        carries = shard
        if s.a == NULL:
            sum_rows(s.b, s.b_stride, s.depth, s.width, s.c)
        else:
            if carries & 1:
                s.c, s.sums, s.finish = target if vacant == stack else vacant - size, vacant, ADD
                carries >>= 1
            multiply_strip(&s, Span(0, units.end - units.begin))
            s.a += s.depth * s.a_step
        s.b += s.depth * s.b_stride
        if s.live != NULL:
            s.live += words_for(s.depth) * s.live_stride
        while carries & 1:
            below = target if s.c == stack else s.c - size
            add_to(below, s.c, size)
            s.c, carries = below, carries >> 1
        vacant = stack if s.c == target else s.c + size


cdef void store_descent(const Parameter* p, Shards shards, real* target,
                        const Scratch* scratch) noexcept nogil:
    # The whole descent over these shards, laid out like the values.
    cdef Py_ssize_t first, unit, column, band, height = p.values.height
    cdef Span units
    cdef Strip s
    for first from 0 <= first < height by BLOCK_UNITS:
        units = Span(first, min(first + BLOCK_UNITS, height))
        s = take_left(p, shards, units, scratch)
        for column from 0 <= column < p.values.width by p.values.panel:
            take_right(&s, p, shards, column, scratch)
            band = band_of(&s) if shards.count > 1 else BLOCK_UNITS
            for unit from first <= unit < units.end by band:
                descent(s, shards, Span(unit - first, min(unit + band, units.end) - first),
                        target + column * height + unit * s.width, scratch.stack)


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


cdef inline Span chunk_at(const Parameter* p, Py_ssize_t unit, Py_ssize_t end, Py_ssize_t column,
                          Py_ssize_t width) noexcept nogil:
    return Span(column * p.values.height + unit * width, column * p.values.height + end * width)


cdef inline double* penalty_at(const Parameter* p, Py_ssize_t unit,
                               Py_ssize_t column) noexcept nogil:
    return p.penalties + column // PANEL * chunks_of(p) + unit // CHUNK


cdef inline Py_ssize_t penalty_count(const Parameter* p) noexcept nogil:
    return chunks_of(p) * ((p.values.width + p.values.panel - 1) // p.values.panel)

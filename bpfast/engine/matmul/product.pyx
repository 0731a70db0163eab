# Rows times a weight matrix or its transpose: cache blocking and packing around the tile.
#
# Needs: platform/sizes, platform/stopwatch, matmul/layout, matmul/tile, matmul/packing,
#     matmul/operands, matmul/dots

from bpfast.engine.platform.simd cimport LANES, load, real, splat, store, vec


cdef inline Py_ssize_t column_unit(bint packs) noexcept nogil:
    # The columns of B that are taken at once. A patch must be cut at multiples of this.
    return TILE_VECTORS * LANES if packs else PANEL


cdef inline void take_a(Strip* s, const Product* p, Span rows, Span terms,
                        const Scratch* scratch) noexcept nogil:
    cdef const Rows* a = p.a
    cdef Py_ssize_t height = rows.end - rows.begin, stride
    s.a, s.a_row, s.a_step = row_of(a, rows.begin) + terms.begin, a.stride, 1
    s.depth, s.extents, s.index, s.live = terms.end - terms.begin, NULL, a.index, NULL
    if a.extents != NULL:
        s.extents = a.extents + rows.begin
        return
    if s.paired:
        stride = padded((s.depth + 1) // 2) | LANES
        pair_columns(s.a, s.a_row, height, s.depth, scratch.pairs, stride)
        s.a, s.a_row, s.depth = scratch.pairs, stride, (s.depth + 1) // 2
    if (s.depth >= LEAST_SKIPPED_DEPTH and not (p.b.plain and height < LEAST_CHECKED_ROWS)
            and has_zeros_to_skip(s, s.a_row, height, s.depth, p.c.width)):
        mark_rows(s.a, s.a_row, height, s.depth, scratch.live)
        s.live, s.live_stride = scratch.live, height


cdef inline void take_b(Strip* s, const Product* p, Patch patch, bint packs,
                        const Scratch* scratch) noexcept nogil:
    cdef Py_ssize_t width = patch.columns.end - patch.columns.begin
    s.width = s.b_stride = padded(width)
    s.b = scratch.panel
    if p.transposed:
        pack_transposed(p.b, patch, scratch.panel)
    elif packs:
        store(scratch.check, load(scratch.check) + pack(p.b, patch, scratch.panel))
    else:
        if p.b.plain:
            s.width, s.b_stride = width, p.b.width
        s.b = panel_at(p.b, patch.columns.begin) + patch.rows.begin * s.b_stride
    if s.paired:
        pair_rows(s.b, s.width, patch.rows.end - patch.rows.begin, s.width, scratch.panel, s.width)
        s.b = scratch.panel


cdef void multiply_watched(Strip* s, Py_ssize_t rows, real* check) noexcept nogil:
    # A weight that is not finite shows in the sums of every row that reads it, until a ReLU
    # swallows it. A dense row reads them all, so one tile's rows tell as much as all do.
    cdef Py_ssize_t row, column, watched = rows if s.extents != NULL else min(rows, TILE_ROWS)
    cdef int finish = s.finish
    cdef vec v, total = load(check)
    s.finish = STORE
    multiply_strip(s, Span(0, watched))
    s.finish = finish
    for row in range(watched):
        for column from 0 <= column < s.width by LANES:
            v = load(s.c + row * s.c_stride + column)
            total += v * splat(0)
            store(s.c + row * s.c_stride + column, finished(finish, v, s.c))
    store(check, total)
    if watched < rows:
        multiply_strip(s, Span(watched, rows))


cdef void multiply(const Product* p, Patch patch, const Scratch* scratch) noexcept nogil:
    # The ways that round differently are chosen by the operands' shapes, never by the patch.
    cdef bint sparse = p.a.extents != NULL
    if patch.rows.begin >= patch.rows.end or patch.columns.begin >= patch.columns.end:
        return
    if p.transposed and 2 * p.c.width <= LANES:
        multiply_few_columns(p, patch.rows)
        return
    if p.transposed and has_few_rows(p.a):
        multiply_few_rows(p, patch)
        return

    cdef Py_ssize_t height = patch.rows.end - patch.rows.begin
    cdef Py_ssize_t panel, depth = p.a.width if sparse else DEPTH
    cdef Py_ssize_t k, column, corner
    cdef Span terms, columns
    cdef bint packs
    cdef Strip s
    s.paired = not sparse and is_paired(scratch, p.a.height, p.a.width, p.c.width)
    s.c_stride, s.sums, s.ahead = p.c.stride, scratch.sums, Prefetch(NULL, NULL, NULL)
    if not (p.transposed or s.paired or (p.b.plain and height >= LEAST_CHECKED_ROWS)):
        # Each block writes C, which other cores may share. Few rows need fewer blocks.
        depth = max(depth, SMALL_BLOCK // p.a.height // MARKS * MARKS)
    for k from 0 <= k < p.a.width by depth:
        terms = Span(k, min(k + depth, p.a.width))
        phase = enter(PACKING, scratch.thread)
        take_a(&s, p, patch.rows, terms, scratch)
        packs = p.transposed or (p.b.plain and not sparse and (
            s.paired or s.live != NULL or height >= LEAST_PACKED_ROWS))
        panel = column_unit(packs and s.live == NULL)
        s.finish = p.finish if terms.end == p.a.width else STORE
        for column from patch.columns.begin <= column < patch.columns.end by panel:
            columns = Span(column, min(column + panel, patch.columns.end))
            enter(PACKING, scratch.thread)
            take_b(&s, p, Patch(terms, columns), packs, scratch)
            enter(phase, scratch.thread)
            corner = patch.rows.begin * s.c_stride + column
            s.c, s.gate = p.c.data + corner, p.gate + corner if p.finish == GATE else NULL
            if k > 0:
                s.start, s.start_stride = s.c, s.c_stride
            elif p.start != NULL:
                s.start = p.start + patch.rows.begin * p.start_stride + column
                s.start_stride = p.start_stride
            else:
                s.start, s.start_stride = ZEROS, 0
            if p.b.plain and not packs:
                multiply_watched(&s, height, scratch.check)
            else:
                multiply_strip(&s, Span(0, height))

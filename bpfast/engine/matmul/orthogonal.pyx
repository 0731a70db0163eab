# The Newton-Schulz iteration, which brings a matrix's singular values near to 1.
#
# With Y the matrix or its transpose, whichever is tall, a step is Y = Y @ (a + b G + c G @ G),
# where G = Y.T @ Y. Completing the square makes that three products:
#
#     K = Y.T @ Y + b / 2c        H = c K.T @ K + (a - b^2 / 4c)        Y = Y @ H
#
# Each is made in bands of ORTHOGONAL_BAND rows, which any thread may take. K and H are symmetric,
# so a band works out only what lies from the diagonal on, and mirrors it. Where the target has
# bfloat16, each result is kept in the pairs that the next product reads.
#
# Needs: platform/sizes, platform/arena, matmul/layout, matmul/tile, matmul/packing, matmul/operands

from bpfast.engine.platform.simd cimport LANES, PAIRS, load, real, splat, store

# PyTorch's a, b and c.
cdef double QUINTIC_A = 3.4445, QUINTIC_B = -4.775, QUINTIC_C = 2.0315


cdef struct Orthogonal:
    Panels matrix            # replaced by the result
    Py_ssize_t height        # of Y
    Py_ssize_t width
    bint paired
    Rows y                   # where paired, these three have two rows in one,
    Rows k
    Rows h
    Rows y_across            # and this has two columns in one


cdef Orthogonal take_orthogonal(Arena* arena, Panels matrix) noexcept nogil:
    cdef Orthogonal o
    o.height, o.width = max(matrix.height, matrix.width), min(matrix.height, matrix.width)
    o.matrix, o.paired = matrix, PAIRS and o.width >= LEAST_PAIRED
    o.y = take_rows(arena, (o.height + o.paired) >> o.paired, o.width)
    o.k = take_rows(arena, (o.width + o.paired) >> o.paired, o.width)
    o.h = take_rows(arena, o.k.height, o.width)
    o.y_across = take_rows(arena, o.height, o.k.height) if o.paired else o.y
    return o


cdef inline Py_ssize_t band_room(const Orthogonal* o) noexcept nogil:
    # The reals that each function here needs as `room`: a band, and its mirror image.
    return 2 * ORTHOGONAL_BAND * o.y.stride


cdef void put_block(const Orthogonal* o, const real* block, Py_ssize_t stride, Patch place,
                    const Rows* target) noexcept nogil:
    cdef Py_ssize_t row, rows = place.rows.end - place.rows.begin
    cdef Py_ssize_t width = padded(place.columns.end - place.columns.begin)
    cdef real* corner = row_of(target, place.rows.begin >> o.paired) + place.columns.begin
    if o.paired:
        pair_rows(block, stride, rows, width, corner, target.stride)
    else:
        for row in range(rows):
            copy_unpadded(corner + row * target.stride, block + row * stride, width)


cdef void put_y(const Orthogonal* o, const real* band, Span rows) noexcept nogil:
    put_block(o, band, o.y.stride, Patch(rows, Span(0, o.width)), &o.y)
    if o.paired:
        pair_columns(band, o.y.stride, rows.end - rows.begin, o.width,
                     row_of(&o.y_across, rows.begin), o.y_across.stride)


cdef void multiply_band(const Orthogonal* o, const real* a, Py_ssize_t a_row, Py_ssize_t a_step,
                        const Rows* b, Py_ssize_t first, Py_ssize_t rows,
                        real* band) noexcept nogil:
    # band = A @ b[:, first:]
    cdef Py_ssize_t column
    cdef Strip s
    s.a, s.a_row, s.a_step, s.extents, s.live, s.paired = a, a_row, a_step, NULL, NULL, o.paired
    s.depth, s.b_stride, s.start, s.start_stride = b.height, b.stride, ZEROS, 0
    s.c_stride, s.finish, s.gate, s.ahead = o.y.stride, STORE, NULL, Prefetch(NULL, NULL, NULL)
    for column from first <= column < o.width by PANEL:
        s.b, s.c = b.data + column, band + column - first
        s.width = min(PANEL, padded(o.width) - column)
        multiply_strip(&s, Span(0, rows))


cdef void scale_band(const Orthogonal* o, real* band, Py_ssize_t rows, Py_ssize_t width,
                     real factor) noexcept nogil:
    cdef Py_ssize_t _, column, stride = o.y.stride
    for _ in range(rows):
        for column from 0 <= column < width by LANES:
            store(band + column, splat(factor) * load(band + column))
        band += stride


cdef void gram_band(const Orthogonal* o, const Rows* x, real factor, real diagonal, Span rows,
                    const Rows* target, real* room) noexcept nogil:
    # target = factor * x.T @ x + diagonal, in these rows and these columns.
    cdef Py_ssize_t row, count = rows.end - rows.begin, stride = o.y.stride
    cdef real* mirror = room + ORTHOGONAL_BAND * stride
    multiply_band(o, x.data + rows.begin, 1, x.stride, x, rows.begin, count, room)
    if factor != 1:
        scale_band(o, room, count, o.width - rows.begin, factor)
    for row in range(count):
        room[row * stride + row] += diagonal
    put_block(o, room, stride, Patch(rows, Span(rows.begin, o.width)), target)
    if rows.end < o.width:
        transpose(room + count, stride, count, o.width - rows.end, mirror, count, True)
        put_block(o, mirror, count, Patch(Span(rows.end, o.width), rows), target)


cdef void exchange_band(const Orthogonal* o, real* band, Span rows, bint inwards) noexcept nogil:
    # Copies these rows of Y from the matrix, or to it.
    cdef const Panels* matrix = &o.matrix
    cdef Py_ssize_t at, row, column, stride, width
    cdef real* there
    cdef real* here
    if matrix.height == o.height:
        for column from 0 <= column < o.width by PANEL:
            width = panel_width(matrix, column)
            for row in range(rows.begin, rows.end):
                there = panel_at(matrix, column) + row * width
                here = band + (row - rows.begin) * o.y.stride + column
                copy_unpadded(here if inwards else there, there if inwards else here, width)
        return
    for at from rows.begin <= at < rows.end by LANES:
        column = at // PANEL * PANEL
        stride, width = panel_width(matrix, column), lanes_left(rows.end, at)
        there, here = panel_at(matrix, column) + at - column, band + (at - rows.begin) * o.y.stride
        if inwards:
            transpose(there, stride, o.width, width, here, o.y.stride, True)
        else:
            transpose(here, o.y.stride, width, o.width, there, stride, True)


cdef void start_band(const Orthogonal* o, real factor, Span rows, real* room) noexcept nogil:
    # Y = factor * the matrix, which must leave no singular value above 1.
    exchange_band(o, room, rows, True)
    scale_band(o, room, rows.end - rows.begin, o.width, factor)
    put_y(o, room, rows)


cdef void k_band(const Orthogonal* o, Span rows, real* room) noexcept nogil:
    gram_band(o, &o.y, 1, QUINTIC_B / (2 * QUINTIC_C), rows, &o.k, room)


cdef void h_band(const Orthogonal* o, Span rows, real* room) noexcept nogil:
    gram_band(o, &o.k, QUINTIC_C, QUINTIC_A - QUINTIC_B * QUINTIC_B / (4 * QUINTIC_C), rows, &o.h,
              room)


cdef void y_band(const Orthogonal* o, bint is_last, Span rows, real* room) noexcept nogil:
    multiply_band(o, row_of(&o.y_across, rows.begin), o.y_across.stride, 1, &o.h, 0,
                  rows.end - rows.begin, room)
    if is_last:
        exchange_band(o, room, rows, False)
    else:
        put_y(o, room, rows)

# A @ B.T by dot products, where there are too few rows or columns to pay for transposing B.
#
# Needs: platform/sizes, matmul/layout, matmul/tile, matmul/packing, matmul/operands

from bpfast.engine.platform.simd cimport (
    LANES,
    fma,
    held,
    load,
    real,
    splat,
    store,
    vec,
    zip_high,
    zip_low,
)


cdef inline void dot_tile(const Product* p, Patch patch, int rows, int columns, vec* target,
                          int row_step, int column_step) noexcept nogil:
    # target[r * row_step + c * column_step] = a[r] * b[c], summed lane by lane, for a constant
    # number of the patch's first rows and columns. Past its end, the last of them repeats.
    cdef vec[DOT_ROWS * DOT_COLUMNS] sums
    cdef vec[DOT_ROWS] x
    cdef const real* a[DOT_ROWS]
    cdef const real* b[2 * DOT_COLUMNS]
    cdef Py_ssize_t k, at, width
    cdef vec w
    cdef int r, c
    for r in range(rows):
        a[r] = row_of(p.a, min(patch.rows.begin + r, patch.rows.end - 1))
        for c in range(columns):
            sums[c * rows + r] = splat(0)
    for k from 0 <= k < p.b.width by PANEL:
        width = panel_width(p.b, k)
        for c in range(columns):
            b[c] = panel_at(p.b, k) + min(patch.columns.begin + c, patch.columns.end - 1) * width
        for at from 0 <= at < width by LANES:
            for r in range(rows):
                x[r] = load(a[r] + k + at)
            for c in range(columns):
                w = held(load(b[c] + at)) if rows > 1 else load(b[c] + at)
                for r in range(rows):
                    sums[c * rows + r] = fma(x[r], w, sums[c * rows + r])
    for c in range(columns):
        for r in range(rows):
            target[r * row_step + c * column_step] = sums[c * rows + r]


cdef inline vec sum_each(const vec* sums) noexcept nogil:
    # Lane i of the result is the sum across sums[i].
    cdef vec[LANES] left
    cdef int i, half = LANES // 2
    for i in range(LANES):
        left[i] = sums[i]
    while half:
        for i in range(half):
            left[i] = zip_low(left[i], left[i + half]) + zip_high(left[i], left[i + half])
        half //= 2
    return left[0]


cdef inline void finish_dots(const Product* p, Py_ssize_t row, Py_ssize_t column,
                             vec total) noexcept nogil:
    cdef Py_ssize_t at = row * p.c.stride + column
    if p.start != NULL:
        total += load(p.start + row * p.start_stride + column)
    total = within(p.c.width, column, total, 0)
    store(p.c.data + at, finished(p.finish, total, p.gate + at if p.finish == GATE else NULL))


cdef inline void dot_rows(const Product* p, Span* left, Py_ssize_t column,
                          int rows) noexcept nogil:
    # One vector of C in each row, for as many tiles of this height as fit in the rows left.
    cdef vec[DOT_ROWS * LANES] sums
    cdef int r, c, columns = min(DOT_COLUMNS * (2 if 2 * rows <= DOT_ROWS else 1), <int>LANES)
    while left.begin + rows <= left.end:
        for c from 0 <= c < LANES by columns:
            dot_tile(p, Patch(left[0], Span(column + c, p.c.width)), rows, columns, &sums[c],
                     LANES, 1)
        for r in range(rows):
            finish_dots(p, left.begin + r, column, sum_each(&sums[r * LANES]))
        left.begin += rows


cdef inline bint has_few_rows(const Rows* a) noexcept nogil:
    # Each dot product ends with a sum across its lanes, which only a long one pays for.
    return a.height < FEW_ROWS or a.height <= min(MOST_DOTTED_ROWS, a.width // LANES)


cdef void multiply_few_rows(const Product* p, Patch patch) noexcept nogil:
    cdef Py_ssize_t column
    cdef Span left
    for column from patch.columns.begin <= column < patch.columns.end by LANES:
        left = patch.rows
        if DOT_ROWS == 4:
            dot_rows(p, &left, column, 4)
            dot_rows(p, &left, column, 3)
        dot_rows(p, &left, column, 2)
        dot_rows(p, &left, column, 1)


cdef void multiply_few_columns(const Product* p, Span rows) noexcept nogil:
    cdef vec[MOST_DOTS] sums
    cdef vec[LANES] square
    cdef Py_ssize_t row
    cdef Patch patch
    cdef vec* target
    cdef int i, count, column, width = <int>p.c.width
    for row from rows.begin <= row < rows.end by LANES:
        count = lanes_left(rows.end, row)
        for i from 0 <= i < count by DOT_ROWS:
            for column from 0 <= column < width by DOT_COLUMNS:
                patch = Patch(Span(row + i, rows.end), Span(column, width))
                target = &sums[column * LANES + i]
                if column + 1 == width:
                    dot_tile(p, patch, DOT_ROWS, 1, target, 1, LANES)
                elif column + 2 == width:
                    dot_tile(p, patch, DOT_ROWS, 2, target, 1, LANES)
                elif column + 3 == width:
                    dot_tile(p, patch, DOT_ROWS, 3, target, 1, LANES)
                else:
                    dot_tile(p, patch, DOT_ROWS, DOT_COLUMNS, target, 1, LANES)
        for column in range(width):
            for i in range(LANES):
                square[i] = sums[column * LANES + i] if i < count else splat(0)
            sums[column] = sum_each(square)
        for i in range(LANES):
            square[i] = sums[i] if i < width else splat(0)
        transpose_square(square)
        for i in range(count):
            finish_dots(p, row + i, 0, square[i])

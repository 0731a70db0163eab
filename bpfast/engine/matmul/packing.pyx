# Copies between layouts: a user's arrays, panels, and their transposes.
#
# Needs: platform/sizes, matmul/layout

from bpfast.engine.platform.simd cimport (
    LANES,
    first_lane,
    fma,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
    sum_across,
    vec,
    zip_high,
    zip_low,
)


cdef inline void transpose_square(vec* rows) noexcept nogil:
    # log2(LANES) perfect shuffles.
    cdef vec[LANES] zipped
    cdef int i, span = 1
    while span < LANES:
        for i in range(LANES // 2):
            zipped[2 * i] = zip_low(rows[i], rows[i + LANES // 2])
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + LANES // 2])
        for i in range(LANES):
            rows[i] = zipped[i]
        span *= 2


cdef inline void transpose_corner(const real* source, Py_ssize_t source_stride, int height,
                                  int width, real* target, Py_ssize_t target_stride,
                                  int written) noexcept nogil:
    # Up to LANES each way. Each row of the target gets `written` lanes.
    cdef vec[LANES] rows
    cdef int i
    for i in range(LANES):
        rows[i] = load_first(source + i * source_stride, width) if i < height else splat(0)
    transpose_square(rows)
    for i in range(LANES):
        if i < width and written == LANES:
            store(target + i * target_stride, rows[i])
        elif i < width:
            store_first(target + i * target_stride, rows[i], written)


cdef void transpose(const real* source, Py_ssize_t source_stride, Py_ssize_t height,
                    Py_ssize_t width, real* target, Py_ssize_t target_stride,
                    bint pad) noexcept nogil:
    # target = source.T        (width, height) from (height, width)
    cdef Py_ssize_t row, column
    cdef int rows, columns
    cdef const real* corner
    cdef real* image
    for row from 0 <= row < height by LANES:
        for column from 0 <= column < width by LANES:
            rows, columns = lanes_left(height, row), lanes_left(width, column)
            corner = source + row * source_stride + column
            image = target + column * target_stride + row
            if rows == LANES and columns == LANES:
                transpose_corner(corner, source_stride, LANES, LANES, image, target_stride, LANES)
            else:
                transpose_corner(corner, source_stride, rows, columns, image, target_stride,
                                 LANES if pad else rows)


cdef inline bint is_clear(vec check) noexcept nogil:
    # A check is a sum of values times zero, which is zero unless one of them is not finite.
    return first_lane(sum_across(check)) == 0


cdef inline vec copy_checked(real* target, const real* values, Py_ssize_t width) noexcept nogil:
    # As copy_padded. Returns a check.
    cdef Py_ssize_t column, last = (width - 1) & -LANES
    cdef vec v = load_first(values + last, <int>(width - last)), check = v * splat(0)
    store(target + last, v)
    for column from 0 <= column < last by LANES:
        v = load(values + column)
        store(target + column, v)
        check = fma(v, splat(0), check)
    return check


cdef vec pack(const Panels* matrix, Patch patch, real* target) noexcept nogil:
    # One padded panel, holding a patch that starts at a panel's edge and stays within it.
    # Returns a check.
    cdef Py_ssize_t row, width = patch.columns.end - patch.columns.begin
    cdef Py_ssize_t stride = panel_stride(matrix, patch.columns.begin)
    cdef const real* source = panel_at(matrix, patch.columns.begin)
    cdef vec check = splat(0)
    for row in range(patch.rows.begin, patch.rows.end):
        check += copy_checked(target, source + row * stride, width)
        target += padded(width)
    return check


cdef void pack_transposed(const Panels* matrix, Patch patch, real* target) noexcept nogil:
    # One padded panel, holding a patch of the transpose whose rows start at a panel's edge.
    cdef Py_ssize_t column, stride, width = patch.columns.end - patch.columns.begin
    for column from patch.rows.begin <= column < patch.rows.end by PANEL:
        stride = panel_stride(matrix, column)
        transpose(panel_at(matrix, column) + patch.columns.begin * stride, stride, width,
                  min(PANEL, patch.rows.end - column), target, padded(width), True)
        target += PANEL * padded(width)


cdef bint all_finite(const real* values, Py_ssize_t count) noexcept nogil:
    cdef vec[4] sums
    cdef Py_ssize_t at, whole = count & -(4 * LANES)
    cdef int chain
    for chain in range(4):
        sums[chain] = splat(0)
    for at from 0 <= at < whole by 4 * LANES:
        for chain in range(4):
            sums[chain] = fma(load(values + at + chain * LANES), splat(0), sums[chain])
    for at from whole <= at < count by LANES:
        sums[0] = fma(load_first(values + at, lanes_left(count, at)), splat(0), sums[0])
    return is_clear(sums[0] + sums[1] + sums[2] + sums[3])


cdef bint import_panels(const Panels* matrix, bint transposed, const real* array) noexcept nogil:
    # From a C-contiguous array, which holds the matrix or its transpose. Returns whether it is
    # finite.
    cdef Panels plain = Panels(<real*>array, matrix.height, matrix.width, True)
    cdef Py_ssize_t column
    cdef Patch patch
    cdef vec check = splat(0)
    # A single row lies in memory as its transpose does.
    transposed = transposed and matrix.height > 1
    if transposed:
        plain.height, plain.width = matrix.width, matrix.height
    for column from 0 <= column < matrix.width by PANEL:
        patch = Patch(Span(0, matrix.height), Span(column, min(column + PANEL, matrix.width)))
        if transposed:
            pack_transposed(&plain, patch, panel_at(matrix, column))
        else:
            check += pack(&plain, patch, panel_at(matrix, column))
    if transposed:
        return all_finite(array, matrix.height * matrix.width)
    return is_clear(check)


cdef void export_panels(const Panels* matrix, bint transposed, real* array) noexcept nogil:
    # The reverse of import_panels.
    cdef Py_ssize_t row, column, width, stride
    cdef const real* panel
    for column from 0 <= column < matrix.width by PANEL:
        panel, stride = panel_at(matrix, column), panel_width(matrix, column)
        width = min(PANEL, matrix.width - column)
        if transposed:
            transpose(panel, stride, matrix.height, width, array + column * matrix.height,
                      matrix.height, False)
        else:
            for row in range(matrix.height):
                copy_unpadded(array + row * matrix.width + column, panel + row * stride, width)


cdef void transpose_sparse(const Rows* x, Span columns, const Rows* target) noexcept nogil:
    # Rows `columns` of x.T, by a counting sort. Other threads may fill other rows meanwhile.
    cdef Py_ssize_t row, at, column, count, place = 0
    cdef Span* extents = target.extents
    for column in range(columns.begin, columns.end):
        extents[column].end = 0
    for row in range(x.height):
        for at in range(x.extents[row].begin, x.extents[row].end):
            if x.index[at] < columns.begin:
                place += 1
            elif x.index[at] < columns.end:
                extents[x.index[at]].end += 1
    for column in range(columns.begin, columns.end):
        count = extents[column].end
        extents[column] = Span(place, place)
        place += count
    for row in range(x.height):
        for at in range(x.extents[row].begin, x.extents[row].end):
            if columns.begin <= x.index[at] < columns.end:
                place = extents[x.index[at]].end
                extents[x.index[at]].end += 1
                target.data[place], target.index[place] = x.data[at], <int>row

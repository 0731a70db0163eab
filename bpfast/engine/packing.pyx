# Copies between layouts: a user's arrays, panels, and their transposes.

from bpfast.engine.simd cimport (
    LANES,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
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


cdef void pack(const Panels* matrix, bint transposed, Patch patch, real* target) noexcept nogil:
    # One padded panel, holding a patch of the matrix or of its transpose. In the matrix, the
    # patch starts at a panel's edge; unless transposed, it stays within that panel.
    cdef Py_ssize_t row, column, stride, width = patch.columns.end - patch.columns.begin
    cdef const real* source
    if transposed:
        for column from patch.rows.begin <= column < patch.rows.end by matrix.panel:
            stride = panel_stride(matrix, column)
            transpose(panel_at(matrix, column) + patch.columns.begin * stride, stride, width,
                      min(matrix.panel, patch.rows.end - column), target, padded(width), True)
            target += matrix.panel * padded(width)
        return
    source = panel_at(matrix, patch.columns.begin)
    stride = panel_stride(matrix, patch.columns.begin)
    for row in range(patch.rows.begin, patch.rows.end):
        copy_padded(target, source + row * stride, width)
        target += padded(width)


cdef void import_panels(const Panels* matrix, bint transposed, const real* array) noexcept nogil:
    # From a C-contiguous array, which holds the matrix or its transpose.
    cdef Panels plain = Panels(<real*>array, matrix.height, matrix.width, matrix.panel, True)
    cdef Py_ssize_t column
    cdef Span columns
    if transposed:
        plain.height, plain.width = matrix.width, matrix.height
    for column from 0 <= column < matrix.width by matrix.panel:
        columns = Span(column, min(column + matrix.panel, matrix.width))
        pack(&plain, transposed, Patch(Span(0, matrix.height), columns), panel_at(matrix, column))


cdef inline void copy_unpadded(real* target, const real* values, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t column, whole = width & -LANES
    for column from 0 <= column < whole by LANES:
        store(target + column, load(values + column))
    if whole < width:
        store_first(target + whole, load(values + whole), width - whole)


cdef void export_panels(const Panels* matrix, bint transposed, real* array) noexcept nogil:
    # The reverse of import_panels.
    cdef Py_ssize_t row, column, width, stride
    cdef const real* panel
    for column from 0 <= column < matrix.width by matrix.panel:
        panel, stride = panel_at(matrix, column), panel_width(matrix, column)
        width = min(matrix.panel, matrix.width - column)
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

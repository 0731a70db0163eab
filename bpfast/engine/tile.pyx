# The one register tile, on which every product runs.

from bpfast.engine.simd cimport (
    LANES,
    fma,
    load,
    load_first,
    real,
    splat,
    store,
    vec,
)

cdef enum:
    TILE_ROWS = 6
    # What a tile does to its sums while they are still in registers.
    STORE = 0
    RECTIFY = 1
    GATE = 2

cdef real[ROW_VECTORS * LANES] ZEROS


cdef struct Strip:
    # One panel of C = finish(start + A B), for any number of rows.
    const real* a            # A[r, k] is a[r * a_row + k * a_step]
    Py_ssize_t a_row
    Py_ssize_t a_step
    const Span* extents      # or A is sparse, as in Rows
    const int* index
    Py_ssize_t depth
    const real* b            # B[k] is at b + k * b_stride
    Py_ssize_t b_stride
    Py_ssize_t width         # the columns of B that may be read
    const real* start        # a stride of 0 starts every row from the same biases
    Py_ssize_t start_stride
    real* c
    Py_ssize_t c_stride
    int finish
    const real* gate         # GATE: the ReLU outputs, laid out like C


cdef inline vec finished(int finish, vec total, const real* gate) noexcept nogil:
    if finish == RECTIFY:
        return activate(RELU, total)
    if finish == GATE:
        return times_slope(RELU, load(gate), total)
    return total


cdef inline void store_tile(const Strip* s, Py_ssize_t row, const vec* sums, int rows,
                            int vectors, int finish) noexcept nogil:
    cdef Py_ssize_t stride = s.c_stride
    cdef real* c = s.c + row * stride
    cdef const real* gate = s.gate + row * stride if finish == GATE else c
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            store(c + v * LANES, finished(finish, sums[r * vectors + v], gate + v * LANES))
        c += stride
        gate += stride


cdef inline void tile(const Strip* s, Py_ssize_t row, int rows, int vectors,
                      bint sparse) noexcept nogil:
    # Contract. `rows`, `vectors` and `sparse` are constants. Each element of C is one chain of
    # fmas, in the order of k, so its bits do not depend on the tile that it falls in. C and
    # `start` hold whole vectors. So does B, except in a tile of one row, which masks its end.
    cdef vec[TILE_ROWS * 4] sums
    cdef vec[ROW_VECTORS] b
    cdef vec scalar
    cdef int r, v, tail = <int>s.width - (vectors - 1) * LANES
    cdef Py_ssize_t k, a_row = s.a_row, a_step = s.a_step, b_stride = s.b_stride
    cdef Span depth = s.extents[row] if sparse else Span(0, s.depth)
    cdef const real* a = s.a + row * a_row
    cdef const real* b_row = s.b
    cdef const real* start = s.start + row * s.start_stride
    for r in range(rows):
        for v in range(vectors):
            sums[r * vectors + v] = load(start + v * LANES)
        start += s.start_stride

    for k in range(depth.begin, depth.end):
        if sparse:
            a, b_row = s.a + k, s.b + s.index[k] * b_stride
        for v in range(vectors):
            if rows == 1 and v == vectors - 1:
                b[v] = load_first(b_row + v * LANES, tail)
            else:
                b[v] = load(b_row + v * LANES)
        for r in range(rows):
            scalar = splat(a[r * a_row])
            for v in range(vectors):
                sums[r * vectors + v] = fma(scalar, b[v], sums[r * vectors + v])
        a += a_step
        b_row += b_stride

    if s.finish == RECTIFY:
        store_tile(s, row, sums, rows, vectors, RECTIFY)
    elif s.finish == GATE:
        store_tile(s, row, sums, rows, vectors, GATE)
    else:
        store_tile(s, row, sums, rows, vectors, STORE)


cdef inline Py_ssize_t tiles(const Strip* s, Py_ssize_t row, Py_ssize_t end, int rows,
                             int vectors, bint sparse) noexcept nogil:
    # As many whole tiles as fit before `end`. Returns the first row left over.
    while row + rows <= end:
        tile(s, row, rows, vectors, sparse)
        row += rows
    return row


cdef inline void cover(const Strip* s, Span rows, int vectors) noexcept nogil:
    cdef Py_ssize_t row = rows.begin
    if s.extents != NULL:
        tiles(s, row, rows.end, 1, vectors, True)
        return
    if vectors <= TILE_VECTORS and s.width == vectors * LANES:
        if vectors == 1:
            row = tiles(s, row, rows.end, 2 * TILE_ROWS, vectors, False)
        row = tiles(s, row, rows.end, TILE_ROWS, vectors, False)
        row = tiles(s, row, rows.end, 4, vectors, False)
        row = tiles(s, row, rows.end, 2, vectors, False)
    tiles(s, row, rows.end, 1, vectors, False)


cdef void multiply_strip(const Strip* s, Span rows) noexcept nogil:
    cdef Py_ssize_t vectors = padded(s.width) // LANES
    if vectors == 1:
        cover(s, rows, 1)
    elif vectors == 2:
        cover(s, rows, 2)
    elif vectors == 3:
        cover(s, rows, 3)
    elif vectors == 4:
        cover(s, rows, 4)
    elif vectors == 5:
        cover(s, rows, 5)
    elif vectors == 6:
        cover(s, rows, 6)
    elif vectors == 7:
        cover(s, rows, 7)
    else:
        cover(s, rows, ROW_VECTORS)

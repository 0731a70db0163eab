# The one register tile, on which every product runs.

from bpfast.engine.simd cimport (
    LANES,
    PAIRS,
    WORD_BITS,
    fma,
    load,
    load_first,
    lowest_bit,
    pair_fma,
    real,
    splat,
    store,
    vec,
    word,
)

cdef enum:
    TILE_ROWS = 6
    # What a tile does to its sums while they are still in registers.
    STORE = 0
    RECTIFY = 1
    GATE = 2
    # Which terms of its sums a tile visits.
    EVERY_TERM = 0
    LIVE_TERMS = 1
    STORED_TERMS = 2

cdef real[ROW_VECTORS * LANES] ZEROS


cdef struct Shape:
    int rows
    int vectors
    int walk
    bint paired


cdef struct Strip:
    # One panel of C = finish(start + A B), for any number of rows.
    const real* a            # A[r, k] is a[r * a_row + k * a_step]
    Py_ssize_t a_row
    Py_ssize_t a_step
    const Span* extents      # or A is sparse, as in Rows
    const int* index
    const word* live         # or, where set, a bit for each element of A that is not zero
    Py_ssize_t live_stride
    bint paired              # each element of A and B is two terms in bfloat16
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


cdef inline void store_tile(const Strip* s, Py_ssize_t row, const vec* sums, Shape shape,
                            int finish) noexcept nogil:
    cdef Py_ssize_t stride = s.c_stride
    cdef real* c = s.c + row * stride
    cdef const real* gate = s.gate + row * stride if finish == GATE else c
    cdef int r, v, vectors = shape.vectors
    for r in range(shape.rows):
        for v in range(vectors):
            store(c + v * LANES, finished(finish, sums[r * vectors + v], gate + v * LANES))
        c += stride
        gate += stride


cdef inline void add_term(vec* sums, const real* a, Py_ssize_t a_row, const real* b_row, int tail,
                          Shape shape) noexcept nogil:
    # sums += A[:, k] B[k, :]
    cdef vec[ROW_VECTORS] b
    cdef vec scalar
    cdef int r, v, at
    for v in range(shape.vectors):
        if shape.rows == 1 and v == shape.vectors - 1:
            b[v] = load_first(b_row + v * LANES, tail)
        else:
            b[v] = load(b_row + v * LANES)
    for r in range(shape.rows):
        scalar = splat(a[r * a_row])
        for v in range(shape.vectors):
            at = r * shape.vectors + v
            sums[at] = (pair_fma(scalar, b[v], sums[at]) if shape.paired
                        else fma(scalar, b[v], sums[at]))


cdef inline void tile(const Strip* s, Py_ssize_t row, Shape shape) noexcept nogil:
    # Contract. `shape` is a constant. Each element of C is one chain of fmas, in the order of k,
    # so its value depends neither on the tile that it falls in nor on the zeros skipped. C and
    # `start` hold whole vectors. So does B, except in a tile of one row, which masks its end.
    cdef vec[TILE_ROWS * 4] sums
    cdef int r, v, tail = <int>s.width - (shape.vectors - 1) * LANES
    cdef Py_ssize_t k, term, a_row = s.a_row, a_step = s.a_step, b_stride = s.b_stride
    cdef const real* a = s.a + row * a_row
    cdef const real* b = s.b
    cdef const real* start = s.start + row * s.start_stride
    cdef word live
    for r in range(shape.rows):
        for v in range(shape.vectors):
            sums[r * shape.vectors + v] = load(start + v * LANES)
        start += s.start_stride

    if shape.walk == EVERY_TERM:
        for k in range(s.depth):
            add_term(sums, a + k * a_step, a_row, b + k * b_stride, tail, shape)
    elif shape.walk == STORED_TERMS:
        for k in range(s.extents[row].begin, s.extents[row].end):
            add_term(sums, s.a + k, 0, b + s.index[k] * b_stride, tail, shape)
    else:
        for k in range((s.depth + WORD_BITS - 1) // WORD_BITS):
            live = 0
            for r in range(shape.rows):
                live |= s.live[k * s.live_stride + row + r]
            while live:
                term = lowest_bit(live)
                live &= live - 1
                add_term(sums, a + term * a_step, a_row, b + term * b_stride, tail, shape)
            if (k + 1) * WORD_BITS < s.depth:
                a += WORD_BITS * a_step
                b += WORD_BITS * b_stride

    if s.finish == RECTIFY:
        store_tile(s, row, sums, shape, RECTIFY)
    elif s.finish == GATE:
        store_tile(s, row, sums, shape, GATE)
    else:
        store_tile(s, row, sums, shape, STORE)


cdef inline void tiles(const Strip* s, Span* left, int rows, Shape shape) noexcept nogil:
    # As many tiles of this height as fit in the rows that are left.
    shape.rows = rows
    while left.begin + rows <= left.end:
        tile(s, left.begin, shape)
        left.begin += rows


cdef inline void cover_with(const Strip* s, Span rows, Shape shape) noexcept nogil:
    if shape.vectors <= TILE_VECTORS and s.width == shape.vectors * LANES:
        if shape.vectors == 1 and shape.walk == EVERY_TERM:
            tiles(s, &rows, 2 * TILE_ROWS, shape)
        tiles(s, &rows, TILE_ROWS, shape)
        tiles(s, &rows, 4, shape)
        tiles(s, &rows, 2, shape)
    tiles(s, &rows, 1, shape)


cdef inline void cover(const Strip* s, Span rows, int vectors) noexcept nogil:
    cdef bint paired = PAIRS and vectors <= TILE_VECTORS and s.paired
    if s.extents != NULL:
        tiles(s, &rows, 1, Shape(1, vectors, STORED_TERMS, False))
    elif paired and s.live != NULL:
        cover_with(s, rows, Shape(0, vectors, LIVE_TERMS, True))
    elif paired:
        cover_with(s, rows, Shape(0, vectors, EVERY_TERM, True))
    elif s.live != NULL:
        cover_with(s, rows, Shape(0, vectors, LIVE_TERMS, False))
    else:
        cover_with(s, rows, Shape(0, vectors, EVERY_TERM, False))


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

# The one register tile, on which every product runs.
#
# Needs: platform/sizes, matmul/layout

from libc.stdint cimport uint64_t

from bpfast.engine.platform.simd cimport (
    LANES,
    PAIRS,
    fma,
    held,
    load,
    load_first,
    lowest_bit,
    maximum,
    pair_fma,
    prefetch_far,
    prefetch_to_write,
    real,
    splat,
    store,
    vec,
    where_greater,
)

cdef enum:
    # What a tile does to its sums while they are still in registers.
    STORE = 0
    RECTIFY = 1              # ReLU
    GATE = 2                 # times its slope
    ADD = 3                  # to what C holds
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
    bint ragged              # B's last vector is cut short


cdef struct Prefetch:
    # Arrays laid out like C, which a dense strip brings to the cache as it goes.
    const real* now          # during this piece, or NULL for nothing at all
    const real* next         # during the next piece
    const real* common       # which other cores have read, and this one is about to write


cdef struct Strip:
    # One panel of C = finish(start + A B), for any number of rows. It is changed in place and
    # passed by pointer: a wide load of fields that were just written stalls the processor.
    const real* a            # A[r, k] is a[r * a_row + k * a_step]
    Py_ssize_t a_row
    Py_ssize_t a_step
    const Span* extents      # or A is sparse, as in Rows
    const int* index
    const uint64_t* live     # or, where set, a bit for each element of A that is not zero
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
    real* sums               # room for C's unfinished sums, or NULL to keep them in C
    Prefetch ahead
    int finish
    const real* gate         # GATE: the ReLU outputs, laid out like C


cdef inline vec finished(int finish, vec total, const real* other) noexcept nogil:
    if finish == RECTIFY:
        return maximum(splat(0), total)
    if finish == GATE:
        return where_greater(load(other), splat(0), total, splat(0))
    if finish == ADD:
        return load(other) + total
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
        if shape.ragged and v == shape.vectors - 1:
            b[v] = load_first(b_row + v * LANES, tail)
        else:
            b[v] = load(b_row + v * LANES)
        if shape.rows > 1:
            b[v] = held(b[v])
    for r in range(shape.rows):
        scalar = splat(a[r * a_row])
        for v in range(shape.vectors):
            at = r * shape.vectors + v
            sums[at] = (pair_fma(scalar, b[v], sums[at]) if shape.paired
                        else fma(scalar, b[v], sums[at]))


cdef inline void tile(const Strip* s, Py_ssize_t row, Shape shape) noexcept nogil:
    # Contract. `shape` is a constant. Each element of C is one chain of fmas, in the order of k,
    # so its value depends neither on the tile that it falls in nor on the zeros skipped. C and
    # `start` hold whole vectors. So does B, unless it is ragged.
    cdef vec[TILE_ROWS * 4] sums
    cdef int r, v, tail = <int>s.width - (shape.vectors - 1) * LANES
    cdef Py_ssize_t k, a_row = s.a_row, a_step = s.a_step, b_stride = s.b_stride
    cdef const real* a = s.a + row * a_row
    cdef const real* b = s.b
    cdef const real* start = s.start + row * s.start_stride
    cdef uint64_t live
    cdef Py_ssize_t pace
    for r in range(shape.rows):
        for v in range(shape.vectors):
            sums[r * shape.vectors + v] = load(start + v * LANES)
        start += s.start_stride

    if s.ahead.now != NULL and shape.rows == TILE_ROWS and shape.vectors == TILE_VECTORS:
        # Asked for all at once, these lines would hold up those of B.
        pace = TILE_ROWS * s.c_stride * sizeof(real) // s.depth
        for k in range(s.depth):
            prefetch_far(<const char*>(s.ahead.now + row * s.c_stride) + k * pace)
            prefetch_to_write(<const char*>(s.ahead.common + row * s.c_stride) + k * pace)
            add_term(sums, a + k * a_step, a_row, b + k * b_stride, tail, shape)
    elif shape.walk == EVERY_TERM:
        for k in range(s.depth):
            add_term(sums, a + k * a_step, a_row, b + k * b_stride, tail, shape)
    elif shape.walk == STORED_TERMS:
        for k in range(s.extents[row].begin, s.extents[row].end):
            add_term(sums, s.a + k, 0, b + s.index[k] * b_stride, tail, shape)
    else:
        live = s.live[row]
        while live:
            k = lowest_bit(live)
            live &= live - 1
            add_term(sums, a + k * a_step, 0, b + k * b_stride, tail, shape)

    if s.finish == RECTIFY:
        store_tile(s, row, sums, shape, RECTIFY)
    elif s.finish == GATE:
        store_tile(s, row, sums, shape, GATE)
    elif s.finish == ADD:
        store_tile(s, row, sums, shape, ADD)
    else:
        store_tile(s, row, sums, shape, STORE)


cdef inline void tiles(const Strip* s, Span* left, int rows, Shape shape) noexcept nogil:
    # As many tiles of this height as fit in the rows that are left. They leave no single row,
    # whose tile would wait for its few sums.
    shape.rows = rows
    while left.begin + rows <= left.end and (rows == 1 or left.begin + rows + 1 != left.end):
        tile(s, left.begin, shape)
        left.begin += rows


cdef inline void cover_with(const Strip* s, Span rows, Shape shape, int vectors) noexcept nogil:
    shape.vectors = vectors
    if shape.walk == EVERY_TERM and vectors <= TILE_VECTORS:
        if vectors == 1:
            tiles(s, &rows, ROW_VECTORS, shape)
        tiles(s, &rows, TILE_ROWS, shape)
        tiles(s, &rows, 4, shape)
        tiles(s, &rows, 3, shape)
        tiles(s, &rows, 2, shape)
    tiles(s, &rows, 1, shape)


cdef inline void cover_as(const Strip* s, Span rows, Shape shape) noexcept nogil:
    cdef Py_ssize_t vectors = padded(s.width) // LANES
    if vectors == 1:
        cover_with(s, rows, shape, 1)
    elif vectors == 2:
        cover_with(s, rows, shape, 2)
    elif vectors == 3:
        cover_with(s, rows, shape, 3)
    elif vectors == 4:
        cover_with(s, rows, shape, 4)
    elif vectors == 5:
        cover_with(s, rows, shape, 5)
    elif vectors == 6:
        cover_with(s, rows, shape, 6)
    elif vectors == 7:
        cover_with(s, rows, shape, 7)
    else:
        cover_with(s, rows, shape, ROW_VECTORS)


cdef inline void cover(const Strip* s, Span rows, int walk) noexcept nogil:
    if PAIRS and walk != STORED_TERMS and s.paired:
        cover_as(s, rows, Shape(0, 0, walk, True, False))
    elif s.width % LANES:
        cover_as(s, rows, Shape(0, 0, walk, False, True))
    else:
        cover_as(s, rows, Shape(0, 0, walk, False, False))


# Each walk has a function to itself, or the compiler spills registers in their loops.
cdef void cover_every_term(const Strip* s, Span rows) noexcept nogil:
    cover(s, rows, EVERY_TERM)


cdef void cover_stored_terms(const Strip* s, Span rows) noexcept nogil:
    cover(s, rows, STORED_TERMS)


cdef void cover_word(const Strip* s, Span rows) noexcept nogil:
    # These tiles are short. The fields of a copy stay in registers across their stores.
    cdef Strip own = s[0]
    cover(&own, rows, LIVE_TERMS)


cdef inline void cover_live_terms(Strip* s, Span rows) noexcept nogil:
    # A tile of one row loads a vector of B for each fma, which only the first cache keeps up
    # with. So every row takes the terms of one word of marks before any takes the next.
    a, b, live, depth, start, start_stride = s.a, s.b, s.live, s.depth, s.start, s.start_stride
    c, c_stride, finish = s.c, s.c_stride, s.finish
    s.finish = STORE
    if s.sums != NULL:
        s.c, s.c_stride = s.sums, s.width
    while s.depth > MARKS:
        cover_word(s, rows)
        s.a, s.b, s.live = s.a + MARKS * s.a_step, s.b + MARKS * s.b_stride, s.live + s.live_stride
        s.start, s.start_stride, s.depth = s.c, s.c_stride, s.depth - MARKS
    s.c, s.c_stride, s.finish = c, c_stride, finish
    cover_word(s, rows)
    s.a, s.b, s.live, s.depth, s.start, s.start_stride = a, b, live, depth, start, start_stride


cdef inline void cover_in_pieces(Strip* s, Span rows) noexcept nogil:
    # Near-equal pieces, each narrow enough for a tile of several rows.
    cdef Py_ssize_t left = padded(s.width) // LANES
    cdef Py_ssize_t pieces = (left + TILE_VECTORS - 1) // TILE_VECTORS
    cdef Py_ssize_t width = s.width
    b, start, c, gate = s.b, s.start, s.c, s.gate
    now, later = s.ahead.now, s.ahead.next
    while pieces:
        s.width = (TILE_VECTORS - (left <= pieces * (TILE_VECTORS - 1))) * LANES
        s.width = min(s.width, width - (padded(width) - left * LANES))
        cover_every_term(s, rows)
        s.width = padded(s.width)
        s.b, s.start, s.c = s.b + s.width, s.start + s.width, s.c + s.width
        if s.finish == GATE:
            s.gate += s.width
        s.ahead.now, s.ahead.next = s.ahead.next, NULL
        left, pieces = left - s.width // LANES, pieces - 1
    s.width, s.b, s.start, s.c, s.gate = width, b, start, c, gate
    s.ahead.now, s.ahead.next = now, later


cdef inline void multiply_strip(Strip* s, Span rows) noexcept nogil:
    # Leaves the strip as it was.
    if s.live != NULL:
        cover_live_terms(s, rows)
    elif s.extents != NULL:
        cover_stored_terms(s, rows)
    elif s.width > TILE_VECTORS * LANES and rows.end - rows.begin > 1:
        cover_in_pieces(s, rows)
    else:
        cover_every_term(s, rows)

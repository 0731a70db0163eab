# Which thread does which part of a step.
#
# A block's rows fall into shards, fixed by their number alone. Every sum across rows either runs
# through the whole block in order, or adds up its shards pairwise. All else that is decided here
# moves work between threads without changing a bit of the result.

from bpfast.engine.simd cimport LANES, real
from bpfast.engine.team cimport Member

cdef enum:
    MOST_SHARDS = 16
    # Each shard's gradient is added to another's, which takes about this many rows to pay for.
    SHARD_ROWS = 48
    # In a layer of so many weights it takes more, and more threads can share the units instead.
    LARGE_LAYER = 4096
    LARGE_SHARD_ROWS = 128
    # Multiply-adds, in vectors, that a thread's part of a product needs to pay for a barrier.
    SHARED_WORK = 12000

# The weights that a replica passes for the price of one value of a row: where it stays in the
# second cache, and where it does not.
cdef double CACHED_ODDS = 4, OTHER_ODDS = 0.5


cdef struct Duty:
    # One thread's part of one layer.
    bint shared              # cut by units, between barriers, instead of by each thread's own rows
    bint replicated          # as in replicas.pyx
    Patch forward
    Patch backward           # of the error signals of the layer below
    Patch weights
    Patch biases


cdef inline Py_ssize_t count_shards(Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t shards = 1 if rows < 4 * FEW_ROWS else 2
    while shards < MOST_SHARDS and 2 * shards * SHARD_ROWS <= rows:
        shards *= 2
    return shards


cdef inline int count_workers(Py_ssize_t rows, int threads) noexcept nogil:
    # The threads that get rows of their own: a power of two, so that each has a branch of the sum.
    cdef int workers = count_shards(rows)
    while workers > threads:
        workers //= 2
    return workers


cdef Py_ssize_t count_layer_shards(Py_ssize_t fan_in, Py_ssize_t fan_out,
                                   Py_ssize_t rows) noexcept nogil:
    # Several, where the weights are cheaper to pass between cores than the rows that train them.
    cdef double weights = <double>fan_in * fan_out, values = <double>rows * (fan_in + fan_out)
    cdef Py_ssize_t shards = count_shards(rows)
    if weights > values * (CACHED_ODDS if weights * sizeof(real) <= CACHED_BYTES else OTHER_ODDS):
        return 1
    while shards > 2 and weights >= LARGE_LAYER and rows < shards * LARGE_SHARD_ROWS:
        shards //= 2
    return shards


cdef inline bint is_small_input(const Rows* x) noexcept nogil:
    # Gathering all of such a block costs a thread no more than fetching it from the others.
    # Sparse rows have no stride.
    return 0 < x.height * x.stride * sizeof(real) <= CACHED_BYTES


cdef inline bint splits_evenly(Py_ssize_t columns, Py_ssize_t unit,
                               Py_ssize_t parts) noexcept nogil:
    return 7 * parts * part_of(padded(columns), unit, 0, parts).end <= 8 * padded(columns)


cdef Patch patch_for(int index, int count, Py_ssize_t rows, Py_ssize_t row_unit,
                     Py_ssize_t columns, Py_ssize_t column_unit, bint by_columns) noexcept nogil:
    # A cell of a grid of threads, with as many groups of columns as come out nearly even.
    cdef Py_ssize_t groups = count if by_columns else 1
    while groups > 1 and rows >= FEW_ROWS and (
            count % groups or not splits_evenly(columns, column_unit, groups)):
        groups -= 1
    return Patch(part_of(rows, row_unit, index // groups, count // groups),
                 part_of(columns, column_unit, index % groups, groups))


cdef Patch product_patch(Product product, bint shared, Span own, const Member* me) noexcept nogil:
    if not shared:
        return Patch(own, Span(0, product.c.width))
    return patch_for(me.index, me.count, product.c.height, 2, product.c.width,
                     column_unit(&product), True)


cdef inline double most_sharers(double weights, Py_ssize_t rows) noexcept nogil:
    # The threads among which a layer's units are worth cutting.
    return max(rows, 2 * FEW_ROWS) * weights / (SHARED_WORK * LANES)


cdef Duty duty_for(const Layer* layer, int number, Py_ssize_t shards, Py_ssize_t capacity, Span own,
                   const Member* me) noexcept nogil:
    # Cutting by units leaves each weight in one core's cache, and moves the rows instead. That
    # is less traffic once a layer is half as wide again as the block is high.
    cdef const Layer* below = layer - 1
    cdef const Panels* weights = &layer.weights
    cdef Py_ssize_t fan_out = layer.y.width
    cdef int workers = count_workers(capacity, me.count)
    cdef Duty duty
    duty.shared = (1 < me.count <= most_sharers(weights.height * padded(weights.width), capacity)
                   and (workers < me.count or (shards < workers and 2 * fan_out >= 3 * capacity)))
    duty.replicated = 1 < workers <= shards and not duty.shared
    duty.forward = product_patch(forward_product(layer, IDENTITY), duty.shared, own, me)
    duty.backward = duty.forward
    if number > 1:
        duty.backward = product_patch(backward_product(below, NULL), duty.shared, own, me)
    duty.weights = patch_for(me.index, me.count, weights.height, CHUNK, weights.width,
                             weights.panel, below.y.extents == NULL
                             and (duty.shared != layer.transposed))
    duty.biases = patch_for(me.index, me.count, 1, 1, fan_out, weights.panel, True)
    return duty

# What each thread keeps to itself, and how it is set out for a block of rows.

from bpfast.engine.simd cimport lowest_bit, real
from bpfast.engine.team cimport Member


cdef struct Desk:
    Layer* layers            # copies that know the block's height, and where this thread's rows lie
    Parameter* parameters    # copies that point to those
    Layer* apart             # room for rows that no other thread reads
    Duty* duties
    Replicas replicas
    Rows targets
    real* row_weights
    real* unit_totals
    Scratch scratch
    Py_ssize_t shard_count
    Py_ssize_t[MOST_SHARDS + 1] edges
    Span shards
    Span rows
    Span gathered            # its own rows of X or, where that spares an exchange, all
    bint last_shared
    int threads              # the team size for which the duties were drawn up


cdef inline Span shard_rows(const Desk* desk, Py_ssize_t shard) noexcept nogil:
    return Span(desk.edges[shard], desk.edges[shard + 1])


cdef inline Shards shards_of(const Parameter* p, const Desk* desk, Span some) noexcept nogil:
    # A parameter with fewer shards than the block takes its neighbouring shards as one.
    cdef int merges = max(0, lowest_bit(desk.shard_count) - lowest_bit(p.shards))
    return Shards(&desk.edges[some.begin], 1 << merges, (some.end - some.begin) >> merges)


cdef void assign_rows(Desk* desk, Py_ssize_t rows, const Member* me) noexcept nogil:
    cdef Py_ssize_t shard, count = count_shards(rows)
    cdef int workers = count_workers(rows, me.count)
    for shard in range(count):
        desk.edges[shard] = part_of(rows, 2, shard, count).begin
    desk.edges[count], desk.shard_count, desk.replicas.workers = rows, count, workers
    desk.shards = part_of(count, 1, me.index, workers) if me.index < workers else Span(0, 0)
    desk.rows = desk.gathered = Span(desk.edges[desk.shards.begin], desk.edges[desk.shards.end])


cdef void assign_layer(const Training* t, Desk* desk, int number, const Member* me) noexcept nogil:
    cdef Layer* layer = &desk.layers[number]
    cdef Parameter* weights = &desk.parameters[2 * number - 2]
    cdef Parameter* biases = weights + 1
    cdef const Rows* x = &(layer - 1).y
    if x.extents != NULL:
        x = &t.sparse_columns
    weights[0], biases[0] = t.parameters[2 * number - 2], t.parameters[2 * number - 1]
    weights.left, weights.right, biases.right = x, &layer.delta, &layer.delta
    if layer.transposed:
        weights.left, weights.right = weights.right, weights.left
    desk.duties[number] = duty_for(layer, number, weights.shards, t.capacity, desk.rows, me)
    if desk.duties[number].replicated:
        desk.replicas.size += weights.size + biases.size
        if me.index < desk.replicas.holders:
            layer.weights.data = desk.replicas.of[me.index] + weights.place
            layer.biases = desk.replicas.of[me.index] + biases.place


cdef inline void move_apart(Rows* rows, const Rows* room, Span own) noexcept nogil:
    # The room holds only the thread's own rows. With no room, it is the common rows.
    if room.data != rows.data:
        rows.data = room.data - own.begin * room.stride


cdef void move_rows_apart(Desk* desk, int depth) noexcept nogil:
    # From rows that lie next to another thread's, the processor's prefetcher runs on into those,
    # and takes them from their core.
    cdef const Duty* duties = desk.duties
    cdef int number
    for number in range(depth + 1):
        if ((number == 0 or not duties[number].shared)
                and (number == depth or duties[number + 1].replicated)):
            move_apart(&desk.layers[number].y, &desk.apart[number].y, desk.rows)
        if (number > 0 and duties[number].replicated
                and (number == depth or not duties[number + 1].shared)):
            move_apart(&desk.layers[number].delta, &desk.apart[number].delta, desk.rows)


cdef void assign(const Training* t, Desk* desk, Py_ssize_t rows, const Member* me) noexcept nogil:
    cdef int number
    assign_rows(desk, rows, me)
    desk.threads, desk.replicas.size = me.count, 0
    desk.replicas.holders = count_workers(t.capacity, me.count)
    for number in range(t.depth + 1):
        desk.layers[number] = t.layers[number]
        desk.layers[number].y.height = desk.layers[number].delta.height = rows
        if number > 0:
            assign_layer(t, desk, number, me)
    if me.index > 0:
        move_rows_apart(desk, t.depth)
    if desk.duties[1].shared and is_small_input(&t.layers[0].y):
        desk.layers[0].y.data, desk.gathered = desk.apart[0].y.data, Span(0, rows)

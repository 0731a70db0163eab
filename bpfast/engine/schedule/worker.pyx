# How a thread is set out for a block of rows: its rows, its part of each pass, its share of each
# update, and where its buffers lie.
#
# Needs: platform/sizes, platform/hashing, matmul/layout, matmul/product, matmul/descent,
#     ops/node, solvers, schedule/program, schedule/passes, schedule/division, schedule/update,
#     schedule/training

from libc.stdint cimport int64_t, uint32_t

from bpfast.engine.platform.simd cimport lowest_bit
from bpfast.engine.platform.team cimport Member


cdef void assign_rows(const Training* t, Worker* w, Py_ssize_t rows,
                      const Member* me) noexcept nogil:
    cdef Py_ssize_t at, count = count_shards(rows)
    cdef int workers = count_workers(rows, me.count)
    cdef Frame* frame = &w.frame
    for at in range(count):
        frame.edges[at] = part_of(rows, 2, at, count).begin
    frame.edges[count], w.shard_count, w.shard_edges[1] = rows, count, count
    frame.shards = part_of(count, 1, me.index, workers) if me.index < workers else Span(0, 0)
    w.rows = w.gathered = Span(frame.edges[frame.shards.begin], frame.edges[frame.shards.end])
    w.replicas.workers, w.replicas.holders = workers, count_workers(t.capacity, me.count)
    for at in range(t.program.buffer_count):
        frame.buffers[at], w.is_common[at] = t.buffers[at], False
        if t.program.buffers[at].height == EACH_ROW:
            frame.buffers[at].height = rows
        elif t.program.buffers[at].height == EACH_SHARD:
            frame.buffers[at].height = count
        elif t.program.buffers[at].height == ONE_ROW:
            pass


cdef inline void mark_common(Worker* w, int buffer) noexcept nogil:
    if buffer != NONE:
        w.is_common[buffer] = True


cdef bint shares_units(const Training* t, const Node* node, int threads) noexcept nogil:
    if node.split != BY_UNITS:
        return False
    cdef const Parameter* p = &t.parameters[node.parameters[0]]
    return is_shared(&p.values.panels, t.buffers[node.y].width, p.shards, t.capacity, threads)


cdef Part next_part(const Training* t, Worker* w, const Node* node, Part last, bint backwards,
                    const Member* me) noexcept nogil:
    # An operation that can take any patch goes on with the last one, and needs no barrier. Nor
    # does a step from a thread's own rows to its own rows.
    cdef const Rows* result = &w.frame.buffers[node.dx if backwards else node.y]
    cdef Part part = Part(Patch(w.rows, Span(0, result.width)), shares_units(t, node, me.count),
                          last.shared)
    cdef bint packs
    if node.split == BY_ELEMENTS:
        part = Part(last.patch, last.shared, False)
    elif part.shared:
        packs = t.parameters[node.parameters[0]].values.transposed != backwards
        part = Part(patch_for(me.index, me.count, result.height, 2, result.width,
                              column_unit(packs), True), True, True)
    if part.shared:
        mark_common(w, node.x)
        mark_common(w, node.other)
        mark_common(w, node.y)
        mark_common(w, node.saved[0])
        mark_common(w, node.saved[1])
    if part.shared and backwards:
        mark_common(w, node.dx)
        mark_common(w, node.dy)
        mark_common(w, node.carried)
    return part


cdef void assign_passes(const Training* t, Worker* w, const Member* me) noexcept nogil:
    cdef const Node* nodes = t.program.nodes
    cdef int at, last = t.program.node_count - 1
    cdef Part part = Part(Patch(w.rows, Span(0, t.buffers[0].width)), False, False)
    for at in range(last):
        part = next_part(t, w, &nodes[at], part, False, me)
        w.forward[at] = part
    part = Part(Patch(w.rows, Span(0, t.program.outputs)), False, part.shared)
    w.forward[last] = part
    for at in range(last - 1, -1, -1):
        if t.goal > LOSS and nodes[at].backward != NULL:
            part = next_part(t, w, &nodes[at], part, True, me)
            w.backward[at] = part
    w.ends_shared = part.shared


cdef inline Shards shards_of(const Parameter* p, const Worker* w, Span some) noexcept nogil:
    # A parameter with fewer shards than the block takes its neighbouring shards as one.
    cdef int merges = max(0, lowest_bit(w.shard_count) - lowest_bit(p.shards))
    return Shards(&w.frame.edges[some.begin], 1 << merges, (some.end - some.begin) >> merges)


cdef Share share_of(const Training* t, Worker* w, int at, const Member* me) noexcept nogil:
    cdef const Entry* entry = &t.program.entries[at]
    cdef const Parameter* p = &t.parameters[at]
    cdef const Panels* values = &p.values.panels
    cdef bint shared = w.forward[entry.node].shared
    cdef Factors f = Factors(entry.is_matrix, NULL, &w.frame.buffers[entry.right])
    cdef Share share
    if entry.is_matrix:
        f.left = &w.frame.buffers[entry.left]
        if f.left.extents != NULL:
            f.left = &t.sparse_columns
        elif p.values.transposed:
            f.left, f.right = f.right, f.left
    share.parameter, share.factors, share.owned = p, f, Span(0, 0)
    share.one_row = f.right.height == 1 and p.shards == 1 and not is_sparse(&f)
    share.replicated = 1 < w.replicas.holders <= p.shards and not shared
    if share.replicated:
        share.shards = shards_of(p, w, w.frame.shards)
        share.patch = Patch(Span(0, values.height), Span(0, values.width))
        return share
    share.shards = shards_of(p, w, Span(0, w.shard_count))
    if t.program.buffers[entry.right].height == EACH_SHARD:
        share.shards = Shards(&w.shard_edges[0], 1, 1)
    share.patch = patch_for(
        me.index, me.count, values.height, CHUNK, values.width, PANEL,
        not entry.is_matrix or (not is_sparse(&f) and shared != p.values.transposed))
    share.owned = Span(0, p.size if share.patch.columns.begin < share.patch.columns.end else 0)
    mark_common(w, entry.left)
    mark_common(w, entry.right)
    return share


cdef void assign_shares(const Training* t, Worker* w, const Member* me) noexcept nogil:
    # The replicated parameters are taken as one array, of which each thread owns an equal span.
    cdef const Parameter* p
    cdef int at
    for at in range(t.program.parameter_count):
        w.shares[at] = share_of(t, w, at, me)
        w.replicas.size += t.parameters[at].size * w.shares[at].replicated
    cdef Span owned = part_of(w.replicas.size, 1, me.index, me.count)
    for at in range(t.program.parameter_count):
        p = &t.parameters[at]
        if w.shares[at].replicated:
            w.shares[at].owned = Span(max(owned.begin, 0), min(owned.end, p.size))
            owned = Span(owned.begin - p.size, owned.end - p.size)
            if me.index < w.replicas.holders:
                w.frame.parameters[at].panels.data = w.replicas.of[me.index] + p.place


cdef void move_to_rooms(const Training* t, Worker* w) noexcept nogil:
    # From rows that lie next to another thread's, the processor's prefetcher runs on into those,
    # and takes them from their core.
    cdef Rows* buffers = w.frame.buffers
    cdef int at
    for at in range(t.program.buffer_count):
        if w.rooms[at] != NULL and not w.is_common[at]:
            buffers[at].data = w.rooms[at] - w.rows.begin * buffers[at].stride
    if w.forward[0].shared and is_small_input(&t.buffers[0]) and t.program.levels == NONE:
        w.gathered, w.forward[0].waits = Span(0, buffers[0].height), False
        if w.rooms[0] != NULL:
            buffers[0].data = w.rooms[0]


cdef void assign(const Training* t, Worker* w, Py_ssize_t rows, const Member* me) noexcept nogil:
    cdef int at
    w.threads, w.replicas.size = me.count, 0
    for at in range(t.program.parameter_count):
        w.frame.parameters[at] = t.parameters[at].values
    assign_rows(t, w, rows, me)
    assign_passes(t, w, me)
    if t.goal >= GRADIENT:
        assign_shares(t, w, me)
    move_to_rooms(t, w)


cdef inline void load_inputs(const Training* t, Worker* w, const Block* block, int64_t steps,
                             const Member* me) noexcept nogil:
    if me.count != w.threads or block.rows != w.frame.buffers[0].height:
        assign(t, w, block.rows, me)
    w.frame.random = Randomness(t.settings.dropout, t.settings.noise,
                                mix(mix(t.settings.seed) + <uint32_t>steps), place_in_batch(block))
    gather_inputs(&t.program, &t.x, block.selection, w.gathered, w.frame.buffers)

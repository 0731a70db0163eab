# The pass before a batch that measures the means which the sparsity term needs.
#
# It runs the nodes below the sparsity operation. What they write is not worked out again: it is
# still in place where the batch is one block, and else it is kept, as far as there is room.
#
# Needs: matmul/layout, ops/sparsity, schedule/passes, schedule/training, schedule/worker

from libc.stdint cimport int64_t

from bpfast.engine.platform.simd cimport real
from bpfast.engine.platform.team cimport Member


cdef inline bint is_whole_batch(const Block* block) noexcept nogil:
    return block.rows == block.batch.end - block.batch.begin


cdef inline bint is_kept(const Training* t, const Block* block) noexcept nogil:
    return not is_whole_batch(block) and place_in_batch(block) + block.rows <= t.kept_rows


cdef void copy_kept(const Training* t, const Worker* w, const Block* block,
                    bint keeps) noexcept nogil:
    cdef Py_ssize_t row
    cdef real* kept
    cdef real* values
    cdef int at
    for at in range(t.program.buffer_count):
        if t.kept[at].data == NULL:
            continue
        for row in range(w.rows.begin, w.rows.end):
            kept = row_of(&t.kept[at], place_in_batch(block) + row)
            values = row_of(&w.frame.buffers[at], row)
            copy_unpadded(kept if keeps else values, values if keeps else kept,
                          padded(t.kept[at].width))


cdef void measure_batch(Training* t, Worker* w, Span batch, int64_t steps,
                        Member* me) noexcept nogil:
    cdef int node = t.program.sparsity
    cdef Py_ssize_t row = batch.begin
    cdef Block block
    while row < batch.end and not t.sparsity.means_given:
        block = block_at(t, batch, row)
        load_inputs(t, w, &block, steps, me)
        forward(t.program.nodes, Span(0, node), &w.frame, w.forward, me)
        if w.forward[node].shared:
            meet(me)
        if is_kept(t, &block):
            copy_kept(t, w, &block, True)
        measure_units(&t.sparsity, &t.program.nodes[node], &w.frame)
        meet(me)
        row += block.rows
    if me.index == 0:
        if not t.sparsity.means_given:
            take_means(&t.sparsity, batch.end - batch.begin)
        t.divergence += set_penalty(&t.sparsity, batch.end - batch.begin)
    meet(me)


cdef int resume_block(const Training* t, Worker* w, const Block* block, int64_t steps,
                      Member* me) noexcept nogil:
    # Loads a block of a batch that was measured. Returns the first node that has yet to run.
    if is_whole_batch(block):
        return t.program.sparsity
    load_inputs(t, w, block, steps, me)
    if not is_kept(t, block):
        return 0
    copy_kept(t, w, block, False)
    if w.forward[t.program.sparsity].shared:
        meet(me)
    return t.program.sparsity

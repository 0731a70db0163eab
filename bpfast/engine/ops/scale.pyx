# A learned factor on each column.
#
# Needs: matmul/layout, ops/node

from bpfast.engine.platform.simd cimport LANES, fma, load, real, store, vec


cdef void scale_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # y = scales * x
    cdef Rows x = frame.buffers[node.x], y = frame.buffers[node.y]
    cdef const real* scales = values_of(node, frame, 0)
    cdef Py_ssize_t row, column
    for row in range(patch.rows.begin, patch.rows.end):
        for column from 0 <= column < x.width by LANES:
            store(row_of(&y, row) + column, load(scales + column) * load(row_of(&x, row) + column))


cdef void scale_backward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # dx = scales * dy        The descent of the scales is the sum of dy * x over the rows.
    cdef Rows x = frame.buffers[node.x], dy = frame.buffers[node.dy], dx = frame.buffers[node.dx]
    cdef const real* scales = values_of(node, frame, 0)
    cdef Py_ssize_t shard, row, column
    cdef real* sums
    cdef vec e
    for shard in range(frame.shards.begin, frame.shards.end):
        sums = cleared_sums(node, frame, 0, shard)
        for row in range(frame.edges[shard], frame.edges[shard + 1]):
            for column from 0 <= column < x.width by LANES:
                e = load(row_of(&dy, row) + column)
                store(sums + column, fma(e, load(row_of(&x, row) + column), load(sums + column)))
                store(row_of(&dx, row) + column, load(scales + column) * e)

# The sum of two buffers. Both take its error signals as they are, so it has no backward pass.
#
# Needs: matmul/layout, ops/node

from bpfast.engine.platform.simd cimport LANES, load, store


cdef void add_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # y = x + other
    cdef Rows x = frame.buffers[node.x], other = frame.buffers[node.other]
    cdef Rows y = frame.buffers[node.y]
    cdef Py_ssize_t row, column
    for row in range(patch.rows.begin, patch.rows.end):
        for column from patch.columns.begin <= column < patch.columns.end by LANES:
            store(row_of(&y, row) + column,
                  load(row_of(&x, row) + column) + load(row_of(&other, row) + column))

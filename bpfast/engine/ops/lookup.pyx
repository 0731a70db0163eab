# The part of a first layer that reads X's levels: columns that are nearly all zero.
#
# They come as sparse rows, so both passes read only the weights of a row's own levels.
#
# Needs: platform/sizes, matmul/layout, matmul/tile, matmul/operands, matmul/product, ops/node

from bpfast.engine.platform.simd cimport LANES, first_lane, fma, load, real, splat, sum_across, vec


cdef void lookup_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # y = x + (scales * levels) @ W        Saves the scaled levels, for the descent of W.
    cdef Rows levels = frame.buffers[node.other], x = frame.buffers[node.x]
    cdef const Rows* scaled = &frame.buffers[node.other if node.saved[0] == NONE else node.saved[0]]
    cdef const real* scales = values_of(node, frame, 1)
    cdef Py_ssize_t row, at
    for row in range(patch.rows.begin, patch.rows.end):
        scaled.extents[row] = levels.extents[row]
        for at in range(levels.extents[row].begin, levels.extents[row].end):
            scaled.data[at] = scales[levels.index[at]] * levels.data[at]
            scaled.index[at] = levels.index[at]
    cdef Product product = Product(
        a=scaled, b=&frame.parameters[node.parameters[0]].panels, transposed=False,
        start=x.data, start_stride=x.stride,
        c=&frame.buffers[node.y], finish=RECTIFY if node.rectifies else STORE, gate=NULL)
    multiply(&product, patch, &frame.scratch)


cdef inline real dot_with_row(const real* values, const Panels* matrix,
                              Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t column, at, width
    cdef const real* weights
    cdef vec total = splat(0)
    for column from 0 <= column < matrix.width by PANEL:
        width = panel_width(matrix, column)
        weights = panel_at(matrix, column) + row * width
        for at from 0 <= at < width by LANES:
            total = fma(load(values + column + at), load(weights + at), total)
    return first_lane(sum_across(total))


cdef void lookup_backward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # The descent of the scales is the sum of levels * (dy @ W.T) over the rows. dx is dy.
    cdef Rows levels = frame.buffers[node.other], dy = frame.buffers[node.dy]
    cdef Panels weights = frame.parameters[node.parameters[0]].panels
    cdef Py_ssize_t shard, row, at
    cdef real* sums
    for shard in range(frame.shards.begin, frame.shards.end):
        sums = cleared_sums(node, frame, 1, shard)
        for row in range(frame.edges[shard], frame.edges[shard + 1]):
            for at in range(levels.extents[row].begin, levels.extents[row].end):
                sums[levels.index[at]] += levels.data[at] * dot_with_row(
                    row_of(&dy, row), &weights, levels.index[at])

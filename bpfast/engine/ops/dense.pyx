# The dense operation. Its gradient, x.T @ dy, is made piece by piece as the update needs it.
#
# Needs: matmul/layout, matmul/tile, matmul/operands, matmul/product, ops/node


cdef void dense_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # y = x @ W + b        (rows, fan_out) from (rows, fan_in)
    cdef const Weights* weights = &frame.parameters[node.parameters[0]]
    cdef Product product = Product(
        a=&frame.buffers[node.x], b=&weights.panels, transposed=weights.transposed,
        start=values_of(node, frame, 1), start_stride=0,
        c=&frame.buffers[node.y], finish=RECTIFY if node.rectifies else STORE, gate=NULL)
    multiply(&product, patch, &frame.scratch)


cdef void dense_backward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # dx = carried + dy @ W.T        (rows, fan_in) from (rows, fan_out)
    cdef const Weights* weights = &frame.parameters[node.parameters[0]]
    cdef Product product = Product(
        a=&frame.buffers[node.dy], b=&weights.panels, transposed=not weights.transposed,
        start=NULL, start_stride=0,
        c=&frame.buffers[node.dx], finish=GATE if node.gates else STORE,
        gate=frame.buffers[node.x].data)
    if node.carried != NONE:
        product.start = frame.buffers[node.carried].data
        product.start_stride = frame.buffers[node.carried].stride
    multiply(&product, patch, &frame.scratch)

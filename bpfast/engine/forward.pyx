# Forward propagation.

from bpfast.engine.simd cimport LANES, load, real, store, vec


cdef inline Product forward_product(const Layer* layer, int activation) noexcept nogil:
    return Product(&(layer - 1).y, &layer.weights, layer.transposed, layer.biases, &layer.y,
                   RECTIFY if activation == RELU else STORE, NULL)


cdef void forward(const Layer* layer, int activation, const Dropout* dropout, Patch patch,
                  const Scratch* scratch) noexcept nogil:
    # y = f(x @ W + b) * mask / keep        (rows, fan_out) from (rows, fan_in)
    cdef Product product = forward_product(layer, activation)
    cdef Rows y = layer.y
    cdef Py_ssize_t row, column
    cdef real* outputs
    cdef vec v
    multiply(&product, patch, scratch)
    if activation == SOFTMAX:
        softmax(y, y, patch.rows, scratch.panel)
    elif dropout != NULL or (activation != RELU and activation != IDENTITY):
        for row in range(patch.rows.begin, patch.rows.end):
            outputs = row_of(&y, row)
            for column from patch.columns.begin <= column < patch.columns.end by LANES:
                v = activate(activation, load(outputs + column))
                if dropout != NULL:
                    v *= dropout_factors(dropout, row, column)
                store(outputs + column, v)
            if column > y.width:
                column -= LANES
                store(outputs + column, within(y.width, column, load(outputs + column), 0))

# Each activation function beside its derivative, and dropout.

from libc.math cimport INFINITY
from libc.stdint cimport uint32_t

from bpfast.engine.simd cimport (
    LANES,
    absolute,
    first_lane,
    lane_numbers,
    load,
    max_across,
    maximum,
    minimum,
    real,
    splat,
    store,
    sum_across,
    vec,
    where_greater,
)

cdef enum:
    IDENTITY, SIGMOID, TANH, RELU, LEAKY_RELU, ELU, SELU, SOFTPLUS, EXP, SOFTMAX

cdef dict ACTIVATIONS = {
    "identity": IDENTITY,
    "sigmoid": SIGMOID,
    "tanh": TANH,
    "relu": RELU,
    "leaky_relu": LEAKY_RELU,
    "elu": ELU,
    "selu": SELU,
    "softplus": SOFTPLUS,
    "exp": EXP,
    "softmax": SOFTMAX,
}

cdef double LEAK = 0.01
# From Klambauer et al., "Self-Normalizing Neural Networks", 2017.
cdef double SELU_SCALE = 1.0507009873554805, SELU_ALPHA = 1.6732632423543772


cdef inline vec activate(int activation, vec s) noexcept nogil:
    # y = f(s)
    cdef vec zero = splat(0), one = splat(1)
    if activation == SIGMOID:
        return one / (one + exp(-s))
    if activation == TANH:
        return tanh(s)
    if activation == RELU:
        return maximum(zero, s)
    if activation == LEAKY_RELU:
        return maximum(splat(LEAK) * s, s)
    if activation == ELU:
        return maximum(zero, s) + expm1(minimum(zero, s))
    if activation == SELU:
        return splat(SELU_SCALE) * (maximum(zero, s) + splat(SELU_ALPHA) * expm1(minimum(zero, s)))
    if activation == SOFTPLUS:
        return maximum(zero, s) + log1p(exp(-absolute(s)))
    if activation == EXP:
        return exp(s)
    return s


cdef inline vec times_slope(int activation, vec y, vec error) noexcept nogil:
    # f'(s) * error, from y = f(s)
    cdef vec zero = splat(0), one = splat(1)
    if activation == SIGMOID:
        return error * y * (one - y)
    if activation == TANH:
        return error * (one - y * y)
    if activation == RELU:
        return where_greater(y, zero, error, zero)
    if activation == LEAKY_RELU:
        return where_greater(y, zero, error, splat(LEAK) * error)
    if activation == ELU:
        return error * where_greater(y, zero, one, y + one)
    if activation == SELU:
        return error * where_greater(y, zero, splat(SELU_SCALE), y + splat(SELU_SCALE * SELU_ALPHA))
    if activation == SOFTPLUS:
        return -error * expm1(-y)
    if activation == EXP:
        return error * y
    return error


cdef inline vec within(Py_ssize_t width, Py_ssize_t column, vec v, real padding) noexcept nogil:
    # v, with `padding` in the lanes that lie past the row's end.
    return where_greater(splat(width - column), lane_numbers(), v, splat(padding))


cdef void softmax(Rows s, Rows y, Span rows, real* totals) noexcept nogil:
    # y = exp(s) / total, after taking each row's largest from s in place. y may be s.
    # Each pass is short, so that the processor overlaps many rows.
    cdef Py_ssize_t row, column, last = padded(s.width) - LANES
    cdef vec v, e, is_real = within(s.width, last, splat(1), 0)
    cdef real* sums
    cdef real* outputs
    for row in range(rows.begin, rows.end):
        sums = row_of(&s, row)
        v = where_greater(is_real, splat(0), load(sums + last), splat(-INFINITY))
        for column from 0 <= column < last by LANES:
            v = maximum(v, load(sums + column))
        v = max_across(v)
        for column from 0 <= column <= last by LANES:
            store(sums + column, load(sums + column) - v)
    for row in range(rows.begin, rows.end):
        sums, outputs = row_of(&s, row), row_of(&y, row)
        v = where_greater(is_real, splat(0), exp(load(sums + last)), splat(0))
        store(outputs + last, v)
        for column from 0 <= column < last by LANES:
            e = exp(load(sums + column))
            store(outputs + column, e)
            v += e
        totals[row - rows.begin] = first_lane(sum_across(v))
    for row in range(rows.begin, rows.end):
        outputs, v = row_of(&y, row), splat(1 / totals[row - rows.begin])
        for column from 0 <= column <= last by LANES:
            store(outputs + column, load(outputs + column) * v)


cdef struct Dropout:
    real keep                # the share of units that stay
    uint32_t key             # a hash of the seed, the step and the layer
    Py_ssize_t first_row     # the block's place in its batch


cdef inline uint32_t mix(uint32_t x) noexcept nogil:
    # A bijection in which every bit of x reaches every bit of the result.
    x = (x ^ (x >> 16)) * 0x7feb352dU
    x = (x ^ (x >> 15)) * 0x846ca68bU
    return x ^ (x >> 16)


cdef inline vec dropout_factors(const Dropout* dropout, Py_ssize_t row,
                                Py_ssize_t column) noexcept nogil:
    # mask / keep. The mask is a hash, so that the backward pass and any thread can redraw it.
    cdef real[LANES] draws
    cdef int lane
    cdef uint32_t key = mix(dropout.key + <uint32_t>(dropout.first_row + row))
    for lane in range(LANES):
        draws[lane] = <int>(mix(key + <uint32_t>(column + lane) * 0x9e3779b9U) >> 8)
    return where_greater(splat(dropout.keep * (1 << 24)), load(draws),
                         splat(1 / dropout.keep), splat(0))

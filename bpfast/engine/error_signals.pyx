# The loss, and every layer's error signal delta = -dE/ds.

from libc.math cimport log as scalar_log

from bpfast.engine.simd cimport (
    LANES,
    absolute,
    first_lane,
    fma,
    load,
    maximum,
    real,
    splat,
    store,
    sum_across,
    vec,
    where_greater,
)

cdef enum:
    SQUARED_ERROR, ABSOLUTE_ERROR, HUBER, QUANTILE, CROSS_ENTROPY, POISSON, LINEAR

cdef dict LOSSES = {
    "squared_error": SQUARED_ERROR,
    "absolute_error": ABSOLUTE_ERROR,
    "huber": HUBER,
    "quantile": QUANTILE,
    "cross_entropy": CROSS_ENTROPY,
    "poisson": POISSON,
    "linear": LINEAR,
}

# A mean output stays this far from 0 and 1, so that the sparsity term stays finite.
cdef double LEAST_MEAN = 1e-10


cdef struct Loss:
    int kind
    real shape               # Huber's delta, or the quantile
    real least_surprise      # the range to which each -log(probability) is clipped
    real most_surprise


cdef struct Outcome:
    vec loss
    vec error


cdef inline Outcome compare(const Loss* loss, vec y, vec t) noexcept nogil:
    # E and -dE/dy, for the losses that are functions of the output.
    cdef vec zero = splat(0), shape = splat(loss.shape), miss = t - y, slope
    if loss.kind == SQUARED_ERROR:
        return Outcome(splat(0.5) * miss * miss, miss)
    if loss.kind == HUBER:
        slope = clamp(miss, -shape, shape)
        return Outcome(slope * (miss - splat(0.5) * slope), slope)
    if loss.kind == LINEAR:
        # E = -t y, whose error signals are the derivatives of the outputs that t picks.
        return Outcome(-t * y, t)
    if loss.kind == QUANTILE:
        slope = where_greater(miss, zero, shape, where_greater(zero, miss, shape - splat(1), zero))
    else:
        slope = where_greater(miss, zero, splat(1), where_greater(zero, miss, splat(-1), zero))
    return Outcome(slope * miss, slope)


cdef inline vec clipped(const Loss* loss, vec surprise) noexcept nogil:
    return clamp(surprise, splat(loss.least_surprise), splat(loss.most_surprise))


cdef inline Outcome unit_outcome(const Loss* loss, int activation, vec s, vec t) noexcept nogil:
    # E and delta of outputs that do not depend on each other. With a loss that matches the
    # activation, f' cancels, and E comes from s, where it cannot overflow.
    cdef vec y, e, soft, zero = splat(0), one = splat(1)
    cdef Outcome outcome
    if loss.kind == CROSS_ENTROPY:
        e = exp(-absolute(s))
        y, soft = where_greater(s, zero, one, e) / (one + e), log1p(e)
        return Outcome(t * clipped(loss, soft + maximum(zero, -s))
                       + (one - t) * clipped(loss, soft + maximum(zero, s)), t - y)
    y = activate(activation, s)
    if loss.kind == POISSON:
        return Outcome(t * (log(where_greater(t, zero, t, one)) - s) - t + y, t - y)
    outcome = compare(loss, y, t)
    return Outcome(outcome.loss, times_slope(activation, y, outcome.error))


cdef vec unit_error_signals(const Layer* layer, Rows targets, Loss loss, const real* weights,
                            real scale, Span rows) noexcept nogil:
    # delta = f'(s) * -dE/dy
    cdef Rows s = layer.y, delta = layer.delta
    cdef int activation = layer.activation
    cdef Py_ssize_t row, column
    cdef vec total = splat(0)
    cdef Outcome outcome
    for row in range(rows.begin, rows.end):
        for column from 0 <= column < s.width by LANES:
            outcome = unit_outcome(&loss, activation, load(row_of(&s, row) + column),
                                   load(row_of(&targets, row) + column))
            total = fma(splat(weights[row]), within(s.width, column, outcome.loss, 0), total)
            store(row_of(&delta, row) + column,
                  within(s.width, column, splat(weights[row] * scale) * outcome.error, 0))
    return total


cdef vec softmax_error_signals(const Layer* layer, Rows targets, Loss loss, const real* weights,
                               real scale, Span rows, real* totals) noexcept nogil:
    # Cross-entropy: delta = t - y.        Otherwise, with e = -dE/dy: delta = y * (e - e . y).
    cdef Rows s = layer.y, delta = layer.delta
    cdef Py_ssize_t row, column
    cdef vec t, y, weight, shared, total = splat(0)
    cdef const real* target
    cdef real* signal
    cdef Outcome outcome
    softmax(s, delta, rows, totals)
    for row from 0 <= row < rows.end - rows.begin by LANES:
        store(totals + row, log(load(totals + row)))
    for row in range(rows.begin, rows.end):
        target, signal = row_of(&targets, row), row_of(&delta, row)
        weight = splat(weights[row])
        if loss.kind == CROSS_ENTROPY:
            shared = splat(totals[row - rows.begin])
            for column from 0 <= column < s.width by LANES:
                t, y = load(target + column), load(signal + column)
                total = fma(weight * t, clipped(&loss, shared - load(row_of(&s, row) + column)),
                            total)
                store(signal + column, weight * splat(scale) * (t - y))
            continue
        shared = splat(0)
        for column from 0 <= column < s.width by LANES:
            y = load(signal + column)
            outcome = compare(&loss, y, load(target + column))
            total, shared = fma(weight, outcome.loss, total), fma(outcome.error, y, shared)
        shared = sum_across(shared)
        for column from 0 <= column < s.width by LANES:
            y = load(signal + column)
            outcome = compare(&loss, y, load(target + column))
            store(signal + column, weight * splat(scale) * y * (outcome.error - shared))
    return total


cdef double output_error_signals(const Layer* layer, const Rows* targets, const Loss* loss,
                                 const real* weights, real scale, Span rows,
                                 const Scratch* scratch) noexcept nogil:
    # delta = scale * weight * -dE/ds, from the sums s in layer.y. Returns sum(weight * E).
    cdef vec total
    if layer.activation == SOFTMAX:
        total = softmax_error_signals(layer, targets[0], loss[0], weights, scale, rows,
                                      scratch.panel)
    else:
        total = unit_error_signals(layer, targets[0], loss[0], weights, scale, rows)
    return first_lane(sum_across(total))


cdef inline Product backward_product(const Layer* layer, const Dropout* dropout) noexcept nogil:
    cdef const Layer* above = layer + 1
    return Product(&above.delta, &above.weights, not above.transposed, layer.penalty, &layer.delta,
                   GATE if layer.activation == RELU and dropout == NULL else STORE, layer.y.data)


cdef void hidden_error_signals(const Layer* layer, const Dropout* dropout, Patch patch,
                               const Scratch* scratch) noexcept nogil:
    # delta = f'(y) * (delta_above @ W_above.T + penalty)        (rows, n) from (rows, n_above)
    cdef Product product = backward_product(layer, dropout)
    cdef Rows y = layer.y, delta = layer.delta
    cdef int activation = layer.activation
    cdef Py_ssize_t row, column
    cdef vec output, error
    multiply(&product, patch, scratch)
    if product.finish == GATE:
        return
    for row in range(patch.rows.begin, patch.rows.end):
        for column from patch.columns.begin <= column < patch.columns.end by LANES:
            output, error = load(row_of(&y, row) + column), load(row_of(&delta, row) + column)
            if dropout != NULL:
                output *= splat(dropout.keep)
                error *= dropout_factors(dropout, row, column)
            store(row_of(&delta, row) + column, times_slope(activation, output, error))


cdef double sparsity_penalty(const Layer* layer, const double* means, double target,
                             double scale) noexcept nogil:
    # penalty = -scale * dKL/dmean. Returns the sum of KL(target || mean) over the units.
    cdef double mean, total = 0
    cdef Py_ssize_t unit
    for unit in range(layer.y.width):
        mean = min(max(means[unit], LEAST_MEAN), 1 - LEAST_MEAN)
        layer.penalty[unit] = scale * (target / mean - (1 - target) / (1 - mean))
        total += (target * scalar_log(target / mean)
                  + (1 - target) * scalar_log((1 - target) / (1 - mean)))
    return total

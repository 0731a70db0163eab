# The losses, and the output's error signals delta = -dE/ds, from the last activation's input s.
#
# Needs: platform/elementary, matmul/layout, ops/node, ops/activation

from libc.math cimport NAN

from bpfast.engine.platform.simd cimport (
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


cdef enum LossKind:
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
# These take their error signals straight from s, and so need one of these activations.
cdef dict MATCHED_ACTIVATIONS = {"cross_entropy": ("sigmoid", "softmax"), "poisson": ("exp",)}


cdef struct Loss:
    LossKind kind
    Activation activation
    real shape               # Huber's delta, or the quantile
    real least_surprise      # the range to which each -log(probability) is clipped
    real most_surprise
    double smoothing
    const Rows* output_weights    # of each output's negative and positive term, or NULL


cdef struct Outcome:
    vec loss
    vec error


cdef inline Outcome compare(const Loss* loss, vec y, vec t) noexcept nogil:
    # E and -dE/dy, for the losses that are functions of the output.
    cdef vec zero = splat(0), shape = splat(loss.shape), miss = t - y, slope = splat(NAN)
    if loss.kind == SQUARED_ERROR:
        return Outcome(splat(0.5) * miss * miss, miss)
    elif loss.kind == ABSOLUTE_ERROR:
        slope = where_greater(miss, zero, splat(1), where_greater(zero, miss, splat(-1), zero))
    elif loss.kind == HUBER:
        slope = clamp(miss, -shape, shape)
        return Outcome(slope * (miss - splat(0.5) * slope), slope)
    elif loss.kind == QUANTILE:
        slope = where_greater(miss, zero, shape, where_greater(zero, miss, shape - splat(1), zero))
    elif loss.kind == LINEAR:
        # E = -t y, whose error signals are the derivatives of the outputs that t picks.
        return Outcome(-t * y, t)
    elif loss.kind == CROSS_ENTROPY or loss.kind == POISSON:
        pass                 # they are functions of s
    return Outcome(slope * miss, slope)


cdef inline vec clipped(const Loss* loss, vec surprise) noexcept nogil:
    return clamp(surprise, splat(loss.least_surprise), splat(loss.most_surprise))


cdef inline Outcome sigmoid_cross_entropy(const Loss* loss, vec s, vec t,
                                          Py_ssize_t column) noexcept nogil:
    cdef vec zero = splat(0), one = splat(1), e = exp(-absolute(s)), soft = log1p(e)
    cdef vec y = where_greater(s, zero, one, e) / (one + e), yes = t, no = one - t, error = t - y
    if loss.output_weights != NULL:
        no *= load(row_of(loss.output_weights, 0) + column)
        yes *= load(row_of(loss.output_weights, 1) + column)
        error = yes * (where_greater(s, zero, e, one) / (one + e)) - no * y
    return Outcome(yes * clipped(loss, soft + maximum(zero, -s))
                   + no * clipped(loss, soft + maximum(zero, s)), error)


cdef inline Outcome unit_outcome(const Loss* loss, vec s, vec t, Py_ssize_t column) noexcept nogil:
    # E and delta of outputs that do not depend on each other. With a loss that matches the
    # activation, f' cancels, and E comes from s, where it cannot overflow.
    if loss.kind == CROSS_ENTROPY:
        return sigmoid_cross_entropy(loss, s, t, column)
    cdef Activated a = activate(loss.activation, s)
    if loss.kind == POISSON:
        return Outcome(t * (log(where_greater(t, splat(0), t, splat(1))) - s) - t + a.y, t - a.y)
    cdef Outcome outcome = compare(loss, a.y, t)
    return Outcome(outcome.loss, times_slope(loss.activation, a.memo, outcome.error))


cdef vec unit_error_signals(Rows s, Rows delta, Rows targets, Loss loss, const real* weights,
                            real scale, Span rows) noexcept nogil:
    # delta = f'(s) * -dE/dy
    cdef Py_ssize_t row, column
    cdef vec total = splat(0)
    cdef Outcome outcome
    for row in range(rows.begin, rows.end):
        for column from 0 <= column < s.width by LANES:
            outcome = unit_outcome(&loss, load(row_of(&s, row) + column),
                                   load(row_of(&targets, row) + column), column)
            total = fma(splat(weights[row]), within(s.width, column, outcome.loss, 0), total)
            store(row_of(&delta, row) + column,
                  within(s.width, column, splat(weights[row] * scale) * outcome.error, 0))
    return total


cdef vec softmax_error_signals(Rows s, Rows delta, Rows targets, Loss loss, const real* weights,
                               real scale, Span rows, real* totals) noexcept nogil:
    # Cross-entropy: delta = t - y.        Otherwise, with e = -dE/dy: delta = y * (e - e . y).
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


cdef inline double output_error_signals(const Node* last, const Frame* frame, const Rows* targets,
                                        const Loss* loss, const real* weights, real scale,
                                        Span rows) noexcept nogil:
    # delta = scale * weight * -dE/ds. Returns sum(weight * E).
    cdef const Rows* s = &frame.buffers[last.x]
    cdef const Rows* delta = &frame.buffers[last.dx]
    cdef vec total
    if loss.activation == SOFTMAX:
        total = softmax_error_signals(s[0], delta[0], targets[0], loss[0], weights, scale, rows,
                                      frame.scratch.panel)
    else:
        total = unit_error_signals(s[0], delta[0], targets[0], loss[0], weights, scale, rows)
    return first_lane(sum_across(total))


cdef void smooth_labels(const Loss* loss, Rows targets, Rows smoothed, Span rows) noexcept nogil:
    # t * (1 - smoothing) + smoothing / classes. Under a sigmoid, each output has two classes.
    cdef Py_ssize_t row, column, classes = targets.width if loss.activation == SOFTMAX else 2
    cdef vec t, kept = splat(1 - loss.smoothing), spread = splat(loss.smoothing / classes)
    for row in range(rows.begin, rows.end):
        for column from 0 <= column < targets.width by LANES:
            t = fma(load(row_of(&targets, row) + column), kept, spread)
            store(row_of(&smoothed, row) + column, within(targets.width, column, t, 0))

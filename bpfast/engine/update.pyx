# The in-place update: each solver's rule, applied to each piece of the gradient as it is made.

from bpfast.engine.simd cimport (
    LANES,
    first_lane,
    fma,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    nonzero_lanes,
    real,
    splat,
    square_root,
    store,
    sum_across,
    vec,
    where_greater,
    word,
)

cdef enum:
    PLAIN_SGD, MOMENTUM, NESTEROV, ADAM, RPROP, GRADIENT
    # These two stop short of the gradient: after the error signals, or after the loss.
    SIGNALS, EVALUATE

# Each rule, with the number of values that it keeps beside each weight.
cdef dict RULES = {
    "sgd": (PLAIN_SGD, 0),
    "momentum": (MOMENTUM, 1),
    "nesterov": (NESTEROV, 1),
    "adam": (ADAM, 2),
    "rprop": (RPROP, 2),
    "gradient": (GRADIENT, 1),
    "signals": (SIGNALS, 0),
    "evaluate": (EVALUATE, 0),
}

# From Igel and Huesken, "Improving the Rprop Learning Algorithm", 2000.
cdef double RPROP_GROWTH = 1.2, RPROP_SHRINKAGE = 0.5, RPROP_LARGEST = 50, RPROP_SMALLEST = 1e-12


cdef struct Step:
    int rule
    double rate
    double momentum          # Adam: beta_1
    double beta_2
    double epsilon
    double decay             # the gradient gains decay * w
    double shrinkage         # Adam: w loses this share of itself, apart from the gradient
    double penalty           # the loss gains penalty * sum(w^2)
    bint opens               # whether this block of rows is its batch's first,
    bint closes              # and its last


cdef inline real apply_rule(int rule, const Step* step, const Parameter* p, Span part,
                            const real* descents) noexcept nogil:
    # Returns sum(w^2), from before the update.
    cdef vec zero = splat(0), rate = splat(step.rate), epsilon = splat(step.epsilon)
    cdef vec momentum = splat(step.momentum), fresh_1 = splat(1 - step.momentum)
    cdef vec beta_2 = splat(step.beta_2), fresh_2 = splat(1 - step.beta_2)
    cdef vec minus_decay = splat(-step.decay), kept = splat(1 - step.shrinkage)
    cdef vec w, d, m, v, turn, squares = zero
    cdef real* weights = p.values.data
    cdef real* first = p.moments[0]
    cdef real* second = p.moments[1]
    cdef Py_ssize_t at
    for at from part.begin <= at < part.end by LANES:
        w = load(weights + at)
        d = fma(minus_decay, w, load(descents + at - part.begin))
        squares = fma(w, w, squares)
        if rule == PLAIN_SGD:
            w = fma(rate, d, w)
        elif rule == MOMENTUM or rule == NESTEROV:
            m = fma(momentum, load(first + at), rate * d)
            w += fma(momentum, m, rate * d) if rule == NESTEROV else m
        elif rule == ADAM:
            m = fma(momentum, load(first + at), fresh_1 * d)
            v = fma(beta_2, load(second + at), fresh_2 * d * d)
            w = fma(rate, m / (square_root(v) + epsilon), kept * w)
        elif rule == RPROP:
            # m is the last descent's sign, or 0 after a turn. v is the step, or 0 at first.
            m = where_greater(d, zero, splat(1), where_greater(zero, d, splat(-1), d))
            turn, v = m * load(first + at), load(second + at)
            v = where_greater(v, zero, v, rate)
            v = where_greater(turn, zero, minimum(splat(RPROP_LARGEST), splat(RPROP_GROWTH) * v), v)
            v = where_greater(zero, turn,
                              maximum(splat(RPROP_SMALLEST), splat(RPROP_SHRINKAGE) * v), v)
            m = where_greater(zero, turn, zero, m)
            w = fma(m, v, w)
        else:
            m = -d
        if rule != GRADIENT:
            store(weights + at, w)
        if rule != PLAIN_SGD:
            store(first + at, m)
        if rule == ADAM or rule == RPROP:
            store(second + at, v)
    return first_lane(sum_across(squares))


cdef inline real descend(const Step* step, const Parameter* p, Span part,
                         const real* descents) noexcept nogil:
    if step.rule == PLAIN_SGD:
        return apply_rule(PLAIN_SGD, step, p, part, descents)
    if step.rule == MOMENTUM:
        return apply_rule(MOMENTUM, step, p, part, descents)
    if step.rule == NESTEROV:
        return apply_rule(NESTEROV, step, p, part, descents)
    if step.rule == ADAM:
        return apply_rule(ADAM, step, p, part, descents)
    if step.rule == RPROP:
        return apply_rule(RPROP, step, p, part, descents)
    return apply_rule(GRADIENT, step, p, part, descents)


cdef void update_online(const Parameter* p, real rate, Patch patch) noexcept nogil:
    # w += rate * x.T @ delta for one row, which leaves the weights of a zero input alone.
    cdef Py_ssize_t first, unit, column, at, width
    cdef const real* delta
    cdef real* weights
    cdef word live
    cdef vec step
    for column from patch.columns.begin <= column < patch.columns.end by p.values.panel:
        width, delta = panel_width(&p.values, column), p.right.data + column
        for first from patch.rows.begin <= first < patch.rows.end by LANES:
            live = 1 if p.left == NULL else nonzero_lanes(
                load_first(p.left.data + first, lanes_left(patch.rows.end, first)))
            while live:
                unit = first + lowest_bit(live)
                live &= live - 1
                step = splat(rate if p.left == NULL else rate * p.left.data[unit])
                weights = panel_at(&p.values, column) + unit * width
                for at from 0 <= at < width by LANES:
                    store(weights + at, fma(step, load(delta + at), load(weights + at)))


cdef inline Wanted state_at(const Parameter* p, Py_ssize_t at) noexcept nogil:
    cdef Wanted wanted = Wanted(p.values.data + at, NULL, p.values.data + at)
    if p.moments[0] != NULL:
        wanted.now = p.moments[0] + at
    if p.moments[1] != NULL:
        wanted.next = p.moments[1] + at
    return wanted


cdef inline Step step_of(const Parameter* p, Step step) noexcept nogil:
    # Biases do not decay.
    if p.left == NULL:
        step.decay = step.shrinkage = step.penalty = 0
    return step


cdef void update_chunk(const Parameter* p, const Step* step, Span part, real* descents,
                       double* penalty) noexcept nogil:
    cdef real squares
    if not (step.opens and step.closes):
        add_blocks(p, step.closes, part, descents)
    if step.closes:
        if p.drift != NULL:
            add_to(descents, p.drift + part.begin, part.end - part.begin)
        squares = descend(step, p, part, descents)
        if step.penalty != 0:
            penalty[0] += step.penalty * squares


cdef void update_block(const Parameter* p, const Step* step, Shards shards, Patch patch,
                       const Scratch* scratch) noexcept nogil:
    cdef Strip s = take_left(p, shards, patch.rows, scratch)
    cdef Py_ssize_t first, end, unit, column, band, top = patch.rows.begin
    # An input that is zero throughout the block changes nothing, unless its weights move anyway.
    cdef bint skips = s.extents != NULL and (not step.closes or is_plain(p, step))
    for column from patch.columns.begin <= column < patch.columns.end by p.values.panel:
        take_right(&s, p, shards, column, scratch)
        band = 1 if skips else band_of(&s)
        for first from top <= first < patch.rows.end by band:
            if skips and p.left.extents[first].begin == p.left.extents[first].end:
                continue
            end = min(first + band, patch.rows.end)
            if p.size * sizeof(real) > CACHED_BYTES and s.depth > MARKS:
                s.wanted = state_at(p, chunk_at(p, first, end, column, s.width).begin)
            descent(s, shards, Span(first - top, end - top), scratch.descents, scratch.stack)
            for unit from first <= unit < end by CHUNK:
                update_chunk(p, step, chunk_at(p, unit, min(unit + CHUNK, end), column, s.width),
                             scratch.descents + (unit - first) * s.width,
                             penalty_at(p, unit, column))


cdef inline bint is_plain(const Parameter* p, const Step* step) noexcept nogil:
    return (step.rule == PLAIN_SGD and step.decay == 0 and p.drift == NULL
            and step.opens and step.closes)


cdef inline void update(const Parameter* p, Step step, Shards shards, Patch patch,
                        const Scratch* scratch) noexcept nogil:
    # w += rule(x.T @ delta - decay * w)        (fan_in, fan_out) from (rows, fan_in) and
    # (rows, fan_out)
    cdef Py_ssize_t unit
    cdef Span units
    step = step_of(p, step)
    if (p.right.height == 1 and p.shards == 1 and is_plain(p, &step)
            and (p.left == NULL or p.left.extents == NULL)):
        update_online(p, step.rate, patch)
    elif patch.columns.begin < patch.columns.end:
        for unit from patch.rows.begin <= unit < patch.rows.end by BLOCK_UNITS:
            units = Span(unit, min(unit + BLOCK_UNITS, patch.rows.end))
            update_block(p, &step, shards, Patch(units, patch.columns), scratch)

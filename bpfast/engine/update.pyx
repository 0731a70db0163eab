# The weight gradient, and the in-place update. `descent` is minus the gradient.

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
    prefetch,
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
    PLAIN_SGD, MOMENTUM, NESTEROV, ADAM, RPROP, GRADIENT, EVALUATE

cdef enum:
    # Rows of a weight matrix in a cache block: whole chunks, and no more than DEPTH.
    BLOCK_UNITS = 40 * CHUNK
    # Weights of this size come from far away, and a product this deep can hide the wait.
    UNCACHED_BYTES = 1500000
    LONG_PRODUCT = 128

# Each rule, with the number of values that it keeps beside each weight.
cdef dict RULES = {
    "sgd": (PLAIN_SGD, 0),
    "momentum": (MOMENTUM, 1),
    "nesterov": (NESTEROV, 1),
    "adam": (ADAM, 2),
    "rprop": (RPROP, 2),
    "gradient": (GRADIENT, 1),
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


cdef struct Parameter:
    # A layer's weights or biases. The descent is left.T @ right, or the sum of right's rows.
    Panels values
    const Rows* left
    const Rows* right
    Py_ssize_t size
    real* moments[2]         # the solver's state, laid out like the values, as are the next four
    real* earlier            # the descent of the batch's earlier blocks,
    real* carry              # and what rounding took from that sum
    real* drift              # added to each step's descent, or NULL
    real* partials           # the descent of each shard, or NULL to sum over all rows at once
    double* penalties        # one for each chunk, so that no sum depends on the threads


cdef void sum_rows(const real* x, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t width,
                   real* target) noexcept nogil:
    # target = x.sum(axis=0), in four chains to hide the latency.
    cdef Py_ssize_t row, column, whole = rows & -4
    cdef vec[4] sums
    cdef int chain
    for column from 0 <= column < width by LANES:
        for chain in range(4):
            sums[chain] = splat(0)
        for row in range(0, whole, 4):
            for chain in range(4):
                sums[chain] += load(x + (row + chain) * stride + column)
        for row in range(whole, rows):
            sums[0] += load(x + row * stride + column)
        store(target + column, (sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline Strip take_left(const Parameter* p, Span rows, Span units,
                            const Scratch* scratch) noexcept nogil:
    # A = left[rows, units].T. A sparse left comes transposed already.
    cdef const Rows* x = p.left
    cdef Py_ssize_t count = units.end - units.begin, stride = padded(count) | LANES
    cdef Strip s
    s.depth, s.extents, s.live, s.paired = rows.end - rows.begin, NULL, NULL, False
    s.a, s.a_row, s.a_step, s.index, s.live_stride = NULL, 1, 0, NULL, padded(count)
    s.start, s.start_stride, s.finish = ZEROS, 0, STORE
    if x == NULL:
        return s
    if x.extents != NULL:
        s.a, s.a_row, s.extents, s.index = x.data, 0, x.extents + units.begin, x.index
        return s
    s.a, s.a_step = row_of(x, rows.begin) + units.begin, x.stride
    if scratch == NULL:
        return s
    s.paired = is_paired(x.width, s.depth, p.values.width)
    if s.paired:
        pair_rows(s.a, s.a_step, s.depth, count, scratch.pairs, stride)
        s.a, s.a_step, s.depth = scratch.pairs, stride, (s.depth + 1) // 2
    if s.depth >= FEW_ROWS and has_zeros_to_skip(x, rows, units, 1, TILE_ROWS, p.values.width):
        mark_columns(s.a, s.a_step, s.depth, count, scratch.live)
        s.live = scratch.live
    return s


cdef inline void take_right(Strip* s, const Parameter* p, Span rows, Py_ssize_t column,
                            const Scratch* scratch) noexcept nogil:
    # B = right[rows, one panel]
    s.b, s.b_stride = row_of(p.right, rows.begin) + column, p.right.stride
    s.width = s.c_stride = panel_width(&p.values, column)
    if s.paired:
        pair_rows(s.b, s.b_stride, rows.end - rows.begin, s.width, scratch.panel, s.width)
        s.b, s.b_stride = scratch.panel, s.width


cdef inline void descent(Strip s, Span units, real* target) noexcept nogil:
    # x.T @ delta, for some of A's rows. With no x, as for biases, the sum of delta's rows.
    if s.a == NULL:
        sum_rows(s.b, s.b_stride, s.depth, s.width, target)
        return
    s.a, s.c = s.a + units.begin * s.a_row, target
    if s.extents != NULL:
        s.extents += units.begin
    if s.live != NULL:
        s.live += units.begin
    multiply_strip(&s, Span(0, units.end - units.begin))


cdef void shard_descent(const Parameter* p, Py_ssize_t shard, Span rows) noexcept nogil:
    cdef Span units = Span(0, p.values.height)
    cdef Strip s = take_left(p, rows, units, NULL)
    cdef Py_ssize_t column
    for column from 0 <= column < p.values.width by p.values.panel:
        take_right(&s, p, rows, column, NULL)
        descent(s, units, p.partials + shard * p.size + column * p.values.height)


cdef inline void add_shards(const Parameter* p, Py_ssize_t shards, Span part,
                            real* target) noexcept nogil:
    cdef Py_ssize_t at, shard
    cdef vec total
    for at from part.begin <= at < part.end by LANES:
        total = load(p.partials + at)
        for shard in range(1, shards):
            total += load(p.partials + shard * p.size + at)
        store(target + at - part.begin, total)


cdef void add_blocks(const Parameter* p, bint closes, Span part, real* descents) noexcept nogil:
    # Kahan's sum over a batch's blocks. The last block takes the total, and leaves zeros.
    cdef Py_ssize_t at
    cdef vec before, addend, after
    cdef real* earlier = p.earlier + part.begin
    cdef real* carry = p.carry + part.begin
    for at from 0 <= at < part.end - part.begin by LANES:
        before, addend = load(earlier + at), load(descents + at) + load(carry + at)
        after = before + addend
        store(descents + at, after)
        store(earlier + at, splat(0) if closes else after)
        store(carry + at, splat(0) if closes else addend - (after - before))


cdef void add_drift(const Parameter* p, Span part, real* descents) noexcept nogil:
    cdef Py_ssize_t at
    for at from 0 <= at < part.end - part.begin by LANES:
        store(descents + at, load(descents + at) + load(p.drift + part.begin + at))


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


cdef inline Py_ssize_t chunks_of(const Parameter* p) noexcept nogil:
    return (p.values.height + CHUNK - 1) // CHUNK


cdef inline Py_ssize_t penalty_count(const Parameter* p) noexcept nogil:
    return chunks_of(p) * ((p.values.width + p.values.panel - 1) // p.values.panel)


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


cdef inline void fetch_state(const Parameter* p, Span part) noexcept nogil:
    cdef Py_ssize_t at
    for at from part.begin <= at < part.end by CACHE_LINE // sizeof(real):
        prefetch(p.values.data + at)
        if p.moments[1] != NULL:
            prefetch(p.moments[1] + at)
        if p.moments[0] != NULL:
            prefetch(p.moments[0] + at)


cdef void update_block(const Parameter* p, const Step* step, Span rows, Py_ssize_t shards,
                       Patch patch, const Scratch* scratch) noexcept nogil:
    cdef Strip s = take_left(p, rows, patch.rows, scratch if p.partials == NULL else NULL)
    cdef real* descents = scratch.descents
    cdef Py_ssize_t unit, column, end
    cdef double* penalties
    cdef real squares
    cdef Span part
    # An input that is zero throughout the block changes nothing, unless its weights move anyway.
    cdef bint skips = s.extents != NULL and (not step.closes or is_plain(p, step))
    cdef Py_ssize_t height = 1 if skips else CHUNK
    for column from patch.columns.begin <= column < patch.columns.end by p.values.panel:
        take_right(&s, p, rows, column, scratch)
        penalties = p.penalties + column // p.values.panel * chunks_of(p)
        for unit from patch.rows.begin <= unit < patch.rows.end by height:
            if skips and p.left.extents[unit].begin == p.left.extents[unit].end:
                continue
            end = min(unit + height, patch.rows.end)
            part = Span(column * p.values.height + unit * s.width,
                        column * p.values.height + end * s.width)
            if p.partials != NULL:
                add_shards(p, shards, part, descents)
            else:
                if p.size * sizeof(real) > UNCACHED_BYTES and rows.end >= LONG_PRODUCT:
                    fetch_state(p, part)
                descent(s, Span(unit - patch.rows.begin, end - patch.rows.begin), descents)
            if not (step.opens and step.closes):
                add_blocks(p, step.closes, part, descents)
            if step.closes:
                if p.drift != NULL:
                    add_drift(p, part, descents)
                squares = descend(step, p, part, descents)
                if step.penalty != 0:
                    penalties[unit // CHUNK] += step.penalty * squares


cdef inline bint is_plain(const Parameter* p, const Step* step) noexcept nogil:
    return (step.rule == PLAIN_SGD and step.decay == 0 and p.drift == NULL
            and step.opens and step.closes)


cdef inline void update(const Parameter* p, Step step, Py_ssize_t rows, Py_ssize_t shards,
                        Patch patch, const Scratch* scratch) noexcept nogil:
    # w += rule(x.T @ delta - decay * w)        (fan_in, fan_out) from (rows, fan_in) and
    # (rows, fan_out). Biases do not decay.
    cdef Py_ssize_t unit
    if p.left == NULL:
        step.decay = step.shrinkage = step.penalty = 0
    if rows == 1 and is_plain(p, &step) and (p.left == NULL or p.left.extents == NULL):
        update_online(p, step.rate, patch)
        return
    for unit from patch.rows.begin <= unit < patch.rows.end by BLOCK_UNITS:
        update_block(p, &step, Span(0, rows), shards,
                     Patch(Span(unit, min(unit + BLOCK_UNITS, patch.rows.end)), patch.columns), scratch)

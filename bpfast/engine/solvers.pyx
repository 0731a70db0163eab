# The in-place update: each solver's rule, on one chunk of a parameter at a time.
#
# Needs: platform/sizes, matmul/layout, matmul/descent, matmul/orthogonal

from libc.math cimport M_PI, cos, isfinite, pow, sqrt
from libc.stdint cimport int64_t

from bpfast.engine.platform.simd cimport (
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


cdef enum Rule:
    SGD, MOMENTUM, NESTEROV, ADAM, ADAMW, MUON, RPROP


# Each rule, with its moments: the number of values that it keeps beside each weight.
cdef dict SOLVERS = {
    "sgd": (SGD, 0),
    "momentum": (MOMENTUM, 1),
    "nesterov": (NESTEROV, 1),
    "adam": (ADAM, 2),
    "adamw": (ADAMW, 2),
    "muon": (MUON, 2),
    "rprop": (RPROP, 2),
}

# From Igel and Huesken, "Improving the Rprop Learning Algorithm", 2000.
cdef double RPROP_GROWTH = 1.2, RPROP_SHRINKAGE = 0.5, RPROP_LARGEST = 50, RPROP_SMALLEST = 1e-12
# Times the root of a matrix's longer side, this gives Muon's step the size of AdamW's.
cdef double MUON_SCALE = 0.2


cdef struct Parameter:
    # Each array of reals is laid out like the values, and is NULL where the plan needs none.
    Weights values
    Py_ssize_t size
    double rate_factor
    double decay_factor
    real* moments[2][2]      # two sets: a step may read the one, and write the other
    real* gradient
    real* mean
    real* earlier            # the descent of the batch's earlier blocks,
    real* carry              # and what rounding took from that sum
    double* penalties        # one for each chunk, so that no sum depends on the threads
    double* squares          # likewise, the sums of the gradient's squares
    Orthogonal orthogonal    # Muon: its matrix is the direction of the step
    double* direction_squares
    Py_ssize_t shards        # the most whose descents are summed pairwise. With several,
    Py_ssize_t place         # the values start here in a replica


cdef struct Rates:
    # Those of Step, before a parameter's own factors.
    double rate
    double uncorrected_rate
    double shrinkage
    double decay
    double penalty


cdef struct Step:
    Rule rule
    bint applies             # if not, the gradient is stored instead
    double rate
    double momentum          # Adam: beta_1
    double muon_momentum
    int muon_steps
    double beta_2
    double epsilon
    double clipping          # the factor on a stored gradient
    double decay             # the gradient gains decay * w
    double shrinkage         # Adam: w loses this share of itself, apart from the gradient
    double penalty           # the loss gains penalty * sum(w^2)
    double average           # the running mean's decay, or 0 to start it from the weights
    int source               # the set of moments that is read,
    int target               # and the set that is written
    bint opens               # whether this block of rows is its batch's first,
    bint closes              # and its last
    real* check              # a vector that turns NaN once a rule with moments diverges


cdef struct Descents:
    # Those of a chunk. They are given or, where the batch has very few rows, made on the spot as
    # x.T @ delta, while the divider and the memory are busy with the rule.
    const real* values       # as given, or x from the chunk's first unit on
    Py_ssize_t rows          # of x and of delta
    Py_ssize_t x_stride
    const real* delta        # one panel of it
    Py_ssize_t delta_stride
    Py_ssize_t width


cdef struct Schedule:
    # As in bpfast.engine.Update.
    double first_step
    double warmup_steps
    double cosine_steps


cdef inline double scheduled(const Schedule* schedule, int64_t steps) noexcept nogil:
    # The factor on the rate.
    cdef double t = max(0.0, steps - schedule.first_step)
    cdef double warmup = schedule.warmup_steps, total = schedule.cosine_steps
    if t < warmup:
        return min(1.0, (t + 1) / warmup)
    if total > 0:
        return 0.5 * (1 + cos(M_PI * (t - warmup) / (total - warmup))) if t < total else 0
    return 1


cdef inline void correct_bias(Step* step, Rates* rates, int64_t steps) noexcept nogil:
    # Adam's moments start from zero. scikit-learn adds epsilon to the root of the second moment
    # as it is, and PyTorch to that of the corrected one.
    cdef double root
    rates.uncorrected_rate = rates.rate
    if step.rule == ADAM or step.rule == ADAMW or step.rule == MUON:
        root = sqrt(1 - pow(step.beta_2, steps + 1))
        rates.rate *= root / (1 - pow(step.momentum, steps + 1))
        if step.rule != ADAM:
            step.epsilon *= root
    elif step.rule == SGD or step.rule == MOMENTUM or step.rule == NESTEROV or step.rule == RPROP:
        pass


cdef inline bint is_orthogonalized(const Parameter* p) noexcept nogil:
    return p.orthogonal.width != 0


cdef inline void scale_for(const Parameter* p, Step* step, const Rates* rates) noexcept nogil:
    step.rate = (rates.uncorrected_rate if is_orthogonalized(p) else rates.rate) * p.rate_factor
    step.shrinkage = rates.shrinkage * p.rate_factor * p.decay_factor
    step.decay = rates.decay * p.decay_factor
    step.penalty = rates.penalty * p.decay_factor


cdef inline vec descent_at(const Descents* d, const vec* x, const real** delta, Py_ssize_t column,
                           int rows) noexcept nogil:
    cdef vec total = splat(0) if rows else load(d.values + column)
    cdef int row
    for row in range(rows):
        total = fma(x[row], load(delta[row] + column), total)
    return total


cdef inline real apply_rule(Rule rule, const Step* step, const Parameter* p, Span part,
                            Descents descents, int rows) noexcept nogil:
    # w += rule(descent - decay * w). Returns sum(w^2), from before the update. `rows` is a
    # constant: 0 where the descents are given, and otherwise no fewer than they have.
    cdef vec zero = splat(0), rate = splat(step.rate), epsilon = splat(step.epsilon)
    cdef double beta_1 = step.muon_momentum if rule == MUON else step.momentum
    cdef vec momentum = splat(beta_1), fresh_1 = splat(1 - beta_1)
    cdef vec beta_2 = splat(step.beta_2), fresh_2 = splat(1 - step.beta_2)
    cdef vec minus_decay = splat(-step.decay), kept = splat(1 - step.shrinkage)
    cdef vec w, d, m, v, turn, squares = zero, w_check = zero, v_check = zero
    cdef real* weights = p.values.panels.data
    cdef const real* old_m = p.moments[step.source][0]
    cdef const real* old_v = p.moments[step.source][1]
    cdef real* new_m = p.moments[step.target][0]
    cdef real* new_v = p.moments[step.target][1]
    cdef vec[MOST_FUSED_ROWS] x
    cdef const real* delta[MOST_FUSED_ROWS]
    cdef Py_ssize_t first, at, width = descents.width if rows else part.end - part.begin
    cdef int row
    for row in range(rows):
        delta[row] = descents.delta + min(row, descents.rows - 1) * descents.delta_stride
    for first from part.begin <= first < part.end by width:
        for row in range(rows):
            x[row] = splat(descents.values[row * descents.x_stride] if row < descents.rows else 0)
        descents.values += rows > 0
        for at from first <= at < first + width by LANES:
            w = load(weights + at)
            d = fma(minus_decay, w, descent_at(&descents, x, delta, at - first, rows))
            squares = fma(w, w, squares)
            if rule == SGD:
                w = fma(rate, d, w)
            elif rule == MOMENTUM or rule == NESTEROV:
                m = fma(momentum, load(old_m + at), rate * d)
                w += fma(momentum, m, rate * d) if rule == NESTEROV else m
                store(new_m + at, m)
            elif rule == ADAM or rule == ADAMW:
                m = fma(momentum, load(old_m + at), fresh_1 * d)
                v = fma(beta_2, load(old_v + at), fresh_2 * d * d)
                v_check = fma(v, zero, v_check)
                w = fma(rate, m / (square_root(v) + epsilon), kept * w)
                store(new_m + at, m)
                store(new_v + at, v)
            elif rule == MUON:
                # Nesterov's direction. The weights move once the whole of it is orthogonal.
                m = fma(momentum, load(old_m + at), fresh_1 * d)
                store(p.orthogonal.matrix.data + at, fma(momentum, m, fresh_1 * d))
                store(new_m + at, m)
                continue
            elif rule == RPROP:
                # m is the last descent's sign, or 0 after a turn. v is the step, or 0 at first.
                m = where_greater(d, zero, splat(1), where_greater(zero, d, splat(-1), d))
                turn, v = m * load(old_m + at), load(old_v + at)
                v = where_greater(v, zero, v, rate)
                v = where_greater(turn, zero,
                                  minimum(splat(RPROP_LARGEST), splat(RPROP_GROWTH) * v), v)
                v = where_greater(zero, turn,
                                  maximum(splat(RPROP_SMALLEST), splat(RPROP_SHRINKAGE) * v), v)
                m = where_greater(zero, turn, zero, m)
                w = fma(m, v, w)
                store(new_m + at, m)
                store(new_v + at, v)
            store(weights + at, w)
            if rule != SGD:
                # Any other moment that is not finite has reached w.
                w_check = fma(w, zero, w_check)
    if rule != SGD:
        store(step.check, load(step.check) + (w_check + v_check))
    return first_lane(sum_across(squares))


cdef inline real descend(const Step* step, const Parameter* p, Span part, Descents descents,
                         int rows) noexcept nogil:
    # Each rule gets a loop of its own.
    if is_orthogonalized(p):
        return apply_rule(MUON, step, p, part, descents, rows)
    if step.rule == SGD:
        return apply_rule(SGD, step, p, part, descents, rows)
    elif step.rule == MOMENTUM:
        return apply_rule(MOMENTUM, step, p, part, descents, rows)
    elif step.rule == NESTEROV:
        return apply_rule(NESTEROV, step, p, part, descents, rows)
    elif step.rule == ADAM or step.rule == ADAMW or step.rule == MUON:
        return apply_rule(ADAM, step, p, part, descents, rows)
    elif step.rule == RPROP:
        return apply_rule(RPROP, step, p, part, descents, rows)


cdef inline void store_gradient(const Parameter* p, const Step* step, Span part,
                                const real* descents, Py_ssize_t number) noexcept nogil:
    # gradient = decay * w - descent
    cdef vec w, squares = splat(0), minus_decay = splat(-step.decay)
    cdef const real* weights = p.values.panels.data
    cdef real* gradient = p.gradient
    cdef Py_ssize_t at
    for at from part.begin <= at < part.end by LANES:
        w = load(weights + at)
        store(gradient + at, -fma(minus_decay, w, load(descents + at - part.begin)))
        squares = fma(w, w, squares)
    if p.squares != NULL:
        p.squares[number] = sum_squares(gradient, part)
    if step.penalty != 0:
        p.penalties[number] += step.penalty * first_lane(sum_across(squares))


cdef double sum_squares(const real* values, Span part) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t at
    for at from part.begin <= at < part.end by LANES:
        total = fma(load(values + at), load(values + at), total)
    cdef double result = first_lane(sum_across(total))
    if not isfinite(result):
        # Clipping matters most where the squares overflow float32.
        result = 0
        for at in range(part.begin, part.end):
            result += <double>values[at] * values[at]
    return result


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


cdef void update_mean(const Parameter* p, double average, Span part) noexcept nogil:
    # mean += (1 - average) * (w - mean)
    cdef const real* weights = p.values.panels.data
    cdef real* means = p.mean
    cdef vec mean, fresh = splat(1 - average)
    cdef Py_ssize_t at
    for at from part.begin <= at < part.end by LANES:
        mean = load(weights + at if average == 0 else means + at)
        store(means + at, fma(fresh, load(weights + at) - mean, mean))


cdef inline Py_ssize_t chunk_count(const Parameter* p) noexcept nogil:
    return chunk_number(p, 0, p.values.panels.width + PANEL - 1)


cdef inline Py_ssize_t chunk_number(const Parameter* p, Py_ssize_t unit,
                                    Py_ssize_t column) noexcept nogil:
    return column // PANEL * ((p.values.panels.height + CHUNK - 1) // CHUNK) + unit // CHUNK


cdef double sum_chunks(const Parameter* p, const double* values) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t at
    for at in range(chunk_count(p)):
        total += values[at]
    return total


cdef inline Span chunk_at(const Parameter* p, Py_ssize_t unit, Py_ssize_t end, Py_ssize_t column,
                          Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t panel = column * p.values.panels.height
    return Span(panel + unit * width, panel + end * width)


cdef inline void apply_step(const Parameter* p, const Step* step, Span part, Descents descents,
                            int rows, Py_ssize_t number) noexcept nogil:
    cdef real squares = descend(step, p, part, descents, rows)
    if is_orthogonalized(p):
        p.direction_squares[number] = sum_squares(p.orthogonal.matrix.data, part)
    elif p.mean != NULL:
        update_mean(p, step.average, part)
    if step.penalty != 0:
        p.penalties[number] += step.penalty * squares


cdef void update_chunk(const Parameter* p, const Step* step, Span part, real* descents,
                       Py_ssize_t number) noexcept nogil:
    if not (step.opens and step.closes):
        add_blocks(p, step.closes, part, descents)
    if step.closes and step.applies:
        apply_step(p, step, part, Descents(descents, 0, 0, NULL, 0, 0), 0, number)
    elif step.closes:
        store_gradient(p, step, part, descents, number)


cdef void update_from_factors(const Parameter* p, const Step* step, Span part,
                              const Descents* factors, Py_ssize_t number) noexcept nogil:
    # As update_chunk, for a step that is applied and whose batch is one block.
    if factors.rows == 1:
        apply_step(p, step, part, factors[0], 1, number)
    elif factors.rows == 2:
        apply_step(p, step, part, factors[0], 2, number)
    else:
        apply_step(p, step, part, factors[0], MOST_FUSED_ROWS, number)


cdef void follow_direction(const Parameter* p, const Step* step, Span part) noexcept nogil:
    # Muon's step: w = (1 - shrinkage) * w + rate * scale * direction
    cdef vec rate = splat(step.rate * MUON_SCALE * sqrt(p.orthogonal.height))
    cdef vec w, kept = splat(1 - step.shrinkage), check = load(step.check)
    cdef const real* direction = p.orthogonal.matrix.data
    cdef real* weights = p.values.panels.data
    cdef Py_ssize_t at
    for at from part.begin <= at < part.end by LANES:
        w = fma(rate, load(direction + at), kept * load(weights + at))
        store(weights + at, w)
        check += w * splat(0)
    store(step.check, check)
    if p.mean != NULL:
        update_mean(p, step.average, part)


cdef inline bint is_plain(const Parameter* p, const Step* step) noexcept nogil:
    # Whether a weight with no descent can be left alone.
    return (step.rule == SGD and step.applies and step.decay == 0 and p.mean == NULL
            and step.opens and step.closes)


cdef void update_online(const Parameter* p, Factors f, real rate, Patch patch) noexcept nogil:
    # w += rate * x.T @ delta for one row, which leaves the weights of a zero input alone.
    cdef Panels values = p.values.panels
    cdef const real* x = f.left.data if f.is_matrix else NULL
    cdef Py_ssize_t first, unit, column, at, width
    cdef const real* delta
    cdef real* weights
    cdef word live
    cdef vec step = splat(rate)
    for column from patch.columns.begin <= column < patch.columns.end by PANEL:
        width, delta = panel_width(&values, column), f.right.data + column
        for first from patch.rows.begin <= first < patch.rows.end by LANES:
            live = 1
            if f.is_matrix:
                live = nonzero_lanes(load_first(x + first, lanes_left(patch.rows.end, first)))
            while live:
                unit = first + lowest_bit(live)
                live &= live - 1
                if f.is_matrix:
                    step = splat(rate * x[unit])
                weights = panel_at(&values, column) + unit * width
                for at from 0 <= at < width by LANES:
                    store(weights + at, fma(step, load(delta + at), load(weights + at)))

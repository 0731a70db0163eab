# The driver: batches, blocks and phases.
#
# A batch too large for the caches goes through in blocks of rows. A block has two phases, each
# ending in a barrier: the outputs and error signals on the old weights, then the update.

from libc.math cimport pow, sqrt
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

from bpfast.engine.simd cimport real
from bpfast.engine.source cimport Table
from bpfast.engine.team cimport Member, barrier

cdef enum:
    # Doubles between two shards' losses, so that no prefetcher runs from one to the next.
    LOSS_SPACING = 64


cdef struct Settings:
    # As in bpfast.training.objective and bpfast.training.solver.
    Loss loss
    bint averaged
    double mean_weight
    double error_factor
    double weight_decay
    double alpha
    double sparsity_target
    double sparsity_weight
    bint means_given
    double dropout
    uint32_t seed
    Step step
    const double* rate_factors    # one for each step, or NULL
    Py_ssize_t rate_count


cdef struct Cursor:
    Py_ssize_t row           # the next place in the order
    int64_t steps            # updates made so far
    int threads              # the size of the team whose replicas hold the present weights


cdef struct Block:
    Span batch
    Selection selection
    Py_ssize_t rows


cdef struct Training:
    int depth
    Layer* layers            # depth + 1
    Parameter* parameters    # each layer's weights, then its biases
    Desk** desks
    Py_ssize_t capacity      # the most rows in a block
    Rows sparse_columns      # the transpose of a sparse block of X
    double* losses           # for each shard
    double* unit_sums        # for each shard, the sums of the first hidden layer's outputs
    double* unit_means
    Rows kept                # the outputs that were measured, for as many rows as there is room
    double divergence        # the sparsity terms so far, each times its batch's rows

    Table x
    Table t
    bint self_taught         # the targets are the inputs
    const double* sample_weight
    const Py_ssize_t* order
    Py_ssize_t row_count
    Py_ssize_t batch_size
    Settings settings

    Cursor cursor
    Cursor reached
    bint mid_batch           # the parameters hold the descent of a batch's earlier blocks
    Py_ssize_t pause_at      # a call ends with the block that reaches this place


cdef inline Block block_at(const Training* t, Span batch, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t rows = batch.end - batch.begin, blocks
    if rows > t.capacity:
        blocks = (rows + t.capacity - 1) // t.capacity
        rows = min((rows + blocks - 1) // blocks, batch.end - row)
    return Block(batch, Selection(t.order, row, t.row_count), rows)


cdef inline void enter_stage(Desk* desk, bint shared, Member* me) noexcept nogil:
    # From one stage on a thread's own rows to the next, nothing needs waiting for.
    if shared or desk.last_shared:
        barrier(me)
    desk.last_shared = shared


cdef inline Dropout* dropout_of(const Training* t, const Block* block, int64_t steps, int number,
                                Dropout* dropout) noexcept nogil:
    if t.settings.dropout == 0 or number == t.depth:
        return NULL
    dropout.keep = 1 - t.settings.dropout
    dropout.key = mix(mix(mix(t.settings.seed) + <uint32_t>steps) + number)
    dropout.first_row = block.selection.first - block.batch.begin
    return dropout


cdef void load_block(const Training* t, Desk* desk, const Block* block, Member* me) noexcept nogil:
    cdef Py_ssize_t row
    if block.rows != desk.layers[0].y.height or me.count != desk.threads:
        assign(t, desk, block.rows, me)
    desk.last_shared = False
    gather(&t.x, block.selection, desk.gathered, desk.layers[0].y)
    if not t.self_taught:
        gather(&t.t, block.selection, desk.rows, desk.targets)
    if t.sample_weight != NULL or t.settings.mean_weight != 1:
        for row in range(desk.rows.begin, desk.rows.end):
            desk.row_weights[row] = (1 if t.sample_weight == NULL else t.sample_weight[
                selected(&block.selection, row)]) / t.settings.mean_weight


cdef inline void forward_stage(const Training* t, Desk* desk, const Block* block, int64_t steps,
                               int number, Member* me) noexcept nogil:
    # The output layer stops at its sums, from which the loss is computed.
    cdef const Layer* layer = &desk.layers[number]
    cdef Dropout dropout
    if number > 1 or not is_small_input(&t.layers[0].y):
        enter_stage(desk, desk.duties[number].shared, me)
    desk.last_shared = desk.duties[number].shared
    forward(layer, layer.activation if number < t.depth else IDENTITY,
            dropout_of(t, block, steps, number, &dropout), desk.duties[number].forward,
            &desk.scratch)


cdef inline bint is_kept(const Training* t, const Block* block) noexcept nogil:
    return block.selection.first - block.batch.begin + block.rows <= t.kept.height


cdef void copy_kept(const Training* t, const Desk* desk, const Block* block,
                    bint keeps) noexcept nogil:
    cdef Py_ssize_t row
    cdef real* kept
    cdef real* outputs
    for row in range(desk.rows.begin, desk.rows.end):
        kept = row_of(&t.kept, block.selection.first - block.batch.begin + row)
        outputs = row_of(&desk.layers[1].y, row)
        copy_padded(kept if keeps else outputs, outputs if keeps else kept, t.kept.width)


cdef void measure_units(Training* t, Desk* desk, Span batch, int64_t steps,
                        Member* me) noexcept nogil:
    # The first hidden layer's mean outputs over the batch, which its error signals need.
    cdef Py_ssize_t shard, unit, units = t.layers[1].y.width, row = batch.begin
    cdef const Rows* y = &desk.layers[1].y
    cdef double* sums
    cdef Span rows
    cdef Block block
    while row < batch.end:
        block = block_at(t, batch, row)
        load_block(t, desk, &block, me)
        forward_stage(t, desk, &block, steps, 1, me)
        enter_stage(desk, False, me)
        if is_kept(t, &block):
            copy_kept(t, desk, &block, True)
        for shard in range(desk.shards.begin, desk.shards.end):
            rows = shard_rows(desk, shard)
            sum_rows(row_of(y, rows.begin), y.stride, rows.end - rows.begin, units,
                     desk.unit_totals)
            sums = t.unit_sums + shard * units
            for unit in range(units):
                sums[unit] += desk.unit_totals[unit]
        barrier(me)
        row += block.rows
    if me.index == 0:
        for unit in range(units):
            t.unit_means[unit] = 0
            for shard in range(count_shards(t.capacity)):
                t.unit_means[unit] += t.unit_sums[shard * units + unit] / (batch.end - batch.begin)
        memset(t.unit_sums, 0, count_shards(t.capacity) * units * sizeof(double))


cdef void prepare_sparsity(Training* t, Desk* desk, Span batch, int64_t steps,
                           Member* me) noexcept nogil:
    cdef double rows = batch.end - batch.begin, weight = t.settings.sparsity_weight
    if not t.settings.means_given:
        measure_units(t, desk, batch, steps, me)
    if me.index == 0:
        t.divergence += rows * weight * sparsity_penalty(
            &t.layers[1], t.unit_means, t.settings.sparsity_target, weight / rows)
    barrier(me)


cdef void propagate(Training* t, Desk* desk, const Block* block, int64_t steps, real scale,
                    Member* me) noexcept nogil:
    # The first phase.
    cdef const Rows* targets = &desk.layers[0].y if t.self_taught else &desk.targets
    cdef Py_ssize_t shard
    cdef const Parameter* p
    cdef Dropout dropout
    cdef int number
    cdef bint recalled = (t.settings.sparsity_weight != 0 and not t.settings.means_given
                          and is_kept(t, block))
    load_block(t, desk, block, me)
    if recalled:
        copy_kept(t, desk, block, False)
    for number in range(1 + recalled, t.depth + 1):
        forward_stage(t, desk, block, steps, number, me)
    enter_stage(desk, False, me)
    for shard in range(desk.shards.begin, desk.shards.end):
        t.losses[shard * LOSS_SPACING] += output_error_signals(
            &desk.layers[t.depth], targets, &t.settings.loss, desk.row_weights, scale,
            shard_rows(desk, shard), &desk.scratch)
    if t.settings.step.rule == EVALUATE:
        return
    for number in range(t.depth, 1, -1):
        enter_stage(desk, desk.duties[number].shared, me)
        hidden_error_signals(&desk.layers[number - 1],
                             dropout_of(t, block, steps, number - 1, &dropout),
                             desk.duties[number].backward, &desk.scratch)
    if t.settings.step.rule == SIGNALS:
        return
    enter_stage(desk, False, me)
    for number in range(2 * t.depth):
        p = &desk.parameters[number]
        if desk.shards.begin < desk.shards.end and desk.duties[number // 2 + 1].replicated:
            store_descent(p, shards_of(p, desk, desk.shards),
                          desk.replicas.of[me.index] + p.place, &desk.scratch)


cdef void learn(const Training* t, Desk* desk, const Step* step, const Member* me) noexcept nogil:
    # The second phase.
    cdef const Duty* duty
    cdef const Parameter* p
    cdef Span owned = part_of(desk.replicas.size, 1, me.index, me.count)
    cdef Shards shards
    cdef int number
    if t.sparse_columns.extents != NULL:
        transpose_sparse(&desk.layers[0].y, desk.duties[1].weights.rows, &t.sparse_columns)
    for number in range(2 * t.depth):
        duty, p = &desk.duties[number // 2 + 1], &desk.parameters[number]
        if duty.replicated:
            if owned.end > 0 and owned.begin < p.size:
                update_replicated(p, step[0], desk.replicas, owned)
            owned = Span(owned.begin - p.size, owned.end - p.size)
        else:
            shards = shards_of(p, desk, Span(0, desk.shard_count))
            update(p, step[0], shards, duty.biases if number % 2 else duty.weights, &desk.scratch)


cdef inline Step step_for(const Settings* settings, Py_ssize_t rows, double scale,
                          int64_t steps) noexcept nogil:
    cdef Step step = settings.step
    if settings.rate_factors != NULL:
        step.rate *= settings.rate_factors[min(steps, settings.rate_count - 1)]
    step.shrinkage *= step.rate
    if step.rule == ADAM:
        step.rate *= sqrt(1 - pow(step.beta_2, steps + 1)) / (1 - pow(step.momentum, steps + 1))
    step.decay = settings.weight_decay + settings.alpha * scale / settings.mean_weight
    step.penalty = 0.5 * step.decay * rows
    return step


cdef void train(void* task, Member* me) noexcept nogil:
    # One thread's part of the epoch, from the cursor to the pause.
    cdef Training* t = <Training*>task
    cdef Desk* desk = t.desks[me.index]
    cdef Cursor cursor = t.cursor
    cdef Span batch = Span(cursor.row - cursor.row % t.batch_size, 0)
    cdef Block block
    cdef Step step
    cdef double scale
    if cursor.threads != me.count:
        if 1 < me.count and me.index < count_workers(t.capacity, me.count):
            fill_replica(t.parameters, 2 * t.depth, desk.replicas.of[me.index])
        cursor.threads = me.count
    while cursor.row < t.pause_at:
        batch.end = min(batch.begin + t.batch_size, t.row_count)
        block = block_at(t, batch, cursor.row)
        scale = 1.0 / (batch.end - batch.begin if t.settings.averaged else 1)
        step = step_for(&t.settings, batch.end - batch.begin, scale, cursor.steps)
        step.opens, step.closes = cursor.row == batch.begin, cursor.row + block.rows == batch.end
        if step.opens and t.settings.sparsity_weight != 0:
            prepare_sparsity(t, desk, batch, cursor.steps, me)
        propagate(t, desk, &block, cursor.steps, scale, me)
        barrier(me)
        if step.rule != SIGNALS and step.rule != EVALUATE:
            learn(t, desk, &step, me)
        barrier(me)
        fetch_replica(desk.replicas, me.index)
        cursor.row += block.rows
        if step.closes:
            cursor.steps += 1
            batch.begin = batch.end
    if me.index == 0:
        t.reached, t.mid_batch = cursor, cursor.row != batch.begin


cdef void begin_epoch(Training* t) noexcept nogil:
    cdef Parameter* p
    cdef int index
    for index in range(2 * t.depth):
        p = &t.parameters[index]
        memset(p.penalties, 0, penalty_count(p) * sizeof(double))
        if p.earlier != NULL and t.mid_batch:
            memset(p.earlier, 0, p.size * sizeof(real))
            memset(p.carry, 0, p.size * sizeof(real))
    memset(t.losses, 0, count_shards(t.capacity) * LOSS_SPACING * sizeof(double))
    t.cursor.row, t.divergence, t.mid_batch = 0, 0, False


cdef double epoch_loss(const Training* t) noexcept nogil:
    cdef double error = 0, penalty = t.divergence, rows = t.cursor.row
    cdef const Parameter* p
    cdef Py_ssize_t at
    cdef int number
    for at in range(count_shards(t.capacity)):
        error += t.losses[at * LOSS_SPACING]
    for number in range(t.depth):
        p = &t.parameters[2 * number]
        for at in range(penalty_count(p)):
            penalty += p.penalties[at]
    return t.settings.error_factor * error / (rows if t.settings.averaged else 1) + penalty / rows

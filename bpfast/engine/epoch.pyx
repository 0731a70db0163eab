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
    # Doubles between two shards' losses, so that they share no cache line.
    LOSS_SPACING = 16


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


cdef struct Block:
    Span batch
    Selection selection
    Py_ssize_t rows


cdef struct Desk:
    # What a thread keeps to itself. Its layers are copies, which know the block's height.
    Layer* layers
    Duty* duties
    Scratch scratch
    real* unit_totals
    Py_ssize_t shard_count
    Span shards
    Span rows
    bint last_shared
    int threads              # the team size for which the duties were drawn up


cdef struct Training:
    int depth
    Layer* layers            # depth + 1
    Parameter* parameters    # each layer's weights, then its biases
    Desk** desks
    Py_ssize_t capacity      # the most rows in a block
    Rows targets
    Rows sparse_columns      # the transpose of a sparse block of X
    real* row_weights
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


cdef void assign(const Training* t, Desk* desk, Py_ssize_t rows, const Member* me) noexcept nogil:
    cdef int number
    desk.threads, desk.shard_count = me.count, count_shards(rows)
    desk.shards = part_of(desk.shard_count, 1, me.index, me.count)
    desk.rows = Span(shard_rows(rows, desk.shards.begin, desk.shard_count).begin
                     if desk.shards.begin < desk.shard_count else rows, 0)
    desk.rows.end = (shard_rows(rows, desk.shards.end - 1, desk.shard_count).end
                     if desk.shards.begin < desk.shards.end else desk.rows.begin)
    for number in range(t.depth + 1):
        desk.layers[number] = t.layers[number]
        desk.layers[number].y.height = desk.layers[number].delta.height = rows
        if number > 0:
            desk.duties[number] = duty_for(&desk.layers[number], number, desk.rows, me)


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
    gather(&t.x, block.selection, desk.rows, t.layers[0].y)
    if not t.self_taught:
        gather(&t.t, block.selection, desk.rows, t.targets)
    if t.sample_weight != NULL or t.settings.mean_weight != 1:
        for row in range(desk.rows.begin, desk.rows.end):
            t.row_weights[row] = (1 if t.sample_weight == NULL else t.sample_weight[
                selected(&block.selection, row)]) / t.settings.mean_weight


cdef inline void forward_stage(const Training* t, Desk* desk, const Block* block, int64_t steps,
                               int number, Member* me) noexcept nogil:
    # The output layer stops at its sums, from which the loss is computed.
    cdef const Layer* layer = &desk.layers[number]
    cdef Dropout dropout
    enter_stage(desk, desk.duties[number].shared, me)
    forward(layer, layer.activation if number < t.depth else IDENTITY,
            dropout_of(t, block, steps, number, &dropout), desk.duties[number].forward,
            &desk.scratch)


cdef inline bint is_kept(const Training* t, const Block* block) noexcept nogil:
    return block.selection.first - block.batch.begin + block.rows <= t.kept.height


cdef void copy_kept(const Training* t, const Block* block, Span rows, bint keeps) noexcept nogil:
    cdef Py_ssize_t row
    cdef real* kept
    cdef real* outputs
    for row in range(rows.begin, rows.end):
        kept = row_of(&t.kept, block.selection.first - block.batch.begin + row)
        outputs = row_of(&t.layers[1].y, row)
        copy_padded(kept if keeps else outputs, outputs if keeps else kept, t.kept.width)


cdef void measure_units(Training* t, Desk* desk, Span batch, int64_t steps,
                        Member* me) noexcept nogil:
    # The first hidden layer's mean outputs over the batch, which its error signals need.
    cdef Py_ssize_t shard, unit, units = t.layers[1].y.width, row = batch.begin
    cdef const Rows* y = &t.layers[1].y
    cdef double* sums
    cdef Span rows
    cdef Block block
    while row < batch.end:
        block = block_at(t, batch, row)
        load_block(t, desk, &block, me)
        forward_stage(t, desk, &block, steps, 1, me)
        enter_stage(desk, False, me)
        if is_kept(t, &block):
            copy_kept(t, &block, desk.rows, True)
        for shard in range(desk.shards.begin, desk.shards.end):
            rows = shard_rows(block.rows, shard, desk.shard_count)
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
    cdef const Rows* targets = &t.layers[0].y if t.self_taught else &t.targets
    cdef Py_ssize_t shard
    cdef Dropout dropout
    cdef int number
    cdef bint recalled = (t.settings.sparsity_weight != 0 and not t.settings.means_given
                          and is_kept(t, block))
    load_block(t, desk, block, me)
    if recalled:
        copy_kept(t, block, desk.rows, False)
    for number in range(1 + recalled, t.depth + 1):
        forward_stage(t, desk, block, steps, number, me)
    enter_stage(desk, False, me)
    for shard in range(desk.shards.begin, desk.shards.end):
        t.losses[shard * LOSS_SPACING] += output_error_signals(
            &desk.layers[t.depth], targets, &t.settings.loss, t.row_weights, scale,
            shard_rows(block.rows, shard, desk.shard_count), &desk.scratch)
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
        if t.parameters[number].partials != NULL:
            for shard in range(desk.shards.begin, desk.shards.end):
                shard_descent(&t.parameters[number], shard,
                              shard_rows(block.rows, shard, desk.shard_count))


cdef void learn(const Training* t, Desk* desk, const Block* block, const Step* step) noexcept nogil:
    # The second phase.
    cdef const Duty* duty
    cdef int number
    if t.sparse_columns.extents != NULL:
        transpose_sparse(&desk.layers[0].y, desk.duties[1].weights.rows, &t.sparse_columns)
    for number in range(t.depth, 0, -1):
        duty = &desk.duties[number]
        update(&t.parameters[2 * number - 2], step[0], block.rows, desk.shard_count,
               duty.weights, &desk.scratch)
        update(&t.parameters[2 * number - 1], step[0], block.rows, desk.shard_count,
               duty.biases, &desk.scratch)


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
            learn(t, desk, &block, &step)
        barrier(me)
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

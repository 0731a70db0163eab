# Training's private memory, and the boundary at which its shapes are checked.

cimport cython
from libc.math cimport INFINITY, log as scalar_log, log1p as scalar_log1p
from libc.stdint cimport int64_t
from libc.string cimport memset

from bpfast.engine.simd cimport LANES, real
from bpfast.engine.source cimport Source
from bpfast.engine.team cimport Team

import numpy as np

DTYPE = np.dtype(np.float32 if sizeof(real) == 4 else np.float64)
cdef double EPSILON = np.finfo(DTYPE).eps, TINY = np.finfo(DTYPE).tiny

cdef enum:
    DRIFT = -1               # in place of a moment's number
    # A block's outputs and error signals should fit the second cache, within these bounds.
    BLOCK_BYTES = 1 << 20
    LEAST_BLOCK = 384
    LARGEST_BLOCK = 1024
    # Past this many bytes a block shrinks to fit, so that very wide rows stay affordable.
    MOST_BLOCK_BYTES = 1 << 26
    # The sparsity term needs the first layer's outputs twice. This much is kept, the rest redone.
    KEPT_BYTES = 1 << 24
    # Bytes between two threads' memory: further than a prefetcher runs past an array's end.
    DESK_GAP = 1 << 14


def block_rows(sizes, Py_ssize_t batch_size, bint sparse):
    """The most rows that go through a network of these layer sizes at once."""
    values = 2 * sum(sizes[1:]) + (0 if sparse else sizes[0]) + LANES * len(sizes)
    row_bytes = sizeof(real) * values
    rows = min(max(BLOCK_BYTES // row_bytes, LEAST_BLOCK), LARGEST_BLOCK)
    return min(batch_size, rows, max(MOST_BLOCK_BYTES // row_bytes, 4 * FEW_ROWS))


def most_threads(sizes, Py_ssize_t batch_size, bint sparse):
    """The threads that a step has parts for: shards of its rows, or units of its largest layer."""
    rows = block_rows(sizes, batch_size, sparse)
    weights = max([float(fan_in) * fan_out for fan_in, fan_out in zip(sizes, sizes[1:])])
    return max(count_shards(rows), int(most_sharers(weights, rows)))


cdef real* take_zero_reals(Arena* arena, size_t count) noexcept nogil:
    return <real*>take_zeros(arena, count, sizeof(real))


cdef int check_shapes(const real[:, ::1] weights, const real[::1] biases, Py_ssize_t fan_in,
                      Py_ssize_t fan_out) except -1:
    if weights is None or biases is None:
        raise ValueError("A layer needs both weights and biases.")
    if weights.shape[0] != fan_in or weights.shape[1] != fan_out or biases.shape[0] != fan_out:
        raise ValueError(
            f"A layer has weights of shape ({weights.shape[0]}, {weights.shape[1]}) and "
            f"{biases.shape[0]} biases, but needs ({fan_in}, {fan_out}) and {fan_out}."
        )
    return 0


@cython.final
@cython.auto_pickle(False)
cdef class Workspace:
    """A network's weights, solver state and batch, laid out for the kernels.

    `plan` is a `bpfast.engine.Plan`. While it trains, other threads may only read it.
    """

    cdef Training t
    cdef readonly object plan
    cdef Source inputs
    cdef const Py_ssize_t[::1] order
    cdef object memory, data, rate_factors
    cdef readonly int moments
    cdef int threads
    cdef Py_ssize_t replica_size
    cdef bint busy, configured

    def __cinit__(self, plan):
        cdef Arena arena = Arena(NULL, 0)
        cdef char[::1] memory
        sizes = plan.layer_sizes
        if len(sizes) < 2 or min(sizes) < 1 or plan.batch_size < 1 or plan.threads < 1:
            raise ValueError(f"{plan} is not a valid plan.")
        if max(sizes) * max(max(sizes), plan.threads, LARGEST_BLOCK) + plan.stored >= 1 << 52:
            raise MemoryError(f"Layers of {sizes} units cannot fit in memory.")
        self.plan, self.threads, self.moments = plan, plan.threads, RULES[plan.rule][1]
        self.t.depth, self.t.batch_size = len(sizes) - 1, plan.batch_size
        self.t.capacity = block_rows(sizes, plan.batch_size, plan.sparse)
        layers = np.zeros(len(sizes) * sizeof(Layer) + 2 * self.t.depth * sizeof(Parameter)
                          + self.threads * sizeof(Desk*), np.int8)
        memory = layers
        self.t.layers = <Layer*>&memory[0]
        self.t.parameters = <Parameter*>(self.t.layers + self.t.depth + 1)
        self.t.desks = <Desk**>(self.t.parameters + 2 * self.t.depth)
        self.lay_out(&arena)
        memory = np.empty(arena.used + CACHE_LINE, np.int8)
        arena = arena_in(&memory[0], arena.used)
        self.lay_out(&arena)
        self.memory = layers, memory

    cdef Parameter take_parameter(self, Arena* arena, Py_ssize_t height, Py_ssize_t width,
                                  Py_ssize_t shards) noexcept:
        cdef Parameter p
        cdef int moment
        memset(&p, 0, sizeof(p))
        p.values, p.size = Panels(NULL, height, width, PANEL, False), height * padded(width)
        p.values.data = take_zero_reals(arena, p.size)
        for moment in range(self.moments):
            p.moments[moment] = take_zero_reals(arena, p.size)
        if self.t.batch_size > self.t.capacity:
            p.earlier, p.carry = take_zero_reals(arena, p.size), take_zero_reals(arena, p.size)
        if self.plan.drift:
            p.drift = take_zero_reals(arena, p.size)
        p.shards, p.place = shards, self.replica_size
        if shards > 1:
            self.replica_size += p.size
        p.penalties = <double*>take_zeros(arena, penalty_count(&p), sizeof(double))
        return p

    cdef int lay_out_layer(self, Arena* arena, int number) except -1:
        cdef Layer* layer = &self.t.layers[number]
        cdef Parameter* weights = &self.t.parameters[2 * number - 2]
        cdef Py_ssize_t rows = self.t.capacity, fan_in = (layer - 1).y.width
        cdef Py_ssize_t fan_out = self.plan.layer_sizes[number]
        cdef bint sparse = number == 1 and self.plan.sparse
        cdef Py_ssize_t shards = 1 if sparse else count_layer_shards(fan_in, fan_out, rows)
        layer.activation = ACTIVATIONS[self.plan.activations[number - 1]]
        if layer.activation == SOFTMAX and number < self.t.depth:
            raise ValueError("Only the output layer can be a softmax.")
        layer.y, layer.delta = take_rows(arena, rows, fan_out), take_rows(arena, rows, fan_out)
        layer.transposed = not sparse and is_narrow(fan_in, fan_out)
        if layer.transposed:
            weights[0] = self.take_parameter(arena, fan_out, fan_in, shards)
        else:
            weights[0] = self.take_parameter(arena, fan_in, fan_out, shards)
        weights[1] = self.take_parameter(arena, 1, fan_out, shards)
        layer.weights, layer.biases = weights[0].values, weights[1].values.data
        return 0

    cdef int lay_out(self, Arena* arena) except -1:
        cdef Training* t = &self.t
        cdef Py_ssize_t inputs = self.plan.layer_sizes[0], units = self.plan.layer_sizes[1]
        cdef Py_ssize_t shards = count_shards(t.capacity)
        cdef int number
        self.replica_size = 0
        if self.plan.sparse:
            t.layers[0].y = take_sparse_rows(arena, t.capacity, inputs, self.plan.stored)
            t.sparse_columns = take_sparse_rows(arena, inputs, t.capacity, self.plan.stored)
        else:
            t.layers[0].y = take_rows(arena, t.capacity, inputs)
        for number in range(1, t.depth + 1):
            self.lay_out_layer(arena, number)
        t.losses = <double*>take_zeros(arena, shards * LOSS_SPACING, sizeof(double))
        if self.plan.sparsity:
            t.layers[1].penalty = take_zero_reals(arena, padded(units))
            t.unit_sums = <double*>take_zeros(arena, shards * units, sizeof(double))
            t.kept = take_rows(
                arena, min(t.batch_size, KEPT_BYTES // padded(units) // <int>sizeof(real)), units)
            t.unit_means = <double*>take_zeros(arena, units, sizeof(double))
        replicas = <real**>take(arena, self.threads, sizeof(real*))
        for number in range(self.threads):
            self.lay_out_desk(arena, number, replicas)
        return 0

    cdef Layer take_rows_apart(self, Arena* arena, int thread, int number) noexcept:
        # The layer, with rows of the thread's own wherever some size of team can use them.
        # The first thread has the common rows to itself once the others have left.
        cdef const Training* t = &self.t
        cdef Layer layer = t.layers[number]
        cdef bint works = 0 < thread < count_shards(t.capacity) and self.plan.rule != "signals"
        cdef Py_ssize_t most_own = t.capacity // 2 + 2
        if number == 0 and thread > 0 and is_small_input(&layer.y):
            layer.y = take_rows(arena, t.capacity, layer.y.width)
        elif works and (number == t.depth or t.parameters[2 * number].shards > 1):
            layer.y = take_rows(arena, most_own, layer.y.width)
        if works and number > 0 and t.parameters[2 * number - 2].shards > 1:
            layer.delta = take_rows(arena, most_own, layer.y.width)
        return layer

    cdef int lay_out_desk(self, Arena* arena, int thread, real** replicas) except -1:
        cdef Training* t = &self.t
        cdef Py_ssize_t shards = count_shards(t.capacity)
        cdef Desk desk
        cdef Layer apart
        cdef int number
        take(arena, DESK_GAP * (self.threads > 1), 1)
        t.desks[thread] = <Desk*>take(arena, 1, sizeof(Desk))
        memset(&desk, 0, sizeof(desk))
        desk.layers = <Layer*>take_zeros(arena, t.depth + 1, sizeof(Layer))
        desk.apart = <Layer*>take(arena, t.depth + 1, sizeof(Layer))
        desk.parameters = <Parameter*>take(arena, 2 * t.depth, sizeof(Parameter))
        desk.duties = <Duty*>take(arena, t.depth + 1, sizeof(Duty))
        desk.targets = take_rows(arena, t.capacity, t.layers[t.depth].y.width)
        desk.row_weights = take_reals(arena, t.capacity)
        desk.unit_totals = take_reals(arena, padded(t.layers[1].y.width) * self.plan.sparsity)
        for number in range(t.depth + 1):
            apart = self.take_rows_apart(arena, thread, number)
            if arena.memory != NULL:
                desk.apart[number] = apart
        desk.scratch = take_scratch(arena, t.capacity, max(self.plan.layer_sizes), shards)
        replica = take_reals(arena, self.replica_size * (1 < self.threads and thread < shards))
        if arena.memory != NULL:
            desk.replicas.of, replicas[thread] = replicas, replica
            t.desks[thread][0] = desk
        return 0

    cdef int check_idle(self) except -1:
        if self.busy:
            raise RuntimeError("This model is already being trained.")
        return 0

    cdef Panels panels(self, int index, int moment) except *:
        cdef Panels panels = self.t.parameters[index].values
        if moment == DRIFT and self.plan.drift:
            panels.data = self.t.parameters[index].drift
            return panels
        if not 0 <= moment <= self.moments:
            raise ValueError(f"This solver has {self.moments} moments, not {moment}.")
        if moment:
            panels.data = self.t.parameters[index].moments[moment - 1]
        return panels

    cdef int exchange(self, weights, biases, int moment, bint inwards) except -1:
        cdef const real[:, ::1] w
        cdef const real[::1] b
        cdef real[:, ::1] writable_w
        cdef real[::1] writable_b
        cdef const Layer* layer
        cdef Panels matrix, vector
        cdef int number
        if inwards:
            self.check_idle()
            self.t.cursor.threads = 0
        for number in range(self.t.depth):
            layer = &self.t.layers[number + 1]
            if inwards:
                w, b = weights[number], biases[number]
            else:
                writable_w, writable_b = weights[number], biases[number]
                w, b = writable_w, writable_b
            check_shapes(w, b, (layer - 1).y.width, layer.y.width)
            matrix, vector = self.panels(2 * number, moment), self.panels(2 * number + 1, moment)
            if inwards:
                import_panels(&matrix, layer.transposed, &w[0, 0])
                import_panels(&vector, False, &b[0])
            else:
                export_panels(&matrix, layer.transposed, &writable_w[0, 0])
                export_panels(&vector, False, &writable_b[0])
        return 0

    def load(self, weights, biases, int moment=0):
        """Copy in the weights and biases, or the solver's first or second moment of each.

        Returns `is_finite()`.
        """
        self.exchange(weights, biases, moment, True)
        return self.is_finite()

    def store(self, weights, biases, int moment=0):
        """The reverse of `load`. The rule "gradient" keeps the gradient as its first moment."""
        self.exchange(weights, biases, moment, False)

    cpdef bint is_finite(self) noexcept:
        """Whether all weights and biases are."""
        cdef int index
        for index in range(2 * self.t.depth):
            if not all_finite(self.t.parameters[index].values.data, self.t.parameters[index].size):
                return False
        return True

    def configure(self, objective, solver):
        """Take the settings of an `Objective` and a `Solver`."""
        cdef Settings* s = &self.t.settings
        cdef const double[::1] factors = solver.rate_factors
        cdef const double[::1] means = objective.unit_means
        cdef Py_ssize_t unit
        self.check_idle()
        if objective.sparsity_weight and not (self.plan.sparsity and self.t.depth > 1):
            raise ValueError("The sparsity term needs a hidden layer, and a plan that has it.")
        if objective.drift is not None:
            self.exchange(objective.drift[0], objective.drift[1], DRIFT, True)
        s.loss = Loss(LOSSES[objective.loss], objective.loss_shape, 0, INFINITY)
        if objective.clipped:
            s.loss.least_surprise = -scalar_log1p(-EPSILON)
            s.loss.most_surprise = -scalar_log(EPSILON)
        s.averaged, s.mean_weight = objective.reduction == "mean", objective.mean_weight
        s.weight_decay, s.alpha = objective.weight_decay, objective.alpha
        s.sparsity_target, s.sparsity_weight = objective.sparsity_target, objective.sparsity_weight
        s.dropout, s.seed = objective.dropout, objective.dropout_seed
        s.means_given = means is not None and s.sparsity_weight != 0
        if s.means_given:
            if means.shape[0] != self.t.layers[1].y.width:
                raise ValueError("There must be one mean for each unit of the first hidden layer.")
            for unit in range(means.shape[0]):
                self.t.unit_means[unit] = means[unit]
        s.step.rule, s.step.rate = RULES[self.plan.rule][0], solver.learning_rate
        s.step.momentum, s.step.beta_2 = solver.momentum, solver.beta_2
        s.step.epsilon, s.step.shrinkage = max(TINY, <double>solver.epsilon), solver.decoupled_decay
        self.rate_factors, s.rate_factors = factors, NULL
        if factors is not None and factors.shape[0]:
            s.rate_factors, s.rate_count = &factors[0], factors.shape[0]
        s.error_factor, self.configured = objective.error_factor, True

    def set_learning_rate(self, double rate):
        self.check_idle()
        self.t.settings.step.rate = rate

    def bind(self, Source x not None, Source t not None, const double[::1] sample_weight,
             const Py_ssize_t[::1] order):
        """Train on these rows, in `order`. It may change between calls."""
        cdef Training* training = &self.t
        cdef Py_ssize_t row, height = x.table.height
        self.check_idle()
        self.data = None
        if (x.table.width != training.layers[0].y.width or t.table.height != height
                or t.table.width != training.layers[training.depth].y.width
                or (sample_weight is not None and sample_weight.shape[0] != height)
                or x.is_sparse != self.plan.sparse
                or (x.is_sparse and x.most_stored(training.capacity) > self.plan.stored)):
            raise ValueError(f"Inputs {x.shape} and targets {t.shape} do not fit {self.plan}.")
        check_readable(&x.table)
        check_readable(&t.table)
        if order is not None:
            x.check_order(&order[0], order.shape[0])
            # A block has room only for the values of different rows.
            if x.is_sparse and np.bincount(order).max(initial=0) > 1:
                raise ValueError("An order may not repeat a sparse row.")
        training.x, training.t, training.self_taught = x.table, t.table, x is t and not x.is_sparse
        training.sample_weight = &sample_weight[0] if sample_weight is not None else NULL
        training.order = &order[0] if order is not None else NULL
        training.row_count = order.shape[0] if order is not None else height
        training.cursor.row = training.row_count
        for row in range(training.capacity):
            for thread in range(self.threads):
                training.desks[thread].row_weights[row] = 1
        self.inputs, self.order, self.data = x, order, (t, sample_weight)

    def unbind(self):
        """Let go of the rows."""
        self.check_idle()
        self.inputs, self.order, self.data = None, None, None

    @property
    def dtype(self):
        return DTYPE

    @property
    def steps(self):
        """The number of updates made."""
        return self.t.cursor.steps

    @steps.setter
    def steps(self, int64_t steps):
        self.check_idle()
        self.t.cursor.steps = max(steps, 0)

    def rewind(self):
        """Begin an epoch, and drop what an unfinished one had summed."""
        self.check_idle()
        begin_epoch(&self.t)

    def advance(self, Py_ssize_t rows, Team team not None, int threads):
        """Train on the next `rows` rows and to the end of their block. Returns how many."""
        cdef Training* t = &self.t
        cdef Py_ssize_t before = t.cursor.row
        self.check_idle()
        if self.data is None or not self.configured:
            raise RuntimeError("The workspace needs rows and settings first.")
        t.pause_at = before + min(max(rows, 0), t.row_count - before)
        # Python has run since the last look. A call may read ahead to the end of its last batch.
        if t.order != NULL:
            self.inputs.check_order(t.order + before, t.pause_at - before
                                    + min(t.batch_size, t.row_count - t.pause_at))
        self.busy = True
        with nogil:
            team.run(train, t, min(threads, self.threads))
        t.cursor, self.busy = t.reached, False
        return t.cursor.row - before

    def loss(self):
        """The objective of the rows since `rewind`, each taken before its update."""
        return epoch_loss(&self.t)

    def store_error_signals(self, int number, real[:, ::1] target not None):
        """Copy out a layer's error signals for the first rows of the last block."""
        cdef Py_ssize_t row
        if not (1 <= number <= self.t.depth and target.shape[0] <= self.t.capacity
                and target.shape[1] == self.t.layers[number].y.width):
            raise ValueError(f"The array does not fit layer {number}.")
        for row in range(target.shape[0]):
            copy_unpadded(&target[row, 0], row_of(&self.t.layers[number].delta, row),
                          target.shape[1])

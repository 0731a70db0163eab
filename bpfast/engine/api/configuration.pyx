# From an Objective and an Update to the kernels' settings. What is refused changes nothing.
#
# Needs: matmul/layout, ops/node, ops/activation, losses, solvers, schedule/program,
#     schedule/training, schedule/memory, api/arrays

from libc.math cimport INFINITY, log as scalar_log, log1p as scalar_log1p
from libc.string cimport memset

from bpfast.engine.platform.simd cimport real

import numpy as np

cdef double EPSILON = np.finfo(DTYPE).eps, TINY = np.finfo(DTYPE).tiny


cdef Loss loss_from(objective, str activation) except *:
    cdef Loss loss = Loss(look_up(LOSSES, objective.loss, "loss"), ACTIVATIONS[activation],
                          objective.loss_shape, 0, INFINITY, objective.label_smoothing, NULL)
    matched = MATCHED_ACTIVATIONS.get(objective.loss)
    if matched is not None and activation not in matched:
        raise ValueError(f"The loss {objective.loss!r} needs an output activation among "
                         f"{matched}, not {activation!r}.")
    if loss.smoothing != 0 and activation not in MATCHED_ACTIVATIONS["cross_entropy"]:
        raise ValueError(f"label_smoothing needs a sigmoid or a softmax, not {activation!r}.")
    if objective.clipped:
        loss.least_surprise, loss.most_surprise = -scalar_log1p(-EPSILON), -scalar_log(EPSILON)
    return loss


cdef int read_objective(Training* t, Settings* s, objective, PlannedGraph planned_graph,
                        str activation) except -1:
    # Writes to `t` only after every check.
    cdef const double[::1] means = objective.unit_means
    cdef const double[:, :] weights = objective.output_weights
    cdef double target = objective.sparsity_target, weight = objective.sparsity_weight
    cdef Py_ssize_t row, unit
    s.loss = loss_from(objective, activation)
    s.averaged, s.mean_weight = objective.reduction == "mean", objective.mean_weight
    s.weight_decay, s.alpha = objective.weight_decay, objective.alpha
    s.dropout, s.noise, s.seed = objective.dropout, objective.noise, objective.dropout_seed
    s.error_factor = objective.error_factor
    if s.noise != 0 and "noise" not in planned_graph.kinds:
        raise ValueError("noise needs a graph with a noise operation.")
    if weight != 0 and t.program.sparsity == NONE:
        raise ValueError("sparsity_weight needs a graph with a sparsity operation.")
    if weight != 0 and means is not None and means.shape[0] != t.sparsity.units:
        raise ValueError(f"unit_means has {means.shape[0]} values, but needs {t.sparsity.units}.")
    if weights is not None:
        if s.loss.kind != CROSS_ENTROPY or s.loss.activation != SIGMOID:
            raise ValueError("output_weights needs cross-entropy under a sigmoid.")
        if weights.shape[0] != 2 or weights.shape[1] != t.program.outputs:
            raise ValueError(f"output_weights must have the shape (2, {t.program.outputs}).")
        s.loss.output_weights = &t.output_weights
        for row in range(2):
            for unit in range(padded(t.program.outputs)):
                row_of(&t.output_weights, row)[unit] = (
                    weights[row, unit] if unit < t.program.outputs else 0)
    t.sparsity.target, t.sparsity.weight = target, weight
    t.sparsity.means_given = weight != 0 and means is not None
    if t.sparsity.means_given:
        for unit in range(t.sparsity.units):
            t.sparsity.means[unit] = means[unit]
    elif weight == 0 and t.program.sparsity != NONE:
        memset(t.sparsity.penalty, 0, t.sparsity.units * sizeof(real))
    return 0


cdef int read_update(Settings* s, update, const Needs* needs) except -1:
    cdef Step* step = &s.step
    step.rate, step.momentum, step.beta_2 = update.learning_rate, update.momentum, update.beta_2
    step.muon_momentum, step.muon_steps = update.muon_momentum, update.muon_steps
    # Even after AdamW's correction, epsilon must not be flushed to zero.
    step.epsilon = max(TINY if step.rule == ADAM else TINY / EPSILON, <double>update.epsilon)
    step.shrinkage, step.average = update.decoupled_decay, update.average
    s.schedule = Schedule(update.first_step, update.warmup_steps, update.cosine_steps)
    s.clip_norm = update.clip_norm
    if step.muon_steps < 1:
        raise ValueError(f"muon_steps must be at least 1, not {step.muon_steps}.")
    if s.clip_norm != 0 and not needs.clips:
        raise ValueError("clip_norm needs a plan that clips.")
    if step.average != 0 and not needs.averages:
        raise ValueError("average needs a plan that averages.")
    return 0

"""The engine again in plain float64 NumPy, as the oracle: a graph, its losses and its solvers.

A new activation, loss, solver or operation gets one row in its table here. The kernel tests run
over these tables.
"""

from types import SimpleNamespace

import numpy as np
from scipy.special import expit, log_expit, log_softmax, ndtr, softmax, xlogy

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _elu(s, alpha=1.0):
    return np.where(s > 0, s, alpha * np.expm1(np.minimum(s, 0)))


def _elu_slope(s, alpha=1.0):
    return np.where(s > 0, 1, alpha * np.exp(np.minimum(s, 0)))


# Each activation and its derivative, both as functions of s.
ACTIVATIONS = {
    "identity": (lambda s: s, np.ones_like),
    "sigmoid": (expit, lambda s: expit(s) * expit(-s)),
    "tanh": (np.tanh, lambda s: 1 - np.tanh(s) ** 2),
    "relu": (lambda s: np.maximum(s, 0), lambda s: s > 0),
    "leaky_relu": (lambda s: np.where(s > 0, s, s / 100), lambda s: np.where(s > 0, 1, 0.01)),
    "elu": (_elu, _elu_slope),
    "selu": (
        lambda s: SELU_SCALE * _elu(s, SELU_ALPHA),
        lambda s: SELU_SCALE * _elu_slope(s, SELU_ALPHA),
    ),
    "softplus": (lambda s: np.logaddexp(0, s), expit),
    "gelu": (
        lambda s: s * ndtr(s),
        lambda s: ndtr(s) + s * np.exp(-s * s / 2) / np.sqrt(2 * np.pi),
    ),
    "silu": (lambda s: s * expit(s), lambda s: expit(s) * (1 + s * expit(-s))),
    "exp": (np.exp, np.exp),
    "softmax": (lambda s: softmax(s, axis=1), None),
}
HIDDEN = [name for name in ACTIVATIONS if name not in ("exp", "softmax")]
OUTPUTS = ["identity", "sigmoid", "tanh", "exp", "softmax"]

# Each loss of the output y, the target t and its shape q, and minus its derivative by y.
LOSSES = {
    "squared_error": (lambda y, t, q: (t - y) ** 2 / 2, lambda y, t, q: t - y),
    "absolute_error": (lambda y, t, q: abs(t - y), lambda y, t, q: np.sign(t - y)),
    "huber": (
        lambda y, t, q: np.where(abs(t - y) <= q, (t - y) ** 2 / 2, q * (abs(t - y) - q / 2)),
        lambda y, t, q: np.clip(t - y, -q, q),
    ),
    "quantile": (
        lambda y, t, q: np.maximum(q * (t - y), (q - 1) * (t - y)),
        lambda y, t, q: q * (t > y) + (q - 1) * (t < y),
    ),
    "linear": (lambda y, t, q: -t * y, lambda y, t, q: t),
}
# The losses that match an activation, as (E, -dE/ds). The rows of w weigh negatives and positives.
MATCHED_LOSSES = {
    ("sigmoid", "cross_entropy"): lambda s, y, t, w: (
        -w[1] * t * log_expit(s) - w[0] * (1 - t) * log_expit(-s),
        w[1] * t * (1 - y) - w[0] * (1 - t) * y,
    ),
    ("softmax", "cross_entropy"): lambda s, y, t, w: (-t * log_softmax(s, axis=1), t - y),
    ("exp", "poisson"): lambda s, y, t, w: (xlogy(t, t) - t * s - t + y, t - y),
}
PAIRINGS = [(output, loss) for output in OUTPUTS for loss in LOSSES] + list(MATCHED_LOSSES)


def mix(x):
    x = np.atleast_1d(x).astype(np.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def fingerprints(X):
    with np.errstate(over="ignore"):
        single = np.asarray(X).astype(np.float32)
    bits = np.where(abs(single) < np.finfo(np.float32).tiny, 0, single).view(np.uint32)
    terms = (bits ^ (bits >> 23)) * (mix(np.arange(X.shape[1]) + 1) | 1)
    return mix((terms ^ (terms >> 15)).sum(axis=1, dtype=np.uint32))


def draws(seed, step, stream, shape):
    """Uniform on [0, 1), in steps of 2 ** -24."""
    rows, units = (np.arange(count, dtype=np.uint32) for count in shape)
    keys = mix(mix(mix(mix(seed) + step) + np.uint32(stream % 2**32)) + rows)
    return (mix(keys[:, None] + units * np.uint32(0x9E3779B9)) >> 8) / 2**24


def normal_draws(seed, step, shape):
    radius, angle = (draws(seed, step, stream, shape) for stream in (0, -1))
    return np.sqrt(-2 * np.log(radius + 2**-24)) * np.sin(np.pi * (angle - 0.5 + 2**-25))


# An operation takes the run, its function's name, its inputs and its parameters. It returns its
# output, and a function from that output's gradient to those of the inputs and parameters.
def _dense(run, function, x, weights, biases):
    return x @ weights + biases, lambda g: (g @ weights.T, x.T @ g, g.sum(axis=0))


def _norm(run, function, x, gains, shifts):
    scale = 1 / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    z = (x - x.mean(axis=1, keepdims=True)) * scale

    def backward(g):
        e = g * gains
        centred = e - e.mean(axis=1, keepdims=True) - z * (e * z).mean(axis=1, keepdims=True)
        return scale * centred, (g * z).sum(axis=0), g.sum(axis=0)

    return gains * z + shifts, backward


def _periodic(run, function, x, frequencies, phases, maps):
    numbers = x[:, : len(frequencies), None]
    angles = 2 * np.pi * (frequencies * numbers + phases)
    values = np.einsum("rcf,vcf->rvc", np.cos(angles), maps)

    def backward(g):
        e = g[:, x.shape[1] :].reshape(values.shape)
        by_phase = -2 * np.pi * np.sin(angles) * np.einsum("rvc,vcf->rcf", e, maps)
        by_map = np.einsum("rvc,rcf->vcf", e, np.cos(angles))
        return np.nan, (by_phase * numbers).sum(axis=0), by_phase.sum(axis=0), by_map

    return np.hstack([x, values.reshape(len(x), -1)]), backward


def _scale(run, function, x, scales):
    return scales * x, lambda g: (scales * g, (g * x).sum(axis=0))


def _lookup(run, function, x, weights, scales):
    scaled = scales * run.levels
    return x + scaled @ weights, lambda g: (g, scaled.T @ g, (run.levels * (g @ weights.T)).sum(0))


def _activation(run, function, x):
    f, slope = ACTIVATIONS[function]
    return f(x), lambda g: (g * slope(x),)


def _dropout(run, function, x):
    run.dropouts += 1
    keep = 1 - run.objective.dropout
    factors = (draws(run.objective.dropout_seed, run.step, run.dropouts, x.shape) < keep) / keep
    return x * factors, lambda g: (g * factors,)


def _noise(run, function, x):
    noise = run.objective.noise * normal_draws(run.objective.dropout_seed, run.step, x.shape)
    return x + noise, lambda g: (g,)


def _add(run, function, x, other):
    return x + other, lambda g: (g, g)


def _sparsity(run, function, x):
    target, weight, means = (
        run.objective.sparsity_target,
        run.objective.sparsity_weight,
        run.objective.unit_means,
    )
    if not weight:
        return x, lambda g: (g,)
    mean = x.mean(axis=0) if means is None else means
    divergence = xlogy(target, target / mean) + xlogy(1 - target, (1 - target) / (1 - mean))
    run.penalty += weight * divergence.sum()
    return x, lambda g: (g + weight / len(x) * ((1 - target) / (1 - mean) - target / mean),)


OPERATIONS = {
    "dense": _dense,
    "norm": _norm,
    "periodic": _periodic,
    "scale": _scale,
    "lookup": _lookup,
    "activation": _activation,
    "dropout": _dropout,
    "noise": _noise,
    "add": _add,
    "sparsity": _sparsity,
}


def forward(graph, arrays, X, objective=None, step=0):
    """The run, whose `values` are those of every buffer."""
    run = SimpleNamespace(objective=objective, step=step, dropouts=0, penalty=0, backwards=[])
    levels = sum(len(arrays[o.parameters[0]]) for o in graph.operations if o.kind == "lookup")
    leading, run.levels = np.hsplit(np.asarray(X, float), [graph.inputs - levels])
    run.values = [leading]
    for kind, inputs, places, function in graph.operations:
        operands = [run.values[i] for i in inputs] + [np.asarray(arrays[p], float) for p in places]
        output, backward = OPERATIONS[kind](run, function, *operands)
        run.values.append(output)
        run.backwards.append(backward)
    return run


def output_error_signals(activation, objective, s, y, t):
    """Each output's loss, and its error signal."""
    smoothing = objective.label_smoothing
    t = t * (1 - smoothing) + smoothing / (t.shape[1] if activation == "softmax" else 2)
    if (activation, objective.loss) in MATCHED_LOSSES:
        weights = (1, 1) if objective.output_weights is None else objective.output_weights
        return MATCHED_LOSSES[activation, objective.loss](s, y, t, weights)
    loss, error = (f(y, t, objective.loss_shape) for f in LOSSES[objective.loss])
    if activation == "softmax":
        return loss, y * (error - (error * y).sum(axis=1, keepdims=True))
    return loss, error * ACTIVATIONS[activation][1](s)


def backpropagate(graph, arrays, objective, X, T, sample_weight=None, step=0):
    """A batch's loss, its gradient for each parameter, and each buffer's error signals."""
    run = forward(graph, arrays, X, objective, step)
    scale = 1 / objective.mean_weight / (len(X) if objective.reduction == "mean" else 1)
    row_scale = scale * (1 if sample_weight is None else sample_weight[:, None])
    errors, signal = output_error_signals(
        graph.operations[-1].function, objective, *run.values[-2:], np.asarray(T, float)
    )
    decay = objective.weight_decay + objective.alpha * scale
    loss, gradient = (row_scale * errors).sum() + run.penalty, []
    for parameter, array in zip(graph.parameters, arrays, strict=True):
        gradient.append(decay * parameter.decay_factor * np.asarray(array, float))
        loss += (gradient[-1] * array).sum() / 2
    by_buffer = [0] * (len(graph.operations) - 1) + [-row_scale * signal]
    for number in reversed(range(len(graph.operations) - 1)):
        _, inputs, places, _ = graph.operations[number]
        parts = run.backwards[number](by_buffer[number + 1])
        for buffer, part in zip(inputs, parts, strict=False):
            by_buffer[buffer] = by_buffer[buffer] + part
        for place, part in zip(places, parts[len(inputs) :], strict=True):
            gradient[place] += part
    return loss, gradient, [-part for part in by_buffer]


# A solver takes the update's settings, the rate, the gradient, its own state and the steps made.
# It returns the change to the weights.
def _momentum(update, rate, g, state, step):
    state["v"] = update.momentum * state.get("v", 0) - rate * g
    return state["v"]


def _nesterov(update, rate, g, state, step):
    return update.momentum * _momentum(update, rate, g, state, step) - rate * g


def _corrected_moments(update, g, state, step):
    state["m"] = update.momentum * state.get("m", 0) + (1 - update.momentum) * g
    state["v"] = update.beta_2 * state.get("v", 0) + (1 - update.beta_2) * g**2
    correction = np.sqrt(1 - update.beta_2 ** (step + 1))
    return state["m"] / (1 - update.momentum ** (step + 1)), np.sqrt(state["v"]), correction


def _adam(update, rate, g, state, step):
    m, root, correction = _corrected_moments(update, g, state, step)
    return -rate * correction * m / (root + update.epsilon)


def _adamw(update, rate, g, state, step):
    m, root, correction = _corrected_moments(update, g, state, step)
    return -rate * m / (root / correction + update.epsilon)


def orthogonalized(matrix, steps=5):
    x = matrix / max(np.linalg.norm(matrix), 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def _muon(update, rate, g, state, step):
    if not state["parameter"].hidden_matrix:
        return _adamw(update, rate, g, state, step)
    momentum = update.muon_momentum
    state["m"] = momentum * state.get("m", 0) + (1 - momentum) * g
    direction = orthogonalized(momentum * state["m"] + (1 - momentum) * g, update.muon_steps)
    return -rate * 0.2 * np.sqrt(max(g.shape)) * direction


def _rprop(update, rate, g, state, step):
    turn = np.sign(g) * np.sign(state.get("g", 0))
    size = state.get("size", rate) * np.select([turn > 0, turn < 0], [1.2, 0.5], 1)
    state["size"], state["g"] = np.clip(size, 1e-12, 50), np.where(turn < 0, 0, g)
    return -np.sign(state["g"]) * state["size"]


SOLVERS = {
    "sgd": lambda update, rate, g, state, step: -rate * g,
    "momentum": _momentum,
    "nesterov": _nesterov,
    "adam": _adam,
    "adamw": _adamw,
    "muon": _muon,
    "rprop": _rprop,
}


def rate_factor(update, step):
    t, warmup, total = step - update.first_step, update.warmup_steps, update.cosine_steps
    if t < warmup:
        return min(1, (t + 1) / warmup)
    return (1 + np.cos(np.pi * min(1, (t - warmup) / (total - warmup)))) / 2 if total else 1


def train(graph, arrays, objective, rule, update, batch_size, X, T, sample_weight, epochs):
    """The trained arrays, or their running mean, and each epoch's loss. Rows keep their order."""
    arrays = [np.array(array, float) for array in arrays]
    states, losses, step, means = [{"parameter": p} for p in graph.parameters], [], 0, None
    for _ in range(epochs):
        losses.append(0)
        for start in range(0, len(X), batch_size):
            rows = slice(start, start + batch_size)
            weight = None if sample_weight is None else sample_weight[rows]
            loss, gradient, _ = backpropagate(
                graph, arrays, objective, X[rows], T[rows], weight, step
            )
            losses[-1] += loss * (len(X[rows]) / len(X) if objective.reduction == "mean" else 1)
            if update.clip_norm:
                norm = np.sqrt(sum((g**2).sum() for g in gradient))
                gradient = [g * min(1, update.clip_norm / (norm + 1e-6)) for g in gradient]
            for p, w, g, state in zip(graph.parameters, arrays, gradient, states, strict=True):
                rate = update.learning_rate * rate_factor(update, step) * p.rate_factor
                w *= 1 - rate * update.decoupled_decay * p.decay_factor
                w += SOLVERS[rule](update, rate, g, state, step)
            means = [
                update.average * mean + (1 - update.average) * w
                for mean, w in zip(means or arrays, arrays, strict=True)
            ]
            step += 1
    return means, losses

"""Every kernel again in plain float64 NumPy, as the oracle."""

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax, xlogy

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
    "exp": (np.exp, np.exp),
    "softmax": (lambda s: softmax(s, axis=1), None),
}
HIDDEN = [name for name in ACTIVATIONS if name not in ("exp", "softmax")]
OUTPUTS = ["identity", "sigmoid", "tanh", "exp", "softmax"]

# Each loss of the miss r = t - y with its shape q, and its derivative by r.
DISTANCES = {
    "squared_error": (lambda r, q: r**2 / 2, lambda r, q: r),
    "absolute_error": (lambda r, q: abs(r), lambda r, q: np.sign(r)),
    "huber": (
        lambda r, q: np.where(abs(r) <= q, r**2 / 2, q * (abs(r) - q / 2)),
        lambda r, q: np.clip(r, -q, q),
    ),
    "quantile": (
        lambda r, q: np.maximum(q * r, (q - 1) * r),
        lambda r, q: q * (r > 0) + (q - 1) * (r < 0),
    ),
}
PAIRINGS = [(output, loss) for output in OUTPUTS for loss in DISTANCES] + [
    ("sigmoid", "cross_entropy"),
    ("softmax", "cross_entropy"),
    ("exp", "poisson"),
]


def dropout_factors(rate, seed, step, layer, shape):
    def mix(x):
        x = np.atleast_1d(x).astype(np.uint32)
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
        return x ^ (x >> 16)

    rows, units = (np.arange(count, dtype=np.uint32) for count in shape)
    keys = mix(mix(mix(mix(seed) + step) + layer) + rows)
    draws = mix(keys[:, None] + units * np.uint32(0x9E3779B9)) >> 8
    return (draws < (1 - rate) * 2**24) / (1 - rate)


def forward(weights, biases, activations, X, factors=None):
    """Each layer's sums, and each layer's outputs with the input first."""
    sums, outputs = [], [np.asarray(X, float)]
    for number, (w, b, name) in enumerate(zip(weights, biases, activations, strict=True)):
        sums.append(outputs[-1] @ np.asarray(w, float) + b)
        outputs.append(ACTIVATIONS[name][0](sums[-1]) * (factors[number] if factors else 1))
    return sums, outputs


def output_error_signals(activation, objective, s, y, t):
    """Each output's loss, and its error signal."""
    if objective.loss == "poisson":
        return xlogy(t, t) - t * s - t + y, t - y
    if objective.loss == "cross_entropy" and activation == "softmax":
        return -t * log_softmax(s, axis=1), t - y
    if objective.loss == "cross_entropy":
        return -t * log_expit(s) - (1 - t) * log_expit(-s), t - y
    loss, error = (f(t - y, objective.loss_shape) for f in DISTANCES[objective.loss])
    if activation == "softmax":
        return loss, y * (error - (error * y).sum(axis=1, keepdims=True))
    return loss, error * ACTIVATIONS[activation][1](s)


def backpropagate(weights, biases, activations, objective, X, T, sample_weight=None, step=0):
    """A batch's loss, its gradient for each weight and then each bias array, and the signals."""
    factors = [1] * len(weights)
    if objective.dropout:
        for number, b in enumerate(biases[:-1]):
            factors[number] = dropout_factors(
                objective.dropout, objective.dropout_seed, step, number + 1, (len(X), len(b))
            )
    sums, outputs = forward(weights, biases, activations, X, factors)
    scale = 1 / objective.mean_weight / (len(X) if objective.reduction == "mean" else 1)
    row_scale = scale * (1 if sample_weight is None else sample_weight[:, None])
    errors, signal = output_error_signals(activations[-1], objective, sums[-1], outputs[-1], T)
    decay = objective.weight_decay + objective.alpha * scale
    loss = (row_scale * errors).sum() + decay / 2 * sum((w**2).sum() for w in weights)
    signals = [row_scale * signal]
    for number in range(len(weights) - 1, 0, -1):
        back = signals[0] @ weights[number].T
        if number == 1 and objective.sparsity_weight:
            target, mean = objective.sparsity_target, outputs[1].mean(axis=0)
            divergence = xlogy(target, target / mean) + xlogy(1 - target, (1 - target) / (1 - mean))
            loss += objective.sparsity_weight * divergence.sum()
            back += objective.sparsity_weight / len(X) * (target / mean - (1 - target) / (1 - mean))
        slope = ACTIVATIONS[activations[number - 1]][1](sums[number - 1])
        signals.insert(0, back * slope * factors[number - 1])
    gradient = [decay * w - y.T @ d for w, y, d in zip(weights, outputs, signals, strict=False)]
    return loss, gradient + [-d.sum(axis=0) for d in signals], signals


def update(solver, w, g, state, step, decays):
    """Move one array in place."""
    rate = solver.learning_rate * (1 if solver.rate_factors is None else solver.rate_factors[step])
    if solver.name == "sgd":
        state["v"] = solver.momentum * state.get("v", 0) - rate * g
        w += solver.momentum * state["v"] - rate * g if solver.nesterov else state["v"]
    elif solver.name == "adam":
        state["m"] = solver.momentum * state.get("m", 0) + (1 - solver.momentum) * g
        state["v"] = solver.beta_2 * state.get("v", 0) + (1 - solver.beta_2) * g**2
        w *= 1 - rate * solver.decoupled_decay * decays
        rate *= np.sqrt(1 - solver.beta_2 ** (step + 1)) / (1 - solver.momentum ** (step + 1))
        w -= rate * state["m"] / (np.sqrt(state["v"]) + solver.epsilon)
    else:
        turn = np.sign(g) * np.sign(state.get("g", 0))
        size = state.get("size", rate) * np.select([turn > 0, turn < 0], [1.2, 0.5], 1)
        state["size"], state["g"] = np.clip(size, 1e-12, 50), np.where(turn < 0, 0, g)
        w -= np.sign(state["g"]) * state["size"]


def train(weights, biases, activations, objective, solver, X, T, sample_weight, epochs):
    """The trained weights and then biases, and each epoch's loss. The rows keep their order."""
    arrays = [np.array(array, float) for array in (*weights, *biases)]
    depth, states, losses, step = len(weights), [{} for _ in arrays], [], 0
    batch_size = solver.batch_size or len(X)
    for _ in range(epochs):
        losses.append(0)
        for start in range(0, len(X), batch_size):
            rows = slice(start, start + batch_size)
            loss, gradient, _ = backpropagate(
                arrays[:depth],
                arrays[depth:],
                activations,
                objective,
                X[rows],
                T[rows],
                None if sample_weight is None else sample_weight[rows],
                step,
            )
            losses[-1] += loss * (len(X[rows]) / len(X) if objective.reduction == "mean" else 1)
            for number, (w, g, state) in enumerate(zip(arrays, gradient, states, strict=True)):
                update(solver, w, g, state, step, decays=number < depth)
            step += 1
    return arrays, losses

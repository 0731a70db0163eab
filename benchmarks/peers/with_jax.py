"""JAX: every step of every epoch in one `lax.scan` under `jit`. Compiling is not timed."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import ALPHA, Case
from benchmarks.peers import start
from benchmarks.timing import best_of


def train(case: Case, folder: Path | None, precision: str) -> tuple[float, float]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", precision == "float64")
    _, X, y = case.load(folder, precision)
    activate = {"relu": jax.nn.relu, "tanh": jnp.tanh, "logistic": jax.nn.sigmoid}[case.activation]
    each = jax.tree.map

    def product(h: Any, w: Any) -> Any:
        if precision != "bfloat16":
            return h @ w
        return jnp.dot(
            h.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type=h.dtype
        )

    def loss_of(layers: Any, h: Any, t: Any) -> Any:
        for number, (w, b) in enumerate(layers):
            h = product(activate(h) if number else h, w) + b
        if case.solver == "online":
            return jnp.sum((jax.nn.sigmoid(h) - jax.nn.one_hot(t, h.shape[1])) ** 2) / 2
        if case.sizes[-1] == 1:
            return jnp.mean((h[:, 0] - t) ** 2) / 2
        return -jnp.mean(jnp.sum(jax.nn.log_softmax(h) * jax.nn.one_hot(t, h.shape[1]), axis=1))

    def step(state: Any, x: Any, t: Any) -> Any:
        layers, m, v, count = state
        loss, g = jax.value_and_grad(loss_of)(layers, x, t)
        if case.solver == "online":
            return (each(lambda w, g: w - 0.1 * g, layers, g), m, v, count), loss
        g = [(gw + ALPHA / case.batch * w, gb) for (gw, gb), (w, _) in zip(g, layers, strict=True)]
        if case.solver == "sgd":
            m = each(lambda m, g: 0.9 * m - 1e-3 * g, m, g)
            return (each(lambda w, m, g: w + 0.9 * m - 1e-3 * g, layers, m, g), m, v, count), loss
        count += 1
        rate = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        m = each(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = each(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        layers = each(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), layers, m, v)
        return (layers, m, v, count), loss

    @jax.jit
    def run(layers: Any, X: Any, y: Any, batches: Any) -> Any:
        zeros = each(jnp.zeros_like, layers)
        state = (layers, zeros, zeros, jnp.zeros((), X.dtype))
        return jax.lax.scan(lambda s, rows: step(s, X[rows], y[rows]), state, batches)

    arguments = jax.device_put((start.weights(case, X.dtype), X, y, start.batches(case)))
    jax.block_until_ready(run(*arguments))
    seconds, (_, losses) = best_of(lambda: jax.block_until_ready(run(*arguments)))
    return seconds, start.last_epoch(case, np.asarray(losses))


def autoencoder(X: np.ndarray, units: int, settings: dict[str, Any]) -> tuple[float, float]:
    """A sparse autoencoder's fit: JAX's gradient under SciPy's L-BFGS."""
    import jax
    import jax.numpy as jnp
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    jax.config.update("jax_enable_x64", True)
    width, target = X.shape[1], settings["sparsity_target"]
    size, bound = width * units, np.sqrt(6 / (width + units + 1))
    first = np.r_[
        np.random.RandomState(0).uniform(-bound, bound, 2 * size), np.zeros(units + width)
    ]

    def objective(point: Any, X: Any) -> Any:
        w1, w2, b1, b2 = jnp.split(point, [size, 2 * size, 2 * size + units])
        codes = jax.nn.sigmoid(X @ w1.reshape(width, units) + b1)
        misses = jax.nn.sigmoid(codes @ w2.reshape(units, width) + b2) - X
        mean = codes.mean(axis=0)
        sparsity = target * jnp.log(target / mean) + (1 - target) * jnp.log(
            (1 - target) / (1 - mean)
        )
        penalties = settings["weight_decay"] / 2 * (w1 @ w1 + w2 @ w2) + 3 * sparsity.sum()
        return jnp.sum(misses**2) / (2 * len(X)) + penalties

    compiled, rows = jax.jit(jax.value_and_grad(objective)), jax.device_put(X)

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compiled(point, rows)
        return float(loss), np.asarray(gradient)

    evaluate(first)
    options = {"maxiter": settings["max_iter"], "ftol": 0, "gtol": 0}
    with threadpool_limits(1, "blas"):
        return best_of(
            lambda: minimize(evaluate, first, jac=True, method="L-BFGS-B", options=options).fun, 2
        )

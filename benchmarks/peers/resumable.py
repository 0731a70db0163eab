"""Regressors with tanh units whose training goes on from call to call, in float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import start
from bpfast.data.arrays import Array

FLOAT64 = np.dtype(np.float64)
RATE = 0.003


class Learner(NamedTuple):
    train: Callable[[int], object]  # for so many more epochs, or iterations
    predict: Callable[[Array], Any]


def with_scikit_learn(case: Case, X: Array, T: Array) -> Learner:
    from sklearn import neural_network

    model = case.estimator(
        neural_network, alpha=0, tol=0, learning_rate_init=RATE, max_fun=10**9, warm_start=True
    )
    # A seed would repeat one shuffle in every call.
    model.random_state = np.random.RandomState(0)
    return Learner(lambda epochs: model.set_params(max_iter=epochs).fit(X, T[:, 0]), model.predict)


def with_torch(case: Case, X: Array, T: Array) -> Learner:
    import torch

    torch.manual_seed(0)
    inputs, targets = torch.from_numpy(X), torch.from_numpy(T)
    layers = [
        [torch.tensor(a, requires_grad=True) for a in p] for p in start.weights(case, FLOAT64)
    ]
    parameters = [array for layer in layers for array in layer]
    adam = torch.optim.Adam(parameters, RATE, fused=True)
    lbfgs = torch.optim.LBFGS(
        parameters,
        max_eval=10**9,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def forward(h: torch.Tensor) -> torch.Tensor:
        for number, (w, b) in enumerate(layers):
            h = torch.addmm(b, torch.tanh(h) if number else h, w)
        return h

    def differentiate(rows: Any = slice(None)) -> torch.Tensor:
        adam.zero_grad()
        loss = torch.nn.functional.mse_loss(forward(inputs[rows]), targets[rows]) / 2
        loss.backward()
        return loss.detach()

    def by_adam(epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(case.rows).split(case.batch):
                differentiate(rows)
                adam.step()

    def by_lbfgs(iterations: int) -> None:
        lbfgs.param_groups[0]["max_iter"] = iterations
        lbfgs.step(differentiate)

    return Learner(
        {"adam": by_adam, "lbfgs": by_lbfgs}[case.solver],
        lambda X: forward(torch.from_numpy(X)).detach().numpy(),
    )


def with_jax(case: Case, X: Array, T: Array) -> Learner:
    """Adam runs each epoch under `jit`, and L-BFGS is SciPy's. Compiling is done here."""
    import jax
    import jax.numpy as jnp
    from jax.flatten_util import ravel_pytree
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    jax.config.update("jax_enable_x64", True)
    threadpool_limits(1, "blas")
    point, unravel = ravel_pytree(start.weights(case, FLOAT64))
    state = (point, jnp.zeros_like(point), jnp.zeros_like(point), jnp.zeros(()))
    data, random = jax.device_put((X, T)), np.random.default_rng(0)

    def forward(point: Any, h: Any) -> Any:
        for number, (w, b) in enumerate(unravel(point)):
            h = (jnp.tanh(h) if number else h) @ w + b
        return h

    @jax.jit
    @jax.value_and_grad
    def differentiate(point: Any, X: Any, T: Any) -> Any:
        return jnp.mean((forward(point, X) - T) ** 2) / 2

    @jax.jit
    def epoch(state: Any, X: Any, T: Any, batches: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            (point, m, v, count), (_, g) = state, differentiate(state[0], X[rows], T[rows])
            m, v, count = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, count + 1
            rate = RATE * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
            return (point - rate * m / (jnp.sqrt(v) + 1e-8), m, v, count), None

        return jax.lax.scan(step, state, batches)[0]

    def by_adam(epochs: int) -> None:
        nonlocal state
        for _ in range(epochs):
            state = epoch(state, *data, random.permutation(case.rows).reshape(-1, case.batch))
        jax.block_until_ready(state)

    def by_lbfgs(iterations: int) -> None:
        nonlocal state
        found = minimize(
            lambda point: tuple(map(np.asarray, differentiate(point, *data))),
            state[0],
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": iterations, "maxfun": 10**9, "ftol": 0, "gtol": 0},
        )
        state = (found.x, *state[1:])

    train, first = {"adam": by_adam, "lbfgs": by_lbfgs}[case.solver], state
    train(2)
    state = first
    return Learner(train, lambda X: np.asarray(forward(state[0], X)))


PEERS = {"scikit-learn": with_scikit_learn, "PyTorch": with_torch, "JAX": with_jax}

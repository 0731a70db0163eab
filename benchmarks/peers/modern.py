"""GELU, layer norm and residuals under AdamW or Muon, from the same weights in each library.

Each function returns its seconds, and its last epoch's loss.
"""

from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import start
from benchmarks.timing import best_of

RATE, DECAY = 1e-3, 0.01


def network(case: Case) -> Any:
    import bpfast

    return bpfast.Network(
        case.sizes,
        activation="gelu",
        layer_norm=True,
        residual=True,
        output_activation="softmax",
        loss="cross_entropy",
        precision="float32",
        random_state=0,
    )


def with_bpfast(case: Case) -> tuple[float, float]:
    _, X, y = case.load(None, "float32")
    options = {"solver": case.solver, "batch_size": case.batch, "weight_decay": DECAY}
    seconds, history = best_of(lambda: network(case).train(X, y, epochs=case.epochs, **options))
    return seconds, history.loss[-1]


def with_jax(case: Case) -> tuple[float, float]:
    import jax
    import jax.numpy as jnp

    _, X, y = case.load(None, "float32")
    last, each = len(case.sizes) - 2, jax.tree.map

    def loss_of(p: dict[str, Any], x: Any, t: Any) -> Any:
        for n in range(last):
            s = x @ p[f"weights.{n}"] + p[f"biases.{n}"]
            s = jax.nn.standardize(s, epsilon=1e-5) * p[f"gains.{n}"] + p[f"shifts.{n}"]
            h = jax.nn.gelu(s, approximate=False)
            x = x + h if n and x.shape == h.shape else h
        logs = jax.nn.log_softmax(x @ p[f"weights.{last}"] + p[f"biases.{last}"])
        return -jnp.mean(jnp.sum(logs * jax.nn.one_hot(t, logs.shape[1]), axis=1))

    def step(state: Any, x: Any, t: Any) -> Any:
        p, m, v, count = state
        (loss, g), count = jax.value_and_grad(loss_of)(p, x, t), count + 1
        m = each(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = each(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        rate, unbias = RATE / (1 - 0.9**count), 1 / (1 - 0.999**count)

        def moved(w: Any, m: Any, v: Any) -> Any:
            return w * (1 - RATE * DECAY * (w.ndim == 2)) - rate * m / (jnp.sqrt(v * unbias) + 1e-8)

        return (each(moved, p, m, v), m, v, count), loss

    @jax.jit
    def run(p: Any, X: Any, y: Any, batches: Any) -> Any:
        state = (p, each(jnp.zeros_like, p), each(jnp.zeros_like, p), jnp.float32(0))
        return jax.lax.scan(lambda s, rows: step(s, X[rows], y[rows]), state, batches)

    arguments = jax.device_put((network(case).parameters, X, y, start.batches(case)))
    jax.block_until_ready(run(*arguments))
    seconds, (_, losses) = best_of(lambda: jax.block_until_ready(run(*arguments)))
    return seconds, start.last_epoch(case, np.asarray(losses))


def with_torch(case: Case, compiled: bool = False) -> tuple[float, float]:
    import torch

    import bpfast

    torch.set_flush_denormal(True)
    _, X, y = case.load(None, "float32")
    inputs, targets, batches = map(torch.from_numpy, (X, y, start.batches(case)))
    module = bpfast.to_torch(network(case))[:-1]
    first = {name: value.clone() for name, value in module.state_dict().items()}

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(module(inputs[rows]), targets[rows])

    forward = torch.compile(loss_of) if compiled else loss_of
    forward(batches[0]).backward()

    def run() -> tuple[float, float]:
        module.load_state_dict(first)
        matrices = [p for p in module.parameters() if p.ndim == 2]
        vectors = {"params": [p for p in module.parameters() if p.ndim == 1], "weight_decay": 0}
        optimisers: list[Any] = []
        if case.solver == "muon":
            adjust = {"adjust_lr_fn": "match_rms_adamw"}
            optimisers.append(torch.optim.Muon(matrices[:-1], RATE, DECAY, **adjust))
            matrices = matrices[-1:]
        groups = [{"params": matrices}, vectors]
        optimisers.append(torch.optim.AdamW(groups, RATE, weight_decay=DECAY, fused=True))

        def step(rows: torch.Tensor) -> torch.Tensor:
            module.zero_grad()
            loss = forward(rows)
            loss.backward()
            for optimiser in optimisers:
                optimiser.step()
            return loss.detach()

        seconds, losses = best_of(lambda: [step(rows) for rows in batches], 1)
        return seconds, start.last_epoch(case, np.array([float(loss) for loss in losses]))

    return min(run(), run())

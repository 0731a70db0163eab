"""`Network`'s calls for a loop of one's own, beside the same functions compiled by JAX."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.report import Table
from benchmarks.timing import isolated, per_call

Calls = dict[str, Callable[[], Any]]
FEW_ROWS = (
    Case((4, 32, 2), 1, 400, 1, activation="tanh"),
    Case((8, 64, 64, 3), 8, 400, 1),
    Case((16, 100, 26), 32, 400, 1),
    Case((60, 256, 256, 6), 16, 400, 1, activation="tanh"),
)
MANY_ROWS = (Case((200, 512, 256, 10), 2000, 2000, 1),)
# So small that the timing's many steps leave the weights much as they were.
RATE = 1e-7


def _bpfast(net: Any, X: np.ndarray, T: np.ndarray) -> Calls:
    return {
        "forward": partial(net.forward, X),
        "error_signals": partial(net.error_signals, X, T),
        "loss_and_gradient": partial(net.loss_and_gradient, X, T),
        "input_gradient": partial(net.input_gradient, X),
        "backward": partial(net.backward, X, T),
        "jacobian": partial(net.jacobian, X),
        "step": partial(net.step, X, T, "adamw", RATE),
    }


def _jax(net: Any, X: np.ndarray, T: np.ndarray) -> Calls:
    import jax
    from jax import numpy as jnp

    activate = getattr(jax.nn, net.activation)

    def sums(layers: Any, x: Any, nudges: Any = None) -> list[Any]:
        # The hidden layers' outputs, and then the logits.
        values = [x]
        for number, (w, b) in enumerate(layers):
            s = values[-1] @ w + b + (nudges[number] if nudges else 0)
            values.append(activate(s) if number < len(layers) - 1 else s)
        return values[1:]

    def predict(layers: Any, x: Any) -> Any:
        return jax.nn.softmax(sums(layers, x)[-1])

    def forward(layers: Any, x: Any, _: Any) -> list[Any]:
        *hidden, logits = sums(layers, x)
        return [*hidden, jax.nn.softmax(logits)]

    def loss(layers: Any, x: Any, t: Any, nudges: Any = None) -> Any:
        return -(t * jax.nn.log_softmax(sums(layers, x, nudges)[-1])).sum()

    def signals(layers: Any, x: Any, t: Any) -> Any:
        return jax.grad(loss, 3)(layers, x, t, [jnp.zeros((len(x), len(b))) for _, b in layers])

    def backward(layers: Any, x: Any, t: Any) -> Any:
        return jax.vjp(predict, layers, x)[1](t)

    def adamw(state: Any, x: Any, t: Any) -> Any:
        layers, first, second, steps = state
        gradient, steps = backward(layers, x, t)[0], steps + 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradient)
        rate, unbias = RATE / (1 - 0.9**steps), 1 / (1 - 0.999**steps)
        layers = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v * unbias) + 1e-8), layers, first, second
        )
        return layers, first, second, steps

    layers, x, t = jax.device_put((list(zip(net.weights, net.biases, strict=True)), X, T))
    functions = {
        "forward": forward,
        "error_signals": signals,
        "loss_and_gradient": jax.value_and_grad(loss),
        "input_gradient": jax.grad(lambda layers, x, _: predict(layers, x)[:, 0].sum(), 1),
        "backward": backward,
        "jacobian": lambda layers, x, _: jax.vmap(jax.jacrev(predict, 1), (None, 0))(layers, x),
    }
    state = [jax.tree.map(f, layers) for f in (jnp.copy, jnp.zeros_like, jnp.zeros_like)]
    state, update = [(*state, jnp.float32(0))], jax.jit(adamw, donate_argnums=0)

    def call(compiled: Any) -> None:
        jax.block_until_ready(compiled(layers, x, t))

    def step() -> None:
        state[0] = update(state[0], x, t)
        state[0][3].block_until_ready()

    return {name: partial(call, jax.jit(f)) for name, f in functions.items()} | {"step": step}


def measure(library: Callable[..., Calls], case: Case) -> dict[str, float]:
    import bpfast

    _, X, y = case.load(None, "float32")
    outputs = {"output_activation": "softmax", "loss": "cross_entropy"}
    net = bpfast.Network(
        case.sizes, activation=case.activation, precision="float32", random_state=0, **outputs
    )
    T = np.eye(case.sizes[-1], dtype=X.dtype)[y]
    calls = library(net, X[: case.batch], T[: case.batch])
    return {name: per_call(call, 0.02) for name, call in calls.items()}


def one_row(case: Case) -> dict[str, Any]:
    import bpfast

    _, X, y = case.load(None, "float32")
    model = case.estimator(bpfast, batch_size="auto").fit(X, y)
    net, x, t = case.estimator(bpfast, batch_size="auto").fit(X, y).network_, X[:1], y[:1]
    t_net = t if len(net.biases[-1]) > 1 else t[:, None]
    return {
        "case": "-".join(map(str, case.sizes)),
        "train": 1e6 * per_call(lambda: net.train(x, t_net, epochs=1, solver="adam"), 0.03),
        "partial_fit": 1e6 * per_call(lambda: model.partial_fit(x, t), 0.03),
    }


def run(options: Namespace) -> Iterator[Table]:
    """Signals, gradients, Jacobians and steps on few rows and on many, beside JAX."""
    for title, cases in (("few", FEW_ROWS), ("many", MANY_ROWS)):
        table = Table(f"Calls on {title} rows in float32 (µs a call)")
        for case in cases:
            ours = isolated(measure, _bpfast, case)
            theirs = [isolated(measure, _jax, case, cores=cores) for cores in (None, 1)]
            for name, seconds in ours.items():
                best = min(each[name] for each in theirs)
                row = {"case": f"{name}, {case.name}", "bpfast": 1e6 * seconds, "jax": 1e6 * best}
                table.add(row | {"ratio": best / seconds})
        table.note_mean("ratio", "Against JAX")
        yield table
    table = Table("Training on one row in float32 (µs a call)")
    for case in FEW_ROWS:
        table.add(isolated(one_row, case))
    yield table

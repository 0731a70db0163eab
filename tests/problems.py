"""Random networks with data, and a way to run them on the engine with chosen threads."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
import twin
from hypothesis import strategies as st

from bpfast import engine
from bpfast.engine import Graph, Objective, Operation, Parameter, Plan, Update
from bpfast.engine.platform.team import Team
from bpfast.engine.rows import source

# Around the edges of every vector, tile, panel, chunk and shard.
EDGES = sorted({edge + step for edge in (2, 4, 8, 12, 16, 32, 48, 64, 128) for step in (-1, 0, 1)})
widths = st.sampled_from(EDGES) | st.integers(1, 200)
shapes = st.lists(widths, min_size=2, max_size=5)
heights = st.sampled_from([*EDGES, 191, 192, 193, 385, 1025, 1300]) | st.integers(1, 100)
densities = st.sampled_from([1, 0.3, 0.03])
# Smooth, so that no unit can round to the other side of a kink.
smooth = st.sampled_from(["identity", "sigmoid", "tanh", "elu", "softplus", "gelu", "silu"])


class Method(NamedTuple):
    rule: str
    update: Update
    batch_size: int | None = None  # None is the whole set

    def having(self, batch_size=None, **update):
        return Method(self.rule, self.update._replace(**update), batch_size or self.batch_size)


# A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
_ADAM = Update(0.01, momentum=0.9, beta_2=0.99, epsilon=1e-3, decoupled_decay=0.3)
SOLVERS = {
    "sgd": Method("sgd", Update(0.05)),
    "momentum": Method("momentum", Update(0.05, momentum=0.8)),
    "nesterov": Method("nesterov", Update(0.05, momentum=0.8)),
    "adam": Method("adam", _ADAM),
    "adamw": Method("adamw", _ADAM._replace(epsilon=1e-2)),
    "muon": Method("muon", _ADAM._replace(epsilon=1e-2, muon_momentum=0.8)),
    "rprop": Method("rprop", Update(0.01)),
}
# Rounding can turn a gradient's sign, which Rprop follows, and Muon magnifies it 500 times.
SMOOTH_SOLVERS = [name for name in SOLVERS if name not in ("rprop", "muon")]


class Inputs(NamedTuple):
    """How the first layer reads X."""

    maps: tuple[int, ...] = ()  # their shape
    scaled: bool = False
    levels: int = 0


PLAIN = Inputs()


def graph_of(
    sizes,
    hidden,
    output,
    norm=False,
    residual=False,
    dropout=False,
    noise=False,
    sparse_layer=None,
    inputs=PLAIN,
):
    """Its parameters are all weights, then all biases, then the others. Levels add to X's width."""
    fan_in = sizes[0] + (inputs.maps[0] * inputs.maps[1] if inputs.maps else 0)
    layers, operations = list(enumerate(pairwise([fan_in, *sizes[1:]]))), []
    parameters = [
        Parameter(f"weights.{i}", shape, 1.0, 1.0, i < len(layers) - 1) for i, shape in layers
    ]
    parameters += [Parameter(f"biases.{i}", shape[1:]) for i, shape in layers]

    def add(kind, places=(), function="", skip=()):
        operations.append(Operation(kind, (len(operations), *skip), places, function))

    def add_with(kind, number, decay=0.0, **shapes):
        add(kind, tuple(range(len(parameters), len(parameters) + len(shapes))))
        parameters.extend(Parameter(f"{n}.{number}", shapes[n], 1.0, decay) for n in shapes)

    if noise:
        add("noise")
    if maps := inputs.maps:
        add_with("periodic", 0, 0.5, frequencies=maps[1:], phases=maps[1:], maps=maps)
    if inputs.scaled:
        add_with("scale", 0, 2.0, scales=(fan_in,))
    for number, (fan_in, fan_out) in layers:
        start = len(operations)
        add("dense", (number, len(layers) + number))
        if number == 0 and (count := inputs.levels):
            add_with("lookup", 0, 1.0, level_weights=(count, fan_out), level_scales=(count,))
        if number == len(layers) - 1:
            break
        if norm:
            add_with("norm", number, gains=(fan_out,), shifts=(fan_out,))
        add("activation", function=hidden)
        if number == sparse_layer:
            add("sparsity")
        if dropout:
            add("dropout")
        if residual and fan_in == fan_out:
            add("add", skip=(start,))
    add("activation", function=output)
    return Graph(sizes[0] + inputs.levels, tuple(operations), tuple(parameters))


def source_of(rows):
    if scipy.sparse.issparse(rows):
        return source.sparse(rows.data, rows.indices, rows.indptr, rows.shape[1])
    return rows if isinstance(rows, source.Source) else source.dense(rows)


def finish_epoch(workspace, threads=(1,), rows=2**40):
    """Returns its loss. Each slice of `rows` rows takes the next of `threads`."""
    team, turn = Team(max(threads)), 0
    workspace.rewind()
    while workspace.advance(rows, team, threads[turn % len(threads)]):
        turn += 1
    return workspace.loss()


@dataclass
class Problem:
    graph: Graph
    predicting_graph: Graph
    arrays: list
    objective: Objective
    X: np.ndarray
    T: np.ndarray
    sample_weight: np.ndarray | None

    @classmethod
    def draw(
        cls,
        sizes,
        rows,
        dtype,
        hidden="tanh",
        output="softmax",
        loss="cross_entropy",
        density=1.0,
        weighted=False,
        seed=0,
        norm=False,
        residual=False,
        sparse_layer=0,
        inputs=PLAIN,
        **settings,
    ):
        random, objective = np.random.RandomState(seed), Objective(loss, 0.3, **settings)
        shape = (sizes, hidden, output, norm, residual)
        sparse_layer = sparse_layer if objective.sparsity_weight else None
        graph = graph_of(*shape, objective.dropout, objective.noise, sparse_layer, inputs)
        arrays = [
            random.randn(*p.shape) / np.sqrt(p.shape[0])
            if len(p.shape) == 2
            else random.randn(*p.shape) / 4 + ("gains" in p.name or "scales" in p.name)
            for p in graph.parameters
        ]
        X = random.randn(rows, sizes[0]) * (random.rand(rows, sizes[0]) < density) / 2
        levels = random.randn(rows, inputs.levels)
        X = np.hstack([X, levels * (random.rand(*levels.shape) * inputs.levels < 3)])
        T = random.rand(rows, sizes[-1]) * (random.rand(rows, sizes[-1]) < 0.8)
        if output == "softmax":
            T = random.dirichlet(np.ones(sizes[-1]), rows)
        return cls(
            graph,
            graph_of(*shape, inputs=inputs),
            [array.astype(dtype) for array in arrays],
            objective,
            X.astype(dtype),
            T.astype(dtype),
            2 * random.rand(rows) if weighted else None,
        )

    def __getitem__(self, name):
        return self.arrays[[parameter.name for parameter in self.graph.parameters].index(name)]

    @property
    def kernels(self):
        return engine.kernels(self.arrays[0].dtype)

    def expected(self, method, epochs):
        return twin.train(
            self.graph,
            self.arrays,
            self.objective,
            method.rule,
            method.update,
            method.batch_size or len(self.X),
            self.X,
            self.T,
            self.sample_weight,
            epochs,
        )

    def expected_gradient(self):
        return twin.backpropagate(
            self.graph, self.arrays, self.objective, self.X, self.T, self.sample_weight
        )

    def expected_outputs(self):
        return twin.forward(self.predicting_graph, self.arrays, self.X).values[-1]

    def predict(self, X=None, threads=1, **options):
        predictor = self.kernels.Predictor(self.predicting_graph, self.arrays)
        return predictor.predict(source_of(self.X if X is None else X), lambda: threads, **options)

    def workspace(self, goal, threads=1, X=None, sparse=False, kernels=None, rounds=True):
        """Loaded, configured and bound. `goal` is a plan's, or a `Method` for "update"."""
        X = scipy.sparse.csr_array(self.X) if sparse else self.X if X is None else X
        rows, update = X.shape[0], None
        plan = Plan(self.graph, goal, "", rows, threads, sparse, X.nnz if sparse else 0)
        if isinstance(goal, Method):
            update = goal.update
            plan = plan._replace(
                goal="update",
                rounds=rounds,
                rule=goal.rule,
                batch_size=min(goal.batch_size or rows, rows),
                clips=bool(update.clip_norm),
                averages=bool(update.average),
            )
        workspace, inputs = (kernels or self.kernels).Workspace(plan), source_of(X)
        workspace.load(self.arrays)
        workspace.configure(self.objective, update)
        targets = inputs if self.T is self.X else source_of(self.T)
        workspace.bind(inputs, targets, self.sample_weight, None)
        return workspace

    def stored(self, store):
        """New arrays, filled by a workspace's method."""
        arrays = [np.empty_like(array) for array in self.arrays]
        store(arrays)
        return arrays

    def run(self, method, epochs=1, threads=(1,), **options):
        """As `expected`."""
        workspace = self.workspace(method, max(threads), **options)
        losses = [finish_epoch(workspace, threads, 1 + len(self.X) // 3) for _ in range(epochs)]
        return self.stored(workspace.store_average), losses

    def gradient(self, threads=(1,), **options):
        """The whole set's loss and gradient."""
        workspace = self.workspace("gradient", max(threads), **options)
        loss = finish_epoch(workspace, threads, 1 + workspace.plan.batch_size // 3)
        return loss, self.stored(workspace.store_gradient)

    def check_gradient(self, **options):
        loss, gradient = self.gradient(**options)
        expected_loss, expected, _ = self.expected_gradient()
        assert_close([loss, *gradient], [expected_loss, *expected], self.arrays[0].dtype)

    def check_differences(self, step=1e-6):
        """The gradient against the loss's central differences, in a direction for each array."""
        random = np.random.RandomState(0)
        for array, part in zip(self.arrays, self.gradient()[1], strict=True):
            direction, start, losses = random.randn(*array.shape), array.copy(), []
            for sign in (1, -1):
                array[:] = start + sign * step * direction
                losses.append(self.gradient()[0])
            array[:] = start
            slope = (losses[0] - losses[1]) / (2 * step)
            assert (part * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-8)

    def check_training(self, method, epochs=2, **options):
        arrays, losses = self.run(method, epochs, **options)
        expected, expected_losses = self.expected(method, epochs)
        assert_close([losses, *arrays], [expected_losses, *expected], self.arrays[0].dtype)

    def check_threads(self, method, threads, epochs=1, **options):
        alone, losses_alone = self.run(method, epochs, **options)
        together, losses = self.run(method, epochs, threads, **options)
        assert_same_bits([losses, *together], [losses_alone, *alone])


def assert_close(actual, expected, dtype, slack=1):
    """Within a few hundred roundings of the largest value."""
    for ours, theirs in zip(actual, expected, strict=True):
        bound = 300 * slack * np.finfo(dtype).eps * max(np.abs(theirs).max(), 0.01)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, equal_nan=False)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()

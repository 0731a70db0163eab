"""Random networks with data, and a way to train them on the engine with chosen threads."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.sparse
import twin

from bpfast import engine
from bpfast.data.arrays import as_source
from bpfast.engine import Plan
from bpfast.engine.team import Team
from bpfast.model.layers import Layers
from bpfast.training.objective import Objective
from bpfast.training.solver import Solver
from bpfast.training.state import empty_like_layers

SOLVERS = {
    "sgd": Solver("sgd", 0.05),
    "momentum": Solver("sgd", 0.05, momentum=0.8),
    "nesterov": Solver("sgd", 0.05, momentum=0.8, nesterov=True),
    # A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
    "adam": Solver("adam", 0.01, momentum=0.9, beta_2=0.99, epsilon=1e-3, decoupled_decay=0.3),
}


@dataclass
class Problem:
    weights: list
    biases: list
    activations: tuple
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
        **objective,
    ):
        random = np.random.RandomState(seed)
        weights = [(random.randn(m, n) / np.sqrt(m)).astype(dtype) for m, n in pairwise(sizes)]
        biases = [(random.randn(n) / 4).astype(dtype) for n in sizes[1:]]
        X = random.randn(rows, sizes[0]) * (random.rand(rows, sizes[0]) < density) / 2
        T = random.rand(rows, sizes[-1]) * (random.rand(rows, sizes[-1]) < 0.8)
        if output == "softmax":
            T = random.dirichlet(np.ones(sizes[-1]), rows)
        return cls(
            weights,
            biases,
            (*[hidden] * (len(sizes) - 2), output),
            Objective(loss, 0.3, **objective),
            X.astype(dtype),
            T.astype(dtype),
            2 * random.rand(rows) if weighted else None,
        )

    @property
    def layers(self):
        return Layers(self.weights, self.biases, self.activations[:-1], self.activations[-1])

    def expected(self, solver, epochs):
        return twin.train(
            self.weights,
            self.biases,
            self.activations,
            self.objective,
            solver,
            self.X.astype(float),
            self.T.astype(float),
            self.sample_weight,
            epochs,
        )

    def expected_gradient(self):
        weights = [w.astype(float) for w in self.weights]
        return twin.backpropagate(
            weights,
            self.biases,
            self.activations,
            self.objective,
            self.X.astype(float),
            self.T.astype(float),
            self.sample_weight,
        )

    def run(self, solver, epochs=1, threads=(1,), X=None, sparse=False, kernels=None):
        """As `expected`. Each slice of each epoch takes the next of `threads`.

        The solver "gradient" gives the gradient in place of the weights.
        """
        X = scipy.sparse.csr_array(self.X) if sparse else self.X if X is None else X
        sizes, dtype, rows = self.layers.layer_sizes, self.weights[0].dtype, X.shape[0]
        plan = Plan(
            sizes,
            self.activations,
            solver.rule,
            min(solver.batch_size or rows, rows),
            max(threads),
            sparse,
            X.nnz if sparse else 0,
            bool(self.objective.sparsity_weight),
        )
        workspace, team = (kernels or engine.kernels(dtype)).Workspace(plan), Team(max(threads))
        workspace.load(self.weights, self.biases)
        workspace.configure(self.objective, solver)
        workspace.bind(as_source(X, "X"), as_source(self.T, "T"), self.sample_weight, None)
        losses, turn = [], 0
        for _ in range(epochs):
            workspace.rewind()
            while workspace.advance(1 + rows // 3, team, threads[turn % len(threads)]):
                turn += 1
            losses.append(workspace.loss())
        weights, biases = empty_like_layers(sizes, dtype)
        workspace.store(weights, biases, int(solver.name == "gradient"))
        return weights + biases, losses


def assert_close(actual, expected, dtype, slack=1):
    """Within a few hundred roundings of the largest value."""
    for ours, theirs in zip(actual, expected, strict=True):
        bound = 300 * slack * np.finfo(dtype).eps * max(np.abs(theirs).max(), 0.01)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, equal_nan=False)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()

"""What is trained."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.timing import settle

ALPHA = 1e-4
# The bounds of random cases.
WIDEST, LARGEST_BATCH = 2048, 4096


class Case(NamedTuple):
    """A network and its training. With one output it is a regressor, and else a classifier."""

    sizes: tuple[int, ...]
    batch: int
    rows: int  # a multiple of the batch, so that every library takes the same steps
    epochs: int
    data: str = "synthetic"
    activation: str = "relu"
    solver: str = "adam"  # "sgd" has Nesterov momentum; "online" is plain SGD with no penalty
    zeros: float = 0.0  # their share of synthetic inputs

    @property
    def name(self) -> str:
        extras = [x for x in (self.activation, self.solver) if x not in ("relu", "adam", "online")]
        extras += [f"{self.zeros:.0%} zeros"] if self.zeros else []
        return ", ".join(["-".join(map(str, self.sizes)), str(self.batch), *extras])

    @property
    def steps(self) -> int:
        return self.epochs * self.rows // self.batch

    @property
    def operations(self) -> int:
        """The floating-point operations of a step's three products."""
        first, *rest = (m * n for m, n in pairwise(self.sizes))
        return 2 * self.batch * (2 * first + 3 * sum(rest))

    @property
    def weights(self) -> int:
        return sum(m * n for m, n in pairwise(self.sizes))

    def load(self, folder: Path | None, precision: str) -> tuple[str, np.ndarray, np.ndarray]:
        shape = self.rows, self.sizes[0], self.sizes[-1]
        name, (X, y) = datasets.load(self.data, folder, *shape, self.zeros)
        settle()
        dtype = np.float64 if precision == "float64" else np.float32
        return name, X.astype(dtype), y.astype(dtype) if self.sizes[-1] == 1 else y

    def estimator(self, library: Any, **extra: Any) -> Any:
        """The case as an MLP of bpfast or of `sklearn.neural_network`."""
        kind = library.MLPRegressor if self.sizes[-1] == 1 else library.MLPClassifier
        settings = {
            "hidden_layer_sizes": self.sizes[1:-1],
            "activation": self.activation,
            "solver": self.solver,
            "alpha": ALPHA,
            "batch_size": self.batch,
            "max_iter": self.epochs,
            "n_iter_no_change": np.inf,
            "random_state": 0,
        }
        return kind(**settings | extra)


HEADLINE = (
    Case((4, 10, 3), 150, 150, 2000, "iris"),
    Case((8, 64, 64, 3), 32, 19_200, 10),
    Case((16, 100, 26), 200, 20_000, 30, "letter"),
    Case((64, 100, 10), 200, 1600, 300, "digits"),
    Case((784, 256, 128, 10), 32, 60_000, 1, "mnist"),
    Case((784, 100, 10), 200, 60_000, 4, "mnist"),
    Case((54, 256, 256, 256, 7), 256, 25_600, 5),
    Case((784, 1024, 1024, 10), 256, 59_904, 1, "mnist"),
)
# Inputs with no zeros, as embeddings are.
DENSE = (
    Case((768, 256, 28), 200, 20_000, 3),
    Case((1000, 520, 70, 3), 500, 20_000, 2),
    Case((128, 512, 512, 10), 1024, 20_480, 3, activation="tanh"),
    Case((100, 500, 500, 10), 8, 8000, 1),
)
WIDE = (
    Case((256, 256, 256, 256), 256, 25_600, 6),
    Case((512, 512, 512, 512), 256, 25_600, 3),
    Case((1024, 1024, 1024, 1024), 256, 25_600, 2),
)
ONLINE = (
    Case((64, 32, 10), 1, 1797, 100, "digits", "logistic", "online"),
    Case((784, 100, 10), 1, 30_000, 1, "mnist", "logistic", "online"),
)


def draw(seed: int, count: int) -> list[Case]:
    """Cases of random shape, activation, solver and batch size, each of about the same length.

    Sizes are uniform in their logarithm. Half of the cases have no zeros in their inputs.
    """
    random = np.random.default_rng(seed)

    def size(low: int, high: int) -> int:
        return round(np.exp(random.uniform(np.log(low), np.log(high))))

    cases = []
    for _ in range(count):
        outputs = 1 if random.random() < 0.3 else size(3, 50)
        hidden = (size(8, WIDEST) for _ in range(random.integers(1, 4)))
        case = Case(
            sizes=(size(3, WIDEST), *hidden, outputs),
            batch=size(1, LARGEST_BATCH),
            rows=0,
            epochs=0,
            activation=str(random.choice(["relu", "relu", "tanh", "logistic"])),
            solver=str(random.choice(["adam", "sgd"])),
            zeros=0.0 if random.random() < 0.5 else round(random.uniform(0.1, 0.95), 2),
        )
        # A weight's update takes about as long as 100 operations. Each class needs a row.
        fewest = max(20, math.ceil(outputs / case.batch))
        steps = int(np.clip(3e10 / (case.operations + 100 * case.weights), fewest, 4000))
        per_epoch = int(np.clip(20_000 // case.batch, 2, steps))
        cases.append(case._replace(rows=per_epoch * case.batch, epochs=steps // per_epoch))
    return cases

"""A whole training call, described before any of it happens."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from bpfast import catalog
from bpfast.data.arrays import Array
from bpfast.engine import Objective, Update
from bpfast.engine.platform.team import Team
from bpfast.model.graph import graph_of, parameter_count
from bpfast.model.layers import Binding, Layers
from bpfast.rules import ParameterError
from bpfast.training import quasi_newton
from bpfast.training.solver import Solver
from bpfast.training.state import Trainable

# A compiled function and its arguments, for `atomic.atomically`.
Call = tuple[Any, ...]
NO_SPLIT = {"split": None, "split_origin": None}


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(
            message
            or "Solver produced non-finite parameter weights. The input data may contain large "
            "values and need to be preprocessed. Scale the inputs and targets, lower the "
            "learning rate, or use float64."
        )


class Trains(Protocol):
    """What the fit loop needs of a trainer, here or on a cluster.

    It trains in private. Of the job's model, it changes only the random stream.
    """

    @property
    def rows_done(self) -> int: ...

    @property
    def store(self) -> Callable[[list[Array]], None]:
        """A compiled function that writes the present parameters into these arrays."""

    def run(self, pause: Callable[[], bool]) -> float:
        """One epoch, and its loss. `pause` is called every few ms, and may cut the epoch short."""

    def gradient(self, point: Array, gradient: Array) -> float:
        """Fill a flat float64 `gradient` with that of all rows at `point`. Returns the loss."""

    def threads(self) -> tuple[Team | None, int]:
        """Threads that are idle between gradients, and how many of them to use."""

    def set_update(self, update: Update) -> None:
        """Go on with another learning rate. Its `first_step` counts from this call's start."""

    def is_finite(self) -> bool:
        """Whether the present parameters, the solver's moments and the latest loss all are."""

    def state(self, final: bool) -> tuple[dict[str, Any], list[Call]]:
        """The `TrainingState`'s new attributes, and the calls that must go with them."""

    def close(self) -> None: ...


class FitJob(NamedTuple):
    """A model, and all that says how to train it. The fit loop checks it, runs it and commits."""

    model: Trainable
    dtype: np.dtype
    examples: Any  # `Examples`, or the rows on a cluster: whichever `trainer` takes
    objective: Objective
    solver: Solver
    epochs: int
    # Given this job, the model under the job's `settings`, and its parameters.
    trainer: Callable[["FitJob", Layers, Binding], Trains]
    deadline: float = math.inf  # by `perf_counter`
    # Scores the model after each epoch. The weights that score highest are the result.
    validation: Callable[[Any], float] | None = None
    # Attributes that the model, and its state, take on together with the result.
    settings: Mapping[str, Any] = {}
    split: Mapping[str, Any] = NO_SPLIT
    # Each epoch's rows, in place of all rows shuffled.
    orders: Iterator[Array] | None = None
    # What stays for the next call: the "workspace", only the "moments", or "nothing".
    keeps: str = "workspace"
    # The hidden layer that the objective's sparsity term is on.
    sparse_layer: int = 0
    # False where the loss is only a stand-in for the user's own.
    records_loss: bool = True
    # False for a stage that leaves its estimator unable to predict.
    predicts: bool = True


def check(job: FitJob, binding: Binding) -> None:
    """Refuse a job whose parts make no sense together."""
    solver, objective, update = job.solver, job.objective, job.solver.update
    if objective.label_smoothing and objective.loss != "cross_entropy":
        raise ParameterError(f"label_smoothing needs the cross-entropy, not {objective.loss!r}.")
    if not catalog.SOLVERS[solver.name].whole_set:
        return
    # Rprop's rate is only its first step, and a line search needs one fixed function.
    unsuited = {"The cosine schedule": solver.cosine, "warmup": solver.warmup}
    if solver.rule is None:
        unsuited |= {"dropout": objective.dropout, "noise": objective.noise}
        unsuited |= {"clip_norm": update.clip_norm, "average": update.average}
    for name, value in unsuited.items():
        if value:
            raise ParameterError(
                f"{name} needs a solver such as 'sgd' or 'adam', but solver is {solver.name!r}."
            )
    if solver.rule is None:
        quasi_newton.check_size(solver.name, parameter_count(graph_of(binding.architecture)))


def check_size(solver: str, layer_sizes: Sequence[int]) -> None:
    """Refuse layers that are too large for the solver, before their weights are drawn."""
    if solver in catalog.QUASI_NEWTON:
        quasi_newton.check_size(solver, sum((m + 1) * n for m, n in pairwise(layer_sizes)))

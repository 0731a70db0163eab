"""Takes rows through an engine workspace, on as many threads as pay, in slices of a few ms."""

from collections.abc import Callable
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from bpfast import engine
from bpfast.data.arrays import Array
from bpfast.engine import Objective, Plan, Update
from bpfast.engine.platform.team import Team
from bpfast.model.graph import Architecture, graph_of
from bpfast.model.layers import Binding, Layers
from bpfast.training.examples import Examples
from bpfast.training.pacing import Pacer, is_brief, useful_threads, work_per_row

if TYPE_CHECKING:
    from bpfast.engine.interface import Kernels

# More epochs than this earn no more threads.
_MANY_EPOCHS = 1000
# The share of a training step's work that the lesser goals take.
_SHARES = {"loss": 1 / 3, "signals": 1 / 2}


class Task(NamedTuple):
    """What a sweep does with each batch. Most names are those of `engine.Plan`."""

    goal: str
    rule: str = ""
    batch_size: int | None = None  # None is the whole set
    epochs: int = 1  # only a hint
    sparse_layer: int = 0  # the hidden layer that a sparsity term is on
    clips: bool = False
    averages: bool = False


@lru_cache
def _plan_alone(
    architecture: Architecture, task: Task, rows: int, stored: float, terms: tuple[bool, ...]
) -> tuple[Plan, float, int]:
    """A plan for one thread, the work of a row, and the threads that would pay."""
    dropout, noise, sparsity = terms
    graph = graph_of(architecture, None, dropout, noise, task.sparse_layer if sparsity else None)
    batch_size = min(task.batch_size or rows, rows)
    row_work = work_per_row(architecture.layer_sizes, batch_size, stored)
    row_work *= _SHARES.get(task.goal, 1)
    threads = useful_threads(row_work, batch_size, rows * min(task.epochs, _MANY_EPOCHS))
    plan = Plan(
        graph,
        task.goal,
        task.rule,
        batch_size,
        clips=task.clips,
        averages=task.averages,
        rounds=False,
    )
    return plan, row_work, threads


def _aligned(objective: Objective) -> Objective:
    """Its arrays may have come from another process, as views into a larger message."""
    for name in ("unit_means", "output_weights"):
        if (array := getattr(objective, name)) is not None:
            objective = objective._replace(**{name: np.require(array, requirements="A")})
    return objective


class Sweep:
    """A workspace with its threads. As a context, it ends them and lets go of the rows."""

    def __init__(self, kernels: "Kernels", plan: Plan) -> None:
        self.kernels, self.plan, self.workspace = kernels, plan, kernels.Workspace(plan)
        self._team = Team(plan.threads)
        self._pacer: Pacer | None = None
        self.is_brief = False  # whether one thread takes all rows in one slice
        self._objective: Objective | None = None
        self._update: Update | None = None
        self.rows_done = self._row_count = 0

    @classmethod
    def prepare(
        cls,
        model: Layers,
        binding: Binding,
        examples: Examples,
        objective: Objective,
        task: Task,
        update: Update | None = None,
        earlier: Self | None = None,
    ) -> Self:
        """A sweep that holds the model's weights and these examples: `earlier`, if that fits."""
        # A line search or a gradient check needs a gradient that is true to the loss.
        rounds = model.precision == "bfloat16" and bool(task.rule)
        # Muon orthogonalises in bfloat16 where the processor has it, as PyTorch does.
        kernels = engine.kernels(binding.dtype, rounds or task.rule == "muon")
        inputs, rows = examples.inputs, examples.row_count
        plan, row_work, threads = _plan_alone(
            binding.architecture,
            task,
            rows,
            inputs.mean_stored(),
            (objective.dropout != 0, objective.noise != 0, objective.sparsity_weight != 0),
        )
        if plan.rounds != rounds:
            plan = plan._replace(rounds=rounds)
        if threads > 1:
            parts = kernels.most_threads(plan.graph, plan.batch_size, inputs.is_sparse)
            plan = plan._replace(threads=min(threads, parts, model.count_threads()))
        if inputs.is_sparse:
            # Rounded up, so that the next call can usually keep the workspace.
            stored = inputs.most_stored(kernels.block_rows(plan.graph, plan.batch_size, True))
            plan = plan._replace(sparse=True, stored=1 << stored.bit_length())
        fits = earlier is not None and earlier.kernels is kernels and earlier.plan == plan
        self = earlier if fits and earlier is not None else cls(kernels, plan)
        if not self.workspace.load(binding.arrays):
            model.refuse_non_finite(binding.dtype)
        self.configure(objective, update)
        self.is_brief, self.rows_done = plan.threads == 1 and is_brief(row_work, rows), 0
        self._pacer = None if self.is_brief else Pacer(plan.threads, row_work)
        self.bind(examples, examples.rows)
        return self

    def bind(self, examples: Examples, order: Array | None) -> None:
        """Take the rows in this order, which may change between sweeps."""
        self.workspace.bind(
            examples.inputs, examples.targets, examples.sample_weight, order, examples.copies
        )
        self._row_count = examples.inputs.shape[0] if order is None else len(order)

    def configure(self, objective: Objective, update: Update | None) -> None:
        if objective is not self._objective or update is not self._update:
            self.workspace.configure(_aligned(objective), update)
            self._objective, self._update = objective, update

    def set_update(self, update: Update) -> None:
        self._update = None
        self.workspace.set_update(update)

    def run(self, pause: Callable[[], bool] | None = None) -> float:
        """Sweep the rows once, and return their loss, which may not be finite.

        `pause` is called between slices. A true result cuts the sweep short.
        """
        workspace, pacer, left = self.workspace, self._pacer, self._row_count
        workspace.rewind()
        if pacer is None:
            self.rows_done += workspace.advance(left, self._team, 1)
            return workspace.loss()
        while True:
            start = perf_counter()
            rows = workspace.advance(pacer.rows, self._team, pacer.threads)
            pacer.record(rows, perf_counter() - start)
            self.rows_done, left = self.rows_done + rows, left - rows
            if not left or (pause is not None and pause()):
                return workspace.loss()

    def gradient(self, gradient: list[Array], at: list[Array] | None = None) -> float:
        """Fill `gradient` with that of all rows, at these parameters. Returns the loss."""
        if at is not None:
            self.workspace.load(at)
        loss = self.run()
        self.workspace.store_gradient(gradient)
        return loss

    def error_signals(self, signals: dict[int, Array]) -> float:
        """As `run`, filling the array of each numbered buffer of the graph with its signals."""
        workspace, start = self.workspace, 0
        workspace.rewind()
        while start < self._row_count:
            rows = workspace.advance(1, self._team, self.plan.threads)
            for buffer, array in signals.items():
                part = array if rows == self._row_count else array[start : start + rows]
                workspace.store_error_signals(buffer, part)
            start += rows
        return workspace.loss()

    def threads(self) -> tuple[Team, int]:
        """The team, and how many of its threads are working now."""
        return self._team, 1 if self._pacer is None else self._pacer.threads

    def close(self) -> None:
        self._team.close()
        self.workspace.unbind()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def evaluate(model: Layers, binding: Binding, examples: Examples, objective: Objective) -> float:
    """The objective's value on all of the examples."""
    with Sweep.prepare(model, binding, examples, objective, Task("loss")) as sweep:
        return sweep.run()

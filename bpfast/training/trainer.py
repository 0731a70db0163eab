"""Trains a job on this machine's engine, an epoch or a gradient at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bpfast.data.arrays import FLOAT64, Array
from bpfast.engine import Update
from bpfast.engine.platform.team import Team
from bpfast.engine.rows.draws import shuffle
from bpfast.model.graph import empty_parameters, unflatten
from bpfast.model.layers import Binding, Layers
from bpfast.training.job import Call, FitJob
from bpfast.training.state import NO_PROGRESS, TrainingState
from bpfast.training.sweep import Sweep, Task


def dropout_seed(state: TrainingState) -> int:
    """The model's seed for its masks, or a new one from its stream."""
    return int(state.random.randint(2**31)) if state.dropout_seed is None else state.dropout_seed


class Trainer:
    """The `Trains` of a job on local `Examples`."""

    _flat: tuple[Array, Array, list[Array], list[Array]] | None = None
    _order: Array | None = None

    def __init__(self, job: FitJob, model: Layers, binding: Binding) -> None:
        if job.epochs > 1 or (job.solver.shuffle and job.examples.rows is None):
            job = job._replace(examples=job.examples.by_rows())
        state, solver, objective, rule = job.model.state, job.solver, job.objective, job.solver.rule
        self._job, self._changes = job, dict[str, Any]()
        if objective.dropout or objective.noise:
            self._changes["dropout_seed"] = seed = dropout_seed(state)
            objective = objective._replace(dropout_seed=seed)
        kept, state.sweep = state.sweep if solver.name == state.solver else None, None
        update, task = solver.update, Task("gradient", "", None, job.epochs, job.sparse_layer)
        if rule:
            extras = update.clip_norm != 0, update.average != 0
            task = Task("update", rule, solver.batch_size, job.epochs, job.sparse_layer, *extras)
        self.sweep = sweep = Sweep.prepare(
            model, binding, job.examples, objective, task, update, kept
        )
        self.store = sweep.workspace.store_average
        if rule and sweep is not kept:
            self._load_progress(state, binding)
        if update.average and (moved := state.moved_behind(binding.arrays)):
            sweep.workspace.load([np.require(array, binding.dtype, ["C", "A"]) for array in moved])
            sweep.workspace.load_average(binding.arrays)
        self._first_step = sweep.workspace.steps
        if update.warmup_steps or update.cosine_steps:
            self.set_update(update)
        if solver.shuffle:
            self._begin_order(state)

    def _load_progress(self, state: TrainingState, binding: Binding) -> None:
        steps, moments = state.progress_for(self._job.solver.name, binding.arrays)
        if steps:
            workspace, shapes = self.sweep.workspace, [array.shape for array in binding.arrays]
            # SGD has a moment only while it has momentum.
            moments = [
                *moments,
                *[list(map(np.zeros, shapes))] * (workspace.moments - len(moments)),
            ]
            workspace.load_state(
                steps,
                [
                    [np.require(array, binding.dtype, ["C", "A"]) for array in moment]
                    for moment in moments[: workspace.moments]
                ],
            )

    def _begin_order(self, state: TrainingState) -> None:
        examples = self._job.examples
        if examples.rows is not None:
            self._order = examples.rows
        elif examples.row_count > 1:
            self._order = state.order_for(examples.row_count)
            self.sweep.bind(examples, self._order)

    @property
    def rows_done(self) -> int:
        return self.sweep.rows_done

    def set_update(self, update: Update) -> None:
        self.sweep.set_update(update._replace(first_step=self._first_step + update.first_step))

    def run(self, pause: Callable[[], bool]) -> float:
        job = self._job
        if job.orders is not None:
            self.sweep.bind(job.examples, next(job.orders))
        elif self._order is not None:
            shuffle(job.model.state.random, self._order)
        return self.sweep.run(pause)

    def gradient(self, point: Array, gradient: Array) -> float:
        if self._flat is None:
            dtype, graph = self._job.dtype, self.sweep.plan.graph
            at, slope = (
                vector if dtype == FLOAT64 else np.empty(len(vector), dtype)
                for vector in (point, gradient)
            )
            self._flat = at, slope, unflatten(at, graph), unflatten(slope, graph)
        at, slope, at_arrays, slope_arrays = self._flat
        if at is point:
            return self.sweep.gradient(slope_arrays, at_arrays)
        with np.errstate(over="ignore"):
            at[:] = point
        loss = self.sweep.gradient(slope_arrays, at_arrays)
        gradient[:] = slope
        return loss

    def threads(self) -> tuple[Team, int]:
        return self.sweep.threads()

    def is_finite(self) -> bool:
        workspace = self.sweep.workspace
        return workspace.is_finite() and math.isfinite(workspace.loss())

    def state(self, final: bool) -> tuple[dict[str, Any], list[Call]]:
        job, workspace, changes = self._job, self.sweep.workspace, self._changes.copy()
        if final and job.solver.shuffle and job.examples.rows is None:
            changes["order"] = self._order
        if not self.sweep.plan.rule:
            return changes | {"progress": NO_PROGRESS}, []
        changes["progress"] = workspace
        if self.sweep.plan.averages:
            graph = self.sweep.plan.graph
            moved, mean = changes["averaging"] = [
                empty_parameters(graph, job.dtype) for _ in range(2)
            ]
            workspace.store(moved)
            workspace.store_average(mean)
        if final:
            changes["sweep"] = self.sweep
        return changes, [(workspace.commit,)]

    def close(self) -> None:
        self.sweep.close()

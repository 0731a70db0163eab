"""What carries over from one training call to the next."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.random import RandomState

from bpfast import rules
from bpfast.data.arrays import Array
from bpfast.engine import Plan
from bpfast.records import MATRICES, TEXT, VECTORS, Record, array, instance, list_of, pair

if TYPE_CHECKING:
    from bpfast.engine.interface import Kernels, Workspace

# One value beside each weight, and one beside each bias.
Moment = tuple[list[Array], list[Array]]


def empty_like_layers(layer_sizes: tuple[int, ...], dtype: np.dtype) -> Moment:
    shapes = list(pairwise(layer_sizes))
    return [np.empty(s, dtype) for s in shapes], [np.empty(s[1], dtype) for s in shapes]


class TrainingState(Record):
    """The random stream, the row order, and the solver's step count and moments.

    Between short calls the moments stay in their workspace. Otherwise they are plain arrays.
    """

    _fields: ClassVar[Mapping[str, rules.Rule]] = {
        "random": instance(RandomState),
        "order": rules.NONE | array("i"),
        "split": rules.NONE | pair(array("i"), array("i")),
        "dropout_seed": rules.NONE | rules.number(0, 2**31),
        "solver": rules.NONE | TEXT,
        "steps": rules.Rule("a count", lambda value: isinstance(value, int) and 0 <= value < 2**62),
        "moments": list_of(pair(MATRICES, VECTORS)),
    }
    _caches = ("_workspace", "lease")
    _workspace: "Workspace | None" = None
    lease: object = None  # marks the last trainer to use this state

    def __init__(self, random: RandomState) -> None:
        self.random = random
        self.order: Array | None = None  # of all rows
        self.split: tuple[Array, Array] | None = None  # training rows in order, validation rows
        self.dropout_seed: int | None = None
        self.forget_solver()

    def forget_solver(self) -> None:
        self.solver: str | None = None
        self.steps = 0
        self.moments: list[Moment] = []
        self._workspace = self.lease = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._solver_state()

    def _check_whole(self) -> None:
        for order in (self.order, self.split and np.concatenate(self.split)):
            if order is not None and not np.array_equal(np.sort(order), np.arange(len(order))):
                raise ValueError("The row order is not an order of the rows.")

    def _solver_state(self) -> dict[str, Any]:
        workspace = self._workspace
        if workspace is None:
            return {}
        sizes = workspace.plan.layer_sizes
        moments = [empty_like_layers(sizes, workspace.dtype) for _ in range(workspace.moments)]
        for number, moment in enumerate(moments, 1):
            workspace.store(*moment, number)
        return {"steps": workspace.steps, "moments": moments}

    def release(self) -> None:
        """Give up the workspace, and keep what it held."""
        self.__dict__.update(self._solver_state(), _workspace=None, lease=None)

    def workspace(self, solver: str, plan: Plan, kernels: "Kernels") -> "Workspace":
        """A workspace that holds this solver's state. Another solver starts afresh."""
        if solver != self.solver:
            self.forget_solver()
        workspace = self._workspace
        if isinstance(workspace, kernels.Workspace) and workspace.plan == plan:
            return workspace
        self.release()
        workspace = kernels.Workspace(plan)
        shapes = list(pairwise(plan.layer_sizes))
        if all([m.shape for m in weights] == shapes for weights, _ in self.moments):
            workspace.steps = self.steps
            for number, moment in enumerate(self.moments[: workspace.moments], 1):
                weights, biases = (
                    [np.require(a, workspace.dtype, ["C", "A"]) for a in part] for part in moment
                )
                workspace.load(weights, biases, number)
        self.solver, self.moments, self._workspace = solver, [], workspace
        return workspace

    def order_of(self, rows: int) -> Array:
        """The order in which the last epoch left these rows."""
        order = self.order
        if order is None or len(order) != rows:
            order = np.arange(rows)
        self.order = order if order.flags.writeable else order.copy()
        return self.order

    def draw_dropout_seed(self) -> int:
        if self.dropout_seed is None:
            self.dropout_seed = int(self.random.randint(2**31))
        return self.dropout_seed

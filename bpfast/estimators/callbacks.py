"""scikit-learn's callback protocol, for the fit loop."""

from collections.abc import Callable
from typing import Any

# Brings the estimator up to date. Returns None, or a function that gives the attributes which
# make a shallow copy of the estimator independent.
Snapshot = Callable[[], Callable[[], dict[str, Any]] | None]


class Callbacks:
    """Tells an estimator's callbacks of one fit on (X, y, sample_weight), and of its iterations."""

    def __init__(
        self, estimator: Any, iterations: int, data: tuple[Any, Any, Any], snapshot: Snapshot
    ) -> None:
        X, y, sample_weight = data
        metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
        self._arguments = {"estimator": estimator, "X": X, "y": y, "metadata": metadata}
        self._left, self._snapshot = iterations, snapshot
        self._task = estimator._init_callback_context(max_subtasks=iterations)
        self._task.call_on_fit_task_begin(**self._arguments)
        self._iteration: Any = None
        self.stopped = False
        self._begin_iteration()

    def _begin_iteration(self) -> None:
        self._left -= 1
        self._iteration = self._task.subcontext(task_name="iteration")
        self._iteration.call_on_fit_task_begin(**self._arguments)

    def step(self, stopping: bool = False) -> bool:
        """End an iteration, and begin the next if there is one. Returns whether to stop."""
        iteration, self._iteration = self._iteration, None
        self.stopped = self._end(iteration)
        if not (stopping or self.stopped) and self._left:
            self._begin_iteration()
        return stopping or self.stopped

    def finish(self) -> None:
        if self._iteration is not None:
            self.step(stopping=True)
        self._end(self._task)

    def _end(self, context: Any) -> bool:
        attributes = self._snapshot()
        return bool(
            context.call_on_fit_task_end(**self._arguments, reconstruction_attributes=attributes)
        )

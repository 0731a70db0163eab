"""scikit-learn's callback protocol, as a watcher of the fit loop."""

from collections.abc import Callable
from typing import Any


class Callbacks:
    """Tells an estimator's callbacks of one task, and of each of its iterations.

    `snapshot` brings the estimator up to date, and returns a function that gives the attributes
    of an independent copy.
    """

    def __init__(
        self,
        estimator: Any,
        iterations: int,
        data: dict[str, Any],
        snapshot: Callable[[], Callable[[], dict[str, Any]]],
    ) -> None:
        self._task = estimator._init_callback_context(max_subtasks=iterations)
        self._arguments = {"estimator": estimator, **data}
        self._snapshot = snapshot
        self._task.call_on_fit_task_begin(**self._arguments)
        self._iteration: Any = None

    def begin_iteration(self) -> None:
        self._iteration = self._task.subcontext(task_name="iteration")
        self._iteration.call_on_fit_task_begin(**self._arguments)

    def end_iteration(self) -> bool:
        """Returns whether a callback asks to stop."""
        iteration, self._iteration = self._iteration, None
        return self._end(iteration)

    def finish(self) -> None:
        if self._iteration is not None:
            self.end_iteration()
        self._end(self._task)

    def _end(self, context: Any) -> bool:
        attributes = self._snapshot()
        return bool(
            context.call_on_fit_task_end(**self._arguments, reconstruction_attributes=attributes)
        )

"""scikit-learn's callback protocol, for the fit loop."""

from collections.abc import Callable
from typing import Any

from sklearn import get_config
from sklearn.utils.metadata_routing import process_routing

# Brings the estimator up to date. Returns None, or a function that gives the attributes which
# make a shallow copy of the estimator independent.
Snapshot = Callable[[], Callable[[], dict[str, Any]] | None]


def _metadata(estimator: Any, sample_weight: Any, hook: str) -> Any:
    if sample_weight is None:
        return {}
    # From scikit-learn 1.10, an estimator routes to its callbacks, which refuse unwanted weights.
    if get_config()["enable_metadata_routing"] and hasattr(estimator, "_add_callback_routing"):
        return process_routing(estimator, "fit", sample_weight=sample_weight).callback[hook]
    return {"sample_weight": sample_weight}


class Callbacks:
    """Tells an estimator's callbacks of one fit on (X, y, sample_weight), and of its iterations."""

    def __init__(
        self, estimator: Any, iterations: int, data: tuple[Any, Any, Any], snapshot: Snapshot
    ) -> None:
        X, y, sample_weight = data
        arguments = {"estimator": estimator, "X": X, "y": y}
        self._at_begin, self._at_end = (
            arguments | {"metadata": _metadata(estimator, sample_weight, hook)}
            for hook in ("on_fit_task_begin", "on_fit_task_end")
        )
        self._left, self._snapshot = iterations, snapshot
        self._task = estimator._init_callback_context(max_subtasks=iterations)
        self._task.call_on_fit_task_begin(**self._at_begin)
        self._iteration: Any = None
        self.stopped = False
        self._begin_iteration()

    def _begin_iteration(self) -> None:
        self._left -= 1
        self._iteration = self._task.subcontext(task_name="iteration")
        self._iteration.call_on_fit_task_begin(**self._at_begin)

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
            context.call_on_fit_task_end(**self._at_end, reconstruction_attributes=attributes)
        )

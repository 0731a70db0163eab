"""Who else follows a fit: a progress bar, and callbacks by scikit-learn's protocol."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import sklearn
from sklearn.utils.metadata_routing import process_routing

from bpfast.training.loop import Fit, Watcher
from bpfast.training.progress import progress_bar

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ModuleNotFoundError:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        """Before scikit-learn 1.9 there are no callbacks."""

        def set_callbacks(self, *callbacks: object) -> NoReturn:
            raise ImportError(
                f"Callbacks need scikit-learn 1.9 or later, but this is {sklearn.__version__}."
            )

    with_callbacks = None

# The fitted attributes that training writes to in place.
_TRAINED = ("network_", "networks_")


def has_callbacks(estimator: object) -> bool:
    # scikit-learn's protocol has no way to ask, and its contexts cost more than a small epoch.
    return "_skl_callbacks" in vars(estimator)


class Observers:
    """The watchers for every job of one fit. `stopped` says that a callback wants no more."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.stopped = False


@contextmanager
def observing(
    estimator: Any, iterations: int, arguments: tuple[Any, Any, Any], bar: bool
) -> Iterator[Observers]:
    """`iterations` is the most that all jobs run together. `arguments` are X, y and the weights."""
    observers = Observers()
    with ExitStack() as stack:
        if bar:
            observers.watchers.append(stack.enter_context(progress_bar(iterations)))
        if not has_callbacks(estimator):
            yield observers
            return
        callbacks = _Callbacks(estimator, iterations, arguments)

        def tell(fit: Fit) -> bool:
            fit.commit()
            observers.stopped = callbacks.end_iteration()
            if not (observers.stopped or (fit.history.converged and fit.job.epochs == iterations)):
                callbacks.begin_iteration()
            return observers.stopped

        observers.watchers.append(tell)
        yield observers
        callbacks.finish()


def _metadata(estimator: Any, sample_weight: Any, hook: str) -> Any:
    if sample_weight is None:
        return {}
    # From scikit-learn 1.10, an estimator routes to its callbacks, which refuse unwanted weights.
    if sklearn.get_config()["enable_metadata_routing"] and hasattr(
        estimator, "_add_callback_routing"
    ):
        return process_routing(estimator, "fit", sample_weight=sample_weight).callback[hook]
    return {"sample_weight": sample_weight}


class _Callbacks:
    """Tells an estimator's callbacks of one fit, and of its iterations."""

    def __init__(self, estimator: Any, iterations: int, arguments: tuple[Any, Any, Any]) -> None:
        X, y, sample_weight = arguments
        self._at_begin, self._at_end = (
            {"estimator": estimator, "X": X, "y": y}
            | {"metadata": _metadata(estimator, sample_weight, hook)}
            for hook in ("on_fit_task_begin", "on_fit_task_end")
        )
        self._at_end["reconstruction_attributes"] = lambda: {
            name: copy.deepcopy(value)
            for name, value in vars(estimator).items()
            if name in _TRAINED
        }
        self._left, self._iteration = iterations, None
        begin = estimator._init_callback_context  # noqa: SLF001 - scikit-learn's protocol
        self._task = begin(max_subtasks=iterations)
        self._task.call_on_fit_task_begin(**self._at_begin)
        self.begin_iteration()

    def begin_iteration(self) -> None:
        if self._left:
            self._left -= 1
            self._iteration = self._task.subcontext(task_name="iteration")
            self._iteration.call_on_fit_task_begin(**self._at_begin)

    def end_iteration(self) -> bool:
        """Returns whether to stop."""
        iteration, self._iteration = self._iteration, None
        return iteration is not None and bool(iteration.call_on_fit_task_end(**self._at_end))

    def finish(self) -> None:
        self.end_iteration()
        self._task.call_on_fit_task_end(**self._at_end)

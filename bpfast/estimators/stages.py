"""A fit that trains one network after another, with one progress bar and one callback task."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from bpfast.estimators.callbacks import Callbacks, Snapshot
from bpfast.training import loop
from bpfast.training.loop import History, Watcher
from bpfast.training.progress import progress_bar
from bpfast.training.trainer import Trains


class Stages:
    """Runs the fit loop for each stage. `stopped` says that a callback wants no more."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self.watchers: list[Watcher] = []
        self.stopped = False
        self._trainer: Trains | None = None

    def fit(self, trainer: Trains, epochs: int, watchers: Sequence[Watcher]) -> History:
        self._trainer, self._estimator._trains = trainer, True
        with trainer:
            return loop.fit(trainer, epochs, [*watchers, *self.watchers])

    def tell(self, callbacks: Callbacks) -> bool:
        if self._trainer is not None:
            self._trainer.publish()
        self.stopped = self.stopped or callbacks.step()
        return self.stopped


@contextmanager
def staged(
    estimator: Any, iterations: int, data: tuple[Any, Any, Any], snapshot: Snapshot
) -> Iterator[Stages]:
    """`iterations` is the most that all stages run together."""
    stages = Stages(estimator)
    with ExitStack() as stack:
        if estimator.verbose:
            stages.watchers.append(stack.enter_context(progress_bar(iterations)))
        callbacks = None
        if estimator._has_callbacks():
            told = callbacks = Callbacks(estimator, iterations, data, snapshot)
            stages.watchers.append(lambda _: stages.tell(told))
        yield stages
        if callbacks is not None:
            callbacks.finish()

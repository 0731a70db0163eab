"""The one fit loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from bpfast.training.trainer import DivergenceError, Trains


@dataclass
class History:
    """What one training call did.

    Attributes
    ----------
    loss : list of float
        One value an epoch, with each row taken before its update. Under L-BFGS, the loss after
        each iteration.
    converged : bool
        Whether a stopping rule ended training, rather than a limit on epochs or time.
    """

    loss: list[float] = field(default_factory=list)
    converged: bool = False
    final_loss: float = field(default=math.nan, repr=False)
    # Why L-BFGS gave up before it converged, in SciPy's words.
    complaint: str | None = field(default=None, repr=False)
    out_of_time: bool = field(default=False, repr=False)

    @property
    def epochs(self) -> int:
        """The number of epochs run."""
        return len(self.loss)


# Called with each epoch's loss. A true result stops training, as converged.
Watcher = Callable[[float], object]


def fit(
    trainer: Trains, epochs: int, watchers: Sequence[Watcher], history: History | None = None
) -> History:
    """Train for at most `epochs`. A `history` passed in is up to date even after an exception."""
    record = History() if history is None else history

    def end_epoch(loss: float) -> bool:
        if not math.isfinite(loss):
            trainer.abandon()
            raise DivergenceError
        record.loss.append(loss)
        record.final_loss = loss
        for watcher in watchers:
            if watcher(loss):
                record.converged = True
        record.out_of_time = perf_counter() > trainer.deadline
        return record.converged or record.out_of_time

    if trainer.solver.name == "lbfgs":
        from bpfast.training.lbfgs import minimize

        record.final_loss, converged, record.complaint = minimize(trainer, epochs, end_epoch)
        record.converged |= converged
    else:
        for _ in range(epochs):
            if end_epoch(trainer.run()):
                break
    return record

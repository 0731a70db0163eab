"""Gives compiled code access to a network."""

import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bpfast import catalog, rules
from bpfast.data.arrays import FLOAT64
from bpfast.engine.platform.atomic import Claim
from bpfast.engine.rows import source as sources
from bpfast.network import Network
from bpfast.training.arguments import RULES
from bpfast.training.examples import Examples
from bpfast.training.job import DivergenceError, FitJob
from bpfast.training.loop import Fit
from bpfast.training.solver import BETAS, Options
from bpfast.training.trainer import Trainer
from bpfast.training.transaction import Transaction

if TYPE_CHECKING:
    from bpfast.engine.interface import Caller

_RULES = RULES | {
    "network": rules.Rule("a Network", lambda value: isinstance(value, Network)),
    "solver": rules.one_of(*(name for name, row in catalog.SOLVERS.items() if not row.whole_set)),
    "batch_size": rules.COUNT,
    "steps": rules.NONE | rules.COUNT,
}


class Handle:
    """Lets another Cython extension predict and train in its own `nogil` loop.

    While the handle is open, compiled calls work on a private copy of the weights. Closing it,
    or leaving its `with` block, writes them and the solver's state back to the network. A handle
    that never trained leaves the network as it was.

    Parameters
    ----------
    network : Network
        For an estimator, pass its `network_`.
    batch_size : int, default=1
        The maximum number of rows in a training step. A prediction may have any number of rows,
        and processes this many at a time.
    solver : {"sgd", "adam", "adamw", "muon"}, default="sgd"
    learning_rate, momentum, weight_decay, betas, clip_norm, dropout, label_smoothing
        As for `Network.train`.
    average : float, optional
        As for `Network.train`. Closing the handle writes the averaged weights to the network.
        While it is open, compiled calls predict with the latest weights, and not the average.
    schedule, warmup
        As for `Network.train`. They need `steps`.
    steps : int, optional
        The number of training steps that a schedule spans.

    Examples
    --------
    >>> import bpfast
    >>> with bpfast.Handle(bpfast.Network((2, 3, 1)), learning_rate=0.5) as handle:
    ...     type(handle.capsule).__name__  # what `bpfast.model_of(handle)` reads in Cython
    'PyCapsule'
    """

    def __init__(
        self,
        network: Network,
        *,
        batch_size: int = 1,
        solver: str = "sgd",
        learning_rate: float | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = BETAS,
        schedule: str = "constant",
        warmup: float = 0.0,
        steps: int | None = None,
        clip_norm: float | None = None,
        average: float | None = None,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> None:
        rules.check("Handle", _RULES, locals())
        if steps is None and (warmup or schedule != "constant"):
            raise rules.ParameterError("A Handle's schedule and warmup need its number of steps.")
        objective, settings = Options(
            *(solver, learning_rate, batch_size, False, momentum, betas, weight_decay),
            *(schedule, warmup, clip_norm, average, dropout, label_smoothing),
        ).apply(network.objective())
        dtype, sizes = FLOAT64 if network.dtype is None else network.dtype, network.layer_sizes
        blank = (
            sources.dense(np.broadcast_to(0.0, (batch_size, n))) for n in (sizes[0], sizes[-1])
        )
        examples = Examples(next(blank), next(blank))
        job = FitJob(network, dtype, examples, objective, settings, steps or 1, Trainer)
        fit = Fit(job, Transaction())
        claim = Claim(network.state)
        try:
            trainer = fit.prepare()
            assert isinstance(trainer, Trainer)
            done, sweep = trainer.sweep.workspace.steps, trainer.sweep
            self._caller = sweep.kernels.Caller(sweep.workspace)
            # A handle that is dropped unclosed must not keep the network from training.
            self._close = weakref.finalize(self, _close, claim, self._caller, fit, trainer, done)
        finally:
            del claim

    @property
    def capsule(self) -> Any:
        """The pointer that `bpfast.model_of(handle)` reads in Cython."""
        return self._caller.capsule

    def close(self) -> None:
        """Write the weights back. If they diverged, keep the old ones and raise a `ValueError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(claim: Claim, caller: "Caller", fit: Fit, trainer: Trainer, steps: int) -> None:
    with claim:
        caller.close()
        trainer.close()
        trained = trainer.sweep.workspace.steps != steps
        if trained and not caller.overflowed and trainer.is_finite():
            fit.commit(final=True)
            return
        fit.transaction.roll_back()
        if trained:
            raise DivergenceError

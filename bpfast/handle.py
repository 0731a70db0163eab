"""A network lent to compiled code."""

import weakref
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from bpfast import rules
from bpfast.data.arrays import FLOAT64
from bpfast.engine import source as sources
from bpfast.network import RULES, Network
from bpfast.threads import Exclusive
from bpfast.training.objective import Examples
from bpfast.training.solver import solver_for
from bpfast.training.trainer import Trainer

_RULES = RULES | {
    "network": rules.Rule("a Network", lambda value: isinstance(value, Network)),
    "solver": rules.one_of("sgd", "adam"),
    "batch_size": rules.COUNT,
}


class Handle:
    """Lets another Cython extension predict and train in its own `nogil` loop.

    While the handle is open, compiled calls work on a private copy of the weights. Closing it,
    or leaving its `with` block, writes them and the solver's state back to the network.

    Parameters
    ----------
    network : Network
        For an estimator, pass its `network_`.
    batch_size : int, default=1
        The most rows in a training step, and the number that a prediction takes at a time.
    solver : {"sgd", "adam"}, default="sgd"
    learning_rate, momentum, weight_decay
        As for `Network.train`.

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
    ) -> None:
        rules.check("Handle", _RULES, locals())
        settings = solver_for(solver, learning_rate, batch_size, False, momentum)
        objective = network.objective()._replace(weight_decay=weight_decay)
        dtype, sizes = FLOAT64 if network.dtype is None else network.dtype, network.layer_sizes
        blank = (
            sources.dense(np.broadcast_to(0.0, (batch_size, n))) for n in (sizes[0], sizes[-1])
        )
        with ExitStack() as stack:
            stack.enter_context(Exclusive(network.state))
            examples = Examples(next(blank), next(blank))
            trainer = Trainer(network, dtype, examples, objective, settings, network.state)
            self._embedding = stack.enter_context(stack.enter_context(trainer).lent())
            # A handle that is dropped unclosed must not keep the network from training.
            self._close = weakref.finalize(self, stack.pop_all().close)

    @property
    def capsule(self) -> Any:
        return self._embedding.capsule

    def close(self) -> None:
        """Write the weights back. If they diverged, keep the old ones and raise a `ValueError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

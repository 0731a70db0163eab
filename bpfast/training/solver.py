"""How the weights move."""

from typing import NamedTuple

from bpfast import catalog
from bpfast.engine import Update
from bpfast.rules import ParameterError


class Solver(NamedTuple):
    """A solver of the catalog, and its settings."""

    name: str
    update: Update = Update()
    batch_size: int | None = None  # None is the whole set
    shuffle: bool = False
    nesterov: bool = False
    # A quasi-Newton solver stops at a gradient or a relative gain this small, or after so many
    # evaluations.
    gradient_tolerance: float = 0.0
    loss_tolerance: float = 0.0
    max_evaluations: int = 2**31 - 1

    @property
    def rule(self) -> str | None:
        """The engine's update rule, or None for a quasi-Newton solver."""
        if self.name == "sgd" and self.update.momentum:
            return "nesterov" if self.nesterov else "momentum"
        return catalog.SOLVERS[self.name].rule


def solver_for(
    name: str, learning_rate: float | None, batch_size: int | None, shuffle: bool, momentum: float
) -> Solver:
    """A solver with its usual constants. Those of Adam are from Kingma and Ba (2015)."""
    method = catalog.SOLVERS[name]
    if momentum and name != "sgd":
        raise ParameterError(f"momentum needs solver='sgd', but solver is {name!r}.")
    update = Update(learning_rate or method.rate, 0.9 if method.betas else momentum)
    return Solver(name, update) if method.whole_set else Solver(name, update, batch_size, shuffle)

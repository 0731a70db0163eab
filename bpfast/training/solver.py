"""How the weights move."""

from typing import NamedTuple

from bpfast.data.arrays import Array
from bpfast.rules import ParameterError

# Each solver's learning rate where none is given. That of Rprop is its first step.
USUAL_RATES = {"sgd": 0.1, "adam": 0.001, "rprop": 0.01, "lbfgs": 1.0}


class Solver(NamedTuple):
    """A solver and its settings.

    `name` is "sgd", "adam", "rprop" or "lbfgs"; or "gradient", "signals" or "evaluate", which
    move nothing.
    """

    name: str
    learning_rate: float = 0.0
    batch_size: int | None = None  # None is the whole set
    shuffle: bool = False
    momentum: float = 0.0  # Adam: beta_1
    nesterov: bool = False
    beta_2: float = 0.999
    epsilon: float = 1e-8
    decoupled_decay: float = 0.0  # Adam: each step takes this, times the rate, off every weight
    rate_factors: Array | None = None  # multiplies the rate, step by step
    # L-BFGS stops at a gradient or a relative gain this small, or after so many evaluations.
    gradient_tolerance: float = 0.0
    loss_tolerance: float = 0.0
    max_evaluations: int = 2**31 - 1

    @property
    def rule(self) -> str:
        """The engine's update rule."""
        if self.name == "sgd" and self.momentum:
            return "nesterov" if self.nesterov else "momentum"
        return "gradient" if self.name == "lbfgs" else self.name


def solver_for(
    name: str, learning_rate: float | None, batch_size: int | None, shuffle: bool, momentum: float
) -> Solver:
    """A solver with its usual constants. Those of Adam are from Kingma and Ba (2015)."""
    if momentum and name != "sgd":
        raise ParameterError(f"momentum needs solver='sgd', but solver is {name!r}.")
    rate = learning_rate or USUAL_RATES[name]
    return Solver(name, rate, batch_size, shuffle, 0.9 if name == "adam" else momentum)

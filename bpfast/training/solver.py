"""How the weights move."""

import math
from typing import NamedTuple

from bpfast import catalog, rules
from bpfast.engine import Objective, Update

# Adam's, from Kingma and Ba (2015).
BETAS = (0.9, 0.999)
# The options that every door to training has, under the same names.
RULES = {
    "weight_decay": rules.NON_NEGATIVE,
    "warmup": rules.FRACTION,
    "clip_norm": rules.NONE | rules.POSITIVE,
    "average": rules.NONE | rules.FRACTION,
    "dropout": rules.FRACTION,
}


class Solver(NamedTuple):
    """A solver of the catalog, and its settings."""

    name: str
    update: Update = Update()
    batch_size: int | None = None  # None is the whole set
    shuffle: bool = False
    nesterov: bool = False
    # The rate rises over this share of a call's steps, and may then fall as a cosine.
    warmup: float = 0.0
    cosine: bool = False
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

    def scheduled(self, rows: int, epochs: int) -> "Solver":
        """With the schedule of a call on so many rows and epochs in its `update`."""
        steps = epochs * math.ceil(rows / (self.batch_size or rows))
        update = self.update._replace(
            warmup_steps=self.warmup * steps, cosine_steps=steps if self.cosine else 0
        )
        return self._replace(update=update)


class Options(NamedTuple):
    """A solver and the terms of its objective, as users name them. Each value has been checked."""

    solver: str
    learning_rate: float | None = None
    batch_size: int | None = None
    shuffle: bool = False
    momentum: float = 0.0
    betas: tuple[float, float] = BETAS
    weight_decay: float = 0.0
    schedule: str = "constant"
    warmup: float = 0.0
    clip_norm: float | None = None
    average: float | None = None
    dropout: float = 0.0
    label_smoothing: float = 0.0
    epsilon: float = 1e-8
    nesterov: bool = False

    def apply(self, objective: Objective) -> tuple[Objective, Solver]:
        """The objective with these terms, and the solver."""
        name, method, (beta_1, beta_2) = self.solver, catalog.SOLVERS[self.solver], self.betas
        if self.momentum and name != "sgd":
            raise rules.ParameterError(f"momentum needs solver='sgd', but solver is {name!r}.")
        if not method.betas and (beta_1, beta_2) != BETAS:
            raise rules.ParameterError(f"betas needs a solver such as 'adam', not {name!r}.")
        update = Update(
            self.learning_rate or method.rate,
            beta_1 if method.betas else self.momentum,
            beta_2,
            self.epsilon,
            self.weight_decay if method.decoupled else 0.0,
            self.clip_norm or 0.0,
            self.average or 0.0,
        )
        objective = objective._replace(
            weight_decay=0.0 if method.decoupled else self.weight_decay,
            dropout=self.dropout,
            label_smoothing=self.label_smoothing,
        )
        batches = (None, False) if method.whole_set else (self.batch_size, self.shuffle)
        cosine = self.schedule == "cosine"
        return objective, Solver(name, update, *batches, self.nesterov, self.warmup, cosine)

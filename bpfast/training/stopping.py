"""Stopping rules and learning-rate schedules."""

import math
from collections.abc import Callable

import numpy as np

from bpfast.model.layers import OutputOverflowError
from bpfast.training.state import Moment
from bpfast.training.trainer import Trains

# The adaptive schedule divides the rate by the first, until it is no more than the second.
_RATE_DIVISOR = 5.0
_LEAST_RATE = 1e-6


class Patience:
    """Counts the epochs in a row in which a score gains less than `tolerance` on its best."""

    def __init__(self, tolerance: float, limit: float, best: float, stalled: int) -> None:
        self.tolerance, self.limit, self.best, self.stalled = tolerance, limit, best, stalled

    def has_run_out(self, score: float) -> bool:
        self.stalled = 0 if score >= self.best + self.tolerance else self.stalled + 1
        if score > self.best:
            self.best = score
        return self.stalled > self.limit


class Checkpoint:
    """Scores the trainer's weights on request, and keeps the best. Higher is better."""

    def __init__(self, trainer: Trains, score: Callable[[], float]) -> None:
        self._trainer, self._score = trainer, score
        self._start = self._best = self._copy()
        self.best_score = -math.inf
        self.scores: list[float] = []

    def _copy(self) -> Moment:
        weights, biases = self._trainer.arrays
        return [array.copy() for array in weights], [array.copy() for array in biases]

    def _measure(self) -> float:
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return float(self._score())
        except OutputOverflowError:
            return math.nan

    def take(self) -> float:
        """Publish and score the present weights."""
        self._trainer.publish()
        score = self._measure()
        self.scores.append(score)
        if score > self.best_score:
            self.best_score, self._best = score, self._copy()
        return score

    def restore(self) -> None:
        """Go back to the best weights. With no score to go by, the present ones stay."""
        if self._best is not self._start:
            self._trainer.adopt(self._best)

    def rescue(self) -> bool:
        """Go back to the best weights if they beat the starting ones, else to those."""
        self._trainer.adopt(self._start)
        if self._best is self._start or self.best_score <= self._measure():
            return False
        self.restore()
        return True


class Schedule:
    """Sets a trainer's learning rate between epochs: "constant", "invscaling" or "adaptive"."""

    def __init__(
        self, trainer: Trains, kind: str, power: float, rows_before: int, cuts_before: int
    ) -> None:
        self._trainer, self.kind, self._power, self._rows_before = trainer, kind, power, rows_before
        self.rate, self.cuts = trainer.solver.learning_rate, 0
        for _ in range(cuts_before):
            self.slow_down()
        self.advance()

    def advance(self) -> None:
        """Set the rate of the next epoch."""
        if self.kind == "invscaling":
            rows = self._rows_before + self._trainer.rows_done
            self.rate = self._trainer.solver.learning_rate * (rows + 1.0) ** -self._power
            self._trainer.set_learning_rate(self.rate)

    def slow_down(self) -> bool:
        """Answer a stall with a lower rate. Returns False if this schedule has none left."""
        if self.kind != "adaptive" or self.rate <= _LEAST_RATE:
            return False
        self.rate /= _RATE_DIVISOR
        self.cuts += 1
        self._trainer.set_learning_rate(self.rate)
        return True


def warm_cosine(progress: np.ndarray, warm_up: float) -> np.ndarray:
    """Rate factors for shares of the way: a linear rise until `warm_up`, then a cosine's fall."""
    falling = (1 + np.cos(np.pi * np.minimum((progress - warm_up) / (1 - warm_up), 1))) / 2
    return np.where(progress < warm_up, progress / warm_up, falling)

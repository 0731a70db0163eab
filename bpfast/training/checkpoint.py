"""Scoring on validation rows, and the weights that scored best."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bpfast.data.arrays import Array
from bpfast.model.layers import Layers, OutputOverflowError


class Checkpoint:
    """Scores weights on private copies of a model, and keeps the best. Higher is better."""

    def __init__(self, model: Layers, start: list[Array], score: Callable[[Any], float]) -> None:
        self._score = score
        self._start, self._present, self._spare = (
            (model.holding(arrays), arrays)
            for arrays in ([array.copy() for array in start] for _ in range(3))
        )
        self.best: list[Array] | None = None
        self.best_score = -math.inf
        self.scores: list[float] = []
        self.epochs_since_best = 0

    def _measure(self, model: Layers) -> float:
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return float(self._score(model))
        except OutputOverflowError:
            return math.nan

    def take(self, store: Callable[[list[Array]], None]) -> None:
        """Score the weights that `store` writes."""
        model, arrays = self._present
        store(arrays)
        self.scores.append(self._measure(model))
        self.epochs_since_best += 1
        if self.scores[-1] > self.best_score:
            self.best_score, self.best, self.epochs_since_best = self.scores[-1], arrays, 0
            self._present, self._spare = self._spare, self._present

    def beats_start(self) -> bool:
        return self.best is not None and not self.best_score <= self._measure(self._start[0])

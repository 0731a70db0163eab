"""Stopping rules."""

import math


class Patience:
    """Counts the epochs in a row in which a score gains less than `tolerance` on its best."""

    def __init__(
        self, tolerance: float, limit: float, best: float = -math.inf, stalled: int = 0
    ) -> None:
        self.tolerance, self.limit, self.best, self.stalled = tolerance, limit, best, stalled

    def has_run_out(self, score: float) -> bool:
        self.stalled = 0 if score >= self.best + self.tolerance else self.stalled + 1
        if score > self.best:
            self.best = score
        return self.stalled > self.limit

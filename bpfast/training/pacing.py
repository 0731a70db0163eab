"""How many threads train, and for how long before Python has a look.

The result does not depend on either, so both can follow the clock.
"""

import math
import sys
from itertools import pairwise
from time import process_time

# In multiply-adds: what a step's barriers cost, what they cost more for each thread, and what it
# costs to start one. docs/architecture.md works these out.
_STEP_WORK = 100_000
_BARRIER_WORK = 6_400
_START_WORK = 5_000_000
# A solver's update costs a weight about as much as this many rows do.
_UPDATE_ROWS = 12
# Multiply-adds a second that even a slow core reaches. Sizes the first slice.
_SLOW_RATE = 1e9
# Seconds in a slice: short enough for Ctrl-C, long enough that Python's share is nothing.
_SLICE = 0.02
# Seconds over which a new thread count settles, is then tried, and is watched if it stays.
_SETTLING, _TRIAL, _WATCH = 0.0002, 0.0005, 0.005
# The share of the time that may be lost to trying other thread counts.
_CURIOSITY = 0.015
# Threads count as starved if they run for less than this share of the time.
_STARVED = 0.6
# Seconds of each thread's running that `process_time` may not show yet: Windows counts in ticks.
_TICK = 1 / 64 if sys.platform == "win32" else 0.0


def work_per_row(layer_sizes: tuple[int, ...], batch_size: int, stored: float) -> float:
    """Roughly the multiply-adds of training on one row, which has `stored` values."""
    first, *rest = (fan_in * fan_out for fan_in, fan_out in pairwise(layer_sizes))
    products = 2 * stored * layer_sizes[1] + 3 * sum(rest) + 200 * len(layer_sizes)
    return products + 2 * _UPDATE_ROWS * (first + sum(rest)) / batch_size


def useful_threads(row_work: float, batch_size: int, total_rows: float) -> int:
    """Where one more thread would cost more than it saves."""
    step, call = row_work * batch_size, row_work * total_rows
    # work / threads + cost * threads is least at the root of work / cost.
    balanced = math.sqrt(min(step / _BARRIER_WORK, call / _START_WORK))
    return max(1, int(min(step / _STEP_WORK, balanced)))


def is_brief(row_work: float, rows: int) -> bool:
    """Whether all rows take less than one slice."""
    return row_work * rows <= _SLICE * _SLOW_RATE


class Pacer:
    """Times each slice, and keeps to the thread count that is fastest now.

    Where the cores are busy or far apart, fewer threads win, and that changes during a fit. So a
    neighbouring count is tried whenever the time spent has earned what the trial may lose.
    """

    def __init__(self, most_threads: int, row_work: float) -> None:
        self.threads = self._best = most_threads
        self._counts = sorted({math.ceil(most_threads / 2**n) for n in range(most_threads)})
        self._cost: dict[int, float] = {}  # seconds a row, the longest untried first
        self._credit = _TRIAL
        self._settled = False
        self._started = process_time() if most_threads > 1 else 0.0
        self._spent = 0.0
        self._begin_window(_SETTLING if most_threads > 1 else _SLICE, row_work / _SLOW_RATE)

    def _begin_window(self, seconds: float, cost: float) -> None:
        self.rows = max(1, int(seconds / cost))
        self._window, self._seconds, self._rows = seconds, 0.0, 0

    def record(self, rows: int, seconds: float) -> None:
        """Take the time of the last slice, and set `threads` and `rows` for the next."""
        self._seconds += seconds
        self._rows += rows
        if self._seconds >= self._window / 2 or (self._rows >= self.rows and self._seconds > 0):
            self._end_window(self._seconds, self._seconds / self._rows)

    def _end_window(self, spent: float, cost: float) -> None:
        if len(self._counts) == 1:
            self._begin_window(_SLICE, cost)
            return
        threads = self.threads
        self._spent += spent
        self._credit = min(self._credit + _CURIOSITY * spent, 4 * spent + _TRIAL)
        if threads != self._best:
            self._credit -= spent * max(0.0, 1 - self._cost[self._best] / cost)
        if not self._settled:
            # The first moments with a new count go on waking threads and filling caches.
            self._settled = True
            self._begin_window(_TRIAL, cost)
            return
        previous = self._cost.pop(threads, cost)
        self._cost[threads] = (previous + cost) / 2 if threads == self._best else cost
        was_best, self._best = threads == self._best, min(self._cost, key=self._cost.__getitem__)
        if was_best and threads != self._best:
            # One stall can unseat the best count, so it soon gets a second chance.
            self._credit = max(self._credit, _TRIAL * (1 - _CURIOSITY))
        # A trial takes at least two slices, which can be longer than it asks for.
        trial = max(_TRIAL, 2 * (spent - self._window))
        self.threads = self._fewer_if_starved() or self._rival(trial) or self._best
        self._settled = self.threads == threads
        self._begin_window(_WATCH if self._settled else _SETTLING, cost)

    def _fewer_if_starved(self) -> int | None:
        # Until a second count has been tried: as many threads as really ran. That needs no credit.
        if len(self._cost) > 1:
            return None
        # Where the clock is too coarse to tell, the trials find the count, by `perf_counter`.
        served = (process_time() - self._started + _TICK * self.threads) / self._spent
        if served >= _STARVED * self.threads:
            return None
        return max(count for count in self._counts if count <= max(1, served + 0.5))

    def _rival(self, trial_seconds: float) -> int | None:
        place, ages = self._counts.index(self._best), list(self._cost)
        neighbours = [c for c in self._counts[max(0, place - 1) : place + 2] if c != self._best]
        rival = min(neighbours, key=lambda count: ages.index(count) if count in ages else -1)
        return rival if self._credit >= trial_seconds else None

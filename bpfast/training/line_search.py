"""The line search of Moré and Thuente (1994), with the constants of SciPy's L-BFGS-B."""

import math
from collections.abc import Callable
from typing import NamedTuple

# A step is taken if the loss falls by this share of what the first slope promises, and the slope's
# magnitude falls to this share of the first: the strong Wolfe conditions.
DECREASE, FLATTENING = 1e-3, 0.9
MOST_TRIALS = 20
LONGEST_STEP = 1e10
# The search settles for its best step once the bracket is this narrow, relative to its far end.
NARROWEST = 0.1
# Until there is a bracket, each advance is between these multiples of the one before.
LEAST_GROWTH, MOST_GROWTH = 1.1, 4.0
# A bracket that two trials have not cut to this share is halved.
SHRINKAGE = 0.66


class Trial(NamedTuple):
    """The loss and its slope at one step along the line."""

    step: float
    loss: float
    slope: float

    def tilted(self, slope: float) -> "Trial":
        """The same trial of the loss minus `slope` times the step."""
        return Trial(self.step, self.loss - self.step * slope, self.slope - slope)


def search(
    probe: Callable[[float], tuple[float, float]], loss: float, slope: float, step: float
) -> tuple[float, float, float] | None:
    """Find a step, starting with `step`, from an origin that has this loss and slope.

    `probe` gives the loss and the slope at a step. Returns the last step probed, with its loss
    and slope, or None if the search failed. That loss is never above the origin's.
    """
    if not -math.inf < slope < 0:
        return None
    bracket, last_step = None, math.nan
    for _ in range(MOST_TRIALS):
        if step != last_step:
            new_loss, new_slope = probe(step)
        last_step = step
        if not math.isfinite(new_loss + new_slope):
            # Nothing can be interpolated from infinity, but the search backs away from a rise.
            new_loss, new_slope = loss + 10 * (abs(loss) + 1), 0.0
        low_enough = new_loss <= loss + step * (DECREASE * slope)
        if (
            (low_enough and abs(new_slope) <= -FLATTENING * slope)
            or (low_enough and step == LONGEST_STEP and new_slope <= DECREASE * slope)
            or (bracket is not None and bracket.is_spent)
        ):
            return (step, new_loss, new_slope) if new_loss <= loss else None
        bracket = bracket or _Bracket(Trial(0.0, loss, slope), step)
        step = bracket.next_step(Trial(step, new_loss, new_slope), low_enough)
    return None


class _Bracket:
    """The best trial so far and, once `is_closed`, another on the far side of a minimum."""

    def __init__(self, origin: Trial, step: float) -> None:
        self.best = self.other = origin
        self.is_closed = self.is_spent = False
        self.tilt = DECREASE * origin.slope
        self.low, self.high = 0.0, step + MOST_GROWTH * step
        self.widths = 2 * LONGEST_STEP, LONGEST_STEP

    def next_step(self, trial: Trial, low_enough: bool) -> float:
        """Take in a trial that was not good enough, and choose the next."""
        if low_enough and trial.slope >= 0:
            self.tilt = 0.0
        # A trial that gains, but too little, is judged by its height over the loss that is wanted.
        tilt = self.tilt if trial.loss <= self.best.loss and not low_enough else 0.0
        best, new = self.best.tilted(tilt), trial.tilted(tilt)
        rose, turned = new.loss > best.loss, new.slope * math.copysign(1, best.slope) < 0
        try:
            step = self._interpolate(best, new, self.other.tilted(tilt), rose, turned)
        except ZeroDivisionError:
            step = math.nan
        if rose:
            self.other = trial
        else:
            self.best, self.other = trial, self.best if turned else self.other
        self.is_closed |= rose or turned
        return self._safeguard(step)

    def _interpolate(
        self, best: Trial, new: Trial, other: Trial, rose: bool, turned: bool
    ) -> float:
        def distance(step: float) -> float:
            return abs(step - new.step)

        if rose:
            cubic, quadratic = _cubic_minimum(best, new), _quadratic_minimum(best, new)
            nearer = abs(cubic - best.step) < abs(quadratic - best.step)
            return cubic if nearer else cubic + (quadratic - cubic) / 2
        if turned:
            return max(_secant_root(new, best), _cubic_minimum(new, best), key=distance)
        limit = self.high if new.step > best.step else self.low
        if abs(new.slope) >= abs(best.slope):
            return _cubic_minimum(new, other) if self.is_closed else limit
        # The loss is still falling, but less steeply, so a minimum may lie ahead.
        cubic, secant = _cubic_minimum(new, best), _secant_root(new, best)
        if not (cubic - new.step) * (new.step - best.step) > 0:
            cubic = limit
        if self.is_closed:
            furthest = new.step + SHRINKAGE * (other.step - new.step)
            return min(secant, cubic, furthest, key=distance)
        return max(self.low, min(max(secant, cubic, key=distance), self.high))

    def _safeguard(self, step: float) -> float:
        best, other = self.best.step, self.other.step
        if not self.is_closed:
            step = self.high if math.isnan(step) else step
            self.low = step + LEAST_GROWTH * (step - best)
            self.high = step + MOST_GROWTH * (step - best)
            return min(step, LONGEST_STEP)
        self.low, self.high = sorted((best, other))
        width = self.high - self.low
        if width >= SHRINKAGE * self.widths[0] or math.isnan(step):
            step = best + (other - best) / 2
        self.widths = self.widths[1], width
        self.is_spent = not self.low < step < self.high or width <= NARROWEST * self.high
        return best if self.is_spent else step


def _cubic_minimum(a: Trial, b: Trial) -> float:
    """Where the cubic with both losses and slopes has its local minimum, or NaN if it has none."""
    span = b.step - a.step
    bend = 3 * (a.loss - b.loss) / span + a.slope + b.slope
    # Scaled, so that the squares cannot overflow.
    scale = max(abs(bend), abs(a.slope), abs(b.slope))
    discriminant = (bend / scale) ** 2 - (a.slope / scale) * (b.slope / scale)
    if not discriminant > 0:
        return math.nan
    root = math.copysign(scale * math.sqrt(discriminant), span)
    return a.step + (root - a.slope + bend) / (root - a.slope + root + b.slope) * span


def _quadratic_minimum(a: Trial, b: Trial) -> float:
    """The minimum of the parabola with both losses and the slope of `a`."""
    span = b.step - a.step
    return a.step + a.slope / ((a.loss - b.loss) / span + a.slope) / 2 * span


def _secant_root(a: Trial, b: Trial) -> float:
    """Where the slope would be zero if it changed evenly."""
    return a.step + a.slope / (a.slope - b.slope) * (b.step - a.step)

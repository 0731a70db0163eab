"""The two estimates H of the inverse Hessian, each with its rules for trial steps and stopping.

Throughout, s is an iteration's step, y is its change of gradient, and the gain is its fall in loss.
"""

import math
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from bpfast import engine
from bpfast.data.arrays import Array
from bpfast.engine.platform.team import Team
from bpfast.training.line_search import LONGEST_STEP

if TYPE_CHECKING:
    from bpfast.engine.curvature import InverseHessian, Line, RecentSteps

# Gives a team, if there is one, and how many of its threads to use just now.
Threads = Callable[[], tuple[Team | None, int]]

# BFGS judges its progress over this many iterations. Over 10, a slow stretch can look like the end.
WINDOW = 30
# Below this, s and H y are parallel to within rounding, and all Broyden updates are the same.
LEAST_SKEW = 1e-10


def compiled() -> Any:
    """The module that `bpfast.engine.curvature` describes, for the instruction set in use."""
    return import_module(f"bpfast.engine.{engine.target().removesuffix('_bf16')}_curvature")


class LimitedEstimate:
    """L-BFGS's H, with the rules of SciPy's L-BFGS-B."""

    # Whether it is convergence to end where no step lowers the loss.
    runs_to_rounding = False

    def __init__(self, line: "Line") -> None:
        self._pairs: RecentSteps = compiled().RecentSteps(line)
        # With nothing known of the curvature, the first trial moves a distance of 1.
        self._step = 1 / max(line.length, 1 / LONGEST_STEP)

    def aim(self) -> tuple[float, float]:
        """Start the line in the direction -H g. Returns its slope, and the step to try first."""
        return self._pairs.aim(), self._step

    def learn(self, step: float, sy: float, gain: float) -> None:
        """Take in the step just made. If s . y is given as 0, H stays as it is."""
        self._pairs.learn(step, sy)
        self._step, self._gain = 1.0, gain

    def restart(self) -> bool:
        """Forget what was learnt. Returns whether there was anything."""
        learnt = self._pairs.updates > 0
        self._pairs.forget()
        return learnt

    def has_stalled(self, loss: float, tolerance: float) -> bool:
        return self._gain <= tolerance * max(abs(loss + self._gain), abs(loss), 1)


class FullEstimate:
    """BFGS's H, under the self-scaled Broyden update. The methods are `LimitedEstimate`'s.

    No rule depends on the scale of the loss, which a good fit lowers by ten orders of magnitude.
    """

    runs_to_rounding = True

    def __init__(self, line: "Line", saved: Array | None, threads: Threads) -> None:
        self._line, self._count, self._threads = line, len(line.point), threads
        self._shape = (self._count * (self._count + 1) // 2 + 1,)
        self._matrix: InverseHessian = compiled().InverseHessian(line)
        self._gains: deque[float] = deque(maxlen=WINDOW)
        self._learnt = saved is not None
        if saved is None:
            self.restart()
            return
        if saved.shape != self._shape or saved.dtype != np.float64:
            raise ValueError(
                f"The saved curvature is {saved.dtype} of shape {saved.shape}, but "
                f"{self._count:,} weights and biases need float64 of shape {self._shape}."
            )
        self._matrix.load(saved[:-1])
        self._gain = float(saved[-1])

    def saved(self) -> Array | None:
        """The lower triangle of H, row after row, and then the last gain."""
        if not self._learnt:
            return None
        values = np.empty(self._shape)
        self._matrix.store(values[:-1])
        values[-1] = self._gain
        return values

    def aim(self) -> tuple[float, float]:
        slope = self._slope = self._matrix.aim()
        # Self-scaling keeps H on the large side, so a full step would be refused half of the time.
        # The minimum of a parabola that repeats the last gain is taken 99 times in 100.
        return slope, -2 * self._gain / slope if 0 < 2 * self._gain < -slope else 1.0

    def learn(self, step: float, sy: float, gain: float) -> None:
        self._gain = gain
        self._gains.append(gain)
        yhy = self._matrix.observe(step, *self._threads())
        if not (sy > 0 and yhy > 0):
            return
        b, h = -step * step * self._slope / sy, yhy / sy
        try:
            scale, phi = _self_scaling(b, h, self._count)
        except ZeroDivisionError:
            return
        # H = scale * (H - u u.T / yhy + phi * yhy * v v.T) + s s.T / sy
        # where u = H y, and v = s / sy - u / yhy.
        mixed = scale * phi
        self._matrix.change(scale, (1 + mixed * h) / sy, -mixed / sy, (mixed - scale) / yhy)
        self._learnt = True

    def restart(self) -> bool:
        learnt, self._learnt, self._gain = self._learnt, False, 0.0
        # The next trial moves a distance of 1. The length is 0 if its square underflows.
        self._matrix.reset(1 / (self._line.length or 1.0))
        return learnt

    def has_stalled(self, loss: float, tolerance: float) -> bool:
        least = tolerance * abs(loss)
        return self._gain <= least and len(self._gains) == WINDOW and sum(self._gains) <= least


def _self_scaling(b: float, h: float, count: int) -> tuple[float, float]:
    """The factor on H, and the member of Broyden's family: 1 is BFGS's update, and 0 is DFP's.

    The rule is Al-Baali's, as used by Urbán, Stefanou and Pons (2024).
    b is s . H⁻¹ s / s . y, and h is y . H y / s . y.
    """
    skew = b * h - 1
    if not skew > LEAST_SKEW or count == 1:
        return max(1.0, b), 1.0
    rho = min(1.0, h * (1 - math.sqrt(skew / (1 + skew))))
    theta = max((rho - 1) / skew, min(1 / rho, (1 - b) / b))
    sigma = 1 + theta * skew
    root = abs(sigma) ** (1 / (1 - count))
    shrink = min(1.0, 1 / b)
    tau = min(shrink * root, sigma) if theta <= 0 else shrink * min(root, 1 / theta)
    return 1 / tau, (1 - theta) / sigma

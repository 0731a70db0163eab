"""L-BFGS and self-scaled BFGS, on any function of a vector.

They call no BLAS, start no threads of their own, and change nothing in the process. Both step
along -H g, where g is the gradient and H, from `curvature`, estimates the inverse of the Hessian.
"""

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from bpfast.data.arrays import Array
from bpfast.training.curvature import FullEstimate, LimitedEstimate, Threads, compiled
from bpfast.training.line_search import search

if TYPE_CHECKING:
    from bpfast.engine.curvature import Line


class Limits(NamedTuple):
    """When to stop. All are checked between iterations, so `evaluations` may be overrun."""

    iterations: int
    # Converged if no element of the gradient is larger.
    gradient_tolerance: float = 0.0
    # L-BFGS has converged if an iteration gains no more than this, times the larger of the loss
    # and 1. BFGS has if the last 30 together gain no more than this, times the loss.
    loss_tolerance: float = 0.0
    evaluations: int = 2**31 - 1


class Outcome(NamedTuple):
    """How a minimisation ended."""

    loss: float
    converged: bool
    # Why it gave up. None if it converged, or if `accept` stopped it.
    complaint: str | None
    # For a warm start of BFGS: see `FullEstimate.saved`.
    curvature: Array | None = None


class _Capacity(NamedTuple):
    parameters: int
    bytes_for: Callable[[int], int]
    instead: str


# L-BFGS holds 25 vectors, and BFGS holds a triangle and returns another. At their limits, they
# take 10 GB and 3.2 GB.
_CAPACITIES = {
    "lbfgs": _Capacity(50_000_000, lambda count: 200 * count, "adam"),
    "bfgs": _Capacity(20_000, lambda count: 8 * count * count, "lbfgs"),
}


def check_size(solver: str, count: int) -> None:
    """Refuse a network with more parameters than the solver can take."""
    most, bytes_for, instead = _CAPACITIES[solver]
    if count <= most:
        return
    while instead in _CAPACITIES and count > _CAPACITIES[instead].parameters:
        instead = _CAPACITIES[instead].instead
    raise ValueError(
        f"solver={solver!r} takes at most {most:,} weights and biases, but this network has "
        f"{count:,}, for which it would need {bytes_for(count) / 1e9:,.1f} GB. "
        f"Use solver={instead!r}, or a smaller network."
    )


def minimize(
    solver: str,
    start: Array,
    evaluate: Callable[[Array, Array], float],
    accept: Callable[[Array, float], bool],
    limits: Limits,
    curvature: Array | None = None,
    threads: Threads = lambda: (None, 1),
) -> Outcome:
    """Minimise a function by "lbfgs" or "bfgs", from the float64 vector `start`.

    `evaluate(point, gradient)` fills `gradient` and returns the loss, and either may be
    non-finite. `accept(point, loss)` follows each iteration, and a true result stops. Both are
    always given the same arrays, and must not change `point`. `curvature` is that of an earlier
    outcome. Neither it nor `start` is written to. BFGS borrows the `threads` of `evaluate` for its
    pass over H, which changes no bit of the result.

    L-BFGS takes the iterates of SciPy's L-BFGS-B without bounds, up to rounding.
    """
    check_size(solver, len(start))
    line: Line = compiled().Line(start)
    loss = float(evaluate(line.point, line.gradient))
    if not math.isfinite(loss + line.measure()):
        return Outcome(math.nan, False, "The loss or its gradient is not finite at the start.")
    if line.largest <= limits.gradient_tolerance:
        return Outcome(loss, True, None, curvature)
    if solver == "lbfgs":
        return _descend(line, LimitedEstimate(line), loss, evaluate, accept, limits)
    estimate = FullEstimate(line, curvature, threads)
    outcome = _descend(line, estimate, loss, evaluate, accept, limits)
    return outcome._replace(curvature=estimate.saved())


def _descend(
    line: "Line",
    estimate: LimitedEstimate | FullEstimate,
    loss: float,
    evaluate: Callable[[Array, Array], float],
    accept: Callable[[Array, float], bool],
    limits: Limits,
) -> Outcome:
    point, gradient = line.point, line.gradient
    iterations, evaluations = 0, 1

    def probe(step: float) -> tuple[float, float]:
        nonlocal evaluations
        evaluations += 1
        line.move(step)
        return float(evaluate(point, gradient)), line.measure()

    while True:
        slope, step = estimate.aim()
        found = search(probe, loss, slope, step)
        if found is None:
            line.retreat()
            if estimate.restart():
                continue
            if estimate.runs_to_rounding:
                return Outcome(loss, True, None)
            return Outcome(loss, False, "No step down the gradient lowers the loss.")
        before, (step, loss, new_slope) = loss, found
        # An update needs s . y to be positive by more than its rounding error.
        bends = new_slope - slope > -sys.float_info.epsilon * slope
        estimate.learn(step, step * (new_slope - slope) if bends else 0.0, before - loss)
        iterations += 1
        if accept(point, loss):
            return Outcome(loss, False, None)
        if iterations >= limits.iterations:
            return Outcome(loss, False, f"It reached its limit of {iterations:,} iterations.")
        if evaluations > limits.evaluations:
            complaint = f"It passed its limit of {limits.evaluations:,} evaluations of the loss."
            return Outcome(loss, False, complaint)
        flat = line.largest <= limits.gradient_tolerance
        if flat or estimate.has_stalled(loss, limits.loss_tolerance):
            return Outcome(loss, True, None)

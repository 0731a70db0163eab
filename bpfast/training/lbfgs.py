"""SciPy's L-BFGS on the engine's whole-set gradient."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
from threadpoolctl import ThreadpoolController

from bpfast.data.arrays import Array
from bpfast.training.flat import flatten, unflatten
from bpfast.training.trainer import DivergenceError, Trains


class _OneBlasThread:
    """BLAS's idle threads spin, and would take the cores from the gradient.

    The limit is the whole process's, so of several fits at once, only the last to end lifts it.
    """

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        self._lock, self._fits = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._fits:
                self._limit = self._blas.limit(limits=1)
            self._fits += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._fits -= 1
            if not self._fits:
                self._limit.restore_original_limits()


_one_blas_thread = _OneBlasThread()


def minimize(
    trainer: Trains, iterations: int, end_iteration: Callable[[float], bool]
) -> tuple[float, bool, str | None]:
    """Move the trainer's layers, iterate by iterate.

    Returns the last loss, whether L-BFGS converged, and SciPy's message if it gave up.
    """
    solver, sizes, dtype = trainer.solver, trainer.layers.layer_sizes, trainer.dtype
    start = flatten(trainer.layers.arrays_as(dtype))
    point, gradient = start.copy(), np.empty_like(start)
    point_views, gradient_views = unflatten(point, sizes), unflatten(gradient, sizes)
    accepted, stopped = math.nan, False

    def evaluate(vector: Array) -> tuple[float, Array]:
        nonlocal accepted
        with np.errstate(over="ignore", invalid="ignore"):
            point[:] = vector
            loss = trainer.gradient(gradient_views, point_views)
            slope = gradient.astype(np.float64)
            finite = math.isfinite(loss + slope @ slope)
        if math.isnan(accepted):
            if not finite:
                raise DivergenceError
            accepted = loss
        # The line search cannot back away from infinity, but it can from a steep rise.
        return (
            (loss, slope) if finite else (accepted + 10 * (abs(accepted) + 1), np.zeros_like(slope))
        )

    def accept(intermediate_result: Any) -> None:
        nonlocal accepted, stopped
        accepted = float(intermediate_result.fun)
        point[:] = intermediate_result.x
        trainer.adopt(point_views)
        stopped = end_iteration(accepted)
        if stopped:
            raise StopIteration

    options = {
        "maxiter": iterations,
        "maxfun": solver.max_evaluations,
        "gtol": solver.gradient_tolerance,
        "ftol": solver.loss_tolerance,
    }
    with _one_blas_thread:
        result = scipy.optimize.minimize(
            evaluate,
            start.astype(np.float64),
            method="L-BFGS-B",
            jac=True,
            callback=accept,
            options=options,
        )
    return accepted, bool(result.success), None if result.success or stopped else result.message

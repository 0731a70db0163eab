"""Watches an MLP estimator's fit by scikit-learn's rules: stopping, rates, messages, warnings."""

import math
import warnings
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from bpfast import catalog
from bpfast.training.loop import Fit, warn_of_rescue
from bpfast.training.stopping import Patience

# The adaptive schedule divides the rate by the first, until it is no more than the second.
_RATE_DIVISOR = 5.0
_LEAST_RATE = 1e-6
# From `Monitor.conclude` to the caller of `fit`.
_STACK_LEVEL = 8


class Monitor:
    """A watcher. It reads the parameters of `model`, and the rest say where it goes on from."""

    def __init__(
        self, model: Any, best_loss: float = math.inf, stalled: int = 0, rate_cuts: int = 0
    ) -> None:
        self._model, self.rows_before, self.rate_cuts = model, model.t_, rate_cuts
        self.scores_before = model.validation_scores_ or []
        stalls = model.early_stopping or model.solver not in catalog.QUASI_NEWTON
        limit = model.n_iter_no_change if stalls else math.inf
        self.patience = Patience(model.tol, limit, -best_loss, stalled)
        self._schedule = model.learning_rate if model.solver == "sgd" else "constant"

    def rate(self, rows_done: int = 0) -> float:
        """The learning rate after so many rows of this call."""
        rate = self._model.learning_rate_init
        if self._schedule == "invscaling":
            return rate * (self.rows_before + rows_done + 1.0) ** -self._model.power_t
        for _ in range(self.rate_cuts if self._schedule == "adaptive" else 0):
            rate /= _RATE_DIVISOR
        return rate

    def __call__(self, fit: Fit) -> bool:
        verbose, score = self._model.verbose, -fit.history.final_loss
        if verbose:
            print(f"Iteration {fit.history.epochs}, loss = {-score:.8f}")
        if fit.checkpoint is not None:
            score = fit.checkpoint.scores[-1]
            if verbose:
                print(f"Validation score: {score:f}")
        stop = self.patience.has_run_out(score) and self._answer_stall(fit)
        if self._schedule in ("invscaling", "adaptive"):
            rate = self.rate(fit.trainer.rows_done)
            fit.trainer.set_update(fit.job.solver.update._replace(learning_rate=rate))
        return stop

    def _answer_stall(self, fit: Fit) -> bool:
        model, adaptive = self._model, self._schedule == "adaptive"
        goes_on = adaptive and self.rate() > _LEAST_RATE
        if goes_on:
            self.rate_cuts, self.patience.stalled = self.rate_cuts + 1, 0
        if model.verbose:
            measure = "Training loss" if fit.checkpoint is None else "Validation score"
            answer = "Learning rate too small. Stopping." if adaptive else "Stopping."
            print(
                f"{measure} did not improve more than tol={model.tol:f} for "
                f"{model.n_iter_no_change} consecutive epochs.",
                f"Setting learning rate to {self.rate():f}" if goes_on else answer,
            )
        return not goes_on

    def conclude(self, fit: Fit) -> None:
        """Warn of a fit that did not end as it should."""
        model, history = self._model, fit.history
        warn_of_rescue(fit, ConvergenceWarning, _STACK_LEVEL + 1)
        if history.converged or history.out_of_time:
            return
        if model.solver in catalog.QUASI_NEWTON:
            message = (
                f"{model.solver} failed to converge after {history.epochs} iteration(s). "
                f"{history.complaint} Raise max_iter or max_fun, or scale the data."
            )
        else:
            message = (
                f"Stochastic Optimizer: Maximum iterations ({model.max_iter}) reached and the "
                f"optimization hasn't converged yet."
            )
        warnings.warn(message, ConvergenceWarning, stacklevel=_STACK_LEVEL)

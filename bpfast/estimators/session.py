"""One call of an MLP estimator's `fit` or `partial_fit`, by scikit-learn's rules."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sklearn.exceptions import ConvergenceWarning

from bpfast.estimators.callbacks import Callbacks
from bpfast.training import loop
from bpfast.training.stopping import Checkpoint, Patience, Schedule
from bpfast.training.trainer import DivergenceError, Trains

if TYPE_CHECKING:
    from bpfast.estimators.mlp import MLP


class Session:
    """Watches the fit loop: stopping, schedule, messages, callbacks and fitted attributes."""

    def __init__(
        self, model: "MLP", trainer: Trains, score: Callable[[], float] | None, incremental: bool
    ) -> None:
        self._model, self._trainer, self._incremental = model, trainer, incremental
        self._epochs = 1 if incremental else model.max_iter
        self._stochastic = model.solver != "lbfgs"
        self._checkpoint = None if score is None else Checkpoint(trainer, score)
        self._callbacks: Callbacks | None = None
        self._history = loop.History()
        self._reported = self._scores_reported = 0
        self._rows_before = model.t_

        # Only partial_fit goes on with the patience, the best loss and the adaptive rate.
        best, stalled, cuts = -math.inf, 0, 0
        if incremental and model.best_loss_ is not None:
            best, stalled, cuts = -model.best_loss_, model._no_improvement_count, model._rate_cuts
        limit = model.n_iter_no_change if self._stochastic or score is not None else math.inf
        self._patience = Patience(model.tol, limit, best, stalled)
        kind = model.learning_rate if model.solver == "sgd" else "constant"
        self._schedule = Schedule(trainer, kind, model.power_t, model.t_, cuts)

    def run(self, data: tuple[Any, Any, Any]) -> None:
        model, history = self._model, self._history
        if model._has_callbacks():
            self._callbacks = Callbacks(model, self._epochs, data, self._snapshot)
        try:
            model._trains = True
            with self._trainer:
                self._train()
        except (KeyboardInterrupt, SystemExit):
            self._report()
            raise
        self._report()
        if self._callbacks is not None:
            self._callbacks.finish()
        if history.converged or history.out_of_time or self._incremental:
            return
        if self._stochastic:
            message = (
                f"Stochastic Optimizer: Maximum iterations ({model.max_iter}) reached and the "
                f"optimization hasn't converged yet."
            )
        else:
            message = (
                f"lbfgs failed to converge after {history.epochs} iteration(s): "
                f"{history.complaint}. Raise max_iter or max_fun, or scale the data."
            )
        warnings.warn(message, ConvergenceWarning, stacklevel=5)

    def _train(self) -> None:
        checkpoint = self._checkpoint
        try:
            loop.fit(self._trainer, self._epochs, [self._end_epoch], self._history)
        except DivergenceError:
            if checkpoint is None or not checkpoint.rescue():
                raise
            self._history.converged = True
            warnings.warn(
                f"Training diverged in iteration {self._history.epochs + 1}, so the model has "
                f"the best weights from before that. Lower the learning rate, or scale the data.",
                ConvergenceWarning,
                stacklevel=6,
            )
        else:
            if checkpoint is not None:
                checkpoint.restore()

    def _end_epoch(self, loss: float) -> bool:
        verbose, score = self._model.verbose, -loss
        if verbose:
            print(f"Iteration {self._history.epochs}, loss = {loss:.8f}")
        if self._checkpoint is not None:
            score = self._checkpoint.take()
            if verbose:
                print(f"Validation score: {score:f}")
        self._schedule.advance()
        stop = self._patience.has_run_out(score) and self._answer_stall()
        if self._callbacks is not None:
            stop = self._callbacks.step(stop)
        return stop

    def _answer_stall(self) -> bool:
        model, schedule = self._model, self._schedule
        goes_on = schedule.slow_down()
        if goes_on:
            self._patience.stalled = 0
        if model.verbose:
            measure = "Training loss" if self._checkpoint is None else "Validation score"
            answer = (
                "Learning rate too small. Stopping." if schedule.kind == "adaptive" else "Stopping."
            )
            print(
                f"{measure} did not improve more than tol={model.tol:f} for "
                f"{model.n_iter_no_change} consecutive epochs.",
                f"Setting learning rate to {schedule.rate:f}" if goes_on else answer,
            )
        return not goes_on

    def _report(self) -> None:
        model, history, checkpoint = self._model, self._history, self._checkpoint
        model.n_iter_, model.loss_ = len(history.loss), history.final_loss
        model.loss_curve_.extend(history.loss[self._reported :])
        self._reported = model.n_iter_
        if self._stochastic:
            model.t_ = self._rows_before + self._trainer.rows_done
        model._no_improvement_count, model._rate_cuts = self._patience.stalled, self._schedule.cuts
        if checkpoint is None:
            model.best_loss_ = -self._patience.best
            model.validation_scores_ = model.best_validation_score_ = None
        else:
            earlier = model.validation_scores_ or []
            model.validation_scores_ = earlier + checkpoint.scores[self._scores_reported :]
            self._scores_reported = len(checkpoint.scores)
            model.best_loss_, model.best_validation_score_ = None, checkpoint.best_score

    def _snapshot(self) -> Callable[[], dict[str, Any]]:
        self._trainer.publish()
        self._report()
        model = self._model
        return lambda: {"network_": copy.deepcopy(model.network_)}

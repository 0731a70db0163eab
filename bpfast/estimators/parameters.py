"""The parameters that MLPClassifier and MLPRegressor share: their rules, and their meaning."""

import math
import warnings
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer_names

from bpfast import catalog, rules
from bpfast.engine import Objective
from bpfast.training import solver as solvers
from bpfast.training.solver import BETAS, Options, Solver

# SciPy's default, which scikit-learn leaves alone: 1e7 machine epsilons.
_LBFGS_LOSS_TOLERANCE = 1e7 * float(np.finfo(np.float64).eps)
_AUTO_BATCH = 200
RULES = rules.COMMON | {
    "hidden_layer_sizes": rules.COUNT | rules.sequence_of(rules.COUNT),
    "activation": rules.one_of(*catalog.HIDDEN_ACTIVATIONS),
    "solver": rules.one_of(*(name for name in catalog.SOLVERS if name != "rprop")),
    "alpha": rules.NON_NEGATIVE,
    "batch_size": rules.one_of("auto") | rules.COUNT,
    "learning_rate": rules.one_of("constant", "invscaling", "adaptive", "cosine"),
    "learning_rate_init": rules.POSITIVE,
    "power_t": rules.NON_NEGATIVE,
    "max_iter": rules.COUNT,
    "shuffle": rules.BOOLEAN,
    "tol": rules.NON_NEGATIVE,
    "verbose": rules.VERBOSE,
    "warm_start": rules.BOOLEAN,
    "momentum": rules.number(0, 1, "[]"),
    "nesterovs_momentum": rules.BOOLEAN,
    "early_stopping": rules.BOOLEAN,
    "validation_fraction": rules.FRACTION,
    "beta_1": rules.FRACTION,
    "beta_2": rules.FRACTION,
    "epsilon": rules.POSITIVE,
    "n_iter_no_change": rules.COUNT
    | rules.Rule("infinity", lambda value: isinstance(value, float) and value == math.inf),
    "max_fun": rules.COUNT,
    "scoring": rules.NONE
    | rules.CALLABLE
    | rules.one_of("loss", *get_scorer_names())._replace(words="'loss', or a scorer's name"),
    **solvers.RULES,
    "layer_norm": rules.BOOLEAN,
    "residual": rules.BOOLEAN,
    "max_time": rules.NONE | rules.POSITIVE,
}


def objective_and_solver(model: Any, loss: Objective, rows: int) -> tuple[Objective, Solver]:
    """What the checked parameters of `model` ask for, on so many rows."""
    method = catalog.SOLVERS[model.solver]
    batch_size = _AUTO_BATCH if model.batch_size == "auto" else int(model.batch_size)
    if batch_size > rows and model.batch_size != "auto" and not method.whole_set:
        warnings.warn(
            f"Got `batch_size` {batch_size}, larger than the sample size, {rows}. It is going "
            f"to be clipped.",
            stacklevel=7,
        )
    # As in scikit-learn, a solver ignores the constants of the others.
    objective, solver = Options(
        model.solver,
        model.learning_rate_init,
        batch_size,
        model.shuffle,
        model.momentum if model.solver == "sgd" else 0.0,
        (model.beta_1, model.beta_2) if method.betas else BETAS,
        model.weight_decay,
        model.learning_rate,
        model.warmup,
        model.clip_norm,
        model.average,
        model.dropout,
        getattr(model, "label_smoothing", 0.0),
        model.epsilon,
        model.nesterovs_momentum,
    ).apply(loss)
    if model.solver == "bfgs":
        solver = solver._replace(loss_tolerance=model.tol)
    elif model.solver == "lbfgs":
        solver = solver._replace(gradient_tolerance=model.tol, loss_tolerance=_LBFGS_LOSS_TOLERANCE)
    return objective, solver._replace(max_evaluations=model.max_fun)

"""The rules for the arguments of `Network` and its methods."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, cast

from bpfast import catalog, rules
from bpfast.engine import Objective
from bpfast.model import layers
from bpfast.model.graph import Architecture
from bpfast.model.initialization import SCHEMES
from bpfast.training import solver as solvers

LOSS_SETTINGS = {
    "loss": rules.one_of(*catalog.LOSSES),
    "huber_delta": rules.POSITIVE,
    "quantile": rules.OPEN_FRACTION,
}
SETTINGS = layers.SETTINGS | LOSS_SETTINGS
_INIT = rules.one_of(*SCHEMES)
RULES = {
    **rules.COMMON,
    **SETTINGS,
    **solvers.RULES,
    "layer_norm": rules.BOOLEAN,
    "layer_sizes": rules.sequence_of(rules.COUNT, least=2),
    # The estimators pass a `Start` of their own.
    "init": (_INIT | rules.CALLABLE)._replace(words=_INIT.words),
    "init_scale": rules.NONE | rules.NON_NEGATIVE,
    "epochs": rules.COUNT,
    "solver": rules.one_of(*catalog.SOLVERS),
    "learning_rate": rules.NONE | rules.POSITIVE,
    "batch_size": rules.NONE | rules.COUNT,
    "momentum": rules.FRACTION,
    "betas": rules.Rule(
        "two numbers in [0, 1)",
        lambda value: rules.sequence_of(rules.FRACTION).accepts(value) and len(value) == 2,
    ),
    "schedule": rules.one_of("constant", "cosine"),
    "label_smoothing": rules.FRACTION,
    "validation": rules.NONE
    | rules.Rule("a pair (X, T)", lambda v: isinstance(v, tuple | list) and len(v) == 2),
    "max_time": rules.NONE | rules.POSITIVE,
    "sparsity_target": rules.OPEN_FRACTION,
    "sparsity_weight": rules.NON_NEGATIVE,
    "patience": rules.NONE | rules.COUNT,
    "reduction": rules.one_of("mean", "sum"),
    "target_error": rules.NONE | rules.NON_NEGATIVE,
    "shuffle": rules.BOOLEAN,
    "verbose": rules.VERBOSE,
}
_STEPPING = rules.one_of(*(name for name in catalog.SOLVERS if name not in catalog.QUASI_NEWTON))
STEP_RULES = RULES | {"solver": _STEPPING}


def penalized(loss: Objective, architecture: Architecture, *terms: Any) -> Objective:
    """A loss with its weight_decay, reduction, sparsity_target and sparsity_weight, checked."""
    try:
        return _penalized(cast(Hashable, loss), architecture, *terms)
    except TypeError:  # a value that has no hash has no place in the cache, and is refused
        return _penalized.__wrapped__(loss, architecture, *terms)


@lru_cache(typed=True)
def _penalized(loss: Any, architecture: Architecture, *terms: Any) -> Objective:
    names = "weight_decay", "reduction", "sparsity_target", "sparsity_weight"
    named_terms = dict(zip(names, terms, strict=True))
    rules.check("loss_and_gradient", RULES, named_terms)
    if named_terms["sparsity_weight"] and architecture.activations[:-1][:1] != ("sigmoid",):
        raise rules.ParameterError("sparsity_weight needs a first hidden layer of sigmoid units.")
    return loss._replace(**named_terms)

"""Backpropagation's gradient against central differences."""

import numpy as np
from numpy.typing import ArrayLike

from bpfast import rules
from bpfast.data.arrays import FLOAT64, as_table
from bpfast.engine import Objective
from bpfast.model.graph import flatten, graph_of, unflatten
from bpfast.model.layers import Layers
from bpfast.network import Network
from bpfast.training.arguments import penalized
from bpfast.training.examples import Examples, examples_for
from bpfast.training.sweep import Sweep, Task

_RULES = {
    "net": rules.Rule("a Network", lambda value: isinstance(value, Network)),
    "weight_decay": rules.NON_NEGATIVE,
    "sparsity_target": rules.OPEN_FRACTION,
    "sparsity_weight": rules.NON_NEGATIVE,
    "epsilon": rules.POSITIVE,
}


def check_gradient(
    net: Network,
    X: ArrayLike,
    T: ArrayLike,
    *,
    weight_decay: float = 0.0,
    epsilon: float = 1e-5,
    sparsity_target: float = 0.01,
    sparsity_weight: float = 0.0,
) -> float:
    """‖numeric − analytic‖ / ‖numeric + analytic‖, over all parameters.

    It works in float64 whatever the network's precision, and leaves the network as it was. Each
    weight costs two passes over the rows, so use a small network.

    Parameters
    ----------
    net : Network
    X, T : array-like
        As for `Network.train`.
    weight_decay : float, default=0.0
    epsilon : float, default=1e-5
        How far each weight is moved, each way.
    sparsity_target, sparsity_weight : float, default=0.01, 0.0
        As for `Network.loss_and_gradient`.

    Examples
    --------
    >>> from bpfast import Network, check_gradient
    >>> check_gradient(Network((2, 3, 1), random_state=0), [[0.1, 0.9]], [1]) < 1e-9
    True
    """
    rules.check("check_gradient", _RULES, locals())
    binding = net.bind(FLOAT64)
    objective = penalized(
        net.objective(),
        binding.architecture,
        weight_decay,
        "mean",
        sparsity_target,
        sparsity_weight,
    )
    examples = examples_for(binding, as_table(X, "X"), T, objective.loss)
    return relative_difference(net, examples, objective, epsilon)


def relative_difference(
    layers: Layers, examples: Examples, objective: Objective, epsilon: float = 1e-5
) -> float:
    """`check_gradient` for any objective."""
    layers = layers.still()
    binding = layers.bind(FLOAT64)
    point, graph = flatten(binding.arrays), graph_of(binding.architecture)
    analytic, numeric = np.empty_like(point), np.empty_like(point)
    at = unflatten(point, graph)
    with Sweep.prepare(layers, binding, examples, objective, Task("gradient")) as sweep:
        sweep.gradient(unflatten(analytic, graph))

        def loss_with(index: int, value: float) -> float:
            point[index] = value
            sweep.workspace.load(at)
            sweep.workspace.steps = 0  # the same dropout masks every time
            return sweep.run()

        for index, value in enumerate(point.tolist()):
            rise = loss_with(index, value + epsilon) - loss_with(index, value - epsilon)
            numeric[index], point[index] = rise / (2 * epsilon), value
    difference = np.linalg.norm(numeric - analytic)
    return float(difference and difference / np.linalg.norm(numeric + analytic))

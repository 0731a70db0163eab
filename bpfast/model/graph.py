"""From a network's layers to the engine's list of operations and table of named parameters."""

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bpfast.data.arrays import Array
from bpfast.engine import Graph, Operation, Parameter


class Architecture(NamedTuple):
    """What a network computes, apart from the values of its parameters."""

    layer_sizes: tuple[int, ...]
    activations: tuple[str, ...]  # each layer's kernel, the output layer's last


@lru_cache
def graph_of(
    architecture: Architecture,
    part: range | None = None,
    dropout: bool = False,
    sparse_layer: int | None = None,
) -> Graph:
    """The graph of all layers, or of those in `part`. The last two are for training.

    Its table holds all weights, and then all biases.
    """
    shapes = list(pairwise(architecture.layer_sizes))
    layers = range(len(shapes)) if part is None else part
    parameters = [Parameter(f"weights.{n}", shapes[n], decay_factor=1.0) for n in layers]
    parameters += [Parameter(f"biases.{n}", shapes[n][1:]) for n in layers]
    places = {parameter.name: place for place, parameter in enumerate(parameters)}
    operations: list[Operation] = []

    def then(kind: str, *names: str, function: str = "") -> None:
        own = tuple(places[name] for name in names)
        operations.append(Operation(kind, (len(operations),), own, function))

    for number in layers:
        then("dense", f"weights.{number}", f"biases.{number}")
        then("activation", function=architecture.activations[number])
        if number == sparse_layer:
            then("sparsity")
        if dropout and number < len(shapes) - 1:
            then("dropout")
    return Graph(shapes[layers[0]][0], tuple(operations), tuple(parameters))


def parameter_count(graph: Graph) -> int:
    return sum(math.prod(parameter.shape) for parameter in graph.parameters)


def empty_parameters(graph: Graph, dtype: np.dtype) -> list[Array]:
    return [np.empty(parameter.shape, dtype) for parameter in graph.parameters]


def flatten(arrays: list[Array]) -> Array:
    """All parameters as one vector."""
    return np.concatenate([array.ravel() for array in arrays])


def unflatten(vector: Array, graph: Graph) -> list[Array]:
    """Views of a result of `flatten`, in the parameters' shapes."""
    views, start = [], 0
    for parameter in graph.parameters:
        views.append(vector[start : start + math.prod(parameter.shape)].reshape(parameter.shape))
        start += views[-1].size
    return views

"""A network's weights and biases as one vector."""

import math
from itertools import pairwise

import numpy as np

from bpfast.data.arrays import Array
from bpfast.training.state import Moment


def flatten(layers: Moment) -> Array:
    """All weights, then all biases, as one vector."""
    return np.concatenate([array.ravel() for arrays in layers for array in arrays])


def unflatten(vector: Array, layer_sizes: tuple[int, ...]) -> Moment:
    """Views of a result of `flatten`, in the layers' shapes."""
    views, start = [], 0
    for shape in (*pairwise(layer_sizes), *zip(layer_sizes[1:], strict=True)):
        views.append(vector[start : start + math.prod(shape)].reshape(shape))
        start += views[-1].size
    return views[: len(layer_sizes) - 1], views[len(layer_sizes) - 1 :]

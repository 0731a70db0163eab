"""Starting weights. Each scheme draws a layer's weights, then its biases."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.random import RandomState

from bpfast.data.arrays import Array

Scheme = Callable[[RandomState, int, int], tuple[Array, Array]]
# Gives every layer's weights, and every layer's biases.
Start = Callable[[Sequence[int], RandomState], tuple[list[Array], list[Array]]]


def uniform(bound: Callable[[int, int], float], *, zero_biases: bool = False) -> Scheme:
    """Uniform in ±bound(fan_in, fan_out)."""

    def draw(random: RandomState, fan_in: int, fan_out: int) -> tuple[Array, Array]:
        limit = bound(fan_in, fan_out)
        weights = random.uniform(-limit, limit, (fan_in, fan_out))
        return weights, np.zeros(fan_out) if zero_biases else random.uniform(-limit, limit, fan_out)

    return draw


def normal(deviation: Callable[[int, int], float], *, zero_biases: bool = False) -> Scheme:
    """Normal around 0, with the standard deviation deviation(fan_in, fan_out)."""

    def draw(random: RandomState, fan_in: int, fan_out: int) -> tuple[Array, Array]:
        scale = deviation(fan_in, fan_out)
        weights = random.normal(0, scale, (fan_in, fan_out))
        return weights, np.zeros(fan_out) if zero_biases else random.normal(0, scale, fan_out)

    return draw


def glorot(gain: float = 6, *, zero_biases: bool) -> Scheme:
    return uniform(lambda m, n: math.sqrt(gain / (m + n)), zero_biases=zero_biases)


# Network's `init`, each as a function of `init_scale`.
SCHEMES: dict[str, Callable[[float | None], Scheme]] = {
    "glorot": lambda _: glorot(zero_biases=True),
    "he": lambda _: normal(lambda fan_in, _: math.sqrt(2 / fan_in), zero_biases=True),
    "uniform": lambda scale: uniform(lambda *_: 0.1 if scale is None else scale),
    "normal": lambda scale: normal(lambda *_: 0.01 if scale is None else scale),
}


def drawn(scheme: Scheme, dtype: np.dtype) -> Start:
    """Each layer in turn by this scheme, rounded to `dtype`."""

    def draw(layer_sizes: Sequence[int], random: RandomState) -> tuple[list[Array], list[Array]]:
        sizes = [int(size) for size in layer_sizes]
        _reserve(sizes, dtype)
        weights, biases = [], []
        for fan_in, fan_out in pairwise(sizes):
            matrix, vector = scheme(random, fan_in, fan_out)
            weights.append(matrix.astype(dtype, copy=False))
            biases.append(vector.astype(dtype, copy=False))
        return weights, biases

    return draw


def given(weights: list[Array], biases: list[Array]) -> Start:
    return lambda *_: (weights, biases)


def _reserve(sizes: list[int], dtype: np.dtype) -> None:
    # Asks for the model, its training copy and two moments in one piece, untouched. The system
    # then refuses at once what it would otherwise grant in parts, and kill us for later.
    count = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
    try:
        np.empty(4 * count, dtype)
    except (MemoryError, ValueError):
        raise MemoryError(
            f"Layers of {tuple(sizes)} units have {count:,} weights. Training them takes "
            f"about {4 * count * dtype.itemsize // 2**20:,} MiB, which does not fit in memory."
        ) from None

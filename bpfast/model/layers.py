"""The model itself: plain arrays and the names of their activations, and prediction from them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from bpfast import engine
from bpfast.data.arrays import (
    DTYPES,
    FLOAT32,
    FLOAT64,
    Array,
    as_numbers,
    as_source,
    refuse_non_finite,
)
from bpfast.records import Record
from bpfast.rules import HIDDEN_ACTIVATIONS, OUTPUT_ACTIVATIONS
from bpfast.threads import allowed_threads

if TYPE_CHECKING:
    from bpfast.engine.interface import Predictor


Shapes = tuple[tuple[int, ...], ...]


def _shapes(arrays: Sequence[Any]) -> Shapes:
    # np.shape's dispatch costs as much as a small layer's arithmetic.
    return tuple([a.shape if type(a) is np.ndarray else np.shape(a) for a in arrays])


@lru_cache
def _layer_sizes(matrices: Shapes, vectors: Shapes) -> tuple[int, ...]:
    if not matrices or len(matrices) != len(vectors):
        raise ValueError(
            f"There are {len(matrices)} weight arrays and {len(vectors)} bias arrays, but "
            f"each layer needs one of each."
        )
    for number, (shape, vector) in enumerate(zip(matrices, vectors, strict=True)):
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"weights[{number}] has shape {shape}, not (fan_in, fan_out).")
        if number and shape[0] != matrices[number - 1][1]:
            raise ValueError(
                f"weights[{number}] has {shape[0]} rows, but the layer before it has "
                f"{matrices[number - 1][1]} units."
            )
        if vector != shape[1:]:
            raise ValueError(
                f"biases[{number}] has shape {vector}, but weights[{number}] has "
                f"{shape[1]} columns."
            )
    return (matrices[0][0], *(shape[1] for shape in matrices))


class OutputOverflowError(ValueError):
    """Finite inputs gave an output that is not finite."""


class Layers(Record):
    """Fully connected layers. Users may write into `weights` and `biases`, or replace them.

    `dtype` is the precision of training. Under ``precision="auto"`` it is None until then.
    """

    _caches = ("_bound",)
    _bound: "tuple[Predictor, tuple[object, ...]] | None" = None

    def __init__(
        self,
        weights: list[Array],
        biases: list[Array],
        activation: str | Sequence[str],
        output_activation: str,
        precision: str = "auto",
        n_threads: int | None = None,
    ) -> None:
        self.weights, self.biases = weights, biases
        self.activation = activation if isinstance(activation, str) else tuple(activation)
        self.output_activation = output_activation
        self.precision, self.n_threads = precision, n_threads
        self.dtype: np.dtype | None = DTYPES.get(precision)

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of inputs, then of each layer's units."""
        return _layer_sizes(_shapes(self.weights), _shapes(self.biases))

    @property
    def activations(self) -> tuple[str, ...]:
        """The engine's name for each layer's activation, the output layer's last."""
        hidden, count = self.activation, len(self.weights) - 1
        names = [hidden] * count if isinstance(hidden, str) else list(hidden)
        if len(names) != count:
            raise ValueError(
                f"activation has {len(names)} names, but there are {count} hidden layers."
            )
        names.append(self.output_activation)
        for name in names:
            if name not in HIDDEN_ACTIVATIONS + OUTPUT_ACTIVATIONS:
                raise ValueError(f"There is no activation called {name!r}.")
        return tuple("sigmoid" if name == "logistic" else name for name in names)

    def arrays_as(self, dtype: np.dtype) -> tuple[list[Array], list[Array]]:
        """The weights and biases as the engine needs them: the same arrays, where they are."""
        self.layer_sizes  # noqa: B018 - checks the shapes
        with np.errstate(over="ignore"):
            weights, biases = (
                [np.asarray(as_numbers(array, name), dtype, "C") for array in arrays]
                for name, arrays in (("weights", self.weights), ("biases", self.biases))
            )
        return weights, biases

    def refuse_non_finite(self, dtype: np.dtype) -> None:
        """Raise a `ValueError` that names the first weight or bias that is not finite, if any."""
        for name, arrays in zip(("weights", "biases"), self.arrays_as(dtype), strict=True):
            for number, array in enumerate(arrays):
                refuse_non_finite(np.atleast_2d(array), f"{name}[{number}]", dtype)

    def dtype_for(self, table: Any) -> np.dtype:
        """The precision of a prediction: under "auto", that of the rows and weights together."""
        if self.precision != "auto":
            return DTYPES[self.precision]
        dtypes = (np.asarray(array).dtype for array in (*self.weights, *self.biases))
        single = all(d == FLOAT32 for d in dtypes) and np.can_cast(table.dtype, FLOAT32)
        return FLOAT32 if single else FLOAT64

    def count_threads(self) -> int:
        return allowed_threads(self.n_threads)

    def _predictor(self, table: Any) -> "Predictor":
        key = (table.dtype, self.activation, self.output_activation, self.precision)
        bound = self._bound
        if bound is not None and bound[1] == key and bound[0].reads(self.weights, self.biases):
            return bound[0]
        dtype = self.dtype_for(table)
        predictor = engine.kernels(dtype).Predictor(*self.arrays_as(dtype), self.activations)
        self._bound = (predictor, key) if predictor.reads(self.weights, self.biases) else None
        return predictor

    def propagate(
        self, table: Any, rows: Array | None = None, raw: bool = False, complement: bool = False
    ) -> Array:
        """The outputs for a result of `as_table`, or for some of its rows.

        `raw` stops before the output activation. `complement` gives a sole output y as (1 - y, y).
        """
        predictor = self._predictor(table)
        source = table if type(table) is np.ndarray else as_source(table, "X")
        outputs = predictor.predict(source, self.count_threads, rows, raw, complement)
        if outputs is None:
            dtype = self.dtype_for(table)
            refuse_non_finite(table, "X", dtype)
            self.refuse_non_finite(dtype)
            raise OutputOverflowError(
                f"The network's outputs overflow {dtype}. Scale X as the training rows were."
            )
        return outputs

    def section(self, start: int, stop: int) -> "Layers":
        """Layers `start` to `stop` as a model of their own, on the same arrays."""
        *hidden, last = self.activations[start:stop]
        weights, biases = list(self.weights[start:stop]), list(self.biases[start:stop])
        return Layers(weights, biases, hidden, last, self.precision, self.n_threads)

"""The model itself: plain arrays and the names of their activations, and prediction from them."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from bpfast import catalog, engine, rules
from bpfast.codec import records
from bpfast.data.arrays import (
    DTYPES,
    FLOAT32,
    FLOAT64,
    Array,
    as_numbers,
    as_source,
    realigned,
    refuse_non_finite,
)
from bpfast.engine.platform.atomic import new_revision
from bpfast.model.graph import Architecture, graph_of, input_parameters, named
from bpfast.threads import allowed_threads

if TYPE_CHECKING:
    from bpfast.engine.interface import Predictor, PredictorShortCut

_Result = TypeVar("_Result")
# The attributes that hold the parameters, in the order of the graph's table.
GROUPS = ("weights", "biases", "gains", "shifts", "embedding", "scales", "levels")
# The other attributes that a `Binding` depends on.
_BOUND = ("activation", "output_activation", "precision", "residual", "factors")
_bound_settings = attrgetter(*_BOUND)
_HIDDEN = rules.one_of(*catalog.HIDDEN_ACTIVATIONS)
SETTINGS = {
    "activation": _HIDDEN | rules.sequence_of(_HIDDEN),
    "output_activation": rules.one_of(*catalog.OUTPUT_ACTIVATIONS),
    "precision": rules.COMMON["precision"],
    "n_threads": rules.COMMON["n_threads"],
    "residual": rules.BOOLEAN,
}


class OutputOverflowError(ValueError):
    """Finite inputs gave an output that is not finite."""


class Binding(NamedTuple):
    """A model's parameters, checked and in one precision."""

    settings: tuple[object, ...]  # those that it was made for
    architecture: Architecture
    dtype: np.dtype
    arrays: list[Array]  # the model's own, wherever those are C-contiguous and of that dtype
    predictor: "Predictor"


class Layers(records.Record):
    """Fully connected layers. Users may write into the arrays of `GROUPS`, or replace them.

    `dtype` is the precision of training. Under ``precision="auto"`` it is None until then.
    `revision` holds a token, which training replaces whenever it writes to the arrays.

    Only the tabular estimators fill the last three groups, which hold `input_parameters`, and set
    `factors`, which is a setting of their training and is not saved.
    """

    _stored: ClassVar[Mapping[str, records.Field]] = {
        **records.required(SETTINGS),
        "residual": records.Field(rules.BOOLEAN, False),
        "weights": records.Field(records.MATRICES),
        "biases": records.Field(records.VECTORS),
        "gains": records.Field(records.VECTORS, []),
        "shifts": records.Field(records.VECTORS, []),
        "embedding": records.Field(records.PARAMETERS, []),
        "scales": records.Field(records.VECTORS, []),
        "levels": records.Field(records.PARAMETERS, []),
        "dtype": records.Field(rules.NONE | records.instance(np.dtype)),
    }
    _caches: ClassVar[tuple[str, ...]] = ("_bindings", "short_cut", "revision")
    _unsaved: ClassVar[tuple[str, ...]] = ("factors",)
    factors: tuple[tuple[str, float, float], ...] = ()
    _bindings: Mapping[object, Binding] = {}
    # What the last prediction left for the next.
    short_cut: "PredictorShortCut | None" = None
    revision: list[object] = [None]  # noqa: RUF012 - only for snapshots, which nothing trains

    def __init__(
        self,
        weights: list[Array],
        biases: list[Array],
        activation: str | Sequence[str],
        output_activation: str,
        precision: str = "auto",
        n_threads: int | None = None,
        layer_norm: bool = False,
        residual: bool = False,
    ) -> None:
        self.weights, self.biases, self.residual = weights, biases, residual
        normed = biases[:-1] if layer_norm else []
        self.gains = [np.ones_like(vector) for vector in normed]
        self.shifts = [np.zeros_like(vector) for vector in normed]
        self.embedding: list[Array] = []
        self.scales: list[Array] = []
        self.levels: list[Array] = []
        self.activation = activation if isinstance(activation, str) else tuple(activation)
        self.output_activation = output_activation
        self.precision, self.n_threads = precision, n_threads
        self.dtype: np.dtype | None = DTYPES.get(precision)
        self.revision = new_revision()

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin.revision = self.revision
        return twin

    def _from_fields(self, fields: dict[str, Any]) -> None:
        super()._from_fields(fields)
        self.weights = list(map(realigned, self.weights))
        self.revision = new_revision()

    def _tidy(self) -> None:
        for name in GROUPS:
            arrays = (as_numbers(array, name) for array in getattr(self, name))
            setattr(self, name, [a if a.dtype.kind == "f" else a.astype(FLOAT64) for a in arrays])

    def groups(self, part: range | None = None) -> Sequence[list[Array]]:
        """The lists of `GROUPS`, for all layers or for those in `part`."""
        groups = self.weights, self.biases, self.gains, self.shifts
        first = self.embedding, self.scales, self.levels
        if part is None:
            return groups + first
        return [group[part.start : part.stop] for group in groups] + [
            group if part.start == 0 else [] for group in first
        ]

    def grouped(self, arrays: list[Array]) -> dict[str, list[Array]]:
        """A value for each parameter, as the lists of `GROUPS`."""
        remaining = iter(arrays)
        return {name: [next(remaining) for _ in getattr(self, name)] for name in GROUPS}

    def changed(self, attributes: Mapping[str, Any]) -> Self:
        """A shallow copy with these attributes."""
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def holding(self, arrays: list[Array]) -> Self:
        """A shallow copy with these parameters."""
        return self.changed({**self.grouped(arrays), "revision": new_revision()})

    @property
    def parameters(self) -> dict[str, Array]:
        """Every trainable array by name, layer by layer. They are the model's own arrays."""
        return named(self.architecture(), [array for group in self.groups() for array in group])

    @property
    def layer_norm(self) -> bool:
        """Whether the hidden layers are normalised."""
        return len(self.gains) > 0

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of inputs, then of each layer's units."""
        # np.shape's dispatch costs as much as a small layer's arithmetic.
        matrices, vectors = (
            [a.shape if type(a) is np.ndarray else np.shape(a) for a in group]
            for group in (self.weights, self.biases)
        )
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
        inputs = matrices[0][0]
        if self.embedding:
            inputs -= math.prod(np.shape(self.embedding[-1])[:2])
        if self.levels:
            inputs += np.size(self.levels[-1])
        return (inputs, *(shape[1] for shape in matrices))

    def architecture(self) -> Architecture:
        """What the layers compute, once their shapes and names are known to fit together."""
        sizes, hidden = self.layer_sizes, self.activation
        names = [hidden] * (len(sizes) - 2) if isinstance(hidden, str) else list(hidden)
        if len(names) != len(sizes) - 2:
            raise ValueError(
                f"activation has {len(names)} names, but there are {len(sizes) - 2} hidden layers."
            )
        names.append(self.output_activation)
        for name in names:
            if name not in catalog.ACTIVATIONS:
                raise ValueError(f"There is no activation called {name!r}.")
        if names[-1] == "softmax" and sizes[-1] == 1:
            raise rules.ParameterError(
                "output_activation='softmax' makes no sense with one output, which would always "
                "be 1. Use 'sigmoid', or one output for each class."
            )
        wanted = [(size,) for size in sizes[1:-1]] if self.layer_norm else []
        for name, vectors in (("gains", self.gains), ("shifts", self.shifts)):
            if (shapes := list(map(np.shape, vectors))) != wanted:
                raise ValueError(f"{name} have the shapes {shapes}, but the layers need {wanted}.")
        kernels = tuple(catalog.ACTIVATIONS[name].kernel for name in names)
        whole = Architecture(sizes, kernels, self.layer_norm, bool(self.residual))
        return self._with_inputs(whole) if any((*self.groups()[4:], self.factors)) else whole

    def _with_inputs(self, architecture: Architecture) -> Architecture:
        maps = np.shape(self.embedding[-1]) if self.embedding else ()
        levels = np.size(self.levels[-1]) if self.levels else 0
        architecture = architecture._replace(
            embedding=maps, scaled=bool(self.scales), levels=levels, factors=self.factors
        )
        shapes = [np.shape(array) for array in self.embedding + self.scales + self.levels]
        wanted = [parameter.shape for parameter in input_parameters(architecture)]
        leading = architecture.layer_sizes[0] - levels
        if shapes != wanted or (
            maps and not (len(maps) == 3 and min(maps) > 0 and maps[1] <= leading)
        ):
            raise ValueError(
                f"embedding, scales and levels have the shapes {shapes}, which do not fit each "
                f"other and first weights of shape {architecture.shapes[0]}."
            )
        return architecture

    def arrays_as(self, dtype: np.dtype, part: range | None = None) -> list[Array]:
        """The parameters as the engine needs them: the same arrays, where they are."""
        with np.errstate(over="ignore"):
            return [
                np.asarray(as_numbers(array, name), dtype, "C")
                for name, group in zip(GROUPS, self.groups(part), strict=True)
                for array in group
            ]

    def bind(self, dtype: np.dtype, part: range | None = None, of_rows: bool = False) -> Binding:
        """The parameters in `dtype` or, `of_rows`, in the precision for rows of that dtype."""
        key, settings, groups = (
            (dtype.char, part, of_rows),
            _bound_settings(self),
            self.groups(part),
        )
        binding = self._bindings.get(key)
        if binding and binding[0] == settings and binding[4].reads(*groups):
            return binding
        architecture = self.architecture()
        dtype = self._dtype_for(dtype) if of_rows else dtype
        arrays = self.arrays_as(dtype, part)
        predictor = engine.kernels(dtype).Predictor(graph_of(architecture, part), arrays)
        kept = {} if binding else dict(self._bindings)
        binding = Binding(settings, architecture, dtype, arrays, predictor)
        if type(self.activation) in (str, tuple) and predictor.reads(*groups):
            kept[key] = binding
        self._bindings = kept
        return binding

    def _dtype_for(self, rows: np.dtype) -> np.dtype:
        """Under "auto", the precision of the rows and the weights together."""
        if self.precision != "auto":
            return DTYPES[self.precision]
        dtypes = (np.asarray(array).dtype for group in self.groups() for array in group)
        single = all(dtype == FLOAT32 for dtype in dtypes) and np.can_cast(rows, FLOAT32)
        return FLOAT32 if single else FLOAT64

    def refuse_non_finite(self, dtype: np.dtype) -> None:
        """Raise a `ValueError` that names the first parameter that is not finite, if any."""
        for name in GROUPS:
            for number, values in enumerate(getattr(self, name)):
                array = as_numbers(values, name)
                refuse_non_finite(array.reshape(-1, array.shape[-1]), f"{name}[{number}]", dtype)

    def count_threads(self) -> int:
        return allowed_threads(self.n_threads)

    def still(self) -> Self:
        """A copy of the parameters and settings that no training changes."""
        return records.snapshot(self, ("state", "loss_curve"))

    def steadily(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """`work(self, *arguments)`, with all that it reads of the parameters from one moment."""
        revision = self.revision[0]
        result = work(self, *arguments)
        return result if self.revision[0] is revision else work(self.still(), *arguments)

    def propagate(
        self,
        table: Any,
        rows: Array | None = None,
        raw: bool = False,
        complement: bool = False,
        part: range | None = None,
    ) -> Array:
        """The outputs for a result of `as_table`, or for some of its rows.

        `raw` stops before the last activation. `complement` gives a sole output y as (1 - y, y).
        With a `part`, only those layers run.
        """
        short_cut = None if part else self.short_cut
        if short_cut and (outputs := short_cut.run(self, table, rows, raw, complement)) is not None:
            return outputs
        revision, settings = self.revision[0], _bound_settings(self)
        binding = self.bind(table.dtype, part, True)
        if binding is self._bindings.get((table.dtype.char, None, True)):
            self.short_cut = engine.kernels(binding.dtype).PredictorShortCut(
                binding.predictor, table.dtype, _BOUND, settings, GROUPS
            )
        source = table if type(table) is np.ndarray else as_source(table, "X")
        outputs = binding.predictor.predict(source, self.count_threads, rows, raw, complement)
        if self.revision[0] is not revision:
            return self.still().propagate(table, rows, raw, complement, part)
        if outputs is None:
            dtype = self._dtype_for(table.dtype)
            refuse_non_finite(table, "X", dtype)
            self.refuse_non_finite(dtype)
            raise OutputOverflowError(
                f"The network's outputs overflow {dtype}. Scale X as the training rows were."
            )
        return outputs

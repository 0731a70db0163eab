"""A model as JSON and a list of arrays, and back. docs/format.md describes the result."""

import math
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np
from numpy.random import RandomState

from bpfast import rules
from bpfast.data.arrays import Array
from bpfast.records import FORMAT_VERSION, VERSION_KEY, Record

# The only classes that a file can name, and where each lives.
MODELS = {
    "Network": "network",
    "MLPClassifier": "estimators.classifier",
    "MLPRegressor": "estimators.regressor",
    "SparseAutoencoder": "estimators.autoencoder",
    "StackedAutoencoderClassifier": "estimators.stacked",
    "TabularClassifier": "estimators.tabular.estimators",
    "TabularRegressor": "estimators.tabular.estimators",
}
_KINDS = MODELS | {
    "TrainingState": "training.state",
    "Encoding": "data.tables.encoding",
    "Field": "data.tables.encoding",
    "Scale": "data.tables.scales",
}
# scikit-learn's wiring of an estimator into one process's program.
_LEFT_OUT = ("_skl_callbacks", "_callback_fit_ctx", "_parent_callback_ctx", "_metadata_request")
ARRAY_KINDS = "biufUMm"
_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _class_of(kind: str) -> type[Record]:
    return getattr(import_module(f"bpfast.{_KINDS[kind]}"), kind)


def encode(value: Any, where: str, arrays: list[Array]) -> Any:
    """`value` as JSON. Its arrays are appended to `arrays`. `where` names it in an error."""

    def each(values: Any) -> list[Any]:
        return [encode(item, where, arrays) for item in values]

    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = float(value) if value.dtype.kind == "f" else value.item()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple | range):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        return {"dict": [each(item) for item in value.items()]}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS:
        arrays.append(np.asarray(value, value.dtype.newbyteorder("<"), "C"))
        return {"array": len(arrays) - 1}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT" and value.ndim == 1:
        return {"objects": each(value)}
    if (
        isinstance(value, RandomState)
        and value.get_state(legacy=False)["bit_generator"] in _GENERATORS
    ):
        return {"random": encode(value.get_state(legacy=False), where, arrays)}
    kind = type(value).__name__
    if kind not in _KINDS or type(value) is not _class_of(kind):
        raise ValueError(f"{where} cannot be saved: a file holds no code, and it is {value!r}.")
    state = value.__getstate__()
    fields = {k: v for k, v in state.items() if k != VERSION_KEY and not k.startswith(_LEFT_OUT)}
    encoded = {name: encode(item, f"{where}.{name}", arrays) for name, item in fields.items()}
    _check_fields(value, fields, where)
    return {"record": [kind, encoded]}


def _check_fields(record: Record, fields: dict[str, Any], where: str) -> None:
    unknown = [name for name in fields if name not in record._fields]
    if unknown:
        raise ValueError(f"{where} has attributes that are no part of a saved model: {unknown}.")
    rules.check(where, record._fields, fields)
    if missing := record._missing_fields():
        raise ValueError(f"{where} lacks {missing}.")
    record._check_whole()


def decode(node: Any, arrays: dict[int, Array]) -> Any:
    """The reverse of `encode`. Each of `arrays` can be taken once. Bad JSON may raise anything."""
    if isinstance(node, list):
        return [decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "float":
        return float(content)
    if tag == "tuple":
        return tuple(decode(content, arrays))
    if tag == "dict":
        return dict(decode(content, arrays))
    if tag == "dtype":
        return np.dtype({"float32": "f4", "float64": "f8"}[content])
    if tag == "array":
        return arrays.pop(content)
    if tag == "objects":
        return np.fromiter(decode(content, arrays), object)
    if tag == "random":
        return _random_state(decode(content, arrays))
    if tag != "record":
        raise ValueError(f"{tag!r} is no kind of value")
    kind, encoded = content
    record = object.__new__(_class_of(kind))
    fields = {name: decode(item, arrays) for name, item in encoded.items()}
    record.__setstate__(
        {k: v for k, v in fields.items() if k in record._fields} | {VERSION_KEY: FORMAT_VERSION}
    )
    _check_fields(record, fields, kind)
    return record


def _random_state(state: dict[str, Any]) -> RandomState:
    name = state["bit_generator"]
    # NumPy takes these positions on trust, and reads out of bounds with a wrong one.
    position, limit = (
        (state["state"]["pos"], 624) if name == "MT19937" else (state.get("buffer_pos", 0), 4)
    )
    if name not in _GENERATORS or not 0 <= position <= limit:
        raise ValueError("its random state is not valid")
    # A generator of all zeros gives nothing else, and a shuffle or a draw could wait for ever.
    if name == "MT19937" and not np.any(state["state"]["key"][1:]):
        raise ValueError("its random state is all zeros")
    random = RandomState(getattr(np.random, name)(0))
    random.set_state(state)
    return random

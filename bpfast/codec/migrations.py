"""Every step from an older format to the next. docs/format.md describes the present one."""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from bpfast import rules

# Raise this when a stored field changes its name or its meaning, and add the step to `_STEPS`.
# A new field with a default needs neither.
FORMAT_VERSION = 2
VERSION_KEY = "format_version"
Fields = dict[str, Any]


class Node:
    """A record as plain data: its kind, and its fields under their stored names."""

    def __init__(self, kind: str, fields: Fields) -> None:
        self.kind, self.fields = kind, fields

    def __setstate__(self, state: Fields) -> None:
        # Only pickles of format 1 come here, through `provide_retired_modules`.
        self.kind = type(self).__name__
        self.fields = {name: value for name, value in state.items() if name != VERSION_KEY}


# Classes of format 1 that are gone, by the module that its pickles name. They reach the step of
# the model that holds them as nodes.
_RETIRED = {
    "bpfast.estimators.tabular.encoding": ("Encoding", "Field"),
    "bpfast.estimators.tabular.scales": ("Scale",),
}


def provide_retired_modules() -> None:
    """Let `pickle` find the classes of format 1 that are gone."""
    for name, kinds in _RETIRED.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({kind: type(kind, (Node,), {}) for kind in kinds})


def is_retired(kind: str, version: int) -> bool:
    return version == 1 and any(kind in kinds for kinds in _RETIRED.values())


def checked_version(version: Any) -> int:
    if not rules.COUNT.accepts(version):
        raise ValueError(f"The model is corrupt: its format version is {version!r}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model is in format {version}, from a newer bpfast. This one reads up to format "
            f"{FORMAT_VERSION}, so upgrade it."
        )
    return int(version)


def upgraded(kind: str, fields: Fields, version: int) -> Fields:
    """A record's fields as the present format has them. The records within are up to date."""
    for older in range(version, FORMAT_VERSION):
        if kind in _STEPS[older]:
            fields = _STEPS[older][kind](dict(fields))
    return fields


# From format 1, whose fields were the objects' attributes.

_NAMES_IN_1 = {
    "_sklearn_output_config": "output_config",
    "_no_improvement_count": "stalled_epochs",
    "_rate_cuts": "rate_cuts",
    "_weight_seen": "weight_seen",
    "_hidden_sizes_at_start": "first_hidden_layer_sizes",
    "_sparse_labels": "sparse_labels_",
    "_target_mean": "target_mean",
    "_target_spread": "target_spread",
    "_flat": "flat_targets",
}


def _estimator_from_1(fields: Fields) -> Fields:
    for derived in ("_class_weights", "_multilabel"):
        fields.pop(derived, None)
    return {_NAMES_IN_1.get(name, name): value for name, value in fields.items()}


def _tabular_from_1(fields: Fields) -> Fields:
    if "encoding_" in fields:
        fields["encoding_"] = _encoding_from_1(fields["encoding_"], fields.get("feature_names_in_"))
    return _estimator_from_1(fields)


def _encoding_from_1(encoding: Node, names: Any) -> Node:
    columns = [_column_from_1(**field.fields) for field in encoding.fields["fields"]]
    return Node("Encoding", {"names": None if names is None else list(names), "columns": columns})


def _column_from_1(kind: str, gap_words: list[str], levels: list[str], scales: list[Node]) -> Node:
    if not (levels or any(each.fields["spread"] or each.fields["flags_gaps"] for each in scales)):
        kind, scales = "ignored", []
    reading = {
        "kind": kind,
        "spelling": "plain" if scales else "",
        "units": [],
        "matching": "exact" if levels else "value",
        "padded": [],
        "words": gap_words,
        "zone": "*" if kind == "time" else "",
        "last_year": 2068,
    }
    no_ranks = {"points": np.empty(0), "ranks": np.empty(0)}
    # Its times ran on without limit.
    limits = {"first": -math.inf, "last": math.inf, "horizon": math.inf}
    calendar = Node("Calendar", {"parts": ["day", "week", "year"], "held": [], **limits})
    return Node(
        "ColumnEncoding",
        {
            "reading": Node("Reading", reading),
            "scales": [Node("Scale", each.fields | no_ranks) for each in scales],
            "calendar": calendar if kind == "time" else None,
            "levels": levels,
            "rare_levels": [],
            "means": np.empty((0, 0), np.float32),
            "vocabulary": None,
            "spellings": {},
            "holds_text": bool(levels),
        },
    )


def _state_from_1(fields: Fields) -> Fields:
    moments = [[*weights, *biases] for weights, biases in fields["moments"]]
    # Where there is an order of all rows, the rows of the split have been trained on too.
    split = fields["split"] if fields["order"] is None else None
    return fields | {"moments": moments, "split": split}


_STEPS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {
        "TrainingState": _state_from_1,
        "MLPClassifier": _estimator_from_1,
        "MLPRegressor": _estimator_from_1,
        "SparseAutoencoder": _estimator_from_1,
        "StackedAutoencoderClassifier": _estimator_from_1,
        "TabularClassifier": _tabular_from_1,
        "TabularRegressor": _tabular_from_1,
    }
}

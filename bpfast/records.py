"""The versioned state that pickles and saved files carry."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bpfast import rules

# Raise this with any change to a class's `_fields`, and migrate older states in `upgraded`.
FORMAT_VERSION = 1
VERSION_KEY = "format_version"


def array(kinds: str, dimensions: tuple[int, ...] = (1,)) -> rules.Rule:
    return rules.Rule(
        f"an array of dtype kind {kinds!r}",
        lambda v: isinstance(v, np.ndarray) and v.dtype.kind in kinds and v.ndim in dimensions,
    )


def instance(kind: type) -> rules.Rule:
    return rules.Rule(f"a {kind.__name__}", lambda value: isinstance(value, kind))


def list_of(rule: rules.Rule) -> rules.Rule:
    return rules.Rule(
        f"a list of values, each {rule.words}",
        lambda values: isinstance(values, list) and all(map(rule.accepts, values)),
    )


def pair(first: rules.Rule, second: rules.Rule) -> rules.Rule:
    return rules.Rule(
        f"a pair: {first.words}, and {second.words}",
        lambda v: (
            isinstance(v, tuple) and len(v) == 2 and first.accepts(v[0]) and second.accepts(v[1])
        ),
    )


FLOAT = rules.Rule("a float", lambda value: isinstance(value, float | np.floating))
TEXT = instance(str)
MATRICES, VECTORS = list_of(array("f", (2,))), list_of(array("f"))
LABELS = array("biufUOMm")


def upgraded(state: Mapping[str, Any], version: object) -> dict[str, Any]:
    """A state of any released format version, as today's."""
    if not rules.COUNT.accepts(version):
        raise ValueError(f"The model is corrupt: its format version is {version!r}.")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The model is in format {version}, from a newer bpfast. This one reads up to format "
            f"{FORMAT_VERSION}, so upgrade it."
        )
    return dict(state)


class Record:
    """An object whose state is its attributes, less any that are only caches."""

    # What a saved file holds, and what each value must be.
    _fields: ClassVar[Mapping[str, rules.Rule]] = {}
    _caches: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in self._caches}
        return state | {VERSION_KEY: FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded(state, state.get(VERSION_KEY))
        del state[VERSION_KEY]
        self.__dict__.update(state)

    def _missing_fields(self) -> list[str]:
        return [name for name in self._fields if name not in vars(self)]

    def _check_whole(self) -> None:
        """Raise a `ValueError` if fields that are each valid do not fit together."""

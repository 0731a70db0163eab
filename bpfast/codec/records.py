"""Objects that state what they store, and their passage to and from plain data."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from bpfast import rules
from bpfast.codec import migrations
from bpfast.codec.migrations import FORMAT_VERSION, VERSION_KEY, Fields, Node
from bpfast.engine.platform import atomic

_Record = TypeVar("_Record", bound="Record")
# In place of a field's default. A file must have a REQUIRED field. An ABSENT one stays unset where
# a file lacks it, as a fitted attribute does before the fit.
REQUIRED, ABSENT = object(), object()
# In a pickle, a private record is a tuple of this, its kind and its fields.
_MARK = "bpfast record"
_CLASSES: dict[str, type["Record"]] = {}


class Field(NamedTuple):
    """One stored value. `attribute` is the name that holds it, where that is another."""

    rule: rules.Rule
    default: Any = REQUIRED
    attribute: str | None = None


def required(named: Mapping[str, rules.Rule]) -> dict[str, Field]:
    return {name: Field(rule) for name, rule in named.items()}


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
PARAMETERS = list_of(array("f", (1, 2, 3)))
LABELS = array("biufUTOMm")


class Record:
    """An object whose `_stored` fields are all that a file holds of it.

    A subclass that files may hold names its `kind`. A `public` one is a model, and pickles know it
    by its name in `bpfast`.
    """

    _stored: ClassVar[Mapping[str, Field]] = {}
    # Attributes that copies, pickles and files all leave out.
    _caches: ClassVar[tuple[str, ...]] = ()
    # Attributes that only files leave out.
    _unsaved: ClassVar[tuple[str, ...]] = ()
    _kind: ClassVar[str] = ""
    _public: ClassVar[bool] = False
    _attributes: ClassVar[Mapping[str, str]] = {}  # the stored name of each

    def __init_subclass__(cls, kind: str = "", public: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._attributes = {field.attribute or name: name for name, field in cls._stored.items()}
        if kind:
            cls._kind, cls._public, _CLASSES[kind] = kind, public, cls
        if public:
            cls.__module__ = "bpfast"

    def _to_fields(self) -> Fields:
        names = self._attributes
        return {names[name]: value for name, value in vars(self).items() if name in names}

    def _tidy(self) -> None:
        """Put what users may assign in many forms into the one that a file holds."""

    def _from_fields(self, fields: Fields) -> None:
        for name, value in fields.items():
            vars(self)[self._stored[name].attribute or name] = value

    def _check_whole(self) -> None:
        """Raise a `ValueError` if fields that are each valid do not fit together."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self).copy()
        for name in self._caches:
            twin.__dict__.pop(name, None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        still = snapshot(self)
        return {VERSION_KEY: FORMAT_VERSION, "fields": _packed(still), "other": _others(still)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = migrations.checked_version(state.get(VERSION_KEY))
        if version == 1:
            state = {name: value for name, value in state.items() if name != VERSION_KEY}
            found = migrations.upgraded(self._kind, state, version)
            fields = {name: found.pop(name) for name in self._stored if name in found}
            state = {"fields": fields, "other": found}
        else:
            fields = migrations.upgraded(self._kind, _mapped(state["fields"], _unpacked), version)
        vars(self).update(state["other"])
        _fill(self, _mapped(fields, lambda value: _built(value, FORMAT_VERSION, False)))


def snapshot(record: _Record, left_out: tuple[str, ...] = ()) -> _Record:
    """A copy from one moment, even while another thread trains the record."""
    return atomic.snapshot(record, Record, left_out)


def fields_of(record: Record) -> Fields:
    """What the record stores, under the names that docs/format.md gives."""
    return record._to_fields()


def _others(record: Record) -> Fields:
    return {name: value for name, value in vars(record).items() if name not in record._attributes}


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to it, and first to all within its plain containers."""
    if type(value) is dict:
        value = {key: _mapped(item, change) for key, item in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)(
            item if type(item) in (float, str) else _mapped(item, change) for item in value
        )
    return change(value)


def _packed(record: Record) -> Fields:
    def pack(value: Any) -> Any:
        is_private = isinstance(value, Record) and not value._public
        return (_MARK, value._kind, _packed(value)) if is_private else value

    return _mapped(record._to_fields(), pack)


def _unpacked(value: Any) -> Any:
    marked = type(value) is tuple and value and type(value[0]) is str and value[0] == _MARK
    return Node(*value[1:]) if marked else value


def _fill(record: Record, fields: Fields) -> None:
    for name, field in record._stored.items():
        if name not in fields and field.default is not REQUIRED and field.default is not ABSENT:
            fields[name] = copy.copy(field.default)
    record._from_fields(fields)


def _check(record: type[Record], fields: Fields, where: str) -> None:
    stored = record._stored
    if unknown := [name for name in fields if name not in stored]:
        raise ValueError(f"{where} has fields that are no part of a saved model: {unknown}.")
    if lacking := [
        n for n, field in stored.items() if field.default is REQUIRED and n not in fields
    ]:
        raise ValueError(f"{where} lacks {lacking}.")
    rules.check(where, {name: field.rule for name, field in stored.items()}, fields)


def _built(value: Any, version: int, checks: bool) -> Any:
    if isinstance(value, np.ndarray) and not value.flags.aligned:
        return value.copy()  # a view into a larger message, as Dask unpickles them
    if not isinstance(value, Node):
        return value
    fields = _mapped(value.fields, lambda inner: _built(inner, version, checks))
    if migrations.is_retired(value.kind, version):
        return Node(value.kind, fields)
    if version < FORMAT_VERSION:
        fields = migrations.upgraded(value.kind, fields, version)
        return _built(Node(value.kind, fields), FORMAT_VERSION, checks)
    record = object.__new__(_CLASSES[value.kind])
    if checks:
        _check(type(record), fields, value.kind)
    _fill(record, fields)
    if checks:
        record._check_whole()
    return record


def from_node(node: Node, version: int) -> Any:
    """The record for plain data from a file, checked. Its class must have been imported."""
    return _built(node, version, True)


def to_node(record: Record, where: str) -> Node:
    """A snapshot's fields, checked as `from_node` will check them. `where` names it in an error."""
    if type(record) is not _CLASSES.get(record._kind):
        raise ValueError(f"{where} cannot be saved: a file holds no code, and it is {record!r}.")
    known = record._unsaved + record._caches
    if others := [name for name in _others(record) if not name.startswith(known)]:
        raise ValueError(f"{where} has attributes that are no part of a saved model: {others}.")
    record._tidy()
    fields = record._to_fields()
    _check(type(record), fields, where)
    record._check_whole()
    return Node(record._kind, fields)

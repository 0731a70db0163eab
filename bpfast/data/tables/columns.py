"""A table's columns as numbers, times or text, whichever library holds them."""

import datetime
import math
import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from bpfast.data.arrays import Array, is_missing, is_sparse

# A number as text. Leading zeros mark a code, such as a postcode.
_NUMERAL = re.compile(
    r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.I | re.A
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?", re.A)
# Read as text, these would all be rare levels, and their column would silently count for nothing.
_AMBIGUOUS = re.compile(
    r"[+-]?\d[\d.]*(,\d{3})*,\d+(\.\d+)?"  # 1,000.5 or 1.000,5
    r"|(\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{4}|\d{4}[/.]\d\d?[/.]\d\d?|[a-z]{3,9} \d\d?, \d{4})"
    r"( \d\d?:\d\d.*)?",  # 01/02/2024, 1 Feb 2024, 2024/02/01 or Feb 1, 2024
    re.I | re.A,
)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# Whole numbers written as text are codes, unless there are more different ones than this.
_MOST_CODES = 32
# Among many numbers, this many different words ("?", "n/a"), or a tenth, are taken to mark gaps.
_MOST_GAP_WORDS = 3


def _tidied(value: Any) -> Any:
    """None for a gap, and text in one spelling."""
    if isinstance(value, str):
        return unicodedata.normalize("NFKC", value).strip() or None
    return None if is_missing(value) else value


def _as_number(value: Any) -> float | None:
    if isinstance(value, str):
        return float(value) if _NUMERAL.fullmatch(value) else None
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(value) / np.timedelta64(1, "s"))
    if isinstance(value, datetime.time):
        return value.hour * 3600 + value.minute * 60 + value.second
    if not isinstance(value, Real | Decimal | np.bool_):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _as_seconds(value: Any) -> float | None:
    """Seconds since 1970. A time with no zone counts as UTC."""
    if isinstance(value, np.datetime64):
        return float((value - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if isinstance(value, str) and _ISO_DATE.fullmatch(value):
        try:
            value = datetime.datetime.fromisoformat(value)
        except ValueError:
            return None
    if not isinstance(value, datetime.date):
        return None
    if not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    return (value.replace(tzinfo=value.tzinfo or datetime.UTC) - _EPOCH).total_seconds()


def _as_level(value: Any) -> str:
    # One gap turns a column of codes into floats, and 3.0 must stay the level that 3 was.
    if isinstance(value, Real | np.bool_) and value % 1 == 0:
        return str(int(value))  # type: ignore[arg-type]
    return str(value)


class Column:
    """One column's values. `declared` says that its own type is categorical."""

    def __init__(self, name: object, values: Array, declared: bool = False) -> None:
        if values.dtype.kind == "c":
            raise ValueError(f"Complex data not supported, in column {name!r}.")
        self.name, self._values, self.declared = name, values, declared

    def take(self, rows: Array) -> "Column":
        return Column(self.name, self._values[rows], self.declared)

    @cached_property
    def _distinct(self) -> tuple[list[Any], Array]:
        """The different values, with None for a gap, and each row's place among them."""
        if self._values.dtype.kind != "O":
            found, places = np.unique(self._values, return_inverse=True)
            distinct = list(found) if found.dtype.kind in "Mm" else found.tolist()
        else:
            numbering: dict[Any, int] = {}
            keys = self._values.tolist()
            try:
                places = np.array([numbering.setdefault(key, len(numbering)) for key in keys])
            except TypeError:
                keys = [key if isinstance(key, Hashable) else repr(key) for key in keys]
                places = np.array([numbering.setdefault(key, len(numbering)) for key in keys])
            distinct = list(numbering)
        return list(map(_tidied, distinct)), places

    def guess_kind(self) -> tuple[str, list[str]]:
        """The kind ("number", "time" or "category"), and the words that mark gaps among numbers."""
        if self.declared:
            return "category", []
        if self._values.dtype.kind in "biufmM":
            return "time" if self._values.dtype.kind == "M" else "number", []
        present = [value for value in self._distinct[0] if value is not None]
        if present and all(_as_seconds(value) is not None for value in present):
            return "time", []
        numbers = [_as_number(value) for value in present]
        words = [
            str(value) for value, number in zip(present, numbers, strict=True) if number is None
        ]
        unclear = list(filter(_AMBIGUOUS.fullmatch, words))
        readable, spare = len(present) - len(words), max(_MOST_GAP_WORDS, len(present) // 10)
        if readable + len(unclear) > _MOST_CODES and len(words) - len(unclear) <= spare:
            if unclear:
                raise ValueError(
                    f"Column {self.name!r} of X holds numbers or dates in a local spelling, such "
                    f"as {unclear[0]!r}. Convert it first, or list it in categorical_features."
                )
            return "number", words
        codes = any(isinstance(v, str) for v in present) and not any(n and n % 1 for n in numbers)
        return "category" if words or codes else "number", []

    def numbers(self, kind: str, gap_words: Sequence[str] = ()) -> Array:
        """The values as float64, with NaN for a gap. Times are seconds since 1970."""
        values, dtype_kind = self._values, self._values.dtype.kind
        if dtype_kind == "M" and kind == "time":
            values, dtype_kind = values - np.datetime64(0, "s"), "m"
        elif kind == "time":
            dtype_kind = "O"
        if dtype_kind == "m":
            numbers = values / np.timedelta64(1, "s")
        elif dtype_kind in "biuf":
            numbers = values.astype(np.float64)
        else:
            distinct, places = self._distinct
            numbers = np.array([self._read(value, kind, gap_words) for value in distinct])[places]
        if np.isinf(numbers).any():
            row = np.isinf(numbers).argmax()
            raise ValueError(f"Column {self.name!r} of X contains infinity, in row {row}.")
        return numbers

    def _read(self, value: Any, kind: str, gap_words: Sequence[str]) -> float:
        if value is None or (isinstance(value, str) and value in gap_words):
            return math.nan
        number = _as_seconds(value) if kind == "time" else _as_number(value)
        if number is None:
            raise ValueError(
                f"Column {self.name!r} of X must hold {kind}s, but it holds {value!r}."
            )
        return number

    def levels(self) -> tuple[list[str], Array]:
        """The different values as text, with "" for a gap, and each row's place among them."""
        distinct, places = self._distinct
        if any(isinstance(value, float) and math.isinf(value) for value in distinct):
            raise ValueError(f"Column {self.name!r} of X contains infinity.")
        return ["" if value is None else _as_level(value) for value in distinct], places


class Table:
    """A data frame or a two-dimensional array-like, read a column at a time."""

    def __init__(self, X: Any) -> None:
        if is_sparse(X):
            raise TypeError("A table cannot be sparse. For sparse X, use the MLP estimators.")
        self._data = nw.from_native(X, eager_only=True, pass_through=True)
        self.names: list[Any] | None = None
        if isinstance(self._data, nw.DataFrame):
            self.names = list(self._data.columns)
        elif np.ma.isMaskedArray(X):
            self._data = np.array(X.tolist(), object)
        else:
            self._data = np.asarray(X, dtype=None if hasattr(X, "__array__") else object)
        self.shape = self._data.shape
        if len(self.shape) != 2:
            raise ValueError(
                f"X must have 2 dimensions, but its shape is {self.shape}. Reshape your data: "
                f"write a single row as [row]."
            )
        if 0 in self.shape:
            what = "feature(s)" if self.shape[0] else "sample(s)"
            raise ValueError(
                f"X has 0 {what} (shape={self.shape}) while a minimum of 1 is required."
            )

    def columns(self, wanted: Sequence[Any] | None = None) -> Iterator[Column]:
        """All columns, or those of a frame that have these names."""
        if self.names is None:
            return (Column(number, values) for number, values in enumerate(self._data.T))
        missing = [name for name in wanted or () if name not in self.names]
        if missing:
            raise ValueError(
                "The feature names should match those that were passed during fit.\n"
                f"X lacks the columns {missing}."
            )
        return map(self._frame_column, wanted or self.names)

    def _frame_column(self, name: Any) -> Column:
        series = self._data.get_column(name)
        return Column(name, series.to_numpy(), series.dtype in (nw.Categorical, nw.Enum))

"""From a table's columns to a network's inputs.

Numbers go through a `Scale`, and categories become one-hot. Only a narrow form is stored: the
engine widens it a batch at a time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bpfast import rules
from bpfast.codec import records
from bpfast.data.arrays import Array
from bpfast.data.tables.columns import Column
from bpfast.data.tables.scales import RAMP_HEIGHT, Scale
from bpfast.engine.rows import source as sources

_BINS = 32
# The most inputs that all ramps may take, and that all levels may.
_MOST_RAMPS = _MOST_LEVELS = 2048
# A level seen less often is pooled with the unseen ones, as all zeros.
_LEAST_COUNT = 3
# The targets, or the commonest classes, that special values are judged by.
_SIGNALS = 8
_DAY = 86_400
# How many numbers each kind of column gives.
_PARTS = {"number": 1, "time": 4, "category": 0}


@dataclass
class Field(records.Record, kind="Field"):
    """How one column is encoded."""

    _stored: ClassVar[Mapping[str, records.Field]] = records.required(
        {
            "kind": rules.one_of(*_PARTS),
            **dict.fromkeys(("gap_words", "levels"), records.list_of(records.TEXT)),
            "scales": records.list_of(records.instance(Scale)),
        }
    )
    kind: str
    gap_words: list[str]
    scales: list[Scale]
    levels: list[str]

    def _check_whole(self) -> None:
        if len(self.scales) != _PARTS[self.kind] or (self.scales and self.levels):
            raise ValueError(f"A {self.kind} column has {len(self.scales)} scales.")

    def numbers(self, column: Column) -> Iterator[Array]:
        """One array for each scale. A time also gives its place in the day, week and year."""
        numbers = column.numbers(self.kind, self.gap_words)
        yield numbers
        if self.kind == "time":
            yield from (numbers % _DAY, numbers // _DAY % 7, numbers // _DAY % 365.2425 // 1)

    def codes(self, column: Column) -> Array:
        levels, places = column.levels()
        numbering = {level: number for number, level in enumerate(self.levels)}
        return np.array([numbering.get(level, -1) for level in levels])[places]


def _signals(truth: Array) -> Array:
    if truth.ndim == 1:
        signals = (truth[:, None] == np.argsort(-np.bincount(truth))[:_SIGNALS]).astype(float)
    else:
        # Clipped, so that one outlier does not make a value special.
        signals = truth[:, :_SIGNALS] / np.maximum(abs(truth[:, :_SIGNALS]).max(axis=0), 1e-300)
        signals = np.clip(signals, *np.quantile(signals, (0.01, 0.99), axis=0))
    return signals / np.maximum(signals.std(axis=0), 1e-9)


def _common_levels(column: Column, rows: Array) -> dict[str, int]:
    levels, places = column.levels()
    seen: Counter[str] = Counter()
    for level, count in zip(levels, np.bincount(places[rows]).tolist(), strict=False):
        seen[level] += count
    # In a small table even one row is a fair share.
    least = min(_LEAST_COUNT, 1 + len(rows) // 50)
    return {level: count for level, count in seen.items() if least <= count < len(rows)}


@dataclass
class Encoding(records.Record, kind="Encoding"):
    """How a whole table is encoded."""

    _stored: ClassVar[Mapping[str, records.Field]] = records.required(
        {"fields": records.list_of(records.instance(Field))}
    )
    fields: list[Field]

    @classmethod
    def fit(cls, columns: list[Column], truth: Array, rows: Array) -> "Encoding":
        """Learn from these rows of the columns. `truth` is class numbers, or columns of targets."""
        fields = [Field(*column.guess_kind(), [], []) for column in columns]
        bins = min(_BINS, _MOST_RAMPS // max(1, sum(_PARTS[each.kind] for each in fields)))
        signals, ranked = _signals(truth[rows]), []
        for number, (column, each) in enumerate(zip(columns, fields, strict=True)):
            if each.kind == "category":
                ranked += [(-n, number, level) for level, n in _common_levels(column, rows).items()]
            else:
                each.scales = [Scale.fit(x[rows], signals, bins) for x in each.numbers(column)]
        for _, number, level in sorted(ranked)[:_MOST_LEVELS]:
            fields[number].levels.append(level)
        return cls(fields)

    def apply(self, columns: Iterable[Column], rows: int, dtype: np.dtype) -> sources.Source:
        scales = [scale for each in self.fields for scale in each.scales]
        knots = [scale.knots for scale in scales if len(scale.fills)]
        counts = (
            n for f in self.fields for n in (len(f.levels), *(len(s.specials) for s in f.scales))
        )
        coded = [count for count in counts if count]
        # A table with nothing to learn from still gets one input, of zeros.
        copied = max(1, sum(bool(scale.spread) + scale.flags_gaps for scale in scales))
        values = np.zeros((rows, copied + len(knots) + len(coded)), dtype)
        parts = [iter(part.T) for part in np.hsplit(values, [copied, copied + len(knots)])]
        for column, each in zip(columns, self.fields, strict=True):
            _fill(column, each, *parts)
        starts = np.cumsum([copied, *(ramps.shape[1] for ramps in knots), *coded])
        joined = np.hstack([np.empty((3, 0)), *knots])
        return sources.expanded(values, copied, len(knots), starts, joined, RAMP_HEIGHT)


def _fill(
    column: Column,
    each: Field,
    copies: Iterator[Array],
    ramps: Iterator[Array],
    codes: Iterator[Array],
) -> None:
    """Write a column's values into the next free columns of the three kinds."""
    if each.levels:
        next(codes)[:] = each.codes(column)
    # A column that was empty may turn out to hold text, which then does not matter.
    used = any(scale.spread or scale.flags_gaps for scale in each.scales)
    if not (used or (each.scales and column.guess_kind()[0] == each.kind)):
        return
    for numbers, scale in zip(each.numbers(column), each.scales, strict=True):
        scaled = scale.scaled(numbers)
        if scale.spread:
            next(copies)[:] = scale.softened(scaled)
        if scale.flags_gaps:
            next(copies)[:] = np.isnan(numbers)
        if len(scale.fills):
            next(ramps)[:] = scaled
        if len(scale.specials):
            next(codes)[:] = scale.special_codes(scaled)

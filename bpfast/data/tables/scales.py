"""How one number is encoded.

It becomes its robustly scaled and softly clipped value, a flag for a gap, one ramp for each
quantile bin (Gorishniy et al., 2022), and a flag for each exact value that behaves unlike its
neighbours.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from bpfast import rules
from bpfast.codec import records
from bpfast.data.arrays import Array

RAMP_HEIGHT = 0.1
# Fewer bins than this add nothing to the value itself.
_LEAST_BINS = 4
# Scaled values level off towards this.
_SOFT_LIMIT = 3.0
# Far enough out for any ramp, and safe in float32.
_FARTHEST = 1e15
# Values from which the ramps' means are taken.
_SAMPLE = 1024
# A value is special if it has this many rows, and their mean target lies this many standard
# errors from that of the common values on each side.
_COMMON_COUNT, _SPECIAL_ERRORS = 5, 3.5


def _nothing() -> Array:
    return np.empty(0)


@dataclass
class Scale(records.Record, kind="Scale"):
    """`edges` and `specials` are in scaled units, and `fills` are the ramps' mean shares."""

    _stored: ClassVar[Mapping[str, records.Field]] = records.required(
        {
            **dict.fromkeys(("middle", "spread"), rules.number(-math.inf, ends="()")),
            "flags_gaps": rules.BOOLEAN,
            **dict.fromkeys(("edges", "fills", "specials"), records.array("f")),
        }
    )
    middle: float  # of the halved numbers, between which no difference overflows
    spread: float  # 0 for a constant
    flags_gaps: bool
    edges: Array = field(default_factory=_nothing)
    fills: Array = field(default_factory=_nothing)
    specials: Array = field(default_factory=_nothing)

    @classmethod
    def fit(cls, numbers: Array, signals: Array, bins: int, sample: Array | slice) -> "Scale":
        """`signals` are the rows' targets. Quantiles are those of the rows in `sample`."""
        numbers = numbers.astype(np.float64, copy=False)
        gaps = np.isnan(numbers)
        if gaps.all():
            return cls(0.0, 0.0, False)
        reach = np.nanmax(numbers) / 4 - np.nanmin(numbers) / 4
        sample = slice(None) if gaps[sample].all() else sample
        present, numbers, signals = ~gaps[sample], numbers[sample], signals[sample]
        low, middle, high = np.quantile(numbers[present] / 2, (0.25, 0.5, 0.75))
        scale = cls(float(middle), float(high - low or reach), bool(gaps.any()))
        z = scaled(numbers[present], scale.middle, scale.spread)
        values, places, counts = np.unique(z, return_inverse=True, return_counts=True)
        if len(values) <= 2 or bins < _LEAST_BINS:
            return scale
        # A cap on each value's count keeps one common value from taking all the bins.
        capped = np.cumsum(np.minimum(counts, len(z) / bins))
        cuts = np.searchsorted(capped, np.linspace(0, 1, bins + 1) * capped[-1])
        edges = scale.edges = np.unique(values[np.minimum(cuts, len(values) - 1)]).astype(float)
        some = np.repeat(values, counts)[:: 1 + len(z) // _SAMPLE, None]
        scale.fills = np.clip((some - edges[:-1]) / np.diff(edges), 0, 1).mean(axis=0)
        if len(values) > bins:
            sums = np.array([np.bincount(places, signal) for signal in signals[present].T])
            scale.specials = values[_special(sums, counts, 2 * bins)].astype(float)
        return scale

    def _check_whole(self) -> None:
        rising = np.isfinite(self.edges).all() and (np.diff(self.edges) > 0).all()
        if not rising or len(self.fills) != len(self.edges[1:]):
            raise ValueError("A column's bins are not valid.")

    def special_codes(self, z: Array) -> Array:
        places = self.specials.searchsorted(z)
        return np.where(self.specials.take(places, mode="clip") == z, places, -1)

    @property
    def knots(self) -> Array:
        """The ramps, as `engine.source.expanded` takes them."""
        slopes = np.minimum(RAMP_HEIGHT / np.diff(self.edges), _FARTHEST)
        return np.array([self.edges[:-1], slopes, -RAMP_HEIGHT * self.fills])


def scaled(numbers: Array, middle: Array | float, spread: Array | float) -> Array:
    """In float32, with a gap at the median."""
    with np.errstate(over="ignore"):
        z = (numbers / 2 - middle) / np.where(spread, spread, 1)
    z = z.clip(-_FARTHEST, _FARTHEST).astype(np.float32)
    z[np.isnan(z)] = 0
    return z


def softened(z: Array) -> Array:
    return z / np.sqrt(1 + (z / _SOFT_LIMIT) ** 2)


def _special(sums: Array, counts: Array, most: int) -> Array:
    # Fees, limits and codes for "unknown" are such values. No bin is narrow enough for them.
    common = np.flatnonzero(counts >= _COMMON_COUNT)
    if len(common) < 3:
        return common[:0]
    means, variances = sums[:, common] / counts[common], 1 / counts[common]
    steps = np.diff(means) / np.sqrt(variances[1:] + variances[:-1])
    # A peak or a dip, and not a slope or a step.
    turn = np.where(
        steps[:, :-1] * steps[:, 1:] < 0, np.minimum(abs(steps[:, :-1]), abs(steps[:, 1:])), 0
    )
    strength = turn.max(axis=0)
    strongest = np.argsort(-strength, kind="stable")[:most]
    return common[1:-1][np.sort(strongest[strength[strongest] > _SPECIAL_ERRORS])]

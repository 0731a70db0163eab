"""Where each column's values stand in the narrow rows that the engine widens."""

from collections.abc import Iterable, Sequence

import numpy as np

from bpfast.data.arrays import Array
from bpfast.data.tables.column_encoding import ColumnEncoding, Encoded
from bpfast.data.tables.scales import RAMP_HEIGHT, scaled, softened
from bpfast.engine.rows import source as sources

# Numbers are scaled together until they have this many cells, which spares few rows a loop.
_BATCH_CELLS = 2**15


class Layout:
    """The narrow row is: values and gap flags; scores; values for ramps; codes.

    `used` are the columns that give any input. `plain` are those of them that a number fills.
    """

    def __init__(self, columns: Sequence[ColumnEncoding]) -> None:
        self.used = [number for number, each in enumerate(columns) if each.is_used]
        plain = {
            n
            for n in self.used
            if columns[n].reading.kind == "number" and len(columns[n].scales) == 1
        }
        self.plain = np.array(sorted(plain), np.intp)
        self.not_plain = [number for number in self.used if number not in plain]
        self._scales = scales = [scale for each in columns for scale in each.scales]
        self._first_scales = np.cumsum([0, *(len(each.scales) for each in columns)])
        self._middles = np.array([scale.middle for scale in scales])
        self._spreads = np.array([scale.spread for scale in scales])
        copies = _places([has for s in scales for has in (s.spread, s.flags_gaps)], 0)
        self._value_places, self._gap_places = copies[::2], copies[1::2]
        counts = [int((copies >= 0).sum()), *(each.score_count for each in columns)]
        self._score_places = np.cumsum(counts)
        # A table with nothing to learn from still gets one input, of zeros.
        self._copied = max(1, int(self._score_places[-1]))
        knots = [scale.knots for scale in scales if len(scale.fills)]
        self._ramped, self._knots = len(knots), np.hstack([np.empty((3, 0)), *knots])
        self._ramp_places = _places([len(scale.fills) for scale in scales], self._copied)
        sizes = [n for c in columns for n in (len(c.levels), *(len(s.specials) for s in c.scales))]
        codes = _places(sizes, self._copied + self._ramped)
        of_levels = self._first_scales[:-1] + np.arange(len(columns))
        self._level_places, self._special_places = codes[of_levels], np.delete(codes, of_levels)
        widths = [self._copied, *(ramps.shape[1] for ramps in knots), *filter(None, sizes)]
        self._starts = np.cumsum(widths)
        self.width = int(self._starts[-1])

    def source(
        self,
        columns: Iterable[tuple[int, Encoded]],
        rows: int,
        dtype: np.dtype,
        plain: Array | None = None,
    ) -> sources.Source:
        """From the used columns with their numbers, but for those that come together in `plain`."""
        values = np.zeros((rows, self._copied + len(self._starts) - 1), dtype)
        values[:, self._copied + self._ramped :] = -1
        if plain is not None:
            self._scale(values, plain, self._first_scales[self.plain])
        numbers: list[Array] = []
        scales: list[int] = []
        for number, encoded in columns:
            if encoded.codes is not None:
                values[:, self._level_places[number]] = encoded.codes
            if encoded.scores:
                start, end = self._score_places[number : number + 2]
                values[:, start:end] = np.hstack(encoded.scores)
            numbers += encoded.numbers
            scales += range(self._first_scales[number], self._first_scales[number + 1])
            if rows * len(numbers) >= _BATCH_CELLS:
                self._scale(values, np.array(numbers, np.float64).T, np.array(scales))
                numbers, scales = [], []
        if numbers:
            self._scale(values, np.array(numbers, np.float64).T, np.array(scales))
        return sources.expanded(
            values, self._copied, self._ramped, self._starts, self._knots, RAMP_HEIGHT
        )

    def _scale(self, values: Array, numbers: Array, scales: Array) -> None:
        """Write all that comes of `numbers`, which has a column for each of `scales`."""
        z = scaled(numbers, self._middles[scales], self._spreads[scales])
        for places, part in (
            (self._value_places[scales], softened(z)),
            (self._gap_places[scales], np.isnan(numbers)),
            (self._ramp_places[scales], z),
        ):
            values[:, places[places >= 0]] = part[:, places >= 0]
        places = self._special_places[scales]
        for column in np.flatnonzero(places >= 0):
            values[:, places[column]] = self._scales[scales[column]].special_codes(z[:, column])


def _places(wanted: Sequence[object], first: int) -> Array:
    """Places from `first` on for those that want one, and -1 for the others."""
    takes = np.array(list(map(bool, wanted)), bool)
    return np.where(takes, first + np.cumsum(takes) - 1, -1)

"""Tells 24/03/15 with the year first from the same text with the year last.

Most dates with a year of two digits can be read from either end. Read from the wrong end, their
days are really years, which fall on odd parts of the month and make no regular series.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from bpfast.data.arrays import Array
from bpfast.data.tables.times import DAY, Instant

# Days are spread over the month unless chance would keep them so close less often than this.
_LEAST_CHANCE = 1e-3
_SHORTEST_MONTH, _MID_MONTH = 28, 15
# A series is regular if it has this fraction of its steps. Working days are 5 in 7, less holidays.
_REGULAR = 0.6
# The longest steps of a regular series. Yearly dates do not count, since the days of any one month
# are yearly from the other end.
_MOST_DAYS, _MOST_MONTHS = 14, 6


def has_year_first(
    year_first: Iterable[Instant], year_last: Sequence[Iterable[Instant]]
) -> bool | None:
    """From the same cells, as each order reads them. None if they do not show it."""
    first, rivals = _days(year_first), [_days(each) for each in year_last]
    lead = _evidence(first) - max(map(_evidence, rivals))
    if lead < 0:
        return None if _is_yearly(first) and _keeps_to_ends(first) else False
    # Year first is the rarer custom, so it never overrules a yearly or an unbroken series.
    if lead == 0 or any(_is_yearly(days) or _fullness(days) == 1 for days in rivals):
        return None
    return True


def _days(instants: Iterable[Instant]) -> Array:
    return np.unique([int(instant.seconds // DAY) for instant in instants]).astype("M8[D]")


def _day_of_month(days: Array) -> Array:
    return (days - days.astype("M8[M]")).astype(int) + 1


def _evidence(days: Array) -> int:
    return int(_has_usual_days(days)) + int(_fullness(days) >= _REGULAR)


def _has_usual_days(days: Array) -> bool:
    """Whether dates are spread over the month, or keep to its ends."""
    covered = min(1.0, (int(np.ptp(_day_of_month(days))) + 1) / _SHORTEST_MONTH)
    return covered ** len(days) >= _LEAST_CHANCE or _keeps_to_ends(days)


def _keeps_to_ends(days: Array) -> bool:
    """Whether dates are the first or last of their months. Some may be in the middle too."""
    numbers = _day_of_month(days)
    at_end = (numbers == 1) | (_day_of_month(days + np.timedelta64(1, "D")) == 1)
    return bool(at_end.any() and (at_end | (numbers == _MID_MONTH)).all())


def _fullness(days: Array) -> float:
    """The fraction of its steps that a series of days or of months has, or 0 if it is neither."""
    fullness = 0.0
    for unit, longest in (("M8[D]", _MOST_DAYS), ("M8[M]", _MOST_MONTHS)):
        gaps = np.diff(days.astype(unit).astype(int))
        if len(gaps) and gaps.all() and (step := np.gcd.reduce(gaps)) <= longest:
            fullness = max(fullness, float(len(gaps) * step / gaps.sum()))
    return fullness


def _is_yearly(days: Array) -> bool:
    months = days.astype("M8[M]").astype(int)
    return len(set(months % 12)) == 1 and len(set(months)) == len(days)

"""Numbers as people write them: with a sign, a currency or a unit, and separators."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from babel.numbers import NumberFormatError, is_currency, parse_decimal

# Only finds where the digits are. Babel judges their separators.
_PARTS = re.compile(
    r"(\D*?)((?:(?<![^\W\d])[.,])?\d(?:[\d.,'’ ]*\d)?)(e[+-]?\d+)?(\D*(?:[a-z][23])?)", re.I
)
# Longer text is a sentence, and a longer unit is a name.
_LONGEST_AMOUNT, _LONGEST_UNIT = 60, 16
# For each decimal mark: its separator of thousands, and locales with the groupings that it has.
_MARKS = {".": (",", ("en", "en_IN")), ",": (".", ("de",))}
_AS_ONES = str.maketrans("0123456789", "1" * 10)
_MINUS_SIGNS = str.maketrans("−–", "--")
# Currencies that are written in letters before the number, and are not ISO 4217 codes.
_LETTER_CURRENCIES = frozenset({"fr", "kr", "rm", "rp", "rs", "zł"})
_UNIT_SIGNS = frozenset("%‰°/ .\"'′·23")


class Amount(NamedTuple):
    """The number under each decimal mark, or NaN where that mark does not allow one."""

    point: float
    comma: float
    numeral: str
    unit: str
    # A letter straight after the digits, as in 12A, may well be part of a code.
    code_like: bool

    def value(self, mark: str) -> float:
        """Under this decimal mark, or under the other if only that allows a number."""
        first, second = (self.comma, self.point) if mark == "," else (self.point, self.comma)
        return second if math.isnan(first) else first


def parse(text: str) -> Amount | None:
    parts = _PARTS.fullmatch(text) if len(text) <= _LONGEST_AMOUNT else None
    if parts is None:
        return None
    before, numeral, exponent, after = parts.groups("")
    affixes = _affixes(before, after, numeral.isdecimal())
    if affixes is None:
        return None
    shape = ("0" if numeral[0] == "0" else "1" if numeral[0].isdecimal() else numeral[0]) + (
        numeral[1:].translate(_AS_ONES)
    )
    point, comma = (
        math.nan if plain is None else affixes[0] * float(numeral.translate(plain) + exponent)
        for plain in _conversions(shape)
    )
    if math.isnan(point) and math.isnan(comma):
        return None
    return Amount(point, comma, numeral, *affixes[1:])


@lru_cache(1024)
def _conversions(shape: str) -> list[dict[int, str | None] | None]:
    """For each decimal mark that allows this shape, the translation to a plain numeral."""
    found: list[dict[int, str | None] | None] = []
    for mark, (group, locales) in _MARKS.items():
        separators = "'’ " + group
        grouped = shape.translate(dict.fromkeys(map(ord, separators), group))
        allowed = sum(each in shape for each in separators) <= 1 and any(
            _allows(locale, grouped) for locale in locales
        )
        found.append({**dict.fromkeys(map(ord, separators)), ord(mark): "."} if allowed else None)
    return found


def _allows(locale: str, numeral: str) -> bool:
    try:
        parse_decimal(numeral, locale, strict=True)
    except (NumberFormatError, ArithmeticError):
        return False
    return True


@lru_cache(1024)
def _affixes(before: str, after: str, whole: bool) -> tuple[int, str, bool] | None:
    """The sign, the unit, and whether it is like a code. None if these make the cell a word."""
    head, tail = before.translate(_MINUS_SIGNS), after.translate(_MINUS_SIGNS)
    negative = False
    if "(" in head and ")" in tail:
        head, tail, negative = head.replace("(", "", 1), tail.replace(")", "", 1), True
    elif tail.endswith((",-", ".-")):  # a price with no cents
        tail = tail[:-2]
    elif tail == "-":
        tail, negative = "", True
    signs = head.count("-") + head.count("+")
    negative |= "-" in head
    head, tail = head.replace("-", "").replace("+", "").strip(), tail.strip().lstrip(".")
    # USD 12 and USD12.50 are amounts, but CAD012 and TOP-10 are names.
    if head.isalpha() and whole and " " not in before:
        return None
    if signs > 1 or (head and head != "%" and not is_money(head)) or not _is_unit(tail):
        return None
    unit = " ".join(f"{head.rstrip('.')} {tail.rstrip('.')}".casefold().split())
    if len(unit) > 2 and unit.isalpha():
        unit = unit.removesuffix("s")
    return -1 if negative else 1, unit, not before and after.isalpha() and after.isascii()


def is_money(unit: str) -> bool:
    """Whether this is a currency's sign, as $ and R$ are, or its code."""
    if unit and unicodedata.category(unit[-1]) == "Sc":
        return len(unit) == 1 or (len(unit) <= 4 and unit[:-1].isalpha())
    return unit.casefold().rstrip(".") in _LETTER_CURRENCIES or is_currency(unit.upper())


def _is_unit(text: str) -> bool:
    return (
        len(text) <= _LONGEST_UNIT
        and text.count(" ") <= 1
        and text.casefold() not in ("am", "pm", "a.m.", "p.m.")
        and all(c.isalpha() or c in _UNIT_SIGNS or unicodedata.category(c) == "Sc" for c in text)
    )

"""Free text as hashed words."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# \w leaves out the vowel signs of Indian scripts and Thai, which would cut their words apart.
_WORD = rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w\u0900-\u0e7f])+"
_TOKEN = re.compile(rf"{_WORD}|[!?$£€%@#]")
# Enough that few of a large vocabulary's words share a number.
HASHES = 2**22


def word_count(text: str) -> int:
    """The words that have no digits. IDs have few of those."""
    return sum(not any(map(str.isdecimal, word)) for word in re.findall(_WORD, text))


@cache
def _vectorizer() -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    return HashingVectorizer(
        token_pattern=_TOKEN.pattern,
        lowercase=False,
        ngram_range=(1, 2),
        n_features=HASHES,
        binary=True,
        norm=None,
        alternate_sign=False,
    )


def hashed(texts: Sequence[str]) -> Any:
    """A CSR row for each text, with a 1 for each of its words and pairs of neighbouring words."""
    return _vectorizer().transform([text.encode(errors="replace") for text in texts])

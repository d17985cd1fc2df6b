"""Where words begin and end in raw text, in any script."""

import functools
import re
import unicodedata

import numpy as np

from bertpre.corpus.sentences import UNSPACED
from bertpre.vocab.offsets import Tokens

HANGUL = r"\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3"
# Korean has spaces, but its particles are written onto the word, so a name may end anywhere.
BY_CHARACTER = UNSPACED + HANGUL
_BY_CHARACTER = re.compile(f"[{BY_CHARACTER}]")


@functools.cache
def _marks() -> str:
    """A character class of combining marks and joiners, which `\\w` leaves out."""
    found = (chr(i) for i in range(0x300, 0x10000) if unicodedata.category(chr(i))[0] == "M")
    return "".join(found) + "\u200c\u200d"


@functools.cache
def _word(by_character: str) -> re.Pattern[str]:
    return re.compile(rf"(?:[^\W_{by_character}][{_marks()}]*)+|\S[{_marks()}]*")


def split_words(text: str, korean_syllables: bool = False) -> list[tuple[int, int]]:
    """Runs of letters and digits. A punctuation mark is a word, and so is each character of a
    script that has no spaces."""
    pattern = _word(BY_CHARACTER if korean_syllables else UNSPACED)
    return [match.span() for match in pattern.finditer(text)]


@functools.cache
def _term() -> re.Pattern[str]:
    return re.compile(rf"([{BY_CHARACTER}]+)|((?:[^\W_{BY_CHARACTER}][{_marks()}]*)+)")


def search_terms(text: str) -> list[str]:
    """Words in lower case. Korean and scripts without spaces give characters and their pairs."""
    terms = []
    for run, word in _term().findall(unicodedata.normalize("NFKC", text).casefold()):
        terms += [word] if word else [*run, *(run[i : i + 2] for i in range(len(run) - 1))]
    return terms


def is_by_character(text: str) -> bool:
    """Whether a text is Korean, Japanese, Chinese or Thai, though it may quote other scripts."""
    sample = text[:2000]
    return len(_BY_CHARACTER.findall(sample)) > 0.2 * sum(map(str.isalpha, sample))


def word_starts(tokens: Tokens, words: list[tuple[int, int]] | None = None) -> np.ndarray:
    """[tokens] Whether an entity or an answer may begin at each token, and end before it.

    That is never inside one of `words`, nor between the tokens of one character.
    """
    if words is None:
        words = split_words(tokens.text, korean_syllables=True)
    is_inside = np.zeros(len(tokens.text) + 1, bool)
    for start, end in words:
        is_inside[start + 1 : end] = True
    starts = ~is_inside[tokens.starts]
    follows_space_token = tokens.starts[:-1] == tokens.ends[:-1]
    starts[1:] &= (tokens.starts[1:] >= tokens.ends[:-1]) & ~follows_space_token
    starts[:1] = True
    return starts

"""Cleans text, and splits it into sentences and words, in any script."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator

import sentencex

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts that put no spaces between words.
UNSPACED = (
    r"\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
    r"\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
# Joiners and zero-width spaces stay: Persian, Hindi, Thai and emoji need them.
CONTROL = re.compile(
    r"\x1b\[[\d;]*m|"  # a whole terminal colour code
    r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ud800-\udfff\ufeff\ufffe\uffff]"
)
SURROGATE = re.compile("[\ud800-\udfff]")  # which tokenizers refuses
_THAI_GAP = re.compile(r"(?<=[\u0e01-\u0edf])(?= [\u0e01-\u0e2e\u0e40-\u0e44\u0e81-\u0edf])")
# An ASCII stop, with any quotes or brackets after it, that follows a script that has spaces.
_SPACED_STOP = re.compile(rf"(?<![{UNSPACED}.!?])[.!?]+[!-~”’»]*\Z")
_OPENS_APART = re.compile(f"[ {UNSPACED}]")
_FILLED_LINE = re.compile(r"\S(?:.*\S)?")
_SHORTEST_THAI_SENTENCE = 60
_LONGEST_SENTENCE = 2000
_LONGEST_SPLITTER_INPUT = 20_000
_HANGUL = r"\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3"
# Korean has spaces, but its particles are written onto the word, so a name may end anywhere.
BY_CHARACTER = UNSPACED + _HANGUL
_IS_BY_CHARACTER = re.compile(f"[{BY_CHARACTER}]")


def clean(paragraph: str) -> tuple[str, int]:
    """NFC text with single spaces, and the number of control characters removed from it."""
    text, removed = paragraph.strip(), 0
    if not text.isprintable():
        text, removed = CONTROL.subn("", text)
        text = " ".join(text.split())
    elif "  " in text:
        text = " ".join(text.split())
    return unicodedata.normalize("NFC", text), removed


def last_break(text: str, limit: int) -> int:
    """Where to cut at or before `limit`: after a full stop, else at a space, else at the limit."""
    for mark in (". ", "。", " "):
        if (found := text.rfind(mark, limit // 2, limit)) >= 0:
            return found + len(mark.rstrip()) or limit
    return limit


def cut_up(text: str, limit: int) -> Iterator[str]:
    """Parts of at most `limit` characters that, joined, give `text`."""
    start = 0
    while len(text) - start > limit:
        length = last_break(text[start : start + limit], limit)
        yield text[start : start + length]
        start += length
    yield text[start:]


def split_sentences(paragraph: str, language: str | None) -> list[str]:
    """Splits a clean paragraph into sentences. Joined, they give a space and then the paragraph.

    Each keeps the space before it, so that Japanese, which has none, is tokenized as it stands.
    With no `language`, the paragraph is known to be one sentence.
    """
    if language is None:
        return list(cut_up(f" {paragraph}", _LONGEST_SENTENCE))
    sentences, space = [], " "
    for part in cut_up(paragraph, _LONGEST_SPLITTER_INPUT):
        found = sentencex.segment(language, part)
        for sentence in _rejoined(found) if "".join(found) == part else [part]:
            if text := sentence.rstrip(" "):
                text = space + text
                if len(text) <= 2 * _SHORTEST_THAI_SENTENCE or (
                    text.isascii() and len(text) <= _LONGEST_SENTENCE
                ):
                    sentences.append(text)
                else:
                    sentences += _split_further(text)
            space = " " if sentence.endswith(" ") else ""
    return sentences


def split_as_written(text: str, language: str | None) -> list[str]:
    """Sentences, each with the white space before it. Joined, they give `text`."""
    ends = [0]
    for line in _FILLED_LINE.findall(text):
        for sentence in filter(None, map(str.strip, split_sentences(line, language))):
            ends.append(text.index(sentence, ends[-1]) + len(sentence))
    return [text[a:b] for a, b in itertools.pairwise([0, *ends[1:-1], len(text)])]


def _rejoined(sentences: list[str]) -> list[str]:
    """A stop with no space after it is inside a name, as in `shop.Order`, `v2.Beta` or a URL."""
    joined = sentences[:1]
    for before, sentence in itertools.pairwise(sentences):
        has_space = before.endswith(" ") or _OPENS_APART.match(sentence)
        if not has_space and _SPACED_STOP.search(before, max(0, len(before) - 16)):
            joined[-1] += sentence
        else:
            joined.append(sentence)
    return joined


def _split_further(text: str) -> Iterator[str]:
    """Thai and Lao have no full stop: a space ends a sentence or a clause."""
    start = 0
    for gap in _THAI_GAP.finditer(text):
        if min(gap.start() - start, 2 * (len(text) - gap.start())) >= _SHORTEST_THAI_SENTENCE:
            yield from cut_up(text[start : gap.start()], _LONGEST_SENTENCE)
            start = gap.start()
    yield from cut_up(text[start:], _LONGEST_SENTENCE)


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
    return len(_IS_BY_CHARACTER.findall(sample)) > 0.2 * sum(map(str.isalpha, sample))


def text_key(text: str) -> str:
    """Equal for texts that differ only in case, and in what cleaning removes."""
    return clean(text)[0].casefold()

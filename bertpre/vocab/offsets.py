"""Tokens with their places in the user's own text, and overlapping windows over them."""

import difflib
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertpre.corpus.sentences import _CONTROL, clean
from bertpre.vocab.normalize import SPACE
from bertpre.vocab.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 1024


class Tokens(NamedTuple):
    """One text's tokens, without `[CLS]` and `[SEP]`.

    Offsets leave out white space, so a token that is only a space is empty, and lies at the start
    of the next word. Tokens that spell one character, such as its bytes, each cover all of it.
    """

    text: str  # as the user gave it
    ids: np.ndarray  # [tokens]
    starts: np.ndarray  # [tokens]
    ends: np.ndarray  # [tokens]

    def covering(self, start: int, end: int) -> range:
        """The tokens that overlap `text[start:end]`, with the space token that opens it."""
        first = min(self.ends.searchsorted(start, "right"), self.starts.searchsorted(start))
        return range(first, max(first, self.starts.searchsorted(end)))


class Window(NamedTuple):
    """Tokens `start:end`. Those in `best_start:best_end` have more context in no other window."""

    start: int
    end: int
    best_start: int
    best_end: int


def windows(length: int, size: int, overlap: int) -> list[Window]:
    """Windows of `size` tokens that share `overlap` or more. A short text has one window."""
    if not 0 <= overlap < size:
        raise ValueError(f"An overlap of {overlap} does not fit windows of {size} tokens.")
    last = max(0, length - size)
    starts = [*range(0, last, size - overlap), last]
    middles = [(left + size + right) // 2 for left, right in itertools.pairwise(starts)]
    best = itertools.pairwise([0, *middles, length])
    return [Window(x, min(length, x + size), *own) for x, own in zip(starts, best, strict=True)]


def tokenize(texts: Sequence[str], tokenizer: Tokenizer) -> list[Tokens]:
    """The ids that training gives each raw text, with their offsets."""
    found: list[Tokens] = []
    for at in range(0, len(texts), _TEXTS_AT_ONCE):
        raw = texts[at : at + _TEXTS_AT_ONCE]
        cleaned = [f" {clean(text)[0]}" for text in raw]
        encoded = tokenizer.encode_corpus(cleaned)
        rows = np.split(encoded.ids, encoded.lengths.cumsum()[:-1])
        offsets = _clean_offsets(cleaned, rows, tokenizer)
        found += map(_in_raw_text, raw, cleaned, rows, offsets)
    return found


def tokenize_words(
    texts: Sequence[str], words: Sequence[Sequence[tuple[int, int]]], tokenizer: Tokenizer
) -> list[Tokens]:
    """As `tokenize`, but as though a space stood between all words, as it does in a CoNLL file."""
    spaced = [" ".join(text[a:b] for a, b in own) for text, own in zip(texts, words, strict=True)]
    found = []
    for text, own, tokens in zip(texts, words, tokenize(spaced, tokenizer), strict=True):
        places = np.array([place for a, b in own for place in range(a, b + 1)] or [0])
        found.append(Tokens(text, tokens.ids, places[tokens.starts], places[tokens.ends]))
    return found


def _clean_offsets(
    texts: list[str], rows: list[np.ndarray], tokenizer: Tokenizer
) -> list[np.ndarray]:
    """[2, tokens] for each clean text."""
    offsets = {}
    if spelling := _spelling(tokenizer):
        for index, (text, ids) in enumerate(zip(texts, rows, strict=True)):
            spelled = b"".join([spelling.pieces[i] for i in ids.tolist()]).decode(errors="replace")
            if len(spelled) == len(text) and spelled.casefold() == text.casefold():
                ends = spelling.characters[ids].cumsum()
                offsets[index] = np.stack([ends - np.maximum(1, spelling.characters[ids]), ends])
    rest = [index for index in range(len(texts)) if index not in offsets]
    if rest:  # the tokenizer rewrites these texts, so only its own alignment knows the places
        engine = tokenizer._engine
        encodings = engine.encode_batch([texts[i] for i in rest], add_special_tokens=False)
        for index, encoding in zip(rest, encodings, strict=True):
            places = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            if spelling:
                _separate_bytes(places, np.array(encoding.ids, int), tokenizer, spelling)
            places = _realign(places, encoding.ids, rows[index].tolist())
            offsets[index] = _with_accents(places, texts[index])
    return [offsets[index] for index in range(len(texts))]


class _Spelling(NamedTuple):
    pieces: list[bytes]
    characters: np.ndarray  # [vocabulary] how many characters begin in each piece


@functools.lru_cache(4)
def _spelling(tokenizer: Tokenizer) -> _Spelling | None:
    """SentencePiece's tokens spell their text, so their lengths give the offsets."""
    if SPACE not in tokenizer.tokens or '"Metaspace"' not in tokenizer.spec:
        return None
    pieces = [
        bytes.fromhex(token[3:5]) if is_byte else token.replace(SPACE, " ").encode()
        for token, is_byte in zip(tokenizer.tokens, tokenizer.is_byte, strict=True)
    ]
    characters = [sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces]
    return _Spelling(pieces, np.array(characters))


def _separate_bytes(
    places: np.ndarray, ids: np.ndarray, tokenizer: Tokenizer, spelling: _Spelling
) -> None:
    """tokenizers gives each byte of a run of unknown characters the place of the whole run."""
    runs = itertools.groupby(np.flatnonzero(tokenizer.is_byte[ids]), lambda i: tuple(places[:, i]))
    for (start, end), run in [(place, list(run)) for place, run in runs]:
        ends = start + spelling.characters[ids[run]].cumsum()
        if ends[-1] == end:
            places[:, run] = ends - 1, ends


def _realign(places: np.ndarray, ids: list[int], wanted: list[int]) -> np.ndarray:
    """SentencePiece and tokenizers break ties apart. Tokens that differ share their stretch."""
    if ids == wanted:
        return places
    found = np.zeros((2, len(wanted)), np.int64)
    for kind, a, b, c, d in difflib.SequenceMatcher(None, ids, wanted).get_opcodes():
        if kind == "equal":
            found[:, c:d] = places[:, a:b]
        elif a < b:
            found[0, c:d], found[1, c:d] = places[0, a], places[1, b - 1]
        elif a:
            found[:, c:d] = places[:, a - 1 : a]
    return found


def _with_accents(places: np.ndarray, text: str) -> np.ndarray:
    """An uncased WordPiece drops combining marks. They belong to the token before them."""
    if not text.isascii() and places.size:
        for index, limit in enumerate([*places[0, 1:].tolist(), len(text)]):
            while places[1, index] < limit and unicodedata.category(text[places[1, index]]) == "Mn":
                places[1, index] += 1
    return places


def _in_raw_text(raw: str, cleaned: str, ids: np.ndarray, offsets: np.ndarray) -> Tokens:
    """Moves offsets from `cleaned`, which opens with a space, to the user's text."""
    if cleaned == " ":
        return Tokens(raw, ids, np.zeros(len(ids), np.int64), np.zeros(len(ids), np.int64))
    is_space = np.frombuffer(f"{cleaned}.".encode("utf-32-le"), np.uint32) == ord(" ")
    starts = offsets[0] + is_space[offsets[0]]
    ends = offsets[1] - is_space[offsets[1] - 1]
    is_empty = ends <= starts
    if cleaned[1:] == raw:
        starts, ends = starts - 1, ends - 1
    else:
        origins = np.array([(0, 0), *_origins(raw), (len(raw), len(raw))])  # [characters, 2]
        starts, ends = origins[starts, 0], origins[ends - 1, 1]
    ends = np.maximum.accumulate(np.where(is_empty, starts, ends))
    return Tokens(raw, ids, np.minimum.accumulate(starts[::-1])[::-1], ends)


def _origins(raw: str) -> list[tuple[int, int]]:
    """For each character of `clean(raw)`, the slice of `raw` that it came from."""
    origins: list[tuple[int, int]] = []
    for match in re.finditer(r"\S+", raw):
        word, at = match[0], match.start()
        if word.isprintable() and unicodedata.is_normalized("NFC", word):
            own = list(itertools.pairwise(range(at, match.end() + 1)))
        else:
            own = [(at + start, at + end) for start, end in _word_origins(word)]
        if own and origins:
            origins.append((at - 1, at))  # the space
        origins += own
    return origins


def _word_origins(word: str) -> Iterator[tuple[int, int]]:
    nfc = functools.partial(unicodedata.normalize, "NFC")
    removed = {place for match in _CONTROL.finditer(word) for place in range(*match.span())}
    cluster, start, end = "", 0, 0  # characters that NFC may compose or reorder
    for place, character in enumerate(word):
        if place in removed:
            continue
        is_base = not unicodedata.combining(unicodedata.normalize("NFD", character)[0])
        if not cluster or (is_base and nfc(cluster + character) == nfc(cluster) + nfc(character)):
            yield from [(start, end)] * len(nfc(cluster))
            cluster, start = "", place
        cluster, end = cluster + character, place + 1
    yield from [(start, end)] * len(nfc(cluster))

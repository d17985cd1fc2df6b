"""Tokens with their places in the user's own text, and the text that a run of tokens stands for."""

import collections
import difflib
import functools
import itertools
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertpre.read.text import CONTROL, SURROGATE, UNSPACED, clean, split_words
from bertpre.vocab import SPACE, Tokenizer

_TEXTS_AT_ONCE = 1024
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\ufeff]")  # no span begins or ends with one
# For tokens that no training span ended in. 은, 이, 가, 도 and 로 end too many names to be here.
_PARTICLE = re.compile(r"(?<=\w)(에서는|에서도|에서|에게|에는|으로|부터|까지|[을를는에])$")


class Located(NamedTuple):
    """One text's tokens, without `[CLS]` and `[SEP]`.

    Offsets leave out white space, so a token that is only a space is empty, and lies at the start
    of the next word. Line breaks and indentation are empty too, at the end of the word before.
    Tokens that spell one character, such as its bytes, each cover all of it.
    """

    text: str  # as the user gave it
    ids: np.ndarray  # [tokens]
    starts: np.ndarray  # [tokens]
    ends: np.ndarray  # [tokens]

    def covering(self, start: int, end: int) -> range:
        """The tokens that overlap `text[start:end]`, with the space token that opens it."""
        first = min(self.ends.searchsorted(start, "right"), self.starts.searchsorted(start))
        stop = self.starts.searchsorted(end)
        return range(first, stop if any(self.starts[first:stop] < self.ends[first:stop]) else first)


def locate(texts: Sequence[str], tokenizer: Tokenizer) -> list[Located]:
    """The ids of `encode_texts`, with their offsets."""
    found: list[Located] = []
    for at in range(0, len(texts), _TEXTS_AT_ONCE):
        raw = texts[at : at + _TEXTS_AT_ONCE]
        read, origins = zip(*map(_as_cleaned if tokenizer.cleans else _as_given, raw), strict=True)
        rows = tokenizer.encode_texts(raw).rows()
        offsets = _offsets(read, rows, tokenizer)
        found += map(functools.partial(_in_raw_text, tokenizer), raw, read, origins, rows, offsets)
    return found


def locate_words(
    texts: Sequence[str], words: Sequence[Sequence[tuple[int, int]]], tokenizer: Tokenizer
) -> list[Located]:
    """As `locate`, but as though a space stood between all words, as it does in a CoNLL file."""
    spaced = [" ".join(text[a:b] for a, b in own) for text, own in zip(texts, words, strict=True)]
    found = []
    for text, own, tokens in zip(texts, words, locate(spaced, tokenizer), strict=True):
        places = np.array([place for a, b in own for place in range(a, b + 1)] or [0])
        found.append(Located(text, tokens.ids, places[tokens.starts], places[tokens.ends]))
    return found


def _as_cleaned(raw: str) -> tuple[str, np.ndarray]:
    """The text that a tokenizer reads, and [characters, 2] the slice of `raw` behind each."""
    if (cleaned := clean(raw)[0]) == raw:
        return f" {raw}", np.arange(-1, len(raw))[:, None] + [0, 1]
    return f" {cleaned}", np.array([(0, 0), *_origins(raw)])


def _as_given(raw: str) -> tuple[str, np.ndarray]:
    """The same for a tokenizer that does not clean."""
    kept = np.delete(np.arange(len(raw)), [match.start() for match in SURROGATE.finditer(raw)])
    return SURROGATE.sub("", raw), kept[:, None] + [0, 1]


def _offsets(
    texts: Sequence[str], rows: list[np.ndarray], tokenizer: Tokenizer
) -> list[np.ndarray]:
    """[2, tokens] for each text, as the tokenizer reads it."""
    offsets = {}
    if spelling := _spelling(tokenizer):
        for index, (text, ids) in enumerate(zip(texts, rows, strict=True)):
            spelled = b"".join([spelling.pieces[i] for i in ids.tolist()]).decode(errors="replace")
            if len(spelled) == len(text) and spelled.casefold() == text.casefold():
                ends = spelling.characters[ids].cumsum()
                offsets[index] = np.stack([ends - np.maximum(1, spelling.characters[ids]), ends])
    rest = [index for index in range(len(texts)) if index not in offsets]
    if rest:  # the tokenizer rewrites these texts, so only its own alignment knows the places
        engine = tokenizer.engine_for(texts)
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
    """A combining mark or jamo that a normalizer drops or composes belongs to the token before."""
    if not text.isascii() and places.size:
        for index, limit in enumerate([*places[0, 1:].tolist(), len(text)]):
            while places[1, index] < limit and _combines(text[places[1, index]]):
                places[1, index] += 1
    return places


def _combines(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"


def _in_raw_text(
    tokenizer: Tokenizer,
    raw: str,
    read: str,
    origins: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
) -> Located:
    """Moves offsets from the text that was `read` to the user's, without their white space."""
    read = _UNSEEN.sub(" ", read)
    filled = np.flatnonzero(~np.char.isspace(np.frombuffer(read.encode("utf-32-le"), "<U1")))
    origins = np.append(origins[filled], [(len(raw), len(raw))], axis=0)
    firsts, stops = filled.searchsorted(offsets)
    starts = origins[firsts, 0]
    if tokenizer.keeps_white_space:
        is_empty = firsts >= stops
        opens_word = np.array([tokenizer.tokens[i] == "Ġ" for i in ids], bool)
        opens_word &= ~np.append(is_empty, True)[1:]
        is_between = is_empty & ~opens_word
        starts[is_between] = np.append(0, origins[:, 1])[firsts[is_between]]
    ends = np.maximum.accumulate(np.where(firsts < stops, origins[stops - 1, 1], starts))
    return Located(raw, ids, np.minimum.accumulate(starts[::-1])[::-1], ends)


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
    removed = {place for match in CONTROL.finditer(word) for place in range(*match.span())}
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


def word_starts(tokens: Located, words: list[tuple[int, int]] | None = None) -> np.ndarray:
    """[tokens] Whether an entity or an answer may begin at each token, and end before it.

    That is never inside one of `words`, nor between the tokens of one character.
    """
    if words is None:
        words = split_words(tokens.text, korean_syllables=True)
    is_inside = np.zeros(len(tokens.text) + 1, bool)
    for start, end in words:
        is_inside[start + 1 : end] = True
    starts = ~is_inside[tokens.starts]
    # A space token has the start of its word's first token.
    starts[1:] &= (tokens.starts[1:] >= tokens.ends[:-1]) & (tokens.starts[1:] > tokens.starts[:-1])
    starts[:1] = True
    return starts


class Trims(NamedTuple):
    """A span's first or last token may hold a Korean particle or a bracket too.

    These are the characters to leave out, by `token_key`. They fit in JSON.
    """

    first: dict[str, int]
    last: dict[str, int]


def token_key(token: str) -> str:
    """Exports are shared, so they hold a checksum in place of a piece of a training entity."""
    return str(zlib.crc32(token.encode(errors="replace")))


def _edge_tokens(tokens: Located, covering: range) -> tuple[str, str]:
    filled = [i for i in covering if tokens.starts[i] < tokens.ends[i]] or covering
    first, last = (tokens.text[tokens.starts[i] : tokens.ends[i]] for i in (filled[0], filled[-1]))
    return first, last


def _particle_length(token: str) -> int:
    match = _PARTICLE.search(token)
    return len(match[0]) if match else 0


def learn_trims(examples: Iterable[tuple[Located, Sequence[tuple]]], unknown: int = -1) -> Trims:
    """The usual cut for each token, from training texts and their spans, each (start, end, …).

    Nothing is learned from the `unknown` token, whose text is a word that the vocabulary lacks.
    """
    firsts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    lasts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for tokens, spans in examples:
        for start, end, *_ in spans:
            if (covering := tokens.covering(start, end)) and unknown not in tokens.ids[covering]:
                first, last = _edge_tokens(tokens, covering)
                firsts[first][max(0, start - int(tokens.starts[covering[0]]))] += 1
                lasts[last][max(0, int(tokens.ends[covering[-1]]) - end)] += 1
    cuts_first = {token: cuts.most_common(1)[0][0] for token, cuts in firsts.items()}
    cuts_last = {token: cuts.most_common(1)[0][0] for token, cuts in lasts.items()}
    return Trims(
        {token_key(x): cut for x, cut in cuts_first.items() if cut},
        {token_key(x): cut for x, cut in cuts_last.items() if cut != _particle_length(x)},
    )


def span_of(tokens: Located, covering: range, trims: Trims | None) -> tuple[int, int]:
    """The characters that a run of tokens stands for. Without `trims`, all of them."""
    start, end = int(tokens.starts[covering[0]]), int(tokens.ends[covering[-1]])
    if trims is not None:
        first, last = _edge_tokens(tokens, covering)
        left = trims.first.get(token_key(first), 0)
        right = trims.last.get(token_key(last), _particle_length(last))
        if left + right < end - start:
            start, end = start + left, end - right
    part = tokens.text[start:end]
    start = end - len(part.lstrip())
    return start, start + len(part.strip())


# This module in short, for the README of an ONNX export, which runs without bertpre.
ONNX_HELPERS = rf'''import re
import unicodedata
import zlib
from types import SimpleNamespace

with open("bertpre.json", encoding="utf-8") as file:
    options = json.load(file)["task_head"]["options"]
LENGTH, TRIMS = tokenizer.truncation["max_length"], options["trims"]
tokenizer.no_truncation()  # a long text is read in windows
MARKS = "".join(x for x in map(chr, range(0x10000)) if unicodedata.category(x)[0] == "M")
ACCENTS = re.compile(rf"[{{MARKS}}\u1160-\u11ff]*")
UNSPACED = r"{UNSPACED}"
HANGUL = r"\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3"
PARTICLE = r"{_PARTICLE.pattern}|$"


def words_of(text, by_character):
    marks = rf"[{{MARKS}}\u200c\u200d]*"
    word = rf"(?:[^\W_{{by_character}}]{{marks}})+|\S{{marks}}"
    return [x.span() for x in re.finditer(word, text)]


def places_of(text, encoding, positions):
    # [tokens, 2] each token's start and end in the text, without white space
    text = re.sub(r"{_UNSEEN.pattern}", " ", text)  # or control characters
    places, tokens, offsets, bytes_end = [], encoding.tokens, encoding.offsets, 0
    for i in positions:
        start, end = offsets[i]
        start = end - len(text[start:end].lstrip())
        if is_byte := re.fullmatch("<0x..>", tokens[i]):  # of a character that has no token
            start = places[-1][0] if tokens[i][3] in "89AB" else max(start, bytes_end)
            end = start + 1
        is_blank = not text[slice(*offsets[i + 1])].strip()  # the next token
        if tokens[i] == "▁" or tokens[i] == "Ġ" and not is_blank:  # at the start of its word
            start = end = len(text) - len(text[offsets[i][0] :].lstrip())
        elif start == end:  # a line break or indentation, at the end of the word before
            start = end = places[-1][1] if places else 0
        else:  # with any accents that have no token of their own
            end = start + len(text[start:end].rstrip())
            limit = offsets[i + 1][0] if i < positions[-1] else len(text)
            end = ACCENTS.match(text, end, max(end, limit)).end()
        bytes_end = end if is_byte else bytes_end
        places.append((start, end))
    return np.array(places, int).reshape(-1, 2)


def word_starts(places, words):
    # [tokens + 1] whether a span may begin at each token, and so end before it
    inside = {{i for start, end in words for i in range(start + 1, end)}}
    pairs = zip(places, places[1:])
    apart = (a < c and b <= c and c not in inside for (a, b), (c, _) in pairs)
    return np.array([True, *apart, True])


def windows(encoding, positions, before, size, overlap):
    # Each window's first token, and the logits of `before` and of that window's tokens
    columns = {{x: np.array(getattr(encoding, x)) for x in ("ids", "attention_mask", "type_ids")}}
    last = max(0, len(positions) - size)
    for first in [*range(0, last, size - overlap), last]:
        kept = [*before, *positions[first : first + size], -1]
        yield first, run([SimpleNamespace(**{{k: x[kept] for k, x in columns.items()}})])[0, :-1]


def trimmed(text, places):
    # The start and end of these tokens, less a bracket or a Korean particle that shares one
    tokens = [text[a:b] for a, b in places if a < b] or [""]
    first, last = (str(zlib.crc32(tokens[i].encode())) for i in (0, -1))
    start = places[0, 0] + TRIMS["first"].get(first, 0)
    end = places[-1, 1] - TRIMS["last"].get(last, len(re.search(PARTICLE, tokens[-1])[0]))
    start, end = (start, end) if start < end else (places[0, 0], places[-1, 1])
    start = int(end) - len(text[start:end].lstrip())
    return start, start + len(text[start:end].strip())

'''

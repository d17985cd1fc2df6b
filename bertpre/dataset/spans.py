"""Tagged texts as character spans, and the tag schemes that spell spans word by word."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from bertpre.corpus.sentences import UNSPACED
from bertpre.dataset.fields import warn_of
from bertpre.errors import UserError

_OUTSIDE = {"O", "o", "-", "_"}
_PREFIXED = re.compile(r"(?P<role>[BIESLUM])(?:[-_](?P<type>\S.*))?", re.IGNORECASE | re.ASCII)
_SUFFIXED = re.compile(r"(?P<type>\S.*)[-_](?P<role>[BIES])")
_SAME_ROLE = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES are BIOES by other letters
_UNSPACED_PAIR = re.compile(f"[{UNSPACED}、。，「」！？]{{2}}")


class Span(NamedTuple):
    start: int
    end: int
    type: str


class TaggedText(NamedTuple):
    text: str
    spans: list[Span]  # in order, and never overlapping
    words: list[tuple[int, int]] | None  # None if the file has raw text, or a character a line
    where: str  # the file and the line


class TaggedFile(NamedTuple):
    texts: list[TaggedText]
    is_plain: bool  # each word has a tag of its own, such as its part of speech


class Sentence(NamedTuple):
    """Words and tags as a file has them."""

    words: list[str]
    tags: list[str]
    places: list[str]  # of each word


def parse_tag(tag: str) -> tuple[str, str] | None:
    """The role, one of BIOES, and the entity type. None for a tag of no such scheme."""
    if tag in _OUTSIDE:
        return "O", ""
    if match := _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag):
        role = match["role"].upper()
        return _SAME_ROLE.get(role, role), match["type"] or "ENTITY"
    return None


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Whether nearly all tags are of an IOB scheme, and some of them name a type."""
    counts = collections.Counter(tags)
    known = [tag for tag in counts if parse_tag(tag)]
    return sum(map(counts.__getitem__, known)) > 0.8 * len(tags) and any(len(x) > 2 for x in known)


def chunks(tags: Sequence[tuple[str, str]]) -> list[Span]:
    """Entities as ranges of words. As in conlleval, an I- tag that continues nothing begins one."""
    found: list[Span] = []
    is_open = False
    for index, (role, kind) in enumerate(tags):
        if is_open and role in "IE" and found[-1].type == kind:
            found[-1] = found[-1]._replace(end=index + 1)
        elif role != "O":
            found.append(Span(index, index + 1, kind))
        is_open = role in "BI"
    return found


def without_spaces(text: str, span: Span) -> Span:
    part = text[span.start : span.end]
    start = span.end - len(part.lstrip())
    return Span(start, start + len(part.strip()), span.type)


def from_sentences(sentences: list[Sentence]) -> TaggedFile:
    """Works out the scheme from all the tags, and joins each sentence's words into a text."""
    meanings, is_plain = _meanings(sentences)
    by_character = not is_plain and _are_characters([x.words for x in sentences])
    texts, blank = [], []
    for sentence in sentences:
        text, places = _join(sentence.words, by_character)
        spans = []
        for first, last, kind in chunks([meanings[tag] for tag in sentence.tags]):
            span = without_spaces(text, Span(places[first][0], places[last - 1][1], kind))
            if span.start < span.end:
                spans.append(span)
            else:
                blank.append(sentence.places[first])
        filled = None if by_character else [(start, end) for start, end in places if start < end]
        texts.append(TaggedText(text, spans, filled, sentence.places[0]))
    warn_of("Tags on nothing but white space are left out", blank)
    return TaggedFile(texts, is_plain)


def _are_characters(sentences: Sequence[list[str]]) -> bool:
    lengths = [len(word) for words in sentences for word in words]
    return sum(length <= 1 for length in lengths) > 0.98 * len(lengths)


def join_words(sentences: Sequence[list[str]]) -> list[str]:
    """Into the texts that training makes of them."""
    by_character = _are_characters(sentences)
    return [_join(words, by_character)[0] for words in sentences]


def _join(words: list[str], by_character: bool) -> tuple[str, list[tuple[int, int]]]:
    """Chinese, Japanese and Thai words get no space between them, as raw text will have none."""
    parts, places, length = [""], [], 0
    for given in words:
        word = (given or " ") if by_character else given.strip()
        joins = by_character or not length or _UNSPACED_PAIR.match(parts[-1][-1:] + word[:1])
        if word:
            parts.append(word if joins else f" {word}")
            length += len(parts[-1])
        places.append((length - len(word), length))
    return "".join(parts), places


def _meanings(sentences: list[Sentence]) -> tuple[dict[str, tuple[str, str]], bool]:
    """Each tag's role and type, and whether the tags are plain."""
    counts = collections.Counter(tag for sentence in sentences for tag in sentence.tags)

    def first_place(tag: str) -> str:
        return next(x.places[x.tags.index(tag)] for x in sentences if tag in x.tags)

    if "" in counts:
        raise UserError(f"{first_place('')}: a word has no tag. Tag it, with O if it is no entity.")
    parsed = {tag: meaning for tag in counts if (meaning := parse_tag(tag))}
    unknown = [tag for tag in counts if tag not in parsed]
    typed = sum(counts[tag] for tag in parsed if len(tag) > 2)
    is_mostly_outside = counts.most_common(1)[0][0] in ("O", "o")
    if all(tag.isdigit() for tag in counts):
        raise UserError(
            f"{sentences[0].places[0]}: the tags are numbers, which do not say where an entity "
            "begins. Save their names, such as B-PER. In `datasets`, they are "
            "`features[column].feature.names`."
        )
    if unknown and (typed >= sum(counts[x] for x in unknown) or (typed and is_mostly_outside)):
        raise UserError(
            f"{first_place(unknown[0])}: {unknown[0][:40]!r} is not a tag like the others. "
            "Write O, or a prefix and a type, such as B-PER."
        )
    if unknown and not is_mostly_outside:
        return {tag: ("S", tag) for tag in counts}, True
    if unknown:  # the IO scheme: a run of words of one type is an entity
        parsed = {tag: ("O", "") if tag in _OUTSIDE else ("I", tag) for tag in counts}
    spelling: dict[str, str] = {}
    respelled = []
    for tag, _ in counts.most_common():
        role, kind = parsed[tag]
        usual = spelling.setdefault(kind.casefold(), kind)
        if usual != kind:
            parsed[tag] = role, usual
            respelled.append(f"{kind} as {usual} at {first_place(tag)}")
    warn_of("Types that differ only in case are read as one", respelled)
    return parsed, False

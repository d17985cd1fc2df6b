"""Between tags and spans: the schemes that files use, and the labels of a model."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bertpre.dataset.sequences import NO_TARGET
from bertpre.read.tables import warn_of
from bertpre.read.text import split_words
from bertpre.vocab.offsets import Located, Trims, span_of, word_starts

OUTSIDE = {"O", "o", "-", "_"}
_PREFIXED = re.compile(r"(?P<role>[BIESLUM])(?:[-_](?P<type>\S.*))?", re.IGNORECASE | re.ASCII)
_SUFFIXED = re.compile(r"(?P<type>\S.*)[-_](?P<role>[BIES])")
_SAME_ROLE = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES are BIOES by other letters


class Span(NamedTuple):
    start: int
    end: int
    type: str


class TaggedText(NamedTuple):
    text: str
    spans: list[Span]  # in order, and never overlapping
    words: list[tuple[int, int]] | None  # None if the file has raw text, or a character a line
    where: str  # the file and the line


class Entity(NamedTuple):
    start: int
    end: int
    type: str
    score: float  # the mean probability of its tokens' labels


def without_spaces(text: str, span: Span) -> Span:
    part = text[span.start : span.end]
    start = span.end - len(part.lstrip())
    return Span(start, start + len(part.strip()), span.type)


def parse_tag(tag: str) -> tuple[str, str] | None:
    """The role, one of BIOES, and the entity type. None for a tag of no such scheme."""
    if tag in OUTSIDE:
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


class TagSet:
    """Spans to a target for each token, and logits back to spans.

    Every token is labelled. An entity's first token is B- and the rest are I-, so transformers'
    pipeline groups them rightly with the aggregation strategies "simple" and "first". With plain
    tags, each token of a word has the word's tag.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        self.is_plain = not all(x == "O" or x.startswith(("B-", "I-")) for x in labels)
        self._ids = {label: index for index, label in enumerate(labels)}
        # [labels] the label of a word's later tokens, given that of its first
        self._inside = np.array([self._ids.get(f"I-{x[2:]}", i) for i, x in enumerate(labels)])
        # [labels] A published model that was trained on IOB1 may have I-PER and no B-PER.
        self._may_open = np.array([x[:2] != "I-" or f"B-{x[2:]}" not in self._ids for x in labels])

    def targets(
        self, texts: Sequence[TaggedText], tokenized: Sequence[Located]
    ) -> list[np.ndarray]:
        """[tokens] for each text. A token that lies partly in a span takes the span's label.

        A type that the model lacks is a warning and has no target.
        """
        found, misfits, unknown = [], [], []
        for text, tokens in zip(texts, tokenized, strict=True):
            outside = NO_TARGET if self.is_plain else self._ids.get("O", NO_TARGET)
            targets, taken = np.full(len(tokens.ids), outside, np.int32), 0
            may_break = np.append(word_starts(tokens, text.words), True)
            for start, end, kind in text.spans:
                covering = tokens.covering(start, end)
                is_whole = covering and may_break[covering.start] and may_break[covering.stop]
                if not is_whole or span_of(tokens, covering, None) != (start, end):
                    misfits.append(f"{text.text[start:end][:40]!r} at {text.where}")
                first, inside = self._span_labels(kind)
                if first == NO_TARGET:
                    unknown.append(f"{kind!r} at {text.where}")
                own = targets[max(taken, covering.start) : covering.stop]
                own[:], own[:1], taken = inside, first, covering.stop
            found.append(targets)
        warn_of("Spans that begin or end inside a token or a word take in all of it", misfits)
        warn_of("Types that were not in training can only count as missed", unknown)
        return found

    def _span_labels(self, kind: str) -> tuple[int, int]:
        inside = self._ids.get(kind if self.is_plain else f"I-{kind}", NO_TARGET)
        return (inside if self.is_plain else self._ids.get(f"B-{kind}", inside)), inside

    def decode(
        self,
        logits: np.ndarray,
        tokens: Located,
        words: list[tuple[int, int]] | None = None,
        trims: Trims | None = None,
    ) -> list[Entity]:
        """The most probable legal tagging, from logits [tokens, labels]. No span cuts a word.

        With plain tags, each word is a span. `words` are the file's, if it has them.
        """
        if not len(logits):
            return []
        log_probabilities = special.log_softmax(logits.astype(np.float64), axis=1)
        if self.is_plain:
            return self._decode_plain(log_probabilities, tokens, words)
        is_first = word_starts(tokens, words)
        firsts, word_of = np.flatnonzero(is_first), is_first.cumsum() - 1
        # [tokens, labels] each token's part in its word having each label
        parts = np.where(is_first[:, None], log_probabilities, log_probabilities[:, self._inside])
        path = self._viterbi(np.add.reduceat(parts, firsts))
        probabilities = np.exp(parts[np.arange(len(parts)), path[word_of]])
        edges, entities = [*firsts, len(parts)], []
        for first, last, kind in chunks([(self.labels[i][0], self.labels[i][2:]) for i in path]):
            covering = range(edges[first], edges[last])
            start, end = span_of(tokens, covering, trims)
            if start < end:
                entities.append(Entity(start, end, kind, float(probabilities[covering].mean())))
        return entities

    def _viterbi(self, scores: np.ndarray) -> np.ndarray:
        """[words] from [words, labels]. I-X may follow only B-X and I-X."""
        labels = np.arange(len(self.labels))
        legal = self._may_open[None, :] | (self._inside[:, None] == labels[None, :])  # [from, to]
        transitions = np.where(legal, 0.0, -np.inf)
        best = np.where(self._may_open, scores[0], -np.inf)
        previous = np.zeros(scores.shape, int)
        for word in range(1, len(scores)):
            candidates = best[:, None] + transitions
            previous[word] = candidates.argmax(axis=0)
            best = candidates[previous[word], labels] + scores[word]
        path = [best.argmax()]
        for pointers in previous[:0:-1]:
            path.append(pointers[path[-1]])
        return np.array(path[::-1])

    def _decode_plain(
        self, log_probabilities: np.ndarray, tokens: Located, words: list[tuple[int, int]] | None
    ) -> list[Entity]:
        if words is None:
            firsts = np.flatnonzero(word_starts(tokens, split_words(tokens.text)))
            runs = itertools.pairwise([*firsts, len(tokens.ids)])
            words = [span_of(tokens, range(*run), None) for run in runs]
        entities = []
        for start, end in words:
            own = log_probabilities[tokens.covering(start, end)]  # none, if it was cleaned away
            if len(own) and start < end:
                label = int(own.sum(axis=0).argmax())
                score = float(np.exp(own[:, label]).mean())
                entities.append(Entity(start, end, self.labels[label], score))
        return entities

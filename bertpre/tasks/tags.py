"""Spans to a target for each token, and logits back to spans.

Every token is labelled. An entity's first token is B- and the rest are I-, so transformers'
pipeline groups them rightly with the aggregation strategies "simple" and "first". With plain
tags, each token of a word has the word's tag.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertpre.dataset.fields import warn_of
from bertpre.dataset.spans import TaggedFile, TaggedText, chunks
from bertpre.errors import UserError, suggest
from bertpre.tasks.labels import warn_of_odd_labels
from bertpre.tasks.trimming import Trims, span_of
from bertpre.vocab.offsets import Tokens
from bertpre.vocab.words import split_words, word_starts

IGNORED = -100  # the target of a token that has no label


class Entity(NamedTuple):
    start: int
    end: int
    type: str
    score: float  # the mean probability of its tokens' labels


def find_labels(file: TaggedFile) -> list[str]:
    """Entities are trained as IOB2, whatever the file's scheme."""
    counts = collections.Counter(span.type for text in file.texts for span in text.spans)
    if not (types := sorted(counts)):
        raise UserError(f"From {file.texts[0].where} on, nothing is tagged. Tag some entities.")
    firsts = {span.type: text.where for text in reversed(file.texts) for span in text.spans}
    warn_of_odd_labels(counts, firsts.__getitem__)
    return types if file.is_plain else ["O", *(f"{role}-{x}" for x in types for role in "BI")]


class TagSet:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        self.is_plain = not all(x == "O" or x.startswith(("B-", "I-")) for x in labels)
        self._ids = {label: index for index, label in enumerate(labels)}
        # [labels] the label of a word's later tokens, given that of its first
        self._inside = np.array([self._ids.get(f"I-{x[2:]}", i) for i, x in enumerate(labels)])
        # [labels] A published model that was trained on IOB1 may have I-PER and no B-PER.
        self._may_open = np.array([x[:2] != "I-" or f"B-{x[2:]}" not in self._ids for x in labels])

    def targets(
        self, texts: Sequence[TaggedText], tokenized: Sequence[Tokens], is_training: bool = True
    ) -> list[np.ndarray]:
        """[tokens] for each text. A token that lies partly in a span takes the span's label.

        Outside training, a type that the model lacks is a warning and has no target.
        """
        found, misfits, unknown = [], [], []
        for text, tokens in zip(texts, tokenized, strict=True):
            outside = IGNORED if self.is_plain else self._ids.get("O", IGNORED)
            targets, taken = np.full(len(tokens.ids), outside, np.int32), 0
            may_break = np.append(word_starts(tokens, text.words), True)
            for start, end, kind in text.spans:
                covering = tokens.covering(start, end)
                is_whole = covering and may_break[covering.start] and may_break[covering.stop]
                if not is_whole or span_of(tokens, covering, None) != (start, end):
                    misfits.append(f"{text.text[start:end][:40]!r} at {text.where}")
                first, inside = self._span_labels(kind)
                if first == IGNORED:
                    if is_training:
                        raise UserError(
                            f"{text.where}: the model has no type {kind!r}. "
                            + suggest(kind, self.labels)
                        )
                    unknown.append(f"{kind!r} at {text.where}")
                own = targets[max(taken, covering.start) : covering.stop]
                own[:], own[:1], taken = inside, first, covering.stop
            found.append(targets)
        warn_of("Spans that begin or end inside a token or a word take in all of it", misfits)
        warn_of("Types that were not in training can only count as missed", unknown)
        return found

    def _span_labels(self, kind: str) -> tuple[int, int]:
        inside = self._ids.get(kind if self.is_plain else f"I-{kind}", IGNORED)
        return (inside if self.is_plain else self._ids.get(f"B-{kind}", inside)), inside

    def decode(
        self,
        logits: np.ndarray,
        tokens: Tokens,
        words: list[tuple[int, int]] | None = None,
        trims: Trims | None = None,
    ) -> list[Entity]:
        """The most probable legal tagging, from logits [tokens, labels]. No span cuts a word.

        With plain tags, each word is a span. `words` are the file's, if it has them.
        """
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        if self.is_plain:
            return self._decode_plain(log_probabilities, tokens, words)
        if not len(logits):
            return []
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
        self, log_probabilities: np.ndarray, tokens: Tokens, words: list[tuple[int, int]] | None
    ) -> list[Entity]:
        if words is None:
            firsts = np.flatnonzero(word_starts(tokens, split_words(tokens.text)))
            runs = itertools.pairwise([*firsts, len(tokens.ids)])
            words = [span_of(tokens, range(*run), None) for run in runs]
        entities = []
        for start, end in words:
            own = log_probabilities[tokens.covering(start, end)]  # none, if it was cleaned away
            label = int(own.sum(axis=0).argmax())
            score = float(np.exp(own[:, label]).mean()) if len(own) else 0.0
            if start < end:
                entities.append(Entity(start, end, self.labels[label], score))
        return entities

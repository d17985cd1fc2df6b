"""Texts and pairs as the model's input sequences: framed, and cut or split into windows."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertpre.dataset.labelled import Columns
from bertpre.vocab.tokenizer import Encoded, Tokenizer

log = logging.getLogger(__name__)

_CUT = "%s of %s texts are cut to %d tokens."
_MOST_UNKNOWN = 0.005  # of the tokens


class Inputs(NamedTuple):
    """Each is [..., length]."""

    token_ids: np.ndarray
    type_ids: np.ndarray
    position_ids: np.ndarray
    sequence_ids: np.ndarray  # 1, or 0 for padding


class Sequences:
    """End to end, with their special tokens."""

    def __init__(
        self, tokenizer: Tokenizer, firsts: Encoded, seconds: Encoded | None = None
    ) -> None:
        special, (between, self._second_type) = tokenizer.special, tokenizer.pair_template
        self._pad, self._special = special.pad, special
        ending = (special.sep,) if seconds is None else between
        self.first_lengths = firsts.lengths + 1 + len(ending)
        self.lengths = self.first_lengths + (0 if seconds is None else seconds.lengths + 1)
        self._starts = self.lengths.cumsum() - self.lengths
        self.ids = np.full(self.lengths.sum(), special.sep, np.int32)
        self.ids[self._starts] = special.cls
        self.ids[ranges(self._starts + 1, firsts.lengths)] = firsts.ids
        self.ids[(self._starts + 1 + firsts.lengths)[:, None] + np.arange(len(ending))] = ending
        if seconds is not None:
            self.ids[ranges(self._starts + self.first_lengths, seconds.lengths)] = seconds.ids

    def __len__(self) -> int:
        return len(self.lengths)

    def used_ids(self) -> np.ndarray:
        return np.union1d(self.ids, self._special)

    def padded(self, values: np.ndarray, indexes: np.ndarray, length: int, fill: int) -> np.ndarray:
        """[*indexes, length] of `values`, which line up with `ids`. An index of -1 gives none."""
        positions = np.arange(length)
        real = positions < np.where(indexes >= 0, self.lengths[indexes], 0)[..., None]
        found = values.take(self._starts[indexes][..., None] + positions, mode="clip")
        return np.where(real, found, fill).astype(values.dtype)

    def inputs(self, indexes: np.ndarray, length: int) -> Inputs:
        ids = self.padded(self.ids, indexes, length, -1)
        positions = np.zeros_like(ids) + np.arange(length, dtype=np.int32)
        is_second = (positions >= self.first_lengths[indexes][..., None]) & (ids >= 0)
        return Inputs(
            np.where(ids >= 0, ids, np.int32(self._pad)),
            is_second.astype(np.int32) * self._second_type,
            positions,
            (ids >= 0).astype(np.int32),
        )


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def joined(rows: Sequence[np.ndarray]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Encoded(np.concatenate([np.zeros(0, np.int32), *rows], dtype=np.int32), lengths)


def _cut(texts: Encoded, kept: np.ndarray) -> Encoded:
    return Encoded(texts.ids[ranges(texts.lengths.cumsum() - texts.lengths, kept)], kept)


class Encoding:
    """A tokenizer and the longest sequence. It gives each kind of warning once."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self._said: set[str] = set()
        self._cuts: np.ndarray | None = None

    def room(self, texts: int) -> int:
        """For the tokens of one text, or of a pair."""
        return self.length - 2 - (len(self.tokenizer.pair_template.between) if texts == 2 else 0)

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, *values)

    def check_known(self, ids: np.ndarray) -> None:
        unknown = np.count_nonzero(ids == self.tokenizer.special.unk) / max(1, len(ids))
        if unknown > _MOST_UNKNOWN:
            self.warn_once(
                "%s of the tokens are unknown to the model's vocabulary, and all look the same to "
                "it. Use a model that was made for this kind of text.", f"{unknown:.1%}",
            )  # fmt: skip

    def _encode(self, texts: Sequence[str]) -> Encoded:
        self.check_known((encoded := self.tokenizer.encode_texts(texts)).ids)
        return encoded

    def cut(self, columns: Columns) -> Sequences:
        """One sequence for each text or pair."""
        encoded = [self._encode(texts) for texts in columns]
        full = np.stack([lengths for _, lengths in encoded])  # [columns, examples]
        kept = _cut_longest_first(full, self.room(len(columns)))
        count, total = int((kept < full).any(axis=0).sum()), full.shape[1]
        if self._cuts is not None:
            self._cuts += [count, total]
        elif count:
            self.warn_once(_CUT, f"{count:,}", f"{total:,}", self.length)
        return Sequences(self.tokenizer, *map(_cut, encoded, kept))

    @contextlib.contextmanager
    def counting_cuts(self) -> Iterator[None]:
        """For texts that come in parts: one warning at the end counts them all."""
        self._cuts = cuts = np.zeros(2, int)
        try:
            yield
        finally:
            self._cuts = None
        if cuts[0]:
            log.warning(_CUT, f"{cuts[0]:,}", f"{cuts[1]:,}", self.length)

    def windows(self, texts: Sequence[str]) -> tuple[Sequences, np.ndarray]:
        """Each text in windows that follow each other, and [texts] how many each has."""
        (ids, lengths), room = self._encode(texts), self.room(1)
        counts = np.maximum(1, -(-lengths // room))
        left = np.repeat(lengths, counts) - room * ranges(np.zeros_like(counts), counts)
        return Sequences(self.tokenizer, Encoded(ids, np.minimum(left, room))), counts


def _cut_longest_first(full: np.ndarray, room: int) -> np.ndarray:
    """As tokenizers does it: the shorter text keeps up to half of the room."""
    if len(full) == 1:
        return np.minimum(full, room)
    shorter = np.minimum(full.min(axis=0), room // 2)
    longer = np.minimum(full.max(axis=0), room - shorter)
    return np.where(full[0] > full[1], [longer, shorter], [shorter, longer])

"""Lays out each epoch's rows, a block at a time, so that any row is found without those before.

An epoch cuts the text into chunks, shuffles them, and deals them into blocks of about equal
size. Every block gives the same number of rows, which is measured once, on a trial block, with a
small margin. The margin is filled by showing a few rows twice.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from bertpre.config.resolved import Examples
from bertpre.dataset.pairs import PAIR_MAKERS, Pairs
from bertpre.dataset.store import Text
from bertpre.dataset.windows import Layout, Span, Windows, cut_windows, pack_rows

_ROWS_IN_CHUNK = 16
_CHUNKS_IN_BLOCK = 1024
_MARGIN = 1.004
_SLOT_CHOICES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_GOOD_FILL = 0.993
_CHUNKS, _WINDOWS, _TRIAL = range(3)  # streams of random numbers


class Block(NamedTuple):
    """The fields of `Pairs`, by row and slot. An unused slot has two empty segments."""

    first: np.ndarray  # [rows, slots, 2]
    second: np.ndarray  # [rows, slots, 2]
    labels: np.ndarray  # [rows, slots]


class Epochs:
    def __init__(self, text: Text, config: Examples, seed: int, whole_sentences: bool) -> None:
        self._text, self._seed = text, seed
        self._make_pairs = PAIR_MAKERS[config.objective]
        length = config.max_seq_length
        specials = 2 if config.objective == "mlm" else 3
        self._chunk_tokens = _ROWS_IN_CHUNK * length
        self._chunks = max(1, len(text.tokens) // self._chunk_tokens)
        self.blocks = math.ceil(self._chunks / _CHUNKS_IN_BLOCK)
        self._chunk_order = functools.lru_cache(1)(self._shuffle_chunks)
        self.block = functools.lru_cache(2)(self._plan_block)

        self.layout = Layout(length, specials, 1, whole_sentences, config.short_seq_prob)
        spans = self._spans(0)
        trial = list(cut_windows(text, spans, self.layout, self._rng(_TRIAL)))
        if config.pack:
            self.layout = _with_enough_slots(self.layout, trial)
        trial_rows = pack_rows(trial, self.layout).rows[-1] + 1
        rows_per_token = trial_rows / sum(end - start for start, end in spans)
        self.rows_in_block = math.ceil(_MARGIN * rows_per_token * len(text.tokens) / self.blocks)

    @property
    def rows_in_epoch(self) -> int:
        return self.blocks * self.rows_in_block

    def rows(self, first: int, count: int) -> Block:
        """Rows are numbered on from one epoch to the next."""
        parts = []
        while count:
            number, start = divmod(first, self.rows_in_block)
            block, taken = self.block(number), min(count, self.rows_in_block - start)
            wanted = np.arange(start, start + taken) % len(block.labels)
            parts.append([field[wanted] for field in block])
            first, count = first + taken, count - taken
        return Block(*map(np.concatenate, zip(*parts, strict=True)))

    def _rng(self, stream: int, number: int = 0) -> np.random.Generator:
        return np.random.default_rng([self._seed, stream, number])

    def _shuffle_chunks(self, epoch: int) -> tuple[np.ndarray, int]:
        """The chunks' order, and a shift that moves their edges from one epoch to the next."""
        rng = self._rng(_CHUNKS, epoch)
        return rng.permutation(self._chunks), int(rng.integers(self._chunk_tokens))

    def _spans(self, number: int) -> list[Span]:
        """A block's chunks, each from a sentence's start. Neighbours are joined."""
        epoch, block = divmod(number, self.blocks)
        order, shift = self._chunk_order(epoch)
        size, sentences = len(self._text.tokens), self._text.sentences
        chunks = np.sort(order[block :: self.blocks])
        edges = np.stack([chunks, chunks + 1], axis=1)  # [chunks, 2]
        offsets = np.where(edges == self._chunks, size, edges * self._chunk_tokens + shift)
        offsets = sentences[sentences.searchsorted(np.where(edges == 0, 0, offsets))]
        values, times = np.unique(offsets, return_counts=True)
        kept = values[times % 2 == 1].tolist()
        return list(zip(kept[::2], kept[1::2], strict=True))

    def _plan_block(self, number: int) -> Block:
        rng = self._rng(_WINDOWS, number)
        spans = list(cut_windows(self._text, self._spans(number), self.layout, rng))
        windows = pack_rows((spans[i] for i in rng.permutation(len(spans))), self.layout)
        pairs = self._make_pairs(self._text, windows, rng)
        return _by_row(pairs, windows, self.layout.slots, rng)


def _with_enough_slots(layout: Layout, windows: list[Span]) -> Layout:
    """Each slot costs a query in the last layer, so take the fewest that fill the rows."""
    sample = windows[:: math.ceil(len(windows) / 2000)]

    def fill(slots: int) -> float:
        starts, ends, rows = pack_rows(sample, layout._replace(slots=slots))
        tokens = (ends - starts + layout.specials).sum()
        return tokens / ((rows[-1] + 1) * layout.length)

    fits = itertools.takewhile(lambda n: n <= layout.length // 2, _SLOT_CHOICES)
    enough = min(_GOOD_FILL, fill(layout.length) - 0.002)
    return layout._replace(slots=next((n for n in fits if fill(n) >= enough), layout.length // 2))


def _by_row(pairs: Pairs, windows: Windows, slots: int, rng: np.random.Generator) -> Block:
    count = windows.rows[-1] + 1
    slot = np.arange(len(windows.rows)) - windows.rows.searchsorted(windows.rows)
    row = rng.permutation(count)[windows.rows]
    first, second = np.zeros((2, count, slots, 2), np.int64)
    labels = np.full((count, slots), -1, np.int32)
    first[row, slot], second[row, slot], labels[row, slot] = pairs
    return Block(first, second, labels)

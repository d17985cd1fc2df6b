"""Several sources in given shares: which source each row is from, and the text as it is then seen.

A source is an entry of --input_file. Each has epochs of its own, and goes on where it was when the
weights change.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertpre.dataset.packing import Block, Epochs, Rows
from bertpre.dataset.store import Store, Text

_ROWS_IN_BLOCK = 512
_SAMPLE_TOKENS, _STRETCH = 1 << 23, 1024  # as much as the initial weights read
_COUNTED_AT_ONCE = 1 << 22


class Phase(NamedTuple):
    first_row: int
    shares: tuple[float, ...]  # of the tokens; none while the run had no weights


class Mixture(Rows):
    rows_in_block = _ROWS_IN_BLOCK

    def __init__(self, sources: Sequence[Epochs], phases: Sequence[Phase]) -> None:
        self.sources, self._phases = sources, phases
        self.layout = max((x.layout for x in sources), key=lambda layout: layout.slots)
        self.most_text = max(x.most_text for x in sources)
        self.rows_in_epoch = sum(x.rows_in_epoch for x in sources)  # whatever the weights are
        self.block = functools.lru_cache(8)(self._deal_block)

    def _dealt(self, rows: np.ndarray) -> np.ndarray:
        """[sources, rows] How many rows each source has given before each of these."""
        dealt = np.zeros((len(self.sources), len(rows)), np.int64)
        ends = [*(phase.first_row for phase in self._phases[1:]), None]
        for (first, shares), end in zip(self._phases, ends, strict=True):
            # A source whose rows hold more padding needs more of them.
            wanted = [
                share / x.tokens_in_row for share, x in zip(shares, self.sources, strict=False)
            ]
            left = rows.clip(first, end) - first
            for number in np.flatnonzero(wanted):  # each takes its part of what the others left
                own = np.floor(left * (wanted[number] / sum(wanted[number:])) + 0.5).astype(int)
                dealt[number] += own
                left -= own
        return dealt

    def _deal_block(self, number: int) -> Block:
        dealt = self._dealt(number * _ROWS_IN_BLOCK + np.arange(_ROWS_IN_BLOCK + 1))
        parts = [
            (np.flatnonzero(np.diff(own)), source.rows(int(own[0]), int(own[-1] - own[0])))
            for source, own in zip(self.sources, dealt, strict=True)
            if own[-1] > own[0]
        ]
        slots = max(self.layout.slots, *(part.labels.shape[1] for _, part in parts))
        block = Block.empty(_ROWS_IN_BLOCK, slots)
        for places, part in parts:
            for whole, own in zip(block, part, strict=True):
                whole[places, : own.shape[1]] = own
        return block


def tokens_by_source(block: Block, ends: np.ndarray) -> np.ndarray:
    """[sources] In these rows, with their `[CLS]` and `[SEP]`. `ends` are those of the sources."""
    spans = np.concatenate([block.first, block.second]).reshape(-1, 2)  # [segments, 2]
    sizes = spans[:, 1] - spans[:, 0]
    real = sizes.nonzero()[0]
    specials = 1 + (real < block.labels.size)  # A has `[CLS]` too
    sources = ends.searchsorted(spans[real, 1])
    return np.bincount(sources, sizes[real] + specials, len(ends)).astype(np.int64)


def weighted(store: Store, shares: Sequence[float]) -> Store:
    """With the counts that training will see, and as its text a sample in the same shares."""
    if not shares:
        return store
    tokens = store.train.tokens
    counts, sample = np.zeros(len(store.counts)), []
    for share, (start, end) in zip(shares, store.spans("train"), strict=True):
        own = tokens[start:end]
        for at in range(0, len(own), _COUNTED_AT_ONCE):
            found = np.bincount(own[at : at + _COUNTED_AT_ONCE], minlength=len(counts))
            counts += found * share * len(tokens) / len(own)
        stretches = round(share * min(len(tokens), _SAMPLE_TOKENS) / _STRETCH)
        starts = np.linspace(0, len(own), stretches, endpoint=False, dtype=int)
        sample += [own[(at + np.arange(_STRETCH)) % len(own)] for at in starts]
    offsets = _STRETCH * np.arange(len(sample) + 1)
    text = Text(np.concatenate([tokens[:0], *sample]), offsets, offsets)
    return dataclasses.replace(store, train=text, counts=counts)

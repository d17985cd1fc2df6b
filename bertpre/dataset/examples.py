"""Texts and pairs as BERT's inputs, in batches of a few lengths."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 50
_WORTH_A_SHAPE = 0.12  # the fraction of tokens that one more compiled shape must save


class TaskBatch(NamedTuple):
    token_ids: np.ndarray  # [batch, length]
    type_ids: np.ndarray  # [batch, length]
    position_ids: np.ndarray  # [batch, length]
    sequence_ids: np.ndarray  # [batch, length] 1, or 0 for padding
    targets: np.ndarray  # [batch, ...] as the task has them


class Texts:
    def __init__(self, columns: Sequence[Sequence[str]], tokenizer: Tokenizer, limit: int) -> None:
        """`columns` holds the texts, or the first and the second texts of pairs."""
        self._special = tokenizer.special
        between, second_type_id = tokenizer.pair_template
        self._type_ids = (0, second_type_id)
        self._endings = [between, (self._special.sep,)][-len(columns) :]  # what follows each text
        framing = 1 + sum(map(len, self._endings))
        encoded = [tokenizer.encode_texts(texts) for texts in columns]
        self._ids = [ids for ids, _ in encoded]
        full = np.stack([lengths for _, lengths in encoded])  # [columns, examples]
        self._starts = full.cumsum(axis=1) - full
        self._kept = _cut_longest_first(full, limit - framing)
        self.lengths = self._kept.sum(axis=0) + framing
        if cut := int((self._kept < full).any(axis=0).sum()):
            log.warning("%s of %s texts are cut to %d tokens.", f"{cut:,}", f"{len(self):,}", limit)

    def __len__(self) -> int:
        return len(self.lengths)

    def used_ids(self) -> np.ndarray:
        return np.unique(np.concatenate([*self._ids, self._special, *self._endings]))

    def batch(
        self, indexes: np.ndarray, length: int, targets: np.ndarray | None = None
    ) -> TaskBatch:
        """An index of -1 gives an empty sequence."""
        token_ids = np.full((len(indexes), length), self._special.pad, np.int32)
        type_ids = np.zeros_like(token_ids)
        for row, index in enumerate(indexes[indexes >= 0]):
            token_ids[row, 0], at = self._special.cls, 1
            for segment, ids in enumerate(self._ids):
                start, size = self._starts[segment, index], self._kept[segment, index]
                end = at + size + len(self._endings[segment])
                token_ids[row, at : at + size] = ids[start : start + size]
                token_ids[row, at + size : end] = self._endings[segment]
                type_ids[row, at:end] = self._type_ids[segment]
                at = end
        positions = np.tile(np.arange(length, dtype=np.int32), (len(indexes), 1))
        real = positions < np.where(indexes >= 0, self.lengths[indexes], 0)[:, None]
        chosen = np.zeros((len(indexes), 0), np.float32) if targets is None else targets[indexes]
        return TaskBatch(token_ids, type_ids, positions, real.astype(np.int32), chosen)

    def by_length(self, indexes: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, TaskBatch]]:
        """For inference: places in `indexes`, and their batch with the least padding."""
        order = np.argsort(self.lengths[indexes], kind="stable")
        for start in range(0, len(order), size):
            places = order[start : start + size]
            yield places, self.batch(indexes[places], self.lengths[indexes[places]].max())


def _cut_longest_first(full: np.ndarray, room: int) -> np.ndarray:
    """As tokenizers does it: the shorter text keeps up to half of the room."""
    if len(full) == 1:
        return np.minimum(full, room)
    shorter = np.minimum(full.min(axis=0), room // 2)
    longer = np.minimum(full.max(axis=0), room - shorter)
    return np.where(full[0] > full[1], [longer, shorter], [shorter, longer])


class Buckets:
    """Each step's examples and padded length, as a pure function of the seed and the step."""

    def __init__(self, lengths: np.ndarray, indexes: np.ndarray, size: int, seed: int) -> None:
        self._lengths, self._indexes, self._size, self._seed = lengths, indexes, size, seed
        self.steps_in_epoch = math.ceil(len(indexes) / size)
        self._epoch = functools.lru_cache(2)(self._shuffle)
        self.shapes = _few_lengths(self._longest(self._epoch(0)))

    def __call__(self, step: int) -> tuple[np.ndarray, int]:
        epoch, index = divmod(step, self.steps_in_epoch)
        batch = self._epoch(epoch)[index]
        shapes = [*self.shapes[:-1], int(self._lengths[self._indexes].max())]
        return batch, next(length for length in shapes if length >= self._longest(batch))

    def _longest(self, batches: np.ndarray) -> np.ndarray:
        return np.where(batches >= 0, self._lengths[batches], 0).max(axis=-1)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """[steps, size] Sorting only within a stretch keeps the batches fresh in each epoch."""
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(self._indexes)
        stretch = np.arange(len(order)) // (self._size * _BATCHES_SORTED_TOGETHER)
        order = order[np.lexsort((self._lengths[order], stretch))]
        order = np.pad(order, (0, -len(order) % self._size), constant_values=-1)
        return rng.permutation(order.reshape(-1, self._size))


def _few_lengths(needed: np.ndarray) -> list[int]:
    """Each shape costs a compilation, so lengths are added only while they save enough."""

    def padded(lengths: list[int]) -> int:
        return int(np.array(lengths)[np.searchsorted(lengths, needed)].sum())

    lengths = [int(needed.max())]
    while len(lengths) < 4 and len(needed) > _BATCHES_SORTED_TOGETHER:
        more = min((sorted({*lengths, int(x)}) for x in np.unique(needed)), key=padded)
        if padded(more) > (1 - _WORTH_A_SHAPE) * padded(lengths):
            break
        lengths = more
    return lengths

"""The training examples of a labelled task, in batches of a few shapes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bertpre.dataset.sequences import Sequences

NO_TARGET = -100
MOST_TRAINED_WINDOWS = 16
_BATCHES_SORTED_TOGETHER = 50
_WORTH_A_SHAPE = 0.12  # the fraction of tokens that one more compiled shape must save
_USUAL_SHAPES, _MOST_SHAPES = 4, 10


class TaskBatch(NamedTuple):
    """An example has one sequence, or several: a long text's windows."""

    token_ids: np.ndarray  # [batch, sequences, length]
    type_ids: np.ndarray  # [batch, sequences, length]
    position_ids: np.ndarray  # [batch, sequences, length]
    sequence_ids: np.ndarray  # [batch, sequences, length] which packed text, from 1; 0 is padding
    targets: np.ndarray  # [batch, ...] as the task has them


# From examples' indexes to their targets, where those of all examples would be too large to hold.
TargetsAt = Callable[[np.ndarray], np.ndarray]


class Examples:
    def __init__(
        self,
        sequences: Sequences,
        targets: np.ndarray | TargetsAt,
        counts: np.ndarray | int = 1,
        by_token: bool = False,
    ) -> None:
        """Each example takes the next `counts` sequences. Targets `by_token` line up with ids."""
        self.sequences, self._targets, self._by_token = sequences, targets, by_token
        counts = np.full(len(sequences) // counts, counts) if isinstance(counts, int) else counts
        self._firsts, self._counts = counts.cumsum() - counts, counts.clip(max=MOST_TRAINED_WINDOWS)
        self._longest, self._fewest = int(sequences.lengths.max()), int(self._counts.min())
        # [examples] What a batch is sorted and shaped by: a length, past which come more sequences.
        longest = np.maximum.reduceat(sequences.lengths, self._firsts)
        self.sizes = longest + (self._counts - self._fewest) * self._longest

    def __len__(self) -> int:
        return len(self.sizes)

    def shape(self, size: int) -> tuple[int, int]:
        """The sequences and the length that hold any example of up to this size."""
        return self._fewest + (size - 1) // self._longest, min(size, self._longest)

    def tokens(self, size: int) -> int:
        return math.prod(self.shape(size))

    def batch(self, indexes: np.ndarray, size: int) -> TaskBatch:
        """An index of -1 gives an empty example."""
        count, length = self.shape(size)
        is_there = np.arange(count) < np.where(indexes >= 0, self._counts[indexes], 0)[:, None]
        chosen = np.where(is_there, self._firsts[indexes][:, None] + np.arange(count), -1)
        return self._batch(indexes, chosen, length)

    def _batch(self, indexes: np.ndarray, chosen: np.ndarray, length: int) -> TaskBatch:
        """`chosen` [batch, sequences] are the sequences of those examples."""
        source = self._targets
        if self._by_token and not callable(source):
            targets = self.sequences.padded(source, chosen[:, 0], length, NO_TARGET)
        else:
            targets = source(indexes.clip(min=0)) if callable(source) else source[indexes]
            targets[indexes < 0] = 0
        return TaskBatch(*self.sequences.inputs(chosen, length), targets)


class PackedExamples(Examples):
    """An example's texts lie end to end in one sequence, so a short query costs little."""

    def __init__(self, sequences: Sequences, targets: np.ndarray, texts: int) -> None:
        super().__init__(sequences, targets, texts)
        self.texts, self.sizes = texts, sequences.lengths.reshape(-1, texts).sum(axis=1)

    def shape(self, size: int) -> tuple[int, int]:
        return 1, size

    def batch(self, indexes: np.ndarray, size: int) -> TaskBatch:
        numbers = np.arange(self.texts, dtype=np.int32)
        chosen = np.where(indexes[:, None] >= 0, self._firsts[indexes, None] + numbers, -1)
        apart = self._batch(indexes, chosen, min(size, self._longest))
        apart = apart._replace(sequence_ids=apart.sequence_ids * (numbers[:, None] + 1))
        joined = [x.reshape(len(indexes), 1, -1) for x in apart[:4]]
        order = np.argsort(joined[3] == 0, kind="stable")[..., :size]  # the padding goes last
        return TaskBatch._make([*(np.take_along_axis(x, order, -1) for x in joined), apart.targets])


class Buckets:
    """Each step's examples and padded length, as a pure function of the seed and the step."""

    def __init__(
        self,
        lengths: np.ndarray,
        indexes: np.ndarray,
        size: int,
        seed: int,
        shape_cost: float = math.inf,
    ) -> None:
        """Compiling a shape takes as long as training on `shape_cost` tokens."""
        self._lengths, self._indexes, self._size, self._seed = lengths, indexes, size, seed
        self.steps_in_epoch = math.ceil(len(indexes) / size)
        self._epoch = functools.lru_cache(2)(self._shuffle)
        self.shapes = _few_lengths(self._longest(self._epoch(0)), shape_cost / size)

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


def _few_lengths(needed: np.ndarray, cost: float) -> list[int]:
    """Each shape costs a compilation, so lengths are added only while they save enough."""

    def padded(lengths: list[int]) -> int:
        return int(np.array(lengths)[np.searchsorted(lengths, needed)].sum())

    lengths = [int(needed.max())]
    while len(lengths) < _MOST_SHAPES and len(needed) > _BATCHES_SORTED_TOGETHER:
        more = min((sorted({*lengths, int(x)}) for x in np.unique(needed)), key=padded)
        saved = padded(lengths) - padded(more)  # in an epoch, by each example of a batch
        is_much = len(lengths) < _USUAL_SHAPES and saved >= _WORTH_A_SHAPE * padded(lengths)
        if not is_much and saved < cost:
            break
        lengths = more
    return lengths

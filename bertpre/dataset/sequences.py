"""Texts and pairs as the model's sequences: framed, cut or in windows, and batched by length."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertpre.models.architecture import Tokens
from bertpre.vocab import Encoded, Tokenizer
from bertpre.vocab.offsets import Located, locate, locate_words

log = logging.getLogger(__name__)

Columns = Sequence[Sequence[str]]  # the texts, or the first and the second texts of pairs

_CUT = "%s of %s texts are cut to %d tokens."
_WINDOWED = "%s of %s texts are longer than %d tokens, and are read whole, in windows."
_MOST_UNKNOWN = 0.005  # of the tokens
NO_TARGET = -100
_MOST_TRAINED_WINDOWS, _MOST_TRAINED_TOKENS = 16, 16_384  # of a text, which is never split
_BATCHES_SORTED_TOGETHER = 50
_WORTH_A_SHAPE = 0.12  # the fraction of tokens that one more compiled shape must save
USUAL_SHAPES, _MOST_SHAPES = 4, 10
_MUCH_PADDING = 16_384  # tokens
_TRIMMED_SIZES, _TRIMMING_GAIN = (128, 512, 2048), 4  # trimming must save three quarters
# From examples' indexes to their targets, where those of all examples would be too large to hold.
TargetsAt = Callable[[np.ndarray], np.ndarray]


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
        self._first_places = ranges(self._starts + 1, firsts.lengths)
        self.ids[self._first_places] = firsts.ids
        self.ids[(self._starts + 1 + firsts.lengths)[:, None] + np.arange(len(ending))] = ending
        if seconds is not None:
            self.ids[ranges(self._starts + self.first_lengths, seconds.lengths)] = seconds.ids

    def __len__(self) -> int:
        return len(self.lengths)

    def used_ids(self) -> np.ndarray:
        return np.union1d(self.ids, self._special)

    def lined_up(self, values: np.ndarray, fill: int) -> np.ndarray:
        """`values` for the first texts' tokens, with `fill` wherever `ids` has others."""
        found = np.full(len(self.ids), fill, values.dtype)
        found[self._first_places] = values
        return found

    def padded(self, values: np.ndarray, indexes: np.ndarray, length: int, fill: int) -> np.ndarray:
        """[*indexes, length] of `values`, which line up with `ids`. An index of -1 gives none."""
        positions = np.arange(length)
        real = positions < np.where(indexes >= 0, self.lengths[indexes], 0)[..., None]
        found = values.take(self._starts[indexes][..., None] + positions, mode="clip")
        return np.where(real, found, fill).astype(values.dtype)

    def inputs(self, indexes: np.ndarray, length: int) -> Tokens:
        ids = self.padded(self.ids, indexes, length, -1)
        positions = np.zeros_like(ids) + np.arange(length, dtype=np.int32)
        is_second = (positions >= self.first_lengths[indexes][..., None]) & (ids >= 0)
        return Tokens(
            np.where(ids >= 0, ids, np.int32(self._pad)),
            is_second.astype(np.int32) * self._second_type,
            positions,
            (ids >= 0).astype(np.int32),
        )


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def power_of_two(numbers: Any) -> Any:
    """The lowest that is not below each."""
    return 1 << np.ceil(np.log2(numbers)).astype(int)


def sliced(texts: Encoded, owners: np.ndarray, starts: Any, lengths: np.ndarray) -> Encoded:
    """So many tokens of the text `owners[i]`, from `starts[i]` on."""
    firsts = (texts.lengths.cumsum() - texts.lengths)[owners] + starts
    return Encoded(texts.ids[ranges(firsts, lengths)], lengths)


class Windows(NamedTuple):
    """Of some texts, in order. Each field but `counts` is [windows], and counts tokens."""

    owners: np.ndarray  # the text's number
    starts: np.ndarray
    ends: np.ndarray
    best_starts: np.ndarray  # the tokens from here to `best_ends` have more context in no other
    best_ends: np.ndarray
    counts: np.ndarray  # [texts] how many each has: one, if it is short

    def of(self, texts: Encoded) -> Encoded:
        return sliced(texts, self.owners, self.starts, self.ends - self.starts)

    def by_text(self) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise([0, *self.counts.cumsum()])]


def cut_windows(lengths: np.ndarray, sizes: Any, overlaps: Any = 0) -> Windows:
    """Windows of `sizes` tokens that share `overlaps`; each is one number, or one for each text.

    Where they overlap, the last moves back until it is full. Otherwise it takes what is left.
    """
    lengths, sizes, overlaps = np.broadcast_arrays(lengths, sizes, overlaps)
    last_starts = np.maximum(0, lengths - sizes)
    counts = 1 - -last_starts // (sizes - overlaps)
    owners, numbers = np.repeat(np.arange(len(counts)), counts), ranges(0 * counts, counts)
    starts = numbers * (sizes - overlaps)[owners]
    starts = np.where(overlaps[owners] > 0, np.minimum(starts, last_starts[owners]), starts)
    ends = np.minimum(starts + sizes[owners], lengths[owners])
    best_starts = np.where(numbers > 0, (np.roll(ends, 1) + starts) // 2, 0)
    best_ends = np.where(numbers < counts[owners] - 1, np.roll(best_starts, -1), ends)
    return Windows(owners, starts, ends, best_starts, best_ends, counts)


class Encoding:
    """From raw texts to the model's sequences. It gives each kind of warning once."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self._said: set[str] = set()
        self._long: dict[str, np.ndarray] | None = None

    def room(self, texts: int) -> int:
        """For the tokens of one text, or of a pair."""
        return self.length - 2 - (len(self.tokenizer.pair_template.between) if texts == 2 else 0)

    @property
    def trained_windows(self) -> int:
        """The most of one text. They are in memory together."""
        return min(_MOST_TRAINED_WINDOWS, max(1, _MOST_TRAINED_TOKENS // self.length))

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, *values)

    def _check_known(self, ids: np.ndarray) -> None:
        unknown = np.count_nonzero(ids == self.tokenizer.special.unk) / max(1, len(ids))
        if unknown > _MOST_UNKNOWN:
            self.warn_once(
                "%s of the tokens are unknown to the model's vocabulary, and all look the same to "
                "it. Use a model that was made for this kind of text.", f"{unknown:.1%}",
            )  # fmt: skip

    def encode(self, texts: Sequence[str]) -> Encoded:
        self._check_known((encoded := self.tokenizer.encode_texts(texts)).ids)
        return encoded

    def locate(
        self, texts: Sequence[str], words: Sequence[Sequence[tuple[int, int]]] | None = None
    ) -> tuple[list[Located], Encoded]:
        """Each text's tokens with their places, and all their ids. See `locate_words`."""
        if words is None:
            distinct = list(dict.fromkeys(texts))  # questions share their contexts
            by_text = dict(zip(distinct, locate(distinct, self.tokenizer), strict=True))
            located = [by_text[text] for text in texts]
        else:
            located = locate_words(texts, words, self.tokenizer)
        self._check_known((encoded := Encoded.of([x.ids for x in located])).ids)
        return located, encoded

    def cut(self, columns: Columns, prompt: str = "") -> Sequences:
        """One sequence for each text or pair, which begins with the `prompt`."""
        columns = [[prompt + text for text in columns[0]], *columns[1:]]
        encoded = [self.encode(texts) for texts in columns]
        full = np.stack([lengths for _, lengths in encoded])  # [columns, examples]
        kept = _cut_longest_first(full, self.room(len(columns)))
        self._count(_CUT, (kept < full).any(axis=0))
        owners = np.arange(full.shape[1])
        texts = (sliced(x, owners, 0, n) for x, n in zip(encoded, kept, strict=True))
        return Sequences(self.tokenizer, *texts)

    def count_windows(self, windows: Windows) -> None:
        self._count(_WINDOWED, windows.counts > 1)

    def _count(self, message: str, is_long: Any) -> None:
        counts = np.array([is_long.sum(), len(is_long)])
        if self._long is not None:
            self._long[message] = self._long.get(message, 0) + counts
        elif counts[0] and message not in self._said:
            self._said.add(message)
            self._say(message, *counts)

    def _say(self, message: str, count: int, total: int) -> None:
        level = logging.WARNING if message is _CUT else logging.INFO  # windows lose nothing
        log.log(level, message, f"{count:,}", f"{total:,}", self.length)

    @contextlib.contextmanager
    def counting_long_texts(self) -> Iterator[None]:
        """For texts that come in parts: one message at the end counts them all."""
        self._long = found = dict[str, np.ndarray]()
        try:
            yield
        finally:
            self._long = None
        for message, counts in found.items():
            if counts[0]:
                self._say(message, *counts)

    def windows(self, texts: Sequence[str]) -> tuple[Sequences, np.ndarray]:
        """Each text in windows that follow each other, and [texts] how many each has."""
        windows = cut_windows((encoded := self.encode(texts)).lengths, self.room(1))
        self.count_windows(windows)
        return Sequences(self.tokenizer, windows.of(encoded)), windows.counts


def _cut_longest_first(full: np.ndarray, room: int) -> np.ndarray:
    """As tokenizers does it: the shorter text keeps up to half of the room."""
    if len(full) == 1:
        return np.minimum(full, room)
    shorter = np.minimum(full.min(axis=0), room // 2)
    longer = np.minimum(full.max(axis=0), room - shorter)
    return np.where(full[0] > full[1], [longer, shorter], [shorter, longer])


class TaskBatch(NamedTuple):
    """An example has one sequence, or several: a long text's windows."""

    token_ids: np.ndarray  # [batch, sequences, length]
    type_ids: np.ndarray  # [batch, sequences, length]
    position_ids: np.ndarray  # [batch, sequences, length]
    sequence_ids: np.ndarray  # [batch, sequences, length] which packed text, from 1; 0 is padding
    targets: np.ndarray  # [batch, ...] as the task has them


class Examples:
    def __init__(
        self,
        sequences: Sequences,
        targets: np.ndarray | TargetsAt,
        counts: np.ndarray | int = 1,
        by_token: bool = False,
        most: int | None = None,
    ) -> None:
        """Each example has the next `counts` sequences, and its first `most` are trained on.

        Targets `by_token` line up with the ids.
        """
        self.texts = 1  # that are packed in a sequence
        self.sequences, self._targets, self.by_token = sequences, targets, by_token
        counts = np.full(len(sequences) // counts, counts) if isinstance(counts, int) else counts
        self._firsts, self._counts = counts.cumsum() - counts, counts.clip(1, most)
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
        if self.by_token and not callable(source):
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


def batches_by_length(
    indexes: np.ndarray, lengths: np.ndarray, rows_at: Callable[[Any], Any]
) -> Iterator[np.ndarray]:
    """The shortest first, so that little is padding. `rows_at` a length, a batch is full."""
    order = indexes[np.argsort(lengths[indexes], kind="stable")]
    while len(order):
        next_lengths = lengths[order[: rows_at(lengths[order[0]])]]
        size = np.count_nonzero(np.arange(len(next_lengths)) < rows_at(next_lengths))
        yield order[:size]
        order = order[size:]


class Buckets:
    """Each step's examples and padded length, as a pure function of the seed and the step."""

    def __init__(
        self,
        lengths: np.ndarray,
        size: int,
        seed: int,
        shape_cost: float = math.inf,
        usual_shapes: int = USUAL_SHAPES,
    ) -> None:
        """Compiling a shape takes as long as training on `shape_cost` tokens.

        Up to `usual_shapes` need only save much padding, and any more must repay that.
        """
        self._lengths, self._size, self._seed = lengths, size, seed
        self.steps_in_epoch = math.ceil(len(lengths) / size)
        self._epoch = functools.lru_cache(2)(self._shuffle)
        self._shape_cost = shape_cost
        self.shapes = _few_lengths(self._longest(self._epoch(0)), size, shape_cost, usual_shapes)

    def __call__(self, step: int) -> tuple[np.ndarray, int]:
        epoch, index = divmod(step, self.steps_in_epoch)
        batch = self._epoch(epoch)[index]
        needed = int(self._longest(batch))
        length = next(x for x in self.shapes if x >= needed)
        # A batch of a later epoch may just miss a shape, and the next may be an outlier's.
        if length > 2 * needed and (length - needed) * self._size >= _MUCH_PADDING:
            length = int(power_of_two(needed))
        return batch, length

    def trimmed_sizes(self) -> dict[int, list[int]]:
        """By a step's length, those for its micro-batches that are far shorter than its longest.

        There are none unless the padding that they save repays compiling them.
        """
        batches, lengths = map(np.array, zip(*map(self, range(self.steps_in_epoch)), strict=True))
        own = np.where(batches >= 0, self._lengths[batches], 0)  # [steps, size]
        padded = left = np.broadcast_to(lengths[:, None], own.shape)
        for size in _TRIMMED_SIZES[::-1]:
            left = np.where((own <= size) & (_TRIMMING_GAIN * size <= padded), size, left)
        worth = max(_MUCH_PADDING, min(self._shape_cost, _WORTH_A_SHAPE * padded.sum()))
        return {
            length: np.unique(left[(padded == length) & (left < length)]).tolist()
            for length in np.unique(lengths).tolist()
            if (padded - left)[padded == length].sum() >= worth
        }

    def _longest(self, batches: np.ndarray) -> np.ndarray:
        return np.where(batches >= 0, self._lengths[batches], 0).max(axis=-1)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """[steps, size] Sorting only within a stretch keeps the batches fresh in each epoch."""
        rng = np.random.default_rng([self._seed, epoch])
        shuffled = rng.permutation(len(self._lengths))
        stretches = np.arange(len(shuffled)) // (self._size * _BATCHES_SORTED_TOGETHER)
        order = shuffled[np.lexsort((self._lengths[shuffled], stretches))]
        order = np.pad(order, (0, -len(order) % self._size), constant_values=-1)
        return rng.permutation(order.reshape(-1, self._size))


def _few_lengths(needed: np.ndarray, size: int, cost: float, usual: int) -> list[int]:
    """For batches of `size` examples. Lengths are added only while they repay their compiling."""

    def padded(lengths: list[int]) -> int:
        return size * int(np.array(lengths)[np.searchsorted(lengths, needed)].sum())

    lengths, least = [int(needed.max())], _MUCH_PADDING * (len(needed) <= _BATCHES_SORTED_TOGETHER)
    while len(lengths) < _MOST_SHAPES:
        more = min((sorted({*lengths, int(x)}) for x in np.unique(needed)), key=padded)
        saved = padded(lengths) - padded(more)  # tokens in an epoch
        is_much = saved >= max(least, _WORTH_A_SHAPE * padded(lengths))
        halves = 2 * saved >= padded(lengths)  # as where one long text would pad every batch
        if not (is_much and (halves or len(lengths) < usual)) and saved < cost:
            break
        lengths = more
    return lengths

"""Cuts the text into pairs and packs them into rows, so that any row is found without those before.

An epoch cuts the text into chunks, shuffles them, and deals them into blocks of about equal
size. Every block gives the same number of rows, which is measured once, on a trial block, with a
small margin. The margin is filled by showing a few rows twice.

Rows of up to 512 tokens are filled one at a time (`pack_rows`). A longer row holds whole documents,
and a batch has few rows, so documents are dealt to all of a block's rows at once (`deal_rows`).
"""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bertpre.config import ExamplesConfig
from bertpre.dataset.store import Text

Stretch = tuple[int, int]  # a start and an end in `Text.tokens`

_SHORTEST_CUT = 4  # a gap that holds fewer tokens of text is left as padding
FOLLOWS, RANDOM, NO_LABEL = 0, 1, -1
_MATCHING_ROUNDS = 12
_SHORTEST_FRAGMENT = 8
_SIMILAR_LENGTHS = 8
_ROWS_IN_CHUNK = 16
_CHUNKS_IN_BLOCK = 1024
_LONGEST_SHORT_ROW = 512
_LONG_ROWS_IN_CHUNK, _LONG_CHUNKS_IN_BLOCK = 4, 256
_MARGIN = 1.004
_SLOT_CHOICES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_GOOD_FILL, _DEALT_FILL = 0.993, 0.998
_CHUNKS, _STRETCHES, _TRIAL = range(3)  # streams of random numbers


class RowLayout(NamedTuple):
    length: int  # of a row
    specials: int  # [CLS] and [SEP]s in a pair
    slots: int  # the most pairs in a row; 0 for any number, in long rows
    whole_sentences: bool  # otherwise a stretch may end in mid-sentence, to fill its row
    short_seq_prob: float
    keeps_documents: bool = False  # `short_seq_prob` spares a document that fits a row


class Packed(NamedTuple):
    starts: np.ndarray  # [stretches]
    ends: np.ndarray  # [stretches]
    rows: np.ndarray  # [stretches] the row of each, in order


def cut_stretches(
    text: Text, chunks: Iterable[Stretch], layout: RowLayout, rng: np.random.Generator
) -> Iterator[Stretch]:
    """Each is the tokens of one future pair. They hold each token of `chunks` once, and never
    cross a document's end."""
    longest = layout.length - layout.specials
    for chunk in chunks:
        sentences = _offsets_in(text.sentences, chunk)
        start = chunk[0]
        for document_end in _offsets_in(text.documents, chunk):
            if layout.keeps_documents and document_end - start <= longest:
                yield start, document_end
                start = document_end
            while start < document_end:
                size = longest
                if (draw := rng.random()) < layout.short_seq_prob:
                    size = 2 + int(draw / layout.short_seq_prob * (longest - 1))
                end = min(start + size, document_end)
                if end < document_end and (layout.whole_sentences or size < longest):
                    end = _at_sentence_end(sentences, start, end, start + longest, document_end)
                yield start, end
                start = end


def _offsets_in(offsets: np.ndarray, chunk: Stretch) -> list[int]:
    """Those strictly inside, and then the chunk's end."""
    first, last = offsets.searchsorted([chunk[0] + 1, chunk[1]])
    return [*offsets[first:last].tolist(), chunk[1]]


def _at_sentence_end(sentences: list[int], start: int, end: int, limit: int, last: int) -> int:
    """The last sentence end up to `end`, but two sentences if `limit` allows, as a pair needs."""
    first = bisect.bisect_right(sentences, start)
    wanted = max(bisect.bisect_right(sentences, end) - 1, first + 1)
    if wanted < len(sentences) and sentences[wanted] <= min(limit, last):
        return sentences[wanted]
    return sentences[first] if sentences[first] <= limit else min(limit, last)


def pack_rows(stretches: Iterable[Stretch], layout: RowLayout) -> Packed:
    """Best fit, longest first. A gap that no stretch fits takes the head of a longer one."""
    by_size: dict[int, list[int]] = collections.defaultdict(list)  # the starts that are left
    for start, end in stretches:
        by_size[end - start].append(start)
    sizes = sorted(by_size)
    placed: list[tuple[int, int, int]] = []
    row = 0
    while sizes:
        room = layout.length - layout.specials
        for slot in range(layout.slots):
            if not sizes:
                break
            index = bisect.bisect_right(sizes, room) - 1
            may_cut = room >= _SHORTEST_CUT and not layout.whole_sentences
            # A fit that leaves an unusable gap, or any gap after the last slot, wastes it.
            gap = room - sizes[index]
            is_last = slot == layout.slots - 1 or gap < layout.specials + _SHORTEST_CUT
            if may_cut and index + 1 < len(sizes) and (index < 0 or (is_last and gap > 1)):
                index = _worth_cutting(sizes, room)
            elif index < 0:
                break
            size = sizes[index]
            start = by_size[size].pop()
            if not by_size[size]:
                del sizes[index]
            if size > room:
                if not by_size[size - room]:
                    bisect.insort(sizes, size - room)
                by_size[size - room].append(start + room)
                size = room
            placed.append((start, start + size, row))
            room -= size + layout.specials
        row += 1
    return Packed(*np.array(placed, np.int64).reshape(-1, 3).T)


def _worth_cutting(sizes: list[int], room: int) -> int:
    """The shortest stretch that leaves a useful rest, or else the longest."""
    return min(bisect.bisect_left(sizes, room + 4 * _SHORTEST_CUT), len(sizes) - 1)


def deal_rows(stretches: Iterable[Stretch], layout: RowLayout) -> Packed:
    """Longest first, into as few rows as could hold them all.

    A long stretch takes the tightest gap, which keeps room for other long ones. A short one takes
    the widest, so rows get about equally many, of all lengths. One that fits no gap is cut to
    fill the widest, or else opens a row.
    """
    waiting = sorted(stretches, key=lambda x: x[0] - x[1])
    length, specials = layout.length, layout.specials
    total = sum(end - start + specials for start, end in waiting)
    counts = [0] * math.ceil(total / (_DEALT_FILL * length))  # of each row's stretches
    gaps = [(length - specials, row) for row in range(len(counts))]  # sorted; for tokens of text
    placed: list[tuple[int, int, int]] = []
    for start, end in waiting:
        while size := end - start:
            widest = gaps[-1][0] if gaps else 0
            if widest < size and (layout.whole_sentences or widest <= length // 128):
                gaps.append((length - specials, len(counts)))
                counts.append(0)
            tightest = min(bisect.bisect_left(gaps, (size, 0)), len(gaps) - 1)
            gap, row = gaps.pop(tightest if size > length // 8 else -1)
            size = min(size, gap)
            placed.append((start, start + size, row))
            start += size
            counts[row] += 1
            if counts[row] != layout.slots:
                bisect.insort(gaps, (gap - size - specials, row))
    starts, ends, rows = np.array(sorted(placed, key=lambda x: x[2]), np.int64).T
    return Packed(starts, ends, np.unique(rows, return_inverse=True)[1])


class Pairs(NamedTuple):
    first: np.ndarray  # [pairs, 2] the start and end of A in `Text.tokens`
    second: np.ndarray  # [pairs, 2] the same for B, which is empty in a single segment
    labels: np.ndarray  # [pairs]


def _is_at(offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return offsets[offsets.searchsorted(positions)] == positions


def _split_points(
    text: Text, starts: np.ndarray, ends: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A random sentence start inside each stretch. One without any is split at a random token."""
    margin = np.where(_is_at(text.sentences, starts), 1, _SHORTEST_FRAGMENT)
    end_margin = np.where(_is_at(text.sentences, ends), 1, _SHORTEST_FRAGMENT)
    draws = rng.random(len(starts))
    points = starts + 1 + (draws * (ends - starts - 1)).astype(np.int64)
    # Any boundary beats a random token; one that leaves no mere scrap of a sentence beats any.
    for low, high in [(starts + 1, ends - 1), (starts + margin, ends - end_margin)]:
        first = text.sentences.searchsorted(low)
        count = text.sentences.searchsorted(high, side="right") - first
        found = count > 0
        points[found] = text.sentences[(first + (draws * count).astype(np.int64))[found]]
    return points


def _unlabelled(stretches: Packed, points: np.ndarray) -> Pairs:
    first = np.stack([stretches.starts, points], axis=1)
    second = np.stack([points, stretches.ends], axis=1)
    return Pairs(first, second, np.full(len(points), NO_LABEL))


def single_segments(text: Text, stretches: Packed, rng: np.random.Generator) -> Pairs:
    return _unlabelled(stretches, stretches.ends)


def sentence_order_pairs(text: Text, stretches: Packed, rng: np.random.Generator) -> Pairs:
    """Half are swapped. A pair with part of a sentence would show its order, so it has no label."""
    points = _split_points(text, stretches.starts, stretches.ends, rng)
    first, second, labels = _unlabelled(stretches, points)
    edges = np.stack([stretches.starts, points, stretches.ends])
    whole = _is_at(text.sentences, edges).all(axis=0) & (points < stretches.ends)
    # Filling a stretch makes its first sentence longer than its last, on average. Labelling as
    # many long-then-short pairs as short-then-long ones keeps length from telling the order.
    sizes = np.diff(edges, axis=0)  # [2, pairs]
    kinds = 2 * (sizes.min(axis=0) // _SIMILAR_LENGTHS) + (sizes[0] > sizes[1])
    candidates = rng.permutation(np.flatnonzero(whole & (sizes[0] != sizes[1])))
    candidates = candidates[np.argsort(kinds[candidates], kind="stable")]
    kinds = kinds[candidates]
    mirrored = np.bincount(kinds, minlength=kinds.max(initial=0) + 2)[kinds ^ 1]
    whole[candidates[_rank_among_equals(kinds) >= mirrored]] = False
    labels[whole] = rng.integers(2, size=whole.sum())
    swapped = (labels == RANDOM)[:, None]
    return Pairs(np.where(swapped, second, first), np.where(swapped, first, second), labels)


def next_sentence_pairs(text: Text, stretches: Packed, rng: np.random.Generator) -> Pairs:
    """Half are random. The few pairs that find no partner have no label.

    A random pair is made by two pairs trading their B segments. The two have the same length, and
    begin and end in the same way, so neither length nor truncation tells the label, and every token
    is still seen once.
    """
    starts, ends, _ = stretches
    documents = text.documents.searchsorted(starts, side="right")
    ending = _is_at(text.sentences, ends).astype(int) + _is_at(text.documents, ends)
    points = ends.copy()
    waiting = np.flatnonzero(ends - starts > 1)
    found = []
    for within_documents in (False, True):
        for _ in range(_MATCHING_ROUNDS):
            waiting = rng.permutation(waiting)
            points[waiting] = at = _split_points(text, starts[waiting], ends[waiting], rng)
            form = ((ends[waiting] - at) * 3 + ending[waiting]) * 2 + _is_at(text.sentences, at)
            couples = _equal_neighbours(waiting, form)  # [couples, 2]
            if within_documents:
                distance = np.abs(np.diff(starts[couples]))[:, 0]
                couples = couples[distance > 3 * (ends - starts).max()]
            else:
                couples = couples[np.diff(documents[couples])[:, 0] != 0]
            found.append(couples)
            waiting = np.setdiff1d(waiting, couples)
        # Only where one document is most of the text does a far part of it stand in for another.
        if np.unique(documents, return_counts=True)[1].max() <= 0.6 * len(documents):
            break
    pairs, couples = _unlabelled(stretches, points), rng.permutation(np.concatenate(found))
    trading = couples[: (len(couples) + rng.integers(2)) // 2]
    pairs.labels[couples] = FOLLOWS
    pairs.labels[trading] = RANDOM
    pairs.second[trading] = pairs.second[trading[:, ::-1]]
    return pairs


def _rank_among_equals(sorted_keys: np.ndarray) -> np.ndarray:
    return np.arange(len(sorted_keys)) - sorted_keys.searchsorted(sorted_keys)


def _equal_neighbours(items: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[couples, 2] items with equal keys, each in one couple at most."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    left = np.flatnonzero((_rank_among_equals(keys)[:-1] % 2 == 0) & (keys[:-1] == keys[1:]))
    return items[order[np.stack([left, left + 1], axis=1)]]


_PAIR_MAKERS: dict[str, Callable[[Text, Packed, np.random.Generator], Pairs]] = {
    "mlm_nsp": next_sentence_pairs,
    "mlm_sop": sentence_order_pairs,
    "mlm": single_segments,
    "distillation": single_segments,
}


class Block(NamedTuple):
    """The fields of `Pairs`, by row and slot. An unused slot has two empty segments."""

    first: np.ndarray  # [rows, slots, 2]
    second: np.ndarray  # [rows, slots, 2]
    labels: np.ndarray  # [rows, slots]

    @classmethod
    def empty(cls, rows: int, slots: int) -> "Block":
        first, second = np.zeros((2, rows, slots, 2), np.int64)
        return cls(first, second, np.full((rows, slots), NO_LABEL, np.int32))

    def widened(self, slots: int) -> "Block":
        if not (more := slots - self.labels.shape[1]):
            return self
        first, second = (np.pad(x, [(0, 0), (0, more), (0, 0)]) for x in self[:2])
        labels = np.pad(self.labels, [(0, 0), (0, more)], constant_values=NO_LABEL)
        return Block(first, second, labels)


class Rows:
    """Rows without end, which are planned a block at a time."""

    layout: RowLayout
    most_text: int  # in a long row, whose many `[CLS]` and `[SEP]` are never masked; otherwise 0
    rows_in_block: int
    rows_in_epoch: int
    block: Callable[[int], Block]

    def rows(self, first: int, count: int) -> Block:
        """Rows are numbered on from one epoch to the next."""
        number, start = divmod(first, self.rows_in_block)
        if start + count <= min(self.rows_in_block, len((block := self.block(number)).labels)):
            return Block(*(field[start : start + count] for field in block))  # as most batches are
        parts = []
        while count:
            number, start = divmod(first, self.rows_in_block)
            block, taken = self.block(number), min(count, self.rows_in_block - start)
            wanted = np.arange(start, start + taken) % len(block.labels)
            parts.append(Block(*(field[wanted] for field in block)))
            first, count = first + taken, count - taken
        slots = max(part.labels.shape[1] for part in parts)
        return Block(*map(np.concatenate, zip(*(x.widened(slots) for x in parts), strict=True)))


class Epochs(Rows):
    def __init__(
        self,
        text: Text,
        config: ExamplesConfig,
        seed: int,
        whole_sentences: bool,
        span: Stretch | None = None,
    ) -> None:
        """Of the documents in `span`, or of all."""
        self._text, self._seed = text, seed
        self._start, end = span or (0, len(text.tokens))
        self._size = end - self._start
        self._make_pairs = _PAIR_MAKERS[config.objective]
        length = config.max_seq_length
        specials = 3 if config.has_pairs else 2
        self._is_long = is_long = length > _LONGEST_SHORT_ROW
        self._pack = deal_rows if is_long and config.pack else pack_rows
        self._chunk_tokens = (_LONG_ROWS_IN_CHUNK if is_long else _ROWS_IN_CHUNK) * length
        self._chunks = max(1, self._size // self._chunk_tokens)
        chunks_in_block = _LONG_CHUNKS_IN_BLOCK if is_long else _CHUNKS_IN_BLOCK
        self.blocks = math.ceil(self._chunks / chunks_in_block)
        self._chunk_order = functools.lru_cache(1)(self._shuffle_chunks)
        self.block = functools.lru_cache(2)(self._plan_block)

        keeps = is_long and config.objective != "distillation"  # a student must learn short texts
        self.layout = RowLayout(length, specials, 1, whole_sentences, config.short_seq_prob, keeps)
        chunks = self._chunks_of(0)
        trial = list(cut_stretches(text, chunks, self.layout, self._rng(_TRIAL)))
        if config.pack:
            slots = 0 if is_long else _enough_slots(self.layout, trial)
            self.layout = self.layout._replace(slots=slots)
        starts, ends, rows = self._pack(trial, self.layout)
        self.tokens_in_row = float((ends - starts + specials).sum() / (rows[-1] + 1))  # on average
        self.most_text = 0
        if not self.layout.slots:
            self.most_text = int(np.bincount(rows, ends - starts).max())
            if config.has_pairs:  # each slot costs a query in the last layer
                self.layout = self.layout._replace(slots=int(1.05 * np.bincount(rows).max()) + 2)
        rows_per_token = (rows[-1] + 1) / sum(end - start for start, end in chunks)
        self.rows_in_block = math.ceil(_MARGIN * rows_per_token * self._size / self.blocks)
        self.rows_in_epoch = self.blocks * self.rows_in_block

    def _rng(self, stream: int, number: int = 0) -> np.random.Generator:
        return np.random.default_rng([self._seed, stream, number])

    def _shuffle_chunks(self, epoch: int) -> tuple[np.ndarray, int]:
        """The chunks' order, and a shift that moves their edges from one epoch to the next."""
        rng = self._rng(_CHUNKS, epoch)
        return rng.permutation(self._chunks), int(rng.integers(self._chunk_tokens))

    def _chunks_of(self, number: int) -> list[Stretch]:
        """A block's chunks, each from a sentence's start. Neighbours are joined."""
        epoch, block = divmod(number, self.blocks)
        order, shift = self._chunk_order(epoch)
        size, sentences = self._size, self._text.sentences
        chunks = np.sort(order[block :: self.blocks])
        edges = np.stack([chunks, chunks + 1], axis=1)  # [chunks, 2]
        offsets = np.where(edges == self._chunks, size, edges * self._chunk_tokens + shift)
        offsets = self._start + np.where(edges == 0, 0, offsets)
        if self._is_long:  # a document that fits a row is not cut
            ends = self._text.documents[self._text.documents.searchsorted(offsets)]
            offsets = np.where(ends - offsets < self.layout.length, ends, offsets)
        offsets = sentences[sentences.searchsorted(offsets)]
        values, times = np.unique(offsets, return_counts=True)
        kept = values[times % 2 == 1].tolist()
        return list(zip(kept[::2], kept[1::2], strict=True))

    def _plan_block(self, number: int) -> Block:
        rng = self._rng(_STRETCHES, number)
        cut = list(cut_stretches(self._text, self._chunks_of(number), self.layout, rng))
        stretches = self._pack((cut[i] for i in rng.permutation(len(cut))), self.layout)
        pairs = self._make_pairs(self._text, stretches, rng)
        return _by_row(pairs, stretches, self.layout.slots, rng)


def _enough_slots(layout: RowLayout, stretches: list[Stretch]) -> int:
    """Each slot costs a query in the last layer, so take the fewest that fill the rows."""
    sample = stretches[:: math.ceil(len(stretches) / 2000)]

    def fill(slots: int) -> float:
        starts, ends, rows = pack_rows(sample, layout._replace(slots=slots))
        tokens = (ends - starts + layout.specials).sum()
        return tokens / ((rows[-1] + 1) * layout.length)

    fits = itertools.takewhile(lambda n: n <= layout.length // 2, _SLOT_CHOICES)
    enough = min(_GOOD_FILL, fill(layout.length) - 0.002)
    return next((n for n in fits if fill(n) >= enough), layout.length // 2)


def _by_row(pairs: Pairs, stretches: Packed, slots: int, rng: np.random.Generator) -> Block:
    count = stretches.rows[-1] + 1
    slot = np.arange(len(stretches.rows)) - stretches.rows.searchsorted(stretches.rows)
    row = rng.permutation(count)[stretches.rows]
    block = Block.empty(count, slots or slot.max() + 1)
    block.first[row, slot], block.second[row, slot], block.labels[row, slot] = pairs
    return block

"""Cuts text into windows, each the tokens of one future pair, and packs them into rows."""

import bisect
import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bertpre.dataset.store import Text

Span = tuple[int, int]  # a start and an end in `Text.tokens`

_SHORTEST_CUT = 4  # a gap that holds fewer tokens of text is left as padding


class Layout(NamedTuple):
    length: int  # of a row
    specials: int  # [CLS] and [SEP]s in a pair
    slots: int  # the most pairs in a row
    whole_sentences: bool  # otherwise a window may end in mid-sentence, to fill its row
    short_seq_prob: float


class Windows(NamedTuple):
    starts: np.ndarray  # [windows]
    ends: np.ndarray  # [windows]
    rows: np.ndarray  # [windows] the row of each, in order


def cut_windows(
    text: Text, spans: Iterable[Span], layout: Layout, rng: np.random.Generator
) -> Iterator[Span]:
    """Windows that hold each token of `spans` once, and never cross a document's end."""
    longest = layout.length - layout.specials
    for span in spans:
        sentences = _offsets_in(text.sentences, span)
        start = span[0]
        for document_end in _offsets_in(text.documents, span):
            while start < document_end:
                size = longest
                if (draw := rng.random()) < layout.short_seq_prob:
                    size = 2 + int(draw / layout.short_seq_prob * (longest - 1))
                end = min(start + size, document_end)
                if end < document_end and (layout.whole_sentences or size < longest):
                    end = _at_sentence_end(sentences, start, end, start + longest, document_end)
                yield start, end
                start = end


def _offsets_in(offsets: np.ndarray, span: Span) -> list[int]:
    """Those strictly inside, and then the span's end."""
    first, last = offsets.searchsorted([span[0] + 1, span[1]])
    return [*offsets[first:last].tolist(), span[1]]


def _at_sentence_end(sentences: list[int], start: int, end: int, limit: int, last: int) -> int:
    """The last sentence end up to `end`, but two sentences if `limit` allows, as a pair needs."""
    first = bisect.bisect_right(sentences, start)
    wanted = max(bisect.bisect_right(sentences, end) - 1, first + 1)
    if wanted < len(sentences) and sentences[wanted] <= min(limit, last):
        return sentences[wanted]
    return sentences[first] if sentences[first] <= limit else min(limit, last)


def pack_rows(windows: Iterable[Span], layout: Layout) -> Windows:
    """Best fit, longest first. A gap that no window fits takes the head of a longer one."""
    by_size: dict[int, list[int]] = collections.defaultdict(list)  # the starts that are left
    for start, end in windows:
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
    return Windows(*np.array(placed, np.int64).reshape(-1, 3).T)


def _worth_cutting(sizes: list[int], room: int) -> int:
    """The shortest window that leaves a useful rest, or else the longest."""
    return min(bisect.bisect_left(sizes, room + 4 * _SHORTEST_CUT), len(sizes) - 1)

"""Splits windows into segments A and B, and gives the pairs their labels.

A random pair is made by two pairs trading their B segments. The two have the same length, and
begin and end in the same way, so neither length nor truncation tells the label, and every token
is still seen once.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bertpre.dataset.store import Text
from bertpre.dataset.windows import Windows

FOLLOWS, RANDOM, NO_LABEL = 0, 1, -1
_MATCHING_ROUNDS = 12
_SHORTEST_FRAGMENT = 8
_SIMILAR_LENGTHS = 8


class Pairs(NamedTuple):
    first: np.ndarray  # [pairs, 2] the start and end of A in `Text.tokens`
    second: np.ndarray  # [pairs, 2] the same for B, which is empty in a single segment
    labels: np.ndarray  # [pairs]


def _is_at(offsets: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return offsets[offsets.searchsorted(positions)] == positions


def _split_points(
    text: Text, starts: np.ndarray, ends: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A random sentence start inside each window. One without any is split at a random token."""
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


def _unlabelled(windows: Windows, points: np.ndarray) -> Pairs:
    first = np.stack([windows.starts, points], axis=1)
    second = np.stack([points, windows.ends], axis=1)
    return Pairs(first, second, np.full(len(points), NO_LABEL))


def single_segments(text: Text, windows: Windows, rng: np.random.Generator) -> Pairs:
    return _unlabelled(windows, windows.ends)


def sentence_order_pairs(text: Text, windows: Windows, rng: np.random.Generator) -> Pairs:
    """Half are swapped. A pair with part of a sentence would show its order, so it has no label."""
    points = _split_points(text, windows.starts, windows.ends, rng)
    first, second, labels = _unlabelled(windows, points)
    edges = np.stack([windows.starts, points, windows.ends])
    whole = _is_at(text.sentences, edges).all(axis=0) & (points < windows.ends)
    # Filling a window makes its first sentence longer than its last, on average. Labelling as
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


def next_sentence_pairs(text: Text, windows: Windows, rng: np.random.Generator) -> Pairs:
    """Half are random. The few pairs that find no partner have no label."""
    starts, ends, _ = windows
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
    pairs, couples = _unlabelled(windows, points), rng.permutation(np.concatenate(found))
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


PAIR_MAKERS: dict[str, Callable[[Text, Windows, np.random.Generator], Pairs]] = {
    "mlm_nsp": next_sentence_pairs,
    "mlm_sop": sentence_order_pairs,
    "mlm": single_segments,
}

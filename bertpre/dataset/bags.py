"""Targets of the bag-of-words loss: for each row's longest text, the words of its document."""

from typing import NamedTuple

import numpy as np

from bertpre.dataset.batches import Batches
from bertpre.dataset.packing import RANDOM
from bertpre.models.counts import rarity

_BAG_TOKENS = 512  # of a longer document, those around the text


class BagBatch(NamedTuple):
    """A `PretrainingBatch`, and then the bags."""

    token_ids: np.ndarray
    type_ids: np.ndarray
    position_ids: np.ndarray
    sequence_ids: np.ndarray
    mlm_positions: np.ndarray
    mlm_targets: np.ndarray
    mlm_weights: np.ndarray
    cls_positions: np.ndarray
    nsp_labels: np.ndarray
    nsp_weights: np.ndarray
    bag_members: np.ndarray  # [rows, predictions] 1 at the masks whose mean state predicts the bag
    bag_ids: np.ndarray  # [rows, _BAG_TOKENS]
    bag_weights: np.ndarray  # [rows, _BAG_TOKENS] 1 in all, in a row that has a member


class Bags:
    def __init__(self, batches: Batches, log_frequencies: np.ndarray) -> None:
        self._batches, self._text = batches, batches.text
        self._rarity = rarity(np.exp(log_frequencies))

    def rows(self, first: int, count: int) -> BagBatch:
        block = self._batches.epochs.rows(first, count)
        batch = self._batches.build(block, first)
        spans = np.stack([block.first, block.second], axis=2)  # [rows, slots, segments, 2]
        sizes, rows = np.diff(spans)[..., 0], np.arange(count)
        slot = sizes.sum(axis=2).argmax(axis=1)
        segment = sizes[rows, slot].argmax(axis=1)
        # A random pair is of two documents, so its longer segment stands alone.
        is_whole = (block.labels[rows, slot] != RANDOM)[:, None]
        members = batch.sequence_ids == slot[:, None] + 1
        members &= is_whole | (batch.type_ids == segment[:, None])
        members = np.take_along_axis(members, batch.mlm_positions, axis=1) * batch.mlm_weights

        middle, documents = spans[rows, slot, segment].sum(axis=1) // 2, self._text.documents
        number = documents.searchsorted(middle, side="right")
        start, end = documents[number - 1], documents[number]
        start = np.maximum(start, np.minimum(middle - _BAG_TOKENS // 2, end - _BAG_TOKENS))
        places = start[:, None] + np.arange(_BAG_TOKENS)
        ids = self._text.tokens.take(places, mode="clip").astype(np.int32)
        ids = np.sort(np.where(places < end[:, None], ids, -1), axis=1)
        # A token's weight is the root of its count, put at the first of its places.
        firsts = np.flatnonzero(np.diff(ids, prepend=-2))
        weights = np.zeros(ids.shape, np.float32)
        weights.flat[firsts] = np.sqrt(np.diff(firsts, append=ids.size))
        weights *= self._rarity[ids] * (ids >= 0)
        weights *= members.any(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
        return BagBatch(*batch, members, np.maximum(ids, 0), weights)

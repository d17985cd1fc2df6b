"""Batches for distillation: each text in the student's tokens, and again in the teacher's."""

import math
from typing import NamedTuple

import numpy as np

from bertpre.dataset.batches import Batch

_SPARE_ROOM = 1.25  # for a row whose spelling is longer than usual


class PairedBatch(NamedTuple):
    token_ids: np.ndarray  # [rows, length] these four as in `Batch`, but with nothing masked
    type_ids: np.ndarray
    position_ids: np.ndarray
    sequence_ids: np.ndarray
    teacher_ids: np.ndarray  # [rows, teacher length]
    teacher_position_ids: np.ndarray  # [rows, teacher length]
    teacher_sequence_ids: np.ndarray  # [rows, teacher length] 0 is padding
    owners: np.ndarray  # [rows, teacher length] the column of the student's token that it spells
    token_weights: np.ndarray  # [rows, length] 1 where the teacher reads the token
    text_weights: np.ndarray  # [rows, slots] 1 for each packed text


class Respeller:
    def __init__(
        self, ids: np.ndarray, lengths: np.ndarray, counts: np.ndarray, most_positions: int
    ) -> None:
        """`ids` are the tokens' spellings, end to end; `lengths` and `counts` are [vocabulary]."""
        self._ids, self._lengths, self._starts = ids, lengths, lengths.cumsum() - lengths
        self._most_positions = most_positions
        usual = max(1.0, float(np.average(lengths, weights=counts)))
        self._stretch = _SPARE_ROOM * usual if lengths.max() > 1 else 1.0

    def __call__(self, batch: Batch) -> PairedBatch:
        """A token whose spelling does not fit the teacher's row or positions has no weight."""
        token_ids, (rows, length) = batch.token_ids.copy(), batch.token_ids.shape
        row, slot = np.nonzero(batch.mlm_weights)
        token_ids[row, batch.mlm_positions[row, slot]] = batch.mlm_targets[row, slot]

        teacher_length = math.ceil(self._stretch * length)
        sizes = self._lengths[token_ids] * (batch.sequence_ids > 0)  # [rows, length]
        starts = sizes.cumsum(axis=1) - sizes  # in the teacher's row
        text_starts = np.maximum.accumulate(np.where(batch.position_ids == 0, starts, 0), axis=1)
        positions = starts - text_starts
        sizes *= (starts + sizes <= teacher_length) & (positions + sizes <= self._most_positions)

        # One entry for each of the teacher's tokens, in reading order.
        owner = np.repeat(np.arange(rows * length), sizes.ravel())
        within = np.arange(len(owner)) - (sizes.cumsum() - sizes.ravel())[owner]
        at = np.divmod(owner, length)
        planes = np.zeros((4, rows, teacher_length), np.int32)
        planes[:, at[0], starts[at] + within] = [
            self._ids[self._starts[token_ids[at]] + within],
            positions[at] + within,
            batch.sequence_ids[at],
            at[1],
        ]
        slots = np.arange(1, batch.cls_positions.shape[1] + 1)
        has_text = (planes[2][:, :, None] == slots).any(axis=1)
        weights = (x.astype(np.float32) for x in (sizes > 0, has_text))
        return PairedBatch._make([token_ids, *batch[1:4], *planes, *weights])

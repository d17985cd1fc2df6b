"""Chooses the tokens to predict, and hides them: 80% [MASK], 10% a random token, 10% kept."""

from typing import NamedTuple

import numpy as np

from bertpre.config.resolved import Examples
from bertpre.vocab.tokenizer import Tokenizer

_LONGEST_WORD = 8  # tokens; a longer run is masked in parts
_REFILLS = 3


class Masked(NamedTuple):
    token_ids: np.ndarray  # [rows, length] with the targets hidden
    positions: np.ndarray  # [rows, predictions] in order, then zeros
    targets: np.ndarray  # [rows, predictions]
    weights: np.ndarray  # [rows, predictions] 1 for a real target


class Masker:
    def __init__(self, tokenizer: Tokenizer, config: Examples) -> None:
        self._tokenizer = tokenizer
        self._replacements = np.flatnonzero(tokenizer.is_ordinary).astype(np.int32)
        self._probability = config.masked_lm_prob
        self._whole_words = config.do_whole_word_mask
        self.predictions = min(config.max_predictions_per_seq, config.max_seq_length)

    def __call__(self, token_ids: np.ndarray, key: int, first_row: int) -> Masked:
        """A row's draws depend on `key` and its number alone, however the rows are batched."""
        rows, length = token_ids.shape
        bits = np.random.Philox(key=key, counter=first_row * length)  # four draws a count
        order, action, piece, spare = np.random.Generator(bits).random((rows, length, 4)).T
        order, action, piece, rounding = order.T, action.T, piece.T, spare[0]

        eligible = self._tokenizer.is_ordinary[token_ids]
        available = eligible.sum(axis=1)
        wanted = (self._probability * available + rounding).astype(int)  # right on average
        wanted = np.minimum(np.clip(wanted, 1, self.predictions), available)
        if self._whole_words:
            chosen = self._choose_words(token_ids, eligible, order, wanted)
        else:
            chosen = _lowest(np.where(eligible, order, 2.0), wanted)

        hidden = np.where(
            chosen & (action < 0.8), np.int32(self._tokenizer.special.mask), token_ids
        )
        replaced = chosen & (action >= 0.9)
        hidden[replaced] = self._replacements[
            (piece[replaced] * len(self._replacements)).astype(int)
        ]
        real = np.arange(self.predictions) < chosen.sum(axis=1, keepdims=True)
        positions, targets = np.zeros((2, rows, self.predictions), np.int32)
        positions[real], targets[real] = np.nonzero(chosen)[1], token_ids[chosen]
        return Masked(hidden, positions, targets, real.astype(np.float32))

    def _choose_words(
        self, token_ids: np.ndarray, eligible: np.ndarray, order: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        """Whole words in random order while they fit; then shorter words fill what is left."""
        rows, length = token_ids.shape
        columns, row_index = np.arange(length), np.arange(rows)[:, None]
        opens = self._tokenizer.starts_word[token_ids] | ~eligible | ~np.roll(eligible, 1, axis=1)
        word = np.maximum.accumulate(np.where(opens, columns, 0), axis=1)  # its first position
        word += (columns - word) // _LONGEST_WORD * _LONGEST_WORD
        sizes = np.bincount((row_index * length + word)[eligible], minlength=rows * length)

        shuffled = np.argsort(order, axis=1)
        sizes = sizes.reshape(rows, length)[row_index, shuffled]  # [rows, length] 0 inside a word
        taken, left = np.zeros((rows, length), bool), wanted[:, None]
        for _ in range(1 + _REFILLS):
            offered = np.where(~taken & (sizes <= left), sizes, 0)
            accepted = (offered > 0) & (offered.cumsum(axis=1) <= left)
            taken |= accepted
            left = left - (offered * accepted).sum(axis=1, keepdims=True)
        is_taken = np.empty_like(taken)
        is_taken[row_index, shuffled] = taken
        chosen = is_taken[row_index, word] & eligible
        # In a row so short that no word fits, single tokens are better than no target.
        single = _lowest(np.where(eligible, order, 2.0), wanted)
        return np.where(chosen.any(axis=1, keepdims=True), chosen, single)


def _lowest(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[rows, length] True at each row's `counts` lowest scores."""
    return scores < np.sort(scores, axis=1)[np.arange(len(scores)), counts][:, None]

"""Masked batches for pretraining, as a pure function of the text, the seed and the row numbers."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertpre.config import ExamplesConfig
from bertpre.dataset.mixture import Mixture, Phase
from bertpre.dataset.packing import Block, Epochs, Rows, Stretch
from bertpre.dataset.store import Text
from bertpre.vocab import Tokenizer

_LONGEST_WORD = 8  # tokens; a longer run is masked in parts
_REFILLS = 3
_EVALUATION_SEED = 0
EVALUATION_MASKING = 0.15


def padded(x: np.ndarray, length: int, axis: int = 0) -> np.ndarray:
    """With zeros at the end of an axis, up to that length."""
    return np.pad(x, [(0, max(0, length - n) if i == axis else 0) for i, n in enumerate(x.shape)])


class Masked(NamedTuple):
    token_ids: np.ndarray  # [rows, length] with the targets hidden
    positions: np.ndarray  # [rows, predictions] in order, then zeros
    targets: np.ndarray  # [rows, predictions]
    weights: np.ndarray  # [rows, predictions] 1 for a real target


class Masker:
    """Chooses the tokens to predict, and hides them: 80% [MASK], 10% a random token, 10% kept."""

    def __init__(self, tokenizer: Tokenizer, config: ExamplesConfig, most_text: int = 0) -> None:
        """`most_text` is the tokens of text in the fullest row, where that is known."""
        self._tokenizer = tokenizer
        self._replacements = np.flatnonzero(tokenizer.is_ordinary).astype(np.int32)
        self._probability = config.masked_lm_prob
        self._whole_words = config.do_whole_word_mask
        self.predictions = min(config.max_predictions_per_seq, config.max_seq_length)
        if most_text:
            self.predictions = min(self.predictions, math.ceil(self._probability * most_text))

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

        mask, others = np.int32(self._tokenizer.special.mask), self._replacements
        hidden = np.where(chosen & (action < 0.8), mask, token_ids)
        replaced = chosen & (action >= 0.9)
        hidden[replaced] = others[(piece[replaced] * len(others)).astype(int)]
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
        ends = ~eligible | self._tokenizer.is_white_space[token_ids]
        opens = self._tokenizer.starts_word[token_ids] | ends | np.roll(ends, 1, axis=1)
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


class PretrainingBatch(NamedTuple):
    token_ids: np.ndarray  # [rows, length]
    type_ids: np.ndarray  # [rows, length] 0 in segment A, 1 in B
    position_ids: np.ndarray  # [rows, length] from 0 in each pair
    sequence_ids: np.ndarray  # [rows, length] 1 in a row's first pair, 2 in the next; 0 is padding
    mlm_positions: np.ndarray  # [rows, predictions]
    mlm_targets: np.ndarray  # [rows, predictions]
    mlm_weights: np.ndarray  # [rows, predictions]
    cls_positions: np.ndarray  # [rows, slots] One slot in long rows without pairs, as none is read.
    nsp_labels: np.ndarray  # [rows, slots]
    nsp_weights: np.ndarray  # [rows, slots]


class Batches:
    def __init__(
        self,
        text: Text,
        tokenizer: Tokenizer,
        config: ExamplesConfig,
        seed: int,
        whole_sentences: bool = False,
        spans: Sequence[Stretch] = (),
        phases: Sequence[Phase] = (),
    ) -> None:
        """Of all the text, or of one span of it, or of several in the shares of `phases`."""
        whole_sentences |= not config.pack or config.objective == "mlm_sop"
        parts = spans or [(0, len(text.tokens))]
        own = [Epochs(text, config, seed, whole_sentences, span) for span in parts]
        self.epochs: Rows = Mixture(own, phases) if spans and phases else own[0]
        self.text, self._special, self._seed = text, tokenizer.special, seed
        self._mask = Masker(tokenizer, config, self.epochs.most_text)

    def rows(self, first: int, count: int) -> PretrainingBatch:
        """Step `s` of a run with batches of `n` trains on `rows(s * n, n)`."""
        return self.build(self.epochs.rows(first, count), first)

    def one_pass(self, batch_size: int, most_rows: int | None = None) -> Iterator[PretrainingBatch]:
        """Each row of the first epoch once. Empty rows fill the last batch."""
        done = 0
        for number in range(self.epochs.rows_in_epoch // self.epochs.rows_in_block):
            block = self.epochs.block(number)
            end = min(len(block.labels), most_rows - done) if most_rows else len(block.labels)
            for start in range(0, end, batch_size):
                stop = min(start + batch_size, end)
                batch = self.build(Block(*(field[start:stop] for field in block)), done + start)
                yield PretrainingBatch(*(padded(field, batch_size) for field in batch))
            done += end
            if done == most_rows:
                return

    def build(self, block: Block, first_row: int) -> PretrainingBatch:
        rows, slots = block.labels.shape
        length = self.epochs.layout.length
        first_size, second_size = np.diff(block.first)[..., 0], np.diff(block.second)[..., 0]
        first_part = np.where(first_size > 0, first_size + 2, 0)  # [CLS] A [SEP]
        sizes = first_part + np.where(second_size > 0, second_size + 1, 0)  # B [SEP]
        cls_positions = np.where(sizes > 0, sizes.cumsum(axis=1) - sizes, 0)

        # One entry for each real token, in reading order.
        flat_sizes = sizes.ravel()
        pair = np.repeat(np.arange(rows * slots), flat_sizes)
        position = np.arange(len(pair)) - (flat_sizes.cumsum() - flat_sizes)[pair]
        past_first = position - first_part.ravel()[pair]
        source = np.where(
            past_first < 0,
            block.first[..., 0].ravel()[pair] + position - 1,
            block.second[..., 0].ravel()[pair] + past_first,
        )
        ids = self.text.tokens.take(source, mode="clip").astype(np.int32)
        ids[position == 0] = self._special.cls
        ids[(past_first == -1) | (position == flat_sizes[pair] - 1)] = self._special.sep

        real = np.arange(length) < sizes.sum(axis=1, keepdims=True)  # [rows, length]
        planes = np.zeros((4, rows, length), np.int32)
        planes[0] = self._special.pad
        by_token = [ids, past_first >= 0, position, pair % slots + 1]
        for plane, values in zip(planes, by_token, strict=True):
            plane[real] = values
        masked = self._mask(planes[0], self._seed, first_row)
        labels = block.labels[:, : self.epochs.layout.slots or 1]
        return PretrainingBatch(
            masked.token_ids,
            planes[1],
            planes[2],
            planes[3],
            masked.positions,
            masked.targets,
            masked.weights,
            cls_positions[:, : labels.shape[1]].astype(np.int32),
            np.maximum(labels, 0),
            (labels >= 0).astype(np.float32),
        )


def evaluation_batches(
    text: Text,
    tokenizer: Tokenizer,
    objective: str,
    length: int,
    pack: bool = True,
    span: Stretch | None = None,
) -> Batches:
    """The same test for every run: pairs of whole sentences, 15% of tokens masked, a fixed seed."""
    config = ExamplesConfig(
        objective=objective,
        max_seq_length=length,
        masked_lm_prob=EVALUATION_MASKING,
        max_predictions_per_seq=math.ceil(EVALUATION_MASKING * (length - 2)),
        short_seq_prob=0.0,
        pack=pack,
    )
    return Batches(text, tokenizer, config, _EVALUATION_SEED, True, [span] if span else [])


def log_frequencies(counts: np.ndarray) -> np.ndarray:
    """[vocabulary] the log probability of each token to a model that ignores all context."""
    return np.log((counts + 1) / (counts + 1).sum()).astype(np.float32)

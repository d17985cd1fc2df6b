"""What a run keeps for each entry of --input_file: its tokens so far, and its held-out text."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertpre.config import Config
from bertpre.dataset.batches import Batches, PretrainingBatch, evaluation_batches, padded
from bertpre.dataset.mixture import Mixture, Phase, tokens_by_source
from bertpre.dataset.store import Store, Text
from bertpre.run.checkpoints import State
from bertpre.run.metrics import Record
from bertpre.run.mixture import tokens_so_far
from bertpre.vocab import Tokenizer

log = logging.getLogger(__name__)


class Sources:
    """Tokens are counted without weights too, since a later phase may have some."""

    def __init__(self, store: Store, tokenizer: Tokenizer, config: Config, state: State) -> None:
        """`state` is that of the checkpoint to resume from."""
        self.shares, self._batch_size = config.corpus.shares, config.training.train_batch_size
        self._store, self._tokenizer, self._config = store, tokenizer, config
        spans = store.spans("train")
        self._ends = np.array([end for _, end in spans])
        self._is_counted = len(spans) > 1 or bool(self.shares)
        self._tokens = np.array(tokens_so_far(state, [end - start for start, end in spans]))
        self._ahead: dict[int, np.ndarray] = {}  # by step, for the batches that are made already

        self._phases = [Phase(row, tuple(shares)) for row, shares in state.phases or [(0, ())]]
        self.has_changed = self._phases[-1].shares != self.shares
        if self.has_changed:
            self._phases.append(Phase(state.step * self._batch_size, self.shares))
        seed, spans = config.training.random_seed, spans if self.shares else []
        self.train = Batches(
            store.train, tokenizer, config.examples, seed, False, spans, self._phases
        )

    def note(self, step: int) -> None:
        """On the thread that makes batches, where the step's rows are at hand."""
        if self._is_counted:
            rows = self.train.epochs.rows(step * self._batch_size, self._batch_size)
            self._ahead[step] = tokens_by_source(rows, self._ends)

    def count(self, state: State) -> None:
        """After a step."""
        if self._is_counted:
            self._tokens += self._ahead.pop(state.step - 1)
            state.source_tokens, state.phases = self._tokens.tolist(), self._phases

    def heldout(self) -> Batches:
        """The text of --eval_file, or else all that is held out, or else the training text."""
        store = self._store
        text = store.heldout if len(store.heldout.tokens) else store.train
        start = store.spans("heldout")[-1][1] if self.has_eval_file else 0
        return self._evaluated(text, start, len(text.tokens))

    @property
    def has_eval_file(self) -> bool:
        return self._store.record["heldout_by"] == "eval_file"

    def _evaluated(self, text: Text, start: int, end: int) -> Batches:
        examples = self._config.examples
        objective, length = examples.objective, examples.max_seq_length
        return evaluation_batches(text, self._tokenizer, objective, length, span=(start, end))

    def heldout_of_each(self) -> list[list[PretrainingBatch]]:
        """The sources have equal parts of --max_eval_sequences. There are none without weights."""
        size, most = self._config.training.eval_batch_size, self._config.training.max_eval_sequences
        text, spans = self._store.heldout, self._store.spans("heldout") if self.shares else []
        for name, (start, end) in zip(self._config.corpus.input_file, spans, strict=False):
            if start == end:
                log.warning(
                    "%s has no held-out text, so it gets no loss of its own. It is too short, or "
                    "was prepared without --input_weights.", name,
                )  # fmt: skip
        return [
            list(self._evaluated(text, a, b).one_pass(size, math.ceil(most / len(spans))))
            if b > a
            else []
            for a, b in spans
        ]

    def records(self, scores: Sequence[Record], name: str) -> list[Record]:
        """`by_source`, with the held-out score of this `name`. JSON has no NaN."""
        mixture = self.train.epochs
        assert isinstance(mixture, Mixture)
        return [
            {
                "weight": share,
                "tokens": tokens,
                "epoch": tokens / (own.rows_in_epoch * own.tokens_in_row),
                name: x if (x := score.get(name)) is not None and math.isfinite(x) else None,
            }
            for share, tokens, own, score in zip(
                self.shares, self._tokens.tolist(), mixture.sources, scores, strict=True
            )
        ]


def widen_alike(groups: Sequence[list[Any]]) -> None:
    """Pads the batches in these lists to one shape, so that evaluating compiles once."""
    widths = np.max([[x.shape[1] for x in batch] for group in groups for batch in group], axis=0)
    for group in groups:
        group[:] = [
            batch._make(padded(x, n, axis=1) for x, n in zip(batch, widths, strict=True))
            for batch in group
        ]

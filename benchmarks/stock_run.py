"""Trains stock transformers for a number of minutes, and records its held-out loss as it goes."""

import dataclasses
import time
from collections.abc import Iterator

import torch

from benchmarks import peers
from bertpre.config.resolved import Pretraining
from bertpre.dataset.store import Store
from bertpre.vocab.tokenizer import Tokenizer

_WARMUP_FRACTION = 0.06


def train_stock(
    config: Pretraining,
    store: Store,
    tokenizer: Tokenizer,
    rate: float,
    minutes: float,
    points: int,
) -> Iterator[dict[str, float]]:
    """The rate rises, then falls linearly to zero at the end. Judging is not timed."""
    torch.manual_seed(0)
    model_config = dataclasses.replace(config.model, vocab_size=len(tokenizer))
    model = peers.new_model(model_config, dropout=0.1)
    batches = peers.padded_batches(store.train, tokenizer, config.examples, 32)
    step = peers.stock_step(model, batches, tokenizer)
    seconds, tokens = 0.0, 0
    for point in range(1, points + 1):
        while (done := seconds / (60 * minutes)) < point / points:
            started = time.perf_counter()
            tokens += step(rate * min(done / _WARMUP_FRACTION, (1 - done) / (1 - _WARMUP_FRACTION)))
            seconds += time.perf_counter() - started
        scores = peers.judge(model, store.heldout, tokenizer, model_config.max_position_embeddings)
        yield {"learning_rate": rate, "seconds": seconds, "tokens": tokens, **scores}

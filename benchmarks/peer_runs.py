"""Trains a peer to the end of its budget, and records its held-out loss as it goes."""

import time
from typing import Any, NamedTuple

import torch

from benchmarks import peers
from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.store import Store
from bertpre.vocab import Tokenizer

_WARMUP_FRACTION = 0.06


class Trial(NamedTuple):
    peer: str  # stock or modernbert
    learning_rate: float
    batch_size: int = 32
    precision: str = "float32"
    tokens: float = float("inf")  # the budget, or
    minutes: float = float("inf")


def train_peer(
    trial: Trial, resolved: Resolved[Config], store: Store, tokenizer: Tokenizer, points: int
) -> list[dict[str, Any]]:
    """The learning rate rises, then falls linearly to zero at the end. Judging is not timed."""
    torch.manual_seed(0)
    architecture, examples = resolved.model, resolved.config.examples
    # With our 30% masking, which is ModernBERT's own. Stock masks 15% again, in its collator.
    batches = peers.padded_batches(store.train, tokenizer, examples, trial.batch_size)
    if trial.peer == "stock":
        model = peers.new_model(architecture, dropout=0.1)
        step = peers.stock_step(model, batches, tokenizer, trial.precision)
    else:
        model = peers.new_modernbert(architecture, tokenizer)
        step = peers.modernbert_step(model, batches, trial.precision)
    seconds, tokens, curve = 0.0, 0, []
    for point in range(1, points + 1):
        while (done := max(seconds / 60 / trial.minutes, tokens / trial.tokens)) < point / points:
            started = time.perf_counter()
            fraction = min(done / _WARMUP_FRACTION, (1 - done) / (1 - _WARMUP_FRACTION))
            tokens += step(trial.learning_rate * fraction)
            seconds += time.perf_counter() - started
        scores = peers.judge(model, store.heldout, tokenizer, architecture.max_position_embeddings)
        curve.append(trial._asdict() | {"seconds": seconds, "tokens": tokens, **scores})
    return curve

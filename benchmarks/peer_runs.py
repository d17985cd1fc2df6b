"""Trains a peer to the end of its budget, and judges it, or our export, on held-out text."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks import peers
from bertpre.config import Config, ExamplesConfig
from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import Batches, PretrainingBatch, evaluation_batches
from bertpre.dataset.store import Store, Text
from bertpre.vocab import Tokenizer

_WARMUP_FRACTION = 0.06


class Trial(NamedTuple):
    peer: str  # stock, modernbert, or muon: ModernBERT with that optimizer
    learning_rate: float
    batch_size: int = 32
    precision: str = "float32"
    tokens: float = float("inf")  # the budget, or
    minutes: float = float("inf")


def padded_batches(
    text: Text, tokenizer: Tokenizer, examples: ExamplesConfig, size: int
) -> Iterator[PretrainingBatch]:
    """One pair a row. Pairs run to the row's end where they can, as Google's builder makes them."""
    batches = Batches(text, tokenizer, dataclasses.replace(examples, pack=False), seed=0)
    batches.epochs.layout = batches.epochs.layout._replace(whole_sentences=False)
    return (batches.rows(first, size) for first in itertools.count(0, size))


@torch.no_grad()
def judge(model: Any, text: Text, tokenizer: Tokenizer, length: int) -> dict[str, float]:
    """Held-out MLM loss and NSP accuracy, on the first 2,048 padded pairs."""
    model.eval()
    loss = targets = right = pairs = 0.0
    heldout = evaluation_batches(text, tokenizer, "mlm_nsp", length, pack=False)
    for batch in (peers.tensors(x._asdict()) for x in heldout.one_pass(32, most_rows=2048)):
        mlm, nsp = peers.masked_logits(model, batch)
        losses = functional.cross_entropy(mlm, batch.mlm_targets.flatten(), reduction="none")
        loss += float(losses @ batch.mlm_weights.flatten())
        right += float((nsp.argmax(1) == batch.nsp_labels[:, 0]).float() @ batch.nsp_weights[:, 0])
        targets += float(batch.mlm_weights.sum())
        pairs += float(batch.nsp_weights.sum())
    return {"mlm_loss": loss / targets, "nsp_accuracy": right / pairs}


def train_peer(
    trial: Trial, resolved: Resolved[Config], store: Store, tokenizer: Tokenizer, points: int
) -> list[dict[str, Any]]:
    """The learning rate rises, then falls linearly to zero at the end. Judging is not timed."""
    torch.manual_seed(0)
    architecture, examples = resolved.model, resolved.config.examples
    # With our 30% masking, which is ModernBERT's own. Stock masks 15% again, in its collator.
    batches = padded_batches(store.train, tokenizer, examples, trial.batch_size)
    if trial.peer == "stock":
        model = peers.new_model(architecture, dropout=0.1)
        step = peers.stock_step(model, batches, tokenizer, trial.precision)
    else:
        model = peers.new_modernbert(architecture, tokenizer)
        step = peers.modernbert_step(model, batches, trial.precision, trial.peer == "muon")
    seconds, tokens, curve = 0.0, 0, []
    for point in range(1, points + 1):
        while (done := max(seconds / 60 / trial.minutes, tokens / trial.tokens)) < point / points:
            started = time.perf_counter()
            fraction = min(done / _WARMUP_FRACTION, (1 - done) / (1 - _WARMUP_FRACTION))
            tokens += step(trial.learning_rate * fraction)
            seconds += time.perf_counter() - started
        scores = judge(model, store.heldout, tokenizer, architecture.max_position_embeddings)
        curve.append(trial._asdict() | {"seconds": seconds, "tokens": tokens, **scores})
    return curve

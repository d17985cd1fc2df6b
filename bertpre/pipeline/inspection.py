"""Shows what a run would do and what it trains on, without writing anything. No TensorFlow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bertpre.config import CorpusConfig
from bertpre.config.hardware import Hardware
from bertpre.config.resolve import Data, steps_within
from bertpre.config.resolved import Pretraining
from bertpre.corpus.reader import Corpus
from bertpre.corpus.splitting import shards, split_shard
from bertpre.dataset.batches import Batch, Batches
from bertpre.dataset.store import RECORD, open_store, store_warnings
from bertpre.pipeline.data import open_checked_store
from bertpre.pipeline.plan import Plan
from bertpre.pipeline.sizing import text_tokens
from bertpre.progress import Progress
from bertpre.vocab.files import read_tokenizer
from bertpre.vocab.tokenizer import Tokenizer

_ROWS_MEASURED = 2048
_EXAMPLES_SHOWN = 3
_LABELS = {"mlm_nsp": ("B follows A", "B is random"), "mlm_sop": ("in order", "swapped")}


class Forecast(NamedTuple):
    config: Pretraining
    corpus_tokens: int
    is_estimate: bool
    planned_tokens: float
    memory_bytes: float  # on each device


def forecast(plan: Plan[Pretraining], hardware: Hardware) -> Forecast:
    if is_prepared := (plan.run.data / RECORD).exists():
        store = open_store(plan.run.data, check=())
        data = Data(len(store.counts), len(store.train.tokens))
    else:
        data = Data(plan.config.vocab.vocab_size, text_tokens(plan))
    config = plan.resolve(data, hardware)
    step, training = config.step, config.training
    step_tokens = step.batch_size * step.length
    steps = steps_within(training.budget, data.tokens / step_tokens, step, hardware)
    micro_batches = training.replicas * training.gradient_accumulation_steps
    memory = hardware.memory(step, math.ceil(step.batch_size / micro_batches))
    return Forecast(config, data.tokens, not is_prepared, steps * step_tokens, memory)


def inspect_text(
    config: CorpusConfig, dump: Callable[[str], object] | None = None
) -> dict[str, Any]:
    """`dump` is given the text as read: a sentence a line, a blank line between documents."""
    corpus, is_first = Corpus(config), True
    with Progress("Reading") as progress:
        for shard in shards(corpus.passages()):
            sentences = split_shard(shard, config)
            corpus.summary.count_sentences(sentences.characters, sentences.document_starts)
            corpus.summary.garbled += sentences.garbled
            if dump:
                lines = [f"{text.strip()}\n" for text in sentences.texts]
                for index in sentences.document_starts[is_first:]:
                    lines[index] = f"\n{lines[index]}"
                dump("".join(lines))
            else:
                progress.update(corpus.share_read)
            is_first = False
    return corpus.summary.finish()


def inspect_run(plan: Plan[Pretraining]) -> dict[str, Any]:
    """The facts of the run's text, and of the first sequences that it trains on."""
    config = plan.config
    store, tokenizer = open_checked_store(plan.run), read_tokenizer(plan.run.vocab)
    batches = Batches(store.train, tokenizer, config.examples, config.training.random_seed)
    batch = batches.rows(0, min(_ROWS_MEASURED, batches.epochs.rows_in_epoch))
    facts, tokens = store.record["corpus"], len(store.train.tokens)
    of_input = tokens
    if store.record["heldout_by"] != "eval_file":
        of_input += len(store.heldout.tokens)
    labelled = batch.nsp_weights > 0
    rows = range(min(_EXAMPLES_SHOWN, len(batch.token_ids)))
    return dict(facts) | {
        "warnings": store_warnings(store, tokenizer, config.examples.objective),
        "vocab_size": len(tokenizer),
        "train_tokens": tokens,
        "heldout_tokens": len(store.heldout.tokens),
        "characters_per_token": facts["characters"] / of_input,
        "byte_fallback_share": float(store.counts[tokenizer.is_byte].sum() / tokens),
        "nsp_random_share": float(batch.nsp_labels[labelled].mean()) if labelled.any() else None,
        "nsp_labelled_share": float(labelled.sum() / batch.sequence_ids.max(axis=1).sum()),
        "padding_share": float((batch.sequence_ids == 0).mean()),
        "masked_share": float(batch.mlm_weights.sum() / (batch.sequence_ids > 0).sum()),
        "examples": [_example(batch, row, tokenizer, config.examples.objective) for row in rows],
    }


def _example(batch: Batch, row: int, tokenizer: Tokenizer, objective: str) -> dict[str, Any]:
    """A sequence's first pair."""
    length = int((batch.sequence_ids[row] == 1).sum())
    masked = np.flatnonzero((batch.mlm_weights[row] > 0) & (batch.mlm_positions[row] < length))
    has_label = batch.nsp_weights[row, 0] > 0
    return {
        "text": tokenizer.decode(batch.token_ids[row, :length].tolist()),
        "targets": [tokenizer.tokens[i] for i in batch.mlm_targets[row, masked]],
        "label": _LABELS[objective][batch.nsp_labels[row, 0]] if has_label else None,
    }

"""What a run would do, worked out without writing anything."""

from typing import NamedTuple

from bertpre.config import Architecture, Config
from bertpre.config.recipes import planned_tokens, with_recipe
from bertpre.corpus.reader import Corpus
from bertpre.dataset.store import RECORD, open_store
from bertpre.pipeline.session import accumulation_steps
from bertpre.pipeline.settings import Plan
from bertpre.training.devices import Devices
from bertpre.training.loop import check_names

_BYTES_PER_TOKEN = 4.1  # of UTF-8; English gives 3.9 and Korean 4.3, with 8,192 pieces
_SAMPLE_BYTES = 1 << 25
_RUNTIME_BYTES = 8e8


class Forecast(NamedTuple):
    config: Config
    devices: str
    parameters: int
    corpus_tokens: int
    is_estimate: bool
    planned_tokens: float
    memory_bytes: float  # on each device


def forecast(plan: Plan[Config]) -> Forecast:
    devices = Devices.planned(plan.config.devices)
    check_names(plan.config)
    vocab_size, is_prepared = plan.config.vocab.vocab_size or 0, (plan.run.data / RECORD).exists()
    if is_prepared:
        store = open_store(plan.run.data, check=())
        vocab_size, tokens = len(store.counts), len(store.train.tokens)
    else:
        tokens = _estimate_tokens(Corpus(plan.config.corpus))
    config = with_recipe(plan.config, vocab_size, tokens, devices.flops_per_second)
    shape = Architecture.of(config.as_dict() | {"vocab_size": vocab_size})
    planned = planned_tokens(config, shape, tokens, devices.flops_per_second)
    memory = _memory(config, shape, devices)
    return Forecast(
        config, str(devices), shape.parameters, tokens, not is_prepared, planned, memory
    )


def _estimate_tokens(corpus: Corpus) -> int:
    size = 0
    for passage in corpus.passages():
        size += sum(len(paragraph.encode()) for paragraph in passage.paragraphs)
        if size > _SAMPLE_BYTES and corpus.share_read:
            return round(size / corpus.share_read / _BYTES_PER_TOKEN)
    return max(1, round(size / _BYTES_PER_TOKEN))


def _memory(config: Config, shape: Architecture, devices: Devices) -> float:
    """Weights, two moments and two gradients in float32, and the activations of one part."""
    values = config.as_dict()
    rows, length = values["train_batch_size"], values["max_seq_length"]
    logits = values["masked_lm_prob"] * shape.vocab_size
    parts = values["gradient_accumulation_steps"] or accumulation_steps(
        shape, rows, length, logits, devices
    )
    kept = shape.activations(length)
    if config.devices.recompute_activations:
        kept = kept // shape.num_hidden_layers + shape.num_hidden_layers * shape.hidden_size
    per_token = kept * (4 if devices.precision == "float32" else 2) + 2 * 4 * logits
    tokens = max(1, rows / devices.replicas / parts) * length
    return float(_RUNTIME_BYTES + 20 * shape.parameters + tokens * per_token)

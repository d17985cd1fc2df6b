"""Estimates the size of the text, and sizes the model for `--preset=auto`. No TensorFlow."""

import logging

from bertpre.config import Config
from bertpre.config.auto import choose_sizes
from bertpre.config.hardware import Hardware
from bertpre.config.resolved import Pretraining
from bertpre.corpus.reader import Corpus
from bertpre.dataset.store import RECORD, open_store
from bertpre.pipeline.plan import Plan
from bertpre.vocab.files import read_vocabulary_record

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4.1  # of UTF-8; English gives 3.9 and Korean 4.3, with 8,192 ids
_SAMPLE_BYTES = 1 << 23


def text_tokens(plan: Plan[Pretraining]) -> int:
    """Those of the token store or, before there is one, an estimate."""
    if (plan.run.data / RECORD).exists():
        return len(open_store(plan.run.data, check=()).train.tokens)
    corpus, size = Corpus(plan.config.corpus), 0
    for passage in corpus.passages():
        size += sum(len(paragraph.encode()) for paragraph in passage.paragraphs)
        if size > _SAMPLE_BYTES and corpus.share_read:
            return round(size / corpus.share_read / _BYTES_PER_TOKEN)
    return max(1, round(size / _BYTES_PER_TOKEN))


def is_undecided(plan: Plan[Pretraining]) -> bool:
    is_auto = isinstance(plan.asked, Config) and plan.asked.model.preset == "auto"
    return is_auto and not (plan.resumes or plan.start or plan.asked.as_dict()["bert_config_file"])


def choose(plan: Plan[Pretraining], hardware: Hardware) -> None:
    """Puts the sizes into the plan. A vocabulary that the run has already learned stays."""
    values, tokens = plan.asked.as_dict(), text_tokens(plan)
    sizes = choose_sizes(values, tokens, hardware)
    if plan.run.vocab.exists() and not values["vocab_size"]:
        learned = read_vocabulary_record(plan.run.vocab)["made_from"]["settings"]
        sizes["vocab_size"] = learned.get("vocab_size", sizes["vocab_size"])
    plan.asked = plan.asked.with_derived(sizes)
    plan.config = plan.resolve(None, hardware)
    model = plan.config.model
    log.info(
        "--preset=auto, for about %s tokens of text at %s GFLOP/s: %d layers, a hidden size of %d "
        "and a vocabulary of %s.",
        f"{tokens:,}", f"{hardware.flops_per_second / 1e9:,.0f}", model.num_hidden_layers,
        model.hidden_size, f"{model.vocab_size:,}",
    )  # fmt: skip

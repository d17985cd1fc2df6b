"""The recipes: the learning rate, optimizer, schedule and dropout of a run that names none."""

import math
from collections.abc import Callable
from typing import Any

from bertpre.config.bert import BertConfig

Defaults = dict[str, Any]  # by the settings' keys

_EPOCHS_WITHOUT_DROPOUT = 8


def _adamw(learning_rate: float, warmup_steps: int) -> Defaults:
    return {
        "optimizer": "adamw",
        "learning_rate": learning_rate,
        "embedding_rate_share": 1.0,
        "head_rate_share": 1.0,
        "schedule": "linear",
        "num_warmup_steps": warmup_steps,
    }


def classic(model: BertConfig, steps: float) -> Defaults:
    """Devlin et al. (2019). Their learning rate of 1e-4 was for base; smaller models take more."""
    learning_rate = 1e-4 if model.hidden_size > 512 else round(0.128 / model.hidden_size, 5)
    dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return _adamw(learning_rate, min(10_000, math.ceil(0.1 * steps))) | dropout


def fast(
    model: BertConfig, steps: float, epochs: float, optimizer: str, from_counts: bool
) -> Defaults:
    """Tuned on tiny and mini. To be cautious, a larger or longer run gets a lower learning rate."""
    by_size, by_depth = min(1.0, 128 / model.hidden_size), min(1.0, 2 / model.num_hidden_layers)
    peak = 6e-3 * by_size**0.75 if optimizer == "muon" else 3e-3 * by_size
    return {
        "optimizer": "muon",
        "learning_rate": _rounded(peak * by_depth**0.25 * min(1.0, 1000 / steps) ** 0.25),
        "embedding_rate_share": 0.2 if from_counts else 0.5,
        "head_rate_share": 0.1,
        "schedule": "wsd",
        "num_warmup_steps": min(2000, math.ceil(0.04 * steps)),
        "hidden_dropout_prob": 0.1 if epochs > _EPOCHS_WITHOUT_DROPOUT else 0.0,
        "attention_probs_dropout_prob": 0.0,
    }


def continued(model: BertConfig, steps: float) -> Defaults:
    """Gentle enough to keep what a trained model knows: 1e-4 for base, as in the paper."""
    return _adamw(_rounded(1e-4 * 768 / model.hidden_size), min(2000, math.ceil(0.06 * steps)))


def distillation(model: BertConfig, steps: float) -> Defaults:
    """5e-4 at a hidden size of 384. The targets are exact, so there is no dropout."""
    learning_rate = _rounded(min(1e-3, 5e-4 * 384 / model.hidden_size))
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return _adamw(learning_rate, min(2000, math.ceil(0.06 * steps))) | dropout


def finetuning(model: BertConfig, steps: float, task: str | None, is_embedder: bool) -> Defaults:
    """The learning rate falls with the hidden size and the depth, to 3e-5 for base."""
    by_depth = max(1.0, 12 / max(2, model.num_hidden_layers)) ** 0.7
    learning_rate = min(1.5e-3, 3e-5 * (768 / model.hidden_size) ** 1.3 * by_depth)
    if task == "embedding":  # a model that embeds well already is easily spoiled
        learning_rate /= 6 if is_embedder else 2
    return _adamw(_rounded(learning_rate), math.ceil(0.06 * steps))


def finetuning_batch_size(model: BertConfig, examples: int, task: str | None) -> int:
    if task == "embedding" and examples < 2000:
        return 32  # the batch is its negatives
    return 16 if examples < 2000 else 64 if examples >= 15_000 and model.hidden_size <= 256 else 32


def finetuning_epochs(steps_in_epoch: int, task: str | None) -> int:
    """Small files get more, and so do tags, which are many to an example."""
    if task == "token_classification":
        return min(20, max(3, math.ceil(1000 / steps_in_epoch)))
    if task == "embedding":
        return min(10, max(1, round(200 / steps_in_epoch)))
    return min(20, max(2 if steps_in_epoch >= 250 else 3, math.ceil(400 / steps_in_epoch)))


def adam_arguments(is_classic: bool) -> dict[str, float]:
    """For pretraining with Adam or one of its kin."""
    return {"beta_2": 0.999, "epsilon": 1e-6} if is_classic else {"beta_2": 0.98, "epsilon": 1e-8}


def softmax_samples(model: BertConfig) -> int:
    """Enough to learn as much as from the whole vocabulary. 0 where that is no larger."""
    samples = 1024 * math.ceil(model.hidden_size / 128)
    return samples if 2 * samples <= model.vocab_size else 0


def batch_size(model: BertConfig) -> int:
    return 32 if model.hidden_size <= 256 else 64 if model.hidden_size <= 512 else 256


def halved_batch_size(
    size: int, smallest: int, steps_at: Callable[[int], float], wanted: int
) -> int:
    """Halved until the run has `wanted` steps, since a short run gains from many small steps."""
    while size > smallest and steps_at(size) < wanted:
        size //= 2
    return size


def _rounded(learning_rate: float) -> float:
    return float(f"{learning_rate:.2g}")

"""The recipes: the learning rate, optimizer, schedule and dropout of a run that names none."""

import math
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


def finetuning(model: BertConfig, steps: float) -> Defaults:
    """The learning rate falls with the hidden size, to 3e-5 for base."""
    learning_rate = min(5e-4, 3e-5 * (768 / model.hidden_size) ** 1.3)
    return _adamw(_rounded(learning_rate), math.ceil(0.06 * steps))


def adam_arguments(is_classic: bool) -> dict[str, float]:
    """For pretraining with Adam or one of its kin."""
    return {"beta_2": 0.999, "epsilon": 1e-6} if is_classic else {"beta_2": 0.98, "epsilon": 1e-8}


def softmax_samples(model: BertConfig) -> int:
    """Enough to learn as much as from the whole vocabulary. 0 where that is no larger."""
    samples = 1024 * math.ceil(model.hidden_size / 128)
    return samples if 2 * samples <= model.vocab_size else 0


def batch_size(model: BertConfig) -> int:
    return 32 if model.hidden_size <= 256 else 64 if model.hidden_size <= 512 else 256


def _rounded(learning_rate: float) -> float:
    return float(f"{learning_rate:.2g}")

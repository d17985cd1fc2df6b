"""Works out a run's budget, batch, optimizer and dropout, once its data is known."""

import math
from typing import Any

from bertpre.config.architecture import Architecture
from bertpre.config.config import BUDGETS, Config, FinetuneConfig

_TOKENS_PER_PARAMETER = 20
_FEWEST_STEPS = 1000
_MOST_DEFAULT_EPOCHS = 40
_EPOCHS_WITHOUT_DROPOUT = 8


def with_recipe(config: Config, vocab_size: int, tokens: int, flops_per_second: float) -> Config:
    """Fills in the rest, for a corpus of `tokens` and a device of about this speed."""
    shape = Architecture.of(config.as_dict() | {"vocab_size": vocab_size})
    if not any(getattr(config.training, name) for name in BUDGETS):
        wanted = _TOKENS_PER_PARAMETER * shape.parameters / tokens
        config = config.replace(num_train_epochs=min(_MOST_DEFAULT_EPOCHS, math.ceil(wanted)))
    is_classic = config.model.recipe == "classic"
    sized = config.fill({"train_batch_size": _batch_size(shape)})
    planned = planned_tokens(sized, shape, tokens, flops_per_second)
    rows, length = _batch_size(shape), config.examples.max_seq_length or 1
    # A short run gains more from many small steps. A budget in steps leaves nothing to trade.
    while rows > 16 and planned / (rows * length) < _FEWEST_STEPS:
        if is_classic or config.training.num_train_steps:
            break
        rows //= 2
    config = config.fill({"train_batch_size": rows})
    steps = planned / ((config.training.train_batch_size or 1) * length)
    optimizer = (config.optimization.optimizer or "").lower()
    if is_classic:
        recipe = _classic(shape, steps)
    else:
        recipe = _fast(shape, steps, planned / tokens, optimizer or "muon")
    if config.model.init_checkpoint:
        recipe |= _continued(shape, steps)
    config = config.fill(recipe)
    if (optimizer or recipe["optimizer"]) in ("adamw", "adam", "lamb", "adamp"):
        moments = {"beta_2": 0.999 if is_classic else 0.98, "epsilon": 1e-6 if is_classic else 1e-8}
        config = config.replace(optimizer_args=moments | config.optimization.optimizer_args)
    return config


def planned_tokens(
    config: Config, shape: Architecture, tokens: int, flops_per_second: float
) -> float:
    """For a budget in minutes, an estimate."""
    values = config.as_dict()
    flops = shape.training_flops(values["max_seq_length"], values["masked_lm_prob"])
    tokens_in_one = {
        "num_train_steps": values["train_batch_size"] * values["max_seq_length"],
        "num_train_epochs": tokens,
        "max_minutes": 60 * flops_per_second / flops,
    }
    return min(values[name] * tokens_in_one[name] for name in BUDGETS if values[name])


def _batch_size(shape: Architecture) -> int:
    return 32 if shape.hidden_size <= 256 else 64 if shape.hidden_size <= 512 else 256


def _classic(shape: Architecture, steps: float) -> dict[str, Any]:
    """Devlin et al. (2019). Their rate of 1e-4 was for base; narrower models take more."""
    return {
        "optimizer": "adamw",
        "learning_rate": 1e-4 if shape.hidden_size > 512 else round(0.128 / shape.hidden_size, 5),
        "embedding_rate_share": 1.0,
        "head_rate_share": 1.0,
        "schedule": "linear",
        "num_warmup_steps": min(10_000, math.ceil(0.1 * steps)),
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    }


def _fast(shape: Architecture, steps: float, epochs: float, optimizer: str) -> dict[str, Any]:
    """Tuned on tiny. The rate falls with width, depth and the run's length, to be cautious."""
    width, depth = min(1.0, 128 / shape.hidden_size), min(1.0, 2 / shape.num_hidden_layers)
    rate = 6e-3 * width**0.75 if optimizer == "muon" else 3e-3 * width
    return {
        "optimizer": "muon",
        "learning_rate": _rounded(rate * depth**0.25 * min(1.0, 1000 / steps) ** 0.25),
        "embedding_rate_share": 0.5,
        "head_rate_share": 0.1,
        "schedule": "wsd",
        "num_warmup_steps": min(2000, math.ceil(0.04 * steps)),
        "hidden_dropout_prob": 0.1 if epochs > _EPOCHS_WITHOUT_DROPOUT else 0.0,
        "attention_probs_dropout_prob": 0.0,
    }


def _continued(shape: Architecture, steps: float) -> dict[str, Any]:
    """Gentle enough to keep what a trained model knows: 1e-4 for base, as in the paper."""
    return {
        "optimizer": "adamw",
        "learning_rate": _rounded(1e-4 * 768 / shape.hidden_size),
        "embedding_rate_share": 1.0,
        "head_rate_share": 1.0,
        "schedule": "linear",
        "num_warmup_steps": min(2000, math.ceil(0.06 * steps)),
    }


def with_finetuning_recipe(
    config: FinetuneConfig, shape: Architecture, rows: int, length: int, flops_per_second: float
) -> FinetuneConfig:
    """Small tables get more epochs. The rate falls with the width, to 3e-5 for base.

    `length` is that of a usual row, in tokens.
    """
    config = config.fill({"train_batch_size": 32})
    steps_in_epoch = math.ceil(rows / (config.training.train_batch_size or 1))
    if not any(getattr(config.training, name) for name in BUDGETS):
        config = config.replace(num_train_epochs=min(20, max(3, math.ceil(500 / steps_in_epoch))))
    training = config.training
    flops_in_step = (training.train_batch_size or 1) * length * shape.training_flops(length, 0)
    steps = min(
        training.num_train_steps or (training.num_train_epochs or 3) * steps_in_epoch,
        60 * (training.max_minutes or math.inf) * flops_per_second / flops_in_step,
    )
    return config.fill(
        {
            "optimizer": "adamw",
            "learning_rate": _rounded(min(5e-4, 3e-5 * (768 / shape.hidden_size) ** 1.3)),
            "embedding_rate_share": 1.0,
            "head_rate_share": 1.0,
            "schedule": "linear",
            "num_warmup_steps": math.ceil(0.06 * steps),
        }
    )


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")

"""The rules behind the defaults: a model's size, learning rate, optimizer, batch and dropout."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bertpre.config import BUDGETS, PRESETS, Budget, Preset
from bertpre.config.hardware import Hardware, Workload
from bertpre.models import ARCHITECTURES
from bertpre.models.architecture import Architecture

Defaults = dict[str, Any]  # by the settings' names

BOW_LOSS_WEIGHT = 1.0  # more costs MLM loss
_EPOCHS_WITHOUT_DROPOUT = 8
_USUAL_LENGTH, _TUNED_STEP_TOKENS = 128, 2048
# Width pays before depth does, since the embeddings start from counts.
_LADDER = [
    PRESETS["tiny"],
    Preset(2, 256, 4, 1024, vocab_size=16384),
    PRESETS["mini"],
    Preset(4, 384, 6, 1536, vocab_size=24576),
    *(PRESETS[name] for name in ("small", "medium", "base", "large")),
]
_EVEN_PARAMETERS = 2.5e6  # an encoder of this size needs as many tokens; a larger one, more each
_MOST_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_HEAD_START = 5e5  # tokens that a model need not see, since it starts from counts
_USEFUL_EPOCHS, _TOKENS_PER_ENTRY = 10, 100
_MINUTES_WITHOUT_BUDGET = 20


def architecture_of(values: Mapping[str, Any]) -> type[Architecture]:
    """Of a new model."""
    return ARCHITECTURES[values["architecture"] or "bert"]


def sizes_of(preset: Preset, kind: type[Architecture]) -> Defaults:
    """A gated feed-forward has a third matrix, so it is narrower for as many parameters."""
    inner = preset.intermediate_size
    if kind.is_gated:
        inner = 32 * round(inner * 2 / 3 / 32)
    return preset._asdict() | {"intermediate_size": inner}


def _adamw(learning_rate: float, warmup_steps: int) -> Defaults:
    return {
        "optimizer": "adamw",
        "learning_rate": learning_rate,
        "embedding_lr_multiplier": 1.0,
        "head_lr_multiplier": 1.0,
        "schedule": "linear",
        "num_warmup_steps": warmup_steps,
    }


def classic(model: Architecture, steps: float) -> Defaults:
    """Devlin et al. (2019). Their learning rate of 1e-4 was for base; smaller models take more."""
    learning_rate = 1e-4 if model.hidden_size > 512 else round(0.128 / model.hidden_size, 5)
    dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return _adamw(learning_rate, min(10_000, math.ceil(0.1 * steps))) | dropout


def fast(
    model: Architecture,
    steps: float,
    step_tokens: int,
    epochs: float,
    optimizer: str,
    from_counts: bool,
) -> Defaults:
    """Tuned on tiny and mini. To be cautious, a larger or longer run gets a lower learning rate."""
    by_size, by_depth = min(1.0, 128 / model.hidden_size), min(1.0, 2 / model.num_hidden_layers)
    peak = 6e-3 * by_size**0.75 if optimizer == "muon" else 3e-3 * by_size
    peak *= min(1.0, step_tokens / _TUNED_STEP_TOKENS) ** 0.5  # a smaller batch is noisier
    # Adam moves a rare token far on one sighting, which a short run has no time to make up for.
    for_counts = min(0.2, max(0.1, 0.1 * math.sqrt(steps / 500)))
    return {
        "optimizer": "muon",
        "learning_rate": _rounded(peak * by_depth**0.25 * min(1.0, 1000 / steps) ** 0.25),
        "embedding_lr_multiplier": _rounded(for_counts) if from_counts else 0.5,
        "head_lr_multiplier": 0.1,
        "schedule": "wsd",
        "num_warmup_steps": min(2000, math.ceil(0.04 * steps)),
        "hidden_dropout_prob": 0.1 if epochs > _EPOCHS_WITHOUT_DROPOUT else 0.0,
        "attention_probs_dropout_prob": 0.0,
    }


def continued(model: Architecture, steps: float, step_tokens: int) -> Defaults:
    """Gentle enough to keep what a trained model knows: 1e-4 for base, as in the paper.

    A batch below the usual one is noisier, and that rate would then raise a good model's loss.
    """
    usual_tokens = pretraining_batch_size(model, _USUAL_LENGTH) * _USUAL_LENGTH
    learning_rate = 1e-4 * 768 / model.hidden_size * min(1.0, step_tokens / usual_tokens) ** 0.5
    return _adamw(_rounded(learning_rate), min(2000, math.ceil(0.06 * steps)))


def distillation(model: Architecture, steps: float) -> Defaults:
    """5e-4 at a hidden size of 384. The targets are exact, so there is no dropout."""
    learning_rate = _rounded(min(1e-3, 5e-4 * 384 / model.hidden_size))
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return _adamw(learning_rate, min(2000, math.ceil(0.06 * steps))) | dropout


def finetuning(model: Architecture, steps: float, factor: float) -> Defaults:
    """The learning rate falls with the hidden size and the depth, to 3e-5 for base."""
    by_depth = max(1.0, 12 / max(2, model.num_hidden_layers)) ** 0.7
    learning_rate = min(1.5e-3, 3e-5 * (768 / model.hidden_size) ** 1.3 * by_depth)
    return _adamw(_rounded(factor * learning_rate), math.ceil(0.06 * steps))


def finetuning_batch_size(model: Architecture, examples: int) -> int:
    return 16 if examples < 2000 else 64 if examples >= 15_000 and model.hidden_size <= 256 else 32


def finetuning_epochs(steps_in_epoch: int) -> int:
    """Small files get more."""
    return min(20, max(2 if steps_in_epoch >= 250 else 3, math.ceil(400 / steps_in_epoch)))


class TaskRecipe(NamedTuple):
    """Where a task's defaults differ from the usual ones."""

    epochs: Callable[[int], int] | None = None  # from the steps in an epoch
    smallest_batch_size: int = 8
    learning_rate_factor: float = 1.0


def adam_arguments(is_classic: bool) -> dict[str, float]:
    """For pretraining with Adam or one of its kin."""
    return {"beta_2": 0.999, "epsilon": 1e-6} if is_classic else {"beta_2": 0.98, "epsilon": 1e-8}


def softmax_samples(model: Architecture) -> int:
    """Enough to learn as much as from the whole vocabulary. 0 where that is no larger."""
    samples = 1024 * math.ceil(model.hidden_size / 128)
    return samples if 2 * samples <= model.vocab_size else 0


def pretraining_batch_size(model: Architecture, length: int) -> int:
    size = 32 if model.hidden_size <= 256 else 64 if model.hidden_size <= 512 else 256
    return sequences_like(size, length)


def sequences_like(count: int, length: int) -> int:
    """Sequences of this length with about as many tokens as `count` of the usual length.

    `count` is halved, so that it still divides among devices and micro-batches.
    """
    return max(1, count >> max(0, round(math.log2(length / _USUAL_LENGTH))))


def halved_batch_size(
    size: int, smallest: int, steps_at: Callable[[int], float], wanted: int
) -> int:
    """Halved until the run has `wanted` steps, since a short run gains from many small steps."""
    while size > smallest and steps_at(size) < wanted:
        size //= 2
    return size


def _rounded(learning_rate: float) -> float:
    return float(f"{learning_rate:.2g}")


def choose_sizes(values: Mapping[str, Any], text_tokens: int, hardware: Hardware) -> dict[str, Any]:
    """`--preset=auto`: the largest model that the budget and the text give enough tokens.

    It chooses the settings that are still None and, without a budget, the epochs too.
    """
    has_budget = any(values[name] for name in BUDGETS)
    budget = Budget.of(values) if has_budget else Budget(math.inf, 40, _MINUTES_WITHOUT_BUDGET)
    largest_vocabulary = max(1024, text_tokens // _TOKENS_PER_ENTRY // 1024 * 1024)
    given = {name: value for name, value in values.items() if value is not None}
    length, kind = values["max_seq_length"] or 128, architecture_of(values)

    def tokens_for(model: Architecture) -> float:
        batch_size = values["train_batch_size"] or pretraining_batch_size(model, length)
        step = Workload(model, batch_size, length, 0.3, softmax_samples=softmax_samples(model))
        step_tokens = batch_size * length
        return step_tokens * hardware.steps_within(budget, text_tokens / step_tokens, step)

    chosen: dict[str, Any] = {}
    for preset in _LADDER:
        if hidden := values["hidden_size"]:
            heads = max(n for n in range(1, max(2, hidden // 64) + 1) if hidden % n == 0)
            preset = preset._replace(num_attention_heads=heads, intermediate_size=4 * hidden)
        sizes = sizes_of(preset, kind) | {"vocab_size": min(preset.vocab_size, largest_vocabulary)}
        del sizes["max_seq_length"]
        if (hidden or preset.hidden_size) % (values["num_attention_heads"] or 1):
            continue
        model = kind.of(sizes | {"max_position_embeddings": length} | given)
        tokens = tokens_for(model)
        if chosen and min(tokens, _USEFUL_EPOCHS * text_tokens) < _tokens_needed(model):
            break
        chosen = sizes
        if not has_budget:
            chosen["num_train_epochs"] = max(1, round(tokens / text_tokens))
    return {name: value for name, value in chosen.items() if name not in given}


def _tokens_needed(model: Architecture) -> float:
    encoder = model.layer_parameters
    needed = encoder * min(_MOST_TOKENS_PER_PARAMETER, encoder / _EVEN_PARAMETERS)
    return max(needed - _HEAD_START, min(needed, _HEAD_START))

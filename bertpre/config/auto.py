"""`--preset=auto`: the largest model that the budget and the text give enough tokens."""

import math
from collections.abc import Mapping
from typing import Any

from bertpre.config import recipes
from bertpre.config.bert import PRESETS, BertConfig, Preset
from bertpre.config.config import BUDGETS
from bertpre.config.hardware import Hardware, Workload
from bertpre.config.resolved import Budget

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


def choose_sizes(values: Mapping[str, Any], text_tokens: int, hardware: Hardware) -> dict[str, Any]:
    """For the settings that are still None. Without a budget, it chooses the epochs too."""
    has_budget = any(values[name] for name in BUDGETS)
    budget = Budget.of(values) if has_budget else Budget(math.inf, 40, _MINUTES_WITHOUT_BUDGET)
    largest_vocabulary = max(1024, text_tokens // _TOKENS_PER_ENTRY // 1024 * 1024)
    given = {name: value for name, value in values.items() if value is not None}
    length = values["max_seq_length"] or 128

    def tokens_for(model: BertConfig) -> float:
        batch_size = values["train_batch_size"] or recipes.batch_size(model)
        step = Workload(
            model, batch_size, length, 0.3, softmax_samples=recipes.softmax_samples(model)
        )
        steps = min(budget.steps, budget.minutes * hardware.steps_per_minute(step))
        return min(steps * batch_size * length, budget.epochs * text_tokens)

    chosen: dict[str, Any] = {}
    for preset in _LADDER:
        sizes = preset._asdict() | {"vocab_size": min(preset.vocab_size, largest_vocabulary)}
        del sizes["max_seq_length"]
        if hidden := values["hidden_size"]:
            heads = max(n for n in range(1, max(2, hidden // 64) + 1) if hidden % n == 0)
            sizes |= {"num_attention_heads": heads, "intermediate_size": 4 * hidden}
        if (hidden or preset.hidden_size) % (values["num_attention_heads"] or 1):
            continue
        model = BertConfig.of(sizes | {"max_position_embeddings": length} | given)
        tokens = tokens_for(model)
        if chosen and min(tokens, _USEFUL_EPOCHS * text_tokens) < _tokens_needed(model):
            break
        chosen = sizes
        if not has_budget:
            chosen["num_train_epochs"] = max(1, round(tokens / text_tokens))
    return {name: value for name, value in chosen.items() if name not in given}


def _tokens_needed(model: BertConfig) -> float:
    hidden = model.hidden_size
    encoder = model.num_hidden_layers * hidden * (4 * hidden + 2 * model.intermediate_size)
    needed = encoder * min(_MOST_TOKENS_PER_PARAMETER, encoder / _EVEN_PARAMETERS)
    return max(needed - _HEAD_START, min(needed, _HEAD_START))

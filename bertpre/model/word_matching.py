"""Initial weights that do next-sentence prediction by the words that A and B share.

From random weights, a small BERT stays at chance on NSP for millions of tokens. Here one
head of the first layer takes each token to a copy of itself in the other segment, if there is one,
and notes which segment it landed in. One head of the second layer averages that over the rare
tokens, and the pooler reads the average at `[CLS]`. It is all stock BERT, and is trained on.
"""

import math

import numpy as np

from bertpre.config import BertConfig
from bertpre.model import initialization
from bertpre.model.initialization import layer_weight

# The last three hidden dimensions carry the signal.
_FOUND, _RARITY, _SEGMENT = -3, -2, -1
_SIGNAL = 2.0  # the size of the segment and rarity marks, after the embeddings' norm
# Attention logits.
_SAME_TOKEN, _OTHER_SEGMENT = 12.0, 1.5  # in the matching head
_OWN_SEGMENT, _RARE = 2.0, 2.0  # in the averaging head
_POOLER_UNITS = 8
FROZEN_STEPS = 10_000


def fits(config: BertConfig) -> bool:
    return (
        config.num_hidden_layers >= 2 and config.num_attention_heads >= 2 and config.head_size >= 16
    )


def _heads(config: BertConfig) -> tuple[np.ndarray, np.ndarray]:
    """The units of the matching head, in layer 0, and of the averaging head, in layer 1.

    In a model with two heads, one look to the left and one to the right remain.
    """
    last, units = config.num_attention_heads - 1, np.arange(config.head_size)
    return last * config.head_size + units, (last - 1) * config.head_size + units


def add_word_matching(
    weights: dict[str, np.ndarray], config: BertConfig, log_frequencies: np.ndarray
) -> None:
    for name, units in frozen_units(config).items():
        weights[name][units] = 0
    _mark_embeddings(weights, log_frequencies)
    matching, averaging = _heads(config)
    root = math.sqrt(config.head_size)  # attention divides its logits by this
    sublayers = ("attention.query", "attention.key", "attention.value", "attention_output")

    query, key, value, output = (weights[layer_weight(0, x)] for x in sublayers)
    count = config.head_size - 4  # token dimensions to compare
    gain = math.sqrt(_SAME_TOKEN * root / (count * (1 - initialization.POSITION_FRACTION)))
    compared = np.arange(_FOUND - count, _FOUND)
    query[matching[:count], compared] = key[matching[:count], compared] = gain
    query[matching[-1], _SEGMENT] = math.sqrt(_OTHER_SEGMENT * root) / _SIGNAL
    key[matching[-1], _SEGMENT] = -query[matching[-1], _SEGMENT]
    value[matching[0], _SEGMENT] = 1
    output[:, matching[0]] = 0
    output[_FOUND, matching[0]] = 1

    query, key, value, output = (weights[layer_weight(1, x)] for x in sublayers)
    query[averaging[0], _SEGMENT] = math.sqrt(_OWN_SEGMENT * root) / _SIGNAL
    key[averaging[0], _SEGMENT] = query[averaging[0], _SEGMENT]
    weights[layer_weight(1, "attention.query", "bias")][averaging[1]] = 3
    key[averaging[1], _RARITY] = _RARE * root / (3 * _SIGNAL)
    value[averaging[0], [_FOUND, _SEGMENT]] = 1, -1  # zero for a token that found only itself
    output[:, averaging[0]] = 0
    output[_FOUND, averaging[0]] = 3

    weights["encoder.pooler.weight"][:_POOLER_UNITS, _FOUND] += 0.2
    weights["nsp.weight"][:, :_POOLER_UNITS] += [[0.1], [-0.1]]
    weights[initialization.OUTPUT_GAIN][_FOUND:] = 0  # the marks say nothing of a masked token


def _mark_embeddings(weights: dict[str, np.ndarray], log_frequencies: np.ndarray) -> None:
    size = _SIGNAL * initialization.EMBEDDING_RMS
    tokens, types = weights[initialization.TOKEN_TABLE], weights[initialization.TYPE_TABLE]
    tokens[:, _FOUND:] = types[:, _FOUND:] = 0
    types[:2, _SEGMENT] = -size, size
    # From -1 for a token as common as 1 in 400, to 1 for one as rare as 1 in 8,000. Tokens that
    # the text lacks, such as [MASK], count as common.
    rarity = np.clip((-log_frequencies - 7.5) / 1.5, -1, 1)
    tokens[:, _RARITY] = size * np.where(log_frequencies > log_frequencies.min(), rarity, -1)


def frozen_units(config: BertConfig) -> dict[str, np.ndarray]:
    """The output units that get no gradient at first, or masked LM would take the heads over."""
    matching, averaging = _heads(config)
    units: dict[str, np.ndarray] = {}
    for layer, head in enumerate([matching, averaging]):
        prefix = f"encoder.layers.{layer}.attention"
        units |= {f"{prefix}.query": head, f"{prefix}.key": head, f"{prefix}.value": head[:1]}
    for layer in range(config.num_hidden_layers):
        written = np.array([_FOUND] if layer else [_FOUND, _RARITY, _SEGMENT])
        for sublayer in ("attention_output", "feed_forward_output"):
            units[f"encoder.layers.{layer}.{sublayer}"] = written
    return {f"{name}.{kind}": x for name, x in units.items() for kind in ("weight", "bias")}

"""Initial weights that do next-sentence prediction by the words that A and B share.

From random weights, a small BERT stays at chance on NSP for millions of tokens. Here one
head of the first layer takes each token to a copy of itself in the other segment, if there is one,
and notes which segment it landed in. One head of the second layer averages that over the rare
tokens, and the pooler reads the average at `[CLS]`. It is all stock BERT, and is trained on.
"""

import math

import numpy as np

from bertpre.config import Architecture
from bertpre.model import initial
from bertpre.model.initial import attention_name

# The last three hidden dimensions carry the signal.
_FOUND, _RARITY, _SEGMENT = -3, -2, -1
_SIGNAL = 2.0  # the size of the segment and rarity marks, after the embeddings' norm
# Attention logits.
_SAME_TOKEN, _OTHER_SEGMENT = 12.0, 1.5  # in the matching head
_OWN_SEGMENT, _RARE = 2.0, 2.0  # in the averaging head
_POOLER_UNITS = 8


def fits(shape: Architecture) -> bool:
    return shape.num_hidden_layers >= 2 and shape.num_attention_heads >= 2 and shape.head_size >= 16


def _heads(shape: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The units of the matching head, in layer 0, and of the averaging head, in layer 1.

    In a model with two heads, one look to the left and one to the right remain.
    """
    last, units = shape.num_attention_heads - 1, np.arange(shape.head_size)
    return last * shape.head_size + units, (last - 1) * shape.head_size + units


def add_word_matching(
    weights: dict[str, np.ndarray], shape: Architecture, log_frequencies: np.ndarray
) -> None:
    for name, units in held_units(shape).items():
        weights[name][units] = 0
    _mark_embeddings(weights, log_frequencies)
    matching, averaging = _heads(shape)
    root = math.sqrt(shape.head_size)  # attention divides its logits by this
    parts = ("self.query", "self.key", "self.value", "output.dense")

    query, key, value, output = (weights[attention_name(0, part)] for part in parts)
    count = shape.head_size - 4  # token dimensions to compare
    gain = math.sqrt(_SAME_TOKEN * root / (count * (1 - initial.POSITION_SHARE)))
    compared = np.arange(_FOUND - count, _FOUND)
    query[matching[:count], compared] = key[matching[:count], compared] = gain
    query[matching[-1], _SEGMENT] = math.sqrt(_OTHER_SEGMENT * root) / _SIGNAL
    key[matching[-1], _SEGMENT] = -query[matching[-1], _SEGMENT]
    value[matching[0], _SEGMENT] = 1
    output[:, matching[0]] = 0
    output[_FOUND, matching[0]] = 1

    query, key, value, output = (weights[attention_name(1, part)] for part in parts)
    query[averaging[0], _SEGMENT] = math.sqrt(_OWN_SEGMENT * root) / _SIGNAL
    key[averaging[0], _SEGMENT] = query[averaging[0], _SEGMENT]
    weights[attention_name(1, "self.query", "bias")][averaging[1]] = 3
    key[averaging[1], _RARITY] = _RARE * root / (3 * _SIGNAL)
    value[averaging[0], [_FOUND, _SEGMENT]] = 1, -1  # zero for a token that found only itself
    output[:, averaging[0]] = 0
    output[_FOUND, averaging[0]] = 3

    weights["bert.pooler.dense.weight"][:_POOLER_UNITS, _FOUND] += 0.2
    weights["cls.seq_relationship.weight"][:, :_POOLER_UNITS] += [[0.1], [-0.1]]
    weights[initial.OUTPUT_GAIN][_FOUND:] = 0  # the marks say nothing of a masked token


def _mark_embeddings(weights: dict[str, np.ndarray], log_frequencies: np.ndarray) -> None:
    size = _SIGNAL * initial.EMBEDDING_RMS
    tokens, types = weights[initial.TOKEN_TABLE], weights[initial.TYPE_TABLE]
    tokens[:, _FOUND:] = types[:, _FOUND:] = 0
    types[:2, _SEGMENT] = -size, size
    # From -1 for a piece as common as 1 in 400, to 1 for one as rare as 1 in 8,000. Pieces that
    # the text lacks, such as [MASK], count as common.
    rarity = np.clip((-log_frequencies - 7.5) / 1.5, -1, 1)
    tokens[:, _RARITY] = size * np.where(log_frequencies > log_frequencies.min(), rarity, -1)


def held_units(shape: Architecture) -> dict[str, np.ndarray]:
    """The output units that get no gradient at first, or masked LM would take the heads over."""
    matching, averaging = _heads(shape)
    units: dict[str, np.ndarray] = {}
    for layer, head in enumerate([matching, averaging]):
        prefix = f"bert.encoder.layer.{layer}.attention.self"
        units |= {f"{prefix}.query": head, f"{prefix}.key": head, f"{prefix}.value": head[:1]}
    for layer in range(shape.num_hidden_layers):
        written = np.array([_FOUND] if layer else [_FOUND, _RARITY, _SEGMENT])
        for part in ("attention.output.dense", "output.dense"):
            units[f"bert.encoder.layer.{layer}.{part}"] = written
    return {f"{name}.{kind}": x for name, x in units.items() for kind in ("weight", "bias")}

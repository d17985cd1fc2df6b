"""Initial weights, in NumPy: the paper's, and local attention. docs/method.md says why."""

import math
import zlib
from collections.abc import Mapping

import numpy as np

from bertpre.config import BertConfig
from bertpre.pretrained.bert import Weights, huggingface_name

Shapes = Mapping[str, tuple[int, ...]]
TOKEN_TABLE = "encoder.embeddings.tokens"
POSITION_TABLE = "encoder.embeddings.positions"
TYPE_TABLE = "encoder.embeddings.types"
OUTPUT_BIAS, OUTPUT_GAIN = "mlm_bias", "mlm_norm.weight"

_TOKEN_RMS = 0.03  # as in published BERTs, so that one learning rate suits all in fine-tuning
POSITION_FRACTION = 0.6  # of an embedding's variance
EMBEDDING_RMS = _TOKEN_RMS / math.sqrt(1 - POSITION_FRACTION)  # what the first norm divides by
_NEIGHBOUR_SCORE = 10.0  # the attention logit of the neighbour, at any width and head size


def _rng(seed: int, name: str) -> np.random.Generator:
    """By the stored name, which never changes, so that a seed keeps giving the same weights."""
    return np.random.default_rng([seed, zlib.crc32(huggingface_name(name).encode())])


def classic_weights(shapes: Shapes, deviation: float, seed: int) -> Weights:
    """Matrices from a normal cut off at two deviations, gains of one, and biases of zero."""
    weights = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            weights[name] = np.full(shape, name.endswith("norm.weight"), np.float32)
            continue
        rng = _rng(seed, name)
        values = rng.standard_normal(math.prod(shape), np.float32)
        while len(outside := np.flatnonzero(np.abs(values) > 2)):
            values[outside] = rng.standard_normal(len(outside), np.float32)
        weights[name] = values.reshape(shape) * np.float32(deviation)
    return weights


def local_attention_weights(
    shapes: Shapes, config: BertConfig, log_frequencies: np.ndarray, seed: int
) -> Weights:
    """The model begins at the unigram baseline, with each head looking at one neighbour."""
    weights = classic_weights(shapes, config.initializer_range, seed)
    hidden, size = config.hidden_size, config.head_size
    weights[OUTPUT_BIAS] = log_frequencies - log_frequencies.mean()
    weights[TOKEN_TABLE] *= _TOKEN_RMS / weights[TOKEN_TABLE].std()
    weights[TYPE_TABLE] *= 0.1
    weights[OUTPUT_GAIN] *= min(1.0, math.sqrt(128 / hidden))  # the same first logits at any width

    # The first dimensions of the position table are cosines and sines, and the rest are zero.
    waves = position_waves(config)
    if not waves:
        return weights
    frequencies = np.geomspace(0.75 * np.pi, np.pi / 128, waves)
    angles = np.arange(config.max_position_embeddings)[:, None] * frequencies
    amplitude = EMBEDDING_RMS * math.sqrt(POSITION_FRACTION * hidden / waves)
    weights[POSITION_TABLE][:] = 0
    weights[POSITION_TABLE][:, : 2 * waves] = amplitude * np.hstack(
        [np.cos(angles), np.sin(angles)]
    )

    # A key reads the waves as they are, and a query reads them turned to a neighbour's position.
    gain = math.sqrt(_NEIGHBOUR_SCORE * math.sqrt(size) / (POSITION_FRACTION * hidden))
    for layer in range(config.num_hidden_layers):
        query, key = (weights[layer_weight(layer, x)] for x in ("attention.query", "attention.key"))
        for head in range(config.num_attention_heads):
            offset = neighbour_of(head)
            cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
            rows = slice(head * size, head * size + 2 * waves)
            key[rows, : 2 * waves] += gain * np.eye(2 * waves)
            query[rows, : 2 * waves] += gain * np.block([[cos, -sin], [sin, cos]])
        for name in (layer_weight(layer, x) for x in ("attention.value", "attention_output")):
            orthogonal = np.linalg.qr(_rng(seed, name).standard_normal((hidden, hidden)))[0]
            weights[name] = (0.7 * depth_factor(config) * orthogonal).astype(np.float32)
    return weights


def position_waves(config: BertConfig) -> int:
    return min(config.head_size, config.hidden_size // 2) // 2


def neighbour_of(head: int) -> int:
    return (head // 2 + 1) * (1 if head % 2 else -1)  # -1, +1, -2, +2, ...


def depth_factor(config: BertConfig) -> float:
    """Up to four layers, each adds a neighbour at full gain. Deeper stacks share that sum."""
    return min(1.0, 4 / config.num_hidden_layers) ** 0.25


def layer_weight(layer: int, sublayer: str, kind: str = "weight") -> str:
    return f"encoder.layers.{layer}.{sublayer}.{kind}"

"""Initial weights, in NumPy: the paper's, and the neighbour start. docs/method.md has the why."""

import math
import zlib
from collections.abc import Mapping

import numpy as np

from bertpre.config import Architecture

Shapes = Mapping[str, tuple[int, ...]]
TOKEN_TABLE = "bert.embeddings.word_embeddings.weight"
POSITION_TABLE = "bert.embeddings.position_embeddings.weight"
TYPE_TABLE = "bert.embeddings.token_type_embeddings.weight"
OUTPUT_BIAS = "cls.predictions.bias"
OUTPUT_GAIN = "cls.predictions.transform.LayerNorm.weight"

_TOKEN_RMS = 0.03  # as in published BERTs, so that one fine-tuning rate suits every weight
POSITION_SHARE = 0.6  # of an embedding's variance
EMBEDDING_RMS = _TOKEN_RMS / math.sqrt(1 - POSITION_SHARE)  # what the first norm divides by
_NEIGHBOUR_SCORE = 10.0  # the attention logit of the neighbour, at any width and head size


def _rng(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def classic_weights(shapes: Shapes, deviation: float, seed: int) -> dict[str, np.ndarray]:
    """Matrices from a normal cut off at two deviations, gains of one, and biases of zero."""
    weights = {}
    for name, shape in shapes.items():
        if len(shape) == 1:
            weights[name] = np.full(shape, name.endswith("LayerNorm.weight"), np.float32)
            continue
        rng = _rng(seed, name)
        values = rng.standard_normal(math.prod(shape), np.float32)
        while len(outside := np.flatnonzero(np.abs(values) > 2)):
            values[outside] = rng.standard_normal(len(outside), np.float32)
        weights[name] = values.reshape(shape) * np.float32(deviation)
    return weights


def neighbour_weights(
    shapes: Shapes, shape: Architecture, log_frequencies: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """The model begins by guessing by frequency, with each head looking at one neighbour."""
    weights = classic_weights(shapes, shape.initializer_range, seed)
    hidden, size = shape.hidden_size, shape.head_size
    weights[OUTPUT_BIAS] = log_frequencies - log_frequencies.mean()
    weights[TOKEN_TABLE] *= _TOKEN_RMS / weights[TOKEN_TABLE].std()
    weights[TYPE_TABLE] *= 0.1
    weights[OUTPUT_GAIN] *= min(1.0, math.sqrt(128 / hidden))  # the same first logits at any width

    # The first dimensions of the position table are cosines and sines, and the rest are zero.
    waves = min(size, hidden // 2) // 2
    if not waves:
        return weights
    frequencies = np.geomspace(0.75 * np.pi, np.pi / 128, waves)
    angles = np.arange(shape.max_position_embeddings)[:, None] * frequencies
    amplitude = EMBEDDING_RMS * math.sqrt(POSITION_SHARE * hidden / waves)
    weights[POSITION_TABLE][:] = 0
    weights[POSITION_TABLE][:, : 2 * waves] = amplitude * np.hstack(
        [np.cos(angles), np.sin(angles)]
    )

    # A key reads the waves as they are, and a query reads them turned to a neighbour's position.
    gain = math.sqrt(_NEIGHBOUR_SCORE * math.sqrt(size) / (POSITION_SHARE * hidden))
    for layer in range(shape.num_hidden_layers):
        query, key = (weights[attention_name(layer, x)] for x in ("self.query", "self.key"))
        for head in range(shape.num_attention_heads):
            offset = (head // 2 + 1) * (1 if head % 2 else -1)  # -1, +1, -2, +2, ...
            cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
            rows = slice(head * size, head * size + 2 * waves)
            key[rows, : 2 * waves] += gain * np.eye(2 * waves)
            query[rows, : 2 * waves] += gain * np.block([[cos, -sin], [sin, cos]])
        for name in (attention_name(layer, x) for x in ("self.value", "output.dense")):
            orthogonal = np.linalg.qr(_rng(seed, name).standard_normal((hidden, hidden)))[0]
            weights[name] = (_value_gain(shape) * orthogonal).astype(np.float32)
    return weights


def _value_gain(shape: Architecture) -> float:
    """Up to four layers, each adds a neighbour at half strength. Deeper stacks share that sum."""
    return 0.7 * min(1.0, 4 / shape.num_hidden_layers) ** 0.25


def attention_name(layer: int, part: str, kind: str = "weight") -> str:
    return f"bert.encoder.layer.{layer}.attention.{part}.{kind}"

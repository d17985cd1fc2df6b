"""Initial weights, in NumPy: the paper's, and the fast recipe's for BERT.

The fast recipe has local attention, co-occurrence counts and word matching. docs/method.md says
what each gives.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertpre.models.architecture import NSP_HEAD, Architecture, Shapes, Weights
from bertpre.models.bert import (
    MLM_DENSE,
    MLM_NORM,
    POOLER,
    POSITION_TABLE,
    TOKEN_TABLE,
    TYPE_TABLE,
    layer_names,
)
from bertpre.models.counts import (
    STRETCH,
    neighbour_of,
    neighbour_regressions,
    token_vectors,
    topic_directions,
)

_OUTPUT_GAIN = f"{MLM_NORM}.weight"
TOKEN_RMS = 0.03  # as in published BERTs, so that one learning rate suits all in fine-tuning
_POSITION_FRACTION = 0.5  # of an embedding's variance
_EMBEDDING_RMS = TOKEN_RMS / math.sqrt(1 - _POSITION_FRACTION)  # what the first norm divides by
_NEIGHBOUR_SCORE = 10.0  # the attention logit of the neighbour, at any width and head size
_MARK_DIMENSIONS = 3  # the last ones, which word matching takes
_FROM_COUNTS = 0.97  # of an embedding's length; the rest is noise, which keeps rare tokens apart
_NEIGHBOUR_GAIN, _TOPIC_GAIN, _LOGIT_GAIN = 1.0, 2.5, 4.5
# Word matching: the last three hidden dimensions carry its signal.
_FOUND, _RARITY, _SEGMENT = -3, -2, -1
_SIGNAL = 2.0  # the size of the segment and rarity marks, after the embeddings' norm
# Attention logits.
_SAME_TOKEN, _OTHER_SEGMENT = 19.0, 1.5  # in the matching head
_OWN_SEGMENT, _RARE = 2.0, 2.0  # in the averaging head
_POOLER_UNITS = 8
FROZEN_STEPS = 10_000


def _rng(seed: int, name: str) -> np.random.Generator:
    """By the weight's name, so that its values do not depend on the other weights."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def classic_weights(shapes: Shapes, deviation: float, seed: int) -> Weights:
    """Matrices from a normal cut off at two deviations, gains of one, and biases of zero."""
    weights = {}
    for name, (shape, _) in shapes.items():
        if len(shape) == 1:
            weights[name] = np.full(shape, name.endswith(".weight"), np.float32)
            continue
        rng = _rng(seed, name)
        values = rng.standard_normal(math.prod(shape), np.float32)
        while len(outside := np.flatnonzero(np.abs(values) > 2)):
            values[outside] = rng.standard_normal(len(outside), np.float32)
        weights[name] = values.reshape(shape) * np.float32(deviation)
    return weights


def unigram_weights(
    shapes: Shapes, model: Architecture, log_frequencies: np.ndarray, seed: int, output_norm: str
) -> Weights:
    """Random weights with which the model begins at the unigram baseline."""
    weights = classic_weights(shapes, model.initializer_range, seed)
    weights[model.output_bias] = log_frequencies - log_frequencies.mean()
    weights[model.token_table] *= TOKEN_RMS / weights[model.token_table].std()
    # The first logits are the same at any width.
    weights[f"{output_norm}.weight"] *= min(1.0, math.sqrt(128 / model.hidden_size))
    return weights


def local_attention_weights(
    shapes: Shapes, model: Architecture, log_frequencies: np.ndarray, seed: int
) -> Weights:
    """The model begins at the unigram baseline, with each head looking at one neighbour."""
    weights = unigram_weights(shapes, model, log_frequencies, seed, MLM_NORM)
    hidden, size = model.hidden_size, model.head_size
    weights[TYPE_TABLE] *= 0.1

    # The first dimensions of the position table are cosines and sines, and the rest are zero.
    waves = _position_waves(model)
    if not waves:
        return weights
    frequencies = np.geomspace(0.75 * np.pi, np.pi / 128, waves)
    angles = np.arange(model.max_position_embeddings)[:, None] * frequencies
    amplitude = _EMBEDDING_RMS * math.sqrt(_POSITION_FRACTION * hidden / waves)
    table = weights[POSITION_TABLE]
    table[:, : 2 * waves] = amplitude * np.hstack([np.cos(angles), np.sin(angles)])
    table[:, 2 * waves :] = 0

    # A key reads the waves as they are, and a query reads them turned to a neighbour's position.
    gain = math.sqrt(_NEIGHBOUR_SCORE * math.sqrt(size) / (_POSITION_FRACTION * hidden))
    for layer in map(layer_names, range(model.num_hidden_layers)):
        query, key = _matrices(weights, layer.query, layer.key)
        for head in range(model.num_attention_heads):
            offset = neighbour_of(head)
            cos, sin = np.diag(np.cos(offset * frequencies)), np.diag(np.sin(offset * frequencies))
            rows = slice(head * size, head * size + 2 * waves)
            key[rows, : 2 * waves] += gain * np.eye(2 * waves)
            query[rows, : 2 * waves] += gain * np.block([[cos, -sin], [sin, cos]])
        pass_values_on(weights, model, layer, seed)
    return weights


def pass_values_on(weights: Weights, model: Architecture, layer: Any, seed: int) -> None:
    """Orthogonal value and output matrices. `layer` has the names of its parts."""
    for name in (f"{layer.value}.weight", f"{layer.attention_output}.weight"):
        orthogonal = np.linalg.qr(_rng(seed, name).standard_normal(weights[name].shape))[0]
        weights[name] = (0.7 * depth_factor(model) * orthogonal).astype(np.float32)


def _position_waves(model: Architecture) -> int:
    """Ten find a neighbour. Each one more takes two dimensions from the tokens."""
    return min(model.head_size // 2, model.hidden_size // 4, max(10, model.hidden_size // 16))


def depth_factor(model: Architecture) -> float:
    """On values and on outputs, so that all the layers add as much of a neighbour as two would.

    With more, a deep stack washes out each token's own embedding, and never learns.
    """
    return math.sqrt(min(1.0, 2 / model.num_hidden_layers))


def _matrices(weights: Weights, *layers: str) -> list[np.ndarray]:
    return [weights[f"{name}.weight"] for name in layers]


def add_cooccurrence(
    weights: Weights, model: Architecture, tokens: np.ndarray, counts: np.ndarray, seed: int
) -> None:
    """Changes local-attention weights, so that step 0 is near a bigram model.

    `counts` [vocabulary] are those of all of `tokens`.
    """
    # Most of the position table's waves get their dimensions to themselves.
    first = _position_waves(model) * 7 // 4
    size = model.hidden_size - first - _MARK_DIMENSIONS
    if size < 2 or len(tokens) < STRETCH:
        return
    frequencies = (counts / counts.sum()).astype(np.float32)
    found = token_vectors(tokens, frequencies, size, np.random.default_rng(seed))
    table = weights[TOKEN_TABLE]
    length = _FROM_COUNTS * table.std() * math.sqrt(model.hidden_size / size)
    table *= math.sqrt(1 - _FROM_COUNTS**2)
    table[:, first : first + size] += length * found
    layers = [layer_names(number) for number in range(model.num_hidden_layers)]
    predict_from_neighbours(weights, model, layers, tokens, frequencies)
    # The MLM head passes that prediction on: at a bias of 1, its activation is nearly linear.
    weights[f"{MLM_DENSE}.weight"] += 0.5 * np.eye(model.hidden_size, dtype=np.float32)
    weights[f"{MLM_DENSE}.bias"] += 1
    weights[_OUTPUT_GAIN] *= _LOGIT_GAIN


def predict_from_neighbours(
    weights: Weights,
    model: Architecture,
    layers: Sequence[Any],
    tokens: np.ndarray,
    frequencies: np.ndarray,
) -> None:
    """Sets the value and output matrices of `layers`, which have the names of their parts."""
    table, heads = weights[model.token_table], model.num_attention_heads
    values, outputs = zip(*neighbour_regressions(table, tokens, frequencies, heads), strict=True)
    root = math.sqrt(_NEIGHBOUR_GAIN) * depth_factor(model)
    for layer in layers:
        value, output = _matrices(weights, layer.value, layer.attention_output)
        value[:], output[:] = root * np.vstack(values), root * np.hstack(outputs)


def can_match_words(model: Architecture) -> bool:
    return model.num_hidden_layers >= 2 and model.num_attention_heads >= 2 and model.head_size >= 16


def _heads(model: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """The units of the matching head, in layer 0, and of the averaging head, in layer 1.

    In a model with two heads, one look to the left and one to the right remain.
    """
    last, units = model.num_attention_heads - 1, np.arange(model.head_size)
    return last * model.head_size + units, (last - 1) * model.head_size + units


def add_word_matching(weights: Weights, model: Architecture, log_frequencies: np.ndarray) -> None:
    """Does next-sentence prediction by the words that A and B share.

    From random weights, a small BERT stays at chance on NSP for millions of tokens. Here one head
    of the first layer takes each token to a copy of itself in the other segment, if there is one,
    and notes which segment it landed in. One head of the second layer averages that over the rare
    tokens, and the pooler reads the average at `[CLS]`. It is all stock BERT, and is trained on.
    """
    for name, units in frozen_units(model).items():
        weights[name][units] = 0
    _mark_embeddings(weights, log_frequencies)
    matching, averaging = _heads(model)
    root = math.sqrt(model.head_size)  # attention divides its logits by this

    query, key, value, output = _matrices(weights, *layer_names(0)[:4])
    count = model.head_size - 4  # token dimensions to compare
    gain = math.sqrt(_SAME_TOKEN * root / (count * (1 - _POSITION_FRACTION)))
    compared = np.arange(_FOUND - count, _FOUND)
    query[matching[:count], compared] = key[matching[:count], compared] = gain
    query[matching[-1], _SEGMENT] = math.sqrt(_OTHER_SEGMENT * root) / _SIGNAL
    key[matching[-1], _SEGMENT] = -query[matching[-1], _SEGMENT]
    value[matching[0], _SEGMENT] = 1
    output[:, matching[0]] = 0
    output[_FOUND, matching[0]] = 1

    query, key, value, output = _matrices(weights, *layer_names(1)[:4])
    query[averaging[0], _SEGMENT] = math.sqrt(_OWN_SEGMENT * root) / _SIGNAL
    key[averaging[0], _SEGMENT] = query[averaging[0], _SEGMENT]
    weights[f"{layer_names(1).query}.bias"][averaging[1]] = 3
    key[averaging[1], _RARITY] = _RARE * root / (3 * _SIGNAL)
    value[averaging[0], [_FOUND, _SEGMENT]] = 1, -1  # zero for a token that found only itself
    output[:, averaging[0]] = 0
    output[_FOUND, averaging[0]] = 3

    weights[f"{POOLER}.weight"][:_POOLER_UNITS, _FOUND] += 0.2
    weights[f"{NSP_HEAD}.weight"][:, :_POOLER_UNITS] += [[0.1], [-0.1]]
    weights[_OUTPUT_GAIN][_FOUND:] = 0  # the marks say nothing of a masked token


def pass_topics_on(
    weights: Weights, model: Architecture, tokens: np.ndarray, counts: np.ndarray
) -> None:
    """The averaging head sees a segment's rare tokens, so its other units give MLM the topic."""
    if len(tokens) < STRETCH:
        return
    units, layer = _heads(model)[1][1:], layer_names(1)
    value, output = _matrices(weights, layer.value, layer.attention_output)
    found = topic_directions(weights[TOKEN_TABLE][:, :_FOUND], tokens, counts, len(units))
    found = np.pad(found, [(0, _MARK_DIMENSIONS), (0, 0)])
    found = found * math.sqrt(_TOPIC_GAIN) * depth_factor(model)
    value[units], output[:, units] = found.T, found


def _mark_embeddings(weights: Weights, log_frequencies: np.ndarray) -> None:
    size = _SIGNAL * _EMBEDDING_RMS
    tokens, types = weights[TOKEN_TABLE], weights[TYPE_TABLE]
    tokens[:, _FOUND:] = types[:, _FOUND:] = 0
    types[:2, _SEGMENT] = -size, size
    # From -1 for a token as common as 1 in 400, to 1 for one as rare as 1 in 8,000. Tokens that
    # the text lacks, such as [MASK], count as common.
    rarity = np.clip((-log_frequencies - 7.5) / 1.5, -1, 1)
    tokens[:, _RARITY] = size * np.where(log_frequencies > log_frequencies.min(), rarity, -1)


def frozen_units(model: Architecture) -> dict[str, np.ndarray]:
    """The output units that get no gradient at first, or masked LM would take the heads over."""
    matching, averaging = _heads(model)
    units: dict[str, np.ndarray] = {}
    for layer, head in [(layer_names(0), matching), (layer_names(1), averaging)]:
        units |= {layer.query: head, layer.key: head, layer.value: head[:1]}
    for number, layer in enumerate(map(layer_names, range(model.num_hidden_layers))):
        written = np.array([_FOUND] if number else [_FOUND, _RARITY, _SEGMENT])
        units |= {layer.attention_output: written, layer.output: written}
    return {f"{name}.{kind}": x for name, x in units.items() for kind in ("weight", "bias")}

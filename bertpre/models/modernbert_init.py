"""ModernBERT's initial weights, in NumPy: the paper's, and the fast recipe's."""

import math

import numpy as np

from bertpre.models import bert_init
from bertpre.models.architecture import Shapes, Weights, rotary_frequencies
from bertpre.models.counts import STRETCH, neighbour_of, token_vectors
from bertpre.models.modernbert import HEAD_DENSE, HEAD_NORM, TOKEN_TABLE, ModernBert, layer_names

_SHARPNESS = 2.5  # by how much the neighbour's attention logit exceeds those beside it
_SLOWEST, _FREQUENCY_POWER = 0.02, 0.3  # of the rotations that find the neighbour
_NOISE, _LOGIT_GAIN = 0.24, 3.5


def classic_weights(shapes: Shapes, model: ModernBert, seed: int) -> Weights:
    """What writes to the residual stream starts smaller in a deeper model."""
    weights = bert_init.classic_weights(shapes, model.initializer_range, seed)
    layers = map(layer_names, range(model.num_hidden_layers))
    outputs = (name for layer in layers for name in (layer.attention_output, layer.output))
    for name in [HEAD_DENSE, *outputs]:
        weights[f"{name}.weight"] /= math.sqrt(2 * model.num_hidden_layers)
    return weights


def local_attention_weights(
    shapes: Shapes, model: ModernBert, log_frequencies: np.ndarray, seed: int
) -> Weights:
    """The model begins at the unigram baseline, with each head looking at one neighbour.

    A key's bias lies along the first unit of each fast pair, and the query's is turned from it by
    the neighbour's offset. Rotary positions then align the two at that neighbour alone.
    """
    weights = bert_init.unigram_weights(shapes, model, log_frequencies, seed, HEAD_NORM)
    size = model.head_size
    offsets = np.array([neighbour_of(head) for head in range(model.num_attention_heads)])
    for number in range(model.num_hidden_layers):
        layer, frequencies = layer_names(number), rotary_frequencies(size, model.theta(number))
        squares = frequencies**_FREQUENCY_POWER * (frequencies > _SLOWEST)
        squares *= _SHARPNESS * math.sqrt(size) / (squares @ (1 - np.cos(frequencies)))
        for name, turns in [(layer.key, 0 * offsets), (layer.query, offsets)]:
            angles = turns[:, None] * frequencies  # [heads, head_size / 2]
            pairs = np.hstack([np.cos(angles), np.sin(angles)]) * np.tile(np.sqrt(squares), 2)
            weights[f"{name}.bias"][:] = pairs.ravel()
        bert_init.pass_values_on(weights, model, layer, seed)
    return weights


def add_cooccurrence(
    weights: Weights, model: ModernBert, tokens: np.ndarray, counts: np.ndarray, seed: int
) -> None:
    """Changes local-attention weights, so that step 0 is near a bigram model."""
    hidden, table = model.hidden_size, weights[TOKEN_TABLE]
    if len(tokens) < STRETCH:
        return
    frequencies = (counts / counts.sum()).astype(np.float32)
    found = token_vectors(tokens, frequencies, hidden, np.random.default_rng(seed))
    table *= _NOISE
    table += bert_init.TOKEN_RMS * math.sqrt(1 - _NOISE**2) * found
    layers = [layer_names(number) for number in range(model.num_hidden_layers)]
    bert_init.predict_from_neighbours(weights, model, layers, tokens, frequencies)
    weights[f"{HEAD_DENSE}.weight"] += 0.5 * np.eye(hidden, dtype=np.float32)
    weights[f"{HEAD_DENSE}.bias"] += 1
    weights[f"{HEAD_NORM}.weight"] *= _LOGIT_GAIN

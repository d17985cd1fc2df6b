"""Initial weights from how often tokens occur together, so that step 0 is near a bigram model.

The counts are sparse, and come from a sample of bounded size. docs/method.md says what they give.
"""

import math

import numpy as np
from scipy import linalg, sparse

from bertpre.config import BertConfig
from bertpre.model import initialization
from bertpre.model.initialization import OUTPUT_GAIN, TOKEN_TABLE, layer_weight
from bertpre.pretrained.bert import Weights

_NEIGHBOUR_SAMPLE, _TOPIC_SAMPLE, _ATTENTION_SAMPLE = 1 << 23, 1 << 21, 1 << 19  # in tokens
_STRETCH, _TOPIC_BLOCK = 1024, 64  # tokens
_TOPIC_FRACTION = 0.2  # of the dimensions
_MARK_DIMENSIONS = 3  # the last ones, which word matching takes
_PRIOR_COUNT = 5  # damps tokens that were seen only a few times
_FROM_COUNTS = 0.97  # of an embedding's length; the rest is noise, which keeps rare tokens apart
_NEIGHBOUR_GAIN, _LOGIT_GAIN, _RIDGE = 0.7, 3.5, 0.3


def add_cooccurrence(
    weights: Weights, config: BertConfig, tokens: np.ndarray, counts: np.ndarray, seed: int
) -> None:
    """Changes local-attention weights. `counts` [vocabulary] are those of all of `tokens`."""
    # Most of the position table's waves get their dimensions to themselves.
    first = initialization.position_waves(config) * 7 // 4
    size = config.hidden_size - first - _MARK_DIMENSIONS
    if size < 2 or len(tokens) < _STRETCH:
        return
    frequencies = (counts / counts.sum()).astype(np.float32)
    found = token_vectors(tokens, frequencies, size, np.random.default_rng(seed))
    table = weights[TOKEN_TABLE]
    length = _FROM_COUNTS * table.std() * math.sqrt(config.hidden_size / size)
    table *= math.sqrt(1 - _FROM_COUNTS**2)
    table[:, first : first + size] += length * found
    _predict_from_neighbours(weights, config, _sample(tokens, _ATTENTION_SAMPLE), frequencies)
    # The MLM head passes that prediction on: at a bias of 1, its activation is nearly linear.
    weights["mlm_dense.weight"] += 0.5 * np.eye(config.hidden_size, dtype=np.float32)
    weights["mlm_dense.bias"] += 1
    weights[OUTPUT_GAIN] *= _LOGIT_GAIN


def token_vectors(
    tokens: np.ndarray, frequencies: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """[vocabulary, size] Close for tokens with the same neighbours and topics; zero if unseen."""
    vocab_size, topic_size = len(frequencies), int(_TOPIC_FRACTION * size)
    follows = _pair_counts(_sample(tokens, _NEIGHBOUR_SAMPLE), 1, vocab_size)
    neighbours = sparse.hstack([_damped(follows), _damped(follows.T.tocsr())], format="csr")
    parts = [_components(neighbours, size - topic_size, rng)]
    if topic_size:
        blocks = _sample(tokens, _TOPIC_SAMPLE).reshape(-1, _TOPIC_BLOCK)
        numbers = np.broadcast_to(np.arange(len(blocks), dtype=np.int32)[:, None], blocks.shape)
        topics = _counts(blocks, numbers, (vocab_size, len(blocks))).sqrt()
        weight = sparse.diags_array((topics.sum(axis=1) + _PRIOR_COUNT) ** -0.5)
        parts.append(_components(weight @ topics, topic_size, rng))
    # A part that a token's sample lacks stays zero.
    centred = [_unit(x - frequencies @ x) * x.any(axis=1, keepdims=True) for x in parts]
    rotation = linalg.qr(rng.standard_normal((size, size), np.float32))[0]  # evens out dimensions
    return _unit(np.hstack(centred)) @ rotation


def _sample(tokens: np.ndarray, most: int) -> np.ndarray:
    """[stretches, _STRETCH] evenly spread over the text."""
    starts = np.linspace(0, len(tokens) - _STRETCH, min(most, len(tokens)) // _STRETCH, dtype=int)
    return np.lib.stride_tricks.sliding_window_view(tokens, _STRETCH)[starts].astype(np.int32)


def _counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    ones = np.ones(rows.size, np.float32)
    return sparse.csr_array((ones, (rows.ravel(), columns.ravel())), shape)


def _pair_counts(sample: np.ndarray, distance: int, vocab_size: int) -> sparse.csr_array:
    """[vocabulary, vocabulary] how often the second comes so far after the first."""
    return _counts(sample[:, :-distance], sample[:, distance:], (vocab_size, vocab_size))


def _damped(counts: sparse.csr_array) -> sparse.csr_array:
    """The root of each count over the roots of its margins. It did better here than PPMI."""
    rows, columns = (sparse.diags_array((counts.sum(x) + _PRIOR_COUNT) ** -0.25) for x in (1, 0))
    return rows @ counts.sqrt() @ columns


def _components(matrix: sparse.csr_array, size: int, rng: np.random.Generator) -> np.ndarray:
    """[rows, size] by a randomized SVD, without the first component, which is only frequency."""
    basis = rng.standard_normal((matrix.shape[0], size + 9), np.float32)
    for _ in range(3):
        basis = linalg.qr(matrix @ (matrix.T @ basis), mode="economic", check_finite=False)[0]
    projected = matrix.T @ basis
    squares, turn = (x[..., ::-1] for x in np.linalg.eigh(projected.T @ projected))
    found = (basis @ (turn * np.maximum(squares, 0) ** 0.25))[:, 1 : size + 1]
    found[np.diff(matrix.indptr) == 0] = 0
    return _unit(np.pad(found, {1: (0, size - found.shape[1])}))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-12)


def _predict_from_neighbours(
    weights: Weights, config: BertConfig, sample: np.ndarray, frequencies: np.ndarray
) -> None:
    """Each head's value and output matrices regress a token's embedding on its neighbour's."""
    table, size = _unit(weights[TOKEN_TABLE]), config.head_size
    table -= frequencies @ table
    covariance = table.T @ (frequencies[:, None] * table)
    whitening = np.linalg.inv(covariance + _RIDGE * np.eye(config.hidden_size))
    for head in range(config.num_attention_heads):
        offset = initialization.neighbour_of(head)
        if offset < 0:  # the next head looks as far the other way
            pairs = _pair_counts(sample, -offset, len(table))
            forward = whitening @ (table.T @ (pairs @ table) / pairs.sum()) @ whitening
        left, strengths, right = np.linalg.svd(forward.T if offset < 0 else forward)
        strengths = np.sqrt(strengths[:size] / strengths[:size].mean())
        gain = _NEIGHBOUR_GAIN * initialization.depth_factor(config) ** 2 / abs(offset)
        roots, units = np.sqrt(gain * strengths), slice(head * size, (head + 1) * size)
        for layer in range(config.num_hidden_layers):
            weights[layer_weight(layer, "attention.value")][units] = roots[:, None] * right[:size]
            weights[layer_weight(layer, "attention_output")][:, units] = left[:, :size] * roots

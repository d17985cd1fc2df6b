"""What counts of a text give a new model: token vectors, and their neighbours' predictions.

The counts of pairs are sparse, and come from a sample of bounded size.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg, sparse

_NEIGHBOUR_SAMPLE, _TOPIC_SAMPLE, _ATTENTION_SAMPLE = 1 << 23, 1 << 21, 1 << 19  # in tokens
STRETCH, _TOPIC_BLOCK = 1024, 64  # tokens
_TOPIC_FRACTION = 0.2  # of the dimensions
_PRIOR_COUNT = 5  # damps tokens that were seen only a few times
_RIDGE = 0.3
_COMMON = 1e-3  # a token of this frequency counts half


def rarity(frequencies: np.ndarray) -> np.ndarray:
    """[vocabulary] from 0 to 1, as in Arora et al. (2017)."""
    return _COMMON / (_COMMON + frequencies)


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
        topics = _block_counts(blocks, vocab_size).sqrt()
        weight = sparse.diags_array((topics.sum(axis=1) + _PRIOR_COUNT) ** -0.5)
        parts.append(_components(weight @ topics, topic_size, rng))
    # A part that a token's sample lacks stays zero.
    centred = [_unit(x - frequencies @ x) * x.any(axis=1, keepdims=True) for x in parts]
    rotation = linalg.qr(rng.standard_normal((size, size), np.float32))[0]  # evens out dimensions
    return _unit(np.hstack(centred)) @ rotation


def _sample(tokens: np.ndarray, most: int) -> np.ndarray:
    """[stretches, STRETCH] evenly spread over the text."""
    starts = np.linspace(0, len(tokens) - STRETCH, min(most, len(tokens)) // STRETCH, dtype=int)
    return np.lib.stride_tricks.sliding_window_view(tokens, STRETCH)[starts].astype(np.int32)


def _counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    ones = np.ones(rows.size, np.float32)
    return sparse.csr_array((ones, (rows.ravel(), columns.ravel())), shape)


def _block_counts(blocks: np.ndarray, vocab_size: int) -> sparse.csr_array:
    """[vocabulary, blocks]"""
    numbers = np.broadcast_to(np.arange(len(blocks), dtype=np.int32)[:, None], blocks.shape)
    return _counts(blocks, numbers, (vocab_size, len(blocks)))


def _pair_counts(sample: np.ndarray, distance: int, vocab_size: int) -> sparse.csr_array:
    """[vocabulary, vocabulary] how often the second comes so far after the first."""
    return _counts(sample[:, :-distance], sample[:, distance:], (vocab_size, vocab_size))


def _damped(counts: sparse.csr_array) -> sparse.csr_array:
    """The root of each count over the roots of its margins. It did better here than PPMI."""
    rows, columns = (sparse.diags_array((counts.sum(x) + _PRIOR_COUNT) ** -0.25) for x in (1, 0))
    return rows @ counts.sqrt() @ columns


def _components(matrix: sparse.csr_array, size: int, rng: np.random.Generator) -> np.ndarray:
    """[rows, size] by a randomized SVD, without the first component, which is only frequency."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    seed = int(rng.integers(2**31))
    left, strengths, _ = randomized_svd(matrix, size + 1, n_iter=3, random_state=seed)
    found = (left * np.sqrt(strengths))[:, 1:]
    found[np.diff(matrix.indptr) == 0] = 0
    return _unit(np.pad(found, [(0, 0), (0, size - found.shape[1])]))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-12)


def topic_directions(
    table: np.ndarray, tokens: np.ndarray, counts: np.ndarray, size: int
) -> np.ndarray:
    """[embedding, size] along which the rare tokens of a block's two halves agree most."""
    frequencies = (counts / counts.sum()).astype(np.float32)
    table = rarity(frequencies)[:, None] * (_unit(table) - frequencies @ _unit(table))
    halves = _sample(tokens, _ATTENTION_SAMPLE).reshape(-1, _TOPIC_BLOCK // 2)
    sums = _block_counts(halves, len(table)).T @ table  # [halves, embedding]
    agreement = sums[::2].T @ sums[1::2]
    strengths, directions = (x[..., ::-1][..., :size] for x in linalg.eigh(agreement + agreement.T))
    strengths = np.maximum(strengths, 1e-9)
    return directions * (strengths / strengths.mean()) ** 0.125


def neighbour_of(head: int) -> int:
    return (head // 2 + 1) * (1 if head % 2 else -1)  # -1, +1, -2, +2, ...


def neighbour_regressions(
    table: np.ndarray, tokens: np.ndarray, frequencies: np.ndarray, heads: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each head's value and output matrices, which regress an embedding on its neighbour's.

    They are [head_size, hidden] and [hidden, head_size]. A far neighbour counts for less.
    """
    table, hidden, sample = _unit(table), table.shape[1], _sample(tokens, _ATTENTION_SAMPLE)
    table -= frequencies @ table
    covariance, size = table.T @ (frequencies[:, None] * table), hidden // heads
    whitening = np.linalg.inv(covariance + _RIDGE * np.eye(hidden))
    for offset in map(neighbour_of, range(heads)):
        if offset < 0:  # the next head looks as far the other way
            pairs = _pair_counts(sample, -offset, len(table))
            forward = whitening @ (table.T @ (pairs @ table) / pairs.sum()) @ whitening
        left, strengths, right = np.linalg.svd(forward.T if offset < 0 else forward)
        roots = np.sqrt(np.sqrt(strengths[:size] / strengths[:size].mean()) / abs(offset))
        yield roots[:, None] * right[:size], left[:, :size] * roots

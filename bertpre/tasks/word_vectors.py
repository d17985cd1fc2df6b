"""A linear model on word vectors from unlabelled text: it knows words that no labelled row has.

A token's vector is the SVD of its positive pointwise mutual information with the tokens that share
a text with it (Levy et al. 2015). A text's is the mean of its tokens', weighted by TF-IDF.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertpre.vocab.tokenizer import Tokenizer

TEXTS_WANTED = 400_000
_MOST_PAIRS = 150_000_000  # of tokens in one text, which bounds time and memory
_SIZE, _CONTEXT_POWER = 64, 0.75
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 16_384, 1024


class WordVectors:
    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        """`texts` are in random order, since only the first may be used."""
        from sklearn.feature_extraction.text import TfidfTransformer
        from sklearn.utils.extmath import randomized_svd

        self._tokenizer = tokenizer
        counts = self._counts(texts, _MOST_PAIRS)
        self._weights = TfidfTransformer(sublinear_tf=True).fit(counts)
        left, strengths, _ = randomized_svd(_ppmi(counts), _SIZE, n_iter=3, random_state=0)
        vectors, is_seen = _unit(left * np.sqrt(strengths)), counts.sum(axis=0)[:, None] > 0
        self.of_tokens = _unit(vectors - (vectors * is_seen).sum(axis=0) / is_seen.sum()) * is_seen
        self._centre = self._means(counts[:_TEXTS_AT_ONCE]).mean(axis=0)

    def _counts(self, texts: Sequence[str], most_pairs: float = np.inf) -> Any:
        """Sparse [texts, vocabulary]"""
        from scipy import sparse

        parts, pairs = [], 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            ids, lengths = self._tokenizer.encode_texts(texts[start : start + _TEXTS_AT_ONCE])
            places = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), ids
            shape = len(lengths), len(self._tokenizer)
            parts.append(sparse.csr_array((np.ones(len(ids), np.float32), places), shape))
            pairs += np.square(np.diff(parts[-1].indptr), dtype=int).sum()
            if pairs > most_pairs:
                break
        return sparse.vstack(parts, format="csr")

    def _means(self, counts: Any) -> np.ndarray:
        return _unit(self._weights.transform(counts) @ self.of_tokens)

    def __call__(self, texts: Sequence[str]) -> list[Any]:
        """As TF-IDF's features are: a list of sparse [texts, features]."""
        from scipy import sparse

        return [sparse.csr_matrix(_unit(self._means(self._counts(texts)) - self._centre))]


def _ppmi(counts: Any) -> Any:
    """Sparse [vocabulary, vocabulary]"""
    from scipy import sparse

    holds = (counts > 0).astype(np.float32)  # [texts, vocabulary]
    by_token, blocks = holds.T.tocsr(), []
    totals = np.maximum(by_token @ (np.diff(holds.indptr) - 1.0), 1e-9)
    as_context = totals**_CONTEXT_POWER / (totals**_CONTEXT_POWER).sum()
    for first in range(0, len(totals), _TOKENS_AT_ONCE):
        pairs = (by_token[first : first + _TOKENS_AT_ONCE] @ holds).tocoo()
        tokens, contexts = pairs.row + first, pairs.col
        information = np.log(pairs.data / totals[tokens] / as_context[contexts], dtype=np.float32)
        kept = (information > 0) & (tokens != contexts)
        entries = information[kept], (pairs.row[kept], contexts[kept])
        blocks.append(sparse.csr_array(entries, pairs.shape))
    return sparse.vstack(blocks, format="csr")


def _unit(x: np.ndarray) -> np.ndarray:
    return x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-9)

"""Scores for search and similarity, and the lexical baselines beside them."""

from collections.abc import Callable, Sequence

import numpy as np

from bertpre.dataset.search import SearchSet
from bertpre.vocab.words import search_terms

# Gives the scores [queries, documents] of a slice of the queries.
Scorer = Callable[[slice], np.ndarray]

_DEPTH = 10
_SCORES_AT_ONCE = 1 << 23
_K1, _B = 1.2, 0.75  # BM25's usual term saturation and length normalization


def ndcg_by_query(search: SearchSet, scorer: Scorer) -> np.ndarray:
    """[queries] trec_eval's ndcg_cut.10: the gain is the grade, and the greater id wins a tie."""
    ids = search.document_ids
    id_order = np.argsort(sorted(range(len(ids)), key=ids.__getitem__))  # [documents]
    discounts = 1 / np.log2(np.arange(_DEPTH) + 2)
    depth, step = min(_DEPTH, len(ids)), max(1, _SCORES_AT_ONCE // len(ids))
    found = []
    for start in range(0, len(search.queries), step):
        block = slice(start, start + step)
        for scores, grades in zip(scorer(block), search.relevance[block], strict=True):
            candidates = np.flatnonzero(scores >= np.partition(scores, -depth)[-depth])
            top = candidates[np.lexsort((id_order[candidates], scores[candidates]))[::-1][:depth]]
            gains = [max(0, grades.get(ids[index], 0)) for index in top]
            ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)[:_DEPTH]
            best = discounts[: len(ideal)] @ ideal
            found.append(discounts[: len(gains)] @ gains / best if ideal else 0.0)
    return np.array(found)


def ndcg_at_10(search: SearchSet, scorer: Scorer) -> float:
    return float(ndcg_by_query(search, scorer).mean())


def cosine_scorer(queries: np.ndarray, documents: np.ndarray) -> Scorer:
    """From vectors [queries, size] and [documents, size], which are not copied."""
    query_norms, document_norms = (
        np.sqrt(np.einsum("ij,ij->i", x, x)).clip(1e-12) for x in (queries, documents)
    )
    return lambda block: (queries[block] / query_norms[block, None]) @ documents.T / document_norms


def bm25_scorer(search: SearchSet) -> Scorer:
    """BM25 with Lucene's inverse document frequency, without stemming or stop words."""
    from sklearn.feature_extraction.text import CountVectorizer

    if not any(map(search_terms, search.documents)):
        return lambda block: np.zeros((len(search.queries[block]), len(search.documents)))
    vectorizer = CountVectorizer(analyzer=search_terms, dtype=np.float32)
    counts = vectorizer.fit_transform(search.documents)  # [documents, terms], sparse rows
    lengths = np.asarray(counts.sum(axis=1)).ravel()
    frequencies = np.bincount(counts.indices, minlength=counts.shape[1])
    idf = np.log1p((len(lengths) - frequencies + 0.5) / (frequencies + 0.5))
    damping = np.repeat(_K1 * (1 - _B + _B * lengths / lengths.mean()), np.diff(counts.indptr))
    counts.data = idf[counts.indices] * counts.data / (counts.data + damping)
    weights, queries = counts.T.tocsr(), vectorizer.transform(search.queries)
    return lambda block: (queries[block] @ weights).toarray()


def lexical_similarities(first: Sequence[str], second: Sequence[str]) -> np.ndarray:
    """[pairs] The cosine of TF-IDF vectors of character n-grams, which suit any script."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 3), sublinear_tf=True)
    vectors = vectorizer.fit_transform([*first, *second])
    return np.asarray(vectors[: len(first)].multiply(vectors[len(first) :]).sum(axis=1)).ravel()


def spearman(similarities: np.ndarray, scores: np.ndarray) -> float:
    """0 where either side is constant, and so has no ranks."""
    from scipy.stats import spearmanr

    if np.ptp(similarities) == 0 or np.ptp(scores) == 0:
        return 0.0
    return float(spearmanr(similarities, scores).statistic)

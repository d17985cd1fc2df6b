"""Linear models on TF-IDF or on word vectors: the baseline, and the members of a teacher."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from bertpre.dataset.sequences import Columns, TargetsAt
from bertpre.read.text import clean
from bertpre.vocab import Tokenizer

_MOST_ROWS, _MOST_CHARACTERS, _MOST_TARGETS = 100_000, 40_000_000, 4_000_000
_MOST_COEFFICIENTS = 30_000_000
_FOLDS, _WORD = 3, r"\w+|[^\w\s]"
_SMOOTHING = 0.1  # of naive Bayes
_SCORES_AT_ONCE = 1 << 20
MOST_SVM_LABELS = 100  # it fits one classifier for each

Features = Callable[[Sequence[str]], list[Any]]  # each part is sparse [texts, features]
Estimators = dict[str, Any]  # scikit-learn's, by name
TEXTS_WANTED = 400_000
_MOST_PAIRS = 150_000_000  # of tokens in one text, which bounds time and memory
_SIZE, _CONTEXT_POWER = 64, 0.75
_TEXTS_AT_ONCE, _TOKENS_AT_ONCE = 16_384, 1024


def in_blocks(rows: int, labels: int) -> Iterator[slice]:
    """So that arrays of [rows, labels] stay small, however many labels there are."""
    step = max(1, _SCORES_AT_ONCE // labels)
    return (slice(start, start + step) for start in range(0, rows, step))


def _run_lengths(texts: Sequence[str]) -> tuple[int, int]:
    """A Korean or Chinese character holds about as much as two letters of an alphabet."""
    sample = "".join(texts[:: len(texts) // 200 + 1])
    return (1, 3) if sum(x >= "\u3040" for x in sample) > 0.2 * len(sample) else (2, 5)


class _WordsAndCharacters:
    """Words, pairs of words, and runs of characters within words."""

    def fit_transform(self, texts: Sequence[str], most: int) -> list[Any]:
        from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

        options = {"max_features": most, "dtype": np.float32}
        self._words = CountVectorizer(token_pattern=_WORD, ngram_range=(1, 2), **options)
        self._runs = CountVectorizer(analyzer="char_wb", ngram_range=_run_lengths(texts), **options)
        counts = self._counts(texts, "fit_transform")
        self._weights = [TfidfTransformer(sublinear_tf=True).fit(x) for x in counts]
        return self._weighted(counts)

    def _counts(self, texts: Sequence[str], method: str) -> list[Any]:
        """Characters are counted once for each distinct word, which is many times quicker."""
        from sklearn.feature_extraction.text import CountVectorizer

        texts = [clean(text)[0] or "_" for text in texts]  # or there may be no feature
        spaced = CountVectorizer(token_pattern=r"\S+", dtype=np.float32)
        counts = spaced.fit_transform(texts)
        runs = getattr(self._runs, method)(spaced.get_feature_names_out())
        return [getattr(self._words, method)(texts), counts @ runs]

    def _weighted(self, counts: list[Any]) -> list[Any]:
        return [
            weights.transform(x, copy=False)
            for weights, x in zip(self._weights, counts, strict=True)
        ]

    def __call__(self, texts: Sequence[str]) -> list[Any]:
        return self._weighted(self._counts(texts, "transform"))


def _joined(parts: list[Any], rows: int) -> Any:
    """Each part has the first texts, and then any second ones. A pair also gets its similarity."""
    from scipy import sparse

    if parts[0].shape[0] > rows:
        similarities = [sparse.csr_matrix(x[:rows].multiply(x[rows:]).sum(axis=1)) for x in parts]
        firsts, seconds = [x[:rows] for x in parts], [x[rows:] for x in parts]
        parts = [*firsts, *seconds, *(3 * x for x in similarities)]
    return sparse.hstack(parts, format="csr")


class Tfidf:
    """What a table is worth without BERT. Its scores are [examples, labels], like logits.

    A very large table is sampled.
    """

    def __init__(
        self, columns: Columns, targets: TargetsAt, labels: int, features: Features | None = None
    ) -> None:
        """`features` take the place of words and characters."""
        characters = sum(len(text) for texts in columns for text in texts)
        rows, width = len(columns[0]), targets(np.arange(1)).size
        fraction = min(_MOST_CHARACTERS / max(characters, 1), _MOST_TARGETS / (rows * width))
        count = min(_MOST_ROWS, rows, int(fraction * rows) + 1)
        self.rows = np.sort(np.random.default_rng(0).permutation(rows)[:count])
        dense = labels if width > 1 else min(labels, MOST_SVM_LABELS)  # naive Bayes is sparse
        most = _MOST_COEFFICIENTS // (2 * len(columns) * dense)
        sample = [texts[i] for texts in columns for i in self.rows]
        own = _WordsAndCharacters()
        self._features = features or own
        parts = features(sample) if features else own.fit_transform(sample, most)
        self._matrix = _joined(parts, count)
        self._targets, self._labels = targets(self.rows), labels

    def fit(self, estimators: Estimators) -> Callable[[Columns], dict[str, np.ndarray]]:
        """They share the features, which are the slow part."""
        every_row = np.ones(len(self.rows), bool)
        models = {name: self._fitted(every_row, x) for name, x in estimators.items()}

        def scores(columns: Columns) -> dict[str, np.ndarray]:
            parts = self._features([text for texts in columns for text in texts])
            matrix = _joined(parts, len(columns[0]))
            blocks = list(in_blocks(matrix.shape[0], self._labels))
            return {
                name: np.concatenate([self._scores(model, matrix[x]) for x in blocks])
                for name, model in models.items()
            }

        return scores

    def _fitted(self, wanted: np.ndarray, estimator: Any) -> Any:
        from sklearn.base import clone
        from sklearn.dummy import DummyClassifier

        targets = self._targets[wanted]
        targets = targets[:, 0] if targets.shape[1] == 1 else targets
        is_one_class = targets.dtype.kind == "i" and targets.ndim == 1 and np.ptp(targets) == 0
        model = DummyClassifier() if is_one_class else clone(estimator)
        with warnings.catch_warnings(action="ignore"):  # of rare labels, and loose convergence
            return model.fit(self._matrix[wanted], targets)

    def _scores(self, model: Any, matrix: Any) -> np.ndarray:
        if not hasattr(model, "classes_"):
            return model.predict(matrix)[:, None]
        methods = ("decision_function", "predict_log_proba")
        found = next(getattr(model, x) for x in methods if hasattr(model, x))(matrix)
        if self._targets.shape[1] > 1:
            return found
        found = np.stack([-found, found], axis=1) if found.ndim == 1 else found
        scores = np.full((len(found), self._labels), found.min() - 1, found.dtype)  # if unseen
        scores[:, model.classes_] = found
        return scores

    def _by_fold(
        self, folds: np.ndarray, estimator: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places among `rows`, with the scores of a model that was not trained on their fold."""
        for fold in np.unique(folds):
            model, held = self._fitted(folds != fold, estimator), np.flatnonzero(folds == fold)
            for some in (held[x] for x in in_blocks(len(held), self._labels)):
                yield some, self._scores(model, self._matrix[some])

    def cross_validated(self, folds: np.ndarray, estimators: Estimators) -> dict[str, np.ndarray]:
        """Those scores of all `rows`."""
        found = {}
        for name, estimator in estimators.items():
            places, scores = map(np.concatenate, zip(*self._by_fold(folds, estimator), strict=True))
            found[name] = scores[np.argsort(places)]
        return found

    def out_of_fold(self, estimator: Any, errors: Callable[..., np.ndarray]) -> np.ndarray:
        """For each of `rows`, the `errors(scores, rows)` of a model that was not trained on it."""
        folds = np.random.default_rng(0).permutation(len(self.rows)) % _FOLDS
        found = np.zeros(len(self.rows), np.float32)
        for some, scores in self._by_fold(folds, estimator):
            found[some] = errors(scores, self.rows[some])
        return found


def naive_bayes() -> Any:
    """scikit-learn's ComplementNB, without its dense [texts, labels] and [labels, features]."""
    from scipy import sparse
    from sklearn.base import BaseEstimator

    class SparseComplement(BaseEstimator):
        def fit(self, features: Any, labels: np.ndarray) -> Self:
            self.classes_, indexes = np.unique(labels, return_inverse=True)
            one_hot = sparse.eye_array(len(self.classes_), dtype=np.float32, format="csr")[indexes]
            counts = sparse.csr_array(features.T @ one_hot)  # [features, labels]
            totals = counts.sum(axis=1, dtype=float) + _SMOOTHING
            # A weight is log(the other labels' size / their count of the feature), in 3 terms.
            self.sizes_, self.totals_ = np.log(totals.sum() - counts.sum(axis=0)), np.log(totals)
            own = counts.data / np.repeat(totals, np.diff(counts.indptr))
            counts.data = -np.log1p(-own.clip(max=1 - 1e-9)).astype(np.float32)
            self.own_ = counts
            return self

        def decision_function(self, features: Any) -> np.ndarray:
            features = sparse.csr_array(features)
            sizes = np.outer(features.sum(axis=1), self.sizes_)
            shared = sizes - (features @ self.totals_)[:, None]
            return ((features @ self.own_).toarray() + shared).astype(np.float32)

    return SparseComplement()


def weighted_by_information(estimator: Any) -> Any:
    """IDF favours every rare word. This favours those that keep to a few labels, as NBSVM does for
    two (Wang and Manning 2012)."""
    from scipy import sparse, special
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import normalize

    class ByInformation(TransformerMixin, BaseEstimator):
        """A weight is the root of the KL divergence of p(label | feature) from p(label)."""

        def fit(self, features: Any, labels: np.ndarray) -> Self:
            """`features` are sparse [texts, features], and `labels` [texts]."""
            present, indexes = np.unique(labels, return_inverse=True)
            one_hot = sparse.eye_array(len(present), dtype=np.float32, format="csr")[indexes]
            counts = (one_hot.T @ (features > 0)).toarray()  # [labels, features]
            prior = counts.sum(axis=1, keepdims=True) / counts.sum()
            counts += prior  # one more text, of no label in particular
            counts /= counts.sum(axis=0)
            divergences = special.rel_entr(counts, prior, out=counts).sum(axis=0)
            self.weights_ = np.sqrt(divergences.clip(min=0))
            return self

        def transform(self, features: Any) -> Any:
            return normalize(features @ sparse.diags_array(self.weights_), copy=False)

    return make_pipeline(ByInformation(), estimator)


_CODE = """\
import numpy as np
from scipy import sparse, special
from sklearn import linear_model, multiclass, naive_bayes, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union

# `texts` and `new_texts` are lists of {texts}. `labels` has {labels} for each of `texts`.
tfidf = make_union(
    TfidfVectorizer(token_pattern=r"{word}", ngram_range=(1, 2), sublinear_tf=True),
    TfidfVectorizer(analyzer="char_wb", ngram_range={runs}, sublinear_tf=True),
)
{features}{weights}model = {estimator}.fit(x, labels)
predictions = model.predict(new_x)"""
_OF_TEXTS = "x, new_x = tfidf.fit_transform(texts), tfidf.transform(new_texts)\n"
_OF_PAIRS = """\
tfidf.fit([text for pair in texts for text in pair])
def features(pairs):
    a, b = ([v.transform(x) for _, v in tfidf.transformer_list] for x in zip(*pairs))
    cosines = [sparse.csr_matrix(3 * u.multiply(v).sum(axis=1)) for u, v in zip(a, b)]
    return sparse.hstack([*a, *b, *cosines], format="csr")
x, new_x = features(texts), features(new_texts)
"""
_BY_INFORMATION = """\
counts = (np.unique(labels)[:, None] == np.array(labels)).astype(float) @ (x > 0)
prior = counts.sum(axis=1, keepdims=True) / counts.sum()
shares = (counts + prior) / (counts + prior).sum(axis=0)
weights = sparse.diags(np.sqrt(special.rel_entr(shares, prior).sum(axis=0).clip(min=0)))
x, new_x = preprocessing.normalize(x @ weights), preprocessing.normalize(new_x @ weights)
"""
_IN_SCIKIT_LEARN = {
    "LinearSVC(": "svm.LinearSVC(",
    "Ridge(": "linear_model.Ridge(",
    "OneVsRestClassifier(": "multiclass.OneVsRestClassifier(",
    "SparseComplement(": f"naive_bayes.ComplementNB(alpha={_SMOOTHING}",
}


def as_code(estimator: Any, columns: Columns, link: str) -> str:
    """Python that trains it on TF-IDF with scikit-learn alone. It holds none of the texts."""
    is_weighted, is_pair = hasattr(estimator, "steps"), len(columns) == 2
    call = " ".join(repr(estimator[-1] if is_weighted else estimator).split())
    for ours, theirs in _IN_SCIKIT_LEARN.items():
        call = call.replace(ours, theirs)
    return _CODE.format(
        texts="pairs of strings" if is_pair else "strings",
        labels={"softmax": "a class", "sigmoid": "a row of 0 and 1", "identity": "a number"}[link],
        word=_WORD,
        runs=_run_lengths([text for texts in columns for text in texts]),
        features=_OF_PAIRS if is_pair else _OF_TEXTS,
        weights=_BY_INFORMATION * is_weighted,
        estimator=call,
    )


class WordVectors:
    """Features from unlabelled text, so that a linear model knows words that no labelled row has.

    A token's vector is the SVD of its positive pointwise mutual information with the tokens that
    share a text with it (Levy et al. 2015). A text's is the mean of its tokens', by TF-IDF.
    """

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

"""TF-IDF of words and characters with a linear model: what a table is worth without BERT."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from bertpre.dataset.examples import TargetsAt
from bertpre.dataset.labelled import Columns

_MOST_ROWS, _MOST_CHARACTERS, _MOST_TARGETS = 100_000, 40_000_000, 4_000_000
_MOST_COEFFICIENTS = 30_000_000
_FOLDS = 3

Features = Callable[[Sequence[str]], list[Any]]  # each part is sparse [texts, features]


class _Features:
    """Words, pairs of words, and runs of characters within words."""

    def fit_transform(self, texts: Sequence[str], most: int) -> list[Any]:
        from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

        # A Korean or Chinese character holds about as much as two letters of an alphabet.
        sample = "".join(texts[:: len(texts) // 200 + 1])
        sizes = (1, 3) if sum(x >= "\u3040" for x in sample) > 0.2 * len(sample) else (2, 5)
        options = {"max_features": most, "dtype": np.float32}
        self._words = CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **options)
        self._runs = CountVectorizer(analyzer="char_wb", ngram_range=sizes, **options)
        counts = self._counts(texts, "fit_transform")
        self._weights = [TfidfTransformer(sublinear_tf=True).fit(x) for x in counts]
        return self._weighted(counts)

    def _counts(self, texts: Sequence[str], method: str) -> list[Any]:
        """Characters are counted once for each distinct word, which is many times quicker."""
        from sklearn.feature_extraction.text import CountVectorizer

        texts = [text if text.strip() else "_" for text in texts]  # or there may be no feature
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
        parts = [
            *(x[:rows] for x in parts),
            *(x[rows:] for x in parts),
            *(3 * x for x in similarities),
        ]
    return sparse.hstack(parts, format="csr")


class Tfidf:
    """Its scores are [examples, labels], like logits. A very large table is sampled."""

    def __init__(
        self,
        columns: Columns,
        targets: TargetsAt,
        labels: int,
        estimator: Any,
        features: Features | None = None,
    ) -> None:
        """`features` take the place of words and characters."""
        characters = sum(len(text) for texts in columns for text in texts)
        rows, width = len(columns[0]), targets(np.arange(1)).size
        fraction = min(_MOST_CHARACTERS / max(characters, 1), _MOST_TARGETS / (rows * width))
        count = min(_MOST_ROWS, rows, int(fraction * rows) + 1)
        self.rows = np.sort(np.random.default_rng(0).permutation(rows)[:count])
        most = _MOST_COEFFICIENTS // (2 * len(columns) * labels)
        sample = [texts[i] for texts in columns for i in self.rows]
        own = _Features()
        self._features = features or own
        parts = features(sample) if features else own.fit_transform(sample, most)
        self._matrix = _joined(parts, count)
        self._targets, self._labels, self._estimator = targets(self.rows), labels, estimator

    def fit(self, rows: np.ndarray) -> Self:
        """On those of these rows that are in the sample."""
        self._model = self._fitted(np.isin(self.rows, rows), self._estimator)
        return self

    def fit_with(
        self, others: Sequence[Any], rows: np.ndarray
    ) -> Callable[[Columns], list[np.ndarray]]:
        """The scores of its own estimator and of others. They share the features, the slow part."""
        models = [self._fitted(np.isin(self.rows, rows), x) for x in (self._estimator, *others)]

        def scores(columns: Columns) -> list[np.ndarray]:
            matrix = self._matrix_of(columns)
            return [self._scores(model, matrix) for model in models]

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
        scores = np.full((len(found), self._labels), found.min() - 1)  # for a label it never saw
        scores[:, model.classes_] = found
        return scores

    def _matrix_of(self, columns: Columns) -> Any:
        found = self._features([text for texts in columns for text in texts])
        return _joined(found, len(columns[0]))

    def __call__(self, columns: Columns) -> np.ndarray:
        return self._scores(self._model, self._matrix_of(columns))

    def out_of_fold(self) -> np.ndarray:
        """For each of `rows`, the scores of a model that was not trained on it."""
        folds = np.random.default_rng(0).permutation(len(self.rows)) % _FOLDS
        scores = np.zeros((len(self.rows), self._labels), np.float32)
        for fold in np.unique(folds):
            scores[folds == fold] = self._scores(
                self._fitted(folds != fold, self._estimator), self._matrix[folds == fold]
            )
        return scores

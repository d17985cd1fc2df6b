"""Weighs TF-IDF's features by what each says about the label, for a self-training teacher.

IDF favours every rare word. This favours those that keep to a few labels, as NBSVM does for two
(Wang and Manning 2012).
"""

from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator, TransformerMixin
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
        self.weights_ = np.sqrt(special.rel_entr(counts, prior, out=counts).sum(axis=0).clip(min=0))
        return self

    def transform(self, features: Any) -> Any:
        return normalize(features @ sparse.diags_array(self.weights_), copy=False)

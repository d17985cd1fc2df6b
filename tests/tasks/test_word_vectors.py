import random

import numpy as np
import pytest
from scipy import sparse

from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import task_class
from bertpre.tasks.base import Labelled
from bertpre.vocab.files import read_tokenizer


def test_mutual_information_is_that_of_the_dense_formula(monkeypatch):
    monkeypatch.setattr(word_vectors, "_TOKENS_AT_ONCE", 5)
    counts = np.random.default_rng(0).poisson(0.4, (200, 12))
    together = (counts.T > 0) @ (1.0 * (counts > 0)) * (1 - np.eye(12))
    totals = together.sum(axis=1)
    expected = np.log(np.maximum(together / np.outer(totals, totals**0.75) * sum(totals**0.75), 1))
    found = word_vectors._ppmi(sparse.csr_array(counts)).toarray()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["classification", "multi_label", "regression"])
def test_a_word_that_no_labelled_row_has_is_known_by_its_company(trained, name):
    tokenizer, rng = read_tokenizer(trained / "vocab"), random.Random(0)
    words = [x[1:] for x in tokenizer.tokens if x[0] == "▁" and x[1:].isalpha()][:24]
    corpus = [" ".join(rng.sample(words[number % 2 :: 2], 4)) for number in range(500)]
    vectors = word_vectors.WordVectors([*corpus, ""], tokenizer)
    task = task_class(name)(TaskSpec(name, list("ab")))
    data = Labelled([words], np.arange(24)[:, None] % 2, words)
    train, heldout = data.take(np.arange(12)), data.take(np.arange(12, 24))
    model = task.tfidf(train, features=vectors).fit(np.arange(12))
    assert task.metrics(model(heldout.texts), heldout.targets)[task.headline(False)] > 0.9

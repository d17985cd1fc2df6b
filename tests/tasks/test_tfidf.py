import random

import numpy as np
import pytest
from scipy import sparse, stats

from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import task_class
from bertpre.tasks.base import Labelled
from bertpre.tasks.tfidf import WordVectors, _ppmi, weighted_by_information

NAMES = ["classification", "multi_label", "regression"]


def task(name, labels="abc"):
    return task_class(name)(TaskSpec(name, list(labels)))


def test_mutual_information_is_that_of_the_dense_formula(monkeypatch):
    monkeypatch.setattr("bertpre.tasks.tfidf._TOKENS_AT_ONCE", 5)
    counts = np.random.default_rng(0).poisson(0.4, (200, 12))
    together = (counts.T > 0) @ (1.0 * (counts > 0)) * (1 - np.eye(12))
    totals = together.sum(axis=1)
    expected = np.log(np.maximum(together / np.outer(totals, totals**0.75) * sum(totals**0.75), 1))
    found = _ppmi(sparse.csr_array(counts)).toarray()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_word_that_no_labelled_row_has_is_known_by_its_company(tokenizer, name):
    rng = random.Random(0)
    words = [x[1:] for x in tokenizer.tokens if x[0] == "▁" and x[1:].isalpha()][:24]
    corpus = [" ".join(rng.sample(words[number % 2 :: 2], 4)) for number in range(500)]
    vectors = WordVectors([*corpus, ""], tokenizer)
    own = task(name, "ab")
    data = Labelled([words], np.arange(24)[:, None] % 2, words)
    train, heldout = data.take(np.arange(12)), data.take(np.arange(12, 24))
    model = own.tfidf(train, features=vectors).fit({"linear": own.linear_model()})
    assert own.metrics(model(heldout.texts)["linear"], heldout.targets)[own.headline] > 0.9


@pytest.mark.parametrize("name", NAMES)
def test_tfidf_learns_a_word_in_a_script_without_spaces(name):

    marks = np.arange(60) % 3
    texts = [f"今天{'猫狗鸟'[mark]}很好{number}" for number, mark in enumerate(marks)]
    targets = {"classification": marks[:, None], "multi_label": marks[:, None]}
    data = Labelled([texts], targets.get(name, 1.0 * marks[:, None]), texts)
    heldout = data.take(np.arange(45, 60))
    found = task(name).baselines(data.take(np.arange(45)))(heldout)["TF-IDF"]
    assert task(name).metrics(found, heldout.targets)[task(name).headline] > 0.95


def test_a_feature_weighs_the_root_of_what_it_says_about_the_label():

    rng = np.random.default_rng(0)
    features = rng.random((40, 6)) * (rng.random((40, 6)) < 0.4)
    labels = np.array([0, 2, 2, 5] * 10)
    counts = np.stack([(features[labels == label] > 0).sum(axis=0) for label in (0, 2, 5)])
    prior = counts.sum(axis=1, keepdims=True) / counts.sum()
    expected = features * np.sqrt(stats.entropy(counts + prior, prior))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True).clip(min=1e-12)
    found = weighted_by_information("passthrough").fit_transform(
        sparse.csr_matrix(features, dtype=np.float32), labels
    )
    assert found.toarray() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("columns", [1, 2])
def test_each_linear_teacher_learns_and_scores_a_label_that_it_never_saw_lowest(columns):

    marks = np.arange(60) % 2 * 2
    texts = [f"{['cat', '', 'dog'][mark]} number {number}" for number, mark in enumerate(marks)]
    own, data = task("classification"), Labelled([texts] * columns, marks[:, None], texts)
    members = own.baselines(data.take(np.arange(40)))(data.take(np.arange(40, 60)))
    found = np.stack(list(members.values()))  # [members, texts, labels]
    assert found.argmax(axis=2).tolist() == [marks[40:].tolist()] * 3
    assert (found.argmin(axis=2) == 1).all()

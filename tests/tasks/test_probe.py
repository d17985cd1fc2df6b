"""The probe's arithmetic, and the baselines' code, beside scikit-learn."""

import random

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression, Ridge

from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import make_task, probe
from bertpre.tasks.base import Embedded, Labelled

RNG = np.random.default_rng(0)
# Unequal and far from zero, as hidden states are.
X = (5 + RNG.standard_normal((200, 12)) * np.geomspace(3, 0.3, 12)).astype(np.float32)
SIGNAL = X[:, 2:5] - 5 + RNG.standard_normal((200, 3))
NOISE = RNG.standard_normal((200, 150), np.float32)


def task_and_data(name, targets, texts=None):
    task = make_task(TaskSpec(name, ["a"] if name == "regression" else ["a", "b", "c"]))
    texts = texts or [f"w{number}" for number in range(len(targets))]
    return task, Labelled([texts], targets, texts)


def embedded(task, data, **features):
    return Embedded(features, task.as_soft_targets(data.targets), np.arange(len(data)), len(data))


def logits(head):
    return X @ head["classifier.weight"].T + head["classifier.bias"]


@pytest.mark.parametrize("name", ["classification", "multi_label", "regression"])
def test_it_is_scikit_learns_model(name, monkeypatch):
    monkeypatch.setattr(probe, "_TOLERANCE", 1e-9)
    penalty = 0.25 * X.var(axis=0).sum()
    logistic = LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=1000)
    if name == "classification":
        targets = SIGNAL.argmax(axis=1)[:, None]
        expected, link = logistic.fit(X, targets[:, 0]).predict_proba(X), special.softmax
    elif name == "multi_label":
        targets, link = np.where(SIGNAL > 0, np.arange(3), -1), special.expit
        expected = np.stack([logistic.fit(X, y).predict_proba(X)[:, 1] for y in SIGNAL.T > 0], 1)
    else:
        targets, link = SIGNAL[:, :1], np.array
        expected = Ridge(penalty).fit(X, targets[:, 0]).predict(X)[:, None]
    task, data = task_and_data(name, targets)
    head = probe.fit(task, embedded(task, data, mean=X), probe.Choice("mean", 0, 0.25))
    np.testing.assert_allclose([link(row) for row in logits(head)], expected, atol=5e-3)


def test_with_few_rows_for_each_class_it_is_a_ridge_classifier():
    task, data = task_and_data("classification", SIGNAL.argmax(axis=1)[:, None])
    few = embedded(task, data, mean=X).first(100)
    choice = probe.cross_validate(task, data, few).choice._replace(weighting=0, penalty=0.1)
    ridge = Ridge(X[:100].var(axis=0).sum()).fit(X[:100], few.targets)
    found = logits(probe.fit(task, few, choice)) / choice.scale / 10
    np.testing.assert_allclose(found, ridge.predict(X), atol=0.02)


def test_a_trained_layer_is_changed_by_ridge_on_what_it_gets_wrong():
    task, data = task_and_data("regression", SIGNAL[:, :1])
    trained = {"classifier.weight": NOISE[:1, :12], "classifier.bias": np.ones(1, np.float32)}
    head = probe.fit(task, embedded(task, data, mean=X), probe.Choice("mean", 0, 4.0), trained)
    change = Ridge(4 * X.var(axis=0).sum()).fit(X, (SIGNAL[:, :1] - logits(trained))[:, 0])
    np.testing.assert_allclose(
        logits(head)[:, 0], logits(trained)[:, 0] + change.predict(X), atol=0.05
    )


@pytest.mark.parametrize("good", ["mean", "cls"])
def test_it_chooses_the_pooling_that_holds_the_labels(good):
    task, data = task_and_data("classification", SIGNAL.argmax(axis=1)[:, None])
    found = probe.cross_validate(
        task, data, embedded(task, data, **{"mean": NOISE, "cls": NOISE, good: X})
    )
    assert found.choice.pooling == good
    assert task.metrics(found.logits, data.targets)["accuracy"] > 0.6


def test_rows_that_repeat_do_not_make_random_labels_look_learned():
    rows = np.arange(200) // 4
    labels = np.random.default_rng(1).integers(3, size=(50, 1))[rows]
    task, data = task_and_data("classification", labels, [f"w{x}" for x in rows])
    found = probe.cross_validate(task, data, embedded(task, data, mean=NOISE[rows]))
    assert task.metrics(found.logits, labels)["accuracy"] < 0.55


@pytest.mark.parametrize(
    ("name", "columns"),
    [("classification", 1), ("classification", 2), ("multi_label", 1), ("regression", 2)],
)
def test_the_code_for_a_baseline_predicts_what_that_baseline_does(name, columns):
    rng, words = random.Random(0), ["ferry", "Harbour", "rain,", "late", "gull", "tide", "nets"]
    texts = [[" ".join(rng.choices(words, k=5)) for _ in range(90)] for _ in range(columns)]
    marks = np.array([[word in text for word in words[:3]] for text in texts[0]])
    labels = {"multi_label": 1 * marks, "regression": 1.0 * marks.sum(1)}.get(name, marks.argmax(1))
    targets = np.where(marks, np.arange(3), -1) if name == "multi_label" else labels[:, None]
    task, data = task_and_data(name, targets)[0], Labelled(texts, targets, texts[0])
    train, rows = (
        data.take(np.arange(60)),
        texts[0] if columns == 1 else list(zip(*texts, strict=True)),
    )
    for model, scores in task.baselines(train)(data.take(np.arange(60, 90))).items():
        names = {"texts": rows[:60], "labels": labels[:60], "new_texts": rows[60:]}
        exec(task.baseline_code(model, train), names)
        expected = {"multi_label": scores > 0, "regression": scores[:, 0]}.get(
            name, scores.argmax(1)
        )
        np.testing.assert_allclose(names["predictions"], expected, atol=0.01)


def test_only_a_layer_too_large_for_the_learning_rate_is_scaled_down_to_train_from():
    task, data = task_and_data("classification", SIGNAL.argmax(axis=1)[:, None])
    head = probe.fit(task, embedded(task, data, cls=X), probe.Choice("cls", 0, 0.01))
    kept, small = (logits(probe.to_train_from(head, rate)) for rate in (1e-5, 1.0))
    np.testing.assert_array_equal(kept, logits(head))
    np.testing.assert_allclose(small / small.std(), kept / kept.std(), atol=1e-3)
    assert small.std() < kept.std() / 10

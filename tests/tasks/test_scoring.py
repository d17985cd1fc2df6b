import numpy as np
import pytest
from scipy.special import expit, softmax

from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import task_class
from bertpre.tasks.classification import as_targets

RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(4000, 3))
CLASSES = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(axis=1)[:, None]  # drawn by their softmax
TARGETS = {
    "classification": CLASSES,
    "multi_label": as_targets([*map(np.flatnonzero, RNG.random(LOGITS.shape) < expit(LOGITS))]),
    "regression": LOGITS[:, :1] + RNG.normal(size=(4000, 1)),
}


def task(name):
    return task_class(name)(TaskSpec(name, list("abc")))


@pytest.mark.parametrize("name", TARGETS)
def test_the_scores_that_are_resampled_are_those_that_are_reported(name):
    sums = np.ones((1, 4000)) @ task(name).statistics(LOGITS, TARGETS[name])
    expected = task(name).metrics(LOGITS, TARGETS[name])
    for key, value in task(name).summarize(sums, 4000).items():
        assert value[0] == pytest.approx(expected[key])


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    accuracy = np.mean(LOGITS.argmax(axis=1) == CLASSES[:, 0])
    margin = 1.96 * np.sqrt(accuracy * (1 - accuracy) / 4000)
    found = scoring.intervals(task("classification"), LOGITS, CLASSES)["accuracy"]
    assert found == pytest.approx([accuracy - margin, accuracy + margin], abs=0.002)


@pytest.mark.parametrize("name", TARGETS)
def test_the_weights_undo_a_temperature_and_ignore_noise(name):
    logits = LOGITS[:, :1] if name == "regression" else LOGITS
    members, targets = [4 * logits, logits[::-1]], task(name).as_soft_targets(TARGETS[name])
    found = calibration.best_weights(members, targets, task(name).link)
    assert found == pytest.approx([0.25, 0], abs=0.03)


def test_calibration_error_and_thresholds_are_those_worked_out_by_hand():
    confidences, right = np.array([0.9, 0.9, 0.6, 0.6]), np.array([1, 0, 1, 1])
    assert calibration.calibration_error(confidences, right) == pytest.approx((0.8 + 0.8) / 4)
    assert task("classification").soft_targets(LOGITS) == pytest.approx(
        softmax(LOGITS, axis=1), abs=1e-6
    )
    probabilities = np.repeat([[0.3, 0.9], [0.1, 0.1]], [12, 5], axis=0)
    targets = np.c_[np.arange(17) < 12, np.arange(17) < 3]
    assert calibration.best_thresholds(probabilities, targets) == pytest.approx([0.2, 0.5])


@pytest.mark.parametrize("name", TARGETS)
def test_tfidf_learns_a_word_in_a_script_without_spaces(name):
    from bertpre.dataset.labelled import Labelled

    marks = np.arange(60) % 3
    texts = [f"今天{'猫狗鸟'[mark]}很好{number}" for number, mark in enumerate(marks)]
    targets = {"classification": marks[:, None], "multi_label": marks[:, None]}
    data = Labelled([texts], targets.get(name, 1.0 * marks[:, None]), texts)
    found = task(name).baseline(data.take(np.arange(45)))(heldout := data.take(np.arange(45, 60)))
    assert task(name).metrics(found, heldout.targets)[task(name).headline(False)] > 0.95


def test_a_feature_weighs_the_root_of_what_it_says_about_the_label():
    from bertpre.tasks.information import ByInformation
    from scipy import sparse, stats

    features = RNG.random((40, 6)) * (RNG.random((40, 6)) < 0.4)
    labels = np.array([0, 2, 2, 5] * 10)
    counts = np.stack([(features[labels == label] > 0).sum(axis=0) for label in (0, 2, 5)])
    prior = counts.sum(axis=1, keepdims=True) / counts.sum()
    expected = features * np.sqrt(stats.entropy(counts + prior, prior))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True).clip(min=1e-12)
    found = ByInformation().fit_transform(sparse.csr_matrix(features, dtype=np.float32), labels)
    assert found.toarray() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("columns", [1, 2])
def test_each_linear_teacher_learns_and_scores_a_label_that_it_never_saw_lowest(columns):
    from bertpre.dataset.labelled import Labelled

    marks = np.arange(60) % 2 * 2
    texts = [f"{['cat', '', 'dog'][mark]} number {number}" for number, mark in enumerate(marks)]
    own, data = task("classification"), Labelled([texts] * columns, marks[:, None], texts)
    members = own.tfidf(data).fit_with(own.teaching_models(), np.arange(40))
    found = np.stack(members([texts[40:]] * columns))  # [members, texts, labels]
    assert found.argmax(axis=2).tolist() == [marks[40:].tolist()] * 3
    assert (found.argmin(axis=2) == 1).all()

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics

from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import task_class
from bertpre.tasks.base import Labelled, compare, evaluation
from bertpre.tasks.classification import _best_thresholds, _calibration_error, as_targets
from bertpre.tasks.whole_text import best_weights

RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(4000, 3))
CLASSES = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(axis=1)[:, None]  # drawn by their softmax
MARKS = RNG.random(LOGITS.shape) < expit(LOGITS)
TARGETS = {
    "classification": CLASSES,
    "multi_label": as_targets([*map(np.flatnonzero, MARKS)]),
    "regression": LOGITS[:, :1] + RNG.normal(size=(4000, 1)),
}


def task(name, **options):
    return task_class(name)(TaskSpec(name, list("abc"), options=options))


def test_class_scores_are_those_of_scikit_learn():
    true, found = CLASSES[:, 0], LOGITS.argmax(axis=1)
    scores = task("classification").metrics(LOGITS, CLASSES)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(true, found))
    assert scores["confusion_matrix"] == metrics.confusion_matrix(true, found).tolist()
    assert_same_by_class(scores, true, found)


def assert_same_by_class(scores, true, found):
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(true, found, average="macro"))
    names = ("precision", "recall", "f1", "support")
    by_class = [[x[name] for x in scores["per_class"].values()] for name in names]
    np.testing.assert_allclose(by_class, metrics.precision_recall_fscore_support(true, found))


@pytest.mark.parametrize("thresholds", [None, [0.2, 0.5, 0.9]])
def test_multi_label_scores_are_those_of_scikit_learn(thresholds):
    found = expit(LOGITS) > np.array(thresholds or 0.5)
    scores = task("multi_label", thresholds=thresholds).metrics(LOGITS, TARGETS["multi_label"])
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(MARKS, found))
    assert scores["confusion_matrix"] == metrics.multilabel_confusion_matrix(MARKS, found).tolist()
    assert_same_by_class(scores, MARKS, found)


def test_correlations_of_tied_values_are_those_of_scipy():
    true, logits, own = TARGETS["regression"].round(), LOGITS[:, :1].round(1), task("regression")
    own.target_scale = (0.5, 2.0)
    found, spearman = 0.5 + 2 * logits[:, 0], stats.spearmanr(logits, true).statistic
    pearson, mse = (
        stats.pearsonr(found, true[:, 0]).statistic,
        metrics.mean_squared_error(true, found),
    )
    expected = {"pearson": pearson, "spearman": spearman, "mse": mse}
    assert own.metrics(logits, true) == pytest.approx(expected)
    assert task("embedding").metrics(found, true[:, 0]) == pytest.approx({"spearman": spearman})


@pytest.mark.parametrize("value", [0.0, 0.1, 1e3 / 7])
def test_a_constant_prediction_has_no_correlation(value):
    scores = task("regression").metrics(np.full((4000, 1), value), TARGETS["regression"])
    assert (scores["pearson"], scores["spearman"]) == (0, 0)


def test_a_lead_over_another_model_is_measured_on_the_same_resamples():
    own, are_right = task("classification"), LOGITS.argmax(axis=1) == CLASSES[:, 0]
    worse = LOGITS.copy()
    worse[np.flatnonzero(are_right)[:40]] *= -1
    found = compare((own, LOGITS), (own, worse), CLASSES, "accuracy")
    margin = 1.96 * np.sqrt(0.01 * 0.99 / 4000)
    assert (found["accuracy"], found["difference"]) == pytest.approx(
        (are_right.mean() - 0.01, 0.01)
    )
    assert found["interval"] == pytest.approx([0.01 - margin, 0.01 + margin], abs=5e-4)


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    accuracy = np.mean(LOGITS.argmax(axis=1) == CLASSES[:, 0])
    margin = 1.96 * np.sqrt(accuracy * (1 - accuracy) / 4000)
    data = Labelled([["text"] * 4000], CLASSES, ["here"] * 4000)
    found = evaluation(task("classification"), LOGITS, data)["intervals"]["accuracy"]
    assert found == pytest.approx([accuracy - margin, accuracy + margin], abs=0.002)


@pytest.mark.parametrize("name", TARGETS)
def test_the_weights_undo_a_temperature_and_ignore_noise(name):
    logits = LOGITS[:, :1] if name == "regression" else LOGITS
    members, targets = [4 * logits, logits[::-1]], task(name).as_soft_targets(TARGETS[name])
    found = best_weights(members, targets, task(name).link)
    assert found == pytest.approx([0.25, 0], abs=0.03)


def test_calibration_error_and_thresholds_are_those_worked_out_by_hand():
    confidences, right = np.array([0.9, 0.9, 0.6, 0.6]), np.array([1, 0, 1, 1])
    assert _calibration_error(confidences, right) == pytest.approx((0.8 + 0.8) / 4)
    assert task("classification").soft_targets(LOGITS) == pytest.approx(
        softmax(LOGITS, axis=1), abs=1e-6
    )
    probabilities = np.repeat([[0.3, 0.9], [0.1, 0.1]], [12, 5], axis=0)
    targets = np.c_[np.arange(17) < 12, np.arange(17) < 3]
    assert _best_thresholds(probabilities, targets) == pytest.approx([0.2, 0.5])

"""Curves drawn by hand, whose verdict is plain to the eye."""

import pytest

from bertpre.config import Config, FinetuneConfig
from bertpre.report.history import History
from bertpre.report.verdict import judge, remarks


def where(index):
    return {"step": 100 * index, "tokens": 1000 * index, "seconds": index, "epoch": index / 2}


def training(name, losses):
    return [
        where(i)
        | {name: x, "skipped_steps": 100 * (x is None), "skipped_in_a_row": 10 * (x is None)}
        for i, x in enumerate(losses, 1)
    ]


def pretraining(heldout, train, **settings):
    figures = {"frequency_loss": 7.0, "nsp_accuracy": 0.5}
    evaluations = [where(i) | figures | {"mlm_loss": x} for i, x in enumerate(heldout)]
    config = Config().replace(**{"num_train_steps": 400} | settings)
    return History("run", config, training("mlm_loss", train), evaluations)


@pytest.mark.parametrize(
    ("heldout", "train", "state"),
    [
        ([], [], "early"),
        ([7.0], [6.9], "early"),
        ([9.0, 7.1, 7.0, 6.95, 6.93], [8.0, 7.0, 7.0, 6.9], "guessing"),
        ([7.0, 6.0, 5.2, 4.8, 4.6], [6.6, 5.7, 5.2, 4.9], "learning"),
        ([7.0, 4.7, 4.6, 4.6, 4.59], [5.6, 4.9, 4.8, 4.8], "level"),
        ([7.0, 5.5, 5.0, 5.2, 5.6], [6.0, 4.8, 3.9, 3.0], "overfitting"),
        ([7.0, 7.1, 7.3, 7.6, 7.9], [6.0, 4.8, 3.9, 3.0], "overfitting"),
        ([7.0, 5.5, 5.0, 6.9, 7.0], [6.0, 5.3, 6.5, 7.0], "diverged"),
        ([7.0, 30.0, 14.0, 11.0, 9.0], [40.0, 20.0, 12.0, 8.9], "diverged"),
        ([7.0, 5.5], [6.0, None], "diverged"),
        ([7.0, 4.5, 4.85], [5.0, 5.2], "early"),
        ([3.0, 3.4, 3.3, 3.2, 3.2], [3.5, 3.4, 3.3, 3.3], "diverged"),
        ([4.0, 4.4], [3.0], "overfitting"),
        ([7.0, 5.5, None], [6.0, 5.0], "diverged"),
    ],
)
def test_a_pretraining_run_is_judged_by_its_curves(heldout, train, state):
    assert judge(pretraining(heldout, train)).state == state


def test_the_advice_follows_the_budget_and_the_recipe():
    curves = [7.0, 6.0, 5.2, 4.8, 4.6], [6.6, 5.7, 5.2, 4.9]
    assert judge(pretraining(*curves)).advice.endswith("with a larger --num_train_steps.")
    assert "Let it run" in judge(pretraining(*curves, num_train_steps=401)).advice
    assert "--recipe=fast" in judge(pretraining([9, 7], [8], recipe="classic")).advice


def test_skipped_steps_and_pairs_at_chance_are_remarked_on():
    skipped, pairs = remarks(pretraining([7.0, 5.5], [6.0, None]))
    assert skipped.endswith("not finite: 100.")
    assert "near chance (50%)" in pairs


@pytest.mark.parametrize(
    ("accuracies", "losses", "state"),
    [
        ([0.3, 0.7, 0.7, 0.7, 0.7], [0.7, 0.6, 0.6, 0.6, 0.6], "guessing"),
        ([0.3, 0.75, 0.8, 0.83, 0.85], [0.7, 0.5, 0.45, 0.4, 0.38], "learning"),
        ([0.3, 0.84, 0.85, 0.85, 0.85], [0.7, 0.4, 0.38, 0.38, 0.38], "level"),
        ([0.3, 0.84, 0.86, 0.84, 0.82], [0.7, 0.4, 0.35, 0.45, 0.6], "overfitting"),
        ([0.3, 0.8, 0.7, 0.3, 0.7], [0.7, 0.5, 2.0, 4.0, 3.0], "diverged"),
        ([0.3, 0.85, 0.85, 0.7, 0.7], [0.7, 0.35, 0.35, 0.69, 0.69], "diverged"),
    ],
)
def test_a_classifier_is_judged_against_the_commonest_label(accuracies, losses, state):
    classes = {"per_class": {"a": {"support": 70}, "b": {"support": 30}}}
    classes["confusion_matrix"] = [[70, 0], [30, 0]]
    evaluations = [
        where(i) | classes | {"accuracy": accuracy, "loss": loss}
        for i, (accuracy, loss) in enumerate(zip(accuracies, losses, strict=True))
    ]
    train = [0.5, 0.3, 0.2, 0.1] if state == "overfitting" else losses[1:]
    config = FinetuneConfig().replace(task="classification", num_train_steps=400)
    run = History("run", config, training("loss", train), evaluations)
    assert judge(run).state == state

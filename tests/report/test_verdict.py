"""Curves drawn by hand, whose verdict is plain to the eye."""

import dataclasses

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
        ([7.0, 4.87, 4.92, 4.88, 4.87], [4.6, 3.8, 3.5, 3.3], "level"),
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


@pytest.mark.parametrize(("best_step", "state"), [(300, "learning"), (200, "level")])
def test_a_run_that_a_callback_stops_at_its_best_step_is_still_learning(best_step, state):
    run = pretraining([7.0, 6.0, 5.0, 4.5 if best_step == 300 else 5.01], [6.6, 5.7, 5.2])
    assert judge(dataclasses.replace(run, stopped_early=True, best_step=best_step)).state == state


def test_a_rise_within_the_first_pass_is_put_down_to_the_held_out_text():
    assert "another kind" in judge(pretraining([4.0, 4.4], [3.0])).reason
    assert "2.0 passes" in judge(pretraining([7, 5.5, 5, 5.2, 5.6], [6, 4.8, 3.9, 3])).reason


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
        ([0.3, 0.85, 0.83, 0.85, 0.85], [0.7, 0.4, 0.41, 0.4, 0.4], "level"),
        ([0.3, 1.0, 1.0, 1.0, 1.0], [0.7, 0.02, 0.01, 0.012, 0.02], "level"),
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


@pytest.mark.parametrize(("cosine", "advice"), [(0.7, "still far"), (0.95, "ready to use")])
def test_a_distilled_model_is_ready_only_when_it_is_close_to_the_full_one(cosine, advice):
    losses = enumerate([0.3, 0.2, 0.1])
    heldout = [where(i) | {"distillation_loss": x, "teacher_cosine": cosine} for i, x in losses]
    config = Config().replace(num_train_steps=200, objective="distillation")
    run = History("run", config, training("distillation_loss", [0.2, 0.1]), heldout)
    assert advice in judge(run).advice

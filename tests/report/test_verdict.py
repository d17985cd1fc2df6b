"""Curves drawn by hand, whose verdict is plain to the eye."""

import dataclasses
import re

import pytest

from bertpre.config import Config, FinetuneConfig
from bertpre.report import _comparison_page, _CorpusFacts, _run_page
from bertpre.report.history import History
from bertpre.report.samples import Samples
from bertpre.report.verdict import judge, remarks
from bertpre.run.metrics import counted, format_metrics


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


def test_the_commonest_label_is_counted_on_the_rows_of_the_final_score():
    tenth = {"per_class": {"a": {"support": 5}, "b": {"support": 5}}, "accuracy": 0.9, "loss": 0.3}
    folds = {"per_class": {"a": {"support": 70}, "b": {"support": 30}}, "accuracy": 0.9, "step": 0}
    folds |= {"exported": "frozen", "cross_validation": {"rows": 100, "frozen": 0.9}}
    config = FinetuneConfig().replace(task="classification", freeze_encoder=True)
    run = History("run", config, [], [where(0) | tenth], results=folds)
    assert "the majority-class baseline has accuracy 70.0%" in judge(run).reason
    trained = dataclasses.replace(run, results=folds | {"exported": "first", "step": 100})
    assert "Held out, the fine-tuned model has accuracy 90.0%" in judge(trained).reason


@pytest.mark.parametrize(("cosine", "advice"), [(0.7, "still far"), (0.95, "ready to use")])
def test_a_distilled_model_is_ready_only_when_it_is_close_to_the_full_one(cosine, advice):
    losses = enumerate([0.3, 0.2, 0.1])
    heldout = [where(i) | {"distillation_loss": x, "teacher_cosine": cosine} for i, x in losses]
    config = Config().replace(num_train_steps=200, objective="distillation")
    run = History("run", config, training("distillation_loss", [0.2, 0.1]), heldout)
    assert advice in judge(run).advice


def distillation(losses, **settings):
    heldout = [
        where(i) | {"distillation_loss": x, "teacher_cosine": 0.95} for i, x in enumerate(losses)
    ]
    config = Config().replace(objective="distillation", **{"num_train_steps": 300} | settings)
    return History("run", config, training("distillation_loss", losses[1:]), heldout)


@pytest.mark.parametrize(
    ("losses", "state"),
    [
        ([0.3, 0.4], "early"),
        ([0.3, 0.4, 0.35, 0.32], "worse"),
        ([0.3, 0.1, 0.11, 0.12], "overfitting"),
        ([0.3, 0.2, 0.1, 0.099], "level"),
        ([0.3, 0.2, 0.1, 0.09], "learning"),
    ],
)
def test_a_run_that_distils_is_judged_against_its_first_step(losses, state):
    assert judge(distillation(losses)).state == state


def ending_at(run, step, **more):
    """The same run of two evaluations, with the second one at another step."""
    train, last = ([records[-1] | {"step": step} | more] for records in (run.train, run.heldout))
    return dataclasses.replace(run, train=train, heldout=[run.heldout[0], *last])


@pytest.mark.parametrize("steps", [1, 3, 99])
@pytest.mark.parametrize("losses", [[5.0, 4.9], [5.0, 5.0], [7.0, 7.0]])
def test_a_few_steps_of_pretraining_are_too_short_to_judge(steps, losses):
    for run in (
        pretraining(losses, losses[1:], num_train_steps=steps),
        distillation(losses, num_train_steps=steps),
    ):
        verdict = judge(ending_at(run, steps))
        assert verdict.headline == "Too early to tell"
        assert "too short to judge" in verdict.reason
        assert verdict.advice.endswith("a larger --num_train_steps.")
        assert "ready" not in verdict.advice
        assert "1 steps" not in verdict.reason


def finished(scores, results, task="classification", name="accuracy", **settings):
    """A fine-tuning run whose commonest label is on 70% of the rows."""
    counts = {"a": 70, "b": 30}
    classes = {"per_class": {label: {"support": count} for label, count in counts.items()}}
    classes["confusion_matrix"] = [[[30, 0], [0, 70]], [[70, 0], [0, 30]]]
    heldout = [where(i) | classes | {name: x, "loss": 1 - x} for i, x in enumerate(scores)]
    step = heldout[-1]["step"]
    config = FinetuneConfig().replace(task=task, **settings or {"num_train_steps": step})
    results = {"step": step, name: scores[-1], "eval_rows": 100} | results
    train = training("loss", [1 - x for x in scores[1:]])
    return History("run", config, train, heldout, best_step=step, results=results)


def tfidf(accuracy, lead):
    comparison = {"metric": "accuracy", "difference": lead, "interval": [lead - 0.05, lead + 0.05]}
    judged = {"rows": 150, "model": accuracy + lead, "baseline": accuracy} | comparison
    return {"baseline": {"name": "TF-IDF", "accuracy": accuracy, "verdict": judged} | comparison}


@pytest.mark.parametrize("logged", [0.927, 0.3])
@pytest.mark.parametrize("exported", [None, "first", "student"])
def test_the_exported_model_has_only_the_score_with_its_fitted_thresholds(exported, logged):
    results = {"macro_f1": 0.99, "intervals": {"macro_f1": [0.98, 1.0]}, "mistakes": []}
    scores = [0.1, logged]
    if exported:
        stages = {stage: {"macro_f1": 0.8} for stage in ("first", "teacher", "student")}
        stages[exported] = {"macro_f1": logged}
        results["self_training"] = stages | {"exported": exported, "texts": 500}
        scores = [0.1, stages["first"]["macro_f1"]]
    run = finished(scores, results, "multi_label", "macro_f1")
    assert judge(run).state in ("learning", "level")
    assert "has macro-F1 99.0%" in judge(run).reason
    whole = _run_page(run, [], _CorpusFacts([], []), Samples([], []))
    for html in (whole, _comparison_page([run, run], [])):
        assert "macro-F1 99.0%" in html
        assert f"{logged:.1%}" not in html
        assert f"{logged:.3f}" not in html


@pytest.mark.parametrize(
    ("accuracy", "lead", "state"), [(0.7, -0.2, "early"), (0.8, -0.1, "behind"), (0.9, 0, "early")]
)
def test_a_run_that_the_clock_cut_short_is_told_so(accuracy, lead, state):
    run = finished([0.3, accuracy], tfidf(0.9, lead), max_minutes=0.1, num_train_epochs=3)
    verdict = judge(ending_at(run, 6, epoch=0.04))
    assert verdict.state == state
    assert verdict.advice.startswith("--max_minutes ended training at step 6, after 0.04 epochs")
    assert "same command with a larger" in verdict.advice
    assert "columns" not in verdict.advice


def test_a_budget_of_a_few_steps_is_named_in_place_of_the_columns():
    verdict = judge(ending_at(finished([0.3, 0.7], {}, num_train_steps=6), 6, epoch=0.04))
    assert verdict.state == "early"
    assert verdict.advice.startswith("The budget ended training at step 6, after 0.04 epochs")
    assert "a larger --num_train_steps" in verdict.advice


@pytest.mark.parametrize(("step", "epoch", "steps"), [(600, 2.0, 1000), (6, 3.0, 6)])
def test_the_clock_is_not_blamed_after_whole_epochs_or_the_last_step(step, epoch, steps):
    run = finished([0.3, 0.7], {}, max_minutes=5, num_train_steps=steps)
    verdict = judge(ending_at(run, step, epoch=epoch))
    assert verdict.state == "guessing"
    assert verdict.advice.startswith("Check that the text and label columns")


@pytest.mark.parametrize(
    ("lead", "state", "advice"),
    [
        (-0.1, "behind", "TF-IDF is the better choice. In a new run, give more text as --unl"),
        (0.01, "learning", "TF-IDF would serve as well"),
        (0.1, "learning", "ready for `bertpre predict`"),
    ],
)
def test_the_majority_class_and_tfidf_are_each_called_by_name(lead, state, advice):
    verdict = judge(finished([0.3, 0.85], tfidf(0.85 - lead, lead)))
    assert (verdict.state, advice in verdict.advice) == (state, True)
    assert "the majority-class baseline has accuracy 70.0%" in verdict.reason
    assert f"TF-IDF has accuracy {0.85 - lead:.1%}" in verdict.reason
    assert f"{verdict.reason} {verdict.advice}".count("baseline") == 1


@pytest.mark.parametrize(
    ("start", "state", "advice"),
    [(0.5, "learning", "ready for `bertpre embed`."), (0.82, "worse", "The starting model is")],
)
def test_an_embedding_model_is_judged_against_the_one_it_started_from(start, state, advice):
    results = {"starting_model": {"ndcg_at_10": start}}
    verdict = judge(finished([start, 0.8], results, "embedding", "ndcg_at_10"))
    assert (verdict.state, advice in verdict.advice) == (state, True)
    assert "--pooling" not in verdict.advice


def test_only_rows_that_made_no_choice_can_show_a_gap_beyond_the_noise():
    results = tfidf(0.95, -0.1)
    assert judge(finished([0.3, 0.85], results)).headline == "Behind TF-IDF"
    results["baseline"]["verdict"] = tfidf(0.87, -0.02)["baseline"]["verdict"]
    assert "2.0 points worse, which is within" in judge(finished([0.3, 0.85], results)).reason
    del results["baseline"]["verdict"]
    verdict = judge(finished([0.3, 0.85], results))
    assert "10.0 points worse" in verdict.reason
    assert "noise" not in verdict.reason
    assert verdict.state != "behind"


def test_the_probe_is_shown_beside_the_model_and_an_encoder_that_is_the_limit_is_named():
    results = tfidf(0.95, -0.1) | {"exported": "first", "frozen": {"accuracy": 0.8}}
    verdict = judge(finished([0.8, 0.85], results))
    assert re.search("85.0%.*the probe has accuracy 80.0%.*TF-IDF has accuracy 95", verdict.reason)
    assert re.search("The encoder is the limit.* such as sentence-transformers/", verdict.advice)


def test_a_headline_names_its_baseline():
    assert judge(pretraining([9, 7], [8])).headline == "No better than the unigram baseline"
    assert judge(finished([0.3, 0.7], {})).headline.endswith("than the majority-class baseline")


def test_scores_on_training_data_are_not_judged_or_called_held_out():
    run = ending_at(pretraining([7.0, 2.0], [2.0]), 400, on_training_data=True)
    assert judge(run).headline == "Not judged"
    page = _run_page(run, [], _CorpusFacts([], []), Samples([], []))
    assert "On the training data, at step 400" in page
    assert not re.search("held.out", page.replace("Nothing is held out", ""), re.I)


def test_hundreds_of_epochs_are_remarked_on_in_plain_numbers():
    run = ending_at(pretraining([7.0, 2.0], [2.0]), 400, epoch=3580.2)
    assert "the same text 3,580 times" in remarks(run)[0]
    assert [counted(x, "step") for x in (1, 0.405376, 3580)] == [
        "1 step",
        "0.41 steps",
        "3,580 steps",
    ]
    assert format_metrics({"mse": 123456.7}) == "MSE 123,457"

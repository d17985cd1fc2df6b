import json
import random
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax

import bertpre as api
from bertpre.config.hardware import Hardware
from bertpre.config.recipes import TaskRecipe
from bertpre.config.resolve import DataSize, resolve_finetuning
from bertpre.finetuning import self_training
from bertpre.finetuning.self_training import Unlabelled, more_text
from bertpre.plan.finetuning import plan_finetuning
from bertpre.run import Run
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Placement
from bertpre.tasks import make_task, task_of
from bertpre.tasks.base import Labelled
from tests.helpers import ENGLISH, assert_same_weights, last_weights, records, refusal, succeeds

WORDS = sorted(set(re.findall("[a-z]{4,}", ENGLISH)))[:120]


def texts(count, seed):
    """Each has words of one half of the list. Every tenth is longer than the model."""
    rng = random.Random(seed)
    for number in range(count):
        words = rng.choices(WORDS[number % 2 :: 2], k=30 if number % 10 == 0 else 4)
        yield " ".join(words), "ab"[number % 2]


def write(path, rows):
    path.write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    return path


@pytest.fixture(scope="module", autouse=True)
def few_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_training, "_FEWEST_STEPS", 60)
        patch.setattr(self_training, "_TEXTS_PER_ROW", 4)
        patch.setattr(self_training, "_FEWEST_FOR_VECTORS", 100)
        patch.setattr("bertpre.config.recipes.finetuning_epochs", lambda *_: 1)
        yield


@pytest.fixture(scope="module")
def taught(trained, tmp_path_factory, few_steps):
    """The probe is behind TF-IDF. The last training row is mislabelled."""
    folder = tmp_path_factory.mktemp("taught")
    heldout = list(texts(100, 2))
    train = write(folder / "t.tsv", [*texts(200, 1), heldout[1], (" ".join(WORDS[:12:2]), "b")])
    unlabelled = [text for text, _ in [*texts(300, 3), heldout[3]]]
    (folder / "u.txt").write_text("\n\n".join(unlabelled))
    done = succeeds(
        "finetune", model=trained, train_file=train, eval_file=write(folder / "e.tsv", heldout),
        unlabeled_file=folder / "u.txt", output_dir=folder / "run", learning_rate=0.01,
    )  # fmt: skip
    (folder / "printed").write_text(done.err + done.out)
    return folder / "run"


def test_the_saved_config_would_repeat_both_stages(taught, tmp_path):
    again = api.FinetuneConfig.load(taught / "config.toml")
    assert plan_finetuning(Run(tmp_path), again.given()).config.finetuning.self_training is None


def results(run):
    return json.loads((run / "results.json").read_text())


def test_a_model_behind_tfidf_gets_a_student_which_is_exported_and_compared(taught):
    found, printed = results(taught), taught.with_name("printed").read_text()
    stages = found["self_training"]
    assert (stages["exported"], stages["teacher"]["members"][-1][-12:]) == (
        "student",
        "word vectors",
    )
    assert found["accuracy"] == stages["student"]["accuracy"] > found["frozen"]["accuracy"]
    assert "first" not in stages  # the probe is behind TF-IDF, so the student has all the time
    assert (found["baseline"]["name"], found["baseline"]["accuracy"]) == ("TF-IDF", 1)
    assert found["baseline"]["difference"] == pytest.approx(found["accuracy"] - 1)
    assert "TF-IDF has accuracy 100.0%" in printed
    assert re.search("match a held-out row: [1-9]", printed)
    assert (found["overlap"]["rows"], found["eval_rows"], found["train_rows"]) == (1, 99, 202)
    assert re.search("20 of 202 texts are longer than .* in windows", printed)
    assert len(self_training.read_lesson(Run(taught).student.labels).rivals) == 1
    assert any(x["where"].endswith("line 203") for x in found["suspect_labels"])
    report = (taught / "report.html").read_text("utf-8")
    assert all(
        x in report for x in ["Labels that look wrong", "The student is exported", "has too, the"]
    )


def test_evaluate_gives_the_scores_of_the_run_with_their_intervals(taught):
    flags = {"model": taught, "input_file": taught.with_name("e.tsv")}
    found, expected = json.loads(succeeds("evaluate", "--json", **flags).out), results(taught)
    for name in ("accuracy", "macro_f1", "calibration_error"):
        assert found[name] == pytest.approx(expected[name], abs=1e-4)
    low, high = found["intervals"]["accuracy"]
    assert low <= found["accuracy"] <= high
    assert found["overlap"]["rows"] == 1
    assert found["overlap"]["without"] == pytest.approx(expected["overlap"]["without"], abs=1e-6)
    printed = succeeds("evaluate", **flags | {"model": taught / "export"})
    assert "95% intervals" in printed.out
    assert re.search("1 of the 100 rows.* the first at .*e.tsv, line 3", printed.err)


def test_the_card_pools_windows_in_transformers_as_predict_does(taught):
    code = re.search(r"```python\n(.*?)```", (taught / "export" / "README.md").read_text(), re.S)[1]
    exec(code.replace("path/to/this/folder", str(taught / "export")), names := {})
    text = " ".join([*WORDS[:80:2], *WORDS[1:60:2]])
    assert len(transformers.AutoTokenizer.from_pretrained(taught / "export").tokenize(text)) > 96
    with torch.no_grad():
        expected = names["logits_of"](text).softmax(0)[0].item()
    assert api.load(taught).predict([text])[0]["probability_a"] == pytest.approx(expected, abs=1e-5)
    head = Run(taught).checkpoint().weights()["classifier.weight"] / results(taught)["temperature"]
    np.testing.assert_allclose(
        api.load(taught)._pretrained.weights["classifier.weight"], head, rtol=1e-5
    )


@pytest.mark.parametrize("lost", ["student", "the student's last step"])
def test_it_resumes_in_any_stage_to_the_same_weights(taught, tmp_path, lost):
    run = shutil.copytree(taught, tmp_path / "run")
    outcome = json.loads((run / "outcome.json").read_text())
    unfinished = outcome | {"is_student": False, "weights_sha256": "", "temperature": 1.0}
    (run / "outcome.json").write_text(json.dumps(unfinished))
    shutil.rmtree(run / "student" if lost == "student" else max(run.glob("student/checkpoints/*")))
    printed = succeeds("finetune", output_dir=run).err
    assert ("Resuming from step" in printed) == (lost != "student")
    assert_same_weights(last_weights(run / "student"), last_weights(taught / "student"))
    assert results(run)["self_training"] == results(taught)["self_training"]
    assert "is finished" in succeeds("finetune", output_dir=run).err


def test_a_teacher_labels_the_text_in_the_order_of_our_labels(taught):
    new = [text for text, _ in texts(6, 4)]
    expected = [[x["probability_b"], x["probability_a"]] for x in api.load(taught).predict(new)]
    ours = make_task(TaskSpec("classification", ["B", "A"], text_columns=["text"]))
    on_cpu = Placement(lambda: (False, "float32"))
    found = softmax(self_training.open_teacher(str(taught), ours, on_cpu)([new]), axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_teacher_needs_the_same_labels(trained, taught, tmp_path):
    table = write(tmp_path / "t.tsv", [(x, y + "x") for x, y in texts(20, 1)])
    flags = {"model": trained, "train_file": table, "output_dir": tmp_path / "run"}
    assert "has the labels a, b" in refusal("finetune", **flags, teacher=taught)


def test_a_budget_in_steps_limits_both_stages_and_a_named_teacher_teaches(
    trained, taught, tmp_path
):
    flags = {"model": trained, "train_file": taught.with_name("t.tsv"), "output_dir": tmp_path}
    succeeds("finetune", **flags, teacher=taught, num_train_steps=2, optimizer="sgd")
    assert results(tmp_path)["self_training"]["teacher"]["model"] == str(taught)
    assert [records(x, "eval")[-1]["step"] for x in (tmp_path, tmp_path / "student")] == [2, 2]


def test_a_budget_in_epochs_leaves_the_batch_and_self_training_as_they_are(trained, tmp_path):
    rows = [(text, {"a": 10.5, "b": 30.5}[label]) for text, label in texts(300, 1)]
    flags = {"model": trained, "train_file": write(tmp_path / "t.tsv", rows), "optimizer": "sgd"}
    succeeds("finetune", **flags, output_dir=tmp_path, num_train_epochs=1)
    assert api.FinetuneConfig.load(tmp_path / "config.toml").training.train_batch_size == 16
    assert results(tmp_path)["self_training"]["teacher"]["pearson"] > 0.9
    assert [records(x, "eval")[-1]["epoch"] for x in (tmp_path, tmp_path / "student")] == [1, 1]


def test_the_student_has_the_batch_of_its_own_rows_unless_one_is_given(taught, tmp_path):
    def planned(**flags):
        given = {"model": str(taught), "train_file": str(taught.with_name("t.tsv"))} | flags
        plan, size = plan_finetuning(Run(tmp_path), given), DataSize(900, 100_000, 5000, 20)
        resolved = resolve_finetuning(plan.config, size, TaskRecipe(), plan.facts(Hardware()))
        rows = Labelled([["a b"] * 5000], np.zeros(5000), [""] * 5000)
        data = SimpleNamespace(train=rows, task=task_of(plan.start))
        return resolved.step.batch_size, *self_training._texts_and_batch_size(resolved, data, 20)

    assert planned() == (32, 20_000, 64)
    assert planned(train_batch_size=16) == (16, 20_000, 16)
    assert planned(max_minutes=1e-4) == (8, 5000, 8)


def test_sequences_get_no_student_unless_it_is_asked_for(trained, tmp_path):
    rng = random.Random(0)
    rows = [("".join(rng.choices("ACGT", k=20)), "ab"[i % 2]) for i in range(400)]
    flags = {"model": trained, "train_file": write(tmp_path / "t.tsv", rows), "dry_run": True}
    flags["output_dir"] = tmp_path / "run"
    assert "crops of DNA" in succeeds("finetune", **flags).err
    assert "crops of DNA" not in succeeds("finetune", **flags, self_training=True).err


def test_no_crop_is_a_held_out_text():
    def labelled(*rows):
        return Labelled([rows], np.zeros(len(rows)), rows)

    (found,), _ = more_text(labelled(*["a b c"] * 20), labelled("A  b"), Unlabelled(), 200, seed=0)
    assert "b c" in found
    assert "a b" not in found


def test_more_minutes_keep_the_student_and_more_text_is_refused_once_it_is_too_late(
    taught, tmp_path
):
    run = shutil.copytree(taught, tmp_path / "run")
    assert "is finished" in succeeds("finetune", output_dir=run, max_minutes=5).err
    assert "past the point" in refusal(
        "finetune", output_dir=run, unlabeled_file=taught.with_name("t.tsv")
    )


def test_unlabelled_rows_are_distinct_read_by_the_trained_column_and_never_held_out(tmp_path):
    rows = [{"title": f"a {i % 50}\nb {i % 50}", "body": "Longer text. " * 9} for i in range(900)]
    (path := tmp_path / "u.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train, heldout = (Labelled([[text]], np.zeros(1), [""]) for text in ("c", "a 7\nb 7"))
    (found,), _ = more_text(train, heldout, Unlabelled((str(path),), ["title"]), 98, seed=0)
    assert set(found) == {f"{x} {i}" for x in "ab" for i in range(50) if i != 7}

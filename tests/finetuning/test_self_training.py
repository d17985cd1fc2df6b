import dataclasses
import json
import random
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import bertpre as api
from bertpre.config.hardware import Hardware
from bertpre.finetuning.self_training import Unlabelled, more_text
from bertpre.plan import plan_finetuning
from bertpre.pretrained import open_model
from bertpre.run import Run
from bertpre.tasks import task_of
from bertpre.tasks.base import Labelled
from tests.helpers import ENGLISH, assert_same_weights, last_weights, refusal, succeeds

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
    """One epoch leaves the first model behind TF-IDF. The last training row is mislabelled."""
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
    assert plan_finetuning(Run(tmp_path), again.given()).config.task.self_training == "auto"


def results(run):
    return json.loads((run / "results.json").read_text())


def test_a_model_behind_tfidf_gets_a_student_which_is_exported_and_compared(taught):
    found, printed = results(taught), taught.with_name("printed").read_text()
    stages = found["self_training"]
    assert (stages["exported"], len(stages["teacher"]["weights"])) == ("student", 5)
    assert found["accuracy"] == stages["student"]["accuracy"] > stages["first"]["accuracy"]
    assert (found["baseline"]["name"], found["baseline"]["accuracy"]) == ("TF-IDF", 1)
    assert found["baseline"]["difference"] == pytest.approx(found["accuracy"] - 1)
    assert "The baseline, TF-IDF, has accuracy 100.0%" in printed
    assert re.search("match a held-out row: [1-9]", printed)
    assert found["overlap"]["rows"] == 1
    assert any(x["where"].endswith("line 203") for x in found["suspect_labels"])
    report = (taught / "report.html").read_text("utf-8")
    assert all(
        x in report for x in ["Labels that look wrong", "The student is exported", "too, the"]
    )


def test_evaluate_gives_the_scores_of_the_run_with_their_intervals(taught):
    flags = {"model": taught, "input_file": taught.with_name("e.tsv")}
    found, expected = json.loads(succeeds("evaluate", "--json", **flags).out), results(taught)
    for name in ("accuracy", "macro_f1", "calibration_error"):
        assert found[name] == pytest.approx(expected[name], abs=1e-4)
    low, high = found["intervals"]["accuracy"]
    assert low <= found["accuracy"] <= high
    assert found["overlap"] == expected["overlap"]
    printed = succeeds("evaluate", **flags | {"model": taught / "export"})
    assert "95% intervals" in printed.out
    assert re.search("1 of the 100 rows are in the file .*e.tsv, line 3", printed.err)


def test_the_card_pools_windows_in_transformers_as_predict_does(taught):
    code = re.search(r"```python\n(.*?)```", (taught / "export" / "README.md").read_text(), re.S)[1]
    exec(code.replace("path/to/this/folder", str(taught / "export")), names := {})
    text = " ".join([*WORDS[:80:2], *WORDS[1:60:2]])
    assert len(transformers.AutoTokenizer.from_pretrained(taught / "export").tokenize(text)) > 96
    with torch.no_grad():
        expected = names["logits_of"](text).softmax(0)[0].item()
    assert api.load(taught).predict([text])[0]["probability_a"] == pytest.approx(expected, abs=1e-5)
    head = Run(taught).checkpoint().weights()["classifier.weight"] / results(taught)["temperature"]
    np.testing.assert_allclose(names["model"].model.classifier.weight.detach(), head, rtol=1e-5)


@pytest.mark.parametrize("lost", ["student", "the student's last step"])
def test_it_resumes_in_any_stage_to_the_same_weights(taught, tmp_path, lost):
    run = shutil.copytree(taught, tmp_path / "run")
    outcome = json.loads((run / "outcome.json").read_text())
    unfinished = outcome | {"is_student": False, "weights_sha256": "", "temperature": 1.0}
    (run / "outcome.json").write_text(json.dumps(unfinished))
    shutil.rmtree(run / "student" if lost == "student" else max(run.glob("student/checkpoints/*")))
    succeeds("finetune", output_dir=run)
    # The keys' bias has no gradient but rounding errors, which Adam scales up.
    found, expected = (
        {k: v for k, v in last_weights(x / "student").items() if not k.endswith("key.bias")}
        for x in (run, taught)
    )
    assert_same_weights(found, expected, 1e-3)
    assert "is finished" in succeeds("finetune", output_dir=run).err


def test_a_teacher_needs_the_same_labels_and_given_steps_mean_one_stage(trained, taught, tmp_path):
    flags = {"model": trained, "train_file": taught.with_name("t.tsv"), "num_train_steps": 2}
    succeeds("finetune", "--nobaseline", **flags, output_dir=tmp_path / "one")
    assert not results(tmp_path / "one").keys() & {"baseline", "self_training"}
    succeeds("finetune", **flags, teacher=taught, output_dir=tmp_path / "two", learning_rate=0.01)
    assert results(tmp_path / "two")["self_training"]["teacher"]["model"] == str(taught)
    flags["train_file"] = write(tmp_path / "t.tsv", [(x, y + "x") for x, y in texts(20, 1)])
    assert "has the labels a, b" in refusal(
        "finetune", **flags, teacher=taught, output_dir=tmp_path / "r"
    )


def test_the_student_has_the_batch_of_its_own_rows_unless_one_is_given(taught, tmp_path):
    def planned(**flags):
        given = {"model": str(taught), "train_file": str(taught.with_name("t.tsv"))} | flags
        config = plan_finetuning(Run(tmp_path), given).config
        config = dataclasses.replace(config, step=config.step._replace(batch_size=16))
        rows = Labelled([["a b"] * 5000], np.zeros(5000), [""] * 5000)
        data = SimpleNamespace(train=rows, task=task_of(model))
        return self_training._texts_and_batch_size(config, data, Hardware(), 20)

    model = open_model(str(taught))
    assert planned() == (20_000, 64)
    assert planned(train_batch_size=16) == (20_000, 16)
    assert planned(max_minutes=1e-4) == (5000, 16)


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


def test_multi_label_fine_tuning_needs_no_optional_flag(trained, tmp_path):
    rng, topics = random.Random(0), {"sea": WORDS[0], "land": WORDS[1], "air": WORDS[2]}
    with (path := tmp_path / "t.jsonl").open("w") as file:
        for _ in range(400):
            labels = [name for name in topics if rng.random() < 0.4]
            words = [*map(topics.get, labels), *rng.choices(WORDS[3:], k=4)]
            print(json.dumps({"text": " ".join(words), "labels": labels}), file=file)
    succeeds("finetune", model=trained, train_file=path, output_dir=tmp_path / "run")
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert results["task"] == "multi_label"
    assert results["self_training"]["teacher"]["macro_f1"] > 0.9

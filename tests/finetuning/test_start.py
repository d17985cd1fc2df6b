"""Runs that end at step 0. Only one of them goes on to take a step."""

import json
import random
import shutil

import numpy as np
import pytest

import bertpre as api
from bertpre.pretrained import open_model
from bertpre.run import Run
from tests.finetuning import test_defaults as made
from tests.helpers import ROOT, assert_same_weights, records, refusal, serve, succeeds


def table(path, make=made.classification, count=150, seed=0):
    rng = random.Random(seed)
    return made.write_rows(path, [make(rng) for _ in range(count)])


def results(run):
    return json.loads((run / "results.json").read_text())


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.delattr("bertpre.stage.Trainer")


@pytest.fixture(scope="module")
def frozen(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    flags = {
        "model": trained,
        "train_file": table(folder / "t.jsonl"),
        "output_dir": folder / "run",
    }
    (folder / "printed").write_text(succeeds("finetune", "--freeze_encoder", **flags).out)
    return folder / "run"


def test_the_encoder_stays_and_a_small_table_is_cross_validated_and_all_learned(
    trained, frozen, tmp_path
):
    found, ours, theirs = results(frozen), open_model(frozen), open_model(trained)
    names = theirs.architecture.encoder_shapes()
    assert_same_weights(*(x.weights_for(names) for x in (ours, theirs)))
    assert (found["exported"], found["step"]) == ("frozen", 0)
    assert found["eval_rows"] == found["train_rows"] == found["cross_validation"]["rows"] == 150
    assert found["accuracy"] == found["frozen"]["accuracy"]
    own = made.evaluated(frozen, frozen.with_name("t.jsonl"))
    assert (own["on_training_data"], "baseline" in own) == (True, False)
    on_fewer = Run(frozen).checkpoint().weights()["classifier.weight"] / found["temperature"]
    assert not np.allclose(on_fewer, ours.weights["classifier.weight"], atol=1e-3)

    new = made.evaluated(frozen, table(tmp_path / "new.jsonl", count=400, seed=1))
    assert new["accuracy"] == pytest.approx(found["accuracy"], abs=0.1)
    assert new["accuracy"] > 0.6
    assert new["baseline"]["accuracy"] == 1
    assert new["baseline"]["difference"] == pytest.approx(new["accuracy"] - 1)
    assert (
        "Cross-validated on all 150 rows, the probe has" in frozen.with_name("printed").read_text()
    )
    assert "TfidfVectorizer" in (frozen / "report.html").read_text("utf-8")


def test_every_export_gives_predicts_probabilities_and_the_run_stays_finished(
    frozen, tmp_path, no_training
):
    run = shutil.copytree(frozen, tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    texts = [made.classification(random.Random(seed))["text"] for seed in range(9)]
    found = [
        (x["prediction"], x[f"probability_{x['prediction']}"]) for x in api.load(run).predict(texts)
    ]
    assert "is finished" in succeeds("finetune", output_dir=run).err
    stock = [(x["label"], x["score"]) for x in made.card(run)["model"](texts)]
    assert stock == [(label, pytest.approx(p, abs=1e-5)) for label, p in found]
    assert serve(run, "--quantize")(texts) == [
        (label, pytest.approx(p, abs=0.1)) for label, p in found
    ]
    (run / "head.safetensors").write_bytes(b"")
    assert "head.safetensors is missing, truncated" in refusal("export", output_dir=run)


def test_a_trained_head_is_kept_where_training_harms_it(frozen, tmp_path):
    flags = {"train_file": table(tmp_path / "t.jsonl", seed=2), "output_dir": tmp_path / "run"}
    flags |= {"num_train_steps": 2, "learning_rate": 0.5, "baseline": False, "calibrate": False}
    succeeds("finetune", model=frozen / "export", **flags)
    assert "Training brought no clear gain" in (tmp_path / "run/report.html").read_text("utf-8")
    assert results(tmp_path / "run")["exported"] == "starting_model"
    assert_same_weights(*(open_model(x).weights for x in (frozen, tmp_path / "run")), 1e-5)
    assert Run(tmp_path / "run").checkpoint("last").state.step == 2


def test_too_few_minutes_keep_the_probe_without_a_step_and_say_why(trained, tmp_path, no_training):
    flags = {"model": trained, "train_file": table(tmp_path / "t.jsonl"), "max_minutes": 1e-6}
    flags |= {"output_dir": tmp_path / "run"}
    assert "of which 0 seconds for training" in succeeds("finetune", "--dry_run", **flags).out
    done = succeeds("finetune", **flags)
    assert "too few to improve on the probe" in done.err and "a sample of 32 rows" in done.err
    assert "the same command with a larger --max_minutes" in done.out
    assert (results(tmp_path / "run")["train_rows"], results(tmp_path / "run")["eval_rows"]) == (
        32,
        15,
    )
    assert "is finished" in succeeds("finetune", **flags).err


@pytest.mark.parametrize("task", ["multi_label", "regression", "token_classification"])
def test_each_other_task_with_a_probe_learns_frozen(trained, tmp_path, task, no_training):
    flags = {"train_file": table(tmp_path / "t.jsonl", getattr(made, task)), "baseline": False}
    succeeds("finetune", "--freeze_encoder", model=trained, output_dir=tmp_path / "run", **flags)
    new = table(tmp_path / "new.jsonl", getattr(made, task), seed=1)
    assert made.evaluated(tmp_path / "run", new)[made.LEAST_SCORES[task][0]] > 0.5
    assert [x["step"] for x in records(tmp_path / "run", "eval")] == [0]


def test_what_has_no_probe_cannot_be_frozen(trained, tmp_path):
    flags = {"model": trained, "output_dir": tmp_path, "freeze_encoder": True}
    assert "Leave it out" in refusal("finetune", **flags, train_file=ROOT / "examples/pairs.csv")
    flags["train_file"] = ROOT / "examples/topics.csv"
    assert "Leave it out" in refusal("finetune", **flags, head="cnn")
    assert "trains no student" in refusal("finetune", **flags, self_training=True)

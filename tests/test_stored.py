"""What an earlier release stored must open in this one. tests/stored/ is never regenerated.

A new format version gets a folder of its own there, from scripts/store_version.py.
v2/stopped has runs that Ctrl-C stopped, beside the weights that their release resumed them to.
The runs name the scratch folder they were made in, which is gone: so they also stand for a run
whose inputs have moved. Those paths cannot be edited, because a checkpoint's state has a checksum.
"""

import csv
import json
import shutil

import pytest
import safetensors.numpy

import bertpre as api
from bertpre.config import schema
from bertpre.dataset import store
from bertpre.finetuning import self_training
from bertpre.pretraining import distillation
from bertpre.run import EXPORT_VERSION, OUTCOME_VERSION, RESULTS_VERSION, checkpoints, metrics
from bertpre.vocab import files
from tests.helpers import ROOT, assert_same_weights, last_weights, succeeds

STORED = ROOT / "tests" / "stored"
VERSIONS = sorted(path.name for path in STORED.glob("v*"))


@pytest.fixture(params=VERSIONS)
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def expected(stored):
    """What transformers made of the stored exports."""
    return json.loads((stored / "expected.json").read_text("utf-8"))


def test_each_format_version_has_a_stored_run():
    modules = (schema, store, checkpoints, metrics, files, distillation, self_training)
    newest = max(module.FORMAT_VERSION for module in modules)
    newest = max(newest, EXPORT_VERSION, OUTCOME_VERSION, RESULTS_VERSION)
    assert all((STORED / f"v{version}").is_dir() for version in range(1, newest + 1))


@pytest.mark.parametrize("removed", ["checkpoints", "export"])
def test_stored_exports_and_checkpoints_give_the_same_answers(stored, removed):
    for run in ("pretrained", "finetuned"):
        shutil.rmtree(stored / run / removed)
    text, answers = expected(stored)["text"], expected(stored)
    model = api.load(stored / "pretrained")
    assert model.encode(text) == answers["ids"]
    assert model.fill_mask(text)[0][0][1:] == pytest.approx(answers["best_guess"], abs=1e-5)
    (predicted,) = api.load(stored / "finetuned").predict([answers["sentence"]])
    assert predicted["probability_en"] == pytest.approx(answers["probability_en"], abs=1e-5)


def test_a_stored_run_resumes_as_its_own_release_did(stored):
    run = stored / "pretrained"
    assert api.Config.load(run / "config.toml").model.hidden_size == 8
    assert "Resuming from step 4" in succeeds("train", output_dir=run, num_train_steps=8).err
    last = metrics.read_records(run / "metrics.jsonl")[-1]
    tolerance = 5e-3 if stored.name == "v1" else 1e-4  # its dropout masks cannot be had again
    assert last["mlm_loss"] == pytest.approx(expected(stored)["loss_at_step_8"], abs=tolerance)
    succeeds("export", output_dir=run)
    assert not list(run.glob("*.old*"))


@pytest.mark.parametrize(
    "name", sorted(f"{x.parent.name}/{x.name}" for x in STORED.glob("*/fine*"))
)
def test_a_stored_fine_tuning_run_is_finished_gets_its_report_and_resumes(name, tmp_path):
    stored = shutil.copytree((STORED / name).parent, (tmp_path / name).parent)
    run, before = tmp_path / name, (tmp_path / name / "results.json").read_text()
    assert "is finished" in succeeds("finetune", output_dir=run, train_file=stored / "t.csv").err
    assert json.loads((run / "results.json").read_text()) == json.loads(before)
    assert "Confusion matrix" in (run / "report.html").read_text("utf-8")
    scored = succeeds("evaluate", "--json", model=run, input_file=stored / "t.csv").out
    assert json.loads(scored)["overlap"]["rows"] >= json.loads(scored)["eval_rows"]
    assert "Resuming from step 30" in succeeds("finetune", output_dir=run, num_train_steps=32).err


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_stored_teacher_and_a_stored_student_are_read(version, tmp_path):
    stored = shutil.copytree(STORED / version, tmp_path / "stored")
    shutil.rmtree(stored / "pretrained")
    resumed = succeeds("train", output_dir=stored / "distilled", num_train_steps=5)
    assert "Resuming from step 4" in resumed.err
    run, texts = stored / "self_trained", ["The ferry.", "배"]
    before = api.load(run / "export").predict(texts)
    shutil.rmtree(run / "export")
    assert "is finished" in succeeds("finetune", output_dir=run, train_file=stored / "t.csv").err
    assert api.load(run / "export").predict(texts) == before


@pytest.mark.parametrize("name", ["tagging", "answering", "embedding"])
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_stored_run_of_each_other_task_predicts_the_same_and_is_finished(version, name, tmp_path):
    run = shutil.copytree(STORED / version / name, tmp_path / name)
    stored = json.loads((STORED / version / "predictions.json").read_text())[name]

    def nearly(rows):
        return json.loads(json.dumps(rows), parse_float=lambda x: pytest.approx(float(x), abs=1e-4))

    assert api.load(run / "export").predict(*stored["texts"]) == nearly(stored["predicted"])
    shutil.rmtree(run / "export")
    assert "is finished" in succeeds("finetune", output_dir=run).err
    assert api.load(run / "export").predict(*stored["texts"]) == nearly(stored["predicted"])


@pytest.mark.parametrize(
    ("name", "stage", "step"), [("student", "student", 120), ("tagging", "", 30)]
)
def test_a_run_that_was_stopped_half_way_ends_in_the_weights_of_its_own_release(
    name, stage, step, tmp_path
):
    stopped = STORED / "v2" / "stopped"
    run = shutil.copytree(stopped / name, tmp_path / name)
    assert f"Resuming from step {step}," in succeeds("finetune", output_dir=run).err
    # The keys' bias has no gradient but rounding errors, which Adam scales up.
    found, expected = (
        {k: v for k, v in weights.items() if not k.endswith("key.bias")}
        for weights in (
            last_weights(run / stage),
            safetensors.numpy.load_file(stopped / f"{name}.safetensors"),
        )
    )
    assert_same_weights(found, expected, 1e-4)
    assert api.load(run / "export").predict("The ferry.")


def test_rows_that_were_trained_on_are_left_out_where_the_table_was_a_folder(tmp_path):
    run = shutil.copytree(STORED / "v3" / "finetuned", tmp_path / "run")
    table = (run / "tables" / "train_file" / "t.csv").rename(tmp_path / "t.csv")
    for number, row in enumerate(csv.DictReader(table.read_text("utf-8").splitlines())):
        folder = run / "tables" / "train_file" / "t" / row["label"]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(row["text"], "utf-8")
    found = json.loads(succeeds("evaluate", "--json", model=run, input_file=table).out)
    assert (found["overlap"]["rows"], found["eval_rows"]) == (18, 2)


def test_a_stored_roberta_still_gets_clean_text(tmp_path):
    stored = shutil.copytree(STORED / "v3" / "roberta", tmp_path / "stored")
    text, (predicted,) = expected(stored).values()
    assert api.load(stored / "tuned").predict(text) == [pytest.approx(predicted, abs=1e-5)]
    shutil.rmtree(stored / "tuned" / "export")
    assert api.load(stored / "tuned").predict(text) == [pytest.approx(predicted, abs=1e-5)]

    shutil.rmtree(stored / "continued" / "data")  # the checkpoints accept only the same store
    flags = {"input_file": stored / "t.txt", "output_dir": stored / "continued"}
    assert "Resuming from step 2" in succeeds("pretrain", **flags, num_train_steps=3).err

"""What an earlier release stored must open in this one. tests/stored/ is never regenerated.

A new format version gets a folder of its own there, from scripts/store_version.py.
The runs name the scratch folder they were made in, which is gone: so they also stand for a run
whose inputs have moved. Those paths cannot be edited, because a checkpoint's state has a checksum.
"""

import json
import shutil

import pytest

import bertpre as api
from bertpre.cli.commands import COMMANDS
from bertpre.dataset import store
from bertpre.migrate import config
from bertpre.vocab import files
from tests.helpers import ROOT, succeeds

STORED = ROOT / "tests" / "stored"


@pytest.fixture(params=sorted(path.name for path in STORED.glob("v*")))
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def expected(stored):
    """What transformers made of the stored exports."""
    return json.loads((stored / "expected.json").read_text("utf-8"))


def test_each_format_version_has_a_stored_run():
    modules = (config, store, checkpoints, metrics, files, teacher, self_training)
    newest = max(module.FORMAT_VERSION for module in modules)
    newest = max(newest, folder.RESULTS_VERSION, manifests.EXPORT_VERSION)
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
    assert last["mlm_loss"] == pytest.approx(expected(stored)["loss_at_step_8"], abs=1e-4)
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
    assert json.loads(scored)["overlap"]["rows"] == json.loads(scored)["eval_rows"]
    assert "Resuming from step 30" in succeeds("finetune", output_dir=run, num_train_steps=32).err


def test_a_stored_teacher_and_a_stored_student_are_read(tmp_path):
    stored = shutil.copytree(STORED / "v2", tmp_path / "stored")
    shutil.rmtree(stored / "pretrained")
    resumed = succeeds("train", output_dir=stored / "distilled", num_train_steps=5)
    assert "Resuming from step 4" in resumed.err
    run, texts = stored / "self_trained", ["The ferry.", "배"]
    before = api.load(run / "export").predict(texts)
    shutil.rmtree(run / "export")
    assert "is finished" in succeeds("finetune", output_dir=run, train_file=stored / "t.csv").err
    assert api.load(run / "export").predict(texts) == before


@pytest.mark.parametrize("name", ["tagging", "answering", "embedding"])
def test_a_stored_run_of_each_other_task_predicts_the_same_and_is_finished(name, tmp_path):
    run = shutil.copytree(STORED / "v2" / name, tmp_path / name)
    stored = json.loads((STORED / "v2" / "predictions.json").read_text())[name]

    def nearly(rows):
        return json.loads(json.dumps(rows), parse_float=lambda x: pytest.approx(float(x), abs=1e-4))

    assert api.load(run / "export").predict(*stored["texts"]) == nearly(stored["predicted"])
    shutil.rmtree(run / "export")
    assert "is finished" in succeeds("finetune", output_dir=run).err
    assert api.load(run / "export").predict(*stored["texts"]) == nearly(stored["predicted"])


def test_every_released_name_and_flag_is_still_there():
    released = json.loads((STORED / "interface.json").read_text())
    for name in released.pop("python"):
        found = api
        for part in name.split("."):
            found = getattr(found, part)
    for command, flags in released.items():
        assert set(flags.split()) <= COMMANDS[command].flags.keys()

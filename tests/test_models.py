"""Which weights a name stands for, and what is said when they cannot be had."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.numpy
from huggingface_hub import errors

import bertpre as api
from bertpre.pretrained import open_model
from tests.helpers import SAMPLE, assert_same_weights, refusal, succeeds


def test_a_damaged_export_is_named_and_the_checkpoint_is_used(trained, run):
    path = run / "export" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    assert f"{path} is damaged" in succeeds("fill_mask", "a [MASK]", model=run).err
    assert_same_weights(open_model(run).weights, open_model(trained).weights)


def test_a_run_that_is_trained_anew_for_fewer_steps_is_not_its_old_export(trained, run):
    shutil.rmtree(run / "checkpoints")
    succeeds("train", output_dir=run, num_train_steps=3)
    found, old = (open_model(x).weights["mlm_dense.weight"] for x in (run, trained))
    assert (found != old).any()


def test_export_repairs_a_damaged_record(run):
    (run / "export" / "bertpre.json").write_text("{")
    succeeds("export", output_dir=run)
    assert json.loads((run / "export" / "bertpre.json").read_text())["step"] == 40


@pytest.mark.parametrize("failing", ["tokenizer_config.json", "model.safetensors"])
def test_a_failed_request_to_the_hub_is_not_taken_for_an_absent_file(trained, monkeypatch, failing):
    def download(name, file):
        if file == failing:
            raise errors.LocalEntryNotFoundError("503")
        return trained / "export" / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    with pytest.raises(api.UserError, match="could not be fetched"):
        open_model("someone/model")


def test_a_setting_given_at_its_default_is_held_to_the_run_from_python_too(run):
    succeeds("pretrain", output_dir=run)
    with pytest.raises(api.UserError, match="--hidden_size=128 contradicts"):
        api.pretrain(api.Config().replace(hidden_size=128), run)
    assert api.Config().replace(preset="tiny").given() == {"preset": "tiny"}


def test_a_run_that_lost_its_config_still_knows_its_kind(run):
    (run / "config.toml").unlink()
    assert "is finished" in succeeds("pretrain", output_dir=run).err
    assert "another kind of run" in refusal("finetune", output_dir=run, model="m", train_file="t")


def test_the_start_is_read_once_and_another_objective_is_named(run, tmp_path, monkeypatch):
    record = run / "export" / "bertpre.json"
    record.write_text(record.read_text().replace('"mlm_nsp"', '"mlm"'))
    load, read = safetensors.numpy.load_file, []
    monkeypatch.setattr(safetensors.numpy, "load_file", lambda x: read.append(x) or load(x))
    flags = {"input_file": SAMPLE, "num_train_steps": 1, "num_warmup_steps": 5}
    done = succeeds("pretrain", init_checkpoint=run, output_dir=tmp_path / "new", **flags)
    assert "was trained with --objective=mlm," in done.err
    assert "the learning rate never peaks" in done.err
    assert read.count(run / "export" / "model.safetensors") == 1


def test_a_loaded_model_outlives_its_folder_and_a_saved_config_resumes_a_run(run, tmp_path):
    api.Config().replace(num_train_steps=40).save(tmp_path / "c.toml")
    assert api.Config.load(tmp_path / "c.toml").given() == {"num_train_steps": 40}
    model = api.load(run)
    shutil.rmtree(run)
    assert len(model.fill_mask("The [MASK].")[0]) == 5

"""Which weights a name stands for, and what is said when they cannot be had."""

import json
import shutil

import pytest

import bertpre as api
from bertpre.models.bert import TOKEN_TABLE
from bertpre.pretrained import open_model
from tests.helpers import assert_same_weights, records, refusal, succeeds


def test_a_damaged_export_is_named_and_the_checkpoint_is_used(trained, run):
    path = run / "export" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    assert f"{path} is damaged" in succeeds("fill_mask", "a [MASK]", model=run).err
    assert_same_weights(open_model(run).weights, open_model(trained).weights)


def test_a_run_that_is_trained_anew_for_fewer_steps_is_not_its_old_export(trained, run):
    shutil.rmtree(run / "checkpoints")
    succeeds("train", output_dir=run, num_train_steps=3)
    found, old = (open_model(x).weights[TOKEN_TABLE] for x in (run, trained))
    assert (found != old).any()


def test_export_repairs_a_damaged_record(run):
    (run / "export" / "bertpre.json").write_text("{")
    succeeds("export", output_dir=run)
    assert json.loads((run / "export" / "bertpre.json").read_text())["step"] == 40


def test_a_setting_given_at_its_default_is_held_to_the_run_from_python_too(run):
    with pytest.raises(api.UserError, match="--hidden_size=128 contradicts"):
        api.pretrain(api.Config().replace(hidden_size=128), run)
    assert api.Config().replace(preset="tiny").given() == {"preset": "tiny"}


def test_a_run_that_lost_its_config_still_knows_its_kind(run):
    (run / "config.toml").unlink()
    assert "is finished" in succeeds("pretrain", output_dir=run).err
    assert "another kind of run" in refusal("finetune", output_dir=run, model="m", train_file="t")


def test_a_saved_config_resumes_a_run_to_the_weights_of_an_unbroken_one(trained, run, tmp_path):
    api.Config(num_train_steps=40).save(tmp_path / "c.toml")
    config = api.Config.load(tmp_path / "c.toml")
    assert config.given() == {"num_train_steps": 40}
    for gone in (run / "checkpoints" / "step-00000040", run / "export"):
        shutil.rmtree(gone)
    earlier = records(run, "train")[:6]  # with their times, which training anew would change
    result = api.pretrain(config, run)
    assert (result.step, earlier[-1]["step"], records(run, "train")[:6]) == (40, 30, earlier)
    assert_same_weights(open_model(result.export_dir).weights, open_model(trained).weights)


def test_a_loaded_model_outlives_its_folder(run):
    model = api.load(run)
    shutil.rmtree(run)
    assert len(model.fill_mask("The [MASK].")[0]) == 5

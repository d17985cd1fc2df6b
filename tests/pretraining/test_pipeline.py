import json
import shutil
import tomllib

import numpy as np
import pytest
import safetensors.numpy

from bertpre.config import Config
from tests.helpers import (
    ENGLISH,
    ROOT,
    SAMPLE,
    assert_same_weights,
    last_weights,
    refusal,
    succeeds,
)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"input_file": "nowhere.txt"}, "nowhere.txt does not exist"),
        ({"num_attention_heads": 5}, "does not divide --hidden_size=128"),
        (
            {"max_seq_length": 256, "max_position_embeddings": 128},
            "beyond the model's 128 positions",
        ),
        ({"device": "gpu"}, "sees no GPU"),
        ({"optimizer": "lambb"}, "Did you mean lamb?"),
        ({"schedule": "cosine", "schedule_args": "final=0.1"}, "Did you mean final_fraction?"),
        ({"callbacks": "early_stop"}, "Did you mean early_stopping?"),
        ({"add_tokens": SAMPLE / "english.txt"}, "--init_checkpoint"),
    ],
)
def test_an_impossible_run_is_refused_before_anything_is_written(tmp_path, flags, cause):
    assert cause in refusal(
        "pretrain", **{"input_file": SAMPLE} | flags, output_dir=tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_an_empty_input_is_refused(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert "empty.txt holds no text" in refusal(
        "pretrain", input_file=tmp_path / "empty.txt", output_dir=tmp_path
    )


@pytest.mark.parametrize(
    "flag", ["hidden_size=64", "random_seed=1", "vocab_size=800", "objective=mlm", "preset=mini"]
)
def test_a_flag_that_contradicts_the_run_is_refused(run, flag):
    assert f"--{flag} contradicts {run}" in refusal("pretrain", f"--{flag}", output_dir=run)


def test_an_edited_config_is_held_to_the_checkpoints_too(run):
    config = run / "config.toml"
    config.write_text(config.read_text().replace("train_batch_size = 8", "train_batch_size = 4"))
    assert "--train_batch_size=4 contradicts" in refusal("train", output_dir=run)


def test_a_run_with_checkpoints_keeps_its_data_but_its_text_may_move(run, tmp_path):
    moved = shutil.copytree(SAMPLE, tmp_path / "moved")
    assert "is finished" in succeeds("pretrain", input_file=moved, output_dir=run).err
    (moved / "english.txt").write_text(ENGLISH + "More.")
    before = (run / "data" / "record.json").read_text()
    for command in ("prepare", "pretrain"):
        assert "its data stays as it is" in refusal(command, input_file=moved, output_dir=run)
    assert (run / "data" / "record.json").read_text() == before


def test_a_retrained_vocabulary_is_refused_beside_an_old_store_or_checkpoint(run, tmp_path):
    other = tmp_path / "other"
    succeeds("prepare", input_file=SAMPLE, output_dir=other, vocab_size=600)
    assert "old vocabulary is kept" in succeeds("vocab", output_dir=other, vocab_size=700).err
    assert (other / "vocab.old1" / "spiece.model").exists()
    assert "was made with another vocabulary" in refusal("train", output_dir=other)

    shutil.copy(other / "vocab" / "spiece.model", run / "vocab")
    for command in ("pretrain", "train", "export"):
        assert f"{run}/vocab/spiece.model is not the vocabulary" in refusal(command, output_dir=run)
    shutil.copytree(other / "vocab", run / "vocab", dirs_exist_ok=True)
    assert "was trained with another vocabulary" in refusal("export", output_dir=run)


def test_the_saved_config_repeats_the_run_stage_by_stage(trained, tmp_path):
    for command in ("vocab", "prepare", "train"):
        succeeds(command, config=trained / "config.toml", output_dir=tmp_path)
    assert_same_weights(last_weights(tmp_path), last_weights(trained))


def test_a_folder_of_other_things_is_not_written_over(tmp_path):
    (tmp_path / "data").mkdir()
    assert "is not a run, but holds data" in refusal(
        "prepare", input_file=SAMPLE, output_dir=tmp_path
    )


def test_code_that_a_run_folder_names_is_not_imported(run, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    config = run / "config.toml"
    config.write_text(config.read_text().replace("callbacks = []", 'callbacks = ["planted:Thing"]'))
    assert "give --callbacks again" in refusal("train", output_dir=run, num_train_steps=50)
    assert not (tmp_path / "planted.py.ran").exists()


def test_a_dry_run_prints_the_config_and_writes_nothing(tmp_path):
    (tmp_path / "c.toml").write_text(
        'preset = "base"\nmax_minutes = 9\n[optimization]\nlearning_rate = 1.0'
    )
    flags = {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "learning_rate": 0.5,
        "num_train_steps": 10,
    }
    done = succeeds(
        "pretrain",
        "--dry_run",
        config=tmp_path / "c.toml",
        input_file=SAMPLE,
        output_dir=tmp_path / "r",
        **flags,
    )
    config = tomllib.loads(done.out)
    assert (config["model"]["hidden_size"], config["optimization"]["learning_rate"]) == (768, 0.5)
    assert "parameters: 110,106,428" in done.out
    assert f"tokens planned: about {10 * 256 * 128:,}" in done.out
    assert not (tmp_path / "r").exists()


def test_inspecting_a_run_shows_its_examples(trained):
    facts = json.loads(succeeds("inspect", "--json", output_dir=trained).out)
    assert (facts["documents"], facts["warnings"]) == (20, [])
    assert facts["nsp_random_share"] == pytest.approx(0.5, abs=0.05)
    assert facts["padding_share"] < 0.05
    assert all(x["text"].startswith("[CLS]") for x in facts["examples"])
    assert "characters_per_token" in succeeds("inspect", output_dir=trained).out


def test_continuing_extends_positions_adds_terms_and_names_what_is_new(
    trained, tokenizer, tmp_path, monkeypatch
):
    start = shutil.copytree(trained / "export", tmp_path / "start")
    before = last_weights(trained)
    safetensors.numpy.save_file(
        {k: v for k, v in before.items() if "pooler" not in k}, start / "model.safetensors"
    )
    record = start / "bertpre.json"
    record.write_text(record.read_text().replace('"mlm_nsp"', '"mlm"'))
    safe_open, read = safetensors.safe_open, []
    monkeypatch.setattr(safetensors, "safe_open", lambda *x: read.append(x[0]) or safe_open(*x))
    (tmp_path / "terms").write_text("stethoscopes\n")
    flags = {"input_file": SAMPLE, "output_dir": tmp_path / "run", "init_checkpoint": start}
    assert "cannot be used with --init_checkpoint" in refusal("pretrain", **flags, hidden_size=64)
    read.clear()
    flags |= {"add_tokens": tmp_path / "terms", "max_seq_length": 96, "num_train_steps": 1}
    done = succeeds(
        "pretrain", **flags, learning_rate=1e-30, train_batch_size=2, num_warmup_steps=5
    )
    assert "freshly initialised: bert.pooler.dense\n" in done.err
    assert "was trained with --objective=mlm," in done.err
    assert "the learning rate never peaks" in done.err
    assert read.count(start / "model.safetensors") == 1

    after = last_weights(tmp_path / "run")
    tokens, positions = (
        f"bert.embeddings.{kind}_embeddings.weight" for kind in ("word", "position")
    )
    np.testing.assert_allclose(after[positions], np.tile(before[positions], (2, 1)), atol=1e-9)
    mean = before[tokens][tokenizer.encode_texts(["stethoscopes"]).ids].mean(axis=0)
    np.testing.assert_allclose(after[tokens], np.vstack([before[tokens], mean]), atol=1e-7)
    config = json.loads((tmp_path / "run" / "export" / "tokenizer_config.json").read_text())
    assert config["model_max_length"] == 96
    shutil.rmtree(start)
    assert "is finished" in succeeds("pretrain", output_dir=tmp_path / "run").err


def test_a_run_inside_its_input_is_not_read_and_text_in_its_way_is_not_deleted(tmp_path):
    (tmp_path / "a.txt").write_text(ENGLISH)
    run = tmp_path / "run"
    succeeds("vocab", input_file=tmp_path, output_dir=run)
    (run / "data").mkdir()
    (run / "data" / "mine.txt").write_text("mine")
    assert "mine.txt is not part of one" in refusal("prepare", output_dir=run)
    (run / "data" / "mine.txt").unlink()
    assert "1 file, 12 documents" in succeeds("prepare", output_dir=run).err


def test_what_a_saved_config_derived_is_worked_out_again_under_other_flags(trained, tmp_path):
    flags = {"config": trained / "config.toml", "output_dir": tmp_path}
    done = succeeds("pretrain", "--dry_run", max_seq_length=202, optimizer="AdamW", **flags)
    config = tomllib.loads(done.out)
    assert config["examples"]["max_predictions_per_seq"] == 60
    assert config["optimization"]["learning_rate"] == 2.7e-3  # 3e-3 times the root of 1,616 / 2,048
    assert config["optimization"]["optimizer_args"]["beta_2"] == 0.98
    assert config["model"]["hidden_size"] == 32


def test_the_model_to_start_from_is_not_the_output_folder(run):
    flags = {"init_checkpoint": run / "export", "output_dir": run / "export"}
    assert "is the model to start from" in refusal("pretrain", input_file=SAMPLE, **flags)
    assert not (run / "export" / ".bertpre.lock").exists()


@pytest.mark.parametrize("phase", ["base_128", "base_512"])
def test_the_ready_configs_load(phase):
    config = Config.load(ROOT / "configs" / f"{phase}.toml")
    assert f"base_{config.examples.max_seq_length}" == phase

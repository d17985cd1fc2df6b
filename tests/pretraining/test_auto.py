import tomllib

import pytest

from bertpre.config import Config
from bertpre.config.hardware import Hardware
from bertpre.config.recipes import choose_sizes
from bertpre.config.resolve import DataSize
from bertpre.plan.pretraining import plan_pretraining
from bertpre.run import Run
from bertpre.train import devices
from tests.helpers import ROOT, SAMPLE, succeeds

CPU, GPU = Hardware(1.5e11), Hardware(2e14, gpu_bytes=8e10)


def sizes(tokens, hardware, **settings):
    return choose_sizes(Config(**settings).as_dict(), tokens, hardware)


def test_the_model_grows_with_the_budget_the_device_and_the_text():
    def size(*arguments, **settings):
        found = sizes(*arguments, **settings)
        return found["num_hidden_layers"] * found["hidden_size"] ** 2

    by_minutes = [size(10**9, CPU, max_minutes=x) for x in (0.05, 3, 30, 3000)]
    assert by_minutes == sorted(set(by_minutes))
    assert size(10**9, GPU, max_minutes=30) > size(10**9, CPU, max_minutes=30)
    assert size(10**4, GPU, max_minutes=3000) == by_minutes[0]
    assert sizes(10**5, CPU, max_minutes=30)["vocab_size"] == 1024


def test_given_sizes_stay_and_without_a_budget_the_text_is_read_at_least_once():
    found = sizes(10**10, CPU, hidden_size=96, vocab_size=500)
    assert not found.keys() & {"hidden_size", "vocab_size"}
    assert (96 % found["num_attention_heads"], found["num_train_epochs"]) == (0, 1)


@pytest.mark.parametrize(
    ("given", "preset"),
    [
        ({}, "auto"),
        ({"max_minutes": 600}, "auto"),
        ({"max_minutes": 600, "vocab_size": 900}, "auto"),
        ({"max_minutes": 600, "hidden_size": 64}, "tiny"),
        ({"num_train_steps": 10}, "tiny"),
        ({"num_train_epochs": 3}, "tiny"),
    ],
)
def test_the_preset_is_auto_unless_a_size_steps_or_epochs_are_given(tmp_path, given, preset):
    plan = plan_pretraining(Run(tmp_path), given | {"input_file": SAMPLE})
    assert (plan.config.model.preset, plan.is_unsized) == (preset, preset == "auto")


def test_ten_hours_on_much_text_get_more_than_the_tiny_model(tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.plan.Plan.text_size", DataSize(8192, 10**9))
    monkeypatch.setattr(devices.Devices, "measured", lambda self: CPU)
    done = succeeds(
        "pretrain", "--dry_run", input_file=SAMPLE, output_dir=tmp_path, max_minutes=600
    )
    model = tomllib.loads(done.out)["model"]
    assert model["hidden_size"] > 128 and model["num_hidden_layers"] > 2


def test_a_dry_run_shows_the_choice_and_a_resumed_run_keeps_it(tmp_path):
    flags = {"input_file": SAMPLE, "output_dir": tmp_path / "run"}
    done = succeeds("pretrain", "--dry_run", **flags, max_minutes=1)
    assert "--preset=auto" in done.err
    assert tomllib.loads(done.out)["vocab"]["vocab_size"] == 1024
    assert not (tmp_path / "run").exists()
    small = {"preset": "auto", "hidden_size": 16, "max_seq_length": 16, "train_batch_size": 2}
    small |= {"recipe": "classic", "max_eval_sequences": 2}
    succeeds("pretrain", **flags, **small, num_train_steps=1)
    plan = plan_pretraining(Run(tmp_path / "run"), {"preset": "auto", "max_minutes": 10**5})
    assert (plan.config.model.num_hidden_layers, plan.config.model.intermediate_size) == (2, 64)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_only_a_new_wide_model_gets_bfloat16_on_a_cpu(run, tmp_path, monkeypatch, has_bfloat16):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_bfloat16)

    def is_bfloat16(**flags):
        return "), bfloat16" in succeeds("pretrain", "--dry_run", **flags).out

    new = {"input_file": SAMPLE, "output_dir": tmp_path / "new"}
    assert ([is_bfloat16(**new, preset=x) for x in ("mini", "tiny")]) == [has_bfloat16, False]
    monkeypatch.setattr("bertpre.plan.BFLOAT16_HIDDEN_SIZE", 2)
    assert not is_bfloat16(output_dir=run)


def test_a_run_of_the_first_release_keeps_its_recipe():
    run = Run(ROOT / "tests" / "stored" / "v1" / "pretrained")
    config = plan_pretraining(run, {}, reads_text=False).config
    assert (config.examples.softmax_samples, config.model.cooccurrence_init) == (0, False)


def test_a_prepared_vocabulary_stays_unless_a_size_is_named(tmp_path):
    succeeds("vocab", input_file=SAMPLE, output_dir=tmp_path)
    for given, size in [({"num_train_steps": 5}, 1024), ({"preset": "tiny"}, 8192)]:
        assert plan_pretraining(Run(tmp_path), given).config.vocab.vocab_size == size

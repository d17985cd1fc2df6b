"""What a run does on GPUs, with CPUs and hand-made facts standing in for them."""

import numpy as np
import pytest
import tensorflow as tf

from bertpre.config.hardware import Hardware
from bertpre.train.step import TrainStep
from tests.helpers import assert_same_weights, last_weights, resolved, succeeds

T4, H100 = (Hardware(3e13, gpu_bytes=size, activation_bytes=2) for size in (14.2e9, 78e9))


@pytest.mark.parametrize(("card", "length"), [(T4, 128), (T4, 512), (H100, 512)])
def test_base_is_split_into_micro_batches_that_fit_the_card(card, length):
    config = resolved(10**10, card, preset="base", max_seq_length=length)
    count = config.training.gradient_accumulation_steps
    assert card.memory(config.step, 256 // count) < card.gpu_bytes
    assert count > 1 or card is H100
    assert config.settings.devices.gradient_accumulation_steps is None  # it may resume elsewhere
    given = resolved(10**10, card, preset="base", gradient_accumulation_steps=1)
    assert given.training.gradient_accumulation_steps == 1


def test_a_small_model_takes_few_gpus_and_minutes_do_not_mean_endless_epochs():
    eight = H100._replace(devices=8)
    tiny = resolved(3 * 10**6, eight, max_minutes=2.5)
    assert (tiny.training.replicas, tiny.training.budget.epochs) == (1, 40)
    assert resolved(3 * 10**6, eight._replace(takes_all=True)).training.replicas == 8
    assert resolved(10**10, eight, preset="base").training.replicas == 8
    assert resolved(max_minutes=2.5).training.budget.epochs == np.inf  # on a CPU


def test_a_step_that_runs_out_of_memory_is_halved_and_gives_the_same_weights(
    trained, run, monkeypatch
):
    call = TrainStep.__call__

    def small_memory(self, *arguments):
        if self.micro_batch_size > 2:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        call(self, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", small_memory)
    (run / "checkpoints" / "step-00000040").rename(run / "gone")
    assert "with micro-batches of 2 " in succeeds("train", output_dir=run).err
    assert_same_weights(last_weights(run), last_weights(trained), 1e-3)


def test_idle_devices_are_named_and_replicas_that_drift_are_noticed_and_joined(run, monkeypatch):
    monkeypatch.setattr(devices, "_local_strategy", lambda _: devices.mirrored(("CPU:0", "CPU:1")))
    call = TrainStep.__call__

    def drifting(self, batch, learning_rate, step):
        call(self, batch, learning_rate, step)
        if step == 41:
            self.updaters[1].variables["nsp.bias"].assign_add([1e-6, 0])

    monkeypatch.setattr(TrainStep, "__call__", drifting)
    notices = succeeds("train", output_dir=run, num_train_steps=60).err
    assert notices.count("The replicas' weights differ") == 1

    monkeypatch.setattr(TrainStep, "__call__", call)
    monkeypatch.setattr(Hardware, "replicas", lambda self, step: 1)
    assert "Using 1 of the 2" in succeeds("train", output_dir=run, num_train_steps=61).err


def test_an_export_is_checked_without_tf32_and_the_setting_is_put_back(run, monkeypatch):
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    monkeypatch.setattr(checks, "check_close", lambda *_: seen.append(is_on()))
    succeeds("export", output_dir=run)
    assert (seen, is_on()) == ([False], True)

"""What a run does on GPUs, with CPUs and hand-made facts standing in for them."""

import numpy as np
import pytest
import tensorflow as tf

from bertpre.config import DeviceConfig
from bertpre.config.hardware import RUNTIME_BYTES, Hardware
from bertpre.errors import TrainingError, UserError
from bertpre.export import tensorflow_formats
from bertpre.train import devices
from tests.helpers import resolved, succeeds

T4, H100 = (Hardware(3e13, gpu_bytes=size, activation_bytes=2) for size in (14.2e9, 78e9))


@pytest.mark.parametrize(
    ("card", "preset", "batch_size", "length", "micro_batches", "peak"),
    [
        (H100, "tiny", 32, 128, 1, 0.129e9),
        (H100, "mini", 32, 128, 1, 0.383e9),
        (H100, "small", 64, 512, 1, 5.42e9),
        (H100, "base", 256, 128, 1, 14.6e9),
        (H100, "base", 256, 512, 2, 41.7e9),
        (H100, "large", 256, 128, 1, 37.5e9),
        (T4, "base", 256, 128, 2, 8.54e9),
    ],
)
def test_the_memory_estimate_is_within_3_percent_of_the_compilers_plan(
    card, preset, batch_size, length, micro_batches, peak
):
    """The peaks are XLA's own for these cards, from `make bench-gpu ARGS=--mode=compile`."""
    sizes = {"preset": preset, "max_seq_length": length, "train_batch_size": batch_size}
    plan = resolved(10**10, card, softmax_samples=0, **sizes)
    assert plan.micro_batches == micro_batches
    estimate = card.memory(plan.step, batch_size // micro_batches)
    workspace = 2**25 if card is H100 else 2**22  # cuBLAS's: all that XLA sees of the runtime
    assert estimate - RUNTIME_BYTES + workspace == pytest.approx(peak, rel=0.03)


def test_micro_batches_are_stored_only_if_they_were_given():
    plan = resolved(10**10, T4, preset="base", max_seq_length=512, train_batch_size=256)
    assert plan.micro_batches == 16  # 128 sequences take 41.7 GB, so 32 leave a T4 no margin
    assert plan.config.devices.gradient_accumulation_steps is None  # it may resume elsewhere
    assert resolved(10**10, T4, preset="base", gradient_accumulation_steps=1).micro_batches == 1


def test_a_small_model_takes_few_gpus_and_minutes_do_not_mean_endless_epochs():
    eight = H100._replace(devices=8)
    tiny = resolved(3 * 10**6, eight, max_minutes=2.5)
    assert (tiny.replicas, tiny.budget.epochs) == (1, 40)
    assert resolved(3 * 10**6, eight._replace(takes_all=True)).replicas == 8
    assert resolved(10**10, eight, preset="base").replicas == 8
    assert resolved(max_minutes=2.5).budget.epochs == np.inf  # on a CPU


def test_idle_devices_are_named(run, monkeypatch):
    monkeypatch.setattr(devices, "_local_strategy", lambda _: devices.mirrored(("CPU:0", "CPU:1")))
    monkeypatch.setattr(Hardware, "replicas", lambda self, step: 1)
    assert "Using 1 of the 2" in succeeds("train", output_dir=run, num_train_steps=41).err


@pytest.mark.parametrize(
    ("capabilities", "precision"), [([(9, 0), (8, 0)], "bfloat16"), ([(9, 0), (7, 5)], "float16")]
)
def test_the_oldest_gpu_chooses_the_precision(monkeypatch, capabilities, precision):
    monkeypatch.setattr(devices, "_choose_gpus", lambda _: capabilities)
    monkeypatch.setattr(devices, "_details", lambda gpu: {"compute_capability": gpu})
    assert devices.Devices(DeviceConfig(), tf.distribute.get_strategy()).precision == precision


def test_logical_gpus_keep_their_limits_and_the_others_grow(monkeypatch):
    grown = []
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["divided", "whole"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", {"divided": [1, 2]}.get)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda x, _: grown.append(x))
    monkeypatch.setattr(devices, "_details", lambda _: {"compute_capability": (7, 5)})
    assert (devices.inference_device("auto"), grown) == ((True, "float16"), ["whole"])


@pytest.mark.parametrize(
    ("workers", "cause", "advice"),
    [
        (1, "No PTX compilation provider is available.", "XLA could not compile for the GPU"),
        (2, "Neither ptxas/nvlink nor nvjtlink is available.", "XLA could not compile for the GPU"),
        (1, "The driver is gone.", "The device failed"),
        (2, "Socket closed.", "Another worker has stopped"),
    ],
)
def test_only_a_cluster_blames_another_worker_and_the_cause_is_shown(
    monkeypatch, workers, cause, advice
):
    monkeypatch.setattr(devices, "cluster_resolver", lambda gpus: workers > 1)
    explained = pytest.raises(TrainingError, match=f"(?s)^{advice}.*says: {cause}$")
    with explained, devices.device_errors_explained():
        raise tf.errors.UnavailableError(None, None, cause)


def test_asking_for_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(UserError, match=r"sees no GPU\. CUDA_VISIBLE_DEVICES hides"):
        devices.Devices(DeviceConfig(device="gpu"))


def test_an_export_is_checked_without_tf32_and_the_setting_is_put_back(run, monkeypatch):
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    monkeypatch.setattr(tensorflow_formats, "check_close", lambda *_: seen.append(is_on()))
    succeeds("export", output_dir=run)
    assert (set(seen), is_on()) == ({False}, True)

import os
import platform
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import tensorflow as tf

from bertpre.train import discovery
from bertpre.train.discovery import missing_gpu_warning
from tests.helpers import SAMPLE, succeeds

# TensorFlow 2.22's log lines, shortened.
LOADED = """I0000 00:00:1.2 46 cpu_feature_guard.cc:227] This TensorFlow binary is optimized
I0000 00:00:1.3 46 dso_loader.cc:62] Successfully opened dynamic library libcuda.so.1
"""
NO_DRIVER = """I0000 00:00:1.3 46 dso_loader.cc:73] Could not load dynamic library 'libcuda.so.1'; x
E0000 00:00:1.4 46 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)
"""
NO_CUDNN = """I0000 00:00:1.4 46 dso_loader.cc:73] Could not load dynamic library 'libcudnn.so.9'; x
W0000 00:00:1.5 46 gpu_device.cc:2365] Cannot dlopen some GPU libraries. Please make sure
"""
NO_DEVICE = "E0000 00:00:1.4 46 cuda_platform.cc:57] failed call to cuInit: CUDA_ERROR_NO_DEVICE\n"


@pytest.fixture
def machine(monkeypatch):
    """With `log=None`, TensorFlow itself is asked."""

    def fake(log=NO_CUDNN, system="Linux x86_64 6.8", cuda=True, driver=False, **variables):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "CUDA_VISIBLE")):
                monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name, value in zip(["system", "machine", "release"], system.split(), strict=True):
            monkeypatch.setattr(platform, name, lambda value=value: value)
        monkeypatch.setattr(discovery, "_DRIVER_FILES", [])
        monkeypatch.setattr(shutil, "which", lambda name: name if driver else None)
        monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: cuda)
        if log is not None:
            done = SimpleNamespace(stderr=log)
            monkeypatch.setattr(subprocess, "run", lambda *_, **__: done)

    return fake


@pytest.mark.parametrize(
    "sign",
    [
        {"driver": True},
        {"CUDA_VISIBLE_DEVICES": "0"},
        {"SLURM_JOB_GPUS": "0"},
        {"SLURM_GPUS_ON_NODE": "8"},
    ],
    ids=str,
)
def test_any_sign_of_a_gpu_gives_tensorflows_reason_and_the_fix(machine, sign):
    machine(LOADED + NO_CUDNN, **sign)
    warning = missing_gpu_warning("auto")
    assert all(x in warning for x in ["libcudnn.so.9", "tensorflow[and-cuda]", "install GPU=1"])
    assert not any(x in warning for x in ["optimized", "Successfully", "I0000"])
    assert missing_gpu_warning("cpu") is None


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "0"},
        {"driver": True, "CUDA_VISIBLE_DEVICES": "-1"},
        {"driver": True, "CUDA_VISIBLE_DEVICES": ""},
    ],
    ids=str,
)
def test_a_cpu_run_that_is_no_surprise_has_no_warning(machine, state):
    machine(**state)
    assert missing_gpu_warning("auto") is None


def test_there_is_no_warning_when_tensorflow_sees_a_gpu(machine, monkeypatch):
    machine(driver=True)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["GPU:0"])
    assert missing_gpu_warning("auto") is None


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({"system": "Windows AMD64 11", "cuda": False}, "WSL 2"),
        ({"system": "Darwin arm64 25", "cuda": False}, "Mac"),
        ({"system": "Linux aarch64 6.8", "cuda": False}, "aarch64"),
        ({"system": "Linux x86_64 6.6-microsoft-standard-WSL2", "log": NO_DRIVER}, "on Windows"),
        ({"log": NO_DRIVER}, "Install NVIDIA's driver"),
        ({"log": NO_DEVICE, "SLURM_JOB_ID": "7"}, "--gpus-per-node"),
        ({"log": NO_DEVICE}, "nvidia-smi"),
        ({"log": ""}, "nvidia-smi"),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_GPUS": "0"}, "CUDA_VISIBLE_DEVICES hides"),
    ],
)
def test_cuda_libraries_are_not_advised_where_they_cannot_help(machine, state, advice):
    machine(driver=True, **state)
    warning = missing_gpu_warning("auto")
    assert advice in warning
    assert "and-cuda" not in warning


def test_a_cpu_only_build_on_x86_is_to_be_replaced(machine):
    machine(driver=True, cuda=False)
    assert "pip uninstall tensorflow-cpu" in missing_gpu_warning("auto")


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow never looks")
def test_the_reason_comes_from_tensorflow_although_its_log_is_off(machine):
    machine(log=None, CUDA_VISIBLE_DEVICES="99", TF_CPP_MIN_LOG_LEVEL="3")
    assert "cuInit" in missing_gpu_warning("auto")


def test_a_slurm_job_with_gpus_is_warned_before_it_trains(machine, tmp_path):
    machine(CUDA_VISIBLE_DEVICES="0,1", SLURM_JOB_GPUS="0,1")
    done = succeeds("pretrain", "--dry_run", input_file=SAMPLE, output_dir=tmp_path / "run")
    assert "runs on the CPU" in done.err

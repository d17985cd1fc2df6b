"""What the command line tells XLA on a machine with a GPU, which a script stands in for."""

import os
import re
import subprocess
import sys
import types

import pytest

from bertpre.cli import process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these caches.")


@pytest.fixture
def flags_for(tmp_path, monkeypatch):
    """From what nvidia-smi prints, to XLA_FLAGS and TF_XLA_FLAGS. pip's CUDA is installed."""
    home = tmp_path / "My Home"
    (package := home / "nvidia_cuda_nvcc_cu12-12.9.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: nvidia-cuda-nvcc-cu12\nVersion: 12.9\n")
    monkeypatch.syspath_prepend(home)
    monkeypatch.setattr(process, "_ROOM_FOR_CACHE", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")

    def flags(cards, own=""):
        (home / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{cards}'\n")
        (home / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("XLA_FLAGS", own)
        monkeypatch.delenv("TF_XLA_FLAGS")
        process.prefer_pips_cuda()
        process.keep_compiled_steps()
        return os.environ["XLA_FLAGS"], os.environ["TF_XLA_FLAGS"]

    return flags


def test_tensorflow_takes_the_flags_and_writes_to_the_cache(flags_for, tmp_path):
    xla, tensorflow = flags_for(r"H100, 570.1\nH100, 570.1\n")
    cuda, tuned, compiled = re.findall('"(.*?)"', xla + tensorflow)
    assert cuda == str(tmp_path / "My Home" / "nvidia" / "cuda_nvcc")
    assert os.path.isdir(tuned)  # XLA does not make it
    assert "device_types" not in tensorflow
    script = "import tensorflow as tf; tf.function(tf.exp, jit_compile=True)(tf.ones(2))"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert len(os.listdir(compiled)) == 1


def test_another_card_or_driver_gets_another_cache_and_mixed_cards_keep_no_code(flags_for):
    cards = ["H100, 570.1", "H100, 570.1", "H100, 580.2", "T4, 570.1"]
    assert len({flags_for(x)[1] for x in cards}) == 3
    assert flags_for(r"H100, 570.1\nT4, 570.1")[1].endswith("device_types=CPU")


@pytest.mark.parametrize("own", ["--xla_gpu_cuda_data_dir=/opt/cuda", "/etc/xla_flags.txt"])
def test_a_users_own_cuda_or_file_of_flags_stays(flags_for, own):
    assert flags_for("", own)[0] == own


@pytest.mark.parametrize(
    ("installed", "is_given"), [(["2.22.0"], True), (["2.21.0", "2.22.0"], False), ([], False)]
)
def test_only_a_tensorflow_that_knows_the_fast_preset_gets_it(monkeypatch, installed, is_given):
    found = [types.SimpleNamespace(version=version) for version in installed]
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: found)
    assert ("--xla_cpu_opt_preset" in process.fast_compile_flag()) == is_given

"""The install rules, with a Python that only records what pip is asked for."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="there is no make")

PYTHON = """#!/bin/sh
case "$*" in "-m pip"*) echo "$*" >> pip.log;; esac
case "$*" in *--index-url*) exit 0;; *+cpu*) exit "$LACKS_CPU_TORCH";; esac
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "constraints.txt").write_text("torch==9.8.7\ntorchvision==1.0\n")
    tools = tmp_path / ".venv" / "bin"
    tools.mkdir(parents=True)

    def run(*arguments, has_gpu=False, system="Linux", lacks_cpu_torch=False):
        scripts = {"python": PYTHON, "python3": PYTHON, "pip": PYTHON}
        scripts["nvidia-smi"] = f"#!/bin/sh\nexit {int(not has_gpu)}"
        scripts["uname"] = f"#!/bin/sh\necho {system}"
        for name, text in scripts.items():
            (tools / name).write_text(text)
            (tools / name).chmod(0o755)
        (tmp_path / "pip.log").write_text("")
        for file in [*tmp_path.iterdir(), *tools.parent.iterdir()]:  # some clocks tick slowly
            os.utime(file, (file.stat().st_mtime - 10,) * 2)
        env = {"PATH": f"{tools}:{os.environ['PATH']}"}
        env["LACKS_CPU_TORCH"] = str(int(lacks_cpu_torch))
        subprocess.run(["make", *arguments], cwd=tmp_path, env=env, check=True)
        return (tmp_path / "pip.log").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("flags", "has_gpu", "extras"),
    [
        ([], False, ".[parquet]"),
        ([], True, ".[parquet,gpu]"),
        (["GPU=1"], False, ".[parquet,gpu]"),
        (["GPU=0"], True, ".[parquet]"),
    ],
)
def test_cuda_follows_the_flag_or_else_the_machine(make, flags, has_gpu, extras):
    assert [x.split()[-1] for x in make("install", *flags, has_gpu=has_gpu)] == [extras]


def test_cuda_is_added_once_to_an_existing_environment_and_is_kept_up_to_date(make, tmp_path):
    make("install")
    assert make("install", "GPU=1")[0].endswith(".[parquet,gpu]")
    assert make("install", "GPU=1") == make("install") == make("install", has_gpu=True) == []
    (tmp_path / "constraints.txt").touch()
    assert make("install")[0].endswith(".[parquet,gpu]")


def test_another_value_of_the_flag_is_refused(make, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        make("install", "GPU=yes")
    assert "GPU=1" in capfd.readouterr().err


def test_the_tests_take_a_cpu_torch_from_the_configured_index(make):
    _, torch, dev = make("test")
    assert torch.endswith("torch==9.8.7+cpu") and "index-url" not in torch
    assert dev.endswith(".[dev]")


def test_pytorchs_index_is_asked_when_the_configured_one_has_no_cpu_torch(make):
    _, _, torch, dev = make("test", lacks_cpu_torch=True)
    assert torch.endswith(
        "--no-deps torch==9.8.7+cpu --index-url https://download.pytorch.org/whl/cpu"
    )
    assert "index-url" not in dev


def test_a_mac_takes_the_only_torch_that_it_has(make):
    assert not any("torch" in line for line in make("test", system="Darwin"))

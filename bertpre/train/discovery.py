"""Finds the workers and the GPUs that a run is meant to have, or says why they are missing."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from typing import Any

import tensorflow as tf

from bertpre.errors import UserError
from bertpre.models.tensorflow_private import expand_tasks_per_node

_DRIVER_FILES = ["/proc/driver/nvidia/version", "/usr/lib/wsl/lib/nvidia-smi"]
_INSTALL_CUDA = f"pip install 'tensorflow[and-cuda]=={tf.__version__}'"


def cluster_resolver(gpus: int) -> Any:
    """For a worker that sees this many GPUs. None if it is the only one."""
    if text := os.environ.get("TF_CONFIG"):
        return _from_tf_config(text)
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))  # set inside `srun` alone
    if tasks > 1 and not _is_typed_into_srun_shell():
        return _from_slurm(gpus)
    return None


def count_workers(resolver: Any) -> int:
    return sum(map(len, resolver.cluster_spec().as_dict().values())) if resolver else 1


def _from_tf_config(text: str) -> Any:
    try:
        content = json.loads(text)
        own = content["task"]["type"]
        types = [name for name, addresses in content["cluster"].items() for _ in addresses]
        _check_task_types(types if own in types else [*types, own])
        content["cluster"][own][int(content["task"]["index"])]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG is not like {"cluster": {"worker": ["host:port", ...]}, '
            '"task": {"type": "worker", "index": 0}}. Fix it, or unset it.'
        ) from None
    return tf.distribute.cluster_resolver.TFConfigClusterResolver() if len(types) > 1 else None


def _check_task_types(types: list[str]) -> None:
    """TensorFlow makes an evaluator the chief of a cluster of its own, and cannot start a ps."""
    others = sorted(name for name in types if name != "worker")
    if others not in ([], ["chief"]) and types != ["master"]:  # an older name for a lone chief
        raise UserError(
            f"TF_CONFIG has these tasks besides workers: {', '.join(others)}. bertpre takes only "
            "workers and at most one chief, which all train and evaluate together. Remove the "
            "other tasks, or make them workers."
        )


def _is_typed_into_srun_shell() -> bool:
    """`srun -n 4 --pty bash` counts four tasks, but what is typed there runs only once."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    # The tasks of a second srun from that shell inherit the variable, but have no terminal.
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        has_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except (KeyError, OSError):  # a container can hide the task
        return True
    # Only an interactive shell gives each command a process group of its own.
    return has_terminal and os.getpgrp() != task


def _expand_hosts(hostlist: str) -> list[str]:
    """`a,r[1-2]n[08,10]-ib` is a, r1n08-ib, r1n10-ib, r2n08-ib and r2n10-ib."""
    hosts = []
    for pattern in re.split(r",(?![^\[]*\])", hostlist):  # at commas outside brackets
        if re.fullmatch(r"[^\[\]]+", pattern):
            hosts.append(pattern)
            continue
        if not (match := re.fullmatch(r"([^\[]*)\[([\d,-]+)\](.*)", pattern)):
            raise ValueError(f"the host list has {pattern!r}")
        prefix, ranges, suffix = match.groups()
        for span in ranges.split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                hosts += _expand_hosts(f"{prefix}{number:0{len(first)}}{suffix}")
    return hosts


def _from_slurm(gpus: int) -> Any:
    """TensorFlow's own resolver sorts hosts as text, so it puts node10's rank on node9."""
    try:
        hosts = _expand_hosts(os.environ["SLURM_STEP_NODELIST"])
        tasks = expand_tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        places = [(host, i) for host, n in zip(hosts, tasks, strict=True) for i in range(n)]
        rank = int(os.environ["SLURM_PROCID"])
        _, local_rank = places[rank]
    except (ValueError, LookupError) as error:
        raise UserError(
            f"Slurm's description of this job cannot be read ({error}). Set TF_CONFIG instead."
        ) from None
    are_gpus_dealt = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & os.environ.keys()
    shares_gpus = max(tasks) > 1 and gpus > 1 and not are_gpus_dealt
    if shares_gpus or int(os.environ.get("SLURM_LOCALID", local_rank)) != local_rank:
        raise UserError(
            "A worker takes every GPU of its node, and ranks go node by node. "
            "Give srun --ntasks-per-node=1."
        )
    first_port = 20000 + int(os.environ.get("SLURM_JOB_ID", "0")) % 400 * 16  # jobs share nodes
    spec = tf.train.ClusterSpec({"worker": [f"{host}:{first_port + i}" for host, i in places]})
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="worker", task_id=rank, num_accelerators={"GPU": gpus}
    )


def missing_gpu_warning(device: str) -> str | None:
    """None unless a run on the CPU would be a surprise. `device` is the value of --device."""
    if device != "auto" or tf.config.list_physical_devices("GPU"):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_driver = shutil.which("nvidia-smi") or any(map(os.path.exists, _DRIVER_FILES))
    is_meant = visible not in ("", "-1") and (visible or has_driver)
    if not (is_meant or _slurm_gave_gpus()):
        return None
    return (
        f"TensorFlow sees no GPU, so this runs on the CPU. {why_no_gpu()} "
        "To use the CPU without this warning, give --device=cpu."
    )


def why_no_gpu() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        given = "Slurm gave this job GPUs, but " if _slurm_gave_gpus() else ""
        return f"{given}CUDA_VISIBLE_DEVICES hides them. Do not set it."
    if not tf.test.is_built_with_cuda():
        return f"This TensorFlow was built without CUDA. {_advice_for_cpu_build()}"
    said = _gpu_search_log()
    return f"It says:\n{said or '  nothing'}\n{_advice_for_cuda_build(said)}"


def _slurm_gave_gpus() -> bool:
    ids = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")
    return bool(ids) or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"


def _gpu_search_log() -> str:
    """TensorFlow looks once in a process, and names a missing library only in its verbose log."""
    search = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
    try:
        log = subprocess.run(
            [sys.executable, "-P", "-c", search],
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"},
            capture_output=True,
            errors="replace",
            timeout=120,
        ).stderr
    except (OSError, subprocess.TimeoutExpired):
        return ""
    messages = re.findall(r"^[IWEF]\d{4} [^\]]*\] (.*)", log, re.MULTILINE)
    failures = [x for x in messages if re.match("Could not|Cannot|failed|Ignoring|kernel", x)]
    # Each dlerror ends with the whole of LD_LIBRARY_PATH.
    return "\n".join(f"  {x.partition('; LD_LIBRARY_PATH')[0]}" for x in dict.fromkeys(failures))


def _advice_for_cpu_build() -> str:
    if platform.system() == "Windows":
        return "On Windows it can use a GPU only inside WSL 2, so install bertpre there."
    if platform.system() == "Darwin":
        return "A Mac has no CUDA, so a GPU run needs a Linux machine."
    if platform.machine() != "x86_64":
        return f"So is PyPI's for {platform.machine()}: build one with CUDA, or use x86-64 Linux."
    return f"Replace it: pip uninstall tensorflow-cpu tensorflow, then {_INSTALL_CUDA}."


def _advice_for_cuda_build(log: str) -> str:
    if "'libcuda.so" in log or "'libnvidia-ml.so" in log:  # the driver's, which pip does not bring
        if "microsoft" in platform.release().lower():
            return "Install NVIDIA's driver on Windows, not inside WSL, and use WSL 2."
        return "Install NVIDIA's driver, or start the container with --gpus=all (Apptainer: --nv)."
    if "Cannot dlopen" in log:
        return (
            f"Add the CUDA libraries with `make install GPU=1`, or {_INSTALL_CUDA}. "
            "If they are there, put site-packages/nvidia/*/lib on LD_LIBRARY_PATH."
        )
    if "SLURM_JOB_ID" in os.environ and not _slurm_gave_gpus():
        return "Ask Slurm for GPUs, with --gpus-per-node."
    return "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES, if set, names it."

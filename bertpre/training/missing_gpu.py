"""Says why TensorFlow sees no GPU on a machine that seems to have one."""

import os
import platform
import re
import shutil
import subprocess
import sys

import tensorflow as tf

_DRIVER_FILES = ["/proc/driver/nvidia/version", "/usr/lib/wsl/lib/nvidia-smi"]
_INSTALL_CUDA = f"pip install 'tensorflow[and-cuda]=={tf.__version__}'"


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
    log = _gpu_search_log()
    return f"It says:\n{log or '  nothing'}\n{_advice_for_cuda_build(log)}"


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

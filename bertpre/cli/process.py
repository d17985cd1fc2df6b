"""Settings of the whole process, for the command line and a notebook, but not for a script."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TextIO

from packaging.version import Version
from tqdm import tqdm

from bertpre.progress import notebook_shell
from bertpre.storage import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_COMPILED_STEPS, _ROOM_FOR_CACHE = 100, 1 << 30
_CUDA_COMPILER = "nvidia-cuda-nvcc-cu12"  # which the [gpu] extra brings


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


def say(message: str) -> None:
    """On standard error. The work goes on if its reader has gone, as in `2>&1 | head`."""
    try:
        tqdm.write(message, file=sys.stderr)
    except BrokenPipeError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """From now on, what is written to the stream goes nowhere."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def show_notices() -> None:
    logger = logging.getLogger("bertpre")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO)


def draw_to_files() -> None:
    """A notebook names a backend that this environment may lack, and matplotlib then fails."""
    os.environ["MPLBACKEND"] = "svg"
    logging.getLogger("matplotlib").setLevel(logging.ERROR)


def keep_freed_memory() -> None:
    """XLA frees its buffers after each step. If glibc gave them back, every step would fault."""
    with contextlib.suppress(OSError, AttributeError):  # not glibc
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # other arenas map each large block afresh


def return_freed_memory() -> None:
    """What `keep_freed_memory` has kept goes back to the system."""
    with contextlib.suppress(OSError, AttributeError):  # not glibc
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def _add_xla_flag(name: str, folder: Path) -> None:
    """A user's own value stays. A flag that XLA does not know would abort the process."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if name not in flags and flags[:1] in ("", "-"):  # anything else is the name of a file
        os.environ["XLA_FLAGS"] = f'{flags} --{name}="{folder}"'.strip()


def fast_compile_flag() -> str:
    """Compiles a quarter sooner, and the step is no slower. It would abort an older TensorFlow."""
    first = next(iter(importlib.metadata.distributions(name="tensorflow")), None)  # as imported
    is_known = first and Version(first.version).release >= (2, 22)
    return "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE" if is_known else ""


def prefer_pips_cuda() -> None:
    """XLA would take the system's compiler first, which may be too new or too old for the card."""
    for package in importlib.metadata.distributions(name=_CUDA_COMPILER):
        _add_xla_flag("xla_gpu_cuda_data_dir", Path(str(package.locate_file("nvidia/cuda_nvcc"))))


def _kinds_of_gpu() -> list[str]:
    """With their driver. TensorFlow cannot be asked, since it reads its flags as it starts."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        found = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(set(found.stdout.strip().splitlines()))


def keep_compiled_steps() -> None:
    """Has XLA keep what it compiles and autotunes, for these processors and these libraries."""
    info = Path("/proc/cpuinfo")
    if "TF_XLA_FLAGS" in os.environ or not info.exists():
        return
    features = " ".join(re.findall(r"(?:flags|Features)\s*:.*", info.read_text())[:1])
    gpus = _kinds_of_gpu()
    packages = ["tensorflow", *([_CUDA_COMPILER, "nvidia-cudnn-cu12"] if gpus else [])]
    versions = [x.version for name in packages for x in importlib.metadata.distributions(name=name)]
    key = f"{features} {gpus} {versions} {os.environ.get('XLA_FLAGS')}"
    home = cache_folder()
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    folder, tuned = home / "xla" / digest, home / "autotuning" / digest
    with contextlib.suppress(OSError):  # a cache that cannot be written is done without
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in sorted(home.glob("xla/*/*"), key=os.path.getmtime)[:-_MOST_COMPILED_STEPS]:
            path.unlink(missing_ok=True)  # workers may share a home
        if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free <= _ROOM_FOR_CACHE:
            return
        # TensorFlow would load one kind of GPU's code on another, and fail.
        only_cpu = "" if len(gpus) == 1 else " --tf_xla_persistent_cache_device_types=CPU"
        os.environ["TF_XLA_FLAGS"] = f'--tf_xla_persistent_cache_directory="{folder}"{only_cpu}'
        if gpus:
            tuned.mkdir(mode=0o700, parents=True, exist_ok=True)
            _add_xla_flag("xla_gpu_per_fusion_autotune_cache_dir", tuned)


@contextlib.contextmanager
def _native_stderr_hidden() -> Iterator[None]:
    """Python's own messages are still shown."""
    sys.stderr.flush()
    saved, stream = os.dup(2), sys.stderr
    if sys.stderr is sys.__stderr__:  # the copy stays open, since a library may keep hold of it
        sys.stderr = os.fdopen(os.dup(2), "w", 1, stream.encoding, stream.errors)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        sys.stderr = stream


@contextlib.contextmanager
def _out_of_reach(*modules: str) -> Iterator[None]:
    """Keras imports these if it can, for features that bertpre does not use. That takes 2 s."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def _import_tensorflow() -> None:
    import tensorflow as tf

    tf.config.list_physical_devices()


def _import_beside(work: Callable[[], object]) -> None:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # or each read of a file would wait 5 ms for Python's lock
    try:
        with ThreadPoolExecutor(1) as thread:
            imported = thread.submit(_import_tensorflow)
            work()
            imported.result()
    finally:
        sys.setswitchinterval(interval)


def import_tensorflow_quietly(meanwhile: Callable[[], object] | None = None) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with _native_stderr_hidden():  # what it prints while loading obeys no setting
        _import_beside(meanwhile) if meanwhile else _import_tensorflow()


def load_tensorflow(verbose: bool, meanwhile: Callable[[], object] | None = None) -> None:
    """Loading takes one core for seconds, so `meanwhile` may be called beside it."""
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("XLA_FLAGS", fast_compile_flag())
    keep_freed_memory()
    prefer_pips_cuda()
    keep_compiled_steps()
    gc.set_threshold(100_000)  # importing and tracing make millions of objects that all stay
    if verbose:
        return
    warnings.simplefilter("ignore")
    with _out_of_reach("matplotlib.pyplot", "scipy.signal", "sklearn"):
        import_tensorflow_quietly(meanwhile)
    for name in ("tensorflow", "absl", "tf2onnx"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


class _InTheCell(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:  # a notebook shows standard error in red
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


@functools.cache
def set_up_notebook() -> bool:
    """Whether this is one. A level or handler of the user's own stays."""
    if not (shell := notebook_shell()):
        return False
    logger = logging.getLogger("bertpre")
    if not logger.handlers:
        logger.handlers, logger.propagate = [_InTheCell()], False
    logger.setLevel(logger.level or logging.INFO)
    keep_freed_memory()
    shell.events.register("post_run_cell", lambda _: return_freed_memory())
    return True


def start_tensorflow_in_notebook() -> None:
    """Does nothing outside one."""
    if not set_up_notebook():
        return
    if "tensorflow" not in sys.modules:
        prefer_pips_cuda()
        keep_compiled_steps()
        import_tensorflow_quietly()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)

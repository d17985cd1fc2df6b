"""Settings of the whole process, for the command line and a notebook, but not for a script."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import importlib
import logging
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from bertpre.progress import notebook_shell

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_COMPILED_STEPS, _ROOM_FOR_CACHE = 100, 1 << 30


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


def keep_compiled_steps() -> None:
    """Has XLA keep what it compiles, for this kind of processor and this TensorFlow."""
    info = Path("/proc/cpuinfo")
    if "TF_XLA_FLAGS" in os.environ or not info.exists():
        return
    features = " ".join(re.findall(r"(?:flags|Features)\s*:.*", info.read_text())[:1])
    tensorflow = [x.version for x in importlib.metadata.distributions(name="tensorflow")]
    key = f"{features} {tensorflow} {os.environ.get('XLA_FLAGS')}"
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bertpre" / "xla"
    folder = home / hashlib.sha256(key.encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):  # a cache that cannot be written is done without
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in sorted(home.glob("*/*"), key=os.path.getmtime)[:-_MOST_COMPILED_STEPS]:
            path.unlink()
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > _ROOM_FOR_CACHE:
            os.environ["TF_XLA_FLAGS"] = (
                f'--tf_xla_persistent_cache_directory="{folder}" '
                "--tf_xla_persistent_cache_device_types=CPU"
            )


@contextlib.contextmanager
def _native_stderr_hidden() -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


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


def import_tensorflow_quietly() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with _native_stderr_hidden():  # what it prints while loading obeys no setting
        import tensorflow as tf

        tf.config.list_physical_devices()


def load_tensorflow(verbose: bool) -> None:
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Compiles about a quarter sooner, and the step is no slower: its time goes to library products.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE")
    keep_freed_memory()
    keep_compiled_steps()
    gc.set_threshold(100_000)  # importing and tracing make millions of objects that all stay
    if verbose:
        return
    warnings.simplefilter("ignore")
    with _out_of_reach("matplotlib.pyplot", "scipy.signal", "sklearn"):
        import_tensorflow_quietly()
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
        keep_compiled_steps()
        import_tensorflow_quietly()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)

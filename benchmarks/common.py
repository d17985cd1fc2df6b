"""What the benchmarks share: running the command line, its defaults, and printing figures."""

import os
import platform
import queue
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import loky

from bertpre.config import Config
from bertpre.config.hardware import Hardware
from bertpre.config.resolve import DataSize, Facts, Resolved, resolve_pretraining, with_sizes
from bertpre.report.history import read_history
from bertpre.run import Run

T = TypeVar("T")
R = TypeVar("R")
Pin = list[str]


def command(*arguments: object, **flags: object) -> list[str]:
    named = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return [sys.executable, "-m", "bertpre", *map(str, arguments), *named]


def resolved(settings: dict[str, Any], hardware: Hardware | None = None) -> Resolved[Config]:
    """With the defaults of a run on a large corpus. `settings` name a preset other than auto."""
    asked, facts = Config(**settings), Facts(hardware=hardware or Hardware())
    data = DataSize(with_sizes(asked, facts).vocab.vocab_size, tokens=10**10)
    return resolve_pretraining(asked, data, facts)


def timed(argv: Sequence[str], **options: Any) -> float:
    """The wall time of a whole process, which must succeed."""
    started = time.perf_counter()
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{' '.join(argv)}\n{done.stderr}")
    return time.perf_counter() - started


def one_on_each_core(work: Callable[[Pin, T], R], items: Iterable[T]) -> list[R]:
    """For runs that are not timed: small models get more done this way than one at a time.

    `work` is given an item, after the words that pin a command to a free core.
    """
    free: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def run(item: T) -> R:
        core = free.get()
        try:
            return work(["taskset", "--cpu-list", str(core)], item)
        finally:
            free.put(core)

    with ThreadPoolExecutor(free.qsize()) as pool:
        return list(pool.map(run, items))


def last_evaluation(run: Path) -> dict[str, Any]:
    return read_history(Run(run)).heldout[-1]


def memory_field(pid: int | str, name: str) -> int:
    """A field of Linux's /proc/PID/status, in bytes; 0 if the process has gone."""
    try:
        found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def with_spread(values: Sequence[float], form: str = ",.0f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def print_row(row: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print_row(row)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{loky.cpu_count()} cores of {name[1] if name else platform.processor()}"

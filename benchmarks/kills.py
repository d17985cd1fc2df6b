"""Kills `bertpre pretrain` at seeded random moments of each stage, and runs it again.

Each run must end in the uninterrupted run's exported weights, bit for bit, and log each step once.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import common
from bertpre.run.metrics import read_records
from bertpre.storage import LOCK_NAME, sha256_of

_STAGES = ("vocab", "prepare", "step", "save", "export")
_SMALL = {
    **{"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 2000},
    **{"max_seq_length": 64, "train_batch_size": 8, "hidden_dropout_prob": 0.1, "num_workers": 2},
    **{
        "num_train_steps": 200,
        "save_checkpoints_steps": 40,
        "log_steps": 5,
        "max_eval_sequences": 64,
    },
}


class Moment(NamedTuple):
    stage: str
    visit: int  # a run steps and saves several times
    delay: float  # in seconds, from the start of that visit


def stage_of(run: Path) -> str:
    """From the folder alone, so it also tells where a killed run stood."""
    if (run / "export").exists():
        return "end"
    if (run / ".export.partial").exists():
        return "export"
    if any(run.glob("checkpoints/.step-*")):
        return "save"
    if (run / "metrics.jsonl").exists() and b'"train"' in (run / "metrics.jsonl").read_bytes():
        return "step"
    for made, stage in [("data", "compile"), ("vocab", "prepare"), (LOCK_NAME, "vocab")]:
        if (run / made).exists():
            return stage
    return "start"


def follow(argv: list[str], run: Path, kill_at: Moment | None) -> dict[str, list[float]]:
    """Runs the command to its end or to the kill, and returns the length of each stage's visits."""
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(argv, stdout=quiet, stderr=quiet, start_new_session=True)
    visits: dict[str, list[float]] = collections.defaultdict(list)
    stage, since = "start", time.perf_counter()
    while process.poll() is None:
        if (now := stage_of(run)) != stage:
            visits[stage].append(time.perf_counter() - since)
            stage, since = now, time.perf_counter()
        if kill_at and kill_at[:2] == (stage, len(visits[stage])):
            time.sleep(kill_at.delay)
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        time.sleep(0.001 if stage in ("step", "save") else 0.02)
    if not kill_at and process.returncode:
        sys.exit(f"Failed: {' '.join(argv)}")
    return visits


def outcome(run: Path) -> tuple[str, list[tuple[str, int]]]:
    logged = [(x["split"], x["step"]) for x in read_records(run / "metrics.jsonl")]
    return sha256_of(run / "export" / "model.safetensors"), logged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", required=True, help="a few MB of text")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:

        def command(pin: common.Pin, run: Path) -> list[str]:
            flags = _SMALL | {"input_file": options.input_file, "output_dir": run}
            return pin + common.command("pretrain", **flags)

        def kill_and_finish(pin: common.Pin, numbered: tuple[int, Moment]) -> tuple[str, bool]:
            run = Path(scratch, str(numbered[0]))
            follow(command(pin, run), run, numbered[1])
            landed = stage_of(run)
            common.timed(command(pin, run))
            return landed, outcome(run) == outcome(whole)

        whole = Path(scratch, "whole")
        (visits,) = common.one_on_each_core(lambda p, x: follow(command(p, x), x, None), [whole])
        moments = []
        for index in range(options.kills):
            stage = _STAGES[index % len(_STAGES)]
            visit = rng.randrange(min(3, len(visits[stage])))
            moments.append(Moment(stage, visit, rng.uniform(0, 0.8) * min(visits[stage][:3])))
        results = common.one_on_each_core(kill_and_finish, enumerate(moments))
    rows = [
        [f"{x.stage} {x.visit + 1}, after {x.delay:.3f} s", landed, "yes" if is_same else "NO"]
        for x, (landed, is_same) in zip(moments, results, strict=True)
    ]
    common.print_table(["aimed at", "killed in", "the same weights and log"], rows)
    sys.exit(not all(is_same for _, is_same in results))


if __name__ == "__main__":
    main()

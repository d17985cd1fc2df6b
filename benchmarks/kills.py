"""Kills each kind of run at seeded random moments of each stage, and runs it again.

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

_SMALL = {
    **{"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128, "vocab_size": 2000},
    **{"max_seq_length": 64, "train_batch_size": 8, "hidden_dropout_prob": 0.1, "num_workers": 2},
    **{
        "num_train_steps": 200,
        "save_checkpoints_steps": 40,
        "log_steps": 5,
        "max_eval_sequences": 64,
    },
}
_EXAMPLES = {
    "self_training": "topics.csv",
    "tagging": "entities.conll",
    "answering": "questions.jsonl",
    "embedding": "pairs.csv",
}
JOBS = ["pretraining", "distillation", *_EXAMPLES]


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
    if (run / "results.json").exists():
        return "report"
    for stage, folder in [("student's ", run / "student"), ("", run)]:
        if any(folder.glob("checkpoints/.step-*")):
            return f"{stage}save"
        if (log := folder / "metrics.jsonl").exists() and b'"train"' in log.read_bytes():
            return f"{stage}step"
        if stage and (run / "outcome.json").exists():
            return "student's compile" if (folder / "labels").exists() else "labelling"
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
        time.sleep(0.001 if stage.endswith(("step", "save")) else 0.02)
    if not kill_at and process.returncode:
        sys.exit(f"Failed: {' '.join(argv)}")
    return visits


def outcome(run: Path) -> tuple[str, list[tuple[str, int]]]:
    logs = sorted(run.glob("**/metrics.jsonl"))
    logged = [(x["split"], x["step"]) for path in logs for x in read_records(path)]
    return sha256_of(run / "export" / "model.safetensors"), logged


def command(job: str, text: str, run: Path) -> list[str]:
    """The other jobs start from the uninterrupted pretraining run beside `run`."""
    base, loop = run.with_name("pretraining"), {k: v for k, v in _SMALL.items() if "steps" in k}
    if job == "pretraining":
        return common.command("pretrain", **_SMALL, input_file=text, output_dir=run)
    loop |= {"output_dir": run, "train_batch_size": 8}
    if job == "distillation":
        flags = {"init_checkpoint": base, "num_hidden_layers": 1, "input_file": text}
        return common.command("pretrain", **flags, **loop, max_eval_sequences=64)
    stages = ["--self_training"] if job == "self_training" else []
    table = Path("examples", _EXAMPLES[job])
    return common.command("finetune", *stages, model=base, train_file=table, **loop)


def kills_of(job: str, options: argparse.Namespace, scratch: Path) -> list[list[str]]:
    rng, whole = random.Random(options.seed), scratch / job

    def run_of(pin: common.Pin, run: Path) -> list[str]:
        return pin + command(job, options.input_file, run)

    def kill_and_finish(pin: common.Pin, numbered: tuple[int, Moment]) -> list[str]:
        run, (stage, visit, delay) = scratch / f"{job}{numbered[0]}", numbered[1]
        follow(run_of(pin, run), run, numbered[1])
        landed = stage_of(run)
        common.timed(run_of(pin, run))
        is_same = "yes" if outcome(run) == outcome(whole) else "NO"
        return [job, f"{stage} {visit + 1}, after {delay:.3f} s", landed, is_same]

    (visits,) = common.one_on_each_core(lambda pin, x: follow(run_of(pin, x), x, None), [whole])
    stages, moments = rng.sample(sorted(visits.keys() - {"start"}), len(visits) - 1), []
    for index in range(options.kills if job in options.jobs else 0):
        lengths = visits[stage := stages[index % len(stages)]][:3]
        moments.append(
            Moment(stage, rng.randrange(len(lengths)), rng.uniform(0, 0.8) * min(lengths))
        )
    return common.one_on_each_core(kill_and_finish, enumerate(moments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", required=True, help="a few MB of text")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--kills", type=int, default=17, help="of each job")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = dict.fromkeys(["pretraining", *options.jobs])
        rows = [row for job in jobs for row in kills_of(job, options, Path(scratch))]
    common.print_table(["job", "aimed at", "killed in", "the same weights and log"], rows)
    sys.exit(any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    main()

"""Checks and times the steps that `gpu_export` wrote, on a machine with JAX and PyTorch.

Each job is a process. All compile at once, and then each is timed with the GPU to itself.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bertpre.models import architecture_from_record
from bertpre.models.agreement import WHOLE, disagreement, gradient_errors

_ROUNDS, _SECONDS = 3, 0.7
_LAST_STEPS = 30  # whose mean loss is the final one
_PEERS = {"base-128": ["sdpa"], "base-512": ["sdpa"], "modernbert-1024": ["sdpa", "flex_attention"]}
Answer = dict[str, Any]


class Case:
    def __init__(self, folder: Path) -> None:
        self.folder, self.facts = folder, json.loads((folder / "case.json").read_text())
        self.model = architecture_from_record(self.facts["model"])
        # A case in float16 shares the weights and the expected gradients of its namesake.
        namesake = folder.with_name(folder.name.removesuffix("-float16"))
        shared = np.load(namesake / "arrays.npz")
        self.arrays = {k: shared[k] for k in shared if k.startswith(("weights/", "expected/"))}
        self.arrays |= np.load(folder / "arrays.npz")


class Ours:
    """The exported step, with its batches on the device."""

    def __init__(self, case: Case, attention: str) -> None:
        from benchmarks.stablehlo import Program

        self._case = case
        self.gradient = Program(case.folder / f"{attention}.gz")
        self.update = Program(case.folder / "update.gz")

    def start(self) -> None:
        import jax

        from benchmarks.stablehlo import under

        arrays, rng = dict(self._case.arrays), np.random.default_rng(0)
        for name, (shape, _) in self.gradient.inputs.items():
            if name in arrays and name.startswith("weights/"):
                arrays[name] = arrays[name].astype(np.float32)
            elif name.startswith("weights/"):  # a timed case has none
                is_gain = len(shape) == 1 and name.endswith("weight")
                arrays[name] = 0.02 * rng.standard_normal(shape, np.float32) + np.float32(is_gain)
        read = self.gradient.inputs | self.update.inputs
        self.values = jax.device_put({k: v for k, v in arrays.items() if k in read})
        steps = under("steps", arrays)
        self.steps = [jax.device_put({k: v[n] for k, v in steps.items()}) for n in steps["step"]]

    def __call__(self, number: int) -> Any:
        """Returns the sum of the masked-LM loss, without waiting for it."""
        self.values |= self.steps[number % len(self.steps)]
        self.gradient(self.values)
        self.update(self.values)
        return self.values["sums/mlm_loss"]


def check(case: Case, attention: str) -> Iterator[Answer]:
    """The first gradient against TensorFlow's in float32 on a CPU, and then real training."""
    import jax

    from benchmarks.stablehlo import under

    step = Ours(case, attention)
    step.start()
    sums = [step(0)]
    found = {k: v / case.arrays["scale"] for k, v in under("gradients", step.values).items()}
    errors = gradient_errors(jax.device_get(found), under("expected", case.arrays))
    sums += map(step, range(1, len(step.steps)))
    losses = np.array(sums) / case.arrays["steps/counts/mlm_loss"]
    worst = max(errors, key=errors.__getitem__)
    yield {}
    yield {
        "row": [
            disagreement(errors) or "right",
            f"{errors[WHOLE]:.1%}",
            f"{errors[worst]:.1%} ({worst})",
            f"{losses[0]:.3f} to {losses[-_LAST_STEPS:].mean():.3f} in {len(losses)} steps",
        ],
        "is_wrong": bool(disagreement(errors)) or not losses[-1] < losses[0] + 1,
        "device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}",
    }


def _rates(step: Callable[[int], Any], wait: Callable[[], Any], tokens: float) -> list[float]:
    def seconds_for(count: int) -> float:
        started = time.perf_counter()
        for number in range(count):
            step(number)
        wait()
        return (time.perf_counter() - started) / count

    seconds_for(2)
    count = max(4, round(_SECONDS / seconds_for(2)))
    return [tokens / seconds_for(count) for _ in range(_ROUNDS)]


def time_ours(case: Case, attention: str) -> Iterator[Answer]:
    import jax

    from benchmarks.gpu_kernels import kernels

    started, step = time.perf_counter(), Ours(case, attention)
    seconds = time.perf_counter() - started
    yield {}
    step.start()
    real = case.arrays["steps/batch/sequence_ids"] > 0
    rates = _rates(step, lambda: float(step.values["norm"]), real.sum() / len(real))
    if not np.isfinite(step.values["norm"]):
        sys.exit("The gradient is not finite.")
    hlo = step.gradient.executable.hlo_modules()[0].to_string()
    yield {
        "rates": rates,
        "flops": statistics.median(rates) * case.facts["flops"] / real[0].size,
        "memory": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0),
        "written": sum(kernel.launches * kernel.written for kernel in kernels(hlo)),
        "compiling": seconds,
    }


def time_peer(case: Case, attention: str) -> Iterator[Answer]:
    """With one text a row. Its padding counts as tokens, as if it packed at no cost."""
    import torch

    from benchmarks import peers

    started, padded = (
        time.perf_counter(),
        {k[7:]: v for k, v in case.arrays.items() if "padded/" in k},
    )
    count, rows, length = padded["token_ids"].shape
    batches = [peers.tensors({k: v[n] for k, v in padded.items()}) for n in range(count)]
    train = peers.tuned_update(peers.twin(case.model, attention), True, "bfloat16")
    train(batches[0], 1e-4)
    torch.cuda.empty_cache()
    seconds, has_gpu = time.perf_counter() - started, torch.cuda.is_available()
    yield {}
    wait = torch.cuda.synchronize if has_gpu else lambda: None
    yield {
        "rates": _rates(lambda n: train(batches[n % count], 1e-4), wait, rows * length),
        "memory": torch.cuda.max_memory_allocated() if has_gpu else 0,
        "compiling": seconds,
    }


def _print_row(row: list[Any]) -> None:
    print("| " + " | ".join(map(str, row)) + " |", flush=True)


class Job:
    def __init__(self, kind: str, folder: Path, attention: str, logs: Path) -> None:
        self.kind, self.case, self.attention = kind, folder.name, attention
        self._log = logs / f"{folder.name}-{attention}.log"
        argv = [sys.executable, "-m", "benchmarks.gpu_run", str(folder), "--job", kind, attention]
        env, pipe = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, subprocess.PIPE
        with self._log.open("w") as log:
            self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log, env=env)

    def wait_until_compiled(self) -> None:
        assert self.process.stdout
        self.process.stdout.readline()

    def answer(self) -> Answer | None:
        output = self.process.communicate(b"\n")[0]
        if self.process.returncode:
            print(f"{self.case}, {self.attention}: {self._log.read_text()[-1200:]}", flush=True)
            return None
        return dict(json.loads(output.splitlines()[-1]))


def report_checks(jobs: list[Job]) -> bool:
    """Returns whether all are right."""
    answers = [job.answer() for job in jobs]
    _print_row(["case", "attention", "gradient", "error of all", "of the furthest", "MLM loss"])
    for job, answer in zip(jobs, answers, strict=True):
        _print_row([job.case, job.attention, *(answer["row"] if answer else ["failed"])])
    print(*{answer["device"] for answer in answers if answer}, end="\n\n")
    return all(answer and not answer["is_wrong"] for answer in answers)


def report_times(jobs: list[Job]) -> bool:
    """Returns whether all of ours ran."""
    all_ran = True
    _print_row(["case", "", "tokens/s", "TFLOP/s", "GB at the peak", "GB written", "compiling"])
    for job in jobs:
        is_ours, answer = job.kind == "time_ours", job.answer()
        row = [job.case, f"{'bertpre' if is_ours else 'torch.compile'}, {job.attention}"]
        if not answer:
            all_ran &= not is_ours
            _print_row([*row, "failed"])
            continue
        rates = answer["rates"]
        row += [
            f"{statistics.median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f})",
            f"{answer['flops'] / 1e12:.0f}" if is_ours else "",
            f"{answer['memory'] / 1e9:.1f}",
            f"{answer['written'] / 1e9:.1f}" if is_ours else "",
            f"{answer['compiling']:.0f} s",
        ]
        _print_row(row)
    return all_ran


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--attention", nargs="+", default=["plain", "fused"], help="a CPU: plain")
    parser.add_argument("--nopeers", action="store_true")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        kind, attention = options.job
        for answer in globals()[kind](Case(options.folder), attention):
            print(json.dumps(answer), flush=True)
            sys.stdin.readline()
        return
    started, checks, timed = time.perf_counter(), list[Job](), list[Job]()
    with tempfile.TemporaryDirectory() as logs:
        for path in sorted(options.folder.glob("*/case.json")):
            is_timed, folder = json.loads(path.read_text())["is_timed"], path.parent
            jobs, kind = (timed, "time_ours") if is_timed else (checks, "check")
            jobs += [Job(kind, folder, x, Path(logs)) for x in options.attention]
            peers = [] if options.nopeers else _PEERS.get(folder.name, [])
            timed += [Job("time_peer", folder, x, Path(logs)) for x in peers]
        if not checks + timed:
            sys.exit(f"{options.folder} has no case. Write them with benchmarks.gpu_export.")
        for job in checks:
            job.wait_until_compiled()
        is_right = report_checks(checks)
        for job in timed:
            job.wait_until_compiled()
        is_right &= report_times(timed)
    print(f"\nIt took {time.perf_counter() - started:.0f} s.")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()

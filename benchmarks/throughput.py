"""Tokens a second: our training loop beside stock transformers and tuned PyTorch, in turns."""

import argparse
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import common
from bertpre.config.recipes import sequences_like
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.vocab.files import read_tokenizer
from scripts.demo_corpus import fetch_demo

# The vocabulary's size, and the batch's.
CASES = {"tiny": (8192, 32), "mini": (30522, 32), "small": (8192, 8), "base": (30522, 8)}
SIDES = (
    "bertpre,stock,eager,eager:bfloat16,compiled,compiled:bfloat16,modernbert,modernbert:bfloat16"
)
SAME_FOR_ALL = {
    "max_seq_length": 128,
    "masked_lm_prob": 0.15,
    "optimizer": "adamw",
    "precision": "float32",
    "hidden_dropout_prob": 0,
    "softmax_samples": 0,
    "bow_loss_weight": 0,
    "cooccurrence_init": False,
}
# The best of the large products of NumPy, PyTorch and XLA: each ships its own kernels.
_PRODUCT_RATE = """
import time
from bertpre.cli.process import load_tensorflow
load_tensorflow(False)
import numpy as np, torch, tensorflow as tf
a = np.random.rand(2048, 2048).astype("float32")
b, c = torch.tensor(a, device="cuda" if torch.cuda.is_available() else "cpu"), tf.constant(a)
xla = tf.function(lambda x: x @ x, jit_compile=True)
def seconds(product):
    started = time.perf_counter(); float(product()[0, 0]); return time.perf_counter() - started
products = [lambda: a @ a, lambda: b @ b, lambda: xla(c), lambda: c @ c]
print(2 * 2048**3 / min(seconds(product) for product in products for _ in range(6)))
"""


@dataclasses.dataclass
class Side:
    process: subprocess.Popen[str]
    first_step: float = 0.0
    answers: list[dict[str, float]] = dataclasses.field(default_factory=list)

    def turn(self, seconds: float | None) -> dict[str, float] | None:
        assert self.process.stdin and self.process.stdout
        if seconds is not None:
            print(seconds, file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        return json.loads(line) if line else None

    @property
    def rates(self) -> list[float]:
        return [answer["rate"] for answer in self.answers]


def side_name(kind: str) -> str:
    names = {
        "eager": "tuned, eager",
        "compiled": "tuned, torch.compile",
        "modernbert": "ModernBERT",
    }
    return ", ".join(names.get(part, part) for part in kind.split(":"))


def start_side(
    kind: str,
    run: Path,
    settings: dict[str, Any],
    env: dict[str, str],
    python: str = sys.executable,
) -> Side | None:
    """Returns after its first step. None if it fails, as torch.compile does with no compiler."""
    own = Path(tempfile.mkdtemp(dir=run.parent)) / "run"
    shutil.copytree(run, own)
    argv = [python, "-m", "benchmarks.contender", kind, str(own), json.dumps(settings)]
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # one for each side
    env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "NVIDIA_TF32_OVERRIDE": "0"} | env
    env["TF_XLA_FLAGS"] = ""  # each side compiles afresh
    env["TORCHINDUCTOR_CACHE_DIR"] = str(own.parent / "inductor")
    started, errors, pipe = time.perf_counter(), own.parent / "errors", subprocess.PIPE
    with errors.open("w") as log:
        side = Side(subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log, text=True, env=env))
    if side.turn(None) is None:
        print(f"{kind} failed: {errors.read_text()[-600:]}", file=sys.stderr)
        return None
    side.first_step = time.perf_counter() - started
    side.turn(0.5)  # to warm up
    return side


def take_turns(sides: dict[str, Side], rounds: int, seconds: float) -> None:
    for _ in range(rounds):
        for side in sides.values():
            time.sleep(0.25)  # for the last side's threads to stop spinning
            side.answers.append(side.turn(seconds) or sys.exit("A side has died."))
    for side in sides.values():
        side.process.communicate()


def prepared(scratch: Path, text: str, vocab_size: int) -> Path:
    run = scratch / str(vocab_size)
    flags = {"input_file": text, "output_dir": run, "vocab_size": vocab_size, "vocab_type": "bpe"}
    common.timed(common.command("prepare", preset="tiny", **flags))
    return run


def ratio(ours: Side, other: Side) -> str:
    """Of turns in the same round, so that the machine's drift cancels."""
    return common.with_spread([a / b for a, b in zip(ours.rates, other.rates, strict=True)], ".2f")


def has_bfloat16() -> bool:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def compare(preset: str, run: Path, options: argparse.Namespace, product_rate: float) -> None:
    settings = SAME_FOR_ALL | {"preset": preset, "train_batch_size": CASES[preset][1]}
    if length := options.modernbert_length:
        settings |= {"architecture": "modernbert", "objective": "mlm", "max_seq_length": length}
        settings["train_batch_size"] = sequences_like(CASES[preset][1], length)
    length = settings["max_seq_length"]
    started = {}
    for name in options.sides.split(","):
        kind, _, precision = name.partition(":")
        if precision != "bfloat16" or has_bfloat16():
            precision = precision or ("auto" if kind == "bertpre" else "float32")
            name = kind if kind == "bertpre" else name
            started[name] = start_side(kind, run, settings | {"precision": precision}, {})
    sides = {kind: side for kind, side in started.items() if side}
    take_turns(sides, options.rounds, options.seconds)

    vocab_size = len(read_tokenizer(run / "vocab"))
    model = common.resolved(settings | {"vocab_size": vocab_size}).model
    batch = f"{settings['train_batch_size']} x {length}"
    print(f"\n{preset}, a vocabulary of {vocab_size:,}, batch {batch}\n")
    rows = [
        [
            side_name(kind),
            common.with_spread(side.rates),
            "" if kind == "bertpre" else ratio(sides["bertpre"], side),
            f"{(side.answers[-1]['gpu'] or side.answers[-1]['peak']) / 1e9:.2f} GB",
            f"{side.first_step:.0f} s",
        ]
        for kind, side in sides.items()
    ]
    common.print_table(["", "tokens/s", "bertpre's speed-up", "peak memory", "first step"], rows)
    flops = statistics.median(sides["bertpre"].rates) * model.training_flops(length, 0.15)
    print(
        f"\nbertpre does {flops / 1e9:.0f} GFLOP/s, {flops / product_rate:.0%} of the product rate."
    )


def measure_batches(run: Path) -> None:
    text, tokenizer = open_store(run / "data").train, read_tokenizer(run / "vocab")
    for length in (128, 512):
        examples = common.resolved({"preset": "tiny", "max_seq_length": length}).config.examples
        started = time.process_time()
        batches = Batches(text, tokenizer, examples, seed=1)
        tokens = sum((batches.rows(32 * step, 32).sequence_ids > 0).sum() for step in range(1000))
        rate, fraction = tokens / (time.process_time() - started), tokens / (32_000 * length)
        print(f"Batches at length {length}: {rate:,.0f} tokens/s on one core, {fraction:.1%} real")


def parse_options(
    description: str | None, presets: str = "tiny,mini,small,base"
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--input_file", help="by default, the demo corpus")
    parser.add_argument("--presets", default=presets)
    parser.add_argument("--sides", default=SIDES, help="each may end in :PRECISION")
    parser.add_argument("--modernbert_length", type=int, help="trains our ModernBERT, at this one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each turn")
    options = parser.parse_args()
    options.input_file = options.input_file or str(fetch_demo())
    return options


def main() -> None:
    options = parse_options(__doc__)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    program = [sys.executable, "-c", _PRODUCT_RATE]
    product_rate = float(
        subprocess.check_output(program, env=environment | {"NVIDIA_TF32_OVERRIDE": "0"})
    )
    print(f"{common.machine()}; the best large matrix product: {product_rate / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        for index, preset in enumerate(options.presets.split(",")):
            run = prepared(Path(scratch), options.input_file, CASES[preset][0])
            if index == 0:
                measure_batches(run)
            compare(preset, run, options, product_rate)


if __name__ == "__main__":
    main()

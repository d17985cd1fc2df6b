"""One side of the throughput benchmark, in a process of its own that trains in turns.

It reads a number of seconds from standard input, trains for that long, and answers in JSON.
"""

import itertools
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

from bertpre.cli import main, process


class Turns:
    """Told of each step. To bertpre it is a callback, so the loop that is timed is the real one."""

    def __init__(self) -> None:
        self._seconds, self._started, self._tokens_before = 0.0, time.perf_counter(), 0

    def on_log(self, event: Any) -> None:
        self.after_step(event.metrics["tokens"])

    def after_step(self, tokens: int) -> None:
        if (elapsed := time.perf_counter() - self._started) < self._seconds:
            return
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        answer = {
            "rate": (tokens - self._tokens_before) / elapsed,
            "peak": peak,
            "gpu": _gpu_peak(),
        }
        print(json.dumps(answer), flush=True)
        if not (line := sys.stdin.readline()):
            os._exit(0)
        self._seconds, self._started, self._tokens_before = float(line), time.perf_counter(), tokens


def _gpu_peak() -> int:
    if torch := sys.modules.get("torch"):
        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    config = sys.modules["tensorflow"].config
    has_gpu = config.get_visible_devices("GPU")
    return config.experimental.get_memory_info("GPU:0")["peak"] if has_gpu else 0


def run_peer(kind: str, run: Path, settings: dict[str, Any]) -> None:
    if kind != "stock":
        process.keep_freed_memory()
    from benchmarks import common, peer_runs, peers
    from bertpre.dataset.batches import Batches
    from bertpre.dataset.store import open_store
    from bertpre.vocab.files import read_tokenizer

    tokenizer = read_tokenizer(run / "vocab")
    resolved = common.resolved(settings | {"vocab_size": len(tokenizer)})
    text, size = open_store(run / "data").train, settings["train_batch_size"]
    batches = peer_runs.padded_batches(text, tokenizer, resolved.config.examples, size)
    if resolved.model.is_gated:  # long rows, which one text would leave half empty
        packed = Batches(text, tokenizer, resolved.config.examples, seed=0)
        batches = (packed.rows(first, size) for first in itertools.count(0, size))
    if kind == "stock":
        model = peers.new_model(resolved.model, dropout=0.1)
        step = peers.stock_step(model, batches, tokenizer, settings["precision"])
    elif kind == "modernbert":
        model = peers.new_modernbert(resolved.model, tokenizer)
        step = peers.modernbert_step(model, batches, settings["precision"])
    else:
        model = peers.new_model(resolved.model, dropout=0.0)
        step = peers.tuned_step(model, batches, kind == "compiled", settings["precision"])
    turns, tokens = Turns(), 0
    while True:
        tokens += step(1e-4)
        turns.after_step(tokens)


def run_ours(run: Path, settings: dict[str, Any]) -> None:
    loop = {"output_dir": run, "num_train_steps": 10**7, "log_steps": 1, "eval_steps": 10**7}
    loop |= {"save_checkpoints_steps": 10**7, "callbacks": "benchmarks.contender:Turns"}
    loop |= {"max_eval_sequences": 1, "num_warmup_steps": 100}
    sys.exit(main.main(["train", *(f"--{k}={v}" for k, v in (loop | settings).items())]))


if __name__ == "__main__":
    name, folder, given = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    run_ours(folder, given) if name == "bertpre" else run_peer(name, folder, given)

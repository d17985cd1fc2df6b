"""`predict` and `embed` beside transformers' pipeline and sentence-transformers.

Each side is a whole process, from a file of texts to a file of results. A peer's batch size is the
quickest on a sample, and the pipeline is given its texts sorted by length, as ours are.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common

_BATCH_SIZES, _SAMPLE = (32, 128, 512), 2000
Peer = Callable[[list[str], int], Any]


def load_peer(command: str, model: str) -> Peer:
    if command == "embed":
        from sentence_transformers import SentenceTransformer

        embedder = SentenceTransformer(model)
        return lambda texts, size: embedder.encode(texts, batch_size=size)
    from transformers import pipeline

    classify = pipeline("text-classification", model=model)

    def predict(texts: list[str], size: int) -> list[Any]:
        order = np.argsort(list(map(len, texts)))
        found = classify([texts[i] for i in order], batch_size=size, truncation=True, top_k=None)
        return [found[i] for i in order.argsort()]

    return predict


def run_peer(command: str, model: str, batch_size: int, source: Path, output: Path) -> None:
    """Without a batch size, it prints the quickest."""
    peer = load_peer(command, model)
    texts = [json.loads(line)["text"] for line in source.read_text("utf-8").splitlines()]
    if not batch_size:
        seconds = {}
        for size in (_BATCH_SIZES[0], *_BATCH_SIZES):  # the first pass warms up
            started = time.perf_counter()
            peer(texts[:_SAMPLE], size)
            seconds[size] = time.perf_counter() - started
        print(min(seconds, key=seconds.__getitem__))
    elif command == "embed":
        np.save(output, peer(texts, batch_size))
    else:
        output.write_text("".join(f"{json.dumps(x)}\n" for x in peer(texts, batch_size)))


def cost(argv: Sequence[str]) -> tuple[float, str]:
    """The wall time, and that with the peak memory in words."""
    started = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(argv)}")
    seconds = time.perf_counter() - started
    return seconds, f"{seconds:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def measure(command: str, model: str, source: Path, larger: Path | None) -> list[str]:
    output = source.with_name("out.npy" if command == "embed" else "out.jsonl")
    script = [sys.executable, "-m", "benchmarks.inference", "--peer", command, model]
    size = subprocess.check_output([*script, "0", source, output], text=True).split()[-1]
    theirs = cost([*script, size, str(source), str(output)])
    ours = common.command(command, "--overwrite", model=model, output_file=output)
    mine = cost([*ours, f"--input_file={source}"])
    return [
        command, model, mine[1], f"{theirs[1]}, batch {size}", f"{theirs[0] / mine[0]:.2f}",
        cost([*ours, f"--input_file={larger}"])[1] if larger else "",
    ]  # fmt: skip


def main() -> None:
    if sys.argv[1:2] == ["--peer"]:
        command, model, size, source, output = sys.argv[2:]
        return run_peer(command, model, int(size), Path(source), Path(output))
    from benchmarks.labelled import read_labelled

    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--train_file", required=True, help="a labelled table, whose texts are taken")
    add("--rows", type=int, default=50_000)
    add("--predict", nargs="*", default=[], help="exports of classifiers")
    add("--embed", nargs="*", default=[], help="exports, or names on the Hub")
    add("--tenfold", action="store_true", help="also run ours on ten times the rows")
    options = parser.parse_args()
    texts = read_labelled(options.train_file).texts[: options.rows]
    print(f"{common.machine()}; {len(texts):,} texts", end="\n\n")
    common.print_table(["", "model", "bertpre", "peer", "speed-up", "ten times the rows"], [])
    with tempfile.TemporaryDirectory() as scratch:
        source, larger = Path(scratch, "texts.jsonl"), Path(scratch, "more.jsonl")
        source.write_text(lines := "".join(json.dumps({"text": x}) + "\n" for x in texts))
        larger.write_text(10 * lines)
        for command in ("predict", "embed"):
            for model in getattr(options, command):
                common.print_row(
                    measure(command, model, source, larger if options.tenfold else None)
                )


if __name__ == "__main__":
    main()

"""Raw file to ready-to-train: speed beside datasets + tokenizers, and memory as the text grows."""

import argparse
import gzip
import sys
import tempfile
from pathlib import Path

import loky

from benchmarks import common
from scripts.demo_corpus import fetch_demo

# Tokenizing alone: it neither splits sentences nor drops duplicates, as bertpre does.
_PEER = """
import sys, datasets, tokenizers
text, spec, cache, processes = sys.argv[1:]
engine = tokenizers.Tokenizer.from_file(spec)
def encode(batch):
    found = engine.encode_batch_fast(batch["text"], add_special_tokens=False)
    return {"input_ids": [encoding.ids for encoding in found]}
data = datasets.Dataset.from_text(text, cache_dir=cache)
data.map(encode, batched=True, remove_columns=["text"], num_proc=int(processes) or None)
"""


def write_corpus(documents: list[str], megabytes: int, path: Path) -> None:
    """Repeats the documents. A line of its own keeps each copy from being a duplicate."""
    with path.open("wb") as file:
        number = 0
        while file.tell() < megabytes * 1e6:
            file.write(f"Number {number}.\n{documents[number % len(documents)]}\n\n".encode())
            number += 1


def measure_memory(text: Path, run: Path) -> list[float]:
    data = {"input_file": text, "output_dir": run, "preset": "tiny"}
    stages = [common.command(stage, **data) for stage in ("vocab", "prepare")]
    stages.append(common.command("train", output_dir=run, num_train_steps=40))
    return [common.peak_memory(stage) for stage in stages]


def measure_speed(text: Path, vocab: Path, scratch: Path, rounds: int) -> None:
    cores, size = loky.cpu_count(), text.stat().st_size
    seconds: dict[str, list[float]] = {}
    for index in range(rounds):
        run = scratch / f"ours{index}"
        flags = {"input_file": text, "output_dir": run, "vocab_file": vocab / "spiece.model"}
        commands = {"bertpre prepare": common.command("prepare", preset="tiny", **flags)}
        for name, processes in [("threads", 0), (f"num_proc={cores}", cores)]:
            paths = [
                text,
                vocab / "tokenizer.json",
                scratch / f"cache{index}{processes}",
                processes,
            ]
            commands[f"datasets + tokenizers, {name}"] = [
                sys.executable,
                "-c",
                _PEER,
                *map(str, paths),
            ]
        for name, argv in commands.items():
            seconds.setdefault(name, []).append(common.timed(argv))
    rows = [
        [name, common.with_spread([size / 1e6 / x for x in times], ".1f")]
        for name, times in seconds.items()
    ]
    common.print_table([f"{size / 1e6:.0f} MB, start-up included", "MB/s"], rows)
    stored = sum(path.stat().st_size for path in (scratch / "ours0" / "data").iterdir())
    print(f"\nThe store is {stored / size:.2f} times the text's size.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", help="UTF-8, a blank line between documents; or the demo")
    parser.add_argument("--megabytes", default="50,500")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.input_file:
        opener = gzip.open if options.input_file.endswith(".gz") else open
        with opener(options.input_file, "rt", encoding="utf-8") as file:
            documents = file.read().strip().split("\n\n")
    else:
        speeches = sorted(fetch_demo().glob("*.txt"))
        documents = [path.read_text("utf-8").strip().replace("\n\n", "\n") for path in speeches]
    print(common.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        scratch, rows = Path(name), list[list[str]]()
        for size in map(int, options.megabytes.split(",")):
            text, run = scratch / f"{size}.txt", scratch / f"run{size}"
            write_corpus(documents, size, text)
            rows.append([f"{size} MB", *(f"{peak:.0f} MB" for peak in measure_memory(text, run))])
            if len(rows) == 1:
                measure_speed(text, run / "vocab", scratch, options.rounds)
        common.print_table(["peak memory", "vocab", "prepare", "train"], rows)


if __name__ == "__main__":
    main()

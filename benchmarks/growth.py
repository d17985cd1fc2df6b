"""Time and memory of each command on a file of the usual size, and on one ten times as large.

The files are made of a corpus's sentences, with labels by rule. Training is cut to a few steps,
so what is left is the part that grows with the file: reading, the baseline, scoring and writing.
"""

import argparse
import itertools
import json
import resource
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common

Row = dict[str, Any]
_FEW_STEPS = {"num_train_steps": 10}


def _topic(word: str, topics: int) -> str:
    return f"topic_{zlib.crc32(word.encode()) % topics}"


def _one_label(words: list[str]) -> Row:
    return {"text": " ".join(words), "label": _topic(words[0], 7)}


def _many_labels(words: list[str]) -> Row:
    return {"text": " ".join(words), "labels": sorted({_topic(x, 1000) for x in words[:3]})}


def _tags(words: list[str]) -> Row:
    return {"tokens": words, "tags": ["B-NAME" if x.istitle() else "O" for x in words]}


def _question(words: list[str]) -> Row:
    context, answer = " ".join(words), max(words, key=len)
    answers = {"text": [answer], "answer_start": [context.index(answer)]}
    return {"question": f"What follows {words[0]}?", "context": context, "answers": answers}


def _pair(words: list[str]) -> Row:
    return {"anchor": " ".join(words[:6]), "positive": " ".join(words[3:])}


class Job(NamedTuple):
    rows: int  # the usual number
    row_of: Callable[[list[str]], Row]
    flags: tuple[str, ...] = ()


JOBS = {
    "7 classes": Job(20_000, _one_label, ("--self_training",)),
    "1,000 labels, several to a row": Job(20_000, _many_labels, ("--self_training",)),
    "tags": Job(5_000, _tags),
    "questions": Job(5_000, _question),
    "pairs": Job(5_000, _pair),
}


def sentences(path: Path) -> Iterator[list[str]]:
    with path.open(encoding="utf-8") as lines:
        found = (sentence.split() for line in lines for sentence in line.split(". "))
        yield from (words for words in found if 8 <= len(words) <= 40)


def write_rows(job: Job, count: int, corpus: Path, path: Path) -> Path:
    rows = list(map(job.row_of, itertools.islice(sentences(corpus), count)))
    if len(rows) < count:
        raise SystemExit(f"{corpus} has only {len(rows):,} sentences, and {count:,} are needed.")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def cost(argv: list[str]) -> str:
    """Processor time, which other work on the machine hardly changes, and peak memory."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    peak = common.peak_memory(argv)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return f"{seconds:.0f} s, {peak / 1e3:.2f} GB"


def task_commands(
    job: Job, times: int, options: argparse.Namespace, folder: Path
) -> dict[str, list[str]]:
    train = write_rows(job, times * job.rows, options.input_file, folder / "train.jsonl")
    test = write_rows(job, times * job.rows // 10, options.input_file, folder / "test.jsonl")
    run, used = folder / "run", {"model": folder / "run", "input_file": test}
    files = {"model": options.model, "train_file": train, "output_dir": run}
    loop = {"train_batch_size": 32, "max_minutes": 0.5, **_FEW_STEPS}
    return {
        "finetune": common.command("finetune", *job.flags, **files, **loop),
        "evaluate": common.command("evaluate", **used),
        "predict": common.command("predict", **used, output_file=folder / "out.jsonl"),
    }


def corpus_commands(times: int, options: argparse.Namespace, folder: Path) -> dict[str, list[str]]:
    text, run, corpus = folder / "text.txt", folder / "run", options.input_file.read_text("utf-8")
    text.write_text(corpus[: times * 5_000_000], "utf-8")
    (heldout := folder / "heldout.txt").write_text(corpus[: times * 200_000], "utf-8")
    cut = {"init_checkpoint": options.model, "num_hidden_layers": 1, **_FEW_STEPS}
    return {
        "inspect": common.command("inspect", input_file=text),
        "pretrain, distilling": common.command("pretrain", **cut, input_file=text, output_dir=run),
        "report": common.command("report", output_dir=run),
        "export, TFRecords": common.command("export", output_dir=run, format="tfrecord"),
        "evaluate": common.command("evaluate", model=options.model, input_file=heldout),
    }


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--input_file", type=Path, required=True, help="50 MB of English in UTF-8")
    add("--model", required=True, help="a pretrained run")
    add("--jobs", nargs="+", choices=["corpus", *JOBS], default=["corpus", *JOBS])
    options = parser.parse_args()
    print(common.machine(), end="\n\n")
    common.print_table(["file", "command", "usual", "ten times"], [])
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as usual, tempfile.TemporaryDirectory() as large:
            sizes = [
                task_commands(JOBS[name], times, options, Path(folder))
                if name in JOBS
                else corpus_commands(times, options, Path(folder))
                for times, folder in [(1, usual), (10, large)]
            ]
            for command in sizes[0]:
                common.print_row([name, command, *(cost(size[command]) for size in sizes)])


if __name__ == "__main__":
    main()

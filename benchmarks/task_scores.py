"""From raw text to a task's score, beside the baseline, with default flags but for the budgets.

Each run holds its own rows out of the training file, and the test file is read only at the end.
Finished runs stay in --work_dir, so the script can resume.
"""

import argparse
import json
import random
import statistics
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common
from bertpre.config import FinetuneConfig, ReadingConfig
from bertpre.config.resolve import Facts, resolve
from bertpre.pretrained.reading import open_model
from bertpre.tasks import read_training_file


class Row(NamedTuple):
    corpus: str  # under --data_dir's corpora/
    train: str  # and under its tasks/
    test: str
    pretrains_on_train: bool = False
    labels_corpus: bool = False
    labels: int = 0  # to keep of the training file, or 0 for all


_NSMC = ("nsmc_reviews.jsonl.xz", "nsmc/train.tsv", "nsmc/test.tsv")
_MEDLINE, _ENGLISH, _KOREAN = (
    "medline_abstracts.txt.gz",
    "enwiki_train.txt.gz",
    "kowiki_train.txt.gz",
)
ROWS = {
    "ynat": Row(_KOREAN, "ynat/train.csv", "ynat/val.csv", pretrains_on_train=True),
    "nsmc-1000": Row(*_NSMC, labels_corpus=True, labels=1000),
    "nsmc": Row(*_NSMC, labels_corpus=True),
    "ohsumed": Row(_MEDLINE, "ohsumed/train.tsv.gz", "ohsumed/test.tsv.gz", labels_corpus=True),
    "sst-2": Row(_ENGLISH, "sst-2/train.tsv", "sst-2/dev.tsv", pretrains_on_train=True),
    "ncbi_disease": Row(_MEDLINE, "ncbi_disease/train.tsv", "ncbi_disease/test.tsv"),
    "sts-b": Row(_ENGLISH, "sts-b/train.tsv", "sts-b/dev.tsv"),
    "korsts": Row(_KOREAN, "korsts/sts-train.tsv", "korsts/sts-dev.tsv"),
}


def training_file(row: Row, options: argparse.Namespace) -> Path:
    path = options.data_dir / "tasks" / row.train
    if not row.labels:
        return path
    header, *lines = path.read_text("utf-8").splitlines(keepends=True)
    sample = options.work_dir / f"{row.labels}_{path.name}"
    sample.write_text("".join([header, *random.Random(0).sample(lines, row.labels)]), "utf-8")
    return sample


def baseline(model: Path, train: Path, test: Path) -> tuple[str, str, float]:
    """Trained on all of the training file: its name, its metric's, and its score."""
    start = open_model(model)
    asked = resolve(FinetuneConfig(), Facts(start)).task
    task, data = read_training_file(train, ReadingConfig(), asked, start)
    heldout = task.read(test, ReadingConfig(), "input_file")
    metrics = task.metrics(task.baseline(data)(heldout), heldout.targets)
    return task.baseline_name, task.headline(False), metrics[task.headline(False)]


def measure(name: str, options: argparse.Namespace) -> list[str]:
    row, work = ROWS[name], options.work_dir
    corpus, train = options.data_dir / "corpora" / row.corpus, training_file(row, options)
    model = work / (name if row.pretrains_on_train else row.corpus.partition("_")[0])
    if not (model / "export").exists():
        text = f"{corpus},{train}" if row.pretrains_on_train else corpus
        flags: dict[str, Any] = {"preset": "auto", "max_minutes": options.pretraining_minutes}
        common.timed(common.command("pretrain", input_file=text, output_dir=model, **flags))
    test, found, stages = options.data_dir / "tasks" / row.test, [], []
    for seed in range(options.seeds):
        run = work / f"{name}_seed{seed}"
        flags = {"model": model, "train_file": train, "max_minutes": options.finetuning_minutes}
        flags |= {"unlabeled_file": corpus if row.labels_corpus else None, "random_seed": seed}
        common.timed(common.command("finetune", output_dir=run, **flags))
        scoring = common.command("evaluate", "--json", model=run, input_file=test)
        found.append(json.loads(subprocess.check_output(scoring)))
        results = json.loads((run / "results.json").read_text())
        stages.append(results.get("self_training", {}).get("exported", "first"))
    simple, metric, theirs = baseline(model, train, test)
    scores = [100 * x[metric] for x in found]
    return [
        name, f"{common.last_evaluation(model)['tokens'] / 1e6:.1f}M", metric,
        f"{statistics.mean(scores):.1f} ({min(scores):.1f}-{max(scores):.1f})", ", ".join(stages),
        f"{simple}: {100 * theirs:.1f}",
    ]  # fmt: skip


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--data_dir", type=Path, required=True, help="with the files that ROWS names")
    add("--work_dir", type=Path, required=True)
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--pretraining_minutes", type=float, default=10)
    add("--finetuning_minutes", type=float, default=10)
    add("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    print(common.machine(), end="\n\n")
    common.print_table(
        ["task", "tokens pretrained", "metric", "bertpre", "exported", "baseline"], []
    )
    for name in options.rows:
        common.print_row(measure(name, options))


if __name__ == "__main__":
    main()

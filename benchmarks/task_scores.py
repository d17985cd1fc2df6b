"""From raw text to a task's score, beside the baseline, with default flags but for the budgets.

Each run holds its own rows out of the training file, and the test file is read only at the end.
Finished runs stay in --work_dir, so the script can resume.
"""

import argparse
import gzip
import json
import random
import statistics
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common
from benchmarks.labelled import open_table
from bertpre.config import FinetuneConfig
from bertpre.config.resolve import with_length
from bertpre.pretrained import open_model
from bertpre.tasks import guess_task, make_task, task_class


class Start(NamedTuple):
    """What `pretrain` is given. With no corpus, `flags` only names a published model."""

    corpus: tuple[str, ...]  # under --data_dir
    flags: dict[str, Any]


class Row(NamedTuple):
    start: str
    train: str  # under --data_dir's tasks/
    test: str = ""  # by default, the last fifth of the training file's documents
    labels_corpus: bool = False
    labels: int = 0  # to keep of the training file, or 0 for all
    task: str | None = None
    minutes: float = 10  # of fine-tuning, without --finetuning_minutes


_AUTO = {"preset": "auto"}
_MINILM = {"init_checkpoint": "sentence-transformers/all-MiniLM-L6-v2"}
_KOREAN = ("corpora/kowiki_train.txt.gz", "tasks/ynat/train.csv")
_ENGLISH = ("corpora/enwiki_train.txt.gz", "tasks/sst-2/train.tsv")
STARTS = {
    "korean": Start(_KOREAN, _AUTO),
    "english": Start(_ENGLISH, _AUTO),
    "reviews": Start(("corpora/nsmc_reviews.jsonl.xz",), _AUTO),
    "medline": Start(("corpora/medline_abstracts.txt.gz",), _AUTO),
    "dna": Start(("tasks/promoters/train.csv.gz",), _AUTO),
    "minilm": Start((), _MINILM),
}
_YNAT, _SST = ("ynat/train.csv", "ynat/val.csv"), ("sst-2/train.tsv", "sst-2/dev.tsv")
_NSMC = ("reviews", "nsmc/train.tsv", "nsmc/test.tsv")
_FEW = ("ohsumed_300/train.csv.gz", "ohsumed_300/test.csv.gz")
ROWS = {
    "ynat": Row("korean", *_YNAT),
    "nsmc-1000": Row(*_NSMC, labels_corpus=True, labels=1000),
    "nsmc": Row(*_NSMC, labels_corpus=True),
    "ohsumed": Row("medline", "ohsumed/train.tsv.gz", "ohsumed/test.tsv.gz", labels_corpus=True),
    "ohsumed_300": Row("medline", *_FEW, labels_corpus=True, minutes=5),
    "ohsumed_300-minilm": Row("minilm", *_FEW, minutes=5),
    "promoters": Row("dna", "promoters/train.csv.gz", "promoters/test.csv.gz"),
    "sst-2": Row("english", *_SST),
    "ncbi_disease": Row("medline", "ncbi_disease/train.tsv", "ncbi_disease/test.tsv"),
    "sts-b": Row("english", "sts-b/train.tsv", "sts-b/dev.tsv", task="embedding"),
    "korsts": Row("korean", "korsts/sts-train.tsv", "korsts/sts-dev.tsv", task="embedding"),
    "klue_ner": Row("korean", "klue_ner/klue-ner-v1.1_dev.tsv.gz"),
    "korquad": Row("korean", "qa/KorQuAD_v1.0_dev.json.gz"),
}


def _split(path: Path, folder: Path) -> list[Path]:
    """SQuAD's JSON by article, and CoNLL by sentence, since it names no documents."""
    text = gzip.decompress(path.read_bytes()).decode()
    documents = json.loads(text)["data"] if ".json" in path.suffixes else text.split("\n\n")
    cut, paths = len(documents) * 4 // 5, [folder / f"{x}_{path.stem}" for x in ("train", "test")]
    for part, some in zip(paths, (documents[:cut], documents[cut:]), strict=True):
        content = json.dumps({"data": some}) if ".json" in path.suffixes else "\n\n".join(some)
        part.write_text(content + "\n", "utf-8")
    return paths


def files_of(row: Row, options: argparse.Namespace) -> list[Path]:
    """To train on, and to test on."""
    train, test = (options.data_dir / "tasks" / name for name in (row.train, row.test))
    if not row.test:
        return _split(train, options.work_dir)
    if row.labels:
        header, *lines = train.read_text("utf-8").splitlines(keepends=True)
        train = options.work_dir / f"{row.labels}_{train.name}"
        train.write_text("".join([header, *random.Random(0).sample(lines, row.labels)]), "utf-8")
    return [train, test]


def pretrained(name: str, options: argparse.Namespace) -> str:
    start, run = STARTS[name], options.work_dir / name
    if not start.corpus:
        return start.flags["init_checkpoint"]
    if not (run / "export").exists():
        text = ",".join(str(options.data_dir / path) for path in start.corpus)
        flags = start.flags | {"max_minutes": options.pretraining_minutes}
        common.timed(common.command("pretrain", input_file=text, output_dir=run, **flags))
    return str(run)


def baselines(
    model: str, train: Path, test: Path, task_name: str | None
) -> tuple[str, dict[str, float]]:
    """The metric, and the scores of the simple models, on all rows."""
    start, table = open_model(model), open_table(train)
    asked = with_length(FinetuneConfig(), start, resumes=False).finetuning
    task_name = task_name or guess_task(table)
    spec, data = task_class(task_name).from_table(table, task_name, asked, start)
    task = make_task(spec)
    task.choose_score(heldout := task.read(open_table(test)))
    metric, found = task.headline, task.baselines(data)(heldout)
    return metric, {name: task.metrics(x, heldout.targets)[metric] for name, x in found.items()}


def tested(run: Path, test: Path, **flags: Any) -> dict[str, Any]:
    if not (run / "export").exists():
        common.timed(common.command("finetune", output_dir=run, **flags))
    scoring = common.command("evaluate", "--json", model=run, input_file=test)
    return json.loads(subprocess.check_output(scoring))


def measure(name: str, options: argparse.Namespace) -> list[str]:
    row, found, stages = ROWS[name], [], []
    model, (train, test) = pretrained(row.start, options), files_of(row, options)
    corpus = options.data_dir / STARTS[row.start].corpus[0] if row.labels_corpus else None
    flags = {"model": model, "train_file": train, "task": row.task}
    flags["max_minutes"] = options.finetuning_minutes or row.minutes
    for seed in range(options.seeds):
        run = options.work_dir / f"{name}_seed{seed}"
        found.append(tested(run, test, **flags, unlabeled_file=corpus, random_seed=seed))
        results = json.loads((run / "results.json").read_text())
        stages.append(results["exported"])
    (metric, theirs), frozen = baselines(model, train, test, row.task), ""
    if "frozen" in results:
        run = options.work_dir / f"{name}_frozen"
        of_probe = tested(run, test, **flags, freeze_encoder=True, baseline=False)
        frozen = f"{100 * of_probe[metric]:.1f}"
    scores = [100 * x[metric] for x in found]
    tokens = common.last_evaluation(Path(model))["tokens"] if STARTS[row.start].corpus else 0
    return [
        name, f"{tokens / 1e6:.1f}M", metric,
        f"{statistics.mean(scores):.1f} ({min(scores):.1f}-{max(scores):.1f})", ", ".join(stages),
        frozen,
        ", ".join(f"{simple}: {100 * score:.1f}" for simple, score in theirs.items()),
    ]  # fmt: skip


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--data_dir", type=Path, required=True, help="with the files that ROWS names")
    add("--work_dir", type=Path, required=True)
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--pretraining_minutes", type=float, default=10)
    add("--finetuning_minutes", type=float, help="by default, the row's own")
    add("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    print(common.machine(), end="\n\n")
    columns = ["task", "tokens pretrained", "metric", "bertpre", "exported", "frozen", "baseline"]
    common.print_table(columns, [])
    for name in options.rows:
        common.print_row(measure(name, options))


if __name__ == "__main__":
    main()

"""What pretraining is worth on a labelled task, beside no pretraining and TF-IDF.

Each BERT row tries the learning rates with one seed, and then runs the best with every seed. The
score is that of the last step. Finished runs stay in --work_dir, so the script can carry on.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from benchmarks import common
from benchmarks.labelled import read_labelled, task_parser

_TFIDF_FEATURES = {"character 1-3-grams": ("char_wb", (1, 3)), "word 1-2-grams": ("word", (1, 2))}
_SEEDS = (1, 2, 3)


def pretraining_flags(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    timed = {"input_file": options.input_file, "max_minutes": options.minutes}
    untrained = {"num_train_steps": 1, "learning_rate": 1e-30}  # too small to change a weight
    return {
        "none": timed | {"recipe": "classic"} | untrained,
        "classic": timed | {"recipe": "classic"},
        "defaults": timed,
        "task_text": {
            "init_checkpoint": options.work_dir / "defaults",
            "input_file": options.train_file,
            "objective": "mlm",
            "masked_lm_prob": 0.3,
            "learning_rate": 2e-3,
            "num_train_epochs": 5,
        },
    }


def pretrain(run: Path, flags: dict[str, Any]) -> None:
    if not (run / "export").exists():
        common.timed(common.command("pretrain", output_dir=run, **flags))


def accuracies(
    options: argparse.Namespace, trials: list[tuple[str, float, int]]
) -> dict[tuple[str, float, int], float]:
    """For each (row, rate, seed)."""
    runs = {trial: options.work_dir / "{}_{:g}_{}".format(*trial) for trial in trials}
    commands = [
        common.command(
            "finetune", model=options.work_dir / row / "export", output_dir=run,
            train_file=options.train_file, eval_file=options.eval_file,
            learning_rate=rate, random_seed=seed, num_train_epochs=options.epochs,
            eval_steps=10**9,
        )
        for (row, rate, seed), run in runs.items()
        if not (run / "results.json").exists()
    ]  # fmt: skip
    common.one_on_each_core(lambda pin, argv: common.timed([*pin, *argv]), commands)
    return {
        trial: 100 * json.loads((run / "results.json").read_text())["accuracy"]
        for trial, run in runs.items()
    }


def tfidf(options: argparse.Namespace) -> tuple[float, str]:
    """The best accuracy of a linear SVM over a few features and penalties, and which it was."""
    train, heldout = read_labelled(options.train_file), read_labelled(options.eval_file)
    scores = []
    for name, (analyzer, sizes) in _TFIDF_FEATURES.items():
        for penalty in (0.1, 0.3, 1.0):
            features = TfidfVectorizer(analyzer=analyzer, ngram_range=sizes, sublinear_tf=True)
            model = make_pipeline(features, LinearSVC(C=penalty, random_state=0))
            accuracy = model.fit(train.texts, train.labels).score(heldout.texts, heldout.labels)
            scores.append((100 * accuracy, f"{name}, C {penalty:g}"))
    return max(scores)


def main() -> None:
    parser = task_parser(__doc__)
    parser.add_argument("--input_file", required=True, help="the text to pretrain on")
    parser.add_argument("--work_dir", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--epochs", type=float, default=3, help="of fine-tuning")
    parser.add_argument("--rows", default="none,classic,defaults,task_text")
    parser.add_argument("--rates", default="3e-4,6e-4,1.2e-3")
    options = parser.parse_args()
    rows, rates = options.rows.split(","), [float(x) for x in options.rates.split(",")]
    for row in rows:
        pretrain(options.work_dir / row, pretraining_flags(options)[row])

    tried = accuracies(options, [(row, rate, _SEEDS[0]) for row in rows for rate in rates])
    best = {row: max(rates, key=lambda rate: tried[row, rate, _SEEDS[0]]) for row in rows}
    seeded = accuracies(options, [(row, best[row], seed) for row in rows for seed in _SEEDS])
    table = []
    for row in rows:
        last = common.last_evaluation(options.work_dir / row)
        scores = [seeded[row, best[row], seed] for seed in _SEEDS]
        table.append([
            row, f"{last['tokens'] / 1e6:.1f}M", f"{last['mlm_loss']:.2f}",
            f"{statistics.mean(scores):.1f} ({min(scores):.1f}-{max(scores):.1f})",
            f"{best[row]:g}",
            ", ".join(f"{rate:g}: {tried[row, rate, _SEEDS[0]]:.1f}" for rate in rates),
        ])  # fmt: skip
    accuracy, settings = tfidf(options)
    print(common.machine(), end="\n\n")
    common.print_table(
        ["pretraining", "tokens", "MLM loss", "accuracy", "rate", "first seed, by rate"],
        [*table, ["TF-IDF", "", "", f"{accuracy:.1f}", settings, ""]],
    )


if __name__ == "__main__":
    main()

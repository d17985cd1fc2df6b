"""Whether the fast recipe holds in a longer run, a deeper model and a wider one.

Small models and batches stand in for each direction. Finished runs stay in --work_dir.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from bertpre.report.history import read_history
from bertpre.run import Run

Flags = dict[str, Any]
_BESIDE_CLASSIC: dict[str, Flags] = {
    "length": {"num_train_steps": 30_000, "log_steps": 200},
    "depth": {"num_train_steps": 3000, "log_steps": 100, "num_hidden_layers": 12},
}


def trained(options: argparse.Namespace, name: str, flags: Flags) -> Run:
    if not (run := options.work_dir / name).exists():
        shutil.copytree(options.work_dir / "prepared", run)
    common.timed(common.command("train", output_dir=run, max_eval_sequences=512, **flags))
    return Run(run)


def largest_rise(run: Run) -> float:
    """Of a training record's loss, over the median of the five before it."""
    losses = [record["mlm_loss"] for record in read_history(run).train]
    return max(loss - np.median(losses[max(0, i - 4) : i + 1]) for i, loss in enumerate(losses[1:]))


def beside_classic(options: argparse.Namespace, direction: str) -> None:
    common.print_table([direction, "MLM loss", "NSP accuracy", "largest rise", "skipped steps"], [])
    for recipe in ("fast", "classic"):
        flags = _BESIDE_CLASSIC[direction] | {"train_batch_size": options.batch_size}
        run = trained(options, f"{direction}-{recipe}", flags | {"recipe": recipe})
        last, skipped = common.last_evaluation(run.path), run.checkpoint("last").state.skipped_steps
        figures = f"{last['mlm_loss']:.3f}", f"{last['nsp_accuracy']:.1%}"
        common.print_row([recipe, *figures, f"{largest_rise(run):.2f}", skipped])


def by_width(options: argparse.Namespace) -> None:
    common.print_table(["hidden size", "default learning rate", "half", "default", "double"], [])
    for hidden in (128, 256, 512):
        flags: Flags = {"hidden_size": hidden, "num_attention_heads": hidden // 64}
        flags |= {"intermediate_size": 4 * hidden, "train_batch_size": 16}
        flags |= {"num_train_steps": options.width_steps, "preset": "tiny"}
        rate = common.resolved(flags).config.optimization.learning_rate
        runs = [
            trained(options, f"width-{hidden}-{x:g}", flags | {"learning_rate": x})
            for x in (rate / 2, rate, 2 * rate)
        ]
        losses = (f"{common.last_evaluation(run.path)['mlm_loss']:.3f}" for run in runs)
        common.print_row([hidden, rate, *losses])


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--input_file", required=True)
    add("--eval_file")
    add("--work_dir", type=Path, required=True)
    directions = ["width", *_BESIDE_CLASSIC]
    add("--directions", nargs="+", choices=directions, default=directions)
    add("--batch_size", type=int, default=2, help="for length and depth")
    add("--width_steps", type=int, default=200)
    options = parser.parse_args()
    text = {"input_file": options.input_file, "eval_file": options.eval_file, "preset": "tiny"}
    common.timed(common.command("prepare", output_dir=options.work_dir / "prepared", **text))
    for direction in options.directions:
        by_width(options) if direction == "width" else beside_classic(options, direction)


if __name__ == "__main__":
    main()

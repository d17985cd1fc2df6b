"""Accuracy on long texts, read whole and in windows of 128, from one ModernBERT for both.

It is pretrained on the training file's texts at 128, and goes on at 2,048. Finished runs stay in
--work_dir, so the script can resume.
"""

import argparse
import json
import subprocess
from pathlib import Path

from benchmarks import common

_READINGS = {"whole": [], "windows of 128": ["--max_seq_length=128", "--windows"]}


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--train_file", required=True)
    add("--test_file", required=True)
    add("--work_dir", type=Path, required=True)
    add("--label_column")
    add("--steps", nargs=2, type=int, default=[600, 100], help="of pretraining, at each length")
    add("--epochs", type=float, default=2, help="of fine-tuning")
    options = parser.parse_args()
    short, long = (options.work_dir / str(length) for length in (128, 2048))
    text = {"input_file": options.train_file, "text_column": "text"}
    for run, steps, flags in [
        (short, options.steps[0], {"architecture": "modernbert", "preset": "tiny"}),
        (long, options.steps[1], {"init_checkpoint": short, "max_seq_length": 2048}),
    ]:
        common.timed(
            common.command("pretrain", output_dir=run, num_train_steps=steps, **text, **flags)
        )
    common.print_table(["reading", "accuracy", "seconds of training"], [])
    for name, reading in _READINGS.items():
        run = options.work_dir / name.split()[0]
        argv = common.command(
            "finetune", "--noself_training", "--nobaseline", *reading, model=long, output_dir=run,
            train_file=options.train_file, text_column="text", label_column=options.label_column,
            num_train_epochs=options.epochs,
        )  # fmt: skip
        common.timed(argv)
        scoring = common.command("evaluate", "--json", model=run, input_file=options.test_file)
        accuracy = json.loads(subprocess.check_output(scoring))["accuracy"]
        common.print_row([name, f"{accuracy:.1%}", f"{common.last_evaluation(run)['seconds']:.0f}"])


if __name__ == "__main__":
    main()

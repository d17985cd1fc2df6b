"""`--preset=auto` beside fixed presets at the same minutes, by bits per character and a task.

Losses over different vocabularies cannot be compared, so each is spread over the held-out text's
characters. The task is scored on rows held out of its training file.
Finished runs stay in --work_dir, so the script can resume.
"""

import argparse
import json
import math
import subprocess
from pathlib import Path

from benchmarks import common
from bertpre.pretrained import open_model


def pretrained(minutes: float, preset: str, options: argparse.Namespace) -> Path:
    run = options.work_dir / f"{preset}_{minutes:g}"
    if not (run / "export").exists():
        text = {"input_file": options.input_file, "eval_file": options.eval_file}
        flags = {"preset": preset, "max_minutes": minutes, "output_dir": run}
        common.timed(common.command("pretrain", **text, **flags))
    return run


def scores(pin: common.Pin, run: Path, options: argparse.Namespace) -> list[str]:
    evaluating = common.command("evaluate", "--json", model=run, input_file=options.eval_file)
    heldout = json.loads(subprocess.check_output([*pin, *evaluating], stderr=subprocess.DEVNULL))
    characters = sum(len(x.strip()) for x in options.eval_file.read_text("utf-8").splitlines())
    model = open_model(run).architecture
    row = [
        run.name, f"{model.num_hidden_layers} x {model.hidden_size}", f"{model.vocab_size:,}",
        f"{common.last_evaluation(run)['tokens'] / 1e6:.1f}M",
        f"{heldout['mlm_loss'] * heldout['tokens'] / characters / math.log(2):.3f}",
    ]  # fmt: skip
    if not options.train_file:
        return row
    tuned = run.with_name(f"{run.name}_tuned")
    flags = {"model": run, "train_file": options.train_file, "output_dir": tuned}
    common.timed([*pin, *common.command("finetune", "--noself_training", "--nobaseline", **flags)])
    return [*row, f"{common.last_evaluation(tuned)['accuracy']:.1%}"]


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--input_file", required=True)
    add("--eval_file", type=Path, required=True, help="plain text in UTF-8")
    add("--train_file", help="a table of texts and their classes")
    add("--work_dir", type=Path, required=True)
    add("--minutes", nargs="+", type=float, default=[2, 20])
    add("--presets", nargs="+", default=["auto", "tiny", "mini"])
    options = parser.parse_args()
    runs = [pretrained(x, preset, options) for x in options.minutes for preset in options.presets]
    header = ["run", "layers x hidden size", "vocabulary", "tokens", "bits per character"]
    print(common.machine(), end="\n\n")
    common.print_table(
        [*header, "accuracy"] if options.train_file else header,
        common.one_on_each_core(lambda pin, run: scores(pin, run, options), runs),
    )


if __name__ == "__main__":
    main()

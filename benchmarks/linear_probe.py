"""What the bag-of-words loss gives a linear probe on the mean hidden state.

Runs with the same minutes go side by side, on one core each. Finished runs stay in --work_dir.
"""

import argparse
from pathlib import Path

from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bertpre
from benchmarks import common
from benchmarks.labelled import read_labelled
from bertpre.config.recipes import BOW_LOSS_WEIGHT


def main() -> None:
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--input_file", required=True)
    add("--train_file", required=True)
    add("--test_file", required=True)
    add("--work_dir", type=Path, required=True)
    add("--minutes", type=float, default=10)
    add("--weights", nargs="+", type=float, default=[BOW_LOSS_WEIGHT, 0.0])
    options = parser.parse_args()

    def pretrain(pin: common.Pin, weight: float) -> float:
        flags = {"input_file": options.input_file, "output_dir": options.work_dir / str(weight)}
        flags |= {"max_minutes": options.minutes, "bow_loss_weight": weight}
        flags |= {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 16384, "preset": "auto"}
        return common.timed([*pin, *common.command("pretrain", **flags)])

    waits = common.one_on_each_core(pretrain, options.weights)
    train, test = map(read_labelled, (options.train_file, options.test_file))
    common.print_table(["weight", "wall time", "tokens", "MLM loss", "accuracy"], [])
    for weight, seconds in zip(options.weights, waits, strict=True):
        model, last = (
            bertpre.load(run := options.work_dir / str(weight)),
            common.last_evaluation(run),
        )
        fitted, scored = ((model.embed(x.texts), x.labels) for x in (train, test))
        probe = make_pipeline(StandardScaler(), LogisticRegressionCV(Cs=[0.003, 0.015, 0.07], cv=3))
        figures = f"{last['tokens'] / 1e6:.1f}M", f"{last['mlm_loss']:.3f}"
        accuracy = probe.fit(*fitted).score(*scored)
        common.print_row([weight, f"{seconds:.0f} s", *figures, f"{accuracy:.1%}"])


if __name__ == "__main__":
    main()

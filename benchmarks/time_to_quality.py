"""Held-out loss against wall time and tokens, beside stock transformers on the same text.

Each of our points is a whole `bertpre pretrain` process of its own, from raw text to the export,
with default settings. Stock is timed while it trains alone. One function judges both.
"""

import argparse
import json
import tempfile
import threading
from pathlib import Path
from typing import Any

import transformers
from matplotlib.figure import Figure

from benchmarks import common, peers
from benchmarks.stock_run import train_stock
from bertpre.config import Config
from bertpre.config.resolve import Facts, resolve
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.vocab.files import read_tokenizer

_STOCK_RATES = (5e-4, 1e-3, 2e-3)


class Arena:
    """One text and one vocabulary, for every contender."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._scratch = scratch
        self._loading = threading.Lock()  # from_pretrained changes global state
        self._text = {"input_file": options.input_file, "eval_file": options.eval_file}
        run = scratch / "prepared"
        flags = {"output_dir": run, "vocab_file": options.vocab_file, **self._text}
        common.timed(common.command("prepare", **flags))
        self._text["vocab_file"] = run / "vocab" / "spiece.model"
        self.store, self.tokenizer = open_store(run / "data"), read_tokenizer(run / "vocab")
        self.config = resolve(Config(), Facts())
        batches = Batches(self.store.train, self.tokenizer, self.config.examples, seed=0)
        self._tokens_in_epoch = 128 * batches.epochs.rows_in_epoch

    def ours(self, tokens: float, *flags: str) -> dict[str, float]:
        run = Path(tempfile.mkdtemp(dir=self._scratch))
        budget = {"num_train_epochs": tokens / self._tokens_in_epoch, "output_dir": run}
        seconds = common.timed(common.command("pretrain", *flags, **self._text, **budget))
        with self._loading:
            model = transformers.BertForPreTraining.from_pretrained(run / "export").to(peers.DEVICE)
        last = common.last_evaluation(run)
        scores = peers.judge(model, self.store.heldout, self.tokenizer, 128)
        figures = {"tokens": last["tokens"], "training_seconds": last["seconds"]}
        return {"seconds": seconds, "frequency_loss": last["frequency_loss"], **figures, **scores}

    def stock(self, minutes: float) -> dict[str, list[dict[str, float]]]:
        """Short runs choose the learning rate for the long one."""
        arguments = (self.config, self.store, self.tokenizer)
        probes = [
            x for rate in _STOCK_RATES for x in train_stock(*arguments, rate, minutes / 15, 1)
        ]
        best = min(probes, key=lambda probe: probe["mlm_loss"])["learning_rate"]
        return {"probes": probes, "curve": list(train_stock(*arguments, best, minutes, 10))}


def plot(ours: list[dict[str, float]], stock: list[dict[str, float]], path: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    labels = {"seconds": "wall time, seconds", "tokens": "tokens trained on"}
    for axes, (name, label) in zip(panels, labels.items(), strict=True):
        for who, points, style in [("bertpre", ours, "o-"), ("stock transformers", stock, "s-")]:
            axes.plot(
                [x[name] for x in points], [x["mlm_loss"] for x in points], style, ms=4, label=who
            )
        axes.axhline(ours[0]["frequency_loss"], color="grey", ls=":", label="unigram baseline")
        axes.set(xscale="log", xlabel=label)
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("held-out MLM loss")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def row(name: str, point: dict[str, Any]) -> list[str]:
    figures = [f"{point['tokens'] / 1e6:.2f}M", f"{point['seconds']:,.0f} s"]
    training = f"{point.get('training_seconds', point['seconds']):,.0f} s"
    return [name, *figures, training, f"{point['mlm_loss']:.2f}", f"{point['nsp_accuracy']:.1%}"]


HEADER = ["", "tokens", "wall time", "training alone", "MLM loss", "NSP accuracy"]


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--input_file", required=True)
    parser.add_argument("--eval_file")
    parser.add_argument("--vocab_file", help="by default, one of 8,192 vocab_size is trained")
    return parser


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--tokens", default="2e5,3e5,2e6,1e7", help="our budgets")
    parser.add_argument("--stock_minutes", type=float, default=30)
    parser.add_argument("--stock_file", type=Path, help="keeps stock's run, to use it again")
    parser.add_argument("--plot", default="time_to_quality.png")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arena = Arena(options, Path(scratch))
        ours = [arena.ours(float(tokens)) for tokens in options.tokens.split(",")]
        stock_file = options.stock_file or Path(scratch, "stock.json")
        if not stock_file.exists():
            stock_file.write_text(json.dumps(arena.stock(options.stock_minutes)))
        stock = json.loads(stock_file.read_text())
    final = stock["curve"][-1]
    peer_rows = [row(f"stock, rate {x['learning_rate']:g}", x) for x in [*stock["probes"], final]]
    print(common.machine(), end="\n\n")
    common.print_table(HEADER, [*(row("bertpre", point) for point in ours), *peer_rows])
    print()
    for point in ours:
        reached = next((x for x in stock["curve"] if x["mlm_loss"] <= point["mlm_loss"]), None)
        seconds = (reached or final)["seconds"]
        print(
            f"To reach {point['mlm_loss']:.2f}, stock takes {'' if reached else 'more than '}"
            f"{seconds:,.0f} s: {seconds / point['seconds']:.0f} times as long."
        )
    plot(ours, stock["curve"], options.plot)


if __name__ == "__main__":
    main()

"""Held-out loss against wall time and tokens, beside ModernBERT and stock BERT on the same text.

Each of our points is a whole `bertpre pretrain` process of its own, from raw text to the export,
with default settings. A peer is timed while it trains alone. One function judges them all.
Finished runs stay in --results_file, so the script can resume.
"""

import argparse
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks import common, peers
from benchmarks.peer_runs import Trial, judge, train_peer
from bertpre.cli.process import keep_freed_memory
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.vocab.files import read_tokenizer

_NAMES = {
    "our bert": "bertpre's BERT",
    "our modernbert": "bertpre's ModernBERT",
    "modernbert": "transformers' ModernBERT",
    "muon": "transformers' ModernBERT with Muon",
    "stock": "transformers' BERT",
}
Point = dict[str, Any]


class Arena:
    """One text and one vocabulary, for every contender."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._scratch = scratch
        self._loading = threading.Lock()  # from_pretrained changes global state
        self._text = {"input_file": options.input_file, "eval_file": options.eval_file}
        self._text["preset"] = options.preset
        run = scratch / "prepared"
        flags = {"output_dir": run, "vocab_file": options.vocab_file, **self._text}
        common.timed(common.command("prepare", **flags))
        self._text["vocab_file"] = run / "vocab" / "spiece.model"
        self.store, self.tokenizer = open_store(run / "data"), read_tokenizer(run / "vocab")
        self.resolved = common.resolved(
            {"preset": options.preset, "vocab_size": len(self.tokenizer)}
        )
        batches = Batches(self.store.train, self.tokenizer, self.resolved.config.examples, seed=0)
        self._tokens_in_epoch = 128 * batches.epochs.rows_in_epoch

    def ours(self, tokens: float, *flags: str, pin: Sequence[str] = ()) -> dict[str, float]:
        run = Path(tempfile.mkdtemp(dir=self._scratch))
        budget = {"num_train_epochs": tokens / self._tokens_in_epoch, "output_dir": run}
        argv = [*pin, *common.command("pretrain", *flags, **self._text, **budget)]
        seconds = common.timed(argv, env=os.environ | {"TF_XLA_FLAGS": ""})  # it compiles afresh
        with self._loading:
            kind = getattr(
                transformers,
                transformers.AutoConfig.from_pretrained(run / "export").architectures[0],
            )
            model = kind.from_pretrained(run / "export").to(peers.DEVICE)
        last = common.last_evaluation(run)
        scores = judge(model, self.store.heldout, self.tokenizer, 128)
        figures = {"tokens": last["tokens"], "training_seconds": last["seconds"]}
        return {"seconds": seconds, "frequency_loss": last["frequency_loss"], **figures, **scores}


def plot(curves: dict[str, list[Point]], path: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    labels = {"seconds": "wall time, seconds", "tokens": "tokens trained on"}
    baseline = next(iter(curves.values()))[0]["frequency_loss"]
    for axes, (name, label) in zip(panels, labels.items(), strict=True):
        for who, points in curves.items():
            losses = [x["mlm_loss"] for x in points]
            axes.plot([x[name] for x in points], losses, "o-", ms=4, label=_NAMES[who])
        axes.axhline(baseline, color="grey", ls=":", label="unigram baseline")
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set(
            major_formatter=ticker.EngFormatter(sep=""), minor_formatter=ticker.NullFormatter()
        )
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("held-out MLM loss")
    panels[0].legend(frameon=False, loc="upper right", bbox_to_anchor=(1, 0.93))
    figure.savefig(path, dpi=110)


def row(point: Point) -> list[str]:
    name = _NAMES[point["peer"]]
    if "learning_rate" in point:
        name += ", {learning_rate:g}, batch {batch_size}, {precision}".format(**point)
    return [
        name, f"{point['tokens'] / 1e6:.2f}M", f"{point['seconds']:,.0f} s",
        f"{point.get('training_seconds', point['seconds']):,.0f} s", f"{point['mlm_loss']:.2f}",
        "" if "ModernBERT" in name else f"{point['nsp_accuracy']:.1%}",
    ]  # fmt: skip


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--input_file", required=True)
    parser.add_argument("--eval_file")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--vocab_file", help="by default, one of the preset's size is trained")
    return parser


def parse_options() -> argparse.Namespace:
    add = (parser := corpus_parser(__doc__)).add_argument
    add("--tokens", nargs="*", type=float, default=[1e6, 4e6, 1e7], help="our BERT's budgets")
    add("--our_modernbert_tokens", nargs="*", type=float, default=[1e6, 3e6], help="likewise")
    add("--modernbert_tokens", type=float, default=1e7, help="0 leaves it out")
    add("--modernbert_trials", nargs="*", default=["2e-3,32", "4e-3,32", "2e-3,16", "4e-3,16"])
    add("--muon_trials", nargs="*", default=["4e-3,16"], help="the same peer, given Muon")
    add("--precision", default="float32", help="ModernBERT's; `make bench` shows the faster")
    add("--stock_minutes", type=float, default=30, help="0 leaves it out")
    add("--stock_trials", nargs="+", default=["1e-3,32"], help="each LEARNING_RATE,BATCH_SIZE")
    add("--results_file", type=Path, default=Path("time_to_quality.json"))
    add("--plot", default="time_to_quality.png")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    keep_freed_memory()
    path = options.results_file
    results: dict[str, list[Point]] = json.loads(path.read_text()) if path.exists() else {}
    modern = {"tokens": options.modernbert_tokens, "precision": options.precision}
    budgets = {"modernbert": modern, "muon": modern, "stock": {"minutes": options.stock_minutes}}
    trials = [
        Trial(peer, float(rate), int(size), **budget)
        for peer, budget in budgets.items()
        for rate, size in (x.split(",") for x in getattr(options, f"{peer}_trials"))
        if all(budget.values())
    ]
    ours = [("bert", x) for x in options.tokens]
    ours += [("modernbert", x) for x in options.our_modernbert_tokens]
    with tempfile.TemporaryDirectory() as scratch:
        arena = Arena(options, Path(scratch))
        for run in [*ours, *trials]:
            if str(run) not in results:
                results[str(run)] = (
                    train_peer(run, arena.resolved, arena.store, arena.tokenizer, points=5)
                    if isinstance(run, Trial)
                    else [
                        arena.ours(run[1], f"--architecture={run[0]}") | {"peer": f"our {run[0]}"}
                    ]
                )
                path.write_text(json.dumps(results))
    curves: dict[str, list[Point]] = {}
    for run in ours:
        curves.setdefault(f"our {run[0]}", []).extend(results[str(run)])
    own = list(curves)
    for trial in sorted(trials, key=lambda x: results[str(x)][-1]["mlm_loss"]):
        curves.setdefault(trial.peer, results[str(trial)])
    print(common.machine(), end="\n\n")
    common.print_table(
        ["", "tokens", "wall time", "training alone", "MLM loss", "NSP accuracy"],
        map(row, (results[str(run)][-1] for run in [*ours, *trials])),
    )
    for name, (peer, (*_, final)) in itertools.product(own, list(curves.items())[len(own) :]):
        passed = [x["seconds"] for x in curves[name] if x["mlm_loss"] <= final["mlm_loss"]]
        ratio = f"{final['seconds'] / min(passed):.1f} times sooner" if passed else "in no run"
        print(f"\n{_NAMES[name]} passes the {final['mlm_loss']:.2f} of {_NAMES[peer]} {ratio}.")
    if ours:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()

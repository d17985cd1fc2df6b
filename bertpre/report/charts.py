"""The charts of a page: which curves they show, and their drawing as SVG."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertpre.report.history import History
from bertpre.run.metrics import Record

_COLOURS = ("#0b62c4", "#d9651a", "#0e8a62", "#b0448f", "#6b5bd2", "#8a6d00", "#c22f2f", "#178fa3")
_TRAINING_COLOUR, _BASELINE_COLOUR = "#9dbbdd", "#6b7280"
_MOST_POINTS = 300
_NAMES = {
    "mlm_loss": "Masked-LM loss",
    "mlm_accuracy": "Masked-LM accuracy",
    "nsp_loss": "NSP loss",
    "nsp_accuracy": "NSP accuracy",
    "distillation_loss": "Distillation loss",
    "teacher_cosine": "Cosine to the full model",
    "probe_score": "The probe's score",
    "by_source": "Held-out loss of each source",
    "loss": "Loss",
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "entity_f1": "Entity F1",
    "f1": "F1",
    "ndcg_at_10": "nDCG@10",
    "spearman": "Spearman correlation",
    "pearson": "Pearson correlation",
    "learning_rate": "Learning rate",
    "gradient_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_AXES = {"step": "step", "tokens": "tokens trained on", "seconds": "seconds of training"}
_OF_THE_STEP = ("learning_rate", "gradient_norm", "tokens_per_second")
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bertpre",
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.labelcolor": "#4b5563",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
}


class Line(NamedTuple):
    label: str
    colour: str
    style: str  # "line", "dots", or "level": a baseline, with one y and no x
    x: list[float]
    y: list[float]


class Chart(NamedTuple):
    title: str
    x_label: str
    lines: list[Line]
    is_fraction: bool = False
    from_zero: bool = False


class Drawn(NamedTuple):
    chart: Chart
    data_uri: str


def _points(records: list[Record], x: str, y: str) -> tuple[list[float], list[float]]:
    """Means of neighbours where the records are many."""
    known = np.array([(record[x], record[y]) for record in records if record.get(y) is not None])
    if not len(known):
        return [], []
    means = np.array([x.mean(axis=0) for x in np.array_split(known, min(len(known), _MOST_POINTS))])
    return means[:, 0].tolist(), means[:, 1].tolist()


def _baseline(run: History, name: str) -> list[Line]:
    levels = {
        "nsp_loss": ("chance", math.log(2)),
        "nsp_accuracy": ("chance", 0.5),
        run.score_name: (run.constant_name, run.constant_score),
    }
    if name == "probe_score" and run.heldout:
        levels[name] = "TF-IDF", run.heldout[-1].get("probe_baseline")
    if name == run.score_name and (baseline := run.results.get("baseline")):
        levels[name] = baseline["name"], baseline.get(name)
    label, level = levels.get(name, ("", None))
    return [] if not level else [Line(label, _BASELINE_COLOUR, "level", [], [level])]


def _chart(name: str, x: str, lines: list[Line], baseline: list[Line]) -> list[Chart]:
    """Empty if there is nothing to draw, as for NSP in a run without it."""
    drawn = [line for line in lines if line.y]
    title, is_fraction = _NAMES.get(name, name), name.endswith(("accuracy", "f1"))
    chart = Chart(title, _AXES[x], drawn + baseline, is_fraction, name in _OF_THE_STEP)
    return [chart] if drawn else []


def charts_of(run: History) -> list[Chart]:
    names = ["mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy", "probe_score"]
    names += ["distillation_loss", "teacher_cosine"]  # a run has these or those
    charts, evaluated = [], "held out" if run.has_heldout else "evaluated on the training data"
    for name in [run.score_name, "loss"] if run.is_finetuning else names:
        # Among a sample of the vocabulary, a right guess is too easy to count.
        is_sampled = name == "mlm_accuracy" and run.config.as_dict()["softmax_samples"]
        train = [] if is_sampled else run.train
        lines = [
            Line("training", _TRAINING_COLOUR, "line", *_points(train, "step", name)),
            Line(evaluated, _COLOURS[0], "dots", *_points(run.heldout, "step", name)),
        ]
        if run.student and name == run.score_name:
            points = _points(run.student.heldout, "step", name)
            lines.append(Line(f"student, {evaluated}", _COLOURS[1], "dots", *points))
        charts += _chart(name, "step", lines, _baseline(run, name))
    lines = []
    for number, source in enumerate(run.sources):
        own = [x | x["by_source"][number] for x in run.heldout if "by_source" in x]
        colour = _COLOURS[number % len(_COLOURS)]
        lines.append(Line(source, colour, "dots", *_points(own, "step", run.loss_name)))
    charts += _chart("by_source", "step", lines, [])
    for name in _OF_THE_STEP:
        line = Line("", _COLOURS[0], "line", *_points(run.train, "step", name))
        charts += _chart(name, "step", [line], [])
    return charts


def overlays_of(runs: Sequence[History]) -> list[Chart]:
    """Held-out metrics. A baseline is drawn only if it is the same for every run."""
    charts = []
    others = ["loss"] if runs[0].is_finetuning else ["nsp_accuracy", "probe_score"]
    for name in (runs[0].score_name, *others):
        baselines = [_baseline(run, name) for run in runs]
        shared = baselines[0] if all(x == baselines[0] for x in baselines) else []
        for x in ("tokens", "seconds"):
            lines = [
                Line(run.name, _COLOURS[i % len(_COLOURS)], "dots", *_points(run.heldout, x, name))
                for i, run in enumerate(runs)
            ]
            charts += _chart(name, x, lines, shared)
    return charts


def draw(chart: Chart) -> Drawn:
    """As SVG. Titles and legends are left to the page, whose fonts know every script."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.6, 2.4))
        axes = figure.add_axes((0.17, 0.2, 0.78, 0.76))
        for line in chart.lines:
            if line.style == "level":
                axes.axhline(line.y[0], color=line.colour, linestyle="--", linewidth=1)
            else:
                has_dots = (line.style == "dots" and len(line.x) < 50) or len(line.x) == 1
                marker = "o" if has_dots else ""
                axes.plot(line.x, line.y, color=line.colour, marker=marker, markersize=3.5)
        axes.set_xlim(left=0)
        axes.set_xlabel(chart.x_label)
        if chart.from_zero:
            axes.set_ylim(0, 1.1 * max(chart.lines[0].y) or 1)
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if chart.is_fraction:
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        else:  # 20k, but 0.002 and not 2m
            is_large = axes.get_ylim()[1] >= 1000
            axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_large else "{x:.4g}")
        axes.grid(axis="y", color="#eceef1")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Drawn(chart, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())

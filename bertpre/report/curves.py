"""Which curves a page shows, as plain data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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
        run.score_name: (run.baseline_name, run.baseline),
    }
    if name == run.score_name and (baseline := run.results.get("baseline")):
        levels[name] = baseline["name"], baseline.get(name)
    label, level = levels.get(name, ("", None))
    return [] if not level else [Line(label, _BASELINE_COLOUR, "level", [], [level])]


def _chart(name: str, x: str, lines: list[Line], baseline: list[Line]) -> list[Chart]:
    """None if there is nothing to draw, as for NSP in a run without it."""
    drawn = [line for line in lines if line.y]
    is_fraction = name.endswith(("accuracy", "f1"))
    chart = Chart(
        _NAMES.get(name, name), _AXES[x], drawn + baseline, is_fraction, name in _OF_THE_STEP
    )
    return [chart] if drawn else []


def charts_of(run: History) -> list[Chart]:
    names = ["mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy"]
    names += ["distillation_loss", "teacher_cosine"]  # a run has these or those
    charts = []
    for name in [run.score_name, "loss"] if run.is_finetuning else names:
        lines = [
            Line("training", _TRAINING_COLOUR, "line", *_points(run.train, "step", name)),
            Line("held out", _COLOURS[0], "dots", *_points(run.heldout, "step", name)),
        ]
        if run.student and name == run.score_name:
            points = _points(run.student.heldout, "step", name)
            lines.append(Line("student, held out", _COLOURS[1], "dots", *points))
        charts += _chart(name, "step", lines, _baseline(run, name))
    for name in _OF_THE_STEP:
        line = Line("", _COLOURS[0], "line", *_points(run.train, "step", name))
        charts += _chart(name, "step", [line], [])
    return charts


def overlays_of(runs: Sequence[History]) -> list[Chart]:
    """Held-out metrics. A baseline is drawn only if it is the same for every run."""
    charts = []
    for name in (runs[0].score_name, "loss" if runs[0].is_finetuning else "nsp_accuracy"):
        baselines = [_baseline(run, name) for run in runs]
        shared = baselines[0] if all(x == baselines[0] for x in baselines) else []
        for x in ("tokens", "seconds"):
            lines = [
                Line(run.name, _COLOURS[i % len(_COLOURS)], "dots", *_points(run.heldout, x, name))
                for i, run in enumerate(runs)
            ]
            charts += _chart(name, x, lines, shared)
    return charts

"""A run's metrics: metrics.jsonl, and a record in words."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertpre import storage
from bertpre.errors import UserError

FORMAT_VERSION = 1
Record = dict[str, Any]
_ALWAYS_THERE = {"split", "step", "tokens", "seconds", "epoch"}
_OF_THE_TRAINER = {"seconds", "epoch", "learning_rate", "gradient_norm", "temperature"}
# What picks the best step, where only some of the held-out rows may choose it.
CHOOSING_SCORE, CHOOSING_LOSS = "choosing_score", "choosing_loss"
_OF_THE_TRAINER |= {CHOOSING_SCORE, CHOOSING_LOSS}
ON_TRAINING_DATA = "on_training_data"  # True in an evaluation for which nothing was held out
SAMPLED_ROWS = "sampled_rows"  # in an evaluation that had time for only so many of the rows
_FORMS = {
    "mlm_loss": "MLM loss {:.3f}",
    "frequency_loss": "(unigram baseline {:.3f})",
    "mlm_accuracy": "acc {:.1%}",
    "nsp_loss": "| NSP loss {:.3f}",
    "nsp_accuracy": "acc {:.1%}",
    "bow_loss": "| bag-of-words loss {:.3f}",
    "distillation_loss": "distillation loss {:.4f}",
    "pooled_loss": "pooled {:.4f}",
    "teacher_cosine": "| cosine to the full model {:.3f}",
    "probe_score": "| probe {:.3f}",
    "probe_baseline": "(TF-IDF {:.3f})",
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.1%}",
    "macro_f1": "macro-F1 {:.1%}",
    "entity_f1": "entity F1 {:.1%}",
    "precision": "precision {:.1%}",
    "recall": "recall {:.1%}",
    "exact_match": "exact match {:.1%}",
    "f1": "F1 {:.1%}",
    "ndcg_at_10": "nDCG@10 {:.3f}",
    "pearson": "Pearson {:.3f}",
    "spearman": "Spearman {:.3f}",
    "mse": "MSE {plain}",
    "calibration_error": "calibration error {:.1%}",
    "tokens_per_second": "| {:,.0f} tokens/s",
    "share_of_peak": "({:.0%} of the peak)",
}


def _plain(number: float, digits: int) -> str:
    """With so many significant digits, or all before the point, and never an exponent."""
    if abs(number) >= 10 ** (digits - 1):
        return f"{number:,.0f}"
    return np.format_float_positional(number, digits, fractional=False, trim="-")


def format_metrics(record: Mapping[str, Any]) -> str:
    """For the progress bar, and the lines between."""
    others = [k for k, v in record.items() if isinstance(v, float) and k not in _OF_THE_TRAINER]
    names = [name for name in dict.fromkeys([*_FORMS, *others]) if record.get(name) is not None]
    if "probe_baseline" in names and "probe_score" not in names:  # there was no time for the probe
        names.remove("probe_baseline")
    return " ".join(
        _FORMS.get(x, "{name} {plain}").format(record[x], name=x, plain=_plain(record[x], 4))
        for x in names
    )


def describe_metrics(record: Mapping[str, Any]) -> str:
    """For a sentence or a table's cell."""
    return format_metrics(record).replace(" |", ";")


def scored_on(record: Mapping[str, Any]) -> str:
    return "on the training data" if record.get(ON_TRAINING_DATA) else "held out"


def counted(count: float, noun: str) -> str:
    """As in "1 step", "3,580 epochs" and "0.41 minutes"."""
    number = _plain(float(count), 2)
    return f"{number} {noun}{'' if number == '1' else 's'}"


def duration(seconds: float) -> str:
    """As in "40 seconds", "2.5 minutes" and "3 hours"."""
    if seconds < 120:
        return counted(seconds, "second")
    return counted(seconds / 60, "minute") if seconds < 7200 else counted(seconds / 3600, "hour")


def read_records(path: Path) -> list[Record]:
    """A last line without its end is still being written, and is passed over."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            record = json.loads(line)
            is_whole = record.keys() >= _ALWAYS_THERE
        except (ValueError, AttributeError):
            is_whole = False
        if is_whole:
            storage.check_version(path, record.get("format_version"), FORMAT_VERSION)
            records.append(record)
        elif line.strip():
            raise UserError(f"{path}, line {number} is not a record of a run. Remove that line.")
    return records


class MetricsLog:
    def __init__(self, path: Path, size: int) -> None:
        """Drops what was logged after the checkpoint at which the file had `size` bytes."""
        self._path = path
        self._file = path.open("ab", buffering=0)
        self.size = self._file.truncate(min(size, path.stat().st_size))

    def write(self, record: Mapping[str, Any]) -> None:
        """JSON has no NaN, so a metric that is not finite is null."""
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in record.items()
        }
        versioned = finite | {"format_version": FORMAT_VERSION}
        line = (json.dumps(versioned, default=float) + "\n").encode()
        self._file.write(line)
        self.size += len(line)

    def sync(self) -> None:
        storage.sync(self._path)

    def close(self) -> None:
        self._file.close()


def plain_scores(metrics: Mapping[str, Any]) -> Record:
    """Without the tables."""
    return {k: v for k, v in metrics.items() if not isinstance(v, dict | list)}

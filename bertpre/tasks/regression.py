"""A number for each text: [examples, 1]. It is trained on in standard deviations from the mean."""

import re
from typing import Any

import numpy as np

from bertpre.dataset.table import Table
from bertpre.errors import UserError
from bertpre.tasks.base import Metrics, Task
from bertpre.tasks.labels import as_name, as_number, bad_label, distinct_names, names_in

_MOST_NUMBERED_CLASSES = 20


class Regression(Task):
    losses = ("mse", "l1")
    higher_is_better = False
    baseline_name = "constant baseline"
    problem_type = "regression"

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        names = distinct_names(table, columns[0])
        if unclear := sorted(x for x in names if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", x)):
            raise UserError(
                f"{table.source.path}: the comma in the label {unclear[0]!r} may mark decimals or "
                "thousands. Write it with a point or with no mark, or give --task=classification."
            )
        numbers = [number for name in names if (number := as_number(name)) is not None]
        if len(numbers) <= 0.5 * len(names) or _may_be_lists(names):
            return False
        has_fractions = any(number % 1 for number in numbers)
        if not has_fractions and len(numbers) > _MOST_NUMBERED_CLASSES:
            raise UserError(
                f"{table.source.path}: the labels are {len(numbers)} different whole numbers. "
                "Say what they are, with --task=classification or --task=regression."
            )
        return has_fractions

    @classmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        if len(columns) > 1:
            raise UserError("--task=regression takes one --label_column.")
        return columns

    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray:
        names = list(map(as_name, table.column(columns[0])))
        numbers = list(map(as_number, names))
        if None in numbers:
            row = numbers.index(None)
            raise bad_label(table, row, names[row], "is not a number.")
        return np.array(numbers)[:, None]

    def fit(self, targets: np.ndarray) -> None:
        self.target_scale = float(targets.mean()), float(targets.std()) or 1.0

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        mean, deviation = self.target_scale
        return ((targets - mean) / deviation).astype(np.float32)

    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        import tensorflow as tf

        size = tf.square if self.loss_name == "mse" else tf.abs
        return tf.reduce_mean(size(logits - targets), axis=1)

    def metrics(self, logits: np.ndarray, targets: np.ndarray) -> Metrics:
        from scipy.stats import pearsonr, spearmanr

        mean, deviation = self.target_scale
        found, true = (logits[:, 0] * deviation + mean).astype(float), targets[:, 0]
        both_vary = found.std() and true.std()
        return {
            "pearson": float(pearsonr(found, true).statistic) if both_vary else None,
            "spearman": float(spearmanr(found, true).statistic) if both_vary else None,
            "mse": float(np.mean((found - true) ** 2)),
        }

    @classmethod
    def score_name(cls, is_weighted: bool) -> str:
        return "mse"

    @classmethod
    def headline(cls, is_weighted: bool) -> str:
        return "pearson"  # which needs no knowledge of the units

    @classmethod
    def gain(cls, score: float, baseline: float) -> float:
        """The fraction of the variance that is explained."""
        return max(score, 0) ** 2

    def decode(self, logits: np.ndarray) -> list[dict[str, Any]]:
        return [{"prediction": float(f"{value:.7g}")} for value in logits[:, 0]]


def _may_be_lists(names: set[str]) -> bool:
    """Whether `1,2` could be the labels 1 and 2, and not a decimal comma."""
    lists = [names_in(name) for name in names if "," in name]
    are_halves = all(parts[-1] == "5" for parts in lists)
    return not are_halves and all(len(set(parts) & names) == len(parts) for parts in lists)


TASK = Regression

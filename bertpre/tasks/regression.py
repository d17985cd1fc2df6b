"""A number for each text: [examples, 1]. It is trained on in standard deviations from the mean."""

import collections
import re
from typing import Any

import numpy as np
from scipy import special

from bertpre.dataset.sequences import Columns, Encoding
from bertpre.errors import UserError
from bertpre.read.columns import ClassName, find_name
from bertpre.read.tables import Table
from bertpre.runner import Runner
from bertpre.tasks.base import Labelled, correlation, correlation_statistics, ranks
from bertpre.tasks.whole_text import (
    WholeTextTask,
    as_name,
    as_number,
    bad_label,
    distinct_names,
    names_in,
    spelled,
)

_MOST_NUMBERED_CLASSES, _MOST_CODES, _ROWS_FOR_EACH_CODE = 20, 100, 5
_AMOUNTS = ("score", "rating", "similarity", "similarity_score", "relatedness")  # columns


class Regression(WholeTextTask):
    losses = ("mse", "l1")
    higher_is_better = False
    link = "identity"
    problem_type = "regression"
    onnx_ending = "    return logits_of(texts)[:, 0].tolist()"

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        cells, names = cls.labels_in(table, columns[0]), distinct_names(table, columns[0])
        if any(isinstance(x, ClassName) for x in cells):  # the file says that they are classes
            return False
        if unclear := sorted(x for x in names if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", x)):
            raise UserError(
                f"{table.name}: the comma in the label {unclear[0]!r} may mark decimals or "
                "thousands. Write it with a point or with no mark, or give --task=classification."
            )
        numbers = [number for name in names if (number := as_number(name)) is not None]
        if len(numbers) <= 0.5 * len(names) or _may_be_lists(names):
            return False
        has_fractions = any(number % 1 for number in numbers)
        if not has_fractions and len(numbers) > _MOST_NUMBERED_CLASSES:
            raise UserError(
                f"{table.name}: the labels are {len(numbers)} different whole numbers. "
                "Say what they are, with --task=classification or --task=regression."
            )
        decimals = {x for x in map(spelled, cells) if "." in x}
        values = collections.Counter(map(as_number, decimals))
        codes = [x for x in decimals if as_number(x) and values[as_number(x)] > 1]
        codes = codes if len(values) <= _MOST_NUMBERED_CLASSES else []
        if _repeat_like_codes(numbers, len(cells)) and not find_name(columns, _AMOUNTS):
            codes = codes or list(decimals)
        if has_fractions and (codes := codes or [x for x in names if re.match(r"0\d", x)]):
            raise UserError(
                f"{table.name}: labels such as {min(codes)!r} may be codes or amounts. Say what "
                "they are, with --task=classification or --task=regression."
            )
        return has_fractions

    @classmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        if len(columns) > 1:
            raise UserError("--task=regression takes one --label_column.")
        return columns

    def takes_numbers(self, names: set[str]) -> bool:
        return not any(map(as_number, names))

    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray:
        names = list(map(as_name, self.label_cells(table, columns[0])))
        numbers = list(map(as_number, names))
        if None in numbers:
            row = numbers.index(None)
            raise bad_label(table, row, names[row], "is not a number.")
        return np.array(numbers)[:, None]

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        super().fit(train, heldout, encoding)
        self.target_scale = float(train.targets.mean()), float(train.targets.std()) or 1.0

    def soft_targets(self, logits: np.ndarray) -> np.ndarray:
        return logits.astype(np.float32)

    def linear_model(self) -> Any:
        from sklearn.linear_model import Ridge

        return Ridge(alpha=3.0)

    def predict(self, runner: Runner, texts: Columns) -> np.ndarray:
        scores = super().predict(runner, texts)
        return special.expit(scores) if self.spec.options.get("sigmoid") else scores

    def _values(self, logits: np.ndarray) -> np.ndarray:
        """[examples] in the labels' units."""
        mean, deviation = self.target_scale
        return (logits[:, 0] * deviation + mean).astype(float)

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        mean, deviation = self.target_scale
        return ((targets - mean) / deviation).astype(np.float32)

    def loss(self, logits: Any, targets: Any) -> Any:
        import tensorflow as tf

        size = tf.square if self.loss_name == "mse" else tf.abs
        return tf.reduce_mean(size(logits - targets), axis=1)

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        found, true = self._values(predictions), targets[:, 0]
        of_ranks = correlation_statistics(ranks(found), ranks(true))
        return np.c_[correlation_statistics(found, true), of_ranks, (found - true) ** 2]

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        pearson, spearman = (correlation(x / count) for x in np.split(sums[:, :-1], 2, axis=1))
        return {"pearson": pearson, "spearman": spearman, "mse": sums[:, -1] / count}

    def errors(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """An answer within a standard deviation of the labels is not called wrong."""
        return np.abs(self._values(logits) - targets[:, 0]) - targets.std()

    def label_of(self, target: np.ndarray) -> Any:
        return float(target[0])

    @property
    def score_name(self) -> str:
        return "mse"

    @property
    def headline(self) -> str:
        return "pearson"  # which needs no knowledge of the units

    def gain(self, score: float, constant: float) -> float:
        """The fraction of the variance that is explained."""
        return max(score, 0) ** 2

    def decode(self, logits: np.ndarray) -> list[dict[str, Any]]:
        return [{"prediction": float(f"{value:.7g}")} for value in self._values(logits)]


def _repeat_like_codes(numbers: list[float], rows: int) -> bool:
    """As 1.1, 1.2 and 2.3 do. Codes begin at 1, and a scale goes in halves or quarters."""
    are_few = len(numbers) <= min(_MOST_CODES, rows / _ROWS_FOR_EACH_CODE)
    return are_few and min(numbers) >= 1 and any(number % 0.25 for number in numbers)


def _may_be_lists(names: set[str]) -> bool:
    """Whether `1,2` could be the labels 1 and 2, and not a decimal comma."""
    lists = [names_in(name) for name in names if "," in name]
    are_halves = all(parts[-1] == "5" for parts in lists)
    return not are_halves and all(len(set(parts) & names) == len(parts) for parts in lists)

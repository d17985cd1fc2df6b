"""A number for each text: [examples, 1]. It is trained on in standard deviations from the mean."""

from typing import Any

import numpy as np
from scipy import special

from bertpre.dataset.sequences import Columns, Encoding
from bertpre.errors import UserError
from bertpre.read.tables import Table
from bertpre.runner import Runner
from bertpre.tasks.base import Labelled, correlation, correlation_statistics, ranks
from bertpre.tasks.labels import are_amounts, as_name, as_number, bad_label
from bertpre.tasks.whole_text import WholeTextTask


class Regression(WholeTextTask):
    losses = ("mse", "l1")
    higher_is_better = False
    link = "identity"
    problem_type = "regression"
    onnx_ending = "    return logits_of(texts)[:, 0].tolist()"

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        return are_amounts(table, columns)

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

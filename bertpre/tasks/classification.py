"""One label for each text. A target is the label's index: [examples, 1]."""

from typing import Any, ClassVar

import numpy as np

from bertpre.dataset.table import Table
from bertpre.errors import UserError, suggest
from bertpre.tasks.base import Metrics, ratio
from bertpre.tasks.calibration import calibration_error
from bertpre.tasks.labels import (
    announce_classes,
    as_name,
    as_number,
    bad_label,
    distinct_names,
    in_order,
    names_in,
)
from bertpre.tasks.table import TableTask

_MISSING = {"NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null"}
_MOST_LABELS = 10_000
MOST_SVM_LABELS = 100  # it fits one classifier for each


class Classification(TableTask):
    losses: ClassVar[tuple[str, ...]] = ("cross_entropy", "binary_cross_entropy")
    problem_type = "single_label_classification"
    constant_name = "majority-class baseline"
    link = "softmax"

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        names = distinct_names(table, columns[0])
        if combined := [x for x in names if len(names_in(x)) > 1 and names & set(names_in(x))]:
            raise UserError(
                f"{table.source.path}: the label {combined[0]!r} looks like several. Say what it "
                "is, with --task=multi_label or --task=classification."
            )
        return True

    @classmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        if len(columns) > 1:
            raise UserError("--task=classification takes one --label_column.")
        announce_classes(table, [[as_name(value)] for value in table.column(columns[0])])
        return cls._checked(distinct_names(table, columns[0]), table, columns[0], is_guessed)

    @staticmethod
    def _checked(names: set[str], table: Table, column: str, is_guessed: bool) -> list[str]:
        numbered = {name for name in names if as_number(name) is not None}
        if is_guessed and len(numbered) > 1 and names <= numbered | _MISSING:
            names = numbered  # the others are refused with their rows
        labels = in_order(names)
        if len(labels) < 2:
            raise UserError(
                f"{table.source.path}: the column {column!r} has fewer than two labels."
            )
        if len(labels) > _MOST_LABELS:
            raise UserError(
                f"{table.source.path}: the column {column!r} has {len(labels):,} labels, and the "
                f"most is {_MOST_LABELS:,}. Check --label_column, or use --task=embedding."
            )
        return labels

    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray:
        names = [[as_name(value)] for value in table.column(columns[0])]
        return np.array(self._indexes(names, table), np.int32)

    def _indexes(self, names: list[list[str]], table: Table) -> list[list[int]]:
        """Of each row's labels."""
        index_of = {label: index for index, label in enumerate(self.labels)}
        if not self.spec.text_columns:  # a published model's labels may go by their numbers
            index_of = {str(index): index for index in index_of.values()} | index_of
        for row, name in ((i, x) for i, of_row in enumerate(names) for x in of_row):
            if name not in index_of:
                nearest = suggest(name, self.labels).removesuffix("See --helpfull.")
                fault = f"is not in the training file. {nearest}"
                if name in _MISSING:
                    fault = "stands for a missing value, unless --task is given."
                raise bad_label(table, row, name, fault)
        return [[index_of[name] for name in of_row] for of_row in names]

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """The first example of each label."""
        return np.unique(targets, return_index=True)[1]

    def class_weights(self, given: str, targets: np.ndarray) -> np.ndarray:
        if given == "balanced":
            return self._balanced_weights(targets).astype(np.float32)
        weights = np.ones(len(self.labels), np.float32)
        for entry in given.split(",") if given else []:
            label, _, text = map(str.strip, entry.rpartition("="))
            weight = as_number(text)
            if label not in self.labels or weight is None or weight <= 0:
                raise UserError(
                    f"--class_weights: {entry!r} is not a label and a weight above 0. Write "
                    f"balanced, or as in {self.labels[0]}=3,{self.labels[1]}=1."
                )
            weights[self.labels.index(label)] = weight
        return weights

    def _balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        from sklearn.utils.class_weight import compute_class_weight

        classes = np.arange(len(self.labels))
        return compute_class_weight("balanced", classes=classes, y=targets[:, 0])

    def _indicators(self, targets: Any) -> Any:
        """[batch, labels] 1 for each true label."""
        import tensorflow as tf

        is_soft = targets.shape[1] > 1
        return targets if is_soft else tf.one_hot(targets[:, 0], len(self.labels))

    def soft_targets(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        return softmax(logits, axis=1).astype(np.float32)

    def as_soft_targets(self, targets: np.ndarray) -> np.ndarray:
        return (targets == np.arange(len(self.labels))).astype(np.float32)

    def linear_model(self) -> Any:
        from sklearn.naive_bayes import ComplementNB
        from sklearn.svm import LinearSVC

        if len(self.labels) > MOST_SVM_LABELS:
            return ComplementNB(alpha=0.1)
        return LinearSVC(C=0.2 * len(self.labels) ** 0.5, tol=0.1, dual=True, random_state=0)

    def teaching_models(self) -> list[Any]:
        from sklearn.naive_bayes import ComplementNB
        from sklearn.pipeline import make_pipeline

        from bertpre.tasks.information import ByInformation

        if len(self.labels) > MOST_SVM_LABELS:
            return []
        svm = self.linear_model()
        svm.C *= 2  # a row of TF-IDF has a squared length of 2, and a weighted one of 1
        return [make_pipeline(ByInformation(), svm), ComplementNB(alpha=0.1)]

    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        import tensorflow as tf

        true = self._indicators(targets)
        if self.loss_name == "cross_entropy":
            return -tf.reduce_sum(class_weights * true * tf.nn.log_softmax(logits), axis=1)
        losses = tf.nn.weighted_cross_entropy_with_logits(true, logits, class_weights)
        return tf.reduce_mean(losses, axis=1)

    def example_weights(self, targets: Any, class_weights: np.ndarray) -> Any:
        """Cross-entropy is a weighted mean, as in PyTorch."""
        import tensorflow as tf

        if self.loss_name != "cross_entropy":
            return 1.0
        return tf.reduce_sum(class_weights * self._indicators(targets), axis=1)

    def metrics(self, logits: np.ndarray, targets: np.ndarray) -> Metrics:
        from sklearn.metrics import confusion_matrix

        true, found = targets[:, 0], logits.argmax(axis=1)
        matrix = confusion_matrix(true, found, labels=np.arange(len(self.labels)))
        return self._scores(true, found) | {"confusion_matrix": matrix.tolist()}

    def _scores(self, true: np.ndarray, found: np.ndarray) -> Metrics:
        from sklearn.metrics import accuracy_score, precision_recall_fscore_support

        # The F1 of a label that is neither true nor predicted is NaN, and stays out of the mean.
        *scores, support = precision_recall_fscore_support(
            true, found, labels=np.arange(len(self.labels)), zero_division=np.nan
        )
        seen = scores[-1][~np.isnan(scores[-1])]
        rows = zip(*np.nan_to_num(scores).tolist(), support.astype(int).tolist(), strict=True)
        per_class = (
            dict(zip(("precision", "recall", "f1", "support"), x, strict=True)) for x in rows
        )
        return {
            "accuracy": float(accuracy_score(true, found)),
            "macro_f1": float(seen.mean()) if len(seen) else 0.0,
            "per_class": dict(zip(self.labels, per_class, strict=True)),
        }

    def _correctness(self, logits: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
        """Sparse [examples, labels]: what is true, and what is predicted."""
        from scipy import sparse

        one_hot = sparse.eye_array(len(self.labels), format="csr")
        return one_hot[targets[:, 0]], one_hot[logits.argmax(axis=1)]

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        from scipy import sparse

        true, found = self._correctness(predictions, targets)
        is_right = abs(true - found).sum(axis=1)[:, None] == 0
        return sparse.hstack([is_right, true * found, true + found], format="csr", dtype=float)

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        right, given = np.split(sums[:, 1:], 2, axis=1)
        macro_f1 = ratio(ratio(2 * right, given).sum(axis=1), (given > 0).sum(axis=1))
        return {"accuracy": sums[:, 0] / count, "macro_f1": macro_f1}

    def calibration_error(self, logits: np.ndarray, targets: np.ndarray) -> float | None:
        confidences = self.soft_targets(logits).max(axis=1)
        return calibration_error(confidences, logits.argmax(axis=1) == targets[:, 0])

    def errors(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return logits.max(axis=1) - np.take_along_axis(logits, targets, axis=1)[:, 0]

    def label_of(self, target: np.ndarray) -> Any:
        return self.labels[target[0]]

    def score_name(self, is_weighted: bool) -> str:
        """Whoever weighs classes cares for the rare ones."""
        return "macro_f1" if is_weighted else "accuracy"

    def constant_score(self, metrics: Metrics, name: str) -> float:
        counts = [x["support"] for x in metrics["per_class"].values() if x["support"]]
        majority = max(counts) / sum(counts)
        return majority if name == "accuracy" else 2 * majority / (1 + majority) / len(counts)

    def decode(self, logits: np.ndarray) -> list[dict[str, Any]]:
        best = [self.labels[index] for index in logits.argmax(axis=1)]
        return self._rows(best, self.soft_targets(logits))

    def _rows(self, predictions: list[Any], probabilities: np.ndarray) -> list[dict[str, Any]]:
        names = [f"probability_{label}" for label in self.labels]
        return [
            {"prediction": prediction} | {k: round(v, 6) for k, v in zip(names, row, strict=True)}
            for prediction, row in zip(predictions, probabilities.tolist(), strict=True)
        ]


TASK = Classification

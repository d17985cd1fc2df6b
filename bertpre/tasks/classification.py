"""Classification: one label for each text, or any number of them."""

import collections
import copy
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.read.columns import MISSING, find_column, find_name
from bertpre.read.tables import Table, some_of
from bertpre.tasks.base import Labelled, Metrics, per_class, precision_recall_f1, ratio
from bertpre.tasks.labels import (
    YES_OR_NO,
    are_several,
    as_flags,
    as_name,
    as_number,
    bad_label,
    find_classes,
    listed_cells,
    names_in,
    refuse_combined_classes,
    refuse_uneven_flags,
    single_cells,
    spelled,
)
from bertpre.tasks.tfidf import MOST_SVM_LABELS, in_blocks, naive_bayes, weighted_by_information
from bertpre.tasks.whole_text import WholeTextTask, best_weights

log = logging.getLogger(__name__)


_MOST_IN_A_MATRIX = 100  # labels, of a dense confusion matrix
_LEAST_ERROR = 1e-6  # of a label that the model lacks, so that other mistakes are listed first
_BINS = 15
_BALANCING = (0, 0.5, 0.75)  # powers of the balanced weights, which themselves go too far
_FEWEST_POSITIVES = 10


class Classification(WholeTextTask):
    """One label for each text. A target is the label's index: [examples, 1]."""

    losses: ClassVar[tuple[str, ...]] = ("cross_entropy", "binary_cross_entropy")
    problem_type = "single_label_classification"
    constant_name = "majority-class baseline"
    link = "softmax"
    onnx_ending = """\
    logits = logits_of(texts)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return [(labels[row.argmax()], float(row.max())) for row in probabilities]"""

    class_weights: Any = 1.0  # [labels] once `fit` has read --class_weights

    @functools.cached_property
    def scored_labels(self) -> list[str]:
        """`labels`, and then those that only a file to score has. The model never gives these."""
        return list(self.labels)

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        refuse_combined_classes(table, columns[0])
        return True

    @classmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        if len(columns) > 1:
            raise UserError("--task=classification takes one --label_column.")
        rows = [[spelled(value)] for value in single_cells(table, columns[0])]
        return find_classes(table, columns[0], rows, is_guessed)

    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray:
        names = [[spelled(value)] for value in self.label_cells(table, columns[0])]
        return np.array(self._indexes(names, table), np.int32)

    def _indexes(self, names: list[list[str]], table: Table) -> list[list[int]]:
        """Of each row's labels."""
        index_of = {label.casefold(): index for index, label in enumerate(self.labels)}
        index_of |= {label: index for index, label in enumerate(self.labels)}
        counts = collections.Counter(name for of_row in names for name in of_row)
        numbers = {str(index): index for index in range(len(self.labels))}
        if not self.spec.text_columns and set(map(as_name, counts)) <= numbers.keys():
            index_of = numbers | index_of  # a published model's labels may go by their numbers
        found = {
            name: index_of[key]
            for name in counts
            for key in (name.casefold(), as_name(name), name)  # the last that fits wins
            if key in index_of
        }
        for row, name in ((i, x) for i, of_row in enumerate(names) for x in of_row):
            if name not in found and name in MISSING:
                raise bad_label(
                    table, row, name, "stands for a missing value, unless --task is given."
                )
        if unseen := [name for name in counts if name not in found]:
            where = table.where_all([i for i, x in enumerate(names) if set(x) - found.keys()])
            what = f"{where}: the model lacks the labels {some_of(list(map(repr, unseen)))}."
            if not found:
                raise UserError(f"{what} Name them as it does: {some_of(self.labels)}.")
            log.warning("%s They count as its errors.", what)
            known = set(self.scored_labels)
            self.scored_labels += [name for name in unseen if name not in known]
            found = {name: index for index, name in enumerate(self.scored_labels)} | found
        return [[found[name] for name in of_row] for of_row in names]

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """The first example of each label."""
        return np.unique(targets, return_index=True)[1]

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        self.class_weights = self._read_weights(self.asked_weights or "", train.targets)

    def _read_weights(self, given: str, targets: np.ndarray) -> np.ndarray:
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
        counts = np.bincount(targets[:, 0], minlength=len(self.labels)).clip(min=1)
        return len(targets) / len(self.labels) / counts

    def _indicators(self, targets: Any) -> Any:
        """[batch, labels] 1 for each true label."""
        import tensorflow as tf

        is_soft = targets.shape[1] > 1
        return targets if is_soft else tf.one_hot(targets[:, 0], len(self.labels))

    def soft_targets(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits, axis=1).astype(np.float32)

    def as_soft_targets(self, targets: np.ndarray) -> np.ndarray:
        return (targets == np.arange(len(self.labels))).astype(np.float32)

    def probe_weights(self, targets: np.ndarray) -> list[np.ndarray]:
        """Those of --class_weights; or else none, and ones that partly balance the classes."""
        balanced = self._balanced_weights(targets.argmax(axis=1)[:, None])
        choices = [self.class_weights] if self.asked_weights else [balanced**x for x in _BALANCING]
        found = [(targets * weights).sum(axis=1, keepdims=True) for weights in choices]
        return [x / x.mean() for x in found]

    def linear_model(self) -> Any:
        from sklearn.svm import LinearSVC

        if len(self.labels) > MOST_SVM_LABELS:
            return naive_bayes()
        strength = 0.2 * len(self.labels) ** 0.5
        weights = "balanced" if self.asked_weights else None
        return LinearSVC(C=strength, class_weight=weights, tol=0.1, dual=True, random_state=0)

    def other_models(self) -> dict[str, Any]:
        if len(self.labels) > MOST_SVM_LABELS:
            return {}
        svm = self.linear_model().set_params(class_weight="balanced")
        svm.C *= 2  # a row of TF-IDF has a squared length of 2, and a weighted one of 1
        return {
            "TF-IDF with a weighted SVM": weighted_by_information(svm),
            "TF-IDF with naive Bayes": naive_bayes(),
        }

    def loss(self, logits: Any, targets: Any) -> Any:
        import tensorflow as tf

        true = self._indicators(targets)
        if self.loss_name == "cross_entropy":
            return -tf.reduce_sum(self.class_weights * true * tf.nn.log_softmax(logits), axis=1)
        losses = tf.nn.weighted_cross_entropy_with_logits(true, logits, self.class_weights)
        return tf.reduce_mean(losses, axis=1)

    def example_weights(self, targets: Any) -> Any:
        """Cross-entropy is a weighted mean, as in PyTorch."""
        import tensorflow as tf

        if self.loss_name != "cross_entropy":
            return 1.0
        return tf.reduce_sum(self.class_weights * self._indicators(targets), axis=1)

    def _known(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Without the rows of labels that the model lacks, whose loss is infinite."""
        kept = (targets < len(self.labels)).any(axis=1)
        return (logits, targets) if kept.all() or not kept.any() else (logits[kept], targets[kept])

    def heldout_loss(self, predictions: np.ndarray, targets: np.ndarray) -> float | None:
        return super().heldout_loss(*self._known(predictions, targets))

    def calibrated(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[Self, np.ndarray]:
        logits, known = self._known(predictions, targets)
        (weight,) = best_weights([logits], self.as_soft_targets(known), self.link)
        tuned = copy.copy(self)
        tuned.temperature = 1 / float(np.clip(weight, 0.05, 4))
        return tuned, predictions / tuned.temperature

    def _correctness(self, logits: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
        """Sparse [examples, labels]: what is true, and what is predicted."""
        from scipy import sparse

        one_hot = sparse.eye_array(len(self.scored_labels), format="csr")
        return one_hot[targets[:, 0]], one_hot[logits.argmax(axis=1)]

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        from scipy import sparse

        true, found = self._correctness(predictions, targets)
        is_right = abs(true - found).sum(axis=1)[:, None] == 0
        return sparse.hstack([is_right, true * found, found, true], format="csr", dtype=float)

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        right, found, true = np.split(sums[:, 1:], 3, axis=1)
        # A label that is neither true nor predicted has no F1, and stays out of the mean.
        f1 = precision_recall_f1(right, found, true)["f1"]
        macro_f1 = ratio(f1.sum(axis=1), (found + true > 0).sum(axis=1))
        return {"accuracy": sums[:, 0] / count, "macro_f1": macro_f1}

    def details(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        counts = self.statistics(predictions, targets).sum(axis=0)[1:].reshape(3, -1)
        return {
            "calibration_error": _calibration_error(*self._confidences(predictions, targets)),
            "per_class": per_class(self.scored_labels, counts),
            **self._confusion(predictions, targets, counts),
        }

    def _confidences(self, logits: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
        """Each probability that it claims, and whether the claim is right."""
        highest = [self.soft_targets(logits[x]).max(axis=1) for x in in_blocks(*logits.shape)]
        return np.concatenate(highest), logits.argmax(axis=1) == targets[:, 0]

    def _confusion(self, logits: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> Metrics:
        """[truth, prediction] or, for many labels, the truth, prediction and count of each cell."""
        true, found = self._correctness(logits, targets)
        matrix = (true.T @ found).astype(np.int32).tocsr().tocoo()
        if len(self.scored_labels) <= _MOST_IN_A_MATRIX:
            return {"confusion_matrix": matrix.toarray().tolist()}
        return {"confusion_cells": np.c_[matrix.row, matrix.col, matrix.data].tolist()}

    def errors(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        own = np.take_along_axis(logits, targets.clip(max=len(self.labels) - 1), axis=1)[:, 0]
        return np.where(targets[:, 0] < len(self.labels), logits.max(axis=1) - own, _LEAST_ERROR)

    def label_of(self, target: np.ndarray) -> Any:
        return self.scored_labels[target[0]]

    @property
    def score_name(self) -> str:
        """Whoever weighs classes cares for the rare ones."""
        return "macro_f1" if self.asked_weights else "accuracy"

    def constant_score(self, metrics: Metrics) -> float:
        counts = [x["support"] for x in metrics["per_class"].values() if x["support"]]
        majority = max(counts) / sum(counts)
        return 2 * majority / (1 + majority) / len(counts) if self.asked_weights else majority

    def decode(self, logits: np.ndarray) -> list[dict[str, Any]]:
        best = [self.labels[index] for index in logits.argmax(axis=1)]
        return self._rows(best, self.soft_targets(logits))

    def _rows(self, predictions: list[Any], probabilities: np.ndarray) -> list[dict[str, Any]]:
        names = [f"probability_{label}" for label in self.labels]
        return [
            {"prediction": prediction} | {k: round(v, 6) for k, v in zip(names, row, strict=True)}
            for prediction, row in zip(predictions, probabilities.tolist(), strict=True)
        ]


class MultiLabel(Classification):
    """Any number of labels for each text. A target is their indexes, then -1: [examples, most]."""

    losses = ("binary_cross_entropy",)
    problem_type = "multi_label_classification"
    constant_name = "constant baseline"  # which gives every label
    pipeline_options = ", top_k=None"
    link = "sigmoid"
    onnx_ending = """\
    is_given = 1 / (1 + np.exp(-logits_of(texts))) > np.array({thresholds})
    return [[labels[i] for i in np.flatnonzero(row)] for row in is_given]"""

    labels_in = staticmethod(listed_cells)

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        return len(columns) > 1 or are_several(table, columns[0])

    @classmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        if len(columns) > 1:
            return columns
        values = listed_cells(table, columns[0])
        if flags := as_flags([value for value in values if spelled(value)] or [[]]):
            log.info("Each list has a place for every label, so the labels are numbered from 0.")
            return [str(place) for place in range(len(flags[0]))]
        refuse_uneven_flags(table, values)
        return find_classes(table, columns[0], list(map(names_in, values)), is_guessed)

    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray:
        values = self.label_cells(table, columns[0])
        if (flags := as_flags(values)) and self.labels == list(map(str, range(len(flags[0])))):
            return as_targets([np.flatnonzero(row) for row in flags])
        if len(columns) == 1:
            known = set(self.labels)
            names = [names_in(value, known) for value in values]
            return as_targets([sorted(set(x)) for x in self._indexes(names, table)])
        places: list[list[int]] = [[] for _ in values]
        has_each = all(find_name(columns, [x]) for x in self.labels)
        if len(columns) != len(self.labels) or not has_each:
            raise UserError(
                f"{table.name}: the model's labels are {', '.join(self.labels)}, and these columns "
                f"are {', '.join(columns)}. Give each label a column of its name."
            )
        for place, label in enumerate(self.labels):
            column = find_column(table.name, columns, label, "label_column")
            for row, name in enumerate(map(as_name, self.label_cells(table, column))):
                if name.lower() not in YES_OR_NO:
                    raise bad_label(table, row, name, "is not 0 or 1.")
                if YES_OR_NO[name.lower()]:
                    places[row].append(place)
        return as_targets(places)

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        """[examples, labels] 0 or 1."""
        return self._marks(targets)[:, : len(self.labels)]

    def _marks(self, targets: np.ndarray) -> np.ndarray:
        """[examples, scored labels]"""
        marks = np.zeros((len(targets), len(self.scored_labels) + 1), np.float32)
        np.put_along_axis(marks, targets, 1, axis=1)
        return marks[:, :-1]

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """The first example of each label, and the very first for a label that has none."""
        labels, places = np.unique(targets, return_index=True)
        firsts = np.zeros(len(self.labels) + 1, int)
        firsts[labels] = places // targets.shape[1]
        return firsts[:-1]

    def _balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        """Each weighs a label's positive examples against its negative ones."""
        counts = np.bincount(targets[targets >= 0], minlength=len(self.labels)).clip(min=1)
        return np.maximum(len(targets) - counts, 1) / counts

    def _indicators(self, targets: Any) -> Any:
        return targets

    def soft_targets(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits).astype(np.float32)

    def as_soft_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.training_targets(targets)

    def probe_weights(self, targets: np.ndarray) -> list[np.ndarray]:
        balanced = self._balanced_weights(as_targets([np.flatnonzero(x) for x in targets]))
        choices = [self.class_weights] if self.asked_weights else [balanced**x for x in _BALANCING]
        return [1 + targets * (weights - 1) for weights in choices]

    def linear_model(self) -> Any:
        from sklearn.multiclass import OneVsRestClassifier
        from sklearn.svm import LinearSVC

        svm = LinearSVC(C=0.5, class_weight="balanced", tol=0.1, dual=True, random_state=0)
        return OneVsRestClassifier(svm)

    def other_models(self) -> dict[str, Any]:
        """Classification's take one label for each text."""
        return {}

    def calibrated(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[Self, np.ndarray]:
        tuned, logits = super().calibrated(predictions, targets)
        thresholds = _best_thresholds(self.soft_targets(logits), self.training_targets(targets))
        options = self.spec.options | {"thresholds": thresholds}
        tuned.spec = dataclasses.replace(self.spec, options=options)
        return tuned, logits

    def _margins(self, logits: np.ndarray) -> np.ndarray:
        """Above 0 for each label that is given."""
        thresholds = np.array(self.spec.options.get("thresholds") or 0.5)
        return logits - np.log(thresholds / (1 - thresholds))

    def _correctness(self, logits: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
        from scipy.sparse import csr_array

        true, found = csr_array(self._marks(targets)), csr_array(self._margins(logits) > 0)
        found.resize(true.shape)
        return true.astype(float), found.astype(float)

    def _confidences(self, logits: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
        return self.soft_targets(logits), self.training_targets(targets) > 0

    def _confusion(self, logits: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> Metrics:
        """[labels, truth, prediction]"""
        right, found, true = counts.astype(int)
        neither = len(targets) - found - true + right
        matrices = np.array([[neither, found - right], [true - right, right]])
        return {"confusion_matrix": matrices.transpose(2, 0, 1).tolist()}

    def errors(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        worst = (self._margins(logits) * (1 - 2 * self.training_targets(targets))).max(axis=1)
        return np.where(targets.max(axis=1) < len(self.labels), worst, worst.clip(_LEAST_ERROR))

    def label_of(self, target: np.ndarray) -> Any:
        return [self.scored_labels[index] for index in target[target >= 0]]

    @property
    def score_name(self) -> str:
        return "macro_f1"

    def constant_score(self, metrics: Metrics) -> float:
        """Of always giving every label that occurs."""
        examples = np.sum(metrics.get("confusion_matrix", [np.inf])[0])
        counts = np.array([x["support"] for x in metrics["per_class"].values() if x["support"]])
        return float(np.mean(2 * counts / (examples + counts))) if len(counts) else 0.0

    def decode(self, logits: np.ndarray) -> list[dict[str, Any]]:
        given = [self.label_of(np.flatnonzero(row > 0)) for row in self._margins(logits)]
        return self._rows(given, self.soft_targets(logits))


def as_targets(indexes: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """From each example's labels. Memory grows with the most that one has, not with all labels."""
    targets = np.full((len(indexes), max([1, *map(len, indexes)])), -1, np.int32)
    for row, own in zip(targets, indexes, strict=True):
        row[: len(own)] = own
    return targets


def _calibration_error(confidences: np.ndarray, are_right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, in bins of confidence (Guo et al. 2017)."""
    bins = np.minimum((confidences.ravel() * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, (confidences - are_right).ravel())).sum() / bins.size)


def _best_thresholds(probabilities: np.ndarray, targets: np.ndarray) -> list[float]:
    """For each label, the one with the best F1. A label with few examples keeps 0.5."""
    thresholds = []
    for found, true in zip(probabilities.T, targets.T > 0, strict=True):
        order = np.argsort(-found, kind="stable")
        f1 = 2 * true[order].cumsum() / (np.arange(1, len(true) + 1) + true.sum())
        best = np.append(found[order], 0)[f1.argmax() :][:2].mean()
        thresholds.append(float(best.clip(0.01, 0.99)) if true.sum() >= _FEWEST_POSITIVES else 0.5)
    return thresholds

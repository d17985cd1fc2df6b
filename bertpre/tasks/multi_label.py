"""Any number of labels for each text. A target is their indexes, then -1: [examples, most]."""

import collections
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertpre.dataset.table import Table
from bertpre.errors import UserError
from bertpre.tasks.base import Metrics
from bertpre.tasks.calibration import calibration_error
from bertpre.tasks.classification import Classification
from bertpre.tasks.labels import (
    WRITTEN_LIST,
    YES_OR_NO,
    announce_classes,
    as_name,
    bad_label,
    names_in,
)

log = logging.getLogger(__name__)


class MultiLabel(Classification):
    losses = ("binary_cross_entropy",)
    problem_type = "multi_label_classification"
    pipeline_options = ", top_k=None"
    link = "sigmoid"

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        values = table.column(columns[0])
        if len(columns) > 1 or any(isinstance(x, list) for x in values) or _are_lists(values):
            return True
        _ask_about_joined_labels(table, values)
        return False

    @classmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        if len(columns) > 1:
            return columns
        values = table.column(columns[0])
        if flags := _flags(values):
            log.info("Each list has a place for every label, so the labels are numbered from 0.")
            return [str(place) for place in range(len(flags[0]))]
        _refuse_uneven_flags(table, values)
        rows = [names_in(value) for value in values]
        announce_classes(table, rows)
        return cls._checked({x for names in rows for x in names}, table, columns[0], is_guessed)

    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray:
        values = table.column(columns[0])
        if (flags := _flags(values)) and self.labels == list(map(str, range(len(flags[0])))):
            return as_targets([np.flatnonzero(row) for row in flags])
        if len(columns) == 1:
            # A row that truly has none of the labels says so with an empty list.
            names = [names_in(value) if as_name(value) else [""] for value in values]
            return as_targets([sorted(set(x)) for x in self._indexes(names, table)])
        places: list[list[int]] = [[] for _ in values]
        for place, column in enumerate(columns):
            for row, name in enumerate(map(as_name, table.column(column))):
                if name.lower() not in YES_OR_NO:
                    raise bad_label(table, row, name, "is not 0 or 1.")
                if YES_OR_NO[name.lower()]:
                    places[row].append(place)
        return as_targets(places)

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        """[examples, labels] 0 or 1."""
        marks = np.zeros((len(targets), len(self.labels) + 1), np.float32)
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
        from scipy.special import expit

        return expit(logits).astype(np.float32)

    def as_soft_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.training_targets(targets)

    def linear_model(self) -> Any:
        from sklearn.multiclass import OneVsRestClassifier
        from sklearn.svm import LinearSVC

        svm = LinearSVC(C=0.5, class_weight="balanced", tol=0.1, dual=True, random_state=0)
        return OneVsRestClassifier(svm)

    def teaching_models(self) -> list[Any]:
        """Classification's further models take one label for each text."""
        return []

    def _margins(self, logits: np.ndarray) -> np.ndarray:
        """Above 0 for each label that is given."""
        thresholds = np.array(self.spec.options.get("thresholds") or 0.5)
        return logits - np.log(thresholds / (1 - thresholds))

    def _marks(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[examples, labels] what is true, and what is predicted."""
        return self.training_targets(targets) > 0, self._margins(logits) > 0

    def metrics(self, logits: np.ndarray, targets: np.ndarray) -> Metrics:
        from sklearn.metrics import multilabel_confusion_matrix

        true, found = self._marks(logits, targets)
        matrices = multilabel_confusion_matrix(true, found)  # [labels, truth, said]
        return self._scores(true, found) | {"confusion_matrix": matrices.tolist()}

    def _correctness(self, logits: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
        from scipy.sparse import csr_array

        true, found = self._marks(logits, targets)
        return csr_array(true, dtype=float), csr_array(found, dtype=float)

    def calibration_error(self, logits: np.ndarray, targets: np.ndarray) -> float | None:
        return calibration_error(self.soft_targets(logits), self.training_targets(targets) > 0)

    def errors(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (self._margins(logits) * (1 - 2 * self.training_targets(targets))).max(axis=1)

    def label_of(self, target: np.ndarray) -> Any:
        return [self.labels[index] for index in target[target >= 0]]

    def score_name(self, is_weighted: bool) -> str:
        return "macro_f1"

    def constant_score(self, metrics: Metrics, name: str) -> float:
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


def _flags(values: list[Any]) -> list[list[bool]] | None:
    """A column of lists such as `[0, 1, 1]`, with a place for each label; otherwise None."""
    rows = [
        [YES_OR_NO.get(name.lower().rstrip(".")) for name in names_in(value)] for value in values
    ]
    if len({len(row) for row in rows}) > 1 or len(rows[0]) < 2 or any(None in x for x in rows):
        return None
    return [list(map(bool, row)) for row in rows]


def _refuse_uneven_flags(table: Table, values: list[Any]) -> None:
    """Read as names, `[0, 1, 1]` would give every row the labels 0 and 1."""
    rows = [names_in(value) for value in values]
    longest = max(rows, key=len)
    if len(longest) > 2 and _flags([longest]):
        odd = next(i for i, x in enumerate(rows) if len(x) < len(longest) or not _flags([x]))
        raise UserError(
            f"{table.where(odd)}: the list has another length or other values than the rest, which "
            f"each hold {len(longest)} of 0 and 1. Fix or remove the row."
        )


def _ask_about_joined_labels(table: Table, values: list[Any]) -> None:
    """`a;x`, `a;y` and `b;x` may be three classes, or four labels of which none stands alone."""
    cells = dict.fromkeys(map(as_name, values))
    numeric = re.compile(r"-?[\d.]+,\d+|[\[(].*")  # a decimal comma, or a range
    parts = {cell: set(names_in(cell)) for cell in cells if not numeric.fullmatch(cell)}
    uses = collections.Counter(name for names in parts.values() if len(names) > 1 for name in names)
    shared = {name for name, count in uses.items() if count > 1}
    joined = [cell for cell, names in parts.items() if len(names) > 1 and names & shared]
    if not joined:
        return
    message = (
        f"{table.source.path}: the label {joined[0]!r} looks like several. Say what it is, with "
        "--task=multi_label or --task=classification."
    )
    if not all(re.fullmatch(r"[^,;|]+(, [^,;|]+)+", cell) for cell in joined):
        raise UserError(message)
    if not uses.keys() & cells:  # as in `Lyon, France`, which is more often one name
        log.warning("%s It is taken as one class.", message)


def _are_lists(values: list[Any]) -> bool:
    """As pandas and NumPy write them into cells. Pairs such as `[0, 10]` may be named ranges."""
    cells = [name for name in map(as_name, values) if name]
    if not cells or not all(map(WRITTEN_LIST.fullmatch, cells)):
        return False
    are_quoted = any(re.search("['\"]", cell) for cell in cells)
    return are_quoted or bool(_flags(cells)) or len({len(names_in(cell)) for cell in cells}) > 1


TASK = MultiLabel

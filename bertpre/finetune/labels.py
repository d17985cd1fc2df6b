"""Tells the task from the labels, and turns labels into targets."""

import logging
import math
import re
import unicodedata
from typing import Any

import numpy as np

from bertpre.errors import UserError, suggest
from bertpre.export.saved import TaskHead
from bertpre.finetune.table import Table

log = logging.getLogger(__name__)

_MOST_NUMBERED_CLASSES = 20
_SEPARATORS = re.compile(r"[,;|]")
_WRITTEN_LIST = re.compile(r"\[\s*(['\"].*['\"]|[\d., ]*)\s*\]")
_LIST_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([\d.]+)")
_MISSING = {"NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null"}
_YES_OR_NO = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}


def _name(value: Any) -> str:
    """1, 1.0 and " 1" are one label."""
    text = "" if value is None or value != value else str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", text))


def _number(name: str) -> float | None:
    """A decimal comma counts, unless it could be a thousands separator."""
    if re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", name):
        name = name.replace(",", ".")
    try:
        return float(name) if math.isfinite(float(name)) else None
    except ValueError:
        return None


def _names(value: Any) -> list[str]:
    """The labels in a list, or in a cell such as `a,b` or `['a', 'b']`."""
    if not isinstance(value, list) and _WRITTEN_LIST.fullmatch(_name(value)):
        value = ["".join(parts) for parts in _LIST_ITEM.findall(_name(value))]
    elif not isinstance(value, list):
        value = [part.strip(" '\"") for part in _SEPARATORS.split(_name(value).strip("[]"))]
    return [name for name in map(_name, value) if name]


def _flags(values: list[Any]) -> list[list[bool]] | None:
    """A column of lists such as `[0, 1, 1]`, with a place for each label; otherwise None."""
    rows = [
        [_YES_OR_NO.get(name.lower().rstrip(".")) for name in _names(value)] for value in values
    ]
    if len({len(row) for row in rows}) > 1 or len(rows[0]) < 2 or any(None in x for x in rows):
        return None
    return [list(map(bool, row)) for row in rows]


def _refuse_uneven_flags(table: Table, values: list[Any]) -> None:
    """Read as names, `[0, 1, 1]` would give every row the labels 0 and 1."""
    rows = [_names(value) for value in values]
    longest = max(rows, key=len)
    if len(longest) > 2 and _flags([longest]):
        odd = next(i for i, x in enumerate(rows) if len(x) < len(longest) or not _flags([x]))
        raise UserError(
            f"{table.where(odd)}: the list has another length or other values than the rest, which "
            f"each hold {len(longest)} of 0 and 1. Mend or remove the row."
        )


def _are_lists(values: list[Any]) -> bool:
    """As pandas and NumPy write them into cells. Pairs such as `[0, 10]` may be named ranges."""
    cells = [name for name in map(_name, values) if name]
    if not cells or not all(map(_WRITTEN_LIST.fullmatch, cells)):
        return False
    are_quoted = any(re.search("['\"]", cell) for cell in cells)
    return are_quoted or bool(_flags(cells)) or len({len(_names(cell)) for cell in cells}) > 1


def _may_be_lists(names: set[str]) -> bool:
    """Whether `1,2` could be the labels 1 and 2, and not a decimal comma."""
    lists = [_names(name) for name in names if "," in name]
    are_halves = all(parts[-1] == "5" for parts in lists)
    return not are_halves and all(len(set(parts) & names) == len(parts) for parts in lists)


def _in_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (_number(name) is None, _number(name) or 0, name))


def _guess_task(table: Table, columns: list[str]) -> str:
    values = table.column(columns[0])
    if len(columns) > 1 or any(isinstance(x, list) for x in values):
        return "multi_label"
    if _are_lists(values):
        return "multi_label"
    names = {_name(value) for value in values} - {""}
    if unclear := sorted(x for x in names if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", x)):
        raise UserError(
            f"{table.source.path}: the comma in the label {unclear[0]!r} may mark decimals or "
            "thousands. Write it with a point or with no mark, or give --task=classification."
        )
    numbers = [number for name in names if (number := _number(name)) is not None]
    if len(numbers) > 0.5 * len(names) and not _may_be_lists(names):
        if any(number % 1 for number in numbers):
            return "regression"
        if len(numbers) > _MOST_NUMBERED_CLASSES:
            raise UserError(
                f"{table.source.path}: the labels are {len(numbers)} different whole numbers. "
                "Say what they are, with --task=classification or --task=regression."
            )
    if combined := [name for name in names if len(_names(name)) > 1 and names & set(_names(name))]:
        raise UserError(
            f"{table.source.path}: the label {combined[0]!r} looks like several. Say what it is, "
            "with --task=multi_label or --task=classification."
        )
    return "classification"


def describe_task(table: Table, columns: list[str], task: str | None) -> tuple[str, list[str]]:
    """The task, and the names of the model's outputs."""
    is_guessed, task = not task, task or _guess_task(table, columns)
    if len(columns) > 1 and task != "multi_label":
        raise UserError(f"--task={task} takes one --label_column.")
    if task == "regression" or len(columns) > 1:
        return task, columns
    values = table.column(columns[0])
    if task == "multi_label" and (flags := _flags(values)):
        log.info("Each list has a place for every label, so the labels are numbered from 0.")
        labels = [str(place) for place in range(len(flags[0]))]
    elif task == "multi_label":
        _refuse_uneven_flags(table, values)
        labels = _in_order({name for value in values for name in _names(value)})
    else:
        labels = _in_order({_name(value) for value in values} - {""})
    numbered = [label for label in labels if _number(label) is not None]
    if is_guessed and len(numbered) > 1 and set(labels) <= {*numbered, *_MISSING}:
        labels = numbered  # the others are refused with their rows
    if len(labels) < 2:
        raise UserError(
            f"{table.source.path}: the column {columns[0]!r} has fewer than two labels."
        )
    if len({label.casefold() for label in labels}) < len(labels):
        log.warning("Some labels differ only in case, and count as different: %s", labels[:20])
    return task, labels


def read_targets(table: Table, columns: list[str], head: TaskHead) -> np.ndarray:
    """[rows, outputs] One-hot, many-hot, or the number to predict."""
    found = table.find(columns, "label_column")
    targets = np.zeros((len(table.rows), len(head.labels)))
    index_of = {label: index for index, label in enumerate(head.labels)}

    def refuse(row: int, name: str, fault: str) -> UserError:
        what = f"the label {name!r} {fault}" if name else "the label is empty."
        return UserError(f"{table.where(row)}: {what} Mend or remove the row.")

    flags = _flags(table.column(found[0])) if head.task == "multi_label" else None
    if flags and head.labels == [str(place) for place in range(len(flags[0]))]:
        return np.array(flags, float)
    for position, column in enumerate(found):
        for row, value in enumerate(table.column(column)):
            name = _name(value)
            if head.task == "regression" or len(found) > 1:
                is_number = head.task == "regression"
                number = _number(name) if is_number else _YES_OR_NO.get(name.lower())
                if number is None:
                    raise refuse(row, name, "is not a number." if is_number else "is not 0 or 1.")
                targets[row, position] = number
                continue
            # A row that truly has none of the labels says so with an empty list.
            for label in _names(value) if head.task == "multi_label" and name else [name]:
                if label in _MISSING and label not in index_of:
                    raise refuse(row, label, "stands for a missing value, unless --task is given.")
                if label not in index_of:
                    raise refuse(row, label, f"is not in the training file. {_near(label, head)}")
                targets[row, index_of[label]] = 1
    return targets


def _near(label: str, head: TaskHead) -> str:
    return suggest(label, head.labels).removesuffix("See --help.")


def class_weights(spec: str | None, head: TaskHead, targets: np.ndarray) -> np.ndarray:
    """[outputs] For multi-label, each weighs the label's positive rows against its negative."""
    weights = np.ones(len(head.labels), np.float32)
    if spec and head.task == "regression":
        raise UserError("--class_weights does not apply to regression.")
    if spec == "balanced":
        counts = np.maximum(targets.sum(axis=0), 1)
        if head.task == "multi_label":
            return (np.maximum(len(targets) - counts, 1) / counts).astype(np.float32)
        return (len(targets) / (len(counts) * counts)).astype(np.float32)
    for part in spec.split(",") if spec else []:
        label, _, number = map(str.strip, part.rpartition("="))
        if label not in head.labels or (_number(number) or 0) <= 0:
            raise UserError(
                f"--class_weights: {part!r} is not a label and a weight above 0. Write balanced, "
                f"or as in {head.labels[0]}=3,{head.labels[1]}=1."
            )
        weights[head.labels.index(label)] = float(number)
    return weights

"""Writes a table back with the model's predictions beside its own columns."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bertpre.corpus.tables import Row
from bertpre.errors import UserError
from bertpre.export.saved import TaskHead
from bertpre.finetune.scores import decisions, probabilities

log = logging.getLogger(__name__)

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def predictions(logits: np.ndarray, head: TaskHead) -> list[Row]:
    """For each row: `prediction`, and `probability_LABEL` for each label."""
    if head.task == "regression":
        return [{"prediction": float(f"{value:.7g}")} for value in logits[:, 0]]
    rows = []
    for chosen, shares in zip(decisions(logits, head), probabilities(logits, head), strict=True):
        labels = [head.labels[index] for index in np.flatnonzero(chosen)]
        named = zip(head.labels, shares.tolist(), strict=True)
        rows.append(
            {"prediction": labels if head.task == "multi_label" else labels[0]}
            | {f"probability_{label}": round(share, 6) for label, share in named}
        )
    return rows


def beside(rows: list[Row], added: list[Row]) -> list[Row]:
    """The input's own columns are never replaced: ours take a suffix instead."""
    taken, suffix = {name for row in rows for name in row}, ""
    while any(name + suffix in taken for name in added[0]):
        suffix += "_new"
    if suffix:
        log.warning("The input has such columns already, so the new ones end in %s.", suffix)
    renamed = ({name + suffix: value for name, value in row.items()} for row in added)
    return [row | new for row, new in zip(rows, renamed, strict=True)]


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _delimited(rows: list[Row], delimiter: str) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _json_lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


_FORMATTERS: dict[str, Callable[[list[Row]], str]] = {
    ".csv": lambda rows: _delimited(rows, ","),
    ".tsv": lambda rows: _delimited(rows, "\t"),
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
}


def formatter_for(path: Path) -> Callable[[list[Row]], str]:
    if path.suffix.lower() not in _FORMATTERS:
        raise UserError(f"--output_file={path} must end in .csv, .tsv or .jsonl.")
    return _FORMATTERS[path.suffix.lower()]

"""Writes a table back with the model's predictions beside its own columns."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertpre.corpus.tables import Row
from bertpre.errors import UserError

log = logging.getLogger(__name__)

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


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
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    header = dict(zip(columns, columns, strict=True))
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in [header, *rows])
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

"""Writes a table back with predictions beside its own columns, or vectors, a part at a time."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bertpre.corpus.tables import Row
from bertpre.errors import UserError

log = logging.getLogger(__name__)

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


Formatter = Callable[[list[Row], list[str]], str]  # of rows, given all the columns


def write_predictions(
    file: BinaryIO, suffix: str, columns: list[str], parts: Iterable[tuple[list[Row], list[Row]]]
) -> None:
    """Each part is rows of the input, which has these `columns`, and what to add to each."""
    format_rows, names = _FORMATTERS[suffix], dict[str, str]()
    for rows, added in parts:
        if not names:
            names = _free_names(list(added[0]), columns)
            columns = [*columns, *names.values()]
            if format_rows is not _json_lines:
                header = dict(zip(columns, columns, strict=True))
                file.write(format_rows([header], columns).encode(errors="replace"))
        joined = (x | {names[k]: v for k, v in y.items()} for x, y in zip(rows, added, strict=True))
        file.write(format_rows(list(joined), columns).encode(errors="replace"))
        file.flush()


def _free_names(ours: list[str], taken: list[str]) -> dict[str, str]:
    """The input's own columns are never replaced: ours take a suffix instead."""
    suffix = ""
    while any(name + suffix in taken for name in ours):
        suffix += "_new"
    if suffix:
        log.warning("The input has such columns already, so the new ones end in %s.", suffix)
    return {name: name + suffix for name in ours}


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, float):
        return str(value)
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _delimited(rows: list[Row], columns: list[str], delimiter: str) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _json_lines(rows: list[Row], columns: list[str]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


_FORMATTERS: dict[str, Formatter] = {
    ".csv": lambda rows, columns: _delimited(rows, columns, ","),
    ".tsv": lambda rows, columns: _delimited(rows, columns, "\t"),
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
}


def table_suffix(path: Path) -> str:
    if path.suffix.lower() not in _FORMATTERS:
        raise UserError(f"--output_file={path} must end in .csv, .tsv or .jsonl.")
    return path.suffix.lower()


def write_npy(file: BinaryIO, rows: int, parts: Iterable[np.ndarray]) -> int:
    """Parts [some rows, size] as one array. Returns the size."""
    size = 0
    for part in parts:
        if not size:
            size = part.shape[1]
            header = np.lib.format.header_data_from_array_1_0(part) | {"shape": (rows, size)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(part.tobytes())
    return size


def write_json_arrays(file: BinaryIO, parts: Iterable[np.ndarray]) -> None:
    """A vector on each line, with the digits that float32 needs."""
    for part in parts:
        np.savetxt(file, part, "[" + ", ".join(["%.9g"] * part.shape[1]) + "]")
        file.flush()

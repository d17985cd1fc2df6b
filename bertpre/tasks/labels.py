"""Reads a label's cell as people write it: a name, a number, or a list of names."""

import math
import re
import unicodedata
from typing import Any

from bertpre.dataset.table import Table
from bertpre.errors import UserError

_SEPARATORS = re.compile(r"[,;|]")
WRITTEN_LIST = re.compile(r"\[\s*(['\"].*['\"]|[\d., ]*)\s*\]")
_LIST_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([\d.]+)")


def as_name(value: Any) -> str:
    """1, 1.0 and " 1" are one label."""
    text = "" if value is None or value != value else str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", text))


def as_number(name: str) -> float | None:
    """A decimal comma counts, unless it could be a thousands separator."""
    if re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", name):
        name = name.replace(",", ".")
    try:
        return float(name) if math.isfinite(float(name)) else None
    except ValueError:
        return None


def names_in(value: Any) -> list[str]:
    """The labels in a list, or in a cell such as `a,b` or `['a', 'b']`."""
    if not isinstance(value, list) and WRITTEN_LIST.fullmatch(as_name(value)):
        value = ["".join(parts) for parts in _LIST_ITEM.findall(as_name(value))]
    elif not isinstance(value, list):
        value = [part.strip(" '\"") for part in _SEPARATORS.split(as_name(value).strip("[]"))]
    return [name for name in map(as_name, value) if name]


def in_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (as_number(name) is None, as_number(name) or 0, name))


def distinct_names(table: Table, column: str) -> set[str]:
    return {as_name(value) for value in table.column(column)} - {""}


def bad_label(table: Table, row: int, name: str, fault: str) -> UserError:
    what = f"the label {name!r} {fault}" if name else "the label is empty."
    return UserError(f"{table.where(row)}: {what} Fix or remove the row.")

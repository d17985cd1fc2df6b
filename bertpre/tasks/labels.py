"""Reads a label's cell as people write it: a name, a number, or a list of names."""

import collections
import difflib
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from bertpre.dataset.table import MISSING, Table
from bertpre.errors import UserError

log = logging.getLogger(__name__)

YES_OR_NO = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}
_CLASSES_SHOWN = 20
_MOST_CLASSES_COMPARED = 200  # looking for typing mistakes compares each with each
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


def announce_classes(table: Table, rows: list[list[str]]) -> None:
    """Logs the classes with their counts, and warns of those that look like mistakes.

    `rows` holds each row's labels. None is merged or dropped, since `US` and `us` may differ.
    """
    counts = collections.Counter(name for names in rows for name in names if name)
    shown = ", ".join(f"{name} ({n:,})" for name, n in counts.most_common(_CLASSES_SHOWN))
    more = f" and {len(counts) - _CLASSES_SHOWN:,} more" if len(counts) > _CLASSES_SHOWN else ""
    log.info("%s classes: %s%s", f"{len(counts):,}", shown, more)

    def where(name: str) -> str:
        return table.where_all([index for index, names in enumerate(rows) if name in names])

    warn_of_odd_labels(counts, where)


def warn_of_odd_labels(counts: collections.Counter[str], where: Callable[[str], str]) -> None:
    """`where` gives the places of a label."""
    for rare, usual in list(_respellings(counts))[:_CLASSES_SHOWN]:
        log.warning(
            "%s: the label %r looks like another spelling of %r, but is a class of its own. If "
            "they are the same, spell them alike.", where(rare), rare, usual,
        )  # fmt: skip
    for name in sorted(counts.keys() & MISSING):
        log.warning(
            "%s: the label %r looks like a missing value. If it is one, label or remove the row.",
            where(name), name,
        )  # fmt: skip


def _respellings(counts: collections.Counter[str]) -> Iterator[tuple[str, str]]:
    """Each label that seems to be a more common one, with that one."""
    usual: dict[str | float, str] = {}
    for name, _ in counts.most_common():
        if usual.setdefault(key := _without_spelling(name), name) != name:
            yield name, usual[key]
        elif len(counts) <= _MOST_CLASSES_COMPARED and not re.search(r"\d|\W$", name):
            common = [other for other in counts if counts[other] >= 10 * counts[name]]
            yield from ((name, x) for x in difflib.get_close_matches(name, common, 1, 0.9))


def _without_spelling(name: str) -> str | float:
    """Signs stay, so `C`, `C++` and `C#` differ, as do `1` and `-1`."""
    bare = unicodedata.normalize("NFKC", name).casefold().strip("'\" ").rstrip(".,;:! ") or name
    if (number := YES_OR_NO.get(bare, as_number(bare))) is not None:
        return number
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)", "", bare)


def bad_label(table: Table, row: int, name: str, fault: str) -> UserError:
    what = f"the label {name!r} {fault}" if name else "the label is empty."
    return UserError(f"{table.where(row)}: {what} Fix or remove the row.")

"""A table's labels, as people write them in a cell: a name, a number, or a list of names."""

import collections
import difflib
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Container, Iterator
from typing import Any

from bertpre.errors import UserError
from bertpre.read.columns import MISSING, ClassName, find_name, label_cell, nested
from bertpre.read.tables import Table

log = logging.getLogger(__name__)

YES_OR_NO = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}
_CLASSES_SHOWN = 20
_MOST_CLASSES_COMPARED = 200  # looking for typing mistakes compares each with each
_SEPARATORS = re.compile(r"[,;|]")
_HASH_MARK = re.compile(r"(?<=\w)#(?=\w)")  # doccano's separator, which `C#` and `#1` are not
_WRITTEN_LIST = re.compile(r"\[\s*(['\"].*['\"]|[\d.,\s]*)\s*\]", re.DOTALL)
_LIST_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([\d.]+)")
_MOST_LABELS = 10_000
_LOOKS_LIKE_SEVERAL = (
    "{}: the label {!r} looks like several. Say what it is, with --task=multi_label or "
    "--task=classification."
)
_MOST_NUMBERED_CLASSES, _MOST_CODES, _ROWS_FOR_EACH_CODE = 20, 100, 5
_AMOUNTS = ("score", "rating", "similarity", "similarity_score", "relatedness")  # columns


def listed_cells(table: Table, column: str) -> list[Any]:
    """A row that truly has none of the labels says so with an empty list."""
    return [label_cell(row, column) for row in table.rows]


def single_cells(table: Table, column: str) -> list[Any]:
    """A list of one label is that label, and an empty list is no label."""
    return [
        next(iter(x), None) if isinstance(x := nested(value), list) and len(x) < 2 else value
        for value in listed_cells(table, column)
    ]


def spelled(value: Any) -> str:
    text = "" if value is None or value != value else str(value).strip()
    return unicodedata.normalize("NFC", text)


def as_name(value: Any) -> str:
    """1, 1.0 and " 1" are one label."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", spelled(value))


def as_number(name: str) -> float | None:
    """A decimal comma counts, unless it could be a thousands separator."""
    if re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", name):
        name = name.replace(",", ".")
    try:
        return float(name) if math.isfinite(float(name)) else None
    except ValueError:
        return None


def names_in(value: Any, known: Container[str] = ()) -> list[str]:
    """The labels in a list, or in a cell such as `a,b`, `a#b` or `['a', 'b']`."""
    if not isinstance(value, list) and _WRITTEN_LIST.fullmatch(spelled(value)):
        value = ["".join(parts) for parts in _LIST_ITEM.findall(spelled(value))]
    elif not isinstance(value, list):
        parts = [part.strip(" '\"") for part in _SEPARATORS.split(spelled(value).strip("[]"))]
        value = [y for x in parts for y in ([x] if x in known else _HASH_MARK.split(x))]
    return [name for name in map(spelled, value) if name]


def as_flags(values: list[Any]) -> list[list[bool]] | None:
    """A column of lists such as `[0, 1, 1]`, with a place for each label; otherwise None."""
    rows = [
        [YES_OR_NO.get(as_name(name).lower().rstrip(".")) for name in names_in(value)]
        for value in values
    ]
    if len({len(row) for row in rows}) > 1 or len(rows[0]) < 2 or any(None in x for x in rows):
        return None
    return [list(map(bool, row)) for row in rows]


def bad_label(table: Table, row: int, name: str, fault: str) -> UserError:
    what = f"the label {name!r} {fault}" if name else "the label is empty."
    return UserError(f"{table.where(row)}: {what} Fix or remove the row.")


# Which task they are for. Labels that are unclear are refused.


def are_several(table: Table, column: str) -> bool:
    values = listed_cells(table, column)
    if all(len(x) < 2 for x in map(nested, values) if type(x) is list):
        values = single_cells(table, column)
    if any(isinstance(x, list) for x in values) or _are_lists(values):
        return True
    cells = set(map(as_name, values))
    if any("#" in x and len(parts := names_in(x)) > 1 and cells & set(parts) for x in cells):
        return True  # as doccano joins them
    _ask_about_joined_labels(table, values)
    return False


def _are_lists(values: list[Any]) -> bool:
    """As pandas and NumPy write them into cells. Pairs such as `[0, 10]` may be named ranges."""
    cells = [name for name in map(as_name, values) if name]
    if not cells or not all(map(_WRITTEN_LIST.fullmatch, cells)):
        return False
    are_quoted = any(re.search("['\"]", cell) for cell in cells)
    return are_quoted or bool(as_flags(cells)) or len({len(names_in(cell)) for cell in cells}) > 1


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
    message = _LOOKS_LIKE_SEVERAL.format(table.name, joined[0])
    if not all(re.fullmatch(r"[^,;|]+(, [^,;|]+)+", cell) for cell in joined):
        raise UserError(message)
    if not uses.keys() & cells:  # as in `Lyon, France`, which is more often one name
        log.warning("%s It is taken as one class.", message)


def are_amounts(table: Table, columns: list[str]) -> bool:
    cells = single_cells(table, columns[0])
    names = set(map(as_name, cells)) - {""}
    if any(isinstance(x, ClassName) for x in cells):  # the file says that they are classes
        return False
    if unclear := sorted(x for x in names if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", x)):
        raise UserError(
            f"{table.name}: the comma in the label {unclear[0]!r} may mark decimals or "
            "thousands. Write it with a point or with no mark, or give --task=classification."
        )
    numbers = [number for name in names if (number := as_number(name)) is not None]
    if len(numbers) <= 0.5 * len(names) or _may_be_lists(names):
        return False
    has_fractions = any(number % 1 for number in numbers)
    if not has_fractions and len(numbers) > _MOST_NUMBERED_CLASSES:
        raise UserError(
            f"{table.name}: the labels are {len(numbers)} different whole numbers. "
            "Say what they are, with --task=classification or --task=regression."
        )
    decimals = {x for x in map(spelled, cells) if "." in x}
    values = collections.Counter(map(as_number, decimals))
    codes = [x for x in decimals if as_number(x) and values[as_number(x)] > 1]
    codes = codes if len(values) <= _MOST_NUMBERED_CLASSES else []
    if _repeat_like_codes(numbers, len(cells)) and not find_name(columns, _AMOUNTS):
        codes = codes or list(decimals)
    if has_fractions and (codes := codes or [x for x in names if re.match(r"0\d", x)]):
        raise UserError(
            f"{table.name}: labels such as {min(codes)!r} may be codes or amounts. Say what "
            "they are, with --task=classification or --task=regression."
        )
    return has_fractions


def _repeat_like_codes(numbers: list[float], rows: int) -> bool:
    """As 1.1, 1.2 and 2.3 do. Codes begin at 1, and a scale goes in halves or quarters."""
    are_few = len(numbers) <= min(_MOST_CODES, rows / _ROWS_FOR_EACH_CODE)
    return are_few and min(numbers) >= 1 and any(number % 0.25 for number in numbers)


def _may_be_lists(names: set[str]) -> bool:
    """Whether `1,2` could be the labels 1 and 2, and not a decimal comma."""
    lists = [names_in(name) for name in names if "," in name]
    are_halves = all(parts[-1] == "5" for parts in lists)
    return not are_halves and all(len(set(parts) & names) == len(parts) for parts in lists)


def refuse_combined_classes(table: Table, column: str) -> None:
    """Such as `a,b`, where `a` is a class too."""
    names = set(map(as_name, single_cells(table, column))) - {""}
    if combined := [x for x in names if len(names_in(x)) > 1 and names & set(names_in(x))]:
        raise UserError(_LOOKS_LIKE_SEVERAL.format(table.name, combined[0]))


# The classes of a training file


def find_classes(table: Table, column: str, rows: list[list[str]], is_guessed: bool) -> list[str]:
    """From each row's spellings. Among codes such as 401.9, 250.0 is not 250.00."""
    merged = [list(map(as_name, names)) for names in rows]
    are_codes = any(re.fullmatch(r"\d+\.\d+", name) for names in merged for name in names)
    rows = rows if are_codes else merged
    announce_classes(table, rows)
    found = {name for names in rows for name in names if name}
    numbered = {name for name in found if as_number(name) is not None}
    if is_guessed and len(numbered) > 1 and found <= numbered | MISSING:
        found = numbered  # the others are refused with their rows
    if len(found) < 2:
        raise UserError(f"{table.name}: the column {column!r} has fewer than two labels.")
    if len(found) > _MOST_LABELS:
        raise UserError(
            f"{table.name}: the column {column!r} has {len(found):,} labels, and the "
            f"most is {_MOST_LABELS:,}. Check --label_column, or use --task=embedding."
        )
    return sorted(found, key=lambda name: (as_number(name) is None, as_number(name) or 0, name))


def refuse_uneven_flags(table: Table, values: list[Any]) -> None:
    """Read as names, `[0, 1, 1]` would give every row the labels 0 and 1."""
    rows = [names_in(value) for value in values]
    longest = max(rows, key=len)
    if len(longest) > 2 and as_flags([longest]):
        odd = next(i for i, x in enumerate(rows) if len(x) < len(longest) or not as_flags([x]))
        raise UserError(
            f"{table.where(odd)}: the list has another length or other values than the rest, which "
            f"each hold {len(longest)} of 0 and 1. Fix or remove the row."
        )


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

"""What the readers of tags, questions and related texts share: fields by their usual names."""

import ast
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bertpre.config import ReadingConfig
from bertpre.corpus import tables
from bertpre.corpus.formats import detect_format
from bertpre.corpus.source import Source
from bertpre.errors import UserError

log = logging.getLogger(__name__)

_ROWS_TO_GUESS_FROM = 50
_PLACES_NAMED = 3


def open_source(name: str | Path, config: ReadingConfig, flag: str) -> Source:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--{flag}: {name} is not a file. Check the path.")
    return Source(path, config)


def first_rows(source: Source) -> list[tables.Row]:
    """For guessing from. A file that is not a table, or is broken, has none."""
    try:
        read = tables.TABLE_READERS.get(detect_format(source))
        numbered = list(itertools.islice(read(source), _ROWS_TO_GUESS_FROM)) if read else []
    except UserError:
        return []
    return [row for _, row in tables.by_rows(numbered)]


def plain_name(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence-1` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def find_name(names: Iterable[str], usual: Sequence[str]) -> str | None:
    """The first of the `usual` names that is among `names`, as it is spelled there."""
    spelled = {plain_name(name): name for name in names}
    return next((spelled[x] for x in map(plain_name, usual) if x in spelled), None)


def field(record: object, *usual: str) -> Any:
    """The value under the first of the `usual` names, or None."""
    if not isinstance(record, dict):
        return None
    if usual[0] in record:
        return record[usual[0]]
    name = find_name(map(str, record), usual)
    return None if name is None else record.get(name)


def nested(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON, or as pandas prints it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def whole_number(value: object) -> int | None:
    """12 from 12, 12.0 and "12"."""
    match = re.fullmatch(r"(-?[0-9]{1,15})([.,]0*)?", str(value).strip())
    return int(match[1]) if match else None


def some_of(places: Sequence[str]) -> str:
    more = len(places) - _PLACES_NAMED
    return "; ".join(places[:_PLACES_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def warn_of(what: str, places: Sequence[str]) -> None:
    """Says what was changed or left out, and where, if anything was."""
    if places:
        log.warning("%s: %s.", what, some_of(places))

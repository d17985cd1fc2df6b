"""A table, whole or in parts, and the choice of its text and label columns."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from bertpre.config import ReadingConfig
from bertpre.corpus import tables
from bertpre.corpus.delimited import TEXT_NAMES
from bertpre.corpus.formats import detect_format
from bertpre.corpus.sentences import clean
from bertpre.corpus.source import Source
from bertpre.errors import UserError

log = logging.getLogger(__name__)

_LABEL_NAMES = {
    *("label", "labels", "gold_label", "target", "class", "category", "topic", "sentiment"),
    *("score", "rating", "y", "라벨", "레이블"),
}
_PAIR_NAMES = [("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")]
_ROWS_TO_GUESS_FROM = 500
_ROWS_NAMED = 5
_ROWS_IN_A_PART, _CHARACTERS_IN_A_PART = 4096, 1 << 22
_PADDED = ("csv", "tsv", "xlsx", "fasttext")  # formats whose files often end in empty rows
# What pandas, R, databases and spreadsheets write where there is no value.
MISSING = frozenset({"NA", "N/A", "#N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})


@dataclasses.dataclass(frozen=True)
class Table:
    source: Source
    numbers: list[int]  # each row's line, or its place in a JSON array or Parquet file
    rows: list[tables.Row]

    def where(self, index: int) -> str:
        return f"{self.source.path}, {self.source.unit} {self.numbers[index]}"

    def where_all(self, indexes: Sequence[int]) -> str:
        if len(indexes) == 1:
            return self.where(indexes[0])
        numbers = ", ".join(str(self.numbers[index]) for index in indexes[:_ROWS_NAMED])
        more = f" and {len(indexes) - _ROWS_NAMED:,} more" if len(indexes) > _ROWS_NAMED else ""
        return f"{self.source.path}, {self.source.unit}s {numbers}{more}"

    def find(self, names: list[str], flag: str) -> list[str]:
        sample = self.rows[:_ROWS_TO_GUESS_FROM]
        return [tables.find_column(self.source, sample, name, flag) for name in names]

    def column(self, name: str) -> list[Any]:
        return [tables.cell(row, name) for row in self.rows]

    def texts(self, columns: list[str]) -> list[list[str]]:
        """One list for each column, cleaned as pretraining text is."""
        return self.cleaned(self.find(columns, "text_column"))

    def cleaned(self, found: list[str]) -> list[list[str]]:
        """As `texts`, for columns that are known to be the table's."""
        texts = [[clean(tables.text_of(x))[0] for x in self.column(name)] for name in found]
        for name, column in zip(found, texts, strict=True):
            if empty := [index for index, text in enumerate(column) if not text]:
                log.warning(
                    "%s: no text in the column %r. Such a row is used as it is: fill it in, or "
                    "remove it.", self.where_all(empty), name,
                )  # fmt: skip
            if missing := [i for i, text in enumerate(column) if text in MISSING or text == "None"]:
                log.warning(
                    "%s: the column %r holds %r, which looks like a missing value. It is used as "
                    "text: fill it in, or remove the row.",
                    self.where_all(missing), name, column[missing[0]],
                )  # fmt: skip
        return texts


def _is_filled(value: object) -> bool:
    return bool(tables.text_of(value).strip())


def read_table(name: str, config: ReadingConfig, flag: str, lines_are_rows: bool = False) -> Table:
    """`lines_are_rows` is for results that must line up with their input: empty rows before the
    last one stay, and plain text is a table whose one column is `text`."""
    source = _open(name, config, flag, lines_are_rows)
    numbered = list(_numbered_rows(source))
    _report_faults(source, flag, len(numbered))
    return _table(source, numbered)


def _table(source: Source, numbered: list[tuple[int, tables.Row]]) -> Table:
    return Table(source, [number for number, _ in numbered], [row for _, row in numbered])


def _open(name: str, config: ReadingConfig, flag: str, lines_are_rows: bool) -> Source:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--{flag}: {name} is not a file. Name a table, such as a CSV file.")
    return Source(path, config, keeps_empty_rows=lines_are_rows)


def _numbered_rows(source: Source) -> tables.Rows:
    kind = source.guesses["input_format"] = detect_format(source)
    if kind not in tables.TABLE_READERS:
        if not source.keeps_empty_rows:
            raise UserError(f"{source.path} is not a table. If it is one, name its --input_format.")
        yield from ((n, {"text": line.rstrip("\n")}) for n, line in source.lines(whole=True))
        return
    rows, waiting = tables.TABLE_READERS[kind](source), []  # empty rows wait for a filled one
    for numbered in itertools.chain(tables.by_rows(list(itertools.islice(rows, 2))), rows):
        waiting.append(numbered)
        if kind not in _PADDED or any(map(_is_filled, numbered[1].values())):
            yield from waiting
            waiting.clear()


def _report_faults(source: Source, flag: str, rows: int) -> None:
    path = source.path
    for reason, count in source.dropped.items():
        line = source.first_dropped.get(reason)
        if reason in ("broken lines", "undecodable lines"):  # rows would go missing, or shift
            raise UserError(f"{path} has {count} {reason}, the first at line {line}. Fix them.")
        log.warning("%s: left out %s: %d, the first at line %s.", path, reason, count, line)
    for message, number in source.doubts.items():
        log.warning("%s, %s %d: %s", path, source.unit, number, message)
    if not rows:
        raise UserError(f"--{flag}: {path} has no rows.")


class Parts(NamedTuple):
    """A table that is never in memory at once."""

    tables: Iterator[Table]
    rows: int
    columns: list[str]  # of any row


def read_parts(name: str, config: ReadingConfig, flag: str) -> Parts:
    """As `read_table` with `lines_are_rows`. A first pass refuses damage before any work."""
    source, count, columns = _open(name, config, flag, True), 0, dict[str, Any]()
    for _, row in _numbered_rows(source):
        count += 1
        columns |= row
    _report_faults(source, flag, count)
    source = _open(name, config, flag, True)
    return Parts(_in_parts(source, _numbered_rows(source)), count, list(columns))


class _Memory(NamedTuple):
    """What a `Table` needs of a `Source`."""

    path: str
    config: ReadingConfig
    unit: str = "row"


def parts_in_memory(
    rows: Iterable[tables.Row], name: str, text_column: str | None
) -> Iterator[Table]:
    source = _Memory(f"`{name}`", ReadingConfig(text_column=text_column))
    return _in_parts(cast(Source, source), enumerate(rows, 1))


def _in_parts(source: Source, rows: tables.Rows) -> Iterator[Table]:
    part, size = [], 0
    for numbered in rows:
        part.append(numbered)
        size += sum(len(x) for x in numbered[1].values() if isinstance(x, str))
        is_large = size >= _CHARACTERS_IN_A_PART and len(part) >= _ROWS_TO_GUESS_FROM
        if is_large or len(part) == _ROWS_IN_A_PART:
            yield _table(source, part)
            part, size = [], 0
    if part:
        yield _table(source, part)


def choose_label_columns(table: Table, given: str) -> list[str]:
    if given:
        return table.find(given.split(","), "label_column")
    names = tables.column_names(table.rows[:_ROWS_TO_GUESS_FROM])
    known = [name for name in names if name.lower() in _LABEL_NAMES]
    plain = [name for name in known if name.lower() in ("label", "labels")]
    if len(plain or known) == 1:
        return plain or known
    raise UserError(
        f"{table.source.path}: it is not clear which column holds the labels. Set --label_column "
        f"to one of: {', '.join(names)}. With no labels, `finetune` takes --task=embedding."
    )


def choose_text_columns(
    table: Table, labels: list[str], trained_on: Sequence[str] = ()
) -> list[str]:
    """One column, or the two of a pair. Columns named as those `trained_on` are taken first."""
    names = {name.casefold() for name in tables.column_names(table.rows[:_ROWS_TO_GUESS_FROM])}
    if trained_on and not table.source.config.text_column:
        if all(map(str.isdecimal, trained_on)):
            if columns := _numbered_text_columns(table, trained_on):
                _announce(table, columns)
                return columns
        elif names >= set(map(str.casefold, trained_on)):
            return list(trained_on)
    columns = _guess_text_columns(table, labels)
    if trained_on and len(columns) != len(trained_on):
        raise UserError(
            f"The model reads {' and '.join(trained_on)}. Name as many columns of "
            f"{table.source.path} with --text_column."
        )
    if not labels and (len(names) > 1 or not names <= {*TEXT_NAMES, "1"}):
        _announce(table, columns)
    return columns


def _announce(table: Table, columns: list[str]) -> None:
    first = next(filter(None, map(tables.text_of, table.column(columns[0]))), "")
    names = [f"column {x}" if x.isdecimal() else f"the column headed {x!r}" for x in columns]
    log.info(
        "The text is in %s, which begins %r. --text_column chooses another.",
        " and ".join(names), first[:40],
    )  # fmt: skip


def _numbered_text_columns(table: Table, trained_on: Sequence[str]) -> list[str]:
    """A column's number says little about another file, which may have ids or lack the labels.

    So it is kept only where it holds text here too. Returns nothing if it takes a fresh guess.
    """
    lengths = tables.prose_lengths(table.rows[:_ROWS_TO_GUESS_FROM])
    longest = sorted(lengths, key=lambda name: -lengths[name])[: len(trained_on)]
    prose = [name for name in lengths if lengths[name] >= tables.SHORTEST_UNNAMED_TEXT]
    if set(longest) == set(trained_on):
        return list(trained_on)
    if set(trained_on) <= set(prose):
        log.warning(
            "%s: the model was trained on column %s, which is used, but column %s has longer "
            "text. If that is the one, name it with --text_column.",
            table.source.path, " and ".join(trained_on),
            next(name for name in longest if name not in trained_on),
        )  # fmt: skip
        return list(trained_on)
    if len(prose) == len(trained_on) == 2:
        return prose if int(trained_on[0]) < int(trained_on[1]) else prose[::-1]
    return []


def _guess_text_columns(table: Table, labels: list[str]) -> list[str]:
    sample = table.rows[:_ROWS_TO_GUESS_FROM]
    if not table.source.config.text_column:
        sample = [{k: v for k, v in row.items() if k not in labels} for row in sample]
        lengths = tables.prose_lengths(sample)
        names = {name.lower(): name for name in sorted(lengths, key=lambda x: -lengths[x])}
        longest = next(iter(names), "")
        stem = re.sub(r"[12]$|(?<=[_ ])[ab]$", "", longest)
        for pair in [(f"{stem}1", f"{stem}2"), (f"{stem}a", f"{stem}b"), *_PAIR_NAMES]:
            if longest in pair and names.keys() >= set(pair):
                return [names[name] for name in pair]
    columns = tables.choose_text_columns(table.source, sample)
    if both := [name for name in columns if name in labels and table.source.config.text_column]:
        raise UserError(
            f"{table.source.path}: the column {both[0]!r} holds the labels, so the model cannot "
            "read it as text too. Take it out of --text_column, or name another --label_column."
        )
    if len(columns) > 2:
        raise UserError("--text_column takes one column, or the two of a pair.")
    return columns

"""A whole table in memory, and the choice of its text and label columns."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class Table:
    source: Source
    numbers: list[int]  # each row's line, or its place in a JSON array or Parquet file
    rows: list[tables.Row]

    def where(self, index: int) -> str:
        by_line = self.source.guesses["input_format"] not in ("json", "parquet")
        return f"{self.source.path}, {'line' if by_line else 'row'} {self.numbers[index]}"

    def find(self, names: list[str], flag: str) -> list[str]:
        sample = self.rows[:_ROWS_TO_GUESS_FROM]
        return [tables.find_column(self.source, sample, name, flag) for name in names]

    def column(self, name: str) -> list[Any]:
        return [tables.cell(row, name) for row in self.rows]

    def texts(self, columns: list[str]) -> list[list[str]]:
        """One list for each column, cleaned as pretraining text is."""
        found = self.find(columns, "text_column")
        texts = [[clean(tables.text_of(x))[0] for x in self.column(name)] for name in found]
        if empty := [index for index, row in enumerate(zip(*texts, strict=True)) if not any(row)]:
            log.warning("%d rows have no text, the first at %s.", len(empty), self.where(empty[0]))
        return texts


def read_table(name: str, config: ReadingConfig, flag: str, lines_are_rows: bool = False) -> Table:
    """`lines_are_rows` is for results that must line up with their input: empty rows before the
    last one stay, and plain text is a table whose one column is `text`."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--{flag}: {name} is not a file. Name a CSV, TSV or JSON Lines file.")
    source = Source(path, config, keeps_empty_rows=lines_are_rows)
    kind = source.guesses["input_format"] = detect_format(source)
    if kind in tables.TABLE_READERS:
        numbered = tables.by_rows(list(tables.TABLE_READERS[kind](source)))
        while kind in ("csv", "tsv") and numbered and not "".join(numbered[-1][1].values()).strip():
            numbered.pop()
    elif lines_are_rows:
        numbered = [(n, {"text": line.rstrip("\n")}) for n, line in source.lines(whole=True)]
    else:
        raise UserError(f"{path} is not a table. If it is one, name its --input_format.")
    for reason, count in source.dropped.items():
        line = source.first_dropped.get(reason)
        if reason in ("broken lines", "undecodable lines"):  # rows would go missing, or shift
            raise UserError(f"{path} has {count} {reason}, the first at line {line}. Fix them.")
        log.warning("%s: left out %s: %d, the first at line %s.", path, reason, count, line)
    if not numbered:
        raise UserError(f"--{flag}: {path} has no rows.")
    return Table(source, [number for number, _ in numbered], [row for _, row in numbered])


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
        f"to one of: {', '.join(names)}."
    )


def choose_text_columns(
    table: Table, labels: list[str], trained_on: Sequence[str] = ()
) -> list[str]:
    """One column, or the two of a pair. Columns named as those `trained_on` are taken first."""
    names = {name.casefold() for name in tables.column_names(table.rows[:_ROWS_TO_GUESS_FROM])}
    if (
        trained_on
        and not table.source.config.text_column
        and names >= set(map(str.casefold, trained_on))
    ):
        return list(trained_on)
    columns = _guess_text_columns(table, labels)
    if trained_on and len(columns) != len(trained_on):
        raise UserError(
            f"The model reads {' and '.join(trained_on)}. Name as many columns of "
            f"{table.source.path} with --text_column."
        )
    if not labels and (len(names) > 1 or not names <= {*TEXT_NAMES, "1"}):
        log.info("The text is in the column headed %s.", " and ".join(map(repr, columns)))
    return columns


def _guess_text_columns(table: Table, labels: list[str]) -> list[str]:
    sample = [
        {name: value for name, value in row.items() if name not in labels}
        for row in table.rows[:_ROWS_TO_GUESS_FROM]
    ]
    if not table.source.config.text_column:
        lengths = tables.prose_lengths(sample)
        names = {name.lower(): name for name in sorted(lengths, key=lambda x: -lengths[x])}
        longest = next(iter(names), "")
        stem = re.sub(r"[12]$|(?<=[_ ])[ab]$", "", longest)
        for pair in [(f"{stem}1", f"{stem}2"), (f"{stem}a", f"{stem}b"), *_PAIR_NAMES]:
            if longest in pair and names.keys() >= set(pair):
                return [names[name] for name in pair]
    columns = tables.choose_text_columns(table.source, sample)
    if len(columns) > 2:
        raise UserError("--text_column takes one column, or the two of a pair.")
    return columns

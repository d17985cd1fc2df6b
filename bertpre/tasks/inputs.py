"""What a model is to be run on, from a file or from memory, in parts of a bounded size."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from bertpre.config import ReadingConfig
from bertpre.corpus import memory, tables
from bertpre.dataset.labelled import Columns
from bertpre.dataset.spans import join_words
from bertpre.dataset.table import Table, choose_text_columns, parts_in_memory, read_parts
from bertpre.errors import UserError
from bertpre.tasks.base import Row, Task

_ROWS_IN_A_PART = 4096


class Part(NamedTuple):
    rows: list[Row]  # as the input has them
    texts: Columns


class Inputs(NamedTuple):
    parts: Iterator[Part]
    rows: int  # 0 if it is not known
    columns: Sequence[str] = ()  # of a file


def from_file(path: str, reading: ReadingConfig, task: Task | None) -> Inputs:
    """For `task` or, without one, for `embed`."""
    if task and (whole := task.read_inputs(path, reading)):
        rows, texts = whole
        starts = range(0, len(rows), _ROWS_IN_A_PART)
        slices = (slice(start, start + _ROWS_IN_A_PART) for start in starts)
        parts = (Part(rows[x], [column[x] for column in texts]) for x in slices)
        return Inputs(parts, len(rows), list({name: None for row in rows for name in row}))
    found = read_parts(path, reading, "input_file")
    return Inputs(_parts_of(found.tables, task), found.rows, found.columns)


def from_memory(
    texts: Any,
    second_texts: Any = None,
    text_column: str | None = None,
    task: Task | None = None,
    usual_columns: Sequence[str] = (),
) -> Inputs:
    """A text, texts or a table. Without `task`, a table is read by `usual_columns` if it can."""
    first, items = _peek(texts, "texts")
    count = 1 if isinstance(texts, str) else len(texts) if isinstance(texts, Sized) else 0
    if isinstance(first, Mapping):
        if second_texts is not None:
            raise UserError("A table holds both texts of a pair, so leave out `second_texts`.")
        found = parts_in_memory(memory.rows_of(items, "texts"), "texts", text_column)
        return Inputs(_parts_of(found, task, usual_columns), count)
    if text_column:
        raise UserError("`texts` has no columns, so leave out `text_column`.")
    columns = [_checked(items, "texts")]
    if second_texts is not None:
        columns.append(_checked(_peek(second_texts, "second_texts")[1], "second_texts"))
    return Inputs(_parts_of_texts(columns), count)


def _peek(data: Any, name: str) -> tuple[Any, Iterator[Any]]:
    items = iter([data]) if isinstance(data, str) else memory.items_of(data, name)
    for first in items:
        return first, itertools.chain([first], items)
    raise UserError(f"`{name}` is empty. Give one or more texts.")


def _checked(items: Iterable[Any], name: str) -> Iterator[str]:
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise UserError(
                f"`{name}[{index}]` is {repr(item)[:60]}, which is not a text. Fill it in or leave "
                "it out. Pairs go in a table, or in `texts` and `second_texts`."
            )
        yield item


def _parts_of_texts(columns: list[Iterator[str]]) -> Iterator[Part]:
    done = 0
    while any(texts := [list(itertools.islice(x, _ROWS_IN_A_PART)) for x in columns]):
        if len(texts[0]) != len(texts[-1]):
            counts = [
                done + len(x) + sum(1 for _ in y) for x, y in zip(texts, columns, strict=True)
            ]
            raise UserError(f"There are {counts[0]} texts, but {counts[1]} second texts.")
        done += len(texts[0])
        yield Part([], texts)


def _parts_of(
    found: Iterable[Table], task: Task | None, usual: Sequence[str] = ()
) -> Iterator[Part]:
    """The columns are chosen on the first part."""
    columns: list[str] = []
    for table in found:
        columns = columns or table.find(_choose_columns(table, task, usual), "text_column")
        if task and task.reads_raw_text:
            yield Part(table.rows, [_raw_texts(table.column(x)) for x in columns])
        else:
            yield Part(table.rows, table.cleaned(columns))


def _choose_columns(table: Table, task: Task | None, usual: Sequence[str]) -> list[str]:
    names = tables.column_names(table.rows[:1])
    usual = task.usual_columns(names) if task else usual
    if usual and set(usual) <= set(names) and not table.source.config.text_column:
        return list(usual)
    return choose_text_columns(table, [], task.spec.text_columns if task else ())


def _raw_texts(values: list[Any]) -> list[str]:
    """A list is a sentence's words."""
    joined = iter(join_words([list(map(str, x)) for x in values if isinstance(x, list)]))
    return [next(joined) if isinstance(x, list) else tables.text_of(x) for x in values]

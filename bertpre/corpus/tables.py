"""Tables of every format as numbered rows, and the choice of their text column."""

import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bertpre.corpus.delimited import TEXT_NAMES, read_delimited
from bertpre.corpus.json_records import read_json, read_json_lines
from bertpre.corpus.source import Source
from bertpre.corpus.workbook import read_workbook
from bertpre.errors import UserError

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # by line, or by record in JSON, Parquet and Excel files


def _as_rows(records: Iterator[tuple[int, object]]) -> Rows:
    for number, record in records:
        yield number, record if isinstance(record, dict) else {"text": record}


def _fasttext(source: Source) -> Rows:
    """Each word that begins with `__label__` is a label, and the rest of the line is the text."""
    for number, line in source.lines(whole=True):
        if line.strip() or source.keeps_empty_rows:
            labels, text = _FASTTEXT_LABEL.findall(line), _FASTTEXT_LABEL.sub("", line).strip()
            yield number, {"label": labels if len(labels) > 1 else "".join(labels), "text": text}


def _times_as_text(kind: Any) -> Any:
    """The Arrow type, with strings in place of its dates and times."""
    import pyarrow
    from pyarrow import types

    if types.is_struct(kind):
        return pyarrow.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if types.is_map(kind):
        return pyarrow.map_(_times_as_text(kind.key_type), _times_as_text(kind.item_type))
    if types.is_nested(kind):
        return pyarrow.large_list(_times_as_text(kind.value_type))
    return pyarrow.string() if types.is_temporal(kind) else kind


def _python_rows(batch: Any) -> list[Row]:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        columns = [column.cast(_times_as_text(column.type)) for column in batch.columns]
        return batch.from_arrays(columns, batch.schema.names).to_pylist()


def _parquet(source: Source) -> Rows:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise UserError(f"{source.path} is Parquet, which needs: pip install pyarrow") from None
    size, number = source.path.stat().st_size, 0
    with source.open_bytes() as (stream, _):
        try:
            file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                yield from enumerate(_python_rows(batch), number + 1)
                number += batch.num_rows
                source.bytes_read = size * number // max(1, file.metadata.num_rows)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{source.path} is not whole Parquet ({error}). Copy it again."
            ) from None


TABLE_READERS: dict[str, Callable[[Source], Rows]] = {
    "csv": lambda source: read_delimited(source, ","),
    "tsv": lambda source: read_delimited(source, "\t"),
    "jsonl": lambda source: _as_rows(read_json_lines(source)),
    "json": lambda source: _as_rows(read_json(source)),
    "parquet": _parquet,
    "xlsx": read_workbook,
    "fasttext": _fasttext,
}


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _is_column(value: object) -> bool:
    """Whether this is a column as pandas writes it: an object keyed by row numbers."""
    return isinstance(value, dict) and all(map(str.isdigit, value))


def by_rows(numbered: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Transposes a table that is one object of columns, which is pandas' default JSON."""
    columns = numbered[0][1] if len(numbered) == 1 else {}
    if not columns or not all(map(_is_column, columns.values())):
        return numbered
    keys = dict.fromkeys(key for values in columns.values() for key in values)
    rows = ({name: values.get(key) for name, values in columns.items()} for key in keys)
    return list(enumerate(rows, 1))


def _objects_in(value: object) -> list[Row]:
    items = value if isinstance(value, list) else [value]
    return [x for x in items if isinstance(x, dict) and not _is_column(x)]


def cell(row: Row, column: str) -> Any:
    """The value, or None. Case is ignored, and `a.b` reaches into nested objects."""
    if column in row:
        return row[column]
    for name, value in row.items():
        if _key(name) == _key(column):
            return value
        if _key(column).startswith(f"{_key(name)}.") and (inner := _objects_in(value)):
            found = [cell(one, column[len(name) + 1 :]) for one in inner]
            return found[0] if isinstance(value, dict) else found
    return None


def text_of(value: object) -> str:
    """A list of strings is a list of lines."""
    if isinstance(value, list | dict):
        items = value if isinstance(value, list) else value.values()
        return "\n".join(text_of(item) for item in items if isinstance(item, str | list))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None or value != value else str(value)


def column_names(rows: Sequence[Row]) -> list[str]:
    names: dict[str, str] = {}
    for row in rows:
        for name, value in row.items():
            inner = column_names(_objects_in(value))
            for full in [f"{name}.{rest}" for rest in inner] or [name]:
                names.setdefault(_key(full), full)
    return list(names.values())


def find_column(source: Source, rows: Sequence[Row], name: str, flag: str) -> str:
    names = column_names(rows)
    for candidate in names:
        if _key(candidate) == _key(name):
            return candidate
    raise UserError(
        f"{source.path} has no column {name!r}. Set --{flag} to one of: {', '.join(names)}."
    )


SHORTEST_UNNAMED_TEXT = 12
_NOT_PROSE = re.compile(r"\w+://\S+|[!-~]*\d[!-~]*|[\W\d]*")  # addresses, ids, numbers


def prose_lengths(rows: Sequence[Row]) -> dict[str, float]:
    """The mean length of each column that holds words."""
    lengths = {}
    for name in column_names(rows):
        texts = [text_of(cell(row, name)).strip() for row in rows]
        if mean := statistics.fmean(0 if _NOT_PROSE.fullmatch(t[:200]) else len(t) for t in texts):
            lengths[name] = mean
    return lengths


def choose_text_columns(source: Source, rows: Sequence[Row]) -> list[str]:
    """--text_column, or the one column that is clearly the text. `rows` are the first rows."""
    if given := source.config.text_column:
        whole = _key(given) in map(_key, column_names(rows))
        names = [given] if whole else given.split(",")
        return [find_column(source, rows, name, "text_column") for name in names]
    lengths = prose_lengths(rows)
    ranked = sorted(lengths, key=lambda name: -lengths[name])
    named = [name for name in ranked if _key(name).rpartition(".")[2] in TEXT_NAMES]
    # Without a known name, only something longer than a label passes for the text.
    unnamed = [
        name for name in ranked if lengths[name] >= SHORTEST_UNNAMED_TEXT or len(rows[0]) == 1
    ]
    for candidates, rivals in [(named, named[1:]), (unnamed, ranked[1:])]:
        if not candidates or 2 * lengths[candidates[0]] < lengths[ranked[0]]:
            continue
        length = lengths[candidates[0]]
        # The text must be twice as long as a short rival, and 8 times as long as other prose.
        if all(length >= (2 if lengths[rival] < 25 else 8) * lengths[rival] for rival in rivals):
            return candidates[:1]
    raise UserError(
        f"{source.path}: it is not clear which column holds the text. Name one or more with "
        f"--text_column; the columns are: {', '.join(column_names(rows))}."
    )

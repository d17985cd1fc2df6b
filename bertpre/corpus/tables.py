"""Tables of every format as numbered rows, and the choice of their text column."""

import collections
import json
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ijson

from bertpre.corpus.delimited import TEXT_NAMES, read_delimited
from bertpre.corpus.source import MAX_RECORD_CHARACTERS, Source
from bertpre.errors import UserError

# Python writes these, but JSON has no such values. The unescaped quote rules out string content.
_NOT_A_NUMBER = re.compile(r'(?<=[^\\]": )(NaN|-?Infinity)')

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # by line in CSV, TSV and JSON Lines; otherwise by record


def _as_row(record: object) -> Row:
    return record if isinstance(record, dict) else {"text": record}


def _json_lines(source: Source) -> Rows:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in source.lines(whole=True):
        if not line.strip():
            continue
        try:
            yield number, _as_row(decode(line.rstrip().removesuffix(",")))
        except (ValueError, RecursionError):
            fix = "JSON Lines has one JSON value a line. For other text, set --input_format."
            source.fault("broken lines", number, fix)


class _JsonBytes:
    """Feeds ijson UTF-8, whatever the file's encoding, and bounds the size of a record."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lines = source.lines(whole=False)
        self.line = 1
        self.since_record = 0

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson's probe for the type
            return b""
        self.line, text = next(self._lines, (self.line, ""))
        self.since_record += len(text)
        if self.since_record > MAX_RECORD_CHARACTERS:
            raise self._source.too_long(self.line)
        return _NOT_A_NUMBER.sub("null", text).encode()


def _records_path(source: Source) -> str:
    """ijson's path to the records: a top-level array, a wrapper's array, or top-level objects."""
    stream, array = _JsonBytes(source), None
    characters: collections.Counter[str | None] = collections.Counter()  # by outermost array
    for path, event, value in ijson.parse(stream, multiple_values=True):
        stream.since_record = 0
        if not path and event in ("start_array", "end_map"):
            break
        if array is None and event == "start_array":
            array = path
        elif path == array and event == "end_array":
            array = None
        elif event == "string":
            characters[array] += len(value)
    if not characters:
        return "item" if event == "start_array" else ""
    arrays = [
        name for name, n in characters.most_common() if name and n > 0.05 * characters.total()
    ]
    if not arrays or characters[None] > 0.5 * characters.total():
        return ""
    if len(arrays) > 1:
        raise UserError(
            f"{source.path} has several arrays ({', '.join(arrays[:5])}), and it is not clear "
            "which hold the records. Save those as JSON Lines."
        )
    return f"{arrays[0]}.item"


def _json_array(source: Source) -> Rows:
    stream = _JsonBytes(source)
    try:
        records = ijson.items(stream, _records_path(source), use_float=True, multiple_values=True)
        for number, record in enumerate(records, 1):
            stream.since_record = 0
            yield number, _as_row(record)
    except (ijson.JSONError, UnicodeError) as error:
        raise UserError(
            f"{source.path}, line {stream.line}: broken JSON ({str(error).splitlines()[0]}). "
            "Fix it or, if the file is not JSON, set --input_format."
        ) from None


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
                yield from enumerate(batch.to_pylist(), number + 1)
                number += batch.num_rows
                source.bytes_read = size * number // max(1, file.metadata.num_rows)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{source.path} is not whole Parquet ({error}). Copy it again."
            ) from None


TABLE_READERS: dict[str, Callable[[Source], Rows]] = {
    "csv": lambda source: read_delimited(source, ","),
    "tsv": lambda source: read_delimited(source, "\t"),
    "jsonl": _json_lines,
    "json": _json_array,
    "parquet": _parquet,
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


_SHORTEST_UNNAMED_TEXT = 12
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
        name for name in ranked if lengths[name] >= _SHORTEST_UNNAMED_TEXT or len(rows[0]) == 1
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

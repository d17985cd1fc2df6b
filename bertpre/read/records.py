"""Rows that come with their own field names: JSON, Parquet, Arrow, fastText, FASTA and data."""

import collections
import decimal
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, BinaryIO

import ijson
import numpy as np

from bertpre.errors import UserError
from bertpre.read.columns import ClassName, NumberedRows, Row
from bertpre.read.sources import MAX_RECORD_CHARACTERS, Damage, Source

_MAX_DEPTH = 100  # ijson's memory grows with its square, and Python's stack is finite
# Python writes these, but JSON has no such values. The unescaped quote rules out string content.
_NOT_A_NUMBER = re.compile(r'(?<=[^\\]": )(NaN|-?Infinity)')
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")
_LONGEST_NUMBER = 4300  # in digits, as in Python's int()
_LONG_NUMBER = re.compile(rf"(?<!\d)\d{{{_LONGEST_NUMBER + 1}}}")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_FASTA_LINE = re.compile(r"[A-Z*.-]+|[ACGTUNacgtun]+|[A-Za-z*.-]{20,}")
_FASTA_SUFFIXES = (".fasta", ".fa", ".fna", ".faa", ".fas")
_ROWS_AT_ONCE, _FASTA_PART = 4096, 1 << 17
_KINDS = (
    "a list of texts or of dicts, a pandas or Polars DataFrame, an Arrow table or a Hugging Face "
    "dataset"
)


class _Limits:
    """Follows JSON text that comes in fragments, to refuse it before a parser sees it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._depth = 0
        self._in_string = False
        self._carried = ""  # a backslash or digits that the next fragment continues

    def check(self, fragment: str, line: int) -> None:
        parts = _ESCAPE.sub("", self._carried + fragment).split('"')
        outside_strings = " ".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        for bracket in _BRACKET.findall(outside_strings):
            self._depth += 1 if bracket in "[{" else -1
            if self._depth > _MAX_DEPTH:
                what = f"the JSON is nested more than {_MAX_DEPTH} deep. Flatten it"
                raise self._past(line, what)
        if _LONG_NUMBER.search(outside_strings):
            what = f"a number has over {_LONGEST_NUMBER:,} digits. Put it in quotes"
            raise self._past(line, what)
        end = parts[-1][-_LONGEST_NUMBER:]
        self._carried = "\\" if end.endswith("\\") else end[len(end.rstrip("0123456789")) :]

    def _past(self, line: int, what: str) -> UserError:
        return UserError(
            f"{self._source.name}, line {line}: {what} or, if the file is not JSON, set "
            "--input_format."
        )


def _as_row(record: object) -> Row:
    return record if isinstance(record, dict) else {"text": record}


def read_json_lines(source: Source) -> NumberedRows:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in source.lines(whole=True):
        if not line.strip():
            continue
        if line.count("[") + line.count("{") > _MAX_DEPTH:
            _Limits(source).check(line, number)
        try:
            yield number, _as_row(decode(line.rstrip().removesuffix(",")))
        except (ValueError, RecursionError):
            _Limits(source).check(line, number)
            fix = "JSON Lines has one JSON value a line. For other text, set --input_format."
            source.fault(Damage.BROKEN_LINES, number, fix)


class _JsonBytes:
    """Feeds ijson UTF-8, whatever the file's encoding, and bounds the size of a record."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lines = source.lines(whole=False)
        self._limits = _Limits(source)
        self.line = 1
        self.since_record = 0

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson's probe for the type
            return b""
        self.line, text = next(self._lines, (self.line, ""))
        self.since_record += len(text)
        if self.since_record > MAX_RECORD_CHARACTERS:
            raise self._source.too_long(self.line)
        self._limits.check(text, self.line)
        return _NOT_A_NUMBER.sub("null", text).encode()


def _records_path(source: Source, stream: _JsonBytes) -> str:
    """ijson's path to the records: a top-level array, a wrapper's array, or top-level objects."""
    array = None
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
    total = characters.total()
    arrays = [name for name, n in characters.most_common() if name and n > 0.05 * total]
    if not arrays or characters[None] > 0.5 * total:
        return ""
    if len(arrays) > 1:
        raise UserError(
            f"{source.name} has several arrays ({', '.join(arrays[:5])}), and it is not clear "
            "which hold the records. Save those as JSON Lines."
        )
    return f"{arrays[0]}.item"


def _with_floats(value: object) -> object:
    """ijson's own `use_float` refuses integers of more than 64 bits."""
    if isinstance(value, dict):
        return {name: _with_floats(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_floats(inner) for inner in value]
    return float(value) if isinstance(value, decimal.Decimal) else value


def read_json_array(source: Source) -> NumberedRows:
    stream = _JsonBytes(source)
    try:
        path = _records_path(source, stream)
        stream = _JsonBytes(source)
        for number, record in enumerate(ijson.items(stream, path, multiple_values=True), 1):
            stream.since_record = 0
            yield number, _as_row(_with_floats(record))
    except (ijson.JSONError, UnicodeError, decimal.InvalidOperation) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{source.name}, line {stream.line}: broken JSON ({cause}). "
            "Fix it or, if the file is not JSON, set --input_format."
        ) from None


def read_fasttext(source: Source) -> NumberedRows:
    """Each word that begins with `__label__` is a label, and the rest of the line is the text."""
    for number, line in source.lines(whole=True):
        if line.strip() or source.keeps_empty_rows:
            labels, text = _FASTTEXT_LABEL.findall(line), _FASTTEXT_LABEL.sub("", line).strip()
            yield number, {"label": labels if len(labels) > 1 else "".join(labels), "text": text}


def is_fasta(lines: list[str], suffix: str) -> bool:
    """From a file's first filled lines. A quoted e-mail also opens with `>`, but has words."""
    own = [line for line in lines if not line.startswith(";")]
    body = [line.strip() for line in own if not line.startswith(">")]
    letters = sum(len(line) for line in body if _FASTA_LINE.fullmatch(line))
    has_records = letters > 0.9 * sum(map(len, body)) and len(body) >= len(own) / 4
    return bool(own) and own[0].startswith(">") and (has_records or suffix in _FASTA_SUFFIXES)


def fasta_parts(source: Source) -> Iterator[tuple[int, str, str]]:
    """Each record's line, its header, and its letters in parts of one size, however it is wrapped.

    Every record has a last part, which may be empty.
    """
    first, header, lines, size, mark, last = 0, "", list[str](), 0, "", 0
    for number, line in source.lines(whole=False):
        if number != last:  # and not the rest of a long line
            last, mark = number, line[:1]
            if mark == ">":
                if first:
                    yield first, header, "".join(lines)
                first, header, lines, size = number, line[1:].strip(), [], 0
        if mark in ">;" or not (letters := "".join(line.split())):
            continue
        if not first:
            raise UserError(
                f"{source.name}, line {number}: a FASTA record must open with a line such as "
                "`>name`. Add one or, if the file is not FASTA, set --input_format."
            )
        lines.append(letters)
        size += len(letters)
        while size >= _FASTA_PART:
            text = "".join(lines)
            yield first, header, text[:_FASTA_PART]
            lines, size = [text[_FASTA_PART:]], size - _FASTA_PART
    if first:
        yield first, header, "".join(lines)


def read_fasta(source: Source) -> NumberedRows:
    """A row has its record whole. A corpus takes the parts, so that it can hold a chromosome."""
    for (number, header), parts in itertools.groupby(fasta_parts(source), lambda x: x[:2]):
        name = "".join(header.split()[:1])
        yield number, {"id": name, "text": "".join(letters for *_, letters in parts)}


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


def read_columnar(source: Source) -> NumberedRows:
    """Parquet or Arrow, with the class names that `datasets` has stored in it."""
    kind = "Arrow" if source.binary_format == "arrow" else "Parquet"
    try:
        import pyarrow
        from pyarrow import ipc, parquet
    except ImportError:
        raise UserError(f"{source.name} is {kind}, which needs: pip install pyarrow") from None
    size, number = source.path.stat().st_size, 0
    with source.open_bytes() as (stream, on_disk):
        try:
            if kind == "Parquet":
                file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                schema, rows = file.schema_arrow, file.metadata.num_rows
                batches = file.iter_batches(batch_size=256, use_threads=False)
            else:
                stream.seek(8 if stream.read(6) == b"ARROW1" else 0)  # Feather wraps a stream
                batches = ipc.open_stream(stream)
                schema, rows = batches.schema, 0
            named = _class_namer(_features(schema))
            for batch in batches:
                yield from enumerate(map(named, _python_rows(batch)), number + 1)
                number += batch.num_rows
                source.bytes_read = size * number // rows if rows else on_disk.tell()
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{source.name} is not whole {kind} ({error}). Copy it again."
            ) from None


def _features(schema: Any) -> Any:
    stated = json.loads((getattr(schema, "metadata", None) or {}).get(b"huggingface", "{}"))
    return stated.get("info", {}).get("features")


def _class_namer(feature: Any) -> Callable[[Any], Any]:
    """`datasets` holds a class or a tag as a number, and -1 for none. `feature` is in its JSON."""
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict) or "ClassLabel" not in str(feature):
        return lambda value: value
    if feature.get("_type") == "ClassLabel":
        names = dict(enumerate(map(ClassName, feature.get("names") or ())))
        for number, name in names.items():
            name.number = number

        def named(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(named, value))
            return None if value == -1 else names.get(value, value)

        return named
    if isinstance(feature.get("_type"), str):
        inner = _class_namer(feature.get("feature"))
        return lambda value: list(map(inner, value)) if isinstance(value, list) else inner(value)
    fields = {name: _class_namer(x) for name, x in feature.items()}
    return lambda row: row and {k: fields[k](x) if k in fields else x for k, x in row.items()}


def _is_a(data: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(data, tuple(getattr(library, x) for x in classes))


def items_of(data: Any, name: str) -> Iterator[Any]:
    """A dict for each row of a table, or else the iterable's own items. `name` is the argument.

    No library of frames is imported: whoever holds a frame has done so.
    """
    if _is_a(data, "pandas", "DataFrame"):
        return _pandas_rows(data, name)
    if _is_a(data, "polars", "DataFrame"):
        return data.iter_rows(named=True)
    if _is_a(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        starts = range(0, len(data), _ROWS_AT_ONCE)
        rows = (x for start in starts for x in data.slice(start, _ROWS_AT_ONCE).to_pylist())
        return map(_class_namer(_features(getattr(data, "schema", None))), rows)
    if _is_a(data, "datasets", "Dataset", "IterableDataset"):
        return map(_class_namer(data.features and data.features.to_dict()), data.with_format(None))
    fix = f"Give {_KINDS}."
    if _is_a(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        fix = f"Give one of its splits: {', '.join(map(str, data))}."
    elif _is_a(data, "polars", "LazyFrame"):
        fix = "Call its collect() first."
    # Iterating these would give characters, keys or column names, or an order that changes.
    elif isinstance(data, Iterable) and not (
        isinstance(data, str | bytes | Mapping | Set) or hasattr(type(data), "columns")
    ):
        return iter(data)
    raise UserError(f"`{name}` cannot be a {type(data).__name__}. {fix}")


def _pandas_rows(frame: Any, name: str) -> Iterator[Row]:
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"`{name}` has two columns named {repeated!r}. Rename or drop one.")
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        yield from frame.iloc[start : start + _ROWS_AT_ONCE].to_dict("records")


def _plain(value: Any) -> Any:
    """In JSON's types, with None for every kind of missing value."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    if isinstance(value, Set):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    # The default text of an object holds its address, and would make equal data look changed.
    return type(value).__name__ if type(value).__str__ is object.__str__ else str(value)


def rows_of(items: Iterable[Any], name: str) -> Iterator[Row]:
    """A text is a row whose one column is `text`."""
    for number, item in enumerate(items, 1):
        row = _plain(item)
        if not isinstance(item, str | Mapping) and row is not None:
            raise UserError(
                f"`{name}`, row {number}, is a {type(item).__name__}. Give a text, or a dict such "
                'as {"text": …, "label": …}.'
            )
        yield row if isinstance(row, dict) else {"text": row}


def write_json_lines(data: Any, name: str, file: BinaryIO) -> None:
    """Equal data gives equal bytes, whichever library holds it."""
    is_empty = True
    for row in rows_of(items_of(data, name), name):
        file.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace"))
        is_empty = False
    if is_empty:
        raise UserError(f"`{name}` has no rows. If it is an iterator that was used, make it anew.")

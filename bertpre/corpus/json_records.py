"""Reads the records of JSON and JSON Lines, within limits on their size and nesting."""

import collections
import decimal
import json
import re
from collections.abc import Iterator

import ijson

from bertpre.corpus.source import MAX_RECORD_CHARACTERS, Source
from bertpre.errors import UserError

MAX_DEPTH = 100  # ijson's memory grows with its square, and Python's stack is finite
# Python writes these, but JSON has no such values. The unescaped quote rules out string content.
_NOT_A_NUMBER = re.compile(r'(?<=[^\\]": )(NaN|-?Infinity)')
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")
_LONGEST_NUMBER = 4300  # in digits, as in Python's int()
_LONG_NUMBER = re.compile(rf"(?<!\d)\d{{{_LONGEST_NUMBER + 1}}}")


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
            if self._depth > MAX_DEPTH:
                raise self._past(line, f"the JSON is nested more than {MAX_DEPTH} deep. Flatten it")
        if _LONG_NUMBER.search(outside_strings):
            raise self._past(
                line, f"a number has over {_LONGEST_NUMBER:,} digits. Put it in quotes"
            )
        end = parts[-1][-_LONGEST_NUMBER:]
        self._carried = "\\" if end.endswith("\\") else end[len(end.rstrip("0123456789")) :]

    def _past(self, line: int, what: str) -> UserError:
        return UserError(
            f"{self._source.path}, line {line}: {what} or, if the file is not JSON, set "
            "--input_format."
        )


def read_json_lines(source: Source) -> Iterator[tuple[int, object]]:
    """Each value, with the number of its line."""
    decode = json.JSONDecoder(strict=False).decode
    for number, line in source.lines(whole=True):
        if not line.strip():
            continue
        if line.count("[") + line.count("{") > MAX_DEPTH:
            _Limits(source).check(line, number)
        try:
            yield number, decode(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError):
            _Limits(source).check(line, number)
            fix = "JSON Lines has one JSON value a line. For other text, set --input_format."
            source.fault("broken lines", number, fix)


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


def _with_floats(value: object) -> object:
    """ijson's own `use_float` refuses integers of more than 64 bits."""
    if isinstance(value, dict):
        return {name: _with_floats(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_floats(inner) for inner in value]
    return float(value) if isinstance(value, decimal.Decimal) else value


def read_json(source: Source) -> Iterator[tuple[int, object]]:
    """Each record, with its place among them."""
    stream = _JsonBytes(source)
    try:
        path = _records_path(source, stream)
        stream = _JsonBytes(source)
        for number, record in enumerate(ijson.items(stream, path, multiple_values=True), 1):
            stream.since_record = 0
            yield number, _with_floats(record)
    except (ijson.JSONError, UnicodeError, decimal.InvalidOperation) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{source.path}, line {stream.line}: broken JSON ({cause}). "
            "Fix it or, if the file is not JSON, set --input_format."
        ) from None

"""Data in memory as rows. No library of frames is imported: whoever holds a frame has done so."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, BinaryIO

import numpy as np

from bertpre.corpus.tables import Row
from bertpre.errors import UserError

_ROWS_AT_ONCE = 4096
_KINDS = (
    "a list of texts or of dicts, a pandas or Polars DataFrame, an Arrow table or a Hugging Face "
    "dataset"
)


def _is_a(data: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(data, tuple(getattr(library, x) for x in classes))


def items_of(data: Any, name: str) -> Iterator[Any]:
    """A dict for each row of a table, or else the iterable's own items. `name` is the argument."""
    if _is_a(data, "pandas", "DataFrame"):
        return _pandas_rows(data, name)
    if _is_a(data, "polars", "DataFrame"):
        return data.iter_rows(named=True)
    if _is_a(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        starts = range(0, len(data), _ROWS_AT_ONCE)
        return (x for start in starts for x in data.slice(start, _ROWS_AT_ONCE).to_pylist())
    if _is_a(data, "datasets", "Dataset", "IterableDataset"):
        return (_with_label_names(row, data.features or {}) for row in data.with_format(None))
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


def _with_label_names(value: Any, feature: Any) -> Any:
    """A dataset holds each class or tag as a number, and -1 for none."""
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _with_label_names(x, feature.get(key)) for key, x in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_label_names(x, feature.feature) for x in value]
    return value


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

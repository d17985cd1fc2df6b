"""Reads metrics.jsonl. No TensorFlow, and no TensorBoard."""

import json
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.errors import UserError

FORMAT_VERSION = 1
Record = dict[str, Any]
_ALWAYS_THERE = {"split", "step", "tokens", "seconds", "epoch"}


def read_records(path: Path) -> list[Record]:
    """A last line without its end is still being written, and is passed over."""
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            record = json.loads(line)
            is_whole = record.keys() >= _ALWAYS_THERE
        except (ValueError, AttributeError):
            is_whole = False
        if is_whole:
            storage.check_version(path, record.get("format_version"), FORMAT_VERSION)
            records.append(record)
        elif line.strip():
            raise UserError(f"{path}, line {number} is not a record of a run. Remove that line.")
    return records

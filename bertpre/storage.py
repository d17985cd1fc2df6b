"""Files that appear whole or not at all, and the versioned records that describe them."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bertpre.errors import UserError


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    if os.name == "nt":  # Windows cannot sync through a read-only descriptor.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: bytes | str) -> None:
    """Writes, syncs, then renames."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            sync(file)
        sync(partial)
        remove_folder(path)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames before deleting, so that a kill leaves no half folder under the real name."""
    removed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(removed, ignore_errors=True)
    if path.exists():
        path.rename(removed)
        shutil.rmtree(removed)


def set_aside(path: Path) -> Path:
    """Renames `path` to the first free `path.old1`, `path.old2`, ... and returns that name."""
    number = 1
    while (target := path.with_name(f"{path.name}.old{number}")).exists():
        number += 1
    return path.rename(target)


def write_record(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    record = {"format_version": version, **fields}
    write_file(path, json.dumps(record, indent=2) + "\n")


def read_json(path: Path, mend: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {mend}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not readable JSON ({error}). {mend}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. {mend}")
    return content


class NewerFormatError(UserError):
    """The file is whole, but was written by a later release."""


def check_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} has no format_version, so bertpre did not write it.")
    if found > newest:
        raise NewerFormatError(
            f"{path} has format version {found}, and this bertpre reads up to {newest}. "
            "Upgrade bertpre."
        )


def read_record(path: Path, newest: int, mend: str) -> dict[str, Any]:
    """The fields that `write_record` was given."""
    record = read_json(path, mend)
    check_version(path, record.pop("format_version", None), newest)
    return record


def hash_files(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def first_changed(folder: Path, hashes: Mapping[str, str]) -> Path | None:
    """The first file that is missing, or no longer has the hash that `hash_files` gave."""
    paths = ((folder / name, sha256) for name, sha256 in hashes.items())
    return next((x for x, sha256 in paths if not x.is_file() or sha256_of(x) != sha256), None)

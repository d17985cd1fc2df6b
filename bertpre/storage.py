"""Files that appear whole or not at all, their versioned records, and a folder's lock."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from bertpre.errors import UserError

log = logging.getLogger(__name__)

LOCK_NAME = ".bertpre.lock"
RECORD = "record.json"
_HEARTBEAT_SECONDS = 10.0

Upgrade = Callable[[dict[str, Any], int], None]  # of a record, given its version; see `migrate`


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "bertpre"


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


@contextlib.contextmanager
def new_file(path: Path, follows_link: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that is synced and renamed to `path` if the block succeeds.

    A file that is replaced keeps its mode. With `follows_link`, a link stays a link to it.
    """
    if path.is_symlink() and not follows_link:
        path.unlink()
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):  # a rename would replace the pipe or device itself
        with path.open("wb") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name}.partial")
    mode = stat.S_IMODE(old.st_mode) if old else 0o666
    try:
        partial.unlink(missing_ok=True)
        # Private content is never readable by others, even while it is being written.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        sync(partial)
        if old:
            with contextlib.suppress(OSError):  # some file systems have no modes
                partial.chmod(mode)  # the umask may have narrowed it
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str, follows_link: bool = False) -> None:
    """A run may be someone else's, so a link is followed only where the user named the file."""
    with new_file(path, follows_link) as file:
        file.write(content.encode() if isinstance(content, str) else content)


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


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Makes the folder and keeps other processes out. A killed holder does not keep the lock."""
    return _holding(folder / LOCK_NAME, folder, "output_dir")


@contextlib.contextmanager
def claimed(path: Path, flag: str) -> Iterator[None]:
    """Refuses a second writer of the file or folder that this flag names. It leaves no trace."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device
        yield
        return
    real = Path(os.path.realpath(path))
    lock = real.with_name(f".{real.name}.lock")
    with _holding(lock, path, flag):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # on Windows, filelock removes it
                lock.unlink()


@contextlib.contextmanager
def _holding(path: Path, target: Path, flag: str) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                held.enter_context(_heartbeat_lock(path))
        except filelock.Timeout:
            raise UserError(
                f"Another process is working in {target}, and holds {path}. Stop it (it may be on "
                f"another machine), wait for it to end, or choose another --{flag}."
            ) from None
        except OSError as error:
            raise UserError(
                f"--{flag}={target} cannot be written to: {error.strerror or error}."
            ) from None
        yield


@contextlib.contextmanager
def _heartbeat_lock(path: Path) -> Iterator[None]:
    """For a file system without flock. Any node can take over from a holder that falls silent."""
    silence = 6 * _HEARTBEAT_SECONDS
    # SoftFileLease takes over by swapping two names at once, which Lustre and NFS cannot do.
    lock = filelock.SoftReadWriteLock(
        path,
        is_singleton=False,
        heartbeat_interval=_HEARTBEAT_SECONDS,
        stale_threshold=silence,
        on_compromise=lambda _: log.warning(
            "This process has lost %s. If another is working in that folder, stop this one.", path
        ),
    )
    with contextlib.closing(lock):
        try:
            lock.acquire_write(blocking=False)
        except filelock.Timeout:
            log.info("%s is held. Waiting %.0f s to see if its holder is alive.", path, silence)
            lock.acquire_write(timeout=1.5 * silence)
        yield


def write_record(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    record = {"format_version": version, **fields}
    write_file(path, json.dumps(record, indent=2) + "\n")


def read_json(
    path: Path, fix: str, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=object_hook)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {fix}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not readable JSON ({error}). {fix}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. {fix}")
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


class MissingKeyError(UserError, KeyError):
    """A record lacks a key that bertpre wrote."""

    __str__ = UserError.__str__  # KeyError's would put the message in quotes


class _Fields(dict[str, Any]):
    """An object in a record, at any depth. Whoever asks for a lost key learns which file it is."""

    path: Path | str = "A record"

    def __missing__(self, key: str) -> Any:
        raise MissingKeyError(
            f"{self.path} is damaged: it lacks the key {key!r}. Restore it from a copy, or move "
            "its folder away and run the command that made it again."
        )


def read_record(
    path: Path, newest: int, fix: str, upgrade: Upgrade | None = None
) -> dict[str, Any]:
    """The fields that `write_record` was given. `upgrade` changes those of an earlier version."""

    def as_fields(found: dict[str, Any]) -> _Fields:
        fields = _Fields(found)
        fields.path = path
        return fields

    record = read_json(path, fix, as_fields)
    check_version(path, version := record.pop("format_version", None), newest)
    if upgrade and version < newest:
        upgrade(record, version)
    return record


def hash_files(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def seal(
    folder: Path, version: int, fields: Mapping[str, Any], name: str = RECORD
) -> dict[str, str]:
    """Writes the folder's record, with the hash of every file in it. Returns the hashes."""
    hashes = hash_files(folder)
    write_record(folder / name, version, {**fields, "files": hashes})
    return hashes


def check_files(folder: Path, hashes: Mapping[str, str], fix: str) -> None:
    if changed := first_changed(folder, hashes):
        raise UserError(f"{changed} is missing, truncated or altered. {fix}".strip())


def first_changed(folder: Path, hashes: Mapping[str, str]) -> Path | None:
    """The first file that is missing, or no longer has the hash that `hash_files` gave."""
    paths = ((folder / name, sha256) for name, sha256 in hashes.items())
    return next((x for x, sha256 in paths if not x.is_file() or sha256_of(x) != sha256), None)

"""Turns what the user typed after --input_file into files, and notices when they have changed."""

import dataclasses
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bertpre.config import CorpusConfig
from bertpre.config.schema import settings_of
from bertpre.config.urls import hide_credentials, is_url, split_off_urls
from bertpre.errors import UserError
from bertpre.read import remote
from bertpre.storage import LOCK_NAME, sha256_of

log = logging.getLogger(__name__)

TAKE_URLS = ("input_file", "eval_file", "probe_file", "train_file", "unlabeled_file")
_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success", "icon\r"}
Fingerprint = dict[str, Any]  # settings by name; a list of files under the name of their flag


@dataclasses.dataclass(frozen=True)
class InputFiles:
    paths: tuple[Path, ...]
    skipped: int  # hidden and system files
    runs: tuple[Path, ...]  # folders inside the input that bertpre writes to


def find_files(patterns: Iterable[str], flag: str = "input_file") -> InputFiles:
    """Expands files, folders, globs, URLs and comma-separated lists of them, in a stable order."""
    paths: dict[Path, Path] = {}  # by real path: a file that is named twice is read once
    skipped, runs = 0, list[Path]()
    entries = _entries(patterns)
    for url in filter(is_url, entries):  # all of them, before any is downloaded
        remote.check(url)
    for entry in entries:
        found, pattern = [], str(remote.local_path(entry)) if is_url(entry) else entry
        for match in _matches(pattern, flag):
            if not _exists(pattern) and (match / LOCK_NAME).exists():
                runs.append(match)
                continue
            if match.is_dir():
                files = list(_walk(match, runs))
                visible = [f for f in files if not any(map(is_hidden, f.relative_to(match).parts))]
            else:
                files = [match]
                visible = [] if is_hidden(match.name) and not _exists(pattern) else files
            skipped += len(files) - len(visible)
            found += visible
        if not found:
            raise UserError(f"--{flag}: {entry} holds no files. Put your text files there.")
        for path in found:
            _check_readable(path)
            paths.setdefault(path.resolve(), path)
    if not paths:
        raise UserError(f"No text was named. Give --{flag} a file, a folder or a glob.")
    return InputFiles(tuple(paths.values()), skipped, tuple(runs))


def check_urls(
    settings: Mapping[str, Any], trained_with: Mapping[str, Any], prepared: Fingerprint
) -> bool:
    """Before any long work. A run needs no server for a URL that it has trained with, and can do
    without that of a URL whose text is `prepared`. Returns False if it has to."""
    known, all_answer = _urls_in(trained_with), True
    remote.start_afresh(known)
    for url in (x for x in _urls_in(settings) if x not in known):
        try:
            remote.check(url)
        except UserError as error:
            if not any(_files_of(url, prepared, flag) for flag in TAKE_URLS):
                raise
            log.warning("%s The run goes on with the text as it was prepared.", error)
            all_answer = False
    return all_answer


def _urls_in(settings: Mapping[str, Any]) -> list[str]:
    values = (settings.get(flag) or () for flag in TAKE_URLS)
    return [x for value in values for x in ([value] if type(value) is str else value) if is_url(x)]


def local_entries(patterns: Iterable[str]) -> list[str]:
    return [x for x in _entries(patterns) if not is_url(x)]


def check_output_dir(output_dir: Path, patterns: Iterable[str], flag: str) -> None:
    """A run's folder is left out of the input around it, so a new one must hold none of it."""
    if not output_dir.is_dir() or (output_dir / LOCK_NAME).exists():
        return
    parts, output = local_entries(patterns), output_dir.resolve()
    for folder in (x for part in parts for x in _matches(part, flag) if x.is_dir()):
        for path in _walk(folder, []):
            # A folder that is named for itself is read even from inside a run.
            inside = path.relative_to(folder)
            is_lost = any((folder / parent).resolve() == output for parent in inside.parents)
            if is_lost and not any(map(is_hidden, inside.parts)):
                raise UserError(
                    f"--output_dir={output_dir} holds {path}, which is text of --{flag}. A run's "
                    "folder is not read as text, so choose a new or empty folder."
                )


def absolute_patterns(patterns: Iterable[str]) -> tuple[str, ...]:
    """One entry for each file, folder, glob or URL, that means the same from any folder."""
    parts = list(map(os.path.expanduser, _entries(patterns)))
    here = os.getcwd()
    if odd := next((x for x in [here, *parts] if re.search("[\udc80-\udcff]", x)), None):
        raise UserError(f"The name {odd!r} is not UTF-8. Rename it, or name the folder around it.")

    def absolute(name: str) -> str:
        is_glob = not _exists(name) and glob.glob(name)
        return os.path.normpath(os.path.join(glob.escape(here) if is_glob else here, name))

    return tuple(x if is_url(x) else absolute(x) for x in parts)


def _entries(patterns: Iterable[str]) -> list[str]:
    return [part for whole in patterns for part in split_at_commas(whole)]


def _exists(pattern: str) -> bool:
    return os.path.exists(os.path.expanduser(pattern))


def split_at_commas(whole: str) -> Iterator[str]:
    """Splits a comma-separated list, but not at a comma inside a URL or an existing path."""
    for part in split_off_urls(whole):
        yield from [hide_credentials(part)] if is_url(part) else _split_paths(part)


def _split_paths(whole: str) -> Iterator[str]:
    parts = whole.split(",")
    while parts:
        joined = ((n, ",".join(parts[:n])) for n in range(len(parts), 1, -1))
        count = next((n for n, text in joined if _exists(text) or glob.glob(text)), 1)
        pattern, parts = ",".join(parts[:count]), parts[count:]
        if pattern.strip():
            yield pattern if _exists(pattern) else pattern.strip()


def _matches(pattern: str, flag: str) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    names = [expanded] if _exists(pattern) else sorted(glob.glob(expanded, recursive=True))
    if not names:
        raise UserError(f"--{flag}: {pattern} does not exist. Name a file, a folder or a glob.")
    return [Path(name) for name in names]


def _walk(folder: Path, runs: list[Path], ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files in the folder. Runs in it, such as --output_dir, are added to `runs` instead."""
    if folder.resolve() in ancestors:  # a link has led back up
        return
    if ancestors and (folder / LOCK_NAME).exists():
        runs.append(folder)
        return
    for entry in saved_dataset(folder) or sorted(folder.iterdir()):
        if entry.is_dir():
            yield from _walk(entry, runs, (*ancestors, folder.resolve()))
        elif entry.name != "dataset_dict.json":
            yield entry


def saved_dataset(folder: Path) -> list[Path]:
    """The files with the rows, if `datasets` has written the folder by `save_to_disk`."""
    if not (folder / "state.json").is_file():
        return []
    return sorted(x for x in folder.glob("*.arrow") if not x.name.startswith("cache-"))


def shards_of(path: Path, flag: str = "") -> dict[str, Path]:
    """By short names, the files of a glob or of a copy of its matches. Other paths have none."""
    is_glob = not path.exists() and glob.glob(str(path), recursive=True)
    if not (is_glob or (path.suffix == remote.SHARDS and path.is_dir())):
        return {}
    files = sorted(find_files([str(path)], flag).paths)
    folder = os.path.commonpath([x.parent for x in files])
    return {x.relative_to(folder).as_posix(): x for x in files}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _SYSTEM_NAMES


def _check_readable(path: Path) -> None:
    if not path.is_file():
        raise UserError(
            f"{path} is a pipe, a device or a broken link, and the text is read more than once. "
            "Save it as a regular file."
        )
    if not os.access(path, os.R_OK):
        raise UserError(f"{path} is not readable. Change its permissions.")


def fingerprint_files(paths: Iterable[Path], known: Iterable[Mapping[str, Any]] = ()) -> list[Any]:
    """Reuses the hash in `known` for a file whose size and modification time are unchanged."""
    hashes = {(file["path"], file["bytes"], file["modified"]): file["sha256"] for file in known}
    files = []
    for path in paths:
        name, stat = str(path.absolute()), path.stat()
        modified = max(stat.st_mtime_ns, stat.st_ctime_ns)
        sha256 = hashes.get((name, stat.st_size, modified)) or sha256_of(path)
        files.append({"path": name, "bytes": stat.st_size, "modified": modified, "sha256": sha256})
    return files


def fingerprint_corpus(config: CorpusConfig, known: Fingerprint) -> Fingerprint:
    declared = settings_of(CorpusConfig)
    found = {k: v for k, v in dataclasses.asdict(config).items() if not declared[k].may_change}
    for flag in ("input_file", "eval_file"):
        named = getattr(config, flag)
        found[flag] = _fingerprint(named, known, flag) if named or flag == "input_file" else []
    return found


def _fingerprint(patterns: Iterable[str], known: Fingerprint, flag: str) -> list[Any]:
    """A `known` URL keeps its hashes, unless its server has been asked anew."""
    files: dict[Path, Any] = {}  # by real path, as in `find_files`
    for entry in _entries(patterns) or [""]:
        if remote.was_asked(entry) or not (found := _files_of(entry, known, flag)):
            found = fingerprint_files(find_files([entry], flag).paths, known.get(flag, ()))
        for file in found:
            origin = {"url": entry} if is_url(entry) else {}
            files.setdefault(Path(file["path"]).resolve(), file | origin)
    return list(files.values())


def _files_of(url: str, known: Fingerprint, flag: str) -> list[Any]:
    return [file for file in known.get(flag, ()) if file.get("url") == url]


def difference(recorded: Fingerprint, now: Fingerprint) -> str | None:
    """The first difference, in words. Files that were only moved or touched are the same."""
    for name in {**now, **recorded}:
        before, after = recorded.get(name), now.get(name)
        if isinstance(before, list) or isinstance(after, list):
            if changed := _changed_file(before or [], after or []):
                return f"--{name}: {changed}"
        elif before != after and name == "vocabulary":  # which is no flag, but a hash
            return "the vocabulary is another"
        elif before != after:
            return f"--{name} was {before} and is now {after}"
    return None


def _changed_file(before: list[Any], after: list[Any]) -> str | None:
    old, new = [file["sha256"] for file in before], [file["sha256"] for file in after]
    if old == new:
        return None
    for file in after:
        if file["sha256"] not in old:
            was_there = any(file["path"] == other["path"] for other in before)
            return f"{file['path']} {'has changed' if was_there else 'is new'}"
    gone = next((file["path"] for file in before if file["sha256"] not in new), None)
    return f"{gone} is gone" if gone else "the files' order or number has changed"

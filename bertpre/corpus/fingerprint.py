"""Notices when the input of a stage has changed."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bertpre.config import CorpusConfig
from bertpre.config.setting import settings_of
from bertpre.corpus.files import find_files
from bertpre.storage import sha256_of

Fingerprint = dict[str, Any]  # settings by name; a list of files under the name of their flag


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
        paths = find_files(named, flag).paths if named or flag == "input_file" else ()
        found[flag] = fingerprint_files(paths, known.get(flag, ()))
    return found


def difference(recorded: Fingerprint, now: Fingerprint) -> str | None:
    """The first difference, in words. Files that were only moved or touched are the same."""
    for name in {**now, **recorded}:
        before, after = recorded.get(name), now.get(name)
        if isinstance(before, list) or isinstance(after, list):
            if changed := _changed_file(before or [], after or []):
                return f"--{name}: {changed}"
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

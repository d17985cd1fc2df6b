"""Writes a model folder in any format, which takes its name only once it has been checked."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.export.huggingface import write_huggingface
from bertpre.export.reading import FORMAT_VERSION, RECORD, read_export_record
from bertpre.export.saved import Saved
from bertpre.export.tensorflow_formats import write_keras, write_onnx, write_saved_model
from bertpre.vocab.agreement import check_same_ids
from bertpre.vocab.files import SPEC, write_tokenizer

log = logging.getLogger(__name__)

_WRITERS = {
    "huggingface": write_huggingface,
    "keras": write_keras,
    "saved_model": write_saved_model,
    "onnx": write_onnx,
}


def is_taken(path: Path) -> bool:
    return path.exists() and (path.is_file() or any(path.iterdir()))


@contextlib.contextmanager
def export_folder(
    path: Path, fields: dict[str, Any], kept_weights: Collection[str] = ()
) -> Iterator[Path]:
    """An earlier export is replaced only if it can be made again, and is otherwise moved aside.

    `kept_weights` are the hashes of the run's checkpoints.
    """
    with storage.new_folder(path) as folder:
        yield folder
        record = fields | {"files": storage.hash_files(folder)}
        storage.write_record(folder / RECORD, FORMAT_VERSION, record)
        if is_taken(path) and not _is_replaceable(path, fields["format"], kept_weights):
            log.warning("The earlier %s is kept as %s.", path, storage.set_aside(path))


def _is_replaceable(path: Path, format_name: str, kept_weights: Collection[str]) -> bool:
    if not (path / RECORD).exists():
        return False
    found = storage.hash_files(path)
    del found[RECORD]
    record = read_export_record(path)
    has_source = record.get("weights_sha256") in (None, *kept_weights)
    return has_source and record["format"] == format_name and found == record["files"]


def is_up_to_date(path: Path, facts: dict[str, Any]) -> bool:
    if not (path / RECORD).exists():
        return False
    record = read_export_record(path)
    same = all(record.get(name) == facts[name] for name in ("weights_sha256", "run_step"))
    model_files = {k: v for k, v in record["files"].items() if k != "README.md"}
    return same and not storage.first_changed(path, model_files)


def write_export(
    saved: Saved,
    path: Path,
    format_name: str,
    facts: dict[str, Any],
    texts: Sequence[str],
    kept_weights: Collection[str],
) -> None:
    """`facts` go into the record and the card. The tokenizer is checked on `texts`."""
    task_head = saved.task_head and dataclasses.asdict(saved.task_head)
    fields = {"format": format_name, "objective": saved.objective, "task_head": task_head, **facts}
    with export_folder(path, fields, kept_weights) as folder:
        write_tokenizer(folder, saved.tokenizer, saved.max_length)
        check_same_ids(saved.tokenizer, (folder / SPEC).read_text(encoding="utf-8"), texts)
        _WRITERS[format_name](saved, folder, facts)

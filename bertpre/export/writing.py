"""Writes a model folder in any format, which takes its name only once it has been checked."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.errors import UserError
from bertpre.export.checks import full_precision
from bertpre.export.huggingface import write_huggingface
from bertpre.export.onnx_folder import Comparison, write_onnx
from bertpre.export.tensorflow_formats import write_keras, write_saved_model
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import EXPORT_MANIFEST, EXPORT_VERSION, ExportManifest
from bertpre.vocab.files import SPEC, check_same_ids, write_tokenizer

log = logging.getLogger(__name__)

_WRITERS: dict[str, Callable[[PretrainedModel, Path, ExportManifest], None]] = {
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
        storage.write_record(folder / EXPORT_MANIFEST, EXPORT_VERSION, record)
        if is_taken(path) and not _is_replaceable(path, fields["format"], kept_weights):
            log.warning("The earlier %s is kept as %s.", path, storage.set_aside(path))


def _manifest_if_whole(path: Path) -> ExportManifest | None:
    try:
        return ExportManifest.read(path)
    except UserError:  # exporting again is the fix
        return None


def _is_replaceable(path: Path, format_name: str, kept_weights: Collection[str]) -> bool:
    if not (earlier := _manifest_if_whole(path)):
        return False
    found = storage.hash_files(path)
    del found[EXPORT_MANIFEST]
    has_source = earlier.weights_sha256 in ("", *kept_weights)
    return has_source and earlier.format == format_name and found == earlier.files


def is_up_to_date(path: Path, wanted: ExportManifest) -> bool:
    if not (found := _manifest_if_whole(path)):
        return False
    is_same = (found.weights_sha256, found.run_step) == (wanted.weights_sha256, wanted.run_step)
    is_same &= found.temperature == wanted.temperature
    model_files = {k: v for k, v in found.files.items() if k != "README.md"}
    return is_same and not storage.first_changed(path, model_files)


def write_export(
    pretrained: PretrainedModel,
    path: Path,
    manifest: ExportManifest,
    texts: Sequence[str],
    kept_weights: Collection[str],
    compare_int8: Comparison | None = None,
) -> None:
    """The tokenizer is checked on `texts`. With `compare_int8`, an ONNX model is quantized."""
    with export_folder(path, dataclasses.asdict(manifest), kept_weights) as folder:
        has_segments = "token_type_ids" in pretrained.config.input_names
        write_tokenizer(folder, pretrained.tokenizer, pretrained.max_length, has_segments)
        check_same_ids(pretrained.tokenizer, (folder / SPEC).read_text(encoding="utf-8"), texts)
        with full_precision():
            if compare_int8:
                write_onnx(pretrained, folder, manifest, compare_int8)
            else:
                _WRITERS[manifest.format](pretrained, folder, manifest)

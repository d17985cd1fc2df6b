"""The export stage: a folder in any format, which takes its name only once it has been checked."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.config import Config
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.export.huggingface import write_huggingface
from bertpre.export.onnx import Int8Trial, write_onnx
from bertpre.export.tensorflow_formats import (
    full_precision,
    write_keras,
    write_saved_model,
    write_tfrecord,
)
from bertpre.models.bert import Bert
from bertpre.pretrained import PretrainedModel, write_sentence_files
from bertpre.run import EXPORT_MANIFEST, EXPORT_VERSION, ExportManifest, Run
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.metrics import ON_TRAINING_DATA, SAMPLED_ROWS
from bertpre.train.devices import device_errors_explained
from bertpre.vocab import Tokenizer
from bertpre.vocab.files import TOKENIZER_JSON, check_same_ids, read_tokenizer, write_tokenizer

log = logging.getLogger(__name__)


_WRITERS: dict[str, Callable[[PretrainedModel, Path, ExportManifest], None]] = {
    "huggingface": write_huggingface,
    "keras": write_keras,
    "saved_model": write_saved_model,
    "onnx": write_onnx,
}
_CHECKED_SENTENCES = 300


def _is_taken(path: Path) -> bool:
    return path.exists() and (path.is_file() or any(path.iterdir()))


@contextlib.contextmanager
def _export_folder(
    path: Path, fields: dict[str, Any], kept_weights: Collection[str] = ()
) -> Iterator[Path]:
    """An earlier export is replaced only if it can be made again, and is otherwise moved aside.

    `kept_weights` are the hashes of the run's checkpoints.
    """
    with storage.new_folder(path) as folder:
        yield folder
        storage.seal(folder, EXPORT_VERSION, fields, EXPORT_MANIFEST)
        if _is_taken(path) and not _is_replaceable(path, fields["format"], kept_weights):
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


def _is_up_to_date(path: Path, wanted: ExportManifest) -> bool:
    if not (found := _manifest_if_whole(path)):
        return False
    is_same = (found.weights_sha256, found.run_step) == (wanted.weights_sha256, wanted.run_step)
    is_same &= (found.temperature, found.head_sha256) == (wanted.temperature, wanted.head_sha256)
    model_files = {k: v for k, v in found.files.items() if k != "README.md"}
    return is_same and not storage.first_changed(path, model_files)


def _heldout_sentences(run: Run, tokenizer: Tokenizer) -> list[str]:
    """There are none for a run whose store is gone, or that never had one."""
    if not run.data.exists():
        return []
    text = open_store(run.data, check=("heldout",)).heldout
    return [tokenizer.decode(ids.tolist()) for ids in text.spread_sentences(_CHECKED_SENTENCES)]


def write_model(
    pretrained: PretrainedModel,
    folder: Path,
    manifest: ExportManifest,
    texts: list[str],
    trial: Int8Trial | None = None,
) -> None:
    """Checks the tokenizer on `texts`, and the model's outputs. With `trial`, it is quantized."""
    has_segments = "token_type_ids" in pretrained.architecture.input_names
    write_tokenizer(folder, pretrained.tokenizer, pretrained.max_length, has_segments)
    check_same_ids(pretrained.tokenizer, (folder / TOKENIZER_JSON).read_text("utf-8"), texts)
    if pretrained.sentence_options:
        write_sentence_files(folder, pretrained)
    with full_precision():
        if trial:
            write_onnx(pretrained, folder, manifest, trial)
        else:
            _WRITERS[manifest.format](pretrained, folder, manifest)


def _export(
    run: Run,
    checkpoint: Checkpoint,
    format_name: str,
    path: Path,
    unless_there: bool = False,
    quantize: bool = False,
) -> Path:
    pretrained = PretrainedModel.from_checkpoint(run, checkpoint)
    state, settings = checkpoint.state, checkpoint.manifest.settings
    # Only the results have a fine-tuned model's scores with its temperature and thresholds.
    outcome = run.outcome_of(checkpoint)
    results = run.current_results() if outcome.weights_sha256 else {}
    heldout = state.evaluation if state.evaluation.get("step") == state.step else {}
    heldout = {} if heldout.get(ON_TRAINING_DATA) else heldout
    scores = {name: results.get(name, x) for name, x in heldout.items() if name != SAMPLED_ROWS}
    start = settings.get("init_checkpoint") or settings.get("model") or ""
    inputs = str(settings.get("input_file") or settings.get("train_file"))
    manifest = ExportManifest(
        format_name,
        pretrained.objective,
        pretrained.task,
        state.step,
        state.tokens,
        state.seconds,
        heldout=scores,
        weights_sha256=checkpoint.weights_sha256,
        run_step=run.chosen.checkpoints.steps()[-1],
        temperature=outcome.temperature,
        head_sha256=outcome.head_sha256,
        started_from=Path(start).name if Path(start).is_absolute() else start,
        datasets=sorted(set(re.findall(r"hf://datasets/([\w.-]+/[\w.-]+)", inputs))),
    )
    if unless_there and _is_up_to_date(path, manifest):
        return path
    texts = _heldout_sentences(run, pretrained.tokenizer)
    kept_weights = {x.weights_sha256 for y in (run, run.student) for x in y.checkpoints.records()}
    with _export_folder(path, dataclasses.asdict(manifest), kept_weights) as folder:
        trial = Int8Trial(run, texts) if quantize else None
        write_model(pretrained, folder, manifest, texts, trial)
    checked = "ids, and its outputs before quantization," if quantize else "ids and outputs"
    log.info("Exported step %s; its %s match the trained model's.", f"{state.step:,}", checked)
    return path


def when_done(run: Run) -> Path:
    """For a caller that holds the run's lock."""
    return _export(run, run.checkpoint(), "huggingface", run.export, unless_there=True)


def _destination(run: Run, format_name: str, given: str | None) -> Path:
    if not run.exists:
        raise UserError(f"--output_dir={run} is not a run. Name the folder that you trained in.")
    if not given:
        return run.export if format_name == "huggingface" else run.path / f"export_{format_name}"
    path = Path(given).expanduser().resolve()
    if _is_taken(path) and not (path / EXPORT_MANIFEST).exists():
        raise UserError(f"{given} exists, and is not an export. Choose another --export_dir.")
    return path


def _lock_for(run: Run, path: Path) -> contextlib.AbstractContextManager[None]:
    """An export to somewhere else only reads the run, which may be read-only."""
    is_inside = path.resolve().is_relative_to(run.path.resolve())
    return run.locked() if is_inside else storage.claimed(path, "export_dir")


def export_model(
    run: Run, format_name: str, which: str | None, destination: str | None, quantize: bool = False
) -> Path:
    """The `export` command, for a model."""
    path = _destination(run, format_name, destination)
    with _lock_for(run, path), device_errors_explained():
        return _export(run, run.checkpoint(which), format_name, path, quantize=quantize)


def export_examples(run: Run, config: Config, destination: str | None) -> Path:
    """The `export` command, for TFRecords: one pass over each split, with a bert_config.json."""
    path = _destination(run, "tfrecord", destination)
    examples = dataclasses.replace(config.examples, pack=False)
    fields = {"format": "tfrecord", **vars(examples)}
    with _lock_for(run, path), device_errors_explained(), _export_folder(path, fields) as folder:
        store, tokenizer = run.open_store(), read_tokenizer(run.vocab)
        for name, text in [("train", store.train), ("heldout", store.heldout)]:
            if len(text.tokens):
                batches = Batches(text, tokenizer, examples, config.training.random_seed)
                counts = write_tfrecord(batches, folder / f"{name}.tfrecord", examples.has_pairs)
                log.info("%s.tfrecord: %d examples; %d with no NSP label left out", name, *counts)
        model = Bert.of(config.as_dict() | {"vocab_size": len(tokenizer)}).for_fine_tuning()
        (folder / "bert_config.json").write_text(json.dumps(vars(model), indent=2))
        write_tokenizer(folder, tokenizer, examples.max_seq_length)
    log.info(
        "Give run_pretraining.py --max_seq_length=%d --max_predictions_per_seq=%d",
        examples.max_seq_length, examples.max_predictions_per_seq,
    )  # fmt: skip
    return path

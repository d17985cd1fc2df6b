"""The export stage."""

import dataclasses
import json
import logging
from pathlib import Path

from bertpre.config.resolved import Pretraining
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.export import writing
from bertpre.export.tfrecord import write_tfrecord
from bertpre.model.loading import for_fine_tuning
from bertpre.pipeline import quantization
from bertpre.pipeline.data import open_checked_store
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.folder import Run
from bertpre.run.manifests import EXPORT_MANIFEST, ExportManifest
from bertpre.training.devices import device_errors_explained
from bertpre.vocab.files import read_tokenizer, write_tokenizer
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHECKED_SENTENCES = 300


def _heldout_sentences(run: Run, tokenizer: Tokenizer) -> list[str]:
    """There are none for a run whose store is gone, or that never had one."""
    if not run.data.exists():
        return []
    text = open_store(run.data, check=("heldout",)).heldout
    return [tokenizer.decode(ids.tolist()) for ids in text.spread_sentences(_CHECKED_SENTENCES)]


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
    start = settings.get("init_checkpoint") or settings.get("model") or ""
    manifest = ExportManifest(
        format_name,
        pretrained.objective,
        pretrained.task,
        state.step,
        state.tokens,
        state.seconds,
        heldout=state.evaluation if state.evaluation.get("step") == state.step else {},
        weights_sha256=checkpoint.weights_sha256,
        run_step=run.chosen.checkpoints.steps()[-1],
        temperature=run.outcome_of(checkpoint).temperature,
        started_from=Path(start).name if Path(start).is_absolute() else start,
    )
    if unless_there and writing.is_up_to_date(path, manifest):
        return path
    texts = _heldout_sentences(run, pretrained.tokenizer)
    kept_weights = {x.weights_sha256 for y in (run, run.student) for x in y.checkpoints.records()}
    compare = quantization.comparison(run, pretrained, texts) if quantize else None
    writing.write_export(pretrained, path, manifest, texts, kept_weights, compare)
    checked = "ids, and its outputs before quantization," if quantize else "ids and outputs"
    log.info("Exported step %s; its %s match the trained model's.", f"{state.step:,}", checked)
    return path


def export_when_done(run: Run, checkpoint: Checkpoint) -> Path:
    """For a caller that holds the run's lock."""
    return _export(run, checkpoint, "huggingface", run.export, unless_there=True)


def _destination(run: Run, format_name: str, given: str | None) -> Path:
    if not run.exists:
        raise UserError(f"--output_dir={run} is not a run. Name the folder that you trained in.")
    if not given:
        return run.export if format_name == "huggingface" else run.path / f"export_{format_name}"
    path = Path(given).expanduser().resolve()
    if writing.is_taken(path) and not (path / EXPORT_MANIFEST).exists():
        raise UserError(f"{given} exists, and is not an export. Choose another --export_dir.")
    return path


def export(
    run: Run, format_name: str, which: str | None, destination: str | None, quantize: bool = False
) -> Path:
    """The `export` command, for a model."""
    path = _destination(run, format_name, destination)
    with run.locked(), device_errors_explained():
        return _export(run, run.checkpoint(which), format_name, path, quantize=quantize)


def export_examples(plan: Plan[Pretraining], destination: str | None) -> Path:
    """The `export` command, for TFRecords: one pass over each split, with a bert_config.json."""
    run, config = plan.run, plan.config
    path = _destination(run, "tfrecord", destination)
    examples = config.examples._replace(pack=False)
    fields = {"format": "tfrecord", **examples._asdict()}
    with run.locked(), device_errors_explained(), writing.export_folder(path, fields) as folder:
        store, tokenizer = open_checked_store(run), read_tokenizer(run.vocab)
        for name, text in [("train", store.train), ("heldout", store.heldout)]:
            if len(text.tokens):
                batches = Batches(text, tokenizer, examples, config.training.random_seed)
                needs_label = examples.objective != "mlm"
                counts = write_tfrecord(batches, folder / f"{name}.tfrecord", needs_label)
                log.info("%s.tfrecord: %d examples; %d left out for want of a label", name, *counts)
        model = for_fine_tuning(dataclasses.replace(config.model, vocab_size=len(tokenizer)))
        (folder / "bert_config.json").write_text(json.dumps(model.stock_fields(), indent=2))
        write_tokenizer(folder, tokenizer, examples.max_seq_length)
    log.info(
        "Give run_pretraining.py --max_seq_length=%d --max_predictions_per_seq=%d",
        examples.max_seq_length, examples.max_predictions_per_seq,
    )  # fmt: skip
    return path

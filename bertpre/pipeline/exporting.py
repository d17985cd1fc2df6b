"""The export stage."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from bertpre.config import Architecture, Config
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.export import writing
from bertpre.export.building import for_fine_tuning
from bertpre.export.reading import RECORD
from bertpre.export.saved import Saved, card_facts
from bertpre.export.tfrecord import write_tfrecord
from bertpre.pipeline.data import open_checked_store
from bertpre.pipeline.settings import Plan
from bertpre.run_folder import RunFolder
from bertpre.training.checkpoints import Checkpoints
from bertpre.vocab.files import read_tokenizer, write_tokenizer
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHECKED_SENTENCES = 300


def _heldout_sentences(run: RunFolder, tokenizer: Tokenizer) -> list[str]:
    """There are none for a run whose store is gone, or that never had one."""
    if not run.data.exists():
        return []
    text = open_store(run.data, check=("heldout",)).heldout
    return [tokenizer.decode(ids.tolist()) for ids in text.spread_sentences(_CHECKED_SENTENCES)]


def _export(run: RunFolder, which: str, format_name: str, path: Path, unless_there: bool) -> Path:
    checkpoints = Checkpoints(run.checkpoints)
    checkpoint = checkpoints.choose(which)
    state, settings = checkpoint.state, checkpoint.made_from["settings"]
    start = settings.get("init_checkpoint") or settings.get("model") or ""
    facts: dict[str, Any] = card_facts(checkpoint) | {
        "run_step": checkpoints.steps()[-1],
        "started_from": Path(start).name if Path(start).is_absolute() else start,
    }
    if unless_there and writing.is_up_to_date(path, facts):
        return path
    saved = Saved.from_checkpoint(run, checkpoint)
    texts = _heldout_sentences(run, saved.tokenizer)
    writing.write_export(saved, path, format_name, facts, texts, checkpoints.weight_hashes())
    log.info("Exported step %s; its ids and outputs match the trained model's.", f"{state.step:,}")
    return path


def export_when_done(run: RunFolder, which: str) -> Path:
    """For a caller that holds the run's lock."""
    return _export(run, which, "huggingface", run.export, unless_there=True)


def _destination(run: RunFolder, format_name: str, given: str | None) -> Path:
    if not run.exists:
        raise UserError(f"--output_dir={run} is not a run. Name the folder that you trained in.")
    if not given:
        return run.export if format_name == "huggingface" else run.path / f"export_{format_name}"
    path = Path(given).expanduser().resolve()
    if writing.is_taken(path) and not (path / RECORD).exists():
        raise UserError(f"{given} exists, and is not an export. Choose another --export_dir.")
    return path


def export(run: RunFolder, format_name: str, which: str | None, destination: str | None) -> Path:
    """The `export` command, for a model."""
    path = _destination(run, format_name, destination)
    with run.locked():
        which = which or ("best" if run.is_finetuning else "last")
        return _export(run, which, format_name, path, unless_there=False)


def export_examples(plan: Plan[Config], destination: str | None) -> Path:
    """The `export` command, for TFRecords: one pass over each split, with a bert_config.json."""
    run, config = plan.run, plan.config
    path = _destination(run, "tfrecord", destination)
    examples = dataclasses.replace(config.examples, pack=False)
    fields = {"format": "tfrecord", **dataclasses.asdict(examples)}
    with run.locked(), writing.export_folder(path, fields) as folder:
        store, tokenizer = open_checked_store(run), read_tokenizer(run.vocab)
        for name, text in [("train", store.train), ("heldout", store.heldout)]:
            if len(text.tokens):
                batches = Batches(text, tokenizer, examples, config.training.random_seed)
                needs_label = examples.objective != "mlm"
                counts = write_tfrecord(batches, folder / f"{name}.tfrecord", needs_label)
                log.info("%s.tfrecord: %d examples; %d left out for want of a label", name, *counts)
        shape = for_fine_tuning(Architecture.of(config.as_dict() | {"vocab_size": len(tokenizer)}))
        (folder / "bert_config.json").write_text(json.dumps(dataclasses.asdict(shape), indent=2))
        write_tokenizer(folder, tokenizer, examples.max_seq_length)
    log.info(
        "Give run_pretraining.py --max_seq_length=%d --max_predictions_per_seq=%d",
        examples.max_seq_length, examples.max_predictions_per_seq,
    )  # fmt: skip
    return path

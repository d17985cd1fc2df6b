"""The export stage."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from bertpre.config import Architecture, Config
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import Text, open_store
from bertpre.errors import UserError
from bertpre.export import writing
from bertpre.export.building import for_fine_tuning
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
_OVERFITTED = 0.05  # in held-out loss


def heldout_sentences(run: RunFolder, tokenizer: Tokenizer, count: int) -> list[str]:
    """Evenly spread. There are none for a run whose store is gone, or that never had one."""
    if not run.data.exists():
        return []
    store = open_store(run.data, check=("heldout",))
    text: Text = store.heldout
    last = len(text.sentences) - 2
    chosen = np.unique(np.linspace(0, last, count if last >= 0 else 0, dtype=int))
    return [
        tokenizer.decode(text.tokens[slice(*text.sentences[i : i + 2])].tolist()) for i in chosen
    ]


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
    texts = heldout_sentences(run, saved.tokenizer, _CHECKED_SENTENCES)
    writing.write_export(saved, path, format_name, facts, texts, checkpoints.weight_hashes())
    log.info("Exported step %s; its ids and outputs match the trained model's.", f"{state.step:,}")
    loss = facts["heldout"].get("mlm_loss")
    if loss and state.best_score and loss > state.best_score + _OVERFITTED:
        log.warning(
            "The held-out loss was lower at step %s (%.3f): the model has begun to memorize its "
            "text. `bertpre export --checkpoint=best` takes that step.",
            f"{state.best_step:,}", state.best_score,
        )  # fmt: skip
    return path


def export_when_done(run: RunFolder, which: str) -> Path:
    """For a caller that holds the run's lock."""
    return _export(run, which, "huggingface", run.export, unless_there=True)


def _destination(run: RunFolder, format_name: str, given: str | None) -> Path:
    if not run.exists:
        raise UserError(f"--output_dir={run} is not a run. Name the folder that you trained in.")
    if given:
        return Path(given).expanduser().absolute()
    return run.export if format_name == "huggingface" else run.path / f"export_{format_name}"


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

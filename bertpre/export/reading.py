"""Opens a model by the name a user gave: a run, an exported folder, or a name on the Hub.

Only JSON, text and safetensors are read. Nothing is unpickled, and no code is imported.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bertpre import storage
from bertpre.config.architecture import Architecture, read_bert_config
from bertpre.errors import UserError
from bertpre.export.saved import Saved, TaskHead
from bertpre.run_folder import RunFolder
from bertpre.training.checkpoints import Checkpoints
from bertpre.vocab import files as tokenizer_files

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG, WEIGHTS, RECORD = "config.json", "model.safetensors", "bertpre.json"
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_INDEX = f"{WEIGHTS}.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_model(name: str | os.PathLike[str]) -> Saved:
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.exists and (run.config.exists() or not (path / CONFIG).exists()):
        return _open_run(run)
    if path.is_dir():
        return read_folder(path, str(name))
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds the model's {CONFIG}.")
    if not _HUB_NAME.fullmatch(str(name)) or Path(path.parts[0]).exists():
        raise UserError(f"{name} does not exist. Name a run, an exported folder or a Hub model.")
    return read_folder(_download(str(name)), str(name))


def _open_run(run: RunFolder) -> Saved:
    checkpoints = Checkpoints(run.checkpoints)
    steps = checkpoints.steps()
    if (run.export / RECORD).exists():
        record = read_export_record(run.export)
        if not steps or steps[-1] <= record["run_step"]:
            return read_folder(run.export, str(run))
    checkpoint = checkpoints.choose("best" if run.is_finetuning else "last")
    log.info("%s has no up-to-date export: using its step %d.", run, checkpoint.state.step)
    return Saved.from_checkpoint(run, checkpoint)


def read_export_record(folder: Path) -> dict[str, Any]:
    return storage.read_record(folder / RECORD, FORMAT_VERSION, "Export the model again.")


def _download(name: str) -> Path:
    import huggingface_hub as hub  # slow to import
    from huggingface_hub import errors

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file))
        except errors.LocalEntryNotFoundError:
            if file == CONFIG:
                raise
        except errors.EntryNotFoundError:
            pass
        return None

    try:
        config = fetch(CONFIG)
        if config is None:
            raise UserError(f"The Hub's {name} has no {CONFIG}, so it is not a BERT.")
        read_bert_config(config, name)  # before the large files
        if not fetch(WEIGHTS) and (index := fetch(_INDEX)):
            for shard in _shard_names(index):
                fetch(shard)
        fetch(tokenizer_files.CONFIG)
        if not fetch(tokenizer_files.SPEC):
            fetch(tokenizer_files.WORDS)
            fetch(tokenizer_files.ADDED)
        if fetch(RECORD):
            fetch(tokenizer_files.SPIECE)
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0][:120]
        raise UserError(
            f"{name} is no folder here, and could not be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the connection."
        ) from None
    return config.parent


def _shard_names(index: Path) -> list[str]:
    names = storage.read_json(index, "Restore it.").get("weight_map", {}).values()
    return sorted({Path(name).name for name in names})


def read_folder(folder: Path, name: str) -> Saved:
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} has no {CONFIG}. Name a run, an exported folder or a Hub model.")
    try:
        shape = Architecture.of(read_bert_config(folder / CONFIG, name))
    except TypeError:
        raise UserError(f"{name}: its {CONFIG} lacks some of BERT's sizes.") from None
    record = read_export_record(folder) if (folder / RECORD).exists() else {}
    weights = _read_weights(folder, name)
    tokenizer = tokenizer_files.read_tokenizer(folder)
    if len(tokenizer) > shape.vocab_size:
        raise UserError(
            f"{name}: its tokenizer has {len(tokenizer):,} pieces, but its model only "
            f"{shape.vocab_size:,}. They do not belong together."
        )
    stated = tokenizer_files.read_tokenizer_config(folder).get("model_max_length") or 1e9
    max_length = int(min(stated, shape.max_position_embeddings))
    task_head = TaskHead(**record["task_head"]) if record.get("task_head") else None
    task_head = task_head or _published_head(folder, weights)
    objective = record.get("objective", "mlm_nsp")
    return Saved(name, shape, weights, tokenizer, max_length, objective, task_head)


def _read_weights(folder: Path, name: str) -> dict[str, np.ndarray]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16; slow to import)

    files = _shard_names(folder / _INDEX) if (folder / _INDEX).exists() else [WEIGHTS]
    if not (folder / files[0]).exists():
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code, so they "
            "are not read: load the model in transformers, and convert it with save_pretrained()."
        )
    weights: dict[str, np.ndarray] = {}
    for file in files:
        try:
            found = safetensors.numpy.load_file(folder / file)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{folder / file} is damaged ({error}). Restore it.") from None
        weights |= {_usual_name(k): v.astype(np.float32, copy=False) for k, v in found.items()}
    return weights


def _usual_name(name: str) -> str:
    """Older models call a norm's weights gamma and beta, and a bare encoder has no prefix."""
    name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
    name = name.replace("cls.predictions.decoder.bias", "cls.predictions.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


def _published_head(folder: Path, weights: dict[str, np.ndarray]) -> TaskHead | None:
    config = storage.read_json(folder / CONFIG, "")
    if "BertForSequenceClassification" not in (config.get("architectures") or []):
        return None
    count = len(weights.get("classifier.bias", ()))
    labels = [config.get("id2label", {}).get(str(i), f"LABEL_{i}") for i in range(count)]
    tasks = {theirs: ours for ours, theirs in PROBLEM_TYPES.items()}
    usual = "regression" if count == 1 else "classification"
    return TaskHead(tasks.get(config.get("problem_type", ""), usual), labels) if count else None

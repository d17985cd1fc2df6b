"""Opens a model by the name a user gave: a run, an exported folder, or a name on the Hub.

Only JSON, text and safetensors are read. Nothing is unpickled, and no code is imported.
"""

import logging
import os
import re
from pathlib import Path

import safetensors
import safetensors.numpy

from bertpre import storage
from bertpre.errors import UserError
from bertpre.pretrained import sentence
from bertpre.pretrained.families import family_of, read_model_config
from bertpre.pretrained.family import Stored
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.folder import Run
from bertpre.run.manifests import EXPORT_MANIFEST, ExportManifest
from bertpre.vocab import files as tokenizer_files

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_model(name: str | os.PathLike[str]) -> PretrainedModel:
    path = Path(name).expanduser()
    run = Run(path)
    if run.exists and (run.config.exists() or not (path / CONFIG).exists()):
        return model_of(run, says_which=True)
    if path.is_dir():
        if _has_altered_weights(path):  # on purpose, perhaps, by save_pretrained()
            log.warning(
                "%s is not as it was exported. If it is damaged, restore it.", path / WEIGHTS
            )
        return read_folder(path, str(name))
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds the model's {CONFIG}.")
    if not _HUB_NAME.fullmatch(str(name)) or Path(path.parts[0]).exists():
        raise UserError(f"{name} does not exist. Name a run, an exported folder or a Hub model.")
    return read_folder(_download(str(name)), str(name))


def model_of(run: Run, says_which: bool = False) -> PretrainedModel:
    if run.has_current_export():
        if not _has_altered_weights(run.export):
            return read_folder(run.export, str(run))
        log.warning("%s is damaged or altered, so it is not used.", run.export / WEIGHTS)
    checkpoint = run.checkpoint()
    if says_which:
        log.info("%s has no up-to-date export: using its step %d.", run, checkpoint.state.step)
    return PretrainedModel.from_checkpoint(run, checkpoint)


def _has_altered_weights(folder: Path) -> bool:
    manifest = ExportManifest.read(folder)
    if not manifest or WEIGHTS not in manifest.files:
        return False
    return bool(storage.first_changed(folder, {WEIGHTS: manifest.files[WEIGHTS]}))


def _download(name: str) -> Path:
    import huggingface_hub as hub  # slow to import
    from huggingface_hub import errors

    is_offline = hub.is_offline_mode()  # then the cache is all that there is

    def fetch(file: str) -> Path | None:
        """None for a file that the Hub has said it lacks. A failed request says no such thing."""
        try:
            return Path(hub.hf_hub_download(name, file))
        except errors.LocalEntryNotFoundError as error:
            answer = getattr(error.__cause__, "response", None)  # a mirror gives a bare 404
            is_absent = getattr(answer, "status_code", None) == 404
            if not (is_absent or is_offline or hub.try_to_load_from_cache(name, file)):
                raise
        except errors.EntryNotFoundError:
            pass
        return None

    try:
        config = fetch(CONFIG)
        if config is None:
            raise FileNotFoundError(f"no {CONFIG} was found")
        read_model_config(config, name)  # before the large files
        if not fetch(WEIGHTS) and (index := fetch(_INDEX)):
            for shard in _shard_names(index):
                fetch(shard)
        fetch(tokenizer_files.CONFIG)
        if not fetch(tokenizer_files.SPEC):
            if not fetch(tokenizer_files.WORDS) and fetch(tokenizer_files.BPE_TOKENS):
                fetch(tokenizer_files.BPE_MERGES)
            fetch(tokenizer_files.ADDED)
        if fetch(sentence.MODULES):
            fetch(sentence.POOLING)
            fetch(sentence.LENGTH)
        if fetch(EXPORT_MANIFEST):
            fetch(tokenizer_files.SPIECE)
    except UserError:
        raise
    except Exception as error:  # a download that is cut off raises the HTTP library's own
        cause = str(error).strip().partition("\n")[0][:120]
        raise UserError(
            f"{name} is no folder here, and could not be fetched from the Hugging Face Hub "
            f"({cause}). Check the name and the connection, or set HF_HUB_OFFLINE=1 to use "
            "what has been downloaded."
        ) from None
    return config.parent


def _shard_names(index: Path) -> list[str]:
    names = storage.read_json(index, "Restore it.").get("weight_map", {}).values()
    if not names:
        raise UserError(f"{index} lists no weights. Restore it.")
    return sorted({Path(name).name for name in names})


def read_folder(folder: Path, name: str) -> PretrainedModel:
    if not (folder / CONFIG).exists():
        raise UserError(f"{name} has no {CONFIG}. Name a run, an exported folder or a Hub model.")
    config = read_model_config(folder / CONFIG, name)
    is_sharded = (folder / _INDEX).exists() and not (folder / WEIGHTS).exists()
    files = _shard_names(folder / _INDEX) if is_sharded else [WEIGHTS]
    if is_sharded and (lost := next((x for x in files if not (folder / x).exists()), None)):
        raise UserError(f"{name} lacks {lost}, which its {_INDEX} lists. Restore it.")
    if not (folder / files[0]).exists():
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code, so they "
            "are not read: load the model in transformers, and convert it with save_pretrained()."
        )
    tokenizer = tokenizer_files.read_tokenizer(folder)
    if len(tokenizer) > config.vocab_size:
        raise UserError(
            f"{name}: its tokenizer has {len(tokenizer):,} tokens, but its model only "
            f"{config.vocab_size:,}. They do not belong together."
        )
    stated = tokenizer_files.read_tokenizer_config(folder).get("model_max_length") or 1e9
    manifest = ExportManifest.read(folder) or ExportManifest("huggingface")
    config_json = storage.read_json(folder / CONFIG, "Restore it.")
    paths = [folder / file for file in files]
    return PretrainedModel(
        name,
        config,
        tokenizer,
        int(min(stated, config.max_position_embeddings)),
        lambda: family_of(config).read_weights(_read_shards(paths), config_json),
        manifest.objective,
        manifest.task_head,
        config_json,
        sentence.read_options(folder),
        sentence.read_length(folder),
    )


def _read_shards(paths: list[Path]) -> Stored:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16; slow to import)

    weights: Stored = {}
    for path in paths:
        try:
            weights |= safetensors.numpy.load_file(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it.") from None
    return weights

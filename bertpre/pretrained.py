"""A trained model, by the name that a user gave: a run, an exported folder, or a name on the Hub.

Only JSON, text and safetensors are read. Nothing is unpickled, and no code is imported.
"""

import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from bertpre import storage
from bertpre.config.resolve import model_fields
from bertpre.errors import UserError
from bertpre.models import ARCHITECTURES
from bertpre.models.architecture import BOW_HEAD, Architecture, Shapes, Weights
from bertpre.run import EXPORT_MANIFEST, ExportManifest, Outcome, Run
from bertpre.run.checkpoints import (
    POOLED_BY,
    Checkpoint,
    FinetuningManifest,
    PretrainingManifest,
    TaskSpec,
)
from bertpre.vocab import Tokenizer
from bertpre.vocab.files import TOKENIZER_FILES, read_tokenizer, read_tokenizer_config

log = logging.getLogger(__name__)


CONFIG, WEIGHTS = "config.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
LAST_LAYER = re.compile(r"(cnn\.)?classifier\.(weight|bias)")  # of a head that scores labels
_OTHER_WEIGHTS = {".onnx": "ONNX", ".gguf": "GGUF", ".h5": "TensorFlow", ".msgpack": "Flax"}

# Where sentence-transformers states how a model makes its vectors.
_MODULES, _ENCODER, _POOLING = "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"
_LIBRARY = "config_sentence_transformers.json"
_SENTENCE_FILES = (_MODULES, _ENCODER, _POOLING, _LIBRARY)
_MODES = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}
# The settings that bertpre follows or carries, and writes back, with their defaults.
_FOLLOWED: dict[str, dict[str, Any]] = {
    _ENCODER: {"do_lower_case": False},
    _POOLING: {"include_prompt": True},
    _LIBRARY: {
        "prompts": {},
        "default_prompt_name": None,
        "truncate_dim": None,
        "similarity_fn_name": "cosine",
    },
}
_DEFAULTS = {name: value for of_file in _FOLLOWED.values() for name, value in of_file.items()}
_SIZES = ("__version__", "max_seq_length", "word_embedding_dimension", "embedding_dimension")
# Any other setting must be empty, or have this value.
_USUAL = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclasses.dataclass
class PretrainedModel:
    """Its architecture and tokenizer are read at once, and its weights on first use."""

    name: str
    architecture: Architecture
    tokenizer: Tokenizer
    max_length: int  # that it was trained at
    read_weights: Callable[[], Weights]
    objective: str = "mlm_nsp"
    task: TaskSpec | None = None  # if bertpre fine-tuned it
    config_json: dict[str, Any] = dataclasses.field(default_factory=dict)  # if it has one
    # Of an embedding model: `pooling`, `normalize`, and those of `_FOLLOWED` that it sets. If it
    # states something that bertpre lacks, its pooling is "other", and `unknown` names that.
    sentence_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    sentence_length: int | None = None
    # What sentence-transformers states of a reranker: its prompts and its `activation_fn`.
    reranker_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_distilled: bool = False  # known for a run's checkpoint alone
    pinned_name: str = ""  # NAME@COMMIT, if it is from the Hub
    scratch_tokens: int | None = None  # if bertpre pretrained it from scratch, on how many

    def __post_init__(self) -> None:
        if self.is_distilled or not self.architecture.has_nsp_head:
            self.objective = "mlm"
        if self.task:
            self.tokenizer = self.tokenizer.for_fine_tuning(self.task.opens_with_space)
        if self.task and "pooling" in self.task.options:
            names = ("pooling", "normalize", *_DEFAULTS)
            self.sentence_options = {k: v for k, v in self.task.options.items() if k in names}
        if not self.sentence_options.get("include_prompt", True):
            self.sentence_options = _with_prompt_length(self.sentence_options, self.tokenizer)

    @property
    def prompt(self) -> str:
        """What an embedding model puts before every text."""
        return prompt_of(self.sentence_options)

    def check_vectors(self) -> None:
        """Refuses an embedding model whose vectors bertpre cannot make."""
        if unknown := self.sentence_options.get("unknown"):
            raise UserError(
                f"{self.name} makes its vectors with {unknown}, which bertpre lacks. Use another "
                "model. For the vectors of its encoder alone, give `bertpre embed` --pooling=mean."
            )

    def head_options(self, outputs: int) -> dict[str, Any]:
        """Those of a published model's task. Refuses a reranker that bertpre cannot follow."""
        stated = self.reranker_settings
        activation = str(stated.get("activation_fn") or "Identity").rpartition(".")[2]
        if prompt := prompt_of(stated):
            unknown = f"the default prompt {prompt!r}"
        elif outputs == 1 and activation not in ("Identity", "Sigmoid"):
            unknown = f"activation_fn={activation}"
        else:
            return {"sigmoid": True} if (outputs, activation) == (1, "Sigmoid") else {}
        raise UserError(
            f"{self.name} scores with {unknown}, which bertpre lacks. Use another model."
        )

    def options_to_tune(self) -> dict[str, Any]:
        """The `sentence_options` that fine-tuning for embedding trains with."""
        self.check_vectors()
        options = {"pooling": "mean", "normalize": True} | self.sentence_options
        options.pop("similarity_fn_name", None)  # it is trained by the cosine
        return _with_prompt_length(options, self.tokenizer.for_fine_tuning(False))

    @property
    def embedding_length(self) -> int:
        """The longest text that its vectors, or its scores, are meant for."""
        length = self.sentence_length or self.max_length
        return min(length, self.architecture.max_position_embeddings)

    @functools.cached_property
    def weights(self) -> Weights:
        return self.read_weights()

    def read_now(self) -> Self:
        """So that a damaged file is refused at once, and one that goes later is not missed."""
        _ = self.weights
        return self

    @property
    def has_mlm_head(self) -> bool:
        return self.architecture.output_bias in self.weights

    def weights_for(self, shapes: Shapes) -> Weights:
        """Refuses a model that lacks any of these."""
        if missing := self.missing(self.weights, shapes):
            raise UserError(
                f"{self.name} has no {self.layers_of(missing)}, which this needs. "
                "Use a model that was saved with that head."
            )
        return {name: self.weights[name] for name in shapes}

    def missing(self, weights: Weights, shapes: Shapes) -> list[str]:
        """Those of its heads. A weight of another shape, or a hole in the encoder, is refused."""
        model, of_encoder = self.architecture, self.architecture.encoder_shapes()
        for name, (shape, _) in shapes.items():
            if name in weights and weights[name].shape != shape:
                raise UserError(
                    f"{self.name}: {model.stored_name(name)} has shape {weights[name].shape}, but "
                    f"its config.json means {shape}. Restore the model's files."
                )
            if name not in weights and name in of_encoder:
                raise UserError(
                    f"{self.name} lacks {model.stored_name(name)}, so it is not a whole "
                    f"{model.title}. Restore the model's files."
                )
        return [name for name in shapes if name not in weights]

    def layers_of(self, names: Iterable[str]) -> str:
        """For a message: each layer once, under the name that the model's files use."""
        stored = map(self.architecture.stored_name, names)
        return ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in stored))

    def as_stock(self) -> Self:
        """The same predictions from transformers' own classifier. `read_folder` undoes it."""
        if not self.task or POOLED_BY not in self.task.options:
            return self
        options = dict(self.task.options)
        model, weights = self.architecture.with_pooler(self.weights, options.pop(POOLED_BY))
        task = dataclasses.replace(self.task, options=options)
        return dataclasses.replace(self, architecture=model, read_weights=weights.copy, task=task)

    @classmethod
    def from_checkpoint(cls, run: Run, checkpoint: Checkpoint) -> Self:
        run.check_vocabulary(checkpoint)
        manifest, outcome = checkpoint.manifest, run.outcome_of(checkpoint)
        task = manifest.task_head if isinstance(manifest, FinetuningManifest) else None
        if task and outcome.thresholds:
            options = task.options | {"thresholds": outcome.thresholds}
            task = dataclasses.replace(task, options=options)
        pretraining = manifest if isinstance(manifest, PretrainingManifest) else None
        distilled = pretraining if pretraining and pretraining.teacher else None
        is_from_scratch = not (task or manifest.settings.get("init_checkpoint"))
        return cls(
            str(run),
            manifest.model,
            read_tokenizer(run.vocab),
            manifest.max_length,
            lambda: _final_weights(run, checkpoint, outcome),
            manifest.settings.get("objective", "mlm_nsp"),
            task,
            sentence_options=distilled.sentence_options if distilled else {},
            sentence_length=distilled.sentence_length if distilled else None,
            is_distilled=bool(distilled),
            scratch_tokens=checkpoint.state.tokens if is_from_scratch else None,
        )


def prompt_of(options: dict[str, Any]) -> str:
    return (options.get("prompts") or {}).get(options.get("default_prompt_name")) or ""


def _with_prompt_length(options: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """`skipped` counts the tokens that pooling leaves out: `[CLS]` and the prompt's."""
    if options.get("include_prompt", True) or not (prompt := prompt_of(options)):
        return options
    return options | {"skipped": 1 + len(tokenizer.encode_texts([prompt]).ids)}


def _final_weights(run: Run, checkpoint: Checkpoint, outcome: Outcome) -> Weights:
    """The scale of standardized targets, and the temperature, go into the head's last layer."""
    weights = {k: v for k, v in checkpoint.weights().items() if not k.startswith(BOW_HEAD)}
    if outcome.head_sha256:
        fix = f"Delete {run.outcome_file}, and run `bertpre finetune` again."
        storage.check_files(run.path, {run.head.name: outcome.head_sha256}, fix)
        weights |= safetensors.numpy.load_file(run.head)
    if isinstance(checkpoint.manifest, FinetuningManifest):
        mean, deviation = checkpoint.manifest.target_scale
        deviation /= outcome.temperature
        for name in filter(LAST_LAYER.fullmatch, list(weights)):
            weights[name] = weights[name] * deviation + (mean if name.endswith("bias") else 0.0)
    return weights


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
    model = read_folder(folder := _download(str(name)), str(name))
    model.pinned_name = f"{str(name).partition('@')[0]}@{folder.name}"
    return model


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
    """Only the Hub's list of a model's files says that it lacks one. A failed request does not."""
    import huggingface_hub as hub  # slow to import
    from huggingface_hub import errors
    from huggingface_hub.utils import tqdm

    repository, _, revision = name.partition("@")

    def fetch(*files: str) -> None:
        for file in files:
            if file in listed:  # one that is cached takes no request, and shows no bar
                hub.hf_hub_download(repository, file, revision=folder.name)

    try:
        # This caches the list too. Without the Hub, it returns whatever the cache has.
        no_bar = functools.partial(tqdm, disable=True)
        folder = Path(
            hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=CONFIG, tqdm_class=no_bar
            )
        )
        listed = {file.path for file in hub.get_cached_repo_tree(repository, revision=folder.name)}
        _check_files(folder, name, listed)  # before the large files
        fetch(WEIGHTS if WEIGHTS in listed else _INDEX)
        fetch(*_weight_files(folder), *TOKENIZER_FILES, *_SENTENCE_FILES, EXPORT_MANIFEST)
        return folder
    except UserError:
        raise
    except errors.CachedRepoTreeNotFoundError:
        raise UserError(
            f"The Hugging Face Hub did not list the files of {name}, so the downloaded copy may "
            f"lack some. Check the connection or, to use that copy as it is, name {folder}."
        ) from None
    except Exception as error:  # a download that is cut off raises the HTTP library's own
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        fixes: dict[type, str] = {
            errors.GatedRepoError: f"It is gated: ask for access on its page. Then {log_in}.",
            errors.RepositoryNotFoundError: f"Check the name. If the model is private, {log_in}.",
            errors.RevisionNotFoundError: "After the @, name a branch, a tag or a commit of it.",
        }
        answers = (x for x in (error, error.__cause__) if isinstance(x, errors.HfHubHTTPError))
        answer = next(answers, None)
        cause = (answer and answer.server_message) or str(answer or error).strip().split("\n")[0]
        is_refused = answer and answer.response.status_code == 404
        fix = fixes.get(type(answer), f"Check the {'name' if is_refused else 'connection'}.")
        raise UserError(
            f"{name} is no folder here, and could not be fetched from the Hugging Face Hub "
            f"({cause}). {fix}"
        ) from None


def _check_files(folder: Path, name: str, files: Collection[str]) -> Architecture:
    """Of the model that has these `files`. Only its config.json need be in the folder yet."""
    model = _read_architecture(folder / CONFIG, name) if CONFIG in files else None
    if model and (WEIGHTS in files or _INDEX in files):
        return model
    if model and any(file.startswith("pytorch_model") for file in files):
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code, so they "
            "are not read: load the model in transformers, and convert it with save_pretrained()."
        )
    kinds = [v for k, v in _OTHER_WEIGHTS.items() if any(x.endswith(k) for x in files)]
    if kinds and WEIGHTS not in files:
        raise UserError(
            f"{name} has no {WEIGHTS}: its weights are only for {' and '.join(kinds)}, which "
            "bertpre does not read. Name the model that it was converted from."
        )
    lost = WEIGHTS if model else CONFIG
    raise UserError(f"{name} has no {lost}. Name a run, an exported folder or a Hub model.")


def _read_architecture(path: Path, name: str) -> Architecture:
    """From the config.json of the model that the user calls `name`."""
    stated = storage.read_json(path, "Restore it.")
    model_type = stated.get("model_type", "bert")  # Google's files have none
    if not (kind := ARCHITECTURES.get(str(model_type))):
        raise UserError(
            f"{name} has model_type={model_type!r}, a family that bertpre cannot run. "
            f"Use one of these: {', '.join(x.title for x in ARCHITECTURES.values())}."
        )
    try:
        return kind.of(model_fields(kind, stated, name))
    except (TypeError, ValueError):
        raise UserError(
            f"{name}: its {path.name} lacks some of {kind.title}'s sizes. Restore it."
        ) from None


def _weight_files(folder: Path) -> list[str]:
    """The one file, or else the shards that the index names."""
    if (folder / WEIGHTS).exists() or not (index := folder / _INDEX).exists():
        return [WEIGHTS]
    names = storage.read_json(index, "Restore it.").get("weight_map", {}).values()
    if not names:
        raise UserError(f"{index} lists no weights. Restore it.")
    return sorted({Path(name).name for name in names})


def read_folder(folder: Path, name: str) -> PretrainedModel:
    files = [*folder.glob("*"), *folder.glob("onnx/*")]
    model = _check_files(folder, name, [x.name for x in files if x.exists()])
    paths = [folder / file for file in _weight_files(folder)]
    if lost := next((path.name for path in paths if not path.exists()), None):
        raise UserError(f"{name} lacks {lost}, which its {_INDEX} lists. Restore it.")
    of_encoder = _read_if_there(folder / _ENCODER)
    tokenizer = read_tokenizer(folder, lower_case=bool(of_encoder.get("do_lower_case")))
    if len(tokenizer) > model.vocab_size:
        raise UserError(
            f"{name}: its tokenizer has {len(tokenizer):,} tokens, but its model only "
            f"{model.vocab_size:,}. They do not belong together."
        )
    stated = read_tokenizer_config(folder).get("model_max_length") or 1e9
    manifest = ExportManifest.read(folder) or ExportManifest("huggingface")
    if manifest.task_head and manifest.task_head.options.pop("cleans_text", False):
        tokenizer.keeps_white_space = False
    is_from_scratch = manifest.weights_sha256 and not (manifest.started_from or manifest.task_head)
    config_json = storage.read_json(folder / CONFIG, "Restore it.")
    options = manifest.task_head.options if manifest.task_head else {}
    if POOLED_BY in options and _has_altered_weights(folder):  # its pooler may have been trained
        del options[POOLED_BY]
    own = model.before_pooler(options[POOLED_BY]) if POOLED_BY in options else model

    def read_weights() -> Weights:
        weights = model.read_weights(_read_shards(paths), config_json)
        return own.without_pooler(weights) if POOLED_BY in options else weights

    return PretrainedModel(
        name,
        own,
        tokenizer,
        int(min(stated, model.max_position_embeddings)),
        read_weights,
        manifest.objective,
        manifest.task_head,
        config_json,
        _read_sentence_options(folder),
        of_encoder.get("max_seq_length"),
        {"activation_fn": config_json.get("sbert_ce_default_activation_function")}
        | (config_json.get("sentence_transformers") or {})
        | _read_if_there(folder / _LIBRARY),
        scratch_tokens=manifest.tokens if is_from_scratch else None,
    )


def _read_shards(paths: list[Path]) -> Weights:
    weights: Weights = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "np") as file:
                names = file.keys()
                if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16; slow to import)
                weights |= {name: file.get_tensor(name) for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it.") from None
    return {name: array.astype(np.float32, copy=False) for name, array in weights.items()}


def _read_if_there(path: Path) -> dict[str, Any]:
    return storage.read_json(path, "Restore it.") if path.exists() else {}


def _read_sentence_options(folder: Path) -> dict[str, Any]:
    """Empty for a model that is no embedding model."""
    if not (folder / _MODULES).exists():
        return {}
    try:
        modules = json.loads((folder / _MODULES).read_text("utf-8"))
        kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", x["type"]) for x in modules]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{folder / _MODULES} is not a list of modules. Restore it.") from None
    if kinds == ["Transformer"]:  # as a reranker has it
        return {}
    stated = {k: v for file in _FOLLOWED for k, v in _read_if_there(folder / file).items()}
    flags = [name for name in stated if name.startswith("pooling_mode_")]
    modes = [name.removeprefix("pooling_mode_") for name in flags if stated.pop(name)]
    mode = stated.pop("pooling_mode", None) or modes
    mode = mode if isinstance(mode, str) else " and ".join(mode)
    pooling = next((name for name, old in _MODES.items() if mode in (name, old)), None)
    options = {k: v for k, v in stated.items() if k in _DEFAULTS and v not in (None, _DEFAULTS[k])}
    others = {k: v for k, v in stated.items() if v and k not in (*_DEFAULTS, *_SIZES)}
    for name, known in [
        ("similarity_fn_name", ["dot", "dot_product"]),
        ("default_prompt_name", options.get("prompts", {})),
    ]:
        if name in options and options[name] not in known:
            others[name] = options[name]

    usual = ["Transformer", "Pooling", "Normalize"]
    unknown = [f"the module {x}" for i, x in enumerate(kinds) if [x] != usual[i : i + 1]][:1]
    if not unknown and not pooling:
        unknown.append(f"the pooling {mode}" if mode else f"a pooling that is not in {_POOLING}")
    unknown += [f"{name}={value!r}" for name, value in others.items() if value != _USUAL.get(name)]
    if unknown:
        return {"pooling": "other", "unknown": " and ".join(unknown)}
    return {"pooling": pooling, "normalize": "Normalize" in kinds, **options}


def write_sentence_files(folder: Path, model: PretrainedModel) -> None:
    options, paths = model.sentence_options, {"Transformer": "", "Pooling": "1_Pooling"}
    if options["normalize"]:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling = {f"pooling_mode_{mode}": name == options["pooling"] for name, mode in _MODES.items()}
    contents: dict[str, Any] = {
        _MODULES: modules,
        _ENCODER: {"max_seq_length": model.embedding_length},
        _POOLING: {"word_embedding_dimension": model.architecture.hidden_size, **pooling},
        _LIBRARY: {},
    }
    for name, defaults in _FOLLOWED.items():
        contents[name] |= {key: options.get(key, default) for key, default in defaults.items()}
    (folder / _POOLING).parent.mkdir()
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

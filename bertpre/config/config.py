"""What the user asks for: a run's settings, which of them were given, and their files."""

import dataclasses
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from bertpre.config.bert import FAMILY_FIELDS, BertConfig
from bertpre.config.sections import (
    CorpusConfig,
    DeviceConfig,
    ExamplesConfig,
    ModelConfig,
    OptimizerConfig,
    ReadingConfig,
    TaskConfig,
    TrainingConfig,
    VocabConfig,
)
from bertpre.config.setting import Setting, settings_of
from bertpre.errors import UserError, suggest
from bertpre.storage import check_version, read_json, write_file

FORMAT_VERSION = 1
BUDGETS = ("num_train_steps", "num_train_epochs", "max_minutes")
_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"The config {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"The config {path} is not valid UTF-8 TOML: {error}.") from None


class Sections:
    """A frozen dataclass of sections. Setting names are unique, so they need no section's name."""

    def __init__(self, *sections: Any, **settings: Any) -> None:
        """Takes settings by their flags' names, and whole sections by theirs or in order."""
        kinds = self.sections()
        if len(sections) > len(kinds):
            raise UserError(f"Give {type(self).__name__} its settings by name.")
        whole = dict(zip(kinds, sections, strict=False))
        for name, kind in kinds.items():
            section = settings.pop(name) if name in settings else whole.get(name, kind())
            if not isinstance(section, kind):
                raise UserError(
                    f"`{name}` is a section of {type(self).__name__}, so it cannot be {section!r}. "
                    f"Give its settings by name: {', '.join(list(settings_of(kind))[:4])}, …"
                )
            object.__setattr__(self, name, section)
        if settings:
            vars(self).update(vars(self.replace(**settings)))

    @classmethod
    def sections(cls) -> dict[str, type]:
        return {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type, misc]

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return {k: v for kind in cls.sections().values() for k, v in settings_of(kind).items()}

    @classmethod
    def _by_key(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A renamed setting may come under its flag's name or under its key."""
        keys = {x.flag: name for name, x in cls.settings().items()}
        if unknown := next((x for x in settings if x not in {*keys, *keys.values()}), None):
            raise UserError(f"There is no setting {unknown!r}. {suggest(unknown, keys)}")
        return {keys.get(name, name): value for name, value in settings.items()}

    def given(self) -> dict[str, Any]:
        """The settings that someone chose, even if at their default."""
        names = vars(self).get("_given")
        values = self.as_dict()
        return self.non_defaults() if names is None else {name: values[name] for name in names}

    def non_defaults(self) -> dict[str, Any]:
        known = self.settings()
        return {k: v for k, v in self.as_dict().items() if v != known[k].default}

    def as_dict(self) -> dict[str, Any]:
        """Every setting's value, by its key."""
        sections = (dataclasses.asdict(getattr(self, name)) for name in self.sections())
        return {name: value for section in sections for name, value in section.items()}

    def replace(self, **settings: Any) -> Self:
        """A copy with some settings changed: `config.replace(optimizer="lamb")`."""
        settings = self._by_key(settings)
        given = self.given() | settings
        return self._copy(settings, [name for name, value in given.items() if value is not None])

    def fill(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which the settings that are still None take these values."""
        unset = {name for name, value in self.as_dict().items() if value is None}
        return self.replace(**{k: v for k, v in defaults.items() if k in unset})

    def with_derived(self, settings: Mapping[str, Any]) -> Self:
        """A copy with values that were worked out, and so do not count as given."""
        return self._copy(settings, list(self.given()))

    def _copy(self, settings: Mapping[str, Any], given: list[str]) -> Self:
        sections = {}
        for name, kind in self.sections().items():
            own = {key: value for key, value in settings.items() if key in settings_of(kind)}
            sections[name] = dataclasses.replace(getattr(self, name), **own)
        copy = type(self)(**sections)
        object.__setattr__(copy, "_given", given)
        return copy

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML file, such as a run's config.toml."""
        config = cls().replace(**cls.read_to_repeat(Path(path)))
        # A file that bertpre wrote lists every default too, though nobody chose them.
        is_ours = "format_version" in read_toml(Path(path))
        return cls().replace(**config.non_defaults()) if is_ours else config

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(Path(path), self.to_toml(), follows_link=True)

    def to_toml(self, derived: Iterable[str] = ()) -> str:
        """`derived` names the settings whose values were worked out, and not given."""
        document: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if names := list(derived):
            document["derived"] = names
        for name in self.sections():
            values = dataclasses.asdict(getattr(self, name))
            document[name] = {key: value for key, value in values.items() if value is not None}
        return tomli_w.dumps(document)

    @classmethod
    def read_to_repeat(cls, path: Path) -> dict[str, Any]:
        """The settings to give a new run, so that it is like the one that saved this file."""
        return cls.read_settings(path)

    @classmethod
    def read_settings(cls, path: Path, with_derived: bool = True) -> dict[str, Any]:
        """The settings that a TOML file names, under their section's heading or under none."""
        document = read_toml(path)
        check_version(path, document.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
        derived = document.pop("derived", [])
        settings, known = dict[str, Any](), cls.settings()
        for key, value in document.items():
            is_table = isinstance(value, dict) and not (key in known and known[key].kind is dict)
            if is_table and key not in cls.sections():
                raise UserError(f"{path}: there is no [{key}]. {suggest(key, cls.sections())}")
            settings.update(value if is_table else {key: value})
        try:
            cls().replace(**settings)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return {k: v for k, v in cls._by_key(settings).items() if with_derived or k not in derived}


@dataclasses.dataclass(frozen=True, init=False)
class Config(Sections):
    """The settings of a pretraining run. One that is None is worked out when the run starts.

    >>> config = Config(input_file="news/", preset="mini", max_minutes=30)
    >>> config.model.preset
    'mini'
    """

    corpus: CorpusConfig = dataclasses.field(default_factory=CorpusConfig)
    vocab: VocabConfig = dataclasses.field(default_factory=VocabConfig)
    examples: ExamplesConfig = dataclasses.field(default_factory=ExamplesConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    optimization: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    training: TrainingConfig = dataclasses.field(default_factory=TrainingConfig)
    devices: DeviceConfig = dataclasses.field(default_factory=DeviceConfig)


@dataclasses.dataclass(frozen=True, init=False)
class FinetuneConfig(Sections):
    """The settings of a fine-tuning run."""

    finetuning: TaskConfig = dataclasses.field(default_factory=TaskConfig)
    reading: ReadingConfig = dataclasses.field(default_factory=ReadingConfig)
    optimization: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    training: TrainingConfig = dataclasses.field(default_factory=TrainingConfig)
    devices: DeviceConfig = dataclasses.field(default_factory=DeviceConfig)

    @classmethod
    def read_to_repeat(cls, path: Path) -> dict[str, Any]:
        """Given epochs mean one stage, so a run that could have two works its epochs out again."""
        settings = cls.read_settings(path)
        could_self_train = "baseline" in settings and "self_training" not in settings
        if could_self_train and "num_train_epochs" in read_toml(path).get("derived", []):
            settings.pop("num_train_epochs", None)
        return settings


def read_bert_config(path: Path) -> dict[str, Any]:
    """The settings in a --bert_config_file from Google, Hugging Face or bertpre."""
    content = read_json(path, "Name a BERT config.json.")
    if (family := content.get("model_type", "bert")) != "bert":
        raise UserError(
            f"{path} has model_type={family!r}, and a new model is a BERT. Name a BERT "
            "config.json, or start from that model with --init_checkpoint."
        )
    return checked_model_fields(content, path, str(path))


def checked_model_fields(content: Mapping[str, Any], path: Path, model: str) -> dict[str, Any]:
    """The sizes and constants in the `content` of a config.json, which has BERT's keys."""
    for key, usual in [
        ("position_embedding_type", "absolute"),
        ("is_decoder", False),
        ("tie_word_embeddings", True),
    ]:
        if content.get(key, usual) != usual:
            raise UserError(
                f"{model} has {key}={content[key]!r}: it is not a stock encoder. "
                f"Use a model with {key}={usual!r}."
            )
    names = [x.name for x in dataclasses.fields(BertConfig) if x.name not in FAMILY_FIELDS]
    values = {name: content[name] for name in names if name in content}
    if "hidden_size" not in values:
        raise UserError(f"{path} has no hidden_size. Name a BERT config.json.")
    if isinstance(activation := values.get("hidden_act"), str):
        values["hidden_act"] = _ACTIVATION_ALIASES.get(activation, activation)
    try:
        ModelConfig(**{name: value for name, value in values.items() if name != "vocab_size"})
    except UserError as error:
        raise UserError(f"{path}: {str(error).removeprefix('--')}") from None
    return values

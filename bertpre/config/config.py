"""A run's whole configuration, and its TOML form."""

import dataclasses
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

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
from bertpre.storage import check_version, write_file

FORMAT_VERSION = 1
BUDGETS = ("num_train_steps", "num_train_epochs", "max_minutes")


class Sections:
    """A frozen dataclass of sections. Setting names are unique, so they need no section's name."""

    @classmethod
    def sections(cls) -> dict[str, type]:
        return {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type, misc]

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return {k: v for kind in cls.sections().values() for k, v in settings_of(kind).items()}

    def as_dict(self) -> dict[str, Any]:
        """Every setting's value, by its flag's name."""
        sections = (dataclasses.asdict(getattr(self, name)) for name in self.sections())
        return {name: value for section in sections for name, value in section.items()}

    def replace(self, **settings: Any) -> Self:
        """A copy with some settings changed: `config.replace(optimizer="lamb")`."""
        known = self.settings()
        if unknown := next((name for name in settings if name not in known), None):
            raise UserError(f"There is no setting {unknown!r}. {suggest(unknown, known)}")
        sections = {}
        for name, kind in self.sections().items():
            own = {key: value for key, value in settings.items() if key in settings_of(kind)}
            sections[name] = dataclasses.replace(getattr(self, name), **own)
        return type(self)(**sections)

    def fill(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which the settings that are still None take these values."""
        values = self.as_dict()
        return self.replace(**{k: v for k, v in defaults.items() if values.get(k, 0) is None})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML file, such as a run's config.toml."""
        return cls().replace(**cls.read_settings(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(Path(path), self.to_toml())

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
    def read_settings(cls, path: Path, with_derived: bool = True) -> dict[str, Any]:
        """The settings that a TOML file names, under their section's heading or under none."""
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise UserError(f"The config {path} cannot be read: {error.strerror}.") from None
        except ValueError as error:
            raise UserError(f"The config {path} is not valid UTF-8 TOML: {error}.") from None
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
        return {k: v for k, v in settings.items() if with_derived or k not in derived}


@dataclasses.dataclass(frozen=True)
class Config(Sections):
    """The settings of a pretraining run. One that is None is worked out when the run starts.

    >>> config = Config().replace(input_file="news/", preset="mini", max_minutes=30)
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


@dataclasses.dataclass(frozen=True)
class FinetuneConfig(Sections):
    """The settings of a fine-tuning run."""

    finetuning: TaskConfig = dataclasses.field(default_factory=TaskConfig)
    reading: ReadingConfig = dataclasses.field(default_factory=ReadingConfig)
    optimization: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    training: TrainingConfig = dataclasses.field(default_factory=TrainingConfig)
    devices: DeviceConfig = dataclasses.field(default_factory=DeviceConfig)

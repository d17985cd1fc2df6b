"""How settings are declared, checked, grouped into a config, and kept in TOML."""

import dataclasses
import functools
import math
import operator
import os
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from bertpre import migrate, storage
from bertpre.config.urls import hide_all_credentials, hide_credentials, is_url, without_urls
from bertpre.errors import UserError, suggest

FORMAT_VERSION = 2
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of names",
    dict: "a table of names and values",
}


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of a config section: a flag on the command line and a key in TOML."""

    name: str
    kind: type  # bool, int, float, str, tuple or dict
    default: Any  # None means "work it out"
    help: str
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    may_change: bool = False  # when a run resumes
    of_numbers: bool = False  # a tuple is otherwise of strings

    def checked(self, value: Any) -> Any:
        """The value in this setting's own type, or a UserError."""
        if value is None and self.default is None:
            return None
        if self.of_numbers:
            return self._numbers(value)
        value = self._converted(value)
        if not issubclass(type(value), self.kind) or (type(value) is bool) != (self.kind is bool):
            shown = without_urls(repr(value))
            raise UserError(f"--{self.name} takes {_KIND_NAMES[self.kind]}, not {shown}.")
        if self.choices and value not in self.choices:
            raise UserError(
                f"--{self.name}={value} is unknown. {suggest(str(value), self.choices)}"
            )
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"--{self.name}={value} must be a finite number.")
        for words, bound, holds in [
            ("at least", self.at_least, operator.ge),
            ("above", self.above, operator.gt),
            ("at most", self.at_most, operator.le),
            ("below", self.below, operator.lt),
        ]:
            if bound is not None and not holds(value, bound):
                raise UserError(f"--{self.name}={value} must be {words} {bound}.")
        return value

    def _numbers(self, value: Any) -> tuple[float, ...]:
        """From numbers, or from texts such as `0.7,0.3`. The bounds are those of each."""
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        typed = ",".join(map(str, items))
        try:
            numbers = [float(x) for x in typed.split(",")] if typed else []
        except ValueError:
            raise UserError(f"--{self.name} takes numbers, as in 0.7,0.3, not {typed!r}.") from None
        return tuple(map(dataclasses.replace(self, kind=float, of_numbers=False).checked, numbers))

    def _converted(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.kind is float and type(value) is int:
            return float(value)
        if self.kind is tuple and isinstance(value, str):
            value = (value,)
        is_list = isinstance(value, list | tuple)
        if self.kind is tuple and is_list and all(isinstance(v, str | os.PathLike) for v in value):
            return tuple(hide_all_credentials(os.fspath(v)) for v in value)
        if self.kind is str and isinstance(value, str):
            return hide_credentials(value) if is_url(value) else hide_all_credentials(value)
        return value


def setting(default: Any, help: str, choices: Iterable[str] = (), **rules: Any) -> Any:
    """Declares a dataclass field. `rules` are the remaining fields of `Setting`."""
    metadata = {"help": help, "choices": tuple(choices), **rules}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def settings_of(section: type) -> dict[str, Setting]:
    settings = {}
    for field in dataclasses.fields(section):
        annotation: Any = field.type
        if isinstance(annotation, types.UnionType):
            annotation = typing.get_args(annotation)[0]
        kind: Any = typing.get_origin(annotation) or annotation
        default = {} if kind is dict else field.default
        settings[field.name] = Setting(field.name, kind, default, **field.metadata)
    return settings


class Section:
    """A frozen dataclass of settings, each checked when the section is made."""

    def __post_init__(self) -> None:
        for name, declared in settings_of(typing.cast(type, type(self))).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"The config {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"The config {path} is not valid UTF-8 TOML: {error}.") from None


class Settings:
    """A frozen dataclass of sections. Setting names are unique, so they need no section's name.

    The same config goes through a whole run: first as it was asked for, with None for what is to
    be worked out, and then as `resolve` has filled it in.
    """

    _given: tuple[str, ...]  # the names of the settings that someone chose

    def __init__(self, **settings: Any) -> None:
        known = self.settings()
        if unknown := next((name for name in settings if name not in known), None):
            raise UserError(f"There is no setting {unknown!r}. {suggest(unknown, known)}")
        for name, kind in self.sections().items():
            vars(self)[name] = kind(**{k: v for k, v in settings.items() if k in settings_of(kind)})
        vars(self)["_given"] = tuple(name for name, value in settings.items() if value is not None)

    @classmethod
    def sections(cls) -> dict[str, type]:
        return {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type, misc]

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return {k: v for kind in cls.sections().values() for k, v in settings_of(kind).items()}

    def as_dict(self) -> dict[str, Any]:
        """Every setting's value, by its name."""
        sections = (dataclasses.asdict(getattr(self, name)) for name in self.sections())
        return {name: value for section in sections for name, value in section.items()}

    def given(self) -> dict[str, Any]:
        """The settings that someone chose, even if at their default."""
        values = self.as_dict()
        return {name: values[name] for name in self._given}

    def non_defaults(self) -> dict[str, Any]:
        known = self.settings()
        return {k: v for k, v in self.as_dict().items() if v != known[k].default}

    def replace(self, **settings: Any) -> Self:
        """A copy with some settings changed: `config.replace(optimizer="lamb")`."""
        copy = self.with_derived(settings)
        given = self.given() | settings
        vars(copy)["_given"] = tuple(name for name, value in given.items() if value is not None)
        return copy

    def with_derived(self, settings: Mapping[str, Any]) -> Self:
        """A copy with values that were worked out, and so do not count as given."""
        copy = type(self)(**self.as_dict() | dict(settings))
        vars(copy)["_given"] = self._given
        return copy

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML file, such as a run's config.toml."""
        config = cls(**cls.read_settings(Path(path)))
        # A file that bertpre wrote lists every default too, though nobody chose them.
        is_ours = "format_version" in read_toml(Path(path))
        return cls(**config.non_defaults()) if is_ours else config

    def save(self, path: str | os.PathLike[str]) -> None:
        storage.write_file(Path(path), self.to_toml(), follows_link=True)

    def to_toml(self) -> str:
        """Its key `derived` names the settings whose values were worked out, and not given."""
        document: dict[str, Any] = {"format_version": FORMAT_VERSION}
        if derived := [name for name in self.non_defaults() if name not in self._given]:
            document["derived"] = derived
        for name in self.sections():
            values = dataclasses.asdict(getattr(self, name))
            document[name] = {key: value for key, value in values.items() if value is not None}
        return tomli_w.dumps(document)

    @classmethod
    def read_settings(cls, path: Path, with_derived: bool = True) -> dict[str, Any]:
        """The settings that a TOML file names, under their section's heading or under none."""
        document = read_toml(path)
        version = document.pop("format_version", FORMAT_VERSION)
        storage.check_version(path, version, FORMAT_VERSION)
        if version < FORMAT_VERSION:
            migrate.config(document, version)
        derived = document.pop("derived", [])
        settings, known = dict[str, Any](), cls.settings()
        for key, value in document.items():
            is_table = isinstance(value, dict) and not (key in known and known[key].kind is dict)
            if is_table and key not in cls.sections():
                raise UserError(f"{path}: there is no [{key}]. {suggest(key, cls.sections())}")
            settings.update(value if is_table else {key: value})
        try:
            cls(**settings)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return {k: v for k, v in settings.items() if with_derived or k not in derived}

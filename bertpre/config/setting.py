"""How a setting is declared, and the checks that follow from its declaration."""

import dataclasses
import functools
import math
import operator
import os
import types
import typing
from collections.abc import Iterable
from typing import Any

from bertpre.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of a config section: a flag on the command line and a key in TOML."""

    name: str  # the key in stored files and the attribute, which never changes
    flag: str  # the same, unless the flag has been given a better name
    kind: type  # bool, int, float, str, tuple (of strings) or dict
    optional: bool  # None means "work it out"
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    may_change: bool = False  # when a run resumes
    earlier: Any = None  # what runs did that were stored before there was this setting

    def checked(self, value: Any) -> Any:
        """The value in this setting's own type, or a UserError."""
        if value is None and self.optional:
            return None
        value = self._converted(value)
        if not issubclass(type(value), self.kind) or (type(value) is bool) != (self.kind is bool):
            raise UserError(f"--{self.flag} takes {_KIND_NAMES[self.kind]}, not {value!r}.")
        if self.choices and value not in self.choices:
            raise UserError(
                f"--{self.flag}={value} is unknown. {suggest(str(value), self.choices)}"
            )
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"--{self.flag}={value} must be a finite number.")
        for words, bound, holds in [
            ("at least", self.at_least, operator.ge),
            ("above", self.above, operator.gt),
            ("at most", self.at_most, operator.le),
            ("below", self.below, operator.lt),
        ]:
            if bound is not None and not holds(value, bound):
                raise UserError(f"--{self.flag}={value} must be {words} {bound}.")
        return value

    def _converted(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.kind is float and type(value) is int:
            return float(value)
        if self.kind is tuple and isinstance(value, str):
            return (value,)
        is_list = isinstance(value, list | tuple)
        if self.kind is tuple and is_list and all(isinstance(v, str | os.PathLike) for v in value):
            return tuple(map(os.fspath, value))
        return value


_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of names",
    dict: "a table of names and values",
}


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
        optional = isinstance(field.type, types.UnionType)
        annotation: Any = typing.get_args(field.type)[0] if optional else field.type
        kind = typing.get_origin(annotation) or annotation
        default = {} if kind is dict else field.default
        rules = {"flag": field.name, "kind": kind, "optional": optional, **field.metadata}
        settings[field.name] = Setting(field.name, default=default, **rules)
    return settings


class Section:
    """A frozen dataclass of settings, each checked when the section is made."""

    def __post_init__(self) -> None:
        for name, declared in settings_of(typing.cast(type, type(self))).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))

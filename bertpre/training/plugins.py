"""Makes optimizers, schedules and callbacks from the names and arguments in a config."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from bertpre.errors import UserError, suggest


def find(name: str, known: Mapping[str, Any], flag: str) -> Any:
    """A built-in by its name, or the user's own as `module:Class`."""
    if ":" not in name:
        if name.lower() not in known:
            raise UserError(f"--{flag}={name} is unknown. {suggest(name, known)}")
        return known[name.lower()]
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:  # as under `python -m`, but last, so that it shadows nothing
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"--{flag}={name} cannot be imported: {error}. Put the module in the current folder "
            "or on PYTHONPATH."
        ) from None


def make(factory: Callable[..., Any], arguments: Mapping[str, Any], flag: str) -> Any:
    try:
        return factory(**arguments)
    except (TypeError, ValueError) as error:
        known = [name for name in inspect.signature(factory).parameters if name != "kwargs"]
        if unknown := next((name for name in arguments if name not in known), None):
            raise UserError(
                f"--{flag}: there is no {unknown!r}. {suggest(unknown, known)}"
            ) from None
        raise UserError(f"--{flag}: {error}") from None

"""Code that follows a run: early stopping, or a class of the user's own."""

import ast
import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from bertpre.errors import UserError
from bertpre.training import plugins

log = logging.getLogger(__name__)

_EVENTS = ("on_train_begin", "on_log", "on_evaluate", "on_checkpoint", "on_train_end")


@dataclasses.dataclass
class Event:
    """What each of a callback's methods is given.

    In `on_log` and `on_evaluate`, what is put into `metrics` is logged with the rest. Setting
    `stop` ends the run after the next evaluation and checkpoint.
    """

    step: int
    metrics: dict[str, Any]
    model: Any
    evaluations_without_best: int
    stop: bool = False


@dataclasses.dataclass
class EarlyStopping:
    patience: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.patience, int) or self.patience < 1:
            raise ValueError("patience must be a whole number from 1.")

    def on_evaluate(self, event: Event) -> None:
        if event.evaluations_without_best >= self.patience:
            log.info("Stopping early: %d evaluations brought no new best.", self.patience)
            event.stop = True


def make_callbacks(specs: Iterable[str]) -> list[Any]:
    """Each is a name or `module:Class`, with any arguments as in `early_stopping(patience=2)`."""
    callbacks = []
    for spec in filter(None, specs):
        name, bracket, rest = spec.partition("(")
        kind = plugins.find(name.strip(), {"early_stopping": EarlyStopping}, "callbacks")
        callback = plugins.make(kind, _arguments(spec, bracket + rest), "callbacks")
        if not any(hasattr(callback, event) for event in _EVENTS):
            raise UserError(f"--callbacks={spec} has none of the methods {', '.join(_EVENTS)}.")
        callbacks.append(callback)
    return callbacks


def _arguments(spec: str, brackets: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"_{brackets or '()'}", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise UserError(f"--callbacks={spec}: write arguments as in early_stopping(patience=2).")

"""Schedules and callbacks, by their names in a config. A user's own class is `module:Class`."""

import ast
import bisect
import dataclasses
import importlib
import inspect
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from bertpre.config import OptimizerConfig
from bertpre.errors import UserError, suggest
from bertpre.models.architecture import Weights
from bertpre.run.metrics import counted

log = logging.getLogger(__name__)

Curve = Callable[[float], float]  # from the fraction of the span done, to a multiplier of the peak
_LONGEST_WARMUP = 0.2  # of the budget, on a machine that is far slower than was planned
_EVENTS = ("on_train_begin", "on_log", "on_evaluate", "on_checkpoint", "on_train_end")


def find_plugin(name: str, known: Mapping[str, Any], flag: str) -> Any:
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


def make_plugin(factory: Callable[..., Any], arguments: Mapping[str, Any], flag: str) -> Any:
    try:
        return factory(**arguments)
    except (TypeError, ValueError) as error:
        known = [name for name in inspect.signature(factory).parameters if name != "kwargs"]
        if unknown := next((name for name in arguments if name not in known), None):
            raise UserError(
                f"--{flag}: there is no {unknown!r}. {suggest(unknown, known)}"
            ) from None
        raise UserError(f"--{flag}: {error}") from None


def _within(name: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise ValueError(f"{name}={value} must be from {low} to {high}.")
    return float(value)


def _falling(shape: Curve, final_fraction: float) -> Curve:
    """`shape` goes from 1 to 0."""
    final = _within("final_fraction", final_fraction, 0, 1)
    return lambda done: final + (1 - final) * shape(done)


def _linear(final_fraction: float = 0.0) -> Curve:
    return _falling(lambda done: 1 - done, final_fraction)


def _warmup_stable_decay(decay_fraction: float = 0.8, final_fraction: float = 0.0) -> Curve:
    length = _within("decay_fraction", decay_fraction, 1e-6, 1)
    return _falling(lambda done: min(1.0, (1 - done) / length), final_fraction)


def _cosine(final_fraction: float = 0.0) -> Curve:
    return _falling(lambda done: (1 + math.cos(math.pi * done)) / 2, final_fraction)


def _cosine_restarts(cycles: int = 3, final_fraction: float = 0.0) -> Curve:
    cosine, count = _cosine(final_fraction), _within("cycles", cycles, 1, 1e6)
    return lambda done: cosine(done * count % 1)


def _exponential(final_fraction: float = 0.01) -> Curve:
    final = _within("final_fraction", final_fraction, 1e-12, 1)
    return lambda done: final**done


def _step(drops: int = 2, factor: float = 0.1) -> Curve:
    spans, drop = _within("drops", drops, 1, 1e6) + 1, _within("factor", factor, 0, 1)
    return lambda done: drop ** math.floor(done * spans)


def _constant() -> Curve:
    return lambda done: 1.0


@dataclasses.dataclass
class _Plateau:
    """Multiplies the learning rate by `factor` after `patience` evaluations without a new best."""

    factor: float = 0.5
    patience: int = 2

    def __post_init__(self) -> None:
        _within("factor", self.factor, 0, 1)
        _within("patience", self.patience, 1, 1e9)


_CURVES: dict[str, Callable[..., Curve | _Plateau]] = {
    "wsd": _warmup_stable_decay,
    "linear": _linear,
    "cosine": _cosine,
    "cosine_restarts": _cosine_restarts,
    "exponential": _exponential,
    "step": _step,
    "constant": _constant,
    "plateau": _Plateau,
}


def _manual(peak: float, rates: dict[str, Any]) -> Curve:
    """From a step to a multiplier of the peak. Each listed value holds from its step on."""
    try:
        steps, values = zip(*sorted((int(k), float(v)) for k, v in rates.items()), strict=True)
    except (ValueError, TypeError):
        raise UserError(
            "--schedule=manual needs --schedule_args like 500:1e-4,1000:1e-5."
        ) from None
    multipliers = [1.0, *(value / peak for value in values)]
    return lambda step: multipliers[bisect.bisect_right(steps, step)]


class Schedule:
    """It warms up, and then spans what is left of the budget."""

    def __init__(self, config: OptimizerConfig, shortens_warmup: bool = False) -> None:
        """`shortens_warmup` is for a warm-up that rests on a guess at the steps that will fit."""
        self._peak, self._shortens_warmup = config.learning_rate, shortens_warmup
        self._warmup = config.num_warmup_steps
        self._by_step = config.schedule == "manual"
        arguments = config.schedule_args
        if self._by_step:
            self._curve: Curve | _Plateau = _manual(self._peak, arguments)
        else:
            self._curve = make_plugin(_CURVES[config.schedule], arguments, "schedule_args")

    def learning_rate(self, step: int, done: float, reduction: float = 1.0) -> float:
        """For the update after `step` updates, which took the fraction `done` of the budget."""
        warmup: float = self._warmup
        if self._shortens_warmup and done:
            warmup = min(warmup, max(1, math.floor(_LONGEST_WARMUP * step / done)))
        if step < warmup:
            return self._peak * (step + 1) / warmup
        warm = done * warmup / max(1, step)  # the fraction that warm-up took
        position = step if self._by_step else min(1.0, (done - warm) / max(1e-12, 1 - warm))
        multiplier = reduction if isinstance(self._curve, _Plateau) else self._curve(position)
        return self._peak * multiplier

    def reduction_after(self, evaluations_without_best: int) -> float:
        """The factor by which this evaluation changes the learning rate."""
        if not isinstance(self._curve, _Plateau) or not evaluations_without_best:
            return 1.0
        return 1.0 if evaluations_without_best % self._curve.patience else self._curve.factor


class ModelInTraining(Protocol):
    def get_weights(self) -> Weights:
        """A copy of the weights at this step, in NumPy, under the names of a checkpoint."""


@dataclasses.dataclass
class Event:
    """What each of a callback's methods is given.

    In `on_log` and `on_evaluate`, what is put into `metrics` is logged with the rest. Setting
    `stop` ends the run after the next evaluation and checkpoint.
    """

    step: int
    metrics: dict[str, Any]
    model: ModelInTraining
    output_dir: Path  # the run's folder, which `bertpre.load` opens once it has a checkpoint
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
            log.info(
                "Stopping early: %s brought no new best.", counted(self.patience, "evaluation")
            )
            event.stop = True


def make_callbacks(specs: Iterable[str]) -> list[Any]:
    """Each is a name or `module:Class`, with any arguments as in `early_stopping(patience=2)`."""
    callbacks = []
    for spec in filter(None, specs):
        name, bracket, rest = spec.partition("(")
        kind = find_plugin(name.strip(), {"early_stopping": EarlyStopping}, "callbacks")
        callback = make_plugin(kind, _arguments(spec, bracket + rest), "callbacks")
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

"""Learning-rate schedules by name. Each warms up, and then spans what is left of the budget."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras.optimizers import schedules

from bertpre.config.resolved import Optimization
from bertpre.errors import UserError
from bertpre.training import plugins

Curve = Callable[[float], Any]  # from the fraction of the span done, to a multiplier of the peak
_RENAMED = {"final_share": "final_fraction", "decay_share": "decay_fraction"}


def _within(name: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise ValueError(f"{name}={value} must be from {low} to {high}.")
    return float(value)


def _traced(schedule: Any) -> Curve:
    """Op by op, a Keras schedule takes 2 ms, which is much of a small model's step."""
    function = tf.function(schedule, input_signature=[tf.TensorSpec([])], autograph=False)
    return lambda done: function(np.float32(done))


def _linear(final_fraction: float = 0.0) -> Curve:
    return _traced(
        schedules.PolynomialDecay(1.0, 1, _within("final_fraction", final_fraction, 0, 1))
    )


def _warmup_stable_decay(decay_fraction: float = 0.8, final_fraction: float = 0.0) -> Curve:
    decay, length = _linear(final_fraction), _within("decay_fraction", decay_fraction, 1e-6, 1)
    return lambda done: decay(max(0.0, 1 - (1 - done) / length))


def _cosine(final_fraction: float = 0.0) -> Curve:
    return _traced(
        schedules.CosineDecay(1.0, 1, alpha=_within("final_fraction", final_fraction, 0, 1))
    )


def _cosine_restarts(cycles: int = 3, final_fraction: float = 0.0) -> Curve:
    alpha, period = (
        _within("final_fraction", final_fraction, 0, 1),
        1 / _within("cycles", cycles, 1, 1e6),
    )
    return _traced(schedules.CosineDecayRestarts(1.0, period, t_mul=1.0, alpha=alpha))


def _exponential(final_fraction: float = 0.01) -> Curve:
    return _traced(
        schedules.ExponentialDecay(1.0, 1, _within("final_fraction", final_fraction, 1e-12, 1))
    )


def _step(drops: int = 2, factor: float = 0.1) -> Curve:
    period = 1 / (_within("drops", drops, 1, 1e6) + 1)
    return _traced(
        schedules.ExponentialDecay(1.0, period, _within("factor", factor, 0, 1), staircase=True)
    )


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

    def __call__(self, done: float) -> float:
        return 1.0


_CURVES: dict[str, Callable[..., Curve]] = {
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
    return schedules.PiecewiseConstantDecay([step - 1 for step in steps], multipliers)


class Schedule:
    def __init__(self, config: Optimization) -> None:
        self._peak = config.learning_rate
        self._warmup = config.num_warmup_steps
        self._by_step = config.schedule == "manual"
        if self._by_step:
            self._curve = _manual(self._peak, config.schedule_args)
        else:
            factory = _CURVES[config.schedule]
            arguments = {_RENAMED.get(k, k): v for k, v in config.schedule_args.items()}
            self._curve = plugins.make(factory, arguments, "schedule_args")

    def learning_rate(self, step: int, done: float, reduction: float = 1.0) -> float:
        """For the update after `step` updates, which took the fraction `done` of the budget."""
        if step < self._warmup:
            return self._peak * (step + 1) / self._warmup
        warm = done * self._warmup / max(1, step)  # the fraction that warm-up took
        position = step if self._by_step else min(1.0, (done - warm) / max(1e-12, 1 - warm))
        with tf.device("CPU"):
            multiplier = float(self._curve(position))
        return self._peak * multiplier * (reduction if isinstance(self._curve, _Plateau) else 1.0)

    def reduction_after(self, evaluations_without_best: int) -> float:
        """The factor by which this evaluation changes the learning rate."""
        if not isinstance(self._curve, _Plateau) or not evaluations_without_best:
            return 1.0
        return 1.0 if evaluations_without_best % self._curve.patience else self._curve.factor

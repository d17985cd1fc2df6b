"""Applies a gradient on one device: unscale, clip, check that it is finite, update."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import OptimizerConfig
from bertpre.training.optimizers import make_groups

_HELD_STEPS = 10_000
_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_SCALE = 2000


class Updater:
    """Owns the optimizer for one device's copy of the weights.

    It stays outside tf.distribute. There, Keras's optimizers cannot be compiled, reduce the
    gradients a second time, clip before reducing, and look for overflow on one replica only.
    """

    def __init__(
        self,
        variables: Mapping[str, Any],
        config: OptimizerConfig,
        scaled: bool,
        held_units: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._held_units = held_units or {}
        self._variables = variables
        self._max_norm = config.max_grad_norm
        self._scaled = scaled
        self._rate: Any = 0.0  # a tensor while the update is traced
        self._groups = make_groups(config, variables, lambda: self._rate)
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE if scaled else 1.0, trainable=False)
        self._good_steps = tf.Variable(0.0, trainable=False)
        self.on_host = "CPU" in self.loss_scale.device
        self.apply = tf.function(self._apply, jit_compile=True, autograph=False)

    def _apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> tf.Tensor:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        gradients = {name: self._without_held(name, x) for name, x in gradients.items()}
        norm = tf.linalg.global_norm(list(gradients.values())) / self.loss_scale
        finite = tf.math.is_finite(norm)
        clip = tf.minimum(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        factor = clip / self.loss_scale

        def update() -> None:
            self._rate = rate
            for optimizer, names in self._groups.values():
                weights = [self._variables[name] for name in names]
                optimizer.apply([gradients[name] * factor for name in names], weights)

        if self.on_host:
            tf.cond(finite, update, lambda: None)
        else:
            self._undone_unless(finite, update)
        if self._scaled:
            self._adapt_loss_scale(finite)
        return norm

    def _undone_unless(self, finite: tf.Tensor, update: Callable[[], None]) -> None:
        """It costs copies, but a branch would make the host wait for a GPU on every step."""
        changing = [*self._variables.values(), *self._optimizer_variables().values()]
        before = [tf.identity(variable) for variable in changing]
        update()
        for variable, old in zip(changing, before, strict=True):
            variable.assign(tf.where(finite, variable, old))

    def _without_held(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        if name not in self._held_units:
            return gradient
        is_held = np.zeros(gradient.shape[-1], bool)  # Keras keeps output units last
        is_held[self._held_units[name]] = True
        is_early = self._groups["vectors"].optimizer.iterations < _HELD_STEPS
        return tf.where(tf.logical_and(is_held, is_early), 0.0, gradient)

    def _adapt_loss_scale(self, finite: tf.Tensor) -> None:
        good = tf.where(finite, self._good_steps + 1, 0.0)
        doubles = good >= _STEPS_TO_DOUBLE_SCALE
        change = tf.where(finite, tf.where(doubles, 2.0, 1.0), 0.5)
        self.loss_scale.assign(tf.maximum(1.0, self.loss_scale * change))
        self._good_steps.assign(tf.where(doubles, 0.0, good))

    def _optimizer_variables(self) -> dict[str, Any]:
        return {
            f"{role}.{index}": variable.value
            for role, group in self._groups.items()
            for index, variable in enumerate(group.optimizer.variables)
        }

    def _scale_variables(self) -> dict[str, Any]:
        return (
            {"loss_scale": self.loss_scale, "good_steps": self._good_steps} if self._scaled else {}
        )

    def get_state(self) -> dict[str, np.ndarray]:
        variables = self._optimizer_variables() | self._scale_variables()
        return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._optimizer_variables().items():
            variable.assign(state[name])
        for name, variable in self._scale_variables().items():
            variable.assign(state.get(name, variable))  # the run may have had another precision

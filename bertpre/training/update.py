"""Applies a gradient on one device: unscale, clip, check that it is finite, update."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config.resolved import Optimization
from bertpre.model.layers import Parameter
from bertpre.training.optimizers import Muon, make_optimizer

Tensors = dict[str, tf.Tensor]
# From the gradients by name and the number of updates so far, to the gradients to apply.
GradientTransform = Callable[[Tensors, tf.Tensor], Tensors]

_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_SCALE = 2000


def unchanged(gradients: Tensors, updates: tf.Tensor) -> Tensors:
    return gradients


def freezing(units: Mapping[str, np.ndarray], steps: int) -> GradientTransform:
    """Gives these output units of these weights no gradient in the first `steps` updates."""

    def transform(gradients: Tensors, updates: tf.Tensor) -> Tensors:
        gradients = dict(gradients)
        for name, indexes in units.items():
            is_frozen = np.zeros(gradients[name].shape[-1], bool)  # Keras keeps output units last
            is_frozen[indexes] = True
            is_frozen_now = tf.logical_and(is_frozen, updates < steps)
            gradients[name] = tf.where(is_frozen_now, 0.0, gradients[name])
        return gradients

    return transform


def training_first(names: Collection[str], steps: int) -> GradientTransform:
    """Gives all other weights no gradient in the first `steps` updates."""

    def transform(gradients: Tensors, updates: tf.Tensor) -> Tensors:
        return {
            name: gradient if name in names else tf.where(updates < steps, 0.0, gradient)
            for name, gradient in gradients.items()
        }

    return transform


class Updater:
    """Owns the optimizers, one for each role, of one device's copy of the weights.

    It stays outside tf.distribute. There, Keras's optimizers cannot be compiled, reduce the
    gradients a second time, clip before reducing, and look for overflow on one replica only.
    """

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        config: Optimization,
        precision: str,
        transform: GradientTransform = unchanged,
    ) -> None:
        self.variables = {name: parameter.variable for name, parameter in parameters.items()}
        self._transform, self._max_norm = transform, config.max_grad_norm
        self._scaled = precision == "float16"
        self._learning_rate: Any = 0.0  # a tensor while the update is traced
        self._groups: dict[str, tuple[Any, list[str]]] = {}
        for role in dict.fromkeys(parameter.role for parameter in parameters.values()):
            names = [name for name, parameter in parameters.items() if parameter.role == role]
            optimizer = make_optimizer(config, role, lambda: self._learning_rate)
            optimizer.build([self.variables[name] for name in names])
            if isinstance(optimizer, Muon):
                optimizer.precision = precision
            self._groups[role] = optimizer, names
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE if self._scaled else 1.0, trainable=False)
        self._good_steps = tf.Variable(0.0, trainable=False)
        self.on_host = "CPU" in self.loss_scale.device
        self.apply = tf.function(self._apply, jit_compile=True, autograph=False)

    def _apply(self, gradients: Tensors, learning_rate: tf.Tensor) -> tf.Tensor:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        gradients = self._transform(gradients, self._groups["vectors"][0].iterations)
        norm = tf.linalg.global_norm(list(gradients.values())) / self.loss_scale
        finite = tf.math.is_finite(norm)
        clip = tf.minimum(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        factor = clip / self.loss_scale

        def update() -> None:
            self._learning_rate = learning_rate
            for optimizer, names in self._groups.values():
                weights = [self.variables[name] for name in names]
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
        changing = [*self.variables.values(), *self._optimizer_variables().values()]
        before = [tf.identity(variable) for variable in changing]
        update()
        for variable, old in zip(changing, before, strict=True):
            variable.assign(tf.where(finite, variable, old))

    def _adapt_loss_scale(self, finite: tf.Tensor) -> None:
        good = tf.where(finite, self._good_steps + 1, 0.0)
        doubles = good >= _STEPS_TO_DOUBLE_SCALE
        change = tf.where(finite, tf.where(doubles, 2.0, 1.0), 0.5)
        self.loss_scale.assign(tf.maximum(1.0, self.loss_scale * change))
        self._good_steps.assign(tf.where(doubles, 0.0, good))

    def _optimizer_variables(self) -> dict[str, Any]:
        return {
            f"{role}.{index}": variable.value
            for role, (optimizer, _) in self._groups.items()
            for index, variable in enumerate(optimizer.variables)
        }

    def _scale_variables(self) -> dict[str, Any]:
        return (
            {"loss_scale": self.loss_scale, "good_steps": self._good_steps} if self._scaled else {}
        )

    def checksum(self) -> int:
        """Of every bit of the weights. It is small enough to be exact as a float."""
        bits = (tf.cast(tf.bitcast(x, tf.int32), tf.int64) for x in self.variables.values())
        return int(sum(tf.reduce_sum(x) % 2**32 for x in bits))

    def get_state(self) -> dict[str, np.ndarray]:
        variables = self._optimizer_variables() | self._scale_variables()
        return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._optimizer_variables().items():
            variable.assign(state[name])
        for name, variable in self._scale_variables().items():
            variable.assign(state.get(name, variable))  # the run may have had another precision

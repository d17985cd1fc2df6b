"""AdamP (Heo et al. 2021), which Keras lacks."""

import math
from typing import Any

import keras
import tensorflow as tf


class AdamP(keras.optimizers.Optimizer):
    """Adam, less the part of each update that only lengthens a scale-invariant weight."""

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float | None = None,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
    ) -> None:
        super().__init__(learning_rate=learning_rate)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.delta, self.wd_ratio = delta, wd_ratio
        self._decay = weight_decay or 0.0  # applied here, since a projected weight decays less

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self._means, self._squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        index = self._get_variable_index(variable)
        mean, square = self._means[index], self._squares[index]
        self.assign_add(mean, (gradient - mean) * (1 - self.beta_1))
        self.assign_add(square, (tf.square(gradient) - square) * (1 - self.beta_2))
        step = tf.cast(self.iterations + 1, tf.float32)
        deviation = tf.sqrt(square / (1 - self.beta_2**step))
        update = mean / (1 - self.beta_1**step) / (deviation + self.epsilon)
        update, decay_share = self._project(update, gradient, tf.convert_to_tensor(variable))
        self.assign_sub(variable, learning_rate * (update + self._decay * decay_share * variable))

    def _project(
        self, update: tf.Tensor, gradient: tf.Tensor, weight: tf.Tensor
    ) -> tuple[Any, Any]:
        """Tests each output unit, then the whole weight, for a gradient at right angles to it."""
        result, decay_share, rank = update, 1.0, len(weight.shape)
        for axes in [list(range(rank)), list(range(rank - 1))] if rank > 1 else []:  # the last wins

            def dot(a: tf.Tensor, b: tf.Tensor, axes: list[int] = axes) -> tf.Tensor:
                return tf.reduce_sum(a * b, axes, keepdims=True)

            direction = weight / (tf.sqrt(dot(weight, weight)) + self.epsilon)
            cosine = dot(gradient, direction) / (tf.sqrt(dot(gradient, gradient)) + self.epsilon)
            size = math.prod(weight.shape[axis] for axis in axes)
            invariant = tf.reduce_max(tf.abs(cosine)) < self.delta / math.sqrt(size)
            result = tf.where(invariant, update - direction * dot(direction, update), result)
            decay_share = tf.where(invariant, self.wd_ratio, decay_share)
        return result, decay_share

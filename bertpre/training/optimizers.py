"""Optimizers by name, with AdamP and a batched Muon, and the one that each role of weight gets."""

import collections
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from bertpre.config.resolved import Optimization
from bertpre.errors import UserError
from bertpre.training import plugins


class Muon(keras.optimizers.Muon):
    """Keras's, but matrices of one shape are orthogonalized together, in the compute type."""

    precision = "float32"

    def _backend_update_step(self, gradients: Any, variables: Any, learning_rate: Any) -> None:
        by_shape = collections.defaultdict(list)
        for gradient, variable in zip(gradients, variables, strict=True):
            index = self._get_variable_index(variable)
            if self.adam_velocities[index] is not None:  # excluded by --optimizer_args
                self.update_step(gradient, variable, learning_rate)
                continue
            momentum = self.momentums[index]
            self.assign_add(momentum, gradient + momentum * (self.momentum - 1))
            direction = gradient + self.momentum * momentum if self.nesterov else momentum
            by_shape[tuple(variable.shape)].append((variable, direction))
        for entries in by_shape.values():
            updates = self._orthogonalized(tf.stack([direction for _, direction in entries]))
            for (variable, _), update in zip(entries, tf.unstack(updates), strict=True):
                self.assign_sub(variable, self.lr_adjust(learning_rate * update))

    def _orthogonalized(self, x: tf.Tensor) -> tf.Tensor:
        """[matrices, inputs, outputs] by Newton-Schulz, on the smaller of the two Gram matrices."""
        norm = tf.sqrt(tf.reduce_sum(tf.square(x), axis=(1, 2), keepdims=True))
        x = tf.cast(x / (norm + 1e-7), self.precision)
        if is_tall := x.shape[1] > x.shape[2]:  # a CPU is slow at `x.T @ x`, so `x` is turned once
            (x,) = xla.optimization_barrier(tf.linalg.matrix_transpose(x))
        for _ in range(self.ns_steps):
            gram = tf.matmul(x, x, transpose_b=True)
            x = self.muon_a * x + (self.muon_b * gram + self.muon_c * (gram @ gram)) @ x
        if is_tall:
            x = tf.linalg.matrix_transpose(xla.optimization_barrier(x)[0])
        return tf.cast(x, tf.float32)


class AdamP(keras.optimizers.Optimizer):
    """Heo et al. (2021): Adam without the updates that only lengthen a scale-invariant weight."""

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
        update, decay_factor = self._project(update, gradient, tf.convert_to_tensor(variable))
        self.assign_sub(variable, learning_rate * (update + self._decay * decay_factor * variable))

    def _project(
        self, update: tf.Tensor, gradient: tf.Tensor, weight: tf.Tensor
    ) -> tuple[Any, Any]:
        """Tests each output unit, then the whole weight, for a gradient at right angles to it."""
        result, decay_factor, rank = update, 1.0, len(weight.shape)
        for axes in [list(range(rank)), list(range(rank - 1))] if rank > 1 else []:  # the last wins

            def dot(a: tf.Tensor, b: tf.Tensor, axes: list[int] = axes) -> tf.Tensor:
                return tf.reduce_sum(a * b, axes, keepdims=True)

            direction = weight / (tf.sqrt(dot(weight, weight)) + self.epsilon)
            cosine = dot(gradient, direction) / (tf.sqrt(dot(gradient, gradient)) + self.epsilon)
            size = math.prod(weight.shape[axis] for axis in axes)
            invariant = tf.reduce_max(tf.abs(cosine)) < self.delta / math.sqrt(size)
            result = tf.where(invariant, update - direction * dot(direction, update), result)
            decay_factor = tf.where(invariant, self.wd_ratio, decay_factor)
        return result, decay_factor


OPTIMIZERS: dict[str, Any] = {
    name.lower(): kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
} | {"adamp": AdamP, "muon": Muon}

_DEFAULT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.9},
    "muon": {"exclude_embeddings": False, "momentum": 0.9, "ns_steps": 3},
}
_BESIDE_MUON = {"beta_1": 0.8, "beta_2": 0.98, "epsilon": 1e-8}
# The trainer does these itself, for all replicas and groups together.
_OWN_FLAGS = {
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
    "global_clipnorm": "max_grad_norm",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "loss_scale_factor": "precision",
}


def make_optimizer(
    config: Optimization, role: str, learning_rate: Callable[[], Any]
) -> keras.optimizers.Optimizer:
    name, given = config.optimizer, config.optimizer_args
    if taken := next((key for key in given if key in _OWN_FLAGS), None):
        raise UserError(f"--optimizer_args: set {taken} with --{_OWN_FLAGS[taken]} instead.")
    kind = plugins.find(name, OPTIMIZERS, "optimizer")
    if not (isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer)):
        raise UserError(f"--optimizer={name} is not a subclass of keras.optimizers.Optimizer.")
    arguments = _DEFAULT_ARGUMENTS.get(name.lower(), {}) | given
    if kind in (Muon, keras.optimizers.Muon) and role != "matrices":
        kind, arguments = keras.optimizers.AdamW, _BESIDE_MUON
    decays = role != "vectors" and name.lower() != "adam"
    multipliers = {"embeddings": config.embedding_lr_multiplier, "heads": config.head_lr_multiplier}
    arguments = arguments | {
        "learning_rate": lambda: multipliers.get(role, 1.0) * learning_rate(),
        "weight_decay": config.weight_decay if decays else 0.0,
    }
    return plugins.make(kind, arguments, "optimizer_args")

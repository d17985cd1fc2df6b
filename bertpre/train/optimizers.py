"""Optimizers by name, and the update on one device: unscale, clip, check, apply."""

import collections
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bertpre.config import OptimizerConfig
from bertpre.errors import UserError
from bertpre.models.tensorflow_ops import Parameter
from bertpre.models.tensorflow_private import xla
from bertpre.train.plugins import find_plugin, make_plugin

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
Tensors = dict[str, tf.Tensor]
# From the gradients by name and the number of updates so far, to the gradients to apply.
GradientTransform = Callable[[Tensors, tf.Tensor], Tensors]
_FIRST_LOSS_SCALE = 2.0**15
_STEPS_TO_DOUBLE_SCALE = 2000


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


def make_optimizer(
    config: OptimizerConfig, role: str, learning_rate: Callable[[], Any]
) -> keras.optimizers.Optimizer:
    name, given = config.optimizer, config.optimizer_args
    if taken := next((key for key in given if key in _OWN_FLAGS), None):
        raise UserError(f"--optimizer_args: set {taken} with --{_OWN_FLAGS[taken]} instead.")
    kind = find_plugin(name, OPTIMIZERS, "optimizer")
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
    return make_plugin(kind, arguments, "optimizer_args")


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
        config: OptimizerConfig,
        precision: str,
        transform: GradientTransform | None = None,
        share: Collection[str] | None = None,
    ) -> None:
        """It updates the weights in `share`, and keeps state for those alone. By default, all."""
        self.variables = {name: parameter.variable for name, parameter in parameters.items()}
        self._own = {k: v for k, v in self.variables.items() if share is None or k in share}
        self._transform, self._max_norm = transform, config.max_grad_norm
        self._scaled = precision == "float16"
        self._learning_rate: Any = 0.0  # a tensor while the update is traced
        self._groups: dict[str, tuple[Any, list[str]]] = {}
        for role in dict.fromkeys(parameter.role for parameter in parameters.values()):
            names = [name for name, parameter in parameters.items() if parameter.role == role]
            optimizer = make_optimizer(config, role, lambda: self._learning_rate)
            # An empty variable stands in for another replica's weight. Its slots take no memory,
            # and all slots keep the numbers by which a checkpoint knows them.
            weights = (self.variables[x] if x in self._own else self._empty(x) for x in names)
            optimizer.build(list(weights))
            if isinstance(optimizer, Muon):
                optimizer.precision = precision
            self._groups[role] = optimizer, [name for name in names if name in self._own]
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE if self._scaled else 1.0, trainable=False)
        self._good_steps = tf.Variable(0.0, trainable=False)
        self.on_host = "CPU" in self.loss_scale.device
        self.apply = tf.function(self._apply, jit_compile=True, autograph=False)

    def _empty(self, name: str) -> tf.Variable:
        return tf.Variable(tf.zeros([0] * len(self.variables[name].shape)))

    def _apply(self, gradients: Tensors, learning_rate: tf.Tensor) -> tf.Tensor:
        """Returns the norm of all the gradients. If that is not finite, nothing has changed."""
        if self._transform:
            gradients = self._transform(gradients, self._groups["vectors"][0].iterations)
        norm = tf.linalg.global_norm(list(gradients.values())) / self.loss_scale
        finite = tf.math.is_finite(norm)
        clip = tf.minimum(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        factor = clip / self.loss_scale

        def update() -> None:
            self._learning_rate = learning_rate
            for optimizer, names in self._groups.values():
                if names:
                    weights = [self.variables[name] for name in names]
                    optimizer.apply([gradients[name] * factor for name in names], weights)
                else:
                    optimizer.iterations.assign_add(1)  # the transform reads it on every replica

        if self.on_host:
            tf.cond(finite, update, lambda: None)
        else:
            self._undone_unless(finite, update)
        if self._scaled:
            self._adapt_loss_scale(finite)
        return norm

    def _undone_unless(self, finite: tf.Tensor, update: Callable[[], None]) -> None:
        """It costs copies, but a branch would make the host wait for a GPU on every step."""
        changing = [*self._own.values(), *self._filled_slots().values()]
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

    def slots(self) -> dict[str, Any]:
        """The optimizers' variables. Those for other replicas' weights are empty."""
        return {
            f"{role}.{index}": variable.value
            for role, (optimizer, _) in self._groups.items()
            for index, variable in enumerate(optimizer.variables)
        }

    def _filled_slots(self) -> dict[str, Any]:
        return {name: x for name, x in self.slots().items() if math.prod(x.shape)}

    def _scale_variables(self) -> dict[str, Any]:
        variables = {"loss_scale": self.loss_scale, "good_steps": self._good_steps}
        return variables if self._scaled else {}

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(x.shape) for name, x in self._filled_slots().items()}

    def get_state(self) -> dict[str, np.ndarray]:
        """An optimizer with no weight here is left out, since its own numbers do not advance."""
        roles = {role for role, (_, names) in self._groups.items() if names}
        slots = {k: v for k, v in self._filled_slots().items() if k.partition(".")[0] in roles}
        return {k: np.asarray(v.numpy()) for k, v in (slots | self._scale_variables()).items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._filled_slots().items():
            variable.assign(state[name])
        for name, variable in self._scale_variables().items():
            variable.assign(state.get(name, variable))  # the run may have had another precision

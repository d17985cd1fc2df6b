"""What the layers share: dense and norm layers, activations, dropout, and weights by name."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bertpre.config import Architecture

Weights = dict[str, np.ndarray]  # with the names and layouts of Hugging Face's BERT

ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    # Spelled with erf, because Keras's own exact GELU does not convert to ONNX.
    "gelu": lambda x: 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5))),
    "gelu_new": lambda x: tf.nn.gelu(x, approximate=True),
    "relu": tf.nn.relu,
}


class Part(keras.layers.Layer):
    """A layer that is built when it is made, and names its weights as Hugging Face does."""

    def __init__(self, shape: Architecture, dtype: Any = "float32") -> None:
        super().__init__(dtype=dtype, autocast=False)
        self.shape = shape

    def members(self) -> dict[str, Any]:
        """Sublayers and variables, by their part of the name."""
        raise NotImplementedError

    def dense(self, inputs: int, outputs: int, dtype: str | None = None) -> keras.layers.Dense:
        policy = dtype or self.dtype_policy
        layer = keras.layers.Dense(outputs, kernel_initializer="zeros", dtype=policy)
        layer.build((None, inputs))
        return layer

    def norm(self) -> keras.layers.LayerNormalization:
        """Keras computes it in float32 under every policy."""
        epsilon = self.shape.layer_norm_eps
        layer = keras.layers.LayerNormalization(epsilon=epsilon, dtype=self.dtype_policy)
        layer.build((None, self.shape.hidden_size))
        return layer

    def table(self, *shape: int) -> keras.Variable:
        return self.add_weight(shape=shape, initializer="zeros", autocast=False, name="table")


def named_variables(member: Any, name: str = "") -> dict[str, keras.Variable]:
    if isinstance(member, keras.Variable):
        return {name: member}
    if isinstance(member, Part):
        members = member.members()
    else:  # Dense, Conv1D or LayerNormalization
        members = dict(zip(["weight", "bias"], member.weights, strict=True))
    return {
        full_name: variable
        for key, inner in members.items()
        for full_name, variable in named_variables(inner, f"{name}.{key}".strip(".")).items()
    }


def _flipped(variable: keras.Variable, array: np.ndarray) -> np.ndarray:
    """Keras keeps a kernel as [inputs, outputs], and PyTorch the other way round."""
    return np.ascontiguousarray(array.T) if variable.name == "kernel" else array


def weight_shapes(model: Part) -> dict[str, tuple[int, ...]]:
    variables = named_variables(model)
    return {
        name: tuple(v.shape)[:: -1 if v.name == "kernel" else 1] for name, v in variables.items()
    }


def get_weights(model: Part) -> Weights:
    return {name: _flipped(v, v.numpy()) for name, v in named_variables(model).items()}


def set_weights(model: Part, weights: Mapping[str, np.ndarray]) -> None:
    for name, variable in named_variables(model).items():
        variable.assign(_flipped(variable, weights[name]))


def split_key(key: tf.Tensor | None, count: int) -> list[tf.Tensor | None]:
    """Keys for `count` dropouts. A key is two integers; None turns dropout off."""
    if key is None:
        return [None] * count
    return list(tf.unstack(tf.random.split(key, count), count))


def dropout(x: tf.Tensor, rate: float, key: tf.Tensor | None) -> tf.Tensor:
    """Stateless: Keras's Dropout draws the same mask on every replica, and cannot seek."""
    if key is None or not rate:
        return x
    # Named, because XLA on a CPU takes ten times as long to draw the same numbers otherwise.
    kept = tf.random.stateless_uniform(tf.shape(x), key, alg="philox") >= rate
    return x * tf.cast(kept, x.dtype) * (1 / (1 - rate))

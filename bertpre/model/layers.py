"""What the layers share: dense and norm layers, activations, and weights by name and role."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bertpre.config import BertConfig
from bertpre.model import operations
from bertpre.pretrained.bert import Weights

ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    # Spelled with erf, because Keras's own exact GELU does not convert to ONNX.
    "gelu": lambda x: 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5))),
    "gelu_new": lambda x: tf.nn.gelu(x, approximate=True),
    "relu": tf.nn.relu,
}


class Parameter(NamedTuple):
    """The role chooses the optimizer, the learning-rate multiplier and the weight decay."""

    variable: Any
    role: str  # embeddings, matrices, heads or vectors


class Module(keras.layers.Layer):
    """A layer that is built when it is made. A weight's name is the path of its attributes.

    Stored optimizer state follows the order in which the attributes are set.
    """

    def __init__(self, config: BertConfig, dtype: Any = "float32") -> None:
        super().__init__(dtype=dtype, autocast=False)
        self.config = config
        self.built = True  # or Keras would trace it once more, to look for weights

    def declare(self, layer: Any, role: str, *input_shape: int | None) -> Any:
        """Builds a Keras layer, whose kernel has this role."""
        layer.build(input_shape)
        layer.role = role
        return layer

    def dense(self, inputs: int, outputs: int, role: str = "matrices", **options: Any) -> Any:
        """With `options` it is Keras's own layer, as a task's head needs."""
        kind = keras.layers.Dense if options else operations.Dense
        options = {"kernel_initializer": "zeros", "dtype": self.dtype_policy} | options
        return self.declare(kind(outputs, **options), role, None, inputs)

    def norm(self) -> Any:
        """It is computed in float32 under every policy, and returns the type that it is given."""
        epsilon = self.config.layer_norm_eps
        layer = operations.LayerNormalization(epsilon=epsilon, dtype=self.dtype_policy)
        return self.declare(layer, "vectors", None, self.config.hidden_size)

    def table(self, *shape: int) -> keras.Variable:
        return self.add_weight(shape=shape, initializer="zeros", autocast=False, name="table")


def _walk(member: Any, name: str, role: str = "embeddings") -> Iterator[tuple[str, Parameter]]:
    inner: Any = ()
    if isinstance(member, keras.Variable):
        yield name, Parameter(member, role if len(member.shape) > 1 else "vectors")
    elif isinstance(member, Module):
        inner = ((key, value) for key, value in vars(member).items() if not key.startswith("_"))
    elif isinstance(member, keras.layers.Layer):
        inner, role = zip(["weight", "bias"], member.weights, strict=True), member.role
    elif isinstance(member, list):
        inner = enumerate(member)
    for key, value in inner:
        yield from _walk(value, f"{name}.{key}".lstrip("."), role)


def parameters(model: Module, prefix: str = "") -> dict[str, Parameter]:
    return dict(_walk(model, prefix))


def _flipped(variable: keras.Variable, array: np.ndarray) -> np.ndarray:
    """Keras keeps a kernel as [inputs, outputs], and PyTorch the other way round."""
    return np.ascontiguousarray(array.T) if variable.name == "kernel" else array


def weight_shapes(model: Module, prefix: str = "") -> dict[str, tuple[int, ...]]:
    found = parameters(model, prefix).items()
    return {name: tuple(v.shape)[:: -1 if v.name == "kernel" else 1] for name, (v, _) in found}


def get_weights(model: Module) -> Weights:
    return {name: _flipped(v, v.numpy()) for name, (v, _) in parameters(model).items()}


def set_weights(model: Module, weights: Mapping[str, np.ndarray], prefix: str = "") -> None:
    for name, (variable, _) in parameters(model, prefix).items():
        variable.assign(_flipped(variable, weights[name]))

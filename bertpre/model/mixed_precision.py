"""Operations on 16-bit activations and float32 weights. Their gradients run only under XLA."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2


def float32_product(a: tf.Tensor, b: tf.Tensor, transpose_a: bool = False) -> tf.Tensor:
    """`a @ b` of 16-bit matrices, without rounding the float32 sums to 16 bits."""
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[0 if transpose_a else 1], rhs_contracting_dimensions=[0]
    )
    return xla.dot_general(a, b, axes, preferred_element_type=tf.float32, use_v2=True)


class LayerNormalization(keras.layers.LayerNormalization):
    """Of [tokens, hidden], in float32. Autodiff would write two float32 copies of the input."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        size = x.shape[1]

        @tf.custom_gradient
        def normalize(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
            def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
                exact, upstream = tf.cast(x, tf.float32), tf.cast(upstream, tf.float32)
                to_unit = upstream * gamma
                totals = _sums([exact, exact * exact, to_unit, to_unit * exact], axis=1)
                mean, square, shift, product = (y[:, None] / size for y in totals)  # [tokens, 1]
                scale = tf.math.rsqrt(tf.maximum(square - mean * mean, 0.0) + self.epsilon)
                unit = (exact - mean) * scale
                to_x = (to_unit - shift - unit * (product - shift * mean) * scale) * scale
                return tf.cast(to_x, x.dtype), *_sums([upstream * unit, upstream], axis=0)

            return keras.ops.layer_normalization(x, gamma, beta, epsilon=self.epsilon), gradient

        return normalize(x, tf.convert_to_tensor(self.gamma), tf.convert_to_tensor(self.beta))


def _sums(arrays: list[tf.Tensor], axis: int) -> list[tf.Tensor]:
    """Of float32 arrays of one shape, in a single pass."""
    count = len(arrays)
    add = tf.function(lambda *x: [x[i] + x[count + i] for i in range(count)], autograph=False)
    reducer = add.get_concrete_function(*[tf.TensorSpec([])] * (2 * count))
    return list(xla.variadic_reduce(arrays, [0.0] * count, [axis], reducer))


class Dense(keras.layers.Dense):
    """Of [tokens, inputs], with no activation. Its weights are read in float32."""

    def add_weight(self, *args: Any, **options: Any) -> keras.Variable:
        return super().add_weight(*args, **options, autocast=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return project(x, [self])[0]


def project(x: tf.Tensor, layers: Sequence[keras.layers.Dense]) -> list[tf.Tensor]:
    """Applies each of some dense layers of one size to `x`."""
    if x.dtype == tf.float32:
        return [layer(x) for layer in layers]
    weights = [tf.convert_to_tensor(w) for layer in layers for w in (layer.kernel, layer.bias)]
    return list(_project(x, *weights))


@tf.custom_gradient
def _project(x: tf.Tensor, *weights: tf.Tensor) -> Any:
    """The kernels' gradients are never rounded to 16 bits, and the biases' share one pass."""
    kernels, biases = ([tf.cast(w, x.dtype) for w in weights[first::2]] for first in (0, 1))

    def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
        to_biases = _sums([tf.cast(y, tf.float32) for y in upstream], axis=0)
        to_x, to_weights = tf.zeros_like(x), []
        for to_output, kernel, to_bias in zip(upstream, kernels, to_biases, strict=True):
            to_x = tf.matmul(to_output, kernel, transpose_b=True) + to_x  # cuBLAS does this sum
            to_weights += [float32_product(x, to_output, transpose_a=True), to_bias]
        return [to_x, *to_weights]

    return [x @ kernel + bias for kernel, bias in zip(kernels, biases, strict=True)], gradient

"""Products and norms with written-out gradients, which a compiled step uses in place of Keras's.

Activations may be 16-bit. Weights and their gradients are float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2


def is_compiled() -> bool:
    """XLA's own operations run nowhere else, and an export must not hold them."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_on_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def _is_written_out(x: tf.Tensor) -> bool:
    """In float32 on a CPU it gains nothing, and takes half as long again to compile."""
    return is_compiled() and not (is_on_cpu() and x.dtype == tf.float32)


def _dot(a: tf.Tensor, b: tf.Tensor, axis_of_a: int, axis_of_b: int, dtype: Any) -> tf.Tensor:
    """Sums over one of the last two axes of each. Any axis before those is the batch."""
    batch = list(range(len(a.shape) - 2))
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[len(batch) + axis_of_a],
        rhs_contracting_dimensions=[len(batch) + axis_of_b],
        lhs_batch_dimensions=batch,
        rhs_batch_dimensions=batch,
    )
    return xla.dot_general(a, b, axes, preferred_element_type=dtype, use_v2=True)


def transposed_product(a: tf.Tensor, b: tf.Tensor, dtype: Any = tf.float32) -> tf.Tensor:
    """`a.T @ b`. On a CPU, XLA leaves that form to a slow float32 kernel, so one side is turned."""
    if not is_on_cpu():
        return _dot(a, b, 0, 0, dtype)

    def turned(x: tf.Tensor) -> tf.Tensor:  # the barriers keep XLA from folding it back
        return xla.optimization_barrier(tf.linalg.matrix_transpose(x))[0]

    if (a.shape[-1] or math.inf) <= (b.shape[-1] or math.inf):  # a length may be unknown
        return _dot(turned(a), b, 1, 0, dtype)
    return tf.linalg.matrix_transpose(xla.optimization_barrier(_dot(turned(b), a, 1, 0, dtype))[0])


def product(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """`tf.matmul` of two activations."""

    @tf.custom_gradient
    def multiply(a: tf.Tensor, b: tf.Tensor) -> Any:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            to_b = transposed_product(*((upstream, a) if transpose_b else (a, upstream)), b.dtype)
            return tf.matmul(upstream, b, transpose_b=not transpose_b), to_b

        return tf.matmul(a, b, transpose_b=transpose_b), gradient

    is_written_out = _is_written_out(a) and is_on_cpu()
    return multiply(a, b) if is_written_out else tf.matmul(a, b, transpose_b=transpose_b)


class LayerNormalization(keras.layers.LayerNormalization):
    """Of [tokens, hidden], in float32. Autodiff would write two float32 copies of the input."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if not _is_written_out(x):
            return super().call(x)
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
    """Of float32 arrays of one shape, in a single pass on a GPU."""
    if is_on_cpu():
        return [tf.reduce_sum(x, axis) for x in arrays]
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
    if not _is_written_out(x):
        return [x @ tf.cast(y.kernel, x.dtype) + tf.cast(y.bias, x.dtype) for y in layers]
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
            to_weights += [transposed_product(x, to_output), to_bias]
        return [to_x, *to_weights]

    return [x @ kernel + bias for kernel, bias in zip(kernels, biases, strict=True)], gradient

"""Cross-entropy over the whole vocabulary, which is the largest part of a small model's step."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from bertpre.model.mixed_precision import float32_product


@tf.custom_gradient
def vocabulary_loss(
    states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor, targets: tf.Tensor
) -> Any:
    """Each target's loss under the logits `states @ table.T + bias`, and 1 where it is likeliest.

    The gradient is written out, so that one [targets, vocabulary] array is all that is kept: the
    softmax's division and the one-hot subtraction are done on the small arrays instead.
    The products are in the type of `states`. `table`, `bias` and their gradients are float32.
    """
    # Tensor cores take 16-bit matrices in eights. Left to XLA, padding would copy the logits.
    size, multiple = table.shape[0], 1 if states.dtype == tf.float32 else 8
    padding = [0, -size % multiple]
    rounded = tf.pad(tf.cast(table, states.dtype), [padding, [0, 0]])
    exact = tf.cast(states, tf.float32)
    logits = tf.cast(tf.matmul(states, rounded, transpose_b=True), tf.float32)
    logits += tf.pad(bias, [padding], constant_values=-1e9)
    highest = tf.reduce_max(logits, axis=1)
    exponentials = tf.exp(logits - highest[:, None])  # [targets, vocabulary] 1 at the best guess
    total = tf.reduce_sum(exponentials, axis=1)
    rows = tf.cast(tf.gather(rounded, targets), tf.float32)  # [targets, hidden]
    own = tf.reduce_sum(rows * exact, axis=1)
    losses = tf.math.log(total) + highest - own - tf.gather(bias, targets)
    is_best = (
        tf.gather_nd(exponentials, tf.stack([tf.range(tf.size(targets)), targets], axis=1)) >= 1
    )

    def gradient(upstream: tf.Tensor, _: tf.Tensor) -> tuple[Any, ...]:
        weight, scale = upstream[:, None], (upstream / total)[:, None]  # [targets, 1]
        spread = tf.cast(exponentials, states.dtype)
        to_states = tf.cast(spread @ rounded, tf.float32) * scale - rows * weight
        # The bias rides along as more columns of the table: [targets, hidden + multiple].
        inputs = tf.pad(exact, [[0, 0], [0, multiple]], constant_values=1)
        to_rows = _transposed_product(spread, tf.cast(inputs * scale, states.dtype))[:size]
        # In float32: a common target's hundreds of small terms would be rounded away in 16 bits.
        to_table = tf.tensor_scatter_nd_sub(
            to_rows[:, :-multiple], targets[:, None], exact * weight
        )
        to_bias = tf.tensor_scatter_nd_sub(to_rows[:, -1], targets[:, None], upstream)
        return tf.cast(to_states, states.dtype), to_table, to_bias, None

    return (losses, tf.cast(is_best, tf.float32)), gradient


def _transposed_product(large: tf.Tensor, small: tf.Tensor) -> tf.Tensor:
    """`large.T @ small` in float32, by turning `small`: a CPU is slow to turn `large`."""
    (turned,) = xla.optimization_barrier(tf.transpose(small))  # or XLA folds the transposes back
    return tf.transpose(xla.optimization_barrier(float32_product(turned, large))[0])

"""Cross-entropy over the whole vocabulary, which is the largest part of a small model's step."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla


@tf.custom_gradient
def vocabulary_loss(
    states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor, targets: tf.Tensor
) -> Any:
    """Each target's loss under the logits `states @ table.T + bias`, and 1 where it is likeliest.

    The gradient is written out, so that one [targets, vocabulary] array is all that is kept: the
    softmax's division and the one-hot subtraction are done on the small arrays instead.
    """
    logits = tf.cast(tf.matmul(states, table, transpose_b=True), tf.float32) + bias
    highest = tf.reduce_max(logits, axis=1)
    exponentials = tf.exp(logits - highest[:, None])  # [targets, vocabulary] 1 at the best guess
    total = tf.reduce_sum(exponentials, axis=1)
    rows = tf.gather(table, targets)  # [targets, hidden]
    own = tf.reduce_sum(tf.cast(rows, tf.float32) * tf.cast(states, tf.float32), axis=1)
    losses = tf.math.log(total) + highest - own - tf.gather(bias, targets)
    is_best = (
        tf.gather_nd(exponentials, tf.stack([tf.range(tf.size(targets)), targets], axis=1)) >= 1
    )

    def gradient(upstream: tf.Tensor, _: tf.Tensor) -> tuple[Any, ...]:
        weight = tf.cast(upstream, states.dtype)[:, None]  # [targets, 1]
        scale, spread = (
            tf.cast(upstream / total, states.dtype)[:, None],
            tf.cast(exponentials, states.dtype),
        )
        to_states = (spread @ table) * scale - rows * weight
        # The bias rides along as one more column of the table.
        inputs = tf.concat([states, tf.ones_like(weight)], axis=1)  # [targets, hidden + 1]
        to_rows = _transposed_product(spread, inputs * scale)  # [vocabulary, hidden + 1]
        to_rows = tf.tensor_scatter_nd_sub(to_rows, targets[:, None], inputs * weight)
        return to_states, to_rows[:, :-1], tf.cast(to_rows[:, -1], tf.float32), None

    return (losses, tf.cast(is_best, tf.float32)), gradient


def _transposed_product(large: tf.Tensor, small: tf.Tensor) -> tf.Tensor:
    """`large.T @ small`, by turning `small`: XLA's CPU backend is slow to turn `large`."""
    (turned,) = xla.optimization_barrier(tf.transpose(small))  # or XLA folds the transposes back
    return tf.transpose(xla.optimization_barrier(turned @ large)[0])

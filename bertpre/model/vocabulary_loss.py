"""Cross-entropy over the whole vocabulary, which is the largest part of a small model's step."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bertpre.model.operations import product, transposed_product

_FREQUENCY_POWER = 0.75
_GOLDEN_RATIO = (5**0.5 - 1) / 2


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
        to_rows = transposed_product(spread, tf.cast(inputs * scale, states.dtype))[:size]
        # In float32: a common target's hundreds of small terms would be rounded away in 16 bits.
        to_table = tf.tensor_scatter_nd_sub(
            to_rows[:, :-multiple], targets[:, None], exact * weight
        )
        to_bias = tf.tensor_scatter_nd_sub(to_rows[:, -1], targets[:, None], upstream)
        return tf.cast(to_states, states.dtype), to_table, to_bias, None

    return (losses, tf.cast(is_best, tf.float32)), gradient


class Candidates(NamedTuple):
    """A sample of the vocabulary that stands for all of it in one step's softmax."""

    ids: tf.Tensor  # [samples]
    log_weights: tf.Tensor  # [samples] how many tokens each stands for


class Sampler:
    """Common tokens are always drawn, and the rest by a power of their frequency."""

    def __init__(self, log_frequencies: np.ndarray, samples: int) -> None:
        weights = np.exp(_FREQUENCY_POWER * log_frequencies.astype(float))
        ranked = np.sort(weights)[::-1]
        # The factor at which the probabilities, each cut off at 1, add up to `samples`.
        factor = ((samples - np.arange(samples)) / ranked[::-1].cumsum()[::-1][:samples]).max()
        self.probabilities = np.minimum(1, factor * weights)
        order = np.random.default_rng(0).permutation(len(weights))
        # As tensors, these are arguments of the compiled step, which then suits any text.
        self._order, self._samples = tf.constant(order, tf.int32), samples
        self._ends = tf.constant(self.probabilities[order].cumsum()[:-1])
        self._log_weights = tf.constant(-np.log(self.probabilities), tf.float32)

    def __call__(self, seed: int, step: tf.Tensor) -> Candidates:
        """Evenly spaced points on the probabilities laid end to end, so no token comes twice."""
        offset = (tf.cast(step, tf.float64) + seed) * _GOLDEN_RATIO % 1  # it fills [0, 1) evenly
        passed = tf.cast(tf.math.ceil(self._ends - offset), tf.int32)  # points before each end
        # A point's token is the number of ends before it. XLA's searchsorted would be quadratic.
        ends = tf.math.unsorted_segment_sum(tf.ones_like(passed), passed, self._samples + 1)
        ids = tf.gather(self._order, tf.cumsum(ends[:-1]))
        return Candidates(ids, tf.gather(self._log_weights, ids))


def sampled_loss(
    states: tf.Tensor, table: tf.Tensor, bias: tf.Tensor, targets: tf.Tensor, among: Candidates
) -> tuple[tf.Tensor, tf.Tensor]:
    """As `vocabulary_loss`, with the softmax's sum over the other tokens estimated."""
    own = tf.reduce_sum(tf.gather(table, targets) * tf.cast(states, tf.float32), axis=1)
    own += tf.gather(bias, targets)  # [targets]
    rows = tf.cast(tf.gather(table, among.ids), states.dtype)
    logits = tf.cast(product(states, rows, transpose_b=True), tf.float32)  # [targets, samples]
    logits = tf.where(targets[:, None] == among.ids, -1e9, logits + tf.gather(bias, among.ids))
    highest = tf.stop_gradient(tf.maximum(own, tf.reduce_max(logits, axis=1)))
    others = tf.reduce_sum(tf.exp(logits + among.log_weights - highest[:, None]), axis=1)
    losses = tf.math.log(others + tf.exp(own - highest)) + highest - own
    return losses, tf.cast(own >= highest, tf.float32)

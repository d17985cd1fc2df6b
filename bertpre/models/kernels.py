"""Products, norms and losses with written-out gradients, which the compiled step uses.

Activations may be 16-bit. Weights and their gradients are float32.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bertpre.models.tensorflow_private import DotDimensionNumbers, is_compiled, xla

_FREQUENCY_POWER = 0.75
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def is_on_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def _is_written_out(x: tf.Tensor) -> bool:
    """In float32 on a CPU it gains nothing, and takes half as long again to compile."""
    return is_compiled() and not (is_on_cpu() and x.dtype == tf.float32)


def _dot(a: tf.Tensor, b: tf.Tensor, axis_of_a: int, axis_of_b: int, dtype: Any) -> tf.Tensor:
    """Sums over one of the last two axes of each. Any axis before those is the batch."""
    batch = list(range(len(a.shape) - 2))
    axes = DotDimensionNumbers(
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


def _sums(arrays: list[tf.Tensor], axis: int) -> list[tf.Tensor]:
    """Of float32 arrays of one shape, in a single pass on a GPU."""
    if is_on_cpu():
        return [tf.reduce_sum(x, axis) for x in arrays]
    count = len(arrays)
    add = tf.function(lambda *x: [x[i] + x[count + i] for i in range(count)], autograph=False)
    reducer = add.get_concrete_function(*[tf.TensorSpec([])] * (2 * count))
    return list(xla.variadic_reduce(arrays, [0.0] * count, [axis], reducer))


def project(x: tf.Tensor, kernels: Sequence[Any], biases: Sequence[Any]) -> list[tf.Tensor]:
    """Applies each of some dense layers of one size to `x`. A kernel is [inputs, outputs].

    `biases` may be empty. The kernels' gradients are never rounded to 16 bits, and the biases'
    share one pass.
    """

    def apply(x: tf.Tensor, *weights: Any) -> Any:
        rounded = [tf.cast(weight, x.dtype) for weight in weights]
        matrices, vectors = rounded[: len(kernels)], rounded[len(kernels) :]

        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            to_x = tf.zeros_like(x)
            for to_output, matrix in zip(upstream, matrices, strict=True):
                to_x = tf.matmul(to_output, matrix, transpose_b=True) + to_x  # cuBLAS does this sum
            to_biases = _sums([tf.cast(y, tf.float32) for y in upstream], axis=0) if biases else []
            return [to_x, *(transposed_product(x, y) for y in upstream), *to_biases]

        outputs = [x @ matrix for matrix in matrices]
        return [y + vectors[i] if biases else y for i, y in enumerate(outputs)], gradient

    weights = [tf.convert_to_tensor(weight) for weight in (*kernels, *biases)]
    if len(x.shape) > 2 or not _is_written_out(x):
        return list(apply(x, *weights)[0])
    return list(tf.custom_gradient(apply)(x, *weights))


def layer_norm(x: tf.Tensor, gamma: Any, beta: Any, epsilon: float) -> tf.Tensor:
    """Of [tokens, hidden], in float32. Autodiff would write two float32 copies of the input."""
    gamma, beta, size = tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta), x.shape[-1]
    if len(x.shape) > 2 or not _is_written_out(x):
        return keras.ops.layer_normalization(x, gamma, beta, epsilon=epsilon)

    @tf.custom_gradient
    def normalize(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            exact, upstream = tf.cast(x, tf.float32), tf.cast(upstream, tf.float32)
            to_unit = upstream * gamma
            totals = _sums([exact, exact * exact, to_unit, to_unit * exact], axis=1)
            mean, square, shift, product = (y[:, None] / size for y in totals)  # [tokens, 1]
            scale = tf.math.rsqrt(tf.maximum(square - mean * mean, 0.0) + epsilon)
            unit = (exact - mean) * scale
            to_x = (to_unit - shift - unit * (product - shift * mean) * scale) * scale
            return tf.cast(to_x, x.dtype), *_sums([upstream * unit, upstream], axis=0)

        return keras.ops.layer_normalization(x, gamma, beta, epsilon=epsilon), gradient

    return normalize(x, gamma, beta)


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
    places = tf.stack([tf.range(tf.size(targets)), targets], axis=1)  # [targets, 2]
    is_best = tf.gather_nd(exponentials, places) >= 1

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

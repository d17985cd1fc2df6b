"""Attention in TensorFlow: whole, in blocks of queries, or in local windows.

Queries, keys and values are [length, batch, heads, head_size]. A text's number, in `own` for the
queries and in `texts` for the keys, is [batch, length].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bertpre.models.architecture import QUERY_BLOCK, rotary_frequencies
from bertpre.models.fused_attention import fused_attention
from bertpre.models.kernels import product, transposed_product
from bertpre.models.tensorflow_private import is_compiled, xla

_shape = keras.ops.shape  # with the sizes that are known as integers


def rotated(x: tf.Tensor, positions: tf.Tensor, theta: float) -> tf.Tensor:
    """Turns units `i` and `i + head_size / 2` by an angle that grows with the position."""
    angles = tf.cast(tf.transpose(positions), tf.float32)[:, :, None, None]
    angles *= rotary_frequencies(x.shape[-1], theta)  # [length, batch, 1, head_size / 2]
    cos, sin = tf.cos(angles), tf.sin(angles)
    if is_compiled():  # or XLA computes them again for each head
        cos, sin = xla.optimization_barrier(cos, sin)
    first, second = tf.split(tf.cast(x, tf.float32), 2, axis=-1)
    return tf.cast(tf.concat([first * cos - second * sin, second * cos + first * sin], -1), x.dtype)


def _same_text(own: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
    """[batch, 1, queries, keys]"""
    return tf.maximum(own, 1)[:, None, :, None] == texts[:, None, None, :]


def _near(queries: Any, keys: Any, offset: int, window: int) -> tf.Tensor:
    """[queries, keys] where the first key is `offset` tokens before the first query."""
    return tf.abs(tf.range(queries)[:, None] + offset - tf.range(keys)) <= window


def _by_head(x: tf.Tensor) -> tf.Tensor:
    """[batch * heads, length, head_size]"""
    _, batch, heads, size = _shape(x)
    return tf.transpose(tf.reshape(x, [-1, batch * heads, size]), [1, 0, 2])


def _in_blocks(x: tf.Tensor, size: int, before: int = 0, after: int = 0) -> tf.Tensor:
    """[length, ...] as [blocks, size, ...], with zeros around it."""
    length, *rest = _shape(x)
    padding = [[before, -length % size + after]] + [[0, 0]] * len(rest)
    return tf.reshape(tf.pad(x, padding), [-1, size, *rest])


class Attention(NamedTuple):
    """Each method gives the context of each query, in the queries' order."""

    dropout: Callable[[tf.Tensor, Any], tf.Tensor]  # of weights, and their block's number or None
    is_fused: bool  # by cuDNN, which keeps no scores

    def whole(
        self, projections: list[tf.Tensor], own: tf.Tensor, texts: tf.Tensor, window: int | None
    ) -> tf.Tensor:
        sees = _same_text(own, texts)
        if window is not None:
            sees &= _near(_shape(own)[1], _shape(texts)[1], 0, window)
        queries, keys, values = map(_by_head, projections)
        return tf.transpose(self._attend(queries, keys, values, sees), [1, 0, 2])

    def _attend(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, sees: tf.Tensor
    ) -> tf.Tensor:
        """Of [batch * heads, length, head_size], under the mask [batch, 1, queries, keys]."""
        if self.is_fused:
            return fused_attention(queries, keys, values, sees)
        weights = tf.nn.softmax(_scores(queries, keys, sees))
        kept = self.dropout(tf.cast(weights, values.dtype), None)
        return product(tf.reshape(kept, [_shape(keys)[0], *_shape(kept)[2:]]), values)

    def in_windows(self, projections: list[tf.Tensor], texts: tf.Tensor, window: int) -> tf.Tensor:
        """A block of queries, as a sequence of its own, has the keys up to `window` beyond it."""
        length, batch, heads, size = _shape(projections[0])
        block = 2 * window

        def of_keys(x: tf.Tensor) -> tf.Tensor:  # [blocks, 2 * block, ...]
            x = _in_blocks(x, block, window, window)
            return tf.concat([x[:-1], x[1:]], axis=1)

        def by_head(x: tf.Tensor) -> tf.Tensor:  # [batch * blocks * heads, tokens, head_size]
            return tf.reshape(tf.transpose(x, [2, 0, 3, 1, 4]), [-1, x.shape[1], size])

        def by_block(x: tf.Tensor) -> tf.Tensor:  # [batch * blocks, tokens]
            return tf.reshape(tf.transpose(x, [2, 0, 1]), [-1, x.shape[1]])

        queries, keys, values = _in_blocks(projections[0], block), *map(of_keys, projections[1:])
        texts = tf.transpose(texts)
        sees = _same_text(by_block(_in_blocks(texts, block)), by_block(of_keys(texts)))
        sees &= _near(block, 2 * block, window, window)
        context = self._attend(by_head(queries), by_head(keys), by_head(values), sees)
        context = tf.transpose(
            tf.reshape(context, [batch, -1, heads, block, size]), [1, 3, 0, 2, 4]
        )
        return tf.reshape(context, [-1, batch, heads, size])[:length]

    def in_blocks(
        self, projections: list[tf.Tensor], own: tf.Tensor, texts: tf.Tensor
    ) -> tf.Tensor:
        """One block of queries at a time. The backward pass computes its scores again."""
        length, batch, heads, size = _shape(projections[0])
        queries = tf.reshape(projections[0], [length, batch * heads, size])
        queries = tf.transpose(_in_blocks(queries, QUERY_BLOCK), [0, 2, 1, 3])
        own = tf.transpose(_in_blocks(tf.transpose(own), QUERY_BLOCK), [0, 2, 1])
        numbers, dtype = tf.range(_shape(own)[0]), queries.dtype

        def flat(x: tf.Tensor) -> tf.Tensor:  # [batch * heads, block, keys]
            return tf.reshape(tf.cast(x, dtype), [batch * heads, QUERY_BLOCK, -1])

        @tf.custom_gradient
        def attend(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> Any:
            def scores_of(number: tf.Tensor) -> tf.Tensor:
                return _scores(queries[number], keys, _same_text(own[number], texts))

            def forward(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                scores = scores_of(number)
                highest = tf.reduce_max(scores, axis=-1, keepdims=True)
                weights = tf.exp(scores - highest)
                total = tf.reduce_sum(weights, axis=-1, keepdims=True)
                kept = flat(self.dropout(weights / total, number))  # or float16 would overflow
                return kept @ values, highest + tf.math.log(total)

            contexts, log_totals = tf.map_fn(
                forward, numbers, fn_output_signature=(dtype, tf.float32), parallel_iterations=1
            )

            def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
                means = tf.cast(upstream, tf.float32) * tf.cast(contexts, tf.float32)
                means = tf.reshape(tf.reduce_sum(means, axis=-1), tf.shape(log_totals))

                def backward(number: Any, to_queries: Any, to_keys: Any, to_values: Any) -> Any:
                    weights = tf.exp(scores_of(number) - log_totals[number])
                    to_kept = tf.matmul(upstream[number], values, transpose_b=True)
                    to_kept = tf.reshape(tf.cast(to_kept, tf.float32), tf.shape(weights))
                    to_weights = self.dropout(to_kept, number) - means[number]
                    to_scores = flat(weights * to_weights * size**-0.5)
                    kept = flat(self.dropout(weights, number))
                    return (
                        number + 1,
                        to_queries.write(number, to_scores @ keys),
                        to_keys + transposed_product(to_scores, queries[number]),
                        to_values + transposed_product(kept, upstream[number]),
                    )

                blocks, zeros = numbers.shape[0], tf.zeros(keys.shape)
                each = tf.TensorArray(dtype, blocks, element_shape=queries.shape[1:])
                _, each, *sums = tf.while_loop(
                    lambda number, *_: number < blocks,
                    backward,
                    (0, each, zeros, zeros),
                    parallel_iterations=1,
                )
                return each.stack(), *(tf.cast(x, dtype) for x in sums)

            return contexts, gradient

        contexts = tf.transpose(attend(queries, *map(_by_head, projections[1:])), [0, 2, 1, 3])
        return tf.reshape(contexts, [-1, batch * heads, size])[:length]


def _scores(queries: tf.Tensor, keys: tf.Tensor, sees: tf.Tensor) -> tf.Tensor:
    """[batch, heads, queries, keys] in float32."""
    scores = product(queries, keys, transpose_b=True) * keys.shape[-1] ** -0.5
    batch = _shape(sees)[0]
    scores = tf.reshape(scores, [batch, _shape(scores)[0] // batch, *_shape(scores)[1:]])
    return tf.cast(scores, tf.float32) + tf.where(sees, 0.0, -1e9)

"""Stateless dropout. Keras's own draws the same mask on every replica, and cannot resume.

A key of None turns dropout off. A key [batch, 2] has a row for each sequence, so a sequence's mask
does not depend on its micro-batch. A key [2] serves a whole batch, as in version 1 checkpoints.
"""

from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

Key: TypeAlias = tf.Tensor | None

_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # times 2**32


def _hash(counter: tf.Tensor, first: Any, second: Any) -> tf.Tensor:
    """MurmurHash3's last mix, with a word of the key before each half. All are uint32."""

    def folded(x: tf.Tensor, bits: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, np.uint32(bits)))

    x = folded(counter * _GOLDEN_RATIO + first, 16) * np.uint32(0x85EBCA6B)
    return folded((folded(x, 13) + second) * np.uint32(0xC2B2AE35), 16)


def _count_to(size: Any) -> tf.Tensor:
    return tf.cast(tf.range(size), tf.uint32)


def sequence_keys(seed: int, step: tf.Tensor, first: tf.Tensor, count: Any) -> tf.Tensor:
    """[count, 2] for the sequences from `first` on, numbered within the step's whole batch."""
    of_step = _hash(_count_to(2), np.uint32(seed), tf.cast(step, tf.uint32))
    numbers = tf.cast(first, tf.uint32) + _count_to(count)
    return _hash(numbers[:, None], of_step, of_step[::-1])


def split_key(key: Key, count: int) -> list[Key]:
    """Keys for `count` dropouts."""
    if key is None:
        return [None] * count
    if len(key.shape) == 1:
        return list(tf.unstack(tf.random.split(key, count), count))
    return [_hash(tf.constant(index, tf.uint32), key, key[:, ::-1]) for index in range(count)]


def repeat_key(key: Key, count: Any) -> Key:
    """For examples of `count` sequences each. The first of them keeps the example's key."""
    if key is None or len(key.shape) == 1:
        return key
    return tf.reshape(key[:, None] + _count_to(count)[:, None] * _GOLDEN_RATIO, [-1, 2])


def dropout(x: tf.Tensor, probability: float, key: Key, batch: Any = None) -> tf.Tensor:
    """`x` is [batch, ...] or [batch * length, ...]; given `batch`, [length * batch, hidden]."""
    if key is None or not probability:
        return x
    if len(key.shape) == 1:
        # Named, because XLA on a CPU takes ten times as long to draw the same numbers otherwise.
        kept = tf.random.stateless_uniform(tf.shape(x), key, alg="philox") >= probability
        if batch is not None:
            kept = tf.transpose(tf.reshape(kept, [batch, -1, x.shape[1]]), [1, 0, 2])
    else:
        places = _count_to(tf.size(x) // tf.shape(key)[0])  # within a sequence
        places = places[None] if batch is None else tf.reshape(places, [-1, 1, x.shape[1]])
        draws = _hash(places, key[:, :1], key[:, 1:])  # [batch, places] or [length, batch, hidden]
        kept = draws >= np.uint32(probability * 2**32)
    return x * tf.cast(tf.reshape(kept, tf.shape(x)), x.dtype) * (1 / (1 - probability))

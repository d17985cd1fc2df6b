"""Adds up the steps since the last training record on the device, so that none is waited for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bertpre.training.update import Tensors

_COUNTERS = 6


class Totals(NamedTuple):
    means: dict[str, float | None]  # of the task's metrics, over the steps that were applied
    gradient_norm: float | None
    tokens: int
    skipped: int  # steps whose gradient was not finite
    skipped_in_a_row: int  # up to the last step
    most_skipped_in_a_row: int


class Window:
    def __init__(self, metrics: Sequence[str]) -> None:
        self._metrics = metrics
        # The counters, then each metric's sum, then each one's count.
        self._values = tf.Variable(np.zeros(_COUNTERS + 2 * len(metrics)), trainable=False)
        self.add = tf.function(self._add, jit_compile=True, autograph=False)

    def _add(self, sums: Tensors, counts: Tensors, norm: tf.Tensor, loss_scale: tf.Tensor) -> None:
        finite, (so_far, most) = tf.math.is_finite(norm), tf.unstack(self._values[:2])
        # An overflow does not count while a lower loss scale may yet cure it.
        in_a_row = tf.where(finite, 0 * so_far, so_far + tf.cast(loss_scale <= 1, tf.float64))
        applied = [1.0, norm, *(x[name] for x in (sums, counts) for name in self._metrics)]
        always = [counts["tokens"], tf.cast(~finite, tf.float32)]
        added: Any = tf.concat([always, tf.where(finite, applied, 0.0)], axis=0)
        totals = self._values[2:] + tf.cast(added, tf.float64)
        self._values.assign(tf.concat([[in_a_row, tf.maximum(most, in_a_row)], totals], axis=0))

    def close(self) -> Totals:
        """Waits for the device, reads the totals once, and starts afresh."""
        values = self._values.numpy()
        in_a_row, most, tokens, skipped, applied, norm = values[:_COUNTERS].tolist()
        self._values.assign(np.pad(values[:1], (0, len(values) - 1)))
        sums, counts = values[_COUNTERS:].reshape(2, -1).tolist()
        means = [x / count if count else None for x, count in zip(sums, counts, strict=True)]
        return Totals(
            dict(zip(self._metrics, means, strict=True)),
            norm / applied if applied else None,
            *map(int, (tokens, skipped, in_a_row, most)),
        )

"""What the loop needs to know of the thing that it trains."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from bertpre.model.parts import Part, Weights


class Task(Protocol):
    """A batch is a named tuple of arrays, one entry a row. A row of zeros counts for nothing."""

    model: Part
    steps_in_epoch: float
    held_units: Mapping[str, np.ndarray]  # by weight: output units that get no gradient at first
    loss_weights: Mapping[str, float]  # which of `sums` make the training loss
    score_name: str  # the held-out figure that tells which checkpoint is best
    higher_is_better: bool

    def trained_variables(self) -> dict[str, Any]:
        """By the name of the weight that each is, or is part of."""

    def weights(self) -> Weights:
        """For a checkpoint."""

    def batch(self, step: int, first: int, count: int) -> Any:
        """Rows `first` to `first + count` of the step's global batch."""

    def counts(self, batch: Any) -> dict[str, tf.Tensor]:
        """What each of `sums` is a sum over, under the same name; and `tokens`."""

    def sums(self, batch: Any, key: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Of the losses, and of any other figure to log."""

    def evaluate(self) -> dict[str, Any]:
        """The held-out figures."""

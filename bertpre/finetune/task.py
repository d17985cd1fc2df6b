"""The fine-tuning task for the training loop: its losses, and its evaluation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bertpre.config import TrainingConfig
from bertpre.export.saved import TaskHead
from bertpre.finetune.examples import Buckets, Examples, Rows
from bertpre.finetune.scores import deciding_score, score
from bertpre.model.classifier import Classifier
from bertpre.model.encoder import Tokens
from bertpre.model.initial import TOKEN_TABLE
from bertpre.model.parts import Weights, get_weights, named_variables

# From logits, targets [rows, outputs] and class weights [outputs] to a loss for each row.
LOSSES: dict[str, Callable[[Any, Any, Any], tf.Tensor]] = {
    "cross_entropy": lambda x, y, w: -tf.reduce_sum(w * y * tf.nn.log_softmax(x), axis=1),
    "binary_cross_entropy": lambda x, y, w: tf.reduce_mean(
        tf.nn.weighted_cross_entropy_with_logits(y, x, w), axis=1
    ),
    "mse": lambda x, y, _: tf.reduce_mean(tf.square(x - y), axis=1),
    "l1": lambda x, y, _: tf.reduce_mean(tf.abs(x - y), axis=1),
}
LOSSES_OF_TASK = {  # the first is the default
    "classification": ["cross_entropy", "binary_cross_entropy"],
    "multi_label": ["binary_cross_entropy"],
    "regression": ["mse", "l1"],
}


class Split(NamedTuple):
    examples: Examples
    targets: np.ndarray  # [examples, outputs]
    indexes: np.ndarray  # of the examples that belong to this split


def run_on(forward: Callable[[Tokens], tf.Tensor]) -> Callable[..., np.ndarray]:
    """A function from examples to their outputs, in order. One graph serves every length."""
    spec = Tokens(*[tf.TensorSpec([None, None], tf.int32)] * 4)
    function = tf.function(forward, input_signature=[spec], autograph=False)

    def outputs(examples: Examples, indexes: np.ndarray, batch_size: int) -> np.ndarray:
        batches = examples.by_length(indexes, batch_size)
        places, found = zip(
            *((at, function(Tokens(*x[:4])).numpy()) for at, x in batches), strict=True
        )
        return np.concatenate(found)[np.argsort(np.concatenate(places))]

    return outputs


def target_scale(train: Split, head: TaskHead) -> tuple[float, float]:
    """The mean and deviation by which regression targets are standardized."""
    if head.task != "regression":
        return 0.0, 1.0
    values = train.targets[train.indexes]
    return float(values.mean()), float(values.std()) or 1.0


class FinetuningTask:
    def __init__(
        self,
        model: Classifier,
        head: TaskHead,
        train: Split,
        heldout: Split,
        loss: str,
        class_weights: np.ndarray,
        config: TrainingConfig,
    ) -> None:
        """The model's embeddings have their rows chosen."""
        self.model, self._head, self._train, self._heldout = model, head, train, heldout
        self._loss, self._class_weights, self._config = loss, class_weights, config
        self.loss_weights: Mapping[str, float] = {"loss": 1.0}
        self.held_units: Mapping[str, np.ndarray] = {}
        self._mean, self._deviation = target_scale(train, head)
        self._targets = (train.targets - self._mean) / self._deviation
        size = config.train_batch_size or 0
        self._buckets = Buckets(train.examples.lengths, train.indexes, size, config.random_seed)
        self.steps_in_epoch: float = self._buckets.steps_in_epoch
        self.score_name = deciding_score(head.task, bool((class_weights != 1).any()))
        self.higher_is_better = head.task != "regression"
        self._logits = run_on(model)

    def trained_variables(self) -> dict[str, Any]:
        return named_variables(self.model) | {TOKEN_TABLE: self.model.encoder.embeddings.chosen}

    def weights(self) -> Weights:
        return get_weights(self.model) | {TOKEN_TABLE: self.model.encoder.embeddings.whole_table()}

    def batch(self, step: int, first: int, count: int) -> Rows:
        indexes, length = self._buckets(step)
        return self._train.examples.rows(indexes[first : first + count], length, self._targets)

    def counts(self, batch: Rows) -> dict[str, tf.Tensor]:
        real = tf.cast(batch.sequence_ids, tf.float32)
        rows = real[:, 0]
        if self._loss == "cross_entropy":  # a weighted mean, as in PyTorch
            rows *= tf.reduce_sum(batch.targets * self._class_weights, axis=1)
        return {"loss": tf.reduce_sum(rows), "tokens": tf.reduce_sum(real)}

    def sums(self, batch: Rows, key: tf.Tensor | None) -> dict[str, tf.Tensor]:
        logits = self.model(Tokens(*batch[:4]), key=key)
        losses = LOSSES[self._loss](logits, batch.targets, self._class_weights)
        return {"loss": tf.reduce_sum(losses * tf.cast(batch.sequence_ids[:, 0], tf.float32))}

    def evaluate(self) -> dict[str, Any]:
        examples, targets, indexes = self._heldout
        logits = self._logits(examples, indexes, self._config.eval_batch_size)
        standardized = ((targets[indexes] - self._mean) / self._deviation).astype(np.float32)
        loss = np.mean(LOSSES[self._loss](logits, standardized, np.ones_like(self._class_weights)))
        figures = score(logits * self._deviation + self._mean, targets[indexes], self._head)
        return {"loss": float(loss), **figures}

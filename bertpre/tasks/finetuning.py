"""Presents any labelled task to the trainer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bertpre.config.resolved import Training
from bertpre.dataset.examples import Buckets, TaskBatch, Texts
from bertpre.model import layers
from bertpre.model.dropout import Key
from bertpre.model.encoder import Tokens
from bertpre.model.initialization import TOKEN_TABLE
from bertpre.pretrained.bert import Weights
from bertpre.tasks.base import Task


class Split(NamedTuple):
    texts: Texts
    targets: np.ndarray  # [examples, ...]
    indexes: np.ndarray  # of the examples that belong to this split


def run_on(forward: Callable[[Tokens], tf.Tensor]) -> Callable[..., np.ndarray]:
    """A function from texts to their outputs, in order. One graph serves every length."""
    spec = Tokens(*[tf.TensorSpec([None, None], tf.int32)] * 4)
    function = tf.function(forward, input_signature=[spec], autograph=False)

    def outputs(texts: Texts, indexes: np.ndarray, batch_size: int) -> np.ndarray:
        batches = texts.by_length(indexes, batch_size)
        places, found = zip(
            *((at, function(Tokens(*x[:4])).numpy()) for at, x in batches), strict=True
        )
        return np.concatenate(found)[np.argsort(np.concatenate(places))]

    return outputs


class FinetuningTask:
    metrics: Sequence[str] = ("loss",)
    loss_weights: Mapping[str, float] = {"loss": 1.0}

    def __init__(
        self,
        model: layers.Module,
        task: Task,
        splits: Sequence[Split],
        class_weights: np.ndarray,
        trained_ids: np.ndarray,
        config: Training,
    ) -> None:
        """Of the token table, only the embeddings of `trained_ids` are trained."""
        self.model, self._task, (self._train, self._heldout) = model, task, splits
        self._class_weights, self._eval_batch_size = class_weights, config.eval_batch_size
        self._trained_ids = trained_ids
        self._trained_rows = model.encoder.embeddings.choose_rows(trained_ids)
        texts, targets, indexes = self._train
        self._targets = task.training_targets(targets)
        self._buckets = Buckets(texts.lengths, indexes, config.train_batch_size, config.random_seed)
        self.steps_in_epoch: float = self._buckets.steps_in_epoch
        self.score_name = task.score_name(bool((class_weights != 1).any()))
        self.higher_is_better = task.higher_is_better
        self._logits = run_on(model)

    def parameters(self) -> dict[str, layers.Parameter]:
        rows = layers.Parameter(self._trained_rows, "embeddings")
        return layers.parameters(self.model) | {TOKEN_TABLE: rows}

    def get_weights(self) -> Weights:
        table = self.model.encoder.embeddings.whole_table()
        return layers.get_weights(self.model) | {TOKEN_TABLE: table}

    def set_weights(self, weights: Weights) -> None:
        layers.set_weights(self.model, weights)
        self._trained_rows.assign(weights[TOKEN_TABLE][self._trained_ids])

    def batch(self, step: int, first: int, count: int) -> TaskBatch:
        indexes, length = self._buckets(step)
        return self._train.texts.batch(indexes[first : first + count], length, self._targets)

    def sums(self, batch: TaskBatch, key: Key, step: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = self.model(Tokens(*batch[:4]), key=key)
        losses = self._task.loss(logits, batch.targets, self._class_weights)
        return {"loss": tf.reduce_sum(losses * tf.cast(batch.sequence_ids[:, 0], tf.float32))}

    def counts(self, batch: TaskBatch) -> dict[str, tf.Tensor]:
        real = tf.cast(batch.sequence_ids, tf.float32)  # [batch, length]
        weights = self._task.example_weights(batch.targets, self._class_weights)
        return {"loss": tf.reduce_sum(real[:, 0] * weights), "tokens": tf.reduce_sum(real)}

    def evaluate(self) -> dict[str, Any]:
        task, (texts, targets, indexes) = self._task, self._heldout
        logits, targets = self._logits(texts, indexes, self._eval_batch_size), targets[indexes]
        losses = task.loss(
            logits, task.training_targets(targets), np.ones_like(self._class_weights)
        )
        return {"loss": float(np.mean(losses)), **task.metrics(logits, targets)}

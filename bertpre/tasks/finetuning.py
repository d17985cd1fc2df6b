"""Presents any labelled task to the trainer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bertpre.config.resolved import Training
from bertpre.dataset.examples import Buckets, Examples, PackedExamples, TaskBatch
from bertpre.dataset.labelled import Labelled
from bertpre.dataset.sequences import Encoding
from bertpre.model import layers
from bertpre.model.dropout import Key, repeat_key
from bertpre.model.encoder import Tokens
from bertpre.model.heads import TaskModel
from bertpre.model.initialization import TOKEN_TABLE
from bertpre.model.runner import Runner
from bertpre.pretrained.bert import Weights
from bertpre.tasks.base import Task
from bertpre.tasks.table import TableTask

_ROWS_FOR_THE_LOSS = 128
_MOST_LOGGED_LABELS = 100  # past it, a confusion matrix would swell every checkpoint


class FinetuningTask:
    metrics: Sequence[str] = ("loss",)
    loss_weights: Mapping[str, float] = {"loss": 1.0}

    def __init__(
        self,
        model: TaskModel,
        task: Task,
        examples: Examples,
        heldout: Labelled,
        encoding: Encoding,
        class_weights: np.ndarray,
        trained_ids: np.ndarray,
        config: Training,
        shape_cost: float,
    ) -> None:
        """Of the token table, only the embeddings of `trained_ids` are trained."""
        self.model, self._task, self._examples, self._heldout = model, task, examples, heldout
        self._class_weights, self._trained_ids = class_weights, trained_ids
        self._trained_rows = model.encoder.embeddings.choose_rows(trained_ids)
        indexes = np.arange(len(examples))
        self._buckets = Buckets(
            examples.sizes, indexes, config.train_batch_size, config.random_seed, shape_cost
        )
        self.steps_in_epoch: float = self._buckets.steps_in_epoch
        self.score_name = task.score_name(bool((class_weights != 1).any()))
        self.higher_is_better, self.couples_examples = task.higher_is_better, task.couples_examples
        self._runner = Runner(model, encoding, config.eval_batch_size)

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
        indexes, size = self._buckets(step)
        return self._examples.batch(indexes[first : first + count], size)

    def outputs(self, batch: TaskBatch, key: Key = None) -> tf.Tensor:
        size, sequences, length = keras.ops.shape(batch.token_ids)
        tokens = Tokens(*(tf.reshape(x, [-1, length]) for x in batch[:4]))
        if isinstance(self._examples, PackedExamples):
            found = self.model.by_text(tokens, self._examples.texts, key)
        else:
            found = self.model(tokens, key=repeat_key(key, sequences))  # [batch * sequences, ...]
            found = tf.reshape(found, [size, sequences, *keras.ops.shape(found)[1:]])
        return self._task.pool(found, batch.sequence_ids)

    def losses(self, outputs: tf.Tensor, batch: TaskBatch) -> tf.Tensor:
        """[batch]"""
        losses = self._task.loss(outputs, batch.targets, self._class_weights)
        return losses * tf.cast(batch.sequence_ids[:, 0, 0], tf.float32)

    def sums(self, batch: TaskBatch, key: Key, step: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"loss": tf.reduce_sum(self.losses(self.outputs(batch, key), batch))}

    def counts(self, batch: TaskBatch) -> dict[str, tf.Tensor]:
        real = tf.cast(batch.sequence_ids > 0, tf.float32)  # [batch, sequences, length]
        weights = self._task.example_weights(batch.targets, self._class_weights)
        return {"loss": tf.reduce_sum(real[:, 0, 0] * weights), "tokens": tf.reduce_sum(real)}

    def evaluate(self) -> dict[str, Any]:
        task, targets = self._task, self._heldout.targets
        predictions = task.predict_labelled(self._runner, self._heldout)
        metrics = task.metrics(predictions, targets)
        if len(task.labels) > _MOST_LOGGED_LABELS:
            metrics.pop("confusion_matrix", None)
        if not isinstance(task, TableTask):
            return {"loss": self._loss_of_a_sample(), **metrics}
        ones = np.ones_like(self._class_weights)
        losses = task.loss(predictions, task.training_targets(targets), ones)
        return {"loss": float(np.mean(losses)), **metrics}

    @functools.cached_property
    def _sample(self) -> Examples:
        count = min(len(self._heldout), _ROWS_FOR_THE_LOSS)
        sample = self._heldout.take(np.linspace(0, len(self._heldout) - 1, count, dtype=int))
        return self._task.examples(sample, self._runner.encoding)

    def _loss_of_a_sample(self) -> float:
        """For a task whose predictions are not logits."""
        examples, total = self._sample, np.zeros(2)
        for indexes in np.array_split(np.arange(len(examples)), -(-len(examples) // 32)):
            batch = examples.batch(indexes, int(examples.sizes[indexes].max()))
            total += [
                tf.reduce_sum(self.losses(self.outputs(batch), batch)),
                self.counts(batch)["loss"],
            ]
        return float(total[0] / max(total[1], 1))

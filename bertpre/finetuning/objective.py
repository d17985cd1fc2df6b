"""Presents any labelled task to the trainer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import FinetuneConfig
from bertpre.config.resolve import Resolved, batch_tokens
from bertpre.dataset.sequences import USUAL_SHAPES, Buckets, Examples, TaskBatch, batches_by_length
from bertpre.finetuning.data import TaskData
from bertpre.models.architecture import Architecture, Shapes
from bertpre.models.tensorflow_ops import Key, Network, TensorFlowOps
from bertpre.run.metrics import CHOOSING_LOSS, CHOOSING_SCORE, SAMPLED_ROWS
from bertpre.runner import Forward, Runner
from bertpre.tasks.base import Metrics, Task
from bertpre.train.devices import Devices
from bertpre.train.optimizers import Tensors
from bertpre.train.step import Objective

_ROWS_FOR_THE_LOSS, _ROWS_AT_ONCE = 128, 32
_MOST_COMPILING = 0.2  # of the minutes for training
_MOST_LOGGED_LABELS = 100  # past it, a confusion matrix would swell every checkpoint


def trained_shapes(task: Task, model: Architecture) -> Shapes:
    """transformers' classes may have a pooler that they never read."""
    return model.encoder_shapes() | model.pooler_shapes() | task.head.shapes(model)


def heldout_metrics(
    data: TaskData, predictions: np.ndarray, other_loss: Callable[[], Any]
) -> Metrics:
    """For metrics.jsonl. `other_loss` stands in where the predictions do not show the loss."""
    task = data.task
    scored, choosing = ((predictions[x], data.heldout.targets[x]) for x in data.roles[:2])
    metrics = task.metrics(*scored)
    metrics.pop("calibration_error", None)  # only the calibrated model's matters
    metrics.pop("confusion_cells", None)
    if len(task.labels) > _MOST_LOGGED_LABELS:
        metrics.pop("confusion_matrix", None)
    loss, choosing_loss = task.heldout_loss(*scored), task.heldout_loss(*choosing)
    if loss is None:
        loss = choosing_loss = other_loss()
    score = task.metrics(*choosing)[task.score_name]
    return {"loss": loss, **metrics, CHOOSING_SCORE: score, CHOOSING_LOSS: choosing_loss}


class TaskObjective(Objective):
    metrics = ("loss",)

    def __init__(
        self,
        resolved: Resolved[FinetuneConfig],
        devices: Devices,
        data: TaskData,
        examples: Examples,
        sampled_rows: int | None = None,
    ) -> None:
        """Evaluations read all the held-out rows, or else `sampled_rows` of them."""
        data = data.sampled(sampled_rows) if sampled_rows else data
        self._said_of_sample = {SAMPLED_ROWS: sampled_rows} if sampled_rows else {}
        task, model, config = data.task, resolved.model, resolved.config.training
        self._task, self._model, self._data, self._examples = task, model, data, examples
        self.loss_weights, self.score_name = {"loss": 1.0}, task.score_name
        self.higher_is_better, self.couples_examples = task.higher_is_better, task.couples_examples
        self.has_heldout = not data.roles.are_trained_on
        usual = resolved.step._replace(length=examples.tokens(math.ceil(examples.sizes.mean())))
        hardware = resolved.hardware
        minutes = hardware.training_minutes(resolved.budget.minutes, usual)
        # A shape must repay its compiling within an epoch, or within the minutes if they are less.
        epochs = minutes * hardware.steps_per_minute(usual) * usual.batch_size / len(examples)
        affordable = _MOST_COMPILING * 60 * minutes / hardware.costs(usual, 0).compiling
        shape_cost = hardware.shape_cost(usual) / min(1.0, epochs)
        shape_cost = math.inf if affordable < USUAL_SHAPES else shape_cost
        self._buckets = Buckets(
            examples.sizes, config.train_batch_size, config.random_seed, shape_cost,
            int(min(USUAL_SHAPES, affordable)),
        )  # fmt: skip
        self.steps_in_epoch = self._buckets.steps_in_epoch
        self._on_gpu = on_gpu = bool(devices.gpus)
        # A GPU pads cheaply, and a few minutes cannot repay more compiling.
        trimmed = {} if on_gpu or affordable < 2 * USUAL_SHAPES else self._buckets.trimmed_sizes()
        self._trimmed = {examples.shape(k): [*map(examples.shape, v)] for k, v in trimmed.items()}

        shapes = trained_shapes(task, model)
        with devices.strategy.scope():
            self.network = Network(shapes, devices.precision, resolved.step.recompute)
            self.network.choose_rows(model.token_table, examples.sequences.used_ids())
        forward = Forward.of(self.network, lambda ops, x: task.head(ops, model, x), model, on_gpu)
        self._forward = forward
        self._runner = Runner(forward, data.encoding, config.eval_batch_size)

    def batch(self, step: int, first: int, count: int) -> TaskBatch:
        indexes, size = self._buckets(step)
        return self._examples.batch(indexes[first : first + count], size)

    def with_least_padding(self, function: Callable[[Any], Any], micro_batch: TaskBatch) -> Any:
        """So that one long text does not pad all the others of its step."""
        whole = tuple(micro_batch.token_ids.shape[1:])
        if not (shapes := self._trimmed.get(whole)):
            return function(micro_batch)

        def trimmed(count: int, length: int) -> Any:
            targets = micro_batch.targets
            targets = targets[:, :length] if self._examples.by_token else targets
            return function(
                TaskBatch._make([*(x[:, :count, :length] for x in micro_batch[:4]), targets])
            )

        real = tf.cast(tf.reduce_any(micro_batch.sequence_ids > 0, axis=0), tf.int32)
        needed = tf.stack([tf.reduce_sum(real[:, 0]), tf.reduce_max(tf.reduce_sum(real, axis=1))])
        too_small = tf.cast(tf.reduce_any(needed > tf.constant(shapes), axis=1), tf.int32)
        branches = [functools.partial(trimmed, *shape) for shape in [*shapes, whole]]
        return tf.switch_case(tf.reduce_sum(too_small), branches)

    def outputs(self, batch: TaskBatch, key: Key) -> tf.Tensor:
        ops = TensorFlowOps(self.network, key)
        return self._task.outputs(ops, self._model, batch, self._examples.texts)

    def losses(self, outputs: tf.Tensor, batch: TaskBatch) -> tf.Tensor:
        """[batch]"""
        return self._task.loss(outputs, batch.targets) * _are_real(batch)

    def sums(self, batch: TaskBatch, key: Key, step: tf.Tensor) -> Tensors:
        return {"loss": tf.reduce_sum(self.losses(self.outputs(batch, key), batch))}

    def counts(self, batch: TaskBatch) -> Tensors:
        return {"loss": tf.reduce_sum(_are_real(batch) * self._task.example_weights(batch.targets))}

    def warm_up(self) -> None:
        # Straight to the network: a task counts and reports the texts that it predicts for.
        sequences = self._examples.sequences
        self._forward.run(sequences.inputs(np.arange(1), int(sequences.lengths[0])))

    def evaluate(self) -> dict[str, Any]:
        predictions = self._task.predict_labelled(self._runner, self._data.heldout)
        metrics = heldout_metrics(self._data, predictions, self._loss_of_a_sample)
        return metrics | self._said_of_sample

    @functools.cached_property
    def _sample(self) -> Examples:
        rows = self._data.roles.choosing
        some = np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_FOR_THE_LOSS), dtype=int)
        return self._task.examples(self._data.heldout.take(rows[some]), self._data.encoding)

    def _loss_of_a_sample(self) -> float:
        examples, ops, total = self._sample, TensorFlowOps(self.network), np.zeros(2)
        sizes, tokens = examples.sizes, batch_tokens(self._on_gpu)

        def rows_at(size: Any) -> Any:
            return np.clip(tokens // size, 1, _ROWS_AT_ONCE)

        def batch_of(rows: np.ndarray) -> TaskBatch:
            return examples.batch(rows, int(sizes[rows].max()))

        # A loss that compares examples depends on their number, so only its outputs are split.
        at_once = (lambda _: _ROWS_AT_ONCE) if self.couples_examples else rows_at
        for rows in batches_by_length(np.arange(len(examples)), sizes, at_once):
            parts, batch = map(batch_of, batches_by_length(rows, sizes, rows_at)), batch_of(rows)
            found = [self._task.outputs(ops, self._model, x, examples.texts) for x in parts]
            outputs = tf.concat(found, axis=0)
            total += [tf.reduce_sum(self.losses(outputs, batch)), self.counts(batch)["loss"]]
        return float(total[0] / max(total[1], 1))


def _are_real(batch: TaskBatch) -> tf.Tensor:
    """[batch] 0 for an empty example, which fills a batch up."""
    return tf.cast(batch.sequence_ids[:, 0, 0], tf.float32)

"""The compiled training step: forward, losses, tape, reduce, apply."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bertpre.config import OptimizerConfig, TrainingConfig
from bertpre.training.devices import Devices
from bertpre.training.task import Task
from bertpre.training.update import Updater

Tensors = dict[str, tf.Tensor]


class StepResult(NamedTuple):
    """Left on the device until the loop next logs."""

    sums: Tensors
    counts: Tensors
    gradient_norm: tf.Tensor
    loss_scale: tf.Tensor


class TrainStep:
    def __init__(
        self,
        task: Task,
        devices: Devices,
        optimizer: OptimizerConfig,
        training: TrainingConfig,
        parts: int,
    ) -> None:
        """Each replica works through its rows in `parts`, which does not change the update."""
        self._task, self._devices, self._seed = task, devices, training.random_seed
        self._batch_size = training.train_batch_size or 0
        self._parts = min(parts, math.ceil(self._batch_size / devices.replicas))
        self._variables = {name: v.value for name, v in task.trained_variables().items()}
        self.updaters = []
        for copy in self._by_device(self._variables):
            with tf.device(next(iter(copy.values())).device):
                scaled = devices.precision == "float16"
                self.updaters.append(Updater(copy, optimizer, scaled, task.held_units))
        self.gradients = tf.function(self._gradients, jit_compile=True, autograph=False)
        # Fine-tuning has a few lengths. XLA compiles each, but one graph can serve them all.
        self.compiled = tf.function(self._step, autograph=False, reduce_retracing=True)

    def batch(self, step: int) -> Any:
        """This worker's rows. Empty rows make up for a batch that does not divide evenly."""
        devices = self._devices
        part = math.ceil(self._batch_size / (devices.replicas * self._parts))
        first, wanted = (
            n * part * self._parts for n in (devices.first_replica, devices.local_replicas)
        )
        count = max(0, min(wanted, self._batch_size - first))
        rows = self._task.batch(step, first if count else 0, count or 1)
        if count == wanted:
            return rows
        return rows._make(
            np.concatenate([x[:count], np.zeros((wanted - count, *x.shape[1:]), x.dtype)])
            for x in rows
        )

    def __call__(self, batch: Any, rate: float, step: int) -> StepResult:
        return self.compiled(self._devices.spread(batch), np.float32(rate), np.int64(step))

    def _gradients(
        self, batch: Any, totals: Tensors, scale: Any, key: Any
    ) -> tuple[Tensors, Tensors]:
        """Each loss is a mean over the real targets of the whole global batch, in `totals`."""
        with tf.GradientTape() as tape:
            sums = self._task.sums(batch, key)
            loss = scale * sum(
                weight * sums[name] / tf.maximum(totals[name], 1e-9)
                for name, weight in self._task.loss_weights.items()
            )
        gradients = tape.gradient(loss, self._variables, unconnected_gradients="zero")
        return {name: tf.convert_to_tensor(x) for name, x in gradients.items()}, sums

    def _on_replica(self, batch: Any, scale: tf.Tensor, step: tf.Tensor) -> Any:
        replica = tf.distribute.get_replica_context()
        totals = replica.all_reduce("sum", self._task.counts(batch))
        parts = batch._make(
            tf.reshape(x, [self._parts, x.shape[0] // self._parts, -1]) for x in batch
        )
        first_part = tf.cast(replica.replica_id_in_sync_group, tf.int64) * self._parts

        def of_part(index: Any) -> Any:
            key = tf.stack([(first_part + index) * 2**31 + self._seed, step])
            return self.gradients(batch._make(x[index] for x in parts), totals, scale, key)

        def add_part(index: tf.Tensor, so_far: Any) -> Any:
            return index + 1, tf.nest.map_structure(tf.add, so_far, of_part(index))

        if self._parts == 1:
            results = of_part(0)
        else:
            zeros = {name: tf.zeros(x.shape) for name, x in self._variables.items()}
            start = (zeros, {name: tf.zeros([]) for name in totals if name != "tokens"})
            _, results = tf.while_loop(
                lambda index, _: index < self._parts,
                add_part,
                (tf.constant(0, tf.int64), start),
                parallel_iterations=1,
            )
        return *replica.all_reduce("sum", results), totals

    def _step(self, batch: Any, rate: tf.Tensor, step: tf.Tensor) -> StepResult:
        scale = tf.identity(self.updaters[0].loss_scale)
        results = self._by_device(
            self._devices.strategy.run(self._on_replica, (batch, scale, step))
        )
        norms = []
        for updater, (gradients, _, _) in zip(self.updaters, results, strict=True):
            with tf.device(updater.loss_scale.device):
                norms.append(updater.apply(gradients, rate))
        return StepResult(results[0][1], results[0][2], norms[0], scale)

    def _by_device(self, values: Any) -> list[Any]:
        """A structure of distributed values as one plain structure for each local device."""
        local = self._devices.strategy.experimental_local_results
        return [
            tf.nest.map_structure(lambda x, i=i: local(x)[i % len(local(x))], values)
            for i in range(self._devices.local_replicas)
        ]

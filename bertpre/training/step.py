"""The compiled training step: forward, losses, tape, reduce, apply."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import keras
import numpy as np
import tensorflow as tf

from bertpre.config.resolved import Optimization, Training
from bertpre.model.dropout import Key, sequence_keys
from bertpre.model.layers import Module, Parameter
from bertpre.pretrained.bert import Weights
from bertpre.training.devices import Devices
from bertpre.training.update import GradientTransform, Tensors, Updater, unchanged
from bertpre.training.window import Window


class TrainingTask(Protocol):
    """What is trained. A batch is a named tuple of [batch, ...] arrays; zeros count for nothing."""

    model: Module
    steps_in_epoch: float
    metrics: Sequence[str]  # the keys of `sums`
    loss_weights: Mapping[str, float]  # which of them make the training loss
    score_name: str  # the held-out metric that tells which checkpoint is best
    higher_is_better: bool
    couples_examples: bool  # then it is a `CoupledTask` too

    def parameters(self) -> dict[str, Parameter]:
        """Those to train, by the name of the weight that each is, or is part of."""

    def get_weights(self) -> Weights: ...

    def set_weights(self, weights: Weights) -> None: ...

    def batch(self, step: int, first: int, count: int) -> Any:
        """Sequences `first` to `first + count` of the step's whole batch."""

    def sums(self, batch: Any, key: Key, step: tf.Tensor) -> Tensors:
        """Of the losses, and of any other metric to log."""

    def counts(self, batch: Any) -> Tensors:
        """What each of `sums` is a sum over, under the same name; and `tokens`."""

    def evaluate(self) -> dict[str, Any]:
        """The held-out metrics."""


class CoupledTask(Protocol):
    """Its loss compares the examples of a batch, so a micro-batch cannot have it alone."""

    def outputs(self, batch: Any, key: Key) -> tf.Tensor: ...

    def losses(self, outputs: tf.Tensor, batch: Any) -> tf.Tensor: ...


class TrainStep:
    def __init__(
        self,
        task: TrainingTask,
        devices: Devices,
        optimization: Optimization,
        training: Training,
        transform: GradientTransform = unchanged,
        dropout_by_sequence: bool = True,
        longest: int = 1,
    ) -> None:
        """`longest` is the tokens of the largest example, for which micro-batches were planned."""
        self._task, self._devices, self._seed = task, devices, training.random_seed
        self._batch_size, self._dropout_by_sequence = training.train_batch_size, dropout_by_sequence
        self._longest, parameters = longest, task.parameters()
        self._variables = {name: x.variable.value for name, x in parameters.items()}
        self.updaters = []
        for copy in devices.by_device(self._variables):
            own = {name: x._replace(variable=copy[name]) for name, x in parameters.items()}
            with tf.device(next(iter(copy.values())).device):
                self.updaters.append(Updater(own, optimization, devices.precision, transform))
        with tf.device(self.updaters[0].loss_scale.device):
            self.window = Window(task.metrics)
        self.split_into(training.gradient_accumulation_steps)

    def split_into(self, micro_batches: int) -> None:
        """Each replica works through its sequences in so many. The update is the same."""
        own = math.ceil(self._batch_size / self._devices.replicas)
        self.micro_batches = min(micro_batches, own)
        self.micro_batch_size = math.ceil(own / self.micro_batches)
        self.gradients = tf.function(self._gradients, jit_compile=True, autograph=False)
        self._second_pass = tf.function(
            self._gradients_from_outputs, jit_compile=True, autograph=False
        )
        self._outputs = tf.function(self._forward, jit_compile=True, autograph=False)
        # Fine-tuning has a few lengths. XLA compiles each, but one graph can serve them all.
        self.compiled = tf.function(self._step, autograph=False, reduce_retracing=True)

    def batch(self, step: int) -> Any:
        """This worker's sequences. Empty ones make up for a batch that does not divide evenly."""
        devices, own = self._devices, self.micro_batches * self.micro_batch_size
        first, wanted = devices.first_replica * own, devices.local_replicas * own
        count = max(0, min(wanted, self._batch_size - first))
        batch = self._task.batch(step, first if count else 0, max(count, 1))
        if count == wanted:
            return batch
        return batch._make(np.pad(x[:count], {0: (0, wanted - count)}) for x in batch)

    def __call__(self, batch: Any, learning_rate: float, step: int) -> None:
        """Its metrics go into `window`."""
        numbers = np.float32(learning_rate), np.int64(step), self.micro_batches_for(batch)
        self.compiled(self._devices.spread(batch), *numbers)

    def micro_batches_for(self, batch: Any) -> int:
        """Fewer where the examples are short, since each one adds a whole gradient to the sum."""
        most = self.micro_batches
        if not self._dropout_by_sequence:  # whose masks depend on the split
            return most
        needed = most * math.prod(batch[0].shape[1:]) / self._longest
        return next((n for n in range(math.ceil(needed), most) if most % n == 0), most)

    def compile(self) -> None:
        """Takes a step that changes nothing: under this loss scale, no gradient is finite."""
        with contextlib.ExitStack() as stack:
            for updater in self.updaters:
                stack.callback(updater.loss_scale.assign, updater.loss_scale.numpy())
                updater.loss_scale.assign(np.nan)
            with contextlib.suppress(tf.errors.ResourceExhaustedError):  # the trainer's to handle
                self(self.batch(0), 0.0, 0)
        self.window.close()

    def _step(self, batch: Any, learning_rate: tf.Tensor, step: tf.Tensor, count: int) -> None:
        scale = tf.identity(self.updaters[0].loss_scale)
        results = self._devices.strategy.run(self._on_replica, (batch, scale, step, count))
        by_device = self._devices.by_device(results)
        for updater, (gradients, sums, counts) in zip(self.updaters, by_device, strict=True):
            with tf.device(updater.loss_scale.device):
                norm = updater.apply(gradients, learning_rate)
                if updater is self.updaters[0]:
                    self.window.add(sums, counts, norm, scale)

    def _on_replica(self, batch: Any, scale: tf.Tensor, step: tf.Tensor, count: int) -> Any:
        """In `count` micro-batches."""
        replica = tf.distribute.get_replica_context()
        counts = replica.all_reduce("sum", self._task.counts(batch))
        first = tf.cast(replica.replica_id_in_sync_group, tf.int32) * count
        takes_two_passes = self._task.couples_examples and count * self._devices.replicas > 1
        if takes_two_passes:
            batch, own_loss = self._with_output_gradients(batch, step, first, count)
        split = self._split(batch, count)
        gradients = self._second_pass if takes_two_passes else self.gradients

        def of_micro_batch(index: Any) -> Any:
            micro_batch = batch._make(x[index] for x in split)
            number = tf.cast(first + index, tf.int64)
            return gradients(micro_batch, counts, scale, step, number)

        def accumulate(index: tf.Tensor, so_far: Any) -> Any:
            return index + 1, tf.nest.map_structure(tf.add, so_far, of_micro_batch(index))

        if count == 1:
            results = of_micro_batch(0)
        else:
            zeros = {name: tf.zeros(x.shape) for name, x in self._variables.items()}
            start = (zeros, {name: tf.zeros([]) for name in self._task.metrics})
            # TensorFlow keeps an int32 on the host, which so need not ask a GPU when to stop.
            _, results = tf.while_loop(
                lambda index, _: index < count,
                accumulate,
                (tf.constant(0, tf.int32), start),
                parallel_iterations=1,
            )
        if takes_two_passes:
            results = results[0], {"loss": own_loss}
        return *replica.all_reduce("sum", results), counts

    def _split(self, batch: Any, count: int) -> list[tf.Tensor]:
        leading = [count, self.micro_batches * self.micro_batch_size // count]
        return [tf.reshape(x, [*leading, *keras.ops.shape(x)[1:]]) for x in batch]

    def _with_output_gradients(
        self, batch: Any, step: tf.Tensor, first: tf.Tensor, count: int
    ) -> Any:
        """The batch with the loss's gradient for its targets (Gao et al. 2021), and its loss."""
        replica, split = tf.distribute.get_replica_context(), self._split(batch, count)
        size, found = split[0].shape[1], list[Any]()
        for index in range(count):
            with tf.control_dependencies(found[-1:]):  # one at a time, for the memory's sake
                number = tf.cast(first + index, tf.int64)
                found.append(self._outputs(batch._make(x[index] for x in split), step, number))
        outputs, whole = replica.all_gather((tf.concat(found, axis=0), batch), axis=0)
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses = cast(CoupledTask, self._task).losses(outputs, whole)
        own = tf.range(count * size) + first * size
        gradients = tf.gather(tape.gradient(losses, outputs), own)
        return batch._replace(targets=gradients), tf.reduce_sum(tf.gather(losses, own))

    def _key(self, batch: Any, step: tf.Tensor, number: tf.Tensor) -> Key:
        if not self._dropout_by_sequence:
            return tf.stack([number * 2**31 + self._seed, step])
        size = batch[0].shape[0]
        return sequence_keys(self._seed, step, number * size, size)

    def _forward(self, batch: Any, step: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        return cast(CoupledTask, self._task).outputs(batch, self._key(batch, step, number))

    def _gradients(
        self, batch: Any, counts: Tensors, scale: tf.Tensor, step: tf.Tensor, number: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        """Of micro-batch `number`. Each loss is a mean over the whole batch's `counts`."""
        key = self._key(batch, step, number)
        return self._differentiate(lambda: self._task.sums(batch, key, step), counts, scale)

    def _gradients_from_outputs(
        self, batch: Any, counts: Tensors, scale: tf.Tensor, step: tf.Tensor, number: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        """The same, where the targets are the loss's gradient for the outputs."""

        def sums() -> Tensors:
            return {"loss": tf.reduce_sum(self._forward(batch, step, number) * batch.targets)}

        return self._differentiate(sums, counts, scale)

    def _differentiate(
        self, find_sums: Callable[[], Tensors], counts: Tensors, scale: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        with tf.GradientTape() as tape:
            sums = find_sums()
            loss = scale * sum(
                weight * sums[name] / tf.maximum(counts[name], 1e-9)
                for name, weight in self._task.loss_weights.items()
            )
        gradients = tape.gradient(loss, self._variables, unconnected_gradients="zero")
        return {name: tf.convert_to_tensor(x) for name, x in gradients.items()}, sums

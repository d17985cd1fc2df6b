"""The compiled training step: forward, losses, tape, reduce, apply, gather."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import padded
from bertpre.models.architecture import LONGEST_WHOLE, Architecture
from bertpre.models.tensorflow_ops import Key, Network, Parameter, sequence_keys
from bertpre.run.checkpoints import State
from bertpre.train.devices import Devices
from bertpre.train.optimizers import GradientTransform, Tensors
from bertpre.train.shards import Shards

_COUNTERS = 6


class Objective(abc.ABC):
    """What is trained. A batch is a named tuple of [batch, ...] arrays; zeros count for nothing."""

    network: Network
    steps_in_epoch: float
    metrics: Sequence[str]  # the keys of `sums`
    loss_weights: Mapping[str, float]  # which of them make the training loss
    score_name: str  # the held-out metric that tells which checkpoint is best
    higher_is_better = False
    has_heldout = True  # otherwise `evaluate` reads training data
    next_evaluation_share = 1.0  # of the usual evaluation's work
    is_finished = False  # the next evaluation is the run's last
    couples_examples = False  # its loss compares examples, so a micro-batch cannot have it alone
    transform: GradientTransform | None = None
    teacher: tuple[Network, Architecture] | None = None  # a second model that `sums` runs

    def parameters(self) -> dict[str, Parameter]:
        """Those to train."""
        return self.network.parameters()

    @abc.abstractmethod
    def batch(self, step: int, first: int, count: int) -> Any:
        """Sequences `first` to `first + count` of the step's whole batch."""

    @abc.abstractmethod
    def sums(self, batch: Any, key: Key, step: tf.Tensor) -> Tensors:
        """Of the losses, and of any other metric to log."""

    @abc.abstractmethod
    def counts(self, batch: Any) -> Tensors:
        """What each of `sums` is a sum over, under the same name."""

    @abc.abstractmethod
    def evaluate(self) -> dict[str, Any]:
        """The held-out metrics."""

    def after_step(self, state: State) -> None:  # noqa: B027
        """Adds to the state what the next checkpoint should keep for it."""

    def warm_up(self) -> None:  # noqa: B027
        """Traces and compiles what `evaluate` runs, while the step compiles."""

    def with_least_padding(self, function: Callable[[Any], Any], micro_batch: Any) -> Any:
        """Calls the compiled function, perhaps on a trimmed copy of the micro-batch."""
        return function(micro_batch)

    def outputs(self, batch: Any, key: Key) -> tf.Tensor:
        """With `couples_examples`: what `losses` takes, for each example."""
        raise NotImplementedError

    def losses(self, outputs: tf.Tensor, batch: Any) -> tf.Tensor:
        raise NotImplementedError


class TrainStep:
    def __init__(self, objective: Objective, devices: Devices, resolved: Resolved[Any]) -> None:
        config, parameters = resolved.config, objective.parameters()
        self._objective, self._devices = objective, devices
        self._seed, self._batch_size = config.training.random_seed, config.training.train_batch_size
        self._longest = resolved.step.length  # for which the micro-batches were planned
        self._variables = {name: x.variable for name, x in parameters.items()}
        self.shards = Shards(parameters, config.optimization, devices, objective.transform)
        self.updaters = self.shards.updaters
        with tf.device(self.updaters[0].loss_scale.device):
            self.totals = RunningTotals(objective.metrics)
        self.split_into(resolved.micro_batches)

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
        self._on_each = tf.function(
            lambda *x: self._devices.strategy.run(self._alone, (self.gradients, *x)),
            autograph=False,
        )
        # Fine-tuning has a few lengths. XLA compiles each, but one graph can serve them all,
        # unless attention is fused or in blocks, which need the length while they are traced.
        needs_length = self._objective.network.fuses_attention or self._longest > LONGEST_WHOLE
        self.compiled = tf.function(self._step, autograph=False, reduce_retracing=not needs_length)

    def batch(self, step: int) -> Any:
        """This worker's sequences. Empty ones make up for a batch that does not divide evenly."""
        devices, own = self._devices, self.micro_batches * self.micro_batch_size
        first, wanted = devices.first_replica * own, devices.local_replicas * own
        count = max(0, min(wanted, self._batch_size - first))
        batch = self._objective.batch(step, first if count else 0, max(count, 1))
        if count == wanted:
            return batch
        return batch._make(padded(x[:count], wanted) for x in batch)

    def __call__(self, batch: Any, learning_rate: float, step: int) -> None:
        """Its metrics go into `totals`."""
        numbers = np.float32(learning_rate), np.int64(step), self.micro_batches_for(batch)
        self.compiled(self._devices.spread(batch), *numbers)

    def micro_batches_for(self, batch: Any) -> int:
        """Fewer where the examples are short, since each one adds a whole gradient to the sum."""
        most = self.micro_batches
        needed = most * math.prod(batch[0].shape[1:]) / self._longest
        return next((n for n in range(math.ceil(needed), most) if most % n == 0), most)

    def compile(self) -> None:
        """Takes a step that changes nothing: under this loss scale, no gradient is finite."""
        with contextlib.ExitStack() as stack:
            for updater in self.updaters:
                stack.callback(updater.loss_scale.assign, updater.loss_scale.numpy())
                updater.loss_scale.assign(np.nan)
            with contextlib.suppress(tf.errors.ResourceExhaustedError):  # the trainer's to handle
                if self._devices.replicas == 1 and self.updaters[0].on_host:
                    # XLA then compiles the update on one core, and the gradient on another.
                    stack.enter_context(ThreadPoolExecutor(1)).submit(self._traced_update())
                self(self.batch(0), 0.0, 0)
        self.totals.close()

    def _traced_update(self) -> Callable[[], Any]:
        """The update on zeros. It is inside a function, as in the step, so that both share code."""
        updater = self.updaters[0]

        @tf.function(autograph=False)
        def update(gradients: Tensors, learning_rate: tf.Tensor) -> tf.Tensor:
            with tf.device(updater.loss_scale.device):
                return updater.apply(gradients, learning_rate)

        inputs = {name: tf.zeros(x.shape) for name, x in self._variables.items()}, tf.zeros([])
        return functools.partial(update.get_concrete_function(*inputs), *inputs)

    def gradients_on_each(self, micro_batch: Any, scale: float) -> list[tuple[Tensors, tf.Tensor]]:
        """Each local replica's gradients and loss on one micro-batch, as a whole first batch.

        No replica waits for another, so a failure on one worker leaves the others able to go on.
        """
        return self._devices.by_device(self._on_each(micro_batch, np.float32(scale)))

    def gradients_uncompiled(self, micro_batch: Any) -> tuple[Tensors, tf.Tensor]:
        """The same, once."""
        tensors = micro_batch._make(map(tf.constant, micro_batch))
        return self._alone(self._gradients, tensors, tf.constant(1.0))

    def _alone(self, gradients: Any, batch: Any, scale: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        counts, first = self._counts(batch), tf.constant(0, tf.int64)
        found, sums = gradients(batch, counts, scale, first, first)
        return found, self._loss(sums, counts)

    def _counts(self, batch: Any) -> Tensors:
        tokens = tf.reduce_sum(tf.cast(batch.sequence_ids > 0, tf.float32))
        return self._objective.counts(batch) | {"tokens": tokens}

    def _step(self, batch: Any, learning_rate: tf.Tensor, step: tf.Tensor, count: int) -> None:
        scale = tf.identity(self.updaters[0].loss_scale)
        results = self._devices.strategy.run(self._on_replica, (batch, scale, step, count))
        by_device = self._devices.by_device(results)
        for updater, (gradients, sums, counts) in zip(self.updaters, by_device, strict=True):
            with tf.device(updater.loss_scale.device):
                norm = updater.apply(gradients, learning_rate)
                if updater is self.updaters[0]:
                    self.totals.add(sums, counts, norm, scale)
        self.shards.gather_weights()

    def _on_replica(self, batch: Any, scale: tf.Tensor, step: tf.Tensor, count: int) -> Any:
        """In `count` micro-batches."""
        replica = tf.distribute.get_replica_context()
        counts = replica.all_reduce("sum", self._counts(batch))
        first = tf.cast(replica.replica_id_in_sync_group, tf.int32) * count
        takes_two_passes = self._objective.couples_examples and count * self._devices.replicas > 1
        if takes_two_passes:
            batch, own_loss = self._with_output_gradients(batch, step, first, count)
        split = self._split(batch, count)
        gradients = self._second_pass if takes_two_passes else self.gradients

        def of_micro_batch(index: Any) -> Any:
            number = tf.cast(first + index, tf.int64)
            return self._objective.with_least_padding(
                lambda x: gradients(x, counts, scale, step, number),
                batch._make(x[index] for x in split),
            )

        def accumulate(index: tf.Tensor, so_far: Any) -> Any:
            return index + 1, tf.nest.map_structure(tf.add, so_far, of_micro_batch(index))

        if count == 1:
            results = of_micro_batch(0)
        else:
            zeros = {name: tf.zeros(x.shape) for name, x in self._variables.items()}
            start = (zeros, {name: tf.zeros([]) for name in self._objective.metrics})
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
                forward = functools.partial(self._outputs, step=step, number=number)
                micro_batch = batch._make(x[index] for x in split)
                found.append(self._objective.with_least_padding(forward, micro_batch))
        outputs, whole = replica.all_gather((tf.concat(found, axis=0), batch), axis=0)
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses = self._objective.losses(outputs, whole)
        own = tf.range(count * size) + first * size
        gradients = tf.gather(tape.gradient(losses, outputs), own)
        return batch._replace(targets=gradients), tf.reduce_sum(tf.gather(losses, own))

    def _key(self, batch: Any, step: tf.Tensor, number: tf.Tensor) -> Key:
        size = batch[0].shape[0]
        return sequence_keys(self._seed, step, number * size, size)

    def _forward(self, batch: Any, step: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        return self._objective.outputs(batch, self._key(batch, step, number))

    def _gradients(
        self, batch: Any, counts: Tensors, scale: tf.Tensor, step: tf.Tensor, number: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        """Of micro-batch `number`. Each loss is a mean over the whole batch's `counts`."""
        key = self._key(batch, step, number)
        return self._differentiate(lambda: self._objective.sums(batch, key, step), counts, scale)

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
            loss = scale * self._loss(sums, counts)
        gradients = tape.gradient(loss, self._variables, unconnected_gradients="zero")
        return {name: tf.convert_to_tensor(x) for name, x in gradients.items()}, sums

    def _loss(self, sums: Tensors, counts: Tensors) -> tf.Tensor:
        return sum(
            weight * sums[name] / tf.maximum(counts[name], 1e-9)
            for name, weight in self._objective.loss_weights.items()
        )


class Totals(NamedTuple):
    means: dict[str, float | None]  # of the task's metrics, over the steps that were applied
    gradient_norm: float | None
    tokens: int
    skipped: int  # steps whose gradient was not finite
    skipped_in_a_row: int  # up to the last step
    most_skipped_in_a_row: int


class RunningTotals:
    """Adds up the steps since the last record on the device, so that none is waited for."""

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

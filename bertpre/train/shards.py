"""The sharded update (ZeRO-1): each replica updates its share of the weights, and all gather them.

The gather gives every replica the same bits, so replicas cannot drift apart.
"""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import OptimizerConfig
from bertpre.models.architecture import Weights
from bertpre.models.tensorflow_ops import Parameter
from bertpre.train.devices import Devices
from bertpre.train.optimizers import OPTIMIZERS, GradientTransform, Updater


def deal(parameters: Mapping[str, Parameter], replicas: int, by_role: bool) -> list[list[str]]:
    """Each replica's weights: the largest goes first, to the replica that has least so far.

    A weight stays whole, since Muon and LAMB need all of it. With `by_role`, so does each role.
    """
    sizes = {name: math.prod(x.variable.shape) for name, x in parameters.items()}
    lots: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        lots.setdefault(parameter.role if by_role else name, []).append(name)
    shares: list[list[str]] = [[] for _ in range(replicas)]
    for lot in sorted(lots.values(), key=lambda names: -sum(sizes[x] for x in names)):
        min(shares, key=lambda names: sum(sizes[x] for x in names)).extend(lot)
    return shares


class Shards:
    """An `Updater` for each of this worker's replicas, and what passes between all of them."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        config: OptimizerConfig,
        devices: Devices,
        transform: GradientTransform | None = None,
    ) -> None:
        self._devices = devices
        # A user's optimizer may compare the weights that it is given, so it gets all of a role.
        is_users = config.optimizer.lower() not in OPTIMIZERS
        self._shares = deal(parameters, devices.replicas, by_role=is_users)
        self._sizes = {name: math.prod(x.variable.shape) for name, x in parameters.items()}
        self.updaters: list[Updater] = []
        copies = devices.by_device({name: x.variable for name, x in parameters.items()})
        for copy, share in zip(copies, self._shares[devices.first_replica :], strict=False):
            for variable in copy.values():  # Keras's Adafactor refuses "Variable/replica_1"
                variable._handle_name = variable.name.replace("/", "_")
            own = {name: x._replace(variable=copy[name]) for name, x in parameters.items()}
            with tf.device(next(iter(copy.values())).device):
                self.updaters.append(Updater(own, config, devices.precision, transform, share))

        # An all-gather needs shares of one size, but a token table can be many times the others.
        # What is past the median size goes in an all-reduce beside zeros, which costs twice as
        # much for each number. No other size sends less.
        totals = [sum(self._sizes[name] for name in share) for share in self._shares]
        self._width = max(1, statistics.median_low(totals))
        self._excesses = [max(0, total - self._width) for total in totals]
        self._packed = tf.function(self._pack, jit_compile=True, autograph=False)
        self._unpacked = tf.function(self._unpack, jit_compile=True, autograph=False)

    def gather_weights(self) -> None:
        """After the updates, within the step's graph."""
        devices = self._devices
        if devices.replicas == 1:
            return

        def exchange(index: int) -> None:
            replica = tf.distribute.get_replica_context()
            head, excess = self._packed(index)
            heads = replica.all_gather(head, axis=0)
            self._unpacked(index, heads, replica.all_reduce("sum", excess))

        indexes = devices.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group - devices.first_replica
        )
        devices.strategy.run(exchange, (indexes,))

    def _pack(self, index: int) -> tuple[tf.Tensor, tf.Tensor]:
        """A local replica's share, end to end: [width], and the rest among [1 + all excesses]."""
        number, variables = self._devices.first_replica + index, self.updaters[index].variables
        parts = [tf.reshape(variables[name], [-1]) for name in self._shares[number]]
        flat = tf.concat([*parts, tf.zeros([self._width])], axis=0)
        excess = flat[self._width : self._width + self._excesses[number]]
        around = [sum(self._excesses[:number]), sum(self._excesses[number + 1 :]) + 1]
        return flat[: self._width], tf.pad(excess, [around])  # a collective cannot be empty

    def _unpack(self, index: int, heads: tf.Tensor, excesses: tf.Tensor) -> None:
        variables = self.updaters[index].variables
        heads = tf.reshape(heads, [len(self._shares), self._width])
        rests = tf.split(excesses, [*self._excesses, 1])
        for number, share in enumerate(self._shares):
            flat, start = tf.concat([heads[number], rests[number]], axis=0), 0
            for name in share:
                variable, end = variables[name], start + self._sizes[name]
                variable.assign(tf.reshape(flat[start:end], variable.shape))
                start = end

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the optimizer state that this worker holds."""
        return {k: v for updater in self.updaters for k, v in updater.state_shapes().items()}

    def set_state(self, state: Weights) -> None:
        for updater in self.updaters:
            updater.set_state(state)

    def get_state(self) -> Weights:
        """On the chief, the whole optimizer state, as one device has it. Every worker calls it."""
        devices, state = self._devices, dict[str, Any]()
        for updater in self.updaters:
            state = updater.get_state() | state
        if devices.workers == 1:
            return state

        # The first worker that holds an array gives it. Only holders know its shape.
        variables, worker = self.updaters[0].slots(), devices.worker
        holds = np.zeros((len(variables), devices.workers))
        holds[:, worker] = [name in state for name in variables]
        gives = devices.add_up_array(holds).argmax(axis=1) == worker
        sizes = [
            state[name].shape[axis] if is_giver else 0
            for (name, variable), is_giver in zip(variables.items(), gives, strict=True)
            for axis in range(len(variable.shape))
        ]
        axes = iter(devices.add_up([*sizes, 0]))
        for (name, variable), is_giver in zip(variables.items(), gives, strict=True):
            shape, dtype = [int(next(axes)) for _ in variable.shape], variable.dtype.as_numpy_dtype
            own = state[name] if is_giver else np.zeros(shape, dtype)
            # TensorFlow has no all-reduce for an int32 on a GPU.
            whole = devices.add_up_array(own.ravel().astype(np.result_type(dtype, np.float32)))
            if devices.is_chief:
                state[name] = whole.astype(dtype, copy=False).reshape(shape)
        return state

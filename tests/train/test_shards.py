"""The sharded update is that of one device. test_processes.py has it on two workers."""

import dataclasses
import math
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from bertpre.models.architecture import Weight
from bertpre.models.tensorflow_ops import Network, Parameter
from bertpre.train.optimizers import Updater, training_first
from bertpre.train.shards import Shards, deal
from tests.helpers import assert_same_weights, resolved
from tests.train.line import cpus

SHAPES = {"table": Weight((13, 4), "embeddings"), "head": Weight((2, 4), "heads")}
SHAPES |= {f"matrix{i}": Weight((6, 4), "matrices") for i in range(4)}
SHAPES |= {"bias": Weight((4,), "vectors")}


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(x.shape, np.float32) for name, x in SHAPES.items()}


def optimization(name):
    config = resolved(optimizer="adamw").config.optimization
    return dataclasses.replace(config, optimizer=name, optimizer_args={})


class Coupled(keras.optimizers.Optimizer):
    """It has a number for each weight, and a step that depends on all the weights it is given."""

    def build(self, variables):
        super().build(variables)
        self.norms = [self.add_variable(()) for _ in variables]

    def _backend_update_step(self, gradients, variables, learning_rate):
        for norm, gradient, variable in zip(self.norms, gradients, variables, strict=True):
            norm.assign_add(tf.norm(gradient))
            variable.assign_sub(learning_rate * norm * gradient / tf.linalg.global_norm(gradients))


def floats(state):
    return sum(x.size for x in state.values() if x.ndim)


@pytest.mark.parametrize("name", ["muon", "nadam", "adafactor", f"{__name__}:Coupled"])
def test_two_shards_give_one_devices_weights_and_its_whole_state(name):
    devices, config, transform = cpus(2), optimization(name), training_first(["table"], 1)
    alone = Network.of(SHAPES, drawn(0))
    updater = Updater(alone.parameters(), config, "float32", transform)
    with devices.strategy.scope():
        network = Network.of(SHAPES, drawn(0))
    shards = Shards(network.parameters(), config, devices, transform)
    gather = tf.function(shards.gather_weights, autograph=False)
    for seed in (1, 2, 3):
        gradients = Network.of(SHAPES, drawn(seed)).variables
        for each in (updater, *shards.updaters):
            each.apply({k: x.value() for k, x in gradients.items()}, tf.constant(0.1))
        gather()

    first, second = shards.updaters
    assert_same_weights(first.variables, second.variables)
    assert_same_weights(first.variables, updater.variables, 1e-6)
    assert_same_weights(shards.get_state(), updater.get_state(), 1e-6)
    whole = floats(updater.get_state())
    held = [floats({k: x.numpy() for k, x in each.slots().items()}) for each in shards.updaters]
    assert sum(held) == whole
    assert max(held) <= 0.65 * whole  # beside Muon, the table has two moments and a matrix one


@pytest.mark.parametrize("replicas", [2, 4, 8, 64])
def test_no_device_has_much_more_of_base_than_its_share_or_the_token_table(replicas):
    shapes = resolved(preset="base").model.encoder_shapes()
    parameters = {name: Parameter(x, x.role) for name, x in shapes.items()}
    shares = deal(parameters, replicas, by_role=False)
    assert sorted(name for share in shares for name in share) == sorted(shapes)
    sizes = [sum(math.prod(shapes[name].shape) for name in share) for share in shares]
    assert max(sizes) <= max(32_000 * 768, 1.02 * sum(sizes) / replicas)


@pytest.mark.parametrize("replicas", [4, 9])
def test_unequal_and_empty_shares_are_gathered_from_their_owners(replicas):
    """NumPy stands in for the collectives, since the tests have only two devices."""
    copies = [Network.of(SHAPES, drawn(seed)) for seed in range(replicas)]
    devices = SimpleNamespace(replicas=replicas, first_replica=0, precision="float32")
    devices.by_device = lambda _: [copy.variables for copy in copies]
    shards = Shards(copies[0].parameters(), optimization("sgd"), devices)
    heads, excesses = zip(*map(shards._pack, range(replicas)), strict=True)
    shards._unpack(1, np.concatenate(heads), np.sum(excesses, axis=0))
    shares = deal(copies[0].parameters(), replicas, by_role=False)
    expected = {name: drawn(seed)[name] for seed, share in enumerate(shares) for name in share}
    assert_same_weights(copies[1].get_weights(), expected)

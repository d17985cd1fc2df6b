import dataclasses
import re

import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import kernels

from bertpre.config import DeviceConfig
from bertpre.dataset.batches import Batches
from bertpre.train.devices import Devices, mirrored
from bertpre.train.step import TrainStep
from tests.helpers import assert_same_weights, examples, random_text, resolved

pytestmark = pytest.mark.compiled


@pytest.fixture(scope="module")
def make_step(tokenizer):
    text = random_text(tokenizer, 100, (1, 4), (2, 12))
    batches = Batches(text, tokenizer, examples(24, pack=False), 1)
    frequencies = np.zeros(len(tokenizer), np.float32)

    def make(
        replicas=1,
        accumulations=1,
        precision="float32",
        optimizer="sgd",
        dropout=0.0,
        rows=8,
        longest=24,
    ):
        strategy = mirrored(("CPU:0", "CPU:1")) if replicas == 2 else None
        devices = Devices(DeviceConfig(precision=precision), strategy)
        shape = BertConfig(len(tokenizer), 16, 1, 2, 16, 24, hidden_dropout_prob=dropout)
        shape = dataclasses.replace(shape, attention_probs_dropout_prob=dropout)
        with devices.strategy.scope():
            model = PretrainingModel(shape, devices.policy)
        layers.set_weights(
            model, initialization.classic_weights(layers.weight_shapes(model), 0.1, 1)
        )
        settings = {"train_batch_size": rows, "gradient_accumulation_steps": accumulations}
        settings |= {"embedding_lr_multiplier": 1, "head_lr_multiplier": 1, "max_eval_sequences": 8}
        config = resolved(optimizer=optimizer, **settings)
        task = PretrainingTask(model, batches, batches, frequencies, config.training)
        step = TrainStep(task, devices, config.optimization, config.training, longest=longest)
        return step, model

    return make


def take(step, batch, learning_rate, index):
    step(batch, learning_rate, index)
    return step.window.close()


def three_steps(step):
    return [take(step, step.batch(index), 0.5, index).means["mlm_loss"] for index in range(3)]


@pytest.fixture(scope="module")
def plain(make_step):
    step, model = make_step()
    return step, three_steps(step), layers.get_weights(model)


def test_the_step_is_traced_once(plain):
    step = plain[0]
    assert step.compiled.experimental_get_tracing_count() == 1
    assert step.gradients.experimental_get_tracing_count() == 1


@pytest.fixture(scope="module")
def with_dropout(make_step):
    step, model = make_step(dropout=0.3)
    return step, three_steps(step), layers.get_weights(model)


@pytest.mark.parametrize(
    ("replicas", "accumulations", "longest", "used"), [(2, 1, 24, 1), (1, 8, 100, 2), (2, 3, 24, 3)]
)
def test_replicas_and_micro_batches_give_the_same_update_even_with_dropout(
    make_step, plain, with_dropout, replicas, accumulations, longest, used
):
    """Examples of 24 tokens need fewer of the micro-batches that were planned for longer ones."""
    whole, losses, weights = with_dropout
    assert losses != pytest.approx(plain[1], abs=1e-3)
    step, model = make_step(replicas, accumulations, dropout=0.3, longest=longest)
    assert step.micro_batches_for(step.batch(0)) == used
    targets = [whole.batch(index).mlm_weights for index in range(3)]
    assert any(x[:4].sum() != x[4:].sum() for x in targets)
    assert three_steps(step) == pytest.approx(losses, abs=1e-5)
    assert_same_weights(layers.get_weights(model), weights, 1e-5)
    nodes = operations(
        step.compiled, step._devices.spread(step.batch(0)), np.float32(0), np.int64(0), used
    )
    loops = [node for node in nodes if node.op in ("While", "StatelessWhile")]
    assert len(loops) == (replicas if accumulations > 1 else 0)
    # The index that ends the loop must be an int32, or the host waits for the GPU to give it.
    assert {x.attr["T"].type for x in nodes if x.op == "Less"} <= {tf.int32.as_datatype_enum}


@pytest.mark.parametrize("on_host", [True, False])
def test_an_infinite_gradient_on_one_replica_changes_nothing_on_any(make_step, on_host):
    step, model = make_step(replicas=2, optimizer="muon" if on_host else "sgd")
    for updater in step.updaters:
        assert updater.on_host
        updater.on_host = on_host  # False is as on a GPU
    step(step.batch(0), 0.01, 0)
    weights, state = layers.get_weights(model), step.updaters[1].get_state()
    batch = step.batch(1)
    batch.mlm_weights[-1, 0] = np.inf
    totals = take(step, batch, 0.01, 1)
    assert (totals.skipped, totals.skipped_in_a_row) == (1, 1)
    assert_same_weights(layers.get_weights(model), weights)
    assert_same_weights(step.updaters[1].get_state(), state)
    totals = take(step, step.batch(2), 0.01, 2)
    assert (totals.skipped, totals.skipped_in_a_row) == (0, 0)
    assert any((x != weights[name]).any() for name, x in layers.get_weights(model).items())
    for variable in model.weights:
        np.testing.assert_array_equal(*variable.value.values)


def test_each_replica_and_step_draws_its_own_dropout(make_step):
    step, _ = make_step(replicas=2, dropout=0.3, rows=2)
    row = step.batch(0)._make(field[:1] for field in step.batch(0))

    def loss(first, second, index=0):
        halves = (np.concatenate([x * first, x * second]) for x in row)
        return take(step, row._make(halves), 0.0, index).means["mlm_loss"]

    assert loss(1, 0) == loss(1, 0)
    assert len({loss(1, 0), loss(0, 1), loss(1, 0, index=1)}) == 3


def operations(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def has_kernel(node, device):
    def accepts(kernel):
        types = ((node.attr[x.name], x.allowed_values.list.type) for x in kernel.constraint)
        return all(not attr.type or attr.type in allowed for attr, allowed in types)

    found = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(x.device_type in (device, "DEFAULT") and accepts(x) for x in found)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("float32", "f32"), ("bfloat16", "bf16"), ("float16", "f16")]
)
def test_each_precision_has_gpu_kernels_its_own_products_and_the_same_loss(
    make_step, plain, precision, dtype
):
    step, model = make_step(precision=precision, dropout=1e-9)
    assert three_steps(step) == pytest.approx(plain[1], abs=0.02)
    assert {variable.dtype for variable in model.weights} == {"float32"}
    assert_same_weights(layers.get_weights(model), plain[2], 0.03)

    batch = step.batch(0)
    arguments = (batch, step._task.counts(batch), tf.constant(1.0), *tf.constant([1, 2], tf.int64))
    text = step.gradients.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    assert set(re.findall(r"stablehlo\.dot.*x(\w+)>\) ->", text)) == {dtype}
    softmaxes = re.findall(r"stablehlo\.exponential .*x(?:24|\d{3})x(b?f\d+)>", text)
    assert len(softmaxes) >= 2  # over the keys, and over the vocabulary
    assert {*softmaxes, *re.findall(r"stablehlo\.rsqrt .*?(b?f\d+)>", text)} == {"f32"}

    muon = make_step(precision=precision, optimizer="muon")[0].updaters[0]
    muon.on_host = False
    zeros = {name: tf.zeros(x.shape) for name, x in muon.variables.items()}
    compiled = operations(step.gradients, *arguments) + operations(
        muon.apply, zeros, tf.constant(0.1)
    )
    assert not {"If", "StatelessIf"} & {node.op for node in compiled}  # the host would wait
    whole = step.compiled.get_concrete_function(
        batch, np.float32(0), np.int64(0), 1
    ).graph.as_graph_def()
    for nodes, device in [(compiled, "XLA_GPU_JIT"), (whole.node, "GPU")]:
        assert {x.op for x in nodes if not has_kernel(x, device)} <= {"Placeholder"}

import functools
import re
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from bertpre.dataset.batches import Batches
from bertpre.models.bert_init import classic_weights
from bertpre.pretraining.objective import PretrainingObjective
from bertpre.train.optimizers import Updater
from bertpre.train.step import TrainStep
from tests.helpers import assert_same_weights, examples, random_text, resolved
from tests.train.line import Line, by_hand, cpus, line_settings

pytestmark = pytest.mark.compiled

SETTINGS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SETTINGS |= {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
SETTINGS |= {"max_seq_length": 24, "train_batch_size": 8, "max_eval_sequences": 8}
SETTINGS |= {"optimizer": "sgd", "embedding_lr_multiplier": 1, "head_lr_multiplier": 1}


class Trained(NamedTuple):
    step: TrainStep
    objective: PretrainingObjective
    losses: list[float]
    weights: dict[str, np.ndarray]


def take(step, batch, learning_rate, index):
    step(batch, learning_rate, index)
    return step.totals.close()


def gradient_arguments(objective, batch, index=0):
    """Of the types that the step gives, so that nothing is traced again."""
    counts = objective.counts(batch) | {"tokens": tf.constant(1.0)}
    numbers = tf.constant(1.0), *tf.constant([index, 0], tf.int64)
    return batch._make(map(tf.constant, batch)), counts, *numbers


@pytest.fixture(scope="module")
def train(tokenizer):
    """Takes three steps of pretraining, with dropout."""
    text = random_text(tokenizer, 100, (1, 4), (2, 12))
    batches = Batches(text, tokenizer, examples(24, pack=False), 1)
    frequencies = np.zeros(len(tokenizer), np.float32)

    def three_steps(replicas=1, micro_batches=1, precision="float32"):
        devices = cpus(replicas, precision)
        plan = resolved(
            vocab_size=len(tokenizer), gradient_accumulation_steps=micro_batches, **SETTINGS
        )
        objective = PretrainingObjective(plan, devices, batches, batches, frequencies)
        objective.network.set_weights(classic_weights(objective.network.shapes, 0.1, 1))
        step = TrainStep(objective, devices, plan)
        losses = [take(step, step.batch(i), 0.5, i).means["mlm_loss"] for i in range(3)]
        return Trained(step, objective, losses, objective.network.get_weights())

    return three_steps


@pytest.fixture(scope="module")
def plain(train):
    return train()


def test_the_step_is_traced_once(plain):
    assert plain.step.compiled.experimental_get_tracing_count() == 1
    assert plain.step.gradients.experimental_get_tracing_count() == 1


def test_replicas_and_micro_batches_give_the_same_update_even_with_dropout(train, plain):
    targets = [plain.step.batch(index).mlm_weights for index in range(3)]
    assert any(x[:6].sum() != 3 * x[6:].sum() for x in targets)  # a mean of means would differ
    _, _, losses, weights = train(replicas=2, micro_batches=3)
    assert losses == pytest.approx(plain.losses, abs=1e-5)
    assert_same_weights(weights, plain.weights, 1e-5)


def test_each_sequence_and_step_draws_its_own_dropout(plain):
    row = plain.step.batch(0)

    def loss(place, index=0):
        """Of one sequence at this place, in a batch that is otherwise empty."""
        batch = row._make(np.pad(x[:1], [(place, 7 - place), (0, 0)]) for x in row)
        _, sums = plain.step.gradients(*gradient_arguments(plain.objective, batch, index))
        return float(sums["mlm_loss"])

    assert loss(0) == loss(0)
    assert len({loss(0), loss(4), loss(0, index=1)}) == 3


@pytest.mark.parametrize(
    ("replicas", "planned", "longest", "used"), [(2, 1, 8, 1), (1, 8, 33, 2), (2, 3, 8, 3)]
)
def test_micro_batches_run_in_a_loop_and_short_examples_take_fewer(
    replicas, planned, longest, used
):
    devices = cpus(replicas)
    plan = line_settings(gradient_accumulation_steps=planned, max_seq_length=longest)
    objective = Line(devices)
    step = TrainStep(objective, devices, plan)
    assert step.micro_batches_for(step.batch(0)) == used
    for index in range(3):
        assert take(step, step.batch(index), 0.02, index).tokens == 8 * 8
    assert_same_weights(objective.network.get_weights(), by_hand(range(3)), 1e-6)

    arguments = devices.spread(step.batch(0)), np.float32(0), np.int64(0), used
    nodes = operations(step.compiled, *arguments)
    loops = [node for node in nodes if node.op in ("While", "StatelessWhile")]
    assert len(loops) == (replicas if used > 1 else 0)
    # The index that ends the loop must be an int32, or the host waits for the GPU to give it.
    assert {x.attr["T"].type for x in nodes if x.op == "Less"} <= {tf.int32.as_datatype_enum}


@pytest.mark.parametrize("on_host", [True, False])
def test_an_infinite_gradient_on_one_replica_changes_nothing_on_any(on_host):
    devices = cpus(2)
    objective = Line(devices, bad_steps=[1])
    step = TrainStep(objective, devices, line_settings())
    for updater in step.updaters:
        assert updater.on_host
        updater.on_host = on_host  # False is as on a GPU
    step(step.batch(0), 0.02, 0)
    weights, state = objective.network.get_weights(), step.updaters[1].get_state()
    totals = take(step, step.batch(1), 0.02, 1)
    assert (totals.skipped, totals.skipped_in_a_row) == (1, 1)
    assert_same_weights(objective.network.get_weights(), weights)
    assert_same_weights(step.updaters[1].get_state(), state)
    totals = take(step, step.batch(2), 0.02, 2)
    assert (totals.skipped, totals.skipped_in_a_row) == (0, 0)
    for updater in step.updaters:
        assert_same_weights(updater.variables, by_hand([0, 2]), 1e-6)


def operations(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


kernels_of = functools.cache(kernels.get_registered_kernels_for_op)


def has_kernel(node, device):
    def accepts(kernel):
        types = ((node.attr[x.name], x.allowed_values.list.type) for x in kernel.constraint)
        return all(not attr.type or attr.type in allowed for attr, allowed in types)

    found = kernels_of(node.op).kernel
    return any(x.device_type in (device, "DEFAULT") and accepts(x) for x in found)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("float32", "f32"), ("bfloat16", "bf16"), ("float16", "f16")]
)
def test_each_precision_has_gpu_kernels_its_own_products_and_the_same_loss(
    train, plain, precision, dtype
):
    step, objective, losses, weights = (
        plain if precision == "float32" else train(precision=precision)
    )
    assert losses == pytest.approx(plain.losses, abs=0.02)
    assert {variable.dtype for variable in objective.network.variables.values()} == {tf.float32}
    assert_same_weights(weights, plain.weights, 0.03)

    batch = step.batch(0)
    arguments = gradient_arguments(objective, batch)
    text = step.gradients.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    assert set(re.findall(r"stablehlo\.dot.*x(\w+)>\) ->", text)) == {dtype}
    softmaxes = re.findall(r"stablehlo\.exponential .*x(?:24|\d{3})x(b?f\d+)>", text)
    assert len(softmaxes) >= 2  # over the keys, and over the vocabulary
    assert {*softmaxes, *re.findall(r"stablehlo\.rsqrt .*?(b?f\d+)>", text)} == {"f32"}

    by_role = {parameter.role: parameter for parameter in objective.parameters().values()}
    muon = Updater(by_role, resolved(optimizer="muon").config.optimization, precision)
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

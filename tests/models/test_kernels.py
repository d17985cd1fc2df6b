import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax, softmax

from bertpre.dataset.batches import PretrainingBatch
from bertpre.models import kernels
from bertpre.models.bert import OUTPUT_BIAS, Bert
from bertpre.models.bert_init import classic_weights
from bertpre.models.heads import pretraining_counts, pretraining_sums
from bertpre.models.tensorflow_ops import Network, TensorFlowOps

pytestmark = pytest.mark.compiled

ROWS, LENGTH, PREDICTIONS, VOCABULARY = 256, 128, 38, 1001
FREQUENCIES = 1 / np.arange(1, VOCABULARY + 1) / np.sum(1 / np.arange(1, VOCABULARY + 1))


def zipf_batch():
    """The commonest token is the target over a thousand times, as "the" is in real text."""
    rng = np.random.default_rng(0)
    ids = rng.choice(VOCABULARY, (ROWS, LENGTH), p=FREQUENCIES).astype(np.int32)
    places = np.tile(np.arange(LENGTH, dtype=np.int32), (ROWS, 1))
    masked = rng.permuted(places, axis=1)[:, :PREDICTIONS]
    targets = np.take_along_axis(ids, masked, axis=1)
    np.put_along_axis(ids, masked, VOCABULARY - 1, axis=1)
    return PretrainingBatch(
        token_ids=ids,
        type_ids=(places >= LENGTH // 2).astype(np.int32),
        position_ids=places,
        sequence_ids=(places < rng.integers(120, 129, (ROWS, 1))).astype(np.int32),
        mlm_positions=masked,
        mlm_targets=targets,
        mlm_weights=np.ones(targets.shape, np.float32),
        cls_positions=places[:, :1],
        nsp_labels=(rng.random((ROWS, 1)) < 0.7).astype(np.int32),
        nsp_weights=np.ones((ROWS, 1), np.float32),
    )


@functools.cache
def gradients(precision, loss_scale=1.0):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = Bert(
        vocab_size=VOCABULARY, intermediate_size=64, max_position_embeddings=LENGTH, **sizes
    )
    shapes = model.encoder_shapes() | model.pretraining_shapes()
    weights = classic_weights(shapes, 0.1, 1)
    # As in any trained model: the softmax and the one-hot targets then nearly cancel.
    weights[OUTPUT_BIAS] = np.log(FREQUENCIES).astype(np.float32)
    ops = TensorFlowOps(Network.of(shapes, weights, precision))

    @tf.function(jit_compile=True, autograph=False)
    def scaled(batch):
        with tf.GradientTape() as tape:
            sums, counts = pretraining_sums(ops, model, batch), pretraining_counts(ops, batch)
            loss = loss_scale * sum(sums[name] / counts[name] for name in ("mlm_loss", "nsp_loss"))
        found = tape.gradient(loss, ops.network.variables)
        return tf.nest.map_structure(tf.convert_to_tensor, found)

    return {name: x.numpy() / loss_scale for name, x in scaled(zipf_batch()).items()}


@pytest.mark.parametrize(("precision", "loss_scale"), [("bfloat16", 1.0), ("float16", 2.0**15)])
def test_every_16_bit_gradient_is_within_3_percent_of_float32(precision, loss_scale):
    found, expected = gradients(precision, loss_scale), gradients("float32")
    errors = {}
    for name, exact in expected.items():
        # A softmax ignores the keys' bias, so its true gradient is zero: use the queries' scale.
        scale = np.linalg.norm(expected[name.replace("key.bias", "query.bias")])
        errors[name] = np.linalg.norm(found[name] - exact) / scale
    assert {name: error for name, error in errors.items() if not error < 0.03} == {}


def outputs_and_gradients(function, x, variables):
    """Under a random loss, so that every output counts in its own way."""

    @tf.function(jit_compile=True, autograph=False)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = tf.reduce_sum(y * tf.random.stateless_normal(y.shape, [1, 2]))
        return [y, *tape.gradient(loss, [x, *(variable.value for variable in variables)])]

    return [found.numpy() for found in run(x)]


def built(layer, size):
    layer.build((None, size))
    rng = np.random.default_rng(0)
    layer.set_weights([rng.normal(size=variable.shape) for variable in layer.weights])
    return layer


def test_the_written_out_norm_gradient_is_that_of_keras(monkeypatch):
    monkeypatch.setattr(kernels, "is_on_cpu", lambda: False)
    x = tf.random.stateless_normal([50, 24], [3, 4], mean=2.0, stddev=3.0)
    theirs = built(keras.layers.LayerNormalization(epsilon=1e-3), 24)
    found, expected = (
        outputs_and_gradients(function, x, theirs.weights)
        for function in (lambda x: kernels.layer_norm(x, *theirs.weights, 1e-3), theirs)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


def test_the_written_out_projection_gradient_is_that_of_keras(monkeypatch):
    monkeypatch.setattr(kernels, "is_on_cpu", lambda: False)
    x = tf.random.stateless_normal([50, 24], [3, 4])
    dense = [built(keras.layers.Dense(16), 24) for _ in range(2)]
    dense[1].set_weights([weight[::-1] for weight in dense[0].get_weights()])
    weights = [weight for layer in dense for weight in layer.weights]

    def ours(x):
        return tf.stack(kernels.project(x, weights[::2], weights[1::2]))

    found = outputs_and_gradients(ours, x, weights)
    expected = outputs_and_gradients(lambda x: tf.stack([f(x) for f in dense]), x, weights)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


ZIPF = -np.log(np.arange(1, 401))


@pytest.fixture(scope="module")
def samples():
    sampler = kernels.Sampler(ZIPF, 100)
    draw = tf.function(lambda step: sampler(7, step), jit_compile=True, autograph=False)
    return [draw(tf.constant(step, tf.int64)) for step in range(100)]


def test_the_sampler_draws_a_token_at_most_once_and_as_often_as_its_weight_says(samples):
    assert all(len(set(sample.ids.numpy())) == 100 for sample in samples)
    ids, log_weights = map(np.concatenate, zip(*samples, strict=True))
    drawn = np.bincount(ids, minlength=400) / 100
    np.testing.assert_allclose(drawn[ids], np.exp(-log_weights), atol=0.03)
    assert (drawn[:10] == 1).all()
    assert drawn[100:200].sum() / drawn[200:].sum() == pytest.approx(2**-0.25, abs=0.02)


def test_the_sampled_softmax_estimates_the_exact_loss_and_gradients(samples):
    rng = np.random.default_rng(0)
    states, table = (0.3 * rng.standard_normal((n, 8), np.float32) for n in (50, 400))
    bias, targets = np.float32(ZIPF), rng.integers(400, size=50, dtype=np.int32)
    logits = states @ table.T + bias
    error = softmax(logits, axis=1) - np.eye(400)[targets]
    losses = -log_softmax(logits, axis=1)[np.arange(50), targets]
    exact = [losses, error @ table, error.T @ states, error.sum(axis=0)]

    @tf.function(autograph=False)
    def sampled(among, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            losses = kernels.sampled_loss(*inputs, targets, among)[0]
        return [losses, *map(tf.convert_to_tensor, tape.gradient(losses, inputs))]

    estimates = zip(*(sampled(among, states, table, bias) for among in samples), strict=True)
    for found, expected in zip(estimates, exact, strict=True):
        np.testing.assert_allclose(np.mean(found, axis=0), expected, atol=0.01)

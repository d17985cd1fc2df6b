import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from bertpre.models.heads import pretraining_counts, pretraining_sums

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
    return Batch(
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
def gradients(policy, loss_scale=1.0):
    model = PretrainingModel(BertConfig(VOCABULARY, 32, 2, 2, 64, LENGTH), policy)
    weights = initialization.classic_weights(layers.weight_shapes(model), 0.1, 1)
    # As in any trained model: the softmax and the one-hot targets then nearly cancel.
    weights[initialization.OUTPUT_BIAS] = np.log(FREQUENCIES).astype(np.float32)
    layers.set_weights(model, weights)
    variables = {name: x.variable.value for name, x in layers.parameters(model).items()}

    @tf.function(jit_compile=True, autograph=False)
    def scaled(batch):
        with tf.GradientTape() as tape:
            sums, counts = pretraining_sums(model, batch), pretraining_counts(batch)
            loss = loss_scale * sum(sums[name] / counts[name] for name in ("mlm_loss", "nsp_loss"))
        return tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(loss, variables))

    return {name: x.numpy() / loss_scale for name, x in scaled(zipf_batch()).items()}


@pytest.mark.parametrize(
    ("policy", "loss_scale"), [("mixed_bfloat16", 1.0), ("mixed_float16", 2.0**15)]
)
def test_every_16_bit_gradient_is_within_3_percent_of_float32(policy, loss_scale):
    found, expected = gradients(policy, loss_scale), gradients("float32")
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
    monkeypatch.setattr(operations, "is_on_cpu", lambda: False)
    x = tf.random.stateless_normal([50, 24], [3, 4], mean=2.0, stddev=3.0)
    ours, theirs = (
        built(module.LayerNormalization(epsilon=1e-3), 24) for module in (operations, keras.layers)
    )
    found, expected = (outputs_and_gradients(layer, x, layer.weights) for layer in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


def test_the_written_out_projection_gradient_is_that_of_keras():
    x = tf.random.stateless_normal([50, 24], [3, 4])
    dense = [built(keras.layers.Dense(16), 24) for _ in range(2)]
    dense[1].set_weights([weight[::-1] for weight in dense[0].get_weights()])
    weights = [weight for layer in dense for weight in layer.weights]

    def ours(x):
        return tf.stack(operations._project(x, *map(tf.convert_to_tensor, weights)))

    found = outputs_and_gradients(ours, x, weights)
    expected = outputs_and_gradients(lambda x: tf.stack([f(x) for f in dense]), x, weights)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)

import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import log_softmax

from bertpre.dataset.batches import log_frequencies
from bertpre.models.kernels import Sampler, sampled_loss
from bertpre.pretrained import PretrainedModel

KINDS, MASK = 6, 120


def cycling_text(size):
    """Token `t` is of kind `t % 6`, and the kinds follow each other in a circle."""
    return KINDS * np.random.default_rng(0).integers(20, size=size) + np.arange(size) % KINDS


def test_tokens_with_the_same_neighbours_get_close_vectors_and_an_unseen_one_none():
    text = cycling_text(50_000)
    frequencies = np.bincount(text, minlength=MASK + 1) / len(text)
    vectors = cooccurrence.token_vectors(text, frequencies, 4, np.random.default_rng(0))
    distances = np.linalg.norm(vectors[:MASK, None] - vectors[:MASK], axis=2) + 9 * np.eye(MASK)
    assert (distances.argmin(axis=1) % KINDS == np.arange(MASK) % KINDS).all()
    assert not vectors[MASK].any()


def test_before_any_training_the_model_predicts_a_token_from_its_neighbours():
    text, config = cycling_text(50_000), BertConfig(MASK + 1, 64, 2, 2, 64, 32)
    counts, shapes = (
        np.bincount(text, minlength=MASK + 1),
        layers.weight_shapes(PretrainingModel(config)),
    )

    def weights(seed):
        found = initialization.local_attention_weights(
            shapes, config, log_frequencies(counts), seed
        )
        cooccurrence.add_cooccurrence(found, config, text, counts, seed)
        return found

    model, right = PretrainedModel("", config, None, 32, lambda: weights(1)), []
    for start in range(30):
        ids = np.where(np.arange(32) == 9, MASK, text[start : start + 32])
        states = reference.encode(model, ids, np.zeros(32, int)).states
        right.append(reference.mlm_logits(model, states[9]).argmax() % KINDS == (start + 9) % KINDS)
    assert np.mean(right) > 0.9
    assert all((array == model.weights[name]).all() for name, array in weights(1).items())


def test_the_sampled_softmax_draws_by_its_probabilities_and_estimates_the_exact_loss():
    rng, frequencies = np.random.default_rng(0), -np.log(np.arange(1, 401))
    sampler = Sampler(frequencies, 100)
    samples = [sampler(7, tf.constant(step, tf.int64)) for step in range(100)]
    assert all(len(set(sample.ids.numpy())) == 100 for sample in samples)
    drawn = np.bincount(np.concatenate([x.ids for x in samples]), minlength=400) / 100
    np.testing.assert_allclose(drawn, sampler.probabilities, atol=0.03)

    states, table = (0.3 * rng.standard_normal((n, 8), np.float32) for n in (50, 400))
    bias, targets = np.float32(frequencies), rng.integers(400, size=50, dtype=np.int32)
    exact = -log_softmax(states @ table.T + bias, axis=1)[np.arange(50), targets]
    found = np.mean(
        [sampled_loss(states, table, bias, targets, x)[0] for x in samples[:20]], axis=0
    )
    assert found == pytest.approx(exact, abs=0.01)

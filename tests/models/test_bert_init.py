import numpy as np
import pytest
from scipy.special import log_softmax

from bertpre.config import PRESETS
from bertpre.dataset.batches import log_frequencies
from bertpre.models import bert_init
from bertpre.models.architecture import NSP_HEAD, Tokens, dense_shapes, norm_shapes
from bertpre.models.bert import OUTPUT_BIAS, TOKEN_TABLE, Bert
from bertpre.models.counts import token_vectors
from bertpre.models.numpy_ops import NumpyOps
from tests.helpers import assert_same_weights

KINDS, MASK = 6, 120


def bert(preset, vocab_size, length, **sizes):
    sizes |= {"vocab_size": vocab_size, "max_position_embeddings": length}
    return Bert.of(PRESETS[preset]._asdict() | sizes)


def local_weights(model, frequencies, seed=1):
    shapes = model.encoder_shapes() | model.pretraining_shapes()
    return bert_init.local_attention_weights(shapes, model, frequencies, seed)


def tokens_of(ids, types=0):
    zeros = np.zeros_like(ids)
    return Tokens(ids, zeros + types, zeros + np.arange(ids.shape[1]), zeros + 1)


def mlm_logits(ops, model, ids):
    states = model.transform(ops, model.encode(ops, tokens_of(ids)))
    return ops.decode(TOKEN_TABLE, OUTPUT_BIAS, states)


def test_classic_weights_are_a_truncated_normal_with_plain_norms():
    shapes = dense_shapes("a", 8000, 5) | norm_shapes("a.LayerNorm", 5)
    weights = bert_init.classic_weights(shapes, 0.02, 1)
    assert weights["a.weight"].std() == pytest.approx(0.02 * 0.8796, rel=0.02)
    assert np.abs(weights["a.weight"]).max() <= 0.04
    assert weights["a.bias"].tolist() == weights["a.LayerNorm.bias"].tolist() == [0] * 5
    assert weights["a.LayerNorm.weight"].tolist() == [1] * 5


@pytest.mark.parametrize(
    ("preset", "length"), [("toy", 100), ("tiny", 128), ("tiny", 512), ("mini", 128), ("base", 128)]
)
def test_local_attention_looks_at_neighbours_and_starts_at_the_unigram_baseline(preset, length):
    model, rng = bert(preset, 300, length, num_hidden_layers=1), np.random.default_rng(0)
    frequencies = rng.dirichlet(np.ones(300))
    weights, attentions = local_weights(model, np.log(frequencies)), []
    logits = mlm_logits(NumpyOps(weights, attentions), model, rng.integers(300, size=(2, length)))
    for head, offset in enumerate([-1, 1]):
        assert np.diagonal(attentions[0].mean(axis=0)[head], offset).mean() > 0.3
    loss = -(log_softmax(logits, axis=-1) @ frequencies).mean()
    assert loss == pytest.approx(-frequencies @ np.log(frequencies), abs=0.15)
    assert weights[TOKEN_TABLE].std() < 0.05  # so that one fine-tuning rate suits all


def cycling_text(size):
    """Token `t` is of kind `t % 6`, and the kinds follow each other in a circle."""
    return KINDS * np.random.default_rng(0).integers(20, size=size) + np.arange(size) % KINDS


def test_tokens_with_the_same_neighbours_get_close_vectors_and_an_unseen_one_none():
    text = cycling_text(50_000)
    frequencies = np.bincount(text, minlength=MASK + 1) / len(text)
    vectors = token_vectors(text, frequencies, 4, np.random.default_rng(0))
    distances = np.linalg.norm(vectors[:MASK, None] - vectors[:MASK], axis=2) + 9 * np.eye(MASK)
    assert (distances.argmin(axis=1) % KINDS == np.arange(MASK) % KINDS).all()
    assert not vectors[MASK].any()


@pytest.mark.parametrize(("layers", "least"), [(2, 0.9), (12, 0.7)])  # chance is 0.17
def test_before_any_training_the_model_predicts_a_token_from_its_neighbours(layers, least):
    model = bert("tiny", MASK + 1, 32, num_hidden_layers=layers)
    text = cycling_text(50_000)
    counts = np.bincount(text, minlength=MASK + 1)
    ids = np.stack([text[start : start + 32] for start in range(30)])
    ids[:, 9] = MASK

    def weights(seed):
        found = local_weights(model, log_frequencies(counts), seed)
        bert_init.add_cooccurrence(found, model, text, counts, seed)
        return found

    # With some seeds, one kind of the six is missed.
    logits = [mlm_logits(NumpyOps(weights(seed)), model, ids)[:, 9] for seed in range(10)]
    assert np.mean(np.argmax(logits, axis=-1) % KINDS == text[9:39] % KINDS) > least
    assert_same_weights(weights(1), weights(1))


@pytest.mark.parametrize("preset", ["toy", "tiny", "mini"])
def test_word_matching_tells_pairs_that_share_rare_words_before_any_training(preset):
    model, rng = bert(preset, 8000, 64), np.random.default_rng(0)
    frequencies = np.log(rng.dirichlet(np.full(8000, 100)))
    weights = local_weights(model, frequencies)
    bert_init.add_word_matching(weights, model, frequencies)
    ids = rng.integers(8000, size=(60, 64))
    ids[:30, 40:50] = ids[:30, 5:15]
    ops = NumpyOps(weights)
    states = model.encode(ops, tokens_of(ids, np.arange(64) >= 32))
    follows = -np.diff(ops.dense(NSP_HEAD, model.pool(ops, states[:, 0])))[:, 0]
    assert (follows[:30, None] > follows[30:]).mean() > 0.9


def test_before_any_training_a_masked_token_is_guessed_from_its_topic():
    """Tokens are drawn at random within a topic, and the mask's neighbours are masks too."""
    model, rng = bert("tiny", 8001, 64), np.random.default_rng(0)
    topics = np.arange(8000) % 8
    ids = 1000 * topics[:, None] + rng.integers(1000, size=(8000, 64))
    text, counts = ids.flatten(), np.bincount(ids.ravel(), minlength=8001)
    weights = local_weights(model, log_frequencies(counts))
    bert_init.add_cooccurrence(weights, model, text, counts, 1)
    bert_init.add_word_matching(weights, model, log_frequencies(counts))
    ids[:, 20:41] = 8000

    def own_topic():
        guesses = np.exp(log_softmax(mlm_logits(NumpyOps(weights), model, ids[:8])[:, 30], axis=1))
        return np.diagonal(guesses[:, :8000].reshape(8, 8, 1000).sum(axis=2)).mean()

    before = own_topic()
    bert_init.pass_topics_on(weights, model, text, counts)
    assert own_topic() > max(0.9, before)

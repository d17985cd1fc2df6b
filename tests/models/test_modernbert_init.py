import numpy as np
import pytest

from bertpre.dataset.batches import log_frequencies
from bertpre.models import modernbert_init
from bertpre.models.modernbert import ModernBert
from bertpre.models.numpy_ops import NumpyOps
from tests.models.test_bert_init import KINDS, MASK, cycling_text, tokens_of


def local_weights(hidden, heads, frequencies, seed=1):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": 2}
    sizes |= {"vocab_size": len(frequencies), "intermediate_size": 32}
    model = ModernBert.new(sizes | {"max_position_embeddings": 8192, "recipe": "fast"})
    shapes = model.encoder_shapes() | model.pretraining_shapes()
    return model, modernbert_init.local_attention_weights(shapes, model, frequencies, seed)


@pytest.mark.parametrize(("hidden", "heads"), [(100, 5), (128, 2), (768, 12)])
def test_each_head_of_a_global_and_a_local_layer_looks_at_its_neighbour(hidden, heads):
    model, weights = local_weights(hidden, heads, np.zeros(300, np.float32))
    attentions, ids = [], np.random.default_rng(0).integers(300, size=(1, 300))
    model.encode(NumpyOps(weights, attentions), tokens_of(ids))
    for attention in attentions:
        for head, offset in enumerate([-1, 1, -2, 2][:heads]):
            assert np.diagonal(attention[0, head], offset).mean() > 0.4


def test_before_any_training_it_predicts_a_token_from_its_neighbours():
    text = cycling_text(50_000)
    counts = np.bincount(text, minlength=MASK + 1)
    ids = np.stack([text[start : start + 32] for start in range(30)])
    ids[:, 9], right = MASK, []
    for seed in range(5):
        model, weights = local_weights(64, 2, log_frequencies(counts), seed)
        modernbert_init.add_cooccurrence(weights, model, text, counts, seed)
        ops = NumpyOps(weights)
        states = model.transform(ops, model.encode(ops, tokens_of(ids))[:, 9])
        guesses = ops.decode(model.token_table, model.output_bias, states).argmax(axis=1)
        right.append(guesses % KINDS == text[9:39] % KINDS)
    assert np.mean(right) > 0.9

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from keras import layers

from bertpre.config import PRESETS
from bertpre.dataset.batches import Batches
from bertpre.models.architecture import Tokens
from bertpre.models.heads import pretraining_counts, pretraining_sums
from bertpre.models.tensorflow_ops import sequence_keys
from tests.helpers import examples, random_text

pytestmark = pytest.mark.compiled


def twins(config):
    """Our model and transformers', with the same weights, large enough for every part to matter."""
    torch.manual_seed(0)
    same = transformers.BertConfig(**dataclasses.asdict(config), attn_implementation="eager")
    theirs = transformers.BertForPreTraining(same).eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    ours = PretrainingModel(config)
    layers.set_weights(
        ours, from_huggingface({k: x.numpy() for k, x in theirs.state_dict().items()})
    )
    return ours, theirs


def one_pair_a_row(batch):
    """The plain padded inputs of transformers for the pairs in any batch."""
    rows = []
    for row, slot in np.ndindex(batch.cls_positions.shape):
        if (here := batch.sequence_ids[row] == slot + 1).any():
            labels, real = np.full(len(here), -100), batch.mlm_weights[row] > 0
            labels[batch.mlm_positions[row, real]] = batch.mlm_targets[row, real]
            fields = [
                (batch.token_ids[row], 0),
                (here, 0),
                (batch.type_ids[row], 0),
                (labels, -100),
            ]
            padded = [
                np.pad(x[here].astype(int), (0, (~here).sum()), constant_values=v)
                for x, v in fields
            ]
            rows.append(
                [*padded, batch.nsp_labels[row, slot] if batch.nsp_weights[row, slot] else -100]
            )
    names = ["input_ids", "attention_mask", "token_type_ids", "labels", "next_sentence_label"]
    return {
        name: torch.tensor(np.array(x)).long()
        for name, x in zip(names, zip(*rows, strict=True), strict=True)
    }


@pytest.mark.parametrize(
    ("pack", "recompute", "activation"),
    [(False, False, "gelu"), (True, False, "gelu"), (True, True, "gelu_new")],
)
def test_the_compiled_shortcuts_give_the_loss_and_gradients_of_transformers(
    tokenizer, pack, recompute, activation
):
    ours, theirs = twins(BertConfig(len(tokenizer), 32, 2, 4, 48, 48, hidden_act=activation))
    ours.encoder.recompute = recompute
    text = random_text(tokenizer, 200, (2, 5), (3, 12))
    batch = Batches(text, tokenizer, examples(48, pack=pack), 1, whole_sentences=True).rows(0, 6)
    assert (batch.sequence_ids == 0).any()
    assert (batch.sequence_ids.max() > 1) == pack
    variables = {huggingface_name(k): x.variable for k, x in layers.parameters(ours).items()}

    @tf.function(jit_compile=True)
    def loss_and_gradients(batch):
        with tf.GradientTape() as tape:
            sums, counts = pretraining_sums(ours, batch), pretraining_counts(batch)
            loss = sum(sums[name] / counts[name] for name in ("mlm_loss", "nsp_loss"))
        found = tape.gradient(loss, {name: x.value for name, x in variables.items()})
        return loss, {name: tf.convert_to_tensor(x) for name, x in found.items()}

    loss, gradients = loss_and_gradients(batch)
    expected = theirs(**one_pair_a_row(batch)).loss
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    assert gradients.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        found = gradients[name].numpy().T if variables[name].name == "kernel" else gradients[name]
        np.testing.assert_allclose(found, parameter.grad, atol=1e-5, err_msg=name)


def test_all_hidden_states_and_attentions_are_those_of_transformers():
    ours, theirs = twins(BertConfig(50, 20, 3, 5, 20, 16))
    ids = np.random.default_rng(0).integers(9, 50, (2, 12))
    mask, types = np.arange(12) < np.array([[12], [7]]), np.arange(24).reshape(2, 12) % 12 > 4
    found = ours.encoder(Tokens.padded(ids, mask, types))
    inputs = (torch.tensor(x).long() for x in (ids, mask, types))
    expected = theirs.bert(*inputs, output_hidden_states=True, output_attentions=True)
    for name in ("hidden_states", "attentions"):
        np.testing.assert_allclose(
            getattr(found, name), torch.stack(expected[name]).detach(), atol=1e-5
        )
    assert ours.config.parameters == theirs.num_parameters()


@pytest.mark.parametrize("by_sequence", [True, False])
def test_dropout_drops_its_fraction_and_depends_on_its_key_alone(by_sequence):
    @tf.function(jit_compile=True)
    def mask(seed, step, layer):
        key = sequence_keys(seed, step, 0, 400) if by_sequence else tf.stack([seed, step])
        return dropout(tf.ones([400, 128]), 0.1, split_key(key, 2)[layer])

    def dropped(seed, step, layer=0):
        return mask(seed, tf.constant(step), layer).numpy()

    first = dropped(1, 2)
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert (first == dropped(1, 2)).all()
    others = [dropped(1, 3), dropped(2, 2), dropped(1, 2, layer=1)]
    for other in [*others, np.roll(first, 1, 0), np.roll(first, 1, 1)]:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


def test_classic_weights_are_a_truncated_normal_with_plain_norms():
    shapes = {"a.weight": (200, 200), "a.bias": (5,), "norm.weight": (5,)}
    weights = initialization.classic_weights(shapes, 0.02, 1)
    assert weights["a.weight"].std() == pytest.approx(0.02 * 0.8796, rel=0.02)
    assert np.abs(weights["a.weight"]).max() <= 0.04
    assert (weights["a.bias"].tolist(), weights["norm.weight"].tolist()) == ([0] * 5, [1] * 5)


@pytest.mark.parametrize(
    ("preset", "length"), [("toy", 100), ("tiny", 128), ("tiny", 512), ("mini", 128), ("base", 128)]
)
def test_local_attention_looks_at_neighbours_and_starts_at_the_unigram_baseline(preset, length):
    sizes = PRESETS[preset]._asdict() | {"vocab_size": 300, "num_hidden_layers": 1}
    model = PretrainingModel(BertConfig.of(sizes | {"max_position_embeddings": length}))
    rng = np.random.default_rng(0)
    frequencies = rng.dirichlet(np.ones(300))
    weights = initialization.local_attention_weights(
        layers.weight_shapes(model), model.config, np.log(frequencies), 1
    )
    layers.set_weights(model, weights)
    ids = rng.integers(300, size=(2, length))
    tokens = Tokens.padded(ids, np.ones_like(ids), np.zeros_like(ids))
    attention = model.encoder(tokens).attentions[0].numpy().mean(axis=0)
    for head, offset in enumerate([-1, 1]):
        assert np.diagonal(attention[head], offset).mean() > 0.3
    logits = model(tokens, tokens.position_ids, tokens.position_ids[:, :1]).mlm
    loss = -(tf.nn.log_softmax(logits).numpy() @ frequencies).mean()
    assert loss == pytest.approx(-frequencies @ np.log(frequencies), abs=0.15)
    assert (
        weights[initialization.TOKEN_TABLE].std() < 0.05
    )  # so that one fine-tuning rate suits all


def test_an_encoder_without_a_key_has_no_dropout():
    encoder = Encoder(BertConfig(20, 8, 1, 2, 8, 8, hidden_dropout_prob=0.5))
    layers.set_weights(
        encoder, initialization.classic_weights(layers.weight_shapes(encoder), 0.02, 1)
    )
    tokens = Tokens.padded(*np.ones((3, 1, 8)))
    plain, again = (encoder(tokens).hidden_states[-1].numpy() for _ in range(2))
    assert (plain == again).all()
    assert (plain != encoder(tokens, key=tf.constant([1, 2])).hidden_states[-1].numpy()).any()


@pytest.mark.parametrize("preset", ["toy", "tiny", "mini"])
def test_word_matching_tells_pairs_that_share_rare_words_before_any_training(preset):
    sizes = PRESETS[preset]._asdict() | {"vocab_size": 8000, "max_position_embeddings": 64}
    model = PretrainingModel(BertConfig.of(sizes))
    rng = np.random.default_rng(0)
    frequencies = np.log(rng.dirichlet(np.full(8000, 100)))
    weights = initialization.local_attention_weights(
        layers.weight_shapes(model), model.config, frequencies, 1
    )
    word_matching.add_word_matching(weights, model.config, frequencies)
    layers.set_weights(model, weights)
    ids = rng.integers(8000, size=(60, 64))
    ids[:30, 40:50] = ids[:30, 5:15]
    tokens = Tokens.padded(ids, np.ones_like(ids), np.tile(np.arange(64) >= 32, (60, 1)))
    first = tokens.position_ids[:, :1]
    follows = -np.diff(model(tokens, first, first).nsp)[:, 0]
    assert (follows[:30, None] > follows[30:]).mean() > 0.9

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import torch

from bertpre.dataset.batches import Batches
from bertpre.models.bert import TOKEN_TABLE
from bertpre.models.heads import LinearHead, pretraining_counts, pretraining_sums
from bertpre.models.kernels import Sampler
from bertpre.models.numpy_ops import NumpyOps
from bertpre.models.tensorflow_ops import Network, TensorFlowOps, sequence_keys
from tests.helpers import assert_same_weights, examples, random_text
from tests.models.twins import one_pair_a_row, twins, two_pairs

pytestmark = pytest.mark.compiled


def their_loss(theirs, batch, among):
    """With candidates, the softmax is over the target and the other candidates (Jean 2015)."""
    inputs = one_pair_a_row(batch)
    outputs = theirs(**inputs)
    if among is None:
        return outputs.loss
    is_masked, cross_entropy = inputs["labels"] >= 0, torch.nn.functional.cross_entropy
    logits, targets = outputs.prediction_logits[is_masked], inputs["labels"][is_masked]
    assert 0 < np.isin(targets, among.ids).mean() < 1
    log_weights = torch.full_like(logits, -torch.inf)
    log_weights[:, among.ids.numpy()] = torch.tensor(among.log_weights.numpy())
    log_weights[torch.arange(len(targets)), targets] = 0
    nsp = cross_entropy(outputs.seq_relationship_logits, inputs["next_sentence_label"])
    return cross_entropy(logits + log_weights, targets) + nsp


def pretraining_loss(ops, model, batch):
    sums, counts = pretraining_sums(ops, model, batch), pretraining_counts(ops, batch)
    return sum(sums[name] / counts[name] for name in ("mlm_loss", "nsp_loss"))


@pytest.mark.parametrize(
    ("pack", "recompute", "activation", "samples"),
    [(True, False, "gelu", 0), (False, True, "gelu_new", 300)],
)
def test_the_compiled_shortcuts_give_the_loss_and_gradients_of_transformers(
    tokenizer, pack, recompute, activation, samples
):
    size, step = len(tokenizer), tf.constant(3, tf.int64)
    model, weights, theirs = twins("ForPreTraining", vocab_size=size, hidden_act=activation)
    network = Network.of(model.encoder_shapes() | model.pretraining_shapes(), weights)
    network.recompute = recompute
    text = random_text(tokenizer, 200, (2, 5), (3, 12))
    batch = Batches(text, tokenizer, examples(48, pack=pack), 1, whole_sentences=True).rows(0, 6)
    assert (batch.sequence_ids == 0).any()
    assert (batch.sequence_ids.max() > 1) == pack
    sampler = Sampler(-np.log(np.arange(1, size + 1)), samples) if samples else lambda *_: None

    @tf.function(jit_compile=True, autograph=False)
    def loss_and_gradients(batch, step):
        with tf.GradientTape() as tape:
            loss = pretraining_loss(TensorFlowOps(network, among=sampler(1, step)), model, batch)
        found = tape.gradient(loss, network.variables)
        return loss, {name: tf.convert_to_tensor(x) for name, x in found.items()}

    loss, gradients = loss_and_gradients(batch, step)
    expected = their_loss(theirs, batch, sampler(1, step))
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    if not samples:
        in_numpy = pretraining_loss(NumpyOps(weights), model, batch)
        assert in_numpy == pytest.approx(expected.item(), abs=1e-4)
    assert gradients.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        found = gradients[name].numpy()
        found = found if network.shapes[name].role == "embeddings" else found.T
        np.testing.assert_allclose(found, parameter.grad, atol=1e-5, err_msg=name)


def test_chosen_rows_are_read_and_trained_in_place_of_the_tables():
    model, weights, _ = twins()
    network = Network(model.encoder_shapes())
    network.choose_rows(TOKEN_TABLE, np.array([3, 7]))
    network.set_weights(weights)
    network.parameters()[TOKEN_TABLE].variable.assign_add(tf.ones([2, 20]))
    expected = {name: weights[name].copy() for name in network.shapes}
    expected[TOKEN_TABLE][[3, 7]] += 1
    assert_same_weights(network.get_weights(), expected)
    assert (network.look_up(TOKEN_TABLE, tf.range(50)).numpy() == expected[TOKEN_TABLE]).all()


@pytest.mark.parametrize("shape", [(400, 128), (400, 2, 8, 8)], ids=["states", "attention"])
def test_dropout_drops_its_fraction_and_depends_on_its_key_alone(shape):
    @tf.function(jit_compile=True, autograph=False)
    def mask(seed, step, layer):
        ops = TensorFlowOps(Network({}), sequence_keys(seed, step, 0, 400))
        return ops.fold(layer).dropout(tf.ones(shape), 0.1)

    def dropped(seed, step, layer=0):
        return mask(seed, tf.constant(step), layer).numpy()

    first = dropped(1, 2)
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert (first == dropped(1, 2)).all()
    others = [dropped(1, 3), dropped(2, 2), dropped(1, 2, layer=1)]
    for other in [*others, np.roll(first, 1, 0), np.roll(first, 1, 1)]:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


def test_no_two_dropouts_of_a_model_share_their_key_and_without_one_there_is_none():
    model, weights, _ = twins("ForSequenceClassification")
    head, keys = LinearHead(2), []

    @dataclasses.dataclass(frozen=True)
    class Recording(TensorFlowOps):
        def dropout(self, x, probability):
            keys.append(self.key.numpy().tobytes())
            return super().dropout(x, probability)

    network = Network.of(head.shapes(model), weights)
    dropped = head(Recording(network, sequence_keys(1, 0, 0, 2)), model, two_pairs())
    assert len(set(keys)) == len(keys) == 1 + 2 * 3 + 1  # the embeddings, two layers, the head
    plain = head(NumpyOps(weights), model, two_pairs())
    assert np.abs(dropped - plain).max() > 0.01
    np.testing.assert_allclose(head(TensorFlowOps(network), model, two_pairs()), plain, atol=1e-5)

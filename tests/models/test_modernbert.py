import numpy as np
import pytest
import tensorflow as tf
import torch

from bertpre.dataset.batches import Batches
from bertpre.errors import UserError
from bertpre.models import heads
from bertpre.models.architecture import LONGEST_WHOLE, Tokens
from bertpre.models.keras_ops import keras_model
from bertpre.models.modernbert import ModernBert
from bertpre.models.numpy_ops import NumpyOps
from bertpre.models.tensorflow_ops import Network, TensorFlowOps
from tests.helpers import examples, random_text
from tests.models.twins import SIZES, one_pair_a_row, their_outputs, twins, two_pairs

BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("length", "settings"),
    [(LONGEST_WHOLE + 37, {}), (48, {"num_hidden_layers": 2, **BIASES})],
    ids=["blocks and a global last layer", "biases and a local last layer"],
)
def test_packed_rows_give_the_loss_and_gradients_of_transformers_padded_ones(
    tokenizer, length, settings
):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": length}
    model, weights, theirs = twins("ForMaskedLM", "modernbert", **sizes | settings)
    network = Network.of(model.encoder_shapes() | model.pretraining_shapes(), weights)
    network.recompute = bool(settings)
    text = random_text(tokenizer, 60, (2, length // 12), (3, 12))
    batch = Batches(text, tokenizer, examples(length, objective="mlm"), 1).rows(0, 2)
    assert batch.sequence_ids.max() > 1
    assert batch.position_ids.max() > 2 * model.local_attention

    def mean_loss(ops):
        return heads.pretraining_sums(ops, model, batch)["mlm_loss"] / batch.mlm_weights.sum()

    @tf.function(jit_compile=True, autograph=False)
    def loss_and_gradients():
        with tf.GradientTape() as tape:
            loss = mean_loss(TensorFlowOps(network))
        found = tape.gradient(loss, network.variables)
        return loss, {name: tf.convert_to_tensor(x) for name, x in found.items()}

    loss, gradients = loss_and_gradients()
    inputs = one_pair_a_row(batch)
    expected = theirs(**{name: inputs[name] for name in (*model.input_names, "labels")}).loss
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    assert mean_loss(NumpyOps(weights)) == pytest.approx(expected.item(), abs=1e-4)
    turned = {k: x.numpy() if k == model.token_table else x.numpy().T for k, x in gradients.items()}
    found = model.write_weights(turned, "ForMaskedLM", tokenizer.special)
    assert found.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("ForSequenceClassification", heads.LinearHead(2), {"classifier_pooling": "mean"}),
        ("ForSequenceClassification", heads.LinearHead(2), {"classifier_activation": "silu"}),
        ("ForTokenClassification", heads.TokenHead(2), {"num_hidden_layers": 2, **BIASES}),
        ("ForQuestionAnswering", heads.SpanHead(), {"global_attn_every_n_layers": 2}),
    ],
)
def test_each_head_gives_the_logits_of_transformers_in_numpy_and_keras(kind, head, settings):
    model, weights, theirs = twins(kind, "modernbert", **settings)
    tokens = two_pairs()
    outputs = their_outputs(theirs, model, tokens)
    expected = torch.stack(outputs[:2], -1) if "start_logits" in outputs else outputs.logits
    own = {name: weights[name] for name in head.shapes(model)}
    assert own.keys() == weights.keys()
    in_keras = keras_model(model, own, lambda ops, x: {"logits": head(ops, model, x)})
    real = tokens.sequence_ids > 0 if expected.dim() == 3 else ...
    for found in (
        head(NumpyOps(own), model, tokens),
        in_keras(tokens.for_transformers(model.input_names))["logits"].numpy(),
    ):
        np.testing.assert_allclose(found[real], expected.numpy()[real], atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_graph_for_any_length_gives_the_states_of_transformers(family):
    model, weights, theirs = twins(family=family, max_position_embeddings=800)
    encode = Network.of(model.encoder_shapes(), weights).function(model.encode, compiled=False)
    for length in (30, LONGEST_WHOLE + 5, 768):
        places = np.tile(np.arange(length), (2, 1))
        ids = np.random.default_rng(0).integers(9, 50, places.shape)
        tokens = Tokens(*np.int32([ids, ids * 0, places, places < [[length], [length // 3]]]))
        real = tokens.sequence_ids > 0
        expected = their_outputs(theirs, model, tokens).last_hidden_state.numpy()[real]
        for found in (encode(tokens), model.encode(NumpyOps(weights), tokens)):
            np.testing.assert_allclose(found[real], expected, atol=1e-4)


@pytest.mark.parametrize("total", [12, 22])
def test_kept_layers_stay_local_or_global_and_in_order(total):
    model = ModernBert(**SIZES | {"num_hidden_layers": total})
    for count in range(1, total + 1):
        kept = model.spread_layers(count)
        assert kept == sorted(set(kept))
        assert [number % 3 == 0 for number in kept] == [place % 3 == 0 for place in range(count)]
        assert kept[0] == 0
        assert count == 1 or kept[-1] >= total - 3


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"]}, "irregular"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "scaled"),
        ({"tie_word_embeddings": False}, "tied"),
    ],
)
def test_a_setting_that_would_change_the_outputs_is_refused(stated, message):
    with pytest.raises(UserError, match=message):
        ModernBert.read_config(SIZES | stated)

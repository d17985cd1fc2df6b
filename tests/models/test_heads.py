"""Every back end against transformers, for the encoder and for each head."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from bertpre.models import heads
from bertpre.models.architecture import Tokens
from bertpre.models.keras_ops import keras_model
from bertpre.models.numpy_ops import NumpyOps
from bertpre.models.tensorflow_ops import Network, TensorFlowOps
from tests.models.twins import their_outputs, twins, two_pairs

TOKENS = two_pairs()
FAMILIES = ["bert", "roberta", "distilbert", "electra"]


def in_numpy(head, model, weights):
    return head(NumpyOps(weights), model, TOKENS)


def in_tensorflow(head, model, weights):
    network = Network.of(head.shapes(model), weights)
    return network.function(lambda ops, tokens: head(ops, model, tokens), compiled=False)(TOKENS)


def in_keras(head, model, weights):
    built = keras_model(model, weights, lambda ops, tokens: {"y": head(ops, model, tokens)})
    return built(TOKENS.for_transformers(model.input_names))["y"].numpy()


@pytest.fixture(params=[in_numpy, in_tensorflow, in_keras])
def compute(request):
    """With no weights but those that the head's shapes name."""

    def outputs(head, model, weights):
        shapes = head.shapes(model)
        assert {name: weights[name].shape for name in shapes} == {
            name: weight.shape for name, weight in shapes.items()
        }
        found = request.param(head, model, {name: weights[name] for name in shapes})
        assert found.dtype == np.float32
        return found

    return outputs


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5, strict=True)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu"])
def test_the_encoder_gives_the_states_of_transformers(compute, activation):
    model, weights, theirs = twins(hidden_act=activation, layer_norm_eps=1e-2)
    expected = their_outputs(theirs, model, TOKENS).last_hidden_state
    assert_close(compute(heads.StatesHead(), model, weights), expected)


def test_each_layers_states_and_attention_weights_are_those_of_transformers():
    model, weights, theirs = twins()
    options = {"output_hidden_states": True, "output_attentions": True}
    expected, attentions = their_outputs(theirs, model, TOKENS, **options), []
    for depth, states in enumerate(expected.hidden_states):
        assert_close(model.encode(NumpyOps(weights), TOKENS, depth=depth), states)
    model.encode(NumpyOps(weights, attentions), TOKENS)
    assert_close(np.stack(attentions), torch.stack(expected.attentions))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_linear_head_is_the_familys_sequence_classifier(compute, family):
    model, weights, theirs = twins("ForSequenceClassification", family, num_labels=3)
    expected = their_outputs(theirs, model, TOKENS).logits
    assert_close(compute(heads.LinearHead(3), model, weights), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_masked_lm_head_gives_the_familys_logits(compute, family):
    model, weights, theirs = twins("ForMaskedLM", family, num_hidden_layers=1)
    states = compute(heads.MaskedLmHead(), model, weights)
    logits = NumpyOps(weights).decode(model.token_table, model.output_bias, states)
    assert_close(logits, their_outputs(theirs, model, TOKENS).logits)


def test_the_token_head_is_transformers_token_classifier(compute):
    model, weights, theirs = twins("ForTokenClassification", num_labels=5)
    expected = their_outputs(theirs, model, TOKENS).logits
    assert_close(compute(heads.TokenHead(5), model, weights), expected)


def test_the_span_head_gives_transformers_starts_and_ends(compute):
    model, weights, theirs = twins("ForQuestionAnswering")
    outputs = their_outputs(theirs, model, TOKENS)
    expected = torch.stack([outputs.start_logits, outputs.end_logits], dim=-1)
    assert_close(compute(heads.SpanHead(), model, weights), expected)


def unpadded_states(theirs, model, depth=None):
    """[length, hidden] for each row."""
    layers = their_outputs(theirs, model, TOKENS, output_hidden_states=True).hidden_states
    states = layers[-1 if depth is None else depth]
    return [row[:length] for row, length in zip(states, TOKENS.sequence_ids.sum(1), strict=True)]


def test_the_cnn_head_is_pytorchs_convolutions_over_the_text_without_padding(compute):
    model, weights, theirs = twins()
    cnn = torch.nn.ModuleList(torch.nn.Conv1d(20, 128, n, padding="same") for n in (1, 3, 5))
    classifier = torch.nn.Linear(3 * 128, 4)
    own = cnn.state_dict(prefix="cnn.") | classifier.state_dict(prefix="cnn.classifier.")
    expected = [
        classifier(torch.cat([layer(states.T).relu().amax(dim=1) for layer in cnn]))
        for states in unpadded_states(theirs, model)
    ]
    found = compute(heads.CnnHead(4), model, weights | {k: x.numpy() for k, x in own.items()})
    assert_close(found, torch.stack(expected).detach())


POOLINGS = {"mean": lambda x: x.mean(0), "max": lambda x: x.amax(0), "cls": lambda x: x[0]}


@pytest.mark.parametrize(
    ("pooling", "normalize", "depth"),
    [("mean", True, None), ("max", False, 0), ("cls", True, None), ("cls", False, 1)],
)
def test_the_pooling_head_reads_no_padding(compute, pooling, normalize, depth):
    model, weights, theirs = twins()
    vectors = torch.stack(list(map(POOLINGS[pooling], unpadded_states(theirs, model, depth))))
    found = compute(heads.PoolingHead(pooling, normalize, depth), model, weights)
    assert_close(found, functional.normalize(vectors) if normalize else vectors)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_texts_packed_in_a_row_get_the_vectors_that_they_have_alone(pooling):
    model, weights, theirs = twins()
    expected = torch.stack(list(map(POOLINGS[pooling], unpadded_states(theirs, model))))
    numbered = TOKENS._replace(sequence_ids=TOKENS.sequence_ids * np.int32([[1], [2]]))
    packed = Tokens(*(field.reshape(1, -1) for field in numbered))
    for ops in (NumpyOps(weights), TensorFlowOps(Network.of(model.encoder_shapes(), weights))):
        assert_close(heads.PoolingHead(pooling).by_text(ops, model, packed, 2)[0], expected)

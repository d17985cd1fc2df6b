import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bertpre.errors import UserError
from bertpre.models import architecture_from_record
from bertpre.models.bert import Bert
from bertpre.models.numpy_ops import NumpyOps
from tests.models.twins import SIZES, their_outputs, twins, two_pairs

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra"]


def pretraining_twins(family):
    return twins("ForPreTraining" if family == "bert" else "ForMaskedLM", family)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shapes_hold_as_many_parameters_as_transformers_model(family):
    model, _, theirs = pretraining_twins(family)
    unused_positions = theirs.config.max_position_embeddings - model.max_position_embeddings
    assert model.parameters + unused_positions * model.hidden_size == theirs.num_parameters()
    assert architecture_from_record(model.to_record()) == model


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_a_tokens_flops_are_what_pytorch_counts_in_the_encoder(family):
    model, _, theirs = twins(family=family)
    theirs.pooler = None
    with FlopCounterMode(display=False) as counter:
        their_outputs(theirs, model, two_pairs())
    assert 2 * 12 * model.token_flops(12) == counter.get_total_flops()


def test_training_flops_are_what_pytorch_counts_when_every_token_is_predicted():
    model, _, theirs = twins("ForMaskedLM")
    ids = torch.tensor(two_pairs().token_ids).long()
    with FlopCounterMode(display=False) as counter:
        theirs(ids, labels=ids).loss.backward()
    assert 2 * 12 * model.training_flops(12, 1.0) == counter.get_total_flops()


class CountingOps(NumpyOps):
    flops = 0

    def dense(self, name, x):
        outputs = super().dense(name, x)
        self.flops += 2 * outputs.size * x.shape[-1]
        return outputs

    def attention(self, projections, *rest):
        queries, keys, _ = projections
        self.flops += 2 * 2 * queries.size * keys.shape[1]  # the scores, and the sum of values
        return super().attention(projections, *rest)


def test_training_flops_are_three_times_the_products_that_a_masked_forward_pass_runs():
    model, weights, _ = twins("ForMaskedLM")
    ops, positions = CountingOps(weights), np.tile([1, 2, 5], (2, 1))
    states = model.transform(ops, model.encode(ops, two_pairs(), positions))
    forward = ops.flops + 2 * states.size * model.vocab_size
    assert 2 * 12 * model.training_flops(12, 3 / 12) == 3 * forward


def test_heads_that_do_not_divide_the_hidden_size_are_refused_with_those_that_do():
    with pytest.raises(UserError, match=r"These do: 1, 2, 4, 5, 10, 20\."):
        Bert.of(SIZES | {"num_attention_heads": 3})


def test_a_stored_family_that_is_unknown_asks_for_an_upgrade():
    with pytest.raises(UserError, match=r"'novel'\. Upgrade"):
        architecture_from_record(SIZES | {"family": "novel"})

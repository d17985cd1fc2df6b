import json

import numpy as np
import pytest
import tensorflow as tf
import torch

from bertpre.models import fused_attention
from bertpre.models.architecture import LONGEST_WHOLE, Tokens
from bertpre.models.bert import Bert
from bertpre.models.tensorflow_ops import Network, TensorFlowOps, sequence_keys
from tests.models.twins import SIZES

pytestmark = pytest.mark.compiled
HEADS, SIZE = 2, 8


def packed(length):
    """Two rows: three texts, and one with padding. The arrays are [length * batch, hidden]."""
    places = np.arange(length)
    texts = np.int32([1 + (places > 9) + (places > length // 2), places < length - 7])
    arrays = np.random.default_rng(0).normal(size=(4, length * 2, HEADS * SIZE)).astype("f4")
    arrays[3] *= texts.T.reshape(-1, 1) > 0  # the upstream gradient
    return Tokens(texts, texts, texts, texts), arrays[:3], arrays[3]


def traced(network, tokens, upstream, window=None, dropout=0.0):
    @tf.function(jit_compile=True, autograph=False)
    def attend(projections):
        ops = TensorFlowOps(network, sequence_keys(1, 0, 0, 2))
        with tf.GradientTape() as tape:
            tape.watch(projections)
            inputs = Tokens(*map(tf.constant, tokens))
            context = ops.attention(tf.unstack(projections), inputs, None, HEADS, dropout, window)
            total = tf.reduce_sum(context * upstream)
        return total, tape.gradient(total, projections)

    return attend


def as_cudnn(target, operands, results, config):
    """What cuDNN documents for these calls, on operands [batch, heads, length, head_size]."""
    stated = json.loads(config)["cudnn_fmha_backend_config"]
    is_backward, (queries, keys, values) = target.endswith("Backward"), operands[:3]
    bias = operands[5 if is_backward else 3]
    sizes = stated["intermediate_tensor_shape"]["dimensions"]
    assert list(bias.shape) == [sizes[0], 1, *sizes[2:]]
    assert not any(size % 2 for size in sizes[2:])
    scores = tf.matmul(queries, keys, transpose_b=True) * stated["fmha_scale"] + bias
    if not is_backward:
        return [tf.nn.softmax(scores) @ values, tf.reduce_logsumexp(scores, -1), None]
    totals, upstream, _, context = operands[3:]
    weights = tf.exp(scores - totals[..., None])
    to_weights = tf.matmul(upstream, values, transpose_b=True)
    to_scores = weights * (to_weights - tf.reduce_sum(upstream * context, -1, keepdims=True))
    to_scores *= stated["fmha_scale"]
    pairs = [(to_scores, queries), (weights, upstream)]
    return [to_scores @ keys, *(tf.matmul(*x, transpose_a=True) for x in pairs), None]


@pytest.mark.parametrize(("length", "window"), [(37, None), (37, 4)])
def test_cudnn_is_given_packing_windows_and_odd_lengths_as_pytorch_has_them(
    monkeypatch, length, window
):
    calls = []
    stand_in = lambda *arguments: calls.append(arguments[0]) or as_cudnn(*arguments)  # noqa: E731
    monkeypatch.setattr(fused_attention.xla, "custom_call_v2", stand_in)
    network, (tokens, projections, upstream) = Network({}), packed(length)
    network.fuses_attention = True
    total, gradients = traced(network, tokens, upstream, window)(projections)
    assert len(calls) == 2

    theirs, texts = torch.tensor(projections, requires_grad=True), torch.tensor(tokens.sequence_ids)
    distances = (torch.arange(length)[:, None] - torch.arange(length)).abs()
    sees = (texts[:, None, :, None] == texts[:, None, None, :]) & (distances <= (window or length))
    by_head = theirs.view(3, length, 2, HEADS, SIZE).permute(0, 2, 3, 1, 4)
    context = torch.nn.functional.scaled_dot_product_attention(*by_head, sees).permute(2, 0, 1, 3)
    (expected := context.flatten() @ torch.tensor(upstream).flatten()).backward()
    assert float(total) == pytest.approx(expected.item(), abs=1e-3)
    np.testing.assert_allclose(gradients, theirs.grad, atol=1e-4)


def test_blocks_drop_the_same_weights_in_both_passes_and_keep_no_square_array():
    length = LONGEST_WHOLE + 131
    tokens, projections, upstream = packed(length)
    attend = traced(Network({}), tokens, upstream, dropout=0.3)
    gradient = attend(projections)[1].numpy()
    step = 1e-2 * gradient / np.linalg.norm(gradient, axis=(1, 2), keepdims=True)
    slope = (attend(projections + step)[0] - attend(projections - step)[0]) / 2
    assert float(slope) == pytest.approx((gradient * step).sum(), rel=2e-3)
    hlo = attend.experimental_get_compiler_ir(projections)(stage="hlo")
    assert f",{length}]" in hlo
    assert f"{length},{length}]" not in hlo


@pytest.mark.parametrize(
    ("sizes", "precision", "capability", "reason"),
    [
        ({}, "float32", (9, 0), "16 bits"),
        ({}, "float16", (7, 5), "Ampere"),
        ({"hidden_size": 100}, "bfloat16", (9, 0), "this one is 20"),
        ({"attention_probs_dropout_prob": 0.1}, "bfloat16", (9, 0), "dropout"),
    ],
)
def test_fused_attention_says_why_it_does_not_apply(sizes, precision, capability, reason):
    fitting = SIZES | {"hidden_size": 40}
    assert fused_attention.why_not(Bert(**fitting), "bfloat16", (8, 0)) is None
    assert reason in fused_attention.why_not(Bert(**fitting | sizes), precision, capability)


def test_flat_attention_over_many_keys_does_not_overflow_float16():
    tokens, projections, _ = packed(LONGEST_WHOLE + 128)
    zeros = tf.zeros(projections[0].shape, tf.float16)
    context = TensorFlowOps(Network({})).attention(
        [zeros, zeros, zeros + 300], tokens, None, HEADS, 0
    )
    np.testing.assert_allclose(context, 300, rtol=0.01)

"""The encoder in plain NumPy, for one sequence.

Exports are checked against it, and the report needs no TensorFlow with it.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import erf, softmax

from bertpre.pretrained.handle import PretrainedModel

_ACTIVATIONS = {
    "gelu": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    "gelu_new": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": lambda x: np.tanh(x),
}


class Encoded(NamedTuple):
    states: np.ndarray  # [length, hidden]
    attentions: list[np.ndarray]  # each layer: [heads, length, length]


def dense(model: PretrainedModel, name: str, x: np.ndarray) -> np.ndarray:
    return x @ model.weights[f"{name}.weight"].T + model.weights[f"{name}.bias"]


def _norm(model: PretrainedModel, name: str, x: np.ndarray) -> np.ndarray:
    deviation = np.sqrt(x.var(-1, keepdims=True) + model.config.layer_norm_eps)
    x = (x - x.mean(-1, keepdims=True)) / deviation
    return x * model.weights[f"{name}.weight"] + model.weights[f"{name}.bias"]


def encode(model: PretrainedModel, token_ids: np.ndarray, type_ids: np.ndarray) -> Encoded:
    weights, config, attentions = model.weights, model.config, []
    lookups = {"tokens": token_ids, "positions": np.arange(len(token_ids))}
    if config.type_vocab_size:
        lookups["types"] = np.minimum(type_ids, config.type_vocab_size - 1)
    rows = [weights[f"encoder.embeddings.{k}"][ids] for k, ids in lookups.items()]
    x = _norm(model, "encoder.embeddings.output_norm", np.array(rows, np.float64).sum(axis=0))
    if config.embedding_width != config.hidden_size:
        x = dense(model, "encoder.embeddings.projection", x)
    for index in range(config.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        query, key, value = (
            dense(model, f"{layer}.attention.{name}", x).reshape(len(x), -1, config.head_size)
            for name in ("query", "key", "value")
        )  # [length, heads, head_size]
        scores = np.einsum("qhd,khd->hqk", query, key) / math.sqrt(config.head_size)
        attentions.append(softmax(scores, axis=-1))
        context = np.einsum("hqk,khd->qhd", attentions[-1], value).reshape(x.shape)
        x = x + dense(model, f"{layer}.attention_output", context)
        x = _norm(model, f"{layer}.attention_norm", x)
        inner = _ACTIVATIONS[config.hidden_act](dense(model, f"{layer}.intermediate", x))
        x = _norm(
            model, f"{layer}.output_norm", x + dense(model, f"{layer}.feed_forward_output", inner)
        )
    return Encoded(x, attentions)


def mlm_logits(model: PretrainedModel, states: np.ndarray) -> np.ndarray:
    """From [..., hidden] to [..., vocabulary]."""
    x = dense(model, "mlm_dense", states)
    activation = model.family.mlm_activation or model.config.hidden_act
    x = _norm(model, "mlm_norm", _ACTIVATIONS[activation](x))
    table = model.weights["encoder.embeddings.tokens"]
    return x.astype(table.dtype) @ table.T + model.weights["mlm_bias"]


def pool(model: PretrainedModel, states: np.ndarray) -> np.ndarray:
    return _ACTIVATIONS[model.family.pooler_activation](dense(model, "encoder.pooler", states[0]))

"""BERT in plain NumPy, for one sequence, on an export's own names and layouts.

Exports are checked against it, and the report needs no TensorFlow with it.
"""

import math
from typing import NamedTuple

import numpy as np

from bertpre.export.saved import Saved

_erf = np.vectorize(math.erf, otypes=[np.float64])
_ACTIVATIONS = {
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_new": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


class Encoded(NamedTuple):
    states: np.ndarray  # [length, hidden]
    attentions: list[np.ndarray]  # each layer: [heads, length, length]


def _dense(saved: Saved, name: str, x: np.ndarray) -> np.ndarray:
    return x @ saved.weights[f"{name}.weight"].T + saved.weights[f"{name}.bias"]


def _norm(saved: Saved, name: str, x: np.ndarray) -> np.ndarray:
    deviation = np.sqrt(x.var(-1, keepdims=True) + saved.shape.layer_norm_eps)
    x = (x - x.mean(-1, keepdims=True)) / deviation
    return x * saved.weights[f"{name}.LayerNorm.weight"] + saved.weights[f"{name}.LayerNorm.bias"]


def encode(saved: Saved, token_ids: np.ndarray, type_ids: np.ndarray) -> Encoded:
    weights, shape, attentions = saved.weights, saved.shape, []
    lookups = {"word": token_ids, "position": np.arange(len(token_ids)), "token_type": type_ids}
    rows = [weights[f"bert.embeddings.{k}_embeddings.weight"][ids] for k, ids in lookups.items()]
    x = _norm(saved, "bert.embeddings", np.array(rows, np.float64).sum(axis=0))  # [length, hidden]
    for index in range(shape.num_hidden_layers):
        layer = f"bert.encoder.layer.{index}"
        query, key, value = (
            _dense(saved, f"{layer}.attention.self.{name}", x).reshape(len(x), -1, shape.head_size)
            for name in ("query", "key", "value")
        )  # [length, heads, head_size]
        scores = np.einsum("qhd,khd->hqk", query, key) / math.sqrt(shape.head_size)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        attentions.append(shares / shares.sum(-1, keepdims=True))
        context = np.einsum("hqk,khd->qhd", attentions[-1], value).reshape(x.shape)
        x = x + _dense(saved, f"{layer}.attention.output.dense", context)
        x = _norm(saved, f"{layer}.attention.output", x)
        inner = _ACTIVATIONS[shape.hidden_act](_dense(saved, f"{layer}.intermediate.dense", x))
        x = _norm(saved, f"{layer}.output", x + _dense(saved, f"{layer}.output.dense", inner))
    return Encoded(x, attentions)


def mlm_logits(saved: Saved, states: np.ndarray) -> np.ndarray:
    """From [..., hidden] to [..., vocabulary]."""
    x = _dense(saved, "cls.predictions.transform.dense", states)
    x = _norm(saved, "cls.predictions.transform", _ACTIVATIONS[saved.shape.hidden_act](x))
    table = saved.weights["bert.embeddings.word_embeddings.weight"]
    return x.astype(table.dtype) @ table.T + saved.weights["cls.predictions.bias"]


def reference_logits(saved: Saved, token_ids: np.ndarray, type_ids: np.ndarray) -> np.ndarray:
    """The task's logits, or those of MLM and then NSP, flattened."""
    states = encode(saved, token_ids, type_ids).states
    pooled = np.tanh(_dense(saved, "bert.pooler.dense", states[0]))
    if saved.task_head and saved.task_head.head == "cnn":
        return _dense(saved, "cnn.classifier", _convolve(saved.weights, states))
    if saved.task_head:
        return _dense(saved, "classifier", pooled)
    return np.append(mlm_logits(saved, states), _dense(saved, "cls.seq_relationship", pooled))


def _convolve(weights: dict[str, np.ndarray], states: np.ndarray) -> np.ndarray:
    features: list[np.ndarray] = []
    while (kernel := weights.get(f"cnn.{len(features)}.weight")) is not None:
        width = kernel.shape[-1]  # [filters, hidden, width]
        padded = np.pad(states, [(width // 2, width // 2), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, width, axis=0)
        responses = np.einsum("lhw,fhw->lf", windows, kernel) + weights[f"cnn.{len(features)}.bias"]
        features.append(np.maximum(responses, 0).max(axis=0))
    return np.concatenate(features)

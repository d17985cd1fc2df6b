"""BERT in plain NumPy, on an export's own names and layouts. Exports are checked against it."""

import math

import numpy as np

from bertpre.export.saved import Saved

_erf = np.vectorize(math.erf, otypes=[np.float64])
_ACTIVATIONS = {
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_new": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def reference_logits(saved: Saved, token_ids: np.ndarray, type_ids: np.ndarray) -> np.ndarray:
    """For one sequence: the task's logits, or those of MLM and then NSP, flattened."""
    weights, shape = saved.weights, saved.shape
    activation = _ACTIVATIONS[shape.hidden_act]

    def dense(name: str, x: np.ndarray) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(
            x.var(-1, keepdims=True) + shape.layer_norm_eps
        )
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    lookups = {"word": token_ids, "position": np.arange(len(token_ids)), "token_type": type_ids}
    rows = [weights[f"bert.embeddings.{k}_embeddings.weight"][ids] for k, ids in lookups.items()]
    x = norm("bert.embeddings", np.array(rows, np.float64).sum(axis=0))  # [length, hidden]
    for index in range(shape.num_hidden_layers):
        layer = f"bert.encoder.layer.{index}"
        query, key, value = (
            dense(f"{layer}.attention.self.{name}", x).reshape(len(x), -1, shape.head_size)
            for name in ("query", "key", "value")
        )  # [length, heads, head_size]
        scores = np.einsum("qhd,khd->hqk", query, key) / math.sqrt(shape.head_size)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        context = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), value)
        x = x + dense(f"{layer}.attention.output.dense", context.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x)
        inner = activation(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", inner))

    pooled = np.tanh(dense("bert.pooler.dense", x[0]))
    if saved.task_head and saved.task_head.head == "cnn":
        return dense("cnn.classifier", _convolve(weights, x))
    if saved.task_head:
        return dense("classifier", pooled)
    x = norm("cls.predictions.transform", activation(dense("cls.predictions.transform.dense", x)))
    mlm = x @ weights["bert.embeddings.word_embeddings.weight"].T + weights["cls.predictions.bias"]
    return np.append(mlm, dense("cls.seq_relationship", pooled))


def _convolve(weights: dict[str, np.ndarray], states: np.ndarray) -> np.ndarray:
    features: list[np.ndarray] = []
    while (kernel := weights.get(f"cnn.{len(features)}.weight")) is not None:
        width = kernel.shape[-1]  # [filters, hidden, width]
        padded = np.pad(states, [(width // 2, width // 2), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, width, axis=0)
        responses = np.einsum("lhw,fhw->lf", windows, kernel) + weights[f"cnn.{len(features)}.bias"]
        features.append(np.maximum(responses, 0).max(axis=0))
    return np.concatenate(features)

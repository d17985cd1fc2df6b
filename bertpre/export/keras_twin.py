"""The same BERT made of Keras's own layers, so that it loads and trains without bertpre."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from bertpre.export.building import for_fine_tuning
from bertpre.export.saved import Saved


class _Builder:
    """Applies layers, and gives each the saved weights of its name."""

    def __init__(self, saved: Saved) -> None:
        self.weights, self.shape = saved.weights, for_fine_tuning(saved.shape)

    def apply(self, kind: Any, name: str, x: Any, *args: Any, **options: Any) -> Any:
        layer = kind(*args, name=name.replace(".", "_"), **options)
        y = layer(x)
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        layer.set_weights([weight] if bias is None else [weight.T, bias])
        return y

    def dense(self, name: str, x: Any, activation: str | None = None) -> Any:
        return self.apply(layers.Dense, name, x, len(self.weights[f"{name}.bias"]), activation)

    def dropout(self, x: Any) -> Any:
        return layers.Dropout(self.shape.hidden_dropout_prob)(x)

    def norm(self, name: str, x: Any) -> Any:
        epsilon = self.shape.layer_norm_eps
        return self.apply(layers.LayerNormalization, f"{name}.LayerNorm", x, epsilon=epsilon)

    def embed(self, kind: str, ids: Any) -> Any:
        name = f"bert.embeddings.{kind}_embeddings"
        return self.apply(layers.Embedding, name, ids, *self.weights[f"{name}.weight"].shape)

    def attend(self, name: str, x: Any, mask: Any) -> Any:
        shape = self.shape
        layer = layers.MultiHeadAttention(
            shape.num_attention_heads,
            shape.head_size,
            dropout=shape.attention_probs_dropout_prob,
            name=name.replace(".", "_"),
        )
        y = layer(x, x, attention_mask=mask)
        parts = ["self.query", "self.key", "self.value", "output.dense"]
        arrays = [
            self.weights[f"{name}.{p}.{kind}"].T for p in parts for kind in ("weight", "bias")
        ]
        layer.set_weights(
            [np.reshape(a, v.shape) for a, v in zip(arrays, layer.weights, strict=True)]
        )
        return y

    def encode(self, inputs: dict[str, Any]) -> Any:
        """[batch, length, hidden]"""
        positions = ops.cumsum(ops.ones_like(inputs["input_ids"]), axis=1) - 1
        x = self.embed("word", inputs["input_ids"]) + self.embed("position", positions)
        x = x + self.embed("token_type", inputs["token_type_ids"])
        x = self.dropout(self.norm("bert.embeddings", x))
        mask = ops.expand_dims(ops.cast(inputs["attention_mask"], "bool"), 1)  # [batch, 1, length]
        for index in range(self.shape.num_hidden_layers):
            name = f"bert.encoder.layer.{index}"
            attended = self.dropout(self.attend(f"{name}.attention", x, mask))
            x = self.norm(f"{name}.attention.output", x + attended)
            inner = self.dense(f"{name}.intermediate.dense", x)
            if self.shape.hidden_act == "relu":
                inner = ops.relu(inner)
            else:
                inner = ops.gelu(inner, approximate=self.shape.hidden_act == "gelu_new")
            x = self.norm(
                f"{name}.output", x + self.dropout(self.dense(f"{name}.output.dense", inner))
            )
        return x

    def convolve(self, states: Any, mask: Any) -> Any:
        real = ops.cast(ops.expand_dims(mask, -1), "float32")
        responses: list[Any] = []
        while (kernel := self.weights.get(f"cnn.{len(responses)}.weight")) is not None:
            name, (filters, _, width) = f"cnn.{len(responses)}", kernel.shape
            response = self.apply(
                layers.Conv1D,
                name,
                states * real,
                filters,
                width,
                padding="same",
                activation="relu",
            )
            responses.append(response * real)
        return ops.max(ops.concatenate(responses, axis=-1), axis=1)


def keras_twin(saved: Saved, with_head: bool) -> keras.Model:
    """Outputs `logits` with a task's head; otherwise `last_hidden_state` and `pooler_output`."""
    build = _Builder(saved)
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in names}
    states = build.encode(inputs)
    outputs = {"last_hidden_state": states}
    if "bert.pooler.dense.weight" in saved.weights:
        outputs["pooler_output"] = build.dense("bert.pooler.dense", states[:, 0], "tanh")
    if with_head and saved.task_head and saved.task_head.head == "cnn":
        features = build.dropout(build.convolve(states, inputs["attention_mask"]))
        outputs = {"logits": build.dense("cnn.classifier", features)}
    elif with_head and saved.task_head:
        outputs = {"logits": build.dense("classifier", build.dropout(outputs["pooler_output"]))}
    return keras.Model(inputs, outputs, name="bert")

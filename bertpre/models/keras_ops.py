"""The Keras back end: a model of Keras's own layers, which loads and trains without bertpre."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers

from bertpre.models.architecture import Architecture, Array, Ops, Tokens, Weights, rotate


class KerasOps(Ops):
    """Each operation makes a layer with the weights of its name. States are symbolic tensors."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def _apply(self, kind: Any, name: str, x: Array, **options: Any) -> Array:
        bias = self._weights.get(f"{name}.bias")
        options["center" if kind is layers.LayerNormalization else "use_bias"] = bias is not None
        layer = kind(name=name.replace(".", "_"), **options)
        output = layer(x)
        layer.set_weights([self._weights[f"{name}.weight"].T, *([] if bias is None else [bias])])
        return output

    def embed(self, table: str, ids: Array) -> Array:
        rows, name = self._weights[table], table.removesuffix(".weight").replace(".", "_")
        return layers.Embedding(*rows.shape, weights=rows, name=name)(ids)

    def dense(self, name: str, x: Array) -> Array:
        return self._apply(layers.Dense, name, x, units=len(self._weights[f"{name}.weight"]))

    def convolution(self, name: str, x: Array) -> Array:
        filters, _, width = self._weights[f"{name}.weight"].shape
        return self._apply(
            layers.Conv1D, name, x, filters=filters, kernel_size=width, padding="same"
        )

    def norm(self, name: str, x: Array, epsilon: float) -> Array:
        return self._apply(layers.LayerNormalization, name, x, epsilon=epsilon)

    def activation(self, kind: str, x: Array) -> Array:
        if kind.startswith("gelu"):
            return keras.ops.gelu(x, approximate=kind == "gelu_new")
        return layers.Activation(kind)(x)

    def attention(
        self,
        projections: Sequence[Array],
        tokens: Tokens,
        query_positions: Array | None,
        heads: int,
        dropout: float,
        window: int | None = None,
        theta: float | None = None,
    ) -> Array:
        hidden = projections[0].shape[-1]
        queries, keys, values = (
            layers.Reshape((-1, heads, hidden // heads))(x) for x in projections
        )  # [batch, length, heads, head_size]
        places = self.cast(tokens.position_ids, "float32")
        if theta:
            own = places
            if query_positions is not None:
                own = self.cast(query_positions, "float32")  # a row has one text
            queries = rotate(keras.ops, queries, own[:, :, None, None], theta)
            keys = rotate(keras.ops, keys, places[:, :, None, None], theta)
        scores = keras.ops.einsum("bqhd,bkhd->bhqk", queries, keys) * (hidden // heads) ** -0.5
        real = self.cast(tokens.sequence_ids, "float32")[:, None, None, :]  # a row has one text
        if window is not None:
            distances = keras.ops.abs(places[:, None, :, None] - places[:, None, None, :])
            real = real * self.cast(distances <= window, "float32")
        weights = self.dropout(keras.ops.softmax(scores + 1e9 * (real - 1)), dropout)
        return layers.Reshape((-1, hidden))(keras.ops.einsum("bhqk,bkhd->bqhd", weights, values))

    def gather(self, states: Array, positions: Array) -> Array:
        return keras.ops.take_along_axis(states, positions[:, :, None], axis=1)

    def dropout(self, x: Array, probability: float) -> Array:
        return layers.Dropout(probability)(x)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else keras.ops.cast(x, dtype)

    def sum(self, x: Array, axis: int | None = None) -> Array:
        return keras.ops.sum(x, axis)

    def max(self, x: Array, axis: int) -> Array:
        return keras.ops.max(x, axis)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return keras.ops.concatenate(arrays, axis)


def padded_tokens(input_ids: Array, attention_mask: Array, token_type_ids: Array = None) -> Tokens:
    """From transformers' inputs, as tensors of Keras or TensorFlow. A row has one text."""
    ids, mask = (keras.ops.cast(x, "int32") for x in (input_ids, attention_mask))
    types = ids * 0 if token_type_ids is None else keras.ops.cast(token_type_ids, "int32")
    return Tokens(ids, types, keras.ops.cumsum(ids * 0 + 1, axis=1) - 1, mask)


def keras_model(
    model: Architecture, weights: Weights, outputs: Callable[[Ops, Tokens], dict[str, Array]]
) -> keras.Model:
    """From transformers' inputs to the named `outputs`."""
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in model.input_names}
    found = outputs(KerasOps(weights), padded_tokens(**inputs))
    return keras.Model(inputs, found, name=model.model_type)

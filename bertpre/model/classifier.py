"""The encoder with a head for a labelled task."""

from typing import Any

import keras
import tensorflow as tf

from bertpre.config import Architecture
from bertpre.model.encoder import Encoder, Tokens
from bertpre.model.parts import Part, dropout, split_key

CNN_WIDTHS = (1, 3, 5)
CNN_FILTERS = 128


class Classifier(Part):
    """`head` is "linear", on the pooled `[CLS]` as in BERT, or "cnn", over every token's state."""

    def __init__(
        self, shape: Architecture, outputs: int, head: str, dtype: Any = "float32"
    ) -> None:
        super().__init__(shape, dtype)
        self.encoder = Encoder(shape, dtype)
        self.convolutions = [self._convolution(width) for width in CNN_WIDTHS if head == "cnn"]
        features = CNN_FILTERS * len(self.convolutions) or shape.hidden_size
        self.classifier = self.dense(features, outputs, dtype="float32")

    def _convolution(self, width: int) -> keras.layers.Conv1D:
        layer = keras.layers.Conv1D(
            CNN_FILTERS, width, padding="same", activation="relu", dtype=self.dtype_policy
        )
        layer.build((None, None, self.shape.hidden_size))
        return layer

    def members(self) -> dict[str, Any]:
        if not self.convolutions:
            return {"bert": self.encoder, "classifier": self.classifier}
        layers = {f"cnn.{index}": layer for index, layer in enumerate(self.convolutions)}
        return {"bert": self.encoder, **layers, "cnn.classifier": self.classifier}

    def call(self, tokens: Tokens, key: tf.Tensor | None = None) -> tf.Tensor:
        """[batch, outputs] float32 logits."""
        encoder_key, head_key = split_key(key, 2)
        if self.convolutions:
            states = self.encoder(tokens, key=encoder_key).hidden_states[-1]
            features = self.convolve(states, tokens.sequence_ids)
        else:
            first = tf.zeros_like(tokens.token_ids[:, :1])
            states = self.encoder(tokens, read_at=first, key=encoder_key).hidden_states[-1]
            features = self.encoder.pool(states[:, 0])
        return self.classifier(dropout(features, self.shape.hidden_dropout_prob, head_key))

    def convolve(self, states: Any, mask: Any) -> Any:
        """[batch, features] Each filter's largest response, which padding does not change."""
        real = keras.ops.cast(keras.ops.expand_dims(mask, -1), states.dtype)
        responses = [layer(states * real) * real for layer in self.convolutions]
        return keras.ops.max(keras.ops.concatenate(responses, axis=-1), axis=1)

"""The encoder with the masked-LM head and the next-sentence head."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bertpre.config import Architecture
from bertpre.model.encoder import Encoder, Tokens
from bertpre.model.parts import ACTIVATIONS, Part
from bertpre.model.vocabulary_loss import vocabulary_loss


class PretrainingLogits(NamedTuple):
    mlm: tf.Tensor  # [batch * predictions, vocabulary]
    nsp: tf.Tensor  # [batch * pairs, 2]


class PretrainingModel(Part):
    def __init__(self, shape: Architecture, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype)
        self.encoder = Encoder(shape, dtype)
        self.transform = self.dense(shape.hidden_size, shape.hidden_size)
        self.transform_norm = self.norm()
        self.output_bias = self.table(shape.vocab_size)
        self.next_sentence = self.dense(shape.hidden_size, 2)

    def members(self) -> dict[str, Any]:
        return {
            "bert": self.encoder,
            "cls.predictions.transform.dense": self.transform,
            "cls.predictions.transform.LayerNorm": self.transform_norm,
            "cls.predictions.bias": self.output_bias,
            "cls.seq_relationship": self.next_sentence,
        }

    def call(
        self,
        tokens: Tokens,
        mlm_positions: tf.Tensor,
        cls_positions: tf.Tensor,
        key: tf.Tensor | None = None,
    ) -> PretrainingLogits:
        """Float32 logits, at the given positions [batch, count] alone."""
        masked, nsp = self.read(tokens, mlm_positions, cls_positions, key)
        mlm = tf.matmul(masked, self._output_table(), transpose_b=True)
        return PretrainingLogits(tf.cast(mlm, tf.float32) + self.output_bias, nsp)

    def read(
        self,
        tokens: Tokens,
        mlm_positions: tf.Tensor,
        cls_positions: tf.Tensor,
        key: tf.Tensor | None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """What `mlm_loss` takes, [batch * predictions, hidden], and the NSP logits."""
        read_at = tf.concat([mlm_positions, cls_positions], axis=1)
        states = self.encoder(tokens, read_at=read_at, key=key).hidden_states[-1]
        count, hidden = keras.ops.shape(mlm_positions)[1], self.shape.hidden_size
        masked = tf.reshape(states[:, :count], [-1, hidden])  # [batch * predictions, hidden]
        first = tf.reshape(states[:, count:], [-1, hidden])  # [batch * pairs, hidden]
        masked = self.transform_norm(ACTIVATIONS[self.shape.hidden_act](self.transform(masked)))
        return masked, tf.cast(self.next_sentence(self.encoder.pool(first)), tf.float32)

    def mlm_loss(self, masked: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each target's loss, and 1 where it is the best guess."""
        bias = tf.convert_to_tensor(self.output_bias)
        return tuple(vocabulary_loss(masked, self._output_table(), bias, targets))

    def _output_table(self) -> tf.Tensor:
        """Tied to the input's."""
        return tf.cast(tf.convert_to_tensor(self.encoder.embeddings.tokens), self.compute_dtype)

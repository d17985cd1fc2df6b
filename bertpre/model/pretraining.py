"""The encoder with the masked-LM head and, in a BERT, the next-sentence head."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bertpre.config import BertConfig
from bertpre.model.dropout import Key
from bertpre.model.encoder import Encoder, Tokens, embedding_norm
from bertpre.model.layers import ACTIVATIONS, Module
from bertpre.model.vocabulary_loss import Candidates, sampled_loss, vocabulary_loss
from bertpre.pretrained.families import family_of


class PretrainingLogits(NamedTuple):
    mlm: tf.Tensor  # [batch * predictions, vocabulary]
    nsp: tf.Tensor  # [batch * pairs, 2] zeros in a family without that head


class HeadlessModel(Module):
    """The encoder alone, with a pooler if transformers' `AutoModel` has one in its family."""

    def __init__(self, config: BertConfig, dtype: Any = "float32") -> None:
        super().__init__(config, dtype)
        has_pooler = "BertModel" in family_of(config).classes_with_pooler
        self.encoder = Encoder(config, dtype, has_pooler)


class PretrainingModel(Module):
    def __init__(self, config: BertConfig, dtype: Any = "float32") -> None:
        super().__init__(config, dtype)
        self.encoder = Encoder(config, dtype, has_pooler=config.has_nsp_head)
        self.mlm_dense = self.dense(config.hidden_size, config.embedding_width)
        self.mlm_norm = embedding_norm(self)
        self.mlm_bias = self.table(config.vocab_size)
        if config.has_nsp_head:
            self.nsp = self.dense(config.hidden_size, 2, "heads")

    def call(
        self,
        tokens: Tokens,
        mlm_positions: tf.Tensor,
        cls_positions: tf.Tensor,
        key: Key = None,
    ) -> PretrainingLogits:
        """Float32 logits, at the given positions [batch, count] alone."""
        masked, nsp = self.encode(tokens, mlm_positions, cls_positions, key)
        mlm = tf.matmul(masked, tf.cast(self._output_table(), masked.dtype), transpose_b=True)
        return PretrainingLogits(tf.cast(mlm, tf.float32) + self.mlm_bias, nsp)

    def encode(
        self,
        tokens: Tokens,
        mlm_positions: tf.Tensor,
        cls_positions: tf.Tensor,
        key: Key,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """What `mlm_loss` takes, [batch * predictions, embedding], and the NSP logits."""
        output_positions = tf.concat([mlm_positions, cls_positions], axis=1)
        states = self.encoder(tokens, output_positions=output_positions, key=key).hidden_states[-1]
        count, hidden = keras.ops.shape(mlm_positions)[1], self.config.hidden_size
        masked = tf.reshape(states[:, :count], [-1, hidden])  # [batch * predictions, hidden]
        first = tf.reshape(states[:, count:], [-1, hidden])  # [batch * pairs, hidden]
        activation = family_of(self.config).mlm_activation or self.config.hidden_act
        masked = self.mlm_norm(ACTIVATIONS[activation](self.mlm_dense(masked)))
        if not self.config.has_nsp_head:
            return masked, tf.zeros([keras.ops.shape(first)[0], 2])
        return masked, tf.cast(self.nsp(self.encoder.pool(first)), tf.float32)

    def mlm_loss(
        self, masked: tf.Tensor, targets: tf.Tensor, among: Candidates | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each target's loss, and 1 where it is the best guess."""
        bias = tf.convert_to_tensor(self.mlm_bias)
        if among:
            return sampled_loss(masked, self._output_table(), bias, targets, among)
        return tuple(vocabulary_loss(masked, self._output_table(), bias, targets))

    def _output_table(self) -> tf.Tensor:
        """Tied to the input's."""
        return tf.convert_to_tensor(self.encoder.embeddings.tokens)

"""Token, position and segment embeddings."""

from typing import Any

import tensorflow as tf

from bertpre.config import Architecture
from bertpre.model.parts import Part, dropout


class Embeddings(Part):
    def __init__(self, shape: Architecture, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.tokens = self.table(shape.vocab_size, shape.hidden_size)
        self.positions = self.table(shape.max_position_embeddings, shape.hidden_size)
        self.types = self.table(shape.type_vocab_size, shape.hidden_size)
        self.output_norm = self.norm()

    def members(self) -> dict[str, Any]:
        return {
            "word_embeddings.weight": self.tokens,
            "position_embeddings.weight": self.positions,
            "token_type_embeddings.weight": self.types,
            "LayerNorm": self.output_norm,
        }

    def call(
        self,
        token_ids: tf.Tensor,
        type_ids: tf.Tensor,
        position_ids: tf.Tensor,
        key: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Takes ids as [batch, length], and returns [batch * length, hidden]."""
        lookups = [(self.tokens, token_ids), (self.positions, position_ids), (self.types, type_ids)]
        summed = tf.add_n([tf.gather(table, tf.reshape(ids, [-1])) for table, ids in lookups])
        normed = tf.cast(self.output_norm(summed), self.compute_dtype)
        return dropout(normed, self.shape.hidden_dropout_prob, key)

"""Token, position and segment embeddings."""

from typing import Any

import numpy as np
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
        self.chosen: Any = None  # [chosen, hidden] rows that stand in for theirs in `tokens`

    def members(self) -> dict[str, Any]:
        return {
            "word_embeddings.weight": self.tokens,
            "position_embeddings.weight": self.positions,
            "token_type_embeddings.weight": self.types,
            "LayerNorm": self.output_norm,
        }

    def choose_rows(self, ids: np.ndarray) -> None:
        """Copies some rows of the token table into `chosen`, to be trained in the table's place.

        Moving a whole table is much of a small step, and a task's text uses little of it.
        """
        self.chosen = self.table(len(ids), self.shape.hidden_size)
        self.chosen.assign(self.tokens.numpy()[ids])
        self._places = np.full(self.shape.vocab_size, -1, np.int32)
        self._places[ids] = np.arange(len(ids))

    def whole_table(self) -> np.ndarray:
        """[vocabulary, hidden] With the chosen rows as they are now."""
        is_chosen = self._places[:, None] >= 0
        return np.where(is_chosen, self.chosen.numpy()[self._places], self.tokens.numpy())

    def _of_tokens(self, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(self.tokens, ids)
        if self.chosen is None:
            return rows
        places = tf.gather(self._places, ids)
        return tf.where(places[:, None] >= 0, tf.gather(self.chosen, tf.maximum(places, 0)), rows)

    def call(
        self,
        token_ids: tf.Tensor,
        type_ids: tf.Tensor,
        position_ids: tf.Tensor,
        key: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Takes ids as [batch, length], and returns [batch * length, hidden]."""
        tokens, types, positions = (
            tf.reshape(x, [-1]) for x in (token_ids, type_ids, position_ids)
        )
        summed = tf.add_n(
            [
                self._of_tokens(tokens),
                tf.gather(self.positions, positions),
                tf.gather(self.types, types),
            ]
        )
        normed = tf.cast(self.output_norm(summed), self.compute_dtype)
        return dropout(normed, self.shape.hidden_dropout_prob, key)

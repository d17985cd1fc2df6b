"""Multi-head attention."""

from typing import Any

import keras
import tensorflow as tf

from bertpre.config import Architecture
from bertpre.model.parts import Part, dropout


def attention_bias(query_sequences: tf.Tensor, key_sequences: tf.Tensor) -> tf.Tensor:
    """[batch, 1, queries, keys] Each token sees its own pair alone, and none sees padding."""
    own = tf.maximum(query_sequences, 1)  # padding looks at the first pair, as in transformers
    return tf.where(own[:, None, :, None] == key_sequences[:, None, None, :], 0.0, -1e9)


class Attention(Part):
    def __init__(self, shape: Architecture, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.query = self.dense(shape.hidden_size, shape.hidden_size)
        self.key = self.dense(shape.hidden_size, shape.hidden_size)
        self.value = self.dense(shape.hidden_size, shape.hidden_size)

    def members(self) -> dict[str, Any]:
        return {"query": self.query, "key": self.key, "value": self.value}

    def call(
        self, readers: tf.Tensor, states: tf.Tensor, bias: tf.Tensor, key: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`readers` [batch * queries, hidden] attend to `states` [batch * length, hidden]."""
        shape, batch = self.shape, keras.ops.shape(bias)[0]

        def by_head(x: tf.Tensor) -> tf.Tensor:
            x = tf.reshape(x, [batch, -1, shape.num_attention_heads, shape.head_size])
            return tf.transpose(x, [0, 2, 1, 3])  # [batch, heads, length, head_size]

        queries = by_head(self.query(readers) * shape.head_size**-0.5)
        scores = tf.matmul(queries, by_head(self.key(states)), transpose_b=True)
        weights = tf.nn.softmax(tf.cast(scores, tf.float32) + bias)  # [batch, heads, queries, keys]
        kept = dropout(tf.cast(weights, scores.dtype), shape.attention_probs_dropout_prob, key)
        context = tf.transpose(kept @ by_head(self.value(states)), [0, 2, 1, 3])
        return tf.reshape(context, [-1, shape.hidden_size]), weights  # [batch * queries, hidden]

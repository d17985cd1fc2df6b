"""BERT's encoder: embeddings, a stack of post-norm layers, and the pooler."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bertpre.config import Architecture
from bertpre.model.attention import Attention, attention_bias
from bertpre.model.embeddings import Embeddings
from bertpre.model.parts import ACTIVATIONS, Part, dropout, split_key


class Tokens(NamedTuple):
    """Each field is [batch, length]."""

    token_ids: tf.Tensor
    type_ids: tf.Tensor
    position_ids: tf.Tensor
    sequence_ids: tf.Tensor  # which of the row's pairs, from 1; 0 is padding

    @classmethod
    def padded(cls, token_ids: Any, attention_mask: Any, type_ids: Any) -> "Tokens":
        """One sequence a row, as transformers takes it."""
        token_ids, mask, type_ids = (
            tf.cast(x, tf.int32) for x in (token_ids, attention_mask, type_ids)
        )
        positions = tf.zeros_like(token_ids) + tf.range(tf.shape(token_ids)[1])
        return cls(token_ids, type_ids, positions, mask)


class Encoded(NamedTuple):
    """A compiled function computes only the entries that it goes on to use."""

    hidden_states: list[tf.Tensor]  # the embeddings, then each layer: [batch, length, hidden]
    attentions: list[tf.Tensor]  # each layer: [batch, heads, length, length]


class EncoderLayer(Part):
    def __init__(self, shape: Architecture, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.attention = Attention(shape, dtype)
        self.attention_output = self.dense(shape.hidden_size, shape.hidden_size)
        self.attention_norm = self.norm()
        self.expand = self.dense(shape.hidden_size, shape.intermediate_size)
        self.contract = self.dense(shape.intermediate_size, shape.hidden_size)
        self.output_norm = self.norm()

    def members(self) -> dict[str, Any]:
        return {
            "attention.self": self.attention,
            "attention.output.dense": self.attention_output,
            "attention.output.LayerNorm": self.attention_norm,
            "intermediate.dense": self.expand,
            "output.dense": self.contract,
            "output.LayerNorm": self.output_norm,
        }

    def call(
        self, readers: tf.Tensor, states: tf.Tensor, bias: tf.Tensor, key: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The new states of `readers`, which are all of `states` or some of them."""
        keys, rate = split_key(key, 3), self.shape.hidden_dropout_prob
        context, weights = self.attention(readers, states, bias, key=keys[0])
        x = self.attention_norm(readers + dropout(self.attention_output(context), rate, keys[1]))
        inner = ACTIVATIONS[self.shape.hidden_act](self.expand(x))
        return self.output_norm(x + dropout(self.contract(inner), rate, keys[2])), weights


class Encoder(Part):
    def __init__(self, shape: Architecture, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype)
        self.embeddings = Embeddings(shape, dtype)
        self.stack = [EncoderLayer(shape, dtype) for _ in range(shape.num_hidden_layers)]
        self.pooler = self.dense(shape.hidden_size, shape.hidden_size)
        self.recompute = False  # run each layer again in the backward pass, to save memory

    def members(self) -> dict[str, Any]:
        stack = {f"encoder.layer.{index}": layer for index, layer in enumerate(self.stack)}
        return {"embeddings": self.embeddings, **stack, "pooler.dense": self.pooler}

    def call(
        self, tokens: Tokens, read_at: tf.Tensor | None = None, key: tf.Tensor | None = None
    ) -> Encoded:
        """With `read_at` [batch, count], the last layer is computed at those positions alone."""
        batch, length = keras.ops.shape(tokens.token_ids)
        keys = split_key(key, 1 + len(self.stack))
        states = self.embeddings(*tokens[:3], key=keys[0])  # [batch * length, hidden]
        bias = attention_bias(tokens.sequence_ids, tokens.sequence_ids)
        all_states, attentions = [states], []
        for layer, layer_key in zip(self.stack, keys[1:], strict=True):
            readers = states
            if read_at is not None and layer is self.stack[-1]:
                flat = tf.reshape(read_at + length * tf.range(batch)[:, None], [-1])
                readers = tf.gather(states, flat)  # [batch * count, hidden]
                sequences = tf.gather(tf.reshape(tokens.sequence_ids, [-1]), flat)
                bias = attention_bias(tf.reshape(sequences, [batch, -1]), tokens.sequence_ids)
            states, weights = self._run(layer, readers, states, bias, layer_key)
            all_states.append(states)
            attentions.append(weights)
        by_row = [tf.reshape(x, [batch, -1, self.shape.hidden_size]) for x in all_states]
        return Encoded(by_row, attentions)

    def _run(
        self, layer: EncoderLayer, readers: tf.Tensor, states: tf.Tensor, bias: tf.Tensor, key: Any
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        if not self.recompute:
            return layer(readers, states, bias, key=key)
        again = tf.recompute_grad(lambda r, s: layer(r, s, bias, key=key)[0])
        return again(readers, states), None

    def pool(self, cls_states: tf.Tensor) -> tf.Tensor:
        return tf.tanh(self.pooler(cls_states))

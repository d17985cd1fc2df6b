"""The encoder of every family: embeddings, a stack of post-norm layers, and the pooler."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bertpre.config import BertConfig
from bertpre.model.dropout import Key, dropout, split_key
from bertpre.model.layers import ACTIVATIONS, Module
from bertpre.model.operations import LayerNormalization, product, project
from bertpre.pretrained.families import family_of


class Tokens(NamedTuple):
    """Each field is [batch, length]."""

    token_ids: tf.Tensor
    type_ids: tf.Tensor
    position_ids: tf.Tensor
    sequence_ids: tf.Tensor  # which of the sequence's packed pairs, from 1; 0 is padding

    @classmethod
    def padded(cls, token_ids: Any, attention_mask: Any, type_ids: Any = None) -> "Tokens":
        """One sequence a row, as transformers takes it."""
        if type_ids is None:
            type_ids = tf.zeros_like(token_ids)
        token_ids, mask, type_ids = (
            tf.cast(x, tf.int32) for x in (token_ids, attention_mask, type_ids)
        )
        positions = tf.zeros_like(token_ids) + tf.range(tf.shape(token_ids)[1])
        return cls(token_ids, type_ids, positions, mask)


class Encoded(NamedTuple):
    """A compiled function computes only the entries that it goes on to use."""

    hidden_states: list[tf.Tensor]  # the embeddings, then each layer: [batch, length, hidden]
    attentions: list[tf.Tensor]  # each layer: [batch, heads, length, length]


def _by_position(x: tf.Tensor) -> tf.Tensor:
    """[batch, length] as [length * batch], the order of tokens inside the encoder.

    The heads of all sequences then lie at one stride, and a GPU multiplies them without a copy.
    """
    return tf.reshape(tf.transpose(x), [-1])


def embedding_norm(owner: Module) -> Any:
    """Like `Module.norm`, at the width of the embeddings."""
    layer = LayerNormalization(epsilon=owner.config.layer_norm_eps, dtype=owner.dtype_policy)
    return owner.declare(layer, "vectors", None, owner.config.embedding_width)


class Embeddings(Module):
    def __init__(self, config: BertConfig, dtype: Any) -> None:
        super().__init__(config, dtype)
        width, hidden = config.embedding_width, config.hidden_size
        self.tokens = self.table(config.vocab_size, width)
        self.positions = self.table(config.max_position_embeddings, width)
        self.types = self.table(config.type_vocab_size, width) if config.type_vocab_size else None
        self.output_norm = embedding_norm(self)
        self.projection = self.dense(width, hidden) if width != hidden else None
        self._chosen: Any = None  # [chosen, hidden] rows that stand in for theirs in `tokens`

    def choose_rows(self, ids: np.ndarray) -> keras.Variable:
        """A copy of some rows of the token table, which is used and trained in their place.

        Updating a whole table is much of a small step, and a task's text uses little of it.
        """
        self._chosen = self.table(len(ids), self.config.embedding_width)
        self._places = np.full(self.config.vocab_size, -1, np.int32)
        self._places[ids] = np.arange(len(ids))
        return self._chosen

    def whole_table(self) -> np.ndarray:
        """[vocabulary, hidden] With the chosen rows as they are now."""
        is_chosen = self._places[:, None] >= 0
        return np.where(is_chosen, self._chosen.numpy()[self._places], self.tokens.numpy())

    def _of_tokens(self, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(self.tokens, ids)
        if self._chosen is None:
            return rows
        places = tf.gather(self._places, ids)
        return tf.where(places[:, None] >= 0, tf.gather(self._chosen, tf.maximum(places, 0)), rows)

    def call(
        self,
        token_ids: tf.Tensor,
        type_ids: tf.Tensor,
        position_ids: tf.Tensor,
        key: Key = None,
    ) -> tf.Tensor:
        """Takes ids as [batch, length], and returns [length * batch, hidden]."""
        tokens, types, positions = map(_by_position, (token_ids, type_ids, position_ids))
        rows = [self._of_tokens(tokens), tf.gather(self.positions, positions)]
        if self.types is not None:
            has_segments = self.config.type_vocab_size > 1  # or both texts share the one row
            rows.append(tf.gather(self.types, types if has_segments else tf.zeros_like(types)))
        x = tf.cast(self.output_norm(tf.add_n(rows)), self.compute_dtype)
        x = dropout(x, self.config.hidden_dropout_prob, key, keras.ops.shape(token_ids)[0])
        return x if self.projection is None else self.projection(x)


def attention_bias(query_sequences: tf.Tensor, key_sequences: tf.Tensor) -> tf.Tensor:
    """[batch, 1, queries, keys] Each token sees its own pair alone, and none sees padding."""
    own = tf.maximum(query_sequences, 1)  # padding looks at the first pair, as in transformers
    return tf.where(own[:, None, :, None] == key_sequences[:, None, None, :], 0.0, -1e9)


class Attention(Module):
    def __init__(self, config: BertConfig, dtype: Any) -> None:
        super().__init__(config, dtype)
        self.query = self.dense(config.hidden_size, config.hidden_size)
        self.key = self.dense(config.hidden_size, config.hidden_size)
        self.value = self.dense(config.hidden_size, config.hidden_size)

    def call(
        self, queries: tf.Tensor, states: tf.Tensor, bias: tf.Tensor, key: Key = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`queries` [queries * batch, hidden] attend to `states` [length * batch, hidden]."""
        config, batch = self.config, keras.ops.shape(bias)[0]
        heads, head_size = config.num_attention_heads, config.head_size

        def by_head(x: tf.Tensor) -> tf.Tensor:
            x = tf.reshape(x, [-1, batch * heads, head_size])
            return tf.transpose(x, [1, 0, 2])  # [batch * heads, length, head_size]

        keys, values = map(by_head, project(states, [self.key, self.value]))
        scores = product(by_head(self.query(queries)), keys, transpose_b=True) * head_size**-0.5
        scores = tf.reshape(scores, [batch, heads, *keras.ops.shape(scores)[1:]])
        weights = tf.nn.softmax(tf.cast(scores, tf.float32) + bias)  # [batch, heads, queries, keys]
        kept = dropout(tf.cast(weights, scores.dtype), config.attention_probs_dropout_prob, key)
        kept = tf.reshape(kept, [batch * heads, *keras.ops.shape(kept)[2:]])
        context = tf.transpose(product(kept, values), [1, 0, 2])
        return tf.reshape(context, [-1, config.hidden_size]), weights  # [queries * batch, hidden]


class EncoderLayer(Module):
    def __init__(self, config: BertConfig, dtype: Any) -> None:
        super().__init__(config, dtype)
        self.attention = Attention(config, dtype)
        self.attention_output = self.dense(config.hidden_size, config.hidden_size)
        self.attention_norm = self.norm()
        self.intermediate = self.dense(config.hidden_size, config.intermediate_size)
        self.feed_forward_output = self.dense(config.intermediate_size, config.hidden_size)
        self.output_norm = self.norm()

    def call(
        self, queries: tf.Tensor, states: tf.Tensor, bias: tf.Tensor, key: Key = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The new states of `queries`, which are all of `states` or some of them."""
        keys, batch = split_key(key, 3), keras.ops.shape(bias)[0]
        probability = self.config.hidden_dropout_prob
        context, weights = self.attention(queries, states, bias, key=keys[0])
        attended = dropout(self.attention_output(context), probability, keys[1], batch)
        x = self.attention_norm(queries + attended)
        inner = ACTIVATIONS[self.config.hidden_act](self.intermediate(x))
        output = dropout(self.feed_forward_output(inner), probability, keys[2], batch)
        return self.output_norm(x + output), weights


class Encoder(Module):
    def __init__(self, config: BertConfig, dtype: Any = "float32", has_pooler: bool = True) -> None:
        super().__init__(config, dtype)
        self.embeddings = Embeddings(config, dtype)
        self.layers = [EncoderLayer(config, dtype) for _ in range(config.num_hidden_layers)]
        if has_pooler:
            self.pooler = self.dense(config.hidden_size, config.hidden_size, "heads")
        self.recompute = False  # run each layer again in the backward pass, to save memory

    def call(
        self, tokens: Tokens, output_positions: tf.Tensor | None = None, key: Key = None
    ) -> Encoded:
        """With `output_positions` [batch, count], the last layer is computed there alone."""
        batch = keras.ops.shape(tokens.token_ids)[0]
        keys = split_key(key, 1 + len(self.layers))
        states = self.embeddings(*tokens[:3], key=keys[0])  # [length * batch, hidden]
        bias = attention_bias(tokens.sequence_ids, tokens.sequence_ids)
        all_states, attentions = [states], []
        for layer, layer_key in zip(self.layers, keys[1:], strict=True):
            queries = states
            if output_positions is not None and layer is self.layers[-1]:
                flat = _by_position(output_positions * batch + tf.range(batch)[:, None])
                queries = tf.gather(states, flat)  # [count * batch, hidden]
                sequences = tf.gather(tokens.sequence_ids, output_positions, batch_dims=1)
                bias = attention_bias(sequences, tokens.sequence_ids)
            states, weights = self._run(layer, queries, states, bias, layer_key)
            all_states.append(states)
            attentions.append(weights)
        by_position = (tf.reshape(x, [-1, batch, self.config.hidden_size]) for x in all_states)
        return Encoded([tf.transpose(x, [1, 0, 2]) for x in by_position], attentions)

    def _run(
        self, layer: EncoderLayer, queries: tf.Tensor, states: tf.Tensor, bias: tf.Tensor, key: Any
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        if not self.recompute:
            return layer(queries, states, bias, key=key)
        again = tf.recompute_grad(lambda r, s: layer(r, s, bias, key=key)[0])
        return again(queries, states), None

    def pool(self, cls_states: tf.Tensor) -> tf.Tensor:
        activation = family_of(self.config).pooler_activation
        return (ACTIVATIONS | {"tanh": tf.tanh})[activation](self.pooler(cls_states))

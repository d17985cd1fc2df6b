"""The encoder with a task's head, and the heads that the tasks share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bertpre.config import BertConfig
from bertpre.model.dropout import Key, dropout, split_key
from bertpre.model.encoder import Encoder, Tokens
from bertpre.model.layers import Module

_CNN_WIDTHS, _CNN_FILTERS = (1, 3, 5), 128


class Features(NamedTuple):
    """What a head is given."""

    states: Any  # [batch, length, hidden]
    pooled: Any  # [batch, hidden] None unless the head `reads_pooled`
    mask: Any  # [batch, length] 0 for padding


class Head(Module):
    """Made of Keras's own layers and `keras.ops`, so that the Keras export can hold it as it is."""

    reads_only_cls = False  # then the last layer is computed at `[CLS]` alone
    reads_pooled = False  # otherwise a model's files need no pooler

    def logits(self, features: Features, drop: Callable[[Any], Any]) -> Any:
        """In float32. `drop` applies dropout."""
        raise NotImplementedError


class LinearHead(Head):
    """The family's own: the pooler is the dense layer and the activation before it."""

    reads_only_cls = True
    reads_pooled = True

    def __init__(self, config: BertConfig, outputs: int, dtype: Any) -> None:
        super().__init__(config, dtype)
        options = {"dtype": "float32", "name": "classifier"}
        self.classifier = self.dense(config.hidden_size, outputs, "heads", **options)

    def logits(self, features: Features, drop: Callable[[Any], Any]) -> Any:
        return self.classifier(drop(features.pooled))


class CnnHead(Head):
    """Each filter's largest response over the tokens, which padding does not change."""

    def __init__(self, config: BertConfig, outputs: int, dtype: Any) -> None:
        super().__init__(config, dtype)
        options = {"padding": "same", "activation": "relu", "dtype": dtype}
        convolutions = (
            keras.layers.Conv1D(_CNN_FILTERS, width, name=f"cnn_{index}", **options)
            for index, width in enumerate(_CNN_WIDTHS)
        )
        self.cnn = [self.declare(x, "heads", None, None, config.hidden_size) for x in convolutions]
        options = {"dtype": "float32", "name": "cnn_classifier"}
        self.cnn_classifier = self.dense(_CNN_FILTERS * len(self.cnn), outputs, "heads", **options)

    def logits(self, features: Features, drop: Callable[[Any], Any]) -> Any:
        states, ops = features.states, keras.ops
        real = ops.cast(ops.expand_dims(features.mask, -1), states.dtype)  # [batch, length, 1]
        responses = ops.concatenate([layer(states * real) * real for layer in self.cnn], axis=-1)
        return self.cnn_classifier(drop(ops.max(responses, axis=1)))


class TokenHead(Head):
    def __init__(self, config: BertConfig, outputs: int, dtype: Any) -> None:
        super().__init__(config, dtype)
        options = {"dtype": "float32", "name": "classifier"}
        self.classifier = self.dense(config.hidden_size, outputs, "heads", **options)

    def logits(self, features: Features, drop: Callable[[Any], Any]) -> Any:
        return self.classifier(drop(features.states))  # [batch, length, labels]


class SpanHead(Head):
    def __init__(self, config: BertConfig, dtype: Any) -> None:
        super().__init__(config, dtype)
        options = {"dtype": "float32", "name": "qa_outputs"}
        self.qa_outputs = self.dense(config.hidden_size, 2, "heads", **options)

    def logits(self, features: Features, drop: Callable[[Any], Any]) -> Any:
        return self.qa_outputs(features.states)  # [batch, length, 2] for the start and the end


class PoolingHead(Head):
    """A text's vector. It has no weights."""

    def __init__(self, config: BertConfig, pooling: str, normalize: bool, dtype: Any) -> None:
        super().__init__(config, dtype)
        self._pooling, self._normalize = pooling, normalize
        self.reads_only_cls = pooling == "cls"

    def logits(self, features: Features, drop: Callable[[Any], Any]) -> Any:
        ops = keras.ops
        states = ops.cast(features.states, "float32")
        real = ops.cast(ops.expand_dims(features.mask, -1), "float32")  # [batch, length, 1]
        if self._pooling == "mean":
            vectors = ops.sum(states * real, axis=1) / ops.maximum(ops.sum(real, axis=1), 1.0)
        elif self._pooling == "max":
            vectors = ops.max(states + 1e4 * (real - 1), axis=1)
        else:
            vectors = states[:, 0]
        if not self._normalize:
            return vectors
        return vectors * ops.rsqrt(ops.sum(vectors * vectors, axis=1, keepdims=True) + 1e-24)


HEADS = {"linear": LinearHead, "cnn": CnnHead}


class TaskModel(Module):
    def __init__(self, config: BertConfig, head: Head, dtype: Any = "float32") -> None:
        super().__init__(config, dtype)
        self.encoder = Encoder(config, dtype)
        self.head = head

    def call(self, tokens: Tokens, key: Key = None) -> tf.Tensor:
        encoder_key, head_key = split_key(key, 2)
        positions = tf.zeros_like(tokens.token_ids[:, :1]) if self.head.reads_only_cls else None
        states = self.encoder(tokens, output_positions=positions, key=encoder_key).hidden_states[-1]
        pooled = self.encoder.pool(states[:, 0]) if self.head.reads_pooled else None
        features = Features(states, pooled, tokens.sequence_ids)
        probability = self.config.hidden_dropout_prob
        return self.head.logits(features, lambda x: dropout(x, probability, head_key))

    def by_text(self, tokens: Tokens, texts: int, key: Key = None) -> tf.Tensor:
        """[batch, texts, hidden] For a pooling head, and so many texts packed in each sequence."""
        states, vectors = self.encoder(tokens, key=key).hidden_states[-1], []
        for number in range(1, texts + 1):
            own, read = tf.cast(tokens.sequence_ids == number, tf.int32), states
            if self.head.reads_only_cls:
                read = tf.gather(states, tf.argmax(own, axis=1)[:, None], batch_dims=1)
            vectors.append(self.head.logits(Features(read, None, own), lambda x: x))
        return tf.stack(vectors, axis=1)

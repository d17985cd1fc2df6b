"""The TensorFlow back end: for the compiled step, for long inputs, and for ONNX.

Dropout is stateless. Keras's own draws the same mask on every replica, and cannot resume.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from bertpre.models.architecture import LONGEST_WHOLE, Array, ScoringOps, Shapes, Tokens, Weights
from bertpre.models.attention import Attention, rotated
from bertpre.models.kernels import Candidates, layer_norm, project, sampled_loss, vocabulary_loss
from bertpre.models.tensorflow_private import is_compiled

# A key [batch, 2] has a row for each sequence, so a mask does not depend on the micro-batches.
Key: TypeAlias = tf.Tensor | None  # None turns dropout off

_ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    # Spelled with erf, because Keras's own exact GELU does not convert to ONNX.
    "gelu": lambda x: 0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5))),
    "gelu_new": lambda x: tf.nn.gelu(x, approximate=True),
    "relu": tf.nn.relu,
    "silu": lambda x: x * tf.sigmoid(x),
    "tanh": tf.tanh,
}
_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # times 2**32


def _hash(counter: tf.Tensor, first: Any, second: Any) -> tf.Tensor:
    """MurmurHash3's last mix, with a word of the key before each half. All are uint32."""

    def folded(x: tf.Tensor, bits: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, np.uint32(bits)))

    x = folded(counter * _GOLDEN_RATIO + first, 16) * np.uint32(0x85EBCA6B)
    return folded((folded(x, 13) + second) * np.uint32(0xC2B2AE35), 16)


def _count_to(size: Any) -> tf.Tensor:
    return tf.cast(tf.range(size), tf.uint32)


def sequence_keys(seed: int, step: tf.Tensor, first: tf.Tensor, count: Any) -> tf.Tensor:
    """[count, 2] for the sequences from `first` on, numbered within the step's whole batch."""
    of_step = _hash(_count_to(2), np.uint32(seed), tf.cast(step, tf.uint32))
    numbers = tf.cast(first, tf.uint32) + _count_to(count)
    return _hash(numbers[:, None], of_step, of_step[::-1])


def _by_position(x: tf.Tensor) -> tf.Tensor:
    """[batch, length] as [length * batch], the order of tokens inside the encoder.

    The heads of all sequences then lie at one stride, and a GPU multiplies them without a copy.
    """
    return tf.reshape(tf.transpose(x), [-1])


class Parameter(NamedTuple):
    variable: tf.Variable
    role: str  # as in `Weight`


class Network:
    """A model's weights as variables. A kernel is kept as [inputs, outputs], as Keras keeps it."""

    def __init__(self, shapes: Shapes, precision: str = "float32", recompute: bool = False) -> None:
        """With `recompute`, each layer runs again in the backward pass, to save memory."""
        self.shapes, self.precision, self.recompute = shapes, precision, recompute
        self.variables = {
            name: tf.Variable(tf.zeros(weight.shape[:: -1 if self._is_kernel(name) else 1]))
            for name, weight in shapes.items()
        }
        self.fuses_attention = False  # in compiled functions that are traced from now on
        self._chosen: dict[str, tuple[np.ndarray, tf.Variable]] = {}  # ids, and their rows

    @classmethod
    def of(cls, shapes: Shapes, weights: Weights, precision: str = "float32") -> Self:
        network = cls(shapes, precision)
        network.set_weights(weights)
        return network

    def _is_kernel(self, name: str) -> bool:
        return self.shapes[name].role in ("matrices", "heads")

    def _flipped(self, name: str, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.T) if self._is_kernel(name) else array

    def choose_rows(self, table: str, ids: np.ndarray) -> None:
        """A copy of these rows of a table is used and trained in their place.

        Updating a whole table is much of a small step, and a task's text uses little of it.
        """
        self._chosen[table] = ids, tf.Variable(tf.zeros([len(ids), self.shapes[table].shape[1]]))

    def look_up(self, table: str, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(self.variables[table], ids)
        if table not in self._chosen:
            return rows
        chosen_ids, chosen_rows = self._chosen[table]
        places = np.full(self.shapes[table].shape[0], -1, np.int32)
        places[chosen_ids] = np.arange(len(chosen_ids))
        found = tf.gather(places, ids)
        return tf.where(found[:, None] >= 0, tf.gather(chosen_rows, tf.maximum(found, 0)), rows)

    def parameters(self) -> dict[str, Parameter]:
        """By the name of the weight that each is, or is part of."""
        variables = self.variables | {name: rows for name, (_, rows) in self._chosen.items()}
        return {name: Parameter(x, self.shapes[name].role) for name, x in variables.items()}

    def get_weights(self) -> Weights:
        weights = {name: self._flipped(name, x.numpy()) for name, x in self.variables.items()}
        for name, (ids, rows) in self._chosen.items():
            weights[name][ids] = rows.numpy()
        return weights

    def set_weights(self, weights: Weights) -> None:
        for name, variable in self.variables.items():
            variable.assign(self._flipped(name, weights[name]))
        for name, (ids, rows) in self._chosen.items():
            rows.assign(weights[name][ids])

    def function(
        self, function: Callable[[Any, Any], Any], compiled: bool, waits: bool = True
    ) -> Callable[[Any], Any]:
        """`function(ops, inputs)` without dropout. If it `waits`, it returns NumPy's arrays.

        XLA compiles each shape of input. Unless `compiled`, one graph serves all short `Tokens`,
        and another all long ones.
        """
        any_shape = [Tokens(*[tf.TensorSpec([None, None], tf.int32)] * 4)]

        @functools.cache
        def traced(is_long: bool) -> Any:
            return tf.function(
                lambda inputs: function(TensorFlowOps(self, is_long=is_long), inputs),
                input_signature=None if compiled else any_shape,
                jit_compile=compiled,
                autograph=False,
            )

        def run(inputs: Any) -> Any:
            outputs = traced(inputs[0].shape[1] > LONGEST_WHOLE)(inputs)
            return tf.nest.map_structure(lambda x: x.numpy(), outputs) if waits else outputs

        return run


@dataclasses.dataclass(frozen=True)
class TensorFlowOps(ScoringOps):
    """States are [length * batch, hidden]."""

    network: Network
    key: Key = None
    among: Candidates | None = None  # the tokens that stand for the vocabulary in the softmax
    is_long: bool = False  # says how to attend, where the length is unknown while tracing

    def _weights(self, names: Sequence[str], kind: str) -> list[tf.Variable]:
        variables = self.network.variables
        return [variables[f"{name}.{kind}"] for name in names if f"{name}.{kind}" in variables]

    def embed(self, table: str, ids: Array) -> Array:
        return self.network.look_up(table, _by_position(ids))

    def dense(self, name: str, x: Array) -> Array:
        return self.denses([name], x)[0]

    def denses(self, names: Sequence[str], x: Array) -> list[Array]:
        return project(x, self._weights(names, "weight"), self._weights(names, "bias"))

    def convolution(self, name: str, x: Array) -> Array:
        kernel, bias = (
            tf.cast(*self._weights([name], kind), x.dtype) for kind in ("weight", "bias")
        )
        return tf.nn.conv1d(x, kernel, 1, "SAME") + bias

    def norm(self, name: str, x: Array, epsilon: float) -> Array:
        (gain,) = self._weights([name], "weight")
        (bias,) = self._weights([name], "bias") or [tf.zeros(gain.shape)]
        return self.in_precision(layer_norm(x, gain, bias, epsilon))

    def in_precision(self, x: Array) -> Array:
        return tf.cast(x, self.network.precision)

    def activation(self, kind: str, x: Array) -> Array:
        return _ACTIVATIONS[kind](x)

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
        batch, hidden = keras.ops.shape(tokens.token_ids)[0], projections[0].shape[-1]
        projections = [tf.reshape(x, [-1, batch, heads, hidden // heads]) for x in projections]
        texts, places = tokens.sequence_ids, tokens.position_ids
        own, own_places = (
            x if query_positions is None else tf.gather(x, query_positions, batch_dims=1)
            for x in (texts, places)
        )
        if theta:
            projections[0] = rotated(projections[0], own_places, theta)
            projections[1] = rotated(projections[1], places, theta)

        def drop(weights: tf.Tensor, block: Any) -> tf.Tensor:
            return (self if block is None else self.fold(block)).dropout(weights, dropout)

        is_fused = self.network.fuses_attention and is_compiled() and texts.shape.is_fully_defined()
        attention = Attention(drop, is_fused)
        length = texts.shape[1] or (math.inf if self.is_long else 0)
        if window and length > 4 * window:
            context = attention.in_windows(projections, texts, window)
        elif window is None and length > LONGEST_WHOLE and not is_fused:
            context = attention.in_blocks(projections, own, texts)
        else:
            context = attention.whole(projections, own, texts, window)
        return tf.reshape(context, [-1, hidden])  # [queries * batch, hidden]

    def gather(self, states: Array, positions: Array) -> Array:
        batch = keras.ops.shape(positions)[0]
        return tf.gather(states, _by_position(positions * batch + tf.range(batch)[:, None]))

    def by_sequence(self, states: Array, tokens: Tokens) -> Array:
        batch = keras.ops.shape(tokens.token_ids)[0]
        return tf.transpose(tf.reshape(states, [-1, batch, states.shape[-1]]), [1, 0, 2])

    def dropout(self, x: Array, probability: float) -> Array:
        """`x` is [length * batch, hidden], or has more axes with the batch first."""
        if self.key is None or not probability:
            return x
        places = _count_to(tf.size(x) // tf.shape(self.key)[0])  # within a sequence
        places = tf.reshape(places, [-1, 1, x.shape[1]]) if len(x.shape) == 2 else places[None]
        draws = _hash(places, self.key[:, :1], self.key[:, 1:])  # [..., batch, places]
        kept = tf.reshape(draws >= np.uint32(probability * 2**32), tf.shape(x))
        return x * tf.cast(kept, x.dtype) * (1 / (1 - probability))

    def fold(self, index: int) -> Self:
        if self.key is None:
            return self
        key = _hash(tf.cast(index, tf.uint32), self.key, self.key[:, ::-1])
        return dataclasses.replace(self, key=key)

    def repeated(self, count: Any) -> Self:
        """For examples of `count` sequences each. The first of them keeps the example's key."""
        if self.key is None:
            return self
        keys = self.key[:, None] + _count_to(count)[:, None] * _GOLDEN_RATIO
        return dataclasses.replace(self, key=tf.reshape(keys, [-1, 2]))

    def layer(self, function: Callable[..., Array], *states: Array) -> Array:
        if not self.network.recompute:
            return function(*states)
        return tf.recompute_grad(lambda *inputs: function(*inputs))(*states)

    def cast(self, x: Array, dtype: Any) -> Array:
        return tf.cast(x, dtype)

    def sum(self, x: Array, axis: int | None = None) -> Array:
        return tf.reduce_sum(x, axis)

    def max(self, x: Array, axis: int) -> Array:
        return tf.reduce_max(x, axis)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return tf.concat(arrays, axis)

    def flatten(self, x: Array) -> Array:
        return tf.reshape(x, [-1, *x.shape[2:]])

    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        return losses, tf.cast(tf.argmax(logits, 1, tf.int32) == targets, tf.float32)

    def vocabulary_loss(
        self, table: str, bias: str, states: Array, targets: Array
    ) -> tuple[Array, Array]:
        rows, biases = (tf.convert_to_tensor(self.network.variables[x]) for x in (table, bias))
        if self.among:
            return sampled_loss(states, rows, biases, targets, self.among)
        return tuple(vocabulary_loss(states, rows, biases, targets))

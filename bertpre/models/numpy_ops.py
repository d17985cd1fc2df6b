"""The NumPy back end. It starts at once, so it runs short inputs, and checks exports."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from bertpre.models.architecture import (
    LONGEST_WHOLE,
    QUERY_BLOCK,
    Array,
    ScoringOps,
    Tokens,
    Weights,
    rotate,
)

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gelu": lambda x: 0.5 * x * (1 + special.erf(x * math.sqrt(0.5))),
    "gelu_new": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
}


class NumpyOps(ScoringOps):
    """States are [batch, length, hidden], in float32. There is no dropout."""

    def __init__(self, weights: Weights, attentions: list[np.ndarray] | None = None) -> None:
        """Each layer's attention weights [batch, heads, queries, keys] go into `attentions`."""
        self._weights, self._attentions = weights, attentions

    def embed(self, table: str, ids: Array) -> Array:
        return self._weights[table][ids]

    def decode(self, matrix: str, bias: str, x: Array) -> Array:
        """`x @ matrix.T + bias`. With the token table, those are the vocabulary's logits."""
        rows = x.reshape(-1, x.shape[-1]) @ self._weights[matrix].T  # one large product
        rows += self._weights.get(bias, 0)
        return rows.reshape(*x.shape[:-1], -1)

    def dense(self, name: str, x: Array) -> Array:
        return self.decode(f"{name}.weight", f"{name}.bias", x)

    def convolution(self, name: str, x: Array) -> Array:
        kernel = self._weights[f"{name}.weight"]  # [filters, hidden, width]
        width = kernel.shape[2]
        padded = np.pad(x, [(0, 0), (width // 2, width // 2), (0, 0)])
        spans = np.lib.stride_tricks.sliding_window_view(padded, width, axis=1)
        return np.tensordot(spans, kernel, ((2, 3), (1, 2))) + self._weights[f"{name}.bias"]

    def norm(self, name: str, x: Array, epsilon: float) -> Array:
        x = x - x.mean(axis=-1, keepdims=True)
        x /= np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)
        return x * self._weights[f"{name}.weight"] + self._weights.get(f"{name}.bias", 0)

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
        queries, keys, values = (
            x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in projections
        )  # [batch, heads, length, head_size]
        texts, places = tokens.sequence_ids, tokens.position_ids
        own, own_places = (
            x if query_positions is None else self.gather(x, query_positions)
            for x in (texts, places)
        )
        if theta:
            queries = rotate(np, queries, own_places[:, None, :, None].astype(np.float32), theta)
            keys = rotate(np, keys, places[:, None, :, None].astype(np.float32), theta)
        (count, size), length, contexts = queries.shape[2:], keys.shape[2], []
        is_whole = length <= LONGEST_WHOLE or self._attentions is not None
        for first in range(0, count, block := count if is_whole else QUERY_BLOCK):
            rows, reach = slice(first, first + block), length if window is None else window
            near = slice(max(0, first - reach), first + block + reach)
            sees = np.maximum(own, 1)[:, None, rows, None] == texts[:, None, None, near]
            if window is not None:
                sees &= np.abs(np.arange(count)[rows, None] - np.arange(length)[near]) <= window
            scores = queries[:, :, rows] @ keys[:, :, near].swapaxes(2, 3) * size**-0.5
            weights = special.softmax(np.where(sees, scores, -1e9), axis=-1)
            if self._attentions is not None:
                self._attentions.append(weights)
            contexts.append(weights @ values[:, :, near])
        return np.concatenate(contexts, axis=2).swapaxes(1, 2).reshape(projections[0].shape)

    def gather(self, states: Array, positions: Array) -> Array:
        return states[np.arange(len(states))[:, None], positions]

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype, copy=False)

    def sum(self, x: Array, axis: int | None = None) -> Array:
        return x.sum(axis)

    def max(self, x: Array, axis: int) -> Array:
        return x.max(axis)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return np.concatenate(arrays, axis)

    def flatten(self, x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])

    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        losses = -special.log_softmax(logits, axis=1)[np.arange(len(targets)), targets]
        return losses, logits.argmax(axis=1) == targets

    def vocabulary_loss(
        self, table: str, bias: str, states: Array, targets: Array
    ) -> tuple[Array, Array]:
        return self.cross_entropy(self.decode(table, bias, states), targets)

"""Heads: each is the shapes of its weights, and a function from tokens to outputs."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from bertpre.models.architecture import (
    CLASSIFIER,
    NSP_HEAD,
    SPAN_HEAD,
    Architecture,
    Array,
    Ops,
    ScoringOps,
    Shapes,
    Tokens,
    Weight,
    dense_shapes,
)

_CNN_WIDTHS, _CNN_FILTERS = (1, 3, 5), 128
Named = dict[str, Array]


class Head(abc.ABC):
    def shapes(self, model: Architecture) -> Shapes:
        """Of all the weights that it reads, the encoder's included."""
        return model.encoder_shapes()

    @abc.abstractmethod
    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        """In float32."""

    def exported(self, ops: Ops, model: Architecture, tokens: Tokens, name: str) -> Named:
        """Its output under this name, and any others that Hugging Face's tools look for."""
        return {name: self(ops, model, tokens)}


def _first_states(ops: Ops, model: Architecture, tokens: Tokens) -> Array:
    """[batch, hidden] The last layer is computed at `[CLS]` alone."""
    return model.encode(ops, tokens, positions=tokens.token_ids[:, :1] * 0)[:, 0]


def _token_states(ops: Ops, model: Architecture, tokens: Tokens) -> Array:
    """[batch, length, hidden] What a layer that scores each token reads."""
    states = model.encode(ops, tokens)
    return model.transform(ops, states) if model.transforms_for_tasks else states


def _token_shapes(model: Architecture, name: str, outputs: int) -> Shapes:
    shared = model.pooler_shapes() if model.transforms_for_tasks else {}
    return model.encoder_shapes() | shared | dense_shapes(name, model.hidden_size, outputs, "heads")


def _logits(ops: Ops, model: Architecture, name: str, x: Array) -> Array:
    return ops.dense(name, ops.cast(ops.dropout(x, model.hidden_dropout_prob), "float32"))


@dataclasses.dataclass(frozen=True)
class StatesHead(Head):
    """[batch, length, hidden] The encoder alone."""

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        return ops.cast(model.encode(ops, tokens), "float32")


@dataclasses.dataclass(frozen=True)
class LinearHead(Head):
    """[batch, labels] The family's own sequence classifier."""

    labels: int

    def shapes(self, model: Architecture) -> Shapes:
        own = dense_shapes(CLASSIFIER, model.hidden_size, self.labels, "heads")
        return model.encoder_shapes() | model.pooler_shapes() | own

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        read = PoolingHead("mean") if model.pools_by_mean else _first_states
        pooled = model.pool(ops, read(ops.fold(0), model, tokens))
        return _logits(ops.fold(1), model, CLASSIFIER, pooled)


@dataclasses.dataclass(frozen=True)
class FeaturesHead(Head):
    """[batch, poolings * hidden] What a `PooledHead` reads, for each of these poolings."""

    poolings: tuple[str, ...]

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        if self.poolings == ("cls",):
            first = mean = ops.cast(_first_states(ops, model, tokens), "float32")
        else:
            found = PoolingHead("mean").exported(ops, model, tokens, "mean")
            first, mean = ops.cast(found["last_hidden_state"][:, 0], "float32"), found["mean"]
        each = [model.features(ops, first, mean, pooling) for pooling in self.poolings]
        return ops.concatenate(each, axis=1) if each[1:] else each[0]


@dataclasses.dataclass(frozen=True)
class PooledHead(Head):
    """[batch, labels] A linear model on the pooled states, which begins as a probe.

    It has no dropout: the states of all texts are much alike, and noise would drown the difference.
    """

    labels: int
    pooling: str

    def shapes(self, model: Architecture) -> Shapes:
        own = dense_shapes(CLASSIFIER, model.hidden_size, self.labels, "heads")
        return model.encoder_shapes() | own

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        return ops.dense(CLASSIFIER, FeaturesHead((self.pooling,))(ops.fold(0), model, tokens))


@dataclasses.dataclass(frozen=True)
class CnnHead(Head):
    """[batch, labels] From each filter's largest response, which padding does not change."""

    labels: int

    def shapes(self, model: Architecture) -> Shapes:
        shapes = model.encoder_shapes()
        for index, width in enumerate(_CNN_WIDTHS):
            kernel = (_CNN_FILTERS, model.hidden_size, width)
            shapes[f"cnn.{index}.weight"] = Weight(kernel, "heads")
            shapes[f"cnn.{index}.bias"] = Weight((_CNN_FILTERS,), "vectors")
        features = _CNN_FILTERS * len(_CNN_WIDTHS)
        return shapes | dense_shapes("cnn.classifier", features, self.labels, "heads")

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        states = model.encode(ops.fold(0), tokens)
        real = ops.cast(tokens.sequence_ids, states.dtype)[:, :, None]  # [batch, length, 1]
        filters = [ops.convolution(f"cnn.{i}", states * real) for i in range(len(_CNN_WIDTHS))]
        responses = ops.activation("relu", ops.concatenate(filters, axis=-1)) * real
        return _logits(ops.fold(1), model, "cnn.classifier", ops.max(responses, axis=1))


@dataclasses.dataclass(frozen=True)
class TokenHead(Head):
    """[batch, length, labels]"""

    labels: int

    def shapes(self, model: Architecture) -> Shapes:
        return _token_shapes(model, CLASSIFIER, self.labels)

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        return _logits(ops.fold(1), model, CLASSIFIER, _token_states(ops.fold(0), model, tokens))


@dataclasses.dataclass(frozen=True)
class TokenFeaturesHead(Head):
    """[batch, length, hidden] What the last layer of a `TokenHead` reads."""

    def shapes(self, model: Architecture) -> Shapes:
        return {k: v for k, v in _token_shapes(model, CLASSIFIER, 1).items() if CLASSIFIER not in k}

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        return ops.cast(_token_states(ops, model, tokens), "float32")


@dataclasses.dataclass(frozen=True)
class SpanHead(Head):
    """[batch, length, 2] for the start and the end."""

    def shapes(self, model: Architecture) -> Shapes:
        return _token_shapes(model, SPAN_HEAD, 2)

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        return ops.dense(SPAN_HEAD, ops.cast(_token_states(ops.fold(0), model, tokens), "float32"))

    def exported(self, ops: Ops, model: Architecture, tokens: Tokens, name: str) -> Named:
        both = self(ops, model, tokens)
        return {name: both, "start_logits": both[:, :, 0], "end_logits": both[:, :, 1]}


@dataclasses.dataclass(frozen=True)
class PoolingHead(Head):
    """[batch, hidden] A text's vector."""

    pooling: str  # mean, max or cls
    normalize: bool = False
    depth: int | None = None  # of the layer that it reads; by default, the last
    skipped: int = 0  # a text's first tokens that are not pooled, since they are a prompt
    size: int | None = None  # of the vector, which is cut after it is normalized

    @classmethod
    def of(cls, options: Mapping[str, Any], depth: int | None = None) -> Self:
        """From a model's `sentence_options`."""
        skipped, size = options.get("skipped", 0), options.get("truncate_dim")
        return cls(options["pooling"], options.get("normalize", False), depth, skipped, size)

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        if self.pooling == "cls" and self.depth is None and not self.skipped:
            return self._scaled(ops, ops.cast(_first_states(ops, model, tokens), "float32"))
        return self.exported(ops, model, tokens, "vectors")["vectors"]

    def exported(self, ops: Ops, model: Architecture, tokens: Tokens, name: str) -> Named:
        states = model.encode(ops, tokens, depth=self.depth)
        vectors = self._pooled(ops, states, tokens, tokens.sequence_ids)
        return {name: vectors, "last_hidden_state": states}

    def by_text(self, ops: Ops, model: Architecture, tokens: Tokens, texts: int) -> Array:
        """[batch, texts, size] For so many texts packed in each row. It cuts, then normalizes."""
        states, numbers = model.encode(ops, tokens)[:, :, : self.size], range(1, texts + 1)
        vectors = [self._pooled(ops, states, tokens, tokens.sequence_ids == n) for n in numbers]
        return ops.concatenate([vector[:, None] for vector in vectors], axis=1)

    def _pooled(self, ops: Ops, states: Array, tokens: Tokens, is_own: Array) -> Array:
        states, own = ops.cast(states, "float32"), ops.cast(is_own, "float32")
        if self.skipped:
            own = own * ops.cast(tokens.position_ids >= self.skipped, "float32")
        if self.pooling == "cls":
            own = own * ops.cast(tokens.position_ids <= self.skipped, "float32")
        own = own[:, :, None]  # [batch, length, 1]
        if self.pooling == "max":
            return self._scaled(ops, ops.max(states + 1e4 * (own - 1), axis=1))
        return self._scaled(ops, ops.sum(states * own, axis=1) / (ops.sum(own, axis=1) + 1e-9))

    def _scaled(self, ops: Ops, vectors: Array) -> Array:
        if self.normalize:
            vectors = vectors * (ops.sum(vectors * vectors, axis=1)[:, None] + 1e-24) ** -0.5
        return vectors[:, : self.size] if self.size else vectors


@dataclasses.dataclass(frozen=True)
class MaskedLmHead(Head):
    """[batch, length, embedding] The logits are its product with the token table, which is tied."""

    def shapes(self, model: Architecture) -> Shapes:
        return model.encoder_shapes() | model.mlm_shapes()

    def __call__(self, ops: Ops, model: Architecture, tokens: Tokens) -> Array:
        return ops.cast(model.transform(ops, model.encode(ops, tokens)), "float32")


def read_states(ops: Ops, model: Architecture, batch: Any) -> Array:
    """[batch, masks + pairs, hidden] The last layer is computed at these positions alone."""
    positions = batch.mlm_positions
    if model.has_nsp_head:
        positions = ops.concatenate([positions, batch.cls_positions], axis=1)
    return model.encode(ops, Tokens(*batch[:4]), positions)


def pretraining_sums(
    ops: ScoringOps, model: Architecture, batch: Any, states: Array | None = None
) -> dict[str, Array]:
    """Of cross-entropy and of right guesses, over the real targets of a `PretrainingBatch`."""
    states = read_states(ops, model, batch) if states is None else states
    masks = batch.mlm_positions.shape[1]
    masked = model.transform(ops, ops.flatten(states[:, :masks]))  # [batch * masks, embedding]
    targets = ops.flatten(batch.mlm_targets)
    losses, hits = ops.vocabulary_loss(model.token_table, model.output_bias, masked, targets)

    weights = ops.flatten(batch.mlm_weights)
    sums = {"mlm_loss": ops.sum(losses * weights), "mlm_accuracy": ops.sum(hits * weights)}
    weights = ops.flatten(batch.nsp_weights)
    losses = hits = weights * 0
    if model.has_nsp_head:
        logits = ops.dense(NSP_HEAD, model.pool(ops, ops.flatten(states[:, masks:])))
        losses, hits = ops.cross_entropy(ops.cast(logits, "float32"), ops.flatten(batch.nsp_labels))
    return sums | {"nsp_loss": ops.sum(losses * weights), "nsp_accuracy": ops.sum(hits * weights)}


def pretraining_counts(ops: Ops, batch: Any) -> dict[str, Array]:
    """What each of `pretraining_sums` is a sum over."""
    targets, pairs = ops.sum(batch.mlm_weights), ops.sum(batch.nsp_weights)
    return {"mlm_loss": targets, "mlm_accuracy": targets, "nsp_loss": pairs, "nsp_accuracy": pairs}

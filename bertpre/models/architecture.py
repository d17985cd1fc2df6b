"""What an architecture gives, and the few operations that it may use.

Weights have transformers' names and PyTorch's layout: a matrix is [outputs, inputs].
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bertpre.errors import UserError

Array = Any  # of NumPy, TensorFlow or Keras, as the back end has it
Weights = dict[str, np.ndarray]

# The ends of the names of transformers' classes, as in `BertForPreTraining`.
ENCODER = "Model"
PRETRAINING = "ForPreTraining"
SEQUENCE_CLASSIFICATION = "ForSequenceClassification"

NSP_HEAD, SPAN_HEAD = "cls.seq_relationship", "qa_outputs"
BOW_HEAD = "bag_of_words"  # it only serves training, so it is in checkpoints and in no model
# Beyond so many tokens, attention takes a block of queries at a time, and keeps no scores.
LONGEST_WHOLE, QUERY_BLOCK = 512, 128
_FINE_TUNING_DROPOUT = 0.1
CLASSIFIER, POOLINGS = "classifier", ("mean", "cls")
NEARLY_LINEAR = 2.0**-6  # times a hidden state, it is in the range where tanh and GELU are


class Weight(NamedTuple):
    """The role chooses the optimizer, the learning-rate multiplier and the weight decay."""

    shape: tuple[int, ...]
    role: str  # embeddings, matrices, heads or vectors


Shapes = dict[str, Weight]  # by name. Stored optimizer state follows their order.


def dense_shapes(
    name: str, inputs: int, outputs: int, role: str = "matrices", bias: bool = True
) -> Shapes:
    shapes = {f"{name}.weight": Weight((outputs, inputs), role)}
    return shapes | ({f"{name}.bias": Weight((outputs,), "vectors")} if bias else {})


def norm_shapes(name: str, size: int, bias: bool = True) -> Shapes:
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{name}.{kind}": Weight((size,), "vectors") for kind in kinds}


def rotary_frequencies(head_size: int, theta: float) -> np.ndarray:
    """[head_size / 2] in radians a token, rounded as in transformers: a long text shows that."""
    return 1 / (theta ** (np.arange(0, head_size, 2) / head_size)).astype(np.float32)


def rotate(library: Any, x: Array, positions: Array, theta: float) -> Array:
    """Turns units `i` and `i + head_size / 2` of the fourth axis, with NumPy or `keras.ops`."""
    angles = positions * rotary_frequencies(x.shape[3], theta)
    cos, sin, (first, second) = library.cos(angles), library.sin(angles), library.split(x, 2, 3)
    return library.concatenate([first * cos - second * sin, second * cos + first * sin], axis=3)


def count_parameters(shapes: Shapes) -> int:
    return sum(math.prod(weight.shape) for weight in shapes.values())


class Tokens(NamedTuple):
    """A model's input. Each field is [batch, length]."""

    token_ids: Array
    type_ids: Array
    position_ids: Array
    sequence_ids: Array  # which of the row's packed texts, from 1; 0 is padding

    def for_transformers(self, names: Sequence[str]) -> dict[str, Array]:
        """`names` are `Architecture.input_names`."""
        return dict(zip(names, (self.token_ids, self.sequence_ids, self.type_ids), strict=False))


class Ops(abc.ABC):
    """A back end: these operations on one set of weights, which they find by name.

    From `embed` until `by_sequence`, the tokens' states have the layout that suits the back end.
    Only their last axis is known to be the hidden one.
    """

    @abc.abstractmethod
    def embed(self, table: str, ids: Array) -> Array:
        """The states of ids [batch, length]."""

    @abc.abstractmethod
    def dense(self, name: str, x: Array) -> Array:
        """In the type of `x`. Here and in `norm`, there may be no bias."""

    def denses(self, names: Sequence[str], x: Array) -> list[Array]:
        """Several layers of one size, on one input."""
        return [self.dense(name, x) for name in names]

    @abc.abstractmethod
    def convolution(self, name: str, x: Array) -> Array:
        """Along the tokens of [batch, length, hidden], with zeros beyond both ends."""

    @abc.abstractmethod
    def norm(self, name: str, x: Array, epsilon: float) -> Array:
        """Layer normalization. It is computed in float32, and returns the run's precision."""

    @abc.abstractmethod
    def activation(self, kind: str, x: Array) -> Array:
        """gelu, gelu_new, relu, silu or tanh."""

    @abc.abstractmethod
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
        """Of queries, keys and values. A token sees its own packed text alone, and no padding.

        Padding looks at the row's first text, as in transformers. The queries are those of all
        tokens, or those at `query_positions` [batch, count]. With a `window`, they are those of
        all tokens, and each sees so far to either side. `theta` is the base of rotary positions.
        """

    @abc.abstractmethod
    def gather(self, states: Array, positions: Array) -> Array:
        """The states at `positions` [batch, count]."""

    def by_sequence(self, states: Array, tokens: Tokens) -> Array:
        """[batch, length, hidden]"""
        return states

    def in_precision(self, x: Array) -> Array:
        """In the type of the run's products."""
        return x

    def dropout(self, x: Array, probability: float) -> Array:
        return x

    def fold(self, index: int) -> "Ops":
        """The same operations with other random numbers. No two dropouts may share theirs."""
        return self

    def layer(self, function: Callable[..., Array], *states: Array) -> Array:
        """Calls a layer's function, which a back end may run again in the backward pass."""
        return function(*states)

    # NumPy's own functions, for the heads.

    @abc.abstractmethod
    def cast(self, x: Array, dtype: Any) -> Array: ...

    @abc.abstractmethod
    def sum(self, x: Array, axis: int | None = None) -> Array: ...

    @abc.abstractmethod
    def max(self, x: Array, axis: int) -> Array: ...

    @abc.abstractmethod
    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array: ...


def standardized(ops: Ops, x: Array, epsilon: float) -> Array:
    """Layer normalization of [texts, hidden], without a gain or a bias."""
    x = x - ops.sum(x, axis=1)[:, None] / x.shape[1]
    return x * (ops.sum(x * x, axis=1)[:, None] / x.shape[1] + epsilon) ** -0.5


class ScoringOps(Ops):
    """A back end that also has pretraining's losses. Each gives 1 for a right guess, too."""

    @abc.abstractmethod
    def flatten(self, x: Array) -> Array:
        """Joins the first two axes."""

    @abc.abstractmethod
    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """Of [targets, classes]."""

    @abc.abstractmethod
    def vocabulary_loss(
        self, table: str, bias: str, states: Array, targets: Array
    ) -> tuple[Array, Array]:
        """The cross-entropy of the logits `states @ table.T + bias`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(abc.ABC):
    """An encoder's sizes, the shapes of its weights, its arithmetic and its files."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int  # only the positions that a token can have
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0

    model_type: ClassVar[str]  # in config.json
    title: ClassVar[str]
    class_prefix: ClassVar[str]  # of its classes in transformers
    has_nsp_head: ClassVar[bool] = False
    is_gated: ClassVar[bool] = False  # its feed-forward
    transforms_for_tasks: ClassVar[bool] = False  # `transform` precedes a tagger's layer too
    classes_with_pooler: ClassVar[tuple[str, ...]] = (SEQUENCE_CLASSIFICATION,)
    has_features: ClassVar[bool] = False  # and `with_pooler`, which a probe of whole texts needs

    # The weights that change with the vocabulary, the length and the depth.
    token_table: ClassVar[str]
    output_bias: ClassVar[str]
    position_table: ClassVar[str | None] = None
    layer_prefix: ClassVar[str]  # before a layer's number

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            fitting = [n for n in range(1, 33) if self.hidden_size % n == 0]
            raise UserError(
                f"--num_attention_heads={self.num_attention_heads} does not divide "
                f"--hidden_size={self.hidden_size}. These do: {', '.join(map(str, fitting))}."
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Takes the fields that it knows from settings or from a config.json."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: values[name] for name in names if values.get(name) is not None})

    @classmethod
    def new(cls, values: Mapping[str, Any]) -> Self:
        """The model that a run from scratch with these settings trains."""
        return cls.of(values)

    def to_record(self) -> dict[str, Any]:
        """As a run stores it."""
        return dataclasses.asdict(self) | {"family": self.model_type}

    def for_fine_tuning(self) -> Self:
        """Pretraining may do without dropout, but whoever fine-tunes the export expects BERT's."""
        return dataclasses.replace(
            self,
            hidden_dropout_prob=self.hidden_dropout_prob or _FINE_TUNING_DROPOUT,
            attention_probs_dropout_prob=self.attention_probs_dropout_prob or _FINE_TUNING_DROPOUT,
        )

    # Shapes and arithmetic

    @abc.abstractmethod
    def encoder_shapes(self) -> Shapes:
        """Of the embeddings and the layers."""

    @abc.abstractmethod
    def pooler_shapes(self) -> Shapes: ...

    @abc.abstractmethod
    def mlm_shapes(self) -> Shapes: ...

    def pretraining_shapes(self) -> Shapes:
        """Of the masked-LM head and, with `has_nsp_head`, of the pooler and the NSP head."""
        if not self.has_nsp_head:
            return self.mlm_shapes()
        nsp = dense_shapes(NSP_HEAD, self.hidden_size, 2, "heads")
        return self.pooler_shapes() | self.mlm_shapes() | nsp

    @abc.abstractmethod
    def encode(
        self, ops: Ops, tokens: Tokens, positions: Array | None = None, depth: int | None = None
    ) -> Array:
        """[batch, length, hidden] after `depth` layers, or after all.

        With `positions` [batch, count], the last layer is computed there alone.
        """

    @abc.abstractmethod
    def pool(self, ops: Ops, states: Array) -> Array:
        """What a classifier reads, from the state of `[CLS]` or the mean state: [texts, hidden]."""

    @property
    def pools_by_mean(self) -> bool:
        return False

    def window(self, layer: int) -> int | None:
        """How far a local layer sees to either side. None for a global one."""
        return None

    @abc.abstractmethod
    def transform(self, ops: Ops, states: Array) -> Array:
        """The masked-LM head, up to its product with the token table."""

    # A linear model on the pooled states. The stock classifier has a pooler before it, which must
    # be given weights that pass the states on.

    def features(self, ops: Ops, first: Array, mean: Array, pooling: str) -> Array:
        """[texts, hidden] The mean state or that of `[CLS]`, as such a pooler passes it on."""
        raise NotImplementedError

    def with_pooler(self, weights: Weights, pooling: str) -> tuple["Architecture", Weights]:
        """The stock classifier whose logits are those of the classifier on `features`."""
        raise NotImplementedError

    def before_pooler(self, pooling: str) -> "Architecture":
        """Undoes `with_pooler`, for the sizes."""
        return self

    def without_pooler(self, weights: Weights) -> Weights:
        """Undoes it for the weights. This is the architecture that `before_pooler` gave."""
        own = [*self.encoder_shapes(), f"{CLASSIFIER}.weight", f"{CLASSIFIER}.bias"]
        return {name: weights[name] for name in own}

    # transformers' files

    @classmethod
    def read_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """config.json under the names of this class's fields."""
        return dict(stated)

    def write_config(self, special: Any) -> dict[str, Any]:
        """`special` has the ids of the special tokens."""
        return dataclasses.asdict(self) | {"pad_token_id": special.pad}

    def stored_name(self, name: str, kind: str = SEQUENCE_CLASSIFICATION) -> str:
        """What this family's files call a weight, in a model of that kind of class."""
        return name

    def read_weights(self, stored: Weights, stated: Mapping[str, Any]) -> Weights:
        """`stated` is config.json."""
        return stored

    def write_weights(self, weights: Weights, kind: str, special: Any) -> Weights:
        left_out = {} if kind in self.classes_with_pooler else self.pooler_shapes()
        return {self.stored_name(k, kind): v for k, v in weights.items() if k not in left_out}

    def transformers_class(self, kind: str) -> str:
        is_masked_lm = kind == PRETRAINING and not self.has_nsp_head
        return self.class_prefix + ("ForMaskedLM" if is_masked_lm else kind)

    # What follows from those

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def input_names(self) -> tuple[str, ...]:
        """What transformers' tokenizer gives this model."""
        names = ("input_ids", "attention_mask", "token_type_ids")
        return names if self.type_vocab_size > 1 else names[:2]

    @property
    def encoder_parameters(self) -> int:
        return count_parameters(self.encoder_shapes())

    @property
    def parameters(self) -> int:
        """With the pretraining heads."""
        return self.encoder_parameters + count_parameters(self.pretraining_shapes())

    @property
    def layer_parameters(self) -> int:
        """Of the matrices of all the layers."""
        shapes = self.encoder_shapes()
        return _in_matrices({k: v for k, v in shapes.items() if k.startswith(self.layer_prefix)})

    def spread_layers(self, count: int) -> list[int]:
        """Layers to keep, from the first to the last: 0, 2, 5 of 6.

        Each stays local or global in its new place, so the nearest that does so is taken.
        """
        # Before any repair, 0, 2, 5 kept more of a search score than 0, 1, 2 or 0, 1, 5 did.
        total, kept = self.num_hidden_layers, list[int]()

        def alike(place: int, numbers: range) -> list[int]:
            return [n for n in numbers if self.window(n) == self.window(place)]

        latest = [total]  # that leave room for the layers after them
        for place in reversed(range(count)):
            latest.insert(0, alike(place, range(latest[0]))[-1])
        for place in range(count):
            even = place * (total - 1) // max(1, count - 1)
            free = alike(place, range(kept[-1] + 1 if kept else 0, latest[place] + 1))
            kept.append(min(free, key=lambda n: abs(n - even)))
        return kept

    def keys_seen(self, length: int) -> list[int]:
        """For each layer, the scores that a query has in one head."""
        windows = map(self.window, range(self.num_hidden_layers))
        return [length if window is None else min(length, 4 * window) for window in windows]

    def scores_kept(self, length: int) -> int:
        """Of one token in all layers and heads, for the backward pass of plain attention."""
        whole = (x for x in self.keys_seen(length) if x <= LONGEST_WHOLE)
        return self.num_attention_heads * sum(whole)

    def activations(self, length: int) -> int:
        """About how many numbers the backward pass keeps for one token."""
        layer = 9 * self.hidden_size + (3 if self.is_gated else 2) * self.intermediate_size
        return self.num_hidden_layers * layer + 2 * self.scores_kept(length)

    def token_flops(self, length: int) -> int:
        """Of the layers' matrix products for one token, in a forward pass."""
        return 2 * (self.layer_parameters + 2 * self.hidden_size * sum(self.keys_seen(length)))

    def training_flops(self, length: int, masked_fraction: float) -> float:
        """For one token, forward and backward. The backward pass costs two forward passes."""
        layers, keys_and_values = self.token_flops(length), 4 * self.hidden_size**2
        at_masks = layers / self.num_hidden_layers - keys_and_values  # most of the last layer
        table = math.prod(self.encoder_shapes()[self.token_table].shape)
        head = 2 * (_in_matrices(self.pretraining_shapes()) + table)
        return 3 * (layers - at_masks + masked_fraction * (at_masks + head))


def _in_matrices(shapes: Shapes) -> int:
    return count_parameters({k: v for k, v in shapes.items() if v.role == "matrices"})

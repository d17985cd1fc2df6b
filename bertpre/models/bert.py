"""BERT, and the families that differ from it in little but names: RoBERTa, DistilBERT, ELECTRA.

In memory and in checkpoints, all of them have BERT's names for their weights.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bertpre.errors import UserError
from bertpre.models.architecture import (
    CLASSIFIER,
    ENCODER,
    NEARLY_LINEAR,
    PRETRAINING,
    SEQUENCE_CLASSIFICATION,
    Architecture,
    Array,
    Ops,
    Shapes,
    Tokens,
    Weight,
    Weights,
    dense_shapes,
    norm_shapes,
    standardized,
)

TOKEN_TABLE = "bert.embeddings.word_embeddings.weight"
POSITION_TABLE = "bert.embeddings.position_embeddings.weight"
TYPE_TABLE = "bert.embeddings.token_type_embeddings.weight"
POOLER = "bert.pooler.dense"
MLM_DENSE, MLM_NORM = "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
OUTPUT_BIAS = "cls.predictions.bias"
_EMBEDDING_NORM, _PROJECTION = "bert.embeddings.LayerNorm", "bert.embeddings_project"
_OF_A_BARE_ENCODER = ("embeddings.", "embeddings_project.", "encoder.", "transformer.", "pooler.")
_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
_STOCK = {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True}
_LAYERS = "bert.encoder.layer."
_OVER_THE_RESIDUAL = 1024.0  # the mean's weight beside `[CLS]`. It must fit float16.
_ABOVE_ZERO = 8.0  # added to a hidden state, it passes ReLU
_AS_A_CLASSIFIER = {"bert.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}


class Layer(NamedTuple):
    """The names of a layer's parts."""

    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    output: str = "output.dense"
    output_norm: str = "output.LayerNorm"


def layer_names(number: int | str) -> Layer:
    return Layer(*(f"{_LAYERS}{number}.{part}" for part in Layer()))


class Bert(Architecture):
    model_type, title, class_prefix = "bert", "BERT", "Bert"
    has_nsp_head = True
    classes_with_pooler: ClassVar[tuple[str, ...]] = (PRETRAINING, SEQUENCE_CLASSIFICATION, ENCODER)
    token_table, output_bias, position_table = TOKEN_TABLE, OUTPUT_BIAS, POSITION_TABLE
    layer_prefix, has_features = _LAYERS, True

    pooler_activation: ClassVar[str] = "tanh"
    mlm_activation: ClassVar[str | None] = None  # None: that of the layers
    # From the start of a name in BERT to the family's; `#` is a layer. The first match counts.
    names: ClassVar[dict[str, str]] = {"bert.": "bert."}
    # The same for a sequence classifier, whose first dense layer is our pooler.
    classifier_names: ClassVar[dict[str, str]] = {}

    @property
    def embedding_width(self) -> int:
        return self.hidden_size

    def encoder_shapes(self) -> Shapes:
        hidden, inner, width = self.hidden_size, self.intermediate_size, self.embedding_width
        rows = {
            TOKEN_TABLE: self.vocab_size,
            POSITION_TABLE: self.max_position_embeddings,
            TYPE_TABLE: self.type_vocab_size,
        }
        shapes = {name: Weight((n, width), "embeddings") for name, n in rows.items() if n}
        shapes |= norm_shapes(_EMBEDDING_NORM, width)
        if width != hidden:
            shapes |= dense_shapes(_PROJECTION, width, hidden)
        for layer in map(layer_names, range(self.num_hidden_layers)):
            for name in (layer.query, layer.key, layer.value, layer.attention_output):
                shapes |= dense_shapes(name, hidden, hidden)
            shapes |= norm_shapes(layer.attention_norm, hidden)
            shapes |= dense_shapes(layer.intermediate, hidden, inner)
            shapes |= dense_shapes(layer.output, inner, hidden)
            shapes |= norm_shapes(layer.output_norm, hidden)
        return shapes

    def pooler_shapes(self) -> Shapes:
        return dense_shapes(POOLER, self.hidden_size, self.hidden_size, "heads")

    def mlm_shapes(self) -> Shapes:
        mlm = dense_shapes(MLM_DENSE, self.hidden_size, self.embedding_width)
        mlm |= norm_shapes(MLM_NORM, self.embedding_width)
        return mlm | {OUTPUT_BIAS: Weight((self.vocab_size,), "vectors")}

    def encode(
        self, ops: Ops, tokens: Tokens, positions: Array | None = None, depth: int | None = None
    ) -> Array:
        depth = self.num_hidden_layers if depth is None else depth
        states = self._embed(ops.fold(0), tokens)
        for number in range(depth):
            at = positions if number == depth - 1 else None
            layer = functools.partial(self._layer, ops.fold(1 + number), number, tokens, at)
            states = ops.layer(layer, states if at is None else ops.gather(states, at), states)
        return ops.by_sequence(states, tokens)

    def _embed(self, ops: Ops, tokens: Tokens) -> Array:
        x = ops.embed(TOKEN_TABLE, tokens.token_ids)
        x = x + ops.embed(POSITION_TABLE, tokens.position_ids)
        if self.type_vocab_size:
            has_segments = self.type_vocab_size > 1  # or both texts share the one row
            x = x + ops.embed(TYPE_TABLE, tokens.type_ids if has_segments else tokens.type_ids * 0)
        x = ops.dropout(ops.norm(_EMBEDDING_NORM, x, self.layer_norm_eps), self.hidden_dropout_prob)
        return x if self.embedding_width == self.hidden_size else ops.dense(_PROJECTION, x)

    def _layer(
        self, ops: Ops, number: int, tokens: Tokens, at: Array | None, x: Array, states: Array
    ) -> Array:
        """The new states of `x`, which is all of `states`, or those `at` some positions."""
        names, dropout, epsilon = layer_names(number), self.hidden_dropout_prob, self.layer_norm_eps
        keys, values = ops.denses([names.key, names.value], states)
        context = ops.fold(0).attention(
            (ops.dense(names.query, x), keys, values),
            tokens,
            at,
            self.num_attention_heads,
            self.attention_probs_dropout_prob,
        )
        attended = ops.fold(1).dropout(ops.dense(names.attention_output, context), dropout)
        x = ops.norm(names.attention_norm, x + attended, epsilon)
        inner = ops.activation(self.hidden_act, ops.dense(names.intermediate, x))
        output = ops.fold(2).dropout(ops.dense(names.output, inner), dropout)
        return ops.norm(names.output_norm, x + output, epsilon)

    def pool(self, ops: Ops, states: Array) -> Array:
        return ops.activation(self.pooler_activation, ops.dense(POOLER, states))

    def transform(self, ops: Ops, states: Array) -> Array:
        x = ops.activation(self.mlm_activation or self.hidden_act, ops.dense(MLM_DENSE, states))
        return ops.norm(MLM_NORM, x, self.layer_norm_eps)

    @property
    def _shift(self) -> float:
        return _ABOVE_ZERO * (self.pooler_activation == "relu")

    def features(self, ops: Ops, first: Array, mean: Array, pooling: str) -> Array:
        x = first if pooling == "cls" else first + _OVER_THE_RESIDUAL * mean
        for _ in range(2 * (pooling == "mean")):  # a layer has two norms
            x = standardized(ops, x, self.layer_norm_eps)
        passed = ops.activation(self.pooler_activation, (x + self._shift) * NEARLY_LINEAR)
        return passed / NEARLY_LINEAR - self._shift

    def with_pooler(self, weights: Weights, pooling: str) -> tuple[Architecture, Weights]:
        """The stock pooler reads `[CLS]`, so the mean takes one more layer, attending evenly."""
        layers, identity = self.num_hidden_layers, np.eye(self.hidden_size, dtype=np.float32)
        model = dataclasses.replace(self, num_hidden_layers=layers + (pooling == "mean"))
        shapes = model.encoder_shapes()
        added = {k: np.zeros(v.shape, np.float32) for k, v in shapes.items() if k not in weights}
        if added:
            layer = layer_names(layers)
            added[f"{layer.value}.weight"] += identity
            added[f"{layer.attention_output}.weight"] += _OVER_THE_RESIDUAL * identity
            added[f"{layer.attention_norm}.weight"] += 1
            added[f"{layer.output_norm}.weight"] += 1
        matrix, bias = weights[f"{CLASSIFIER}.weight"], weights[f"{CLASSIFIER}.bias"]
        added |= {
            f"{POOLER}.weight": NEARLY_LINEAR * identity,
            f"{POOLER}.bias": np.full(self.hidden_size, NEARLY_LINEAR * self._shift, np.float32),
            f"{CLASSIFIER}.weight": matrix / NEARLY_LINEAR,
            f"{CLASSIFIER}.bias": bias - self._shift * matrix.sum(axis=1),
        }
        return model, weights | added

    def before_pooler(self, pooling: str) -> Architecture:
        layers = self.num_hidden_layers - (pooling == "mean")
        return dataclasses.replace(self, num_hidden_layers=layers)

    def without_pooler(self, weights: Weights) -> Weights:
        weights = super().without_pooler(weights)
        matrix = weights[f"{CLASSIFIER}.weight"] * NEARLY_LINEAR
        bias = weights[f"{CLASSIFIER}.bias"] + self._shift * matrix.sum(axis=1)
        return weights | {f"{CLASSIFIER}.weight": matrix, f"{CLASSIFIER}.bias": bias}

    @classmethod
    def read_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        for key, usual in _STOCK.items():
            if stated.get(key, usual) != usual:
                raise UserError(
                    f"{key}={stated[key]!r} is not that of a stock encoder. "
                    f"Use a model with {key}={usual!r}."
                )
        if (activation := str(stated.get("hidden_act"))) in _ACTIVATION_ALIASES:
            return {**stated, "hidden_act": _ACTIVATION_ALIASES[activation]}
        return dict(stated)

    def stored_name(self, name: str, kind: str = SEQUENCE_CLASSIFICATION) -> str:
        of_head = self.classifier_names if kind == SEQUENCE_CLASSIFICATION else {}
        return _renamed(name, of_head | self.names)

    def read_weights(self, stored: Weights, stated: Mapping[str, Any]) -> Weights:
        prefix = self.names["bert."]
        stored = {prefix + k if k.startswith(_OF_A_BARE_ENCODER) else k: stored[k] for k in stored}
        to_bert = {theirs: name for name, theirs in (self.classifier_names | self.names).items()}
        # An older classifier holds an unused pooler too, which its own dense layer must replace.
        heads_last = sorted(stored, key=lambda name: not name.startswith(prefix))
        return {_usual(_renamed(name, to_bert)): stored[name] for name in heads_last}


class Roberta(Bert):
    """Its positions count from one past the padding id, and ours from 0. So the position table
    loses its first rows when it is read, and gets them back, as zeros, when it is written."""

    model_type, title, class_prefix = "roberta", "RoBERTa", "Roberta"
    has_nsp_head = False
    classes_with_pooler = (SEQUENCE_CLASSIFICATION, ENCODER)
    mlm_activation = "gelu"
    names: ClassVar = {
        MLM_DENSE: "lm_head.dense",
        MLM_NORM: "lm_head.layer_norm",
        "cls.predictions.": "lm_head.",
        "bert.": "roberta.",
    }
    classifier_names: ClassVar = _AS_A_CLASSIFIER

    @staticmethod
    def _first_position(stated: Mapping[str, Any]) -> int:
        pad = stated.get("pad_token_id")
        return 2 if pad is None else int(pad) + 1

    @classmethod
    def read_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        positions = stated.get("max_position_embeddings", 512) - cls._first_position(stated)
        return super().read_config(stated) | {"max_position_embeddings": positions}

    def write_config(self, special: Any) -> dict[str, Any]:
        return super().write_config(special) | {
            "max_position_embeddings": self.max_position_embeddings + special.pad + 1,
            "bos_token_id": special.cls,
            "eos_token_id": special.sep,
        }

    def read_weights(self, stored: Weights, stated: Mapping[str, Any]) -> Weights:
        weights = super().read_weights(stored, stated)
        if POSITION_TABLE in weights:  # a hole is named when the weights are checked
            weights[POSITION_TABLE] = weights[POSITION_TABLE][self._first_position(stated) :]
        return weights

    def write_weights(self, weights: Weights, kind: str, special: Any) -> Weights:
        table = np.pad(weights[POSITION_TABLE], [(special.pad + 1, 0), (0, 0)])
        return super().write_weights(weights | {POSITION_TABLE: table}, kind, special)


class XlmRoberta(Roberta):
    model_type, title, class_prefix = "xlm-roberta", "XLM-RoBERTa", "XLMRoberta"


class Camembert(Roberta):
    model_type, title, class_prefix = "camembert", "CamemBERT", "Camembert"


_DISTILBERT_LAYER = Layer(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


class DistilBert(Bert):
    """It has no segment table."""

    model_type, title, class_prefix = "distilbert", "DistilBERT", "DistilBert"
    has_nsp_head = False
    classes_with_pooler = (SEQUENCE_CLASSIFICATION,)
    pooler_activation = "relu"
    names: ClassVar = {
        **{
            bert: f"distilbert.transformer.layer.#.{theirs}"
            for bert, theirs in zip(layer_names("#"), _DISTILBERT_LAYER, strict=True)
        },
        MLM_DENSE: "vocab_transform",
        MLM_NORM: "vocab_layer_norm",
        OUTPUT_BIAS: "vocab_projector.bias",
        "bert.": "distilbert.",
    }
    classifier_names: ClassVar = {POOLER: "pre_classifier"}
    config_keys: ClassVar = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    constants: ClassVar = {"type_vocab_size": 0, "layer_norm_eps": 1e-12}  # not in its config.json

    @classmethod
    def read_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        ours = {name: stated[key] for name, key in cls.config_keys.items() if key in stated}
        return super().read_config({**stated, **ours, **cls.constants})

    def write_config(self, special: Any) -> dict[str, Any]:
        fields = super().write_config(special).items()
        return {self.config_keys.get(k, k): v for k, v in fields if k not in self.constants}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Electra(Bert):
    """A generator has a masked-LM head. A discriminator has none, and its own head is not used."""

    embedding_size: int = 128  # transformers' default

    model_type, title, class_prefix = "electra", "ELECTRA", "Electra"
    has_nsp_head = False
    classes_with_pooler = (SEQUENCE_CLASSIFICATION,)
    pooler_activation = mlm_activation = "gelu"
    names: ClassVar = {
        "cls.predictions.transform.": "generator_predictions.",
        OUTPUT_BIAS: "generator_lm_head.bias",
        "bert.": "electra.",
    }
    classifier_names: ClassVar = _AS_A_CLASSIFIER

    @property
    def embedding_width(self) -> int:
        return self.embedding_size


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if match := re.match(re.escape(old).replace(r"\#", r"(\d+)"), name):
            return new.replace("#", "".join(match.groups())) + name[match.end() :]
    return name


def _usual(name: str) -> str:
    """Older models call a norm's weights gamma and beta."""
    name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
    return name.replace("cls.predictions.decoder.bias", OUTPUT_BIAS)

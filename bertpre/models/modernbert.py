"""ModernBERT (Warner et al. 2024): rotary positions, local attention and a gated feed-forward.

Its files join the queries, keys and values in `Wqkv`, and the feed-forward's two inputs in `Wi`.
Here they are apart, so that Muon treats each alone and the last layer can skip most queries.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from bertpre.errors import UserError
from bertpre.models.architecture import (
    ENCODER,
    NEARLY_LINEAR,
    SEQUENCE_CLASSIFICATION,
    SPAN_HEAD,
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

TOKEN_TABLE, OUTPUT_BIAS = "model.embeddings.tok_embeddings.weight", "decoder.bias"
EMBEDDING_NORM, FINAL_NORM = "model.embeddings.norm", "model.final_norm"
HEAD_DENSE, HEAD_NORM = "head.dense", "head.norm"
_LAYERS = "model.layers."
_OF_A_BARE_ENCODER = ("embeddings.", "layers.", "final_norm.")
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_CONFIG_KEYS = {
    "hidden_act": "hidden_activation",
    "layer_norm_eps": "norm_eps",
    "hidden_dropout_prob": "mlp_dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_THETAS = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}


class PreNormLayer(NamedTuple):
    """The names of a layer's parts."""

    query: str = "attn.Wq"
    key: str = "attn.Wk"
    value: str = "attn.Wv"
    attention_output: str = "attn.Wo"
    attention_norm: str = "attn_norm"
    gate: str = "mlp.Wgate"  # the half of `Wi` that goes through the activation
    intermediate: str = "mlp.Wup"
    output: str = "mlp.Wo"
    mlp_norm: str = "mlp_norm"


def layer_names(number: int) -> PreNormLayer:
    return PreNormLayer(*(f"{_LAYERS}{number}.{part}" for part in PreNormLayer()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBert(Architecture):
    """The defaults are those of transformers."""

    type_vocab_size: int = 0
    layer_norm_eps: float = 1e-5
    global_attn_every_n_layers: int = 3
    local_attention: int = 128  # a local layer sees half as many tokens on each side
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    classifier_bias: bool = False  # of `head.dense`
    classifier_activation: str = "gelu"
    classifier_pooling: str = "cls"

    model_type, title, class_prefix = "modernbert", "ModernBERT", "ModernBert"
    token_table, output_bias, layer_prefix = TOKEN_TABLE, OUTPUT_BIAS, _LAYERS
    is_gated = transforms_for_tasks = has_features = True

    @classmethod
    def new(cls, values: Mapping[str, Any]) -> Self:
        """The fast recipe's initial weights need the two biases."""
        biases = dict.fromkeys(["attention_bias", "classifier_bias"], values["recipe"] == "fast")
        return cls.of({**values, **biases, "classifier_pooling": "mean"})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size % 2:
            raise UserError(
                f"ModernBERT's rotary positions need an even head size, and --hidden_size="
                f"{self.hidden_size} with --num_attention_heads={self.num_attention_heads} gives "
                f"{self.head_size}. Change one of them."
            )

    def for_fine_tuning(self) -> Self:
        """Its authors fine-tune without dropout."""
        return self

    @property
    def pools_by_mean(self) -> bool:
        return self.classifier_pooling == "mean"

    def window(self, layer: int) -> int | None:
        return self.local_attention // 2 if layer % self.global_attn_every_n_layers else None

    def theta(self, layer: int) -> float:
        return self.global_rope_theta if self.window(layer) is None else self.local_rope_theta

    def encoder_shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        shapes = {TOKEN_TABLE: Weight((self.vocab_size, hidden), "embeddings")}
        shapes |= norm_shapes(EMBEDDING_NORM, hidden, self.norm_bias)
        for number in range(self.num_hidden_layers):
            layer = layer_names(number)
            if number:  # the embeddings' norm serves layer 0
                shapes |= norm_shapes(layer.attention_norm, hidden, self.norm_bias)
            for name in (layer.query, layer.key, layer.value, layer.attention_output):
                shapes |= dense_shapes(name, hidden, hidden, bias=self.attention_bias)
            shapes |= norm_shapes(layer.mlp_norm, hidden, self.norm_bias)
            for name in (layer.gate, layer.intermediate):
                shapes |= dense_shapes(name, hidden, inner, bias=self.mlp_bias)
            shapes |= dense_shapes(layer.output, inner, hidden, bias=self.mlp_bias)
        return shapes | norm_shapes(FINAL_NORM, hidden, self.norm_bias)

    def pooler_shapes(self) -> Shapes:
        """`head` is pretrained, and stands before the decoder and before every classifier."""
        hidden = self.hidden_size
        dense = dense_shapes(HEAD_DENSE, hidden, hidden, bias=self.classifier_bias)
        return dense | norm_shapes(HEAD_NORM, hidden, self.norm_bias)

    def mlm_shapes(self) -> Shapes:
        return self.pooler_shapes() | {OUTPUT_BIAS: Weight((self.vocab_size,), "vectors")}

    def encode(
        self, ops: Ops, tokens: Tokens, positions: Array | None = None, depth: int | None = None
    ) -> Array:
        """As in transformers, only the last layer's states are normalized."""
        depth = self.num_hidden_layers if depth is None else depth
        x = ops.norm(EMBEDDING_NORM, ops.embed(TOKEN_TABLE, tokens.token_ids), self.layer_norm_eps)
        # The residual stream stays in float32: a published model's reaches tens of thousands.
        x = ops.cast(ops.fold(0).dropout(x, self.hidden_dropout_prob), "float32")
        for number in range(depth):
            at = positions if number == depth - 1 else None
            layer = functools.partial(self._layer, ops.fold(1 + number), number, tokens, at)
            x = ops.layer(layer, x)
        if depth == self.num_hidden_layers:
            x = ops.norm(FINAL_NORM, x, self.layer_norm_eps)
        return ops.by_sequence(x, tokens)

    def _layer(self, ops: Ops, number: int, tokens: Tokens, at: Array | None, x: Array) -> Array:
        """The new states of all tokens, or of those `at` some positions."""
        names, epsilon = layer_names(number), self.layer_norm_eps
        normed = ops.norm(names.attention_norm, x, epsilon) if number else ops.in_precision(x)
        attend = functools.partial(
            ops.fold(0).attention,
            heads=self.num_attention_heads,
            dropout=self.attention_probs_dropout_prob,
            window=self.window(number),
            theta=self.theta(number),
        )
        if at is None or self.window(number) is not None:  # windows need the queries in order
            context = attend(ops.denses(names[:3], normed), tokens, None)
            context = context if at is None else ops.gather(context, at)
        else:
            queries = ops.dense(names.query, ops.gather(normed, at))
            context = attend([queries, *ops.denses(names[1:3], normed)], tokens, at)
        attended = ops.dense(names.attention_output, context)
        attended = ops.fold(1).dropout(attended, self.attention_probs_dropout_prob)
        x = (x if at is None else ops.gather(x, at)) + ops.cast(attended, "float32")

        normed = ops.norm(names.mlp_norm, x, epsilon)
        gate, inner = ops.denses([names.gate, names.intermediate], normed)
        inner = ops.activation(self.hidden_act, gate) * inner
        output = ops.dense(names.output, ops.fold(2).dropout(inner, self.hidden_dropout_prob))
        return x + ops.cast(output, "float32")

    def pool(self, ops: Ops, states: Array) -> Array:
        return self.transform(ops, states)

    def transform(self, ops: Ops, states: Array) -> Array:
        x = ops.activation(self.classifier_activation, ops.dense(HEAD_DENSE, states))
        return ops.norm(HEAD_NORM, x, self.layer_norm_eps)

    def features(self, ops: Ops, first: Array, mean: Array, pooling: str) -> Array:
        x = (first if pooling == "cls" else mean) * NEARLY_LINEAR
        return standardized(ops, ops.activation(self.classifier_activation, x), self.layer_norm_eps)

    def with_pooler(self, weights: Weights, pooling: str) -> tuple[Architecture, Weights]:
        head = {name: np.zeros(x.shape, np.float32) for name, x in self.pooler_shapes().items()}
        np.fill_diagonal(head[f"{HEAD_DENSE}.weight"], NEARLY_LINEAR)
        head[f"{HEAD_NORM}.weight"] += 1
        return dataclasses.replace(self, classifier_pooling=pooling), weights | head

    @classmethod
    def read_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """transformers 5's keys come before 4's. Some published files have stray keys of BERT."""
        known = {k: v for k, v in stated.items() if k not in (*_CONFIG_KEYS, "type_vocab_size")}
        known |= {name: stated[key] for name, key in _CONFIG_KEYS.items() if key in stated}
        rotations = stated.get("rope_parameters") or {}
        for kind, name in _THETAS.items():
            rotation = rotations.get(kind) or {}
            if stated.get("rope_scaling") or rotation.get("rope_type", "default") != "default":
                raise UserError("its rotary positions are scaled. Use a model with the plain ones.")
            known[name] = rotation.get("rope_theta", known.get(name))
        if known["local_rope_theta"] is None and "local_rope_theta" in stated:
            known["local_rope_theta"] = known["global_rope_theta"]  # what null means
        if kinds := stated.get("layer_types"):
            period = [*kinds, _GLOBAL].index(_GLOBAL, 1)
            if list(kinds) != _layer_types(len(kinds), period):
                raise UserError(
                    "its layer_types are irregular. Use a model whose global layers are evenly "
                    "spaced, from the first on."
                )
            if list(kinds) != _layer_types(len(kinds), known.get("global_attn_every_n_layers", 3)):
                known["global_attn_every_n_layers"] = period
        if not stated.get("tie_word_embeddings", True):
            raise UserError("its decoder is not its token table. Use a model with tied weights.")
        if (activation := known.get("classifier_activation", "gelu")) not in ("gelu", "silu"):
            raise UserError(f"classifier_activation={activation!r} is unknown. Use gelu or silu.")
        return known

    def write_config(self, special: Any) -> dict[str, Any]:
        """With the keys of both transformers 4 and 5."""
        fields = super().write_config(special).items()
        stated = {_CONFIG_KEYS.get(k, k): v for k, v in fields if k != "type_vocab_size"}
        stated |= dict.fromkeys(["embedding_dropout", "classifier_dropout"], stated["mlp_dropout"])
        stated |= dict.fromkeys(["cls_token_id", "bos_token_id"], special.cls)
        stated |= dict.fromkeys(["sep_token_id", "eos_token_id"], special.sep)
        return stated | {
            "layer_types": _layer_types(self.num_hidden_layers, self.global_attn_every_n_layers),
            "rope_parameters": {
                kind: {"rope_type": "default", "rope_theta": stated[name]}
                for kind, name in _THETAS.items()
            },
        }

    def _joined(self) -> dict[str, list[str]]:
        """Each weight that the files join, and its parts."""
        joined = {}
        for number in range(self.num_hidden_layers):
            layer = layer_names(number)
            for name, parts in [("attn.Wqkv", layer[:3]), ("mlp.Wi", layer[5:7])]:
                for kind in ("weight", "bias"):
                    joined[f"{_LAYERS}{number}.{name}.{kind}"] = [f"{x}.{kind}" for x in parts]
        return joined

    def stored_name(self, name: str, kind: str = SEQUENCE_CLASSIFICATION) -> str:
        whole = next((whole for whole, parts in self._joined().items() if name in parts), name)
        return whole.replace(SPAN_HEAD, "classifier")

    def read_weights(self, stored: Weights, stated: Mapping[str, Any]) -> Weights:
        weights = {"model." * k.startswith(_OF_A_BARE_ENCODER) + k: stored[k] for k in stored}
        for whole, parts in self._joined().items():
            if whole in weights:
                arrays = np.array_split(weights.pop(whole), len(parts))
                weights.update(zip(parts, arrays, strict=True))
        if (decoder := weights.pop("decoder.weight", None)) is not None:
            weights.setdefault(TOKEN_TABLE, decoder)
        classes = "".join(stated.get("architectures") or ())
        if "MaskedLM" in classes and not stated.get("decoder_bias", True):
            weights[OUTPUT_BIAS] = np.zeros(self.vocab_size, np.float32)
        if "QuestionAnswering" in classes:
            return {k.replace("classifier", SPAN_HEAD): v for k, v in weights.items()}
        return weights

    def write_weights(self, weights: Weights, kind: str, special: Any) -> Weights:
        left_out = self.pooler_shapes() if kind == ENCODER else {}
        stored = {
            k.replace(SPAN_HEAD, "classifier"): weights[k] for k in weights if k not in left_out
        }
        for whole, parts in self._joined().items():
            if parts[0] in stored:
                stored[whole] = np.concatenate([stored.pop(name) for name in parts])
        return stored


def _layer_types(layers: int, period: int) -> list[str]:
    return [_LOCAL if number % period else _GLOBAL for number in range(layers)]

"""DistilBERT: BERT under other names, with no segment table."""

from collections.abc import Mapping
from typing import Any, ClassVar

from bertpre.config import BertConfig
from bertpre.pretrained.family import SEQUENCE_CLASSIFICATION, Family
from bertpre.vocab.tokenizer import SpecialIds

_OF_A_LAYER = {
    "attention.self.query": "attention.q_lin",
    "attention.self.key": "attention.k_lin",
    "attention.self.value": "attention.v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
}
_CONFIG_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_CONSTANTS = {"type_vocab_size": 0, "layer_norm_eps": 1e-12}  # its config.json cannot set these


class DistilBert(Family):
    names: ClassVar = {
        **{
            f"bert.encoder.layer.#.{bert}": f"distilbert.transformer.layer.#.{theirs}"
            for bert, theirs in _OF_A_LAYER.items()
        },
        "cls.predictions.transform.dense": "vocab_transform",
        "cls.predictions.transform.LayerNorm": "vocab_layer_norm",
        "cls.predictions.bias": "vocab_projector.bias",
        "bert.": "distilbert.",
    }
    classifier_names: ClassVar = {"bert.pooler.dense": "pre_classifier"}
    classes_with_pooler = (SEQUENCE_CLASSIFICATION,)
    pooler_activation = "relu"

    def read_config(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        ours = {name: stated[key] for name, key in _CONFIG_KEYS.items() if key in stated}
        return super().read_config(stated) | ours | _CONSTANTS

    def write_config(self, config: BertConfig, special: SpecialIds) -> dict[str, Any]:
        fields = super().write_config(config, special)
        return {_CONFIG_KEYS.get(k, k): v for k, v in fields.items() if k not in _CONSTANTS}

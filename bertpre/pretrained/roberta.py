"""RoBERTa, and XLM-RoBERTa and CamemBERT, which differ from it in their tokenizers alone.

Their positions count from one past the padding id. Ours count from 0, so the position table
loses its first rows when it is read, and gets them back, as zeros, when it is written.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bertpre.config import BertConfig
from bertpre.pretrained.bert import Weights
from bertpre.pretrained.family import SEQUENCE_CLASSIFICATION, Family, Stored
from bertpre.vocab.tokenizer import SpecialIds

_POSITIONS = "encoder.embeddings.positions"


def _first_position(stated: Mapping[str, Any]) -> int:
    pad = stated.get("pad_token_id")
    return 2 if pad is None else int(pad) + 1


class Roberta(Family):
    names: ClassVar = {
        "cls.predictions.transform.dense": "lm_head.dense",
        "cls.predictions.transform.LayerNorm": "lm_head.layer_norm",
        "cls.predictions.": "lm_head.",
        "bert.": "roberta.",
    }
    classifier_names: ClassVar = {
        "bert.pooler.dense": "classifier.dense",
        "classifier": "classifier.out_proj",
    }
    classes_with_pooler = (SEQUENCE_CLASSIFICATION, "BertModel")
    mlm_activation = "gelu"

    def read_config(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        positions = stated.get("max_position_embeddings", 512) - _first_position(stated)
        return super().read_config(stated) | {"max_position_embeddings": positions}

    def write_config(self, config: BertConfig, special: SpecialIds) -> dict[str, Any]:
        return super().write_config(config, special) | {
            "max_position_embeddings": config.max_position_embeddings + special.pad + 1,
            "bos_token_id": special.cls,
            "eos_token_id": special.sep,
        }

    def read_weights(self, stored: Stored, stated: Mapping[str, Any]) -> Weights:
        weights = super().read_weights(stored, stated)
        if _POSITIONS in weights:  # a hole is named when the model is built
            weights[_POSITIONS] = weights[_POSITIONS][_first_position(stated) :]
        return weights

    def write_weights(self, weights: Weights, bert_class: str, special: SpecialIds) -> Stored:
        table = np.pad(weights[_POSITIONS], [(special.pad + 1, 0), (0, 0)])
        return super().write_weights(weights | {_POSITIONS: table}, bert_class, special)

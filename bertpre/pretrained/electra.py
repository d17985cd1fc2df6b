"""ELECTRA: BERT whose embeddings may have a size of their own.

A generator has a masked-LM head. A discriminator has none, and its own head is not used.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from bertpre.config import BertConfig
from bertpre.pretrained.family import SEQUENCE_CLASSIFICATION, Family
from bertpre.vocab.tokenizer import SpecialIds


class Electra(Family):
    names: ClassVar = {
        "cls.predictions.transform.": "generator_predictions.",
        "cls.predictions.bias": "generator_lm_head.bias",
        "bert.": "electra.",
    }
    classifier_names: ClassVar = {
        "bert.pooler.dense": "classifier.dense",
        "classifier": "classifier.out_proj",
    }
    classes_with_pooler = (SEQUENCE_CLASSIFICATION,)
    pooler_activation = "gelu"
    mlm_activation = "gelu"

    def read_config(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        return {"embedding_size": 128, **stated}  # transformers' default

    def write_config(self, config: BertConfig, special: SpecialIds) -> dict[str, Any]:
        return super().write_config(config, special) | {"embedding_size": config.embedding_width}

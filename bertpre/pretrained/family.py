"""How a family of encoders differs from BERT, and the conversion of its files to and from ours."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bertpre.config import BertConfig
from bertpre.pretrained.bert import Weights, from_huggingface, huggingface_name, renamed
from bertpre.vocab.tokenizer import SpecialIds

Stored = dict[str, np.ndarray]  # under the names of the family's files
PRETRAINING, SEQUENCE_CLASSIFICATION = "BertForPreTraining", "BertForSequenceClassification"
_OF_A_BARE_ENCODER = ("embeddings.", "embeddings_project.", "encoder.", "transformer.", "pooler.")


@dataclasses.dataclass(frozen=True)
class Family:
    """As it stands it is BERT, and a subclass states what differs.

    A `bert_class` is the class in transformers that a BERT with the same head would have.
    """

    model_type: str  # in config.json
    title: str
    class_prefix: str  # of its classes in transformers

    # From the start of a weight's name in a BERT to the family's. The first match counts.
    names: ClassVar[dict[str, str]] = {"bert.": "bert."}
    # The same for a sequence classifier, whose first dense layer is our pooler.
    classifier_names: ClassVar[dict[str, str]] = {}
    classes_with_pooler: ClassVar[tuple[str, ...]] = (
        PRETRAINING,
        SEQUENCE_CLASSIFICATION,
        "BertModel",
    )
    pooler_activation: ClassVar[str] = "tanh"
    mlm_activation: ClassVar[str | None] = None  # None: that of the layers

    def architecture(self, bert_class: str) -> str:
        if bert_class == PRETRAINING and self.model_type != "bert":
            bert_class = "BertForMaskedLM"
        return self.class_prefix + bert_class.removeprefix("Bert")

    def read_config(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """config.json under the names of `BertConfig`'s fields."""
        return {**stated, "embedding_size": 0}

    def write_config(self, config: BertConfig, special: SpecialIds) -> dict[str, Any]:
        return config.stock_fields() | {"pad_token_id": special.pad}

    def stored_name(self, name: str, bert_class: str = SEQUENCE_CLASSIFICATION) -> str:
        of_head = self.classifier_names if bert_class == SEQUENCE_CLASSIFICATION else {}
        return renamed(huggingface_name(name), of_head | self.names)

    def read_weights(self, stored: Stored, stated: Mapping[str, Any]) -> Weights:
        """`stated` is config.json."""
        prefix = self.names["bert."]
        stored = {prefix + k if k.startswith(_OF_A_BARE_ENCODER) else k: stored[k] for k in stored}
        to_bert = {theirs: name for name, theirs in (self.classifier_names | self.names).items()}
        # An older classifier holds an unused pooler too, which its own dense layer must replace.
        heads_last = sorted(stored, key=lambda name: not name.startswith(prefix))
        return from_huggingface({renamed(name, to_bert): stored[name] for name in heads_last})

    def write_weights(self, weights: Weights, bert_class: str, special: SpecialIds) -> Stored:
        return {
            self.stored_name(name, bert_class): array
            for name, array in weights.items()
            if bert_class in self.classes_with_pooler or not name.startswith("encoder.pooler")
        }

"""Converts between our names for BERT's weights and Hugging Face's, which files use.

Ours are the paths of the layers' attributes. A matrix is [outputs, inputs] under either name.
A run's checkpoints have BERT's names whatever the family.
"""

import re
from collections.abc import Mapping

import numpy as np

Weights = dict[str, np.ndarray]  # under our names

_OF_A_LAYER = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "intermediate": "intermediate.dense",
    "feed_forward_output": "output.dense",
    "output_norm": "output.LayerNorm",
}
# The start of a name, with `#` for a layer's number. The first row that matches counts.
_PREFIXES = {
    "encoder.embeddings.tokens": "bert.embeddings.word_embeddings.weight",
    "encoder.embeddings.positions": "bert.embeddings.position_embeddings.weight",
    "encoder.embeddings.types": "bert.embeddings.token_type_embeddings.weight",
    "encoder.embeddings.output_norm": "bert.embeddings.LayerNorm",
    "encoder.embeddings.projection": "bert.embeddings_project",  # ELECTRA's
    **{f"encoder.layers.#.{k}": f"bert.encoder.layer.#.{v}" for k, v in _OF_A_LAYER.items()},
    "encoder.pooler": "bert.pooler.dense",
    "mlm_dense": "cls.predictions.transform.dense",
    "mlm_norm": "cls.predictions.transform.LayerNorm",
    "mlm_bias": "cls.predictions.bias",
    "nsp": "cls.seq_relationship",
    "head.cnn_classifier": "cnn.classifier",
    "head.": "",  # a task's head names its layers as transformers does
}


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if match := re.match(re.escape(old).replace(r"\#", r"(\d+)"), name):
            return new.replace("#", "".join(match.groups())) + name[match.end() :]
    return name


def huggingface_name(name: str) -> str:
    return renamed(name, _PREFIXES)


def to_huggingface(weights: Weights) -> dict[str, np.ndarray]:
    return {huggingface_name(name): array for name, array in weights.items()}


def from_huggingface(stored: Mapping[str, np.ndarray]) -> Weights:
    ours = {theirs: name for name, theirs in _PREFIXES.items()}
    return {renamed(_usual(k), ours): v.astype(np.float32, copy=False) for k, v in stored.items()}


def _usual(name: str) -> str:
    """Older models call a norm's weights gamma and beta."""
    name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
    return name.replace("cls.predictions.decoder.bias", "cls.predictions.bias")

"""Architectures and heads as pure functions, and the back ends that run them.

Only `tensorflow_ops`, with its kernels and attention, and `keras_ops` import TensorFlow.
"""

from collections.abc import Mapping
from typing import Any

from bertpre.errors import UserError
from bertpre.models.architecture import Architecture
from bertpre.models.bert import Bert, Camembert, DistilBert, Electra, Roberta, XlmRoberta
from bertpre.models.modernbert import ModernBert

ARCHITECTURES: dict[str, type[Architecture]] = {
    kind.model_type: kind
    for kind in (Bert, ModernBert, Roberta, XlmRoberta, Camembert, DistilBert, Electra)
}


def architecture_from_record(record: Mapping[str, Any]) -> Architecture:
    """The reverse of `Architecture.to_record`."""
    if record["family"] not in ARCHITECTURES:
        raise UserError(f"This bertpre does not know the family {record['family']!r}. Upgrade it.")
    return ARCHITECTURES[record["family"]].of(record)

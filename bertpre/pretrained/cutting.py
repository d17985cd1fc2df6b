"""A pretrained model with fewer layers."""

import dataclasses
import logging
import re

from bertpre.errors import UserError
from bertpre.pretrained.bert import Weights
from bertpre.pretrained.handle import PretrainedModel

log = logging.getLogger(__name__)

_OF_A_LAYER = re.compile(r"encoder\.layers\.(\d+)\.(.+)")


def spread_layers(count: int, total: int) -> list[int]:
    """From the first to the last, whose output is what pooling and the heads know: 0, 2, 5 of 6."""
    return [index * (total - 1) // max(1, count - 1) for index in range(count)]


def cut(model: PretrainedModel, count: int, spreads: bool) -> PretrainedModel:
    """Keeps `count` layers: the first ones or, with `spreads`, some from the whole stack."""
    total = model.config.num_hidden_layers
    if count > total:
        raise UserError(
            f"--num_hidden_layers={count} is more than the {total} layers of {model.name}. "
            "Give fewer, or leave it out."
        )
    if count == total:
        return model
    kept = spread_layers(count, total) if spreads else list(range(count))
    log.info("Keeping layers %s of the %d in %s.", ", ".join(map(str, kept)), total, model.name)
    weights: Weights = {}
    for name, array in model.weights.items():
        if not (match := _OF_A_LAYER.fullmatch(name)):
            weights[name] = array
        elif int(match[1]) in kept:
            weights[f"encoder.layers.{kept.index(int(match[1]))}.{match[2]}"] = array
    config = dataclasses.replace(model.config, num_hidden_layers=count)
    return dataclasses.replace(model, config=config, read_weights=weights.copy)

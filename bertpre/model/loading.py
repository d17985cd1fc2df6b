"""Puts a pretrained model's weights into Keras layers: to use them, or to train them further."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from bertpre.config import BertConfig
from bertpre.errors import UserError
from bertpre.model import initialization
from bertpre.model.encoder import Encoder
from bertpre.model.heads import TaskModel
from bertpre.model.initialization import OUTPUT_BIAS, POSITION_TABLE, TOKEN_TABLE, Shapes
from bertpre.model.layers import Module, set_weights, weight_shapes
from bertpre.model.pretraining import PretrainingModel
from bertpre.pretrained.bert import Weights
from bertpre.pretrained.handle import PretrainedModel
from bertpre.vocab.spelling import extends, spellings
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Module)
_FINE_TUNING_DROPOUT = 0.1


def for_fine_tuning(config: BertConfig) -> BertConfig:
    """Pretraining may do without dropout, but whoever fine-tunes the export expects BERT's."""
    return dataclasses.replace(
        config,
        hidden_dropout_prob=config.hidden_dropout_prob or _FINE_TUNING_DROPOUT,
        attention_probs_dropout_prob=config.attention_probs_dropout_prob or _FINE_TUNING_DROPOUT,
    )


def loaded(
    model: M, pretrained: PretrainedModel, prefix: str = "", optional: tuple[str, ...] = ()
) -> M:
    """Weights whose names begin as `optional` are zero if they are missing."""
    shapes = weight_shapes(model, prefix)
    missing = _missing(pretrained.weights, shapes, pretrained)
    optional += _unused(model)
    if needed := [name for name in missing if not name.startswith(optional)]:
        raise UserError(
            f"{pretrained.name} has no {_layers_of(needed, pretrained)}, which this needs. "
            "Use a model that was saved with that head."
        )
    zeros = {name: np.zeros(shapes[name], np.float32) for name in missing}
    set_weights(model, pretrained.weights | zeros, prefix)
    return model


def _unused(model: Module) -> tuple[str, ...]:
    """How the names begin of weights that the model holds, but never reads."""
    is_idle = isinstance(model, TaskModel) and not model.head.reads_pooled
    return ("encoder.pooler",) if is_idle else ()


def check_encoder(pretrained: PretrainedModel) -> None:
    """Refuses a hole in the encoder, or a weight of another shape than its config means."""
    config = pretrained.config
    one_row = Encoder(dataclasses.replace(config, vocab_size=1), has_pooler=False)
    shapes = weight_shapes(one_row, "encoder")
    shapes[TOKEN_TABLE] = (config.vocab_size, config.embedding_width)
    _missing(pretrained.weights, shapes, pretrained)


def load_encoder(pretrained: PretrainedModel) -> Encoder:
    encoder = Encoder(for_fine_tuning(pretrained.config))
    return loaded(encoder, pretrained, "encoder", ("encoder.pooler",))


def load_pretraining_model(pretrained: PretrainedModel) -> PretrainingModel:
    return loaded(PretrainingModel(pretrained.config), pretrained, "", ("encoder.pooler", "nsp"))


def continued_weights(
    model: Module, start: PretrainedModel, tokenizer: Tokenizer, seed: int
) -> Weights:
    """What `start` has, but for a task's head, fitted to the model's tables. The rest is new."""
    shapes = weight_shapes(model)
    kept = {name: array for name, array in start.weights.items() if not name.startswith("head.")}
    _fit_tables(kept, start, model.config, tokenizer)
    missing = _missing(kept, shapes, start)
    if named := [name for name in missing if not name.startswith(_unused(model))]:
        log.info("Not in %s, so freshly initialised: %s", start.name, _layers_of(named, start))
    fresh = {name: shapes[name] for name in missing}
    return kept | initialization.classic_weights(fresh, model.config.initializer_range, seed)


def _fit_tables(
    weights: Weights, start: PretrainedModel, config: BertConfig, tokenizer: Tokenizer
) -> None:
    known = len(start.tokenizer)
    kept = known if extends(tokenizer, start.tokenizer) else 0
    if kept and start.config.vocab_size > known:
        log.info("Leaving out %d embeddings that no token uses.", start.config.vocab_size - known)
    spelled = [
        ids or [start.tokenizer.special.unk] for ids in spellings(start.tokenizer, tokenizer)[kept:]
    ]
    for name in weights.keys() & {TOKEN_TABLE, OUTPUT_BIAS}:
        added = [weights[name][ids].mean(axis=0, keepdims=True) for ids in spelled]
        weights[name] = np.concatenate([weights[name][:kept], *added])
    rows = config.max_position_embeddings
    if (table := weights.get(POSITION_TABLE)) is not None and len(table) != rows:
        log.info("Resizing the position table from %d rows to %d.", len(table), rows)
        # Copies keep what the model knows of near neighbours (Beltagy et al. 2020).
        weights[POSITION_TABLE] = np.resize(table[: start.max_length], (rows, table.shape[1]))


def _missing(weights: Weights, shapes: Shapes, source: PretrainedModel) -> list[str]:
    """A weight of another shape, or a hole in the encoder, is refused."""
    for name, shape in shapes.items():
        if name in weights and weights[name].shape != shape:
            raise UserError(
                f"{source.name}: {source.family.stored_name(name)} has shape "
                f"{weights[name].shape}, but its config.json means {shape}. "
                "Restore the model's files."
            )
        if name not in weights and name.startswith(("encoder.embeddings", "encoder.layers")):
            raise UserError(
                f"{source.name} lacks {source.family.stored_name(name)}, so it is not a whole "
                f"{source.family.title}. Restore the model's files."
            )
    return [name for name in shapes if name not in weights]


def _layers_of(names: Iterable[str], source: PretrainedModel) -> str:
    """For a message: each layer once, under the name that the model's files use."""
    stored = map(source.family.stored_name, names)
    return ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in stored))

"""The weights that a run starts from: new ones, or those of a trained model."""

import dataclasses
import logging

import numpy as np

from bertpre.config import Architecture, Config
from bertpre.export.saved import Saved, layers_of
from bertpre.model import initial, word_matching
from bertpre.model.parts import Part, Weights, weight_shapes
from bertpre.vocab.extend import old_pieces
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def matches_words(config: Config, shape: Architecture) -> bool:
    is_new = config.model.recipe == "fast" and not config.model.init_checkpoint
    is_wanted = config.model.word_matching and config.examples.objective == "mlm_nsp"
    return is_new and is_wanted and word_matching.fits(shape)


def new_weights(model: Part, config: Config, log_frequencies: np.ndarray) -> Weights:
    shapes, seed = weight_shapes(model), config.training.random_seed
    if config.model.recipe == "classic":
        return initial.classic_weights(shapes, model.shape.initializer_range, seed)
    weights = initial.neighbour_weights(shapes, model.shape, log_frequencies, seed)
    if matches_words(config, model.shape):
        word_matching.add_word_matching(weights, model.shape, log_frequencies)
    return weights


def continued_weights(model: Part, start: Saved, tokenizer: Tokenizer, seed: int) -> Weights:
    """What `start` has, fitted to the model's tables. The rest is new, and named."""
    shapes = weight_shapes(model)
    kept = {k: v for k, v in start.weights.items() if k.startswith(("bert.", "cls."))}
    start = dataclasses.replace(start, weights=_fit_tables(kept, start, model.shape, tokenizer))
    missing = start.missing(shapes)
    if missing:
        log.info("Not in %s, so freshly initialised: %s", start.name, layers_of(missing))
    fresh = {name: shapes[name] for name in missing}
    return start.weights | initial.classic_weights(fresh, model.shape.initializer_range, seed)


def _fit_tables(
    weights: Weights, start: Saved, shape: Architecture, tokenizer: Tokenizer
) -> Weights:
    known = len(start.tokenizer)
    if start.shape.vocab_size > known:
        log.info("Leaving out %d embeddings that no piece uses.", start.shape.vocab_size - known)
    spellings = old_pieces(start.tokenizer, tokenizer)
    for name in weights.keys() & {initial.TOKEN_TABLE, initial.OUTPUT_BIAS}:
        added = [weights[name][ids].mean(axis=0, keepdims=True) for ids in spellings]
        weights[name] = np.concatenate([weights[name][:known], *added])
    rows = shape.max_position_embeddings
    if (table := weights.get(initial.POSITION_TABLE)) is not None and len(table) != rows:
        log.info("Resizing the position table from %d rows to %d.", len(table), rows)
        # Copies keep what the model knows of near neighbours (Beltagy et al. 2020).
        weights[initial.POSITION_TABLE] = np.resize(
            table[: start.max_length], (rows, table.shape[1])
        )
    return weights

"""Makes Keras layers of a saved model, and the probe on which an export must agree with them."""

import dataclasses
from typing import Any, TypeVar

import numpy as np

from bertpre.config import Architecture
from bertpre.errors import TrainingError, UserError
from bertpre.export.saved import Saved, layers_of
from bertpre.model.classifier import Classifier
from bertpre.model.encoder import Encoder
from bertpre.model.parts import Part, set_weights, weight_shapes
from bertpre.model.pretraining import PretrainingModel

P = TypeVar("P", bound=Part)
_FINE_TUNING_DROPOUT = 0.1


def for_fine_tuning(shape: Architecture) -> Architecture:
    """Pretraining may do without dropout, but whoever fine-tunes the export expects BERT's."""
    return dataclasses.replace(
        shape,
        hidden_dropout_prob=shape.hidden_dropout_prob or _FINE_TUNING_DROPOUT,
        attention_probs_dropout_prob=shape.attention_probs_dropout_prob or _FINE_TUNING_DROPOUT,
    )


def _loaded(model: P, saved: Saved, prefix: str, optional: tuple[str, ...]) -> P:
    """Weights whose names begin as `optional` are zero if they are missing."""
    shapes = {prefix + name: shape for name, shape in weight_shapes(model).items()}
    missing = saved.missing(shapes)
    if needed := [name for name in missing if not name.startswith(optional)]:
        raise UserError(
            f"{saved.name} has no {layers_of(needed)}, which this needs. "
            "Use a model that was saved with that head."
        )
    weights = saved.weights | {name: np.zeros(shapes[name], np.float32) for name in missing}
    set_weights(model, {name.removeprefix(prefix): array for name, array in weights.items()})
    return model


def build_encoder(saved: Saved) -> Encoder:
    return _loaded(Encoder(for_fine_tuning(saved.shape)), saved, "bert.", ("bert.pooler",))


def build_pretraining_model(saved: Saved) -> PretrainingModel:
    return _loaded(PretrainingModel(saved.shape), saved, "", ("bert.pooler", "cls.seq_rel"))


def build_classifier(saved: Saved) -> Classifier:
    if saved.task_head is None:
        raise UserError(f"{saved.name} has no task head. Train one with `bertpre finetune`.")
    outputs, head = len(saved.task_head.labels), saved.task_head.head
    return _loaded(Classifier(for_fine_tuning(saved.shape), outputs, head), saved, "", ())


def probe(saved: Saved) -> dict[str, np.ndarray]:
    """Two pairs of random pieces as transformers takes them; the second is padded."""
    length = min(saved.max_length, 16)
    ordinary = np.flatnonzero(saved.tokenizer.is_ordinary)
    columns = np.tile(np.arange(length), (2, 1))
    inputs = {
        "input_ids": np.random.default_rng(0).choice(ordinary, (2, length)),
        "attention_mask": columns < np.array([[length], [length - 3]]),
        "token_type_ids": columns >= length // 2,
    }
    return {name: array.astype(np.int32) for name, array in inputs.items()}


def check_close(found: Any, expected: Any, what: str) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    error = np.abs(found - expected).max()
    if not error <= 1e-3 * max(1.0, np.abs(expected).max()):
        raise TrainingError(
            f"The {what} export differs from the trained model by {error:.2g}, so it was not "
            "written. The checkpoints are whole. Please report this."
        )

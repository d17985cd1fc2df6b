"""The probe on which an export must agree with the trained model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.errors import TrainingError
from bertpre.pretrained.handle import PretrainedModel


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """From Ampere on, a GPU rounds float32 products to TF32, which is beyond the tolerance."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def probe(pretrained: PretrainedModel) -> dict[str, np.ndarray]:
    """Two pairs of random tokens as transformers takes them; the second is padded."""
    length = min(pretrained.max_length, 16)
    ordinary = np.flatnonzero(pretrained.tokenizer.is_ordinary)
    columns = np.tile(np.arange(length), (2, 1))
    inputs = {
        "input_ids": np.random.default_rng(0).choice(ordinary, (2, length)),
        "attention_mask": columns < np.array([[length], [length - 3]]),
        "token_type_ids": columns >= length // 2,
    }
    return {name: inputs[name].astype(np.int32) for name in pretrained.config.input_names}


def check_close(found: Any, expected: Any, what: str) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    error = np.abs(found - expected).max()
    if not error <= 1e-3 * max(1.0, np.abs(expected).max()):
        raise TrainingError(
            f"The {what} export differs from the trained model by {error:.2g}, so it was not "
            "written. The checkpoints are whole. Please report this."
        )

"""Keras, SavedModel and TFRecord files, and the outputs that every export must give."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bertpre.dataset.batches import Batches
from bertpre.errors import TrainingError
from bertpre.models.keras_ops import keras_model, padded_tokens
from bertpre.models.tensorflow_ops import Network, TensorFlowOps
from bertpre.predict import named_outputs
from bertpre.pretrained import PretrainedModel
from bertpre.run import ExportManifest
from bertpre.tasks import task_of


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
    """Two pairs of random tokens as transformers takes them; the second is padded.

    They are longer than a local layer sees.
    """
    length = min(pretrained.max_length, 16 + (pretrained.architecture.window(1) or 0))
    ordinary = np.flatnonzero(pretrained.tokenizer.is_ordinary)
    columns = np.tile(np.arange(length), (2, 1))
    inputs = {
        "input_ids": np.random.default_rng(0).choice(ordinary, (2, length)),
        "attention_mask": columns < np.array([[length], [length - 3]]),
        "token_type_ids": columns >= length // 2,
    }
    return {name: inputs[name].astype(np.int32) for name in pretrained.architecture.input_names}


def check_close(found: Any, expected: Any, what: str) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    error = np.abs(found - expected).max()
    if not error <= 1e-3 * max(1.0, np.abs(expected).max()):
        raise TrainingError(
            f"The {what} export differs from the trained model by {error:.2g}, so it was not "
            "written. The checkpoints are whole. Please report this."
        )


def signature_of(pretrained: PretrainedModel, dtype: str) -> list[tf.TensorSpec]:
    names = pretrained.architecture.input_names
    return [tf.TensorSpec([None, None], dtype, name) for name in names]


def trained_forward(pretrained: PretrainedModel) -> Callable[..., dict[str, tf.Tensor]]:
    """From transformers' inputs, by the operations that trained it."""
    shapes, outputs = named_outputs(pretrained, task_of(pretrained))
    ops = TensorFlowOps(Network.of(shapes, pretrained.weights))
    return lambda *inputs: outputs(ops, padded_tokens(*inputs))


def check_outputs(found: Mapping[str, Any], pretrained: PretrainedModel, what: str) -> None:
    """`found` are an export's outputs on the `probe`."""
    for name, expected in trained_forward(pretrained)(*probe(pretrained).values()).items():
        check_close(found[name], expected, what)


def _keras_model(pretrained: PretrainedModel) -> keras.Model:
    _, outputs = named_outputs(pretrained, task_of(pretrained))
    return keras_model(pretrained.architecture, pretrained.weights, outputs)


def write_keras(pretrained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    _keras_model(pretrained).save(folder / "model.keras")
    found = keras.models.load_model(folder / "model.keras")(probe(pretrained))
    check_outputs(found, pretrained, "Keras")


def write_saved_model(pretrained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    """`serve` has no dropout, and `train` has. Gradients flow through both."""
    model, archive = _keras_model(pretrained), keras.export.ExportArchive()

    def endpoint(training: bool) -> Callable[..., Any]:
        def call(input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
            arrays = (input_ids, attention_mask, token_type_ids)
            inputs = dict(zip(pretrained.architecture.input_names, arrays, strict=False))
            return model(inputs, training=training)

        return call

    archive.track(model)
    for name in ("serve", "train"):
        archive.add_endpoint(name, endpoint(name == "train"), signature_of(pretrained, "int32"))
    archive.write_out(str(folder), verbose=False)
    loaded = tf.saved_model.load(str(folder))  # it owns the variables, so it must stay referenced
    check_outputs(loaded.serve(*probe(pretrained).values()), pretrained, "SavedModel")


def write_tfrecord(batches: Batches, path: Path, needs_label: bool) -> tuple[int, int]:
    """Examples for google-research/bert's run_pretraining.py. Counts those written and left out.

    `batches` hold one pair a sequence. The format cannot say that a pair has no NSP label.
    """
    count = left_out = 0
    with tf.io.TFRecordWriter(str(path)) as writer:
        for batch in batches.one_pass(256):
            whole_numbers = {
                "input_ids": batch.token_ids,
                "input_mask": batch.sequence_ids,
                "segment_ids": batch.type_ids,
                "masked_lm_positions": batch.mlm_positions,
                "masked_lm_ids": batch.mlm_targets,
                "next_sentence_labels": batch.nsp_labels,
            }
            wanted = (batch.nsp_weights if needs_label else batch.sequence_ids)[:, 0].nonzero()[0]
            left_out += int(batch.sequence_ids[:, 0].sum()) - len(wanted)
            for row in wanted:
                example = tf.train.Example()
                features = example.features.feature
                for name, values in whole_numbers.items():
                    features[name].int64_list.value.extend(values[row].tolist())
                features["masked_lm_weights"].float_list.value.extend(
                    batch.mlm_weights[row].tolist()
                )
                writer.write(example.SerializeToString())
                count += 1
    read_back = sum(len(records) for records in tf.data.TFRecordDataset(str(path)).batch(4096))
    if read_back != count:
        raise TrainingError(f"{path} holds {read_back:,} of {count:,} examples. Is the disk full?")
    return count, left_out

"""Keras and SavedModel exports: the encoder or, once fine-tuned, the classifier."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from bertpre.export import checks
from bertpre.export.keras_twin import keras_twin
from bertpre.model.encoder import Tokens
from bertpre.model.loading import load_encoder
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import ExportManifest
from bertpre.tasks import task_of

Forward = Callable[..., dict[str, tf.Tensor]]


def signature_of(pretrained: PretrainedModel) -> list[tf.TensorSpec]:
    return [tf.TensorSpec([None, None], tf.int32, name) for name in pretrained.config.input_names]


def forward_of(pretrained: PretrainedModel) -> tuple[Any, Forward]:
    task = task_of(pretrained)
    model = task.load_model(pretrained) if task else load_encoder(pretrained)

    def forward(
        input_ids: Any, attention_mask: Any, token_type_ids: Any = None, key: Any = None
    ) -> Any:
        output = model(Tokens.padded(input_ids, attention_mask, token_type_ids), key=key)
        if task:
            return {task.output_name: output}
        states = output.hidden_states[-1]
        if "encoder.pooler.weight" not in pretrained.weights:
            return {"last_hidden_state": states}
        return {"last_hidden_state": states, "pooler_output": model.pool(states[:, 0])}

    return model, forward


def check_outputs(
    found: Mapping[str, Any], forward: Forward, pretrained: PretrainedModel, what: str
) -> None:
    for name, expected in forward(**checks.probe(pretrained)).items():
        checks.check_close(found[name], expected, what)


def write_keras(pretrained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    keras_twin(pretrained, with_head=True).save(folder / "model.keras")
    found = keras.models.load_model(folder / "model.keras")(checks.probe(pretrained))
    check_outputs(found, forward_of(pretrained)[1], pretrained, "Keras")


def write_saved_model(pretrained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    """`serve` has no dropout, and `train` has. Gradients flow through both."""
    model, forward = forward_of(pretrained)

    def serve(input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
        return forward(input_ids, attention_mask, token_type_ids)

    def train(input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
        key = tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32)
        return forward(input_ids, attention_mask, token_type_ids, key)

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, signature_of(pretrained))
    archive.add_endpoint("train", train, signature_of(pretrained))
    archive.write_out(str(folder), verbose=False)
    loaded = tf.saved_model.load(str(folder))  # it owns the variables, so it must stay referenced
    found = loaded.serve(*checks.probe(pretrained).values())
    check_outputs(found, forward, pretrained, "SavedModel")

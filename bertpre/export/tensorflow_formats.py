"""Keras, SavedModel and ONNX exports: the encoder or, once fine-tuned, the classifier."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from bertpre.errors import UserError
from bertpre.export import building
from bertpre.export.keras_twin import keras_twin
from bertpre.export.saved import Saved
from bertpre.model.encoder import Tokens

_INPUTS = [
    tf.TensorSpec([None, None], tf.int32, name)
    for name in ("input_ids", "attention_mask", "token_type_ids")
]
Forward = Callable[..., dict[str, tf.Tensor]]


def _forward(saved: Saved) -> tuple[Any, Forward]:
    model: Any = (building.build_classifier if saved.task_head else building.build_encoder)(saved)

    def forward(input_ids: Any, attention_mask: Any, token_type_ids: Any, key: Any = None) -> Any:
        output = model(Tokens.padded(input_ids, attention_mask, token_type_ids), key=key)
        if saved.task_head:
            return {"logits": output}
        states = output.hidden_states[-1]
        return {"last_hidden_state": states, "pooler_output": model.pool(states[:, 0])}

    return model, forward


def _check(found: Mapping[str, Any], forward: Forward, saved: Saved, what: str) -> None:
    for name, expected in forward(**building.probe(saved)).items():
        building.check_close(found[name], expected, what)


def write_keras(saved: Saved, folder: Path, facts: dict[str, Any]) -> None:
    keras_twin(saved, with_head=True).save(folder / "model.keras")
    found = keras.models.load_model(folder / "model.keras")(building.probe(saved))
    _check(found, _forward(saved)[1], saved, "Keras")


def write_saved_model(saved: Saved, folder: Path, facts: dict[str, Any]) -> None:
    """`serve` has no dropout, and `train` has. Gradients flow through both."""
    model, forward = _forward(saved)

    def serve(input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        return forward(input_ids, attention_mask, token_type_ids)

    def train(input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        key = tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32)
        return forward(input_ids, attention_mask, token_type_ids, key)

    forward(**building.probe(saved))  # Keras takes a layer for built only once it has run
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, _INPUTS)
    archive.add_endpoint("train", train, _INPUTS)
    archive.write_out(str(folder), verbose=False)
    loaded = tf.saved_model.load(str(folder))  # it owns the variables, so it must stay referenced
    found = loaded.serve(*building.probe(saved).values())
    _check(found, forward, saved, "SavedModel")


def write_onnx(saved: Saved, folder: Path, facts: dict[str, Any]) -> None:
    try:
        import onnxruntime
        import tf2onnx
    except ImportError:
        raise UserError(
            "--format=onnx needs the onnx extra: pip install tf2onnx onnxruntime"
        ) from None
    _, forward = _forward(saved)
    function = tf.function(lambda *inputs: forward(*inputs), input_signature=_INPUTS)
    path = str(folder / "model.onnx")
    tf2onnx.convert.from_function(function, _INPUTS, opset=17, output_path=path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    found = dict(zip(names, session.run(names, building.probe(saved)), strict=True))
    _check(found, forward, saved, "ONNX")

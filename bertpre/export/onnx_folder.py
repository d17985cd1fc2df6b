"""A folder that is served with onnxruntime and tokenizers alone."""

import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tokenizers

from bertpre.errors import UserError
from bertpre.export import checks
from bertpre.export.huggingface import bert_config
from bertpre.export.onnx_readme import readme
from bertpre.export.tensorflow_formats import check_outputs, forward_of, signature_of
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import ExportManifest
from bertpre.tasks import task_of
from bertpre.vocab.files import SPEC

log = logging.getLogger(__name__)

# An ONNX input has one type. Hugging Face's tools pass int64, and know the folder onnx/.
INT32_MODEL, INT64_MODEL = "model.onnx", "onnx/model.onnx"

Comparison = Callable[[Any, Any], list[str]]  # of the float32 and the int8 session, in sentences


def write_onnx(
    pretrained: PretrainedModel,
    folder: Path,
    manifest: ExportManifest,
    compare: Comparison | None = None,
) -> None:
    """With `compare`, the weights are quantized."""
    try:
        import onnxruntime  # noqa: F401
        import tf2onnx
    except ImportError:
        raise UserError(
            "--format=onnx needs the onnx extra: pip install tf2onnx onnxruntime"
        ) from None
    _, forward = forward_of(pretrained)
    signature = signature_of(pretrained)
    function = tf.function(lambda *inputs: forward(*inputs), input_signature=signature)
    model, _ = tf2onnx.convert.from_function(function, signature, opset=17)
    _name_axes(model)
    exact, probe = _session(model), checks.probe(pretrained)
    check_outputs(_outputs(exact, probe), forward, pretrained, "ONNX")
    notes = []
    if compare:
        size, model = model.ByteSize(), _quantized(model)
        notes = [f"Size: {model.ByteSize() / 1e6:.1f} MB, against {size / 1e6:.1f} MB in float32."]
        notes += compare(exact, exact := _session(model))
        for note in notes:
            log.info("%s", note)
    (folder / INT32_MODEL).write_bytes(model.SerializeToString())
    _take_int64(model)
    found = _outputs(_session(model), {name: x.astype(np.int64) for name, x in probe.items()})
    for name, expected in _outputs(exact, probe).items():
        checks.check_close(found[name], expected, "ONNX")
    (folder / INT64_MODEL).parent.mkdir()
    (folder / INT64_MODEL).write_bytes(model.SerializeToString())
    _write_the_rest(pretrained, folder, notes)


def _session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Or an idle session's threads would take cores from the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    content = model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _outputs(session: Any, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def _name_axes(model: Any) -> None:
    for value in [*model.graph.input, *model.graph.output]:
        axes = value.type.tensor_type.shape.dim
        for axis, name in zip(axes, ("batch_size", "sequence_length"), strict=False):
            if axis.dim_param:
                axis.dim_param = name


def _take_int64(model: Any) -> None:
    from onnx import TensorProto, helper

    graph = model.graph
    narrow = {value.name: f"{value.name}_int32" for value in graph.input}
    for node in graph.node:
        node.input[:] = [narrow.get(name, name) for name in node.input]
    for value in graph.input:
        value.type.tensor_type.elem_type = TensorProto.INT64
        cast = helper.make_node("Cast", [value.name], [narrow[value.name]], to=TensorProto.INT32)
        graph.node.insert(0, cast)


def _quantized(model: Any) -> Any:
    """Weights of 7 bits with a scale for each column: 8 would overflow on a CPU without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it gives advice that a user cannot act on
        try:
            quantize_dynamic(model, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True)
        finally:
            logging.disable(disabled)
        return onnx.load(path)


def _write_the_rest(pretrained: PretrainedModel, folder: Path, notes: list[str]) -> None:
    engine, pad = (
        tokenizers.Tokenizer.from_file(str(folder / SPEC)),
        pretrained.tokenizer.special.pad,
    )
    engine.enable_truncation(pretrained.embedding_length)
    engine.enable_padding(pad_id=pad, pad_token=pretrained.tokenizer.tokens[pad])
    engine.save(str(folder / SPEC))
    task = task_of(pretrained)
    files: dict[str, Any] = {"config.json": bert_config(pretrained)}
    if task and task.labels:
        files["labels.json"] = task.labels
    for name, content in files.items():
        (folder / name).write_text(
            json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8"
        )
    (folder / "README.md").write_text(readme(pretrained, task, notes), "utf-8")

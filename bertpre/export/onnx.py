"""A folder that is served with onnxruntime and tokenizers alone."""

import functools
import json
import logging
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tokenizers

from bertpre.config import FinetuneConfig
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.export.huggingface import write_config_json
from bertpre.export.tensorflow_formats import check_outputs, probe, signature_of, trained_forward
from bertpre.models.architecture import Tokens
from bertpre.pretrained import PretrainedModel
from bertpre.run import ExportManifest, Run
from bertpre.run.checkpoints import POOLED_BY
from bertpre.run.metrics import counted
from bertpre.runner import Forward, Runner
from bertpre.tasks import make_task, split_of, task_of
from bertpre.tasks.base import Task
from bertpre.vocab.files import TOKENIZER_JSON

log = logging.getLogger(__name__)


# Where Optimum and transformers.js look for them.
_MODEL, _QUANTIZED = "onnx/model.onnx", "onnx/model_quantized.onnx"
_MOST_BYTES = 2_000_000_000  # of the weights in one file, since protobuf stops at 2 GiB
_LARGE_LOSS = 0.01  # of a score that is 1 at best
_README = """\
# A model for ONNX Runtime

It needs `pip install onnxruntime tokenizers`. Run this in the folder:

```python
import json

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
session = onnxruntime.InferenceSession("{file}")
with open("labels.json", encoding="utf-8") as file:
    labels = json.load(file)


def run(encodings):
    inputs = {{
        "input_ids": [x.ids for x in encodings],
        "attention_mask": [x.attention_mask for x in encodings],
        "token_type_ids": [x.type_ids for x in encodings],
    }}
    feed = {{x.name: np.array(inputs[x.name], np.int64) for x in session.get_inputs()}}
    return session.run(["{output}"], feed)[0]


{usage}


print(predict([{texts}]))
```

| file | |
| --- | --- |
| `{file}` | takes {inputs} as int64, `[batch, length]` |
| `tokenizer.json` | cuts each input to {length} tokens, and pads a batch to its longest |
| `config.json`, `labels.json` | the model's sizes, and its labels if it has any |
{notes}"""
_ENCODER_USAGE = """\
def predict(texts):
    encodings = tokenizer.encode_batch(texts)
    mask = np.array([x.attention_mask for x in encodings])[:, :, None]
    return (run(encodings) * mask).sum(axis=1) / mask.sum(axis=1)  # [texts, hidden]"""


class Int8Trial(NamedTuple):
    """Where the held-out data is, on which int8 weights are measured against float32."""

    run: Run
    sentences: list[str]  # for a model that is not fine-tuned


def write_onnx(
    pretrained: PretrainedModel,
    folder: Path,
    manifest: ExportManifest,
    trial: Int8Trial | None = None,
) -> None:
    """With `trial`, there is a quantized model too."""
    try:
        import onnxruntime  # noqa: F401
        import tf2onnx
    except ImportError:
        raise UserError(
            "--format=onnx needs the onnx extra: pip install tf2onnx onnxruntime"
        ) from None
    signature = signature_of(pretrained, "int64")
    function = tf.function(trained_forward(pretrained), input_signature=signature, autograph=False)
    vars(np).setdefault("product", np.prod)  # tf2onnx calls it for a large model; NumPy 2 lacks it
    # Unless it takes the model for a large one, it copies all the weights for each of its passes.
    model, apart = tf2onnx.convert.from_function(function, signature, opset=17, large_model=True)
    for tensor in model.graph.initializer:
        if tensor.external_data:  # tf2onnx would give each a file of its own
            tensor.raw_data = apart.name_to_tensor_data.pop(tensor.external_data[0].value)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    _name_axes(model)
    (folder / _MODEL).parent.mkdir()
    size, names = _save(model, folder / _MODEL), [output.name for output in model.graph.output]
    exact = _session(folder / _MODEL)
    found = exact.run(names, {name: x.astype(np.int64) for name, x in probe(pretrained).items()})
    check_outputs(dict(zip(names, found, strict=True)), pretrained, "ONNX")

    notes = []
    if trial:
        kept = _in_float32(model.graph, pretrained)
        small = _save(_quantized(folder / _MODEL, kept), folder / _QUANTIZED)
        notes = [f"Size: {small / 1e6:,.1f} MB, against {size / 1e6:,.1f} MB in float32."]
        notes += _compare(pretrained, trial, [exact, _session(folder / _QUANTIZED)])
        for note in notes:
            log.info("%s", note)
    with_data = {path.name.removesuffix("_data"): True for path in folder.glob("onnx/*_data")}
    for_browsers = {"dtype": "q8" if trial else "fp32", "use_external_data_format": with_data}
    write_config_json(pretrained, folder, **{"transformers.js_config": for_browsers})
    _ready_tokenizer(pretrained, folder / TOKENIZER_JSON)
    task = task_of(pretrained)
    labels = json.dumps(task.labels if task else [], indent=2, ensure_ascii=False)
    (folder / "labels.json").write_text(labels + "\n", "utf-8")
    (folder / "README.md").write_text(_readme(pretrained, task, notes), "utf-8")


def _save(model: Any, path: Path) -> int:
    """Returns the size of the weights. Large ones go into a file beside it, as in Optimum."""
    import onnx

    size = sum(tensor.ByteSize() for tensor in model.graph.initializer)
    onnx.save(model, path, save_as_external_data=size > _MOST_BYTES, location=f"{path.name}_data")
    return size


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Or an idle session's threads would take cores from the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _name_axes(model: Any) -> None:
    for value in [*model.graph.input, *model.graph.output]:
        axes = value.type.tensor_type.shape.dim
        for axis, name in zip(axes, ("batch_size", "sequence_length"), strict=False):
            if axis.dim_param:
                axis.dim_param = name


def _in_float32(graph: Any, pretrained: PretrainedModel) -> list[str]:
    """The products that int8 would spoil. A gate's outputs have outliers, and a probe's layer
    reads small differences between large inputs."""
    model, task = pretrained.architecture, pretrained.task
    shapes = [[model.intermediate_size, model.hidden_size]] * model.is_gated
    shapes += [[model.hidden_size, len(task.labels)]] if task and POOLED_BY in task.options else []
    kernels = {x.name for x in graph.initializer if list(x.dims) in shapes}
    return [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] in kernels]


def _quantized(exact: Path, in_float32: list[str]) -> Any:
    """Weights of 7 bits with a scale for each column: 8 would overflow on a CPU without VNNI."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it gives advice that a user cannot act on
        try:
            quantize_dynamic(
                exact,
                path,
                ["MatMul", "Gather"],
                per_channel=True,
                reduce_range=True,
                nodes_to_exclude=in_float32,
                use_external_data_format=True,
            )
        finally:
            logging.disable(disabled)
        return onnx.load(path)


def _ready_tokenizer(pretrained: PretrainedModel, path: Path) -> None:
    """Makes tokenizer.json do by itself what transformers would ask of it."""
    tokenizer, spec = pretrained.tokenizer, json.loads(path.read_text("utf-8"))
    if tokenizer.specials_are_text:  # the file has no setting for that
        spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
    engine = tokenizers.Tokenizer.from_str(json.dumps(spec))
    engine.enable_truncation(pretrained.embedding_length)
    engine.enable_padding(
        pad_id=tokenizer.special.pad, pad_token=tokenizer.tokens[tokenizer.special.pad]
    )
    engine.save(str(path))


def _readme(pretrained: PretrainedModel, task: Task | None, notes: list[str]) -> str:
    texts = '"Your text", "Another, which is longer"'
    if task and len(task.spec.text_columns) == 2:
        texts = '("A question, or a first text", "Its context, or a second text")'
    heading = f"\nThose weights are int8, and `{_MODEL}` has float32. As measured at export:\n\n"
    return _README.format(
        file=_QUANTIZED if notes else _MODEL,
        output=task.output_name if task else "last_hidden_state",
        usage=task.onnx_usage() if task else _ENCODER_USAGE,
        texts=texts,
        inputs=", ".join(f"`{name}`" for name in pretrained.architecture.input_names),
        length=pretrained.embedding_length,
        notes=heading * bool(notes) + "".join(f"- {note}\n" for note in notes),
    )


def _compare(pretrained: PretrainedModel, trial: Int8Trial, sessions: list[Any]) -> list[str]:
    """Of the float32 and the int8 session. A fine-tuned model is scored as `evaluate` scores it."""
    task, seconds = task_of(pretrained), [0.0, 0.0]

    def forward(index: int, tokens: Tokens) -> np.ndarray:
        inputs = tokens.for_transformers(pretrained.architecture.input_names)
        feed, started = {k: x.astype(np.int64) for k, x in inputs.items()}, time.perf_counter()
        (found,) = sessions[index].run([task.output_name if task else "last_hidden_state"], feed)
        seconds[index] += time.perf_counter() - started
        return found

    encoding = Encoding(pretrained.tokenizer, pretrained.embedding_length)
    runners = [Runner(Forward(functools.partial(forward, i)), encoding) for i in range(2)]
    try:
        if task and pretrained.task:
            change = _scores(trial.run, task, runners)
        else:
            change = _cosine([pretrained.prompt + x for x in trial.sentences], runners, bool(task))
    except UserError as error:
        log.warning("The held-out data cannot be read: %s", error)
        return ["The speed and the score were not measured."]
    return [f"Speed: {seconds[0] / seconds[1]:.2f} times that of float32.", change]


def _scores(run: Run, task: Task, runners: list[Runner]) -> str:
    assert run.manifest
    train, heldout = split_of(run, task)
    copied = heldout.are_in(train)
    if copied.any() and not copied.all():
        heldout = heldout.take(np.flatnonzero(~copied))
    name = make_task(task.spec, FinetuneConfig(**run.manifest.settings).finetuning).headline
    before, after = (
        task.metrics(task.predict_labelled(x, heldout), heldout.targets)[name] for x in runners
    )
    if before - after > _LARGE_LOSS:
        log.warning("int8 loses more than a point here. Consider serving %s.", _MODEL)
    return (
        f"{'Training' if copied.all() else 'Held-out'} {name} on {counted(len(heldout), 'row')}: "
        f"{after:.4f}, against {before:.4f} in float32 ({100 * (after - before):+.2f} points)."
    )


def _cosine(sentences: list[str], runners: list[Runner], are_pooled: bool) -> str:
    if not sentences:
        raise UserError("the run has no held-out text.")
    sequences = runners[0].encoding.cut([sentences])
    means = [
        run(sequences) if are_pooled else np.array([x.mean(0) for x in run.by_token(sequences)])
        for run in runners
    ]
    exact, small = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in means)
    return (
        f"The vectors of {len(sentences):,} held-out sentences have a mean cosine of "
        f"{(exact * small).sum(axis=1).mean():.4f} with those of float32."
    )

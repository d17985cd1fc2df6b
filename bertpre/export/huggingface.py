"""The folder that transformers loads as a stock model of its family, with its model card."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.numpy
from huggingface_hub.repocard_data import EvalResult, ModelCardData

from bertpre.export.tensorflow_formats import check_close, check_outputs, probe, trained_forward
from bertpre.models.architecture import ENCODER, PRETRAINING, Tokens
from bertpre.models.keras_ops import padded_tokens
from bertpre.models.numpy_ops import NumpyOps
from bertpre.predict import named_outputs
from bertpre.pretrained import CONFIG, WEIGHTS, PretrainedModel, read_folder
from bertpre.run import ExportManifest
from bertpre.run.metrics import counted, describe_metrics
from bertpre.tasks import task_of
from bertpre.tasks.base import Task

_MLM = "masked language modelling"
_OBJECTIVES = {
    "mlm_nsp": f"{_MLM} and next-sentence prediction",
    "mlm_sop": f"{_MLM} and sentence-order prediction (1 means swapped)",
    "mlm": f"{_MLM} alone, so its pooler and next-sentence head are untrained",
}
_SCORES = """mlm_loss mlm_accuracy accuracy macro_f1 entity_f1 exact_match f1 ndcg_at_10 pearson
    spearman""".split()  # noqa: SIM905
_FOLDER = "path/to/this/folder"
_PIPELINE = """\
from transformers import pipeline

model = pipeline("{pipeline}", model="{folder}")
model("{text}")"""
_CNN_USE = """\
**This is not a stock {} classifier.** Its CNN head is unknown to transformers, where `AutoModel`
loads the encoder alone. Predict with `bertpre predict --model=path/to/this/folder`, or export the
run with `--format=keras`, `saved_model` or `onnx`."""


def write_huggingface(trained: PretrainedModel, folder: Path, manifest: ExportManifest) -> None:
    pretrained = trained.as_stock()  # with a pooler; the other formats take the mean themselves
    model, special = pretrained.architecture, pretrained.tokenizer.special
    write_config_json(pretrained, folder)
    weights = model.write_weights(pretrained.weights, _class_kind(pretrained), special)
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights, {"format": "pt"}))
    (folder / "README.md").write_text(_model_card(pretrained, manifest), encoding="utf-8")

    # NumPy, on the files as they were written, must give what TensorFlow gives on the checkpoint.
    written = read_folder(folder, str(folder))
    shapes, outputs = named_outputs(written, task_of(pretrained))
    of_pretraining = model.pretraining_shapes() if pretrained.has_mlm_head else {}
    for name, array in written.weights_for(shapes | of_pretraining).items():
        check_close(array, pretrained.weights[name], "Hugging Face")
    tokens = Tokens(*(x.numpy() for x in padded_tokens(**probe(pretrained))))
    check_outputs(outputs(NumpyOps(written.weights), tokens), pretrained, "Hugging Face")
    if pretrained is not trained:
        found = trained_forward(pretrained)(*probe(pretrained).values())
        check_outputs(found, trained, "Hugging Face")


def _class_kind(pretrained: PretrainedModel) -> str:
    if task := task_of(pretrained):
        return task.class_kind if task.is_stock else ENCODER
    return PRETRAINING if pretrained.has_mlm_head else ENCODER


def write_config_json(pretrained: PretrainedModel, folder: Path, **more: Any) -> None:
    model = pretrained.architecture.for_fine_tuning()
    config: dict[str, Any] = {
        "architectures": [model.transformers_class(_class_kind(pretrained))],
        "model_type": model.model_type,
        **model.write_config(pretrained.tokenizer.special),
        "tie_word_embeddings": True,
        **more,
    }
    if (task := task_of(pretrained)) and task.labels:
        config["problem_type"] = task.problem_type
        config["id2label"] = dict(enumerate(task.labels))
        config["label2id"] = {label: index for index, label in enumerate(task.labels)}
    (folder / CONFIG).write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _plain(text: str) -> str:
    """Users' text stays text in Markdown: each sign becomes a character reference."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", text)


def _usage(pretrained: PretrainedModel, task: Task | None, pipeline: str) -> str:
    if task and not task.is_stock:
        return _CNN_USE.format(pretrained.architecture.title)
    mask = pretrained.tokenizer.tokens[pretrained.tokenizer.special.mask]
    text = f"Your text with a {mask} in it" if pipeline == "fill-mask" else "Your text"
    code = _PIPELINE.format(pipeline=pipeline, folder=_FOLDER, text=text)
    return f"```python\n{task.usage(_FOLDER) if task else code}\n```"


def _metadata(pretrained: PretrainedModel, manifest: ExportManifest, pipeline: str) -> str:
    """The YAML from which the Hub takes a model's widget, filters, lineage and scores."""
    tokenizer, family = pretrained.tokenizer, pretrained.architecture.model_type
    base, _, commit = manifest.started_from.partition("@")  # a Hub model is stored with its commit
    dataset = manifest.datasets[0] if len(manifest.datasets) == 1 else "custom"
    scores = [
        EvalResult(pipeline, dataset, "held-out data", name, round(float(value), 4))
        for name, value in manifest.heldout.items()
        if name in _SCORES and value is not None
    ]
    return ModelCardData(
        library_name="sentence-transformers" if pretrained.sentence_options else "transformers",
        pipeline_tag=pipeline,
        tags=[family, "bertpre"],
        base_model=base if "/" in base or re.fullmatch("[0-9a-f]{40}", commit) else None,
        datasets=manifest.datasets or None,
        model_name=f"bertpre-{family}" if scores else None,
        eval_results=scores or None,
        mask_token=tokenizer.tokens[tokenizer.special.mask] if pipeline == "fill-mask" else None,
    ).to_yaml("\n")


def _model_card(pretrained: PretrainedModel, manifest: ExportManifest) -> str:
    config, task = pretrained.architecture, task_of(pretrained)
    title, untasked = config.title, "fill-mask" if pretrained.has_mlm_head else "feature-extraction"
    pipeline = task.pipeline if task else untasked
    if pretrained.is_distilled:
        purpose = "distilled from the hidden states of the model that it started from"
    elif task:
        purpose = f"fine-tuned for {task.spec.task.replace('_', '-')}"
    else:
        objective = _OBJECTIVES[pretrained.objective] if config.has_nsp_head else _MLM
        purpose = f"pretrained by {objective}"
    usage = _usage(pretrained, task, pipeline)
    thresholds = task.spec.options.get("thresholds", []) if task else []
    rows = {
        "Layers, hidden size, heads": (
            f"{config.num_hidden_layers}, {config.hidden_size}, {config.num_attention_heads}"
        ),
        "Parameters": f"{sum(array.size for array in pretrained.weights.values()):,}",
        "Vocabulary": f"{len(pretrained.tokenizer):,} tokens",
        "Longest input": f"{pretrained.max_length} tokens",
        "Labels": _plain(", ".join(task.labels)) if task else "",
        "Their thresholds": ", ".join(f"{x:.3f}" for x in thresholds),
        "Started from": _plain(manifest.started_from),
        "Training": f"{counted(manifest.step, 'step')}, {manifest.tokens:,} tokens",
        "Held out": describe_metrics(manifest.heldout),
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items() if value)
    return (
        f"---\n{_metadata(pretrained, manifest, pipeline)}\n---\n\n"
        f"# {title}, trained with bertpre\n\nThis {title} is {purpose}.\n\n{usage}\n\n"
        f"| | |\n| --- | --- |\n{table}\n\n"
        "The model reflects its training text, with that text's errors and biases, and can repeat "
        "parts of it. Before you share it, add the text's language, source and licence here.\n"
    )

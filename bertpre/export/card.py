"""The model card: README.md in an export."""

import re

from bertpre.model.initialization import OUTPUT_BIAS
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import ExportManifest
from bertpre.run.metrics import describe_metrics
from bertpre.tasks import Task, task_of

_MLM = "masked language modelling"
_OBJECTIVES = {
    "mlm_nsp": f"{_MLM} and next-sentence prediction",
    "mlm_sop": f"{_MLM} and sentence-order prediction (1 means swapped)",
    "mlm": f"{_MLM} alone, so its pooler and next-sentence head are untrained",
}
_FOLDER = "path/to/this/folder"
_FILL_MASK = """\
from transformers import pipeline

model = pipeline("fill-mask", model="{folder}")
model("Your text with a {mask} in it")"""
_FEATURES = f"""\
from transformers import pipeline

model = pipeline("feature-extraction", model="{_FOLDER}")
model("Your text")"""
_CNN_USE = """\
**This is not a stock {} classifier.** Its CNN head is unknown to transformers, where `AutoModel`
loads the encoder alone. Predict with `bertpre predict --model=path/to/this/folder`, or export the
run with `--format=keras`, `saved_model` or `onnx`."""


def _plain(text: str) -> str:
    """Users' text stays text in Markdown: each sign becomes a character reference."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", text)


def _usage(task: Task | None, mask: str, title: str) -> str:
    if task and not task.is_stock:
        return _CNN_USE.format(title)
    code = task.usage(_FOLDER) if task else _FILL_MASK.format(folder=_FOLDER, mask=mask)
    return f"```python\n{code}\n```"


def model_card(pretrained: PretrainedModel, manifest: ExportManifest) -> str:
    config, task = pretrained.config, task_of(pretrained)
    title = pretrained.family.title
    pipeline = task.pipeline if task else "fill-mask"
    if pretrained.is_distilled:
        purpose = "distilled from the hidden states of the model that it started from"
    elif task:
        purpose = f"fine-tuned for {task.spec.task.replace('_', '-')}"
    else:
        objective = _OBJECTIVES[pretrained.objective] if config.has_nsp_head else _MLM
        purpose = f"pretrained by {objective}"
    usage = _usage(task, pretrained.tokenizer.tokens[pretrained.tokenizer.special.mask], title)
    if not task and OUTPUT_BIAS not in pretrained.weights:
        pipeline, usage = "feature-extraction", f"```python\n{_FEATURES}\n```"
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
        "Training": f"{manifest.step:,} steps, {manifest.tokens:,} tokens",
        "Held out": describe_metrics(manifest.heldout),
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items() if value)
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: {pipeline}\n"
        f"tags: [{config.family}, bertpre]\n---\n\n"
        f"# {title}, trained with bertpre\n\nThis {title} is {purpose}.\n\n{usage}\n\n"
        f"| | |\n| --- | --- |\n{table}\n\n"
        "The model reflects its training text, with that text's errors and biases, and can repeat "
        "parts of it. Before you share it, add the text's language, source and licence here.\n"
    )

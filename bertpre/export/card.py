"""The model card: README.md in an export."""

import re
from typing import Any

from bertpre.export.saved import Saved, TaskHead
from bertpre.training.display import in_prose

_OBJECTIVES = {
    "mlm_nsp": "masked language modelling and next-sentence prediction",
    "mlm_sop": "masked language modelling and sentence-order prediction (1 means swapped)",
    "mlm": "masked language modelling alone, so its pooler and next-sentence head are untrained",
}
_CNN_USE = """\
**This is not a stock BERT classifier.** Its CNN head is unknown to transformers, where `AutoModel`
loads the encoder alone. Predict with `bertpre predict --model=path/to/this/folder`, or export the
run with `--format=keras`, `saved_model` or `onnx`."""


def _plain(text: str) -> str:
    """Users' text stays text in Markdown: each sign becomes a character reference."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", text)


def _usage(pipeline: str, arguments: str) -> str:
    return (
        "```python\nfrom transformers import pipeline\n\n"
        f'model = pipeline("{pipeline}", model="path/to/this/folder")\nmodel({arguments})\n```'
    )


def _task_arguments(head: TaskHead) -> str:
    is_pair = len(head.text_columns) == 2
    text = '{"text": "The first text", "text_pair": "The second"}' if is_pair else '"Your text"'
    return f"{text}, truncation=True" + ", top_k=None" * (head.task == "multi_label")


def model_card(saved: Saved, facts: dict[str, Any]) -> str:
    shape, head = saved.shape, saved.task_head
    pipeline = "text-classification" if head else "fill-mask"
    if head:
        purpose = f"fine-tuned for {head.task.replace('_', '-')}"
        usage = _CNN_USE if head.head == "cnn" else _usage(pipeline, _task_arguments(head))
    else:
        purpose = f"pretrained by {_OBJECTIVES[saved.objective]}"
        mask = saved.tokenizer.pieces[saved.tokenizer.special.mask]
        usage = _usage(pipeline, f'"Your text with a {mask} in it"')
    rows = {
        "Layers, width, heads": (
            f"{shape.num_hidden_layers}, {shape.hidden_size}, {shape.num_attention_heads}"
        ),
        "Parameters": f"{sum(array.size for array in saved.weights.values()):,}",
        "Vocabulary": f"{len(saved.tokenizer):,} pieces",
        "Longest input": f"{saved.max_length} tokens",
        "Labels": _plain(", ".join(head.labels)) if head else "",
        "Started from": _plain(facts.get("started_from") or ""),
        "Training": f"{facts['step']:,} steps, {facts['tokens']:,} tokens",
        "Held out": in_prose(facts["heldout"]),
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items() if value)
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: {pipeline}\ntags: [bert, bertpre]\n---\n\n"
        f"# BERT, trained with bertpre\n\nA BERT {purpose}.\n\n{usage}\n\n"
        f"| | |\n| --- | --- |\n{table}\n\n"
        "The model reflects its training text, with that text's errors and biases, and can repeat "
        "parts of it. Before you share it, add the text's language, source and licence here.\n"
    )

"""The README of an ONNX folder, with an example for the model's task."""

from bertpre.pretrained.handle import PretrainedModel
from bertpre.tasks import Task

_PAGE = """\
# A model for ONNX Runtime

It needs `pip install onnxruntime tokenizers`. Run this in the folder:

```python
{example}
```

| file | |
| --- | --- |
| `onnx/model.onnx` | takes {inputs} as int64, `[batch, length]` |
| `model.onnx` | the same model, for int32. Ship only the one that you use. |
| `tokenizer.json` | cuts each input to {length} tokens, and pads a batch to its longest |
| `config.json`{labels} | the model's sizes, and its labels if it has any |
"""

_START = """\
{json}import numpy as np
import onnxruntime
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.encode_special_tokens = True  # a special token's name in a text is only text
session = onnxruntime.InferenceSession("onnx/model.onnx")
{labels}

def run(encodings):
    inputs = {{
{inputs}
    }}
    return session.run(["{output}"], inputs)[0]


"""
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

_CUT = """\
def predict(texts):
    logits = run(tokenizer.encode_batch(texts))
"""
_WINDOWS = """\
def logits_of(encoding):
    # A long text is read in windows, whose logits are weighted by their tokens.
    windows = [encoding, *encoding.overflowing]
    return np.average(run(windows), axis=0, weights=[sum(x.attention_mask) for x in windows])


def predict(texts):
    encodings = tokenizer.encode_batch(texts)
    logits = run(encodings)
    for row, encoding in enumerate(encodings):
        if encoding.overflowing:
            logits[row] = logits_of(encoding)
"""
_FROM_LOGITS = {
    "classification": """\
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return [(labels[row.argmax()], float(row.max())) for row in probabilities]
""",
    "multi_label": """\
    is_given = 1 / (1 + np.exp(-logits)) > np.array({thresholds})
    return [[labels[i] for i in np.flatnonzero(row)] for row in is_given]
""",
    "regression": """\
    return logits[:, 0].tolist()
""",
}
_OTHERS = {
    "token_classification": """\
def predict(texts):
    # Each token's start, end and tag, as far as the tokenizer keeps the text.
    encodings = tokenizer.encode_batch(texts)
    return [
        [(*x.offsets[i], labels[tag]) for i, tag in enumerate(tags) if not x.special_tokens_mask[i]]
        for x, tags in zip(encodings, run(encodings).argmax(axis=2))
    ]
""",
    "question_answering": """\
def predict(pairs):
    # The best slice of each context, as far as the tokenizer keeps it.
    encodings, answers = tokenizer.encode_batch(pairs), []
    for (_, context), encoding, logits in zip(pairs, encodings, run(encodings)):
        inside = np.array([x == 1 for x in encoding.sequence_ids])
        is_slice = np.triu(inside[:, None] & inside)  # [start, end]
        scores = np.where(is_slice, logits[:, :1] + logits[:, 1], -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        answers.append(context[encoding.offsets[first][0] : encoding.offsets[last][1]].strip())
    return answers
""",
    "embedding": """\
def predict(texts):
    return run(tokenizer.encode_batch(texts))  # [texts, hidden]
""",
    "": """\
def predict(texts):
    encodings = tokenizer.encode_batch(texts)
    mask = np.array([x.attention_mask for x in encodings])[:, :, None]
    return (run(encodings) * mask).sum(axis=1) / mask.sum(axis=1)  # [texts, hidden]
""",
}


def readme(pretrained: PretrainedModel, task: Task | None, quantization: list[str]) -> str:
    names = pretrained.config.input_names
    page = _PAGE.format(
        example=_example(pretrained, task),
        inputs=", ".join(f"`{name}`" for name in names),
        length=pretrained.embedding_length,
        labels=", `labels.json`" if task and task.labels else "",
    )
    if quantization:
        page += "\nThe weights are int8. As measured when they were exported:\n\n"
    return page + "".join(f"- {note}\n" for note in quantization)


def _example(pretrained: PretrainedModel, task: Task | None) -> str:
    name, options = (task.spec.task, task.spec.options) if task else ("", {})
    has_labels = bool(task and task.labels) and name != "regression"
    read_labels = (
        'with open("labels.json", encoding="utf-8") as file:\n    labels = json.load(file)\n'
    )
    code = _START.format(
        json="import json\n\n" if has_labels else "",
        labels=read_labels if has_labels else "",
        inputs="\n".join(
            f'        "{x}": np.array([x.{_FIELDS[x]} for x in encodings], np.int64),'
            for x in pretrained.config.input_names
        ),
        output=task.output_name if task else "last_hidden_state",
    )
    if name in _OTHERS:
        code += _OTHERS[name]
    else:
        code += _WINDOWS if options.get("windows") else _CUT
        ending = _FROM_LOGITS.get(name, "    return logits\n")
        code += ending.format(thresholds=options.get("thresholds") or 0.5)
    texts = '"Your text", "Another, which is longer"'
    if task and len(task.spec.text_columns) == 2:
        texts = '("A question, or a first text", "Its context, or a second text")'
    return f"{code}\n\nprint(predict([{texts}]))"

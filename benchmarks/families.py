"""Published models beside transformers: ids and outputs, before and after our export, and memory.

Takes model names or folders. With none, it checks one model of each family.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import bertpre
from benchmarks import common
from bertpre.cli.process import load_tensorflow
from bertpre.models.architecture import Tokens
from bertpre.models.heads import MaskedLmHead, StatesHead
from bertpre.models.numpy_ops import NumpyOps
from bertpre.predict import Model
from bertpre.pretrained import PretrainedModel, open_model
from bertpre.run import ExportManifest
from bertpre.tasks import task_of
from bertpre.tasks.base import Task
from bertpre.vocab.files import write_tokenizer

_MODELS = [
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "cross-encoder/ms-marco-electra-base",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
_LINES = [
    "The ferry leaves at seven, doesn't it?  Café prices rose 12.5%.",
    " A line that begins and ends with a space ",
    "첫 배는 아침 일곱 시에 항구를 떠난다.",
    "비가 와서 시장이 일찍 문을 닫았어요 ㅋㅋ",
    "เรือเที่ยวแรกออกจากท่าตอนเจ็ดโมงเช้า",
    "วันนี้ฝนตกหนัก ตลาดจึงปิดเร็ว 😀",
]
_PAIRS = (_LINES, _LINES[::-1])
# Ids, then the last states and the logits of the pairs' real tokens.
Outputs = tuple[list[Any], np.ndarray, np.ndarray]


def _ids(tokenizer: Any) -> list[Any]:
    masked = f"The capital is {tokenizer.mask_token}."
    batches = (tokenizer(*texts, padding=True)["input_ids"] for texts in ([_LINES], _PAIRS))
    return [*batches, tokenizer(masked)["input_ids"]]


def _theirs(name: str, has_task: bool) -> Outputs:
    import torch
    import transformers as hf

    kind = hf.AutoModelForSequenceClassification if has_task else hf.AutoModelForMaskedLM
    model, loading = kind.from_pretrained(name, output_loading_info=True)
    if loading["missing_keys"]:
        sys.exit(f"transformers misses these in {name}: {loading['missing_keys']}")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(*_PAIRS, padding=True, return_tensors="pt")
    with torch.no_grad():
        output, real = model(**inputs, output_hidden_states=True), inputs["attention_mask"] > 0
    logits = output.logits if has_task else output.logits[real]
    return _ids(tokenizer), output.hidden_states[-1][real].numpy(), logits.numpy()


def _ours(pretrained: PretrainedModel, task: Task | None) -> dict[str, Outputs]:
    """By each back end."""
    from bertpre.models.tensorflow_ops import Network, TensorFlowOps

    api, mask = Model(pretrained), pretrained.tokenizer.tokens[pretrained.tokenizer.special.mask]
    singles, pairs = api.tokenize(_LINES), api.tokenize(*_PAIRS)
    ids = [x["input_ids"].tolist() for x in (singles, pairs)]
    ids.append(api.encode(f"The capital is {mask}."))
    token_ids, real = pairs["input_ids"], pairs["attention_mask"] > 0
    positions = np.indices(token_ids.shape, np.int32)[1]
    type_ids = pairs.get("token_type_ids", 0 * token_ids)
    tokens = Tokens(token_ids, type_ids, positions, pairs["attention_mask"])

    model, head = pretrained.architecture, task.head if task else MaskedLmHead()
    weights = pretrained.weights_for(shapes := head.shapes(model))
    in_numpy, found = NumpyOps(weights), {}
    back_ends = {"NumPy": in_numpy, "TensorFlow": TensorFlowOps(Network.of(shapes, weights))}
    for name, ops in back_ends.items():
        states, logits = (np.asarray(x(ops, model, tokens)) for x in (StatesHead(), head))
        if not task:
            logits = in_numpy.decode(model.token_table, model.output_bias, logits[real])
        found[f"bertpre, in {name}"] = ids, states[real], logits
    return found


def _compare(name: str) -> None:
    from bertpre.export.huggingface import write_huggingface

    try:
        pretrained = open_model(name)
    except bertpre.UserError as error:
        common.print_row([name, f"not checked: {error}", "", "", "", ""])
        return
    task = task_of(pretrained)
    expected, found = _theirs(name, bool(task)), _ours(pretrained, task)
    with tempfile.TemporaryDirectory() as scratch:
        has_segments = "token_type_ids" in pretrained.architecture.input_names
        write_tokenizer(Path(scratch), pretrained.tokenizer, pretrained.max_length, has_segments)
        write_huggingface(pretrained, Path(scratch), ExportManifest("huggingface"))
        found["transformers, on our export"] = _theirs(scratch, bool(task))
    for reader, (ids, states, logits) in found.items():
        errors = (np.abs(x - y).max() for x, y in [(states, expected[1]), (logits, expected[2])])
        same = "same" if ids == expected[0] else "DIFFER"
        largest = f"{np.abs(expected[2]).max():.0f}"
        common.print_row([name, reader, same, *(f"{x:.1e}" for x in errors), largest])


def _memory(name: str) -> None:
    """Needs a new process, since the peak never falls."""
    load = bertpre.load  # the libraries that this imports count as the runtime
    runtime = common.memory_field("self", "VmRSS")
    model = load(name)
    model.embed(_LINES)
    peak = common.memory_field("self", "VmHWM") - runtime
    weights = sum(array.nbytes for array in model._pretrained.weights.values())
    print(
        f"{name}: loading and embedding peak at {peak / 1e6:,.0f} MB beyond the runtime's "
        f"{runtime / 1e6:,.0f} MB, {peak / weights:.2f} times the weights' {weights / 1e6:,.0f} MB."
    )


def main() -> None:
    load_tensorflow(verbose=False)
    if sys.argv[1:2] == ["--memory"]:
        _memory(sys.argv[2])
        return
    header = ["model", "read by", "ids", "error of states", "error of logits", "largest logit"]
    common.print_table(header, [])
    for name in sys.argv[1:] or _MODELS:
        _compare(name)
    if not sys.argv[1:]:
        argv = [sys.executable, "-m", "benchmarks.families", "--memory", _MODELS[2]]
        subprocess.run(argv, check=True)


if __name__ == "__main__":
    main()

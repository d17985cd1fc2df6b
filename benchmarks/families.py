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


def _ids(tokenizer: Any) -> list[Any]:
    masked = f"The capital is {tokenizer.mask_token}."
    batches = (tokenizer(*texts, padding=True)["input_ids"] for texts in ([_LINES], _PAIRS))
    return [*batches, tokenizer(masked)["input_ids"]]


def _theirs(name: str, has_task: bool) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """Ids, then the last states and the logits of the pairs' real tokens."""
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


def _ours(pretrained: Any, task: Any) -> tuple[list[Any], np.ndarray, np.ndarray]:
    from bertpre.inference import Model
    from bertpre.model.encoder import Tokens
    from bertpre.model.loading import load_pretraining_model

    api, mask = Model(pretrained), pretrained.tokenizer.tokens[pretrained.tokenizer.special.mask]
    singles, pairs = api.tokenize(_LINES), api.tokenize(*_PAIRS)
    ids = [x["input_ids"].tolist() for x in (singles, pairs)]
    tokens, real = Tokens.padded(*pairs.values()), pairs["attention_mask"] > 0
    if task:
        model = task.load_model(pretrained)
        logits = model(tokens).numpy()
    else:
        model, positions = load_pretraining_model(pretrained), tokens.position_ids
        logits = model(tokens, positions, positions[:, :1]).mlm.numpy()[real.ravel()]
    states = model.encoder(tokens).hidden_states[-1].numpy()[real]
    return [*ids, api.encode(f"The capital is {mask}.")], states, logits


def _compare(name: str) -> None:
    from bertpre.export.writing import write_export
    from bertpre.pretrained.reading import open_model
    from bertpre.run.manifests import ExportManifest

    from bertpre.tasks import task_of

    try:
        pretrained = open_model(name)
    except bertpre.UserError as error:
        common.print_row([name, f"not checked: {error}", "", "", "", ""])
        return
    task = task_of(pretrained)
    expected, found = _theirs(name, bool(task)), {"bertpre": _ours(pretrained, task)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "export")
        write_export(pretrained, folder, ExportManifest("huggingface"), _LINES, ())
        found["transformers, on our export"] = _theirs(str(folder), bool(task))
    for reader, (ids, states, logits) in found.items():
        errors = (np.abs(x - y).max() for x, y in [(states, expected[1]), (logits, expected[2])])
        same = "same" if ids == expected[0] else "DIFFER"
        largest = f"{np.abs(expected[2]).max():.0f}"
        common.print_row([name, reader, same, *(f"{x:.1e}" for x in errors), largest])


def _memory(name: str) -> None:
    """Needs a new process, since the peak never falls."""
    import bertpre.inference  # its libraries count as the runtime

    runtime = common.memory_field("self", "VmRSS")
    model = bertpre.load(name)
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

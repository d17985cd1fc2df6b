"""Writes tests/stored/vN for a new format version: tiny runs, and what transformers makes of them.

Run it once, as `python -m scripts.store_version N`. A released version's folder never changes.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import transformers

from bertpre import load
from bertpre.cli import main as command_line
from bertpre.run.metrics import read_records

STORED = Path("tests/stored")
PRETRAIN = """pretrain --input_file=english.txt --output_dir=pretrained --vocab_size=340
    --hidden_size=8 --num_hidden_layers=1 --intermediate_size=8 --max_seq_length=24
    --hidden_dropout_prob=0.1 --train_batch_size=4 --num_train_steps=4 --precision=float32"""
FINETUNE = """finetune --model=pretrained --train_file=t.csv --output_dir=finetuned
    --learning_rate=0.03 --train_batch_size=8 --num_train_steps=30"""
MORE = [
    """pretrain --init_checkpoint=pretrained --input_file=english.txt --output_dir=distilled
    --objective=distillation --vocab_size=330 --train_batch_size=4 --num_train_steps=4""",
    """finetune --model=pretrained --train_file=t.csv --output_dir=self_trained --self_training
    --learning_rate=0.03 --train_batch_size=8 --num_train_steps=30""",
]
# By the run's name: its training file, and what it is asked to predict.
TASKS = {
    "tagging": ("entities.conll", [["Mara Lindqvist lives in Oslo."]]),
    "answering": ("questions.jsonl", [["When was it founded?"], ["It was founded in 1961."]]),
    "embedding": ("pairs.csv", [["my printer is slow"], ["Restart the printer."]]),
}
_VIEWS = shutil.ignore_patterns("english.txt", "tensorboard", "report.html")


def bertpre(command: str, work: Path) -> None:
    with contextlib.chdir(work):
        if code := command_line.main(command.split()):
            sys.exit(code)


def store_tasks(work: Path, folder: Path) -> None:
    """Fine-tunes `work`'s pretrained run for each of the other tasks, and keeps its predictions."""
    expected = {}
    for name, (file, texts) in TASKS.items():
        shutil.copy(Path("examples", file), work)
        flags = "--learning_rate=0.02 --train_batch_size=8 --num_train_steps=400 --eval_steps=400"
        bertpre(
            f"finetune --model=pretrained --train_file={file} --output_dir={name} {flags}", work
        )
        shutil.copytree(work / name, folder / name, ignore=_VIEWS)
        expected[name] = {"texts": texts, "predicted": load(work / name).predict(*texts)}
    (folder / "predictions.json").write_text(json.dumps(expected) + "\n")


def main(version: str) -> None:
    work = Path("/tmp", f"v{version}")  # the runs record this path
    work.mkdir()
    shutil.copy("data_in/sample/english.txt", work)
    shutil.copy(STORED / "v1" / "t.csv", work)

    for command in (PRETRAIN, FINETUNE, *MORE):
        bertpre(command, work)
    folder = shutil.copytree(work, STORED / work.name, ignore=_VIEWS)
    store_tasks(work, folder)
    bertpre("train --output_dir=pretrained --num_train_steps=8", work)

    text, sentence = "The ferry is [MASK] today.", "The ferry."
    fill = transformers.pipeline("fill-mask", model=str(folder / "pretrained" / "export"))
    classify = transformers.pipeline("text-classification", str(folder / "finetuned" / "export"))
    best, labels = fill(text)[0], classify(sentence, top_k=None)
    assert fill.tokenizer
    expected = {
        "text": text,
        "ids": fill.tokenizer(text)["input_ids"],
        "best_guess": [best["score"], best["token"]],
        "sentence": sentence,
        "probability_en": next(x["score"] for x in labels if x["label"] == "en"),
        "loss_at_step_8": read_records(work / "pretrained" / "metrics.jsonl")[-1]["mlm_loss"],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(work)


if __name__ == "__main__":
    main(sys.argv[1])

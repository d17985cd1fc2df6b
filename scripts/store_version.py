"""Writes tests/stored/vN for a new format version: tiny runs, and what transformers makes of them.

Run it once, as `python -m scripts.store_version N`. A released version's folder never changes.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import transformers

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


def main(version: str) -> None:
    work = Path("/tmp", f"v{version}")  # the runs record this path
    work.mkdir()
    shutil.copy("data_in/sample/english.txt", work)
    shutil.copy(STORED / "v1" / "t.csv", work)

    def bertpre(command: str) -> None:
        subprocess.run([sys.executable, "-m", "bertpre", *command.split()], cwd=work, check=True)

    for command in (PRETRAIN, FINETUNE, *MORE):
        bertpre(command)
    views = shutil.ignore_patterns("english.txt", "tensorboard", "report.html")
    folder = shutil.copytree(work, STORED / work.name, ignore=views)
    bertpre("train --output_dir=pretrained --num_train_steps=8")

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

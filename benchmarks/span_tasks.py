"""Tagging and question answering beside transformers, with the same settings.

Each side is a whole process, from the files to a saved model and its score. The peer follows
transformers' examples: a word's first token has its tag, and contexts go in windows with a stride.
It has batches grouped by length, and fused AdamW. One function scores the predictions of both.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.labelled import open_table, task_parser
from bertpre.config import TaskConfig
from bertpre.pretrained import open_model
from bertpre.tasks import guess_task, make_task, task_class
from bertpre.tasks.answering import FoundAnswer
from bertpre.tasks.base import Labelled, Task, objects
from bertpre.tasks.tags import TagSet, chunks, parse_tag

_BATCH_SIZE, _WARMUP_FRACTION, _STRIDE, _LONGEST_ANSWER = 32, 0.06, 128, 30
Rows = list[dict[str, Any]]


def train(model: Any, rows: Rows, collate: Any, options: argparse.Namespace) -> None:
    import torch
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from benchmarks import peers

    sampler = LengthGroupedSampler(_BATCH_SIZE, lengths=[len(x["input_ids"]) for x in rows])
    loader = torch.utils.data.DataLoader(rows, _BATCH_SIZE, sampler=sampler, collate_fn=collate)
    steps, update = options.epochs * len(loader), peers.updater(model.train())
    warmup = math.ceil(_WARMUP_FRACTION * steps)
    for step, batch in enumerate(batch for _ in range(options.epochs) for batch in loader):
        fraction = min((step + 1) / warmup, (steps - step) / (steps - warmup))
        update(model(**batch).loss, fraction * options.learning_rate)
    model.eval().requires_grad_(False).save_pretrained(options.peer_dir)


def outputs(model: Any, tokenizer: Any, encoded: Any, *names: str) -> Iterator[list[np.ndarray]]:
    """Those outputs, for each sequence."""
    for start in range(0, len(encoded["input_ids"]), _BATCH_SIZE):
        batch = {x: encoded[x][start : start + _BATCH_SIZE] for x in tokenizer.model_input_names}
        found = model(**tokenizer.pad(batch, return_tensors="pt"))
        yield from map(list, zip(*(found[name].numpy() for name in names), strict=True))


def tag(
    options: argparse.Namespace, tokenizer: Any, task: Task, taught: Labelled, asked: Labelled
) -> list[Any]:
    import transformers

    labels, is_plain = task.labels, TagSet(task.labels).is_plain

    def encode(texts: np.ndarray) -> tuple[Any, list[dict[int, int]]]:
        """With the position of each word's first token."""
        words = [[x.text[a:b] for a, b in x.words] for x in texts]
        encoded = tokenizer(
            words, is_split_into_words=True, truncation=True, max_length=options.length
        )
        pairs = (reversed(list(enumerate(encoded.word_ids(i)))) for i in range(len(texts)))
        return encoded, [{word: at for at, word in x if word is not None} for x in pairs]

    (encoded, firsts), rows = encode(taught.targets), []
    for text, ids, first in zip(taught.targets, encoded["input_ids"], firsts, strict=True):
        targets = [-100] * len(ids)
        for word, at in first.items():
            start = text.words[word][0]
            span = next((x for x in text.spans if x.start <= start < x.end), None)
            role = "" if is_plain else "B-" if span and span.start == start else "I-"
            targets[at] = labels.index(role + span.type) if span else -100 if is_plain else 0
        rows.append({"input_ids": ids, "labels": targets})
    kind = transformers.AutoModelForTokenClassification
    model = kind.from_pretrained(options.model, num_labels=len(labels))
    train(model, rows, transformers.DataCollatorForTokenClassification(tokenizer), options)

    (encoded, firsts), found = encode(asked.targets), []
    every = zip(asked.targets, firsts, outputs(model, tokenizer, encoded, "logits"), strict=True)
    for text, first, (logits,) in every:
        tags = [labels[logits[first.get(word, 0)].argmax()] for word in range(len(text.words))]
        spans = chunks([("S", x) if is_plain else parse_tag(x) or ("O", "") for x in tags])
        places = [(text.words[a][0], text.words[b - 1][1], name) for a, b, name in spans]
        found.append(text._replace(spans=places))
    return found


def answer(
    options: argparse.Namespace, tokenizer: Any, task: Task, taught: Labelled, asked: Labelled
) -> list[Any]:
    import transformers

    windows = {"truncation": "only_second", "max_length": options.length, "stride": _STRIDE}
    windows |= {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    encoded, rows = tokenizer([(x.question, x.context) for x in taught.targets], **windows), []
    for index, owner in enumerate(encoded["overflow_to_sample_mapping"]):
        start, end, _ = taught.targets[owner].answers[0]
        ends = [encoded.char_to_token(index, x, sequence_index=1) for x in (start, end - 1)]
        row = {name: encoded[name][index] for name in tokenizer.model_input_names}
        first, last = (0, 0) if None in ends else ends
        rows.append(row | {"start_positions": first, "end_positions": last})
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.model)
    train(model, rows, transformers.DataCollatorWithPadding(tokenizer), options)

    encoded = tokenizer([(x.question, x.context) for x in asked.targets], **windows)
    best = [(-math.inf, "")] * len(asked)
    for index, logits in enumerate(
        outputs(model, tokenizer, encoded, "start_logits", "end_logits")
    ):
        owner, offsets = (
            encoded["overflow_to_sample_mapping"][index],
            encoded["offset_mapping"][index],
        )
        at = np.flatnonzero([x == 1 for x in encoded.sequence_ids(index)])
        lengths = at - at[:, None]  # [start, end]
        is_legal = (lengths >= 0) & (lengths < _LONGEST_ANSWER)
        scores = np.where(is_legal, logits[0][at, None] + logits[1][at], -np.inf)
        first, last = at[list(np.unravel_index(scores.argmax(), scores.shape))]
        text = asked.targets[owner].context[offsets[first][0] : offsets[last][1]]
        best[owner] = max(best[owner], (scores.max(), text))
    return [FoundAnswer(0, 0, text, 0) for _, text in best]


def run_peer(options: argparse.Namespace) -> None:
    import transformers

    transformers.set_seed(options.random_seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    name = guess_task(table := open_table(options.train_file))
    spec, taught = task_class(name).from_table(table, name, TaskConfig(), open_model(options.model))
    task = make_task(spec)
    asked = task.read(open_table(options.eval_file))
    peer = {"token_classification": tag, "question_answering": answer}[name]
    scores = task.metrics(objects(peer(options, tokenizer, task, taught, asked)), asked.targets)
    (options.peer_dir / "results.json").write_text(json.dumps(scores))


def main() -> None:
    add = (parser := task_parser(__doc__)).add_argument
    add("--model", default="google/bert_uncased_L-2_H-128_A-2")
    add("--learning_rate", type=float, default=1e-3)
    add("--epochs", type=int, default=6)
    add("--length", type=int, default=384)
    add("--random_seed", type=int, default=1)
    add("--peer_dir", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer_dir:
        return run_peer(options)
    same = ("model", "train_file", "eval_file", "learning_rate", "random_seed")
    print(common.machine(), end="\n\n")
    common.print_table(["", "metric", "score", "wall time"], [])
    for side in ("bertpre", "transformers"):
        with tempfile.TemporaryDirectory() as run:
            ours = common.command(
                "finetune", "--nobaseline", **{name: getattr(options, name) for name in same},
                output_dir=run, train_batch_size=_BATCH_SIZE, num_train_epochs=options.epochs,
                max_seq_length=options.length, eval_steps=10**9,  # the last step is scored
            )  # fmt: skip
            peer = [sys.executable, "-m", "benchmarks.span_tasks", *sys.argv[1:], "--peer_dir", run]
            seconds = common.timed(ours if side == "bertpre" else peer)
            scores = json.loads(Path(run, "results.json").read_text())
        metric = next(x for x in ("entity_f1", "f1", "accuracy") if x in scores)
        common.print_row([side, metric, f"{100 * scores[metric]:.1f}", f"{seconds:.0f} s"])


if __name__ == "__main__":
    main()

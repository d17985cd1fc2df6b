"""`bertpre finetune` beside transformers, with the same settings: accuracy and wall time.

Each side is a whole process, from the table to a saved model. The peer gets what makes PyTorch
quickest here: batches grouped by length and padded no further, and fused AdamW.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.labelled import read_labelled, task_parser

_BATCH_SIZE, _EPOCHS, _WARMUP_SHARE = 32, 3, 0.06


def run_peer(options: argparse.Namespace) -> None:
    import torch
    import transformers
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from benchmarks import peers

    torch.manual_seed(options.random_seed)
    train, heldout = read_labelled(options.train_file), read_labelled(options.eval_file)
    names = sorted(set(train.labels))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(names)
    ).to(peers.DEVICE)

    def batches(texts: list[str], labels: list[str], shuffled: bool) -> torch.utils.data.DataLoader:
        ids = tokenizer(texts, truncation=True, max_length=128)["input_ids"]
        rows = [{"input_ids": x, "label": names.index(y)} for x, y in zip(ids, labels, strict=True)]
        sampler = LengthGroupedSampler(_BATCH_SIZE, lengths=list(map(len, ids)))
        collate = transformers.DataCollatorWithPadding(tokenizer)
        return torch.utils.data.DataLoader(
            rows, _BATCH_SIZE, sampler=sampler if shuffled else None, collate_fn=collate
        )

    loader, update = batches(*train, shuffled=True), peers.updater(model.train())
    steps = _EPOCHS * len(loader)
    warmup = math.ceil(_WARMUP_SHARE * steps)
    for step, batch in enumerate(batch for _ in range(_EPOCHS) for batch in loader):
        share = min((step + 1) / warmup, (steps - step) / (steps - warmup))
        update(model(**batch.to(peers.DEVICE)).loss, share * options.learning_rate)
    with torch.no_grad():
        right = sum(
            int((model.eval()(**batch.to(peers.DEVICE)).logits.argmax(1) == batch["labels"]).sum())
            for batch in batches(*heldout, shuffled=False)
        )
    model.save_pretrained(options.peer_dir)
    results = {"accuracy": right / len(heldout.texts)}
    (options.peer_dir / "results.json").write_text(json.dumps(results))


def main() -> None:
    parser = task_parser(__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--random_seed", type=int, default=1)
    parser.add_argument("--sides", default="bertpre,transformers")
    parser.add_argument("--peer_dir", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer_dir:
        return run_peer(options)
    same = ("model", "train_file", "eval_file", "learning_rate", "random_seed")
    rows = []
    for side in options.sides.split(","):
        with tempfile.TemporaryDirectory() as run:
            ours = common.command(
                "finetune", "--noself_training", **{name: getattr(options, name) for name in same},
                train_batch_size=_BATCH_SIZE, num_train_epochs=_EPOCHS, max_seq_length=128,
                output_dir=run,
                eval_steps=10**9,  # the last step is scored, on both sides
            )  # fmt: skip
            peer = [sys.executable, "-m", "benchmarks.finetuning", *sys.argv[1:], "--peer_dir", run]
            seconds = common.timed(ours if side == "bertpre" else peer)
            accuracy = json.loads(Path(run, "results.json").read_text())["accuracy"]
        rows.append([side, f"{100 * accuracy:.1f}", f"{seconds:.0f} s"])
    print(common.machine(), end="\n\n")
    common.print_table(["", "accuracy", "wall time"], rows)


if __name__ == "__main__":
    main()

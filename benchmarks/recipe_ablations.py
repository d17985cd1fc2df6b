"""What each part of the recipe is worth: held-out figures after the same tokens without it."""

import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.time_to_quality import Arena, corpus_parser

_FAST_BUT_FOR_THE_START = (
    "--optimizer=muon --learning_rate=6e-3 --embedding_lr_multiplier=0.5 --head_lr_multiplier=0.1 "
    "--schedule=wsd --masked_lm_prob=0.3 --nsp_loss_weight=0.15 --train_batch_size=16 "
    "--hidden_dropout_prob=0 --attention_probs_dropout_prob=0 --softmax_samples=1024"
)
CHANGES = {
    "none": "",
    "ModernBERT": "--architecture=modernbert",
    "no co-occurrence counts": "--nocooccurrence_init",
    "the whole vocabulary in each softmax": "--softmax_samples=0",
    "classic initial weights": f"--recipe=classic {_FAST_BUT_FOR_THE_START}",
    "no word matching": "--noword_matching",
    "no bag-of-words loss": "--bow_loss_weight=0",
    "AdamW for Muon": "--optimizer=adamw",
    "15% masking for 30%": "--masked_lm_prob=0.15",
    "batch 32 for 16": "--train_batch_size=32",
    "NSP weight 1 for 0.15": "--nsp_loss_weight=1",
}


def main() -> None:
    add = (parser := corpus_parser(__doc__)).add_argument
    add("--tokens", type=float, default=1e6)
    add("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    add("--seeds", type=int, default=1)
    options = parser.parse_args()
    runs = [(change, seed) for change in options.changes for seed in range(options.seeds)]
    with tempfile.TemporaryDirectory() as scratch:
        arena = Arena(options, Path(scratch))

        def row(pin: common.Pin, run: tuple[str, int]) -> list[object]:
            change, seed = run
            flags = [*CHANGES[change].split(), f"--random_seed={seed}"]
            point = arena.ours(options.tokens, *flags, pin=pin)
            figures = f"{point['mlm_loss']:.2f}", f"{point['nsp_accuracy']:.1%}"
            return [change, seed, f"{point['tokens'] / 1e6:.2f}M", *figures]

        rows = common.one_on_each_core(row, runs)
    common.print_table(["change", "seed", "tokens", "MLM loss", "NSP accuracy"], rows)


if __name__ == "__main__":
    main()

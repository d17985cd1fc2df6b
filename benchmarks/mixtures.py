"""How close each source's share of the tokens is to its weight, and what weights cost in time.

python -m benchmarks.mixtures --input_file=A,B --input_weights=0.7,0.3 --work_dir=DIR
"""

import argparse
import time
from pathlib import Path

import numpy as np

from benchmarks import common
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import open_store
from bertpre.pretraining.sources import Sources
from bertpre.run.checkpoints import State
from bertpre.vocab.files import read_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", required=True)
    parser.add_argument("--input_weights", required=True)
    parser.add_argument("--work_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000, help="in each turn")
    parser.add_argument("--turns", type=int, default=7)
    flags = parser.parse_args()
    settings = {"preset": "tiny", "input_weights": flags.input_weights}
    run = flags.work_dir / "mixture"
    common.timed(common.command("prepare", input_file=flags.input_file, output_dir=run, **settings))
    store, tokenizer = open_store(run / "data"), read_tokenizer(run / "vocab")

    rows = []
    for name, more in [
        ("default", {}),
        ("--nopack", {"pack": False}),
        ("2,048 tokens, mlm", {"max_seq_length": 2048, "objective": "mlm"}),
    ]:
        config, state = common.resolved(settings | more).config, State()
        size, sources = config.training.train_batch_size, Sources(store, tokenizer, config, state)
        plain = Batches(store.train, tokenizer, config.examples, config.training.random_seed)
        seconds = np.zeros((2, flags.turns))  # without weights, and with them
        for step in range(flags.turns * flags.steps):  # by turns, so that both meet the same load
            started = time.process_time()
            plain.rows(step * size, size)
            between = time.process_time()
            sources.note(step)
            sources.train.rows(step * size, size)
            state.step += 1
            sources.count(state)
            seconds[:, step // flags.steps] += between - started, time.process_time() - between
        shares = np.array(state.source_tokens) / sum(state.source_tokens)
        ratios = common.with_spread((seconds[1] / seconds[0]).tolist(), ".2f")
        total = f"{seconds[1].sum() / seconds[0].sum():.2f}"
        rows.append([name, ", ".join(f"{x:.2%}" for x in shares), total, ratios])
    print(common.machine())
    header = ["batches", "shares of the tokens", "time, against no weights", "by turn"]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()

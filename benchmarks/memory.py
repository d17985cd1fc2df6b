"""Memory as a run goes on. Takes the flags of `bertpre pretrain`, without --output_dir."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import common
from bertpre.run.metrics import read_records

_ROWS = 10


class Memory:
    """A callback that logs the process's memory, without mapped files, and its peak with them."""

    def on_log(self, event: Any) -> None:
        event.metrics["memory"] = common.memory_field("self", "RssAnon")
        event.metrics["peak"] = common.memory_field("self", "VmHWM")


def main() -> None:
    with tempfile.TemporaryDirectory() as run:
        flags = {"output_dir": run, "callbacks": "benchmarks.memory:Memory"}
        common.timed(common.command("pretrain", *sys.argv[1:], **flags))
        records = [x for x in read_records(Path(run, "metrics.jsonl")) if x["split"] == "train"]
    rows = [
        [
            f"{x['step']:,}", f"{x['memory'] / 1e6:,.0f} MB", f"{x['peak'] / 1e6:,.0f} MB",
            f"{x['mlm_loss']:.2f}", f"{x['tokens_per_second'] or 0:,.0f}",
        ]
        for x in records[:: -max(1, len(records) // _ROWS)][::-1]
    ]  # fmt: skip
    print(common.machine(), end="\n\n")
    common.print_table(["step", "memory", "peak so far", "training MLM loss", "tokens/s"], rows)


if __name__ == "__main__":
    main()

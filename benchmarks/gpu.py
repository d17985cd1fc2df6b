"""The whole training loop on a GPU, beside PyTorch. It needs TensorFlow's CUDA build."""

import argparse
import importlib.metadata
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import common, throughput
from bertpre.cli.process import load_tensorflow

load_tensorflow(verbose=False)

from bertpre.config import PRESETS, DeviceConfig  # noqa: E402
from bertpre.train.devices import Devices  # noqa: E402
from scripts.demo_corpus import fetch_demo  # noqa: E402


def timed_rows(
    preset: str, length: int, run: Path, precision: str, options: argparse.Namespace
) -> list[list[str]]:
    """Every side has the same batch, masking, optimizer and precision."""
    settings = throughput.SAME_FOR_ALL | {
        "preset": preset, "max_seq_length": length, "precision": precision,
        "train_batch_size": 8192 // length, "device": options.device, "log_steps": 10,
    } | options.settings  # fmt: skip
    env = {"CUDA_VISIBLE_DEVICES": "-1"} if options.device == "cpu" else {}
    started = {
        kind: throughput.start_side(
            kind, run, settings, env, sys.executable if kind == "bertpre" else options.peers_python
        )
        for kind in options.sides
    }
    sides = {kind: side for kind, side in started.items() if side}
    throughput.take_turns(sides, options.rounds, options.seconds)
    rows = []
    for kind, side in started.items():
        row = [preset, f"{settings['train_batch_size']} x {length}", throughput.side_name(kind)]
        if side is None:
            rows.append([*row, "failed", "", "", ""])
            continue
        last, is_peer = side.answers[-1], kind != "bertpre" and "bertpre" in sides
        row += [
            common.with_spread(side.rates),
            throughput.ratio(sides["bertpre"], side) if is_peer else "",
            f"{last['gpu'] / 1e9:.2f} GB" if last["gpu"] else "none: ran on the CPU",
            f"{side.first_step:.0f} s",
        ]
        rows.append(row)
    return rows


def report_measured(precision: str, device: str, options: argparse.Namespace) -> None:
    versions = (f"{x} {importlib.metadata.version(x)}" for x in ("bertpre", "tensorflow", "keras"))
    print(f"{device}; {common.machine()}; {', '.join(versions)}")
    text, presets = options.input_file or str(fetch_demo()), options.presets
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {PRESETS[preset].vocab_size for preset in presets}
        runs = {size: throughput.prepared(Path(scratch), text, size) for size in sizes}
        rows = [
            row
            for preset in presets
            for length in options.lengths
            for row in timed_rows(
                preset, length, runs[PRESETS[preset].vocab_size], precision, options
            )
        ]
    print()
    header = ["preset", "batch", "", "tokens/s", "bertpre's speed-up", "GPU memory", "start-up"]
    common.print_table(header, rows)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", choices=PRESETS, default=["tiny", "base"])
    add("--lengths", nargs="+", type=int, default=[128, 512])
    add("--precision", choices=["float32", "bfloat16", "float16"], default="auto")
    add("--settings", type=json.loads, default={}, help="of bertpre, as a JSON object")
    add("--device", choices=["cpu", "gpu"], default="gpu")
    add("--input_file", help="by default, the demo corpus")
    add("--peers_python", default=sys.executable, help="a Python that has PyTorch's CUDA build")
    add("--sides", nargs="+", default=["bertpre", "stock", "eager", "compiled"])
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=3, help="of each turn")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    devices = Devices(DeviceConfig(device=options.device, precision=options.precision))
    report_measured(devices.precision, str(devices), options)


if __name__ == "__main__":
    main()

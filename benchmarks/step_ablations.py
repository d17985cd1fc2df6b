"""What each technique of the step is worth: tokens a second with it switched off, in turns."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks import common, throughput

# Each is a change of settings, and the name of a function of `benchmarks.switches`.
WITHOUT: dict[str, tuple[dict[str, Any], str]] = {
    "nothing": ({}, ""),
    "packing": ({"pack": False}, ""),
    "the last layer at read positions alone": ({}, "whole_last_layer"),
    "the written-out vocabulary gradient": ({}, "plain_vocabulary_loss"),
    "keeping freed memory": ({}, "default_allocator"),
    "XLA": ({}, "no_xla"),
}


def main() -> None:
    options = throughput.parse_options(__doc__, presets="tiny")
    with tempfile.TemporaryDirectory() as scratch:
        for preset in options.presets.split(","):
            vocab_size, rows = throughput.CASES[preset]
            run = throughput.prepared(Path(scratch), options.input_file, vocab_size)
            settings = throughput.SAME_FOR_ALL | {"preset": preset, "train_batch_size": rows}
            started = {
                name: throughput.start_side("bertpre", run, settings | change, {"SWITCH": switch})
                for name, (change, switch) in WITHOUT.items()
            }
            sides = {name: side for name, side in started.items() if side}
            throughput.take_turns(sides, options.rounds, options.seconds)
            common.print_table(
                [f"{preset}, without", "tokens/s", "speed-up from it"],
                [
                    [name, common.with_spread(x.rates), throughput.ratio(sides["nothing"], x)]
                    for name, x in sides.items()
                ],
            )


if __name__ == "__main__":
    main()

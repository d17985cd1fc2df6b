"""The training step on a GPU: measured where there is one, and compiled for one where not."""

import argparse
import importlib.metadata
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common, gpu_compiler, throughput
from bertpre.cli.process import load_tensorflow

load_tensorflow(verbose=False)

import tensorflow as tf  # noqa: E402

from bertpre.config import PRESETS, Config, DeviceConfig  # noqa: E402
from bertpre.config.hardware import RUNTIME_BYTES, Hardware  # noqa: E402
from bertpre.config.resolve import Resolved  # noqa: E402
from bertpre.dataset.batches import Batches, PretrainingBatch, log_frequencies  # noqa: E402
from bertpre.dataset.store import open_store  # noqa: E402
from bertpre.models import bert_init, kernels  # noqa: E402
from bertpre.models.bert import OUTPUT_BIAS, TOKEN_TABLE  # noqa: E402
from bertpre.models.tensorflow_ops import Network  # noqa: E402
from bertpre.pretraining.run import PretrainingObjective  # noqa: E402
from bertpre.train.devices import Devices  # noqa: E402
from bertpre.train.step import TrainStep  # noqa: E402
from bertpre.vocab.files import read_tokenizer  # noqa: E402
from scripts.demo_corpus import fetch_demo  # noqa: E402

PRECISIONS = {"H100": "bfloat16", "T4": "float16"}
MOST_GRADIENT_ERROR = 0.03
_PAIRS_IN_ROW = 6  # of a made-up batch: what Wikipedia needs at length 512


class Step(NamedTuple):
    """The two compiled functions of a training step, and arguments for them."""

    gradient: Any
    gradient_arguments: tuple[Any, ...]
    update: Any
    update_arguments: tuple[Any, ...]
    loss_scale: float


def hardware_of(card: str, precision: str) -> Hardware:
    allocated = 0.9 * gpu_compiler.CARDS[card].memory_gib * 2**30  # TensorFlow leaves the rest
    return Hardware(3e13, gpu_bytes=allocated, activation_bytes=4 if precision == "float32" else 2)


def make_step(resolved: Resolved[Config], run: Path | None = None) -> Step:
    """With new weights and a batch of a prepared `run`; or with zeros, which do for compiling."""
    config, model, examples = resolved.config, resolved.model, resolved.config.examples
    devices = Devices(config.devices, tf.distribute.get_strategy())
    shapes = model.encoder_shapes() | model.pretraining_shapes()
    objective = object.__new__(PretrainingObjective)  # the step needs no text to evaluate on
    objective.network = Network(shapes, devices.precision, resolved.step.recompute)
    objective.loss_weights = {"mlm_loss": 1.0, "nsp_loss": examples.nsp_loss_weight}
    objective._model, objective._config, objective._sampler = model, config.training, None
    if samples := examples.softmax_samples:
        objective._sampler = kernels.Sampler(-np.log(np.arange(model.vocab_size) + 1), samples)
    step = TrainStep(objective, devices, resolved)
    if run:
        store, tokenizer = open_store(run / "data"), read_tokenizer(run / "vocab")
        frequencies = log_frequencies(store.counts)
        weights = bert_init.local_attention_weights(shapes, model, frequencies, seed=1)
        objective.network.set_weights(weights)
        batch = Batches(store.train, tokenizer, examples, seed=1).rows(0, step.micro_batch_size)
    else:
        widths = [examples.max_seq_length] * 4 + [examples.max_predictions_per_seq] * 3
        batch = PretrainingBatch._make(
            np.zeros((step.micro_batch_size, width), "f4" if name.endswith("weights") else "i4")
            for name, width in zip(
                PretrainingBatch._fields, widths + [_PAIRS_IN_ROW] * 3, strict=True
            )
        )
    updater = step.updaters[0]
    updater.on_host = False
    scale, first = tf.identity(updater.loss_scale), tf.constant(0, tf.int64)
    gradients = {name: tf.zeros(x.shape) for name, x in updater.variables.items()}
    return Step(
        step.gradients, (batch, objective.counts(batch), scale, first, first),
        updater.apply, (gradients, tf.constant(1e-4)),
        float(scale),
    )  # fmt: skip


def find_device(device: str, precision: str) -> tuple[bool, str, str]:
    """Whether bertpre would train on a GPU, in what precision, and the device in words."""
    devices = Devices(DeviceConfig(device=device, precision=precision))
    return bool(devices.gpus), devices.precision, str(devices)


def compiled_costs(
    function: Any, arguments: tuple[Any, ...], card: str, python: str
) -> dict[str, int]:
    stablehlo = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    argv = [python, gpu_compiler.__file__, card]
    done = subprocess.run(argv, input=stablehlo, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(argv)} failed. It needs JAX's CUDA build.\n{done.stderr[-2000:]}")
    return dict(json.loads(done.stdout))


def compiled_rows(preset: str, card: str, options: argparse.Namespace) -> Iterator[list[str]]:
    """One for each length. The update is compiled for the first: only the position table grows."""
    precision, update = options.precision or PRECISIONS[card], None
    for length in options.lengths:
        settings = {"preset": preset, "max_seq_length": length, "precision": precision}
        hardware = hardware_of(card, precision)
        resolved = common.resolved(settings | options.settings | {"device": "cpu"}, hardware)
        step, count = make_step(resolved), resolved.micro_batches
        size = math.ceil(resolved.step.batch_size / count)
        gradient = compiled_costs(step.gradient, step.gradient_arguments, card, options.jax_python)
        if update is None:
            update = compiled_costs(step.update, step.update_arguments, card, options.jax_python)
        # The update's arguments are the weights, the gradients and the optimizer's state. All
        # three stay on the device beside the temporary memory of either function.
        peak = update["arguments"] + max(gradient["temporary"], update["temporary"])
        if count > 1:
            peak += 4 * resolved.model.parameters  # the sum of the micro-batches' gradients
        # As `--dry_run` has it. Of the runtime's allowance, the compiler sees only the workspace.
        estimate = hardware.memory(resolved.step, size) - RUNTIME_BYTES + gradient["workspace"]
        yield [
            f"{card}, {precision}", preset, f"{count} x {size} x {length}",
            f"{gradient['kernels']:,} ({gradient['cublas_kernels']})", _gb(gradient["written"]),
            _gb(gradient["temporary"]), f"{update['kernels']:,}", _gb(update["written"]),
            _gb(peak), f"{_gb(estimate)} ({estimate / peak - 1:+.0%})",
        ]  # fmt: skip


def report_compiled(options: argparse.Namespace) -> None:
    kernels.is_on_cpu = lambda: False
    print("From XLA's GPU compiler. Nothing is run, so these figures show no speed.\n")
    header = [
        "card", "preset", "micro-batches", "gradient of one: kernels (cuBLAS)", "GB written",
        "GB temporary", "update: kernels", "GB written", "GB at the peak", "GB estimated",
    ]  # fmt: skip
    for line in (header, ["---"] * len(header)):
        common.print_row(line)
    for card in options.cards:
        for preset in options.presets or PRESETS:
            for row in compiled_rows(preset, card, options):
                common.print_row(row)


def gradient_errors(settings: dict[str, Any], precision: str, run: Path) -> dict[str, float]:
    """By weight: the norm of the difference from the float32 gradient, over that one's norm."""

    def gradients(precision: str) -> dict[str, np.ndarray]:
        step = make_step(common.resolved(settings | {"precision": precision}), run)
        found, _ = step.gradient(*step.gradient_arguments)
        return {name: x.numpy() / step.loss_scale for name, x in found.items()}

    tf.config.experimental.enable_tensor_float_32_execution(False)
    found, exact = gradients(precision), gradients("float32")
    # A softmax ignores the keys' bias, so its true gradient is zero: use the queries' scale.
    norms = {name: np.linalg.norm(exact[name.replace("key.bias", "query.bias")]) for name in exact}
    return {name: float(np.linalg.norm(found[name] - exact[name]) / norms[name]) for name in exact}


def check_gradients(run: Path, precision: str, options: argparse.Namespace) -> bool:
    """On a large batch of a small model: rounding shows where many targets are the same."""
    settings = {"preset": "tiny", "vocab_size": len(read_tokenizer(run / "vocab"))}
    settings |= {"train_batch_size": 256, "gradient_accumulation_steps": 1}
    errors = gradient_errors(settings | {"device": options.device}, precision, run)
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    is_right = errors[worst] < MOST_GRADIENT_ERROR
    print(
        f"Gradients in {precision} against float32, tiny at 256 x 128: "
        f"{'right' if is_right else 'WRONG'}. The furthest is {errors[worst]:.2%} off ({worst}); "
        f"the output bias {errors[OUTPUT_BIAS]:.2%}, and the token table "
        f"{errors[TOKEN_TABLE]:.2%}."
    )
    return is_right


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
            f"{_gb(last['gpu'])} GB" if last["gpu"] else "none: ran on the CPU",
            f"{side.first_step:.0f} s",
        ]
        rows.append(row)
    return rows


def report_measured(precision: str, device: str, options: argparse.Namespace) -> bool:
    """Returns whether the gradients are right."""
    versions = (f"{x} {importlib.metadata.version(x)}" for x in ("bertpre", "tensorflow", "keras"))
    print(f"{device}; {common.machine()}; {', '.join(versions)}")
    text, presets = options.input_file or str(fetch_demo()), options.presets or ["tiny", "base"]
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {PRESETS[preset].vocab_size for preset in ["tiny", *presets]}
        runs = {size: throughput.prepared(Path(scratch), text, size) for size in sizes}
        is_right = check_gradients(runs[PRESETS["tiny"].vocab_size], precision, options)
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
    return is_right


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f}" if size >= 1e9 else f"{size / 1e9:.3f}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mode", choices=["compile", "measure"], help="by default, measure where there is a GPU")
    add("--presets", nargs="+", choices=PRESETS, help="by default, all; to measure, tiny and base")
    add("--lengths", nargs="+", type=int, default=[128, 512])
    add("--precision", choices=["float32", "bfloat16", "float16"], help="by default, the card's")
    add("--settings", type=json.loads, default={}, help="of bertpre, as a JSON object")
    add = parser.add_argument_group("to compile").add_argument
    add("--cards", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--jax_python", default=sys.executable, help="a Python that has JAX's CUDA build")
    add = parser.add_argument_group("to measure").add_argument
    add("--device", choices=["auto", "cpu", "gpu"], default="auto")
    add("--input_file", help="by default, the demo corpus")
    add("--peers_python", default=sys.executable, help="a Python that has PyTorch's CUDA build")
    add("--sides", nargs="+", default=["bertpre", "stock", "eager", "compiled"])
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=3, help="of each turn")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.mode != "compile":
        has_gpu, precision, device = find_device(options.device, options.precision or "auto")
        if has_gpu or options.mode == "measure":
            sys.exit(not report_measured(precision, device, options))
    report_compiled(options)


if __name__ == "__main__":
    main()

"""Writes training steps as StableHLO, with their data, for `gpu_run` on a machine with JAX."""

import argparse
import gzip
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import common, peer_runs, throughput
from bertpre.cli.process import load_tensorflow

load_tensorflow(verbose=False)

import tensorflow as tf  # noqa: E402

from benchmarks.gpu_steps import Step, gradients_of  # noqa: E402
from bertpre.dataset.store import open_store  # noqa: E402
from bertpre.models import kernels  # noqa: E402
from bertpre.pretraining.initial import new_weights  # noqa: E402
from bertpre.train.plugins import Schedule  # noqa: E402
from bertpre.vocab.files import read_tokenizer  # noqa: E402
from scripts.demo_corpus import fetch_demo  # noqa: E402

_VOCAB_SIZE, _TIMED_BATCHES = 4096, 4
_MODERN = {"architecture": "modernbert", "objective": "mlm"}
_SMALL = {"preset": "tiny", "vocab_size": _VOCAB_SIZE, "precision": "bfloat16"}
# With the default recipe. Four layers at 1,024 have every kind of attention.
CHECKED: dict[str, dict[str, Any]] = {
    "bert": _SMALL,
    "modernbert": _SMALL | _MODERN | {"num_hidden_layers": 4, "max_seq_length": 1024},
    "bert-float16": _SMALL | {"precision": "float16"},
}
_AS_THE_PEERS = {"precision": "bfloat16", "optimizer": "adamw", "softmax_samples": 0}
_BASE = _AS_THE_PEERS | {"preset": "base", "vocab_size": 30522, "masked_lm_prob": 0.15}
_PUBLISHED = {"num_hidden_layers": 22, "intermediate_size": 1152, "vocab_size": 50368}
_MODERN_BASE = _AS_THE_PEERS | _MODERN | {"preset": "base"} | _PUBLISHED
TIMED: dict[str, dict[str, Any]] = {
    "base-128": _BASE | {"max_seq_length": 128},
    "base-512": _BASE | {"max_seq_length": 512},
    "modernbert-1024": _MODERN_BASE | {"max_seq_length": 1024},
    "modernbert-8192": _MODERN_BASE | {"max_seq_length": 8192, "train_batch_size": 2},
    "base-128-defaults": {"preset": "base", "precision": "bfloat16"},
}
_STAND_IN = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
_STAND_IN |= {"intermediate_size": 32, "vocab_size": _VOCAB_SIZE, "train_batch_size": 2}


def write_program(
    path: Path, function: Any, arguments: tuple[Any, ...], names: Any, outputs: Any, step: Step
) -> dict[str, np.ndarray]:
    """`names` and `outputs` name the arguments and results. Returns what else it reads."""
    stablehlo = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    variables = {f"weights/{k}": v for k, v in step.network.variables.items()}
    variables |= {f"state/{i}": x for i, x in enumerate(step.updater_variables())}
    by_handle = {id(variable.handle): name for name, variable in variables.items()}
    inputs = dict(zip(*map(tf.nest.flatten, (names, arguments)), strict=True))
    graph, changed = function.get_concrete_function(*arguments).graph, []
    for index, (captured, inner) in enumerate(graph.captures):
        name = by_handle.get(id(captured), f"constants/{path.name}/{index}")
        inputs[name] = variables.get(name, captured)
        if any(reader.type.startswith("Assign") for reader in inner.consumers()):
            changed.append(name)  # its new value follows the function's own results
    arrays = {name: np.asarray(x) for name, x in inputs.items()}
    stored = {
        "stablehlo": stablehlo,
        "inputs": {name: [x.shape, x.dtype.name] for name, x in arrays.items()},
        "outputs": tf.nest.flatten(outputs) + changed,
    }
    path.write_bytes(gzip.compress(json.dumps(stored).encode()))
    return {k: v for k, v in arrays.items() if k.startswith(("state", "constants")) and v.any()}


def _named(prefix: str, keys: Any) -> dict[str, str]:
    return {key: f"{prefix}/{key}" for key in keys}


def write_case(folder: Path, settings: dict[str, Any], run: Path, steps: int) -> None:
    """A case with `steps` to train also gets initial weights and their gradients in float32."""
    folder.mkdir(parents=True, exist_ok=True)
    fixed = {"device": "cpu", "gradient_accumulation_steps": 1, "num_train_steps": steps or 10**5}
    resolved, store = common.resolved(settings | fixed), open_store(run / "data")
    step, arrays = Step(resolved, run), dict[str, np.ndarray]()
    batches = [step.batch(number) for number in range(steps or _TIMED_BATCHES)]
    if not steps:
        examples, size = resolved.config.examples, len(batches[0].token_ids)
        padded = peer_runs.padded_batches(
            store.train, read_tokenizer(run / "vocab"), examples, size
        )
        for field, *rows in zip(batches[0]._fields, *(next(padded) for _ in batches), strict=True):
            arrays[f"padded/{field}"] = np.stack(rows)
    elif settings["precision"] == "bfloat16":
        rounded = {k: v.astype(np.float16) for k, v in new_weights(resolved, store).items()}
        weights = {name: x.astype(np.float32) for name, x in rounded.items()}
        exact = Step(common.resolved(settings | fixed | {"precision": "float32"}), run)
        arrays |= {f"expected/{k}": v for k, v in gradients_of(exact, weights).items()}
        arrays |= {
            f"weights/{k}": v.numpy().astype(np.float16) for k, v in exact.network.variables.items()
        }
    counts = [step.objective.counts(batch) for batch in batches]
    arrays |= {f"steps/counts/{name}": np.stack([x[name] for x in counts]) for name in counts[0]}
    for field, *rows in zip(batches[0]._fields, *batches, strict=True):
        arrays[f"steps/batch/{field}"] = np.stack(rows)
    schedule, numbers = Schedule(resolved.config.optimization), np.arange(len(batches))
    rates = [schedule.learning_rate(n, n / len(batches), 1.0) for n in numbers]
    arrays |= {"steps/step": numbers, "steps/learning_rate": np.float32(rates)}
    arrays["scale"] = step.updater.loss_scale.numpy()

    gradients = _named("gradients", step.network.variables)
    batch = list(_named("batch", batches[0]._fields).values())
    names = batch, _named("counts", counts[0]), "scale", "step", "micro_batch"
    outputs = gradients, _named("sums", step.objective.metrics)
    with mock.patch.object(kernels, "is_on_cpu", lambda: False):
        for attention in ("plain", "fused"):
            function = step.gradient(fuses_attention=attention == "fused")
            path = folder / f"{attention}.gz"
            arrays |= write_program(path, function, step.gradient_arguments(), names, outputs, step)
        update = step.updater.apply, step.update_arguments(), (gradients, "learning_rate"), "norm"
        arrays |= write_program(folder / "update.gz", *update, step)
    np.savez_compressed(folder / "arrays.npz", **arrays)
    facts = {"model": resolved.model.to_record(), "flops": resolved.step.flops}
    (folder / "case.json").write_text(json.dumps(facts | {"is_timed": not steps}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--input_file", help="by default, the demo corpus")
    parser.add_argument("--cases", nargs="+", choices=CHECKED | TIMED, default=[*CHECKED, *TIMED])
    parser.add_argument("--steps", type=int, default=300, help="that a checked case trains")
    parser.add_argument("--small", action="store_true", help="stand-ins, to try it on a CPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        text = options.input_file or str(fetch_demo())
        run = throughput.prepared(Path(scratch), text, _VOCAB_SIZE)
        sizes = {"vocab_size": len(read_tokenizer(run / "vocab"))}
        for name in options.cases:
            settings = (CHECKED | TIMED)[name] | (_STAND_IN if options.small else {})
            settings |= sizes if name in CHECKED else {}
            write_case(options.folder / name, settings, run, options.steps * (name in CHECKED))
            print(f"Wrote {options.folder / name}", flush=True)


if __name__ == "__main__":
    main()

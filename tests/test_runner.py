"""A short input is run in NumPy and a long one in TensorFlow, with one result."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import bertpre as api
from bertpre.cli.commands import COMMANDS
from bertpre.dataset.sequences import Encoding, Sequences
from bertpre.models.tensorflow_ops import Network
from bertpre.runner import Forward, Runner
from bertpre.vocab import Encoded
from tests.helpers import ENGLISH, ROOT, SAMPLE, refusal

RUNS = ROOT / "tests" / "stored" / "v2"
TEXTS = ["The ferry is late.", "배", ENGLISH[:300]]
_WITHOUT_TENSORFLOW = """
import json, sys
import bertpre
from bertpre.cli.main import main

def check(what):
    assert not sys.modules.keys() & {"tensorflow", "keras"}, what

runs, commands = json.loads(sys.argv[1])
for command in commands:
    assert main(command) == 0, command
    check(command)
pretrained, tuned = (bertpre.load(f"{runs}/{name}") for name in ("pretrained", "finetuned"))
pretrained.fill_mask("The [MASK].")
pretrained.embed("The ferry.")
pretrained.evaluate(["The ferry is late. It is dark. We wait."] * 2)
tuned.predict("The ferry.")
tuned.evaluate([{"text": "The ferry.", "label": "en"}])
check("bertpre.load")
"""


def test_a_short_input_never_imports_tensorflow(tmp_path):
    pretrained, commands = f"--model={RUNS / 'pretrained'}", []
    for name in ("finetuned", "tagging", "answering", "embedding"):
        (table,) = (RUNS / name / "tables" / "train_file").iterdir()
        flags = [f"--model={RUNS / name}", f"--input_file={table}"]
        commands += [["evaluate", *flags], ["predict", *flags, "--output_file=-"]]
    commands += [
        ["evaluate", pretrained, f"--input_file={SAMPLE}"],
        ["embed", pretrained, f"--input_file={RUNS / 't.csv'}", f"--output_file={tmp_path}/v.npy"],
        ["fill_mask", pretrained, "The [MASK]."],
    ]
    command = [sys.executable, "-c", _WITHOUT_TENSORFLOW, json.dumps([str(RUNS), commands])]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("run", "use"),
    [
        ("pretrained", lambda model: model.fill_mask("The [MASK] is [MASK].", top_k=2)),
        ("pretrained", lambda model: model.embed(TEXTS).tolist()),
        ("pretrained", lambda model: model.evaluate(ENGLISH.split("\n\n"))),
        ("finetuned", lambda model: model.predict(TEXTS)),
        ("finetuned", lambda model: model.evaluate([{"text": x, "label": "en"} for x in TEXTS])),
        ("tagging", lambda model: model.predict(TEXTS)),
        ("answering", lambda model: model.predict(["Who?"] * 3, TEXTS)),
        ("embedding", lambda model: model.predict(TEXTS, TEXTS[::-1])),
    ],
    ids="fill_mask embed evaluate_text classify evaluate_table tag answer compare".split(),  # noqa: SIM905
)
def test_numpy_and_tensorflow_give_the_same_results(run, use, monkeypatch):
    networks, make = [], Network.of
    monkeypatch.setattr(Network, "of", lambda *given: networks.append(given) or make(*given))
    in_numpy = json.dumps(use(api.load(RUNS / run)))
    assert not networks
    monkeypatch.setattr("bertpre.runner._NUMPY_SECONDS_AN_ACTIVATION", 1.0)
    in_tensorflow = json.dumps(use(api.load(RUNS / run)))
    assert networks
    nearly = json.loads(in_numpy, parse_float=lambda x: pytest.approx(float(x), abs=2e-5))
    assert json.loads(in_tensorflow) == nearly


class Pending:
    """An output that notes when the host waits for it."""

    def __init__(self, events, kind, tokens):
        self.events, self.lengths = events, tokens.sequence_ids.sum(axis=1)
        events.append((kind, *tokens.token_ids.shape))

    def __array__(self, dtype=None, copy=None):
        self.events.append(("wait",))
        return self.lengths


def events_of(tokenizer, lengths, **forward):
    events = []
    plain, compiled = (functools.partial(Pending, events, kind) for kind in ("plain", "compiled"))
    runner = Runner(Forward(plain, compiled=compiled, **forward), Encoding(tokenizer, 8192))
    sequences = Sequences(tokenizer, Encoded.of([np.full(n - 2, 9) for n in lengths]))
    assert runner(sequences).tolist() == lengths
    return events


def test_batches_are_sized_in_tokens_and_a_long_text_pads_no_short_one(tokenizer):
    events = events_of(tokenizer, [8192, 700, 8000, *[16] * 300])
    shapes = [event[1:] for event in events if event[0] == "plain"]
    assert shapes == [(256, 16), (44, 16), (1, 700), (1, 8000), (1, 8192)]


def test_a_gpu_compiles_only_common_shapes_and_is_not_waited_for_after_each_batch(tokenizer):
    lengths = [5000, *range(33, 65)] + [*range(3, 65)] * 25
    events = events_of(tokenizer, lengths, on_gpu=True, tokens_to_repay=30_000)
    started = [("plain", 606, 27), ("plain", 144, 32), *[("compiled", 256, 64)] * 4]
    assert events == [*started, ("plain", 1, 5000), *[("wait",)] * 7]


def test_a_gpu_runs_in_16_bits_unless_float32_is_asked_for(monkeypatch, compiled):
    def on_a_gpu(device, precision="auto"):
        return True, precision.replace("auto", "bfloat16")

    expected = api.load(RUNS / "pretrained").embed(TEXTS * 4)
    monkeypatch.setattr("bertpre.train.devices.inference_device", on_a_gpu)
    monkeypatch.setattr("bertpre.runner.batch_tokens", lambda on_gpu: 64)
    monkeypatch.setattr("bertpre.runner._COMPILING_SECONDS_A_LAYER", 0)
    errors = [
        np.abs(api.load(RUNS / "pretrained", **x).embed(TEXTS * 4) - expected).max()
        for x in ({"device": "gpu"}, {"device": "gpu", "precision": "float32"}, {"device": "cpu"})
    ]
    assert 0.05 > errors[0] > 1e-4 > max(errors[1:])


@pytest.mark.parametrize("command", ["predict", "embed", "evaluate", "fill_mask", "export"])
def test_a_missing_gpu_and_a_length_past_the_models_are_refused(command, tmp_path):
    run, flags = RUNS / "finetuned", {"input_file": RUNS / "t.csv", "output_file": "-"}
    flags = {k: v for k, v in (flags | {"model": run}).items() if k in COMMANDS[command].flags}
    flags = flags or {"output_dir": run, "export_dir": tmp_path / "export"}
    words = [command, "A [MASK]."] if command == "fill_mask" else [command]
    assert "--device=gpu, but TensorFlow sees no GPU" in refusal(*words, device="gpu", **flags)
    if command != "export":
        limit = api.load(run)._pretrained.architecture.max_position_embeddings
        assert f"Use --max_seq_length={limit} or" in refusal(*words, max_seq_length=9000, **flags)


@pytest.mark.parametrize("setting", [{"device": "tpu"}, {"precision": 16}, {"max_seq_length": 2}])
def test_load_checks_its_keywords(setting):
    with pytest.raises(api.UserError, match=f"--{next(iter(setting))}"):
        api.load(RUNS / "pretrained", **setting)

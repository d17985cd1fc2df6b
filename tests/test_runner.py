"""A short input is run in NumPy and a long one in TensorFlow, with one result."""

import json
import subprocess
import sys

import pytest

import bertpre as api
from bertpre.models.tensorflow_ops import Network
from tests.helpers import ENGLISH, ROOT, SAMPLE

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

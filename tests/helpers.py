import contextlib
import io
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertpre.cli.main import main
from bertpre.config import Config, CorpusConfig, ExamplesConfig
from bertpre.config.hardware import Hardware
from bertpre.config.resolve import DataSize, Facts, resolve_pretraining, with_sizes
from bertpre.dataset.store import Text
from bertpre.pretraining.data import inspect_text
from bertpre.run import Run

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "data_in" / "sample"
ENGLISH = (SAMPLE / "english.txt").read_text(encoding="utf-8")
KOREAN = (SAMPLE / "korean.txt").read_text(encoding="utf-8")
SMALL = [
    "--hidden_size=32",
    "--intermediate_size=48",
    "--num_hidden_layers=1",
    "--max_seq_length=48",
    "--vocab_size=900",
    "--train_batch_size=8",
    "--num_train_steps=40",
    "--save_checkpoints_steps=10",
    "--eval_steps=20",
    "--log_steps=5",
    "--hidden_dropout_prob=0.1",
]


class Done(NamedTuple):
    code: int
    out: str
    err: str


def _argv(arguments, flags):
    return [*map(str, arguments), *(f"--{name}={value}" for name, value in flags.items())]


def bertpre(*arguments, **flags):
    """Runs the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(_argv(arguments, flags))
    return Done(code, out.getvalue(), err.getvalue())


def succeeds(*arguments, **flags):
    done = bertpre(*arguments, **flags)
    assert done.code == 0, done.err
    return done


def refusal(*arguments, **flags):
    done = bertpre(*arguments, **flags)
    assert done.code == 2, done
    return done.err.splitlines()[-1]


def start(*arguments, env=None, **flags):
    """Runs the command line in a new process."""
    command = [sys.executable, "-m", "bertpre", *_argv(arguments, flags)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=pipe, stderr=pipe, text=True)


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def serve(run, *flags):
    """The `predict` of the example in the README of the run's ONNX folder."""
    succeeds("export", *flags, output_dir=run, format="onnx")
    with contextlib.chdir(run / "export_onnx"):
        code = re.search(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.S)[1]
        assert not re.search(r"bertpre(?!\.json)|tensorflow|transformers", code)
        exec(code, names := {})
    return names["predict"]


def records(run, split):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["split"] == split]


def last_weights(run):
    return Run(run).checkpoints.latest().weights()


def assert_same_weights(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


def read(*paths, **settings):
    """The documents as lists of sentences, and the facts."""
    parts = []
    facts = inspect_text(CorpusConfig(input_file=paths, **settings), parts.append)
    return [document.split("\n") for document in "".join(parts)[:-1].split("\n\n")], facts


def text_of(documents, tokens=None):
    """A Text of documents given as sentence lengths. By default each token is its own offset."""
    sentences = np.cumsum([0, *(length for document in documents for length in document)])
    starts = np.cumsum([0, *map(sum, documents)])
    return Text(
        np.arange(sentences[-1]) if tokens is None else tokens(sentences[-1]), sentences, starts
    )


def random_text(tokenizer, documents, sentences=(5, 60), words=(5, 45), seed=0):
    rng = np.random.default_rng(seed)
    lengths = [rng.integers(*words, rng.integers(*sentences)).tolist() for _ in range(documents)]
    return text_of(lengths, lambda n: rng.choice(np.flatnonzero(tokenizer.is_ordinary), n))


def examples(length=128, probability=0.15, **settings):
    settings = {"objective": "mlm_nsp", "short_seq_prob": 0.1} | settings
    return ExamplesConfig(
        max_seq_length=length,
        masked_lm_prob=probability,
        max_predictions_per_seq=int(np.ceil(probability * length)),
        **settings,
    )


def resolved(tokens=10**7, hardware=Hardware(), **settings):  # noqa: B008
    """For the tiny preset, unless the settings name another."""
    asked = Config(**{"preset": "tiny"} | settings)
    vocab_size = with_sizes(asked, Facts()).vocab.vocab_size
    return resolve_pretraining(asked, DataSize(vocab_size, tokens), Facts(hardware=hardware))

"""The example notebook, in a real kernel."""

import os
import shutil

import nbclient
import nbformat

from tests.helpers import ROOT, SAMPLE

# A callback stands in for the button that interrupts the kernel. It is imported once bertpre has
# started TensorFlow, so it can also turn off compiling, as conftest.py does.
INTERRUPTING = """
import os, signal
import tensorflow as tf

compiling = tf.function
tf.function = lambda *args, **options: compiling(*args, **options | {"jit_compile": False})
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})

class Interrupt:
    def on_log(self, event):
        if not os.path.exists("interrupted"):
            os.mkdir("interrupted")
            os.kill(os.getpid(), signal.SIGINT)
"""
SMALL = "hidden_size=16, num_hidden_layers=1, max_seq_length=32, num_train_steps=20, log_steps=5"
ONE_STAGE = "num_train_steps=5, self_training=False"


def test_the_example_runs_quietly_and_an_interrupted_cell_resumes(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (speeches := tmp_path / "data_in" / "demo").mkdir(parents=True)  # so nothing is downloaded
    words = (SAMPLE / "english.txt").read_text("utf-8").split()
    for number, year in enumerate([1800, 1801, 2000, 2001]):
        starts = range(240 * number, 240 * (number + 1), 30)
        text = "\n\n".join(" ".join(words[start : start + 30]) for start in starts)
        (speeches / f"{year}-Name-1.txt").write_text(text, "utf-8")
    (folder / "stop.py").write_text(INTERRUPTING)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    notebook = nbformat.read(folder / "classifier.ipynb", as_version=4)
    index, pretraining = next(
        x for x in enumerate(notebook.cells) if "bertpre.pretrain(" in x[1].source
    )
    pretraining.source = pretraining.source.replace(
        "max_minutes=3", f"{SMALL}, callbacks='stop:Interrupt'"
    )
    stopped = nbformat.v4.new_code_cell(pretraining.source, metadata={"tags": ["raises-exception"]})
    notebook.cells.insert(index, stopped)
    for cell in notebook.cells:
        cell.source = cell.source.replace("max_minutes=2.5", ONE_STAGE)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()

    assert "Run the cell again" in stopped.outputs[-1].traceback[0]
    assert "Resuming from step" in "".join(x.get("text", "") for x in pretraining.outputs)
    assert "<img" in pretraining.outputs[-1].data["text/html"]
    outputs = [x for cell in notebook.cells for x in cell.get("outputs", [])]
    errors = [line for x in outputs if x.get("name") == "stderr" for line in x.text.splitlines()]
    assert [line for line in errors if not line.startswith("warning: ")] == []
    assert "probability_modern" in outputs[-1].data["text/plain"]

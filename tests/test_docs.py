import math
import re

import pytest

import bertpre
from bertpre.cli.commands import COMMANDS
from scripts import flags_page
from tests.helpers import ROOT, records, succeeds

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)[1]


def test_the_python_example_runs(tmp_path, monkeypatch):
    (tmp_path / "data_in").symlink_to(ROOT / "data_in")
    monkeypatch.chdir(tmp_path)
    names = {}
    small = "num_hidden_layers=1, train_batch_size=2, max_eval_sequences=2, num_train_steps="
    exec(python_example("python.md").replace("num_train_steps=", small), names)
    assert (names["result"].step, len(names["guesses"])) == (20, 5)
    assert names["vectors"].shape == (2, 100)
    assert math.isfinite(names["history"].history["loss"][0])


def test_the_callback_example_adds_its_metric(run, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(python_example("optimizers.md"))
    monkeypatch.chdir(tmp_path)
    succeeds("train", output_dir=run, num_train_steps=42, callbacks="mine:Perplexity")
    last = records(run, "eval")[-1]
    assert last["perplexity"] == pytest.approx(math.exp(last["mlm_loss"]))


class Loader:
    def on_checkpoint(self, event):
        Loader.found = bertpre.load(event.output_dir).embed("The ferry")


def test_a_callback_can_load_the_model_of_its_checkpoint(run):
    succeeds("train", output_dir=run, num_train_steps=41, callbacks=f"{__name__}:Loader")
    assert (Loader.found == bertpre.load(run).embed("The ferry")).all()
    assert (Loader.found != bertpre.load(run / "export").embed("The ferry")).any()


def test_the_flags_page_is_what_the_config_declares():
    assert flags_page.PAGE.read_text("utf-8") == flags_page.render(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_documented_command_has_its_flags(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    for command, rest in re.findall(r"bertpre ([a-z_]+)( --[^`\n#]*)", text):
        assert set(re.findall(r" --(\w+)", rest)) <= COMMANDS[command].flags.keys()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()

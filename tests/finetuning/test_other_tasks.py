"""Tagging, question answering and embeddings, from a file to transformers."""

import json
import re

import keras
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import bertpre as api
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import task_class
from tests.helpers import ROOT, SAMPLE, assert_same_weights, last_weights, serve, succeeds


def tune(trained, example, run, **flags):
    flags = {"num_train_steps": 150, "learning_rate": 0.01, "train_batch_size": 16} | flags
    path = ROOT / "examples" / example
    succeeds("finetune", model=trained, train_file=path, eval_file=path, output_dir=run, **flags)
    results = json.loads((run / "results.json").read_text())
    evaluated = json.loads(succeeds("evaluate", "--json", model=run, input_file=path).out)
    for name in evaluated["intervals"]:
        assert evaluated[name] == pytest.approx(results[name], abs=1e-6)
    assert results["baseline"]["name"] in (run / "report.html").read_text("utf-8")
    return results


def card(run):
    code = re.search(r"```python\n(.*?)```", (run / "export" / "README.md").read_text(), re.S)[1]
    exec(code.replace("path/to/this/folder", str(run / "export")), names := {})
    return names


def predicted(run, path):
    succeeds("predict", model=run, input_file=path, output_file=run / "out.jsonl")
    return [json.loads(line) for line in (run / "out.jsonl").read_text("utf-8").splitlines()]


def test_tags_are_learned_and_are_those_of_the_pipeline(trained, tmp_path):
    results = tune(trained, "entities.conll", run := tmp_path / "run")
    assert (results["task"], results["entity_f1"] > 0.9) == ("token_classification", True)
    assert "Tagged examples" in (run / "report.html").read_text("utf-8")
    rows = predicted(run, ROOT / "examples" / "entities.conll")
    row = min((x for x in rows if x["entities"]), key=lambda x: len(x["text"]))
    theirs = [(x["entity_group"], x["end"]) for x in card(run)["model"](row["text"])]
    assert theirs == [(x["type"], x["end"]) for x in row["entities"]]
    (served,) = serve(run)([row["text"]])
    assert {x["end"] for x in row["entities"]} <= {end for _, end, tag in served if tag != "O"}
    text = "\u200e  " + "\n ".join(x["text"] for x in rows[:20])  # many windows long
    (found,) = api.load(run).predict([text])
    assert all(text[x["start"] : x["end"]] == x["text"] for x in found["entities"])
    assert found["entities"][-1]["end"] > 0.8 * len(text)


def test_answers_are_slices_of_the_context_and_the_export_gives_the_same_logits(trained, tmp_path):
    results = tune(trained, "questions.jsonl", run := tmp_path / "run", num_train_steps=300)
    assert (results["task"], results["f1"] > results["baseline"]["f1"]) == (
        "question_answering",
        True,
    )
    rows = predicted(run, ROOT / "examples" / "questions.jsonl")
    assert all(x["context"][x["start"] : x["end"]] == x["prediction"] for x in rows)
    short = min(rows, key=lambda x: len(x["context"]) + len(x["question"]))
    (served,) = serve(run)([(short["question"], short["context"])])
    assert served and served in short["context"]
    assert api.load(run).predict([short])[0]["prediction"] == short["prediction"]
    names = card(run)
    succeeds("export", output_dir=run, format="keras")
    inputs = {name: x.numpy().astype("int32") for name, x in names["inputs"].items()}
    logits = keras.models.load_model(run / "export_keras" / "model.keras")(inputs)["logits"]
    np.testing.assert_allclose(logits[..., 1], names["found"].end_logits.detach(), atol=1e-4)


def test_embeddings_improve_and_the_export_states_how_to_get_them(trained, tmp_path):
    results = tune(trained, "pairs.csv", run := tmp_path / "run", num_train_steps=40)
    assert results["ndcg_at_10"] > results["starting_model"]["ndcg_at_10"]
    inputs = transformers.AutoTokenizer.from_pretrained(run / "export")(
        "A ferry", return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(run / "export")(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean(1)).detach()
    np.testing.assert_allclose(api.load(run).embed(["A ferry"]), expected, atol=1e-5)
    theirs = SentenceTransformer(str(run / "export"))
    np.testing.assert_allclose(theirs.encode(["A ferry"]), expected, atol=1e-5)
    served = serve(run)
    np.testing.assert_allclose(served(["A ferry"]), expected, atol=1e-5)
    (run / "export" / "bertpre.json").unlink()  # as a published model
    np.testing.assert_allclose(
        api.load(run / "export").embed(["A ferry"], "model"), expected, atol=1e-5
    )
    flags = {"init_checkpoint": run / "export", "input_file": SAMPLE, "output_dir": tmp_path / "p"}
    assert "--task=embedding" in succeeds("pretrain", "--dry_run", **flags).err


def test_negatives_span_the_whole_batch_however_it_is_split(trained, tmp_path, monkeypatch):
    flags = {"model": trained, "train_file": ROOT / "examples" / "pairs.csv", "optimizer": "sgd"}
    flags |= {"num_train_steps": 3, "train_batch_size": 10, "learning_rate": 0.1}
    succeeds("finetune", **flags, output_dir=tmp_path / "whole", gradient_accumulation_steps=1)
    monkeypatch.setattr(devices, "_local_strategy", lambda _: devices.mirrored(("CPU:0", "CPU:1")))
    succeeds("finetune", **flags, output_dir=tmp_path / "split", gradient_accumulation_steps=2)
    assert_same_weights(last_weights(tmp_path / "split"), last_weights(tmp_path / "whole"), 1e-5)


def test_the_embedding_losses_are_those_worked_out_in_numpy():
    task = task_class("embedding")(TaskSpec("embedding", []))
    vectors = np.random.default_rng(0).standard_normal((3, 3, 4), np.float32) / 4
    # The first two examples share their positive, so neither's is a negative of the other.
    targets = np.float32([[np.nan, 1, 2, 3], [np.nan, 4, 2, 5], [np.nan, 6, 7, 8]])
    logits = 20 * np.r_[vectors[[0, 2], 1], vectors[:, 2]] @ vectors[0, 0]
    expected = np.logaddexp.reduce(logits) - logits[0]
    assert float(task.loss(vectors, targets, None)[0]) == pytest.approx(expected, rel=1e-4)
    targets[:, 0], cosines = [2, 1, 5], 20 * (vectors[:, 0] * vectors[:, 1]).sum(axis=1)
    expected = np.logaddexp(0, cosines[1] - cosines[0])
    assert float(task.loss(vectors[:, :2], targets[:, :3], None)[0]) == pytest.approx(
        expected, rel=1e-4
    )

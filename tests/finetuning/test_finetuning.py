import csv
import json
import shutil
import sys
import types

import keras
import numpy as np
import pytest
import transformers

import bertpre as api
from bertpre.config import TASKS, TaskConfig
from bertpre.config.schema import settings_of
from bertpre.dataset import sequences
from bertpre.pretrained import open_model
from bertpre.run import Run
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import task_class
from bertpre.tasks.regression import Regression
from bertpre.train import devices
from tests.helpers import (
    ENGLISH,
    KOREAN,
    ROOT,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    succeeds,
)

SENTENCES = {
    label: [x.strip() for x in text.replace("\n", " ").split(".") if x.strip()]
    for label, text in [("<b>english</b>", ENGLISH), ("한국어", KOREAN)]
}
ROWS = [(text, label) for label, texts in SENTENCES.items() for text in texts]
QUICK = {"num_train_steps": 60, "learning_rate": 0.003, "train_batch_size": 16}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    table = write_csv(folder / "train.csv", [("Sentence", "topic"), *ROWS])
    succeeds("finetune", model=trained, train_file=table, output_dir=folder / "run", **QUICK)
    return folder / "run"


def test_it_learns_and_says_when_it_is_finished(tuned):
    results = json.loads((tuned / "results.json").read_text())
    assert results["accuracy"] == results["macro_f1"] == 1
    assert np.sum(results["confusion_matrix"]) == results["eval_rows"] == len(ROWS)
    assert results["training"] == {"rows": len(ROWS) / 10, "before": 1, "after": 1}
    assert results["per_class"].keys() == SENTENCES.keys()
    assert "<b>" not in (tuned / "export" / "README.md").read_text()
    report = (tuned / "report.html").read_text("utf-8")
    assert report.count("&lt;b&gt;english&lt;/b&gt;") == 3  # its bar, its row and its column
    notices = succeeds("finetune", output_dir=tuned).err
    assert "is finished" in notices
    assert f"With {results['training']['rows']} rows held out" in notices
    assert "another kind of run" in refusal("train", output_dir=tuned)


def test_a_resumed_run_ends_in_the_same_weights_and_unused_embeddings_stay(
    trained, tuned, tokenizer, tmp_path
):
    run = shutil.copytree(tuned, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "step-00000060")
    assert "Resuming from step" in succeeds("finetune", output_dir=run).err
    assert_same_weights(last_weights(run), last_weights(tuned))
    before, after = (
        last_weights(x)["bert.embeddings.word_embeddings.weight"] for x in (trained, tuned)
    )
    moved = set(np.flatnonzero((before != after).any(axis=1)))
    used = {*tokenizer.encode_texts([text for text, _ in ROWS]).ids, *tokenizer.special}
    assert moved < used and len(moved) > 0.8 * len(used)  # a tenth of the rows is held out


def test_a_run_with_no_export_yet_is_used_at_the_step_that_it_chose(tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    best = max(records(run, "eval")[1:], key=lambda x: (x["accuracy"], -x["loss"]))
    assert (Run(run).checkpoint().state.step, Run(run).own_checkpoint().state.step) == (
        0,
        best["step"],
    )
    ours, exported = open_model(run).weights, open_model(tuned / "export").weights
    assert_same_weights({name: ours[name] for name in exported}, exported)


def on_two_replicas(monkeypatch):
    monkeypatch.setattr(devices, "_local_strategy", lambda _: devices.mirrored(("CPU:0", "CPU:1")))


def test_replicas_accumulation_and_several_lengths_give_the_same_weights(
    trained, tuned, tmp_path, monkeypatch
):
    flags = {"model": trained, "train_file": tuned.with_name("train.csv"), "train_batch_size": 8}
    flags |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_train_steps": 12}
    flags |= {"optimizer": "sgd", "learning_rate": 0.1, "baseline": False}
    monkeypatch.setattr(sequences, "_few_lengths", lambda needed, *_: [needed.max()])
    succeeds("finetune", **flags, output_dir=tmp_path / "plain")
    monkeypatch.setattr(sequences, "_few_lengths", lambda x, *_: [int(np.median(x)), x.max()])
    on_two_replicas(monkeypatch)
    succeeds("finetune", **flags, gradient_accumulation_steps=2, output_dir=tmp_path / "split")
    assert_same_weights(last_weights(tmp_path / "split"), last_weights(tmp_path / "plain"), 1e-5)
    results = json.loads((tmp_path / "plain" / "results.json").read_text())
    assert not results.keys() & {"baseline", "self_training"}


def test_negatives_span_the_whole_batch_however_it_is_split(trained, tmp_path, monkeypatch):
    flags = {"model": trained, "train_file": ROOT / "examples" / "pairs.csv", "optimizer": "sgd"}
    flags |= {"num_train_steps": 3, "train_batch_size": 10, "learning_rate": 0.1}
    succeeds("finetune", **flags, output_dir=tmp_path / "whole", gradient_accumulation_steps=1)
    on_two_replicas(monkeypatch)
    succeeds("finetune", **flags, output_dir=tmp_path / "split", gradient_accumulation_steps=2)
    assert_same_weights(last_weights(tmp_path / "split"), last_weights(tmp_path / "whole"), 1e-5)


def test_the_embedding_losses_are_those_worked_out_in_numpy():
    task = task_class("embedding")(TaskSpec("embedding", []))
    vectors = np.random.default_rng(0).standard_normal((3, 3, 4), np.float32) / 4
    # The first two examples share their positive, so neither's is a negative of the other.
    targets = np.float32([[np.nan, 1, 2, 3], [np.nan, 4, 2, 5], [np.nan, 6, 7, 8]])
    logits = 20 * np.r_[vectors[[0, 2], 1], vectors[:, 2]] @ vectors[0, 0]
    expected = np.logaddexp.reduce(logits) - logits[0]
    assert float(task.loss(vectors, targets)[0]) == pytest.approx(expected, rel=1e-4)
    targets[:, 0], cosines = [2, 1, 5], 20 * (vectors[:, 0] * vectors[:, 1]).sum(axis=1)
    expected = np.logaddexp(0, cosines[1] - cosines[0])
    assert float(task.loss(vectors[:, :2], targets[:, :3])[0]) == pytest.approx(expected, rel=1e-4)


def test_predictions_keep_the_table_and_equal_those_of_transformers(tuned, tmp_path):
    rows = [
        ("n", "sentence", "note"),
        ("-1.5", "서울은 수도이다", "=1+1"),
        ("2", 'The "ferry",\nagain', "@x"),
        ("3", "", ""),
    ]
    flags = {"model": tuned, "input_file": write_csv(tmp_path / "in.csv", rows)}
    succeeds("predict", **flags, output_file=tmp_path / "out.csv")
    succeeds("predict", **flags, output_file=tmp_path / "out.jsonl")
    assert "--overwrite" in refusal("predict", **flags, output_file=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        found = list(csv.DictReader(file))
    assert [(x["n"], x["note"]) for x in found] == [("-1.5", "'=1+1"), ("2", "@x"), ("3", "")]
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [tuple(line.values())[:3] for line in lines] == rows[1:]

    classify = transformers.pipeline("text-classification", model=str(tuned / "export"))
    for row, expected in zip(found, classify([row[1] for row in rows[1:]]), strict=True):
        assert row["prediction"] == expected["label"]
        assert float(row[f"probability_{expected['label']}"]) == pytest.approx(
            expected["score"], abs=1e-5
        )


class Duration(Regression):
    """A task that bertpre lacks: labels such as 2:30, with a score of its own."""

    losses = ("l1",)
    score_name = "seconds_off"

    @classmethod
    def suits(cls, table, columns):
        return all(":" in value for value in table.column(columns[0]))

    def read_targets(self, table, columns):
        return np.float64([x.split(":") for x in table.column(columns[0])]) @ [[60], [1]]

    def statistics(self, predictions, targets):
        errors = np.abs(self._values(predictions) - targets[:, 0])
        return np.c_[errors, super().statistics(predictions, targets)]

    def summarize(self, sums, count):
        return {"seconds_off": sums[:, 0] / count} | super().summarize(sums[:, 1:], count)

    def decode(self, logits):
        return [
            {"prediction": "{}:{:02}".format(*divmod(round(x), 60))} for x in self._values(logits)
        ]


@pytest.fixture
def with_duration(monkeypatch):
    """As if tasks/duration.py held the class, and `TASKS` began with its row."""
    module = types.SimpleNamespace(Duration=Duration)
    monkeypatch.setitem(sys.modules, "bertpre.tasks.duration", module)
    table = {"duration": "duration.Duration"} | TASKS
    monkeypatch.setattr("bertpre.tasks.TASKS", table)
    # The flag's choices were read from the table on import.
    monkeypatch.setitem(vars(settings_of(TaskConfig)["task"]), "choices", tuple(table))


def test_a_new_task_takes_one_module_and_one_row(trained, tmp_path, with_duration):
    rows = [(text, "2:30" if text.isascii() else "7:30") for text, _ in ROWS]
    table, run = write_csv(tmp_path / "t.csv", [("text", "label"), *rows]), tmp_path / "run"
    printed = succeeds("finetune", model=trained, train_file=table, output_dir=run, **QUICK).out
    results = json.loads((run / "results.json").read_text())
    assert (results["task"], results["seconds_off"] < 60) == ("duration", True)
    assert results["seconds_off"] == pytest.approx(
        min(x["seconds_off"] for x in records(run, "eval")), rel=1e-3
    )
    assert "seconds_off" in printed
    assert "fine-tuned for duration" in (run / "export" / "README.md").read_text()
    assert "TF-IDF" in (run / "report.html").read_text("utf-8")

    model, text = api.load(run), "바다가 잔잔하다"
    seconds = transformers.pipeline("text-classification", str(run / "export"))(text)[0]["score"]
    minutes, rest = map(int, model.predict(text)[0]["prediction"].split(":"))
    assert 60 * minutes + rest == round(seconds)
    scores = model.evaluate([{"text": text, "label": "0:10"}])
    assert scores["seconds_off"] == pytest.approx(seconds - 10, rel=1e-4)
    assert "is finished" in succeeds("finetune", output_dir=run).err


def test_a_cnn_head_learns_several_labels_and_its_export_says_it_is_not_stock(trained, tmp_path):
    rows = [
        {"text": x, "labels": ["en" if x.isascii() else "ko"] + ["the"] * (" the " in x)}
        for x, _ in ROWS
    ]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run, flags = tmp_path / "run", {"head": "cnn", "class_weights": "balanced", **QUICK}
    succeeds("finetune", model=trained, train_file=tmp_path / "t.jsonl", output_dir=run, **flags)
    assert json.loads((run / "results.json").read_text())["per_class"]["ko"]["f1"] == 1
    assert "wrongly given" in (run / "report.html").read_text("utf-8")
    assert "not a stock BERT" in (run / "export" / "README.md").read_text()
    model, texts = api.load(run), ["바다가 잔잔하다", ROWS[0][0]]
    alone, padded = model.predict(texts[:1])[0], model.predict(texts)[0]
    assert alone["prediction"] == ["ko"]
    assert alone["probability_ko"] == pytest.approx(padded["probability_ko"], abs=1e-5)
    succeeds("export", output_dir=run, format="keras")
    logits = keras.models.load_model(run / "export_keras" / "model.keras")(model.tokenize(texts))[
        "logits"
    ]
    assert float(keras.ops.sigmoid(logits)[0, 1]) == pytest.approx(
        alone["probability_ko"], abs=1e-5
    )


def test_an_empty_label_is_left_out_and_an_unseen_one_is_an_error(tuned, tmp_path):
    rows = [("sentence", "topic"), ("new", ROWS[0][1]), ("one text", ""), ("another", "한국아")]
    done = succeeds(
        "evaluate", "--json", model=tuned, input_file=write_csv(tmp_path / "e.csv", rows)
    )
    scores = json.loads(done.out)
    assert (scores["eval_rows"], scores["per_class"]["한국아"]["recall"]) == (2, 0)
    assert "e.csv, line 3" in done.err and "'한국아'" in done.err


@pytest.mark.parametrize(("pooling", "layer"), [("mean", -1), ("cls", 1), ("mean", 0)])
def test_embed_gives_one_vector_a_line_as_transformers_does(trained, tmp_path, pooling, layer):
    texts = [ROWS[0][0], "", "서울은 수도이다"]
    (tmp_path / "f.txt").write_text("\n".join(texts) + "\n")
    flags = {"input_file": tmp_path / "f.txt", "output_file": tmp_path / "v.npy"}
    succeeds("embed", model=trained, pooling=pooling, layer=layer, **flags)
    model = transformers.AutoModel.from_pretrained(trained / "export")
    encode = transformers.AutoTokenizer.from_pretrained(trained / "export")
    for text, found in zip(texts, np.load(tmp_path / "v.npy"), strict=True):
        states = model(
            **encode(text, return_tensors="pt"), output_hidden_states=True
        ).hidden_states[layer][0]
        np.testing.assert_allclose(
            found, (states.mean(0) if pooling == "mean" else states[0]).detach(), atol=1e-4
        )


def test_a_run_resumes_predicts_and_exports_after_its_base_model_and_table_are_gone(run, tmp_path):
    table = write_csv(tmp_path / "t.csv", [("text", "label"), *ROWS])
    flags = {"train_file": table, "output_dir": tmp_path / "tuned", "optimizer": "sgd"}
    succeeds("finetune", model=run, **flags, num_train_steps=100_000, num_train_epochs=0.3)
    config = api.FinetuneConfig.load(tmp_path / "tuned" / "config.toml")
    assert config.optimization.num_warmup_steps == 1  # of the budget that ends first
    moved = run.rename(tmp_path / "moved")
    table.unlink()
    assert "Resuming" in succeeds("finetune", model=moved, **flags, num_train_epochs=0.6).err
    shutil.rmtree(moved)
    succeeds("export", output_dir=tmp_path / "tuned")
    model = api.load(tmp_path / "tuned")
    assert model.predict(["The ferry"])[0]["prediction"] in SENTENCES
    with pytest.raises(api.UserError, match="trained on single texts"):
        model.predict(["The ferry"], ["is late"])


def test_a_dry_run_gives_the_time_and_writes_nothing(trained, tuned, tmp_path):
    flags = {"model": trained, "train_file": tuned.with_name("train.csv")}
    done = succeeds("finetune", "--dry_run", **flags, output_dir=tmp_path / "run")
    assert 'task = "classification"' in done.out
    assert "# time: about " in done.out
    assert not (tmp_path / "run").exists()


def test_too_few_minutes_are_said_first_and_all_rows_are_scored_though_a_sample_is_evaluated(
    trained, tuned, tmp_path
):
    rows = [("Sentence", "topic"), *((f"{text} {n}", y) for n in range(2) for text, y in ROWS[::2])]
    flags = {"model": trained, "train_file": tuned.with_name("train.csv"), "max_minutes": 1e-6}
    flags |= {"eval_file": write_csv(tmp_path / "test.csv", rows), "output_dir": tmp_path / "run"}
    flags["num_train_steps"] = 2
    notices = succeeds("finetune", **flags).err
    assert notices.index("is too short") < notices.index("Training on")
    assert "no time for self-training" in notices
    assert {x["sampled_rows"] for x in records(tmp_path / "run", "eval")} == {16}
    assert json.loads((tmp_path / "run/results.json").read_text())["eval_rows"] > 16
    assert "is finished" in succeeds("finetune", **flags).err

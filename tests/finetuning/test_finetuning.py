import csv
import json
import re
import shutil

import keras
import numpy as np
import pytest
import torch
import transformers

import bertpre as api
from bertpre.pretrained import open_model
from tests.helpers import (
    ENGLISH,
    KOREAN,
    SAMPLE,
    SMALL,
    assert_same_weights,
    last_weights,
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


def test_it_learns_on_a_held_out_tenth_and_says_when_it_is_finished(tuned):
    results = json.loads((tuned / "results.json").read_text())
    assert results["accuracy"] == results["macro_f1"] == 1
    assert np.sum(results["confusion_matrix"]) == results["eval_rows"] == np.ceil(len(ROWS) / 10)
    assert results["per_class"].keys() == SENTENCES.keys()
    assert "<b>" not in (tuned / "export" / "README.md").read_text()
    report = (tuned / "report.html").read_text("utf-8")
    assert report.count("&lt;b&gt;english&lt;/b&gt;") == 3  # its bar, its row and its column
    notices = succeeds("finetune", output_dir=tuned).err
    assert "is finished" in notices
    assert f"With {results['eval_rows']} rows held out" in notices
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
    used = {i for text, _ in ROWS for i in tokenizer.encode(text)} | set(tokenizer.special)
    assert moved < used and len(moved) > 0.8 * len(used)  # a tenth of the rows is held out


def test_a_run_with_no_export_yet_is_used_at_its_best_step(tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run", ignore=shutil.ignore_patterns("export"))
    assert json.loads((run / "results.json").read_text())["step"] < 60
    assert_same_weights(open_model(run).weights, open_model(tuned / "export").weights)


def test_replicas_accumulation_and_several_lengths_give_the_same_weights(
    trained, tuned, tmp_path, monkeypatch
):
    flags = {"model": trained, "train_file": tuned.with_name("train.csv"), "train_batch_size": 8}
    flags |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_train_steps": 12}
    flags |= {"optimizer": "sgd", "learning_rate": 0.1}
    monkeypatch.setattr(examples, "_few_lengths", lambda needed, _: [needed.max()])
    succeeds("finetune", **flags, output_dir=tmp_path / "plain")
    monkeypatch.setattr(examples, "_few_lengths", lambda x, _: [int(np.median(x)), x.max()])
    monkeypatch.setattr(devices, "_local_strategy", lambda _: devices.mirrored(("CPU:0", "CPU:1")))
    pretraining = {"input_file": SAMPLE, "output_dir": tmp_path / "first", "num_train_steps": 1}
    succeeds("pretrain", *SMALL, **pretraining)  # a process may train on its replicas twice
    succeeds("finetune", **flags, gradient_accumulation_steps=2, output_dir=tmp_path / "split")
    assert_same_weights(last_weights(tmp_path / "split"), last_weights(tmp_path / "plain"), 1e-5)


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
    assert [(x["n"], x["note"]) for x in found] == [("-1.5", "'=1+1"), ("2", "'@x"), ("3", "")]
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [tuple(line.values())[:3] for line in lines] == rows[1:]

    classify = transformers.pipeline("text-classification", model=str(tuned / "export"))
    for row, expected in zip(found, classify([row[1] for row in rows[1:]]), strict=True):
        assert row["prediction"] == expected["label"]
        assert float(row[f"probability_{expected['label']}"]) == pytest.approx(
            expected["score"], abs=1e-5
        )


def test_regression_on_pairs_exports_in_the_labels_own_units(trained, tmp_path):
    rows = [(text, "The ferry", 1000.5 + 200 * text.isascii()) for text, _ in ROWS]
    table = write_csv(tmp_path / "t.csv", [("sentence1", "sentence2", "score"), *rows])
    config = (
        api.FinetuneConfig()
        .replace(model=trained, train_file=table, eval_file=table, loss="l1", **QUICK)
        .replace(num_train_steps=150)
    )
    result = api.fine_tune(config, tmp_path / "run")
    assert result.metrics["pearson"] > 0.9
    assert "Pearson correlation" in (tmp_path / "run" / "report.html").read_text("utf-8")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(result.export_dir)
    card, names = (result.export_dir / "README.md").read_text(), {}
    usage = re.search(r"```python\n(.*)\n(.*?)\n```", card, re.S)
    exec(usage[1].replace("path/to/this/folder", str(result.export_dir)), names)
    (ours,) = api.load(result.export_dir).predict(["The first text"], ["The second"])
    assert eval(usage[2], names)["score"] == pytest.approx(ours["prediction"], rel=1e-4)
    firsts, seconds, scores = map(list, zip(*rows, strict=True))
    encode = transformers.AutoTokenizer.from_pretrained(result.export_dir)
    with torch.no_grad():
        found = model(
            **encode(firsts, seconds, padding=True, truncation=True, return_tensors="pt")
        ).logits
    assert np.mean((found.numpy()[:, 0] - scores) ** 2) == pytest.approx(
        result.metrics["mse"], rel=1e-2
    )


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


@pytest.mark.parametrize(
    ("heldout", "message"),
    [
        ("", "line 3: the label is empty"),
        ("한국아", "line 3: the label '한국아' is not in the training file"),
    ],
)
def test_an_empty_or_unseen_label_is_named_with_its_row(trained, tuned, tmp_path, heldout, message):
    table = write_csv(tmp_path / "e.csv", [("sentence", "topic"), ROWS[0], ("text", heldout)])
    flags = {
        "train_file": tuned.with_name("train.csv"),
        "eval_file": table,
        "output_dir": tmp_path / "r",
    }
    assert f"e.csv, {message}" in refusal("finetune", model=trained, **flags)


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
    flags = {"train_file": table, "output_dir": tmp_path / "tuned"}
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

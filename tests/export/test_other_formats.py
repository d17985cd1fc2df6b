import dataclasses
import json
import shutil

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
import transformers

import bertpre as api
from bertpre.dataset.store import open_store
from bertpre.export import write_model
from bertpre.export.onnx import Int8Trial
from bertpre.pretrained import open_model
from bertpre.run import ExportManifest, Run
from bertpre.run.checkpoints import TaskSpec
from bertpre.storage import LOCK_NAME, hash_files
from tests.helpers import serve, succeeds

ODD_TEXTS = [
    "\ufeffgoal\x1b tax",
    "\x1b[1mThe\x1b[0m  ferry\t\r\nleaves\xa0at\u3000seven. ",
    " \u1112\u1161\u11ab cafe\u0301 \x00😀",
    "The ferry [SEP] leaves[MASK] <s>at</s> [CLS]",
    "\ufeff[SEP]\x1b  <pad>",
    "▁a ▁ b",
    " \n",
    "",
    "The harbour is dark. " * 30,
]


@pytest.fixture(scope="module")
def inputs(trained):
    return api.load(trained).tokenize(
        ["The ferry leaves at seven.", "서울"], ["It is dark.", "수도"]
    )


@pytest.fixture(scope="module")
def expected(trained, inputs):
    model = transformers.AutoModel.from_pretrained(trained / "export")
    with torch.no_grad():
        return model(**{name: torch.tensor(x).long() for name, x in inputs.items()})


def assert_same(found, expected):
    for name in ("last_hidden_state", "pooler_output"):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


def assert_trains_with_dropout(forward, variables):
    with tf.GradientTape() as tape:
        first = forward()["pooler_output"]
    assert all(gradient is not None for gradient in tape.gradient(first, variables))
    assert (first.numpy() != forward()["pooler_output"].numpy()).any()


def test_the_keras_export_needs_no_custom_layer(run, inputs, expected):
    succeeds("export", output_dir=run, format="keras")
    model = keras.models.load_model(run / "export_keras" / "model.keras")
    assert "bertpre" not in model.to_json()
    assert_same(model(inputs), expected)
    assert_trains_with_dropout(lambda: model(inputs, training=True), model.trainable_weights)


def test_the_saved_model_serves_and_trains(run, inputs, expected):
    succeeds("export", output_dir=run, format="saved_model")
    model = tf.saved_model.load(str(run / "export_saved_model"))
    assert_same(model.serve(*inputs.values()), expected)
    assert len(model.trainable_variables) == 5 + 16 + 2
    assert_trains_with_dropout(
        lambda: model.train(*inputs.values()), list(model.trainable_variables)
    )


@pytest.fixture(scope="module")
def served(trained, tmp_path_factory):
    """The ONNX folder, and the `predict` of its README."""
    run = shutil.copytree(trained, tmp_path_factory.mktemp("served") / "run")
    return run / "export_onnx", serve(run)


def test_the_onnx_export_serves(served, inputs, expected):
    session = onnxruntime.InferenceSession(served[0] / "onnx" / "model.onnx")
    names = ["last_hidden_state", "pooler_output"]
    found = session.run(names, {name: x.astype(np.int64) for name, x in inputs.items()})
    assert_same(dict(zip(names, found, strict=True)), expected)


@torch.no_grad()
def test_odd_text_has_the_same_ids_and_vectors_by_every_route(trained, served, tmp_path):
    ours, theirs = api.load(trained), transformers.AutoTokenizer.from_pretrained(trained / "export")
    assert [ours.encode(text) for text in ODD_TEXTS] == theirs(ODD_TEXTS).input_ids
    assert ours.encode(ODD_TEXTS[0]) == ours.encode("goal tax")
    assert ours.encode("a [SEP] b").count(theirs.sep_token_id) == 2
    inputs = theirs(ODD_TEXTS, padding=True, truncation=True, return_tensors="pt")
    for name, found in ours.tokenize(ODD_TEXTS).items():
        assert found.tolist() == inputs[name].tolist()

    states = transformers.AutoModel.from_pretrained(trained / "export")(**inputs).last_hidden_state
    mask = inputs.attention_mask[:, :, None]
    expected = (states * mask).sum(1) / mask.sum(1)
    table, vectors = tmp_path / "texts.jsonl", tmp_path / "vectors.npy"
    table.write_text("".join(json.dumps({"text": text}) + "\n" for text in ODD_TEXTS))
    succeeds("embed", model=trained, input_file=table, output_file=vectors)
    routes = {
        "together": ours.embed(ODD_TEXTS),
        "one by one": np.concatenate([ours.embed(text) for text in ODD_TEXTS]),
        "a table": np.load(vectors),
        "ONNX": served[1](ODD_TEXTS),
    }
    for route, found in routes.items():
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=route)


def test_tfrecords_have_the_features_of_googles_run_pretraining(run):
    succeeds(
        "export", output_dir=run, format="tfrecord", max_seq_length=64, max_predictions_per_seq=12
    )
    sizes = {"input_ids": 64, "input_mask": 64, "segment_ids": 64, "next_sentence_labels": 1}
    sizes |= {"masked_lm_positions": 12, "masked_lm_ids": 12}
    features = {name: tf.io.FixedLenFeature([size], tf.int64) for name, size in sizes.items()}
    features["masked_lm_weights"] = tf.io.FixedLenFeature([12], tf.float32)
    folder = run / "export_tfrecord"
    records = next(iter(tf.data.TFRecordDataset(str(folder / "train.tfrecord")).batch(10**4)))
    found = {name: x.numpy() for name, x in tf.io.parse_example(records, features).items()}
    ids, real = found["input_ids"], found["masked_lm_weights"] > 0
    assert (found["input_mask"] == (ids != 0)).all()
    assert set(found["next_sentence_labels"].ravel()) == {0, 1}
    ids[np.nonzero(real)[0], found["masked_lm_positions"][real]] = found["masked_lm_ids"][real]
    assert found["next_sentence_labels"].mean() == pytest.approx(0.5, abs=0.03)
    counts = open_store(run / "data").counts
    assert (np.bincount(ids[ids > 8], minlength=len(counts)) <= counts).all()
    assert (ids > 8).sum() > 0.5 * counts.sum()
    assert json.loads((folder / "bert_config.json").read_text())["max_position_embeddings"] >= 64


def test_an_export_to_elsewhere_only_reads_the_run(run, tmp_path):
    (run / LOCK_NAME).unlink()  # to take the lock would be to write it
    before = hash_files(run)
    succeeds("export", output_dir=run, export_dir=tmp_path / "elsewhere")
    assert hash_files(run) == before


def test_a_large_int8_answering_model_has_the_usual_files_and_outputs(
    trained, inputs, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("bertpre.export.onnx._MOST_BYTES", 1000)
    monkeypatch.setattr("bertpre.export.onnx._compare", lambda *_: [])
    head = {"qa_outputs.weight": np.eye(2, 32, dtype="f"), "qa_outputs.bias": np.zeros(2, "f")}
    start = open_model(trained)
    model = dataclasses.replace(
        start, task=TaskSpec("question_answering", []), read_weights=lambda: start.weights | head
    )
    write_model(model, tmp_path, ExportManifest("onnx"), [], Int8Trial(Run(trained), []))
    feed = {name: x.astype(np.int64) for name, x in inputs.items()}
    states = expected.last_hidden_state.numpy()
    for name, tolerance in [("model", 1e-4), ("model_quantized", 0.2)]:
        assert (tmp_path / "onnx" / f"{name}.onnx_data").exists()
        session = onnxruntime.InferenceSession(tmp_path / "onnx" / f"{name}.onnx")
        found = np.stack(session.run(["start_logits", "end_logits"], feed), axis=2)
        np.testing.assert_allclose(found, states[:, :, :2], atol=tolerance)

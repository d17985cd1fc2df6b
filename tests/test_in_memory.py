"""Frames for files, streams, and the folder that is served."""

import gc
import io
import json
import logging
import shutil
import sys

import datasets
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit

import bertpre as api
from bertpre.cli.main import main
from tests.helpers import ENGLISH, ROOT, assert_same_weights, last_weights, serve, succeeds

TOPICS = ROOT / "examples" / "topics.csv"
FRAME = pd.read_csv(TOPICS)
KINDS = {
    "dicts": lambda frame: frame.to_dict("records"),
    "generator": lambda frame: (row for row in frame.to_dict("records")),
    "pandas": lambda frame: frame.set_index(frame.index[::-1]),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "datasets": lambda frame: datasets.Dataset.from_pandas(frame).class_encode_column("label"),
}


def config(trained, **more):
    return api.FinetuneConfig(model=str(trained), num_train_steps=60, learning_rate=0.01, **more)


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    return api.fine_tune(config(trained), tmp_path_factory.mktemp("frame") / "run", train=FRAME)


@pytest.fixture(scope="module")
def model(tuned):
    return api.load(tuned.output_dir)


def test_a_frame_trains_the_model_that_its_file_does(trained, tuned, tmp_path):
    api.fine_tune(config(trained, train_file=str(TOPICS)), tmp_path)
    assert_same_weights(last_weights(tuned.output_dir), last_weights(tmp_path))
    assert "<img" in tuned._repr_html_()


def test_a_run_knows_its_data_in_any_library_and_refuses_other_data(trained, tuned):
    kept = tuned.output_dir / "in_memory" / "train.jsonl"
    before = kept.read_bytes()
    with pytest.raises(api.UserError, match="`train` is not the data"):
        api.fine_tune(config(trained), tuned.output_dir, train=FRAME[1:])
    assert kept.read_bytes() == before
    for data in (None, KINDS["datasets"](FRAME)):
        assert api.fine_tune(config(trained), tuned.output_dir, train=data).step == tuned.step


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_is_read_by_the_column_that_was_trained_on(model, kind):
    frame = FRAME.assign(note="A longer remark, which the model was never trained on. " * 2)
    texts = list(FRAME["text"])
    assert model.predict(KINDS[kind](frame)) == model.predict(texts)
    np.testing.assert_array_equal(model.embed(KINDS[kind](frame)), model.embed(texts))
    frame = frame.assign(text=frame["text"] + " too")  # rows that were trained on are not scored
    right = [x["prediction"] for x in model.predict(frame["text"])] == frame["label"]
    assert model.evaluate(KINDS[kind](frame))["accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize("data", [{"text": ["a"]}, {"a", "b"}, b"text", 7, [], [1], ["a", None]])
def test_nothing_else_is_iterated_by_accident(model, data):
    with pytest.raises(api.UserError, match="`texts"):
        model.predict(data)


@settings(max_examples=15)
@given(st.lists(st.text() | st.just(ENGLISH[:900]), min_size=1, max_size=6))
def test_each_text_gets_its_own_result_in_order(model, texts):
    found = [x["probability_economy"] for x in model.predict(texts)]
    assert found == pytest.approx(
        [model.predict(text)[0]["probability_economy"] for text in texts], abs=1e-5
    )


def test_pretraining_takes_texts_and_leaves_no_graph_behind_to_hold_its_weights(tmp_path):
    def graphs():
        return [x for x in gc.get_objects() if type(x).__name__ == "FuncGraph"]

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 500, "max_seq_length": 32}
    asked = api.Config(**sizes, num_train_steps=2, optimizer="sgd")
    assert api.pretrain(asked, tmp_path / "a", texts=iter(ENGLISH.split("\n\n"))).step == 2
    moved, before = (tmp_path / "a").rename(tmp_path / "b"), graphs()
    assert api.pretrain(asked.replace(num_train_steps=3), moved).step == 3
    assert [x.name for x in graphs() if x not in before] == []
    with pytest.raises(api.UserError, match=r"hiden_size.*hidden_size"):
        api.Config(hiden_size=8)


def test_standard_input_is_streamed_to_standard_output_in_order(tuned, model, monkeypatch, capfd):
    monkeypatch.setattr("bertpre.read.tables._ROWS_IN_A_PART", 7)
    texts, found = list(FRAME["text"]), {}
    for command in ("predict", "embed"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TOPICS.read_bytes())))
        flags = [f"--model={tuned.output_dir}", "--input_file=-", "--output_file=-"]
        assert main([command, *flags]) == 0
        found[command] = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    expected = [
        (text, x["prediction"]) for text, x in zip(texts, model.predict(texts), strict=True)
    ]
    assert [(x["text"], x["prediction"]) for x in found["predict"]] == expected
    np.testing.assert_allclose(found["embed"], model.embed(texts), atol=1e-5)


def test_the_onnx_example_reads_windows_as_we_do_and_int8_moves_the_odds_little(
    tuned, model, tmp_path
):
    run = shutil.copytree(tuned.output_dir, tmp_path / "run")
    texts = [*FRAME["text"], "", " ".join(FRAME["text"][FRAME["label"] == "defense"])]
    ours = [(x["prediction"], x[f"probability_{x['prediction']}"]) for x in model.predict(texts)]
    assert serve(run)(texts) == [(label, pytest.approx(sure, abs=1e-5)) for label, sure in ours]
    assert "Held-out accuracy" not in (run / "export_onnx" / "README.md").read_text("utf-8")

    labels, sure = zip(*serve(run, "--quantize")(texts), strict=True)
    assert all(a == b for a, (b, odds) in zip(labels, ours, strict=True) if odds > 0.51)
    moved = np.abs(logit(sure) - logit([x for _, x in ours]))
    assert 1e-4 < moved.mean() < 0.02
    # So small a table is all trained on in the end.
    assert "Training accuracy" in (run / "export_onnx" / "README.md").read_text("utf-8")
    graph = onnx.load(run / "export_onnx" / "onnx" / "model_quantized.onnx").graph
    assert {x.type.tensor_type.elem_type for x in graph.input} == {onnx.TensorProto.INT64}
    largest = max(graph.initializer, key=lambda x: np.prod(x.dims))
    assert largest.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def test_vectors_in_a_file_are_those_of_the_api(tuned, model, tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.read.tables._ROWS_IN_A_PART", 7)
    succeeds("embed", model=tuned.output_dir, input_file=TOPICS, output_file=tmp_path / "v.npy")
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), model.embed(FRAME), atol=1e-5)


def test_cut_texts_are_counted_over_all_parts_in_each_call(model, monkeypatch, caplog):
    monkeypatch.setattr("bertpre.predict._TEXTS_IN_A_PART", 2)
    monkeypatch.setattr(logging.getLogger("bertpre"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("bertpre"), "propagate", False)
    for _ in range(2):
        model.embed([ENGLISH, "a", "b", ENGLISH, ENGLISH])
    assert caplog.text.count("3 of 5 texts are cut") == 2


def test_a_table_of_one_row_on_standard_input_is_a_table(tuned, model, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"id,text\n1,It is late\n")))
    assert main(["embed", f"--model={tuned.output_dir}", "--input_file=-", "--output_file=-"]) == 0
    found = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    np.testing.assert_allclose(found, model.embed("It is late"), atol=1e-5)

"""What users do with a published ModernBERT, on small random ones, beside transformers."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import bertpre as api
from bertpre.adapt import add_terms, cut, spellings
from bertpre.pretrained import open_model, write_sentence_files
from tests.export.test_families import FIRSTS, encoded, publish, reloaded
from tests.helpers import ENGLISH, ROOT, SAMPLE, records, serve, succeeds

CODE = "def leave(boat):\n    if boat.is_full:\n\n        return  'The ferry leaves.'\n"
LOOP = {"input_file": SAMPLE / "english.txt", "train_batch_size": 2, "num_train_steps": 2}
LOOP |= {"max_eval_sequences": 2}
LONG = {"max_position_embeddings": 1024}


def assert_fills_as_transformers(run, text):
    model, tokenizer = reloaded(run / "export", "MaskedLM")
    inputs = tokenizer(text, return_tensors="pt")
    assert list(inputs) == ["input_ids", "attention_mask"]
    logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].detach()
    expected, (found,) = logits.softmax(-1)[0].topk(5), api.load(run).fill_mask(text)
    assert [x.id for x in found] == expected.indices.tolist()
    assert [x.probability for x in found] == pytest.approx(expected.values.tolist(), abs=1e-4)
    return model, tokenizer


def test_it_continues_in_long_rows_with_added_terms(tmp_path):
    _, theirs = publish(tmp_path / "m", "modernbert", "MaskedLM", settings=LONG)
    (terms := tmp_path / "terms.txt").write_text("zqxboat\n")
    flags = {"init_checkpoint": tmp_path / "m", "add_tokens": terms, "max_seq_length": 640}
    done = succeeds("pretrain", **LOOP, **flags, output_dir=tmp_path / "run")
    assert "freshly" not in done.err
    _, tokenizer = assert_fills_as_transformers(tmp_path / "run", f"{CODE * 3} a zqxboat [MASK].")
    assert tokenizer(CODE).input_ids == theirs(CODE).input_ids
    assert tokenizer("a zqxboat").input_ids[-2] == len(theirs)

    old = open_model(tmp_path / "m").tokenizer
    assert spellings(old, add_terms(old, ["zqxboat"]))[-1] == theirs(" zqxboat").input_ids[1:-1]


def test_it_takes_a_new_vocabulary(tmp_path):
    publish(tmp_path / "m", "modernbert", "MaskedLM")
    flags = {"init_checkpoint": tmp_path / "m", "vocab_size": 400}
    succeeds("pretrain", **LOOP, **flags, output_dir=tmp_path / "run")
    model, tokenizer = assert_fills_as_transformers(tmp_path / "run", "The ferry leaves at [MASK].")
    assert (model.config.vocab_size, model.config.pad_token_id) == (400, tokenizer.pad_token_id)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """As granite's is: in bfloat16, with no head, pooled by `[CLS]`, and with stray keys."""
    folder = tmp_path_factory.mktemp("embedder")
    settings = LONG | {"num_hidden_layers": 6, "position_embedding_type": "relative_key_query"}
    model, _ = publish(folder, "modernbert", "Model", settings=settings)
    model.to(torch.bfloat16).save_pretrained(folder)
    stated = {"sentence_options": {"pooling": "cls", "normalize": False}, "sentence_length": 1024}
    write_sentence_files(folder, dataclasses.replace(open_model(folder), **stated))
    return folder


def assert_embeds_as_sentence_transformers(folder):
    texts = [CODE, ENGLISH[:1500], "The ferry"]
    theirs = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
    np.testing.assert_allclose(api.load(folder).embed(texts), theirs.encode(texts), atol=1e-4)


def test_an_embedding_model_is_distilled_in_long_rows(embedder, tmp_path):
    assert_embeds_as_sentence_transformers(embedder)
    flags = {"init_checkpoint": embedder, "num_hidden_layers": 2, "max_seq_length": 640}
    done = succeeds("pretrain", **LOOP, **flags, output_dir=tmp_path)
    assert "Keeping layers 0, 5 of the 6" in done.err
    assert 0 < records(tmp_path, "eval")[-1]["teacher_cosine"] < 1
    reloaded(tmp_path / "export", "Model")
    assert_embeds_as_sentence_transformers(tmp_path / "export")


@pytest.mark.parametrize(("spreads", "kept"), [(True, [0, 1, 2, 3]), (False, [0, 1])])
def test_kept_layers_stay_local_or_global(embedder, spreads, kept):
    theirs = transformers.AutoModel.from_pretrained(embedder, dtype=torch.float32)
    theirs.layers = torch.nn.ModuleList(theirs.layers[number] for number in kept)
    inputs = transformers.AutoTokenizer.from_pretrained(embedder)(CODE, return_tensors="pt")
    found = api.Model(cut(open_model(embedder), len(kept), spreads)).embed(CODE)
    np.testing.assert_allclose(found, theirs(**inputs)[0][:, 0].detach(), atol=1e-4)


def test_a_published_classifier_keeps_its_head_and_is_served_in_int8(tmp_path):
    settings = {"classifier_pooling": "mean", "id2label": {0: "a", 1: "b"}}
    model, tokenizer = publish(tmp_path / "m", "modernbert", "SequenceClassification", 2, settings)
    rows = [{"text": f"{CODE[i:]} {i}", "label": "ab"[i % 2]} for i in range(40)]
    (table := tmp_path / "t.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    run, flags = tmp_path / "run", {"num_train_steps": 1, "learning_rate": 1e-9}
    flags |= {"model": tmp_path / "m", "train_file": table, "max_seq_length": 32}
    done = succeeds("finetune", "--nobaseline", "--nocalibrate", **flags, output_dir=run)
    assert "goes on from the trained head" in done.err
    texts = [CODE, *FIRSTS]
    expected = model(**encoded(tokenizer, [texts])).logits.softmax(-1)[:, 0].tolist()
    found = [x["probability_a"] for x in api.load(run).predict(texts)]
    assert found == pytest.approx(expected, abs=1e-4)
    found = [p if label == "a" else 1 - p for label, p in serve(run, "--quantize")(texts)]
    assert found == pytest.approx(expected, abs=0.15)
    graph = onnx.load(run / "export_onnx" / "onnx" / "model_quantized.onnx").graph
    floats = [x.dims for x in graph.initializer if x.data_type == onnx.TensorProto.FLOAT]
    assert [24, 16] in floats and [16, 24] not in floats  # `mlp.Wo`, but not `mlp.Wi`


def test_a_taggers_export_spaces_words_that_come_split(tmp_path):
    _, theirs = publish(tmp_path / "m", "modernbert", "MaskedLM")
    flags = {"model": tmp_path / "m", "train_file": ROOT / "examples" / "entities.conll"}
    done = succeeds(
        "finetune", "--nobaseline", **flags, num_train_steps=1, output_dir=tmp_path / "r"
    )
    assert "head.dense" not in done.err  # among the weights that start afresh
    _, tokenizer = reloaded(tmp_path / "r" / "export", "TokenClassification")
    by_word = tokenizer(["the", "ferry", "."], is_split_into_words=True)
    assert by_word.input_ids == theirs(" the ferry .").input_ids
    assert tokenizer(CODE).input_ids == theirs(f" {CODE}").input_ids
    assert api.load(tmp_path / "r").encode(CODE) == tokenizer(CODE).input_ids


def test_a_bert_of_48_positions_goes_on_in_long_rows(trained, tmp_path):
    succeeds("pretrain", **LOOP, init_checkpoint=trained, max_seq_length=640, output_dir=tmp_path)
    model, tokenizer = reloaded(tmp_path / "export", "PreTraining")
    assert model.config.max_position_embeddings == tokenizer.model_max_length == 640
    states = model.bert(**tokenizer(ENGLISH[:1500], return_tensors="pt"))[0].detach()
    assert states.shape[1] > 300
    np.testing.assert_allclose(api.load(tmp_path).embed(ENGLISH[:1500]), states.mean(1), atol=1e-4)

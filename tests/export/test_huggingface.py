import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from huggingface_hub import ModelCard

import bertpre as api
from bertpre.dataset.store import open_store
from bertpre.export.huggingface import write_huggingface
from bertpre.models.architecture import NSP_HEAD, Tokens
from bertpre.models.bert import Bert
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretrained import open_model
from bertpre.run import ExportManifest
from tests.helpers import ENGLISH, KOREAN, SAMPLE, bertpre, last_weights, records, refusal, succeeds

LINES = [line for line in (ENGLISH + KOREAN).splitlines() if line]


@pytest.fixture(scope="module")
def theirs(trained):
    return transformers.AutoTokenizer.from_pretrained(trained / "export")


def assert_same_as_transformers(name, reference):
    """Ids and logits of our reading of `name`, against transformers' of `reference`."""
    model, loading = transformers.BertForPreTraining.from_pretrained(
        reference, output_loading_info=True
    )
    assert not any(loading.values()), loading
    firsts, seconds = ["Möchte BRCA1?", LINES[0], "서울은 수도"], ["The ferry.", LINES[1], "雨 😀"]
    expected = transformers.AutoTokenizer.from_pretrained(reference)(
        firsts, seconds, padding=True, truncation=True, return_tensors="pt"
    )
    inputs = api.load(name).tokenize(firsts, seconds)
    assert {k: v.tolist() for k, v in inputs.items()} == {
        k: v.tolist() for k, v in expected.items()
    }
    pretrained, (ids, mask, types) = open_model(name), inputs.values()
    bert, ops = pretrained.architecture, NumpyOps(pretrained.weights)
    states = bert.encode(ops, Tokens(ids, types, np.indices(ids.shape)[1], mask))
    mlm = ops.decode(bert.token_table, bert.output_bias, bert.transform(ops, states))
    nsp = ops.dense(NSP_HEAD, bert.pool(ops, states[:, 0]))
    with torch.no_grad():
        output = model(**expected)
    np.testing.assert_allclose(mlm, output.prediction_logits, atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(nsp, output.seq_relationship_logits, atol=1e-4)


def test_transformers_loads_the_export_with_no_odd_key_and_the_same_logits(trained):
    assert_same_as_transformers(trained, trained / "export")
    exported = safetensors.numpy.load_file(trained / "export" / "model.safetensors")
    assert all((last_weights(trained)[name] == array).all() for name, array in exported.items())


def test_its_tokenizer_gives_the_ids_that_were_trained_on(theirs, tokenizer):
    for line in LINES:
        assert theirs(line).input_ids == [5, *tokenizer.encode_corpus([f" {line}"]).ids, 6]


def test_its_tokenizer_handles_pairs_truncation_words_and_masks(theirs):
    pair = theirs("The ferry leaves.", "It is dark.")
    first = pair.input_ids.index(6) + 1
    assert pair.token_type_ids == [0] * first + [1] * (len(pair.input_ids) - first)
    assert len(theirs("word " * 1000, truncation=True).input_ids) == 48

    text = "The lighthouse 서울은 수도"
    encoding = theirs(text, return_offsets_mapping=True)
    assert set(encoding.word_ids()) == {None, 0, 1, 2, 3}
    assert [text[slice(*encoding.word_to_chars(i))].strip() for i in range(4)] == text.split()

    pieces = theirs.tokenize("서울은 [MASK]의 수도")
    assert pieces[pieces.index("[MASK]") + 1] == "의"
    assert pieces[pieces.index("[MASK]") - 1].endswith("은")


def test_the_fill_mask_pipeline_agrees_with_our_command(trained):
    text = "The ferry leaves at [MASK] in the morning."
    expected = transformers.pipeline("fill-mask", model=str(trained / "export"))(text)
    (found,) = json.loads(succeeds("fill_mask", "--json", text, model=trained).out)[0]["masks"]
    assert [guess["id"] for guess in found] == [guess["token"] for guess in expected]
    assert [x["probability"] for x in found] == pytest.approx(
        [x["score"] for x in expected], abs=1e-5
    )
    assert "has no [MASK]" in refusal("fill_mask", "no mask", model=trained)


def test_it_can_be_fine_tuned_for_classification(trained, theirs):
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        trained / "export", num_labels=3, output_loading_info=True
    )
    assert set(loading["missing_keys"]) == {"classifier.weight", "classifier.bias"}
    assert model.config.attention_probs_dropout_prob == 0.1
    inputs = theirs(LINES[:2], padding=True, truncation=True, return_tensors="pt")
    model(**inputs, labels=torch.tensor([0, 2])).loss.backward()
    assert model.bert.embeddings.word_embeddings.weight.grad.abs().sum() > 0


def test_evaluate_repeats_the_runs_own_heldout_figures(trained, tokenizer, tmp_path):
    text = open_store(trained / "data").heldout
    documents = np.split(text.tokens, text.documents[1:-1])
    (tmp_path / "f").write_text("\n\n".join(map(tokenizer.decode, documents)))
    found = json.loads(
        succeeds("evaluate", "--json", model=trained / "export", input_file=tmp_path / "f").out
    )
    for name in ("mlm_loss", "mlm_accuracy", "nsp_accuracy"):
        assert found[name] == pytest.approx(records(trained, "eval")[-1][name], abs=1e-4)


def test_the_hub_can_read_the_cards_metadata(trained, tmp_path):
    card = ModelCard.load(trained / "export" / "README.md").data
    assert (card.library_name, card.pipeline_tag) == ("transformers", "fill-mask")
    assert (card.mask_token, card.base_model, card.datasets) == ("[MASK]", None, None)
    scores = {x.metric_type: x.metric_value for x in card.eval_results}
    assert scores["mlm_loss"] == pytest.approx(records(trained, "eval")[-1]["mlm_loss"], abs=1e-4)
    manifest = ExportManifest(
        "huggingface", started_from=f"me/bert@{'c' * 40}", datasets=["me/news"]
    )
    write_huggingface(
        open_model(trained), shutil.copytree(trained / "export", tmp_path / "m"), manifest
    )
    card = ModelCard.load(tmp_path / "m" / "README.md").data
    assert (card.base_model, card.datasets, card.eval_results) == ("me/bert", ["me/news"], None)


def test_a_wrong_export_is_caught_and_the_old_one_stays(run, monkeypatch):
    before, write = (run / "export" / "config.json").read_text(), Bert.write_config
    monkeypatch.setattr(Bert, "write_config", lambda *x: write(*x) | {"layer_norm_eps": 0.1})
    done = bertpre("export", output_dir=run)
    assert (done.code, "differs from the trained model" in done.err) == (1, True)
    assert (run / "export" / "config.json").read_text() == before


def test_a_step_can_be_exported_but_not_over_other_files(run, tmp_path):
    succeeds("export", output_dir=run, checkpoint=30, export_dir=tmp_path / "out")
    assert "30 steps" in (tmp_path / "out" / "README.md").read_text()
    assert "is not kept" in refusal("export", output_dir=run, checkpoint=7)
    assert "is not an export" in refusal("export", output_dir=run, export_dir=tmp_path)


def test_a_model_of_an_unknown_family_or_that_is_pickled_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained / "export", tmp_path / "m")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Pickled weights" in refusal("fill_mask", "[MASK]", model=folder)
    (folder / "config.json").write_text('{"model_type": "mpnet"}')
    assert f"{folder} has model_type='mpnet'" in refusal("fill_mask", "[MASK]", model=folder)
    assert "does not exist" in refusal("fill_mask", "[MASK]", model=tmp_path / "nowhere")


def test_a_published_bert_matches_transformers_before_and_after_a_round_trip(bert_tiny, tmp_path):
    assert_same_as_transformers(bert_tiny, bert_tiny)
    flags = {"input_file": SAMPLE / "english.txt", "init_checkpoint": bert_tiny}
    flags |= {"num_train_steps": 1, "optimizer": "sgd", "learning_rate": 1e-30}
    flags |= {"train_batch_size": 2, "max_seq_length": 16, "max_eval_sequences": 2}
    succeeds("pretrain", output_dir=tmp_path, **flags)
    assert_same_as_transformers(tmp_path, bert_tiny)
    assert_same_as_transformers(bert_tiny, tmp_path / "export")


def test_an_export_whose_checkpoint_is_gone_is_not_replaced(run):
    shutil.rmtree(run / "checkpoints" / "step-00000040")
    succeeds("export", output_dir=run)
    succeeds("export", output_dir=run)
    assert [x.name for x in sorted(run.glob("export*"))] == ["export", "export.old1"]
    assert json.loads((run / "export.old1" / "bertpre.json").read_text())["step"] == 40

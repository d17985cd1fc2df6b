"""Fewer layers and a new vocabulary for a trained model, beside transformers."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import bertpre as api
from bertpre.adapt import continued_weights, warn_if_split_badly, warn_if_too_large
from bertpre.config import VocabConfig
from bertpre.config.hardware import Hardware
from bertpre.models.bert import TOKEN_TABLE
from bertpre.pretrained import open_model, write_sentence_files
from bertpre.vocab.spiece import SentencePieceTokenizer, train_vocabulary
from tests.helpers import (
    ENGLISH,
    SAMPLE,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    resolved,
    succeeds,
)

TEXTS = ENGLISH.split(". ")[:30:3]
LOOP = {"input_file": SAMPLE, "train_batch_size": 8, "max_seq_length": 32, "learning_rate": 0.003}
LOOP |= {"max_eval_sequences": 16}
PROMPTED = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "include_prompt": False}


@pytest.fixture(scope="module")
def published(trained, tmp_path_factory):
    """An embedding model of three layers, with weights large enough for each to matter."""
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(trained / "export")
    config.update({"num_hidden_layers": 3, "initializer_range": 0.15})
    transformers.BertModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(trained / "export").save_pretrained(folder)
    as_embedding_model(folder, pooling="mean", normalize=True, truncate_dim=24, **PROMPTED)
    return folder


def as_embedding_model(folder, **options):
    write_sentence_files(folder, dataclasses.replace(open_model(folder), sentence_options=options))


def test_distillation_restores_the_vectors_and_resumes_without_its_teacher(published, tmp_path):
    start, run = shutil.copytree(published, tmp_path / "start"), tmp_path / "run"
    flags = LOOP | {"init_checkpoint": start, "num_hidden_layers": 2, "num_train_steps": 40}
    flags |= {"input_file": f"{SAMPLE}/english.txt,{SAMPLE}/kor*", "input_weights": "4,1"}
    done = succeeds("pretrain", **flags, output_dir=run, save_checkpoints_steps=36, eval_steps=36)
    assert "Keeping layers 0, 2 of the 3" in done.err
    first, *_, last = records(run, "eval")
    assert last["distillation_loss"] < 0.6 * first["distillation_loss"]
    losses = [source["distillation_loss"] for source in last["by_source"]]
    assert last["distillation_loss"] == pytest.approx(np.dot(losses, [0.8, 0.2]))
    full, cut = (SentenceTransformer(str(x)).encode(TEXTS) for x in (start, run / "export"))
    cosines = (full * cut).sum(axis=1) / np.linalg.norm(full, axis=1) / np.linalg.norm(cut, axis=1)
    assert cut.shape[1] == 24 and cosines.mean() > max(0.9, first["teacher_cosine"])
    assert SentenceTransformer(str(run / "export")).prompts["query"] == "Find: "
    np.testing.assert_allclose(api.load(run).embed(TEXTS), cut, atol=1e-5)
    assert "Cosine to the full model" in (run / "report.html").read_text("utf-8")

    whole = last_weights(run)
    for gone in (start, run / "export", max((run / "checkpoints").iterdir())):
        shutil.rmtree(gone)
    assert "Resuming from step 36" in succeeds("pretrain", output_dir=run).err
    assert_same_weights(last_weights(run), whole)
    (run / "teacher" / "model.safetensors").write_bytes(b"")
    assert "truncated or altered" in refusal("pretrain", output_dir=run, num_train_steps=41)


@pytest.mark.parametrize("distils", [True, False])
def test_new_tokens_start_from_their_old_spelling_and_train_first(
    run, trained, tmp_path, monkeypatch, request, distils
):
    start, initial, folder = run / "export", {}, tmp_path / "new"
    if distils:  # as an embedding model does by default
        as_embedding_model(start, pooling="cls", normalize=False)
        request.getfixturevalue("compiled")

    def keep(*arguments):
        initial.update(continued_weights(*arguments))
        return dict(initial)

    monkeypatch.setattr("bertpre.pretraining.run.continued_weights", keep)
    flags = LOOP | {"num_train_steps": 2, "num_warmup_steps": 2, "weight_decay": 0}
    done = succeeds("pretrain", **flags, init_checkpoint=start, vocab_size=1000, output_dir=folder)
    assert "900 to 1,000 tokens in the vocabulary" in done.err
    assert ("distillation_loss" in records(folder, "eval")[0]) == distils
    old, new = (transformers.AutoTokenizer.from_pretrained(x / "export") for x in (trained, folder))
    word = next(
        x for x in new.get_vocab() if x[0] == "▁" and x[1:].isalpha() and x not in old.vocab
    )
    spelled = open_model(start).weights[TOKEN_TABLE][old(word[1:])["input_ids"][1:-1]]
    np.testing.assert_allclose(initial[TOKEN_TABLE][new.vocab[word]], spelled.mean(0), atol=1e-6)
    after = open_model(folder).weights
    moved = {
        name
        for name in initial
        if name.startswith(("bert.embeddings", "bert.encoder"))
        and (after[name] != initial[name]).any()
    }
    assert moved == {TOKEN_TABLE}


@pytest.fixture(scope="module")
def tuned(published, tmp_path_factory):
    """The export and the notices of a run on Thai text, with no time to learn anything."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = "".join(f"ฝนตกหนักที่ท่าเรือ {i},{'ab'[i % 2]}\n" for i in range(40))
    (folder / "thai.csv").write_text(f"text,label\n{rows}", "utf-8")
    flags = {"model": published, "train_file": folder / "thai.csv", "output_dir": folder / "run"}
    assert "than the 3 layers" in refusal("finetune", **flags, num_hidden_layers=5)
    flags |= {"num_hidden_layers": 2, "max_minutes": 1e-6, "learning_rate": 1e-9}
    return folder / "run" / "export", succeeds("finetune", "--nobaseline", **flags).err


def test_fine_tuning_keeps_the_first_layers(published, tuned):
    full, cut = (transformers.AutoModel.from_pretrained(x) for x in (published, tuned[0]))
    ids = torch.tensor([[5, 300, 400, 6]])
    expected = full(ids, output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(
        cut(ids, output_hidden_states=True).hidden_states[2], expected, atol=1e-4, rtol=0
    )


def test_a_start_that_suits_neither_the_budget_nor_the_text_is_named(tuned):
    _, notices = tuned
    assert "splits this text badly" in notices and "--vocab_size=" in notices
    assert "is large for --max_minutes" in notices


@pytest.mark.parametrize("seconds", [30, 300])
def test_a_step_that_takes_minutes_is_named(caplog, seconds):
    run = resolved(preset="base", num_train_steps=2)
    warn_if_too_large("it", run.step, run.budget, 100, Hardware(run.step.flops / seconds))
    said = "5 minutes here for each step of 256 sequences. You can give a smaller --train_batch"
    assert said in caplog.text if seconds == 300 else not caplog.text


def restate(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_an_embedding_model_gives_its_own_vectors(published, tmp_path, pooling, include_prompt):
    folder, texts = tmp_path / "model", [*TEXTS, ENGLISH[:2000]]
    theirs = SentenceTransformer(str(published))
    theirs[1], theirs.max_seq_length = type(theirs[1])(32, pooling, include_prompt), 20
    theirs.save(str(folder), create_model_card=False)
    restate(folder / "sentence_bert_config.json", do_lower_case=include_prompt)
    expected = SentenceTransformer(str(folder)).encode(texts)
    assert expected.shape[1] == 24
    np.testing.assert_allclose(api.load(folder).embed(texts), expected, atol=1e-5)

    table, vectors = tmp_path / "texts.jsonl", tmp_path / "vectors.npy"
    table.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    done = succeeds("embed", model=folder, input_file=table, output_file=vectors)
    assert "--pooling" not in done.err
    np.testing.assert_allclose(np.load(vectors), expected, atol=1e-5)


@pytest.mark.parametrize("unknown", ["Dense", "lasttoken", "query_length"])
def test_what_is_not_understood_is_refused_by_name(published, tmp_path, unknown):
    folder = shutil.copytree(published, tmp_path / "model")
    if unknown == "Dense":
        modules = folder / "modules.json"
        modules.write_text(modules.read_text().replace("Normalize", "Dense"))
    elif unknown == "lasttoken":
        restate(folder / "1_Pooling" / "config.json", pooling_mode="lasttoken")
    else:
        restate(folder / "sentence_bert_config.json", query_length=8)
    model, cutting = api.load(folder), {"init_checkpoint": folder, "num_hidden_layers": 2}
    for use in (model.embed, model.predict, model.evaluate):
        with pytest.raises(api.UserError, match=unknown):
            use(["The ferry"])
    with pytest.raises(api.UserError, match=unknown):
        open_model(folder).options_to_tune()
    assert unknown in refusal("pretrain", **cutting, input_file=SAMPLE, output_dir=tmp_path / "r")
    assert model.embed("The ferry", pooling="mean").shape == (1, 32)


def test_masked_lm_on_an_embedding_model_must_be_asked_for(published, tmp_path):
    flags = {"init_checkpoint": published, "input_file": SAMPLE, "output_dir": tmp_path}
    assert "--objective=mlm" in refusal("pretrain", **flags)
    succeeds("pretrain", "--dry_run", **flags, objective="mlm")


def test_text_that_is_short_tokens_in_its_own_vocabulary_is_not_split_badly(trained, caplog):
    rng, parts = np.random.default_rng(0), ["C", "c1", "(=O)", "N", "[nH]", "Cl", "2", "=", "(C)"]
    texts = ["".join(rng.choice(parts, 12)) for _ in range(400)]
    own = SentencePieceTokenizer(train_vocabulary(texts, VocabConfig(vocab_size=400), 0), False)
    assert len("".join(texts)) < 2.4 * len(own.encode_texts(texts).ids)
    warn_if_split_badly(dataclasses.replace(open_model(trained), tokenizer=own), texts)
    assert "badly" not in caplog.text

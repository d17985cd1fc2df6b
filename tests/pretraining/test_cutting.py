"""Fewer layers and a new vocabulary for a trained model, beside transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import bertpre as api
from bertpre.models.bert import TOKEN_TABLE
from bertpre.pretrained import open_model
from tests.helpers import (
    ENGLISH,
    ROOT,
    SAMPLE,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    succeeds,
)  # fmt: skip

TEXTS = ENGLISH.split(". ")[:30:3]
LOOP = {"input_file": SAMPLE, "train_batch_size": 8, "max_seq_length": 32, "learning_rate": 0.003}
LOOP |= {"max_eval_sequences": 16}


@pytest.fixture(scope="module")
def published(trained, tmp_path_factory):
    """An embedding model of four layers, with weights large enough for each to matter."""
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(trained / "export")
    config.update({"num_hidden_layers": 4, "initializer_range": 0.15})
    transformers.BertModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(trained / "export").save_pretrained(folder)
    sentence.write_files(folder, {"pooling": "mean", "normalize": True}, 32, 48)
    return folder


def test_distillation_restores_the_vectors_and_resumes_without_its_teacher(published, tmp_path):
    start, run = shutil.copytree(published, tmp_path / "start"), tmp_path / "run"
    flags = LOOP | {"init_checkpoint": start, "num_hidden_layers": 2, "num_train_steps": 60}
    done = succeeds("pretrain", **flags, output_dir=run, save_checkpoints_steps=30, eval_steps=30)
    assert "Keeping layers 0, 3 of the 4" in done.err and "damages" not in done.err
    first, *_, last = records(run, "eval")
    assert last["distillation_loss"] < 0.6 * first["distillation_loss"]
    full, cut = (SentenceTransformer(str(x)).encode(TEXTS) for x in (start, run / "export"))
    assert (full * cut).sum(axis=1).mean() > max(0.9, first["teacher_cosine"])
    np.testing.assert_allclose(api.load(run).embed(TEXTS, "model"), cut, atol=1e-5)
    assert "Cosine to the full model" in (run / "report.html").read_text("utf-8")

    whole = last_weights(run)
    for gone in (start, run / "export", max((run / "checkpoints").iterdir())):
        shutil.rmtree(gone)
    assert "Resuming from step 30" in succeeds("pretrain", output_dir=run).err
    assert_same_weights(last_weights(run), whole)
    (run / "teacher" / "model.safetensors").write_bytes(b"")
    assert "truncated or altered" in refusal("pretrain", output_dir=run, num_train_steps=61)


@pytest.mark.parametrize("distils", [True, False])
def test_new_tokens_start_from_their_old_spelling_and_train_first(
    published, trained, tmp_path, monkeypatch, distils
):
    start, initial = published if distils else trained, {}

    def keep(*arguments):
        initial.update(loading.continued_weights(*arguments))
        return dict(initial)

    monkeypatch.setattr("bertpre.pipeline.pretraining.continued_weights", keep)
    flags = LOOP | {"num_train_steps": 2, "num_warmup_steps": 2, "weight_decay": 0}
    done = succeeds(
        "pretrain", **flags, init_checkpoint=start, vocab_size=1000, output_dir=tmp_path
    )
    assert "900 to 1,000 tokens in the vocabulary" in done.err
    assert ("distillation_loss" in records(tmp_path, "eval")[0]) == distils
    old, new = (
        transformers.AutoTokenizer.from_pretrained(x / "export") for x in (trained, tmp_path)
    )
    word = next(
        x for x in new.get_vocab() if x[0] == "▁" and x[1:].isalpha() and x not in old.vocab
    )
    spelled = open_model(start).weights[TOKEN_TABLE][old(word[1:])["input_ids"][1:-1]]
    np.testing.assert_allclose(initial[TOKEN_TABLE][new.vocab[word]], spelled.mean(0), atol=1e-6)
    after = open_model(tmp_path).weights
    moved = {
        name
        for name in initial
        if name.startswith("encoder") and (after[name] != initial[name]).any()
    }
    assert moved == {TOKEN_TABLE}


def test_fine_tuning_keeps_the_first_layers(published, tmp_path):
    flags = {"model": published, "train_file": ROOT / "examples" / "topics.csv"}
    flags |= {"num_train_steps": 1, "learning_rate": 1e-9}
    assert "than the 4 layers" in refusal(
        "finetune", **flags, output_dir=tmp_path / "a", num_hidden_layers=5
    )
    succeeds("finetune", **flags, output_dir=tmp_path / "b", num_hidden_layers=2)
    full, cut = (
        transformers.AutoModel.from_pretrained(x) for x in (published, tmp_path / "b/export")
    )
    ids = torch.tensor([[5, 300, 400, 6]])
    expected = full(ids, output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(cut(ids).last_hidden_state, expected, atol=1e-4, rtol=0)


def test_a_start_that_suits_neither_the_budget_nor_the_text_is_named(published, tmp_path):
    table = tmp_path / "thai.csv"
    table.write_text(
        "text,label\n" + "".join(f"ฝนตกหนักที่ท่าเรือ {i},{'ab'[i % 2]}\n" for i in range(40)), "utf-8"
    )
    done = succeeds(
        "finetune", model=published, train_file=table, output_dir=tmp_path / "run", max_minutes=1e-6
    )
    assert "splits this text badly" in done.err and "--vocab_size=" in done.err
    assert "is large for --max_minutes" in done.err

import json

import numpy as np
import pytest

from bertpre.dataset.prepare import _tokenize_shard
from bertpre.dataset.store import open_store
from tests.helpers import ENGLISH, KOREAN, SAMPLE, bertpre, read, refusal, succeeds


@pytest.fixture
def prepare(trained, tmp_path):
    def run(name="run", command=succeeds, **flags):
        flags.setdefault("input_file", SAMPLE)
        model = trained / "vocab" / "spiece.model"
        return command("prepare", vocab_file=model, output_dir=tmp_path / name, **flags)

    return run


def documents_of(text, tokenizer):
    documents = []
    for start, end in zip(text.sentences, text.sentences[1:], strict=False):
        documents += [[]] * (start in text.documents)
        documents[-1].append(tokenizer.decode(text.tokens[start:end]))
    return documents


def test_each_document_is_whole_in_exactly_one_split(trained, tokenizer):
    store = open_store(trained / "data")
    train, heldout = documents_of(store.train, tokenizer), documents_of(store.heldout, tokenizer)
    assert 0 < len(heldout) < len(train) / 4
    assert sorted(train + heldout) == sorted(read(SAMPLE)[0])
    np.testing.assert_array_equal(
        store.counts, np.bincount(store.train.tokens, minlength=len(tokenizer))
    )


@pytest.mark.parametrize("flags", [{"keep_duplicates": True}, {"eval_file": SAMPLE / "korean.txt"}])
def test_no_copy_of_a_heldout_document_is_trained_on(prepare, tmp_path, tokenizer, flags):
    (tmp_path / "f").write_text(f"{ENGLISH}\n{KOREAN}\n" * 3)
    prepare(input_file=tmp_path / "f", **flags)
    store = open_store(tmp_path / "run" / "data")
    train, heldout = documents_of(store.train, tokenizer), documents_of(store.heldout, tokenizer)
    assert heldout
    assert not any(document in train for document in heldout)


def test_the_end_of_a_single_document_is_held_out(prepare, tmp_path, tokenizer):
    done = prepare(input_file=SAMPLE / "english.txt", document_separator="file")
    store = open_store(tmp_path / "run" / "data")
    (train,), (heldout,) = (
        documents_of(store.train, tokenizer),
        documents_of(store.heldout, tokenizer),
    )
    assert " ".join(train + heldout) == " ".join(ENGLISH.split())
    assert "the end of the text is held out" in done.err


def hashes(folder):
    return json.loads((folder / "data" / "record.json").read_text())["files"]


def test_the_store_is_the_same_for_any_workers_and_shards(prepare, tmp_path, trained, monkeypatch):
    monkeypatch.setattr("bertpre.read.corpus.SHARD_CHARACTERS", 900)
    prepare(num_workers=2)
    assert hashes(tmp_path / "run") == hashes(trained)


def test_an_interrupted_preparation_keeps_its_shards(prepare, tmp_path, trained, monkeypatch):
    monkeypatch.setattr("bertpre.read.corpus.SHARD_CHARACTERS", 900)
    seen = []

    def interrupted_once(passages, *rest):
        seen.append(passages[0].digest)
        if len(seen) == 4:
            raise KeyboardInterrupt
        return _tokenize_shard(passages, *rest)

    monkeypatch.setattr("bertpre.dataset.prepare._tokenize_shard", interrupted_once)
    assert prepare(command=bertpre).code == 130
    assert "Keeping 3 finished shards" in prepare().err
    assert len(seen) == len(set(seen)) + 1
    assert hashes(tmp_path / "run") == hashes(trained)


def test_a_changed_input_is_noticed_and_a_touched_one_is_not(prepare, tmp_path):
    path = tmp_path / "f"
    path.write_text(ENGLISH)
    prepare(input_file=path)
    path.write_text(ENGLISH)
    assert "prepared again" not in prepare(input_file=path).err
    path.write_text(ENGLISH.replace("seven", "eight"))
    assert f"prepared again, since --input_file: {path} has changed" in prepare(input_file=path).err


@pytest.mark.parametrize("name", ["train.tokens", "train.sentences", "heldout.documents"])
@pytest.mark.parametrize("damage", [lambda x: x[:-2], lambda x: bytes([x[0] ^ 1]) + x[1:]])
def test_a_truncated_or_altered_store_is_named_before_training(run, name, damage):
    path = run / "data" / name
    path.write_bytes(damage(path.read_bytes()))
    assert f"{path} is missing, truncated or altered" in refusal(
        "train", output_dir=run, num_train_steps=50
    )

"""A byte-level tokenizer's token store holds each document as it is written."""

import csv
import itertools
import json

import pytest
import tokenizers

from bertpre.config import CorpusConfig
from bertpre.dataset.batches import Batches
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.store import open_store
from bertpre.vocab import Tokenizer
from tests.helpers import ENGLISH, KOREAN, examples

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CODE = '''def leave(boat):
    """It leaves.  At seven."""
    if boat.is_full:
        return None
\t# 배는 떠난다. 島へ行く。朝です。


    for stop in boat.stops:
        yield stop
'''
TEXTS = [CODE, "\n  The ferry leaves. It is dark. \r\n\r\nCafe\u0301\x0c \x1b[0m", "one"]


@pytest.fixture(scope="module")
def engine():
    engine = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc", trim_offsets=True)
    engine.train_from_iterator([ENGLISH, KOREAN, CODE * 9], 700, 2, False, SPECIAL)
    engine.add_tokens([" " * n for n in range(8, 1, -1)])
    return engine


@pytest.fixture
def stored(engine, tmp_path):
    """Checks that the store of a file holds the ids of these documents, and returns its text."""

    def check(name, content, documents, **settings):
        if content is not None:
            (tmp_path / name).write_text(content, "utf-8")
        config = CorpusConfig(input_file=(str(tmp_path / name),), **settings)
        tokenizer = Tokenizer(engine.to_str(), SPECIAL)
        prepare_store(config, tokenizer, tmp_path / "data", {}, hold_out=False)
        text = open_store(tmp_path / "data").train
        found = [text.tokens[a:b].tolist() for a, b in itertools.pairwise(text.documents)]
        assert found == [engine.encode(document).ids for document in documents]
        return text

    return check


def test_a_json_record_keeps_its_lines_blank_lines_and_indentation(stored, engine):
    lines = [json.dumps({"text": x}) + "\n" for x in [*TEXTS, " \n", f"{CODE}\n"]]
    text = stored("f.jsonl", "".join(lines), TEXTS)
    first = [engine.decode(ids.tolist()) for ids in text.spread_sentences(99)[:2]]
    assert first == ["def leave(boat):", '\n    """It leaves.  At seven."""']


def test_a_csv_cell_does_too(stored, tmp_path):
    with (tmp_path / "f.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "text"], [1, CODE], [2, "a  b\n c"]])
    stored("f.csv", None, [CODE, "a  b\n c"])


@pytest.mark.parametrize(("name", "code"), [("f.txt", CODE), ("f.py", "a = 1\n\n\nb = 2\n")])
def test_a_source_file_is_one_document(stored, name, code):
    stored(name, code, [code])


@pytest.mark.parametrize(
    ("separator", "documents"),
    [
        ("auto", ["  It is  dark.\nIt rains. ", "It leaves."]),
        ("line", ["  It is  dark.", "It rains. ", "It leaves."]),
    ],
)
def test_the_line_ends_between_documents_are_part_of_none(stored, separator, documents):
    content = "\n  It is  dark.\nIt rains. \n \n\nIt leaves.\n"
    stored("f.txt", content, documents, document_separator=separator)


def test_a_document_that_is_read_in_chunks_has_the_ids_of_the_whole(stored, monkeypatch):
    monkeypatch.setattr("bertpre.read.corpus._PASSAGE_CHARACTERS", 90)
    monkeypatch.setattr("bertpre.read.corpus.SHARD_CHARACTERS", 500)
    content = CODE * 7 + ENGLISH[:3000]
    stored("f.txt", content, [content], document_separator="file")


def test_a_whole_word_mask_ends_at_a_line_break(stored, engine):
    text = stored("f.py", "zqx\n" * 500, ["zqx\n" * 500])
    config = examples(objective="mlm", do_whole_word_mask=True, short_seq_prob=0)
    batch = Batches(text, Tokenizer(engine.to_str(), SPECIAL), config, 1).rows(0, 8)
    assert batch.mlm_weights.sum() > 100
    follows = batch.mlm_positions[:, 1:] == batch.mlm_positions[:, :-1] + 1
    is_break = batch.mlm_targets == engine.token_to_id("Ċ")
    assert follows[is_break[:, :-1]].mean() < 0.5 and follows[is_break[:, 1:]].mean() < 0.5

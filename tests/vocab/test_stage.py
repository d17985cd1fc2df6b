"""The vocabulary stage, through the command line. The Turkish sample is model-written."""

import json

import pytest
import tokenizers

from bertpre.adapt import add_terms
from bertpre.vocab.files import read_tokenizer
from bertpre.vocab.spiece import SentencePieceTokenizer
from tests.helpers import refusal, succeeds


def prepared(tmp_path, **flags):
    text = tmp_path / "a.txt"
    if not text.exists():
        text.write_text(
            "".join(f"Işık {n} yandı. İnci IRMAK gördü.\n\n" for n in range(9)), "utf-8"
        )
    flags |= {"vocab_size": 310, "vocab_type": "bpe"}
    succeeds("prepare", "--do_lower_case", input_file=text, output_dir=tmp_path / "run", **flags)
    return tmp_path / "run"


def lowered(run, text):
    tokenizer = read_tokenizer(run / "vocab")
    assert isinstance(tokenizer, SentencePieceTokenizer)
    ids = tokenizer.encode_corpus([f" {text}"]).ids.tolist()
    exported = tokenizers.Tokenizer.from_file(str(run / "vocab" / "tokenizer.json"))
    assert exported.encode(text, add_special_tokens=False).ids == ids
    return tokenizer.decode(ids)


def test_lower_casing_follows_the_language(tmp_path):
    assert lowered(prepared(tmp_path), "IRMAK") == "irmak"
    assert lowered(prepared(tmp_path, language="tr"), "IRMAK İnci I\u0307nci") == "ırmak inci inci"


def test_a_stored_vocabulary_that_records_no_language_is_kept(tmp_path):
    path = prepared(tmp_path) / "vocab" / "record.json"
    record = json.loads(path.read_text())
    del record["made_from"]["settings"]["language"]
    path.write_text(json.dumps(record))
    assert lowered(prepared(tmp_path, language="tr"), "IRMAK") == "irmak"


@pytest.mark.parametrize(
    ("folder", "key"),
    [("vocab", "files"), ("vocab", "made_from"), ("data", "token_dtype"), ("data", "corpus")],
)
def test_a_record_that_lacks_a_key_is_refused_by_name(tmp_path, folder, key):
    path = prepared(tmp_path) / folder / "record.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != key}))
    message = refusal("prepare", output_dir=tmp_path / "run")
    assert f"{path} is damaged: it lacks the key {key!r}" in message


def test_a_size_past_the_limit_names_the_largest(tmp_path):
    (tmp_path / "a.txt").write_text("It rains.")
    flags = {"input_file": tmp_path / "a.txt", "output_dir": tmp_path / "run"}
    assert "largest possible is 10000000" in refusal("vocab", vocab_size=10**10, **flags)


def test_a_term_gets_a_new_id_when_vocab_txt_repeats_lines(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "", "oak", "", "oak", "elm"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    extended = add_terms(read_tokenizer(tmp_path), ["larch", "yew"])
    assert extended.encode_texts(["oak elm larch yew"]).ids.tolist() == [8, 9, 10, 11]
    assert not extended.is_ordinary[5:8].any()

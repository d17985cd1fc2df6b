import functools
import io
import unicodedata

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bertpre.adapt import add_terms, spellings
from bertpre.config import VocabConfig
from bertpre.errors import UserError
from bertpre.vocab.files import check_same_ids, read_tokenizer
from bertpre.vocab.spiece import (
    SentencePieceTokenizer,
    import_model,
    sample_lines,
    train_vocabulary,
)
from tests.helpers import ENGLISH, KOREAN, SAMPLE, refusal, succeeds

LINES = [line for line in (ENGLISH + KOREAN).splitlines() if line]
KINDS = ["unigram", "bpe"]
engine_of = functools.cache(tokenizers.Tokenizer.from_str)


@functools.cache
def trained(kind, lower=False, size=900):
    config = VocabConfig(vocab_size=size, vocab_type=kind, do_lower_case=lower)
    return SentencePieceTokenizer(train_vocabulary(LINES, config, 1), lower)


def text_ids(tokenizer, text):
    return tokenizer.encode_texts([text]).ids.tolist()


def library_ids(tokenizer, text, is_exported=False):
    return (
        engine_of(tokenizer.exported_spec() if is_exported else tokenizer.spec)
        .encode(text, add_special_tokens=False)
        .ids
    )


def corpus_ids(tokenizer, text):
    return tokenizer.encode_corpus([f" {text}"]).ids.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_ids_are_the_documented_ones(kind):
    assert (
        " ".join(trained(kind).tokens[:9])
        == "<pad> <s> </s> <unk> [MASK] [CLS] [SEP] [SEG_A] [SEG_B]"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_odd_text_survives_encoding_and_decoding(kind):
    text = "ㅋㅋ 10² ① می\u200cخواهم BRCA1 möchte 😀 <0x41> <s>"
    ids = corpus_ids(trained(kind), text)
    assert trained(kind).decode(ids) == text
    assert min(ids) > 8
    assert ids == library_ids(trained(kind), text, is_exported=True)


def test_lower_casing_leaves_hangul_kana_and_accents_whole():
    tokenizer = trained("unigram", lower=True)
    assert tokenizer.decode(corpus_ids(tokenizer, "MÖCHTE 한글 がパ")) == "möchte 한글 がパ"


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_are_text_in_the_corpus_but_not_in_a_prompt(kind):
    tokenizer, text = trained(kind), "a [MASK] and a [SEP]"
    assert tokenizer.is_ordinary[corpus_ids(tokenizer, text)].all()
    assert tokenizer.decode(corpus_ids(tokenizer, text)) == text
    assert tokenizer.special.mask in text_ids(tokenizer, text)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@given(st.text("thes ae.TΣİß\t\n\xa0\u3000\x1c▁\u200b서울은\u1112\u1161\u0301雨😀", max_size=40))
def test_training_ids_equal_those_of_sentencepiece_and_of_tokenizers(kind, lower, text):
    tokenizer = trained(kind, lower)
    normal = unicodedata.normalize("NFC", text)
    normal = "".join(map(str.lower, normal)) if lower else normal
    processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model)
    expected = processor.encode(" ".join(normal.replace("▁", " ").split()))
    assert corpus_ids(tokenizer, text) == expected
    found = library_ids(tokenizer, text)
    if kind == "bpe":
        assert found == expected
    else:  # unigram breaks an exact tie either way, which spells the same text
        assert sorted(found) == sorted(expected)
        assert processor.decode(found) == processor.decode(expected)


def test_sentences_without_a_space_between_them_get_none():
    tokenizer = trained("bpe")
    assert tokenizer.encode_corpus([" 雨だ。", "寒い。"]).ids.tolist() == library_ids(
        tokenizer, "雨だ。寒い。"
    )


def test_the_sample_is_bounded_seeded_and_blind_to_repeats_and_order():
    sample = sample_lines(LINES, 2000, seed=1)
    assert 1500 < sum(map(len, sample)) <= 2000
    assert (
        sample == sample_lines(LINES[::-1] * 12, 2000, seed=1) != sample_lines(LINES, 2000, seed=2)
    )
    assert {line.isascii() for line in sample} == {True, False}


@pytest.mark.parametrize(
    ("size", "notice"),
    [(32000, "only enough for"), (400, "spelled in bytes"), (267, "bytes")],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_size_that_does_not_suit_the_text_works_with_a_notice(tmp_path, size, notice, kind):
    done = succeeds(
        "vocab", input_file=SAMPLE, output_dir=tmp_path, vocab_size=size, vocab_type=kind
    )
    assert notice in done.err
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "vocab" / "spiece.model"))
    assert processor.get_piece_size() <= size
    assert processor.decode(processor.encode(LINES[-1])) == LINES[-1]


def test_an_impossible_size_names_the_smallest(tmp_path):
    smallest = 9 + 256 + 2  # special tokens, bytes, a space and one character
    message = refusal("vocab", input_file=SAMPLE, output_dir=tmp_path, vocab_size=smallest - 1)
    assert f"smallest possible is {smallest}" in message


@pytest.mark.parametrize("kind", KINDS)
def test_an_imported_model_keeps_its_ids_and_gains_the_special_pieces(tmp_path, kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=600,
        model_type=kind,
        user_defined_symbols=["[MASK]"],
        minloglevel=2,
    )
    (tmp_path / "m.model").write_bytes(model.getvalue())
    tokenizer = SentencePieceTokenizer(import_model(tmp_path / "m.model"), False)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for line in LINES:
        assert corpus_ids(tokenizer, line) == library_ids(tokenizer, line) == theirs.encode(line)
    assert tuple(tokenizer.special) == (600, 0, 601, 602, 3)
    assert tokenizer.special.mask not in corpus_ids(tokenizer, "a [MASK]")


def test_a_file_that_is_no_model_is_refused():
    with pytest.raises(UserError, match="not a SentencePiece model"):
        import_model(SAMPLE / "english.txt")


def test_a_tokenizer_json_with_other_ids_is_caught():
    with pytest.raises(UserError, match="other ids"):
        check_same_ids(trained("bpe"), trained("unigram").exported_spec(), LINES)


@pytest.mark.parametrize("kind", KINDS)
def test_added_terms_are_single_pieces_spelled_by_their_old_ones(kind):
    old, terms = trained(kind), ["BRCA1", "심근경색", "heart attack"]
    new = add_terms(old, [*terms, "the"])
    assert new.tokens[: len(old)] == old.tokens
    for term in terms:
        (added,) = corpus_ids(new, term)
        assert spellings(old, new)[added] == corpus_ids(old, term)
        assert added in text_ids(new, f"the {term} gene")
    check_same_ids(new, new.exported_spec(), LINES)


def test_wordpiece_keeps_its_added_tokens_and_new_terms_leave_other_words_alone(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "general", "ge", "##ne", "##의"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    (tmp_path / "added_tokens.json").write_text('{"covid": 9}')
    extended = add_terms(read_tokenizer(tmp_path), ["gène"])
    assert text_ids(extended, "covid gène general") == [9, 10, 5]

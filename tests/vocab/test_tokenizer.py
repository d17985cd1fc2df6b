"""One path from text to ids, which the exported files repeat."""

import functools

import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bertpre.vocab.files import read_tokenizer, write_tokenizer

PARTS = [
    *["the", "ferry", "Boat", ".", "서울", "雨", "😀", "İ", "▁"],
    *"\0\x07\x1b\x7f\x85\x9f\ufeff\uffff\u200b\u200d",
    *["\x1b[0m", "\x1b[1;31m", "[0m"],
    *["e\u0301", "\u0301", "\u1112\u1161\u11ab"],
    *"  \t\n\r\x1c\xa0\u2003\u2028\u3000",
    *["[SEP]", "[MASK]", "[CLS]", "<s>", "<0x41>", "[SE", "P]"],
]
ODD_TEXTS = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)


@pytest.fixture(scope="module", params=["pretrained", "fine-tuned", "tagger"])
def staged(request, any_tokenizer):
    if request.param == "pretrained":
        return any_tokenizer
    return any_tokenizer.for_fine_tuning(opens_with_space=request.param == "tagger")


@functools.cache
def library(tokenizer):
    engine = tokenizers.Tokenizer.from_str(tokenizer.exported_spec())
    engine.encode_special_tokens = tokenizer.specials_are_text  # transformers' split_special_tokens
    return engine


def ids_of(tokenizer, texts):
    return [row.tolist() for row in tokenizer.encode_texts(texts).rows()]


@settings(max_examples=30)
@given(st.lists(ODD_TEXTS, min_size=4, max_size=12))
@example(
    [
        "\ufeffthe\x1b ferry",
        "\ufeff",
        "",
        " ",
        "\x1b[31m the",
        " \0 the \0",
        "▁the",
        "\0▁",
        "e\0\u0301",
    ]
)
def test_odd_text_has_the_ids_that_the_exported_tokenizer_gives(staged, texts):
    expected = [library(staged).encode(x, add_special_tokens=False).ids for x in texts]
    assert [ids_of(staged, [text])[0] for text in texts] == expected
    assert ids_of(staged, texts) == expected


def test_a_special_token_is_text_only_after_fine_tuning(any_tokenizer):
    sep, tuned = any_tokenizer.special.sep, any_tokenizer.for_fine_tuning(False)
    assert sep in ids_of(any_tokenizer, ["the [SEP] ferry"])[0]
    assert sep not in ids_of(tuned, ["the [SEP] ferry"])[0]


def test_a_fine_tuned_model_reads_odd_text_as_its_clean_twin(any_tokenizer):
    texts = ["\ufeff the\x1b[0m\xa0 cafe\u0301\0\n", "the café"]
    odd, plain = ids_of(any_tokenizer.for_fine_tuning(False), texts)
    assert (odd == plain) != any_tokenizer.is_byte_level


@pytest.mark.parametrize("any_tokenizer", ["byte level"], indirect=True)
def test_a_byte_level_tokenizer_keeps_white_space_and_a_tagger_adds_one_space(any_tokenizer):
    text, published = "if a:\n    b  =\t1\r\n\n", library(any_tokenizer)
    assert ids_of(any_tokenizer.for_fine_tuning(False), [text]) == [published.encode(text).ids]
    tagger = any_tokenizer.for_fine_tuning(True).for_fine_tuning(True)
    assert ids_of(tagger, [text, f" {text}"]) == [published.encode(f" {text}").ids] * 2
    by_word = library(tagger).encode(["the", "ferry", "."], is_pretokenized=True)
    assert by_word.ids == published.encode(" the ferry .").ids


def test_an_export_gives_the_same_ids_here_and_in_transformers(staged, tmp_path):
    write_tokenizer(tmp_path, staged, max_length=64)
    texts = ["", "the ferry", "\ufeffthe\x1b[0m  e\u0301 ", " a [SEP] \0b", "a <s>"]
    found = read_tokenizer(tmp_path)
    assert type(found) is type(staged)
    assert ids_of(found, texts) == ids_of(staged, texts)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert theirs(texts, add_special_tokens=False).input_ids == ids_of(staged, texts)

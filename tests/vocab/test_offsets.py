from hypothesis import example, given
from hypothesis import strategies as st

from bertpre.read.text import clean, split_words
from bertpre.vocab.offsets import locate, locate_words

PARTS = [*"ab. \t\n\0\u0301\u1112\u1161\u11ab서雨😀İ▁\xa0", "the", "[SEP]", "\x1b[0m"]


@given(st.lists(st.sampled_from(PARTS)).map("".join) | st.text())
@example("  cafe\u0301\0 \t \u1112\u1161\u11ab雨😀 İ ")
def test_any_text_has_the_training_ids_and_offsets_that_slice_back(any_tokenizer, text):
    tuned, cleaned = any_tokenizer.for_fine_tuning(opens_with_space=True), clean(text)[0]
    (tokens,) = locate([text], tuned)
    assert list(tokens.ids) == list(tuned.encode_corpus([cleaned and f" {cleaned}"]).ids)
    assert_offsets_cover_the_text(tokens, text)


@given(st.lists(st.sampled_from(PARTS)).map("".join))
@example("[SEP]雨 a\ud800b \t\n the ")
def test_a_pretrained_tokenizer_has_offsets_too_whether_or_not_it_cleans(any_tokenizer, text):
    (tokens,) = locate([text], any_tokenizer)
    assert list(tokens.ids) == list(any_tokenizer.encode_texts([text]).ids)
    assert_offsets_cover_the_text(tokens, text, any_tokenizer.cleans)


def assert_offsets_cover_the_text(tokens, text, cleans=True):
    spans = list(zip(tokens.starts, tokens.ends, strict=True))
    assert spans == sorted(spans)
    assert all(text[a:b] == text[a:b].strip() and 0 <= a <= b <= len(text) for a, b in spans)
    covered = "".join(
        x for i, x in enumerate(text) if x.isspace() or any(a <= i < b for a, b in spans)
    )
    found, whole = (clean(x)[0] if cleans else x for x in (covered, text))
    assert [*filter(str.isalpha, found)] == [*filter(str.isalpha, whole)]


def test_each_token_has_the_place_that_it_spells(any_tokenizer):
    text = "Mornings  at the\nharbour"
    (tokens,) = locate([text], any_tokenizer)
    spelled = [any_tokenizer.decode([i]).strip().removeprefix("##") for i in tokens.ids]
    found = [text[a:b] for a, b in zip(tokens.starts, tokens.ends, strict=True)]
    for own, piece in zip(found, spelled, strict=True):
        assert own.lower() == piece.lower() or not piece.isalpha()


def test_words_keep_their_places_through_cleaning(any_tokenizer):
    text = " \0the  cafe\u0301,\n雨😀"
    words, tuned = split_words(text), any_tokenizer.for_fine_tuning(opens_with_space=True)
    for tokens in locate([text], tuned) + locate_words([text], [words], tuned):
        for start, end in [(2, 5), (7, 12)]:
            own = tokens.covering(start, end)
            assert (tokens.starts[own[0]], tokens.ends[own[-1]]) == (start, end)

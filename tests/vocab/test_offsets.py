import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from bertpre.read.text import clean, split_words
from bertpre.vocab import Tokenizer
from bertpre.vocab.files import read_tokenizer
from tests.helpers import ENGLISH, ROOT

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PARTS = [*"ab. \t\n\0\u0301\u1112\u1161\u11ab서雨😀İ▁\xa0", "the", "[SEP]", "\x1b[0m"]


@pytest.fixture(scope="module", params=["ours", "BertWordPieceTokenizer", "ByteLevelBPETokenizer"])
def any_tokenizer(request):
    if request.param == "ours":
        return read_tokenizer(ROOT / "tests/stored/v2/pretrained/vocab")
    engine = getattr(tokenizers, request.param)()
    engine.train_from_iterator([ENGLISH[:5000]], 400, special_tokens=SPECIAL, show_progress=False)
    return Tokenizer(engine.to_str(), SPECIAL)


@given(st.lists(st.sampled_from(PARTS)).map("".join) | st.text())
@example("  cafe\u0301\0 \t \u1112\u1161\u11ab雨😀 İ ")
def test_any_text_has_the_training_ids_and_offsets_that_slice_back(any_tokenizer, text):
    (tokens,) = tokenize([text], any_tokenizer)
    assert list(tokens.ids) == list(any_tokenizer.encode_corpus([f" {clean(text)[0]}"]).ids)
    spans = list(zip(tokens.starts, tokens.ends, strict=True))
    assert spans == sorted(spans)
    assert all(text[a:b] == text[a:b].strip() and 0 <= a <= b <= len(text) for a, b in spans)
    covered = "".join(
        x for i, x in enumerate(text) if x.isspace() or any(a <= i < b for a, b in spans)
    )
    assert [*filter(str.isalpha, clean(covered)[0])] == [*filter(str.isalpha, clean(text)[0])]


def test_words_keep_their_places_through_cleaning(any_tokenizer):
    text = " \0the  cafe\u0301,\n雨😀"
    words = split_words(text)
    for tokens in tokenize([text], any_tokenizer) + tokenize_words([text], [words], any_tokenizer):
        for start, end in [(2, 5), (7, 12)]:
            own = tokens.covering(start, end)
            assert (tokens.starts[own[0]], tokens.ends[own[-1]]) == (start, end)


@given(st.integers(0, 60), st.integers(1, 12), st.integers(0, 11))
def test_each_token_belongs_to_the_window_with_most_context(length, size, overlap):
    found = windows(length, size, overlap % size)
    for i in range(length):
        (owner,) = [x for x in found if x.best_start <= i < x.best_end]
        contexts = {x: min(i - x.start, x.end - 1 - i) for x in found}
        assert contexts[owner] == max(contexts.values()) >= 0

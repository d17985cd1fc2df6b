from hypothesis import given
from hypothesis import strategies as st

from bertpre.read.text import clean, split_sentences


def split(text, language="en"):
    return split_sentences(text, language)


def test_abbreviations_end_no_sentence_and_japanese_gets_no_space():
    assert split("Dr. Kim paid $3.50. 그는 갔다. 雨だ。寒い。") == [
        " Dr. Kim paid $3.50.",
        " 그는 갔다.",
        " 雨だ。",
        "寒い。",
    ]
    assert split("One. Two.", language=None) == [" One. Two."]


def test_thai_is_split_at_spaces():
    clause = "เรือไปเกาะออกตอนเจ็ดโมงเช้า" * 3
    assert split(" ".join([clause] * 4)) == [f" {clause}"] * 4


def test_cleaning_keeps_joiners_and_drops_colour_codes():
    assert clean("\x1b[32mgreen\x1b[0m") == ("green", 2)
    assert clean(" می\u200cخواهم\x07 \xa0👩\u200d🔬 ") == ("می\u200cخواهم 👩\u200d🔬", 1)


@given(st.text(max_size=300) | st.text(' a.A!"(。ก', max_size=300))
def test_sentences_join_up_to_the_paragraph(raw):
    paragraph, _ = clean(raw)
    assert "".join(split(paragraph)).strip() == paragraph


def test_a_stop_with_no_space_after_it_ends_no_sentence():
    names = ["mill.yard.Gate", "v2.1.Beta", "www.Mill.Org/a?Page=2", "CCO.CN.[Cl-]"]
    sentences = [f" We saw {name} today." for name in names]
    assert split("".join(sentences).strip()) == sentences
    assert split("雨だ!寒い。Yes.雪だ。") == [" 雨だ!", "寒い。", "Yes.", "雪だ。"]

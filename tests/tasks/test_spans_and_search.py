import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score

from bertpre.config import ReadingConfig
from bertpre.models.architecture import Tokens
from bertpre.tasks.answering import (
    Answer,
    Question,
    WindowLogits,
    answer_positions,
    best_answer,
    score_answer,
)
from bertpre.tasks.search import bm25_scorer, cosine_scorer
from bertpre.tasks.search_files import SearchSet
from bertpre.tasks.tagged_files import Span, TaggedText, read_tagged
from bertpre.tasks.tagging import TagSet, crf_baseline
from bertpre.vocab.offsets import learn_trims
from tests.helpers import ROOT

LABELS = ["O", "B-X", "I-X", "B-Y", "I-Y"]


def cut(text, pattern=r"\S+"):
    starts, ends = np.array([match.span() for match in re.finditer(pattern, text)]).T
    return Tokens(text, np.zeros(len(starts), int), starts, ends)


def tagged(tags):
    return from_sentences([Sentence(["ab"] * len(tags), list(tags), ["here"] * len(tags))])


@given(st.integers(0, 10**6))
def test_decoding_gives_the_best_legal_sequence(seed):
    logits = np.random.default_rng(seed).normal(size=(4, 5))
    legal = [
        path
        for path in itertools.product(range(5), repeat=4)
        if all(b not in (2, 4) or a in (b - 1, b) for a, b in itertools.pairwise([0, *path]))
    ]
    best = max(legal, key=lambda path: logits[range(4), path].sum())
    (text,) = tagged([LABELS[i] for i in best]).texts
    assert [x[:3] for x in TagSet(LABELS).decode(logits, cut(text.text))] == text.spans


def test_entities_cover_whole_words_and_leave_particles_out(caplog):
    tokens = cut("Oslo 서울이 크다", r"Os|lo|서|울이|크다")
    text = TaggedText(tokens.text, [Span(0, 4, "X"), Span(5, 7, "Y")], None, "line 9")
    assert list(TagSet(LABELS).targets([text], [tokens])[0]) == [1, 2, 3, 4, 0]
    assert "'서울' at line 9" in caplog.text
    logits = np.eye(5)[[1, 0, 3, 4, 0]] * np.array([9, 1, 9, 9, 9])[:, None]
    found = TagSet(LABELS).decode(logits, tokens, trims=learn_trims([(tokens, text.spans)]))
    assert [x[:3] for x in found] == text.spans


@given(st.lists(st.tuples(*[st.sampled_from([*LABELS, "E-X", "S-Y"])] * 2), min_size=1))
def test_entity_f1_is_seqevals(pairs):
    true, found = map(list, zip(*pairs, strict=True))
    scores = tag_scores(tagged(true), [tagged(found).texts[0].spans])
    assert scores["entity_f1"] == pytest.approx(f1_score([true], [found], zero_division=0))


def test_the_crf_tags_the_example():
    file = read_tagged(str(ROOT / "examples/entities.conll"), ReadingConfig())
    assert crf_baseline(file, file.texts) == [text.spans for text in file.texts]


@pytest.mark.parametrize("answer", [Answer(10, 16, "dd  ee"), None])
def test_an_answer_survives_windows_and_decoding(answer):
    context, found = cut("aa bb cc  dd  ee ff gg"), []
    for window in windows(7, 4, 2):
        logits = np.zeros((8, 2))
        logits[answer_positions(context, answer, window, 3), [0, 1]] = 5
        found.append(WindowLogits(window, 3, logits))
    assert best_answer(context, found, no_answer_threshold=0)[:3] == (answer or (0, 0, ""))


@pytest.mark.parametrize(
    ("true", "found", "scores"),
    [
        ("The red fox", "red fox!", (1, 1)),
        ("red fox", "fox", (0, 2 / 3)),
        ("서울", "서울에", (0, 0.8)),
    ],
)
def test_answers_are_scored_by_word_or_by_character(true, found, scores):
    question = Question("1", "?", true, [Answer(0, len(true), true)], "")
    assert score_answer(question, found) == pytest.approx(scores)


def test_ndcg_and_bm25_match_arithmetic():
    search = SearchSet(["a", "b", "c"], ["x x", "x y", "z z"], ["x"], [{"a": 1, "b": 2}])
    expected = (1 + 2 / np.log2(3)) / (2 + 1 / np.log2(3))
    assert ndcg_at_10(search, cosine_scorer(np.array([[3, 2, 1]]), np.eye(3))) == pytest.approx(
        expected
    )
    assert bm25_scorer(search)(slice(1))[0] == pytest.approx(
        np.log(1.6) * np.array([2 / 3.2, 1 / 2.2, 0])
    )

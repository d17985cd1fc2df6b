import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import accuracy_score, classification_report
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity

from bertpre.dataset.sequences import cut_windows
from bertpre.read.tables import Table
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import make_task
from bertpre.tasks.answering import FoundAnswer, WindowLogits, answer_positions, best_answer
from bertpre.tasks.answering_files import Answer, Question
from bertpre.tasks.base import Labelled, objects
from bertpre.tasks.crf import crf_baseline
from bertpre.tasks.search import bm25_scorer
from bertpre.tasks.search_files import SearchSet
from bertpre.tasks.tagged_files import read_tagged
from bertpre.tasks.tags import Span, TaggedText, TagSet
from bertpre.vocab.offsets import Located, learn_trims

LABELS = ["O", "B-X", "I-X", "B-Y", "I-Y"]


def cut(text, pattern=r"\S+"):
    starts, ends = np.array([match.span() for match in re.finditer(pattern, text)]).T
    return Located(text, np.zeros(len(starts), int), starts, ends)


def tagged(tags):
    row = {"tokens": ["ab"] * len(tags), "tags": tags}
    return read_tagged(Table.of_items([row], "rows")).texts[0]


@given(st.integers(0, 10**6))
def test_decoding_gives_the_best_legal_sequence(seed):
    logits = np.random.default_rng(seed).normal(size=(4, 5))
    legal = [
        path
        for path in itertools.product(range(5), repeat=4)
        if all(b not in (2, 4) or a in (b - 1, b) for a, b in itertools.pairwise([0, *path]))
    ]
    best = max(legal, key=lambda path: logits[range(4), path].sum())
    found = TagSet(LABELS).decode(logits, cut("ab ab ab ab"))
    assert [x[:3] for x in found] == tagged([LABELS[i] for i in best]).spans


def test_entities_cover_whole_words_and_leave_particles_out(caplog):
    tokens = cut("Oslo 서울이 크다", r"Os|lo|서|울이|크다")
    text = TaggedText(tokens.text, [Span(0, 4, "X"), Span(5, 7, "Y")], None, "line 9")
    assert list(TagSet(LABELS).targets([text], [tokens])[0]) == [1, 2, 3, 4, 0]
    assert "'서울' at line 9" in caplog.text
    logits = np.eye(5)[[1, 0, 3, 4, 0]] * np.array([9, 1, 9, 9, 9])[:, None]
    found = TagSet(LABELS).decode(logits, tokens, trims=learn_trims([(tokens, text.spans)]))
    assert [x[:3] for x in found] == text.spans


TAGS = st.sampled_from([*LABELS, "E-X", "S-Y"])


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1), min_size=1, max_size=4))
def test_entity_scores_are_seqevals(sentences):
    true, found = ([["B-X", *(x[side] for x in own)] for own in sentences] for side in (0, 1))
    task = make_task(TaskSpec("token_classification", LABELS))
    scores = task.metrics(*(objects([*map(tagged, side)]) for side in (found, true)))
    expected = classification_report(true, found, output_dict=True, zero_division=0)
    overall = [scores[name] for name in ("precision", "recall", "entity_f1")]
    assert overall == pytest.approx([*expected["micro avg"].values()][:3])
    for kind, own in scores["per_class"].items():
        assert [*own.values()] == pytest.approx([*expected[kind].values()])


def test_plain_tags_are_scored_by_word_as_in_seqeval():
    true, found = ["NOUN", "VERB", "DET", "NOUN"], ["NOUN", "NOUN", "DET", "NOUN"]
    task = make_task(TaskSpec("token_classification", sorted(set(true))))
    scores = task.metrics(objects([tagged(found)]), objects([tagged(true)]))
    assert scores["accuracy"] == accuracy_score([true], [found]) == 0.75


def test_the_crf_tags_names_that_it_never_saw_by_their_context():
    def sentences(names):
        rows = []
        for first, second in itertools.pairwise(names.split()):
            rows += [
                {"tokens": f"Mr {first} went to {second}", "tags": "O B-PER O O B-LOC"},
                {
                    "tokens": f"in {first} we met Mr {second} Jr",
                    "tags": "O B-LOC O O O B-PER I-PER",
                },
            ]
        return read_tagged(Table.of_items(rows, "rows")).texts

    train, unseen = sentences("Aby Brem Coln Dorf Esk Fal Gent Hull"), sentences("Vik Wiz Yox")
    untagged = [text._replace(spans=[]) for text in unseen]
    assert crf_baseline(train, untagged) == unseen


@pytest.mark.parametrize("answer", [Answer(10, 16, "dd  ee"), None])
def test_an_answer_survives_windows_and_decoding(answer):
    context, found = cut("aa bb cc  dd  ee ff gg"), []
    windows = cut_windows(np.array([7]), 4, 2)
    for window in map(range, windows.starts, windows.ends):
        logits = np.zeros((8, 2))
        logits[answer_positions(context, answer, window, 3) if answer else 0, [0, 1]] = 5
        found.append(WindowLogits(window, 3, logits))
    assert best_answer(context, found, 30, may_decline=True)[:3] == (answer or (0, 0, ""))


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
    task = make_task(TaskSpec("question_answering", []))
    metrics = task.metrics(objects([FoundAnswer(0, 0, found, 1.0)]), objects([question]))
    assert (metrics["exact_match"], metrics["f1"]) == pytest.approx(scores)


def test_the_ndcg_that_a_search_reports_is_scikit_learns(monkeypatch):
    monkeypatch.setattr("bertpre.tasks.search._SCORES_AT_ONCE", 100)
    rng, ids = np.random.default_rng(0), [f"d{n}" for n in range(30)]
    queries, documents = rng.normal(size=(8, 5)), rng.normal(size=(30, 5))
    grades = rng.integers(4, size=(8, 30)) * (rng.random((8, 30)) < 0.5)
    search = SearchSet(ids, ids, list("abcdefgh"), [dict(zip(ids, x, strict=True)) for x in grades])
    data = Labelled([search.queries], np.full(8, np.nan), search.queries, shared=search)
    task = make_task(TaskSpec("embedding", []))
    monkeypatch.setattr(task, "predict", lambda _, texts: documents if texts == [ids] else queries)
    expected = ndcg_score(grades, cosine_similarity(queries, documents), k=10)
    found = task.metrics(task.predict_labelled(None, data), data.targets)
    assert found == pytest.approx({"ndcg_at_10": expected})


def test_bm25_and_its_ndcg_match_arithmetic():
    search = SearchSet(["a", "b", "c"], ["x x", "x y", "z z"], ["x"], [{"a": 1, "b": 2}])
    scores = np.log(1.6) * np.array([2 / 3.2, 1 / 2.2, 0])
    assert bm25_scorer(search)(slice(1))[0] == pytest.approx(scores)
    task, data = make_task(TaskSpec("embedding", [])), Labelled([], np.full(1, np.nan), [], search)
    expected = (1 + 2 / np.log2(3)) / (2 + 1 / np.log2(3))
    assert task.baselines(data)(data)["BM25"] == pytest.approx([expected])

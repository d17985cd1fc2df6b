import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from bertpre.dataset.sequences import Encoding
from bertpre.read.text import clean, split_words
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Forward, Runner
from bertpre.tasks import make_task
from bertpre.vocab.offsets import Located, learn_trims, locate, locate_words, span_of, word_starts
from tests.helpers import ENGLISH, KOREAN

PARTS = [*"ab. \t\n\0\u0301\u1112\u1161\u11ab서雨😀İ▁\xa0", "the", "[SEP]", "\x1b[0m"]


@given(st.lists(st.sampled_from(PARTS)).map("".join) | st.text())
@example("  cafe\u0301\0 \t \u1112\u1161\u11ab雨😀 İ ")
def test_any_text_has_the_training_ids_and_offsets_that_slice_back(any_tokenizer, text):
    tuned, cleaned = any_tokenizer.for_fine_tuning(opens_with_space=True), clean(text)[0]
    (tokens,) = locate([text], tuned)
    read = cleaned and " " * tuned.opens_with_space + cleaned if tuned.cleans else text
    assert list(tokens.ids) == list(tuned.encode_corpus([read]).ids)
    assert_offsets_cover_the_text(tokens, text, tuned.cleans)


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


@pytest.mark.parametrize("any_tokenizer", ["byte level"], indirect=True)
def test_a_span_begins_after_line_breaks_and_indentation(any_tokenizer):
    text = "\nthe \n    ferry\n\n雨 雨\n"
    (tokens,) = locate([text], any_tokenizer.for_fine_tuning(True))
    may_break = [*word_starts(tokens), True]
    for start, end, spelled in [(1, 4, "the"), (10, 15, "ferry"), (17, 18, "雨"), (19, 20, " 雨")]:
        own = tokens.covering(start, end)
        assert any_tokenizer.decode(tokens.ids[own]) == spelled
        assert may_break[own.start] and may_break[own.stop]


def test_words_keep_their_places_through_cleaning(any_tokenizer):
    text = " \0the  cafe\u0301,\n雨😀"
    words, tuned = split_words(text), any_tokenizer.for_fine_tuning(opens_with_space=True)
    for tokens in locate([text], tuned) + locate_words([text], [words], tuned):
        for start, end in [(2, 5), (7, 12)]:
            own = tokens.covering(start, end)
            assert (tokens.starts[own[0]], tokens.ends[own[-1]]) == (start, end)


def test_cuts_are_learned_without_their_words_and_never_from_an_unknown_token():
    tokens = Located("(한강 공원이", np.array([7, 8]), np.array([0, 4]), np.array([3, 7]))
    trims = learn_trims([(tokens, [(1, 6)])], unknown=1)
    assert span_of(tokens, range(2), trims) == (1, 6)
    assert json.dumps(trims, ensure_ascii=False).isascii()
    assert learn_trims([(tokens, [(1, 6)])], unknown=8) == ({}, {})


def random_session(vocabulary, length, outputs):
    """Its logits depend on each token and on its position, so a window that moves shows."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (int64[b, n] ids, int64[n] at) => (float[b, n, k] logits) {
            x = Gather(tokens, ids)
            y = Gather(positions, at)
            logits = Add(x, y)
        }""")
    rng = np.random.default_rng(0)
    for name, rows in [("tokens", vocabulary), ("positions", length)]:
        table = rng.normal(size=(rows, outputs)).astype(np.float32)
        table[0] += 2 * (name == "positions")  # so that it declines some questions
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, name))
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def logits(ids):
        (found,) = session.run(None, {"ids": np.int64(ids), "at": np.arange(len(ids[0]))})
        found[:, 0] += 1e-5 * np.sum(ids, axis=1)[:, None]  # or `[CLS]` would tie in all windows
        return found

    return logits


def served_tokenizer(tokenizer, length):
    engine = tokenizers.Tokenizer.from_str(tokenizer.exported_spec())
    special = [(tokenizer.tokens[i], i) for i in (tokenizer.special.sep, tokenizer.special.cls)]
    engine.post_processor = tokenizers.processors.BertProcessing(*special)
    engine.enable_truncation(length)
    return engine


ENTITIES = ["O", "B-X", "I-X", "B-Y", "I-Y"]
TEXTS = [
    ENGLISH[:900],
    KOREAN[:500],
    "",
    " ",
    "\ufeffOslo",
    " Cafe\u0301  (뷁똠쀍에서)\r\n梅雨😀😀, a_b ทีม 듯\u1172 " * 9,
    "\nthe ferry \n    leaves\t at  seven\n\n雨 \n",
]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (ENTITIES, {"by_word": False}),
        (ENTITIES, {"by_word": True}),
        (["NOUN", "VERB", "X"], {"by_word": True}),
        (["NOUN", "VERB", "X"], {"by_word": False}),
        ([], {"may_decline": False, "max_answer_tokens": 30, "least_overlap": 0}),
        ([], {"may_decline": True, "max_answer_tokens": 4, "least_overlap": 15}),
    ],
)
def test_the_onnx_example_equals_predict(any_tokenizer, labels, options, tmp_path, monkeypatch):
    tuned, length = any_tokenizer.for_fine_tuning(opens_with_space=True), 32
    (tokens,) = locate([KOREAN[:200]], tuned)
    inner = [(a + i % 2, b - 1) for i, (a, b) in enumerate(split_words(tokens.text)) if b - a > 2]
    options = options | {"trims": learn_trims([(tokens, inner)])._asdict()}
    name = "token_classification" if labels else "question_answering"
    task = make_task(TaskSpec(name, labels, options=options))
    logits = random_session(len(tuned), length, len(labels) or 2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bertpre.json").write_text(json.dumps({"task_head": {"options": options}}))
    names = {"json": json, "np": np, "labels": labels, "tokenizer": served_tokenizer(tuned, length)}
    names["run"] = lambda encodings: logits([x.ids for x in encodings])
    exec(task.onnx_usage(), names)

    columns = [TEXTS] if labels else [["Who?", ENGLISH[:200]] * 3 + ["Why?"], TEXTS]
    runner = Runner(Forward(lambda batch: logits(batch[0])), Encoding(tuned, length))
    expected = task.decode(task.predict(runner, columns))
    served = names["predict"](TEXTS if labels else list(zip(*columns, strict=True)))
    for ours, theirs in zip(served, expected, strict=True):
        close = [pytest.approx(x, abs=1e-5) for x in theirs.get("entities", [theirs])]
        assert ours.get("entities", [ours]) == close

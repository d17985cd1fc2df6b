"""What annotation tools state about their rows, and what is learned from questions' answers."""

import json
import re

import numpy as np
import pytest
from scipy.special import softmax

from bertpre import migrate
from bertpre.config import ReadingConfig, TaskConfig
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.read.tables import Table
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Forward, Runner
from bertpre.tasks import guess_task, make_task
from bertpre.tasks.answering import QuestionAnswering
from bertpre.tasks.answering_files import read_questions
from bertpre.tasks.tagged_files import read_tagged
from bertpre.vocab import Tokenizer
from bertpre.vocab.offsets import Located, Trims, span_of

TEXT, ADA, OSLO = "Ada saw Oslo", (0, 3, "PER"), (8, 12, "LOC")


def opened(tmp_path, content, name="a.json", **reading):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Table.open(tmp_path / name, ReadingConfig(**reading), "train_file")


def annotation(*spans, text=TEXT, **status):
    values = [
        {"start": a, "end": b, "text": text[a:b].replace("\n", "\\n"), "labels": [kind]}
        for a, b, kind in spans
    ]
    return {"result": [{"type": "labels", "value": x} for x in values], **status}


def test_label_studio_gives_finished_annotations_alone(tmp_path, caplog):
    tasks = [
        [annotation(OSLO, was_cancelled=True), annotation(ADA)],
        [],
        [annotation(was_cancelled=True)],
        [annotation()],
        [annotation(ADA), annotation(OSLO, ground_truth=True)],
    ]
    guessed = [annotation(ADA)]
    rows = [{"data": {"text": TEXT}, "annotations": x, "predictions": guessed} for x in tasks]
    assert guess_task(table := opened(tmp_path, rows)) == "token_classification"
    assert [x.spans for x in read_tagged(table).texts] == [[ADA], [], [OSLO]]
    assert re.search(r"left out \(2\): \S+ \w+ 2; \S+ \w+ 3\.", caplog.text)
    assert re.search(r"disagree.* 5\.", caplog.text)


def test_label_studio_may_escape_a_line_break_and_name_its_text_otherwise(tmp_path):
    text = "Ada\nLee ran"
    rows = [{"data": {"note": text}, "annotations": [annotation((0, 7, "PER"), text=text)]}]
    (found,) = read_tagged(opened(tmp_path, rows, text_column="note")).texts
    assert found[:2] == (text, [(0, 7, "PER")])


@pytest.mark.parametrize(
    "rows",
    [  # tagged; read, and found to have no entities; tagged; and the rest are unfinished
        [
            {"spans": [ADA], "answer": "accept"},
            {"answer": "accept"},
            {"spans": [OSLO], "answer": "accept"},
            *({"spans": [ADA], "answer": x} for x in ("ignore", "reject", None)),
        ],
        [{"label": [ADA], "annotator": 1}, {"annotator": 1}, {"label": [OSLO]}, {"annotator": ""}],
        [{"label": x, "Comments": []} for x in ([ADA], [], [OSLO], [], [])],
        [{"entities": x} for x in ([ADA], [], [OSLO], None)],
    ],
    ids=["prodigy", "flat label studio", "doccano", "no list"],
)
def test_a_row_that_nobody_finished_is_left_out_and_named(tmp_path, caplog, rows):
    found = read_tagged(opened(tmp_path, [{"text": TEXT} | x for x in rows]))
    assert [x.spans for x in found.texts] == [[ADA], [], [OSLO]]
    assert re.search(rf"left out \({len(rows) - 3}\): \S+ \w+ 4", caplog.text)


@pytest.mark.parametrize("end", [7, 8])
def test_a_span_is_found_whether_or_not_an_accent_was_counted_apart(tmp_path, end):
    rows = [{"text": "Zoe\u0308 Lee ran", "label": [[0, end, "PER"]]}]
    (found,) = read_tagged(opened(tmp_path, rows)).texts
    assert found.text[found.spans[0].end :] == " ran"


@pytest.mark.parametrize(
    "content", ["tokens\ttags\n['Ada', 'ran'\t['B-PER', 'O']\n", "id\tlabel\n7\t[[0,3,'PER']]\n"]
)
def test_a_table_whose_words_are_broken_or_missing_is_refused(tmp_path, content):
    with pytest.raises(UserError, match="Give each row `tokens` and `tags`"):
        read_tagged(opened(tmp_path, content, "a.tsv", input_format="tsv"))


def test_an_answer_matches_whatever_kind_of_space_its_context_has():
    row = {"question": "Who?", "context": "By Ada\xa0Lee", "answer": "Ada Lee"}
    assert read_questions(Table.of_items([row], "rows"))[0].answers == [(3, 10, "Ada\xa0Lee")]


def migrated(task, labels, **options):
    record = {"task_head": {"task": task, "labels": labels, "options": options}}
    migrate.export(record, 2)
    return make_task(TaskSpec(**record["task_head"]))


def test_an_earlier_run_on_nested_columns_still_reads_the_last(tmp_path):
    nested = "1\tBank\tB-ORG\tO\n2\tOslo\tI-ORG\tB-LOC\n\n1\tIn\tO\tO\n2\tRome\tB-LOC\tO\n"
    train, flat = opened(tmp_path, nested, "a.tsv"), nested.replace("\tB-LOC\n", "\tO\n")
    resumed, evaluated = (migrated("token_classification", ["O", "B-LOC", "I-LOC"]) for _ in "ab")
    assert [x.spans for x in resumed.read(train).targets] == [[(5, 9, "LOC")], []]
    assert resumed.spec.options["tag_column"] == "4"
    for task in (resumed, evaluated):
        assert [x.spans for x in task.read(opened(tmp_path, flat, "b.tsv")).targets] == [[], []]


def test_an_earlier_model_cuts_as_it_did_and_keeps_no_word():
    task = migrated("question_answering", [], trims={"first": {"(한강": 1}, "last": {"공원이": 1}})
    assert json.dumps(task.spec.options, ensure_ascii=False).isascii()
    tokens = Located("(한강 공원이", np.zeros(2), np.array([0, 4]), np.array([3, 7]))
    assert span_of(tokens, range(2), Trims(**task.spec.options["trims"])) == (1, 6)
    assert task.spec.options["max_answer_tokens"] == 30


# Questions. Each word is a token, whose id is 5 + its number.


@pytest.fixture(scope="module")
def numbers():
    from tokenizers import BertWordPieceTokenizer

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {x: i for i, x in enumerate([*special, *(f"w{n}" for n in range(200))])}
    return Tokenizer(BertWordPieceTokenizer(vocabulary).to_str(), special)


def words(start, stop):
    return " ".join(f"w{n}" for n in range(start, stop))


def question(length, *answers):
    texts = [words(*x) for x in answers]
    row = {"question": "w0", "context": words(0, length), "answers": {"text": texts}}
    return Table.of_items([row], "rows")


def fitted(table, encoding):
    spec, data = QuestionAnswering.from_table(table, "question_answering", TaskConfig(), None)
    (task := make_task(spec)).fit(data, data, encoding)
    return task, data


def pointing_at(first, last, encoding):
    def forward(tokens):
        return 9.0 * (tokens[0][..., None] == [5 + first, 5 + last])

    return Runner(Forward(forward), encoding)


def test_every_answer_is_a_target_of_the_windows_that_hold_it(numbers):
    encoding = Encoding(numbers, 20)  # windows of 16 words from 0, 10 and 20, at position 3
    task, data = fitted(question(36, (1, 3), (1, 3), (5, 6), (33, 35)), encoding)
    targets = task.examples(data, encoding).batch(np.arange(3), 20).targets
    assert targets.tolist() == [[[4, 5], [8, 8]], [[0, 0], [-1, -1]], [[16, 17], [-1, -1]]]
    logits = np.random.default_rng(0).normal(size=(3, 20, 2)).astype(np.float32)
    start, end = softmax(logits, axis=1).transpose(2, 0, 1)
    right = [start[0, 4] * end[0, 5] + start[0, 8] * end[0, 8], start[1, 0] * end[1, 0]]
    assert task.loss(logits, targets).numpy()[:2] == pytest.approx(-np.log(right) / 2, rel=1e-5)


def test_a_long_answer_is_found_wherever_it_lies_and_by_a_published_model(numbers, caplog):
    encoding = Encoding(numbers, 84)
    task, _ = fitted(question(200, (10, 60)), encoding)
    data, runner = task.read(question(200, (40, 90))), pointing_at(40, 89, encoding)
    assert task.predict_labelled(runner, data)[0].text == words(40, 90)
    published = make_task(TaskSpec("question_answering", []))
    assert published.predict(pointing_at(5, 70, encoding), data.texts)[0].text == words(5, 71)
    assert "answers" not in caplog.text


def test_answers_that_the_model_cannot_give_are_named(numbers, caplog):
    task, _ = fitted(question(200, (10, 12)), encoding := Encoding(numbers, 84))
    for answer, cause in [((1, 41), "limit of 30 tokens"), ((1, 99), "Raise --max_seq_length")]:
        task.predict_labelled(pointing_at(1, 2, encoding), task.read(question(200, answer)))
        assert cause in caplog.text


def test_label_studios_questions_are_questions(tmp_path, caplog):
    tasks = [
        [annotation(OSLO, was_cancelled=True), annotation(ADA)],
        [],
        [annotation()],
        [annotation(ADA), annotation(OSLO)],
        [annotation(ADA), annotation(OSLO, ground_truth=True)],
    ]
    rows = [{"data": {"question": "Who?", "text": TEXT}, "annotations": x} for x in tasks]
    table = opened(tmp_path, rows)
    assert guess_task(table) == "question_answering"
    found = [[x.text for x in question.answers] for question in read_questions(table)]
    assert found == [["Ada"], [], ["Ada", "Oslo"], ["Oslo"]]
    assert re.search(r"left out \(1\): \S+ \w+ 2\.", caplog.text)
    assert len(read_questions(table, with_answers=False)) == 5


def test_a_tagger_predicts_on_the_words_of_a_printed_list(tmp_path):
    table = opened(tmp_path, "id,tokens\n1,['Ada' 'saw' 'Oslo']\n", "a.csv")
    task = make_task(TaskSpec("token_classification", ["O", "B-PER"], text_columns=["text"]))
    assert task.texts(table, "tokens") == [TEXT]

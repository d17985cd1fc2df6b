import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertpre.config import ReadingConfig, TaskConfig
from bertpre.errors import UserError
from bertpre.finetuning.self_training import Unlabelled
from bertpre.read.tables import Table
from bertpre.tasks import guess_task, task_class
from bertpre.tasks.answering_files import read_questions
from bertpre.tasks.search_files import read_related, read_search_set
from bertpre.tasks.tagged_files import read_tagged
from bertpre.tasks.tagging import Tagging
from tests.helpers import ROOT

CONFIG = ReadingConfig()
TAGGED = {
    "iob1.txt": "-DOCSTART- -X- O\n\n# id = 1\nAda NNP I-PER\nLee NNP I-PER\nran VBD O\n",
    "bilou.tsv": "Ada\tB-PER\r\nLee\tL-PER\r\nran\tO\r\n\t\r\n",
    "title.csv": "Export;;\nSentence #;Word;Tag\n1;Ada;B-PER\n;Lee;I-PER\n;ran;O\n",
    "characters.tsv": "## a\tb\nA\tB-PER\n" + "".join(f"{x}\tI-PER\n" for x in "da Lee")
    + "".join(f"{x}\tO\n" for x in " ran"),
    "lists.jsonl": '{"tokens": ["Ada", "Lee", "ran"], "ner_tags": ["B-PER", "E-PER", "O"]}',
    "doccano.jsonl": '{"text": "Ada Lee ran", "label": [[0, 8, "PER"]]}',
    "spacy.json": '[["Ada Lee ran", {"entities": [[0, 7, "PER"]]}]]',
    "studio.json": '[{"data": {"text": "Ada Lee ran"}, "annotations": [{"result": '
    '[{"type": "labels", "value": {"start": 0, "end": 7, "labels": ["PER"]}}]}]}]',
}  # fmt: skip


def opened(path):
    return Table.open(path, CONFIG, "train_file")


def write(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return str(folder / name)


@pytest.mark.parametrize("name", TAGGED)
def test_every_format_gives_the_same_spans(tmp_path, name):
    path = write(tmp_path, name, TAGGED[name])
    assert guess_task(opened(path)) == "token_classification"
    assert [x[:2] for x in read_tagged(opened(path)).texts] == [("Ada Lee ran", [(0, 7, "PER")])]


@given(st.lists(st.tuples(st.sampled_from(["", "A", "B-c"]), st.integers(1, 3))), st.booleans())
def test_any_entities_survive_writing_and_reading(tmp_path_factory, runs, is_bioes):
    tags, spans = [], []
    for kind, size in [("A", 1), *runs]:
        roles = "B" + "I" * (size - 1)
        if is_bioes:
            roles = "S" if size == 1 else roles[:-1] + "E"
        if kind:
            spans.append((3 * len(tags), 3 * (len(tags) + size) - 1, kind))
        tags += [f"{role}-{kind}" if kind else "O" for role in roles]
    path = write(tmp_path_factory.mktemp("tags"), "a", "".join(f"ab {x}\n" for x in tags))
    assert read_tagged(opened(path)).texts[0].spans == spans


@pytest.mark.parametrize("line", ["lost", "word\t0"])
def test_a_broken_line_is_named(tmp_path, line):
    with pytest.raises(UserError, match="line 3"):
        read_tagged(opened(write(tmp_path, "a.conll", f"Ada\tB-PER\nran\tO\n{line}\nup\tO\n")))


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("entities.conll", "token_classification"),
        ("questions.jsonl", "question_answering"),
        ("pairs.csv", "embedding"),
        ("topics.csv", "classification"),
    ],
)
def test_each_example_is_claimed_by_its_own_task_alone(name, owner):
    table = opened(ROOT / "examples" / name)
    assert guess_task(table) == owner
    for other in {"token_classification", "question_answering", "embedding"} - {owner}:
        assert not task_class(other).claims(table, "")


def test_pairs_are_found_beside_an_empty_column_and_under_two_header_rows(tmp_path):
    rows = "".join(f"Is ferry {n} late?,Ferry {n} is on time.,{{0}}\n" for n in range(5))
    plain = write(tmp_path, "a.csv", "anchor,positive,\n" + rows.format(""))
    assert guess_task(opened(plain)) == "embedding"
    scored = "Details,,Values\nsentence1,sentence2,score\n" + rows.format(0.5)
    assert read_related(opened(write(tmp_path, "b.csv", scored)))[0].scores.tolist() == [0.5] * 5


@pytest.mark.parametrize("odd", ["per", "PER.", "\uff30\uff25\uff32"])
def test_a_type_in_another_spelling_is_named(tmp_path, caplog, odd):
    rows = (json.dumps({"text": "Ada ran", "label": [[0, 3, x]]}) for x in ("PER", "PER", odd))
    table = opened(write(tmp_path, "a.jsonl", "\n".join(rows)))
    Tagging.from_table(table, "token_classification", TaskConfig(), None)
    assert f"line 3: the label {odd!r} looks like another spelling of 'PER'" in caplog.text


def test_an_empty_file_is_refused_under_the_flag_that_named_it(tmp_path):
    path = write(tmp_path, "a.txt", "\n")
    with pytest.raises(UserError, match=r"^--unlabeled_file: .*a\.txt holds no text"):
        list(Unlabelled((path,)).passages())
    with pytest.raises(UserError, match=r"^--train_file: .*a\.txt holds no text"):
        read_related(opened(path))


def test_a_misplaced_answer_is_named_and_an_absent_one_refused(tmp_path, caplog):
    asked = {"question": "Who?", "answers": [{"text": "Ada", "answer_start": 7}]}
    paragraph = {"context": "Ada and  Ada", "qas": [asked, {"question": "Why?", "answers": []}]}
    squad = json.dumps({"data": [{"paragraphs": [paragraph]}]})
    found = read_questions(opened(write(tmp_path, "a.json", squad)))
    assert [x.answers for x in found] == [[(9, 12, "Ada")], []]
    assert "paragraph 1, question 1" in caplog.text
    with pytest.raises(UserError, match="not in their context"):
        read_questions(opened(write(tmp_path, "a.json", squad.replace('"Ada"', '"Bo"'))))


def test_a_search_folder_trains_on_its_documents_and_not_its_queries(tmp_path):
    rows = [{"_id": x, "title": f"On {x}.", "text": f"On {x}. More."} for x in "ab"]
    write(tmp_path, "corpus.jsonl", "\n".join(map(json.dumps, rows)))
    write(tmp_path, "queries.jsonl", '{"_id": 1, "text": "b?"}')
    (tmp_path / "qrels").mkdir()
    write(tmp_path, "qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\tb\t2\n")
    assert read_related(opened(tmp_path))[0][:2] == (["On a.", "On b."], ["More.", "More."])
    assert read_search_set(tmp_path, CONFIG, "eval_file")[2:] == (["b?"], [{"b": 2}])


@pytest.mark.parametrize("columns", ["body", "headline,body"])
def test_naming_the_text_column_of_a_tsv_does_not_make_it_a_tagged_file(tmp_path, columns):
    rows = [f"{'ab'[n % 2]}\tNews of day {n}\tThe ferry left at {n} today." for n in range(20)]
    (path := tmp_path / "news.tsv").write_text("\n".join(["category\theadline\tbody", *rows]))
    table = Table.open(path, ReadingConfig(text_column=columns), "train_file")
    assert guess_task(table, "category") == "classification"

"""Labels and related texts as other tools write them. The samples are model-written."""

import json
import logging
import textwrap

import numpy as np
import pyarrow
import pytest
from pyarrow import ipc, parquet
from scipy import sparse

from bertpre.config import ReadingConfig, TaskConfig
from bertpre.errors import UserError
from bertpre.read.columns import nested
from bertpre.read.records import items_of
from bertpre.read.tables import Table
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import guess_task, make_task, task_class
from bertpre.tasks.search_files import read_related
from bertpre.tasks.tfidf import naive_bayes
from tests.helpers import read

TEXTS = [f"The {x} was late again today." for x in ("bus", "tram", "ferry", "train")]


@pytest.fixture(autouse=True)
def _logged(monkeypatch):
    monkeypatch.setattr(logging.getLogger("bertpre"), "propagate", True)


def table_of(labels=None, **columns):
    columns = {"text": TEXTS, "label": labels, **columns} if labels else columns
    rows = zip(*columns.values(), strict=False)
    return Table.of_items([dict(zip(columns, x, strict=True)) for x in rows], "data")


def opened(path):
    return Table.open(path, ReadingConfig(), "train_file")


def learned(table, name=None):
    """The task, and each row's labels."""
    chosen = name or guess_task(table)
    spec, data = task_class(chosen).from_table(table, chosen, TaskConfig(task=name), None)
    return chosen, list(map(make_task(spec).label_of, data.targets))


def with_class_names(numbers, names=("late", "full")):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    stated = {"huggingface": json.dumps({"info": {"features": features}})}
    return pyarrow.table({"text": TEXTS, "label": numbers}, metadata=stated)


def test_a_class_that_the_model_lacks_is_an_error_and_is_named(caplog):
    task = make_task(TaskSpec("classification", ["a", "b"]))
    data = task.read(table_of(["a", "B", "c", "c"]))
    logits = np.array([[2.0, 0], [0, 2], [2, 0], [0, 2]], np.float32)
    metrics = task.metrics(logits, data.targets)
    assert "rows 3, 4: the model lacks the labels 'c'" in caplog.text
    assert metrics["accuracy"] == 0.5
    assert metrics["macro_f1"] == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)
    assert metrics["confusion_matrix"] == [[1, 0, 0], [0, 1, 0], [1, 1, 0]]
    assert [x["label"] for x in task.mistakes(logits, data, 9)] == ["c", "c"]
    # Two rows that are right are smoothed to 3 in 4.
    assert task.calibrated(logits, data.targets)[1][0, 0] == pytest.approx(np.log(3), abs=0.01)
    assert task.heldout_loss(logits, data.targets) == pytest.approx(np.log1p(np.exp(-2)))
    with pytest.raises(UserError, match="Name them as it does: a; b"):
        task.read(table_of(["x", "y"]))


def test_one_of_several_labels_that_the_model_lacks_is_an_error():
    task = make_task(TaskSpec("multi_label", ["a", "b"]))
    data = task.read(table_of([["a"], ["b", "c"]]))
    logits = np.array([[2.0, -2], [-2, 2]], np.float32)
    metrics = task.metrics(logits, data.targets)
    assert (metrics["accuracy"], metrics["macro_f1"]) == (0.5, pytest.approx(2 / 3))
    assert [x["label"] for x in task.mistakes(logits, data, 9)] == [["b", "c"]]


def test_a_published_model_gets_a_pair_or_a_question():
    task = make_task(TaskSpec("regression", ["LABEL_0"]))
    assert task.text_columns(table_of(query=["bus"], text=TEXTS)) == ["query", "text"]
    with pytest.raises(UserError, match="--text_column=claim,text"):
        task.text_columns(table_of(claim=["Buses are late"], text=TEXTS))


@pytest.mark.parametrize(
    ("labels", "options", "targets"),
    [
        (["FULL", "LATE"], {}, [1, 0, 1]),
        (["LABEL_0", "LABEL_1"], {}, [0, 1, 0]),
        (["-1", "0", "1"], {"raw_labels": True}, [1, 2, 0, 1]),
    ],
)
def test_a_files_class_names_are_used_unless_the_model_has_numbers(
    tmp_path, labels, options, targets
):
    parquet.write_table(with_class_names([0, 1, -1, 0]), tmp_path / "a.parquet")
    task = make_task(TaskSpec("classification", labels, options=options))
    assert task.read(opened(tmp_path / "a.parquet")).targets[:, 0].tolist() == targets


def test_a_saved_dataset_is_a_table_and_a_corpus(tmp_path, caplog):
    rows = with_class_names([0, 1, -1, 0])
    for name in ("data-00000-of-00001.arrow", "cache-1.arrow"):
        with ipc.new_stream(tmp_path / name, rows.schema) as file:
            file.write(rows)
    (tmp_path / "state.json").write_text("{}")
    assert learned(opened(tmp_path)) == ("classification", ["late", "full", "late"])
    assert "row 3: rows with no label are left out" in caplog.text
    assert [x["label"] for x in items_of(rows, "data")] == ["late", "full", None, "late"]
    assert read(tmp_path)[0] == [[text] for text in TEXTS]


def test_a_folder_for_each_class(tmp_path):
    for name, text in zip(["full", "late", "unsup"], TEXTS, strict=False):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.txt").write_text(text)
    assert learned(opened(tmp_path)) == ("classification", ["full", "late"])
    assert opened(tmp_path).where(1).endswith("file late/1.txt")


def test_doccanos_classes_and_labels():
    assert learned(table_of([["a"], [], ["b"]])) == ("classification", ["a", "b"])
    assert learned(table_of(["a", "a#b", "C#"])) == ("multi_label", [["a"], ["a", "b"], ["C#"]])
    exported = table_of([["a", "b"], [], ["b"]], Comments=[[]] * 3)
    assert learned(exported) == ("multi_label", [["a", "b"], ["b"]])
    assert learned(table_of([["a", "b"], []]))[1] == [["a", "b"], []]


def test_label_studios_choices_count_only_where_annotators_agree():
    def chose(label, **status):
        return {"result": [{"type": "choices", "value": {"choices": [label]}}], **status}

    annotations = [
        [chose("b", was_cancelled=True), chose("a")],
        [],
        [chose("a"), chose("b")],
        [chose("a"), chose("b", ground_truth=True)],
    ]
    table = table_of(annotations=annotations, data=[{"text": x} for x in TEXTS])
    assert learned(table) == ("classification", ["a", "b"])


@pytest.mark.parametrize("codes", [["1.1", "1.10", "2.3"], ["07.0", "7.0", "7.00", "8.5"]])
def test_numbers_that_may_be_codes_are_asked_about_and_stay_apart(codes):
    with pytest.raises(UserError, match="--task=classification or --task=regression"):
        guess_task(table_of(codes))
    assert learned(table_of(codes), "classification")[1] == codes
    assert learned(table_of(["1", "1.0", "2.00"])) == ("classification", ["1", "1", "2"])


def test_the_only_column_that_repeats_holds_the_labels():
    table = table_of(smiles=["C1CC1", "C1CO1", "C1CN1", "C1CS1"], acid=[0, 1, 1, 0])
    assert learned(table) == ("classification", ["0", "1", "1", "0"])
    with pytest.raises(UserError, match="--label_column"):
        guess_task(table_of(id=range(4), text=TEXTS))


def test_lists_as_numpy_prints_them():
    words = ["it's", "a b", '"', "array(", "]"] * 9
    assert nested(str(np.array(words))) == words
    assert nested(str(np.arange(-5, 60))) == list(range(-5, 60))
    answers = {
        "text": np.array(["a b"], object),
        "start": np.array([3], np.int32),
        "none": np.ones(0),
    }
    assert nested(str(answers)) == {"text": ["a b"], "start": [3], "none": []}
    with pytest.raises(UserError, match="to_csv"):
        nested(str(np.arange(2000)))


def test_every_positive_and_negative_is_used():
    table = table_of(query=["q", "r"], positives=[["a", "b"], "c"], negatives=[list("uvw"), []])
    assert read_related(table)[0][:3] == (list("qqr"), list("abc"), [["u", "v", ""], ["w", "", ""]])
    numbered = {f"negative_{n}": [f"n{n}"] for n in range(7)}
    table = table_of(query=["q"], positive=["a"], **numbered)
    negatives = [x for column in read_related(table)[0].negatives for x in column if x]
    assert sorted(negatives) == [f"n{n}" for n in range(7)]
    assert read_related(table, most=1)[0].negatives == [["n1"]]


def test_short_queries_need_no_header(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{x[4:11]}\t{x}\t{x.upper()}\n" for x in TEXTS))
    assert read_related(opened(tmp_path / "a.tsv"))[1] == ["1", "2", "3"]


def test_many_labels_have_a_sparse_confusion_matrix():
    task = make_task(TaskSpec("classification", [f"c{n}" for n in range(101)]))
    metrics = task.metrics(np.eye(101)[[5, 5, 7]], np.array([[5], [5], [100]]))
    assert metrics["confusion_cells"] == [[5, 5, 2], [100, 7, 1]]
    assert "confusion_matrix" not in metrics


def test_sparse_naive_bayes_is_scikit_learns():
    from sklearn.naive_bayes import ComplementNB

    features, labels = sparse.random(30, 20, 0.2, "csr", random_state=0), np.arange(30) % 4
    expected = ComplementNB(alpha=0.1).fit(features, labels).predict_joint_log_proba(features)
    found = naive_bayes().fit(features, labels).decision_function(features)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_lines_of_a_page_are_joined_across_blank_lines_and_inside_words(tmp_path):
    sentences = [
        f"{n}번 버스는 아침마다 학생들을 태우고 강을 건너 시장 옆 정류장까지 천천히 달려간다."
        for n in (1, 22, 333, 4444)
    ]
    lines = [x[i : i + 22] for x in sentences for i in range(0, len(x), 22)]
    (tmp_path / "a.txt").write_text("\n\n".join(lines), encoding="utf-8")
    assert read(tmp_path / "a.txt")[0] == [sentences]
    english = [f"Bus {n} takes the pupils over the river and to the old market." for n in range(4)]
    lines = [x for text in english for x in textwrap.wrap(text, 40)]
    (tmp_path / "a.txt").write_text("\n\n".join(lines))
    assert read(tmp_path / "a.txt")[0] == [english]


def test_training_reads_a_column_named_text_beside_a_headline(tmp_path, caplog):
    rows = "".join(f"a headline of the day,{text},{'ab'[i % 2]}\n" for i, text in enumerate(TEXTS))
    (path := tmp_path / "t.csv").write_text(f"headline,text,label\n{rows}")
    with caplog.at_level(logging.INFO, "bertpre"):
        spec, _ = task_class("classification").from_table(opened(path), "c", TaskConfig(), None)
    assert spec.text_columns == ["text"]
    assert "'headline' is not read" in caplog.text


def test_a_few_decimals_that_repeat_are_asked_about_unless_they_are_a_scale():
    texts, codes = TEXTS * 6, ["1.1", "1.2", "2.3"] * 8
    with pytest.raises(UserError, match="--task=classification or --task=regression"):
        guess_task(table_of(text=texts, label=codes))
    for column in [{"score": codes}, {"label": [1, 1.5, 4] * 8}, {"label": [0.1, 0.9] * 12}]:
        assert guess_task(table_of(text=texts, **column)) == "regression"


def test_class_names_that_look_like_amounts_are_classes():
    rows = items_of(with_class_names([0, 1, 1, 0], ["1.1", "2.3"]), "data")
    assert guess_task(Table.of_items(rows, "data")) == "classification"


def test_a_shortened_list_is_refused_with_its_place(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nA bus,[1 2]\nA tram,[1 2 3 ... 7 8 9]\n")
    with pytest.raises(UserError, match=r"a\.csv, line 3: the list .* `to_csv`"):
        guess_task(opened(tmp_path / "a.csv"))


@pytest.mark.parametrize("header", ["text,label\n", ""])
def test_markdown_fences_are_no_rows(tmp_path, header):
    rows = "".join(f"{text},{'ab'[i % 2]}\n" for i, text in enumerate(TEXTS * 2))
    (tmp_path / "a.csv").write_text(f"```csv\n{header}{rows}```\n\nThat is all, for now\n")
    assert [next(iter(x.values())) for x in opened(tmp_path / "a.csv").rows] == TEXTS * 2

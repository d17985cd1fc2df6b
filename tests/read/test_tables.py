"""Labelled tables as people save them. The samples are model-written."""

import logging

import openpyxl
import pytest

from bertpre.config import ReadingConfig
from bertpre.errors import UserError
from bertpre.read.columns import choose_label_columns, choose_text_columns
from bertpre.read.sources import Source
from bertpre.read.tables import Table
from bertpre.tasks import guess_task, task_class
from bertpre.tasks.labels import announce_classes

TEXTS = [f"The {x} was late again today." for x in ("bus", "tram", "ferry", "train")]
OTHERS = [text.replace("late", "full") for text in TEXTS]


@pytest.fixture
def opened(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bertpre"), "propagate", True)
    caplog.set_level(logging.INFO, "bertpre")

    def open_table(content, name="t.csv", to_predict=False, **settings):
        if isinstance(content, str):
            (tmp_path / name).write_text(content, encoding="utf-8")
        else:
            content.save(tmp_path / name)
        source = Source(tmp_path / name, ReadingConfig(**settings), keeps_empty_rows=to_predict)
        return Table.of_source(source, "file")

    return open_table


def lines(*columns, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def texts_of(table, trained_on=()):
    return list(map(table.texts, choose_text_columns(table, [], trained_on)))


def labelled(labels):
    return "text\tlabel\n" + "".join(f"{TEXTS[0]}\t{label}\n" for label in labels)


def test_a_numbered_text_column_is_guessed_afresh_and_stated(opened, caplog):
    assert texts_of(opened(lines(range(4), TEXTS)), ["1"]) == [TEXTS]
    assert "The text is in column 2, which begins 'The bus" in caplog.text
    assert texts_of(opened(lines(TEXTS)), ["2"]) == [TEXTS]
    assert texts_of(opened(lines(range(4), TEXTS, OTHERS)), ["1", "2"]) == [TEXTS, OTHERS]
    assert texts_of(opened(lines(TEXTS, OTHERS)), ["2", "1"]) == [OTHERS, TEXTS]


def test_a_numbered_column_that_holds_text_is_kept_and_a_longer_one_is_named(opened, caplog):
    assert texts_of(opened(lines(TEXTS, [x * 9 for x in OTHERS])), ["1"]) == [TEXTS]
    assert "column 2 has longer text" in caplog.text


@pytest.mark.parametrize(
    ("content", "texts", "warning"),
    [
        ("text\none two\n\nthree four\n\n\n", ["one two", "", "three four"], "line 3: no text"),
        ("text\n\none two\n\nthree four\n\n", ["one two", "three four"], ""),
        ("oak\nelm\nash\n", ["oak", "elm", "ash"], "line 1: it is taken as a row"),
        ("word\nelm\nash\n", ["elm", "ash"], ""),
        ("Wortlaut\nzwei Worte\ndrei mal so\n", ["zwei Worte", "drei mal so"], ""),
        ("a tall old oak,x\na tall old elm,y\n", ["a tall old elm"], "line 1: it is taken as the"),
        (
            'text,id\nfine here,1\n"so wide,2\nmiddle,3\nit is 9",4\n',
            ["fine here", "so wide,2\nmiddle,3\nit is 9"],
            "line 3: a quote opens a cell",
        ),
        ('text,id\n"two\nlines",1\n', ["two\nlines"], ""),
        (
            "text,id\nreal words,1\nNaN,2\n",
            ["real words", "NaN"],
            "line 3: the column 'text' holds",
        ),
    ],
)
def test_each_row_gives_a_text_or_a_warning_names_the_line(opened, caplog, content, texts, warning):
    assert texts_of(opened(content, to_predict=True)) == [texts]
    found = [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]
    assert [warning in message for message in found] == ([True] if warning else [])


def test_text_column_says_that_a_single_word_is_the_header(opened):
    assert texts_of(opened("Baum\nelm\nash\n", text_column="baum")) == [["elm", "ash"]]


def test_pairs_that_lack_a_text_are_named_by_line(opened, caplog):
    rows = lines(TEXTS, [OTHERS[0], "", OTHERS[2], " "], delimiter="\t")
    texts_of(opened(f"sentence1\tsentence2\n{rows}", "t.tsv"))
    assert "t.tsv, lines 3, 5: no text in the column 'sentence2'" in caplog.text


def test_the_label_column_is_refused_as_text_for_that_reason(opened):
    with pytest.raises(UserError, match="'label' holds the labels"):
        choose_text_columns(opened(labelled("ab"), text_column="text,Label"), ["label"])


@pytest.mark.parametrize("separator", [";", "|", ",", "; "])
def test_labels_of_which_none_stands_alone_are_asked_about(opened, separator):
    labels = [f"{mood}{separator}{topic}" for mood in ("glad", "sad") for topic in ("bus", "tram")]
    with pytest.raises(UserError, match=r"looks like several.*--task=multi_label"):
        guess_task(opened(labelled(labels)))


def test_names_with_a_comma_stay_classes_with_a_warning(opened, caplog):
    table = opened(labelled(["Graz, Austria", "Linz, Austria"]))
    assert guess_task(table) == "classification"
    assert "looks like several" in caplog.text


@pytest.mark.parametrize(
    ("usual", "rare", "warning"),
    [
        ("travel", "travel.", "another spelling of 'travel'"),
        ("1", "True", "another spelling of '1'"),
        ("Very good", "very_good", "another spelling of 'Very good'"),
        ("positive", "postive", "another spelling of 'positive'"),
        ("food", "NaN", "a missing value"),
        ("C", "C++", ""),
        ("1", "-1", ""),
        ("class_1", "class_11", ""),
    ],
)
def test_classes_are_counted_and_odd_ones_are_named(opened, caplog, usual, rare, warning):
    labels = [usual] * 10 + [rare]
    announce_classes(opened(labelled(labels)), [[label] for label in labels])
    assert f"2 classes: {usual} (10), {rare} (1)" in caplog.text
    assert (f"line 12: the label {rare!r} looks like {warning}" in caplog.text) == bool(warning)


@pytest.mark.parametrize("layout", ["{labels} {text}\n", "{text} {labels}\n"])
def test_fasttext_lines_are_labels_and_a_text(opened, layout):
    def table_of(name, *labels):
        marked = [" ".join(f"__label__{x}" for x in names.split()) for names in labels]
        rows = zip(marked, TEXTS, strict=True)
        return opened("".join(layout.format(labels=x, text=text) for x, text in rows), name)

    single = table_of("one.txt", "a", "b", "a", "b")
    several = table_of("more.txt", "a", "b c", "a", "b")
    assert choose_text_columns(single, choose_label_columns(single, "")) == ["text"]
    assert single.texts("text") == TEXTS
    assert single.column("label") == ["a", "b", "a", "b"]
    assert guess_task(several) == "multi_label"
    assert task_class("multi_label").find_labels(several, ["label"], True) == ["a", "b", "c"]


def test_a_workbook_is_read_below_its_title_and_other_sheets_are_named(opened, caplog):
    book = openpyxl.Workbook()
    for row in [["Our survey"], [], ["Text", "Label"], [TEXTS[0], 1], [], [TEXTS[1], 0], [" "]]:
        book.active.append(row)
    book.create_sheet("Notes").append(["Asked in May"])
    table = opened(book, "t.xlsx")
    assert table.rows == [{"Text": TEXTS[0], "Label": "1"}, {"Text": TEXTS[1], "Label": "0"}]
    assert table.where(1).endswith("t.xlsx, row 6")
    assert "only the sheet 'Sheet' is read, of 2" in caplog.text
    assert texts_of(opened(book, "t.xlsx", to_predict=True)) == [[TEXTS[0], "", TEXTS[1]]]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.txt", "Paris, France\nRio, Brazil\nLima, Peru\n", None),
        ("t.csv", 'text\nthe first\n""\nthe third\n""\n', ["the first", "", "the third"]),
        ("t.csv", "id,text\n1,the first\n,\n3,the third\n,\n", ["the first", "", "the third"]),
        ("t.tsv", "id\ttext\n1\tthe first\n\t\n3\tthe third\n", ["the first", "", "the third"]),
        (
            "t.txt",
            "id, tweet\n1, the very first one\n2, the very next one\n",
            [" the very first one", " the very next one"],
        ),
        (
            "t.csv",
            "By,Kim,on,Monday\nid,text,2020,label\n1,the very first,5,a\n",
            ["the very first"],
        ),
        ("t.json", '{"text":{"0":"the first","1":"the next"}}', ["the first", "the next"]),
        (
            "t.csv",
            "id,tweet,kind\na1,It was dull and long.,x\na2,Loved every minute of it.,review\n",
            ["It was dull and long.", "Loved every minute of it."],
        ),
    ],
)
def test_texts_to_label_line_up_with_their_input(opened, name, content, texts):
    assert texts_of(opened(content, name, to_predict=True)) == [texts or content.splitlines()]


def test_the_matches_of_a_glob_are_the_shards_of_one_table(tmp_path):
    for name in ("train-1", "test-0", "train-0"):
        (tmp_path / f"{name}.csv").write_text(f"text,label\nIn {name}.,a\n")
    table = Table.open(tmp_path / "train-*.csv", ReadingConfig(), "train_file")
    assert [row["text"] for row in table.rows] == ["In train-0.", "In train-1."]
    assert table.where(1).endswith("train-*.csv, line 2 of train-1.csv")
    assert Table.open(tmp_path / "te*", ReadingConfig(), "eval_file").path.name == "test-0.csv"


def test_a_cell_stays_as_the_user_wrote_it(opened):
    text = "a\x1b[0m  cafe\u0301\xa0[SEP] "
    assert texts_of(opened(f"id,text\n1,{text}\n")) == [[text]]

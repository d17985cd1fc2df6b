"""Text whose layout is easy to misread. The samples are model-written."""

import json
import os
import subprocess
import sys

import pyarrow
import pytest
from pyarrow import parquet

from bertpre.dataset.store import open_store, store_warnings
from bertpre.errors import UserError
from bertpre.read.files import check_output_dir
from bertpre.storage import LOCK_NAME
from bertpre.vocab.files import read_tokenizer
from tests.helpers import ENGLISH, ROOT, read, succeeds

ARTICLES = [
    [f"= {town} =", f"{town} lies by the sea .", "= = History = =", "It is old .", "= x + y ="]
    for town in ("Aby", "Brem", "Coln")
]
WIKITEXT = "".join(" \n {} \n \n {} \n \n {} \n \n {} \n {} \n".format(*x) for x in ARTICLES)


def test_wikitext_is_a_document_an_article_as_text_and_as_a_table_of_lines(tmp_path):
    (tmp_path / "a.txt").write_text(WIKITEXT)
    lines = [line if line.strip() else "" for line in WIKITEXT.splitlines(True)]
    parquet.write_table(pyarrow.table({"text": lines}), tmp_path / "a.parquet")
    for name in ("a.txt", "a.parquet"):
        documents, facts = read(tmp_path / name)
        assert (documents, facts["dropped"]) == (ARTICLES, {})
    assert read(tmp_path / "a.txt", document_separator="file")[1]["documents"] == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("page", "<!-- kept\nfor later -->\n<!-- twice -->\n<html><p>Hello there.</p></html>"),
        ("page", '<div class="a">\n<p>Hello there.</p>\n</div>'),
        ("page.HTM", "<h1>Hello there.</h1>"),
    ],
)
def test_html_is_refused_however_it_opens(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="is HTML or XML"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["f.json", "f.jsonl"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_is_read_up_to_the_limits_of_nesting_and_refused_past_them(
    tmp_path, name, opening, closing
):
    def write(depth, inner="1"):
        text = json.dumps('Brackets in "text" ' + "[" * 200 + " end in \\")
        nested = opening * (depth - 1) + inner + closing * (depth - 1)
        (tmp_path / name).write_text(f'{{"text": {text}, "more": {nested}}}\n')
        return tmp_path / name

    assert read(write(100))[1]["documents"] == 1
    for depth in (101, 50_000):
        with pytest.raises(UserError, match="line 1: the JSON is nested more than 100 deep"):
            read(write(depth))
    with pytest.raises(UserError, match="line 1: a number has over 4,300 digits"):
        read(write(2, "7" * 5000))


def test_a_json_integer_may_have_more_than_64_bits(tmp_path):
    (tmp_path / "f.json").write_text(json.dumps([{"id": 2**70, "x": 1e-7, "text": "It rains."}]))
    assert read(tmp_path / "f.json", text_column="id,x,text")[0] == [
        [str(2**70), "1e-07", "It rains."]
    ]


def test_parquet_with_nanoseconds_is_read_without_pandas(tmp_path):
    times = pyarrow.array([1], pyarrow.timestamp("ns"))
    nested = pyarrow.array([[{"at": 1}]], pyarrow.list_(pyarrow.struct([("at", times.type)])))
    columns = {"at": times, "edits": nested, "text": ["It rains."]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "f")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    flags = ["--dump", f"--input_file={tmp_path / 'f'}", "--text_column=at,text"]
    command = [sys.executable, "-m", "bertpre", "inspect", *flags]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.stdout == "1970-01-01 00:00:00.000000001\nIt rains.\n", done.stderr


def test_an_article_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.read.documents.MAX_RECORD_CHARACTERS", 25)
    (tmp_path / "f").write_text('<doc id="1">\n' + "Ten chars\n" * 5 + "</doc>\n")
    with pytest.raises(UserError, match="line 4: a record is longer"):
        read(tmp_path / "f")


def test_an_output_folder_that_holds_input_is_refused(tmp_path):
    news = tmp_path / "news"
    (news / "old").mkdir(parents=True)
    check_output_dir(news, [str(tmp_path)], "input_file")
    (news / "old" / "a.txt").write_text(ENGLISH)
    for output, named in [(news, tmp_path), (news, tmp_path / "*"), (tmp_path, tmp_path)]:
        with pytest.raises(UserError, match=r"holds .*a\.txt, which is text of --input_file"):
            check_output_dir(output, [str(named)], "input_file")
    for named in (news / "old", news / "old" / "a.txt"):  # these are read from inside a run too
        check_output_dir(news, [str(named)], "input_file")


@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_run_inside_the_input_is_left_out_and_counted(tmp_path, pattern):
    (tmp_path / "a.txt").write_text("It rains.")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / LOCK_NAME).touch()
    (tmp_path / "run" / "config.toml").write_text("seed = 1")
    documents, facts = read(tmp_path / pattern)
    assert (documents, facts["dropped"]) == ([["It rains."]], {"folders of bertpre runs": 1})


def test_the_objective_in_use_is_not_advised(tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join(f"Boat {n} is late." for n in range(40)))
    run = tmp_path / "run"
    succeeds("prepare", input_file=tmp_path / "a.txt", output_dir=run, vocab_size=280)
    store, tokenizer = open_store(run / "data"), read_tokenizer(run / "vocab")
    (warning,) = store_warnings(store, tokenizer, "mlm_nsp")[:1]
    assert "use --objective=mlm" in warning
    assert warning not in store_warnings(store, tokenizer, "mlm")

import bz2
import csv
import gzip
import html
import io
import itertools
import json
import lzma
import struct
import sys
import textwrap

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from bertpre.errors import UserError
from tests.helpers import ENGLISH, SAMPLE, read

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DOCUMENTS = ENGLISH.strip().split("\n\n")
EXPECTED = [
    [f"{sentence.strip()}." for sentence in document.replace("\n", " ").split(".")[:-1]]
    for document in DOCUMENTS
]
ROWS = [{"id": index, "title": f"On {index}", "text": text} for index, text in enumerate(DOCUMENTS)]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def with_header(header=("id", "title", "text")):
    return [header, *(row.values() for row in ROWS)]


def parquet_bytes():
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer)
    return buffer.getvalue()


FLAT = [document.replace("\n", " ") for document in DOCUMENTS]
TWINS = {
    "paragraph a line": ENGLISH,
    "sentence a line": "\n\n".join("\n".join(document) for document in EXPECTED),
    "crlf": ENGLISH.replace("\n", "\r\n"),
    "cr": ENGLISH.replace("\n", "\r"),
    "blank lines with spaces": ENGLISH.replace("\n\n", "\n \t\n\u3000\n"),
    "control characters": ENGLISH.replace("ferry", "fe\x00rry").replace("heart", "he\x7fart"),
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "nested jsonl": "".join(json.dumps({"id": 1, "page": {"Body": x}}) + "\n" for x in DOCUMENTS),
    "json array": json.dumps(ROWS, indent=2),
    "json array on one line": json.dumps(ROWS),
    "json strings": json.dumps(DOCUMENTS),
    "wrapped json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "json columns, as pandas writes": json.dumps({"text": dict(enumerate(DOCUMENTS))}),
    "csv": table(with_header()),
    "semicolons": table(with_header(), ";"),
    "quoted tsv": table(with_header(), "\t"),
    "header in another case": table(with_header(("ID", "Title", " TEXT"))),
    "unknown header": table(with_header(("nr", "kopf", "inhalt"))),
    "title and empty rows": "Our articles,,\n\n"
    + table([r for x in with_header() for r in (x, [""] * 3)]),
    "headerless tsv": "".join(f"{index}\t{text}\n" for index, text in enumerate(FLAT)),
    "wikiextractor": "".join(
        f'<doc id="{i}" url="u" title="T">\n{text}\n</doc>\n<doc id="0" title="R">\nR\n\n</doc>\n'
        for i, text in enumerate(DOCUMENTS)
    ),
    "parquet": parquet_bytes(),
}


@pytest.mark.parametrize("name", TWINS)
def test_each_format_gives_the_same_corpus_by_its_content_alone(tmp_path, name):
    content = TWINS[name]
    (tmp_path / "f").write_bytes(content.encode() if isinstance(content, str) else content)
    assert read(tmp_path / "f")[0] == EXPECTED


COMPRESSORS = {"gzip": gzip, "bzip2": bz2, "xz": lzma, "zstd": zstd}


@pytest.mark.parametrize("name", ["f", "f.gz", "f.zst"])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_archives_are_unpacked_whatever_their_suffix(tmp_path, compression, name):
    content, compress = TWINS["csv"].encode(), COMPRESSORS[compression].compress
    (tmp_path / name).write_bytes(compress(content[:500]) + compress(content[500:]))
    documents, facts = read(tmp_path / name)
    assert documents == EXPECTED
    assert facts["readings"][0]["as"]["compression"] == compression


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_parquet_is_read(tmp_path, compression):
    (tmp_path / "f").write_bytes(COMPRESSORS[compression].compress(TWINS["parquet"]))
    assert read(tmp_path / "f")[0] == EXPECTED


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_truncated_or_damaged_archive_is_refused(tmp_path, compression):
    packed = COMPRESSORS[compression].compress(TWINS["csv"].encode())
    for content in (packed[:-20], packed[:12] + b"\xff" * 40 + packed[52:]):
        (tmp_path / "f").write_bytes(content)
        with pytest.raises(UserError, match=f"f is a truncated or damaged {compression} .*again"):
            read(tmp_path / "f")


def test_zstd_with_a_2_gb_window_is_read(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    (tmp_path / "f").write_bytes(compressor.compress(ENGLISH.encode()) + compressor.flush())
    assert read(tmp_path / "f")[0] == EXPECTED


def test_zstd_that_opens_with_a_skippable_frame_is_read(tmp_path):
    frame = zstd.compress(ENGLISH.encode())
    (tmp_path / "f").write_bytes(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame)
    assert read(tmp_path / "f")[0] == EXPECTED


def test_plain_text_with_the_suffix_of_an_archive_is_read(tmp_path):
    (tmp_path / "f.gz").write_text(ENGLISH)
    assert read(tmp_path / "f.gz")[0] == EXPECTED


def test_a_folder_of_small_files_is_a_document_a_file(tmp_path):
    for index, document in enumerate(DOCUMENTS):
        (tmp_path / f"{index:02}.txt").write_text(document.replace("\n", "\n\n"))
    (tmp_path / ".DS_Store").write_bytes(bytes(100))
    (tmp_path / "Thumbs.db").write_bytes(bytes(100))
    documents, facts = read(tmp_path)
    assert documents == EXPECTED
    assert facts["dropped"] == {"hidden or system files": 2}


def test_a_hard_wrapped_book_is_one_document_of_whole_sentences(tmp_path):
    paragraphs = [textwrap.fill(line, 70) for line in ENGLISH.splitlines() if line]
    (tmp_path / "book.txt").write_text("\n\n".join(paragraphs))
    documents, facts = read(tmp_path / "book.txt")
    assert documents == [[sentence for document in EXPECTED for sentence in document]]
    assert "one document" in facts["warnings"][0]


def test_a_blank_line_after_every_sentence_is_told_with_the_flag_that_fixes_it(tmp_path):
    (tmp_path / "f").write_text("\n\n".join(x for document in EXPECTED for x in document))
    (warning,) = read(tmp_path / "f")[1]["warnings"]
    assert "one sentence each" in warning
    assert "--document_separator=file" in warning
    assert len(read(tmp_path / "f", document_separator="file")[0]) == 1


def test_long_lines_are_documents_and_all_of_them_is_used(tmp_path):
    lines = [f"Article {index} begins. " + " ".join(FLAT * 20) for index in range(3)]
    (tmp_path / "f").write_text("\n".join(lines))
    assert [" ".join(document) for document in read(tmp_path / "f")[0]] == lines


@pytest.mark.parametrize("unit", ["word and word ", "梅雨"])
def test_text_with_no_line_break_or_full_stop_is_all_used(tmp_path, unit):
    text = unit * (1_500_000 // len(unit))
    (tmp_path / "f").write_text(text)
    (document,), _ = read(tmp_path / "f")
    assert "".join(document).replace(" ", "") == text.replace(" ", "")
    assert max(map(len, document)) <= 2000


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    texts = ['"Never closed', "plain words here", 'closed at last"', '"Wholly quoted"', 'a 5" disk']
    (tmp_path / "f.tsv").write_text("text\tlabel\n" + "".join(f"{x}\t1\n" for x in texts))
    assert read(tmp_path / "f.tsv")[0] == [[text] for text in texts]


def test_an_unclosed_quote_in_a_csv_does_not_swallow_the_next_rows(tmp_path):
    (tmp_path / "f.csv").write_text('id,text\n1,"open words\n2,second row\n3,"third, quoted"\n')
    assert read(tmp_path / "f.csv")[0] == [['"open words'], ["second row"], ["third, quoted"]]


def test_wikiextractor_entities_are_decoded_and_other_ampersands_are_not(tmp_path):
    text = "AT&T said x < y &copy=1"
    row = {"id": "1", "url": "u?curid=1", "title": "T", "text": html.escape(text)}
    (tmp_path / "a").write_text(f'<doc id="1" title="T">\n{row["text"]}\n</doc>\n')
    (tmp_path / "b").write_text(json.dumps(row) + "\n")
    assert read(tmp_path / "a")[0] == read(tmp_path / "b")[0] == [[text]]


def test_two_prose_columns_need_text_column(tmp_path):
    (tmp_path / "f.csv").write_text(table([("left", "right"), *itertools.pairwise(FLAT)]))
    with pytest.raises(UserError, match=r"--text_column.*left, right"):
        read(tmp_path / "f.csv")
    assert read(tmp_path / "f.csv", text_column="RIGHT")[0] == EXPECTED[1:]
    with pytest.raises(UserError, match="no column 'middle'"):
        read(tmp_path / "f.csv", text_column="middle")


def test_one_broken_line_is_counted_and_many_are_refused(tmp_path):
    lines = TWINS["jsonl"].splitlines(True)
    (tmp_path / "f.jsonl").write_text("".join([*lines[:4], '{"text": "cut\n', *lines[4:]]))
    documents, facts = read(tmp_path / "f.jsonl")
    assert documents == EXPECTED
    assert facts["dropped"] == {"broken lines": 1}
    assert "f.jsonl:5" in facts["warnings"][0]
    (tmp_path / "f.jsonl").write_text("".join(lines[:2] + [line[:30] + "\n" for line in lines]))
    with pytest.raises(UserError, match=r"f\.jsonl has many broken lines, from line 3"):
        read(tmp_path / "f.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b" \n\n", "holds no text"),
        (bytes(range(256)) * 9, "is binary"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"<!DOCTYPE html><p>Hello</p>", "HTML"),
        (TWINS["json array"][:900].encode(), "line .*broken JSON"),
        (TWINS["parquet"][:900], "not whole Parquet"),
    ],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "odd").write_bytes(content)
    with pytest.raises(UserError, match=f"odd.*{message}"):
        read(tmp_path / "odd")


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.read.sources.MAX_RECORD_CHARACTERS", 100)
    (tmp_path / "f.jsonl").write_text(TWINS["jsonl"])
    with pytest.raises(UserError, match="line 1: a record is longer than 100"):
        read(tmp_path / "f.jsonl")


def test_duplicates_are_counted_and_kept_on_request(tmp_path):
    (tmp_path / "f").write_text(f"{ENGLISH}\n" * 12)
    documents, facts = read(tmp_path / "f")
    assert documents == EXPECTED
    assert facts["dropped"] == {"duplicate documents": 11 * len(EXPECTED)}
    assert read(tmp_path / "f", keep_duplicates=True)[0] == EXPECTED * 12


def test_paths_may_hold_spaces_commas_and_hangul(tmp_path):
    path = tmp_path / "My Drive" / "말뭉치 [1]" / "a,b.txt"
    path.parent.mkdir(parents=True)
    path.write_text(ENGLISH)
    assert read(path)[0] == read(tmp_path / "**" / "*.txt")[0] == EXPECTED
    assert read(f"{path},{SAMPLE / 'korean.txt'}")[1]["files"] == 2


WORDS = st.text("abZé한。ก\"',;.!?-1", min_size=1, max_size=6)
PARAGRAPHS = st.lists(WORDS, min_size=1, max_size=12).map(" ".join)
CORPORA = st.lists(
    st.lists(PARAGRAPHS, min_size=1, max_size=3).map("\n".join), min_size=1, max_size=6
)
WRITERS = {
    "text": "\n\n".join,
    "csv": lambda texts: table([("id", "text"), *enumerate(texts)]),
    "tsv": lambda texts: table([("id", "text"), *enumerate(texts)], "\t"),
    "jsonl": lambda texts: "\n".join(json.dumps({"text": text}) for text in texts),
    "json": lambda texts: json.dumps([{"text": text} for text in texts]),
}


@pytest.mark.parametrize("kind", WRITERS)
@given(CORPORA)
def test_no_text_is_lost_duplicated_or_reordered(tmp_path_factory, kind, texts):
    path = tmp_path_factory.getbasetemp() / "property"
    path.write_text(WRITERS[kind](texts), newline="")
    settings = {"text_column": "text", "document_separator": "blank_line", "keep_duplicates": True}
    documents, _ = read(path, input_format=kind, **settings)
    assert ["".join("".join(x).split()) for x in documents] == ["".join(x.split()) for x in texts]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"id": 1, "authors": [{"name": "Ann Lee"}], "text": DOCUMENTS[0]}, indent=1),
        json.dumps({"title": "Ferry", "parts": [{"text": x} for x in DOCUMENTS[0].splitlines()]}),
        json.dumps([{"score": float("nan"), "text": DOCUMENTS[0]}]),
    ],
)
def test_text_is_found_wherever_json_nests_it(tmp_path, content):
    (tmp_path / "f").write_text(content)
    assert read(tmp_path / "f")[0] == EXPECTED[:1]


def test_json_with_two_arrays_of_records_is_refused(tmp_path):
    (tmp_path / "f.json").write_text(json.dumps({"train": ROWS[:4], "test": ROWS[4:]}))
    with pytest.raises(UserError, match=r"several arrays \(test, train\)"):
        read(tmp_path / "f.json")


PLAIN = [f"plain row number {number} of it" for number in range(12)]
ODD = [*PLAIN[:5], "Thanks, everyone", "Markets fall | Reuters", *PLAIN[5:], "yes, and more, too"]
STRAY = ['"never closed here', *PLAIN, 'a disk of 15"']


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("\n".join(["tweet", *ODD]), ODD),
        ("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(STRAY)), STRAY),
        ("".join(f"ham\t{text}\n" for text in ["Call me", *PLAIN]), ["Call me", *PLAIN]),
    ],
    ids=["one column", "two stray quotes", "no header"],
)
def test_no_row_is_taken_for_a_header_or_for_part_of_another(tmp_path, content, texts):
    (tmp_path / "f.csv").write_text(content)
    assert read(tmp_path / "f.csv")[0] == [[text] for text in texts]


def test_an_eval_file_inside_the_input_folder_is_not_trained_on(tmp_path):
    for index, document in enumerate(DOCUMENTS):
        (tmp_path / f"{index:02}.txt").write_text(document.replace("\n", "\n\n"))
    (tmp_path / "copy.txt").write_text((tmp_path / "00.txt").read_text())
    assert read(tmp_path, eval_file=tmp_path / "00.txt")[0] == EXPECTED[1:]


def test_lines_that_are_sentences_already_are_not_split_again(tmp_path):
    documents = [*EXPECTED, ["A fallen star! said he.", "It fell. Down."]]
    (tmp_path / "f").write_text("\n\n".join(map("\n".join, documents)))
    assert read(tmp_path / "f")[0] == documents


def test_a_story_with_a_blank_line_after_each_speech_is_one_document(tmp_path):
    lines = [line for document in EXPECTED for line in [f"“{document[0]}”", " ".join(document[1:])]]
    (tmp_path / "f").write_text("\n\n".join(lines))
    assert read(tmp_path / "f")[1]["documents"] == 1


def test_labels_are_not_taken_for_the_text_when_that_is_missing(tmp_path):
    (tmp_path / "f.csv").write_text("id,text,label\n1,,spam\n2,,ham\n3,,ham\n")
    with pytest.raises(UserError, match="--text_column"):
        read(tmp_path / "f.csv")

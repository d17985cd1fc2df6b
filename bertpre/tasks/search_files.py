"""Reads texts that belong together: pairs, triplets, documents alone, or a BEIR folder."""

import dataclasses
import logging
import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeGuard

import numpy as np

from bertpre.config import CorpusConfig, ReadingConfig
from bertpre.errors import UserError
from bertpre.read.columns import (
    NAMES,
    Row,
    as_list,
    cell,
    choose_corpus_columns,
    column_names,
    columns_by_role,
    field,
    find_name,
    has_columns,
    mean_words,
    nested,
    plain_name,
    prose_lengths,
    text_of,
    whole_number,
)
from bertpre.read.corpus import Corpus
from bertpre.read.delimited import word_cells, word_delimiter
from bertpre.read.sources import Source
from bertpre.read.tables import Table, warn_of
from bertpre.read.text import clean, split_sentences

log = logging.getLogger(__name__)

TEST_SPLITS = ("test", "dev")
_FEWEST_DOCUMENTS = 2
_MOST_NEGATIVES = 5  # in one example, whose texts share a sequence; more make further examples
_POSITIVE = re.compile(r"pos(itive)?s?(\d*|(passages|ctxs)\.text)")
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(\d*|(passages|ctxs)\.text)|sentence3")


class _Document(NamedTuple):
    title: str
    body: str  # without the title, where the file repeats it

    @property
    def text(self) -> str:
        return f"{self.title} {self.body}".strip()


class SearchSet(NamedTuple):
    """As in BEIR's layout: documents, queries, and judgements of their relevance."""

    document_ids: list[str]
    documents: list[str]
    queries: list[str]  # only those with judgements
    relevance: list[dict[str, int]]  # for each query, grades by document id


def _find_file(folder: Path, stem: str) -> Path | None:
    """`corpus.jsonl`, in any case, table format or compression."""
    name = re.compile(rf"{stem}\.(jsonl?|tsv|csv|txt|parquet)(\.\w+)?", re.IGNORECASE)
    return min((path for path in folder.glob("*") if name.fullmatch(path.name)), default=None)


def is_search_folder(folder: Path | None) -> TypeGuard[Path]:
    return bool(folder and _find_file(folder, "corpus") and _find_file(folder, "queries"))


def _titled_document(title: str, body: str) -> _Document:
    """The body stays as written, for a tokenizer that reads line breaks."""
    title, cleaned = clean(title)[0], clean(body)[0]
    body = body.strip() if cleaned else ""
    for text in (body, cleaned):
        opening, rest = text[: len(title)], text[len(title) :]
        is_in_a_word = title[-1:].isalnum() and rest[:1].isalnum()
        if title and opening.casefold() == title.casefold() and not is_in_a_word:
            return _Document(title, re.sub(r"^[\s.:]+", "", rest))
    return _Document(title, body)


def _document(row: Row) -> _Document:
    return _titled_document(text_of(field(row, "title")), text_of(field(row, "text", "contents")))


def _by_id(folder: Path, stem: str, config: ReadingConfig, flag: str) -> dict[str, str]:
    path = _find_file(folder, stem)
    if path is None:
        raise UserError(
            f"--{flag}: {folder} has no {stem}.jsonl. BEIR's layout is corpus.jsonl, "
            "queries.jsonl and qrels/test.tsv."
        )
    table, texts = Table.open(path, config, flag), {}
    for index, row in enumerate(table.rows):
        identifier = text_of(field(row, *NAMES["id"])).strip()
        if not identifier or field(row, "text", "contents", "title") is None:
            raise UserError(f"{table.where(index)} lacks `_id` or `text`. Give it both.")
        if identifier in texts:
            raise UserError(f"{table.where(index)} repeats the id {identifier!r}. Give it its own.")
        texts[identifier] = _document(row).text
    return texts


def _read_judgements(path: Path, config: ReadingConfig) -> dict[str, dict[str, int]]:
    """BEIR's three columns, with or without a header, or TREC's four."""
    judgements: dict[str, dict[str, int]] = {}
    above = []
    source = Source(path, config)
    delimiter = word_delimiter(source, source.head)
    for number, line in source.lines(whole=True):
        cells = [cell.strip() for cell in word_cells(line, delimiter)]
        grade = whole_number(cells[-1]) if len(cells) in (3, 4) else None
        if grade is not None:
            judgements.setdefault(cells[0], {})[cells[-2]] = grade
        elif cells and (judgements or re.fullmatch(r"[\d.]+", cells[-1])):
            raise UserError(
                f"{path}, line {number}: {line.strip()[:60]!r} is not a judgement. Write a query's "
                "id, a document's id and a whole number, with tabs between them."
            )
        elif cells:
            above.append(f"{path}, line {number}")
    warn_of("Lines above the header are left out", above[:-1])
    source.refuse_damage()
    return judgements


def find_judgements(folder: Path, splits: tuple[str, ...]) -> Path | None:
    return next(filter(None, (_find_file(folder / "qrels", split) for split in splits)), None)


def read_search_set(
    folder: Path, config: ReadingConfig, flag: str, splits: tuple[str, ...] = TEST_SPLITS
) -> SearchSet:
    """With the judgements of the first of `splits` that the folder has."""
    config = dataclasses.replace(config, input_format="auto")  # its files have several formats
    documents = _by_id(folder, "corpus", config, flag)
    queries = _by_id(folder, "queries", config, flag)
    path = find_judgements(folder, splits) or _find_file(folder, "qrels")
    if path is None:
        raise UserError(f"--{flag}: {folder} has no qrels/{splits[0]}.tsv. Put judgements there.")
    judgements = _read_judgements(path, config)
    judged = [query for query in queries if query in judgements]
    if not any(document in documents for query in judged for document in judgements[query]):
        raise UserError(
            f"{path} names no query and document of {folder}. Its columns must be a query's `_id`, "
            "a document's `_id` and a grade."
        )
    unknown = [query for query in judgements if query not in queries]
    warn_of(f"{path} judges queries that do not exist, which are left out", unknown)
    absent = sorted({x for query in judged for x in judgements[query] if x not in documents})
    warn_of(f"{path} judges documents that do not exist, which count as not found", absent)
    return SearchSet(
        list(documents),
        list(documents.values()),
        [queries[query] for query in judged],
        [judgements[query] for query in judged],
    )


class RelatedTexts(NamedTuple):
    """Each list has one entry for each example."""

    anchors: list[str]
    positives: list[str]  # of scored pairs, the second texts
    negatives: Sequence[Sequence[str]] = ()  # columns, with "" where an example has fewer
    scores: np.ndarray | None = None  # on the file's own scale


def named_columns(names: Sequence[str]) -> list[str]:
    """The first texts' column, then the positives', then any negatives'."""
    right, wrong = (
        [x for x in names if y.fullmatch(plain_name(x))] for y in (_POSITIVE, _NEGATIVE)
    )
    first, right = columns_by_role(names, ["anchor"]), right or columns_by_role(names, ["positive"])
    return first + right + wrong if first and right else []


def looks_related(table: Table) -> bool:
    """Whether this is a BEIR folder, or named pairs with no label. Scored pairs suit regression."""
    columns = named_columns(names := column_names(table.peek))
    others = [x for x in names if x not in columns and plain_name(x) != "id"]
    cells = (text_of(cell(row, name)) for name in others for row in table.peek)
    return is_search_folder(table.path) or (bool(columns) and not any(map(str.strip, cells)))


def read_related(
    table: Table, label_column: str = "", trained_on: Sequence[str] = (), most: int | None = None
) -> tuple[RelatedTexts, list[str]]:
    """With the columns that it read. --text_column may name them, and `label_column` the scores.

    A row gives its first `most` positives and negatives, or all. A BEIR folder gives the pairs of
    qrels/train.tsv or else its documents.
    """
    if is_search_folder(folder := table.path):
        if find_judgements(folder, ("train",)):
            return _judged_pairs(read_search_set(folder, table.config, table.flag, ("train",))), []
        table = Table.open(_find_file(folder, "corpus") or folder, table.config, table.flag)
    if table.path and table.format in ("", "text", "wikiextractor"):
        documents = _corpus_documents(str(table.path), table.config, table.flag)
        return _from_documents(documents, table.name), []
    is_stored = (
        not table.config.text_column and len(trained_on) > 1 and has_columns(table, trained_on)
    )
    columns = table.find(trained_on, "text_column") if is_stored else _text_columns(table, most)
    if len(columns) == 1:
        return _from_documents(_table_documents(table, columns[0]), table.name), columns
    return _from_columns(table, columns, label_column, most), columns


def _text_columns(table: Table, most: int | None) -> list[str]:
    """One column of documents, or those of the first texts, their partners and any negatives."""
    names, roles = table.names, ("anchor", "positive")
    if table.config.text_column:
        return choose_corpus_columns(table)
    if columns := columns_by_role(names, roles, "negative") if most else named_columns(names):
        return columns
    body, lengths = find_name(names, NAMES["body"]), prose_lengths(table.head)
    prose = [x for x, length in lengths.items() if length >= 12 and plain_name(x) != "id"]
    if body and (find_name(names, ["title"]) or prose in ([], [body])):
        return [body]
    if prose and "1" in lengths and "1" not in prose and not most:  # short queries, or labels?
        distinct = {text_of(cell(row, "1")) for row in table.head}
        if mean_words(table.head, "1") >= 1.5 or len(distinct) > 0.5 * len(table.head):
            prose.insert(0, "1")
    if not 1 <= len(prose) <= 3:
        raise UserError(
            f"{table.name}: it is not clear which columns hold the texts. Set --text_column to "
            f"one of documents, two of pairs, or more with negatives, from: {', '.join(names)}."
        )
    log.info("%s: the texts are in %s.", table.name, ", ".join(map(repr, prose)))
    return prose


def _from_columns(
    table: Table, columns: list[str], label_column: str, most: int | None
) -> RelatedTexts:
    """Each positive makes an example, and a row's negatives are dealt out among its examples."""
    right = [columns[1], *(x for x in columns[2:] if _POSITIVE.fullmatch(plain_name(x)))]
    roles = columns[:1], right, [x for x in columns[2:] if x not in right]
    examples, kept, empty = list[list[str]](), list[int](), list[str]()
    for index, row in enumerate(table.rows):
        firsts, seconds, wrong = (_texts(row, names)[:most] for names in roles)
        if not (firsts and seconds) or (most and roles[2] and not wrong):
            empty.append(table.where(index))
            continue
        pairs = [[first, second] for first in firsts for second in seconds]
        count = max(len(pairs), math.ceil(len(wrong) / _MOST_NEGATIVES))
        examples += [pairs[i % len(pairs)] + wrong[i::count] for i in range(count)]
        kept += [index] * count
    if not kept:
        raise UserError(f"{table.name} has no row with both {' and '.join(columns[:2])}. Add some.")
    warn_of("Rows with an empty text are left out", empty)
    anchors, positives, *negatives = map(list, zip_longest(*examples, fillvalue=""))
    if negatives:
        return RelatedTexts(anchors, positives, negatives)
    others = [x for x in table.names if x not in columns]
    others = [x for x in others if any(text_of(y).strip() for y in table.column(x))]
    if label_column:
        scored: str | None = table.find([label_column], "label_column")[0]
    else:
        scored = find_name(others, NAMES["score"])
        if scored and plain_name(scored) == "label" and plain_name(columns[0]) == "premise":
            raise UserError(
                f"{table.name} has entailment labels, which are not similarities. Keep the "
                "entailed pairs alone, or name a column of scores with --label_column."
            )
        if not scored and len(others) == 1 and others[0].isdigit():  # no header
            scored = others[0]
    if scored is None:
        warn_of(f"{table.name} is read as pairs that match, without its columns", others)
        return RelatedTexts(anchors, positives)
    scores = np.array([_score(table, index, scored) for index in kept])
    return RelatedTexts(anchors, positives, scores=scores)


def _texts(row: Row, columns: list[str]) -> list[str]:
    """A cell holds a text, or a list of them."""
    texts: list[str] = []
    for value in (cell(row, name) for name in columns):
        is_list = isinstance(items := nested(value), list) and all(type(x) is str for x in items)
        texts += map(text_of, as_list(items if is_list else value))
    return [text for text in texts if clean(text)[0]]


def _score(table: Table, index: int, column: str) -> float:
    given = text_of(cell(table.rows[index], column)).strip()
    try:
        score = float({"true": "1", "false": "0"}.get(given.lower(), given).replace(",", "."))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise UserError(
            f"{table.where(index)}: the {column} {given[:40]!r} is not a number. Give each pair a "
            "score that is higher for more similar texts, or set --label_column."
        )
    return score


def _judged_pairs(found: SearchSet) -> RelatedTexts:
    texts = dict(zip(found.document_ids, found.documents, strict=True))
    pairs = [
        (query, texts[document])
        for query, grades in zip(found.queries, found.relevance, strict=True)
        for document, grade in grades.items()
        if grade > 0 and texts.get(document)
    ]
    return RelatedTexts([query for query, _ in pairs], [text for _, text in pairs])


def _split_off_title(paragraphs: list[str]) -> _Document:
    """The first sentence stands for a title. A heading is a sentence of its own."""
    first, *rest = [text for x in paragraphs if (text := clean(x)[0])] or [""]
    title, *sentences = split_sentences(first, "en") or [""]
    return _Document(title.strip(), " ".join(["".join(sentences), *rest]).strip())


def _table_documents(table: Table, column: str) -> list[_Document]:
    title_column = find_name(table.names, NAMES["title"])
    documents = []
    for row in table.rows:
        body = text_of(cell(row, column))
        title = text_of(cell(row, title_column)) if title_column else ""
        if title.strip() and title_column != column:
            documents.append(_titled_document(title, body))
        else:
            documents.append(_split_off_title(body.splitlines()))
    return documents


def _corpus_documents(name: str, config: ReadingConfig, flag: str) -> list[_Document]:
    corpus = Corpus(CorpusConfig(input_file=(name,), **vars(config)), flag=flag)
    documents: list[list[str]] = []
    for passage in corpus.passages():
        if passage.opens_document:
            documents.append([])
        documents[-1] += passage.paragraphs
    dropped = [f"{count:,} {reason}" for reason, count in corpus.summary.dropped.items() if count]
    warn_of(f"Left out of {name}", dropped)
    if len(documents) < _FEWEST_DOCUMENTS:
        log.info("%s is one document, so each of its paragraphs is taken for a document.", name)
        documents = [[paragraph] for paragraph in documents[0]]
    return [_split_off_title(paragraphs) for paragraphs in documents]


def _from_documents(documents: list[_Document], name: str) -> RelatedTexts:
    kept = [document for document in documents if all(document)]
    if len(kept) < _FEWEST_DOCUMENTS:
        raise UserError(
            f"{name} has too few documents with both a title or first sentence and more text. "
            "Give longer documents, or pairs in the columns `anchor` and `positive`."
        )
    short = [f"document {n}" for n, document in enumerate(documents, 1) if not all(document)]
    warn_of(f"{name}: documents with nothing after the title or first sentence are left out", short)
    return RelatedTexts([x.title for x in kept], [x.body for x in kept])

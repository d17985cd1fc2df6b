"""Texts that belong together, for training embeddings: pairs, triplets, or documents alone."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertpre.config import CorpusConfig, ReadingConfig
from bertpre.corpus import tables
from bertpre.corpus.reader import Corpus
from bertpre.corpus.sentences import clean, split_sentences
from bertpre.dataset import search
from bertpre.dataset.fields import find_name, first_rows, open_source, plain_name, warn_of
from bertpre.dataset.search import Document, SearchSet
from bertpre.dataset.table import Table, read_table
from bertpre.errors import UserError

log = logging.getLogger(__name__)

_ANCHOR_NAMES = (
    *("anchor", "query", "question", "sentence1", "sentence_a", "text1", "text_a", "question1"),
    *("premise", "sent0"),
)
_POSITIVE_NAMES = (
    *("positive", "pos", "sentence2", "sentence_b", "text2", "text_b", "question2", "hypothesis"),
    *("sent1", "passage", "context", "document", "answer", "response", "text"),
)
_NEGATIVE_NAMES = ("negative", "neg", "hard_negative", "hard_neg", "negative1", "sentence3")
_SCORE_NAMES = ("score", "similarity", "similarity_score", "label", "is_duplicate", "relatedness")
_BODY_NAMES = ("text", "body", "content", "contents", "abstract")
_FEWEST_DOCUMENTS = 2


class RelatedTexts(NamedTuple):
    """Clean texts. Each list has one entry for each example."""

    kind: str  # "pairs", "scored_pairs", "triplets" or "documents"
    anchors: list[str]
    positives: list[str]  # of scored pairs, the second texts
    negatives: list[str] | None = None
    scores: np.ndarray | None = None  # on the file's own scale

    def as_search_set(self) -> SearchSet:
        """For scoring without judgements: each anchor must find its positives among all texts."""
        documents = list(dict.fromkeys([*self.positives, *(self.negatives or [])]))
        ids = {text: str(number) for number, text in enumerate(documents)}
        relevance: dict[str, dict[str, int]] = {}
        for anchor, positive in zip(self.anchors, self.positives, strict=True):
            relevance.setdefault(anchor, {})[ids[positive]] = 1
        return SearchSet(list(ids.values()), documents, list(relevance), list(relevance.values()))


def looks_related(path: str | Path, config: ReadingConfig | None = None) -> bool:
    """Whether this is a BEIR folder, or named pairs with no label. Scored pairs suit regression."""
    if search.is_search_folder(path):
        return True
    try:
        rows = first_rows(open_source(path, config or ReadingConfig(), "train_file"))
    except UserError:  # whichever reader is tried next will name the cause
        return False
    columns = named_columns(names := tables.column_names(rows))
    others = [x for x in names if x not in columns and plain_name(x) != "id"]
    cells = (tables.text_of(tables.cell(row, name)) for name in others for row in rows)
    return bool(columns) and not any(map(str.strip, cells))


def read_related(
    name: str, config: ReadingConfig, flag: str = "train_file", label_column: str = ""
) -> RelatedTexts:
    """--text_column may name two or three columns, and `label_column` the scores.

    A BEIR folder gives the pairs of qrels/train.tsv or else its documents, never its test queries.
    """
    path = Path(name).expanduser()
    if search.is_search_folder(path):
        if search.find_judgements(path, ("train",)):
            return _judged_pairs(search.read_search_set(name, config, flag, ("train",)))
        path = search.find_file(path, "corpus") or path
    rows = first_rows(open_source(path, config, flag)) if path.is_file() else []
    if not rows:
        return _from_documents(_corpus_documents(str(path), config, flag), name)
    table = read_table(str(path), config, flag)
    columns = _text_columns(table)
    if len(columns) == 1:
        return _from_documents(_table_documents(table, columns[0]), name)
    return _from_columns(table, columns, label_column)


def named_columns(names: list[str]) -> list[str]:
    found = [find_name(names, usual) for usual in (_ANCHOR_NAMES, _POSITIVE_NAMES, _NEGATIVE_NAMES)]
    return [name for name in found if name] if found[0] and found[1] else []


def _text_columns(table: Table) -> list[str]:
    """One column of documents, or the two or three of pairs and triplets."""
    sample = table.rows[:500]
    names = tables.column_names(sample)
    if table.source.config.text_column:
        columns = tables.choose_text_columns(table.source, sample)
    elif not (columns := named_columns(names)):
        body = find_name(names, _BODY_NAMES)
        lengths = tables.prose_lengths(sample)
        prose = [x for x, length in lengths.items() if length >= 12 and plain_name(x) != "id"]
        if body and (find_name(names, ["title"]) or prose in ([], [body])):
            return [body]
        columns = prose
        if columns:
            log.info("%s: the texts are in %s.", table.source.path, ", ".join(map(repr, columns)))
    if not 1 <= len(columns) <= 3:
        raise UserError(
            f"{table.source.path}: it is not clear which columns hold the texts. Set --text_column "
            f"to one of documents, two of pairs or three of triplets, from: {', '.join(names)}."
        )
    return columns


def _from_columns(table: Table, columns: list[str], label_column: str) -> RelatedTexts:
    values = [table.column(name) for name in columns]
    listed = [i for i, row in enumerate(zip(*values, strict=True)) if any(map(_is_several, row))]
    warn_of("Of a list of texts, only the first is used", [table.where(i) for i in listed])
    texts = [[_first_text(value) for value in column] for column in values]
    is_whole = [all(row) for row in zip(*texts, strict=True)]
    kept = [index for index, whole in enumerate(is_whole) if whole]
    if not kept:
        raise UserError(
            f"{table.source.path} has no row with all of {', '.join(columns)}. Add some."
        )
    empty = [table.where(index) for index, whole in enumerate(is_whole) if not whole]
    warn_of("Rows with an empty text are left out", empty)
    anchors, positives, *negatives = ([column[index] for index in kept] for column in texts)
    if negatives:
        return RelatedTexts("triplets", anchors, positives, negatives[0])
    others = [x for x in tables.column_names(table.rows[:500]) if x not in columns]
    others = [x for x in others if any(tables.text_of(y).strip() for y in table.column(x))]
    if label_column:
        scored: str | None = table.find([label_column], "label_column")[0]
    else:
        scored = find_name(others, _SCORE_NAMES)
        if scored and plain_name(scored) == "label" and plain_name(columns[0]) == "premise":
            raise UserError(
                f"{table.source.path} has entailment labels, which are not similarities. Keep the "
                "entailed pairs alone, or name a column of scores with --label_column."
            )
        if not scored and len(others) == 1 and others[0].isdigit():  # no header
            scored = others[0]
    if scored is None:
        warn_of(f"{table.source.path} is read as pairs that match, without its columns", others)
        return RelatedTexts("pairs", anchors, positives)
    scores = np.array([_score(table, index, scored) for index in kept])
    return RelatedTexts("scored_pairs", anchors, positives, scores=scores)


def _is_several(value: object) -> bool:
    return isinstance(value, list) and len(value) > 1


def _first_text(value: object) -> str:
    return clean(tables.text_of(value[:1] if isinstance(value, list) else value))[0]


def _score(table: Table, index: int, column: str) -> float:
    given = tables.text_of(tables.cell(table.rows[index], column)).strip()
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
    return RelatedTexts("pairs", [query for query, _ in pairs], [text for _, text in pairs])


def _split_off_title(paragraphs: list[str]) -> Document:
    """The first sentence stands for a title. A heading is a sentence of its own."""
    first, *rest = [text for x in paragraphs if (text := clean(x)[0])] or [""]
    title, *sentences = split_sentences(first, "en") or [""]
    return Document(title.strip(), " ".join(["".join(sentences), *rest]).strip())


def _table_documents(table: Table, column: str) -> list[Document]:
    title_column = find_name(tables.column_names(table.rows[:500]), ["title", "headline"])
    documents = []
    for row in table.rows:
        body = tables.text_of(tables.cell(row, column))
        title = tables.text_of(tables.cell(row, title_column)) if title_column else ""
        if title.strip() and title_column != column:
            documents.append(search.titled_document(title, body))
        else:
            documents.append(_split_off_title(body.splitlines()))
    return documents


def _corpus_documents(name: str, config: ReadingConfig, flag: str) -> list[Document]:
    reading = {x.name: getattr(config, x.name) for x in dataclasses.fields(ReadingConfig)}
    corpus = Corpus(CorpusConfig(input_file=(name,), **reading), flag=flag)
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


def _from_documents(documents: list[Document], name: str) -> RelatedTexts:
    kept = [document for document in documents if all(document)]
    if len(kept) < _FEWEST_DOCUMENTS:
        raise UserError(
            f"{name} has too few documents with both a title or first sentence and more text. "
            "Give longer documents, or pairs in the columns `anchor` and `positive`."
        )
    short = [f"document {n}" for n, document in enumerate(documents, 1) if not all(document)]
    warn_of(f"{name}: documents with nothing after the title or first sentence are left out", short)
    return RelatedTexts("documents", [x.title for x in kept], [x.body for x in kept])

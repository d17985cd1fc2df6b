"""A search benchmark in BEIR's layout: documents, queries, and judgements of their relevance."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

from bertpre.config import ReadingConfig
from bertpre.corpus.sentences import clean
from bertpre.corpus.tables import Row, text_of
from bertpre.dataset.fields import field, open_source, warn_of, whole_number
from bertpre.dataset.table import read_table
from bertpre.errors import UserError


class Document(NamedTuple):
    title: str
    body: str  # without the title, where the file repeats it

    @property
    def text(self) -> str:
        return f"{self.title} {self.body}".strip()


class SearchSet(NamedTuple):
    document_ids: list[str]
    documents: list[str]
    queries: list[str]  # only those with judgements
    relevance: list[dict[str, int]]  # for each query, grades by document id


def find_file(folder: Path, stem: str) -> Path | None:
    """`corpus.jsonl`, in any case, table format or compression."""
    name = re.compile(rf"{stem}\.(jsonl?|tsv|csv|txt|parquet)(\.\w+)?", re.IGNORECASE)
    return min((path for path in folder.glob("*") if name.fullmatch(path.name)), default=None)


def is_search_folder(name: str | Path) -> bool:
    folder = Path(name).expanduser()
    return bool(find_file(folder, "corpus") and find_file(folder, "queries"))


def titled_document(title: str, body: str) -> Document:
    title, body = clean(title)[0], clean(body)[0]
    opening, rest = body[: len(title)], body[len(title) :]
    is_in_a_word = title[-1:].isalnum() and rest[:1].isalnum()
    if title and opening.casefold() == title.casefold() and not is_in_a_word:
        body = rest.lstrip(" .:")
    return Document(title, body)


def _document(row: Row) -> Document:
    return titled_document(text_of(field(row, "title")), text_of(field(row, "text", "contents")))


def _by_id(folder: Path, stem: str, config: ReadingConfig, flag: str) -> dict[str, str]:
    path = find_file(folder, stem)
    if path is None:
        raise UserError(
            f"--{flag}: {folder} has no {stem}.jsonl. BEIR's layout is corpus.jsonl, "
            "queries.jsonl and qrels/test.tsv."
        )
    table, texts = read_table(str(path), config, flag), {}
    for index, row in enumerate(table.rows):
        identifier = text_of(field(row, "_id", "doc_id", "query_id", "qid")).strip()
        if not identifier or field(row, "text", "contents", "title") is None:
            raise UserError(f"{table.where(index)} lacks `_id` or `text`. Give it both.")
        if identifier in texts:
            raise UserError(f"{table.where(index)} repeats the id {identifier!r}. Give it its own.")
        texts[identifier] = _document(row).text
    return texts


def _read_judgements(path: Path, config: ReadingConfig, flag: str) -> dict[str, dict[str, int]]:
    """BEIR's three columns, with or without a header, or TREC's four."""
    judgements: dict[str, dict[str, int]] = {}
    above = []
    source = open_source(path, config, flag)
    for number, line in source.lines(whole=True):
        parts = line.split(next((x for x in "\t;," if x in line), None))
        cells = [cell for part in parts if (cell := part.strip().strip('"'))]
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
    for reason, line_number in source.first_dropped.items():
        raise UserError(f"{path} has {reason}, the first at line {line_number}. Fix them.")
    return judgements


def find_judgements(folder: Path, splits: tuple[str, ...]) -> Path | None:
    return next(filter(None, (find_file(folder / "qrels", split) for split in splits)), None)


def read_search_set(
    name: str,
    config: ReadingConfig,
    flag: str = "eval_file",
    splits: tuple[str, ...] = ("test", "dev"),
) -> SearchSet:
    """With the judgements of the first of `splits` that the folder has."""
    folder = Path(name).expanduser()
    config = dataclasses.replace(config, input_format="auto")  # its files have several formats
    documents = _by_id(folder, "corpus", config, flag)
    queries = _by_id(folder, "queries", config, flag)
    path = find_judgements(folder, splits) or find_file(folder, "qrels")
    if path is None:
        raise UserError(f"--{flag}: {folder} has no qrels/{splits[0]}.tsv. Put judgements there.")
    judgements = _read_judgements(path, config, flag)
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

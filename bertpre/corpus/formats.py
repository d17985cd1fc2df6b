"""Recognises a file's format, and reads any of them as paragraphs."""

import html
import itertools
import json
import re
from collections.abc import Iterable

from bertpre.config import CorpusConfig
from bertpre.corpus.compression import content_suffix
from bertpre.corpus.delimited import TEXT_NAMES, sniff
from bertpre.corpus.plain_text import Paragraphs, read_plain_text
from bertpre.corpus.source import Source
from bertpre.corpus.tables import TABLE_READERS, cell, choose_text_columns, text_of
from bertpre.errors import UserError

_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet"}
_JSON_SUFFIXES = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_DOC_OPENS = re.compile(r"<doc\s[^>]*\b(id|title)=.*>\s*$")
_JSON_OPENS = re.compile(
    r'\s*(\[\s*\{\s*"|\{\s*"(\\.|[^"\\])*"\s*:|\[\s*"(\\.|[^"\\])*"\s*(,|\]\s*$))'
)
_MARKUP_OPENS = re.compile(r"\s*<(!doctype html|html[\s>]|\?xml|mediawiki)", re.IGNORECASE)
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,30});")
_ROWS_TO_GUESS_FROM = 100


def detect_format(source: Source) -> str:
    if source.config.input_format != "auto":
        return source.config.input_format
    if source.is_parquet:
        return "parquet"
    lines = [line for line in source.head[:400] if line.strip()]
    suffix, start = content_suffix(source.path), "".join(lines)[:100_000]
    if not lines:
        return "text"
    if _DOC_OPENS.match(lines[0]):
        return "wikiextractor"
    if _JSON_OPENS.match(start) and start.lstrip().startswith("["):
        return "json"
    objects = sum(map(_is_json_object, lines[:20]))
    if objects > 0.5 * len(lines[:20]) and (len(lines) > 1 or suffix != ".json"):
        return "jsonl"
    if _JSON_OPENS.match(start):
        whole_lines = objects or (suffix in (".jsonl", ".ndjson") and len(lines[0].strip()) > 1)
        return "jsonl" if whole_lines and len(lines) > 1 else "json"
    if named := (_SUFFIXES | _JSON_SUFFIXES).get(suffix):
        return named
    if _MARKUP_OPENS.match(start):
        raise UserError(
            f"{source.path} is HTML or XML. Extract its text first (WikiExtractor does so for "
            "Wikipedia dumps), or train on the markup with --input_format=text."
        )
    return _table_by_content(source, len(lines)) or "text"


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith(("{", " {")) and isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def _table_by_content(source: Source, lines: int) -> str | None:
    """Prose has commas too, so they count only under a header; tabs that indent do not count."""
    dialect = sniff(source)
    if dialect is None or dialect.regularity < 0.9 or lines < 3:
        return None
    if dialect.delimiter == "\t":
        inner_tabs = sum("\t" in line.strip() for line in source.head)
        return "tsv" if inner_tabs > 0.5 * lines else None
    header, *below = source.head[max(0, dialect.lines_above - 1) :][:3]
    is_typed = f"{dialect.delimiter} " in header and not header.islower()  # as "Paris, France" is
    has_numbers = any(x.strip().isdigit() for line in below for x in line.split(dialect.delimiter))
    if is_typed and not has_numbers and not TEXT_NAMES & set(map(str.lower, dialect.columns)):
        return None
    one_word_names = all(" " not in name for name in dialect.columns)
    return "csv" if dialect.has_header and (one_word_names or lines >= 20) else None


def read_paragraphs(source: Source, config: CorpusConfig, files: int) -> Paragraphs:
    name = source.guesses["input_format"] = detect_format(source)
    if name == "text":
        return read_plain_text(source, config, files)
    paragraphs = _read_wiki_docs(source) if name == "wikiextractor" else _read_table(source, name)
    if config.document_separator == "file":
        return (paragraph for paragraph in paragraphs if paragraph is not None)
    return paragraphs


def _article(source: Source, title: str, lines: Iterable[str]) -> Paragraphs:
    """WikiExtractor escapes text, sometimes twice, and writes a bare title for a redirect."""

    def unescape(text: str) -> str:
        return _ENTITY.sub(lambda match: html.unescape(f"&{match[1]};"), text).strip()

    paragraphs = [unescape(line) for line in lines if line.strip()]
    if paragraphs in ([], [unescape(title)]):
        source.drop("empty articles")
    else:
        yield from paragraphs
        yield None


def _read_wiki_docs(source: Source) -> Paragraphs:
    title, lines, opened = "", list[str](), 0
    for number, line in source.lines(whole=True):
        opens = line.startswith("<doc") and _DOC_OPENS.match(line)
        if not opens and line.strip() != "</doc>":
            lines.append(line)
            continue
        if opened or any(map(str.strip, lines)):
            yield from _article(source, title, lines)
        named = re.search(r'title="(.*)"', line)
        title, lines, opened = named[1] if named else "", [], number if opens else 0
    if any(map(str.strip, lines)):  # the file stops inside an article
        yield from _article(source, title, lines)


def _read_table(source: Source, name: str) -> Paragraphs:
    rows = TABLE_READERS[name](source)
    first = list(itertools.islice(rows, _ROWS_TO_GUESS_FROM))
    if not first:
        return
    is_wiki = name == "jsonl" and {"id", "url", "title", "text"} <= first[0][1].keys()
    if is_wiki and "curid=" in str(first[0][1]["url"]) and not source.config.text_column:
        source.guesses["text_column"] = "text (WikiExtractor)"
        for _, row in itertools.chain(first, rows):
            lines = text_of(row.get("text")).split("\n")
            yield from _article(source, text_of(row.get("title")), lines)
        return
    columns = choose_text_columns(source, [row for _, row in first])
    source.guesses["text_column"] = ",".join(columns)
    for number, row in itertools.chain(first, rows):
        text = "\n".join(text_of(cell(row, column)) for column in columns)
        if text.strip():
            yield from text.splitlines()
            yield None
        else:
            source.drop("rows with no text", number)

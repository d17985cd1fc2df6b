"""Recognises a file's format, and reads any of them as paragraphs."""

import html
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from bertpre.config import CorpusConfig
from bertpre.corpus.delimited import TEXT_NAMES, sniff
from bertpre.corpus.sentences import UNSPACED, last_break, split_sentences
from bertpre.corpus.source import MAX_RECORD_CHARACTERS, Source
from bertpre.corpus.tables import TABLE_READERS, Row, cell, choose_text_columns, text_of
from bertpre.errors import UserError

# What every format's reader yields: paragraphs, and None where a document ends.
Paragraphs = Iterator[str | None]

_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet"}
_JSON_SUFFIXES = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
_DOC_OPENS = re.compile(r"<doc\s[^>]*\b(id|title)=.*>\s*$")
_JSON_OPENS = re.compile(
    r'\s*(\[\s*\{\s*"|\{\s*"(\\.|[^"\\])*"\s*:|\[\s*"(\\.|[^"\\])*"\s*(,|\]\s*$))'
)
_MARKUP_SUFFIXES = {".html", ".htm", ".xhtml", ".xml"}
_MARKUP_OPENS = re.compile(
    r"(?>\s*<!--.*?-->)*+\s*"  # a saved page often begins with a comment
    r"<(!doctype\s|\?xml|mediawiki|(html|head|body|meta|script|div)[\s>])",
    re.IGNORECASE | re.DOTALL,
)
_FASTTEXT_LINE = re.compile(r"^__label__[^\s,;|]+ |[^\s,;|] __label__\S+\s*$")
_WIKITEXT = "title (WikiText)"
_WIKITEXT_TITLE = re.compile(r" ?= [^=].* =\s*$")  # a section's heading has more: ` = = A = = `
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,30});")
_ROWS_TO_GUESS_FROM = 100

_DOCUMENT_CHARACTERS = 1000  # lines this long are documents, not paragraphs
_DOCUMENT_FILE_BYTES = 1 << 19
_LONGEST_PARAGRAPH = 1 << 17
_SENTENCE_END = re.compile(r"[.!?。！？…:][\"'”’)\]」』]*$")
_SPEECH = re.compile(r"\s*[\"“‘«「—]")
_UNSPACED_PAIR = re.compile(f"[{UNSPACED}、。，]{{2}}")


def detect_format(source: Source) -> str:
    if source.config.input_format != "auto":
        return source.config.input_format
    if source.binary_format:
        return source.binary_format
    lines = [line for line in source.head[:400] if line.strip()]
    suffix, start = _content_suffix(source.path), "".join(lines)[:100_000]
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
    if sum(bool(_FASTTEXT_LINE.search(line)) for line in lines[:20]) > 0.5 * len(lines[:20]):
        return "fasttext"
    if named := (_SUFFIXES | _JSON_SUFFIXES).get(suffix):
        return named
    is_named_markup = suffix in _MARKUP_SUFFIXES and re.match(r"\s*<", start)
    if is_named_markup or _MARKUP_OPENS.match(start):
        raise UserError(
            f"{source.path} is HTML or XML. Extract its text first (WikiExtractor does so for "
            "Wikipedia dumps), or train on the markup with --input_format=text."
        )
    return _table_by_content(source, len(lines)) or "text"


def _content_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = Path(path.stem)
    return path.suffix.lower()


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith(("{", " {")) and isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def _table_by_content(source: Source, lines: int) -> str | None:
    """Recognises CSV only by a header, since prose has commas too, and TSV by inner tabs."""
    dialect = sniff(source)
    if dialect is None or dialect.regularity < 0.9 or lines < 3:
        return None
    if dialect.delimiter == "\t":
        inner_tabs = sum("\t" in line.strip() for line in source.head)
        return "tsv" if inner_tabs > 0.5 * lines else None
    header, *below = source.head[max(0, dialect.lines_above - 1) :][:3]
    is_prose = f"{dialect.delimiter} " in header and not header.islower()  # like "Paris, France"
    has_numbers = any(x.strip().isdigit() for line in below for x in line.split(dialect.delimiter))
    if is_prose and not has_numbers and not TEXT_NAMES & set(map(str.lower, dialect.columns)):
        return None
    one_word_names = all(" " not in name for name in dialect.columns)
    return "csv" if dialect.has_header and (one_word_names or lines >= 20) else None


def read_paragraphs(source: Source, config: CorpusConfig, files: int) -> Paragraphs:
    name = source.guesses["input_format"] = detect_format(source)
    if name == "text":
        return _read_plain_text(source, config, files)
    if name == "wikiextractor":
        paragraphs = _read_wiki_docs(source)
    else:
        paragraphs = _read_table(source, name, config.document_separator)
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
    title, lines, size, in_article = "", list[str](), 0, False
    for number, line in source.lines(whole=True):
        opens = line.startswith("<doc") and _DOC_OPENS.match(line)
        if not opens and line.strip() != "</doc>":
            lines.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise source.too_long(number)
            continue
        if in_article or any(map(str.strip, lines)):
            yield from _article(source, title, lines)
        named = re.search(r'title="(.*)"', line)
        title = named[1] if named else ""
        lines, size, in_article = [], 0, bool(opens)
    if any(map(str.strip, lines)):  # the file stops inside an article
        yield from _article(source, title, lines)


def _is_wikitext(lines: list[str]) -> bool:
    """WikiText has blank lines around every heading, so only a title begins a document."""
    filled = [line for line in lines if line.strip()]
    titles = [line for line in filled if _WIKITEXT_TITLE.match(line)]
    has_sections = any(line.startswith(" = = ") for line in filled)
    return bool(titles) and (titles[0] == filled[0] or has_sections)


def _split_at_titles(lines: Iterable[str]) -> Paragraphs:
    follows_a_blank = True  # a formula may look like a title, but has no blank line above it
    for line in lines:
        if follows_a_blank and _WIKITEXT_TITLE.match(line):
            yield None
        follows_a_blank = not line.strip()
        yield line


def _read_table(source: Source, name: str, separator: str) -> Paragraphs:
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

    def text_in(row: Row) -> str:
        return "\n".join(text_of(cell(row, column)) for column in columns)

    if separator == "auto" and _is_wikitext([text_in(row) for _, row in first]):
        source.guesses["document_separator"] = _WIKITEXT  # the Hub's copy has a row for each line
        yield from _split_at_titles(text_in(row) for _, row in itertools.chain(first, rows))
        return
    for number, row in itertools.chain(first, rows):
        text = text_in(row)
        if text.strip():
            yield from text.splitlines()
            yield None
        else:
            source.drop("rows with no text", number)


def _blocks(head: list[str]) -> list[list[str]]:
    """Runs of lines between blank lines."""
    runs = itertools.groupby((line.rstrip() for line in head), key=bool)
    return [list(lines) for filled, lines in runs if filled]


def _is_wrapped(blocks: list[list[str]]) -> bool:
    """Hard-wrapped lines have nearly the same length, and mostly stop in mid-sentence."""
    inner = [line for block in blocks for line in block[:-1]]
    if len(inner) < 4:
        return False
    width = sorted(map(len, inner))[int(0.9 * (len(inner) - 1))]
    full = [line for line in inner if 0.8 * width <= len(line) <= 1.1 * width + 4]
    if not 30 <= width <= 160 or len(full) < 0.6 * len(inner):
        return False
    unfinished = sum(not _SENTENCE_END.search(line) for line in full)
    # Headlines and logs are unfinished too, but have no sentence ends inside them.
    has_prose = sum(bool(re.search(r"[.!?,][\"'”’]? |[。、]", line)) for line in full)
    return unfinished > 0.6 * len(full) and has_prose > 0.2 * len(full)


def _is_sentences(blocks: list[list[str]], language: str) -> bool:
    """Whether the text is already split into one sentence a line."""
    lines = [line for block in blocks for line in block][:300]
    finished = [line for line in lines if _SENTENCE_END.search(line)]
    if len(finished) < max(20, 0.8 * len(lines), 3 * min(len(blocks), 50)):
        return False
    sentences = sum(len(split_sentences(line[:2000], language)) for line in finished)
    return sentences <= 1.2 * len(finished)


def _guess_separator(source: Source, blocks: list[list[str]], wrapped: bool, files: int) -> str:
    lengths = [sum(map(len, block)) for block in blocks]
    one_of_many = files >= 3 and source.path.stat().st_size < _DOCUMENT_FILE_BYTES
    if len(blocks) <= 1:
        long_lines = blocks and statistics.median(map(len, blocks[0])) >= _DOCUMENT_CHARACTERS
        return "line" if long_lines and (not one_of_many or len(blocks[0]) >= 20) else "blank_line"
    if wrapped:
        long_blocks = statistics.median(lengths) >= 0.6 * _DOCUMENT_CHARACTERS
        return "blank_line" if long_blocks and not one_of_many else "file"
    blocks_are_paragraphs = sum(len(block) == 1 for block in blocks) >= 0.5 * len(blocks)
    is_story = sum(bool(_SPEECH.match(block[0])) for block in blocks) >= max(10, 0.2 * len(blocks))
    return "file" if blocks_are_paragraphs and (one_of_many or is_story) else "blank_line"


def _read_plain_text(source: Source, config: CorpusConfig, files: int) -> Paragraphs:
    """`files` counts the input's files: many small ones are taken for a document each."""
    blocks = _blocks(source.head)
    layout, separator = config.line_layout, config.document_separator
    if separator == "auto" and _is_wikitext(source.head):
        separator = _WIKITEXT
    if layout == "auto":
        if separator not in ("line", _WIKITEXT) and _is_wrapped(blocks):
            layout = "wrapped"
        else:
            layout = "sentence" if _is_sentences(blocks, config.language) else "paragraph"
    if separator == "auto":
        separator = _guess_separator(source, blocks, layout == "wrapped", files)
    source.guesses.update(line_layout=layout, document_separator=separator)
    paragraphs = _join_lines(source, layout, separator)
    yield from _split_at_titles(filter(None, paragraphs)) if separator == _WIKITEXT else paragraphs


def _join_lines(source: Source, layout: str, separator: str) -> Paragraphs:
    pending, in_line = "", False  # an unfinished paragraph; whether the last fragment was cut
    for _, line in source.lines(whole=False):
        blank, ends = not in_line and line.isspace(), line.endswith("\n")
        if pending and not in_line and not blank:
            pending, line = pending.rstrip(), line.lstrip()
            if not _UNSPACED_PAIR.match(pending[-1:] + line[:1]):
                pending += " "
        pending, in_line = pending + line, not ends
        if blank or (ends and (layout != "wrapped" or separator == "line")):
            yield pending
            pending = ""
            if separator == "line" or (blank and separator == "blank_line"):
                yield None
        elif len(pending) > _LONGEST_PARAGRAPH:
            cut = last_break(pending, len(pending) - 1)
            yield pending[:cut]
            pending = pending[cut:]
    yield pending

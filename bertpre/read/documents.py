"""Reads a file of any format as paragraphs, and finds where its documents end."""

import collections
import html
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator

from bertpre.config import CorpusConfig
from bertpre.read.columns import Row, cell, choose_corpus_columns, text_of
from bertpre.read.content import LOGS, SEQUENCES, SMILES, content_of
from bertpre.read.records import fasta_parts
from bertpre.read.sources import MAX_RECORD_CHARACTERS, Source
from bertpre.read.tables import DOC_OPENS, Table
from bertpre.read.text import UNSPACED, last_break, split_sentences

# What every format's reader yields: paragraphs, and None where a document ends. They have their
# line ends, so that with `as_written` they join into the document.
Paragraphs = Iterator[str | None]
_WIKITEXT = "title (WikiText)"
_WIKITEXT_TITLE = re.compile(r" ?= [^=].* =\s*$")  # a section's heading has more: ` = = A = = `
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z][a-zA-Z0-9]{1,30});")

_DOCUMENT_CHARACTERS = 1000  # lines this long are documents, not paragraphs
_DOCUMENT_FILE_BYTES = 1 << 19
_LONGEST_PARAGRAPH = 1 << 17
_SENTENCE_END = re.compile(r"[.!?。！？…:][\"'”’)\]」』]*$")
_SPEECH = re.compile(r"\s*[\"“‘«「—]")
_UNSPACED_PAIR = re.compile(f"[{UNSPACED}、。，]{{2}}")
_HANGUL_PAIR = re.compile("[가-힣]{2}")
_CODE_SUFFIX = re.compile(
    r"\.(py|[ch](pp)?|cc|cs|java|kt|scala|[jt]sx?|go|rs|rb|php|swift|sh|sql|r|lua|css|ya?ml|toml)"
)


def read_paragraphs(
    source: Source, config: CorpusConfig, files: int, as_written: bool = False
) -> Paragraphs:
    """By the first paragraph, `source.guesses` has the layout, and any content but prose."""
    table = Table.of_source(source, "input_file")
    if table.format == "text":
        return _read_plain_text(source, config, files, as_written)
    if table.format == "wikiextractor":
        paragraphs = _read_wiki_docs(source)
    elif table.format == "fasta":
        paragraphs = _read_fasta(source)
    else:
        paragraphs = _read_table(source, table, config)
    if config.document_separator == "file":
        return ("\n" if paragraph is None else paragraph for paragraph in paragraphs)
    return paragraphs


def _guess_layout(source: Source, texts: Iterable[str], layout: str) -> str:
    """`layout` as it was, unless the texts are not prose."""
    content = content_of(texts) if layout in ("auto", "sequence") else ""
    if layout == "sequence" and content in ("", LOGS):
        content = SEQUENCES
    if content:
        layout = "sentence" if content == LOGS else "sequence"
        source.guesses.update(content=content, line_layout=layout)
    return layout


def _read_fasta(source: Source) -> Paragraphs:
    _guess_layout(source, (x for x in source.head if not x.startswith((">", ";"))), "sequence")
    for number, parts in itertools.groupby(fasta_parts(source), lambda x: x[0]):
        is_empty = True
        for *_, letters in parts:
            is_empty &= not letters
            yield letters
        if is_empty:
            source.drop("records with no sequence", number)
        yield None


def _without_names(source: Source) -> Paragraphs:
    """A .smi file has a molecule on each line, and then its name."""
    for number, line in source.lines(whole=True):
        if len(words := line.split()) > 1:
            source.drop("names after SMILES", number)
        yield from [*words[:1], None]


def _article(source: Source, title: str, lines: Iterable[str]) -> Paragraphs:
    """WikiExtractor escapes text, sometimes twice, and writes a bare title for a redirect."""

    def unescape(text: str) -> str:
        return _ENTITY.sub(lambda match: html.unescape(f"&{match[1]};"), text).strip()

    paragraphs = [unescape(line) for line in lines if line.strip()]
    if paragraphs in ([], [unescape(title)]):
        source.drop("empty articles")
    else:
        yield from "\n".join(paragraphs).splitlines(keepends=True)
        yield None


def _read_wiki_docs(source: Source) -> Paragraphs:
    title, lines, size, in_article = "", list[str](), 0, False
    for number, line in source.lines(whole=True):
        opens = line.startswith("<doc") and DOC_OPENS.match(line)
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


def _read_table(source: Source, table: Table, config: CorpusConfig) -> Paragraphs:
    rows, first = table.stream(), table.peek
    if not first:
        return
    is_wiki = table.format == "jsonl" and {"id", "url", "title", "text"} <= first[0].keys()
    if is_wiki and "curid=" in str(first[0]["url"]) and not source.config.text_column:
        source.guesses["text_column"] = "text (WikiExtractor)"
        for _, row in rows:
            lines = text_of(row.get("text")).split("\n")
            yield from _article(source, text_of(row.get("title")), lines)
        return
    columns = choose_corpus_columns(table)
    source.guesses["text_column"] = ",".join(columns)

    def cells_in(row: Row) -> list[str]:
        return [text_of(cell(row, column)) for column in columns]

    def text_in(row: Row) -> str:
        return "\n".join(cells_in(row))

    layout = _guess_layout(source, (x for row in first for x in cells_in(row)), config.line_layout)
    if config.document_separator == "auto" and _is_wikitext([text_in(row) for row in first]):
        source.guesses["document_separator"] = _WIKITEXT  # the Hub's copy has a row for each line
        yield from _split_at_titles(text_in(row).removesuffix("\n") + "\n" for _, row in rows)
        return
    for number, row in rows:
        # Two sequences of a row would otherwise run together.
        parts = cells_in(row) if layout == "sequence" else [text_in(row)]
        texts = [x for x in parts if x.strip()]
        for text in texts:
            yield from text.splitlines(keepends=True)
            yield None
        if not texts:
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


def _runs_on(line: str, width: int) -> bool:
    line = line.strip()
    return 0.75 * width <= len(line) <= 1.2 * width and not _SENTENCE_END.search(line)


def _page_width(blocks: list[list[str]]) -> int:
    """Of text from a PDF or HWP page, whose blank lines do not mark paragraphs; otherwise 0.

    Its full lines run on into a line that ends the sentence. Headlines and logs never do.
    """
    lines = [line for block in blocks for line in block]
    width = sorted(map(len, lines))[int(0.9 * (len(lines) - 1))] if lines else 0
    after = [b for a, b in itertools.pairwise(lines) if _runs_on(a, width)]
    lasts = [bool(_SENTENCE_END.search(line)) for line in after if not _runs_on(line, width)]
    is_page = len(after) >= 0.25 * len(lines) and sum(lasts) >= max(3, 0.8 * len(lasts))
    return width if is_page and 20 <= width <= 160 else 0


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


def _is_code(source: Source, blocks: list[list[str]]) -> bool:
    """By its name, or by its levels of indentation, of which prose has one at most."""
    depths = [len(line) - len(line.lstrip(" \t")) for block in blocks for line in block]
    levels = [n for depth, n in collections.Counter(depths).items() if depth and n > 1]
    is_nested = len(levels) > 1 and sum(levels) - max(levels) > 0.1 * len(depths)
    return is_nested or any(_CODE_SUFFIX.fullmatch(x.lower()) for x in source.path.suffixes[-1:])


def _read_plain_text(
    source: Source, config: CorpusConfig, files: int, as_written: bool
) -> Paragraphs:
    """`files` counts the input's files: many small ones are taken for a document each."""
    blocks = _blocks(source.head)
    layout = _guess_layout(source, source.head, config.line_layout)
    separator = config.document_separator
    if layout == "auto" and ".smi" in map(str.lower, source.path.suffixes):
        source.guesses.update(content=SMILES, line_layout="sequence", document_separator="line")
        yield from _without_names(source)
        return
    if separator == "auto" and layout == "sequence":
        separator = "line"
    if separator == "auto" and _is_wikitext(source.head):
        separator = _WIKITEXT
    if separator == "auto" and as_written and _is_code(source, blocks):
        separator = "file"  # its blank lines end no document
    may_wrap = layout in ("auto", "wrapped") and separator not in ("line", _WIKITEXT)
    width = _page_width(blocks) if may_wrap and not _is_wrapped(blocks) else 0
    if layout == "auto":
        if width or (may_wrap and _is_wrapped(blocks)):
            layout = "wrapped"
        else:
            layout = "sentence" if _is_sentences(blocks, config.language) else "paragraph"
    if separator == "auto":
        separator = _guess_separator(source, blocks, layout == "wrapped", files)
    if as_written and layout == "wrapped" and config.line_layout == "auto":
        layout, width = "paragraph", 0  # lines are joined only on request
    source.guesses.update(line_layout=layout, document_separator=separator)
    paragraphs = _join_lines(source, layout, separator, width)
    if separator in ("line", "blank_line"):
        paragraphs = _without_last_line_end(paragraphs)
    yield from _split_at_titles(filter(None, paragraphs)) if separator == _WIKITEXT else paragraphs


def _without_last_line_end(paragraphs: Paragraphs) -> Paragraphs:
    """The line ends that separate documents are part of none."""
    waiting = ""
    for paragraph in paragraphs:
        if paragraph is None:
            waiting = ""
            yield None
        elif text := paragraph.rstrip("\n") if paragraph.strip() else "":
            yield waiting + text
            waiting = paragraph[len(text) :]
        else:
            waiting += paragraph


def _join_lines(source: Source, layout: str, separator: str, width: int) -> Paragraphs:
    """On a page of some `width`, only a line that runs on is joined, and across blank lines too."""
    # Korean may be wrapped in mid-word. Such a file keeps its spaces at the ends of lines.
    pairs = itertools.pairwise(x for x in source.head if x.strip() and layout == "wrapped")
    edges = [" " in a[-2:] + b[0] for a, b in pairs if not _SENTENCE_END.search(a.rstrip())]
    keeps_spaces = 0.1 * len(edges) < sum(edges) < 0.9 * len(edges)
    pending, in_line = "", False  # an unfinished paragraph; whether the last fragment was cut
    for _, line in source.lines(whole=False):
        blank, ends = not in_line and line.isspace(), line.endswith("\n")
        if blank and width and pending:
            continue
        joins = _runs_on(line, width) if width else layout == "wrapped" and separator != "line"
        if pending and not in_line and not blank:
            is_in_word = keeps_spaces and _HANGUL_PAIR.match(pending[-2:-1] + line[:1])
            pending, line = pending.rstrip(), line.lstrip()
            if not is_in_word and not _UNSPACED_PAIR.match(pending[-1:] + line[:1]):
                pending += " "
        pending, in_line = pending + line, not ends
        if blank or (ends and not joins):
            yield pending
            pending = ""
            if separator == "line" or (blank and separator == "blank_line"):
                yield None
        elif len(pending) > _LONGEST_PARAGRAPH:
            cut = last_break(pending, len(pending) - 1)
            yield pending[:cut]
            pending = pending[cut:]
    yield pending

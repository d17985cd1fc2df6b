"""Reads plain text: works out what ends a paragraph, and what ends a document."""

import itertools
import re
import statistics
from collections.abc import Iterator

from bertpre.config import CorpusConfig
from bertpre.corpus.sentences import UNSPACED, last_break, split_sentences
from bertpre.corpus.source import Source

# What every format's reader yields: paragraphs, and None where a document ends.
Paragraphs = Iterator[str | None]

_DOCUMENT_CHARACTERS = 1000  # lines this long are documents, not paragraphs
_DOCUMENT_FILE_BYTES = 1 << 19
_LONGEST_PARAGRAPH = 1 << 17
_SENTENCE_END = re.compile(r"[.!?。！？…:][\"'”’)\]」』]*$")
_SPEECH = re.compile(r"\s*[\"“‘«「—]")
_UNSPACED_PAIR = re.compile(f"[{UNSPACED}、。，]{{2}}")


def _blocks(head: list[str]) -> list[list[str]]:
    """Runs of lines between blank lines."""
    runs = itertools.groupby((line.rstrip() for line in head), key=bool)
    return [list(lines) for filled, lines in runs if filled]


def _is_wrapped(blocks: list[list[str]]) -> bool:
    """Wrapped lines crowd just under one width, and mostly stop in mid-sentence."""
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
    """Lines that someone has split already, in which the splitter finds little more to do."""
    lines = [line for block in blocks for line in block][:300]
    finished = [line for line in lines if _SENTENCE_END.search(line)]
    if len(finished) < max(20, 0.8 * len(lines), 3 * min(len(blocks), 50)):
        return False
    return sum(len(split_sentences(line[:2000], language)) for line in finished) <= 1.2 * len(
        finished
    )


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


def read_plain_text(source: Source, config: CorpusConfig, files: int) -> Paragraphs:
    """`files` counts the input's files: many small ones are taken for a document each."""
    blocks = _blocks(source.head)
    layout, separator = config.line_layout, config.document_separator
    if layout == "auto":
        layout = "sentence" if _is_sentences(blocks, config.language) else "paragraph"
        layout = "wrapped" if separator != "line" and _is_wrapped(blocks) else layout
    if separator == "auto":
        separator = _guess_separator(source, blocks, layout == "wrapped", files)
    source.guesses.update(line_layout=layout, document_separator=separator)

    pending, in_line = "", False  # an unfinished paragraph; whether the last fragment was cut
    for _, line in source.lines(whole=False):
        blank, ends = not in_line and line.isspace(), line.endswith("\n")
        if pending and not in_line and not blank:
            pending, line = pending.rstrip(), line.lstrip()
            pending += "" if _UNSPACED_PAIR.match(pending[-1:] + line[:1]) else " "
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

"""Reads a word or a character on each line: CoNLL columns, CoNLL-U and their CSV forms."""

import collections
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bertpre.errors import UserError
from bertpre.read.columns import NAMES, find_column, find_name
from bertpre.read.delimited import word_cells, word_delimiter
from bertpre.read.sources import Source
from bertpre.read.tables import warn_of
from bertpre.tasks.tags import are_entity_tags, parse_tag

log = logging.getLogger(__name__)

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_COMMENT = re.compile(r"#+ +[^\t ]")
_LINES_ABOVE_A_HEADER = 10


class Sentence(NamedTuple):
    """Words and tags as a file has them."""

    words: list[str]
    tags: list[str]
    places: list[str]  # of each word


class WordLines(NamedTuple):
    """The layout of such a file."""

    delimiter: str  # a space stands for any run of spaces and tabs
    names: tuple[str, ...]  # of the columns; their numbers, without a header
    header_line: int  # 0 without a header
    word: int
    tag: int
    sentence: int | None  # the column that numbers the sentences
    is_certain: bool  # that this is no table of texts and their classes


def _ends_sentence(cells: list[str]) -> bool:
    return not cells or cells[0].upper().startswith("-DOCSTART-")


def find_layout(
    source: Source, label_column: str = "", last_of: set[str] | None = None
) -> WordLines | None:
    """Guesses from the first lines. None if they are not in columns."""
    sample = [x for x in source.head[:500] if not x.upper().startswith(("#", "-DOCSTART-"))]
    delimiter = word_delimiter(source, sample)
    lines = [(n, word_cells(x, delimiter)) for n, x in enumerate(source.head, 1) if x[:1] != "#"]
    filled = [(n, cells) for n, cells in lines if not _ends_sentence(cells)]
    header_line, names = next(
        (
            (n, tuple(cell.strip() for cell in cells))
            for n, cells in filled[:_LINES_ABOVE_A_HEADER]
            if find_name(cells, (*NAMES["words"], "text")) and find_name(cells, NAMES["tags"])
            if not any(map(parse_tag, cells))
        ),
        (0, ()),
    )
    below = [cells for n, cells in filled if n > header_line]
    widths = collections.Counter(len(cells) for cells in below if len(cells) > 1)
    if not widths:
        return None
    width = widths.most_common(1)[0][0]
    rows = [[cell.strip() for cell in cells] for cells in below if len(cells) == width]
    columns = list(zip(*rows, strict=True))
    is_numbered = width > 2 and all(map(_CONLLU_ID.fullmatch, columns[0]))
    if len(names) < width:
        is_conllu = is_numbered and width == len(_CONLLU)
        names = _CONLLU if is_conllu else tuple(str(n) for n in range(1, width + 1))
    names = names[:width]

    def place(*usual: str) -> int | None:
        name = find_name(names, usual)
        return None if name is None else names.index(name)

    def chosen(name: str, flag: str) -> int:
        if name in map(str, range(1, width + 1)):
            return int(name) - 1
        return names.index(find_column(source.name, names, name, flag))

    entity_columns = [index for index, column in enumerate(columns) if are_entity_tags(column)]
    tag = chosen(label_column, "label_column") if label_column else place(*NAMES["tags"])
    if tag is None:
        tag = _entity_column(columns, entity_columns, last_of) if entity_columns else width - 1
    given = source.config.text_column
    word = chosen(given, "text_column") if given else place(*NAMES["words"], "text")
    if word is None:
        word = 1 if tag == 0 or (is_numbered and tag > 1) else 0
    sentence = place(*NAMES["sentence_id"])
    breaks = sum(n + 1 < following for (n, _), (following, _) in itertools.pairwise(filled))
    has_sentences = sentence is not None or len(rows) / 100 <= breaks <= len(rows) / 3
    are_words = sum(" " not in cell for cell in columns[word]) > 0.95 * len(below)
    tags = set(columns[tag])
    are_plain_tags = 3 <= len(tags) <= 0.7 * len(rows) and not any(x[-1:].isdigit() for x in tags)
    is_certain = names == _CONLLU or (
        are_words and (tag in entity_columns or (has_sentences and are_plain_tags))
    )
    return WordLines(delimiter, names, header_line, word, tag, sentence, is_certain)


def _entity_column(
    columns: Sequence[Sequence[str]], entity_columns: list[int], last_of: set[str] | None
) -> int:
    """The last column of entities, as in CoNLL-2003, unless they nest in an earlier one's."""
    types = {i: {(parse_tag(x) or ("", ""))[1] for x in columns[i]} - {""} for i in entity_columns}
    last = entity_columns[-1]
    if last_of:  # in this file, the column of those types may have nothing but O
        empty = [i for i, column in enumerate(columns) if set(column) == {"O"}]
        return last if types[last] <= last_of else max([last, *empty])
    return next(i for i in entity_columns if types[i] & types[last])


def read_word_lines(source: Source, layout: WordLines) -> list[Sentence]:
    if len(layout.names) > 2:
        word, tag = layout.names[layout.word], layout.names[layout.tag]
        log.info("%s: the words are in column %s, and the tags in %s.", source.name, word, tag)
    sentences = [Sentence([], [], [])]
    current_id = ""
    for number, cells in _word_rows(source, layout):
        new_id = cells[layout.sentence].strip() if cells and layout.sentence is not None else ""
        if (not cells or new_id not in ("", current_id)) and sentences[-1].words:
            sentences.append(Sentence([], [], []))
        current_id = new_id or current_id
        if cells:
            sentences[-1].words.append(cells[layout.word])
            sentences[-1].tags.append(cells[layout.tag].strip())
            sentences[-1].places.append(f"{source.name}, line {number}")
    source.refuse_damage()  # a word has lost bytes, or is lost
    return [sentence for sentence in sentences if sentence.words]


def _word_rows(source: Source, layout: WordLines) -> Iterator[tuple[int, list[str]]]:
    """Each word's cells, and no cells where a sentence ends."""
    width, titles, in_sentence = len(layout.names), [], False
    for number, line in source.lines(whole=True):
        cells = word_cells(line, layout.delimiter)
        if _ends_sentence(cells):
            in_sentence = False
            yield number, []
        elif line.startswith("#") and _is_comment(line, cells, layout, in_sentence):
            continue
        elif number < layout.header_line:
            titles.append(f"{source.name}, line {number}")
        elif layout.header_line and tuple(x.strip() for x in cells[:width]) == layout.names:
            continue
        elif len(cells) != width:
            raise UserError(
                f"{source.name}, line {number}: {line.strip()[:60]!r} does not have the {width} "
                "columns of the other lines. Give each word its tag, and begin a comment with '# '."
            )
        elif layout.names != _CONLLU or not re.fullmatch(r"\d+[-.]\d+", cells[0]):
            in_sentence = True  # CoNLL-U's 3-4 repeats two words, and its 3.1 is not in the text
            yield number, cells
    warn_of("Lines above the header are left out", titles)


def _is_comment(line: str, cells: list[str], layout: WordLines, in_sentence: bool) -> bool:
    """`#` and `#hashtag` are words too."""
    if len(cells) != len(layout.names):
        return not in_sentence or bool(_COMMENT.match(line))
    if layout.delimiter != " ":
        return bool(_COMMENT.match(line)) or layout.names == _CONLLU
    tag = cells[layout.tag]
    is_tag = bool(parse_tag(tag)) or not any(map(str.islower, tag))
    return bool(_COMMENT.match(line)) and not in_sentence and ("=" in cells or not is_tag)

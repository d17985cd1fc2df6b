"""Files with a word or a character on each line: CoNLL columns, CoNLL-U and their CSV forms."""

import collections
import csv
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator

from bertpre.corpus.source import Source
from bertpre.dataset.fields import find_name, warn_of
from bertpre.dataset.spans import Sentence, are_entity_tags, parse_tag
from bertpre.errors import UserError

log = logging.getLogger(__name__)

WORD_NAMES = ("tokens", "token", "words", "word", "form", "chars", "char")
TAG_NAMES = (
    *("ner_tags", "ner_tag", "ne_tag", "ner", "tags", "tag", "labels", "label", "iob", "bio"),
    *("upos", "pos_tags", "pos_tag", "pos"),
)
_SENTENCE_NAMES = ("sentence #", "sentence_id", "sent_id", "sentence_idx", "sentence")
_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_COMMENT = re.compile(r"#+ +[^\t ]")
_LINES_ABOVE_A_HEADER = 10


@dataclasses.dataclass(frozen=True)
class Layout:
    delimiter: str  # a space stands for any run of spaces and tabs
    names: tuple[str, ...]  # of the columns; their numbers, without a header
    header_line: int  # 0 without a header
    word: int
    tag: int
    sentence: int | None  # the column that numbers the sentences
    is_certain: bool  # that this is no table of texts and their classes


def _cells(line: str, delimiter: str) -> list[str]:
    """Without the empty cells at the end. A space may be a word, so none are stripped."""
    line = line.rstrip("\n")
    if delimiter == " ":
        cells = re.split(r"[ \t]+", line.strip(" \t"))
        if len(cells) == 1 and line.startswith("  "):
            cells.insert(0, " ")
    elif delimiter != "\t" and '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter))
    else:
        cells = line.split(delimiter)
        # A spreadsheet quotes a quote, or every cell.
        if cells[0] == '""""' or (cells[1:] and all(re.fullmatch(r'".*"', x) for x in cells)):
            cells = [re.sub(r'^"(.*)"$', r"\1", cell).replace('""', '"') for cell in cells]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _ends_sentence(cells: list[str]) -> bool:
    return not cells or cells[0].upper().startswith("-DOCSTART-")


def _find_delimiter(source: Source) -> str:
    """The one that gives most lines the same number of columns. Spaces are tried last."""
    if source.config.delimiter:
        return source.config.delimiter.replace("\\t", "\t")
    lines = [line for line in source.head[:500] if not line.startswith("#")]

    def regular_lines(delimiter: str) -> float:
        widths = collections.Counter(len(_cells(line, delimiter)) for line in lines)
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most * {"\t": 1.0, " ": 0.99}.get(delimiter, 0.995)

    return max("\t,;| ", key=regular_lines)


def find_layout(source: Source, label_column: str = "") -> Layout | None:
    """Guesses from the first lines. None if they are not in columns."""
    delimiter = _find_delimiter(source)
    lines = [(n, _cells(x, delimiter)) for n, x in enumerate(source.head, 1) if x[:1] != "#"]
    filled = [(n, cells) for n, cells in lines if not _ends_sentence(cells)]
    header_line, names = next(
        (
            (n, tuple(cell.strip() for cell in cells))
            for n, cells in filled[:_LINES_ABOVE_A_HEADER]
            if find_name(cells, (*WORD_NAMES, "text")) and find_name(cells, TAG_NAMES)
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
        if (found := place(name)) is None:
            raise UserError(
                f"{source.path} has no column {name!r}. Set --{flag} to one of: {', '.join(names)}."
            )
        return found

    entity_columns = [index for index, column in enumerate(columns) if are_entity_tags(column)]
    tag = chosen(label_column, "label_column") if label_column else place(*TAG_NAMES)
    if tag is None:
        tag = entity_columns[-1] if entity_columns else width - 1
    given = source.config.text_column
    word = chosen(given, "text_column") if given else place(*WORD_NAMES, "text")
    if word is None:
        word = 1 if tag == 0 or (is_numbered and tag > 1) else 0
    sentence = place(*_SENTENCE_NAMES)
    breaks = sum(n + 1 < following for (n, _), (following, _) in itertools.pairwise(filled))
    has_sentences = sentence is not None or len(rows) / 100 <= breaks <= len(rows) / 3
    are_words = sum(" " not in cell for cell in columns[word]) > 0.95 * len(below)
    tags = set(columns[tag])
    are_plain_tags = 3 <= len(tags) <= 0.7 * len(rows) and not any(x[-1:].isdigit() for x in tags)
    is_certain = names == _CONLLU or (
        are_words and (tag in entity_columns or (has_sentences and are_plain_tags))
    )
    return Layout(delimiter, names, header_line, word, tag, sentence, is_certain)


def read_sentences(source: Source, layout: Layout) -> list[Sentence]:
    if len(layout.names) > 2:
        word, tag = layout.names[layout.word], layout.names[layout.tag]
        log.info("%s: the words are in column %s, and the tags in %s.", source.path, word, tag)
    sentences = [Sentence([], [], [])]
    current_id = ""
    for number, cells in _rows(source, layout):
        new_id = cells[layout.sentence].strip() if cells and layout.sentence is not None else ""
        if (not cells or new_id not in ("", current_id)) and sentences[-1].words:
            sentences.append(Sentence([], [], []))
        current_id = new_id or current_id
        if cells:
            sentences[-1].words.append(cells[layout.word])
            sentences[-1].tags.append(cells[layout.tag].strip())
            sentences[-1].places.append(f"{source.path}, line {number}")
    for reason, count in source.dropped.items():  # a word has lost bytes, or is lost
        line = source.first_dropped.get(reason)
        raise UserError(f"{source.path} has {count} {reason}, the first at line {line}. Fix them.")
    return [sentence for sentence in sentences if sentence.words]


def _rows(source: Source, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each word's cells, and no cells where a sentence ends."""
    width, titles, in_sentence = len(layout.names), [], False
    for number, line in source.lines(whole=True):
        cells = _cells(line, layout.delimiter)
        if _ends_sentence(cells):
            in_sentence = False
            yield number, []
        elif line.startswith("#") and _is_comment(line, cells, layout, in_sentence):
            continue
        elif number < layout.header_line:
            titles.append(f"{source.path}, line {number}")
        elif layout.header_line and tuple(x.strip() for x in cells[:width]) == layout.names:
            continue
        elif len(cells) != width:
            raise UserError(
                f"{source.path}, line {number}: {line.strip()[:60]!r} does not have the {width} "
                "columns of the other lines. Give each word its tag, and begin a comment with '# '."
            )
        elif layout.names != _CONLLU or not re.fullmatch(r"\d+[-.]\d+", cells[0]):
            in_sentence = True  # CoNLL-U's 3-4 repeats two words, and its 3.1 is not in the text
            yield number, cells
    warn_of("Lines above the header are left out", titles)


def _is_comment(line: str, cells: list[str], layout: Layout, in_sentence: bool) -> bool:
    """`#` and `#hashtag` are words too."""
    if len(cells) != len(layout.names):
        return not in_sentence or bool(_COMMENT.match(line))
    if layout.delimiter != " ":
        return bool(_COMMENT.match(line)) or layout.names == _CONLLU
    tag = cells[layout.tag]
    is_tag = bool(parse_tag(tag)) or not any(map(str.islower, tag))
    return bool(_COMMENT.match(line)) and not in_sentence and ("=" in cells or not is_tag)

"""Reads tagged text as character spans: from a word a line, lists of words and tags, or spans."""

import collections
import dataclasses
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertpre.config import ReadingConfig
from bertpre.errors import UserError
from bertpre.read.columns import (
    NAMES,
    Row,
    field,
    find_column,
    find_name,
    nested,
    single_labels,
    text_of,
    whole_number,
)
from bertpre.read.delimited import word_cells, word_delimiter
from bertpre.read.sources import Source
from bertpre.read.tables import Table, warn_of
from bertpre.read.text import UNSPACED, split_words

log = logging.getLogger(__name__)


_OUTSIDE = {"O", "o", "-", "_"}
_PREFIXED = re.compile(r"(?P<role>[BIESLUM])(?:[-_](?P<type>\S.*))?", re.IGNORECASE | re.ASCII)
_SUFFIXED = re.compile(r"(?P<type>\S.*)[-_](?P<role>[BIES])")
_SAME_ROLE = {"L": "E", "U": "S", "M": "I"}  # BILOU and BMES are BIOES by other letters
_UNSPACED_PAIR = re.compile(f"[{UNSPACED}、。，「」！？]{{2}}")
_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_COMMENT = re.compile(r"#+ +[^\t ]")
_BROKEN_LIST = re.compile(r"""\[["']\S*["'],\s["']""")
_LINES_ABOVE_A_HEADER = 10
# Where Label Studio's flat exports and doccano say who finished a row.
_ANNOTATORS = ("annotator", "annotation_id", "annotation_approver")


class Span(NamedTuple):
    start: int
    end: int
    type: str


class TaggedText(NamedTuple):
    text: str
    spans: list[Span]  # in order, and never overlapping
    words: list[tuple[int, int]] | None  # None if the file has raw text, or a character a line
    where: str  # the file and the line


class TaggedFile(NamedTuple):
    texts: list[TaggedText]
    is_plain: bool  # each word has a tag of its own, such as its part of speech
    columns: Sequence[str] = ()  # of a file that has a column of tags
    tag_column: str = ""


class _Sentence(NamedTuple):
    """Words and tags as a file has them."""

    words: list[str]
    tags: list[str]
    places: list[str]  # of each word


def parse_tag(tag: str) -> tuple[str, str] | None:
    """The role, one of BIOES, and the entity type. None for a tag of no such scheme."""
    if tag in _OUTSIDE:
        return "O", ""
    if match := _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag):
        role = match["role"].upper()
        return _SAME_ROLE.get(role, role), match["type"] or "ENTITY"
    return None


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Whether nearly all tags are of an IOB scheme, and some of them name a type."""
    counts = collections.Counter(tags)
    known = [tag for tag in counts if parse_tag(tag)]
    return sum(map(counts.__getitem__, known)) > 0.8 * len(tags) and any(len(x) > 2 for x in known)


def chunks(tags: Sequence[tuple[str, str]]) -> list[Span]:
    """Entities as ranges of words. As in conlleval, an I- tag that continues nothing begins one."""
    found: list[Span] = []
    is_open = False
    for index, (role, kind) in enumerate(tags):
        if is_open and role in "IE" and found[-1].type == kind:
            found[-1] = found[-1]._replace(end=index + 1)
        elif role != "O":
            found.append(Span(index, index + 1, kind))
        is_open = role in "BI"
    return found


def _without_spaces(text: str, span: Span) -> Span:
    part = text[span.start : span.end]
    start = span.end - len(part.lstrip())
    return Span(start, start + len(part.strip()), span.type)


def _from_sentences(sentences: list[_Sentence]) -> TaggedFile:
    """Works out the scheme from all the tags, and joins each sentence's words into a text."""
    meanings, is_plain = _meanings(sentences)
    by_character = not is_plain and _are_characters([x.words for x in sentences])
    texts, blank = [], []
    for sentence in sentences:
        text, places = _join(sentence.words, by_character)
        spans = []
        for first, last, kind in chunks([meanings[tag] for tag in sentence.tags]):
            span = _without_spaces(text, Span(places[first][0], places[last - 1][1], kind))
            if span.start < span.end:
                spans.append(span)
            else:
                blank.append(sentence.places[first])
        filled = None if by_character else [(start, end) for start, end in places if start < end]
        texts.append(TaggedText(text, spans, filled, sentence.places[0]))
    warn_of("Tags on nothing but white space are left out", blank)
    return TaggedFile(texts, is_plain)


def _are_characters(sentences: Sequence[list[str]]) -> bool:
    lengths = [len(word) for words in sentences for word in words]
    return sum(length <= 1 for length in lengths) > 0.98 * len(lengths)


def join_words(sentences: Sequence[list[str]]) -> list[str]:
    """Into the texts that training makes of them."""
    by_character = _are_characters(sentences)
    return [_join(words, by_character)[0] for words in sentences]


def _join(words: list[str], by_character: bool) -> tuple[str, list[tuple[int, int]]]:
    """Chinese, Japanese and Thai words get no space between them, as raw text will have none."""
    parts, places, length = [""], [], 0
    for given in words:
        word = (given or " ") if by_character else given.strip()
        joins = by_character or not length or _UNSPACED_PAIR.match(parts[-1][-1:] + word[:1])
        if word:
            parts.append(word if joins else f" {word}")
            length += len(parts[-1])
        places.append((length - len(word), length))
    return "".join(parts), places


def _meanings(sentences: list[_Sentence]) -> tuple[dict[str, tuple[str, str]], bool]:
    """Each tag's role and type, and whether the tags are plain."""
    counts = collections.Counter(tag for sentence in sentences for tag in sentence.tags)

    def first_place(tag: str) -> str:
        return next(x.places[x.tags.index(tag)] for x in sentences if tag in x.tags)

    if "" in counts:
        raise UserError(f"{first_place('')}: a word has no tag. Tag it, with O if it is no entity.")
    parsed = {tag: meaning for tag in counts if (meaning := parse_tag(tag))}
    unknown = [tag for tag in counts if tag not in parsed]
    typed = sum(counts[tag] for tag in parsed if len(tag) > 2)
    is_mostly_outside = counts.most_common(1)[0][0] in ("O", "o")
    if all(tag.isdigit() for tag in counts):
        raise UserError(
            f"{sentences[0].places[0]}: the tags are numbers, which do not say where an entity "
            "begins. Save their names, such as B-PER. In `datasets`, they are "
            "`features[column].feature.names`."
        )
    if unknown and (typed >= sum(counts[x] for x in unknown) or (typed and is_mostly_outside)):
        raise UserError(
            f"{first_place(unknown[0])}: {unknown[0][:40]!r} is not a tag like the others. "
            "Write O, or a prefix and a type, such as B-PER."
        )
    if unknown and not is_mostly_outside:
        return {tag: ("S", tag) for tag in counts}, True
    if unknown:  # the IO scheme: a run of words of one type is an entity
        parsed = {tag: ("O", "") if tag in _OUTSIDE else ("I", tag) for tag in counts}
    spelling: dict[str, str] = {}
    respelled = []
    for tag, _ in counts.most_common():
        role, kind = parsed[tag]
        usual = spelling.setdefault(kind.casefold(), kind)
        if usual != kind:
            parsed[tag] = role, usual
            respelled.append(f"{kind} as {usual} at {first_place(tag)}")
    warn_of("Types that differ only in case are read as one", respelled)
    return parsed, False


@dataclasses.dataclass(frozen=True)
class _WordLines:
    """A word or a character on each line: CoNLL columns, CoNLL-U and their CSV forms."""

    delimiter: str  # a space stands for any run of spaces and tabs
    names: tuple[str, ...]  # of the columns; their numbers, without a header
    header_line: int  # 0 without a header
    word: int
    tag: int
    sentence: int | None  # the column that numbers the sentences
    is_certain: bool  # that this is no table of texts and their classes


def _ends_sentence(cells: list[str]) -> bool:
    return not cells or cells[0].upper().startswith("-DOCSTART-")


def _find_layout(
    source: Source, label_column: str = "", last_of: set[str] | None = None
) -> _WordLines | None:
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
    return _WordLines(delimiter, names, header_line, word, tag, sentence, is_certain)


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


def _read_word_lines(source: Source, layout: _WordLines) -> list[_Sentence]:
    if len(layout.names) > 2:
        word, tag = layout.names[layout.word], layout.names[layout.tag]
        log.info("%s: the words are in column %s, and the tags in %s.", source.name, word, tag)
    sentences = [_Sentence([], [], [])]
    current_id = ""
    for number, cells in _word_rows(source, layout):
        new_id = cells[layout.sentence].strip() if cells and layout.sentence is not None else ""
        if (not cells or new_id not in ("", current_id)) and sentences[-1].words:
            sentences.append(_Sentence([], [], []))
        current_id = new_id or current_id
        if cells:
            sentences[-1].words.append(cells[layout.word])
            sentences[-1].tags.append(cells[layout.tag].strip())
            sentences[-1].places.append(f"{source.name}, line {number}")
    source.refuse_damage()  # a word has lost bytes, or is lost
    return [sentence for sentence in sentences if sentence.words]


def _word_rows(source: Source, layout: _WordLines) -> Iterator[tuple[int, list[str]]]:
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


def _is_comment(line: str, cells: list[str], layout: _WordLines, in_sentence: bool) -> bool:
    """`#` and `#hashtag` are words too."""
    if len(cells) != len(layout.names):
        return not in_sentence or bool(_COMMENT.match(line))
    if layout.delimiter != " ":
        return bool(_COMMENT.match(line)) or layout.names == _CONLLU
    tag = cells[layout.tag]
    is_tag = bool(parse_tag(tag)) or not any(map(str.islower, tag))
    return bool(_COMMENT.match(line)) and not in_sentence and ("=" in cells or not is_tag)


def _word_lines(table: Table, label_column: str = "") -> _WordLines | None:
    """None for a file with a row for each text."""
    is_records = table.format in ("json", "jsonl", "parquet")
    if not table.source or is_records or _row_kind(table.peek, table.config, label_column):
        return None
    cells = (nested(field(row, *NAMES["spans"], *NAMES["tags"])) for row in table.peek)
    has_lists = any(isinstance(x, list) for x in cells)
    return None if has_lists else _find_layout(table.source, label_column)


def has_a_word_on_each_line(table: Table) -> bool:
    try:
        return bool((layout := _word_lines(table)) and layout.is_certain)
    except UserError:  # --text_column names a column of a table of texts, whose reader knows it
        return False


def is_of_whole_texts(table: Table, label_column: str) -> bool:
    """Whether each row has one label. A cell such as `B-PER I-PER O` is tags, and not a label."""
    labels = single_labels(table, label_column)
    return bool(labels) and not are_entity_tags(" ".join(labels).split())


def looks_tagged(table: Table, label_column: str) -> bool:
    """Guesses from the first lines."""
    has_tagged_rows = _row_kind(table.peek, table.config, "") is not None
    if has_tagged_rows:
        return not is_of_whole_texts(table, label_column)
    return has_a_word_on_each_line(table)


def read_tagged(
    table: Table,
    label_column: str = "",
    trained_on: tuple[Sequence[str], str] = ((), ""),
    last_of: set[str] | None = None,
) -> TaggedFile:
    """`label_column` is the name or the number of the tags' column, where there are several.

    `trained_on` are the training file's columns and its tags' column, for a file that has the same.
    `last_of` are the types of a model that reads the last column of entities, nested or not.
    """
    if table.source and (layout := _word_lines(table, label_column)):
        if not label_column and (last_of or layout.names == tuple(trained_on[0])):
            layout = _find_layout(table.source, trained_on[1], last_of) or layout
        sentences = _read_word_lines(table.source.rewind(), layout)
        columns, tag_column = layout.names, layout.names[layout.tag]
    elif table.format == "text":
        sentences = []
    elif (kind := _row_kind(table.rows, table.config, label_column)) == "spans":
        return _read_spans(table, label_column)
    elif kind:
        sentences, columns, tag_column = _read_lists(table, label_column), (), ""
    else:
        raise UserError(
            f"{table.name} has no tags. Give each row `tokens` and `tags`, or `text` and "
            "`spans`, or name those fields with --text_column and --label_column."
        )
    if not sentences:
        raise UserError(
            f"--{table.flag}: {table.name} has no tagged words. Put a word and its tag on each "
            "line, and an empty line after each sentence."
        )
    return _from_sentences(sentences)._replace(columns=columns, tag_column=tag_column)


def _row_kind(rows: list[Row], config: ReadingConfig, label_column: str) -> str | None:
    """Whether rows hold character "spans", or "lists" of words and tags."""
    for row in rows:
        text, spans = _text_and_spans(row, config, label_column)
        if isinstance(text, str) and spans and _span_fields(spans[0])[0] is not None:
            return "spans"
    for row in rows:
        words, tags = _words_and_tags(row, config, label_column)
        if words and tags and len(words) == len(tags) > 1:
            return "lists"
    return None


def _words_and_tags(row: Row, config: ReadingConfig, label_column: str) -> tuple[Any, Any]:
    """Two lists, or None for one that the row lacks."""
    word_names = (
        [config.text_column] if config.text_column else [*NAMES["words"], *NAMES["tagged_text"]]
    )
    words = nested(field(row, *word_names))
    tags = nested(field(row, *([label_column] if label_column else NAMES["tags"])))
    if isinstance(tags, str):  # "B-PER I-PER O"
        is_spaced = are_entity_tags(tags.split()) or set(tags.split()) == {"O"}
        tags = tags.split() if is_spaced else None
    if isinstance(words, str) and isinstance(tags, list):
        # With any other list, such a row is a text and its several classes.
        is_tagged = are_entity_tags([str(x) for x in tags]) or all(x == "O" for x in tags)
        words = words.split() if is_tagged and not _BROKEN_LIST.search(words) else None
    return (words if isinstance(words, list) else None), (tags if isinstance(tags, list) else None)


def _read_lists(table: Table, label_column: str) -> list[_Sentence]:
    sentences, empty = [], []
    for index, row in enumerate(table.rows):
        where = table.where(index)
        words, tags = _words_and_tags(row, table.config, label_column)
        if words is None or tags is None:
            raise UserError(f"{where} lacks its list of words or of tags. Give it both.")
        if len(words) != len(tags):
            raise UserError(
                f"{where} has {len(words)} words and {len(tags)} tags. Give each word one tag."
            )
        if not all(isinstance(x, str | int | float) for x in [*words, *tags]):
            raise UserError(f"{where} has a word or a tag that is not a string. Make it one.")
        if words:
            tags = [str(tag).strip() for tag in tags]
            sentences.append(_Sentence(list(map(str, words)), tags, [where] * len(words)))
        else:
            empty.append(where)
    warn_of("Rows with no words are left out", empty)
    return sentences


def _text_and_spans(row: Row, config: ReadingConfig, label_column: str) -> tuple[Any, list | None]:
    """As doccano, Prodigy, Label Studio and spaCy write them."""
    text_names = [config.text_column] if config.text_column else NAMES["tagged_text"]
    text = field(row, *text_names)
    if isinstance(text, list) and len(text) == 2 and isinstance(text[1], dict):
        text, row = text  # spaCy: [text, {"entities": …}]
    if isinstance(data := text or row.get("data"), dict):  # Label Studio: {"data": {"text": …}}
        text = field(data, *(x.removeprefix("data.") for x in text_names))
    if (finished := finished_annotations(row, label_column)) is not None:
        return text, finished[0] if finished else None
    values = [
        nested(field(row, name)) for name in ([label_column] if label_column else NAMES["spans"])
    ]
    lists = [list(value) for value in values if isinstance(value, list | tuple)]
    lists.sort(key=lambda spans: bool(spans) and isinstance(spans[0], str))  # classes go last
    return text, next(filter(None, lists), [] if lists else None)


def finished_annotations(row: Row, label_column: str = "") -> list[list[Any]] | None:
    """Each annotator's spans, the ground truth first. None if this is no task of Label Studio's."""
    given = nested(field(row, label_column or "annotations", "completions"))
    if not isinstance(given, list) or not all(isinstance(field(x, "result"), list) for x in given):
        return None
    if not given and not isinstance(row.get("data"), dict):
        return None
    finished = [x for x in given if not (x.get("was_cancelled") or x.get("skipped"))]
    return [
        [field(x, "value") for x in annotation["result"] if field(x, "type") in ("labels", None)]
        for annotation in sorted(finished, key=lambda x: not x.get("ground_truth"))
    ]


def _are_finished(rows: list[Row], spans: list[list | None]) -> list[bool]:
    """[rows] Whether someone annotated each, so that having no spans means having no entities."""
    if any(row.get("answer") in ("accept", "reject", "ignore") for row in rows):  # Prodigy
        return [row.get("answer") == "accept" for row in rows]
    signed = [any(text_of(row.get(name)).strip() for name in _ANNOTATORS) for row in rows]
    if any(signed):
        return [bool(own) or is_signed for own, is_signed in zip(spans, signed, strict=True)]
    last = len(rows)
    if "Comments" in rows[0]:  # doccano states nothing, but its annotators work from the top down
        last = max(index for index, own in enumerate(spans) if own)
    return [own is not None and index <= last for index, own in enumerate(spans)]


def _span_fields(span: Any) -> tuple[int | None, int | None, Any]:
    if isinstance(span, list | tuple) and len(span) >= 3:
        start, end, kind = span[:3]
    else:
        start = field(span, *NAMES["span_start"])
        end = field(span, *NAMES["span_end"])
        kind = field(span, *NAMES["span_type"])
    if isinstance(kind, list) and len(kind) == 1:
        kind = kind[0]
    return whole_number(start), whole_number(end), kind


def _read_span(given: Any, text: str, where: str) -> Span:
    start, end, kind = _span_fields(given)
    if start is None or end is None or not isinstance(kind, str) or not kind.strip():
        raise UserError(
            f"{where}: {str(given)[:80]} is not a span. Give its start, its end and the name of "
            'one type, such as [0, 5, "PER"].'
        )
    fix = "Count characters from 0, and end a span after its last one."
    if not 0 <= start < end <= len(text) or text[start:end].isspace():
        raise UserError(
            f"{where}: the span {start}-{end} covers no word of its text, which has {len(text)} "
            f"characters. {fix}"
        )
    stated = field(given, "text")
    words = (re.sub(r"\\[nr]", " ", str(x)).split() for x in (stated, text[start:end]))
    if isinstance(stated, str) and next(words) != next(words):  # Label Studio escapes line breaks
        raise UserError(
            f"{where}: the span {start}-{end} is {text[start:end][:60]!r}, "
            f"not {stated[:60]!r}. {fix}"
        )
    return _without_spaces(text, Span(start, end, kind.strip()))


def _as_counted(text: str, spans: list[Any]) -> str:
    """With its accents composed, if only then the spans lie on whole words."""
    if (composed := unicodedata.normalize("NFC", text)) == text:
        return text
    edges = {x for span in spans for x in _span_fields(span)[:2]}
    fits = [edges <= {x for word in split_words(y, True) for x in word} for y in (text, composed)]
    return composed if fits == [False, True] else text


def _read_spans(table: Table, label_column: str) -> TaggedFile:
    texts, overlapping, unfinished, disputed = [], [], [], []
    read = [_text_and_spans(row, table.config, label_column) for row in table.rows]
    are_finished = _are_finished(table.rows, [given for _, given in read])
    for index, (row, (text, given)) in enumerate(zip(table.rows, read, strict=True)):
        where, annotations = table.where(index), finished_annotations(row, label_column)
        if given is None and annotations is None:
            name = find_name(row, [label_column] if label_column else NAMES["spans"])
            if name and text_of(row[name]).strip():
                raise UserError(f"{where}: {name} is not a list of spans. Make it one.")
        if not are_finished[index]:
            unfinished.append(where)
            continue
        if not isinstance(text, str):
            raise UserError(f"{where} has no text. Give it one, or set --text_column.")
        if len({frozenset(str(_span_fields(x)) for x in own) for own in annotations or []}) > 1:
            disputed.append(where)
        spans: list[Span] = []
        text = _as_counted(text, given or [])
        found = {_read_span(span, text, where) for span in given or []}
        for span in sorted(found, key=lambda x: (x.start, -x.end, x.type)):
            if spans and span.start < spans[-1].end:
                overlapping.append(f"{text[span.start : span.end][:40]!r} at {where}")
            else:
                spans.append(span)
        texts.append(TaggedText(text, spans, None, where))
    warn_of("A word takes one tag, so spans that overlap an earlier one are left out", overlapping)
    warn_of("Annotators disagree, so the ground truth is read, or else the first", disputed)
    what = f"Rows that were skipped, rejected or never annotated are left out ({len(unfinished):,})"
    warn_of(what, unfinished)
    if not texts:
        raise UserError(f"{table.name} has only rejected rows. Export the accepted ones.")
    return TaggedFile(texts, is_plain=False)

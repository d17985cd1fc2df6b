"""Reads tagged text as character spans: from a word a line, lists of words and tags, or spans."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from bertpre.config import ReadingConfig
from bertpre.errors import UserError
from bertpre.read.columns import NAMES, Row, field, nested, single_labels
from bertpre.read.tables import Table, warn_of
from bertpre.read.text import UNSPACED
from bertpre.tasks.tagged_lines import Sentence, WordLines, find_layout, read_word_lines
from bertpre.tasks.tagged_spans import has_spans, read_spans
from bertpre.tasks.tags import (
    OUTSIDE,
    Span,
    TaggedText,
    are_entity_tags,
    chunks,
    parse_tag,
    without_spaces,
)

_UNSPACED_PAIR = re.compile(f"[{UNSPACED}、。，「」！？]{{2}}")
_BROKEN_LIST = re.compile(r"""\[["']\S*["'],\s["']""")


class TaggedFile(NamedTuple):
    texts: list[TaggedText]
    is_plain: bool  # each word has a tag of its own, such as its part of speech
    columns: Sequence[str] = ()  # of a file that has a column of tags
    tag_column: str = ""


def _from_sentences(sentences: list[Sentence]) -> TaggedFile:
    """Works out the scheme from all the tags, and joins each sentence's words into a text."""
    meanings, is_plain = _meanings(sentences)
    by_character = not is_plain and _are_characters([x.words for x in sentences])
    texts, blank = [], []
    for sentence in sentences:
        text, places = _join(sentence.words, by_character)
        spans = []
        for first, last, kind in chunks([meanings[tag] for tag in sentence.tags]):
            span = without_spaces(text, Span(places[first][0], places[last - 1][1], kind))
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


def _meanings(sentences: list[Sentence]) -> tuple[dict[str, tuple[str, str]], bool]:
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
        parsed = {tag: ("O", "") if tag in OUTSIDE else ("I", tag) for tag in counts}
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


def _word_lines(table: Table, label_column: str = "") -> WordLines | None:
    """None for a file with a row for each text."""
    is_records = table.format in ("json", "jsonl", "parquet")
    if not table.source or is_records or _row_kind(table.peek, table.config, label_column):
        return None
    cells = (nested(field(row, *NAMES["spans"], *NAMES["tags"])) for row in table.peek)
    has_lists = any(isinstance(x, list) for x in cells)
    return None if has_lists else find_layout(table.source, label_column)


def has_a_word_on_each_line(table: Table) -> bool:
    try:
        return bool((layout := _word_lines(table)) and layout.is_certain)
    except UserError:  # --text_column names a column of a table of texts, whose reader knows it
        return False


def looks_tagged(table: Table, label_column: str) -> bool:
    """Guesses from the first lines. One label in each row is a class, unless it holds tags."""
    if not _row_kind(table.peek, table.config, ""):
        return has_a_word_on_each_line(table)
    labels = single_labels(table, label_column)
    return not labels or are_entity_tags(" ".join(labels).split())  # as in `B-PER I-PER O`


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
            layout = find_layout(table.source, trained_on[1], last_of) or layout
        sentences = read_word_lines(table.source.rewind(), layout)
        columns, tag_column = layout.names, layout.names[layout.tag]
    elif table.format == "text":
        sentences = []
    elif (kind := _row_kind(table.rows, table.config, label_column)) == "spans":
        return TaggedFile(read_spans(table, label_column), is_plain=False)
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
    if any(has_spans(row, config, label_column) for row in rows):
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


def _read_lists(table: Table, label_column: str) -> list[Sentence]:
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
            sentences.append(Sentence(list(map(str, words)), tags, [where] * len(words)))
        else:
            empty.append(where)
    warn_of("Rows with no words are left out", empty)
    return sentences

"""Reads tagged text from any format: a word a line, lists of words and tags, or character spans."""

from pathlib import Path
from typing import Any

from bertpre.config import ReadingConfig
from bertpre.corpus.formats import detect_format
from bertpre.corpus.source import Source
from bertpre.corpus.tables import Row
from bertpre.dataset import conll
from bertpre.dataset.fields import (
    field,
    find_name,
    first_rows,
    nested,
    open_source,
    warn_of,
    whole_number,
)
from bertpre.dataset.spans import (
    Sentence,
    Span,
    TaggedFile,
    TaggedText,
    are_entity_tags,
    from_sentences,
    without_spaces,
)
from bertpre.dataset.table import Table, read_table
from bertpre.errors import UserError

_TEXT_NAMES = ("text", "sentence", "content", "document", "data")
_SPAN_NAMES = ("spans", "entities", "label", "labels", "annotations", "ents", "ner")


def looks_tagged(path: str | Path, config: ReadingConfig | None = None) -> bool:
    """Guesses from the first lines. A table of texts and their classes is not tagged."""
    try:
        source = open_source(path, config or ReadingConfig(), "train_file")
        if _row_kind(first_rows(source), source.config, ""):
            return True
        layout = None if _is_records(source) else conll.find_layout(source)
    except UserError:  # whichever reader is tried next will name the cause
        return False
    return layout is not None and layout.is_certain


def has_a_word_on_each_line(path: str | Path, config: ReadingConfig) -> bool:
    """As CoNLL has, where other tagged files have a row for each text."""
    return looks_tagged(path, config) and not _row_kind(
        first_rows(open_source(path, config, "input_file")), config, ""
    )


def read_tagged(
    name: str, config: ReadingConfig, flag: str = "train_file", label_column: str = ""
) -> TaggedFile:
    """`label_column` is the name or the number of the tags' column, where there are several."""
    source = open_source(name, config, flag)
    if _is_records(source) or _row_kind(first_rows(source), config, label_column):
        table = read_table(name, config, flag)
        kind = _row_kind(table.rows, config, label_column)
        if kind is None:
            raise UserError(
                f"{source.path} has no tags. Give each row `tokens` and `tags`, or `text` and "
                "`spans`, or name those fields with --text_column and --label_column."
            )
        if kind == "spans":
            return _read_spans(table, label_column)
        sentences = _read_lists(table, label_column)
    else:
        source = open_source(name, config, flag)  # guessing has counted faults against the first
        layout = conll.find_layout(source, label_column)
        sentences = conll.read_sentences(source, layout) if layout else []
    if not sentences:
        raise UserError(
            f"--{flag}: {source.path} has no tagged words. Put a word and its tag on each line, "
            "and an empty line after each sentence."
        )
    return from_sentences(sentences)


def _is_records(source: Source) -> bool:
    return detect_format(source) in ("json", "jsonl", "parquet")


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
    word_names = [config.text_column] if config.text_column else [*conll.WORD_NAMES, *_TEXT_NAMES]
    words = nested(field(row, *word_names))
    tags = nested(field(row, *([label_column] if label_column else conll.TAG_NAMES)))
    if isinstance(tags, str):  # "B-PER I-PER O"
        is_spaced = are_entity_tags(tags.split()) or set(tags.split()) == {"O"}
        tags = tags.split() if is_spaced else None
    if isinstance(words, str) and isinstance(tags, list):
        # With any other list, such a row is a text and its several classes.
        is_tagged = are_entity_tags([str(x) for x in tags]) or all(x == "O" for x in tags)
        words = words.split() if is_tagged else None
    return (words if isinstance(words, list) else None), (tags if isinstance(tags, list) else None)


def _read_lists(table: Table, label_column: str) -> list[Sentence]:
    sentences, empty = [], []
    for index, row in enumerate(table.rows):
        where = table.where(index)
        words, tags = _words_and_tags(row, table.source.config, label_column)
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


def _text_and_spans(row: Row, config: ReadingConfig, label_column: str) -> tuple[Any, list | None]:
    """As doccano, Prodigy, Label Studio and spaCy write them."""
    text_names = [config.text_column] if config.text_column else _TEXT_NAMES
    text = field(row, *text_names)
    if isinstance(text, list) and len(text) == 2 and isinstance(text[1], dict):
        text, row = text  # spaCy: [text, {"entities": …}]
    if isinstance(text, dict):  # Label Studio: {"data": {"text": …}}
        text = field(text, *text_names)
    values = [
        nested(field(row, name)) for name in ([label_column] if label_column else _SPAN_NAMES)
    ]
    lists = [list(value) for value in values if isinstance(value, list | tuple)]
    lists.sort(key=lambda spans: bool(spans) and isinstance(spans[0], str))  # classes go last
    spans = next(filter(None, lists), [] if lists else None)
    if spans and isinstance(results := field(spans[0], "result"), list):
        spans = [field(x, "value") for x in results if field(x, "type") in ("labels", None)]
    return text, spans


def _span_fields(span: Any) -> tuple[int | None, int | None, Any]:
    if isinstance(span, list | tuple) and len(span) >= 3:
        start, end, kind = span[:3]
    else:
        start = field(span, "start", "start_offset", "start_char", "begin")
        end = field(span, "end", "end_offset", "end_char")
        kind = field(span, "label", "labels", "type", "entity_group", "entity", "tag")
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
    if isinstance(stated, str) and stated.split() != text[start:end].split():
        raise UserError(
            f"{where}: the span {start}-{end} is {text[start:end][:60]!r}, "
            f"not {stated[:60]!r}. {fix}"
        )
    return without_spaces(text, Span(start, end, kind.strip()))


def _read_spans(table: Table, label_column: str) -> TaggedFile:
    texts, overlapping, unlabelled, rejected = [], [], [], []
    for index, row in enumerate(table.rows):
        where = table.where(index)
        text, given = _text_and_spans(row, table.source.config, label_column)
        if not isinstance(text, str):
            raise UserError(f"{where} has no text. Give it one, or set --text_column.")
        if row.get("answer") in ("reject", "ignore"):  # Prodigy
            rejected.append(where)
            continue
        if given is None:
            name = find_name(row, [label_column] if label_column else _SPAN_NAMES)
            if name and str(row[name] or "").strip():
                raise UserError(f"{where}: {name} is not a list of spans. Make it one.")
            unlabelled.append(where)
        spans: list[Span] = []
        found = {_read_span(span, text, where) for span in given or []}
        for span in sorted(found, key=lambda x: (x.start, -x.end, x.type)):
            if spans and span.start < spans[-1].end:
                overlapping.append(f"{text[span.start : span.end][:40]!r} at {where}")
            else:
                spans.append(span)
        texts.append(TaggedText(text, spans, None, where))
    warn_of("A word takes one tag, so spans that overlap an earlier one are left out", overlapping)
    warn_of("Rows with no list of spans are read as having no entities", unlabelled)
    warn_of("Rows that were rejected or ignored in annotation are left out", rejected)
    if not texts:
        raise UserError(f"{table.source.path} has only rejected rows. Export the accepted ones.")
    return TaggedFile(texts, is_plain=False)

"""Reads spans of characters, as doccano, Prodigy, Label Studio and spaCy write them."""

import re
import unicodedata
from typing import Any

from bertpre.config import ReadingConfig
from bertpre.errors import UserError
from bertpre.read.columns import NAMES, Row, field, find_name, nested, text_of, whole_number
from bertpre.read.tables import Table, warn_of
from bertpre.read.text import split_words
from bertpre.tasks.tags import Span, TaggedText, without_spaces

# Where Label Studio's flat exports and doccano say who finished a row.
_ANNOTATORS = ("annotator", "annotation_id", "annotation_approver")


def has_spans(row: Row, config: ReadingConfig, label_column: str) -> bool:
    text, spans = _text_and_spans(row, config, label_column)
    return bool(isinstance(text, str) and spans and _span_fields(spans[0])[0] is not None)


def _text_and_spans(row: Row, config: ReadingConfig, label_column: str) -> tuple[Any, list | None]:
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
    return without_spaces(text, Span(start, end, kind.strip()))


def _as_counted(text: str, spans: list[Any]) -> str:
    """With its accents composed, if only then the spans lie on whole words."""
    if (composed := unicodedata.normalize("NFC", text)) == text:
        return text
    edges = {x for span in spans for x in _span_fields(span)[:2]}
    fits = [edges <= {x for word in split_words(y, True) for x in word} for y in (text, composed)]
    return composed if fits == [False, True] else text


def read_spans(table: Table, label_column: str) -> list[TaggedText]:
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
    return texts

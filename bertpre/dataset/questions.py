"""Reads questions: SQuAD's JSON, and tables with a question a row, as `datasets` writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bertpre.config import ReadingConfig
from bertpre.corpus.tables import Row, text_of
from bertpre.dataset.fields import (
    field,
    find_name,
    first_rows,
    nested,
    open_source,
    some_of,
    warn_of,
    whole_number,
)
from bertpre.dataset.table import read_table
from bertpre.errors import UserError

_QUESTION_NAMES = ("question", "query")
_CONTEXT_NAMES = ("context", "passage", "paragraph", "document", "text")
_ANSWER_NAMES = ("answers", "answer", "answer_text", "answers.text")
_START_NAMES = ("answer_start", "answers.answer_start", "start")


class Answer(NamedTuple):
    start: int
    end: int
    text: str  # always context[start:end]


class Question(NamedTuple):
    id: str
    question: str
    context: str
    answers: list[Answer]  # none if the context does not answer the question
    where: str  # the file, and the place in it


def looks_like_questions(path: str | Path, config: ReadingConfig | None = None) -> bool:
    """Guesses from the first rows. Answers such as yes and no are classes, not spans."""
    try:
        rows = first_rows(open_source(path, config or ReadingConfig(), "train_file"))
        records = [record for row in rows for record, _ in _flatten(row, "")]
    except UserError:  # whichever reader is tried next will name the cause
        return False
    records = [x for x in records if field(x, *_QUESTION_NAMES) and field(x, *_CONTEXT_NAMES)]
    answers = [(x, text, start) for x in records for text, start in _stated_answers(x)]
    if any(whole_number(start) is not None for _, _, start in answers):
        return True
    texts = [(text_of(text), text_of(field(x, *_CONTEXT_NAMES))) for x, text, _ in answers]
    are_slices = sum(text in context for text, context in texts) > 0.8 * len(texts)
    return are_slices and len({text for text, _ in texts}) > max(3, 0.5 * len(texts))


def named_columns(names: list[str]) -> list[str]:
    """Of the question and the context, if a table has both."""
    question, context = (find_name(names, usual) for usual in (_QUESTION_NAMES, _CONTEXT_NAMES))
    return [question, context] if question and context else []


def read_questions(
    name: str, config: ReadingConfig, flag: str = "train_file", with_answers: bool = True
) -> list[Question]:
    """An answer that is not at its stated offset moves to where its text is, with a warning.

    Without `with_answers`, for prediction, answers are not read and empty texts are allowed.
    """
    table = read_table(name, config, flag)
    questions: list[Question] = []
    moved: list[str] = []
    missing: list[str] = []
    for index, row in enumerate(table.rows):
        for record, where in _flatten(row, table.where(index)):
            question = _text(record, _QUESTION_NAMES, where, with_answers)
            context = _text(record, _CONTEXT_NAMES, where, with_answers)
            identifier = text_of(field(record, "id", "qid", "guid")) or str(len(questions))
            answers = _answers(record, context, where, moved, missing) if with_answers else []
            questions.append(Question(identifier, question, context, answers, where))
    if missing:
        raise UserError(
            f"Answers are not in their context: {some_of(missing)}. Copy each from its context, "
            "letter for letter, or remove it."
        )
    warn_of("Answers are not at their stated offset, so their nearest occurrence is used", moved)
    if not questions:
        raise UserError(f"--{flag}: {name} has no questions. Add some under `qas`.")
    return questions


def _flatten(row: Any, where: str) -> Iterator[tuple[Row, str]]:
    """SQuAD nests questions in paragraphs, and those in articles."""
    if not isinstance(row, dict):
        raise UserError(f"{where} is not a JSON object. Write it as SQuAD does.")
    for key, level in [("data", "article"), ("paragraphs", "paragraph"), ("qas", "question")]:
        if isinstance(inner := field(row, key), list):
            for number, item in enumerate(inner, 1):
                if key == "qas" and isinstance(item, dict):
                    item = {"context": field(row, "context"), **item}
                yield from _flatten(item, f"{where}, {level} {number}")
            return
    yield row, where


def _text(record: Row, names: tuple[str, ...], where: str, is_needed: bool) -> str:
    text = text_of(field(record, *names))
    if not text.strip() and (is_needed or not find_name(record, names)):
        raise UserError(
            f"{where} has no {names[0]}. Each question needs `question`, `context` and, for "
            f"training, `answers`; the fields here are: {', '.join(record)[:200]}."
        )
    return text


def _stated_answers(record: Row) -> list[tuple[Any, Any]]:
    """Each answer's text and offset: from a list of objects, an object of lists, or two cells."""
    if str(field(record, "is_impossible")).lower() in ("true", "1"):
        return []
    given = field(record, *_ANSWER_NAMES)
    if not (isinstance(given, str) and given in text_of(field(record, *_CONTEXT_NAMES))):
        given = nested(given)
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        return [(field(x, "text"), field(x, *_START_NAMES)) for x in given]
    if isinstance(given, dict):
        texts, starts = field(given, "text"), field(given, *_START_NAMES)
    else:
        texts, starts = given, nested(field(record, *_START_NAMES))
        if given is None or given == "":
            return []
    texts = texts if isinstance(texts, list) else [texts]
    starts = starts if isinstance(starts, list) else [starts]
    return list(zip(texts, starts + [None] * len(texts), strict=False))


def _answers(
    record: Row, context: str, where: str, moved: list[str], missing: list[str]
) -> list[Answer]:
    if not find_name(record, (*_ANSWER_NAMES, "is_impossible")):
        raise UserError(f"{where} has no `answers`. Give them, or [] if the context has none.")
    answers = []
    for given, offset in _stated_answers(record):
        if not isinstance(given, str | int | float):
            raise UserError(f"{where}: an answer has no `text`. Give `text` and `answer_start`.")
        stated, text = whole_number(offset), str(given).strip()
        if not text and (stated or 0) <= 0:  # how some tools write that there is no answer
            continue
        expected = max(0, stated or 0) + len(str(given)) - len(str(given).lstrip())
        before, after = context.rfind(text, 0, expected + len(text)), context.find(text, expected)
        places = [place for place in (before, after) if place >= 0 and text]
        if not places:
            missing.append(f"{text[:60]!r} at {where}")
            continue
        start = min(places, key=lambda place: abs(place - expected))
        if context.count(text) > 1 if stated is None else start != expected:
            moved.append(f"{text[:60]!r} is at {start}, not {stated}, in {where}")
        answers.append(Answer(start, start + len(text), text))
    return answers

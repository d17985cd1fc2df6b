"""Reads questions with their contexts and answers: SQuAD's JSON, a table, or Label Studio's."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertpre.errors import UserError
from bertpre.read.columns import NAMES, Row, field, find_name, nested, text_of, whole_number
from bertpre.read.tables import Table, some_of, warn_of
from bertpre.tasks.tagged_spans import finished_annotations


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


def looks_like_questions(table: Table) -> bool:
    """Guesses from the first rows. Answers such as yes and no are classes, not spans."""
    try:
        records = [record for row in table.peek for record, _ in _flatten(row, "")]
    except UserError:  # whichever task takes the file will name the cause
        return False
    records = [x for x in records if field(x, *NAMES["question"]) and field(x, *NAMES["context"])]
    answers = [(x, text, start) for x in records for text, start in _stated_answers(x)]
    if any(whole_number(start) is not None for _, _, start in answers):
        return True
    texts = [(text_of(text), text_of(field(x, *NAMES["context"]))) for x, text, _ in answers]
    are_slices = sum(text in context for text, context in texts) > 0.8 * len(texts)
    return are_slices and len({text for text, _ in texts}) > max(3, 0.5 * len(texts))


def read_questions(table: Table, with_answers: bool = True) -> list[Question]:
    """An answer that is not at its stated offset moves to where its text is, with a warning.

    Without `with_answers`, for prediction, answers are not read and empty texts are allowed.
    """
    questions: list[Question] = []
    moved: list[str] = []
    missing: list[str] = []
    unfinished: list[str] = []
    for index, row in enumerate(table.rows):
        if with_answers and finished_annotations(row) == []:
            unfinished.append(table.where(index))
            continue
        for record, where in _flatten(row, table.where(index)):
            question = _text(record, NAMES["question"], where, with_answers)
            context = _text(record, NAMES["context"], where, with_answers)
            identifier = text_of(field(record, *NAMES["id"])) or str(len(questions))
            answers = _answers(record, context, where, moved, missing) if with_answers else []
            questions.append(Question(identifier, question, context, answers, where))
    if missing:
        raise UserError(
            f"Answers are not in their context: {some_of(missing)}. Copy each from its context, "
            "letter for letter, or remove it."
        )
    warn_of("Answers are not at their stated offset, so their nearest occurrence is used", moved)
    warn_of(
        f"Rows that were skipped or never annotated are left out ({len(unfinished):,})", unfinished
    )
    if not questions:
        raise UserError(f"--{table.flag}: {table.name} has no questions. Add some under `qas`.")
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
    yield _from_label_studio(row) if isinstance(row.get("data"), dict) else row, where


def _from_label_studio(task: Row) -> Row:
    """Any annotator's answer is right, unless one is marked as the ground truth."""
    if (finished := finished_annotations(task)) is None:
        return task["data"] | task
    has_truth = any(field(x, "ground_truth") for x in task.get("annotations", ()))
    answers = [  # it escapes the line breaks in a span's text
        x | {"text": re.sub(r"\\[nr]", " ", x["text"])} if x and "text" in x else x
        for own in finished[: 1 if has_truth else None]
        for x in own
    ]
    return task["data"] | task | {"answers": answers}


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
    given = field(record, *NAMES["answers"])
    if not (isinstance(given, str) and given in text_of(field(record, *NAMES["context"]))):
        given = nested(given)
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        return [(field(x, "text"), field(x, *NAMES["answer_start"])) for x in given]
    if isinstance(given, dict):
        texts, starts = field(given, "text"), field(given, *NAMES["answer_start"])
    else:
        texts, starts = given, nested(field(record, *NAMES["answer_start"]))
        if given is None or given == "":
            return []
    texts = texts if isinstance(texts, list) else [texts]
    starts = starts if isinstance(starts, list) else [starts]
    return list(zip(texts, starts + [None] * len(texts), strict=False))


def _answers(
    record: Row, context: str, where: str, moved: list[str], missing: list[str]
) -> list[Answer]:
    if not find_name(record, (*NAMES["answers"], "is_impossible")):
        raise UserError(f"{where} has no `answers`. Give them, or [] if the context has none.")
    answers, spaced = [], re.sub(r"\s", " ", context)  # any kind of space matches any other
    for given, offset in _stated_answers(record):
        if not isinstance(given, str | int | float):
            raise UserError(f"{where}: an answer has no `text`. Give `text` and `answer_start`.")
        stated, text = whole_number(offset), re.sub(r"\s", " ", str(given).strip())
        if not text and (stated or 0) <= 0:  # how some tools write that there is no answer
            continue
        expected = max(0, stated or 0) + len(str(given)) - len(str(given).lstrip())
        before, after = spaced.rfind(text, 0, expected + len(text)), spaced.find(text, expected)
        places = [place for place in (before, after) if place >= 0 and text]
        if not places:
            missing.append(f"{text[:60]!r} at {where}")
            continue
        start = min(places, key=lambda place: abs(place - expected))
        if spaced.count(text) > 1 if stated is None else start != expected:
            moved.append(f"{text[:60]!r} is at {start}, not {stated}, in {where}")
        answers.append(Answer(start, start + len(text), context[start : start + len(text)]))
    return answers

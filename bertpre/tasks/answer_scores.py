"""SQuAD's exact match and F1, and the baseline that answers with a whole sentence."""

import collections
import re
import statistics
import string
import unicodedata
from collections.abc import Sequence

from bertpre.corpus.sentences import clean, split_sentences
from bertpre.dataset.questions import Question
from bertpre.vocab.words import is_by_character, search_terms


def _units(answer: str, by_character: bool) -> list[str]:
    """Words without case, ASCII punctuation and articles; or characters without punctuation."""
    text = "".join(x for x in answer.lower() if x not in string.punctuation)
    if by_character:
        text = unicodedata.normalize("NFC", text)
        return [x for x in text if not x.isspace() and unicodedata.category(x)[0] != "P"]
    return re.sub(r"\b(?:a|an|the)\b", " ", text).split()


def _f1(found: list[str], true: list[str]) -> float:
    if not found or not true:
        return float(found == true)
    shared = (collections.Counter(found) & collections.Counter(true)).total()
    return 2 * shared / (len(found) + len(true))


def score_answer(question: Question, predicted: str) -> tuple[float, float]:
    """Exact match and F1, each against the true answer that gives the most. "" is no answer."""
    by_character = is_by_character(question.context)
    found = _units(predicted, by_character)
    truths = [x for answer in question.answers if (x := _units(answer.text, by_character))] or [[]]
    return float(found in truths), max(_f1(found, true) for true in truths)


def answer_scores(questions: Sequence[Question], predicted: Sequence[str]) -> dict[str, float]:
    scores = [score_answer(*pair) for pair in zip(questions, predicted, strict=True)]
    exact_match, f1 = map(statistics.fmean, zip(*scores, strict=True))
    return {"exact_match": exact_match, "f1": f1}


def overlap_baseline(questions: Sequence[Question]) -> list[str]:
    """For each question, the sentence of its context that shares most words with it."""
    answers = []
    context, sentences = None, dict[str, set[str]]()
    for question in questions:
        if question.context != context:  # a context's questions come together
            context = question.context
            sentences = {x: set(search_terms(x)) for x in split_sentences(clean(context)[0], "en")}
        asked = set(search_terms(question.question))
        shared = {sentence: len(terms & asked) for sentence, terms in sentences.items()}
        answers.append(max(shared, key=shared.__getitem__, default="").strip())
    return answers

"""Question answering: a slice of the context for each question.

A window's sequence is `[CLS] question [SEP] context [SEP]`. Position 0 stands for no answer.
"""

import collections
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertpre.config import TaskConfig
from bertpre.dataset.sequences import (
    Columns,
    Encoding,
    Examples,
    Sequences,
    TaskBatch,
    cut_windows,
    sliced,
)
from bertpre.errors import UserError
from bertpre.models.architecture import Architecture, Array
from bertpre.models.heads import SpanHead
from bertpre.pretrained import PretrainedModel
from bertpre.read.columns import (
    NAMES,
    Row,
    columns_by_role,
    field,
    find_name,
    nested,
    single_labels,
    text_of,
    whole_number,
)
from bertpre.read.tables import Table, some_of, warn_of
from bertpre.read.text import clean, is_by_character, search_terms, split_sentences
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Runner
from bertpre.tasks.base import Labelled, Predictor, Task, mistake, objects
from bertpre.tasks.tagged_files import finished_annotations
from bertpre.vocab.offsets import ONNX_HELPERS, Located, Trims, learn_trims, span_of, word_starts

_MOST_QUESTION_TOKENS, _MOST_OVERLAP, _QUESTIONS_AT_ONCE = 64, 128, 2048
_LOWEST_ANSWER_LIMIT = 30  # tokens, which is BERT's limit for SQuAD
_USAGE = """\
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{folder}")
model = AutoModelForQuestionAnswering.from_pretrained("{folder}")
# The context must fit the model. `bertpre predict` reads a longer one in windows.
inputs = tokenizer("Your question", "Its context", return_tensors="pt")
found = model(**inputs)
first, last = found.start_logits.argmax(), found.end_logits.argmax()
tokenizer.decode(inputs["input_ids"][0, first : last + 1])"""


_ONNX_USAGE = f"""\
def answer(question, context):
    encoding = tokenizer.encode(question, context)
    asked, positions = ([i for i, x in enumerate(encoding.sequence_ids) if x == n] for n in (0, 1))
    special = [i for i, x in enumerate(encoding.sequence_ids[:-1]) if x is None]
    room = LENGTH - len(special) - 1
    before = sorted(special + asked[: min({_MOST_QUESTION_TOKENS}, room // 2)])
    size = LENGTH - len(before) - 1
    overlap = max(min({_MOST_OVERLAP}, size * 3 // 8), min(options["least_overlap"], size * 3 // 4))
    places = places_of(context, encoding, positions)
    is_first = word_starts(places, words_of(context, UNSPACED + HANGUL))
    best, null = (-np.inf, 0, 0, 0), (np.inf, 1)  # each begins with its start + end logit
    for first, logits in windows(encoding, positions, before, size, overlap):
        logits = np.delete(logits, range(1, len(before)), axis=0).astype(float)  # the question
        total, at = np.logaddexp.reduce(logits).sum(), first + np.arange(len(logits) - 1)
        null = min(null, (logits[0].sum(), np.exp(logits[0].sum() - total)))
        most = max(1, min(len(at), options["max_answer_tokens"]))  # `sums` is [starts, most]
        starts = np.where(is_first[at], logits[1:, 0], -np.inf)
        ends = np.where(is_first[at + 1] & (places[at, 0] < places[at, 1]), logits[1:, 1], -np.inf)
        ends = np.append(ends, [-np.inf] * most)
        sums = starts[:, None] + ends[np.arange(len(at))[:, None] + np.arange(most)]
        if sums.max(initial=-np.inf) > best[0]:
            a, more = np.unravel_index(sums.argmax(), sums.shape)
            span = trimmed(context, places[at[a] : at[a + more] + 1])
            best = (sums[a, more], np.exp(sums[a, more] - total), *span)
    declines = best[0] == -np.inf or (options["may_decline"] and null[0] > best[0])
    _, score, start, end = (*null, 0, 0) if declines else best
    return dict(prediction=context[start:end], start=start, end=end, score=float(score))


def predict(pairs):
    return [answer(question, context) for question, context in pairs]"""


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


class QuestionAnswering(Task):
    """A `Question` is the target of a `FoundAnswer`."""

    losses = ("cross_entropy",)
    baseline_name = "the sentence with most shared words"
    class_kind = "ForQuestionAnswering"
    pipeline = "question-answering"
    input_columns = ("question", "context")
    head = SpanHead()
    score_name = "f1"

    @classmethod
    def claims(cls, table: Table, label_column: str) -> bool:
        return not single_labels(table, label_column) and _looks_like_questions(table)

    @classmethod
    def from_table(
        cls, table: Table, name: str, asked: TaskConfig, start: PretrainedModel
    ) -> tuple[TaskSpec, Labelled]:
        spec = TaskSpec(name, [], asked.head, list(cls.input_columns), opens_with_space=True)
        return spec, cls(spec).read(table)

    def read(self, table: Table, label_column: str = "") -> Labelled:
        questions = read_questions(table)
        # A published model does not say whether it may decline.
        self.spec.options.setdefault("may_decline", not all(x.answers for x in questions))
        texts = [[x.question for x in questions], [x.context for x in questions]]
        return Labelled(texts, objects(questions), [x.where for x in questions])

    def as_inputs(self, table: Table) -> Table:
        """SQuAD's nested file gives a row for each question."""
        if not any(row.keys() & {"data", "paragraphs", "qas"} for row in table.peek[:1]):
            return table
        found = read_questions(table, with_answers=False)
        return table.with_rows(
            [{"id": x.id, "question": x.question, "context": x.context} for x in found]
        )

    def text_columns(self, table: Table) -> list[str]:
        usual = [] if table.config.text_column else columns_by_role(table.names, self.input_columns)
        return usual or super().text_columns(table)

    def groups(self, data: Labelled) -> list[Any]:
        return list(data.texts[1])

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        super().fit(train, heldout, encoding)
        contexts, _ = encoding.locate(train.texts[1])
        examples = list(zip(contexts, (x.answers for x in train.targets), strict=True))
        lengths = [len(x.covering(a, b)) for x, own in examples for a, b, _ in own] or [0]
        self.spec.options.update(
            trims=learn_trims(examples, encoding.tokenizer.special.unk)._asdict(),
            may_decline=not all(x.answers for x in train.targets),
            # New answers may be somewhat longer than any in training.
            max_answer_tokens=max(_LOWEST_ANSWER_LIMIT, max(lengths) * 3 // 2),
        )
        # An answer that is no longer than the overlap lies whole in some window.
        usual = int(np.quantile(lengths, 0.99, method="higher"))
        self.spec.options.setdefault("least_overlap", usual)

    def _windowed(
        self, texts: Columns, encoding: Encoding
    ) -> tuple[Sequences, list[Located], list[list[range]]]:
        """A sequence for each window; and for each question, its context and that one's windows."""
        questions, (contexts, context_ids) = encoding.encode(texts[0]), encoding.locate(texts[1])
        most = min(_MOST_QUESTION_TOKENS, encoding.room(2) // 2)
        if longer := np.count_nonzero(questions.lengths > most):
            encoding.warn_once("%s questions are cut to %d tokens.", f"{longer:,}", most)
        kept = np.minimum(questions.lengths, most)
        sizes = encoding.room(2) - kept
        least = np.minimum(self.spec.options.get("least_overlap", 0), sizes * 3 // 4)
        overlaps = np.maximum(least, np.minimum(_MOST_OVERLAP, sizes * 3 // 8))
        windows = cut_windows(context_ids.lengths, sizes, overlaps)
        encoding.count_windows(windows)
        firsts = sliced(questions, windows.owners, 0, kept[windows.owners])
        spans = [[range(windows.starts[i], windows.ends[i]) for i in x] for x in windows.by_text()]
        return Sequences(encoding.tokenizer, firsts, windows.of(context_ids)), contexts, spans

    def _positions(
        self, data: Labelled, encoding: Encoding, kind: str
    ) -> tuple[Sequences, list[list[tuple[int, int]]]]:
        """For each window, those of the answers that it holds. Names the answers out of reach."""
        sequences, contexts, windows = self._windowed(data.texts, encoding)
        limit = self.spec.options.get("max_answer_tokens", encoding.length)
        shifts, found, uncovered, too_long = iter(sequences.first_lengths), [], [], []
        for question, context, own in zip(data.targets, contexts, windows, strict=True):
            for window, shift in zip(own, shifts, strict=False):
                held = {answer_positions(context, x, window, shift) for x in question.answers}
                found.append(sorted(held - {(0, 0)}))
            lengths = [b - a + 1 for held in found[-len(own) :] for a, b in held]
            if question.answers and not lengths:
                uncovered.append(question.where)
            elif min(lengths, default=0) > limit:
                too_long.append(question.where)
        for places, cause in [
            (uncovered, f"fit no window of {encoding.length} tokens. Raise --max_seq_length"),
            (too_long, f"are past the model's limit of {limit} tokens. Train on such answers"),
        ]:
            if places:
                encoding.warn_once(f"Some {kind} answers {cause}. See %s.", some_of(places))
        return sequences, found

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        """Each window is an example. One that lacks every answer points at `[CLS]`."""
        sequences, positions = self._positions(data, encoding, "training")
        most = max(1, *map(len, positions))
        targets = [[*(x or [(0, 0)]), *[(-1, -1)] * most][:most] for x in positions]
        return Examples(sequences, np.array(targets, np.int32))  # [windows, answers, 2]

    def outputs(self, ops: Any, model: Architecture, batch: TaskBatch, texts: int) -> Array:
        import tensorflow as tf

        logits = super().outputs(ops, model, batch, texts)  # [batch, length, 2]
        return tf.where(batch.sequence_ids[:, 0, :, None] > 0, logits, -1e4)

    def loss(self, logits: Any, targets: Any) -> Any:
        """Any of a question's answers is right, so their probabilities are added."""
        import tensorflow as tf

        log_probabilities = tf.nn.log_softmax(tf.transpose(logits, [0, 2, 1]))  # [batch, 2, length]
        true = tf.one_hot(targets, tf.shape(logits)[1])  # [batch, answers, 2, length]
        each = tf.reduce_sum(true * log_probabilities[:, None], axis=(2, 3))  # [batch, answers]
        return -tf.reduce_logsumexp(tf.where(targets[:, :, 0] >= 0, each, -1e9), axis=1) / 2

    def predict_labelled(self, runner: Runner, data: Labelled) -> np.ndarray:
        self._positions(data, runner.encoding, "scored")
        return self.predict(runner, data.texts)

    def predict(self, runner: Runner, texts: Columns) -> np.ndarray:
        options, found = self.spec.options, []
        trims = Trims(**options["trims"]) if "trims" in options else None
        threshold = 0.0 if options.get("may_decline") else None
        limit = options.get("max_answer_tokens", runner.encoding.length)  # none, if it is published
        for start in range(0, len(texts[0]), _QUESTIONS_AT_ONCE):
            part = [column[start : start + _QUESTIONS_AT_ONCE] for column in texts]
            sequences, contexts, windows = self._windowed(part, runner.encoding)
            outputs = zip(sequences.first_lengths, runner.by_token(sequences), strict=True)
            for context, own in zip(contexts, windows, strict=True):
                logits = [WindowLogits(window, *next(outputs)) for window in own]
                found.append(best_answer(context, logits, limit, threshold, trims))
        return objects(found)

    def decode(self, predictions: np.ndarray) -> list[Row]:
        return [
            {
                "prediction": x.text,
                "start": int(x.start),
                "end": int(x.end),
                "score": round(x.score, 6),
            }
            for x in predictions
        ]

    def baseline(self, train: Labelled) -> Predictor:
        return lambda data: objects(
            [FoundAnswer(0, 0, x, 0) for x in overlap_baseline(list(data.targets))]
        )

    def usage(self, folder: str) -> str:
        return _USAGE.format(folder=folder)

    def onnx_usage(self) -> str:
        return ONNX_HELPERS + _ONNX_USAGE

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        return np.array(
            [score_answer(x, y.text) for x, y in zip(targets, predictions, strict=True)]
        )

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        return {"exact_match": sums[:, 0] / count, "f1": sums[:, 1] / count}

    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        """The surest answers that share nothing with a true one."""
        wrong = np.flatnonzero(self.statistics(predictions, data.targets)[:, 1] == 0).tolist()
        return [
            mistake(
                data, i, list({x.text: 0 for x in data.targets[i].answers}), predictions[i].text,
                probability=predictions[i].score,
            )
            for i in sorted(wrong, key=lambda i: -predictions[i].score)[:most]
        ]  # fmt: skip


class WindowLogits(NamedTuple):
    window: range  # of the context's tokens
    context_position: int  # of the window's first context token in the sequence
    logits: np.ndarray  # [length, 2] for the start and the end, at each position of the sequence


class FoundAnswer(NamedTuple):
    start: int
    end: int
    text: str  # context[start:end], which is empty for no answer
    score: float  # the probability of its start times that of its end, within its window


def answer_positions(
    context: Located, answer: Answer | None, window: range, context_position: int
) -> tuple[int, int]:
    """The answer's first and last position, or (0, 0) unless the window holds all of it."""
    covering = context.covering(answer.start, answer.end) if answer else range(0)
    if not covering or covering.start < window.start or covering.stop > window.stop:
        return 0, 0
    shift = context_position - window.start
    return covering[0] + shift, covering[-1] + shift


def best_answer(
    context: Located,
    windows: Sequence[WindowLogits],
    max_answer_tokens: int = _LOWEST_ANSWER_LIMIT,
    no_answer_threshold: float | None = None,
    trims: Trims | None = None,
) -> FoundAnswer:
    """The span of whole words with the highest sum of start and end logits in any window.

    With a threshold, 0 as a rule, there is no answer if in every window the logits of `[CLS]`
    exceed that sum by more. Without one, only a context with no words has no answer.
    """
    may_start = word_starts(context)
    may_end = np.append(may_start[1:], True) & (context.starts < context.ends)
    best, best_sum = None, -np.inf
    null_sum, null_score = np.inf, 1.0
    for window, position, logits in windows:
        size = window.stop - window.start
        own = np.concatenate([logits[:1], logits[position : position + size]], dtype=np.float64)
        normalizer = np.logaddexp.reduce(own, axis=0).sum()
        if own[0].sum() < null_sum:
            null_sum, null_score = own[0].sum(), float(np.exp(own[0].sum() - normalizer))
        if not size:
            continue
        starts = np.where(may_start[window.start : window.stop], own[1:, 0], -np.inf)
        ends = np.where(may_end[window.start : window.stop], own[1:, 1], -np.inf)
        most = min(size, max_answer_tokens)
        ends = np.append(ends, np.full(most - 1, -np.inf))
        ends = np.lib.stride_tricks.sliding_window_view(ends, most)  # [start, length - 1] no copy
        first = int((starts + ends.max(axis=1)).argmax())
        more = int(ends[first].argmax())
        if starts[first] + ends[first, more] > best_sum:
            best_sum = starts[first] + ends[first, more]
            first += window.start
            start, end = span_of(context, range(first, first + more + 1), trims)
            score = float(np.exp(best_sum - normalizer))
            best = FoundAnswer(start, end, context.text[start:end], score)
    declines = no_answer_threshold is not None and null_sum - best_sum > no_answer_threshold
    return FoundAnswer(0, 0, "", null_score) if best is None or declines else best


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


def _looks_like_questions(table: Table) -> bool:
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

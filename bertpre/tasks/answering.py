"""Question answering: a slice of the context for each question.

A window's sequence is `[CLS] question [SEP] context [SEP]`. Position 0 stands for no answer.
"""

import collections
import re
import string
import unicodedata
from collections.abc import Sequence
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
from bertpre.models.architecture import Architecture, Array
from bertpre.models.heads import SpanHead
from bertpre.pretrained import PretrainedModel
from bertpre.read.columns import Row, columns_by_role, single_labels
from bertpre.read.tables import Table, some_of
from bertpre.read.text import clean, is_by_character, search_terms, split_sentences
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Runner
from bertpre.tasks.answering_files import Answer, Question, looks_like_questions, read_questions
from bertpre.tasks.base import Baselines, Labelled, Task, mistake, objects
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
        return not single_labels(table, label_column) and looks_like_questions(table)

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
        may_decline = bool(options.get("may_decline"))
        limit = options.get("max_answer_tokens", runner.encoding.length)  # none, if it is published
        for start in range(0, len(texts[0]), _QUESTIONS_AT_ONCE):
            part = [column[start : start + _QUESTIONS_AT_ONCE] for column in texts]
            sequences, contexts, windows = self._windowed(part, runner.encoding)
            outputs = zip(sequences.first_lengths, runner.by_token(sequences), strict=True)
            for context, own in zip(contexts, windows, strict=True):
                logits = [WindowLogits(window, *next(outputs)) for window in own]
                found.append(best_answer(context, logits, limit, may_decline, trims))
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

    def baselines(self, train: Labelled) -> Baselines:
        return lambda data: {self.baseline_name: objects(overlap_baseline(list(data.targets)))}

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
    context: Located, answer: Answer, window: range, context_position: int
) -> tuple[int, int]:
    """The answer's first and last position, or (0, 0) unless the window holds all of it."""
    covering = context.covering(answer.start, answer.end)
    if not covering or covering.start < window.start or covering.stop > window.stop:
        return 0, 0
    shift = context_position - window.start
    return covering[0] + shift, covering[-1] + shift


def best_answer(
    context: Located,
    windows: Sequence[WindowLogits],
    max_answer_tokens: int,
    may_decline: bool,
    trims: Trims | None = None,
) -> FoundAnswer:
    """The span of whole words with the highest sum of start and end logits in any window.

    With `may_decline`, there is no answer if in every window the logits of `[CLS]` exceed that
    sum. Otherwise, only a context with no words has no answer.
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
    declines = may_decline and null_sum > best_sum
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


def overlap_baseline(questions: Sequence[Question]) -> list[FoundAnswer]:
    """For each question, the sentence of its context that shares most words with it."""
    answers = []
    context, sentences = None, dict[str, set[str]]()
    for question in questions:
        if question.context != context:  # a context's questions come together
            context = question.context
            sentences = {x: set(search_terms(x)) for x in split_sentences(clean(context)[0], "en")}
        asked = set(search_terms(question.question))
        shared = {sentence: len(terms & asked) for sentence, terms in sentences.items()}
        best = max(shared, key=shared.__getitem__, default="")
        answers.append(FoundAnswer(0, 0, best.strip(), 0))
    return answers

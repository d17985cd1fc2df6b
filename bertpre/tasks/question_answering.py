"""A slice of the context for each question. A `Question` is the target of a `FoundAnswer`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bertpre.config import BertConfig, ReadingConfig
from bertpre.config.resolved import TaskSettings
from bertpre.dataset.examples import Examples
from bertpre.dataset.fields import first_rows, open_source
from bertpre.dataset.labelled import Columns, Labelled, objects
from bertpre.dataset.questions import looks_like_questions, named_columns, read_questions
from bertpre.dataset.sequences import Encoding, Sequences, joined
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec
from bertpre.tasks.answer_scores import answer_scores, overlap_baseline, score_answer
from bertpre.tasks.answers import FoundAnswer, WindowLogits, answer_positions, best_answer
from bertpre.tasks.base import Metrics, Row, Task, mistake
from bertpre.tasks.trimming import Trims, learn_trims
from bertpre.vocab import offsets

if TYPE_CHECKING:
    from bertpre.model.heads import Head
    from bertpre.model.runner import Runner

_MOST_QUESTION_TOKENS, _MOST_OVERLAP, _QUESTIONS_AT_ONCE = 64, 128, 2048
_USAGE = """\
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{folder}")
model = AutoModelForQuestionAnswering.from_pretrained("{folder}")
inputs = tokenizer("Your question", "Its context", truncation="only_second", return_tensors="pt")
found = model(**inputs)
first, last = found.start_logits.argmax(), found.end_logits.argmax()
tokenizer.decode(inputs["input_ids"][0, first : last + 1])"""


class _Windowed(NamedTuple):
    sequences: Sequences  # the question, then a window of the context
    contexts: list[offsets.Tokens]  # [questions]
    windows: list[list[offsets.Window]]  # [questions]


class QuestionAnswering(Task):
    losses = ("cross_entropy",)
    baseline_name = "the sentence with most shared words"
    huggingface_class = "BertForQuestionAnswering"
    pipeline = "question-answering"
    reads_raw_text = True
    input_columns = ("question", "context")

    @classmethod
    def claims(cls, path: Path, reading: ReadingConfig) -> bool:
        return looks_like_questions(path, reading)

    @classmethod
    def from_file(
        cls, path: Path, reading: ReadingConfig, asked: TaskSettings, start: PretrainedModel
    ) -> tuple[Self, Labelled]:
        task = cls(TaskSpec(asked.task, [], asked.head, list(cls.input_columns)), asked.loss)
        return task, task.read(path, reading, "train_file")

    def read(
        self, path: Path, reading: ReadingConfig, flag: str, label_column: str = ""
    ) -> Labelled:
        questions = read_questions(str(path), reading, flag)
        if flag == "input_file":  # a published model is not told whether it may decline
            self.spec.options.setdefault("may_decline", not all(x.answers for x in questions))
        texts = [[x.question for x in questions], [x.context for x in questions]]
        return Labelled(texts, objects(questions), [x.where for x in questions])

    def read_inputs(self, path: str, reading: ReadingConfig) -> tuple[list[Row], Columns] | None:
        """SQuAD's nested file gives a row for each question."""
        first = first_rows(open_source(path, reading, "input_file"))
        if not first or not first[0].keys() & {"data", "paragraphs", "qas"}:
            return None
        questions = read_questions(path, reading, "input_file", with_answers=False)
        rows = [{"id": x.id, "question": x.question, "context": x.context} for x in questions]
        return rows, [[x.question for x in questions], [x.context for x in questions]]

    def usual_columns(self, names: list[str]) -> list[str]:
        return named_columns(names)

    def groups(self, data: Labelled) -> list[Any]:
        return list(data.texts[1])

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        contexts = _tokenized(train.texts[1], encoding)
        trims = learn_trims(zip(contexts, (x.answers for x in train.targets), strict=True))
        may_decline = not all(x.answers for x in train.targets)
        self.spec.options.update(trims=trims._asdict(), may_decline=may_decline)

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        """Each window is an example. One that lacks the answer points at `[CLS]`."""
        sequences, contexts, windows = _windowed(data.texts, encoding)
        positions = iter(sequences.first_lengths)
        targets = [
            answer_positions(context, next(iter(question.answers), None), window, next(positions))
            for question, context, own in zip(data.targets, contexts, windows, strict=True)
            for window in own
        ]
        return Examples(sequences, np.array(targets, np.int32))

    def make_head(self, config: BertConfig, dtype: str = "float32") -> "Head":
        from bertpre.model.heads import SpanHead

        return SpanHead(config, dtype)

    def pool(self, outputs: Any, mask: Any) -> Any:
        import tensorflow as tf

        return tf.where(mask[:, 0, :, None] > 0, outputs[:, 0], -1e4)  # [batch, length, 2]

    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        import tensorflow as tf

        log_probabilities = tf.nn.log_softmax(tf.transpose(logits, [0, 2, 1]))  # [batch, 2, length]
        true = tf.one_hot(targets, tf.shape(logits)[1])
        return -tf.reduce_sum(true * log_probabilities, axis=(1, 2)) / 2

    def predict(self, runner: "Runner", texts: Columns) -> np.ndarray:
        options, found = self.spec.options, []
        trims = Trims(**options["trims"]) if "trims" in options else None
        threshold = 0.0 if options.get("may_decline") else None
        for start in range(0, len(texts[0]), _QUESTIONS_AT_ONCE):
            part = [column[start : start + _QUESTIONS_AT_ONCE] for column in texts]
            sequences, contexts, windows = _windowed(part, runner.encoding)
            outputs = zip(sequences.first_lengths, runner.by_token(sequences), strict=True)
            for context, own in zip(contexts, windows, strict=True):
                logits = [WindowLogits(window, *next(outputs)) for window in own]
                found.append(
                    best_answer(context, logits, no_answer_threshold=threshold, trims=trims)
                )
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

    def baseline(self, train: Labelled) -> Callable[[Labelled], np.ndarray]:
        return lambda data: objects(
            [FoundAnswer(0, 0, x, 0) for x in overlap_baseline(list(data.targets))]
        )

    def usage(self, folder: str) -> str:
        return _USAGE.format(folder=folder)

    def metrics(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        return dict(answer_scores(list(targets), [x.text for x in predictions]))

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

    def score_name(self, is_weighted: bool) -> str:
        return "f1"


def _tokenized(texts: Any, encoding: Encoding) -> list[offsets.Tokens]:
    """Questions share their contexts, so each is tokenized once."""
    distinct = list(dict.fromkeys(texts))
    tokenized = dict(zip(distinct, offsets.tokenize(distinct, encoding.tokenizer), strict=True))
    encoding.check_known(joined([x.ids for x in tokenized.values()]).ids)
    return [tokenized[text] for text in texts]


def _windowed(texts: Columns, encoding: Encoding) -> _Windowed:
    questions, contexts = (_tokenized(column, encoding) for column in texts)
    room = encoding.room(2)
    most = min(_MOST_QUESTION_TOKENS, room // 2)
    if longer := sum(len(x.ids) > most for x in questions):
        encoding.warn_once("%s questions are cut to %d tokens.", f"{longer:,}", most)
    firsts, seconds, windows = [], [], []
    for question, context in zip(questions, contexts, strict=True):
        size = room - len(ids := question.ids[:most])
        windows.append(offsets.windows(len(context.ids), size, min(_MOST_OVERLAP, size * 3 // 8)))
        firsts += [ids] * len(windows[-1])
        seconds += [context.ids[x.start : x.end] for x in windows[-1]]
    return _Windowed(
        Sequences(encoding.tokenizer, joined(firsts), joined(seconds)), contexts, windows
    )


TASK = QuestionAnswering

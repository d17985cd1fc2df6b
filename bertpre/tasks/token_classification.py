"""A tag for each word. A target is a `TaggedText`, and a prediction is one with the spans found."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bertpre.config import BertConfig, ReadingConfig
from bertpre.config.resolved import TaskSettings
from bertpre.dataset.conll import WORD_NAMES
from bertpre.dataset.examples import NO_TARGET, Examples
from bertpre.dataset.fields import find_name
from bertpre.dataset.labelled import Columns, Labelled, objects
from bertpre.dataset.sequences import Encoding, Sequences, joined
from bertpre.dataset.spans import TaggedFile, TaggedText
from bertpre.dataset.tagged import has_a_word_on_each_line, looks_tagged, read_tagged
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec
from bertpre.tasks import tags
from bertpre.tasks.base import Metrics, Row, Task, mistake, ratio
from bertpre.tasks.crf import crf_baseline
from bertpre.tasks.tag_scores import tag_scores
from bertpre.tasks.trimming import Trims, learn_trims
from bertpre.vocab import offsets
from bertpre.vocab.words import split_words

if TYPE_CHECKING:
    from bertpre.model.heads import Head
    from bertpre.model.runner import Runner

_SAMPLES = 8
_USAGE = """\
from transformers import pipeline

model = pipeline("token-classification", model="{folder}", aggregation_strategy="simple")
model("Your text")"""


class TokenClassification(Task):
    losses = ("cross_entropy",)
    baseline_name = "CRF"
    huggingface_class = "BertForTokenClassification"
    pipeline = "token-classification"
    reads_raw_text = True
    input_columns = ("text",)

    def __init__(self, spec: TaskSpec, loss: str = "") -> None:
        super().__init__(spec, loss)
        self._tags = tags.TagSet(spec.labels)

    @classmethod
    def claims(cls, path: Path, reading: ReadingConfig) -> bool:
        return looks_tagged(path, reading)

    @classmethod
    def from_file(
        cls, path: Path, reading: ReadingConfig, asked: TaskSettings, start: PretrainedModel
    ) -> tuple[Self, Labelled]:
        file = read_tagged(str(path), reading, "train_file", asked.label_column)
        columns = [asked.label_column] if asked.label_column else []
        spec = TaskSpec(asked.task, tags.find_labels(file), asked.head, ["text"], columns)
        return cls(spec, asked.loss), _labelled(file)

    def read(
        self, path: Path, reading: ReadingConfig, flag: str, label_column: str = ""
    ) -> Labelled:
        column = label_column or "".join(self.spec.label_columns)
        return _labelled(read_tagged(str(path), reading, flag, column))

    def read_inputs(self, path: str, reading: ReadingConfig) -> tuple[list[Row], Columns] | None:
        """A file with a word on each line gives a row for each sentence."""
        if not has_a_word_on_each_line(path, reading):
            return None
        texts = [x.text for x in read_tagged(path, reading, "input_file").texts]
        return [{"text": text} for text in texts], [texts]

    def usual_columns(self, names: list[str]) -> list[str]:
        return [find_name(names, ("text", *WORD_NAMES)) or "text"]

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """An example of each type."""
        examples = {span.type: index for index, text in enumerate(targets) for span in text.spans}
        return np.array(list(examples.values()), int)

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        # A file of words has a space before each comma, so raw text must be given one too.
        spaced = [x.text.count(" ") + 1 >= len(x.words) for x in train.targets if x.words]
        self.spec.options["by_word"] = sum(spaced) > 0.9 * len(train)
        tokenized = self._tokenized(list(train.targets), encoding)
        trims = learn_trims(zip(tokenized, (x.spans for x in train.targets), strict=True))
        self.spec.options["trims"] = trims._asdict()

    def _words(self, text: TaggedText) -> list[tuple[int, int]] | None:
        return text.words or (split_words(text.text) if self.spec.options.get("by_word") else None)

    def _tokenized(self, texts: Sequence[TaggedText], encoding: Encoding) -> list[offsets.Tokens]:
        raw, tokenizer = [x.text for x in texts], encoding.tokenizer
        if self.spec.options.get("by_word"):
            tokenized = offsets.tokenize_words(
                raw, [self._words(x) or [] for x in texts], tokenizer
            )
        else:
            tokenized = offsets.tokenize(raw, tokenizer)
        encoding.check_known(joined([x.ids for x in tokenized]).ids)
        return tokenized

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        """Each window of a long text is an example of its own."""
        tokenized, ids, targets = self._tokenized(list(data.targets), encoding), [], []
        by_text = self._tags.targets(list(data.targets), tokenized, is_training=False)
        for tokens, own in zip(tokenized, by_text, strict=True):
            for start, end, *_ in _windows(tokens, encoding):
                ids.append(tokens.ids[start:end])
                targets.append(np.pad(own[start:end], 1, constant_values=NO_TARGET))
        return Examples(
            Sequences(encoding.tokenizer, joined(ids)), joined(targets).ids, by_token=True
        )

    def make_head(self, config: BertConfig, dtype: str = "float32") -> "Head":
        from bertpre.model.heads import TokenHead

        return TokenHead(config, len(self.labels), dtype)

    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        import tensorflow as tf

        true = tf.one_hot(targets, len(self.labels))  # [batch, length, labels] zeros for no target
        return -tf.reduce_sum(true * tf.nn.log_softmax(logits), axis=(1, 2))

    def example_weights(self, targets: Any, class_weights: np.ndarray) -> Any:
        import tensorflow as tf

        return tf.reduce_sum(tf.cast(targets >= 0, tf.float32), axis=1)

    def predict(self, runner: "Runner", texts: Columns) -> np.ndarray:
        return self._tagged(runner, [TaggedText(text, [], None, "") for text in texts[0]])

    def predict_labelled(self, runner: "Runner", data: Labelled) -> np.ndarray:
        return self._tagged(runner, list(data.targets))

    def _tagged(self, runner: "Runner", texts: Sequence[TaggedText]) -> np.ndarray:
        """Each token takes its logits from the window in which it has most context."""
        encoding, tokenized = runner.encoding, self._tokenized(texts, runner.encoding)
        windows = [_windows(tokens, encoding) for tokens in tokenized]
        ids = [x.ids[a:b] for x, own in zip(tokenized, windows, strict=True) for a, b, *_ in own]
        outputs = iter(runner.by_token(Sequences(encoding.tokenizer, joined(ids))))
        trims, found = Trims(**self.spec.options.get("trims", {"first": {}, "last": {}})), []
        for text, tokens, own in zip(texts, tokenized, windows, strict=True):
            parts = [
                next(outputs)[1 + x.best_start - x.start : 1 + x.best_end - x.start] for x in own
            ]
            spans: Any = self._tags.decode(np.concatenate(parts), tokens, self._words(text), trims)
            found.append(text._replace(spans=spans))
        return objects(found)

    def decode(self, predictions: np.ndarray) -> list[Row]:
        def entity(text: str, start: int, end: int, kind: str, score: float) -> Row:
            place = {"start": int(start), "end": int(end)}
            return {"type": kind, "text": text[start:end], **place, "score": round(score, 6)}

        return [{"entities": [entity(x.text, *span) for span in x.spans]} for x in predictions]

    def baseline(self, train: Labelled) -> Callable[[Labelled], np.ndarray]:
        def predict(data: Labelled) -> np.ndarray:
            found = crf_baseline(self._file(train.targets), list(data.targets))
            return objects([x._replace(spans=y) for x, y in zip(data.targets, found, strict=True)])

        return predict

    def usage(self, folder: str) -> str:
        return _USAGE.format(folder=folder)

    def _file(self, targets: np.ndarray) -> TaggedFile:
        return TaggedFile(list(targets), self._tags.is_plain)

    def metrics(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        found = tag_scores(self._file(targets), [x.spans for x in predictions])
        found["per_class"] = found.pop("by_type")
        return found

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        sides = zip(map(_spans, predictions), map(_spans, targets), strict=True)
        return np.array([(len(found & true), len(found), len(true)) for found, true in sides])

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        right, found, true = sums.T
        if self._tags.is_plain:
            return {"accuracy": ratio(right, true)}
        f1 = ratio(2 * right, found + true)
        return {"entity_f1": f1, "precision": ratio(right, found), "recall": ratio(right, true)}

    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        """By the score of the surest wrong span. Texts with only missed spans come last."""
        ranked = []
        for index, (found, true) in enumerate(zip(predictions, data.targets, strict=True)):
            missed, wrong = _spans(true) - _spans(found), _spans(found) - _spans(true)
            if missed or wrong:
                sure = max((x.score for x in found.spans if x[:3] in wrong), default=None)
                sides = (
                    [f"{true.text[a:b]} ({y})" for a, b, y in sorted(x)] for x in (missed, wrong)
                )
                ranked.append(mistake(data, index, *sides, probability=sure))
        return sorted(ranked, key=lambda row: -(row["probability"] or 0))[:most]

    def samples(self, predictions: np.ndarray, data: Labelled) -> list[Row]:
        """Evenly spread over the short texts in which something was found."""
        tagged = objects([x for x in predictions if x.spans and len(x.text) < 400])
        chosen = tagged[:: max(1, len(tagged) // _SAMPLES)][:_SAMPLES]
        return [{"text": x.text, **row} for x, row in zip(chosen, self.decode(chosen), strict=True)]

    def score_name(self, is_weighted: bool) -> str:
        return "accuracy" if self._tags.is_plain else "entity_f1"


def _labelled(file: TaggedFile) -> Labelled:
    return Labelled(
        [[x.text for x in file.texts]], objects(file.texts), [x.where for x in file.texts]
    )


def _windows(tokens: offsets.Tokens, encoding: Encoding) -> list[offsets.Window]:
    return offsets.windows(len(tokens.ids), encoding.room(1), encoding.room(1) // 4)


def _spans(text: TaggedText) -> set[tuple[Any, ...]]:
    return {tuple(span[:3]) for span in text.spans}


TASK = TokenClassification

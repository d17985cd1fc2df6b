"""Tagging: a tag for each word, or entities as spans of the text."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertpre.config import TaskConfig
from bertpre.config.recipes import TaskRecipe
from bertpre.dataset.sequences import (
    NO_TARGET,
    Columns,
    Encoding,
    Examples,
    Sequences,
    Windows,
    cut_windows,
)
from bertpre.errors import UserError
from bertpre.models.architecture import Architecture
from bertpre.models.heads import Head, TokenFeaturesHead, TokenHead
from bertpre.pretrained import PretrainedModel
from bertpre.read.columns import NAMES, Row, find_name, nested, text_of
from bertpre.read.tables import Table
from bertpre.read.text import split_words
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Runner
from bertpre.tasks.base import (
    Baselines,
    Embedded,
    Labelled,
    Metrics,
    Task,
    mistake,
    objects,
    per_class,
    precision_recall_f1,
)
from bertpre.tasks.crf import crf_baseline
from bertpre.tasks.labels import warn_of_odd_labels
from bertpre.tasks.tagged_files import (
    TaggedFile,
    has_a_word_on_each_line,
    join_words,
    looks_tagged,
    read_tagged,
)
from bertpre.tasks.tags import TaggedText, TagSet
from bertpre.vocab import Encoded
from bertpre.vocab.offsets import ONNX_HELPERS, Located, Trims, learn_trims

_SAMPLES = 8
_USAGE = """\
from transformers import pipeline

model = pipeline("token-classification", model="{folder}", aggregation_strategy="simple")
model("Your text")"""


_ONNX_USAGE = """\
def best_tags(scores):
    # [words] from [words, labels]: the likeliest tags in which I-X follows only B-X or I-X
    opens = np.array([x[:2] != "I-" or f"B{x[1:]}" not in labels for x in labels])
    legal = opens | np.array([[a[2:] == b[2:] for b in labels] for a in labels])  # [from, to]
    best, steps = np.where(opens, scores[0], -np.inf), []
    for row in scores[1:]:
        totals = np.where(legal, best[:, None], -np.inf)
        best = totals.max(axis=0) + row
        steps.append(totals.argmax(axis=0))
    path = [best.argmax()]
    for step in reversed(steps):
        path.append(step[path[-1]])
    return path[::-1]


def entities(text):
    is_plain = not all(x == "O" or x[:2] in ("B-", "I-") for x in labels)  # a tag for each word
    words = words_of(text, UNSPACED if options["by_word"] or is_plain else UNSPACED + HANGUL)
    read, origins = text, np.arange(len(text) + 1)
    if options["by_word"]:  # training had a space between all words
        read = " ".join(text[a:b] for a, b in words)
        origins = np.array([i for a, b in words for i in range(a, b + 1)])
    encoding = tokenizer.encode(read)
    if not (positions := range(1, len(encoding) - 1)):
        return []
    places = origins[places_of(read, encoding, positions)]
    logits, end = np.zeros((len(places), len(labels))), 0
    for first, found in windows(encoding, positions, [0], LENGTH - 2, (LENGTH - 2) // 4):
        middle, end = (end + first) // 2, first + len(found) - 1  # windows share their overlap
        logits[middle:end] = found[1 + middle - first :]
    logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
    is_first = word_starts(places, words)
    inside = [labels.index(f"I{x[1:]}" if f"I-{x[2:]}" in labels else x) for x in labels]
    logits = np.where(is_first[:-1, None], logits, logits[:, inside])  # B-X goes on as I-X
    edges, runs = np.flatnonzero(is_first), []
    for a, b, tag in zip(edges, edges[1:], best_tags(np.add.reduceat(logits, edges[:-1]))):
        kind = labels[tag] if is_plain else labels[tag][2:]
        if is_plain or labels[tag][0] != "I" or not runs or runs[-1][0] != kind:
            runs.append((kind, a, []))
        runs[-1][2].extend(np.exp(logits[a:b, tag]))
    found = []
    for kind, a, scores in runs:
        own = places[a : a + len(scores)]
        start, end = (int(own[0, 0]), int(own[-1, 1])) if is_plain else trimmed(text, own)
        if kind and start < end:
            place = {"start": start, "end": end, "score": float(np.mean(scores))}
            found.append({"type": kind, "text": text[start:end], **place})
    return found


def predict(texts):
    return [{"entities": entities(text)} for text in texts]"""


class Tagging(Task):
    """A target is a `TaggedText`, and a prediction is one with the spans that were found."""

    losses = ("cross_entropy",)
    baseline_name = "CRF"
    class_kind = "ForTokenClassification"
    pipeline = "token-classification"
    input_columns = ("text",)

    @functools.cached_property
    def _tags(self) -> TagSet:
        return TagSet(self.labels)

    @classmethod
    def claims(cls, table: Table, label_column: str) -> bool:
        return looks_tagged(table, label_column)

    @classmethod
    def from_table(
        cls, table: Table, name: str, asked: TaskConfig, start: PretrainedModel
    ) -> tuple[TaskSpec, Labelled]:
        file = read_tagged(table, asked.label_column or "")
        named = [asked.label_column] if asked.label_column else []
        options = {"columns": list(file.columns), "tag_column": file.tag_column}
        spec = TaskSpec(name, _find_labels(file), asked.head, ["text"], named, options, True)
        return spec, _labelled(file)

    def read(self, table: Table, label_column: str = "") -> Labelled:
        options, column = self.spec.options, label_column or "".join(self.spec.label_columns)
        trained_on = options.get("columns", ()), options.get("tag_column", "")
        types = {x[2:] for x in self.labels} if options.pop("reads_last_column", False) else None
        file = read_tagged(table, column, trained_on, types)
        if types:  # the next file is read as this one was
            options.update(columns=list(file.columns), tag_column=file.tag_column)
        return _labelled(file)

    def as_inputs(self, table: Table) -> Table:
        """A file with a word on each line gives a row for each sentence."""
        if not has_a_word_on_each_line(table):
            return table
        return table.with_rows([{"text": x.text} for x in read_tagged(table).texts])

    def text_columns(self, table: Table) -> list[str]:
        usual = find_name(table.names, ("text", *NAMES["words"]))
        return [usual] if usual and not table.config.text_column else super().text_columns(table)

    def texts(self, table: Table, column: str) -> list[str]:
        """A list is a sentence's words."""
        values = table.column(column)
        if find_name([column], NAMES["words"]):  # a CSV file has them printed
            values = list(map(nested, values))
        joined = iter(join_words([list(map(str, x)) for x in values if isinstance(x, list)]))
        return [next(joined) if isinstance(x, list) else text_of(x) for x in values]

    def groups(self, data: Labelled) -> list[Any]:
        return list(data.texts[0])

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """An example of each type."""
        examples = {span.type: index for index, text in enumerate(targets) for span in text.spans}
        return np.array(list(examples.values()), int)

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        super().fit(train, heldout, encoding)
        # A file of words has a space before each comma, so raw text must be given one too.
        spaced = [x.text.count(" ") + 1 >= len(x.words) for x in train.targets if x.words]
        self.spec.options["by_word"] = sum(spaced) > 0.9 * len(train)
        located, _, _ = self._located(list(train.targets), encoding)
        examples = zip(located, (x.spans for x in train.targets), strict=True)
        self.spec.options["trims"] = learn_trims(examples, encoding.tokenizer.special.unk)._asdict()

    def _words(self, text: TaggedText) -> list[tuple[int, int]] | None:
        return text.words or (split_words(text.text) if self.spec.options.get("by_word") else None)

    def _located(
        self, texts: Sequence[TaggedText], encoding: Encoding
    ) -> tuple[list[Located], Sequences, Windows]:
        """The texts' tokens, and those in windows that overlap by a quarter."""
        words = [self._words(x) or [] for x in texts] if self.spec.options.get("by_word") else None
        located, ids = encoding.locate([x.text for x in texts], words)
        windows = cut_windows(ids.lengths, encoding.room(1), encoding.room(1) // 4)
        encoding.count_windows(windows)
        return located, Sequences(encoding.tokenizer, windows.of(ids)), windows

    def recipe(self, start: PretrainedModel) -> TaskRecipe:
        """More epochs than usual, since an example has many tags to learn."""
        return TaskRecipe(epochs=lambda steps: min(20, max(3, math.ceil(1000 / steps))))

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        """Each window of a long text is an example of its own."""
        located, sequences, windows = self._located(list(data.targets), encoding)
        targets = windows.of(Encoded.of(self._tags.targets(list(data.targets), located))).ids
        return Examples(sequences, sequences.lined_up(targets, NO_TARGET), by_token=True)

    @property
    def head(self) -> Head:
        return TokenHead(len(self.labels))

    def loss(self, logits: Any, targets: Any) -> Any:
        import tensorflow as tf

        true = tf.one_hot(targets, len(self.labels))  # [batch, length, labels] zeros for no target
        return -tf.reduce_sum(true * tf.nn.log_softmax(logits), axis=(1, 2))

    def example_weights(self, targets: Any) -> Any:
        import tensorflow as tf

        return tf.reduce_sum(tf.cast(targets >= 0, tf.float32), axis=1)

    def probe_head(self, model: Architecture) -> Head | None:
        return TokenFeaturesHead()

    def embedded(self, runner: Runner, data: Labelled) -> Embedded:
        located, sequences, windows = self._located(list(data.targets), runner.encoding)
        tags = windows.of(Encoded.of(self._tags.targets(list(data.targets), located))).ids
        states = np.concatenate([x[1:-1] for x in runner.by_token(sequences)])
        owners, known = np.repeat(windows.owners, windows.ends - windows.starts), tags >= 0
        targets = np.eye(len(self.labels), dtype=np.float32)[tags[known]]
        return Embedded({"none": states[known]}, targets, owners[known], len(data))

    def predict(self, runner: Runner, texts: Columns) -> np.ndarray:
        return self._tagged(runner, [TaggedText(text, [], None, "") for text in texts[0]])

    def predict_labelled(self, runner: Runner, data: Labelled) -> np.ndarray:
        return self._tagged(runner, list(data.targets))

    def _tagged(self, runner: Runner, texts: Sequence[TaggedText]) -> np.ndarray:
        """Each token takes its logits from the window in which it has most context."""
        located, sequences, windows = self._located(texts, runner.encoding)
        logits, shifts = runner.by_token(sequences), 1 - windows.starts  # `[CLS]` comes first
        firsts, lasts = windows.best_starts + shifts, windows.best_ends + shifts
        trims, found = Trims(**self.spec.options.get("trims", {"first": {}, "last": {}})), []
        for text, tokens, own in zip(texts, located, windows.by_text(), strict=True):
            whole = np.concatenate([logits[i][firsts[i] : lasts[i]] for i in own])
            spans: Any = self._tags.decode(whole, tokens, self._words(text), trims)
            found.append(text._replace(spans=spans))
        return objects(found)

    def decode(self, predictions: np.ndarray) -> list[Row]:
        def entity(text: str, start: int, end: int, kind: str, score: float) -> Row:
            place = {"start": int(start), "end": int(end)}
            return {"type": kind, "text": text[start:end], **place, "score": round(score, 6)}

        return [{"entities": [entity(x.text, *span) for span in x.spans]} for x in predictions]

    def baselines(self, train: Labelled) -> Baselines:
        tagged = functools.partial(crf_baseline, list(train.targets))
        return lambda data: {self.baseline_name: objects(tagged(list(data.targets)))}

    def usage(self, folder: str) -> str:
        return _USAGE.format(folder=folder)

    def onnx_usage(self) -> str:
        return ONNX_HELPERS + _ONNX_USAGE

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        """An entity is right only if its start, its end and its type all are, as in seqeval."""
        return np.array(
            [list(map(len, spans)) for spans in _right_found_true(predictions, targets)]
        )

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        scores = precision_recall_f1(*sums.T)
        if self._tags.is_plain:
            return {"accuracy": scores["recall"]}
        return {"entity_f1": scores.pop("f1"), **scores}

    def details(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        sides = zip(*_right_found_true(predictions, targets), strict=True)
        counts = [collections.Counter(x[2] for spans in side for x in spans) for side in sides]
        types = sorted(counts[1] | counts[2])
        return {"per_class": per_class(types, np.array([[n[x] for x in types] for n in counts]))}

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

    @property
    def score_name(self) -> str:
        return "accuracy" if self._tags.is_plain else "entity_f1"


def _labelled(file: TaggedFile) -> Labelled:
    texts = file.texts
    return Labelled([[x.text for x in texts]], objects(texts), [x.where for x in texts])


def _spans(text: TaggedText) -> set[tuple[Any, ...]]:
    return {tuple(span[:3]) for span in text.spans}


def _right_found_true(predictions: np.ndarray, targets: np.ndarray) -> list[tuple[set[Any], ...]]:
    sides = zip(map(_spans, predictions), map(_spans, targets), strict=True)
    return [(found & true, found, true) for found, true in sides]


def _find_labels(file: TaggedFile) -> list[str]:
    """Entities are trained as IOB2, whatever the file's scheme."""
    counts = collections.Counter(span.type for text in file.texts for span in text.spans)
    if not (types := sorted(counts)):
        raise UserError(f"From {file.texts[0].where} on, nothing is tagged. Tag some entities.")
    firsts = {span.type: text.where for text in reversed(file.texts) for span in text.spans}
    warn_of_odd_labels(counts, firsts.__getitem__)
    return types if file.is_plain else ["O", *(f"{role}-{x}" for x in types for role in "BI")]

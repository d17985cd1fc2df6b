"""What the tasks share that label a table's whole texts. Predictions are [examples, labels]."""

import abc
import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import special

from bertpre.config import TaskConfig
from bertpre.dataset.sequences import Columns, Encoding, Examples, TargetsAt, TaskBatch
from bertpre.errors import UserError
from bertpre.models.architecture import (
    POOLINGS,
    SEQUENCE_CLASSIFICATION,
    Architecture,
    Array,
    Tokens,
)
from bertpre.models.heads import CnnHead, FeaturesHead, Head, LinearHead, PooledHead
from bertpre.pretrained import PretrainedModel
from bertpre.read.columns import ClassName, Row, as_list, choose_label_columns, choose_text_columns
from bertpre.read.tables import Table
from bertpre.run.checkpoints import POOLED_BY, TaskSpec
from bertpre.runner import Runner
from bertpre.tasks.base import FEW_ROWS, Baselines, Embedded, Labelled, Task, mistake
from bertpre.tasks.labels import single_cells, spelled
from bertpre.tasks.tfidf import Estimators, Features, Tfidf, as_code, in_blocks

if TYPE_CHECKING:
    from bertpre.models.tensorflow_ops import TensorFlowOps

log = logging.getLogger(__name__)


_HEADS: dict[str, Callable[[int], Head]] = {"linear": LinearHead, "cnn": CnnHead}
_SUSPECTS, _MOST_SEARCHED = 200, 2000
_MOST_PROBED_LABELS = 1000  # its targets are dense


_PIPELINE = """\
from transformers import pipeline

model = pipeline("text-classification", model="{folder}")
model({text}, truncation=True{options})"""
_WINDOWS = """\
# A text that is longer than the model goes in windows, whose logits are weighted by their tokens.
def logits_of(text):
    windows = model.tokenizer(
        text, truncation=True, return_overflowing_tokens=True, padding=True, return_tensors="pt"
    )
    del windows["overflow_to_sample_mapping"]
    weights = windows["attention_mask"].sum(1, keepdim=True)
    return (model.model(**windows).logits * weights).sum(0) / weights.sum()"""


_ONNX_CUT = """\
def logits_of(texts):
    return run(tokenizer.encode_batch(texts))"""
_ONNX_WINDOWS = """\
def logits_of(texts):
    # A long text is read in windows, whose logits are weighted by their tokens.
    encodings = tokenizer.encode_batch(texts)
    logits = run(encodings)
    for row, encoding in enumerate(encodings):
        if encoding.overflowing:
            windows = [encoding, *encoding.overflowing]
            tokens = [sum(x.attention_mask) for x in windows]
            logits[row] = np.average(run(windows), axis=0, weights=tokens)
    return logits"""


class WholeTextTask(Task):
    heads = tuple(_HEADS)
    baseline_name = "TF-IDF"
    class_kind = SEQUENCE_CLASSIFICATION
    pipeline = "text-classification"
    can_self_train = True
    pipeline_options: ClassVar[str] = ""
    onnx_ending: ClassVar[str]  # of the function `predict`
    labels_in = staticmethod(single_cells)

    @functools.cached_property
    def _tfidfs(self) -> dict[int, tuple[Labelled, Tfidf]]:
        return {}

    # Files

    @classmethod
    @abc.abstractmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        """Whether to take this task without --task. Labels that are unclear are refused."""

    @classmethod
    @abc.abstractmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        """The names of the model's outputs."""

    @abc.abstractmethod
    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray: ...

    @classmethod
    def claims(cls, table: Table, label_column: str) -> bool:
        return cls.suits(table, choose_label_columns(table, label_column))

    @classmethod
    def from_table(
        cls, table: Table, name: str, asked: TaskConfig, start: PretrainedModel | None
    ) -> tuple[TaskSpec, Labelled]:
        label_columns = choose_label_columns(table, asked.label_column or "")
        text_columns = choose_text_columns(table, label_columns)
        labels = cls.find_labels(table, label_columns, is_guessed=not asked.task)
        options = {"windows": asked.windows and len(text_columns) == 1}
        spec = TaskSpec(name, labels, asked.head, text_columns, label_columns, options)
        return spec, cls(spec)._labelled(table, text_columns, label_columns)

    def read(self, table: Table, label_column: str = "") -> Labelled:
        labels = choose_label_columns(table, label_column, self.spec.label_columns)
        text_columns = choose_text_columns(table, labels, self.spec.text_columns)
        return self._labelled(table, text_columns, labels)

    def _labelled(self, table: Table, text_columns: list[str], labels: list[str]) -> Labelled:
        cells = zip(*(self.label_cells(table, name) for name in labels), strict=True)
        if empty := [i for i, row in enumerate(cells) if not any(map(spelled, row))]:
            if len(empty) == len(table.rows):
                raise UserError(f"{table.name} has no labels in {labels[0]!r}. Label some rows.")
            log.warning("%s: rows with no label are left out.", table.where_all(empty))
            table = table.without(empty)
        targets = self.read_targets(table, labels)
        places = list(map(table.where, range(len(targets))))
        return Labelled(list(map(table.texts, text_columns)), targets, places)

    def label_cells(self, table: Table, column: str) -> list[Any]:
        """Classes that the file both numbers and names go by number, if the model's do."""
        is_raw = self.spec.options.get("raw_labels")  # it was trained on the cells as stored
        values = table.column(column) if is_raw else self.labels_in(table, column)
        names = {x for value in values for x in as_list(value) if isinstance(x, ClassName)}
        if not names or not self.takes_numbers(set() if is_raw else set(names)):
            return values

        def number(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(number, value))
            return -1 if value is None and "-1" in self.labels else getattr(value, "number", value)

        return list(map(number, values))

    def takes_numbers(self, names: set[str]) -> bool:
        """Of a file's classes, in place of these names."""
        are_numbered = all(re.fullmatch(r"(LABEL_|-)?\d+", label) for label in self.labels)
        return are_numbered and not names & set(self.labels)

    def column_settings(self) -> dict[str, str]:
        texts, labels = ",".join(self.spec.text_columns), ",".join(self.spec.label_columns)
        return {"text_column": texts, "label_column": labels}

    # Training

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        """As `loss` takes them."""
        return targets

    @abc.abstractmethod
    def soft_targets(self, logits: np.ndarray) -> np.ndarray:
        """[examples, labels] what a student learns from a teacher's logits."""

    def as_soft_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.training_targets(targets).astype(np.float32)

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        return self.examples_of(data.texts, self._targets_at(data), encoding)

    def _targets_at(self, data: Labelled) -> TargetsAt:
        return lambda rows: self.training_targets(data.targets[rows])

    def examples_of(self, texts: Columns, targets: TargetsAt, encoding: Encoding) -> Examples:
        if not self.spec.options.get("windows"):
            return Examples(encoding.cut(texts), targets)
        sequences, counts = encoding.windows(texts[0])
        if longer := int((counts > encoding.trained_windows).sum()):
            message = "%s texts are trained on in their first %d windows, and scored in all."
            encoding.warn_once(message, f"{longer:,}", encoding.trained_windows)
        return Examples(sequences, targets, counts, most=encoding.trained_windows)

    @property
    def head(self) -> Head:
        if pooling := self.spec.options.get(POOLED_BY):
            return PooledHead(len(self.labels), pooling)
        return _HEADS[self.spec.head](len(self.labels))

    def outputs(
        self, ops: "TensorFlowOps", model: Architecture, batch: TaskBatch, texts: int
    ) -> Array:
        """The mean of a text's windows, weighted by their tokens."""
        import keras

        size, windows, length = keras.ops.shape(batch.token_ids)
        tokens = Tokens(*(keras.ops.reshape(x, [-1, length]) for x in batch[:4]))
        logits = self.head(ops.repeated(windows), model, tokens)  # [batch * windows, labels]
        logits = keras.ops.reshape(logits, [size, windows, len(self.labels)])
        counts = ops.cast(ops.sum(batch.sequence_ids, axis=2), "float32")[:, :, None]
        return ops.sum(logits * counts, axis=1) / keras.ops.maximum(ops.sum(counts, axis=1), 1.0)

    def heldout_loss(self, predictions: np.ndarray, targets: np.ndarray) -> float | None:
        """Without class weights."""
        plain = type(self)(self.spec, self.loss_name)
        losses = [
            plain.loss(predictions[rows], self.training_targets(targets[rows]))
            for rows in in_blocks(*predictions.shape)
        ]
        return float(np.concatenate(losses).mean())

    # The probe

    def probe_head(self, model: Architecture) -> Head | None:
        fits = self.is_stock and model.has_features and len(self.labels) <= _MOST_PROBED_LABELS
        return FeaturesHead(POOLINGS) if fits else None

    def embedded(self, runner: Runner, data: Labelled) -> Embedded:
        """The mean of a text's windows gives a linear model the mean of their logits."""
        each = np.split(self.predict(runner, data.texts), len(POOLINGS), axis=1)
        features = dict(zip(POOLINGS, each, strict=True))
        targets = self.as_soft_targets(data.targets)
        return Embedded(features, targets, np.arange(len(data)), len(data))

    def use_pooling(self, pooling: str) -> None:
        self.spec.options[POOLED_BY] = pooling

    # Predicting and scoring

    def predict(self, runner: Runner, texts: Columns) -> np.ndarray:
        if not self.spec.options.get("windows"):
            return runner(runner.encoding.cut(texts))
        sequences, counts = runner.encoding.windows(texts[0])
        firsts, tokens = counts.cumsum() - counts, sequences.lengths[:, None].astype(np.float32)
        weights = tokens / np.repeat(np.add.reduceat(tokens, firsts), counts, axis=0)
        return np.add.reduceat(runner(sequences) * weights, firsts)

    @abc.abstractmethod
    def linear_model(self) -> Any:
        """The estimator of scikit-learn that TF-IDF feeds."""

    def other_models(self) -> Estimators:
        """On the same features, by name. They join it in a self-training teacher."""
        return {}

    def _simple_models(self) -> Estimators:
        return {self.baseline_name: self.linear_model()} | self.other_models()

    def tfidf(self, train: Labelled, features: Features | None = None) -> Tfidf:
        """With `features` in place of words and characters."""
        if id(train) in self._tfidfs and not features:
            return self._tfidfs[id(train)][1]
        tfidf = Tfidf(train.texts, self._targets_at(train), len(self.labels), features)
        if not features:
            self._tfidfs[id(train)] = train, tfidf
            if len(tfidf.rows) < len(train):
                log.info("TF-IDF is trained on a sample of %s rows.", f"{len(tfidf.rows):,}")
        return tfidf

    def baselines(self, train: Labelled) -> Baselines:
        scores = self.tfidf(train).fit(self._simple_models())
        return lambda data: scores(data.texts)

    def cross_validated(self, data: Labelled, folds: np.ndarray) -> dict[str, np.ndarray]:
        """The scores of `baselines` that were not trained on each row's fold."""
        return self.tfidf(data).cross_validated(folds, self._simple_models())

    def baseline_code(self, name: str, train: Labelled) -> str:
        models = self._simple_models()
        return as_code(models[name], train.texts, self.link) if name in models else ""

    def suspect_rows(self, train: Labelled, asks_baseline: bool) -> np.ndarray | None:
        """Those that a TF-IDF gets wrong which has not seen them."""
        if not asks_baseline or len(train) < FEW_ROWS:
            return np.random.default_rng(0).permutation(len(train))[:_MOST_SEARCHED]
        tfidf, model = self.tfidf(train), self.linear_model()
        errors = tfidf.out_of_fold(model, lambda x, rows: self.errors(x, train.targets[rows]))
        return tfidf.rows[np.argsort(-errors)[: min(_SUSPECTS, np.count_nonzero(errors > 0))]]

    @abc.abstractmethod
    def errors(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """[examples] above 0 for a wrong answer, and larger for a more confident one."""

    @abc.abstractmethod
    def label_of(self, target: np.ndarray) -> Any:
        """As `decode` would give it."""

    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        errors = self.errors(predictions, data.targets)
        worst = np.argsort(-errors, kind="stable")[: min(most, np.count_nonzero(errors > 0))]
        found = []
        for index, row in zip(worst, self.decode(predictions[worst]), strict=True):
            sure = row.get(f"probability_{row['prediction']}")
            label = self.label_of(data.targets[index])
            found.append(mistake(data, index, label, row["prediction"], probability=sure))
        return found

    def usage(self, folder: str) -> str:
        is_pair = len(self.spec.text_columns) == 2
        text = '{"text": "The first text", "text_pair": "The second"}' if is_pair else '"Your text"'
        code = _PIPELINE.format(folder=folder, text=text, options=self.pipeline_options)
        return f"{code}\n\n\n{_WINDOWS}" if self.spec.options.get("windows") else code

    def onnx_usage(self) -> str:
        logits = _ONNX_WINDOWS if self.spec.options.get("windows") else _ONNX_CUT
        ending = self.onnx_ending.format(thresholds=self.spec.options.get("thresholds") or 0.5)
        return f"{logits}\n\n\ndef predict(texts):\n{ending}"


def normalizer_and_means(logits: np.ndarray, link: str) -> tuple[np.ndarray, np.ndarray]:
    """A loss is that normalizer less the targets times the logits. The means are its gradient."""
    if link == "softmax":
        odds = np.exp(logits - (highest := logits.max(axis=1, keepdims=True)))
        return highest + np.log(total := odds.sum(axis=1, keepdims=True)), odds / total
    if link == "sigmoid":
        return np.logaddexp(0, logits), special.expit(logits)
    return logits**2 / 2, logits


def best_weights(members: Sequence[np.ndarray], targets: np.ndarray, link: str) -> np.ndarray:
    """[members] none negative, whose weighted sum of logits has the least loss.

    `targets` are [examples, labels]. `link` is "softmax", "sigmoid" or "identity".
    """
    from scipy import optimize

    # As Platt (1999) does, so that no mistakes do not mean certainty.
    smoothing = 0 if link == "identity" else 2 / (len(targets) + 2)
    uniform = 0.5 if link == "sigmoid" else 1 / targets.shape[1]

    def of_block(weights: np.ndarray, rows: slice) -> np.ndarray:
        """[1 + members] the loss, and its gradient."""
        stacked = np.stack([x[rows] for x in members], -1, dtype=float)  # [rows, labels, members]
        logits, true = stacked @ weights, targets[rows] + (uniform - targets[rows]) * smoothing
        normalizer, means = normalizer_and_means(logits, link)
        return np.r_[normalizer.sum() - (true * logits).sum(), np.tensordot(means - true, stacked)]

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        sums = np.sum([of_block(weights, rows) for rows in in_blocks(*targets.shape)], axis=0)
        return sums[0], sums[1:]

    start, bounds = np.full(len(members), 1 / len(members)), [(0, 20)] * len(members)
    return optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x

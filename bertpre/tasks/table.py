"""What the tasks share that label a table's whole texts. Predictions are [examples, labels]."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bertpre.config import BertConfig, ReadingConfig
from bertpre.config.resolved import TaskSettings
from bertpre.dataset.examples import MOST_TRAINED_WINDOWS, Examples, TargetsAt
from bertpre.dataset.labelled import Columns, Labelled
from bertpre.dataset.sequences import Encoding
from bertpre.dataset.table import Table, choose_label_columns, choose_text_columns, read_table
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec
from bertpre.tasks.base import Row, Task, mistake
from bertpre.tasks.tfidf import Features, Tfidf

if TYPE_CHECKING:
    from bertpre.model.heads import Head
    from bertpre.model.runner import Runner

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


class TableTask(Task):
    heads = ("linear", "cnn")
    baseline_name = "TF-IDF"
    huggingface_class = "BertForSequenceClassification"
    pipeline = "text-classification"
    pipeline_options: ClassVar[str] = ""
    link: ClassVar[str]  # from logits to what they predict: softmax, sigmoid or identity

    # Labels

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
    def from_file(
        cls, path: Path, reading: ReadingConfig, asked: TaskSettings, start: PretrainedModel
    ) -> tuple[Self, Labelled]:
        return cls.from_table(read_table(str(path), reading, "train_file"), asked, asked.task)

    @classmethod
    def from_table(cls, table: Table, asked: TaskSettings, name: str) -> tuple[Self, Labelled]:
        label_columns = choose_label_columns(table, asked.label_column)
        text_columns = choose_text_columns(table, label_columns)
        labels = cls.find_labels(table, label_columns, is_guessed=not asked.task)
        options = {"windows": asked.windows and len(text_columns) == 1}
        task = cls(
            TaskSpec(name, labels, asked.head, text_columns, label_columns, options), asked.loss
        )
        return task, task._labelled(table, text_columns, label_columns)

    def read(
        self, path: Path, reading: ReadingConfig, flag: str, label_column: str = ""
    ) -> Labelled:
        table, spec = read_table(str(path), reading, flag), self.spec
        if flag == "eval_file":
            return self._labelled(table, spec.text_columns, spec.label_columns)
        has_them = {*map(str.casefold, table.rows[0])} >= {*map(str.casefold, spec.label_columns)}
        named = label_column or (",".join(spec.label_columns) if has_them else "")
        labels = choose_label_columns(table, named)
        return self._labelled(table, choose_text_columns(table, labels, spec.text_columns), labels)

    def _labelled(self, table: Table, text_columns: list[str], labels: list[str]) -> Labelled:
        targets = self.read_targets(table, table.find(labels, "label_column"))
        places = list(map(table.where, range(len(targets))))
        return Labelled(table.texts(text_columns), targets, places)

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
        if longer := int((counts > MOST_TRAINED_WINDOWS).sum()):
            message = "%s texts are trained on in their first %d windows, and scored in all."
            encoding.warn_once(message, f"{longer:,}", MOST_TRAINED_WINDOWS)
        return Examples(sequences, targets, counts)

    def make_head(self, config: BertConfig, dtype: str = "float32") -> "Head":
        from bertpre.model.heads import HEADS

        return HEADS[self.spec.head](config, len(self.labels), dtype)

    def pool(self, outputs: Any, mask: Any) -> Any:
        import tensorflow as tf

        tokens = tf.cast(
            tf.reduce_sum(mask, axis=2, keepdims=True), tf.float32
        )  # [batch, windows, 1]
        weights = tokens / tf.maximum(tf.reduce_sum(tokens, axis=1, keepdims=True), 1)
        return tf.reduce_sum(outputs * weights, axis=1)

    # Predicting and scoring

    def predict(self, runner: "Runner", texts: Columns) -> np.ndarray:
        if not self.spec.options.get("windows"):
            return runner(runner.encoding.cut(texts))
        sequences, counts = runner.encoding.windows(texts[0])
        firsts, tokens = counts.cumsum() - counts, sequences.lengths[:, None].astype(np.float32)
        weights = tokens / np.repeat(np.add.reduceat(tokens, firsts), counts, axis=0)
        return np.add.reduceat(runner(sequences) * weights, firsts)

    @abc.abstractmethod
    def linear_model(self) -> Any:
        """The estimator of scikit-learn that TF-IDF feeds."""

    def teaching_models(self) -> list[Any]:
        """Other estimators on the same features, which join it in a self-training teacher."""
        return []

    def tfidf(
        self, train: Labelled, is_weighted: bool = False, features: Features | None = None
    ) -> Tfidf:
        model = self.linear_model()
        if is_weighted and "class_weight" in model.get_params():  # as macro-F1 then decides
            model.set_params(class_weight="balanced")
        return Tfidf(train.texts, self._targets_at(train), len(self.labels), model, features)

    def baseline(self, train: Labelled) -> Callable[[Labelled], np.ndarray]:
        model = self.tfidf(train).fit(np.arange(len(train)))
        return lambda data: model(data.texts)

    def calibration_error(self, logits: np.ndarray, targets: np.ndarray) -> float | None:
        return None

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

"""What a task owns: its files, examples, head, loss, metrics, baseline and Hugging Face class."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bertpre.config import BertConfig, ReadingConfig
from bertpre.config.resolved import TaskSettings
from bertpre.dataset.examples import Examples
from bertpre.dataset.labelled import Columns, Labelled
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec

if TYPE_CHECKING:
    from bertpre.model.heads import Head, TaskModel
    from bertpre.model.runner import Runner

Metrics = dict[str, Any]
Row = dict[str, Any]


class Task(abc.ABC):
    """Its predictions are an array with an entry for each example, of whatever it scores."""

    losses: ClassVar[tuple[str, ...]]  # the choices for --loss; the first is the default
    heads: ClassVar[tuple[str, ...]] = ("linear",)
    higher_is_better = True  # of `score_name`
    constant_name = "constant baseline"  # of `constant_score`
    baseline_name: str
    huggingface_class: ClassVar[str]
    problem_type: ClassVar[str | None] = None  # in config.json
    pipeline: ClassVar[str]  # its tag on the Hub
    output_name = "logits"  # in the Keras, SavedModel and ONNX exports
    couples_examples = False  # an example's loss depends on the others of its batch
    input_columns: ClassVar[tuple[str, ...]] = ()  # if they are the same for every model
    reads_raw_text = False  # its answers point into the text, which so must not be cleaned

    def __init__(self, spec: TaskSpec, loss: str = "") -> None:
        for flag, given, known in [("loss", loss, self.losses), ("head", spec.head, self.heads)]:
            if given and given not in known:
                choices = " or ".join(known)
                raise UserError(f"--{flag}={given} does not suit {spec.task}. Use {choices}.")
        self.spec, self.labels, self.loss_name = spec, spec.labels, loss or self.losses[0]
        self.target_scale = (0.0, 1.0)  # the mean and deviation that `fit` takes out of targets

    @property
    def is_stock(self) -> bool:
        """Whether `huggingface_class` has this head."""
        return self.spec.head == "linear"

    # Files

    @classmethod
    def claims(cls, path: Path, reading: ReadingConfig) -> bool:
        """Whether the file's form shows this task, without --task."""
        return False

    @classmethod
    @abc.abstractmethod
    def from_file(
        cls, path: Path, reading: ReadingConfig, asked: TaskSettings, start: PretrainedModel
    ) -> tuple[Self, Labelled]:
        """The task, with the labels and columns of this training file, and the file's examples."""

    @abc.abstractmethod
    def read(
        self, path: Path, reading: ReadingConfig, flag: str, label_column: str = ""
    ) -> Labelled:
        """Another file, to be scored."""

    def read_inputs(self, path: str, reading: ReadingConfig) -> tuple[list[Row], Columns] | None:
        """The rows and texts of a file to predict on. None for a table with an example a row."""
        return None

    def usual_columns(self, names: list[str]) -> list[str]:
        """Those of a table's columns that `predict` knows by name, besides the trained ones."""
        return []

    def groups(self, data: Labelled) -> list[Any]:
        """Examples with equal entries are held out together."""
        return list(zip(*data.texts, strict=True))

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """The examples that must be trained on."""
        return np.zeros(0, int)

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        """Learns what it needs from the examples before training."""
        return

    def class_weights(self, given: str, targets: np.ndarray) -> np.ndarray:
        """[labels] from --class_weights."""
        if given:
            raise UserError(f"--class_weights does not apply to {self.spec.task}.")
        return np.ones(len(self.labels), np.float32)

    # Training

    @abc.abstractmethod
    def examples(self, data: Labelled, encoding: Encoding) -> Examples: ...

    @abc.abstractmethod
    def make_head(self, config: BertConfig, dtype: str = "float32") -> "Head": ...

    def load_model(self, pretrained: PretrainedModel) -> "TaskModel":
        from bertpre.model import heads, loading

        config = loading.for_fine_tuning(pretrained.config)
        return loading.loaded(heads.TaskModel(config, self.make_head(config)), pretrained)

    def pool(self, outputs: Any, mask: Any) -> Any:
        """What `loss` takes, from outputs [batch, sequences, ...] and their mask."""
        return outputs[:, 0]

    @abc.abstractmethod
    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        """[batch] in TensorFlow."""

    def example_weights(self, targets: Any, class_weights: np.ndarray) -> Any:
        """The batch's loss is divided by their sum."""
        return 1.0

    # Predicting

    @abc.abstractmethod
    def predict(self, runner: "Runner", texts: Columns) -> np.ndarray: ...

    def predict_labelled(self, runner: "Runner", data: Labelled) -> np.ndarray:
        """For `metrics`."""
        return self.predict(runner, data.texts)

    @abc.abstractmethod
    def decode(self, predictions: np.ndarray, /) -> list[Row]:
        """What `predict` adds to each row."""

    @abc.abstractmethod
    def baseline(self, train: Labelled) -> Callable[[Labelled], np.ndarray]:
        """Trains a simple model, and returns what stands for `predict_labelled`."""

    @abc.abstractmethod
    def usage(self, folder: str) -> str:
        """Python for the model card."""

    # Scoring

    @abc.abstractmethod
    def metrics(self, predictions: np.ndarray, targets: np.ndarray, /) -> Metrics:
        """For metrics.jsonl and results.json."""

    @abc.abstractmethod
    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        """[examples, numbers], dense or sparse, whose sums are all that `summarize` needs."""

    @abc.abstractmethod
    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        """The scores [resamples] from those sums [resamples, numbers] over `count` examples."""

    @abc.abstractmethod
    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        """The worst first, each with its `where`, `text`, `label` and `prediction`."""

    def samples(self, predictions: np.ndarray, data: Labelled) -> list[Row]:
        """Tagged texts for the report."""
        return []

    @abc.abstractmethod
    def score_name(self, is_weighted: bool) -> str:
        """The metric that tells which checkpoint is best."""

    def headline(self, is_weighted: bool) -> str:
        """The metric that the report judges by. It rises to 1 at best."""
        return self.score_name(is_weighted)

    def constant_score(self, metrics: Metrics, name: str) -> float:
        """That metric for the best constant answer, on the examples that gave `metrics`."""
        return 0.0

    def gain(self, score: float, constant: float) -> float:
        """The fraction of the way from that to a perfect score."""
        return (score - constant) / (1 - constant) if constant < 1 else 1.0


def mistake(data: Labelled, index: int, label: Any, prediction: Any, **more: Any) -> Row:
    text = " | ".join(column[index][:300] for column in data.texts)
    row = {"where": data.places[index], "text": text, "label": label, "prediction": prediction}
    return row | more


def ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Zero where `b` is."""
    return a / np.where(b == 0, np.inf, b)

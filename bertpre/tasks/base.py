"""What a task owns: its labels, head, loss, metrics, decoding and Hugging Face class."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bertpre.config import BertConfig
from bertpre.dataset.table import Table
from bertpre.errors import UserError
from bertpre.run.manifests import TaskSpec

if TYPE_CHECKING:
    from bertpre.model.heads import Head, TaskModel
    from bertpre.pretrained.handle import PretrainedModel

Metrics = dict[str, Any]


class Task(abc.ABC):
    """Targets are [examples, ...], and logits [examples, labels]."""

    losses: ClassVar[tuple[str, ...]]  # the choices for --loss; the first is the default
    higher_is_better = True  # of `score_name`
    baseline_name = "majority-class baseline"
    huggingface_class = "BertForSequenceClassification"
    problem_type: ClassVar[str | None] = None  # in config.json
    pipeline, pipeline_options = "text-classification", ""  # for the model card

    def __init__(self, spec: TaskSpec, loss: str = "") -> None:
        if loss and loss not in self.losses:
            choices = " or ".join(self.losses)
            raise UserError(f"--loss={loss} does not suit {spec.task}. Use {choices}.")
        self.spec, self.labels, self.loss_name = spec, spec.labels, loss or self.losses[0]
        self.target_scale = (0.0, 1.0)  # the mean and deviation that `fit` takes out of targets

    @property
    def is_stock(self) -> bool:
        """Whether `huggingface_class` has this head."""
        return self.spec.head == "linear"

    # Labels

    @classmethod
    def suits(cls, table: Table, columns: list[str]) -> bool:
        """Whether to take this task without --task. Labels that are unclear are refused."""
        return False

    @classmethod
    @abc.abstractmethod
    def find_labels(cls, table: Table, columns: list[str], is_guessed: bool) -> list[str]:
        """The names of the model's outputs."""

    @abc.abstractmethod
    def read_targets(self, table: Table, columns: list[str]) -> np.ndarray: ...

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """The examples that must be trained on."""
        return np.zeros(0, int)

    def fit(self, targets: np.ndarray) -> None:
        """Learns what `training_targets` needs from the targets that are trained on."""
        return

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        """As `loss` takes them."""
        return targets

    def class_weights(self, given: str, targets: np.ndarray) -> np.ndarray:
        """[labels] from --class_weights."""
        if given:
            raise UserError(f"--class_weights does not apply to {self.spec.task}.")
        return np.ones(len(self.labels), np.float32)

    # Head and loss

    def make_head(self, config: BertConfig, dtype: str = "float32") -> "Head":
        from bertpre.model.heads import HEADS

        return HEADS[self.spec.head](config, len(self.labels), dtype)

    def load_model(self, pretrained: "PretrainedModel") -> "TaskModel":
        from bertpre.model import heads, loading

        config = loading.for_fine_tuning(pretrained.config)
        return loading.loaded(heads.TaskModel(config, self.make_head(config)), pretrained)

    @abc.abstractmethod
    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        """[batch] in TensorFlow."""

    def example_weights(self, targets: Any, class_weights: np.ndarray) -> Any:
        """The batch's loss is divided by their sum."""
        return 1.0

    # Metrics and decoding

    @abc.abstractmethod
    def metrics(self, logits: np.ndarray, targets: np.ndarray) -> Metrics:
        """For metrics.jsonl and results.json."""

    @classmethod
    @abc.abstractmethod
    def score_name(cls, is_weighted: bool) -> str:
        """The metric that tells which checkpoint is best."""

    @classmethod
    def headline(cls, is_weighted: bool) -> str:
        """The metric that the report judges by. It rises to 1 at best."""
        return cls.score_name(is_weighted)

    @classmethod
    def baseline(cls, metrics: Metrics, name: str) -> float:
        """That metric for the best constant answer, on the examples that gave `metrics`."""
        return 0.0

    @classmethod
    def gain(cls, score: float, baseline: float) -> float:
        """The fraction of the way from the baseline to a perfect score."""
        return (score - baseline) / (1 - baseline) if baseline < 1 else 1.0

    @abc.abstractmethod
    def decode(self, logits: np.ndarray) -> list[dict[str, Any]]:
        """What `predict` adds to each row."""

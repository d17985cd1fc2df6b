"""What a task owns: its files, examples, head, loss, scores, baseline and class in transformers."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from bertpre.config import TaskConfig
from bertpre.config.recipes import TaskRecipe
from bertpre.dataset.sequences import Columns, Encoding, Examples, TaskBatch
from bertpre.errors import UserError
from bertpre.models.architecture import Architecture, Array, Tokens, Weights
from bertpre.models.heads import Head
from bertpre.pretrained import PretrainedModel
from bertpre.read.columns import Row, choose_text_columns
from bertpre.read.tables import Table
from bertpre.read.text import clean, text_key
from bertpre.run.checkpoints import TaskSpec
from bertpre.run.metrics import ON_TRAINING_DATA, plain_scores
from bertpre.runner import Runner

if TYPE_CHECKING:
    from bertpre.models.tensorflow_ops import TensorFlowOps


Metrics = dict[str, Any]
_RESAMPLES, _AT_ONCE, _MISTAKES = 1000, 50, 20
FEW_ROWS = 30  # held out; with fewer, nothing is fitted or decided on them


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Examples as they were read, for any task."""

    texts: Columns
    targets: np.ndarray  # [examples, ...] numbers, or an object for each example
    places: Sequence[str]  # each example's file and line
    shared: Any = None  # what belongs to all the examples, such as the documents to search

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indexes: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            texts=[[column[i] for i in indexes] for column in self.texts],
            targets=self.targets[indexes],
            places=[self.places[i] for i in indexes],
        )

    def followed_by(self, other: "Labelled") -> Self:
        return dataclasses.replace(
            self,
            texts=[[*a, *b] for a, b in zip(self.texts, other.texts, strict=True)],
            targets=np.concatenate([self.targets, other.targets]),
            places=[*self.places, *other.places],
        )

    def text_keys(self) -> list[str]:
        """Equal for examples whose texts differ only in case and spaces."""
        return ["\t".join(map(text_key, row)) for row in zip(*self.texts, strict=True)]

    def are_in(self, other: "Labelled") -> np.ndarray:
        """[examples] True for one whose text `other` has too."""
        theirs = set(other.text_keys())
        return np.array([key in theirs for key in self.text_keys()], bool)


class Embedded(NamedTuple):
    """What a probe learns from. A row is an example, or one of its tokens."""

    features: dict[str, np.ndarray]  # [rows, hidden] by pooling
    targets: np.ndarray  # [rows, labels]
    owners: np.ndarray  # [rows] each one's example, in order
    examples: int

    @classmethod
    def joined(cls, parts: Sequence["Embedded"]) -> "Embedded":
        *firsts, total = np.cumsum([0, *(x.examples for x in parts)]).tolist()
        features = {k: np.concatenate([x.features[k] for x in parts]) for k in parts[0].features}
        owners = np.concatenate([x.owners + first for x, first in zip(parts, firsts, strict=True)])
        return cls(features, np.concatenate([x.targets for x in parts]), owners, total)

    def first(self, examples: int) -> "Embedded":
        examples, rows = min(examples, self.examples), slice(self.owners.searchsorted(examples))
        features = {name: x[rows] for name, x in self.features.items()}
        return Embedded(features, self.targets[rows], self.owners[rows], examples)


def objects(items: Sequence[Any]) -> np.ndarray:
    """[items] NumPy would unpack those that are tuples or lists."""
    return np.fromiter(items, object, len(items))


# Simple models: each one's predictions by its name, as `Task.predict_labelled` would give them.
Baselines = Callable[[Labelled], dict[str, np.ndarray]]


class Task(abc.ABC):
    """Its predictions are an array with an entry for each example, of whatever it scores.

    Only `outputs`, `loss` and `example_weights` run in TensorFlow, and they import it themselves.
    """

    losses: ClassVar[tuple[str, ...]]  # the choices for --loss; the first is the default
    heads: ClassVar[tuple[str, ...]] = ("linear",)
    higher_is_better = True  # of `score_name`
    constant_name = "constant baseline"  # of `constant_score`
    baseline_name: str
    class_kind: ClassVar[str]  # the end of its class's name in transformers
    problem_type: ClassVar[str | None] = None  # in config.json
    pipeline: ClassVar[str]  # its tag on the Hub
    output_name = "logits"  # in the Keras, SavedModel and ONNX exports
    input_columns: ClassVar[tuple[str, ...]] = ()  # if they are the same for every model
    couples_examples = False  # an example's loss depends on the others of its batch
    has_new_head = True  # otherwise the starting model does this task already, with its last layer
    can_self_train = False  # as `WholeTextTask` can
    link: ClassVar[str] = "softmax"  # from logits to what they predict; or sigmoid, or identity

    def __init__(self, spec: TaskSpec, loss: str | None = None, weights: str | None = None) -> None:
        """`loss` and `weights` are --loss and --class_weights."""
        for flag, given, known in [("loss", loss, self.losses), ("head", spec.head, self.heads)]:
            if given and given not in known:
                choices = " or ".join(known)
                raise UserError(f"--{flag}={given} does not suit {spec.task}. Use {choices}.")
        self.spec, self.labels, self.loss_name = spec, spec.labels, loss or self.losses[0]
        self.asked_weights = weights
        self.target_scale = (0.0, 1.0)  # the mean and deviation that `fit` takes out of targets
        self.temperature = 1.0  # that `calibrated` has divided its predictions by

    @property
    def is_stock(self) -> bool:
        """Whether transformers has this head."""
        return self.spec.head == "linear"

    # Files

    @classmethod
    @abc.abstractmethod
    def claims(cls, table: Table, label_column: str) -> bool:
        """Whether the file shows this task, without --task. One that is unclear is refused."""

    @classmethod
    @abc.abstractmethod
    def from_table(
        cls, table: Table, name: str, asked: TaskConfig, start: PretrainedModel
    ) -> tuple[TaskSpec, Labelled]:
        """The training file's labels and columns, which the run stores, and its examples."""

    @abc.abstractmethod
    def read(self, table: Table, label_column: str = "") -> Labelled:
        """By the stored columns, if the table has them."""

    def column_settings(self) -> dict[str, str]:
        """The flags that would name those columns."""
        return {}

    def as_inputs(self, table: Table) -> Table:
        """A file to predict on, with an example in each row."""
        return table

    def text_columns(self, table: Table) -> list[str]:
        """Those that `predict` reads."""
        return choose_text_columns(table, [], self.spec.text_columns)

    def texts(self, table: Table, column: str) -> list[str]:
        return table.texts(column)

    def has_own_test_set(self, table: Table) -> bool:
        """Whether the training file is its own --eval_file by default."""
        return False

    def groups(self, data: Labelled) -> list[Any]:
        """Examples with equal entries are held out together, as are those with related texts."""
        return [tuple(clean(text)[0] for text in row) for row in zip(*data.texts, strict=True)]

    def never_held_out(self, targets: np.ndarray) -> np.ndarray:
        """The examples that must be trained on."""
        return np.zeros(0, int)

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        """Learns what it needs from the examples before training."""
        if self.asked_weights:
            raise UserError(f"--class_weights does not apply to {self.spec.task}.")

    # Training

    def recipe(self, start: PretrainedModel) -> TaskRecipe:
        return TaskRecipe()

    def initial_weights(self, start: PretrainedModel, examples: Examples, seed: int) -> Weights:
        """Those that a new run takes in place of the starting model's."""
        return {}

    @abc.abstractmethod
    def examples(self, data: Labelled, encoding: Encoding) -> Examples: ...

    @property
    @abc.abstractmethod
    def head(self) -> Head: ...

    def outputs(
        self, ops: "TensorFlowOps", model: Architecture, batch: TaskBatch, texts: int
    ) -> Array:
        """What `loss` takes. `texts` is that of the examples."""
        return self.head(ops, model, Tokens(*(x[:, 0] for x in batch[:4])))

    @abc.abstractmethod
    def loss(self, outputs: Array, targets: Array, /) -> Array:
        """[batch]"""

    def example_weights(self, targets: Array) -> Array:
        """The batch's loss is divided by their sum."""
        return 1.0

    def heldout_loss(self, predictions: np.ndarray, targets: np.ndarray) -> float | None:
        """None if the predictions do not show it."""
        return None

    # The probe

    def probe_head(self, model: Architecture) -> Head | None:
        """It gives the features. None if the task has no probe on this model."""
        return None

    def embedded(self, runner: Runner, data: Labelled) -> Embedded:
        """`runner` has the `probe_head`."""
        raise NotImplementedError

    def probe_weights(self, targets: np.ndarray) -> list[np.ndarray]:
        """The ways to weigh these `Embedded.targets`, each [rows, 1] or [rows, labels]."""
        return [np.ones((len(targets), 1))]

    def use_pooling(self, pooling: str) -> None:  # noqa: B027
        """From now on, the last layer of `head` reads those `Embedded.features`."""

    # Predicting

    @abc.abstractmethod
    def predict(self, runner: Runner, texts: Columns) -> np.ndarray: ...

    def characters(self, data: Labelled) -> int:
        """That `predict_labelled` reads."""
        return sum(len(text) for column in data.texts for text in column)

    def predict_labelled(self, runner: Runner, data: Labelled) -> np.ndarray:
        """For `metrics`."""
        return self.predict(runner, data.texts)

    def calibrated(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[Self, np.ndarray]:
        """A copy with the temperature and the thresholds that fit, and its predictions."""
        return self, predictions

    @abc.abstractmethod
    def decode(self, predictions: np.ndarray, /) -> list[Row]:
        """What `predict` adds to each row."""

    @abc.abstractmethod
    def baselines(self, train: Labelled) -> Baselines:
        """Trains the simple model of `baseline_name`, and any others of its kind."""

    def baseline_code(self, name: str, train: Labelled) -> str:
        """Python that gives one of those, if a few lines do."""
        return ""

    @abc.abstractmethod
    def usage(self, folder: str) -> str:
        """Python for the model card."""

    @abc.abstractmethod
    def onnx_usage(self) -> str:
        """A function `predict` for the ONNX README, from `tokenizer`, `run` and `labels`."""

    # Scoring

    def choose_score(self, data: Labelled) -> None:  # noqa: B027
        """For a task whose `score_name` and baseline depend on the kind of file."""

    @abc.abstractmethod
    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        """[examples, numbers], dense or sparse, whose sums are all that `summarize` needs."""

    @abc.abstractmethod
    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        """The scores [resamples] from those sums [resamples, numbers] over `count` examples."""

    def details(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        """What has no interval, such as the scores by class."""
        return {}

    def metrics(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        """For metrics.jsonl and results.json."""
        scores = _resampled(self, predictions, targets, resamples=0)
        details = self.details(predictions, targets)
        return {name: float(x[0]) for name, x in scores.items()} | details

    @abc.abstractmethod
    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        """The worst first, each from `mistake`."""

    def samples(self, predictions: np.ndarray, data: Labelled) -> list[Row]:
        """Tagged texts for the report."""
        return []

    def suspect_rows(self, train: Labelled, asks_baseline: bool) -> np.ndarray | None:
        """Training rows whose label is likely wrong if the model disagrees with it too."""
        return None

    @property
    @abc.abstractmethod
    def score_name(self) -> str:
        """The metric that tells which checkpoint is best."""

    @property
    def headline(self) -> str:
        """The metric that the report judges by. It rises to 1 at best."""
        return self.score_name

    def constant_score(self, metrics: Metrics) -> float:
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


def precision_recall_f1(
    right: np.ndarray, found: np.ndarray, true: np.ndarray
) -> dict[str, np.ndarray]:
    """From the counts of right answers, of all answers, and of true ones."""
    f1 = ratio(2 * right, found + true)
    return {"precision": ratio(right, found), "recall": ratio(right, true), "f1": f1}


def per_class(labels: Sequence[str], counts: np.ndarray) -> Metrics:
    """`counts` is [3, labels], as `precision_recall_f1` takes them."""
    scores = precision_recall_f1(*counts) | {"support": counts[2].astype(int)}
    return {x: {name: scores[name][i].item() for name in scores} for i, x in enumerate(labels)}


def _resampled(
    task: Task,
    predictions: np.ndarray,
    targets: np.ndarray,
    resamples: int = _RESAMPLES,
    groups: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each score [1 + resamples], first on the examples as they are. The draws never change.

    Examples with equal `groups` are drawn together, since they are right or wrong together.
    """
    statistics, count = task.statistics(predictions, targets), len(targets)
    names, owners = np.unique(np.arange(count) if groups is None else groups, return_inverse=True)
    rng = np.random.default_rng(0)
    blocks = [task.summarize(np.ones((1, count)) @ statistics, count)]
    for _ in range(resamples // _AT_ONCE):
        draws = rng.integers(len(names), size=(_AT_ONCE, len(names)))
        times = np.array([np.bincount(x, minlength=len(names))[owners] for x in draws])
        sums = times * (count / times.sum(axis=1, keepdims=True)) @ statistics
        blocks.append(task.summarize(sums, count))  # the sums of many labels are large
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _interval(values: np.ndarray) -> list[float]:
    return np.quantile(values[1:], [0.025, 0.975]).tolist()


def evaluation(task: Task, predictions: np.ndarray, data: Labelled) -> Metrics:
    """What results.json and `evaluate` share.

    The bootstrap's 95% intervals show how far a score could move on other such examples.
    """
    resampled = _resampled(task, predictions, data.targets)
    return task.metrics(predictions, data.targets) | {
        "task": task.spec.task,
        "labels": task.labels,
        "eval_rows": len(data),
        "intervals": {name: _interval(scores) for name, scores in resampled.items()},
        "mistakes": task.mistakes(predictions, data, _MISTAKES),
    }


def overlap(task: Task, predictions: np.ndarray, data: Labelled, train: Labelled) -> Metrics:
    """If some of `data` is in `train` too: those rows, and `evaluation` without them.

    It replaces the evaluation on all rows. If no row is left, that one is marked as on training.
    """
    if not (copied := data.are_in(train)).any():
        return {}
    places = [data.places[i] for i in np.flatnonzero(copied)[:_MISTAKES]]
    named = {"rows": int(copied.sum()), "where": places, "without": {}}
    if not len(fresh := np.flatnonzero(~copied)):
        return {"overlap": named, ON_TRAINING_DATA: True}
    without = plain_scores(task.metrics(predictions[fresh], data.targets[fresh]))
    scores = evaluation(task, predictions[fresh], data.take(fresh))
    return scores | {"overlap": named | {"without": without}}


def compare(
    ours: tuple[Task, np.ndarray],
    theirs: tuple[Task, np.ndarray],
    targets: np.ndarray,
    name: str,
    groups: np.ndarray | None = None,
) -> Metrics:
    """The other side's scores, and our lead in the score `name`, on the same resamples."""
    their_scores = _resampled(*theirs, targets, groups=groups)
    lead = _resampled(*ours, targets, groups=groups)[name] - their_scores[name]
    comparison = {"metric": name, "difference": float(lead[0]), "interval": _interval(lead)}
    return {key: float(scores[0]) for key, scores in their_scores.items()} | comparison


def ranks(values: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    return rankdata(values)


def correlation_statistics(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[examples, 5] whose means `correlation` takes."""
    x, y = x - x.mean(), y - y.mean()
    return np.c_[x, y, x * x, y * y, x * y]


def correlation(means: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = means.T
    return ratio(xy - x * y, np.sqrt(np.maximum((xx - x * x) * (yy - y * y), 0)))

"""A run: where things are in its folder, what kind it is, and which weights are its model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from bertpre import migrate, storage
from bertpre.config import Config, FinetuneConfig
from bertpre.config.schema import read_toml
from bertpre.dataset.store import Store, open_store
from bertpre.errors import UserError
from bertpre.run.checkpoints import Checkpoint, Checkpoints, FinetuningManifest, Manifest, TaskSpec
from bertpre.run.metrics import read_records
from bertpre.vocab.files import vocabulary_hash

EXPORT_VERSION = 3
OUTCOME_VERSION = 1
EXPORT_MANIFEST = "bertpre.json"
RESULTS_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a fine-tuning run decided after its first stage."""

    first_sha256: str  # of that stage's last weights; if it trains on, this no longer holds
    self_trains: bool
    is_student: bool = False  # which stage's best step is the model
    weights_sha256: str = ""  # of that step, once the run is finished
    temperature: float = 1.0
    thresholds: list[float] = dataclasses.field(default_factory=list)
    is_start: bool = False  # the model is step 0, since training did no better
    head_sha256: str = ""  # of `Run.head`, if that takes the place of the model's last layer

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        fix = "Delete it, and run `bertpre finetune` again."
        try:
            return cls(**storage.read_record(path, OUTCOME_VERSION, fix))
        except TypeError:
            raise UserError(f"{path} lacks some of its keys. {fix}") from None

    def write(self, path: Path) -> None:
        storage.write_record(path, OUTCOME_VERSION, dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class ExportManifest:
    """An export of examples has no model, and so keeps the defaults."""

    format: str
    objective: str = "mlm_nsp"
    task_head: TaskSpec | None = None
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    heldout: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights_sha256: str = ""  # of the checkpoint's weights
    run_step: int = 0  # how far the run had come when it was exported
    started_from: str = ""
    datasets: list[str] = dataclasses.field(default_factory=list)  # those of the Hub
    temperature: float = 1.0  # that is folded into its head
    head_sha256: str = ""  # as in `Outcome`
    files: dict[str, str] = dataclasses.field(default_factory=dict)  # the hash of each

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder that bertpre did not export."""
        if not (folder / EXPORT_MANIFEST).exists():
            return None
        fix = f"Move {folder} away, and export the model again."
        record = storage.read_record(folder / EXPORT_MANIFEST, EXPORT_VERSION, fix, migrate.export)
        fields = {x.name: record[x.name] for x in dataclasses.fields(cls) if x.name in record}
        try:
            if fields.get("task_head"):
                fields["task_head"] = TaskSpec(**fields["task_head"])
            return cls(**fields)
        except TypeError:
            raise UserError(f"{folder / EXPORT_MANIFEST} lacks some of its keys. {fix}") from None


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run gives back."""

    output_dir: Path
    export_dir: Path | None  # None on a worker that is not the chief
    step: int
    metrics: dict[str, Any]  # held out: `mlm_loss`, `frequency_loss`, ... or as in results.json


class Run:
    def __init__(self, path: str | os.PathLike[str], root: "Run | None" = None) -> None:
        self.path = Path(path).expanduser()
        self.root = root or self  # of a student, the run that it is a stage of
        self.config = self.path / "config.toml"
        self.vocab = self.path / "vocab"
        self.data = self.path / "data"
        self.tables = self.path / "tables"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.export = self.path / "export"
        self.report = self.path / "report.html"
        self.results = self.path / "results.json"
        self.outcome_file = self.path / "outcome.json"
        self.start = self.path / "start"  # what a student begins from, in a run without step 0
        self.head = self.path / "head.safetensors"  # the last layer, fitted to all the labels
        self.in_memory = self.path / "in_memory"  # data that was given from Python
        self.teacher = self.path / "teacher"  # the full model, in a run that distils
        self.labels = self.path / "labels"  # a student's texts, with its teacher's logits

    def __str__(self) -> str:
        return str(self.path)

    @property
    def exists(self) -> bool:
        """Whether bertpre has worked here."""
        if (self.path / storage.LOCK_NAME).exists() or (self.vocab / storage.RECORD).exists():
            return True
        return any(self.checkpoints.folder.glob("step-*/state.json"))

    @property
    def has_store(self) -> bool:
        return (self.data / storage.RECORD).exists()

    def table_copy(self, flag: str) -> Path | None:
        """The run's own copy of the file that this flag named."""
        return next((self.tables / flag).glob("*"), None)

    @property
    def manifest(self) -> Manifest | None:
        """None until the first checkpoint."""
        newest = self.checkpoints.newest_record()
        return newest.manifest if newest else None

    @property
    def kind(self) -> type[Config] | type[FinetuneConfig] | None:
        """The class of its config. None if it has stored no settings yet."""
        if newest := next(self.checkpoints.records(), None):
            return FinetuneConfig if isinstance(newest.manifest, FinetuningManifest) else Config
        if not self.exists or not self.config.exists():
            return None
        return FinetuneConfig if "finetuning" in read_toml(self.config) else Config

    @property
    def seconds_waited(self) -> float:
        """In earlier commands, up to their last checkpoint."""
        newest = (next(x.checkpoints.records(), None) for x in (self, self.student))
        states = [x.state for x in newest if x]
        return max([sum(x.seconds for x in states), *(x.elapsed for x in states)])

    @property
    def student(self) -> "Run":
        """The second stage of self-training."""
        student = Run(self.path / "student", self)
        student.vocab = self.vocab
        return student

    @property
    def outcome(self) -> Outcome | None:
        """None unless it holds for the first stage as that is now."""
        outcome, newest = Outcome.read(self.outcome_file), next(self.checkpoints.records(), None)
        holds = outcome and newest and outcome.first_sha256 == newest.weights_sha256
        return outcome if holds else None

    @property
    def chosen(self) -> "Run":
        """The stage that holds the model."""
        return self.student if (outcome := self.outcome) and outcome.is_student else self

    def checkpoint(self, which: str | None = None) -> Checkpoint:
        """`which` is "last", "best" or a step, of the chosen stage.

        By default it is the run's model: the best step of a run that fine-tunes or has stopped
        early, and the last step of any other. A student's is its last: soft labels on many texts
        do not overfit, so its best would only be the luckiest on the held-out rows.
        """
        stage, outcome = self.chosen, self.outcome
        if outcome and outcome.is_start and which in (None, "best"):
            which = "0"
        return stage.own_checkpoint(which or (None if stage is self else "last"))

    def own_checkpoint(self, which: str | None = None) -> Checkpoint:
        last = self.checkpoints.latest()
        if last is None:
            raise UserError(f"{self} has no checkpoint yet. Train it first.")
        wants_best = isinstance(last.manifest, FinetuningManifest) or last.state.stopped_early
        which = which or ("best" if wants_best else "last")
        named = {"last": last.state.step, "best": last.state.best_step or last.state.step}
        step = int(which) if which.isdecimal() else named.get(which)
        if step not in (kept := self.checkpoints.steps()):
            raise UserError(
                f"--checkpoint={which} is not kept. Choose best, last or one of: "
                f"{', '.join(map(str, kept))}."
            )
        return last if step == last.state.step else self.checkpoints.open(step)

    def has_current_export(self) -> bool:
        """Whether export/ stands for the model: the run has not been trained since."""
        export, stage = ExportManifest.read(self.export), self.chosen
        if export is None or not (steps := stage.checkpoints.steps()):
            return export is not None
        hashes = {x.state.step: x.weights_sha256 for x in stage.checkpoints.records()}
        if hashes.get(export.step, export.weights_sha256) != export.weights_sha256:
            return False
        if steps[-1] >= export.run_step:
            return steps[-1] == export.run_step
        # Its last checkpoints were deleted; or else it was trained anew, and logged fewer steps.
        return any(record["step"] >= export.run_step for record in read_records(stage.metrics))

    def write_results(self, results: dict[str, Any], outcome: Outcome) -> None:
        """The outcome goes last, since it is what says that the results are current."""
        storage.write_record(self.results, RESULTS_VERSION, results)
        outcome.write(self.outcome_file)

    def current_results(self) -> dict[str, Any]:
        """results.json, unless the run has been trained since."""
        if not self.results.exists():
            return {}
        if self.outcome_file.exists():
            is_current = bool((outcome := self.outcome) and outcome.weights_sha256)
        else:
            newest = next(self.checkpoints.records(), None)
            is_current = bool(newest and newest.predates_outcome) and self.has_current_export()
        fix = "Delete it, and run `bertpre finetune` again."
        return storage.read_record(self.results, RESULTS_VERSION, fix) if is_current else {}

    def outcome_of(self, checkpoint: Checkpoint) -> Outcome:
        """With the calibration of these weights, if they have one."""
        outcome = self.outcome
        is_its = outcome and outcome.weights_sha256 == checkpoint.weights_sha256
        return outcome if outcome and is_its else Outcome("", False)

    def check_vocabulary(self, checkpoint: Checkpoint) -> None:
        if checkpoint.manifest.vocabulary != vocabulary_hash(self.vocab):
            raise UserError(
                f"{checkpoint.folder} was trained with another vocabulary than {self.vocab}. "
                "Put that one back, or use a new --output_dir."
            )

    def open_store(self) -> Store:
        if not self.data.exists():
            raise UserError(f"{self} has no token store. Run `bertpre prepare` first.")
        store = open_store(self.data)
        if store.record["made_from"]["vocabulary"] != vocabulary_hash(self.vocab):
            raise UserError(
                f"The token store {self.data} was made with another vocabulary than {self.vocab}. "
                "Run `bertpre prepare` to make it again."
            )
        return store

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        ours = [self.config, self.vocab, self.data, self.checkpoints.folder, self.metrics]
        ours += [self.export, self.results, self.student.path, self.start, self.head]
        in_the_way = [x.name for x in ours if x.exists()]
        if in_the_way and not self.exists:
            raise UserError(
                f"--output_dir={self} is not a run, but holds {', '.join(in_the_way)}, which a run "
                "would replace. Choose another folder."
            )
        with storage.locked(self.path):
            yield

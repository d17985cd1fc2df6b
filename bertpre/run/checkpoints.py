"""Checkpoints: a folder for each, with weights, optimizer state and a record."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bertpre import migrate, storage
from bertpre.errors import TrainingError, UserError
from bertpre.models import architecture_from_record
from bertpre.models.architecture import Architecture, Weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
POOLED_BY = "pooled_by"  # among a task's options, if its head began as a probe of whole texts
_NAME = re.compile(r"step-(\d+)")
_MODEL, _OPTIMIZER, _RECORD = "model.safetensors", "optimizer.safetensors", "state.json"


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What a fine-tuned model predicts, and from what."""

    task: str
    labels: list[str]
    head: str = "linear"
    text_columns: list[str] = dataclasses.field(default_factory=list)
    label_columns: list[str] = dataclasses.field(default_factory=list)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the task's own, as JSON
    opens_with_space: bool = False  # see `Tokenizer`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a checkpoint was made from. The fields are the keys of its JSON."""

    settings: dict[str, Any]
    model: Architecture  # stored as `shape`
    max_length: int  # the longest sequence that it has been trained on
    vocabulary: str  # the hash of tokenizer.json
    precision: str = ""  # that it was last trained in, if that is known

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["model"]
        return {"shape": self.model.to_record(), **fields}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Manifest":
        fields = dict(stored)
        fields["model"] = architecture_from_record(fields.pop("shape"))
        if "task_head" not in fields:
            return PretrainingManifest(**fields)
        fields["task_head"] = TaskSpec(**fields["task_head"])
        return FinetuningManifest(**fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingManifest(Manifest):
    text: dict[str, Any]  # the corpus's fingerprint
    store: dict[str, str]  # the hash of each file
    teacher: str = ""  # in a run that distils, the hash of the teacher's weights
    # The pooling, normalization and length of an embedding model, which distillation keeps.
    sentence_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    sentence_length: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuningManifest(Manifest):
    tables: dict[str, str]  # the hash of each, by its flag
    task_head: TaskSpec
    target_scale: tuple[float, float] = (0.0, 1.0)  # the mean and deviation taken out of targets
    has_early_split: bool = False  # it began in an earlier release, so `migrate` divides its rows
    probe_rows: int = 0  # that step 0's head was fitted to, if it is a probe


@dataclasses.dataclass
class State:
    """All that the trainer keeps from step to step, beside weights and optimizer."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # of training alone
    elapsed: float = 0.0  # the seconds that the user has waited, over all of the run's commands
    minutes_used_up: float = 0.0  # the budget whose time for training ran out at this step
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    learning_rate: float = 0.0  # of the last step
    rate_reduction: float = 1.0  # of the learning rate, by the plateau schedule
    evaluation: dict[str, Any] = dataclasses.field(default_factory=dict)  # the latest
    best_step: int = 0
    best_score: float | None = None
    best_loss: float | None = None  # of that step, which decides between equal scores
    evaluations_without_best: int = 0
    stopped_early: bool = False
    metrics_bytes: int = 0  # of metrics.jsonl; what follows them was logged after the checkpoint
    # With several entries in --input_file: each one's tokens, and the row and shares of each phase.
    source_tokens: list[int] = dataclasses.field(default_factory=list)
    phases: list[Any] = dataclasses.field(default_factory=list)

    @property
    def waited(self) -> float:
        """`elapsed`, of which a checkpoint may know only the training."""
        return max(self.elapsed, self.seconds)

    @property
    def seconds_of_budget(self) -> float:
        """For `Budget.spent`. A run that ran out of time has had all of it, finishing included."""
        return max(self.seconds, 60 * self.minutes_used_up)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State
    manifest: Manifest
    hashes: dict[str, str]
    # What `migrate` says of an earlier release's checkpoint.
    predates_outcome: bool = False
    more_token_rows: str = ""
    token_rows: np.ndarray | None = None  # those of its optimizer state that are still trained

    def weights(self) -> Weights:
        return safetensors.numpy.load_file(self.folder / _MODEL)

    def optimizer_state(self, shapes: Mapping[str, Any]) -> Weights:
        """For an optimizer whose variables have these shapes."""
        stored = safetensors.numpy.load_file(self.folder / _OPTIMIZER)
        for name, shape in shapes.items():
            if stored[name].shape != shape and self.token_rows is not None:
                stored[name] = stored[name][self.token_rows]
            elif stored[name].shape != shape:
                log.info("The table now gives other tokens, so their moments start from zero.")
                stored[name] = np.zeros(shape, stored[name].dtype)
        return stored

    @property
    def weights_sha256(self) -> str:
        return self.hashes[_MODEL]


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._checked: set[object] = set()

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def save(
        self, state: State, manifest: Manifest, weights: Weights, optimizer: Weights, keep: int
    ) -> None:
        """Then deletes all but the last `keep`, the best, and a fine-tuning run's step 0."""
        try:
            with storage.new_folder(self._path(state.step)) as folder:
                safetensors.numpy.save_file(weights, folder / _MODEL)
                safetensors.numpy.save_file(optimizer, folder / _OPTIMIZER)
                fields = {
                    "state": dataclasses.asdict(state),
                    "made_from": manifest.to_json(),
                    "files": storage.hash_files(folder),
                }
                fields = json.loads(json.dumps(fields))
                checked = fields | {"checksum": _checksum(fields)}
                storage.write_record(folder / _RECORD, FORMAT_VERSION, checked)
        except (OSError, safetensors.SafetensorError) as error:
            raise TrainingError(
                f"The checkpoint of step {state.step} could not be written in {self.folder} "
                f"({error}). The earlier ones are whole. Free some disk space, and run the same "
                "command to resume."
            ) from None
        for step in self.steps()[:-keep]:
            if step not in (0, state.best_step):
                storage.remove_folder(self._path(step))
        for leftover in self.folder.glob(".step-*"):  # of a save that was killed
            shutil.rmtree(leftover)

    def _read(self, step: int) -> Checkpoint:
        """Checks the record, but not the files that it describes."""
        path = self._path(step) / _RECORD
        # The checksum is of the record as it was written, so it is upgraded only afterwards.
        versions: list[int] = []
        fields = storage.read_record(path, FORMAT_VERSION, "", lambda _, old: versions.append(old))
        if fields.pop("checksum", None) != _checksum(fields):
            raise UserError(f"{path} is altered.")
        for version in versions:
            migrate.checkpoint(fields, version)
        state, manifest = State(**fields.pop("state")), Manifest.from_json(fields.pop("made_from"))
        return Checkpoint(path.parent, state, manifest, fields.pop("files"), **fields)

    def records(self) -> Iterator[Checkpoint]:
        """Those that are readable, newest first, without checking their weights."""
        for step in reversed(self.steps()):
            with contextlib.suppress(UserError):  # `latest` names the damage
                yield self._read(step)

    def newest_record(self) -> Checkpoint | None:
        return next(self.records(), None) or self.latest()

    def open(self, step: int) -> Checkpoint:
        """Checks every byte first, unless it has done so and no file has changed since."""
        found = self._read(step)
        files = (x.stat() for x in sorted(found.folder.iterdir()) if x.exists())
        stamp = step, *((x.st_ino, x.st_size, x.st_ctime_ns) for x in files)
        if stamp not in self._checked:
            storage.check_files(found.folder, found.hashes, "")
            self._checked.add(stamp)
        return found

    def latest(self, set_damaged_aside: bool = False) -> Checkpoint | None:
        """The newest that is whole, or None in a run that has none yet."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                found = self.open(step)
            except storage.NewerFormatError:
                raise
            except UserError as error:
                damaged[step] = str(error).strip()
                continue
            for bad, cause in damaged.items():
                log.warning("A checkpoint is damaged: %s Falling back to step %d.", cause, step)
                if set_damaged_aside:
                    storage.set_aside(self._path(bad))
            return found
        if damaged:
            raise UserError(
                f"Every checkpoint is damaged: {damaged[max(damaged)]} Restore {self.folder} from "
                "a copy, or move it away to train from the start."
            )
        return None

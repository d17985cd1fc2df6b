"""Checkpoints: a folder for each, with weights, optimizer state and a record. No TensorFlow."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bertpre import storage
from bertpre.errors import TrainingError, UserError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAME = re.compile(r"step-(\d+)")
_MODEL, _OPTIMIZER, _RECORD = "model.safetensors", "optimizer.safetensors", "state.json"
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class State:
    """All that the loop carries from step to step, beside weights and optimizer."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    learning_rate: float = 0.0  # of the last step
    rate_reduction: float = 1.0  # by the plateau schedule
    evaluation: dict[str, Any] = dataclasses.field(default_factory=dict)  # the latest
    best_step: int = 0
    best_score: float | None = None
    evaluations_without_best: int = 0
    stopped_early: bool = False
    metrics_bytes: int = 0  # of metrics.jsonl; what follows them is from a lost stretch


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State
    made_from: dict[str, Any]  # `settings`, and hashes of the data
    hashes: dict[str, str]

    def weights(self) -> Arrays:
        return safetensors.numpy.load_file(self.folder / _MODEL)

    def optimizer_state(self) -> Arrays:
        return safetensors.numpy.load_file(self.folder / _OPTIMIZER)

    @property
    def weights_sha256(self) -> str:
        return self.hashes[_MODEL]


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def save(
        self, state: State, made_from: dict[str, Any], weights: Arrays, optimizer: Arrays, keep: int
    ) -> None:
        """Then deletes all but the last `keep` and the best."""
        try:
            with storage.new_folder(self._path(state.step)) as folder:
                safetensors.numpy.save_file(weights, folder / _MODEL)
                safetensors.numpy.save_file(optimizer, folder / _OPTIMIZER)
                hashes = storage.hash_files(folder)
                fields = {
                    "state": dataclasses.asdict(state),
                    "made_from": made_from,
                    "files": hashes,
                }
                fields = json.loads(json.dumps(fields))
                checked = fields | {"checksum": _checksum(fields)}
                storage.write_record(folder / _RECORD, FORMAT_VERSION, checked)
        except (OSError, safetensors.SafetensorError) as error:
            raise TrainingError(
                f"The checkpoint of step {state.step} could not be written in {self.folder} "
                f"({error}). The earlier ones are whole. Free some disk space, and run the same "
                "command to carry on."
            ) from None
        for step in self.steps()[:-keep]:
            if step != state.best_step:
                storage.remove_folder(self._path(step))
        for leftover in self.folder.glob(".step-*"):  # of a save that was killed
            shutil.rmtree(leftover)

    def _record(self, step: int) -> dict[str, Any]:
        path = self._path(step) / _RECORD
        fields = storage.read_record(path, FORMAT_VERSION, "")
        if fields.pop("checksum", None) != _checksum(fields):
            raise UserError(f"{path} is altered.")
        return fields

    def _newest_record(self) -> dict[str, Any]:
        """The newest that is readable, without checking its weights. Empty if there is none."""
        for step in reversed(self.steps()):
            with contextlib.suppress(UserError):  # `latest` names the damage
                return self._record(step)
        self.latest()
        return {}

    def made_from(self) -> dict[str, Any]:
        return dict(self._newest_record().get("made_from", {}))

    def state(self) -> State:
        return State(**self._newest_record().get("state", {}))

    def weight_hashes(self) -> set[str]:
        hashes = set()
        for step in self.steps():
            with contextlib.suppress(UserError):
                hashes.add(self._record(step)["files"][_MODEL])
        return hashes

    def open(self, step: int) -> Checkpoint:
        """Checks every byte first."""
        folder, fields = self._path(step), self._record(step)
        if changed := storage.first_changed(folder, fields["files"]):
            raise UserError(f"{changed} is missing, truncated or altered.")
        return Checkpoint(folder, State(**fields["state"]), fields["made_from"], fields["files"])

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

    def choose(self, which: str) -> Checkpoint:
        """`which` is "last", "best" or a step."""
        last = self.latest()
        if last is None:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train it first.")
        step = {"last": last.state.step, "best": last.state.best_step or last.state.step}.get(
            which, int(which) if which.isdecimal() else -1
        )
        if step not in self.steps():
            kept = ", ".join(map(str, self.steps()))
            raise UserError(
                f"--checkpoint={which} is not kept. Choose best, last or one of: {kept}."
            )
        return last if step == last.state.step else self.open(step)

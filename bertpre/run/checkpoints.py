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
import safetensors
import safetensors.numpy

from bertpre import storage
from bertpre.errors import TrainingError, UserError
from bertpre.run.manifests import Manifest

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_NAME = re.compile(r"step-(\d+)")
_MODEL, _OPTIMIZER, _RECORD = "model.safetensors", "optimizer.safetensors", "state.json"
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class State:
    """All that the trainer keeps from step to step, beside weights and optimizer."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    learning_rate: float = 0.0  # of the last step
    rate_reduction: float = 1.0  # of the learning rate, by the plateau schedule
    evaluation: dict[str, Any] = dataclasses.field(default_factory=dict)  # the latest
    best_step: int = 0
    best_score: float | None = None
    evaluations_without_best: int = 0
    stopped_early: bool = False
    metrics_bytes: int = 0  # of metrics.jsonl; what follows them was logged after the checkpoint


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State
    manifest: Manifest
    hashes: dict[str, str]

    def weights(self) -> Arrays:
        """Under Hugging Face's names."""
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
        self, state: State, manifest: Manifest, weights: Arrays, optimizer: Arrays, keep: int
    ) -> None:
        """Then deletes all but the last `keep` and the best."""
        try:
            with storage.new_folder(self._path(state.step)) as folder:
                safetensors.numpy.save_file(weights, folder / _MODEL)
                safetensors.numpy.save_file(optimizer, folder / _OPTIMIZER)
                hashes = storage.hash_files(folder)
                fields = {
                    "state": dataclasses.asdict(state),
                    "made_from": manifest.to_json(),
                    "files": hashes,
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
            if step != state.best_step:
                storage.remove_folder(self._path(step))
        for leftover in self.folder.glob(".step-*"):  # of a save that was killed
            shutil.rmtree(leftover)

    def _read(self, step: int) -> Checkpoint:
        """Checks the record, but not the files that it describes."""
        path = self._path(step) / _RECORD
        fields = storage.read_record(path, FORMAT_VERSION, "")
        if fields.pop("checksum", None) != _checksum(fields):
            raise UserError(f"{path} is altered.")
        manifest = Manifest.from_json(fields["made_from"])
        return Checkpoint(path.parent, State(**fields["state"]), manifest, fields["files"])

    def records(self) -> Iterator[Checkpoint]:
        """Those that are readable, newest first, without checking their weights."""
        for step in reversed(self.steps()):
            with contextlib.suppress(UserError):  # `latest` names the damage
                yield self._read(step)

    def newest_record(self) -> Checkpoint | None:
        return next(self.records(), None) or self.latest()

    def open(self, step: int) -> Checkpoint:
        """Checks every byte first."""
        found = self._read(step)
        if changed := storage.first_changed(found.folder, found.hashes):
            raise UserError(f"{changed} is missing, truncated or altered.")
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

"""Scores a run's checkpoints and its baseline on the same rows, and makes results.json of that."""

import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bertpre.config import FinetuneConfig
from bertpre.config.resolve import Resolved
from bertpre.finetuning.data import TaskData
from bertpre.read.columns import Row
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.metrics import plain_scores
from bertpre.runner import Placement, Runner, head_by_size
from bertpre.tasks.base import Labelled, Metrics, Task, compare, evaluation, overlap

log = logging.getLogger(__name__)


_SUSPECTS_SHOWN = 20


class Scored(NamedTuple):
    """Predictions for the held-out rows, with the task as the choosing rows calibrated it."""

    task: Task
    predictions: np.ndarray

    def at(self, rows: np.ndarray) -> "Scored":
        return Scored(self.task, self.predictions[rows])


class Judge:
    """In float32, whatever the run trains in, so that its scores are those of the export."""

    def __init__(self, resolved: Resolved[FinetuneConfig], data: TaskData) -> None:
        self._model, self._asked, self._data = resolved.model, resolved.config.finetuning, data
        self._runner: tuple[str, Runner] | None = None  # with the hash of its weights
        self._predictions: dict[str, np.ndarray] = {}  # for the held-out rows, by that hash
        self.cross_validates = self._asked.baseline  # to find the rows that may be mislabelled
        self.placement = Placement(lambda: (bool(resolved.hardware.gpu_bytes), "float32"))

    def runner(self, checkpoint: Checkpoint) -> Runner:
        if not self._runner or self._runner[0] != checkpoint.weights_sha256:
            head, weights = self._data.task.head, checkpoint.weights()
            forward_for = head_by_size(head, self._model, weights, self.placement)
            self._runner = checkpoint.weights_sha256, Runner(forward_for, self._data.encoding)
        return self._runner[1]

    def predict(self, checkpoint: Checkpoint, data: Labelled) -> np.ndarray:
        return self._data.task.predict_labelled(self.runner(checkpoint), data)

    def heldout(self, checkpoint: Checkpoint) -> np.ndarray:
        """Its predictions for the held-out rows."""
        if (key := checkpoint.weights_sha256) not in self._predictions:
            self._predictions[key] = self.predict(checkpoint, self._data.heldout)
        return self._predictions[key]

    def calibrated(self, predictions: np.ndarray) -> Scored:
        """Every model gets that advantage: each stage's, the teacher and the baseline."""
        task, roles = self._data.task, self._data.roles
        if not self._asked.calibrate or not roles.can_fit:
            return Scored(task, predictions)
        rows = roles.choosing
        tuned, _ = task.calibrated(predictions[rows], self._data.heldout.targets[rows])
        return Scored(tuned, predictions if tuned is task else predictions / tuned.temperature)

    def scored(self, checkpoint: Checkpoint) -> Scored:
        return self.calibrated(self.heldout(checkpoint))

    def scores(self, scored: Scored, rows: np.ndarray | None = None) -> Metrics:
        rows = self._data.roles.scored if rows is None else rows
        return plain_scores(scored.task.metrics(scored.predictions[rows], self._targets(rows)))

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        return self._data.heldout.targets[rows]

    def lead(
        self, ours: Scored, theirs: Scored, rows: np.ndarray, groups: np.ndarray | None = None
    ) -> Metrics:
        """As `compare` gives it, on these held-out rows."""
        name = ours.task.headline
        return compare(ours.at(rows), theirs.at(rows), self._targets(rows), name, groups)

    @functools.cached_property
    def baseline(self) -> np.ndarray:
        """Its predictions for the held-out rows."""
        data = self._data
        log.info("Training the baseline, %s", data.task.baseline_name)
        return data.task.baseline(data.train)(data.heldout)

    @functools.cached_property
    def suspects(self) -> np.ndarray | None:
        return self._data.task.suspect_rows(self._data.train, self.cross_validates)

    def work_ahead(self) -> None:
        """Does now what needs no trained model, so that its time need not be guessed."""
        _ = self.suspects, self._asked.baseline and self.baseline

    def against_rival(self, ours: Scored, others: Mapping[str, np.ndarray]) -> Metrics:
        """The rival is the best simple model: the baseline, or one with these predictions."""
        roles, metric = self._data.roles, ours.task.headline
        found = {ours.task.baseline_name: self.baseline, **others}
        rivals = {name: self.calibrated(x) for name, x in found.items()}
        name = max(rivals, key=lambda x: self.scores(rivals[x], roles.choosing)[metric])
        compared = {"name": name, **self.lead(ours, rivals[name], roles.scored)}
        if len(rows := roles.judging):
            lead = self.lead(ours, rivals[name], rows, roles.groups)
            compared["verdict"] = {
                "rows": len(rows),
                "model": self.scores(ours, rows)[metric],
                "baseline": lead[metric],
                "difference": lead["difference"],
                "interval": lead["interval"],
            }
        return compared

    def results(
        self,
        best: Checkpoint,
        scored: Scored,
        train_rows: int,
        rivals: Mapping[str, np.ndarray],
        most_suspects: int | None = None,
    ) -> Metrics:
        """For the exported step."""
        data, heldout, (task, predictions) = self._data, self._data.heldout, scored
        logged, rows = best.state.evaluation, data.roles.scored
        loss = task.heldout_loss(predictions[rows], heldout.targets[rows])
        results = {"step": logged["step"], "loss": logged["loss"] if loss is None else loss}
        results |= evaluation(task, predictions, heldout) | {"train_rows": train_rows}
        results |= overlap(task, predictions, heldout, data.train)
        if "calibration_error" in results:
            results["temperature"] = task.temperature
        if thresholds := task.spec.options.get("thresholds"):
            results["thresholds"] = dict(zip(task.labels, thresholds, strict=True))
        if self._asked.baseline:
            results["baseline"] = self.against_rival(scored, rivals)
        if self.suspects is not None:
            results["suspect_labels"] = self._mistakes(
                best, data.train.take(self.suspects[:most_suspects])
            )
        return results | {"samples": task.samples(predictions[rows], heldout.take(rows))}

    def _mistakes(self, best: Checkpoint, rows: Labelled) -> list[Row]:
        if not len(rows):
            return []
        return self._data.task.mistakes(self.predict(best, rows), rows, _SUSPECTS_SHOWN)

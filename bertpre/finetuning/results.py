"""Scores a run's checkpoints and its baseline on the same rows, and makes results.json of that."""

import logging
from typing import NamedTuple

import numpy as np

from bertpre.config import FinetuneConfig
from bertpre.config.resolve import Resolved
from bertpre.finetuning.data import TaskData
from bertpre.read.columns import Row
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.metrics import plain_scores
from bertpre.runner import Runner, head_by_size
from bertpre.tasks.base import FEW_ROWS, Labelled, Metrics, Task, compare, evaluation, overlap

log = logging.getLogger(__name__)


_SUSPECTS_SHOWN = 20


class Scored(NamedTuple):
    """Predictions for the held-out rows, with the task as it was calibrated on them."""

    task: Task
    predictions: np.ndarray


class Judge:
    """In float32, whatever the run trains in, so that its scores are those of the export."""

    def __init__(self, resolved: Resolved[FinetuneConfig], data: TaskData) -> None:
        self._model, self._asked, self._data = resolved.model, resolved.config.finetuning, data
        self._runner: tuple[str, Runner] | None = None  # with the hash of its weights

    def runner(self, checkpoint: Checkpoint) -> Runner:
        if not self._runner or self._runner[0] != checkpoint.weights_sha256:
            forward_for = head_by_size(self._data.task.head, self._model, checkpoint.weights())
            self._runner = checkpoint.weights_sha256, Runner(forward_for, self._data.encoding)
        return self._runner[1]

    def predict(self, checkpoint: Checkpoint, data: Labelled) -> np.ndarray:
        return self._data.task.predict_labelled(self.runner(checkpoint), data)

    def calibrated(self, predictions: np.ndarray) -> Scored:
        """Every model gets that advantage: each stage's, the teacher and the baseline."""
        task, heldout = self._data.task, self._data.heldout
        if not self._asked.calibrate or len(heldout) < FEW_ROWS:
            return Scored(task, predictions)
        return Scored(*task.calibrated(predictions, heldout.targets))

    def scored(self, checkpoint: Checkpoint) -> Scored:
        return self.calibrated(self.predict(checkpoint, self._data.heldout))

    def scores(self, scored: Scored) -> Metrics:
        return plain_scores(scored.task.metrics(scored.predictions, self._data.heldout.targets))

    def results(self, best: Checkpoint, scored: Scored, rows: np.ndarray) -> Metrics:
        """For the exported step, which was trained on these `rows`."""
        data, heldout, (task, predictions) = self._data, self._data.heldout, scored
        logged = best.state.evaluation
        loss = task.heldout_loss(predictions, heldout.targets)
        results = {"step": logged["step"], "loss": logged["loss"] if loss is None else loss}
        results |= evaluation(task, predictions, heldout) | {"train_rows": len(rows)}
        if "calibration_error" in results:
            results["temperature"] = task.temperature
        if thresholds := task.spec.options.get("thresholds"):
            results["thresholds"] = dict(zip(task.labels, thresholds, strict=True))
        if self._asked.baseline:
            log.info("Training the baseline, %s", task.baseline_name)
            theirs = self.calibrated(data.task.baseline(data.train, rows)(heldout))
            compared = compare(scored, theirs, heldout.targets, task.headline)
            results["baseline"] = {"name": task.baseline_name, **compared}
        results |= overlap(task, predictions, heldout, data.train)
        if (suspects := data.task.suspect_rows(data.train, self._asked.baseline)) is not None:
            results["suspect_labels"] = self._mistakes(best, data.train.take(suspects))
        return results | {"samples": task.samples(predictions, heldout)}

    def _mistakes(self, best: Checkpoint, rows: Labelled) -> list[Row]:
        if not len(rows):
            return []
        return self._data.task.mistakes(self.predict(best, rows), rows, _SUSPECTS_SHOWN)

"""Scores a run's checkpoints and its baselines on the same rows, and chooses among them."""

import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from bertpre.config import FinetuneConfig
from bertpre.config.resolve import Resolved
from bertpre.finetuning.data import TaskData, give_roles
from bertpre.models.architecture import Weights
from bertpre.models.heads import Head
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.metrics import plain_scores
from bertpre.runner import Placement, Runner, head_by_size
from bertpre.tasks.base import Baselines, Metrics, Task, compare, evaluation, overlap
from bertpre.tasks.probe import CrossValidated
from bertpre.tasks.whole_text import WholeTextTask

log = logging.getLogger(__name__)


_SUSPECTS_SHOWN = 20
_WORTH_OF_A_TEACHER, _MOST_OF_A_TEACHER = 50, 0.05  # in held-out rows; and of its lead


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
        self.searches = self._asked.baseline  # to find the rows that may be mislabelled
        self.placement = Placement(lambda: (bool(resolved.hardware.gpu_bytes), "float32"))

    def runner_of(self, head: Head, weights: Weights) -> Runner:
        return Runner(head_by_size(head, self._model, weights, self.placement), self._data.encoding)

    def runner(self, checkpoint: Checkpoint) -> Runner:
        if not self._runner or self._runner[0] != checkpoint.weights_sha256:
            runner = self.runner_of(self._data.task.head, checkpoint.weights())
            self._runner = checkpoint.weights_sha256, runner
        return self._runner[1]

    def _on_training_rows(self, checkpoint: Checkpoint, rows: np.ndarray) -> np.ndarray:
        data = self._data
        return data.task.predict_labelled(self.runner(checkpoint), data.train.take(rows))

    def heldout(self, checkpoint: Checkpoint) -> np.ndarray:
        """Its predictions for the held-out rows."""
        if (key := checkpoint.weights_sha256) not in self._predictions:
            runner, data = self.runner(checkpoint), self._data
            self._predictions[key] = data.task.predict_labelled(runner, data.heldout)
        return self._predictions[key]

    def remember(self, checkpoint: Checkpoint, predictions: np.ndarray) -> None:
        self._predictions[checkpoint.weights_sha256] = predictions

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

    def lead_in_choosing(self, ours: Scored, theirs: Scored) -> tuple[float, float]:
        """On the rows that choose, and its standard error."""
        compared = self.lead(ours, theirs, self._data.roles.choosing)
        return compared["difference"], float(np.ptp(compared["interval"]) / 4)

    def first_or_start(self, first: Checkpoint, start: Checkpoint | None) -> Checkpoint:
        """The best of several steps is likely to lead on a few rows, so there it must lead well."""
        if not start or not first.state.step or self._data.roles.are_trained_on:
            return first
        lead, error = self.lead_in_choosing(self.scored(first), self.scored(start))
        return first if lead > error * (not len(self._data.roles.judging)) else start

    def prefers_student(self, student: Checkpoint, other: Checkpoint, teachers_lead: float) -> bool:
        """A few rows decide little. So the teacher's lead on the probe, out of fold, counts too,
        if the student shows by its loss that it has learned from that teacher."""
        both, rows = (self.scored(student), self.scored(other)), self._data.roles.choosing
        ours, theirs = (x.task.heldout_loss(x.predictions[rows], self._targets(rows)) for x in both)
        credit = min(teachers_lead, _MOST_OF_A_TEACHER) * ((ours or 0) < (theirs or 0))
        gain = len(rows) * self.lead_in_choosing(*both)[0] + _WORTH_OF_A_TEACHER * credit
        return gain > 0 or (gain == 0 and other.state.step > 0)

    # Simple models

    @functools.cached_property
    def simple_models(self) -> Baselines:
        log.info("Training the baseline, %s", self._data.task.baseline_name)
        return self._data.task.baselines(self._data.train)

    @functools.cached_property
    def rivals(self) -> dict[str, np.ndarray]:
        """Their predictions for the held-out rows."""
        return self.simple_models(self._data.heldout)

    def best_rival(self, others: Mapping[str, np.ndarray] = {}) -> tuple[str, Scored]:
        """Of those, and of others with these predictions."""
        rows, metric = self._data.roles.choosing, self._data.task.headline
        rivals = ((name, self.calibrated(x)) for name, x in {**self.rivals, **others}.items())
        return max(rivals, key=lambda x: self.scores(x[1], rows)[metric])

    @functools.cached_property
    def suspects(self) -> np.ndarray | None:
        return self._data.task.suspect_rows(self._data.train, self.searches)

    def work_ahead(self) -> None:
        """Does now what needs no trained model, so that its time need not be guessed."""
        _ = self.suspects, self._asked.baseline and self.rivals

    def against_rival(self, ours: Scored, others: Mapping[str, np.ndarray]) -> Metrics:
        roles, metric = self._data.roles, ours.task.headline
        name, rival = self.best_rival(others)
        compared = {"name": name, **self.lead(ours, rival, roles.scored)}
        if len(rows := roles.judging):
            lead = self.lead(ours, rival, rows, roles.groups)
            compared["verdict"] = {
                "rows": len(rows),
                "model": self.scores(ours, rows)[metric],
                "baseline": lead[metric],
                "difference": lead["difference"],
                "interval": lead["interval"],
            }
        least_lead = min(compared["difference"], compared.get("verdict", compared)["difference"])
        if least_lead <= 0 and (code := ours.task.baseline_code(name, self._data.train)):
            compared["code"] = code
        return compared

    def results(
        self, best: Checkpoint, rivals: Mapping[str, np.ndarray], most_suspects: int | None
    ) -> Metrics:
        """For the exported step. Its loss is None if the predictions do not show it."""
        data, heldout, rows = self._data, self._data.heldout, self._data.roles.scored
        task, predictions = scored = self.scored(best)
        loss = task.heldout_loss(predictions[rows], heldout.targets[rows])
        results = {"step": best.state.step, "loss": loss} | evaluation(task, predictions, heldout)
        if len(rows) < len(heldout) or data.roles.are_trained_on:
            results |= overlap(task, predictions, heldout, data.train)
        if "calibration_error" in results:
            results["temperature"] = task.temperature
        if thresholds := task.spec.options.get("thresholds"):
            results["thresholds"] = dict(zip(task.labels, thresholds, strict=True))
        if self._asked.baseline:
            results["baseline"] = self.against_rival(scored, rivals)
        if self.suspects is not None:
            results["suspect_labels"] = []
            if len(some := self.suspects[:most_suspects]):
                found = self._on_training_rows(best, some), data.train.take(some)
                results["suspect_labels"] = data.task.mistakes(*found, _SUSPECTS_SHOWN)
        return results | {"samples": task.samples(predictions[rows], heldout.take(rows))}


class FoldJudge(Judge):
    """For the probe and the simple models on a small table: each fold is held out in its turn."""

    def __init__(
        self, resolved: Resolved[FinetuneConfig], data: TaskData, probe: CrossValidated
    ) -> None:
        assert data.whole
        roles = give_roles(data.task, data.whole.take(np.arange(0)), data.whole)
        super().__init__(resolved, data._replace(train=data.whole, heldout=data.whole, roles=roles))
        self.probe = probe

    def heldout(self, checkpoint: Checkpoint) -> np.ndarray:
        assert not checkpoint.state.step
        return self.probe.logits

    def _on_training_rows(self, checkpoint: Checkpoint, rows: np.ndarray) -> np.ndarray:
        return self.probe.logits[rows]

    @functools.cached_property
    def rivals(self) -> dict[str, np.ndarray]:
        task = cast(WholeTextTask, self._data.task)
        return task.cross_validated(self._data.heldout, self.probe.folds)

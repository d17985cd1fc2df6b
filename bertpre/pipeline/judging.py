"""Scores a run's checkpoints and its baseline on the same rows, and makes results.json of that."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import numpy as np

from bertpre.config.resolved import Finetuning
from bertpre.dataset.labelled import Labelled
from bertpre.model.heads import TaskModel
from bertpre.model.layers import set_weights
from bertpre.model.runner import Runner
from bertpre.pipeline.labelled import FEW_ROWS, TaskData
from bertpre.pretrained.bert import from_huggingface
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.manifests import Outcome
from bertpre.tasks import calibration, scoring
from bertpre.tasks.base import Metrics, Row
from bertpre.tasks.table import TableTask
from bertpre.tasks.tfidf import Tfidf

log = logging.getLogger(__name__)

_SHOWN, _SUSPECTS, _MOST_SEARCHED = 20, 200, 2000


class Judge:
    """In float32, whatever the run trains in, so that its scores are those of the export."""

    def __init__(self, config: Finetuning, data: TaskData) -> None:
        self._config, self._data, self._loaded = config, data, ""
        self._model = TaskModel(config.model, data.task.make_head(config.model))
        self._runner = Runner(self._model, data.encoding)
        self._fitted_rows = 0

    def runner(self, checkpoint: Checkpoint) -> Runner:
        if self._loaded != checkpoint.weights_sha256:
            set_weights(self._model, from_huggingface(checkpoint.weights()))
            self._loaded = checkpoint.weights_sha256
        return self._runner

    def predict(self, checkpoint: Checkpoint, data: Labelled) -> np.ndarray:
        return self._data.task.predict_labelled(self.runner(checkpoint), data)

    @functools.cached_property
    def tfidf(self) -> Tfidf:
        assert isinstance(self._data.task, TableTask)
        tfidf = self._data.task.tfidf(self._data.train, self._data.is_weighted)
        if len(tfidf.rows) < len(self._data.train):
            log.info("TF-IDF is trained on a sample of %s rows.", f"{len(tfidf.rows):,}")
        return tfidf

    def baseline(self, rows: np.ndarray) -> Callable[[Labelled], np.ndarray]:
        """Trained on these rows: the first model's, or all."""
        if not isinstance(self._data.task, TableTask):
            return self._data.task.baseline(self._data.train)
        if self._fitted_rows != len(rows):
            self.tfidf.fit(rows)
            self._fitted_rows = len(rows)
        return lambda data: self.tfidf(data.texts)

    def score(self, predictions: np.ndarray, data: Labelled) -> float:
        return float(self._data.task.metrics(predictions, data.targets)[self._data.headline] or 0)

    def results(self, best: Checkpoint, outcome: Outcome) -> tuple[Metrics, Outcome]:
        """For the chosen stage's best step, and the outcome with that step's calibration."""
        data, task, heldout = self._data, self._data.task, self._data.heldout
        rows = np.arange(len(data.train)) if outcome.is_student else data.first_rows
        found, more = self.predict(best, heldout), dict[str, object]()
        outcome = dataclasses.replace(outcome, weights_sha256=best.weights_sha256)
        tuned = task
        if isinstance(task, TableTask) and task.link != "identity":
            if self._config.task.calibrate and len(heldout) >= FEW_ROWS:
                outcome = _calibrated(outcome, task, found, heldout.targets)
            tuned = _with_thresholds(task, outcome)
            found = found / outcome.temperature
            more = {"temperature": outcome.temperature}
            if outcome.thresholds:
                more["thresholds"] = dict(zip(task.labels, outcome.thresholds, strict=True))
        results = best.state.evaluation | scoring.evaluation(tuned, found, heldout) | more
        results["train_rows"] = len(rows)
        if self._config.task.baseline:
            log.info("Training the baseline, %s", task.baseline_name)
            theirs = self.baseline(rows)(heldout)
            their_task = task
            if outcome.thresholds and isinstance(task, TableTask):  # both sides get that advantage
                fitted = _calibrated(outcome, task, theirs, heldout.targets)
                their_task, theirs = _with_thresholds(task, fitted), theirs / fitted.temperature
            sides = (tuned, found), (their_task, theirs)
            compared = scoring.compare(*sides, heldout.targets, data.headline)
            results["baseline"] = {"name": task.baseline_name, **compared}
        results |= scoring.overlap(tuned, found, heldout, data.train)
        if isinstance(task, TableTask):
            results["suspect_labels"] = self._suspect_labels(task, best)
        return results | {"samples": task.samples(found, heldout)}, outcome

    def _suspect_labels(self, task: TableTask, best: Checkpoint) -> list[Row]:
        """Training rows that the model gets wrong, as does a TF-IDF that has not seen them."""
        train = self._data.train
        rows = np.random.default_rng(0).permutation(len(train))[:_MOST_SEARCHED]
        if self._config.task.baseline and len(train) >= FEW_ROWS:
            rows = self.tfidf.rows
            errors = task.errors(self.tfidf.out_of_fold(), train.targets[rows])
            rows = rows[np.argsort(-errors)[: min(_SUSPECTS, np.count_nonzero(errors > 0))]]
        if not len(rows):
            return []
        suspects = train.take(rows)
        return task.mistakes(self.predict(best, suspects), suspects, _SHOWN)


def _with_thresholds(task: TableTask, outcome: Outcome) -> TableTask:
    options = task.spec.options | {"thresholds": outcome.thresholds}
    return type(task)(dataclasses.replace(task.spec, options=options))


def _calibrated(
    outcome: Outcome, task: TableTask, logits: np.ndarray, targets: np.ndarray
) -> Outcome:
    targets = task.as_soft_targets(targets)
    (weight,) = calibration.best_weights([logits], targets, task.link)
    temperature, thresholds = 1 / float(np.clip(weight, 0.05, 4)), []
    if task.link == "sigmoid":
        thresholds = calibration.best_thresholds(task.soft_targets(logits / temperature), targets)
    return dataclasses.replace(outcome, temperature=temperature, thresholds=thresholds)

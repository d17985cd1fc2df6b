"""The probe that a fine-tuning run starts from."""

import logging
import math

import numpy as np

from bertpre.config import FinetuneConfig
from bertpre.config.resolve import Resolved
from bertpre.finetuning.data import TaskData
from bertpre.finetuning.results import FoldJudge, Judge
from bertpre.models.architecture import Weights
from bertpre.run import Run
from bertpre.run.checkpoints import POOLED_BY, Checkpoint, FinetuningManifest
from bertpre.run.metrics import counted
from bertpre.tasks import probe
from bertpre.tasks.base import Embedded, Labelled

log = logging.getLogger(__name__)


class Prober:
    """Fits a run's probe. For a small table, it also uses the labels that were held out."""

    def __init__(self, resolved: Resolved[FinetuneConfig], data: TaskData, judge: Judge) -> None:
        self._resolved, self._data, self._judge = resolved, data, judge
        self._whole: tuple[Embedded, FoldJudge] | None = None  # by step 0's encoder

    def _embed(
        self, weights: Weights, rows: Labelled, deadline: float = math.inf, spared: int = 0
    ) -> Embedded:
        task = self._data.task
        head = task.probe_head(self._resolved.model)
        assert head
        return probe.embed(task, self._judge.runner_of(head, weights), rows, deadline, spared)

    def _cross_validate(self, embedded: Embedded, rows: Labelled) -> probe.CrossValidated:
        task, whole = self._data.task, self._data.whole
        found = probe.cross_validate(task, rows, embedded, task.spec.options.get(POOLED_BY))
        if whole and embedded.examples == len(whole):
            self._whole = embedded, FoldJudge(self._resolved, self._data, found)
            self._whole[1].searches = self._judge.searches
        return found

    def fit(
        self, weights: Weights, most: int, deadline: float, spared: int
    ) -> tuple[Weights, int, float]:
        """Its layer, its training rows, and its loss out of fold. The task takes its pooling."""
        task, train, whole = self._data.task, self._data.train, self._data.whole
        rows = probe.in_random_order(task, train).take(np.arange(most))
        embedded = self._embed(weights, rows, deadline, spared)
        if whole and embedded.examples == len(train):
            heldout = self._embed(weights, self._data.heldout)
            rows, embedded = whole, Embedded.joined([embedded, heldout])
        found, count = self._cross_validate(embedded, rows), min(embedded.examples, len(train))
        task.use_pooling(found.choice.pooling)
        log.info(
            "The probe, a linear model on the frozen encoder, has learned from %s%s.",
            "a sample of " * (count < len(train)), counted(count, "row"),
        )  # fmt: skip
        return probe.fit(task, embedded.first(count), found.choice), count, found.loss

    def folds(self, run: Run) -> FoldJudge | None:
        """None unless the probe has read all of a small table."""
        manifest, whole = run.manifest, self._data.whole
        assert isinstance(manifest, FinetuningManifest)
        has_read_all = manifest.probe_rows == len(self._data.train) and 0 in run.checkpoints.steps()
        if whole and has_read_all and not self._whole:  # in a run that resumes
            self._cross_validate(self._embed(run.own_checkpoint("0").weights(), whole), whole)
        return self._whole[1] if self._whole else None

    def on_all_labels(self, checkpoint: Checkpoint) -> Weights:
        """Its last layer, fitted again. That of a trained model moves as little as it can."""
        assert self._whole and self._data.whole
        task, (embedded, folds) = self._data.task, self._whole
        if not checkpoint.state.step:
            return probe.fit(task, embedded, folds.probe.choice)
        embedded = self._embed(weights := checkpoint.weights(), self._data.whole)
        return probe.fit(task, embedded, folds.probe.choice, weights)

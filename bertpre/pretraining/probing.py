"""--probe_file: a task's score while pretraining, from a probe on the encoder as it stands."""

import logging
import math
from typing import Any

import numpy as np

from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.sequences import Encoding
from bertpre.models.architecture import POOLINGS
from bertpre.models.heads import FeaturesHead
from bertpre.plan import Plan
from bertpre.run.forecast import EVALUATIONS
from bertpre.run.metrics import counted, format_metrics
from bertpre.run.timer import now
from bertpre.runner import Forward, Runner
from bertpre.tasks import probe
from bertpre.tasks.base import Labelled
from bertpre.train.step import Objective
from bertpre.vocab.files import read_tokenizer

log = logging.getLogger(__name__)

# Of the run's time. The rest of 5% is for a probe that turns out slower than the one before.
_SHARE, _LEAST_SECONDS = 0.04, 3.0
_FEWEST_ROWS = 100
_ROWS, _BASELINE = "probe_rows", "probe_baseline"


class Watcher:
    """Gives an objective's evaluations the probe's score. It only reads the network."""

    def __init__(
        self, objective: Objective, plan: Plan[Config], resolved: Resolved[Config]
    ) -> None:
        """A run that resumes keeps its number of rows, so that its scores can be compared."""
        assert plan.probe_file
        self._task, self._rows, self._timer = *plan.probe_file, plan.timer
        newest = plan.run.checkpoints.newest_record()
        earlier = newest.state.evaluation if newest else {}
        model, hardware, head = resolved.model, resolved.hardware, FeaturesHead(POOLINGS)
        forward = Forward.of(
            objective.network, lambda ops, x: head(ops, model, x), model, bool(hardware.gpu_bytes)
        )
        encoding = Encoding(read_tokenizer(plan.run.vocab), resolved.config.examples.max_seq_length)
        self._runner, self._count = Runner(forward, encoding), earlier.get(_ROWS)
        self._task.fit(self._rows, self._rows, encoding)

        steps = hardware.steps_within(resolved.budget, objective.steps_in_epoch, resolved.step)
        seconds = 60 * steps / hardware.steps_per_minute(resolved.step)
        between = resolved.config.training.eval_steps
        evaluations = math.ceil(steps / between) if between else EVALUATIONS
        # What the first one spends on imports, tracing and TF-IDF counts as two more.
        self._each = _SHARE * seconds / (3 + evaluations)
        self._credit, self._spent = 2 * self._each, 0.0
        self._baseline: float | None = None

    def scores(self, is_last: bool) -> dict[str, Any]:
        """For an evaluation's record. Past the probe's share, only the last has a score."""
        self._credit += self._each
        allowed = max(self._credit, _SHARE * self._timer.since_start, _LEAST_SECONDS)
        started, found = now(), self._score() if is_last or self._spent <= allowed else {}
        self._spent += now() - started
        return found | {_BASELINE: self._baseline, _ROWS: self._count}

    def _first(self, count: int) -> Labelled:
        return self._rows.take(np.arange(min(count, len(self._rows), probe.MOST_CROSS_VALIDATED)))

    def _score(self) -> dict[str, Any]:
        task, runner = self._task, self._runner
        if not self._count:  # as many rows as half of one probe's time can embed
            probe.embed(task, runner, self._first(1))  # it is traced once
            timed = probe.embed(task, runner, self._first(len(self._rows)), now() + self._each / 2)
            self._count = len(self._first(max(_FEWEST_ROWS, timed.examples)))
        rows = self._first(self._count)
        found = probe.cross_validate(task, rows, probe.embed(task, runner, rows))
        if self._baseline is None:
            simple = task.cross_validated(rows, found.folds).values()
            self._baseline = max(task.metrics(x, rows.targets)[task.headline] for x in simple)
            some = f"a sample of {len(rows):,} of " if len(rows) < len(self._rows) else ""
            log.info(
                "The probe is cross-validated on %sthe %s of --probe_file%s. There TF-IDF has %s.",
                some, counted(len(self._rows), "row"), ", to save time" if some else "",
                format_metrics({task.headline: self._baseline}),
            )  # fmt: skip
        return {"probe_score": task.metrics(found.logits, rows.targets)[task.headline]}

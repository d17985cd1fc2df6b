"""What a run will take, by estimates alone: its steps, its time and its memory."""

import logging
import math
from typing import Any, NamedTuple

from bertpre.config.costs import MOST_PAUSED, Costs
from bertpre.config.hardware import Workload
from bertpre.config.resolve import Resolved
from bertpre.run.checkpoints import Checkpoint, State
from bertpre.run.metrics import Record
from bertpre.run.mixture import describe_sources, repeated_sources, tokens_so_far
from bertpre.run.timer import Timer

log = logging.getLogger(__name__)

EVALUATIONS, FEWEST_STEPS_BETWEEN_EVALUATIONS = 10, 50  # without --eval_steps


class Forecast(NamedTuple):
    resolved: Resolved[Any]
    usual_step: Workload
    corpus_tokens: int
    is_estimate: bool  # of those tokens
    costs: Costs
    timer: Timer
    preparing_seconds: float = 0.0  # that are still to come
    resumes_from: Checkpoint | None = None
    student_seconds: float = 0.0  # that self-training may add
    trains: bool = True  # or else it fits a probe alone
    source_sizes: tuple[int, ...] = ()  # in tokens, with --input_weights

    @property
    def _steps_in_epoch(self) -> float:
        return self.corpus_tokens / (self.usual_step.batch_size * self.usual_step.length)

    @property
    def steps(self) -> float:
        budget, hardware = self.resolved.budget, self.resolved.hardware
        return self.trains * hardware.steps_within(budget, self._steps_in_epoch, self.usual_step)

    @property
    def planned_tokens(self) -> float:
        return self.steps * self.usual_step.batch_size * self.usual_step.length

    @property
    def memory_bytes(self) -> float:
        """On each device."""
        resolved, step = self.resolved, self.resolved.step
        micro_batches = resolved.replicas * resolved.micro_batches
        return resolved.hardware.memory(step, math.ceil(step.batch_size / micro_batches))

    @property
    def _steps_to_come(self) -> float:
        state = self.resumes_from.state if self.resumes_from else None
        budget = self.resolved.budget
        without_minutes = min(budget.steps, budget.epochs * self._steps_in_epoch)
        if state and self.steps < without_minutes:  # then they are those of the time that is left
            return 0.0 if state.seconds_of_budget >= self.timer.budget else self.steps
        return max(0.0, self.steps - (state.step if state else 0))

    @property
    def training_seconds(self) -> float:
        return 60 * self._steps_to_come / self.resolved.hardware.steps_per_minute(self.usual_step)

    @property
    def other_seconds(self) -> float:
        """Of this command, beside its steps. It has been through its start already."""
        asked, costs = self.resolved.config.training.eval_steps, self.costs
        count = self._steps_to_come / (asked or FEWEST_STEPS_BETWEEN_EVALUATIONS)
        count = count if asked else min(EVALUATIONS, count)
        pauses = max(0, math.ceil(count) - 1) * (costs.evaluation + costs.checkpoint)
        pauses = pauses if asked else min(pauses, MOST_PAUSED * self.timer.budget)
        return self.timer.since_start + self.preparing_seconds + costs.fixed + pauses

    def announce_sources(self) -> list[str]:
        """What each will have had by the end, and its loss so far. Warns of too many repeats."""
        if not (sizes := self.source_sizes):
            return []
        corpus, step = self.resolved.config.corpus, self.usual_step
        state = self.resumes_from.state if self.resumes_from else State()
        to_come = self._steps_to_come * step.batch_size * step.length
        sources: list[Record] = state.evaluation.get("by_source") or [{}] * len(sizes)
        so_far = tokens_so_far(state, sizes)
        planned = []
        for source, size, share, done in zip(sources, sizes, corpus.shares, so_far, strict=True):
            tokens = round(done + share * to_come)
            planned.append(source | {"weight": share, "tokens": tokens, "epoch": tokens / size})
        epochs = (state.tokens + to_come) / self.corpus_tokens
        for warning in repeated_sources(corpus.input_file, planned, epochs):
            log.warning("%s", warning)
        return ["planned for each source, roughly:", *describe_sources(corpus.input_file, planned)]

    def warn_if_short(self) -> None:
        self.timer.warn_if_short(self.preparing_seconds + self.costs.fixed)

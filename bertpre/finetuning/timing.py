"""What a fine-tuning run has time for, by estimates."""

import dataclasses
import functools
import math

from bertpre.config import FinetuneConfig
from bertpre.config.costs import Costs
from bertpre.config.resolve import FEWEST_EVALUATED, Resolved
from bertpre.dataset.sequences import USUAL_SHAPES, Examples
from bertpre.finetuning import self_training
from bertpre.finetuning.data import TaskData
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.forecast import Forecast
from bertpre.run.metrics import SAMPLED_ROWS
from bertpre.run.timer import Timer, now

_USUAL_SUSPECTS, _BASELINE_TOKENS_A_SECOND = 200, 1e5
_SEARCHED_TOKENS_A_SECOND, _MOST_SEARCHING = 6e4, 0.05  # for wrong labels; of the budget
_MOST_PROBING = 0.1  # of the budget, where training follows
_MOST_PROBED, _MOST_FROZEN = 10_000, 100_000  # rows, where training follows and where it does not
_MOST_PROBED_TARGETS, _MOST_PROBED_TOKENS = 20_000_000, 200_000  # the second is for tagging
_FITTING_SECONDS = 3.0
_MOST_COMPILING_TWO_STAGES = 1 / 3  # of the minutes for training
_FEWEST_STEPS = 100  # that can be expected to improve on step 0


class Timing:
    def __init__(
        self, resolved: Resolved[FinetuneConfig], data: TaskData, examples: Examples, timer: Timer
    ) -> None:
        self._resolved, self._data, self._timer, task = resolved, data, timer, data.task
        self._hardware, self._examples = resolved.hardware, len(examples)
        self._by_token = examples.by_token
        self.step = resolved.step._replace(length=examples.tokens(math.ceil(examples.sizes.mean())))
        self._tokens = len(examples) * self.step.length
        tokens = examples.sequences.lengths.sum()
        characters = task.characters(dataclasses.replace(data.first_stage, shared=None))
        self.row_tokens = tokens / len(examples)
        self._heldout_tokens = max(1.0, tokens * task.characters(data.heldout) / max(1, characters))
        self.steps_in_epoch = math.ceil(len(examples) / self.step.batch_size)
        self.has_length = bool(resolved.config.given().keys() & self_training.LENGTHS)

    @property
    def can_search(self) -> bool:
        """For wrong labels, by cross-validating the baseline."""
        seconds = self._hardware.slowdown * self._tokens / _SEARCHED_TOKENS_A_SECOND
        return seconds <= _MOST_SEARCHING * self._timer.budget

    @property
    def has_time_for_two(self) -> bool:
        """A first model needs an epoch to teach from. Half will do here, as this is an estimate."""
        hardware = self._hardware
        minutes = hardware.training_minutes(self._resolved.budget.minutes, self.step)
        compiling = 2 * USUAL_SHAPES * hardware.costs(self.step, 0).compiling  # each stage its own
        if compiling > _MOST_COMPILING_TWO_STAGES * 60 * minutes:
            return False
        steps = self_training.FIRST_STAGE_FRACTION * minutes * hardware.steps_per_minute(self.step)
        return steps / hardware.slowdown * self.step.batch_size >= self._examples / 2

    @functools.cached_property
    def affordable_rows(self) -> int | None:
        """That an evaluation has time to read. None without --max_minutes."""
        tokens = self._hardware.evaluation_tokens(self._timer.budget / 60, self.step)
        rows = len(self._data.heldout) * tokens / self._heldout_tokens
        return max(FEWEST_EVALUATED, int(rows)) if self._timer.is_limited else None

    @property
    def _suspects(self) -> int:
        """The training rows that the finished model looks at, since they may be mislabelled."""
        return min(_USUAL_SUSPECTS, self.affordable_rows or _USUAL_SUSPECTS)

    def sampled_rows(self, checkpoint: Checkpoint | None) -> int | None:
        """A run that resumes keeps its own, so that its evaluations can be compared."""
        if checkpoint and checkpoint.state.step:
            return checkpoint.state.evaluation.get(SAMPLED_ROWS)
        heldout, rows = self._data.heldout, self.affordable_rows
        if not rows or rows >= len(heldout) or heldout.shared:  # a search reads every document
            return None
        return min(rows, len(self._data.roles.choosing))

    def costs(self, checkpoint: Checkpoint | None, trains: bool) -> Costs:
        """Without training, the scoring is counted with the probe."""
        rows = len(self._data.heldout)
        share = (self.sampled_rows(checkpoint) or rows) / rows
        costs = self._hardware.costs(self.step, share * self._heldout_tokens)
        # The scores are in float32, and so are the suspects, and the last fit to all the labels.
        slower = 1 if self._hardware.activation_bytes == 4 else 2
        scored = rows + self._suspects + len(self._data.whole or ())
        costs.scoring = slower * scored / rows / share
        return costs if trains else Costs(checkpoint=costs.checkpoint)

    # Step 0

    def _reading_seconds(self, tokens: float) -> float:
        slowdown = 1 if self._hardware.gpu_bytes else self._hardware.slowdown
        flops = tokens * self.step.model.token_flops(self.step.length)
        return slowdown * flops / self._hardware.flops_per_second

    def probe_rows(self, trains: bool) -> int:
        """The most that it learns from, however much time there is."""
        targets = _MOST_PROBED_TARGETS / len(self._data.task.labels)
        if self._by_token:
            targets = min(targets, _MOST_PROBED_TOKENS) * self._rows_a_token
        most = _MOST_PROBED if trains else _MOST_FROZEN
        return max(1, int(min(len(self._data.train), targets, most)))

    @property
    def _rows_a_token(self) -> float:
        return len(self._data.train) / (self._examples * self.row_tokens)

    def _probe_allowance(self, trains: bool) -> float:
        """Seconds. A small table's labels are all needed."""
        if not trains:
            return self._timer.spare - _FITTING_SECONDS
        for_all_labels = self._timer.spare / 2 if self._data.whole else 0
        return max(_MOST_PROBING * self._timer.budget, for_all_labels)

    def probe_deadline(self, trains: bool) -> tuple[float, int]:
        """For its embedding; and the rows that must be scored before that time too."""
        heldout = len(self._data.heldout)
        spared = 0 if trains else heldout + (heldout if self._data.whole else self._suspects)
        return now() + self._probe_allowance(trains), spared

    def start_seconds(self, probes: bool, trains: bool) -> float:
        """Of making and scoring step 0."""
        scoring = self._reading_seconds(self._heldout_tokens)
        if not probes:
            return scoring
        rows = len(self._data.whole or ()) or self.probe_rows(trains)
        allowed = self._probe_allowance(trains) - (0 if trains else scoring)
        embedding = min(self._reading_seconds(rows / self._rows_a_token), max(0.0, allowed))
        return scoring + embedding + _FITTING_SECONDS

    def possible_steps(self, seconds_first: float = 0.0) -> float:
        """That --max_minutes leaves time for, after other work of so many seconds."""
        timer, hardware = self._timer, self._hardware
        seconds = timer.budget - timer.elapsed - seconds_first - self.costs(None, True).fixed
        return max(0.0, seconds) / 60 * hardware.steps_per_minute(self.step) / hardware.slowdown

    def is_worth_training(self, seconds_first: float = 0.0) -> bool:
        """A budget in steps or epochs is always trained for."""
        wanted = min(_FEWEST_STEPS, self._resolved.budget.last_step(self.steps_in_epoch))
        return self.has_length or self.possible_steps(seconds_first) >= wanted

    @property
    def baseline_seconds(self) -> float:
        has_baseline = self._resolved.config.finetuning.baseline
        return has_baseline * self._tokens / _BASELINE_TOKENS_A_SECOND

    def forecast(
        self,
        resolved: Resolved[FinetuneConfig],
        newest: Checkpoint | None,
        start_seconds: float,
        trains: bool,
        self_trains: bool,
    ) -> Forecast:
        timer, preparing = self._timer, self.baseline_seconds + start_seconds
        gone = resolved.hardware._replace(seconds_gone=resolved.hardware.seconds_gone + preparing)
        found = Forecast(
            dataclasses.replace(resolved, hardware=gone), self.step, self._tokens, False,
            timer.costs, timer, preparing, newest, trains=trains,
        )  # fmt: skip
        if not (trains and self_trains):
            return found
        student = self_training.student_seconds(resolved, self._data, self.row_tokens)
        spare = timer.budget - found.training_seconds - found.other_seconds
        return found._replace(student_seconds=max(0.0, min(student + timer.costs.fixed, spare)))

"""The training loop, for pretraining and fine-tuning, on one device or many."""

import contextlib
import dataclasses
import itertools
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from bertpre.config import DeviceConfig, OptimizerConfig, TrainingConfig
from bertpre.errors import Stopped, TrainingError
from bertpre.model.parts import set_weights
from bertpre.progress import Progress
from bertpre.run_folder import RunFolder
from bertpre.training.budget import Budget
from bertpre.training.callbacks import Event, make_callbacks
from bertpre.training.checkpoints import Checkpoint, Checkpoints, State
from bertpre.training.devices import Devices
from bertpre.training.display import in_words
from bertpre.training.metrics import MetricsLog
from bertpre.training.optimizers import make_optimizer
from bertpre.training.prefetch import prefetched
from bertpre.training.schedules import Schedule
from bertpre.training.signals import StopRequest
from bertpre.training.step import TrainStep
from bertpre.training.task import Task
from bertpre.training.window import Window

log = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 10
_EVALUATIONS = 10
_FEWEST_STEPS_BETWEEN_EVALUATIONS = 50
_MOST_SECONDS_BETWEEN_SAVES = 600
_STEPS_BETWEEN_AGREEMENTS = 4  # among workers, on the time and on whether to stop


class LoopConfig(Protocol):
    @property
    def optimization(self) -> OptimizerConfig: ...
    @property
    def training(self) -> TrainingConfig: ...
    @property
    def devices(self) -> DeviceConfig: ...


def check_names(config: LoopConfig) -> None:
    """Refuses a mistyped optimizer, schedule or callback before any long work."""
    make_optimizer(config.optimization, "matrices", lambda: 1.0)
    Schedule(config.optimization)
    make_callbacks(config.training.callbacks)


class Loop:
    def __init__(
        self,
        task: Task,
        config: LoopConfig,
        devices: Devices,
        run: RunFolder,
        made_from: dict[str, Any],
    ) -> None:
        """`made_from` goes into each checkpoint."""
        self._task, self._config, self._devices = task, config.training, devices
        self._run, self._made_from = run, made_from
        self._schedule = Schedule(config.optimization)
        self._budget = Budget.of(config.training, task.steps_in_epoch)
        self._callbacks = make_callbacks(config.training.callbacks)
        parts = config.devices.gradient_accumulation_steps or 1
        self.step = TrainStep(task, devices, config.optimization, config.training, parts)
        self.state = State()
        self._metrics: MetricsLog | None = None
        self._callback_stops = False

    def restore(self, checkpoint: Checkpoint) -> None:
        self.state = dataclasses.replace(checkpoint.state, stopped_early=False, skipped_in_a_row=0)
        set_weights(self._task.model, checkpoint.weights())
        optimizer_state = checkpoint.optimizer_state()
        for updater in self.step.updaters:
            updater.set_state(optimizer_state)
        log.info(
            "Carrying on from step %s. The learning rate was %.2g; fitted to the budget of %s, "
            "it goes on from %.2g.",
            f"{self.state.step:,}", self.state.learning_rate, self._budget, self._rate(),
        )  # fmt: skip

    def run(self, after_evaluation: Callable[[], None] = lambda: None) -> State:
        """Trains to the end of the budget. A signal raises Stopped, after a checkpoint.

        `after_evaluation` follows each evaluation but the last, once it is logged and saved.
        """
        state, run = self.state, self._run
        log.info("Training on %s, for %s", self._devices, self._budget)
        with contextlib.ExitStack() as stack:
            if self._devices.is_chief:
                self._metrics = MetricsLog(
                    run.metrics, run.tensorboard, state.step, state.metrics_bytes
                )
                stack.callback(self._metrics.close)
            request = stack.enter_context(StopRequest())
            self._notify("on_train_begin")
            if state.step == 0:
                self._evaluate()
                after_evaluation()
            batches = stack.enter_context(prefetched(self.step.batch, state.step))
            progress = stack.enter_context(Progress("Training", self._done()))
            self._train(batches, request, progress, after_evaluation)
            self._notify("on_train_end")
        return state

    def _train(
        self,
        batches: Iterator[Any],
        request: StopRequest,
        progress: Progress,
        after_evaluation: Callable[[], None],
    ) -> None:
        state, config, window = self.state, self._config, Window(self.state)
        seconds = saved_at = state.seconds  # this worker's clock; the state has the chief's
        details, finished = "", False
        # The first step is mostly compilation, so it is charged what the second one takes.
        charges = itertools.chain([0, 2], itertools.repeat(1))
        while not finished:
            started, done_before = time.perf_counter(), self._done()
            state.learning_rate = self._rate()
            window.results.append(self.step(next(batches), state.learning_rate, state.step))
            state.step += 1
            logs = state.step % config.log_steps == 0
            if logs:
                window.results[-1].gradient_norm.numpy()  # the device's backlog is training time
            seconds += next(charges) * (time.perf_counter() - started)
            signal_number = self._agree(seconds, request)

            finished = self._done() >= 1 or state.stopped_early
            evaluates = finished or self._is_time_to_evaluate(done_before)
            if config.save_checkpoints_steps:
                saves = state.step % config.save_checkpoints_steps == 0
            else:
                saves = evaluates or state.seconds - saved_at >= _MOST_SECONDS_BETWEEN_SAVES
            if logs or evaluates or saves or signal_number:
                details = in_words(self._log_window(window, finished))
            if state.seconds:
                left = state.seconds * (1 / self._done() - 1)
                progress.update(self._done(), f"step {state.step:,} | {details}".strip("| "), left)
            if evaluates:
                self._evaluate()
                finished |= state.stopped_early
            if saves or finished or signal_number or state.best_step == state.step:
                self._save(last=finished or bool(signal_number))
                saved_at = state.seconds
            if signal_number and not finished:
                raise Stopped(
                    f"Stopped by {signal.Signals(signal_number).name}, and saved step "
                    f"{state.step:,}. Run the same command to carry on.",
                    signal_number,
                )
            if evaluates and not finished:
                after_evaluation()

    def _done(self) -> float:
        return self._budget.done(self.state.step, self.state.seconds)

    def _rate(self) -> float:
        return self._schedule.rate(self.state.step, self._done(), self.state.rate_reduction)

    def _agree(self, seconds: float, request: StopRequest) -> int:
        """Sets the run's clock, and returns the signal that any worker has had, or 0."""
        devices = self._devices
        if devices.workers > 1 and self.state.step % _STEPS_BETWEEN_AGREEMENTS:
            return 0
        own = request.signal_number
        self.state.seconds, interrupted, terminated, stops = devices.add_up(
            [
                seconds * devices.is_chief,
                own == signal.SIGINT,
                own == signal.SIGTERM,
                self._callback_stops,
            ]
        )
        self.state.stopped_early = bool(stops)
        return signal.SIGTERM if terminated else signal.SIGINT if interrupted else 0

    def _is_time_to_evaluate(self, done_before: float) -> bool:
        step = self.state.step
        if self._config.eval_steps:
            return step % self._config.eval_steps == 0
        since = step - self.state.evaluation.get("step", 0)
        next_tenth = int(self._done() * _EVALUATIONS) > int(done_before * _EVALUATIONS)
        return next_tenth and since >= _FEWEST_STEPS_BETWEEN_EVALUATIONS

    def _record(self, split: str, figures: dict[str, Any], event: str) -> dict[str, Any]:
        state = self.state
        record = {
            "split": split,
            "step": state.step,
            "tokens": state.tokens,
            "seconds": state.seconds,
        }
        record |= {"epoch": state.step / self._task.steps_in_epoch, **figures}
        self._notify(event, record)
        if self._metrics:
            self._metrics.write(record)
        return record

    def _log_window(self, window: Window, finished: bool) -> dict[str, Any]:
        state, skipped_before = self.state, self.state.skipped_steps
        record = self._record("train", window.close(), "on_log")
        if state.skipped_in_a_row >= (min(state.step, 3) if finished else _MOST_SKIPPED_IN_A_ROW):
            raise self._diverged(f"The last {state.skipped_in_a_row} gradients were not finite")
        if skipped := state.skipped_steps - skipped_before:
            log.warning(
                "Skipped %d steps before step %d: their gradients were not finite.",
                skipped,
                state.step,
            )
        return record

    def _diverged(self, what: str) -> TrainingError:
        steps = Checkpoints(self._run.checkpoints).steps()
        kept = f"The last good checkpoint, of step {steps[-1]:,}, is kept. " if steps else ""
        return TrainingError(
            f"{what}, so training stopped at step {self.state.step:,}. {kept}Run the command "
            "again with a lower --learning_rate, or with --precision=float32."
        )

    def _evaluate(self) -> None:
        state, task = self.state, self._task
        figures = task.evaluate()
        own_score = figures[task.score_name]
        score = self._devices.from_chief(math.nan if own_score is None else own_score)
        if state.step:  # the initial weights have no checkpoint, so they cannot be the best
            gain = math.inf if state.best_score is None else score - state.best_score
            if math.isfinite(score) and (
                gain == math.inf or (gain > 0 if task.higher_is_better else gain < 0)
            ):
                state.best_step, state.best_score = state.step, score
                state.evaluations_without_best = 0
            else:
                state.evaluations_without_best += 1
            state.rate_reduction *= self._schedule.reduction_after(state.evaluations_without_best)
        record = self._record("eval", figures, "on_evaluate")
        state.evaluation = {name: record[name] for name in ("step", *figures)}
        state.stopped_early |= bool(self._devices.from_chief(self._callback_stops))
        log.info("Step %s, held out: %s", f"{state.step:,}", in_words(figures))

    def _save(self, last: bool) -> None:
        state = self.state
        if state.skipped_in_a_row > 1 and not last:  # it could push the good checkpoints out
            return
        weights = self._task.weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._diverged("The weights are no longer finite")
        if self._metrics:
            self._metrics.sync()
            state.metrics_bytes = self._metrics.size
            Checkpoints(self._run.checkpoints).save(
                state,
                self._made_from,
                weights,
                self.step.updaters[0].get_state(),
                self._config.keep_checkpoint_max,
            )
        self._notify("on_checkpoint")
        self._devices.wait_for_all()

    def _notify(self, name: str, metrics: dict[str, Any] | None = None) -> None:
        """Callbacks run on the chief alone."""
        state = self.state
        event = Event(state.step, metrics or {}, self._task.model, state.evaluations_without_best)
        for callback in self._callbacks if self._devices.is_chief else ():
            if method := getattr(callback, name, None):
                method(event)
        self._callback_stops |= event.stop

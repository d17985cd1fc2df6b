"""The training loop, for pretraining and fine-tuning, on one device or many."""

import contextlib
import dataclasses
import logging
import math
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.errors import Stopped, TrainingError
from bertpre.progress import Progress
from bertpre.run import Run
from bertpre.run.checkpoints import Checkpoint, Manifest, State
from bertpre.run.forecast import EVALUATIONS, FEWEST_STEPS_BETWEEN_EVALUATIONS
from bertpre.run.metrics import (
    CHOOSING_LOSS,
    CHOOSING_SCORE,
    ON_TRAINING_DATA,
    MetricsLog,
    counted,
    format_metrics,
    scored_on,
)
from bertpre.run.timer import Timer
from bertpre.run.trackers import Trackers, tracker_names
from bertpre.train.clock import Clock
from bertpre.train.devices import Devices, is_disk_full
from bertpre.train.plugins import Event, Schedule, make_callbacks
from bertpre.train.speed import Speedometer
from bertpre.train.step import Objective, Totals, TrainStep

log = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 10
_MOST_SECONDS_BETWEEN_SAVES = 600
_STEPS_WORTH_AN_EVALUATION = 500  # which costs about as much as a dozen steps of pretraining
_BATCHES_AHEAD = 16  # enough to keep a GPU busy while the next block of rows is packed


class Trainer:
    def __init__(
        self,
        objective: Objective,
        resolved: Resolved[Any],
        devices: Devices,
        run: Run,
        manifest: Manifest,
        timer: Timer,
    ) -> None:
        self._objective, self._config, self._devices = objective, resolved.config.training, devices
        self._run, self._manifest, self._budget = run, manifest, resolved.budget
        self._timer, self._clock = timer, Clock(devices, timer, resolved.share_of_minutes)
        is_planned = timer.is_limited and "num_warmup_steps" not in resolved.config.given()
        self._schedule = Schedule(resolved.config.optimization, shortens_warmup=is_planned)
        self._callbacks = make_callbacks(self._config.callbacks)
        self.step = TrainStep(objective, devices, resolved)
        self._speedometer = Speedometer(resolved.step, devices, self.step.batch)
        self.state = State()
        self._metrics: MetricsLog | None = None  # on the chief, as the trackers are
        self._trackers: Trackers | None = None
        self._callback_stops = False
        # Nothing is chosen by the evaluations of plain pretraining, so a short run has fewer.
        is_steered = self._callbacks or resolved.config.optimization.schedule == "plateau"
        self._only_watches = isinstance(resolved.config, Config) and not is_steered
        self._thread = ThreadPoolExecutor(1)  # makes batches ahead of the step
        self._batches: dict[int, Future[Any]] = {}
        self._shapes_that_fit: set[tuple[int, ...]] = set()

    def resume(self, checkpoint: Checkpoint) -> None:
        self.state = dataclasses.replace(
            checkpoint.state, stopped_early=False, skipped_in_a_row=0, minutes_used_up=0.0
        )
        self._objective.network.set_weights(checkpoint.weights())
        self.step.shards.set_state(checkpoint.optimizer_state(self.step.shards.state_shapes()))
        self._clock.start(self.state.seconds)
        log.info(
            "Resuming from step %s, after %.1f minutes. The learning rate was %.2g; fitted to the "
            "budget, it goes on from %.2g.",
            f"{self.state.step:,}", self.state.waited / 60, self.state.learning_rate,
            self._learning_rate(),
        )  # fmt: skip

    def train(self, after_evaluation: Callable[[], None], label: str = "Training") -> None:
        """To the end of the budget. A signal raises Stopped, after a checkpoint.

        `after_evaluation` follows each evaluation but the last, once it is logged and saved.
        """
        state, run = self.state, self._run
        with self._thread, contextlib.ExitStack() as stack:
            if self._devices.is_chief:
                metrics = MetricsLog(run.metrics, state.metrics_bytes)
                self._metrics = stack.enter_context(contextlib.closing(metrics))
                names, settings = tracker_names(self._config.report_to), self._manifest.settings
                trackers = Trackers(names, run, settings, state.step, self._timer)
                self._trackers = stack.enter_context(trackers)
            clock = stack.enter_context(self._clock)
            self._notify("on_train_begin")
            if state.step == 0:
                self._evaluate()
                after_evaluation()
                self._timer.warn_if_short(self._timer.costs.finishing)
            self._timer.may_warn = False
            clock.start(state.seconds)
            with Progress(label, self._spent()) as progress:
                self._loop(clock, progress, after_evaluation)
            self._notify("on_train_end")

    def _loop(self, clock: Clock, progress: Progress, after_evaluation: Callable[[], None]) -> None:
        state, config = self.state, self._config
        saved_at = logged_at = state.seconds
        details, finished = "", False
        while not finished:
            spent_before, shapes = self._spent(), len(self._shapes_that_fit)
            self._take_step()
            # Closing the totals waits for the device, whose backlog is training time.
            totals = None if state.step % config.log_steps else self.step.totals.close()
            has_compiled, ahead = len(self._shapes_that_fit) > shapes, self._new_shapes_ahead()
            clock.tick(state.step, spent_before, self._callback_stops, has_compiled, ahead)
            state.seconds, state.stopped_early = clock.seconds, clock.stops_early

            finished = self._spent() >= 1 or state.stopped_early
            state.minutes_used_up = self._budget.minutes if clock.spent >= 1 else 0.0
            evaluates = finished or self._is_time_to_evaluate(spent_before)
            if config.save_checkpoints_steps:
                saves = state.step % config.save_checkpoints_steps == 0
            else:
                saves = evaluates or state.seconds - saved_at >= _MOST_SECONDS_BETWEEN_SAVES
            if totals or evaluates or saves or clock.signal_number:
                totals = totals or self.step.totals.close()
                details = format_metrics(self._log(totals, state.seconds - logged_at, finished))
                logged_at = state.seconds
            if state.seconds:
                left = state.seconds * (1 / self._spent() - 1) + self._timer.costs.finishing
                progress.update(self._spent(), f"step {state.step:,} | {details}".strip("| "), left)

            with clock.paused():
                if evaluates:
                    self._objective.is_finished = finished
                    self._evaluate()
                    finished |= state.stopped_early
                is_last = finished or bool(clock.signal_number)
                if saves or is_last or state.best_step == state.step:
                    self._save(is_last)
                    saved_at = state.seconds
                if is_last and not finished:
                    raise Stopped(
                        f"Stopped by {signal.Signals(clock.signal_number).name}, and saved step "
                        f"{state.step:,}. Run the same command to resume.",
                        clock.signal_number,
                    )
                if evaluates and not finished:
                    after_evaluation()

    def _take_step(self) -> None:
        state, step = self.state, self.step
        for ahead in range(state.step, state.step + _BATCHES_AHEAD + 1):
            if ahead not in self._batches:
                self._batches[ahead] = self._thread.submit(self._speedometer.batch, ahead)
        batch, state.learning_rate = self._batches.pop(state.step).result(), self._learning_rate()
        try:
            step(batch, state.learning_rate, state.step)
        except tf.errors.ResourceExhaustedError as error:
            # Workers cannot try again: a failure on one ends the all-reduces of all.
            is_final = step.micro_batch_size == 1 or self._devices.workers > 1
            if is_final or batch[0].shape in self._shapes_that_fit or is_disk_full(error):
                raise
            step.split_into(2 * step.micro_batches)
            log.warning(
                "The device ran out of memory, so training goes on with micro-batches of %d "
                "(--gradient_accumulation_steps=%d). The update is the same.",
                step.micro_batch_size, step.micro_batches,
            )  # fmt: skip
            self._batches.clear()
            return self._take_step()
        self._shapes_that_fit.add(batch[0].shape)
        state.step += 1
        self._objective.after_step(state)

    def _new_shapes_ahead(self) -> int:
        """That the steps up to the workers' next agreement will compile."""
        if not self._timer.is_limited:
            return 0
        steps = range(self.state.step, self.state.step + self._clock.steps_between_agreements)
        return len({self._batches[x].result()[0].shape for x in steps} - self._shapes_that_fit)

    def _spent(self) -> float:
        last_step = self._budget.last_step(self._objective.steps_in_epoch)
        return max(self.state.step / last_step, self._clock.spent)

    def _learning_rate(self) -> float:
        state = self.state
        return self._schedule.learning_rate(state.step, self._spent(), state.rate_reduction)

    def _is_time_to_evaluate(self, spent_before: float) -> bool:
        step = self.state.step
        if self._config.eval_steps:
            return step % self._config.eval_steps == 0
        last = self.state.evaluation.get("step", 0)
        wanted = min(last, _STEPS_WORTH_AN_EVALUATION) if self._only_watches else 0
        is_far = step - last >= max(wanted, FEWEST_STEPS_BETWEEN_EVALUATIONS)
        next_tenth = int(self._spent() * EVALUATIONS) > int(spent_before * EVALUATIONS)
        return next_tenth and is_far and self._clock.may_pause

    def _record(self, split: str, metrics: dict[str, Any], event: str) -> dict[str, Any]:
        state = self.state
        record = {"split": split, "step": state.step, "tokens": state.tokens}
        record |= {"seconds": state.seconds, "epoch": state.step / self._objective.steps_in_epoch}
        record |= metrics
        self._notify(event, record)
        if self._metrics and self._trackers:
            self._metrics.write(record)
            self._trackers.log(record)
        return record

    def _log(self, totals: Totals, seconds: float, finished: bool) -> dict[str, Any]:
        state = self.state
        state.tokens += totals.tokens
        state.skipped_steps += totals.skipped
        has_diverged = totals.most_skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW
        in_a_row = totals.most_skipped_in_a_row if has_diverged else totals.skipped_in_a_row
        state.skipped_in_a_row = in_a_row
        metrics = totals.means | {
            "learning_rate": state.learning_rate,
            "gradient_norm": totals.gradient_norm,
            **self._speedometer.metrics(totals.tokens, seconds),
            "skipped_steps": state.skipped_steps,
            "skipped_in_a_row": in_a_row,
        }
        record = self._record("train", metrics, "on_log")
        if has_diverged or (finished and in_a_row >= min(state.step, 3)):
            raise self._diverged(
                f"{in_a_row} gradients in a row were not finite"
                if in_a_row > 1
                else "The gradient was not finite"
            )
        if totals.skipped:
            log.warning(
                "Skipped %s before step %s, since the gradients were not finite.",
                counted(totals.skipped, "step"), f"{state.step:,}",
            )  # fmt: skip
        return record

    def _diverged(self, what: str) -> TrainingError:
        steps = self._run.checkpoints.steps()
        kept = f"The last good checkpoint, of step {steps[-1]:,}, is kept. " if steps else ""
        return TrainingError(
            f"{what}, so training stopped at step {self.state.step:,}. {kept}Run the command "
            "again with a lower --learning_rate, or with --precision=float32."
        )

    def _evaluate(self) -> None:
        state, objective = self.state, self._objective
        share = objective.next_evaluation_share
        with self._timer.measuring("evaluation"):
            metrics = objective.evaluate()
        self._timer.costs.evaluation /= share
        metrics |= {} if objective.has_heldout else {ON_TRAINING_DATA: True}
        own = metrics.get(CHOOSING_SCORE, metrics[objective.score_name]), metrics.get(CHOOSING_LOSS)
        score, loss = (self._devices.from_chief(math.nan if x is None else x) for x in own)
        if state.step:  # the initial weights have no checkpoint, so they cannot be the best
            sign, best = 1 if objective.higher_is_better else -1, state.best_score
            is_better = math.isfinite(score) and (best is None or sign * score > sign * best)
            if is_better or (score == best and loss < (state.best_loss or 0)):
                state.best_step, state.best_score = state.step, score
                state.best_loss = loss if math.isfinite(loss) else None
            # A loss can fall for ever at one score, so only a better score renews the patience.
            state.evaluations_without_best = 0 if is_better else state.evaluations_without_best + 1
            state.rate_reduction *= self._schedule.reduction_after(state.evaluations_without_best)
        record = self._record("eval", metrics, "on_evaluate")
        state.evaluation = {name: record[name] for name in ("step", *metrics)}
        state.stopped_early |= bool(self._devices.from_chief(self._callback_stops))
        log.info("Step %s, %s: %s", f"{state.step:,}", scored_on(metrics), format_metrics(metrics))

    def _save(self, is_last: bool) -> None:
        if is_last or self.state.skipped_in_a_row <= 1:  # or it could push the good ones out
            with self._timer.measuring("checkpoint"):
                self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        state, weights = self.state, self._objective.network.get_weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._diverged("The weights are no longer finite")
        optimizer_state = self.step.shards.get_state()
        if self._metrics:
            self._metrics.sync()
            state.elapsed = self._timer.elapsed
            state.metrics_bytes, keep = self._metrics.size, self._config.keep_checkpoint_max
            self._run.checkpoints.save(state, self._manifest, weights, optimizer_state, keep)
        self._notify("on_checkpoint")
        self._devices.wait_for_all()  # for the checkpoint

    def _notify(self, name: str, metrics: dict[str, Any] | None = None) -> None:
        """Callbacks run on the chief alone."""
        state, model, folder = self.state, self._objective.network, self._run.root.path
        event = Event(state.step, metrics or {}, model, folder, state.evaluations_without_best)
        for callback in self._callbacks if self._devices.is_chief else ():
            if method := getattr(callback, name, None):
                method(event)
        self._callback_stops |= event.stop

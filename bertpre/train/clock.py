"""The trainer's time and signals, on which all workers agree."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from bertpre.config.costs import MOST_PAUSED
from bertpre.run.timer import Timer
from bertpre.train.devices import Devices

_STEPS_BETWEEN_AGREEMENTS = 4


class Clock:
    """Keeps a stage's time and hears its signals, so that all workers stop at the same step.

    In its block, Ctrl-C and SIGTERM only ask.
    """

    def __init__(self, devices: Devices, timer: Timer, share_of_minutes: float) -> None:
        # What the workers have agreed on. The times are the chief's.
        self.seconds = 0.0  # of training, without pauses and compiling
        self.left = math.inf  # the seconds of training that --max_minutes still allows
        self.may_pause = True  # there is time for an evaluation that nobody asked for
        self.signal_number = 0
        self.stops_early = False

        self.steps_between_agreements = _STEPS_BETWEEN_AGREEMENTS if devices.workers > 1 else 1
        self._devices, self._timer, self._share = devices, timer, share_of_minutes
        self._own_seconds = self._mark = self._paused = self._step_seconds = 0.0
        self._own_signal = self._unpaid_steps = 0
        self._earlier_handlers: dict[int, Any] = {}

    def start(self, seconds: float) -> None:
        """Every worker calls it before the first step, with the training that is done already."""
        self._own_seconds = seconds
        self._agree(done=0.0, wants_to_stop=False, shapes_ahead=0)
        self._mark = self._timer.elapsed

    def tick(
        self, step: int, done: float, wants_to_stop: bool, has_compiled: bool, shapes_ahead: int
    ) -> None:
        """Every worker calls it after each step. One that compiled costs what the next one does.

        `done` is the fraction of the budget. The next steps will compile `shapes_ahead`.
        """
        before, self._mark, costs = self._mark, self._timer.elapsed, self._timer.costs
        self._unpaid_steps += 1
        if has_compiled:
            costs.compiling = max(costs.compiling, self._mark - before)
        else:
            self._own_seconds += self._unpaid_steps * (self._mark - before)
            self._unpaid_steps, self._step_seconds = 0, self._own_seconds / step
        if step % self.steps_between_agreements == 0:
            self._agree(done, wants_to_stop, shapes_ahead)

    def _agree(self, done: float, wants_to_stop: bool, shapes_ahead: int) -> None:
        timer, costs = self._timer, self._timer.costs
        # The steps up to the next agreement cannot be called back, so they must fit too.
        needed = self.steps_between_agreements * self._step_seconds + shapes_ahead * costs.compiling
        left = timer.training_left(self._own_seconds, self._share, needed)
        pause = costs.evaluation + costs.checkpoint
        allowed = MOST_PAUSED * self._share * timer.budget * done
        may_pause = not timer.is_limited or (self._paused + pause <= allowed and 2 * pause <= left)
        times = [self._own_seconds, left, may_pause] if self._devices.is_chief else [0.0] * 3
        heard = (self._own_signal == number for number in (signal.SIGINT, signal.SIGTERM))
        agreed = self._devices.add_up([*times, *heard, wants_to_stop])
        self.seconds, self.left, pauses, interrupted, terminated, stops = agreed
        self.signal_number = signal.SIGTERM if terminated else signal.SIGINT if interrupted else 0
        self.may_pause, self.stops_early = bool(pauses), bool(stops)

    @property
    def spent(self) -> float:
        """The fraction of the time for training. It is 0 without --max_minutes."""
        return self.seconds / (self.seconds + self.left) if self.left > 0 else 1.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = self._timer.elapsed
        yield
        seconds = self._timer.elapsed - started
        self._mark += seconds
        self._paused += seconds

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._hear)
        return self

    def _hear(self, number: int, frame: object) -> None:
        if self._own_signal == number == signal.SIGINT:  # a second Ctrl-C stops at once
            raise KeyboardInterrupt
        self._own_signal = number

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

"""Keeps a run's time and hears its signals, so that all workers stop at the same step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from bertpre.training.devices import Devices

_STEPS_BETWEEN_AGREEMENTS = 4


class Clock:
    """Wall time, without pauses and compilation. Within its block, Ctrl-C and SIGTERM only ask."""

    def __init__(self, devices: Devices, seconds: float) -> None:
        # What the workers have agreed on.
        self.seconds = seconds  # the chief's
        self.signal_number = 0
        self.stops_early = False

        self._devices, self._own_seconds, self._own_signal = devices, seconds, 0
        self._mark = time.perf_counter()
        self._unpaid_steps = 0
        self._earlier_handlers: dict[int, Any] = {}

    def tick(self, step: int, wants_to_stop: bool, has_compiled: bool) -> None:
        """Every worker calls it after each step. One that compiled costs what the next one does."""
        before, self._mark = self._mark, time.perf_counter()
        self._unpaid_steps += 1
        if not has_compiled:
            self._own_seconds += self._unpaid_steps * (self._mark - before)
            self._unpaid_steps = 0
        if self._devices.workers > 1 and step % _STEPS_BETWEEN_AGREEMENTS:
            return
        seconds = self._own_seconds if self._devices.is_chief else 0.0
        heard = (self._own_signal == number for number in (signal.SIGINT, signal.SIGTERM))
        agreed = self._devices.add_up([seconds, *heard, wants_to_stop])
        self.seconds, interrupted, terminated, stops = agreed
        self.signal_number = signal.SIGTERM if terminated else signal.SIGINT if interrupted else 0
        self.stops_early = bool(stops)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._mark += time.perf_counter() - started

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

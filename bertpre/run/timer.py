"""The time that the user has waited for a run, and what --max_minutes leaves of it."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

from bertpre.config.costs import LEAST_TRAINING, Costs

log = logging.getLogger(__name__)

# An overrun kills a cluster's job, and the machine may be busier at the end than it was.
_CAUTION, _MARGIN, _LARGEST_MARGIN = 1.25, 0.025, 60.0
_PROBING_SECONDS, _MOST_SLOWDOWN = 0.1, 4.0


def now() -> float:
    return time.monotonic()


def slowdown() -> float:
    """How much longer work takes, for want of a free core. It takes a moment to find out."""
    started, worked = time.perf_counter(), time.thread_time()
    while time.thread_time() - worked < _PROBING_SECONDS:
        pass
    return min(_MOST_SLOWDOWN, (time.perf_counter() - started) / _PROBING_SECONDS)


class Timer:
    def __init__(self, minutes: float, started: float | None = None, earlier: float = 0.0) -> None:
        """`started` is the `now()` of the command's start. `earlier` commands took so long."""
        self.budget, self.costs = 60 * minutes, Costs()
        self._started, self._earlier = now() if started is None else started, earlier
        self.may_warn = not earlier  # only at a run's start
        self.least_training = LEAST_TRAINING

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.budget)

    @property
    def since_start(self) -> float:
        """Of this command."""
        return now() - self._started

    @property
    def elapsed(self) -> float:
        return self._earlier + self.since_start

    @property
    def reserve(self) -> float:
        """The seconds that are kept for finishing."""
        return _CAUTION * self.costs.finishing + min(_MARGIN * self.budget, _LARGEST_MARGIN)

    @property
    def spare(self) -> float:
        """The seconds until finishing must begin. They may be negative."""
        return self.budget - self.elapsed - self.reserve

    def training_left(self, trained: float, share: float = 1.0, needed: float = 0.0) -> float:
        """For a stage that has `trained` for so long, and gets a `share` of the time for training.

        Another `needed` seconds are kept back.
        """
        in_all = max(self.spare - needed + trained, self.least_training * self.budget)
        return share * in_all - trained

    @contextlib.contextmanager
    def measuring(self, cost: str) -> Iterator[None]:
        """The block's time becomes that field of `costs`."""
        started = now()
        yield
        setattr(self.costs, cost, now() - started)

    def warn_if_short(self, to_come: float) -> None:
        """Says once that the work outside training, with `to_come` seconds of it, cannot fit."""
        fixed = self.elapsed + to_come
        if not self.may_warn or fixed <= (1 - LEAST_TRAINING) * self.budget:
            return
        self.may_warn = False
        log.warning(
            "--max_minutes=%g is too short: starting, preparing, compiling, evaluating and "
            "exporting take about %.1f minutes here. Training gets a tenth of the budget, and the "
            "run may end late. Give --max_minutes=%d or more; or use a smaller "
            "model, or less data.",
            self.budget / 60, fixed / 60, math.ceil(2 * fixed / 60),
        )  # fmt: skip

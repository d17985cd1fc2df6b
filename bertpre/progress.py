"""The progress display: a bar on a terminal, a plain line now and then anywhere else."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The warnings of the block, for a report that is read when they have scrolled away."""
    found: list[str] = []
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("bertpre")
    handler.emit = lambda record: found.append(record.getMessage())  # type: ignore[method-assign]
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)


class Progress:
    """Shown only where the `bertpre` logger shows INFO, as it does on the command line."""

    def __init__(self, label: str, done: float = 0.0) -> None:
        self._label = label
        self._first_done = done
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            total=1.0,
            initial=done,
            desc=label,
            bar_format="{desc} {percentage:3.0f}%|{bar:10}|{postfix}",
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
            dynamic_ncols=True,
            leave=False,
        )

    def update(self, done: float, details: str = "", seconds_left: float | None = None) -> None:
        """`done` runs from 0 to 1."""
        done, now = min(done, 1.0), time.monotonic()
        if seconds_left is None and done > self._first_done:
            seconds_left = (now - self._started) * (1 - done) / (done - self._first_done)
        left = "" if seconds_left is None else f"{tqdm.format_interval(max(0, seconds_left))} left"
        text = " | ".join(filter(None, [left, details]))
        if not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info("%s %3.0f%% | %s", self._label, 100 * done, text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

"""The progress display: a bar on a terminal or in a notebook, and elsewhere a line now and then."""

import contextlib
import html
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any, Self

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DISPLAYS = 0.5


def notebook_shell() -> Any:
    """IPython's shell in Jupyter, Colab and the like, and otherwise None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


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


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """For work whose notices the user has had already."""
    logger = logging.getLogger("bertpre")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class Progress:
    """Shown only where the `bertpre` logger shows INFO, as it does on the command line."""

    def __init__(self, label: str, done: float = 0.0) -> None:
        self._label = label
        self._first_done = done
        self._started = self._last_line = time.monotonic()
        self._is_in_notebook = bool(notebook_shell()) and log.isEnabledFor(logging.INFO)
        self._display: Any = None  # made at the first update, so that a short job shows none
        self._bar = tqdm(
            total=1.0,
            initial=done,
            desc=label,
            bar_format="{desc} {percentage:3.0f}%|{bar:10}|{postfix}",
            disable=self._is_in_notebook
            or not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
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
        if self._is_in_notebook:
            if now - self._last_line >= _SECONDS_BETWEEN_DISPLAYS:
                self._last_line = now
                self._show(done, f"{done:.0%} | {text}")
        elif not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info("%s %3.0f%% | %s", self._label, 100 * done, text)

    def _show(self, done: float, text: str) -> None:
        """Plain HTML, which needs no widget extension."""
        from IPython.display import DisplayHandle

        bar = f'{html.escape(self._label)} <progress value="{done:.3f}"></progress> '
        content = {"text/html": bar + html.escape(text), "text/plain": f"{self._label} {text}"}
        if self._display:
            self._display.update(content, raw=True)
        else:
            self._display = DisplayHandle()
            self._display.display(content, raw=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
        if self._display:
            self._display.update({"text/html": "", "text/plain": ""}, raw=True)

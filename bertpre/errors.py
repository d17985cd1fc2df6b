"""The exceptions that the library raises on purpose."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""


class TrainingError(Exception):
    """A run cannot go on, through no fault in its settings. Its checkpoints are whole."""


class Stopped(Exception):
    """A signal ended training early, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of a traceback."""
        return [str(self).replace("Run the same command", "Run the cell again")]


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known name nearest to a mistyped one."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if len(names) <= 16 else "See --helpfull."

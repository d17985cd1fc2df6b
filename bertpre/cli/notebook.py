"""Sets up a notebook's kernel, as `process` sets up the command line's process."""

import functools
import logging
import sys

from bertpre.cli import process
from bertpre.progress import notebook_shell


class _InTheCell(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:  # a notebook shows standard error in red
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


@functools.cache
def set_up() -> None:
    """Does nothing outside a notebook. A level or handler of the user's own stays."""
    if not (shell := notebook_shell()):
        return
    logger = logging.getLogger("bertpre")
    if not logger.handlers:
        logger.handlers, logger.propagate = [_InTheCell()], False
    logger.setLevel(logger.level or logging.INFO)
    process.keep_freed_memory()
    shell.events.register("post_run_cell", lambda _: process.return_freed_memory())
    if "tensorflow" not in sys.modules:
        process.keep_compiled_steps()
        process.import_tensorflow_quietly()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)

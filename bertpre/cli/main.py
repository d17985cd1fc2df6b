"""The entry point: picks the command, and turns errors into messages and exit codes."""

import contextlib
import gc
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from bertpre import __version__
from bertpre.cli import flags
from bertpre.cli.commands import COMMANDS
from bertpre.errors import Stopped, TrainingError, UserError, suggest

_HELP = {"--help", "-h", "-help", "--helpshort", "--helpfull"}
_TRAINING = {"pretrain", "train", "finetune"}


def _dispatch(argv: Sequence[str]) -> None:
    name, *rest = argv
    full = "--helpfull" in argv
    if name == "--version":
        print(f"bertpre {__version__}")
    elif name in {"help", *_HELP}:
        is_of_command = rest and rest[0] in COMMANDS
        print(flags.command_help(rest[0], full) if is_of_command else flags.general_help())
    elif name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    elif _HELP & set(rest):
        print(flags.command_help(name, full))
    else:
        arguments = flags.parse(name, rest)
        from bertpre.cli import actions, process  # slow, and --help needs neither

        process.show_notices()
        process.draw_to_files()
        getattr(actions, name)(arguments)


def main(argv: Sequence[str]) -> int:
    """Exits 2 for a mistake of the user's, 1 for a fault, and 128 plus a signal's number."""
    if not argv:
        print(flags.general_help(), file=sys.stderr)
        return 2
    code = _exit_code(argv)
    try:
        sys.stdout.flush()
    except OSError:  # or Python would try again as it exits, and change the code
        _process().discard(sys.stdout)
    return code


def _process() -> ModuleType:
    from bertpre.cli import process  # slow, and --help does not need it

    return process


def _exit_code(argv: Sequence[str]) -> int:
    try:
        _dispatch(argv)
        with contextlib.suppress(BrokenPipeError):  # the work is done, whoever reads of it
            sys.stdout.flush()
    except Stopped as stopped:
        _process().say(str(stopped))
        return 128 + stopped.signal_number
    except KeyboardInterrupt:
        _process().say("Interrupted. The same command resumes from what was saved.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # `inspect --dump | head` has done its job, but a run whose callback prints has not.
        return 1 if argv[0] in _TRAINING else 0
    except (UserError, TrainingError, OSError) as error:
        if "--verbose" in argv and not isinstance(error, UserError):
            raise
        fix = ". Fix that, and run the same command again." if isinstance(error, OSError) else ""
        _process().say(f"error: {error}{fix}")
        return 2 if isinstance(error, UserError | PermissionError) else 1
    return 0


def run() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    code = main(sys.argv[1:])
    gc.freeze()  # or Python spends two seconds on collecting TensorFlow's graphs as it exits
    sys.exit(code)

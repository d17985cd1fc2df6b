"""The entry point: picks the command, and turns errors into messages and exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Sequence

from bertpre import __version__
from bertpre.cli import flags
from bertpre.cli.commands import COMMANDS
from bertpre.errors import Stopped, TrainingError, UserError, suggest

_HELP = {"--help", "-h", "-help", "--helpshort", "--helpfull"}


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
    try:
        _dispatch(argv)
        sys.stdout.flush()
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return 128 + stopped.signal_number
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from what was saved.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `bertpre inspect --dump | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, TrainingError, OSError) as error:
        if "--verbose" in argv and not isinstance(error, UserError):
            raise
        fix = ". Fix that, and run the same command again." if isinstance(error, OSError) else ""
        print(f"error: {error}{fix}", file=sys.stderr)
        return 2 if isinstance(error, UserError | PermissionError) else 1
    return 0


def run() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    code = main(sys.argv[1:])
    gc.freeze()  # or Python spends two seconds on collecting TensorFlow's graphs as it exits
    sys.exit(code)

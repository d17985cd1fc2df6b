"""The entry point: parses a command's flags with absl, and turns errors into exit codes."""

import contextlib
import gc
import json
import re
import signal
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from absl import flags

from bertpre import __version__
from bertpre.cli.commands import COMMANDS, COMMON_FLAGS, Arguments
from bertpre.config.schema import Setting
from bertpre.config.urls import check_is_path, without_urls
from bertpre.errors import Stopped, TrainingError, UserError, suggest

_DEFINERS: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    dict: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}
_FEW_FLAGS = 12  # up to so many, `--help` shows them all
_PLACEHOLDERS = {
    bool: "",
    int: "=N",
    float: "=X",
    str: "=TEXT",
    dict: "=KEY=VALUE,...",
    tuple: "=NAME",
}
_HELP = {"--help", "-h", "-help", "--helpshort", "--helpfull"}
_TRAINING = {"pretrain", "train", "finetune"}


def parse(name: str, argv: Sequence[str]) -> Arguments:
    command, values = COMMANDS[name], flags.FlagValues()
    for typed, flag in command.flags.items():
        _DEFINERS[flag.kind](typed, None, flag.help, flag_values=values)
    try:
        texts = values([name, *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(_unknown(name, error.flagname)) from None
    except flags.Error as error:
        words = without_urls(str(error)).strip()
        raise UserError(f"{words}. See `bertpre {name} --helpfull`.") from None
    if texts and not command.takes_texts:
        raise UserError(
            f"{without_urls(texts[0])!r} belongs to no flag. Write --flag=value, and put a glob or "
            "a path with spaces in quotes."
        )
    given = {}
    for typed, flag in command.flags.items():
        if (value := values[typed].value) is not None:
            given[typed] = flag.checked(_table(typed, value) if flag.kind is dict else value)
    for written in given.keys() & {"output_dir", "output_file", "export_dir", "config"}:
        check_is_path(written, given[written])
    if missing := [flag for flag in command.required if not given.get(flag)]:
        raise UserError(f"--{missing[0]} is needed, as in: bertpre {name} {command.example}")
    return Arguments(command, given, texts)


def _unknown(name: str, flag: str) -> str:
    if takers := [other for other, command in COMMANDS.items() if flag in command.flags]:
        return f"`bertpre {name}` has no --{flag}. These have it: {', '.join(takers)}."
    return f"`bertpre {name}` has no --{flag}. {suggest(flag, COMMANDS[name].flags, '--')}"


def _table(name: str, text: str) -> dict[str, Any]:
    """`a=1,b=true` or `500:1e-4,1000:1e-5`."""
    table = {}
    for part in filter(None, text.split(",")):
        if not (match := re.fullmatch(r"\s*(\w+)\s*[=:]\s*(.+?)\s*", part)):
            raise UserError(f"--{name}: write {part!r} as name=value.")
        try:
            table[match[1]] = json.loads(re.sub(r"^(-?)\.", r"\g<1>0.", match[2].lower()))
        except ValueError:
            table[match[1]] = match[2]
    return table


def describe_flag(flag: Setting) -> str:
    sentences = [flag.help]
    if flag.choices:
        sentences.append(f"One of: {', '.join(flag.choices)}.")
    if flag.default not in (None, (), {}) and flag.kind is not bool:
        default = ",".join(flag.default) if isinstance(flag.default, tuple) else flag.default
        sentences.append(f"Default: {default}.")
    return " ".join(sentences)


def flag_name(flag: Setting) -> str:
    return f"--[no]{flag.name}" if flag.default is True else f"--{flag.name}"


def command_help(name: str, full: bool) -> str:
    command = COMMANDS[name]
    groups, last_line = command.groups, "--flagfile=FILE reads more flags, one a line."
    if not full and len(command.flags) > _FEW_FLAGS:
        groups = {"Common flags": [command.flags[x] for x in COMMON_FLAGS if x in command.flags]}
        last_line = f"`bertpre {name} --helpfull` lists all the flags."
    lines = [command.summary, "", f"  bertpre {name} {command.example}"]
    for heading, group in groups.items():
        lines += ["", f"{heading}:"]
        for flag in group:
            lines.append(f"  {flag_name(flag)}{_PLACEHOLDERS[flag.kind]}")
            lines += (f"      {line}" for line in textwrap.wrap(describe_flag(flag), 92))
    return "\n".join([*lines, "", last_line])


def general_help() -> str:
    rows = (f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return "\n".join(
        [
            "bertpre pretrains BERT on your own text.\n",
            f"  bertpre pretrain {COMMANDS['pretrain'].example}\n",
            "Commands:",
            *rows,
            "\n`bertpre COMMAND --help` lists a command's common flags, and --helpfull all.",
        ]
    )


def _dispatch(argv: Sequence[str]) -> None:
    name, *rest = argv
    full = "--helpfull" in argv
    if name == "--version":
        print(f"bertpre {__version__}")
    elif name in {"help", *_HELP}:
        is_of_command = rest and rest[0] in COMMANDS
        print(command_help(rest[0], full) if is_of_command else general_help())
    elif name not in COMMANDS:
        name = without_urls(name)
        raise UserError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    elif _HELP & set(rest):
        print(command_help(name, full))
    else:
        arguments = parse(name, rest)._replace(started=time.monotonic())
        from bertpre.cli import actions, process  # slow, and --help needs neither

        process.show_notices()
        process.draw_to_files()
        getattr(actions, name)(arguments)


def main(argv: Sequence[str]) -> int:
    """Exits 2 for a mistake of the user's, 1 for a fault, and 128 plus a signal's number."""
    if not argv:
        print(general_help(), file=sys.stderr)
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

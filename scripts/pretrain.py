"""What `make pretrain` runs: `bertpre pretrain` on INPUT, else on data_in/, else on the demo.

INPUT and OUTPUT come through the environment, so that no shell reads the paths.
"""

import os
import shlex
import sys
from pathlib import Path

from bertpre.cli.main import run
from bertpre.config import BUDGETS
from bertpre.config.urls import bare, hide_all_credentials, is_url
from bertpre.read.files import is_hidden
from scripts.demo_corpus import fetch_demo

DATA = Path("data_in")
_DEMO_MINUTES = 3


def own_files(folder: Path) -> list[Path]:
    ours = ("sample", "demo", "demo_eras")
    return sorted(x for x in folder.glob("*") if x.name not in ours and not is_hidden(x.name))


def arguments(text: str, output: str, extra: list[str], folder: Path = DATA) -> list[str]:
    given = {flag.lstrip("-").partition("=")[0] for flag in extra}
    if text:
        flags = [f"--input_file={text}"]
        shown = bare(hide_all_credentials(text))
        name = Path(shown).name.partition(".")[0].strip("*?") or "run"
    elif given & {"input_file", "config"}:
        flags, name = [], "run"
    elif files := own_files(folder):
        flags, name = [f"--input_file={path}" for path in files], folder.name
    else:
        flags, name = [f"--input_file={fetch_demo(folder / 'demo')}"], "demo"
        if given.isdisjoint(BUDGETS):
            flags.append(f"--max_minutes={_DEMO_MINUTES}")
    folder_name = output or str(Path("save_model", name))
    return ["pretrain", *flags, f"--output_dir={folder_name}", *extra]


def without_credentials(argument: str) -> str:
    flag, sign, value = ("", "", argument) if is_url(argument) else argument.partition("=")
    return flag + sign + hide_all_credentials(value)


if __name__ == "__main__":
    sys.argv[1:] = arguments(
        os.environ.get("INPUT", ""), os.environ.get("OUTPUT", ""), sys.argv[1:]
    )
    print(shlex.join(["bertpre", *map(without_credentials, sys.argv[1:])]), file=sys.stderr)
    run()

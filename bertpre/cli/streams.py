"""The files of `predict` and `embed`, for which `-` is standard input or standard output."""

import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from bertpre import storage
from bertpre.corpus.delimited import TEXT_NAMES
from bertpre.errors import UserError

STANDARD = "-"


@contextlib.contextmanager
def input_file(name: str, text_columns: Sequence[str] = ()) -> Iterator[str]:
    """Standard input goes to a temporary file, since detecting its format takes several reads."""
    if name != STANDARD:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "stdin")).open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        path = path.rename(path.with_suffix(_suffix(path, text_columns)))
        try:
            yield str(path)
        except UserError as error:
            raise UserError(str(error).replace(str(path), "standard input")) from None


def _suffix(path: Path, text_columns: Sequence[str]) -> str:
    """A header that names a text column marks a table, however few its rows or columns."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(10_000).casefold()
    known = TEXT_NAMES | {name.casefold() for name in text_columns if not name.isdecimal()}
    is_table = known & {name.strip('"\n') for name in re.split(r"[,;\t]", header)}
    return "" if not is_table else ".tsv" if "\t" in header else ".csv"


def output_path(name: str, overwrite: bool) -> Path | None:
    """None for standard output."""
    if name == STANDARD:
        return None
    path = Path(name).expanduser()
    if path.is_dir() or (path.exists() and not overwrite):
        raise UserError(f"--output_file={path} exists. Choose another name, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def output_file(path: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file appears whole or not at all."""
    return storage.new_file(path) if path else contextlib.nullcontext(sys.stdout.buffer)

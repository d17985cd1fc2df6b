"""Reads the first sheet of an Excel workbook as a table."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from bertpre.corpus import delimited
from bertpre.corpus.source import Source
from bertpre.errors import UserError

_ROWS_TO_GUESS_FROM = 2000


def read_workbook(source: Source) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with the number that Excel shows. The header is found as in a CSV file."""
    rows = enumerate(_cells(source), 1)
    head = list(itertools.islice(rows, _ROWS_TO_GUESS_FROM))
    width = max((len(cells) for _, cells in head), default=0)
    dialect = delimited.find_header([(n, cells + [""] * (width - len(cells))) for n, cells in head])
    if dialect is None:
        lines = ["".join(cells[:1]) for _, cells in head]
        dialect = delimited.named_column(lines) or delimited.one_column(source, lines)
    delimited.note_doubtful_header(source, dialect)
    for number, cells in itertools.chain(head, rows):
        if number < dialect.lines_above and cells:
            source.drop("lines above the header", number)
        elif number > dialect.lines_above and (cells or source.keeps_empty_rows):
            unnamed = map(str, range(len(dialect.columns) + 1, len(cells) + 1))
            names = [*dialect.columns, *unnamed]
            yield number, dict(itertools.zip_longest(names, cells, fillvalue=""))


def _cells(source: Source) -> Iterator[list[str]]:
    """The rows of the first visible sheet that holds anything. A formula gives its saved value."""
    import openpyxl  # slow to import

    try:
        with source.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # of styles, which are not used here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in visible if any(_rows(sheet))]
            if len(filled) > 1:
                source.doubt(
                    1,
                    f"only the sheet {filled[0].title!r} is read, of {len(filled)} that hold "
                    "data. To read another, move it to the front or save it as its own file.",
                )
            for sheet in filled[:1]:
                yield from _rows(sheet)
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise UserError(
            f"{source.path} is not a whole Excel workbook ({error}). Save it again as .xlsx or CSV."
        ) from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    """Without the empty cells at a row's end."""
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    for values in sheet.iter_rows(values_only=True):
        # Excel spells the carriage return of a pasted line break as _x000D_.
        cells = ["" if x is None else str(x).replace("_x000D_", "") for x in values]
        while cells and not cells[-1].strip():
            cells.pop()
        yield cells

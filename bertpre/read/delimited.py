"""Rows of cells under a header: CSV, TSV and Excel, as spreadsheets and scripts write them."""

import collections
import csv
import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from bertpre.errors import UserError
from bertpre.read.columns import NAMES, NumberedRows, PlacedCell
from bertpre.read.sources import MAX_RECORD_CHARACTERS, Damage, Source

_ONE_WORD = re.compile(r"[A-Za-z_]\w{0,29}")
_DELIMITERS = "\t,;|"
_HEADER_NAMES = {*NAMES["text"], *NAMES["other"]}
_ROWS_TO_GUESS_FROM = 2000
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_FENCE = re.compile(r"```\w*\s*")  # around a table that was pasted from Markdown

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    columns: tuple[str, ...]
    has_header: bool
    lines_above: int  # a title, and the header itself
    regularity: float  # the fraction of the first rows that have every column
    is_doubtful: bool = False  # the first row could be a header, and could be data


def sniff(lines: list[str], delimiters: str = _DELIMITERS) -> Dialect | None:
    """The delimiter that cuts the first lines into the most regular table of 2 or more columns."""
    found = [_dialect(lines, delimiter) for delimiter in delimiters]
    return max(
        filter(None, found),
        key=lambda d: (d.regularity + 0.3 * d.has_header, d.delimiter == "\t", len(d.columns)),
        default=None,
    )


def _dialect(head: list[str], delimiter: str) -> Dialect | None:
    candidates = [csv.QUOTE_MINIMAL, csv.QUOTE_NONE] if delimiter == "\t" else [csv.QUOTE_MINIMAL]
    found = []
    for quoting in candidates:
        reader = csv.reader(head, delimiter=delimiter, quoting=quoting, skipinitialspace=True)  # type: ignore[arg-type]
        found.append(_find_header([(reader.line_num, row) for row in reader], delimiter))
    return max(filter(None, found), key=lambda d: d.regularity, default=None)


def _find_header(numbered: list[tuple[int, list[str]]], delimiter: str = "") -> Dialect | None:
    """From the first rows of a table of 2 or more columns, each with its last line's number."""
    rows = [
        (line, row) for line, row in numbered if _filled(row) and not _FENCE.fullmatch("".join(row))
    ]
    widths = collections.Counter(len(row) for _, row in rows if len(row) > 1)
    if not widths:
        return None
    width = widths.most_common(1)[0][0]
    start = _first_row(rows, width)
    if start > 20 or start > 2 * len(rows[start:]) + 4:
        return None
    (line, first), below = rows[start], [row for _, row in rows[start + 1 :]]
    regularity = sum(len(row) == width for _, row in rows[start:]) / len(rows[start:])
    if not _is_header(first) or _recurs(first, below):
        regularity *= 1 - start / len(rows)
        return Dialect(delimiter, _names([""] * width), False, 0, regularity)
    is_named = any(cell.strip().lower() in _HEADER_NAMES for cell in first)
    may_be_a_row = not is_named and sum(map(_is_header, below)) >= 0.5 * len(below)
    return Dialect(delimiter, _names(first), True, line, regularity, may_be_a_row)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _first_row(rows: list[tuple[int, list[str]]], width: int) -> int:
    """Skips a title, which a spreadsheet pads with empty cells to the table's width."""
    for index, (_, row) in enumerate(rows[:12]):
        if not (_has_text_name(row) and _is_header(row) and len(row) > 1):
            continue
        follows_a_row = any(_filled(above) >= len(row) for _, above in rows[:index])
        below = [cells for _, cells in rows[index + 1 :]]
        if not follows_a_row or all(_are_names(row)) or _names_the_longest(row, below):
            return index
    full = [index for index, (_, row) in enumerate(rows) if len(row) == width]
    most = max(_filled(rows[index][1]) for index in full[:12])
    return next(index for index in full if _filled(rows[index][1]) >= max(min(2, most), most - 1))


def _names_the_longest(row: list[str], below: list[list[str]]) -> bool:
    """Whether a name such as `review` heads the longest column, and so is not a label."""
    sizes = [sum(len(cells[i]) for cells in below if i < len(cells)) for i in range(len(row))]
    return any(sizes) and _has_text_name([row[sizes.index(max(sizes))]])


def _has_text_name(row: list[str]) -> bool:
    """Or a pair's two, as in `sentence1` and `sentence2`."""
    cells = {cell.strip().lower() for cell in row}
    return any(x in cells or {f"{x}1", f"{x}2"} <= cells for x in NAMES["text"])


def _are_names(row: list[str]) -> list[bool]:
    """Names are short, and are neither numbers nor sentences."""
    cells = [cell.strip() for cell in row if cell.strip()]
    return [
        len(cell) <= 40 and cell.count(" ") <= 3 and not _NUMBER.fullmatch(cell)
        and not cell.endswith(tuple(".!?。！？"))
        for cell in cells
    ]  # fmt: skip


def _is_header(row: list[str]) -> bool:
    names = _are_names(row)
    return all(names) or (_has_text_name(row) and sum(names) > 0.6 * len(names))


def _recurs(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a cell of the first row repeats below it, as labels do and column names do not."""
    others = [row for row in rest if row != first]
    return not _has_text_name(first) and any(
        cell.strip() and sum(row[index : index + 1] == [cell] for row in others) >= 2
        for index, cell in enumerate(first)
    )


def _names(header: list[str]) -> tuple[str, ...]:
    """A column whose name is empty or repeated is named by its number."""
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        names.append(cell.strip() if cell.strip() and cell.strip() not in names else str(number))
    return tuple(names)


def _named_column(lines: list[str], delimiter: str = "") -> Dialect | None:
    """A one-column table, if one of the first lines is just a name such as `text`."""
    for number, line in enumerate(lines[:6], 1):
        if (name := line.strip().strip('"')).lower() in NAMES["text"]:
            return Dialect(delimiter, (name,), True, number, 1.0)
    return None


def _one_column(source: Source, lines: list[str], delimiter: str = "") -> Dialect:
    """A single word on the first line is a header, unless the rows are such words too."""
    first, *below = [line.strip() for line in lines] or [""]
    if not _ONE_WORD.fullmatch(first):
        return Dialect(delimiter, ("1",), False, 0, 1.0)
    is_named = first.lower() in {*_HEADER_NAMES, (source.config.text_column or "").lower()}
    alike = sum(bool(_ONE_WORD.fullmatch(line)) for line in below)
    if not is_named and alike >= 0.5 * _filled(below):
        return Dialect(delimiter, ("1",), False, 0, 1.0, is_doubtful=True)
    return Dialect(delimiter, (first,), True, 1, 1.0)


def _note_doubtful_header(source: Source, dialect: Dialect) -> None:
    if not dialect.is_doubtful or source.config.text_column:
        return
    if dialect.has_header:
        message = "it is taken as the header, but looks like the rows below it. If it is one of "
        source.doubt(dialect.lines_above, f"{message}them, put a header above it.")
    else:
        message = "it is taken as a row, since it looks like the others. If it is the header, "
        source.doubt(1, f"{message}name it with --text_column.")


def _is_quoted(source: Source, dialect: Dialect) -> bool:
    """In many TSV files a `"` is text. Cells that span tabs or lines show that it quotes."""
    if dialect.delimiter != "\t":
        return True
    stray = spanning = 0
    for line in itertools.islice((line for line in source.raw_lines() if '"' in line), 500):
        cells = line.rstrip("\n").split("\t")
        if len(cells) != len(dialect.columns):
            spanning += any(cell.startswith('"') or cell.endswith('"') for cell in cells)
        elif any('"' in cell and not _WELL_QUOTED.fullmatch(cell) for cell in cells):
            stray += 1
    return spanning >= 0.5 * stray


def _is_by_chance(dialect: Dialect) -> bool:
    """Whether the delimiters are only punctuation in the text of a single column."""
    if dialect.has_header:  # a header on the first line is trusted, even above short rows
        return dialect.lines_above > 1 and dialect.regularity <= 0.5
    return dialect.regularity < 0.8


def find_dialect(source: Source, usual_delimiter: str) -> Dialect:
    """Of a file that is known to be a table, perhaps of one column."""
    given = source.config.delimiter_character
    dialect = sniff(source.head, given or _DELIMITERS)
    if dialect is None or not (dialect.has_header and dialect.regularity > 0.5):
        dialect = _named_column(source.head, given or usual_delimiter) or dialect
    if dialect is None or _is_by_chance(dialect):
        return _one_column(source, source.head, given or usual_delimiter)
    return dialect


def word_delimiter(source: Source, lines: list[str]) -> str:
    """Of a file whose cells are single words. A space stands for any run of spaces and tabs."""
    dialect = sniff(lines)
    found = dialect.delimiter if dialect and dialect.regularity > 0.8 else " "
    return source.config.delimiter_character or found


def word_cells(line: str, delimiter: str) -> list[str]:
    """Without the empty cells at the end. A space may be a word, so none are stripped."""
    line = line.rstrip("\n")
    if delimiter == " ":
        cells = re.split(r"[ \t]+", line.strip(" \t"))
        if len(cells) == 1 and line.startswith("  "):
            cells.insert(0, " ")
    elif delimiter != "\t" and '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter))
    else:
        cells = line.split(delimiter)
        # A spreadsheet quotes a quote, or every cell.
        if cells[0] == '""""' or (cells[1:] and all(re.fullmatch(r'".*"', x) for x in cells)):
            cells = [re.sub(r'^"(.*)"$', r"\1", cell).replace('""', '"') for cell in cells]
    return _without_empty_end(cells)


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def read_delimited(source: Source, usual_delimiter: str) -> NumberedRows:
    dialect = find_dialect(source, usual_delimiter)
    _note_doubtful_header(source, dialect)
    source.guesses["delimiter"] = repr(dialect.delimiter)
    above = source.head[dialect.lines_above - 1 : dialect.lines_above] if dialect.has_header else []
    spelled = next(csv.reader(above, delimiter=dialect.delimiter or ","), [])
    source.header = dict(zip(dialect.columns, spelled, strict=False))
    for number, line in enumerate(source.head[: max(0, dialect.lines_above - 1)], 1):
        if line.strip(_DELIMITERS + " \n"):
            source.drop("lines above the header", number)
    numbered = source.lines(whole=True, newline="")  # a line end inside quotes is text
    lines = ((n, line) for n, line in numbered if n > dialect.lines_above)
    is_fenced = any(map(_FENCE.fullmatch, source.head[: max(1, dialect.lines_above)]))
    is_outside = is_fenced and not dialect.lines_above  # the opening fence is still to come
    for number, cells in _records(source, lines, dialect):
        for index, cell in enumerate(cells):
            if cell.startswith("[") and "..." in cell:
                cells[index] = placed = PlacedCell(cell)
                placed.where = f"{source.name}, line {number}"
        if dialect.has_header and _names(cells) == dialect.columns:
            source.drop("repeated headers", number)
        elif is_fenced and _FENCE.fullmatch("".join(cells)):
            source.drop("Markdown fences", number)
            is_outside = not is_outside
        elif is_outside:
            if _filled(cells):
                source.drop("lines outside the Markdown fences", number)
        elif _filled(cells) or source.keeps_empty_rows:
            yield number, dict(itertools.zip_longest(dialect.columns, cells, fillvalue=""))


def _are_rows(lines: list[tuple[int, str]], dialect: Dialect) -> bool:
    """Whether lines between two stray quotes are rows of their own, and not one cell's text."""
    width, split = len(dialect.columns), [line.split(dialect.delimiter) for _, line in lines]
    rows = sum(len(cells) == width and any(" " not in x for x in cells) for cells in split)
    return width > 1 and rows >= max(3, 0.8 * len(lines))


def _could_be_rows(source: Source, lines: list[tuple[int, str]], dialect: Dialect) -> bool:
    """Whether a record of several lines would also be whole rows, if its quotes were text."""
    width = len(dialect.columns)
    if len(lines) < 2 or (width == 1 and not source.keeps_empty_rows):
        return False
    return all(line.strip() and line.count(dialect.delimiter) == width - 1 for _, line in lines)


def _blank_lines_are_rows(source: Source, dialect: Dialect) -> bool:
    """In one column they are empty cells, unless the whole file is double-spaced."""
    every_other = source.head[1::2]
    is_double_spaced = len(every_other) > 1 and not _filled(every_other)
    return source.keeps_empty_rows and len(dialect.columns) == 1 and not is_double_spaced


def _records(
    source: Source, lines: Iterator[tuple[int, str]], dialect: Dialect
) -> Iterator[tuple[int, list[str]]]:
    """A quote that never closes costs one line: the lines that it swallowed are read again."""
    width, quoted = len(dialect.columns), _is_quoted(source, dialect)
    keeps_blank_lines = _blank_lines_are_rows(source, dialect)
    again: collections.deque[tuple[int, str]] = collections.deque()
    taken: list[tuple[int, str]] = []

    def take() -> str | None:
        entry = again.popleft() if again else next(lines, None)
        if entry:
            taken.append(entry)
        return entry[1] if entry else None

    def fits(cells: list[str]) -> bool:
        return not _filled(cells[width:])

    while (line := take()) is not None:
        cells = plain = line.rstrip("\r\n").split(dialect.delimiter)
        if quoted and '"' in line:
            rest = itertools.chain([line], iter(take, None))
            # Spaces that open a cell are text, unless the file has them before its quotes.
            spaced = bool(re.search(f'(^|{re.escape(dialect.delimiter)}) +"(?!")', line))
            reader = csv.reader(
                rest, delimiter=dialect.delimiter, strict=True, skipinitialspace=spaced
            )
            try:
                cells = next(reader)
            except csv.Error:
                cells = []
            if not cells or not fits(cells) or _are_rows(taken[1:], dialect):
                again.extendleft(reversed(taken[1:]))
                cells = plain
            elif _could_be_rows(source, taken, dialect):
                source.doubt(
                    taken[0][0],
                    "a quote opens a cell that takes in the next lines, which look like rows. "
                    'If they are rows, put that cell in quotes and write its own quote as "".',
                )
        number = taken[0][0]
        taken.clear()
        if not line.strip(" \r\n") and not keeps_blank_lines:
            continue
        if width == 1 and not fits(cells):
            yield number, [line.rstrip("\r\n")]
        elif fits(cells):
            yield number, cells[:width]
        else:
            fix = f"They have more than {width} cells: quote them, or set --delimiter."
            source.fault(Damage.BROKEN_LINES, number, fix)


def read_workbook(source: Source) -> NumberedRows:
    """Each row, with the number that Excel shows. The header is found as in a CSV file."""
    rows = enumerate(_sheet_cells(source), 1)
    head = list(itertools.islice(rows, _ROWS_TO_GUESS_FROM))
    width = max((len(cells) for _, cells in head), default=0)
    dialect = _find_header([(n, cells + [""] * (width - len(cells))) for n, cells in head])
    if dialect is None:
        lines = ["".join(cells[:1]) for _, cells in head]
        dialect = _named_column(lines) or _one_column(source, lines)
    _note_doubtful_header(source, dialect)
    for number, cells in itertools.chain(head, rows):
        if number < dialect.lines_above and cells:
            source.drop("lines above the header", number)
        elif number > dialect.lines_above and (cells or source.keeps_empty_rows):
            unnamed = map(str, range(len(dialect.columns) + 1, len(cells) + 1))
            names = [*dialect.columns, *unnamed]
            yield number, dict(itertools.zip_longest(names, cells, fillvalue=""))


def _sheet_cells(source: Source) -> Iterator[list[str]]:
    """The rows of the first visible sheet that holds anything. A formula gives its saved value."""
    import openpyxl  # slow to import

    try:
        with source.path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # of styles, which are not used here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in visible if any(_sheet_rows(sheet))]
            if len(filled) > 1:
                source.doubt(
                    1,
                    f"only the sheet {filled[0].title!r} is read, of {len(filled)} that hold "
                    "data. To read another, move it to the front or save it as its own file.",
                )
            for sheet in filled[:1]:
                yield from _sheet_rows(sheet)
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise UserError(
            f"{source.name} is not a whole Excel workbook ({error}). Save it again as .xlsx or CSV."
        ) from None


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    for values in sheet.iter_rows(values_only=True):
        # Excel spells the carriage return of a pasted line break as _x000D_.
        cells = ["" if x is None else str(x).replace("_x000D_", "") for x in values]
        yield _without_empty_end(cells)

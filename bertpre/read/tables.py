"""The one way in: any file, or data in memory, as a table of numbered rows."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertpre.config import ReadingConfig
from bertpre.config.urls import hide_credentials, is_url
from bertpre.errors import UserError
from bertpre.read.columns import (
    MISSING,
    NAMES,
    NumberedRows,
    Row,
    by_rows,
    cell,
    column_names,
    find_column,
    find_name,
    text_of,
)
from bertpre.read.delimited import find_dialect, read_delimited, read_workbook, sniff
from bertpre.read.files import is_hidden, saved_dataset, shards_of
from bertpre.read.records import (
    is_fasta,
    read_columnar,
    read_fasta,
    read_fasttext,
    read_json_array,
    read_json_lines,
    rows_of,
)
from bertpre.read.remote import local_path
from bertpre.read.sources import Source

log = logging.getLogger(__name__)

_ROWS_TO_GUESS_FROM, _ROWS_NAMED = 500, 5
_ROWS_IN_A_PART, _CHARACTERS_IN_A_PART, _FEWEST_IN_A_PART = 4096, 1 << 22, 100

_PADDED = ("csv", "tsv", "xlsx", "fasttext")  # formats whose files often end in empty rows

_READERS: dict[str, Callable[[Source], NumberedRows]] = {
    "csv": lambda source: read_delimited(source, ","),
    "tsv": lambda source: read_delimited(source, "\t"),
    "jsonl": read_json_lines,
    "json": read_json_array,
    "parquet": read_columnar,
    "arrow": read_columnar,
    "xlsx": read_workbook,
    "fasttext": read_fasttext,
    "fasta": read_fasta,
}
_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet"}
_JSON_SUFFIXES = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
DOC_OPENS = re.compile(r"<doc\s[^>]*\b(id|title)=.*>\s*$")
_JSON_OPENS = re.compile(
    r'\s*(\[\s*\{\s*"|\{\s*"(\\.|[^"\\])*"\s*:|\[\s*"(\\.|[^"\\])*"\s*(,|\]\s*$))'
)
_MARKUP_SUFFIXES = {".html", ".htm", ".xhtml", ".xml"}
_MARKUP_OPENS = re.compile(
    r"(?>\s*<!--.*?-->)*+\s*"  # a saved page often begins with a comment
    r"<(!doctype\s|\?xml|mediawiki|(html|head|body|meta|script|div)[\s>])",
    re.IGNORECASE | re.DOTALL,
)
_FASTTEXT_LINE = re.compile(r"^__label__[^\s,;|]+ |[^\s,;|] __label__\S+\s*$")
_FASTQ_OPENS = re.compile(r"@.*\n[A-Za-z.]+\n\+.*\n[!-~]+(\n@|\s*$)")
_PLACES_NAMED = 3


class Table:
    """It is opened and its format is guessed once. Its rows are read when they are asked for.

    Plain text and any folder open too, so that each task can look at them, but may have no rows.
    """

    def __init__(
        self, name: str, config: ReadingConfig, rows: Iterable[tuple[int, Row]], flag: str = ""
    ) -> None:
        self.name, self.config, self.flag, self._rest = name, config, flag, iter(rows)
        self.path: Path | None = None
        self.source: Source | None = None
        self.format, self.unit = "", "row"
        self._error: UserError | None = None

    @classmethod
    def open(
        cls, name: str | Path, config: ReadingConfig, flag: str, keeps_empty_rows: bool = False
    ) -> "Table":
        """`name` is a path or a URL: a file, a folder, or a glob of one table's shards."""
        path = local_path(name)
        shown = hide_credentials(str(name)) if is_url(name) else str(path)
        if len(shards := shards_of(path, flag)) == 1:
            return cls.open(next(iter(shards.values())), config, flag, keeps_empty_rows)
        if path.is_file():
            return cls.of_source(Source(path, config, keeps_empty_rows, shown), flag)
        if not (shards or path.is_dir()):
            raise UserError(f"--{flag}: {name} is not a file. Name a table, such as a CSV file.")
        if saved := saved_dataset(path):
            rows = (row for x in saved for _, row in read_columnar(Source(x, config)))
            folder = cls(shown, config, enumerate(rows, 1), flag)
            folder.format = "arrow"
        elif shards:
            parts = (cls.open(x, config, flag, keeps_empty_rows) for x in shards.values())
            first = next(parts)
            folder = cls(shown, config, _joined(shards, itertools.chain([first], parts)), flag)
            folder.format, folder.unit = first.format, first.unit
        else:
            folder = cls(shown, config, _class_folders(path, config, flag), flag)
            folder.unit = "file"
        folder.path = path
        return folder

    @classmethod
    def of_source(cls, source: Source, flag: str, header_names: Sequence[str] = ()) -> "Table":
        """Where the source `keeps_empty_rows`, plain text is a table whose one column is `text`.

        A first line with one of `header_names` marks a table, however few its rows or columns.
        """
        kind = source.guesses.get("input_format") or _detect_format(source)
        if kind == "text" and header_names and source.config.input_format == "auto":
            dialect = find_dialect(source, ",")
            if dialect.lines_above == 1 and find_name(dialect.columns, header_names):
                kind = "tsv" if dialect.delimiter == "\t" else "csv"
        source.guesses["input_format"] = kind
        table = cls(source.name, source.config, _numbered_rows(source, kind), flag)
        table.path, table.source, table.format, table.unit = source.path, source, kind, source.unit
        return table

    @classmethod
    def of_items(cls, items: Iterable[Any], name: str, text_column: str | None = None) -> "Table":
        """Of texts or dicts, which were given as the argument `name`."""
        config = ReadingConfig(text_column=text_column)
        return cls(f"`{name}`", config, enumerate(rows_of(items, name), 1))

    def with_rows(self, rows: list[Row]) -> "Table":
        """For a file that is read whole, and regrouped."""
        return Table(self.name, ReadingConfig(), enumerate(rows, 1), self.flag)

    def without(self, indexes: Iterable[int]) -> "Table":
        """The other rows, which keep their numbers."""
        gone = set(indexes)
        return self._part([x for index, x in enumerate(self._whole) if index not in gone])

    def _part(self, numbered: list[tuple[int, Row]]) -> "Table":
        part = Table(self.name, self.config, numbered, self.flag)
        part.unit = self.unit
        return part

    @functools.cached_property
    def _first(self) -> list[tuple[int, Row]]:
        try:
            return _take(self._rest, _ROWS_TO_GUESS_FROM)
        except UserError as error:
            self._error = error
            return []

    @property
    def peek(self) -> list[Row]:
        """The first rows, for guessing a task. A file that is broken, or no table, has none."""
        return [row for _, row in self._first]

    def stream(self) -> NumberedRows:
        """Every row, once, in bounded memory."""
        first = self._first
        if self._error:
            raise self._error
        return itertools.chain(first, self._rest)

    @property
    def head(self) -> list[Row]:
        """The first rows, for choosing columns."""
        if next(self.stream(), None) is None:
            raise UserError(f"{f'--{self.flag}: ' if self.flag else ''}{self.name} has no rows.")
        return self.peek

    @functools.cached_property
    def names(self) -> list[str]:
        return column_names(self.head)

    @functools.cached_property
    def _whole(self) -> list[tuple[int, Row]]:
        numbered = list(self.stream())
        self._report_faults()
        return numbered

    @functools.cached_property
    def rows(self) -> list[Row]:
        """All of them. A file with damaged lines is refused."""
        return [row for _, row in self._whole] or self.head

    def survey(self) -> tuple[int, list[str], "Table"]:
        """Refuses damage before any work: the rows, every column, and the table from its start."""
        if not self.source:
            names = list({name: None for row in self.rows for name in row})
            return len(self.rows), names, self.with_rows(self.rows)
        count, columns = 0, dict[str, Any]()
        for _, row in self.stream():
            count += 1
            columns |= row
        self._report_faults()
        count = count or len(self.head)  # which refuses an empty table
        return count, list(columns), Table.of_source(self.source.rewind(), self.flag)

    def parts(self) -> Iterator["Table"]:
        rows = self.stream()
        while numbered := _take(rows, _ROWS_IN_A_PART):
            yield self._part(numbered)

    def _report_faults(self) -> None:
        if not (source := self.source):
            return
        source.refuse_damage()
        if source.encoding not in ("utf-8", self.config.encoding):
            log.info("%s is read as %s. --encoding names another.", self.name, source.encoding)
        for reason, count in source.dropped.items():
            line = source.first_dropped.get(reason)
            log.warning(
                "%s: left out %s: %d, the first at line %s.", self.name, reason, count, line
            )
        for message, number in source.doubts.items():
            log.warning("%s, %s %d: %s", self.name, self.unit, number, message)

    def where(self, index: int) -> str:
        return self.where_all([index])

    def where_all(self, indexes: Sequence[int]) -> str:
        numbers = ", ".join(str(self._whole[index][0]) for index in indexes[:_ROWS_NAMED])
        more = f" and {len(indexes) - _ROWS_NAMED:,} more" if len(indexes) > _ROWS_NAMED else ""
        return f"{self.name}, {self.unit}{'s' * (len(indexes) > 1)} {numbers}{more}"

    def find(self, names: Sequence[str], flag: str) -> list[str]:
        return [find_column(self.name, self.names, name, flag) for name in names]

    def column(self, name: str) -> list[Any]:
        return [cell(row, name) for row in self.rows]

    def texts(self, name: str) -> list[str]:
        """A column as the user wrote it. Cleaning is the tokenizer's job."""
        texts = list(map(text_of, self.column(name)))
        if empty := [index for index, text in enumerate(texts) if not text.strip()]:
            log.warning(
                "%s: no text in the column %r. Such a row is used as it is: fill it in, or "
                "remove it.", self.where_all(empty), name,
            )  # fmt: skip
        if missing := [i for i, text in enumerate(texts) if text in MISSING or text == "None"]:
            log.warning(
                "%s: the column %r holds %r, which looks like a missing value. It is used as "
                "text: fill it in, or remove the row.",
                self.where_all(missing), name, texts[missing[0]],
            )  # fmt: skip
        return texts


def _take(rows: NumberedRows, most: int) -> list[tuple[int, Row]]:
    """Fewer, if they are long."""
    taken, size = [], 0
    for numbered in rows:
        taken.append(numbered)
        size += sum(len(x) for x in numbered[1].values() if isinstance(x, str))
        is_large = size >= _CHARACTERS_IN_A_PART and len(taken) >= _FEWEST_IN_A_PART
        if is_large or len(taken) == most:
            break
    return taken


def _joined(names: Iterable[str], shards: Iterable[Table]) -> Iterator[tuple[Any, Row]]:
    """A row's number comes with its shard's name."""
    columns = None
    for name, shard in zip(names, shards, strict=True):
        if shard.peek and not shard.format.startswith("json"):  # whose rows may leave keys out
            columns = columns or shard.names
            if set(shard.names) != set(columns):
                raise UserError(
                    f"--{shard.flag}: {name} has the columns {', '.join(shard.names)}, and earlier "
                    f"files have {', '.join(columns)}. Give a glob that matches one table's shards."
                )
        yield from ((f"{number} of {name}", row) for number, row in shard.stream())
        shard._report_faults()


def _class_folders(folder: Path, config: ReadingConfig, flag: str) -> Iterator[tuple[Any, Row]]:
    """A folder for each class, and a file for each text. A file's name stands for a row number."""
    entries = [x for x in sorted(folder.iterdir()) if not is_hidden(x.name)]
    classes = [x for x in entries if x.is_dir()]
    files = [y for x in classes for y in sorted(x.iterdir()) if not is_hidden(y.name)]
    of_tables = {*_SUFFIXES, *_JSON_SUFFIXES, ".arrow", ".xlsx"}
    if len(classes) < 2 or any(x.is_dir() or _content_suffix(x) in of_tables for x in files):
        raise UserError(
            f"--{flag}: {folder} is not a file, a saved dataset, or a folder of text files for "
            f"each class. Name one of those. It holds: {some_of([x.name for x in entries])}."
        )
    for path in files:
        source = Source(path, config)
        text = "".join(line for _, line in source.lines(whole=False)).strip()
        source.refuse_damage()
        label = None if path.parent.name == "unsup" else path.parent.name  # IMDB's unlabelled
        yield path.relative_to(folder), {"text": text, "label": label}
    warn_of(f"{folder}: files of no class are left out", [x.name for x in entries if x.is_file()])


def _numbered_rows(source: Source, kind: str) -> NumberedRows:
    if kind not in _READERS:
        if not source.keeps_empty_rows:
            raise UserError(f"{source.name} is not a table. If it is one, name its --input_format.")
        yield from ((n, {"text": line.rstrip("\n")}) for n, line in source.lines(whole=True))
        return
    rows, waiting = _READERS[kind](source), []  # empty rows wait for a filled one
    for numbered in itertools.chain(by_rows(list(itertools.islice(rows, 2))), rows):
        waiting.append(numbered)
        if kind not in _PADDED or any(text_of(x).strip() for x in numbered[1].values()):
            yield from waiting
            waiting.clear()


def _detect_format(source: Source) -> str:
    if source.config.input_format != "auto":
        return source.config.input_format
    if source.binary_format:
        return source.binary_format
    lines = [line for line in source.head[:400] if line.strip()]
    suffix, start = _content_suffix(source.path), "".join(lines)[:100_000]
    if not lines:
        return "text"
    if DOC_OPENS.match(lines[0]):
        return "wikiextractor"
    if is_fasta(lines, suffix):
        return "fasta"
    if _FASTQ_OPENS.match(start):  # as text, its names and qualities would pass for sequences
        raise UserError(f"{source.name} is FASTQ. Convert it to FASTA, as `seqtk seq -a` does.")
    if _JSON_OPENS.match(start) and start.lstrip().startswith("["):
        return "json"
    objects = sum(map(_is_json_object, lines[:20]))
    if objects > 0.5 * len(lines[:20]) and (len(lines) > 1 or suffix != ".json"):
        return "jsonl"
    if _JSON_OPENS.match(start):
        whole_lines = objects or (suffix in (".jsonl", ".ndjson") and len(lines[0].strip()) > 1)
        return "jsonl" if whole_lines and len(lines) > 1 else "json"
    if sum(bool(_FASTTEXT_LINE.search(line)) for line in lines[:20]) > 0.5 * len(lines[:20]):
        return "fasttext"
    if named := (_SUFFIXES | _JSON_SUFFIXES).get(suffix):
        return named
    is_named_markup = suffix in _MARKUP_SUFFIXES and re.match(r"\s*<", start)
    if is_named_markup or _MARKUP_OPENS.match(start):
        raise UserError(
            f"{source.name} is HTML or XML. Extract its text first (WikiExtractor does so for "
            "Wikipedia dumps), or train on the markup with --input_format=text."
        )
    return _table_by_content(source, len(lines)) or "text"


def _content_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = Path(path.stem)
    return path.suffix.lower()


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith(("{", " {")) and isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def _table_by_content(source: Source, lines: int) -> str | None:
    """Recognises CSV only by a header, since prose has commas too, and TSV by inner tabs."""
    dialect = sniff(source.head)
    if dialect is None or dialect.regularity < 0.9 or lines < 3:
        return None
    if dialect.delimiter == "\t":
        inner_tabs = sum("\t" in line.strip() for line in source.head)
        return "tsv" if inner_tabs > 0.5 * lines else None
    header, *below = source.head[max(0, dialect.lines_above - 1) :][:3]
    is_prose = f"{dialect.delimiter} " in header and not header.islower()  # like "Paris, France"
    has_numbers = any(x.strip().isdigit() for line in below for x in line.split(dialect.delimiter))
    names_the_text = any(name.lower() in NAMES["text"] for name in dialect.columns)
    if is_prose and not (has_numbers or names_the_text):
        return None
    one_word_names = all(" " not in name for name in dialect.columns)
    return "csv" if dialect.has_header and (one_word_names or lines >= 20) else None


def some_of(places: Sequence[str]) -> str:
    more = len(places) - _PLACES_NAMED
    return "; ".join(places[:_PLACES_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def warn_of(what: str, places: Sequence[str]) -> None:
    """Says what was changed or left out, and where, if anything was."""
    if places:
        log.warning("%s: %s.", what, some_of(places))

"""One input file as decoded lines, with what was guessed about it and what was left out."""

import codecs
import collections
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

from bertpre.config import ReadingConfig
from bertpre.corpus.compression import open_bytes
from bertpre.corpus.encodings import detect_encoding
from bertpre.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 26  # of a table row or a JSON line; plain text has no limit
_FRAGMENT_CHARACTERS = 1 << 18
_HEAD_CHARACTERS = 1 << 19
_HEAD_LINES = 2000

_BAD = "\udcff"  # stands for undecodable bytes; no strict decoder gives a lone surrogate
codecs.register_error("bertpre.mark", lambda error: (_BAD, error.end))


class Source:
    def __init__(self, path: Path, config: ReadingConfig, keeps_empty_rows: bool = False) -> None:
        self.path = path
        self.keeps_empty_rows = keeps_empty_rows  # of CSV and TSV, where spreadsheets leave many
        self.config = config
        self.guesses: dict[str, str] = {}  # by the name of the flag that overrides each
        self.dropped: collections.Counter[str] = collections.Counter()  # by reason
        self.first_dropped: dict[str, int] = {}  # a line number for each reason
        self.bytes_read = 0
        self._faults = 0
        self._first_fault = 0
        with open_bytes(path) as opened:
            self.compression = opened.compression
            self.is_parquet = opened.stream.read(5) == b"PAR1\x15"
        self.encoding = "utf-8" if self.is_parquet else detect_encoding(path, config.encoding)
        self.head = [] if self.is_parquet else self._read_head()

    def _read_head(self) -> list[str]:
        """The first lines, for guessing from."""
        head, size = [], 0
        for line in itertools.islice(self.raw_lines(_HEAD_CHARACTERS), _HEAD_LINES):
            head.append(line.replace(_BAD, ""))
            size += len(line)
            if size >= _HEAD_CHARACTERS:
                break
        return head

    def raw_lines(self, limit: int = _FRAGMENT_CHARACTERS) -> Iterator[str]:
        """Lines with any line end as `\\n`, in fragments of at most `limit` characters."""
        with open_bytes(self.path) as opened:
            text = io.TextIOWrapper(opened.stream, self.encoding, errors="bertpre.mark")
            unreported = 0
            try:
                while line := text.readline(limit):
                    unreported += len(line)
                    if unreported > _FRAGMENT_CHARACTERS:
                        self.bytes_read, unreported = opened.raw.tell(), 0
                    yield line.lstrip("\ufeff")  # files that were joined keep a mark each
            except UnicodeError as error:  # UTF-16 without a byte-order mark
                raise UserError(f"{self.path}: {error}. Check --encoding.") from None

    def lines(self, whole: bool) -> Iterator[tuple[int, str]]:
        """Numbered lines without bad bytes. Unless `whole`, a long line comes in fragments."""
        limit = MAX_RECORD_CHARACTERS if whole else _FRAGMENT_CHARACTERS
        number = 1
        for line in self.raw_lines(limit):
            if whole and len(line) == limit:
                raise self.too_long(number)
            ends = line.endswith("\n")
            if _BAD not in line or (line := self._mended(line, number)):
                yield number, line
            number += ends

    def _mended(self, line: str, number: int) -> str:
        """UTF-8 recovers after a bad byte. Other encodings may not, so there the line goes."""
        mend = f"It was read as {self.encoding}: name its encoding with --encoding."
        bad = line.count(_BAD)
        if self.encoding == "utf-8" and bad <= 2 + len(line) // 1000:
            self.fault("undecodable bytes", number, mend, bad)
            return line.replace(_BAD, "")
        self.fault("undecodable lines", number, mend)
        return ""

    def drop(self, reason: str, line: int | None = None, count: int = 1) -> None:
        self.dropped[reason] += count
        if line is not None:
            self.first_dropped.setdefault(reason, line)

    def fault(self, reason: str, line: int, mend: str, count: int = 1) -> None:
        """Counts damage, and refuses the file once it is more than the odd line."""
        self.drop(reason, line, count)
        self._faults += 1
        self._first_fault = self._first_fault or line
        lines = max(line, len(self.head))
        if self._faults > max(2, 0.05 * lines) or (self._faults > 0.5 * lines and "line" in reason):
            raise UserError(f"{self.path} has many {reason}, from line {self._first_fault}. {mend}")

    def too_long(self, line: int) -> UserError:
        return UserError(
            f"{self.path}, line {line}: a record is longer than {MAX_RECORD_CHARACTERS:,} "
            "characters. Split it, or save it as plain text, which has no such limit."
        )

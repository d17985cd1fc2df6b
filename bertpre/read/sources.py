"""One input file as decoded lines, with what was guessed about it and what was left out."""

import codecs
import collections
import contextlib
import enum
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from packaging.version import Version
from xopen import xopen

from bertpre.config import ReadingConfig
from bertpre.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 26  # of a table row or a JSON line; plain text has no limit
_FRAGMENT_CHARACTERS = 1 << 18
_HEAD_CHARACTERS = 1 << 19
_HEAD_LINES = 2000
_SAMPLE_BYTES = 1 << 16
_SEARCH_BYTES = 1 << 25  # how far to look for a first non-ASCII byte

# Each compression's xopen format and first bytes. Left to itself, xopen believes the file's
# suffix, and does not know the skippable frame that opens pzstd's files.
_COMPRESSIONS = {
    "gzip": ("gz", rb"\x1f\x8b"),
    "bzip2": ("bz2", rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": ("xz", rb"\xfd7zXZ\x00"),
    "zstd": ("zst", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
# chardet's `mime_type` cannot serve here: it takes text that opens with "BMW" for a bitmap.
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive, or a Word or OpenDocument file. Unpack it, or save it as text",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"\xd0\xcf\x11\xe0": "an old Office or HWP file. Save it as .xlsx, CSV or text",
    rb"\{\\rtf": "an RTF file. Save it as plain text",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it, and name the folder",
}
# Each ties with its Windows form, which is more common and has more characters.
_EXCLUDED_ENCODINGS = ["euc_kr", "iso8859-1", "iso8859-15", "shift_jis_2004", "tis-620"]
_SCORING_CHARDET = Version("7.7")  # Colab has 5.2, which gives high scores to wrong guesses too
_MIN_CONFIDENCE = 0.1  # what chardet gives when nothing fits
# How many times the score of any other reading a guess needs. Rare Mac and DOS encodings always
# score close to these two common ones, which need only avoid a tie.
_MIN_LEAD = 1.5
_MIN_LEADS = {"cp1251": 1.003, "cp1252": 1.003}

_LATIN_9_BYTES = re.compile(rb"[\xa4\xa6\xa8\xb4\xb8\xbc-\xbe]")  # other characters in cp1252

_BAD = "\udcff"  # stands for undecodable bytes; no strict decoder gives a lone surrogate

codecs.register_error("bertpre.mark", lambda error: (_BAD, error.end))


class Damage(enum.StrEnum):
    """Why part of a file cannot be read. Other reasons for leaving something out are harmless."""

    BYTES = "undecodable bytes"
    UNDECODABLE_LINES = "undecodable lines"
    BROKEN_LINES = "broken lines"


class Source:
    def __init__(
        self, path: Path, config: ReadingConfig, keeps_empty_rows: bool = False, name: str = ""
    ) -> None:
        """Messages call the file by `name`, or else by its path."""
        self.path, self.name = path, name or str(path)
        self.keeps_empty_rows = keeps_empty_rows  # of CSV and TSV, where spreadsheets leave many
        self.config = config
        self.guesses: dict[str, str] = {}  # by the name of the flag that overrides each
        self.header: dict[str, str] | None = None  # of CSV and TSV: each column's own spelling
        self.rewind()
        with path.open("rb") as file:
            start = file.read(16)
        matches = (name for name, (_, magic) in _COMPRESSIONS.items() if re.match(magic, start))
        self.compression = next(matches, None)
        with self.open_bytes() as (stream, _):
            start = stream.read(_SAMPLE_BYTES)
        self.binary_format = _binary_format(path, start)
        self.encoding = "utf-8" if self.binary_format else self._detect_encoding(start)
        self.head = [] if self.binary_format else self._read_head()

    def rewind(self) -> Self:
        """For another pass, which counts what it leaves out afresh."""
        self.dropped: collections.Counter[str] = collections.Counter()  # by reason
        self.first_dropped: dict[str, int] = {}  # a line number for each reason
        self.doubts: dict[str, int] = {}  # what is ambiguous, with its first line
        self.bytes_read = self._faults = self._first_fault = 0
        return self

    @property
    def unit(self) -> str:
        """What the numbers of its rows count."""
        return "row" if self.binary_format or self.guesses.get("input_format") == "json" else "line"

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """The decompressed stream, and the file on disk, whose position tells the progress."""
        with self.path.open("rb") as file:
            if self.compression is None:
                yield file, file
                return
            xopen_format, _ = _COMPRESSIONS[self.compression]
            try:
                with xopen(file, "rb", threads=0, format=xopen_format) as stream:
                    yield stream, file
            except UserError:
                raise
            except Exception as error:  # each of xopen's back ends has its own error class
                raise UserError(
                    f"{self.name} is a truncated or damaged {self.compression} archive ({error}). "
                    "Download or copy it again."
                ) from None

    def _detect_encoding(self, start: bytes) -> str:
        """A Python codec name: --encoding, else UTF-8, else the one that chardet is sure of."""
        for magic, description in _NOT_TEXT.items():
            if re.match(magic, start):
                raise UserError(f"{self.name} is {description}.")
        if self.config.encoding:
            return self.config.encoding
        controls = len(re.findall(rb"[\x00-\x08\x10-\x1a]", start))
        if start[:2] in (b"\xff\xfe", b"\xfe\xff") or controls > max(4, 0.03 * len(start)):
            return _ask_chardet(self.path, start)  # UTF-16, UTF-32 or binary: bytes make no lines
        sample = self._non_ascii_lines()
        if not sample or start.startswith(codecs.BOM_UTF8) or _is_utf8(sample):
            return "utf-8"
        return _ask_chardet(self.path, b"\n" + sample)  # so that "BMW" is not a file signature

    def _non_ascii_lines(self) -> bytes:
        """The lines that say something about the encoding. They may begin far into the file."""
        sample = b""
        with self.open_bytes() as (stream, _file):
            for _ in range(_SEARCH_BYTES // _SAMPLE_BYTES):
                block = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
                if not _is_ascii(block):
                    sample += b"".join(x for x in block.splitlines(True) if not _is_ascii(x))
                if not block or len(sample) >= _SAMPLE_BYTES:
                    break
        return sample

    def _read_head(self) -> list[str]:
        """The first lines, for guessing from."""
        head, size = [], 0
        for line in itertools.islice(self.raw_lines(_HEAD_CHARACTERS), _HEAD_LINES):
            head.append(line.replace(_BAD, ""))
            size += len(line)
            if size >= _HEAD_CHARACTERS:
                break
        return head

    def raw_lines(
        self, limit: int = _FRAGMENT_CHARACTERS, newline: str | None = None
    ) -> Iterator[str]:
        """Lines with any line end as `\\n`, in fragments of at most `limit` characters.

        With `newline=""`, line ends stay as the file has them.
        """
        with self.open_bytes() as (stream, file):
            text = io.TextIOWrapper(stream, self.encoding, errors="bertpre.mark", newline=newline)
            unreported = 0
            try:
                while line := text.readline(limit):
                    unreported += len(line)
                    if unreported > _FRAGMENT_CHARACTERS:
                        self.bytes_read, unreported = file.tell(), 0
                    yield line.lstrip("\ufeff")  # joined files have a byte-order mark each
            except UnicodeError as error:  # UTF-16 without a byte-order mark
                raise UserError(f"{self.name}: {error}. Check --encoding.") from None

    def lines(self, whole: bool, newline: str | None = None) -> Iterator[tuple[int, str]]:
        """Numbered lines without bad bytes. Unless `whole`, a long line comes in fragments."""
        limit = MAX_RECORD_CHARACTERS if whole else _FRAGMENT_CHARACTERS
        number = 1
        for line in self.raw_lines(limit, newline):
            if whole and len(line) == limit:
                raise self.too_long(number)
            ends = line.endswith(("\n", "\r"))
            if _BAD not in line or (line := self._without_bad_bytes(line, number)):
                yield number, line
            number += ends

    def _without_bad_bytes(self, line: str, number: int) -> str:
        """UTF-8 recovers after a bad byte. Other encodings may not, so they lose the line."""
        fix = f"It was read as {self.encoding}: name its encoding with --encoding."
        bad = line.count(_BAD)
        if self.encoding == "utf-8" and bad <= 2 + len(line) // 1000:
            self.fault(Damage.BYTES, number, fix, bad)
            return line.replace(_BAD, "")
        self.fault(Damage.UNDECODABLE_LINES, number, fix)
        return ""

    def drop(self, reason: str, line: int | None = None, count: int = 1) -> None:
        self.dropped[reason] += count
        if line is not None:
            self.first_dropped.setdefault(reason, line)

    def doubt(self, line: int, message: str) -> None:
        """Notes that the file could be read in another way, for the caller to warn of."""
        self.doubts.setdefault(message, line)

    def fault(self, reason: Damage, line: int, fix: str, count: int = 1) -> None:
        """Counts damage, and refuses the file once more than a few of its lines are damaged."""
        self.drop(reason, line, count)
        self._faults += 1
        self._first_fault = self._first_fault or line
        lines = max(line, len(self.head))
        most_lines_are_lost = reason != Damage.BYTES and self._faults > 0.5 * lines
        if self._faults > max(2, 0.05 * lines) or most_lines_are_lost:
            raise UserError(f"{self.name} has many {reason}, from line {self._first_fault}. {fix}")

    def refuse_damage(self) -> None:
        """For a labelled file, whose rows would go missing or shift."""
        for kind in (x for x in Damage if x in self.dropped):
            raise UserError(
                f"{self.name} has {self.dropped[kind]} {kind}, the first at line "
                f"{self.first_dropped[kind]}. Fix them."
                + ("" if kind == Damage.BROKEN_LINES else " Or name its --encoding.")
            )

    def too_long(self, line: int) -> UserError:
        return UserError(
            f"{self.name}, line {line}: a record is longer than {MAX_RECORD_CHARACTERS:,} "
            "characters. Split it, or save it as plain text, which has no such limit."
        )


def _binary_format(path: Path, start: bytes) -> str | None:
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if re.match(rb"(?s)(ARROW1\0\0)?\xff{4}...\0", start):
        return "arrow"
    if start.startswith(b"PK\x03\x04"):
        unreadable = (zipfile.BadZipFile, NotImplementedError, UnicodeError)
        with contextlib.suppress(*unreadable), zipfile.ZipFile(path) as archive:
            return "xlsx" if "xl/workbook.xml" in archive.namelist() else None
    return None


def _is_ascii(data: bytes) -> bool:
    """ISO-2022 writes Korean and Japanese in ASCII's bytes, after this escape."""
    return data.isascii() and b"\x1b$" not in data


def _is_utf8(sample: bytes) -> bool:
    """Whether good UTF-8 characters outnumber bad bytes, which reading will count and name."""
    text = codecs.getincrementaldecoder("utf-8")("bertpre.mark").decode(sample)
    return 2 * text.count(_BAD) < len(re.findall(r"[^\x00-\x7f]", text))


def _ask_chardet(path: Path, sample: bytes) -> str:
    """chardet's best guess, if that is well ahead of every guess that gives other text."""
    import chardet  # slow to import, and not needed for UTF-8

    if Version(chardet.__version__) < _SCORING_CHARDET:
        likeliest = chardet.detect(sample)["encoding"]
        if likeliest and sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return likeliest
        raise UserError(
            f"{path} is not UTF-8. The best guess is {likeliest or 'a binary file'}. Name "
            f"its encoding with --encoding, or install chardet {_SCORING_CHARDET} to have it found."
        )
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, exclude_encodings=_EXCLUDED_ENCODINGS
    )
    readings: dict[str, tuple[str, float]] = {}  # the best guess that gives each text
    for guess in guesses:
        if name := guess["encoding"]:
            readings.setdefault(sample.decode(name, "replace"), (name, guess["confidence"]))
    if not readings:
        raise UserError(
            f"{path} is binary, not text. Move it out of the input or, if it is text, "
            "name its encoding with --encoding."
        )
    names, scores = zip(*readings.values(), strict=True)
    best: str = names[0]
    runner_up = max(scores[1:], default=0)
    if best == "cp1252" and _LATIN_9_BYTES.search(sample) and not re.search(b"[\x80-\x9f]", sample):
        names = (best, "iso8859-15")  # no score tells ½ from œ, or ¤ from €
    elif scores[0] > max(_MIN_CONFIDENCE, _MIN_LEADS.get(best, _MIN_LEAD) * runner_up):
        return best
    raise UserError(
        f"{path} is not UTF-8, and its encoding is uncertain. The best guesses are "
        f"{', '.join(names[:3])}. Name the right one with --encoding, or save the file as UTF-8."
    )

"""One input file as decoded lines, with what was guessed about it and what was left out."""

import codecs
import collections
import contextlib
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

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
_BOMS = {  # UTF-32's mark begins with UTF-16's, so it goes first
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
# What chardet chooses among. Its rarer encodings win on short files by chance.
_CJK_ENCODINGS = ["cp949", "cp932", "gb18030", "big5hkscs", "euc_jis_2004"]
_LATIN_ENCODINGS = ["cp1250", "cp1252", "cp1254", "cp1257", "iso8859-2"]
_ONE_BYTE_ENCODINGS = [
    *_LATIN_ENCODINGS,
    *("cp1251", "koi8-r", "koi8-u", "cp866", "iso8859-5"),  # Cyrillic
    *("cp1253", "iso8859-7", "cp1255", "cp1256", "cp874"),  # Greek, Hebrew, Arabic, Thai
]
_NOT_CP1252 = re.compile(rb"[\x00-\x08\x0e-\x1f\x81\x8d\x8f\x90\x9d]")
_MIN_CONFIDENCE = 0.04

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
        self.doubts: dict[str, int] = {}  # what is ambiguous, with its first line
        self.bytes_read = 0
        self._faults = 0
        self._first_fault = 0
        with path.open("rb") as file:
            start = file.read(16)
        matches = (name for name, (_, magic) in _COMPRESSIONS.items() if re.match(magic, start))
        self.compression = next(matches, None)
        with self.open_bytes() as (stream, _):
            start = stream.read(_SAMPLE_BYTES)
        self.binary_format = _binary_format(path, start)
        self.encoding = "utf-8" if self.binary_format else self._detect_encoding(start)
        self.head = [] if self.binary_format else self._read_head()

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
                    f"{self.path} is a truncated or damaged {self.compression} archive ({error}). "
                    "Download or copy it again."
                ) from None

    def _detect_encoding(self, start: bytes) -> str:
        """A Python codec name. Only a byte-order mark wins over --encoding."""
        for magic, description in _NOT_TEXT.items():
            if re.match(magic, start):
                raise UserError(f"{self.path} is {description}.")
        marked = next((name for name, boms in _BOMS.items() if start.startswith(boms)), None)
        if known := marked or self.config.encoding or _unmarked_utf16(start):
            return known
        if len(re.findall(rb"[\x00-\x08\x0e-\x1a]", start)) > max(4, 0.03 * len(start)):
            raise UserError(
                f"{self.path} is binary, not text. Move it out of the input or, if it is text, "
                "name its encoding with --encoding."
            )
        sample = self._non_ascii_lines()
        if not sample and b"\x1b$" in start:  # ISO-2022 writes Japanese in ASCII bytes
            found = _ask_chardet(start, ["iso2022_jp_2", "cp1252"])
            return found if found == "iso2022_jp_2" else "utf-8"
        if _is_utf8(sample):
            return "utf-8"
        if encoding := _legacy_encoding(sample):
            return encoding
        raise UserError(
            f"{self.path} is not UTF-8, and its encoding could not be detected. "
            "Name it with --encoding, such as --encoding=cp1252, or save the file as UTF-8."
        )

    def _non_ascii_lines(self) -> bytes:
        """The lines that say something about the encoding. They may begin far into the file."""
        sample = b""
        with self.open_bytes() as (stream, _file):
            for _ in range(_SEARCH_BYTES // _SAMPLE_BYTES):
                block = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
                if not block.isascii():
                    sample += b"".join(x for x in block.splitlines(True) if not x.isascii())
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

    def raw_lines(self, limit: int = _FRAGMENT_CHARACTERS) -> Iterator[str]:
        """Lines with any line end as `\\n`, in fragments of at most `limit` characters."""
        with self.open_bytes() as (stream, file):
            text = io.TextIOWrapper(stream, self.encoding, errors="bertpre.mark")
            unreported = 0
            try:
                while line := text.readline(limit):
                    unreported += len(line)
                    if unreported > _FRAGMENT_CHARACTERS:
                        self.bytes_read, unreported = file.tell(), 0
                    yield line.lstrip("\ufeff")  # joined files have a byte-order mark each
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
            if _BAD not in line or (line := self._without_bad_bytes(line, number)):
                yield number, line
            number += ends

    def _without_bad_bytes(self, line: str, number: int) -> str:
        """UTF-8 recovers after a bad byte. Other encodings may not, so they lose the line."""
        fix = f"It was read as {self.encoding}: name its encoding with --encoding."
        bad = line.count(_BAD)
        if self.encoding == "utf-8" and bad <= 2 + len(line) // 1000:
            self.fault("undecodable bytes", number, fix, bad)
            return line.replace(_BAD, "")
        self.fault("undecodable lines", number, fix)
        return ""

    def drop(self, reason: str, line: int | None = None, count: int = 1) -> None:
        self.dropped[reason] += count
        if line is not None:
            self.first_dropped.setdefault(reason, line)

    def doubt(self, line: int, message: str) -> None:
        """Notes that the file could be read in another way, for the caller to warn of."""
        self.doubts.setdefault(message, line)

    def fault(self, reason: str, line: int, fix: str, count: int = 1) -> None:
        """Counts damage, and refuses the file once more than a few of its lines are damaged."""
        self.drop(reason, line, count)
        self._faults += 1
        self._first_fault = self._first_fault or line
        lines = max(line, len(self.head))
        most_lines_are_lost = "line" in reason and self._faults > 0.5 * lines
        if self._faults > max(2, 0.05 * lines) or most_lines_are_lost:
            raise UserError(f"{self.path} has many {reason}, from line {self._first_fault}. {fix}")

    def too_long(self, line: int) -> UserError:
        return UserError(
            f"{self.path}, line {line}: a record is longer than {MAX_RECORD_CHARACTERS:,} "
            "characters. Split it, or save it as plain text, which has no such limit."
        )


def _binary_format(path: Path, start: bytes) -> str | None:
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith(b"PK\x03\x04"):
        unreadable = (zipfile.BadZipFile, NotImplementedError, UnicodeError)
        with contextlib.suppress(*unreadable), zipfile.ZipFile(path) as archive:
            return "xlsx" if "xl/workbook.xml" in archive.namelist() else None
    return None


def _unmarked_utf16(start: bytes) -> str | None:
    """Spaces and line ends leave zero bytes on one side. CJK text has too few for chardet."""
    for name, high, low in [("utf-16-le", 1, 0), ("utf-16-be", 0, 1)]:
        if start[high::2].count(0) > max(2, 0.004 * len(start), 3 * start[low::2].count(0)):
            text = codecs.getincrementaldecoder(name)("replace").decode(start)
            if "\ufffd" not in text and re.search(r"[ \n]", text):
                return name
    return None


def _is_utf8(sample: bytes) -> bool:
    """Whether the sample is UTF-8, perhaps damaged. One bad byte makes chardet rule that out."""
    text = codecs.getincrementaldecoder("utf-8")("bertpre.mark").decode(sample)
    bad = text.count(_BAD)
    if bad <= 0.25 * (len(text) - len(text.encode("ascii", "ignore"))):
        return True
    if sum(_BAD not in line for line in text.splitlines()) > max(2, 0.2 * text.count("\n")):
        return True  # a file that changes encoding: reading it will name the line
    # One or two odd bytes are damage, unless they read as everyday accents or punctuation.
    unusual = re.search(r"[^\x00-\x7fà-üÀ-Üß‘’“”–—…£°©®§½]", sample.decode("cp1252", "replace"))
    return bad <= 2 and unusual is not None


def _legacy_encoding(sample: bytes) -> str | None:
    """Asks chardet. One damaged character, labels that repeat, or English around a few foreign
    words would mislead it, so the sample is cleared of those first."""
    words = [x for x in dict.fromkeys(re.split(rb"[\x00-\x2f;]", sample)) if not x.isascii()]
    for encoding in _CJK_ENCODINGS:
        intact = [word for word in words if _BAD not in word.decode(encoding, "bertpre.mark")]
        text = b" ".join(intact)
        is_plausible = len(intact) >= 0.5 * len(words) and _has_runs(text.decode(encoding), 2)
        if is_plausible and _ask_chardet(text, _CJK_ENCODINGS + _ONE_BYTE_ENCODINGS) == encoding:
            return encoding
    is_latin = not _has_runs(sample.decode("latin-1"), 4)
    text = _NOT_CP1252.sub(b"", sample if is_latin else b" ".join(words))
    if found := _ask_chardet(text, _LATIN_ENCODINGS if is_latin else _ONE_BYTE_ENCODINGS):
        is_western = sample.decode(found, "replace") == sample.decode("cp1252", "replace")
        return "cp1252" if is_western else found
    # chardet has no answer for text that is all kana, or for a few accents among numbers.
    if re.search("[ぁ-ヿ]{3}", sample.decode("cp932", "replace")):
        return "cp932"
    return "cp1252" if is_latin else None


def _has_runs(text: str, length: int) -> bool:
    """Whether most non-ASCII characters are in runs of `length` or more. Accents stand alone."""
    runs = [len(run) for run in re.findall(r"[^\x00-\x7f]+", text)]
    return sum(run for run in runs if run >= length) > 0.5 * sum(runs)


def _ask_chardet(sample: bytes, encodings: list[str]) -> str | None:
    import chardet  # slow to import, and needed only for legacy files

    # The line end keeps chardet from taking the first letters for a file signature.
    found = chardet.detect(b"\n" + sample, include_encodings=encodings, compat_names=False)
    return found["encoding"] if found["confidence"] >= _MIN_CONFIDENCE else None

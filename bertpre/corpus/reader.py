"""Streams a corpus as clean documents without repeats, in bounded memory."""

import contextlib
import hashlib
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from bertpre.config import CorpusConfig
from bertpre.corpus.files import find_files
from bertpre.corpus.formats import Paragraphs, read_paragraphs
from bertpre.corpus.sentences import clean
from bertpre.corpus.source import Source
from bertpre.corpus.summary import CorpusSummary
from bertpre.errors import UserError

_PASSAGE_CHARACTERS = 1 << 18


class Passage(NamedTuple):
    """A document, or one chunk of a long one."""

    paragraphs: list[str]
    digest: int  # of the whole document
    opens_document: bool
    is_split: bool  # each paragraph is a sentence already


class Corpus:
    """The text of --input_file, or of --eval_file if `heldout`. `summary` grows with it."""

    def __init__(self, config: CorpusConfig, heldout: bool = False, flag: str = "") -> None:
        """Errors name `flag`, if the files came from another than those two."""
        self._config = config
        self._heldout = heldout
        self._flag = flag or ("eval_file" if heldout else "input_file")
        self._names = config.eval_file if heldout else config.input_file
        files = find_files(self._names, self._flag)
        self._total_files = len(find_files([*config.input_file, *config.eval_file]).paths)
        eval_files = find_files(config.eval_file, "eval_file").paths if config.eval_file else ()
        left_out = set() if heldout else {path.resolve() for path in eval_files}
        self.paths = [path for path in files.paths if path.resolve() not in left_out]
        self.size = sum(path.stat().st_size for path in self.paths)
        self.summary = CorpusSummary(files=len(self.paths))
        self.summary.count_dropped("hidden or system files", files.skipped)
        self.summary.count_dropped("folders of bertpre runs", len(files.runs))
        if files.runs:
            self.summary.first_dropped["folders of bertpre runs"] = str(files.runs[0])
        self.summary.count_dropped("files in --eval_file", len(files.paths) - len(self.paths))
        self._bytes_done = 0
        self._source: Source | None = None

    @property
    def share_read(self) -> float:
        current = self._source.bytes_read if self._source else 0
        return (self._bytes_done + current) / max(1, self.size)

    def passages(self) -> Iterator[Passage]:
        """Training text leaves out each document that --eval_file holds too."""
        # An unnamed SQLite database spills to disk, so memory does not grow with the corpus.
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
            seen.execute("CREATE TABLE seen (digest INTEGER PRIMARY KEY, heldout INTEGER)")
            if self._config.eval_file and not self._heldout:
                heldout = Corpus(self._config, heldout=True).passages()
                digests = ((passage.digest,) for passage in heldout)
                seen.executemany("INSERT OR IGNORE INTO seen VALUES (?, 1)", digests)
            for path in self.paths:
                self._source = source = Source(path, self._config)
                yield from self._read_file(source, seen)
                self.summary.count_file(source)
                self._bytes_done, self._source = self._bytes_done + path.stat().st_size, None
        if not self.summary.documents:
            named = ", ".join(self._names)
            dropped = "; ".join(f"{n:,} {reason}" for reason, n in self.summary.dropped.items())
            detail = f" that can be used (left out: {dropped})" if dropped else ""
            raise UserError(f"--{self._flag}: {named} holds no text{detail}. Name files that do.")

    def _read_file(self, source: Source, seen: sqlite3.Connection) -> Iterator[Passage]:
        paragraph_stream = read_paragraphs(source, self._config, self._total_files)
        is_empty = True
        for digest, chunks in _documents(source, paragraph_stream):
            is_empty = False
            if not seen.execute("INSERT OR IGNORE INTO seen VALUES (?, 0)", (digest,)).rowcount:
                found = seen.execute("SELECT heldout FROM seen WHERE digest = ?", (digest,))
                if found.fetchone()[0]:
                    source.drop("documents that are also in --eval_file")
                    continue
                if not self._config.keep_duplicates:
                    source.drop("duplicate documents")
                    continue
            self.summary.documents += 1
            is_split = source.guesses.get("line_layout", self._config.line_layout) == "sentence"
            for index, paragraphs in enumerate(chunks):
                yield Passage(paragraphs, digest, index == 0, is_split)
        if is_empty:
            source.drop("files with no text")


def _documents(source: Source, stream: Paragraphs) -> Iterator[tuple[int, Iterable[list[str]]]]:
    """Each document's digest and chunks. A long one waits on disk until its digest is known."""
    while True:
        with contextlib.ExitStack() as cleanup:
            hasher, spool = hashlib.sha256(), None
            paragraphs, size, file_ended = list[str](), 0, True
            for raw in stream:
                if raw is None:
                    if paragraphs or spool:
                        file_ended = False
                        break
                    continue
                text, removed = clean(raw)
                if removed:
                    source.drop("control characters", count=removed)
                if not text:
                    continue
                hasher.update(text.encode() + b" ")
                paragraphs.append(text)
                size += len(text)
                if size >= _PASSAGE_CHARACTERS:
                    spool = spool or cleanup.enter_context(tempfile.TemporaryFile())
                    spool.write("\t".join(paragraphs).encode() + b"\n")
                    paragraphs, size = [], 0
            if paragraphs or spool:
                digest = int.from_bytes(hasher.digest()[:8]) >> 1  # SQLite's integers are signed
                yield digest, _chunks(spool, paragraphs)
        if file_ended:
            return


def _chunks(spool: IO[bytes] | None, last: list[str]) -> Iterator[list[str]]:
    if spool:
        spool.seek(0)
        yield from (line[:-1].decode().split("\t") for line in spool)
    if last:
        yield last

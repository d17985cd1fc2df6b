"""Streams a corpus as clean documents without repeats, and sums up what was read."""

import contextlib
import copy
import dataclasses
import hashlib
import json
import re
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from bertpre.config import CorpusConfig
from bertpre.errors import UserError
from bertpre.read.content import LOGS, PROSE, SEQUENCES
from bertpre.read.documents import Paragraphs, read_paragraphs
from bertpre.read.files import find_files, split_at_commas
from bertpre.read.sources import Damage, Source
from bertpre.read.text import SURROGATE, clean, last_break, split_as_written, split_sentences

_LONGEST_COUNTED = 4096
# UTF-8 that was once read as Windows-1252, and the mark of bytes that an earlier tool lost.
_GARBLED = re.compile("Ã[\xa0-\xbf]|â€|\ufffd")
_PASSAGE_CHARACTERS = 1 << 18
_FILES_LOOKED_AT = 5
SHARD_CHARACTERS = 1 << 20


def _count_garbled(text: str) -> int:
    return len(_GARBLED.findall(text)) if any(c in text for c in "Ãâ\ufffd") else 0


class _Lengths:
    """A histogram, so that medians cost no memory. Longer lengths fall in the last bin."""

    def __init__(self) -> None:
        self.counts = np.zeros(_LONGEST_COUNTED + 1, np.int64)
        self.total = 0
        self.longest = 0

    def add(self, lengths: Iterable[int] | np.ndarray) -> None:
        values = np.asarray(lengths, np.int64)
        capped = np.minimum(values, _LONGEST_COUNTED)
        self.counts += np.bincount(capped, minlength=len(self.counts))
        self.total += int(values.sum())
        self.longest = max(self.longest, int(values.max(initial=0)))

    def describe(self) -> dict[str, float]:
        count = int(self.counts.sum())
        median = int(np.searchsorted(self.counts.cumsum(), count / 2))
        mean = round(self.total / max(1, count), 1)
        return {"median": self.longest if count == 1 else median, "mean": mean, "max": self.longest}


@dataclasses.dataclass
class CorpusSummary:
    """The reader counts files and documents, and its caller counts sentences."""

    files: int = 0
    documents: int = 0
    garbled: int = 0
    readings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    first_dropped: dict[str, str] = dataclasses.field(default_factory=dict)
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)  # with the first place
    sentence_characters: _Lengths = dataclasses.field(default_factory=_Lengths)
    document_sentences: _Lengths = dataclasses.field(default_factory=_Lengths)
    _open_document: int = 0  # sentences so far in the last document

    def count_dropped(self, reason: str, count: int) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + count

    def count_file(self, source: Source) -> None:
        """Files that were read in the same way share one entry of `readings`."""
        how = {"encoding": source.encoding, **source.guesses}
        if source.compression:
            how["compression"] = source.compression
        same = next((reading for reading in self.readings if reading["as"] == how), None)
        if same is None:
            self.readings.append({"first_file": str(source.path), "files": 1, "as": how})
        else:
            same["files"] += 1
        for message, number in source.doubts.items():
            self.doubts.setdefault(message, f"{source.path}, {source.unit} {number}")
        for reason, count in source.dropped.items():
            self.count_dropped(reason, count)
            line = source.first_dropped.get(reason)
            self.first_dropped.setdefault(reason, f"{source.path}{f':{line}' if line else ''}")

    def count_sentences(self, characters: np.ndarray, document_starts: np.ndarray) -> None:
        """Takes the next sentences' lengths, and the indexes of those that open a document."""
        self.sentence_characters.add(characters)
        sizes = np.diff(document_starts, prepend=-self._open_document, append=len(characters))
        self.document_sentences.add(sizes[:-1][sizes[:-1] > 0])
        self._open_document = int(sizes[-1])

    def finish(self) -> dict[str, Any]:
        """The facts as JSON. `inspect --json` prints them, and the token store keeps them."""
        self.count_sentences(np.zeros(0, int), np.zeros(1, int))
        return {
            "files": self.files,
            "documents": self.documents,
            "sentences": int(self.sentence_characters.counts.sum()),
            "characters": self.sentence_characters.total,
            "sentences_per_document": self.document_sentences.describe(),
            "characters_per_sentence": self.sentence_characters.describe(),
            "readings": self.readings,
            "dropped": self.dropped,
            "first_dropped": self.first_dropped,
            "warnings": list(self._warnings()),
        }

    def _warnings(self) -> Iterable[str]:
        yield from (f"{place}: {message}" for message, place in self.doubts.items())
        if (repeats := self.dropped.get("duplicate documents", 0)) > 0.25 * self.documents:
            yield f"{repeats:,} documents were repeats, and left out. --keep_duplicates keeps them."
        for reason in Damage:
            if reason in self.dropped:
                yield (
                    f"Skipped {reason}: {self.dropped[reason]:,}, the first at "
                    f"{self.first_dropped[reason]}. Fix the file to use them."
                )
        if self.garbled > max(2, self.sentence_characters.total / 5000):
            yield (
                f"{self.garbled:,} characters look garbled by an earlier conversion (such as Ã© "
                "for é). Export the text again from its source, or repair it with ftfy."
            )


def corpus_warnings(facts: dict[str, Any], objective: str = "mlm_nsp") -> list[str]:
    """Those of `CorpusSummary.finish()`, and those about the pairs that this objective has."""
    warnings = list(facts["warnings"])
    if objective not in ("mlm_nsp", "mlm_sop") or facts.get("content"):
        return warnings
    if facts["documents"] == 1 and objective == "mlm_nsp":
        warnings.append(
            "The text is one document, so the second half of a random pair comes from far "
            "away in it. If each line or block is a document, use --document_separator=line "
            "or blank_line; for a book, --objective=mlm_sop suits better."
        )
    elif facts["documents"] > 1 and facts["sentences_per_document"]["median"] == 1:
        warnings.append(
            "Most documents have one sentence each, so their pairs are two halves of a "
            "sentence. If the sentences follow on from each other, use "
            "--document_separator=file; if they are unrelated, use --objective=mlm."
        )
    if facts["characters_per_sentence"]["mean"] > 1000:
        warnings.append(
            "Hardly any sentence ends were found, so the text is cut at spaces. Set "
            "--language or, for text that has no sentences, use --objective=mlm."
        )
    return warnings


def describe_corpus(facts: dict[str, Any]) -> list[str]:
    """The short form of `CorpusSummary.finish()`, without its warnings."""
    totals = ["files", "documents", "sentences", "characters"]
    lines = [", ".join(f"{facts[x]:,} {x[:-1] if facts[x] == 1 else x}" for x in totals)]
    for reading in facts["readings"]:
        others = f" and {reading['files'] - 1:,} more" if reading["files"] > 1 else ""
        how = ", ".join(f"{flag}={value}" for flag, value in reading["as"].items())
        lines.append(f"  {reading['first_file']}{others}: {how}")
    for reason, count in facts["dropped"].items():
        first = facts["first_dropped"].get(reason)
        lines.append(f"  left out: {reason}: {count:,}" + (f" (first in {first})" if first else ""))
    return lines


class Passage(NamedTuple):
    """A document, or one chunk of a long one."""

    paragraphs: list[str]
    digest: int  # of the whole document
    opens_document: bool
    layout: str  # in "sentence", each paragraph is one; in "sequence", they are parts of one
    as_written: bool = False  # nothing is cleaned, and the paragraphs join into the document
    entry: int = 0  # of --input_file


class Corpus:
    """The text of --input_file, or of --eval_file if `heldout`. `summary` grows with it."""

    def __init__(
        self, config: CorpusConfig, heldout: bool = False, flag: str = "", as_written: bool = False
    ) -> None:
        """Errors name `flag`, if the files came from another than those two.

        `as_written` is for a tokenizer that `keeps_white_space`.
        """
        self._config, self._as_written = config, as_written
        self._heldout = heldout
        self._flag = flag or ("eval_file" if heldout else "input_file")
        named = config.eval_file if heldout else config.input_file
        self._names = [name for whole in named for name in split_at_commas(whole)]
        files = find_files(self._names, self._flag)
        self._total_files = len(find_files([*config.input_file, *config.eval_file]).paths)
        eval_files = find_files(config.eval_file, "eval_file").paths if config.eval_file else ()
        left_out = set() if heldout else {path.resolve() for path in eval_files}
        self.paths = [path for path in files.paths if path.resolve() not in left_out]
        self.entries = self._by_entry()
        self.size = sum(path.stat().st_size for path in self.paths)
        self.summary = CorpusSummary(files=len(self.paths))
        self.summary.count_dropped("hidden or system files", files.skipped)
        self.summary.count_dropped("folders of bertpre runs", len(files.runs))
        if files.runs:
            self.summary.first_dropped["folders of bertpre runs"] = str(files.runs[0])
        self.summary.count_dropped("files in --eval_file", len(files.paths) - len(self.paths))
        self._bytes_done = 0
        self._source: Source | None = None

    def _by_entry(self) -> list[list[Path]]:
        """The files of each entry. One that is named twice is the first entry's."""
        if len(self._names) == 1:
            return [self.paths]
        entries, wanted, owners = [], set(self.paths), dict[Path, str]()
        for name in self._names:
            entries.append(list[Path]())
            for path in find_files([name], self._flag).paths:
                if path.resolve() not in owners:
                    owners[path.resolve()] = name
                    entries[-1] += [path] * (path in wanted)
                elif self._config.input_weights and not self._heldout:
                    raise UserError(
                        f"{path} is in both {owners[path.resolve()]} and {name}, so it would have "
                        "two of the --input_weights. Name each file once."
                    )
        return entries

    def sources(self) -> list["Corpus"]:
        """With --input_weights, a corpus for each entry. Otherwise one, of all the files."""
        if not self._config.input_weights:
            return [self]
        found = []
        for name, paths in zip(self._names, self.entries, strict=True):
            found.append(own := copy.copy(self))
            own._names, own.paths, own.entries = [name], paths, [paths]
            own.size, own.summary = sum(path.stat().st_size for path in paths), CorpusSummary()
        return found

    @property
    def share_read(self) -> float:
        current = self._source.bytes_read if self._source else 0
        return (self._bytes_done + current) / max(1, self.size)

    def facts(self) -> dict[str, Any]:
        """Once it has been read, and its sentences counted."""
        return self.summary.finish() | {"content": joint_content(self.first_guesses())}

    def first_guesses(self) -> list[dict[str, str]]:
        """From the start of a few files of each source. A small README among them is ignored."""
        return [guesses for source in self.sources() for guesses in source._guesses() or [{}]]

    def _guesses(self) -> list[dict[str, str]]:
        ends = np.cumsum([path.stat().st_size for path in self.paths])
        places = (np.arange(_FILES_LOOKED_AT) + 0.5) / _FILES_LOOKED_AT * self.size
        found = []
        for index in np.unique(ends.searchsorted(places)) if self.paths else ():
            source = Source(self.paths[index], self._config)
            next(read_paragraphs(source, self._config, self._total_files), None)
            found.append(source.guesses)
            if "content" not in source.guesses:  # any prose decides it
                break
        return found

    def passages(self) -> Iterator[Passage]:
        """Training text leaves out each document that --eval_file holds too."""
        # An unnamed SQLite database spills to disk, so memory does not grow with the corpus.
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
            seen.execute("CREATE TABLE seen (digest INTEGER PRIMARY KEY, heldout INTEGER)")
            if self._config.eval_file and not self._heldout:
                heldout = Corpus(self._config, heldout=True, as_written=self._as_written).passages()
                digests = ((passage.digest,) for passage in heldout)
                seen.executemany("INSERT OR IGNORE INTO seen VALUES (?, 1)", digests)
            for entry, path in ((n, x) for n, paths in enumerate(self.entries) for x in paths):
                self._source = source = Source(path, self._config)
                yield from self._read_file(source, seen, entry)
                self.summary.count_file(source)
                self._bytes_done, self._source = self._bytes_done + path.stat().st_size, None
        if not self.summary.documents:
            named = ", ".join(self._names)
            dropped = "; ".join(f"{n:,} {reason}" for reason, n in self.summary.dropped.items())
            detail = f" that can be used (left out: {dropped})" if dropped else ""
            raise UserError(f"--{self._flag}: {named} holds no text{detail}. Name files that do.")

    def _read_file(self, source: Source, seen: sqlite3.Connection, entry: int) -> Iterator[Passage]:
        stream = read_paragraphs(source, self._config, self._total_files, self._as_written)
        is_empty = True
        for digest, chunks in _documents(source, stream, self._as_written):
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
            layout = source.guesses.get("line_layout", self._config.line_layout)
            for index, paragraphs in enumerate(chunks):
                yield Passage(paragraphs, digest, index == 0, layout, self._as_written, entry)
        if is_empty:
            source.drop("files with no text")


def joint_content(guesses: list[dict[str, str]]) -> str:
    """Of files that may hold several kinds of text: the kind whose defaults suit them all."""
    contents = {x.get("content", PROSE) for x in guesses}
    if len(contents) == 1:
        return contents.pop()
    return PROSE if PROSE in contents else LOGS if LOGS in contents else SEQUENCES


def _documents(
    source: Source, stream: Paragraphs, as_written: bool
) -> Iterator[tuple[int, Iterable[list[str]]]]:
    """Each document's digest and chunks. A long one waits on disk until its digest is known.

    The digest is of the clean text, so white space alone makes no other document.
    """
    while True:
        with contextlib.ExitStack() as cleanup:
            hasher, spool = hashlib.sha256(), None
            paragraphs, size, has_text, file_ended = list[str](), 0, False, True
            for raw in stream:
                if raw is None:
                    file_ended = False
                    break
                text, removed = clean(raw)
                if text:
                    hasher.update(text.encode() + b" ")
                    has_text = True
                if as_written:
                    text, removed = SURROGATE.subn("", raw)
                if removed:
                    source.drop("control characters", count=removed)
                if not text:
                    continue
                paragraphs.append(text)
                size += len(text)
                if size >= _PASSAGE_CHARACTERS:
                    chunk, paragraphs = (
                        _between_words(paragraphs) if as_written else (paragraphs, [])
                    )
                    spool = spool or cleanup.enter_context(tempfile.TemporaryFile())
                    spool.write(json.dumps(chunk, ensure_ascii=False).encode() + b"\n")
                    size = sum(map(len, paragraphs))
            if has_text:
                digest = int.from_bytes(hasher.digest()[:8]) >> 1  # SQLite's integers are signed
                yield digest, _chunks(spool, paragraphs)
        if file_ended:
            return


def _between_words(paragraphs: list[str]) -> tuple[list[str], list[str]]:
    """A chunk and the rest. No token goes on from a word into the white space after it."""
    text = "".join(paragraphs)
    chunk = text[: last_break(text, len(text))].rstrip() or text
    return [chunk], [rest] if (rest := text[len(chunk) :]) else []


def _chunks(spool: IO[bytes] | None, last: list[str]) -> Iterator[list[str]]:
    if spool:
        spool.seek(0)
        yield from map(json.loads, spool)
    if last:
        yield last


class SplitShard(NamedTuple):
    texts: list[str]  # each with the space before it, if it had one
    characters: np.ndarray  # [sentences] lengths without that space
    passage_starts: np.ndarray  # [passages] indexes into `texts`
    document_starts: np.ndarray  # [documents] the same, for passages that open a document
    garbled: int


def in_shards(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Their boundaries depend only on the text, and not on the number of workers."""
    shard, size = [], 0
    for passage in passages:
        shard.append(passage)
        size += sum(map(len, passage.paragraphs))
        if size >= SHARD_CHARACTERS:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def split_shard(shard: list[Passage], config: CorpusConfig) -> SplitShard:
    texts: list[str] = []
    starts = np.zeros(len(shard), np.int64)
    for index, passage in enumerate(shard):
        starts[index] = len(texts)
        language = None if passage.layout in ("sentence", "sequence") else config.language
        if passage.as_written:
            texts += split_as_written("".join(passage.paragraphs), language)
        elif passage.layout == "sequence":  # no space comes between its parts
            first, *rest = split_sentences("".join(passage.paragraphs), None)
            texts += [first if passage.opens_document else first.lstrip(), *rest]
        else:
            for paragraph in passage.paragraphs:
                texts += split_sentences(paragraph, language)
    characters = np.array([len(text) - text.startswith(" ") for text in texts], np.int32)
    opens = [passage.opens_document for passage in shard]
    return SplitShard(texts, characters, starts, starts[opens], _count_garbled("".join(texts)))

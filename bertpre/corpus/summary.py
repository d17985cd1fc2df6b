"""What was read, what was guessed, what was left out, and what looks wrong."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from bertpre.corpus.source import Source

_LONGEST_COUNTED = 4096
# UTF-8 that was once read as Windows-1252, and the mark of bytes that an earlier tool lost.
_GARBLED = re.compile("Ã[\xa0-\xbf]|â€|\ufffd")


def count_garbled(text: str) -> int:
    return len(_GARBLED.findall(text)) if any(c in text for c in "Ãâ\ufffd") else 0


class Lengths:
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
    sentence_characters: Lengths = dataclasses.field(default_factory=Lengths)
    document_sentences: Lengths = dataclasses.field(default_factory=Lengths)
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
        single = int(self.document_sentences.counts[1])
        if self.documents == 1:
            yield (
                "The text is one document, so the second half of a random pair comes from far "
                "away in it. If each line or block is a document, use --document_separator=line "
                "or blank_line; for a book, --objective=mlm_sop suits better."
            )
        elif single > 0.5 * self.documents:
            yield (
                f"{single / self.documents:.0%} of the documents have one sentence each, so their "
                "pairs are two halves of a sentence. If the sentences follow on from each other, "
                "use --document_separator=file; if they are unrelated, use --objective=mlm."
            )
        if (repeats := self.dropped.get("duplicate documents", 0)) > 0.25 * self.documents:
            yield f"{repeats:,} documents were repeats, and left out. --keep_duplicates keeps them."
        for reason in ("undecodable bytes", "undecodable lines", "broken lines"):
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
        if self.sentence_characters.describe()["mean"] > 1000:
            yield (
                "Hardly any sentence ends were found, so the text is cut at spaces. Set "
                "--language or, for text that has no sentences, use --objective=mlm."
            )


def warnings_for(facts: dict[str, Any], objective: str) -> list[str]:
    """Those of `CorpusSummary.finish()`, less any that advise the objective that is in use.

    `mlm` also matches the advice to use `mlm_sop`, which is about pairs that it does not have.
    """
    return [x for x in facts["warnings"] if not objective or f"--objective={objective}" not in x]


def describe(facts: dict[str, Any]) -> list[str]:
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

"""Texts for a teacher to label: pieces of a corpus, or crops and joins of the training rows."""

import heapq
import logging
import math
import random
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bertpre.config import CorpusConfig, ReadingConfig
from bertpre.corpus.files import find_files
from bertpre.corpus.reader import Corpus
from bertpre.corpus.sentences import clean, cut_up, split_sentences
from bertpre.corpus.source import Source
from bertpre.dataset.fields import first_rows
from bertpre.dataset.labelled import Labelled, text_key
from bertpre.progress import Progress

log = logging.getLogger(__name__)

# In characters. Each text gets one label, so many short ones teach more than a few long ones.
LONGEST_PIECE = 300
_LONGEST_WORD = 20  # on average; past it, a text has no spaces to crop at


class Unlabelled(NamedTuple):
    files: tuple[str, ...] = ()
    text_columns: Sequence[str] = ()  # of the training file; a table that has them is read by them
    most_seconds: float = math.inf

    def passages(self) -> Iterator[list[str]]:
        """The paragraphs of each."""
        first = Source(find_files(self.files, "unlabeled_file").paths[0], ReadingConfig())
        names = {name for row in first_rows(first) for name in row if not name.isdecimal()}
        column = ",".join(self.text_columns) if names >= set(self.text_columns) else None
        config = CorpusConfig(input_file=self.files, text_column=column or None)
        corpus = Corpus(config, flag="unlabeled_file")
        deadline = time.perf_counter() + self.most_seconds
        with Progress("Sampling") as progress:
            for number, passage in enumerate(corpus.passages(), 1):
                yield list(filter(None, (clean(text)[0] for text in passage.paragraphs)))
                if number % 256 == 0:
                    progress.update(corpus.share_read)
                    if time.perf_counter() > deadline:
                        read = f"{corpus.share_read:.0%}"
                        log.info("--max_minutes leaves time to read %s of --unlabeled_file.", read)
                        return


class MoreText(NamedTuple):
    to_label: list[list[str]]  # columns
    pieces: list[str]  # of the corpus, in random order; the first of them are to be labelled


def more_text(
    train: Labelled, heldout: Labelled, source: Unlabelled, count: int, seed: int, sampled: int = 0
) -> MoreText:
    """Up to `count` rows and `sampled` pieces. Held-out texts are left out, and counted."""
    rng, banned, dropped = random.Random(seed), set(heldout.text_keys()), set[str]()

    def is_allowed(*texts: str) -> bool:
        if (key := "\t".join(map(text_key, texts))) in banned:
            dropped.add(key)
        return key not in banned

    sample = list[str]()
    if source.files and len(train.texts) == 2:
        log.warning("--unlabeled_file holds no pairs, so crops of the training rows are used.")
    elif source.files:
        lengths = [min(len(text), LONGEST_PIECE) for text in train.texts[0]]
        passages = (x for x in source.passages() if len(x) == 1 or is_allowed(" ".join(x)))
        paragraphs = (text for passage in passages for text in passage if is_allowed(text))
        pieces = (x for text in paragraphs for x in _pieces(text, lengths, rng) if is_allowed(x))
        sample = _sample(pieces, max(count, sampled), seed)
    rows: list[tuple[str, ...]] = [(text,) for text in sample[:count]]
    from_files, originals = len(rows), list(zip(*train.texts, strict=True))
    crops = (_crop_or_join(originals, rng) for _ in range(min(count - len(rows), 10 * len(train))))
    rows += (row for row in dict.fromkeys(crops) if is_allowed(*row))
    log.info(
        "To label: %s texts of --unlabeled_file, and %s crops and joins of the training rows. "
        "Left out, since they match a held-out row: %s.",
        f"{from_files:,}", f"{len(rows) - from_files:,}", f"{len(dropped):,}",
    )  # fmt: skip
    return MoreText([[row[column] for row in rows] for column in range(len(train.texts))], sample)


def _sample(texts: Iterable[str], count: int, seed: int) -> list[str]:
    """Distinct texts, in bounded memory."""

    def first(kept: set[str]) -> list[str]:
        return heapq.nsmallest(count, kept, key=lambda x: (zlib.crc32(x.encode(), seed), x))

    kept = set[str]()
    for text in texts:
        kept.add(text)
        if len(kept) > 2 * count:
            kept = set(first(kept))
    return first(kept)


def _pieces(paragraph: str, lengths: list[int], rng: random.Random) -> Iterator[str]:
    """Runs of sentences, up to about one of these lengths."""
    if len(paragraph) <= (wanted := rng.choice(lengths)) or len(paragraph) < 100:
        yield paragraph
        return
    piece = ""
    for sentence in split_sentences(paragraph, "en"):
        if len(piece := piece + sentence) >= wanted / 2:
            yield from (x.strip() for x in cut_up(piece, max(100, 3 * wanted)))
            piece, wanted = "", rng.choice(lengths)
    if piece.strip():
        yield piece.strip()


def _crop(text: str, rng: random.Random) -> str:
    has_spaces = len(text) < _LONGEST_WORD * (text.count(" ") + 1)
    units = text.split() if has_spaces else list(text)
    fraction = rng.uniform(0.2, 0.9) * min(1, LONGEST_PIECE / max(1, len(text)))
    size = min(len(units), max(1, round(fraction * len(units))))
    start = rng.randrange(len(units) - size + 1)
    return (" " if has_spaces else "").join(units[start : start + size])


def _crop_or_join(rows: list[tuple[str, ...]], rng: random.Random) -> tuple[str, ...]:
    row, other = rng.choice(rows), rng.choice(rows)
    if len(row) == 2:  # some pairs get the second text of another
        return _crop(row[0], rng), _crop(row[1] if rng.random() < 0.7 else other[1], rng)
    if rng.random() < 0.5:
        return (_crop(row[0], rng),)
    return (f"{_crop(row[0], rng)} {_crop(other[0], rng)}",)

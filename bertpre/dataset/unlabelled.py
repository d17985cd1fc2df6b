"""Texts for a teacher to label: pieces of a corpus, or crops and joins of the training rows."""

import heapq
import logging
import random
import zlib
from collections.abc import Iterator

from bertpre.config import CorpusConfig
from bertpre.corpus.reader import Corpus
from bertpre.corpus.sentences import clean, cut_up, split_sentences
from bertpre.dataset.labelled import Labelled, text_key
from bertpre.progress import Progress

log = logging.getLogger(__name__)

_LONGEST_WORD = 20  # on average; past it, a text has no spaces to crop at


def texts_to_label(
    train: Labelled, heldout: Labelled, files: tuple[str, ...], count: int, seed: int
) -> list[list[str]]:
    """Columns of up to `count` rows. Those that match a held-out row are left out, and counted."""
    rng, banned, dropped = random.Random(seed), set(heldout.text_keys()), set[str]()

    def is_allowed(*texts: str) -> bool:
        if (key := "\t".join(map(text_key, texts))) in banned:
            dropped.add(key)
        return key not in banned

    rows: list[tuple[str, ...]] = []
    if files and len(train.texts) == 2:
        log.warning("--unlabeled_file holds no pairs, so crops of the training rows are used.")
    elif files:
        lengths = [len(text) for text in train.texts[0]]
        paragraphs = filter(is_allowed, _paragraphs(files))
        pieces = (x for text in paragraphs for x in _pieces(text, lengths, rng) if is_allowed(x))
        sample = heapq.nsmallest(count, pieces, key=lambda text: zlib.crc32(text.encode(), seed))
        rows = [(text,) for text in dict.fromkeys(sample)]
    from_files, originals = len(rows), list(zip(*train.texts, strict=True))
    crops = (_crop_or_join(originals, rng) for _ in range(min(count - len(rows), 10 * len(train))))
    rows += (row for row in dict.fromkeys(crops) if is_allowed(*row))
    log.info(
        "To label: %s texts of --unlabeled_file, and %s crops and joins of the training rows. "
        "Left out, since they match a held-out row: %s.",
        f"{from_files:,}", f"{len(rows) - from_files:,}", f"{len(dropped):,}",
    )  # fmt: skip
    return [[row[column] for row in rows] for column in range(len(train.texts))]


def _paragraphs(files: tuple[str, ...]) -> Iterator[str]:
    corpus = Corpus(CorpusConfig(input_file=files))
    with Progress("Sampling") as progress:
        for number, passage in enumerate(corpus.passages()):
            yield from filter(None, (clean(text)[0] for text in passage.paragraphs))
            if number % 256 == 0:
                progress.update(corpus.share_read)


def _pieces(paragraph: str, lengths: list[int], rng: random.Random) -> Iterator[str]:
    """Runs of sentences, up to about as long as the training rows are."""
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
    size = min(len(units), max(1, round(rng.uniform(0.2, 0.9) * len(units))))
    start = rng.randrange(len(units) - size + 1)
    return (" " if has_spaces else "").join(units[start : start + size])


def _crop_or_join(rows: list[tuple[str, ...]], rng: random.Random) -> tuple[str, ...]:
    row, other = rng.choice(rows), rng.choice(rows)
    if len(row) == 2:  # some pairs get the second text of another
        return _crop(row[0], rng), _crop(row[1] if rng.random() < 0.7 else other[1], rng)
    if rng.random() < 0.5:
        return (_crop(row[0], rng),)
    return (f"{_crop(row[0], rng)} {_crop(other[0], rng)}",)

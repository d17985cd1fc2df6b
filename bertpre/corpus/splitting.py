"""Gathers passages into shards, and splits a shard into sentences."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bertpre.config import CorpusConfig
from bertpre.corpus.reader import Passage
from bertpre.corpus.sentences import split_sentences
from bertpre.corpus.summary import count_garbled

SHARD_CHARACTERS = 1 << 20


class Sentences(NamedTuple):
    texts: list[str]  # each with the space before it, if it had one
    characters: np.ndarray  # [sentences] lengths without that space
    passage_starts: np.ndarray  # [passages] indexes into `texts`
    document_starts: np.ndarray  # [documents] the same, for passages that open a document
    garbled: int


def shards(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Shard boundaries depend only on the text, and not on the number of workers."""
    shard, size = [], 0
    for passage in passages:
        shard.append(passage)
        size += sum(map(len, passage.paragraphs))
        if size >= SHARD_CHARACTERS:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def split_shard(shard: list[Passage], config: CorpusConfig) -> Sentences:
    texts: list[str] = []
    starts = np.zeros(len(shard), np.int64)
    for index, passage in enumerate(shard):
        starts[index] = len(texts)
        language = None if passage.is_split else config.language
        for paragraph in passage.paragraphs:
            texts += split_sentences(paragraph, language)
    characters = np.array([len(text) - text.startswith(" ") for text in texts], np.int32)
    opens = [passage.opens_document for passage in shard]
    return Sentences(texts, characters, starts, starts[opens], count_garbled("".join(texts)))

"""How much text a run has: counted in its token store, or estimated before there is one."""

from collections.abc import Sequence

import numpy as np

from bertpre.config import CorpusConfig, VocabConfig
from bertpre.config.resolve import DataSize
from bertpre.dataset.store import Store
from bertpre.errors import UserError
from bertpre.read.corpus import Corpus

BYTES_PER_TOKEN = 4.1  # of UTF-8; English gives 3.9 and Korean 4.3, with 8,192 ids
_SAMPLE_BYTES = 1 << 23


def typical_document(documents: np.ndarray) -> int:
    """The length of the document that the median token is in. `documents` are offsets, from 0."""
    lengths = np.sort(np.diff(documents, prepend=0))
    return int(lengths[lengths.cumsum().searchsorted(documents[-1] / 2)])


def estimated_size(corpus: CorpusConfig, vocab: VocabConfig) -> DataSize:
    sources, is_char = Corpus(corpus).sources(), vocab.vocab_type == "char"
    sizes = [_sampled_size(x, _SAMPLE_BYTES / len(sources), is_char) for x in sources]
    return _joint_size(vocab.vocab_size, sizes, corpus.shares)


def _sampled_size(corpus: Corpus, sample_bytes: float, is_char: bool) -> tuple[int, int]:
    """Its tokens, and those of its typical document."""
    ends, read = [0], 1.0  # in bytes; as a fraction
    for passage in corpus.passages():
        ends += ends[-1:] * passage.opens_document
        ends[-1] += sum(len(x if is_char else x.encode()) for x in passage.paragraphs)
        if ends[-1] > sample_bytes and corpus.share_read:
            read = corpus.share_read
            break
    documents = np.array(ends) / (1 if is_char else BYTES_PER_TOKEN)
    return max(1, round(documents[-1] / read)), typical_document(documents)


def size_of(store: Store, shares: Sequence[float] = ()) -> DataSize:
    offsets, sizes = store.train.documents, list[tuple[int, int]]()
    for start, end in store.spans("train") if shares else [(0, len(store.train.tokens))]:
        if start == end:
            raise UserError(
                f"Entry {len(sizes) + 1} of --input_file has no text of its own to train on: it "
                "is empty, or repeats other files. Leave it out, with its weight."
            )
        own = offsets[offsets.searchsorted(start) : offsets.searchsorted(end, "right")]
        sizes.append((end - start, typical_document(own - start)))
    return _joint_size(len(store.counts), sizes, shares)


def _joint_size(vocab_size: int, sizes: list[tuple[int, int]], shares: Sequence[float]) -> DataSize:
    tokens, typicals = zip(*sizes, strict=True)
    typical = int(np.quantile(typicals, 0.5, weights=shares or None, method="inverted_cdf"))
    return DataSize(
        vocab_size, sum(tokens), typical_document=typical, sources=tokens if shares else ()
    )

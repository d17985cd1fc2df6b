"""Builds the token store: shards first, then the held-out split and one file for each part."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bertpre.config import CorpusConfig
from bertpre.corpus.fingerprint import Fingerprint, difference
from bertpre.corpus.reader import Corpus
from bertpre.dataset.shards import Shard, read_shard, write_shards
from bertpre.dataset.store import FORMAT_VERSION, TextWriter, seal
from bertpre.errors import UserError
from bertpre.storage import new_folder, read_record, remove_folder, write_record
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HELDOUT_FRACTION = 0.05
_MOST_HELDOUT_TOKENS = 250_000
_READER_VERSION = 2  # raised when the same files give other shards, so that none are mixed
_BUCKETS = 1 << 18  # documents are held out by digest, so that copies stay on one side


def prepare_store(
    config: CorpusConfig,
    tokenizer: Tokenizer,
    folder: Path,
    made_from: Fingerprint,
    hold_out: bool = True,
) -> None:
    work = _shard_folder(folder, made_from)
    corpus = Corpus(config)
    train_paths = write_shards(corpus, config, tokenizer, work / "train")
    heldout_paths = []
    if config.eval_file:
        heldout_corpus = Corpus(config, heldout=True)
        heldout_paths = write_shards(heldout_corpus, config, tokenizer, work / "heldout")
    sizes = _bucket_sizes(train_paths, corpus)
    if not sizes.any():
        raise UserError("--input_file holds nothing that the vocabulary has a token for.")
    splits = hold_out and not heldout_paths
    buckets = _choose_buckets(sizes) if splits else np.zeros(_BUCKETS, bool)
    # With no document to spare, the end of the text is held out.
    by_document = not splits or buckets.any()
    train_limit = sizes.sum() - (0 if by_document else _heldout_target(sizes))

    with new_folder(folder) as building:
        with (
            TextWriter(building, "train", len(tokenizer)) as train,
            TextWriter(building, "heldout", len(tokenizer)) as heldout,
        ):
            for shard in map(read_shard, train_paths):
                held = buckets[_per_sentence(shard, shard.digests % _BUCKETS)]
                if not by_document:
                    starts = train.size + heldout.size + np.cumsum(shard.lengths) - shard.lengths
                    held = (starts + shard.lengths > train_limit) & (starts > 0)
                _append(train, shard, ~held)
                _append(heldout, shard, held)
            for shard in map(read_shard, heldout_paths):
                _append(heldout, shard, np.ones(len(shard.lengths), bool))
        facts: dict[str, Any] = {
            "made_from": made_from,
            "corpus": corpus.summary.finish(),
            "heldout_by": "eval_file" if heldout_paths else "document" if by_document else "end",
        }
        if heldout_paths:
            facts["heldout_dropped"] = heldout_corpus.summary.dropped
        seal(building, train.counts, facts)
    shutil.rmtree(work)


def _shard_folder(folder: Path, made_from: Fingerprint) -> Path:
    work = folder.with_name(f"{folder.name}.shards")
    record = work / "record.json"
    made_from = made_from | {"reader": _READER_VERSION}
    try:
        is_same = not difference(read_record(record, FORMAT_VERSION, ""), made_from)
    except UserError:  # missing or damaged, and shards can always be made again
        is_same = False
    if is_same:
        log.info("Keeping %d finished shards", len(list(work.glob("*/*.npz"))))
    else:
        remove_folder(work)
        work.mkdir(parents=True)
        write_record(record, FORMAT_VERSION, made_from)
    return work


def _per_sentence(shard: Shard, per_passage: np.ndarray) -> np.ndarray:
    return np.repeat(per_passage, np.diff(shard.passage_starts, append=len(shard.lengths)))


def _bucket_sizes(paths: Iterable[Path], corpus: Corpus) -> np.ndarray:
    """[buckets] in tokens. The same pass counts sentences into the corpus's summary."""
    sizes = np.zeros(_BUCKETS, np.int64)
    for shard in map(read_shard, paths):
        passage_tokens = np.add.reduceat(shard.lengths, shard.passage_starts, dtype=np.int64)
        np.add.at(sizes, shard.digests % _BUCKETS, passage_tokens)
        corpus.summary.count_sentences(shard.characters, shard.document_starts)
        corpus.summary.garbled += int(shard.garbled)
    return sizes


def _heldout_target(sizes: np.ndarray) -> float:
    return min(_HELDOUT_FRACTION * sizes.sum(), _MOST_HELDOUT_TOKENS)


def _choose_buckets(sizes: np.ndarray) -> np.ndarray:
    """[buckets] True for those held out. None are, if each is too much of the text to spare."""
    target, total = _heldout_target(sizes), 0
    chosen = np.zeros(_BUCKETS, bool)
    for bucket in np.flatnonzero(sizes):
        if total >= target:
            break
        if total + sizes[bucket] <= 1.5 * target:
            chosen[bucket] = True
            total += sizes[bucket]
    if total < target / 2:  # few documents, all long: take the shortest of them
        smallest = np.where(chosen | (sizes == 0), sizes.sum() + 1, sizes).argmin()
        if total + sizes[smallest] > min(0.4 * sizes.sum(), 8 * _MOST_HELDOUT_TOKENS):
            return np.zeros(_BUCKETS, bool)
        chosen[smallest] = True
    return chosen


def _append(writer: TextWriter, shard: Shard, wanted: np.ndarray) -> None:
    """Appends the `wanted` sentences, less any for which the tokenizer gave no token."""
    wanted = wanted & (shard.lengths > 0)
    if not wanted.any():
        return
    document = np.searchsorted(shard.document_starts, np.flatnonzero(wanted), side="right")
    opens_document = np.diff(document, prepend=0) > 0
    opens_document[0] |= writer.size == 0
    tokens = shard.tokens[np.repeat(wanted, shard.lengths)]
    writer.append(tokens, shard.lengths[wanted], opens_document)

"""Builds the token store: shards on every core, then the held-out split and its files."""

import collections
import contextlib
import io
import itertools
import logging
import os
import shutil
import signal
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import loky
import numpy as np

from bertpre import storage
from bertpre.config import CorpusConfig
from bertpre.dataset.store import TextWriter, seal_store, token_dtype
from bertpre.errors import UserError
from bertpre.progress import Progress
from bertpre.read.corpus import SHARD_CHARACTERS, Corpus, Passage, in_shards, split_shard
from bertpre.read.files import Fingerprint, difference
from bertpre.storage import new_folder, read_record, remove_folder, write_file, write_record
from bertpre.vocab import Tokenizer

log = logging.getLogger(__name__)

_BYTES_WORTH_A_POOL = 3 * SHARD_CHARACTERS
_worker_arguments: list[tuple[CorpusConfig, Tokenizer]] = []  # sent once, and only to workers
_HELDOUT_FRACTION = 0.05
_MOST_HELDOUT_TOKENS = 250_000
_READER_VERSION = 6  # raised when the same files give other shards, so that none are mixed
_BUCKETS = 1 << 18  # documents are held out by digest, so that copies stay on one side


class Shard(NamedTuple):
    tokens: np.ndarray  # [tokens]
    lengths: np.ndarray  # [sentences] in tokens
    characters: np.ndarray  # [sentences]
    passage_starts: np.ndarray  # [passages] indexes of sentences
    document_starts: np.ndarray  # [documents] likewise
    digests: np.ndarray  # [passages] of each passage's document
    entries: np.ndarray  # [passages] of --input_file
    garbled: np.ndarray  # []


def _tokenize_shard(passages: list[Passage], config: CorpusConfig, tokenizer: Tokenizer) -> Shard:
    sentences = split_shard(passages, config)
    if passages[0].as_written:
        edges = itertools.pairwise([*sentences.passage_starts, len(sentences.texts)])
        ids, lengths = tokenizer.encode_documents([sentences.texts[a:b] for a, b in edges])
    else:
        ids, lengths = tokenizer.encode_corpus(sentences.texts)
    return Shard(
        ids.astype(token_dtype(len(tokenizer))),
        lengths.astype(np.int32),
        sentences.characters,
        sentences.passage_starts,
        sentences.document_starts,
        np.array([passage.digest for passage in passages], np.int64),
        np.array([passage.entry for passage in passages], np.int32),
        np.array(sentences.garbled),
    )


def _read_shard(path: Path) -> Shard:
    with np.load(path) as arrays:
        return Shard(**arrays)


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _write_shard(
    path: Path, passages: list[Passage], config: CorpusConfig, tokenizer: Tokenizer
) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **_tokenize_shard(passages, config, tokenizer)._asdict())
    write_file(path, buffer.getvalue())


def _start_worker(config: CorpusConfig, tokenizer: Tokenizer, parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=end_with_parent, daemon=True).start()
    _worker_arguments.append((config, tokenizer))


def _work(path: Path, passages: list[Passage]) -> None:
    _write_shard(path, passages, *_worker_arguments[0])


@contextlib.contextmanager
def _writer(
    workers: int, config: CorpusConfig, tokenizer: Tokenizer
) -> Iterator[Callable[[Path, list[Passage]], None]]:
    """A function that has a shard written. Few shards wait at a time, which bounds memory."""
    if workers == 1:
        yield lambda path, passages: _write_shard(path, passages, config, tokenizer)
        return
    waiting: collections.deque[Future[None]] = collections.deque()
    with loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(config, tokenizer, os.getpid()),
        env={"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
    ) as pool:

        def submit(path: Path, passages: list[Passage]) -> None:
            waiting.append(pool.submit(_work, path, passages))
            while len(waiting) > 3 * workers:
                waiting.popleft().result()

        yield submit
        for future in waiting:
            future.result()


def _write_shards(
    corpus: Corpus, config: CorpusConfig, tokenizer: Tokenizer, folder: Path
) -> list[Path]:
    """The caller sees to it that any shards in `folder` came from the same input."""
    folder.mkdir(parents=True, exist_ok=True)
    cores = loky.cpu_count() if corpus.size > _BYTES_WORTH_A_POOL else 1
    paths = []
    with (
        _writer(config.num_workers or cores, config, tokenizer) as write,
        Progress("Tokenizing") as progress,
    ):
        for index, passages in enumerate(in_shards(corpus.passages())):
            paths.append(folder / f"{index:06d}.npz")
            if not _is_whole(paths[-1]):
                write(paths[-1], passages)
            progress.update(corpus.share_read, f"{corpus.summary.documents:,} documents")
    return paths


def prepare_store(
    config: CorpusConfig,
    tokenizer: Tokenizer,
    folder: Path,
    made_from: Fingerprint,
    hold_out: bool = True,
) -> None:
    work = _shard_folder(folder, made_from)
    corpus = Corpus(config, as_written=tokenizer.keeps_white_space)
    train_paths = _write_shards(corpus, config, tokenizer, work / "train")
    heldout_paths = []
    if config.eval_file:
        heldout_corpus = Corpus(config, heldout=True, as_written=tokenizer.keeps_white_space)
        heldout_paths = _write_shards(heldout_corpus, config, tokenizer, work / "heldout")
    # Each source of a mixture has held-out text of its own. Otherwise the entries are one group.
    is_mixed = "input_weights" in made_from
    group_of = np.arange(len(corpus.entries)) * is_mixed
    sizes = _bucket_sizes(train_paths, corpus, group_of)  # [groups, buckets]
    if not sizes.any():
        raise UserError("--input_file holds nothing that the vocabulary has a token for.")
    splits = hold_out and (is_mixed or not heldout_paths)
    buckets = np.array([_choose_buckets(own) & splits for own in sizes])
    # With no document to spare, the end of the text is held out.
    by_end, totals = splits & ~buckets.any(axis=1), sizes.sum(axis=1)
    train_limits = totals - by_end * np.array([_heldout_target(own) for own in sizes])
    if config.keep_duplicates:  # so two sources may hold one document
        buckets[~by_end] = buckets.any(axis=0)

    with new_folder(folder) as building:
        with (
            TextWriter(building, "train", len(tokenizer)) as train,
            TextWriter(building, "heldout", len(tokenizer)) as heldout,
        ):
            for shard in map(_read_shard, train_paths):
                groups = _per_sentence(shard, group_of[shard.entries])
                held = buckets[groups, _per_sentence(shard, shard.digests % _BUCKETS)]
                ends = train.size + heldout.size + np.cumsum(shard.lengths)
                ends -= (totals.cumsum() - totals)[groups]  # from the start of its group
                held |= (ends > train_limits[groups]) & (ends > shard.lengths)
                _append(train, shard, ~held)
                _append(heldout, shard, held)
            sources = [
                {"files": len(paths), "train": train.sizes[n], "heldout": heldout.sizes[n]}
                for n, paths in enumerate(corpus.entries)
            ]
            for shard in map(_read_shard, heldout_paths):
                _append(heldout, shard, np.ones(len(shard.lengths), bool))
        facts: dict[str, Any] = {
            "made_from": made_from,
            "corpus": corpus.facts(),
            "heldout_by": "eval_file" if heldout_paths else "end" if by_end.any() else "document",
            "sources": sources,
        }
        if heldout_paths:
            facts["heldout_dropped"] = heldout_corpus.summary.dropped
        seal_store(building, train.counts, facts)
    shutil.rmtree(work)


def _shard_folder(folder: Path, made_from: Fingerprint) -> Path:
    work = folder.with_name(f"{folder.name}.shards")
    record = work / storage.RECORD
    made_from = made_from | {"reader": _READER_VERSION}
    try:
        is_same = not difference(read_record(record, _READER_VERSION, ""), made_from)
    except UserError:  # missing or damaged, and shards can always be made again
        is_same = False
    if is_same:
        log.info("Keeping %d finished shards", len(list(work.glob("*/*.npz"))))
    else:
        remove_folder(work)
        work.mkdir(parents=True)
        write_record(record, _READER_VERSION, made_from)
    return work


def _per_sentence(shard: Shard, per_passage: np.ndarray) -> np.ndarray:
    return np.repeat(per_passage, np.diff(shard.passage_starts, append=len(shard.lengths)))


def _bucket_sizes(paths: Iterable[Path], corpus: Corpus, group_of: np.ndarray) -> np.ndarray:
    """[groups, buckets] in tokens. The same pass counts sentences into the corpus's summary."""
    sizes = np.zeros((group_of[-1] + 1, _BUCKETS), np.int64)
    for shard in map(_read_shard, paths):
        passage_tokens = np.add.reduceat(shard.lengths, shard.passage_starts, dtype=np.int64)
        np.add.at(sizes, (group_of[shard.entries], shard.digests % _BUCKETS), passage_tokens)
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
    entries, lengths = _per_sentence(shard, shard.entries)[wanted], shard.lengths[wanted]
    opens_document[0] |= not writer.sizes[entries[0]]
    writer.sizes.update(dict(enumerate(np.bincount(entries, lengths).astype(int).tolist())))
    writer.append(shard.tokens[np.repeat(wanted, shard.lengths)], lengths, opens_document)

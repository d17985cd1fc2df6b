"""Tokenizes a corpus into shard files on every core, keeping those that are already there."""

import collections
import contextlib
import io
import itertools
import os
import signal
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import loky
import numpy as np

from bertpre.config import CorpusConfig
from bertpre.corpus.reader import Corpus, Passage
from bertpre.corpus.splitting import SHARD_CHARACTERS, shards, split_shard
from bertpre.dataset.store import token_dtype
from bertpre.progress import Progress
from bertpre.storage import write_file
from bertpre.vocab.tokenizer import Tokenizer

_BYTES_WORTH_A_POOL = 3 * SHARD_CHARACTERS


class Shard(NamedTuple):
    tokens: np.ndarray  # [tokens]
    lengths: np.ndarray  # [sentences] in tokens
    characters: np.ndarray  # [sentences]
    passage_starts: np.ndarray  # [passages] indexes of sentences
    document_starts: np.ndarray  # [documents] likewise
    digests: np.ndarray  # [passages] of each passage's document
    garbled: np.ndarray  # []


def tokenize_shard(passages: list[Passage], config: CorpusConfig, tokenizer: Tokenizer) -> Shard:
    sentences = split_shard(passages, config)
    ids, lengths = tokenizer.encode_corpus(sentences.texts)
    return Shard(
        ids.astype(token_dtype(len(tokenizer))),
        lengths.astype(np.int32),
        sentences.characters,
        sentences.passage_starts,
        sentences.document_starts,
        np.array([passage.digest for passage in passages], np.int64),
        np.array(sentences.garbled),
    )


def read_shard(path: Path) -> Shard:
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
    np.savez(buffer, **tokenize_shard(passages, config, tokenizer)._asdict())
    write_file(path, buffer.getvalue())


_worker_arguments: list[tuple[CorpusConfig, Tokenizer]] = []  # sent once, and only to workers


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


def write_shards(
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
        for index, passages in zip(itertools.count(), shards(corpus.passages())):
            paths.append(folder / f"{index:06d}.npz")
            if not _is_whole(paths[-1]):
                write(paths[-1], passages)
            progress.update(corpus.share_read, f"{corpus.summary.documents:,} documents")
    return paths

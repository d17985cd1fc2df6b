"""The token store: ids with sentence and document offsets, memory-mapped."""

import collections
import contextlib
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from bertpre import migrate, storage
from bertpre.errors import UserError
from bertpre.read.corpus import corpus_warnings, describe_corpus
from bertpre.vocab import Tokenizer

FORMAT_VERSION = 2
_PARTS = ("tokens", "sentences", "documents")
_FIX = "Delete that folder, and run `bertpre prepare` to make it again."


@dataclasses.dataclass(frozen=True)
class Text:
    """Tokenized documents, end to end."""

    tokens: np.ndarray  # [tokens]
    sentences: np.ndarray  # [sentences + 1] offsets into `tokens`; the last is their number
    documents: np.ndarray  # [documents + 1] likewise

    def spread_sentences(self, count: int) -> list[np.ndarray]:
        """The ids of up to `count` sentences, evenly spread."""
        last = len(self.sentences) - 2
        chosen = np.unique(np.linspace(0, last, count if last >= 0 else 0, dtype=int))
        return [self.tokens[slice(*self.sentences[i : i + 2])].astype(int) for i in chosen]


@dataclasses.dataclass(frozen=True)
class Store:
    train: Text
    heldout: Text
    counts: np.ndarray  # [vocabulary] of each id in `train`
    record: dict[str, Any]

    def spans(self, split: str) -> list[tuple[int, int]]:
        """Where the tokens of each entry of --input_file are. Those of --eval_file follow."""
        whole = {"train": len(self.train.tokens), "heldout": 0}  # if the entries are not recorded
        sizes = (source[split] for source in self.record.get("sources", [whole]))
        return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


class TextWriter(contextlib.ExitStack):
    """Appends to one split's files. The last offsets are written on leaving the block."""

    def __init__(self, folder: Path, split: str, vocab_size: int) -> None:
        super().__init__()
        self._files = {x: self.enter_context((folder / f"{split}.{x}").open("wb")) for x in _PARTS}
        self._dtype = token_dtype(vocab_size)
        self.counts = np.zeros(vocab_size, np.int64)
        self.size = 0
        self.sizes: collections.Counter[int] = collections.Counter()  # by entry of --input_file
        self.callback(self._close_offsets)

    def append(self, tokens: np.ndarray, lengths: np.ndarray, opens_document: np.ndarray) -> None:
        """`lengths` and `opens_document` have an entry for each sentence."""
        starts = (self.size + np.cumsum(lengths, dtype=np.int64) - lengths).astype("<i8")
        self._files["tokens"].write(tokens.astype(self._dtype).tobytes())
        self._files["sentences"].write(starts.tobytes())
        self._files["documents"].write(starts[opens_document].tobytes())
        self.counts += np.bincount(tokens, minlength=len(self.counts))
        self.size += len(tokens)

    def _close_offsets(self) -> None:
        for part in ("sentences", "documents"):
            self._files[part].write(np.array([self.size], "<i8").tobytes())


def seal_store(folder: Path, counts: np.ndarray, facts: dict[str, Any]) -> None:
    (folder / "train.counts").write_bytes(counts.astype("<i8").tobytes())
    storage.seal(folder, FORMAT_VERSION, {"token_dtype": token_dtype(len(counts)), **facts})


def read_store_record(folder: Path) -> dict[str, Any]:
    return storage.read_record(folder / storage.RECORD, FORMAT_VERSION, _FIX, migrate.store)


def store_made_from(folder: Path) -> dict[str, Any]:
    """Empty where there is no store."""
    return read_store_record(folder)["made_from"] if (folder / storage.RECORD).exists() else {}


def open_store(folder: Path, check: tuple[str, ...] = ("train", "heldout")) -> Store:
    """Checks every byte of the splits in `check` against the record first."""
    record = read_store_record(folder)
    checked = {name: sha256 for name, sha256 in record["files"].items() if name.startswith(check)}
    storage.check_files(folder, checked, _FIX)

    def mapped(name: str, dtype: str) -> np.ndarray:
        path = folder / name
        if not path.is_file():
            raise UserError(f"{path} is missing. {_FIX}")
        if not path.stat().st_size:  # an empty file cannot be mapped
            return np.zeros(0, dtype)
        return np.asarray(np.memmap(path, dtype, mode="r"))

    def text(split: str) -> Text:
        dtypes = (record["token_dtype"], "<i8", "<i8")
        return Text(*(mapped(f"{split}.{x}", t) for x, t in zip(_PARTS, dtypes, strict=True)))

    return Store(text("train"), text("heldout"), mapped("train.counts", "<i8"), record)


def describe_store(store: Store) -> list[str]:
    train, heldout, size = len(store.train.tokens), len(store.heldout.tokens), len(store.counts)
    dropped = store.record.get("heldout_dropped", {})
    return [
        *describe_corpus(store.record["corpus"]),
        f"{train:,} tokens to train on, {heldout:,} held out, a vocabulary of {size:,}",
        *(f"  left out of --eval_file: {reason}: {count:,}" for reason, count in dropped.items()),
    ]


def store_warnings(store: Store, tokenizer: Tokenizer, objective: str) -> list[str]:
    warnings = corpus_warnings(store.record["corpus"], objective)
    heldout, heldout_by = len(store.heldout.tokens), store.record["heldout_by"]
    if not heldout:
        warnings.append(
            "The text is too short to hold any out, so there are only training scores. Add text, "
            "or name an --eval_file."
        )
    elif heldout_by == "end":
        text = "a source" if "input_weights" in store.record["made_from"] else "the text"
        warnings.append(f"No whole document could be spared, so the end of {text} is held out.")
    elif heldout_by == "document" and heldout > 0.2 * len(store.train.tokens):
        warnings.append(
            "The documents are few, so much text is held out. Name a small --eval_file."
        )
    fractions = store.counts / store.counts.sum()
    if (unknown := fractions[tokenizer.special.unk]) > 0.005:
        warnings.append(f"{unknown:.1%} of the tokens are unknown to the vocabulary. Use another.")
    if (in_bytes := fractions[tokenizer.is_byte].sum()) > 0.15:
        warnings.append(
            f"{in_bytes:.0%} of the tokens are single bytes. A larger vocabulary, or one made for "
            "this language, would learn faster."
        )
    return warnings

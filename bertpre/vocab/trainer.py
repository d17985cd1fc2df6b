"""Trains a SentencePiece model on a seeded, bounded sample of the corpus."""

import collections
import hashlib
import heapq
import io
import logging
from collections.abc import Iterable, Iterator

import numpy as np
import sentencepiece

from bertpre.config.resolved import Vocabulary
from bertpre.corpus.sentences import cut_up
from bertpre.errors import UserError
from bertpre.vocab.normalize import normalize
from bertpre.vocab.spiece import with_turkish_casing

log = logging.getLogger(__name__)

_CONTROL_PIECES = ["[MASK]", "[CLS]", "[SEP]", "[SEG_A]", "[SEG_B]"]  # ids 4 to 8
_FIXED_PIECES = 4 + len(_CONTROL_PIECES) + 256  # with <pad>, <s>, </s>, <unk> and the bytes
SMALLEST_SIZE = _FIXED_PIECES + 2  # a space and one character
LARGEST_SIZE = 10_000_000
_SAMPLE_CHARACTERS_PER_PIECE = 600
_LONGEST_LINE = 1000  # the trainer skips lines over 4,192 bytes
_COVERAGE = 0.9995


def check_size(size: int) -> None:
    if size < SMALLEST_SIZE:
        raise UserError(
            f"--vocab_size={size} is too small: special tokens and bytes take {_FIXED_PIECES} "
            f"ids. The smallest possible is {SMALLEST_SIZE}."
        )
    if size > LARGEST_SIZE:
        raise UserError(
            f"--vocab_size={size} is too large. The largest possible is {LARGEST_SIZE}, and "
            "BERT's own is 30522."
        )


def sample_lines(paragraphs: Iterable[str], characters: int, seed: int) -> list[str]:
    """The distinct lines with the smallest seeded hashes, so neither order nor repeats matter."""
    heap: list[tuple[int, str]] = []  # the largest hash on top
    kept: set[int] = set()
    size, limit, salt = 0, 1 << 64, seed.to_bytes(4)
    for paragraph in paragraphs:
        for line in cut_up(paragraph, _LONGEST_LINE):
            rank = int.from_bytes(hashlib.sha1(salt + line.encode()).digest()[:8])
            if rank >= limit or rank in kept:
                continue
            heapq.heappush(heap, (-rank, line))
            kept.add(rank)
            size += len(line)
            while size > characters and len(heap) > 1:
                negated, dropped = heapq.heappop(heap)
                kept.remove(limit := -negated)
                size -= len(dropped)
    return [line for _, line in sorted(heap)]


def _rare_characters(lines: list[str], size: int) -> list[str]:
    """Those left to bytes. SentencePiece's own coverage cannot go low enough for a small size."""
    counts: collections.Counter[str] = collections.Counter()
    for start in range(0, len(lines), 1000):
        text = "".join(lines[start : start + 1000]).replace(" ", "")
        codes, times = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_counts=True)
        counts.update(dict(zip(map(chr, codes), times.tolist(), strict=True)))
    if not counts:
        raise UserError("--input_file holds only spaces. Name files that hold text.")
    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    covered = np.cumsum([counts[character] for character in ranked]) / counts.total()
    wanted = int(np.searchsorted(covered, _COVERAGE)) + 1
    room = max(1, (size - _FIXED_PIECES - 1) * 3 // 4)
    if wanted > room:
        log.warning(
            "--vocab_size=%d has room for %d of the text's %d common characters. The others, "
            "%.1f%% of the text, are spelled in bytes; --vocab_size=%d would hold them all.",
            size, room, wanted, 100 * (1 - covered[room - 1]), _FIXED_PIECES + 2 * wanted,
        )  # fmt: skip
    return ranked[min(wanted, room) :]


def _without(lines: list[str], rare: list[str]) -> Iterator[str]:
    """Each distinct line, with the rare characters left out."""
    table = dict.fromkeys(map(ord, rare), " ")
    yield from filter(None, dict.fromkeys(line.translate(table).strip() for line in lines))


def train_vocabulary(
    paragraphs: Iterable[str], config: Vocabulary, seed: int, turkish: bool = False
) -> bytes:
    """The content of spiece.model. With `turkish`, the lower case of I is ı."""
    size = config.vocab_size
    check_size(size)
    characters = config.vocab_sample_characters or _SAMPLE_CHARACTERS_PER_PIECE * max(size, 4000)
    sample = sample_lines(paragraphs, characters, seed)
    lines = [normalize(line, config.do_lower_case, turkish) for line in sample]
    log.info("Learning %s tokens from %s characters", f"{size:,}", f"{sum(map(len, lines)):,}")
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(seed)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_without(lines, _rare_characters(lines, size)),
        model_writer=model,
        model_type=config.vocab_type,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        pad_id=0,
        bos_id=1,
        eos_id=2,
        unk_id=3,
        control_symbols=_CONTROL_PIECES,  # which never match in text
        max_sentence_length=16 * _LONGEST_LINE,
        num_threads=8,  # fixed, since sums depend on it
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).get_piece_size()
    if learned < size:
        log.warning(
            "The text has only enough for %s tokens, so that is the vocabulary's size, not %s.",
            f"{learned:,}", f"{size:,}",
        )  # fmt: skip
    return with_turkish_casing(model.getvalue()) if turkish else model.getvalue()

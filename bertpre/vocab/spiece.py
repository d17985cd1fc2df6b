"""SentencePiece: trains a model, and gives it a tokenizer.json with the same ids."""

import base64
import collections
import functools
import hashlib
import heapq
import io
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2 as schema

from bertpre.config import VocabConfig
from bertpre.errors import UserError
from bertpre.read.text import cut_up
from bertpre.vocab import SPACE, WHITE_SPACE, Encoded, Tokenizer, replacing

log = logging.getLogger(__name__)

_CONTROL_PIECES = ["[MASK]", "[CLS]", "[SEP]", "[SEG_A]", "[SEG_B]"]  # ids 4 to 8
_FIXED_PIECES = 4 + len(_CONTROL_PIECES) + 256  # with <pad>, <s>, </s>, <unk> and the bytes
SMALLEST_SIZE = _FIXED_PIECES + 2  # a space and one character
_LARGEST_SIZE = 10_000_000
_SAMPLE_CHARACTERS_PER_PIECE = 600
_LONGEST_LINE = 1000  # the trainer skips lines over 4,192 bytes
_COVERAGE = 0.9995
_TURKISH_LOWER = {"İ": "i", "I": "ı"}
_Piece = schema.ModelProto.SentencePiece
_MATCHED = (_Piece.NORMAL, _Piece.USER_DEFINED)  # the kinds that a text can spell
_SPECIAL_NAMES = {
    "pad": ["<pad>", "[PAD]"],
    "cls": ["[CLS]", "<cls>"],
    "sep": ["[SEP]", "<sep>"],
    "mask": ["[MASK]", "<mask>"],
}
# Ends the name of a model's normalizer, which SentencePiece does not act on. So the casing
# goes wherever the model goes, and a model without it is tokenized as it always was.
_TURKISH = "+turkish_casing"
_CHARACTERS = "+characters"  # likewise, in a vocabulary of single characters


def check_size(size: int) -> None:
    if size < SMALLEST_SIZE:
        raise UserError(
            f"--vocab_size={size} is too small: special tokens and bytes take {_FIXED_PIECES} "
            f"ids. The smallest possible is {SMALLEST_SIZE}."
        )
    if size > _LARGEST_SIZE:
        raise UserError(
            f"--vocab_size={size} is too large. The largest possible is {_LARGEST_SIZE}, and "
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


def _sample_mixture(
    sources: Sequence[tuple[float, Iterable[str]]], characters: int, seed: int
) -> list[str]:
    """Each source has its share of the characters. One that has too few repeats its lines."""
    samples = [(x, sample_lines(text, round(x * characters), seed)) for x, text in sources if x]
    needs = [share / max(1, sum(map(len, lines))) for share, lines in samples]
    mixed = []
    for need, (_, lines) in zip(needs, samples, strict=True):
        mixed += [lines[n % len(lines)] for n in range(round(len(lines) * need / min(needs)))]
    return mixed


def _rare_characters(lines: list[str], size: int, are_all_tokens: bool) -> list[str]:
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
    if are_all_tokens:
        wanted, room = len(ranked), size - _FIXED_PIECES - 1
    if wanted > room:
        log.warning(
            "--vocab_size=%d has room for %d of the text's %d common characters. The others, "
            "%.1f%% of the text, are spelled in bytes; --vocab_size=%d would hold them all.",
            size, room, wanted, 100 * (1 - covered[room - 1]), _FIXED_PIECES + 2 * wanted,
        )  # fmt: skip
    return ranked[min(wanted, room) :]


def _without(lines: list[str], rare: list[str], with_counts: bool) -> Iterator[str]:
    """Each distinct line, with the rare characters left out."""
    table = dict.fromkeys(map(ord, rare), " ")
    counts = collections.Counter(line.translate(table).strip() for line in lines)
    yield from (f"{line}\t{n}" if with_counts else line for line, n in counts.items() if line)


def train_vocabulary(
    paragraphs: Iterable[str], config: VocabConfig, seed: int, turkish: bool = False
) -> bytes:
    """The content of spiece.model, from a seeded, bounded sample. `turkish` lowers I to ı."""
    return train_on_mixture([(1.0, paragraphs)], config, seed, turkish)


def train_on_mixture(
    sources: Sequence[tuple[float, Iterable[str]]], config: VocabConfig, seed: int, turkish: bool
) -> bytes:
    """`train_vocabulary` for sources that are each a share and its paragraphs."""
    size, is_mixed = config.vocab_size, len(sources) > 1
    check_size(size)
    characters = config.vocab_sample_characters or _SAMPLE_CHARACTERS_PER_PIECE * max(size, 4000)
    sample = _sample_mixture(sources, characters, seed)
    lines = [normalize(line, config.do_lower_case, turkish) for line in sample]
    is_char = config.vocab_type == "char"
    wanted = "the alphabet" if is_char else f"{size:,} tokens"
    log.info("Learning %s from %s characters", wanted, f"{sum(map(len, lines)):,}")
    model = io.BytesIO()
    counted: dict[str, Any] = {"input_format": "tsv"} if is_mixed else {}  # each line has a count
    sentencepiece.set_random_generator_seed(seed)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_without(lines, _rare_characters(lines, size, is_char), is_mixed),
        **counted,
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
    trained = model.getvalue()
    if is_char:
        trained = _as_characters(trained, has_words=any(" " in line.strip() for line in lines))
    elif (learned := len(schema.ModelProto.FromString(trained).pieces)) < size:
        log.warning(
            "The text has only enough for %s tokens, so that is the vocabulary's size, not %s.",
            f"{learned:,}", f"{size:,}",
        )  # fmt: skip
    return with_turkish_casing(trained) if turkish else trained


def _as_characters(model: bytes, has_words: bool) -> bytes:
    """As BPE without merges, which tokenizer.json has too, and to which terms can be added.

    A sequence gets no space before it, so that its tokens are its letters, one for one.
    """
    proto = schema.ModelProto.FromString(model)
    proto.trainer_spec.model_type = schema.TrainerSpec.BPE
    proto.normalizer_spec.name += _CHARACTERS
    proto.normalizer_spec.add_dummy_prefix = has_words
    return proto.SerializeToString()


def has_turkish_casing(language: str) -> bool:
    """Whether I and İ are different letters, whose lower cases are ı and i."""
    return re.split("[-_]", language.lower())[0] in ("tr", "tur", "az", "aze")


def normalize(text: str, lower_case: bool, turkish: bool = False) -> str:
    """NFC and single spaces, none at the end. The usual NFKC would rewrite ㅋㅋ, 10² and ①."""
    text = unicodedata.normalize("NFC", text)
    if lower_case and turkish:
        for upper, lower in _TURKISH_LOWER.items():
            text = text.replace(upper, lower)
    if lower_case:  # tokenizers lowers a letter at a time, so it has no final sigma
        text = text.replace("Σ", "σ").lower()
    if text.isprintable() and "  " not in text and SPACE not in text:  # as most text is
        return text.rstrip()
    words = " ".join(text.replace(SPACE, " ").split())
    return f" {words}" if words and text.startswith(" ") else words


def _normalizer_steps(lower_case: bool, turkish: bool) -> list[dict[str, Any]]:
    lowering: list[dict[str, Any]] = []
    if lower_case and turkish:
        for upper, lower in _TURKISH_LOWER.items():
            lowering.append({"type": "Replace", "pattern": {"String": upper}, "content": lower})
    if lower_case:
        lowering.append({"type": "Lowercase"})
    return [{"type": "NFC"}, *lowering, *_space_steps()]


def _space_steps() -> list[dict[str, Any]]:
    """A leading space stays: after `[MASK]`, it says that a new word begins."""
    return [replacing(f"[{WHITE_SPACE}{SPACE}]+", " "), replacing(r" \z", "")]


def with_turkish_casing(model: bytes) -> bytes:
    proto = schema.ModelProto.FromString(model)
    proto.normalizer_spec.name = proto.normalizer_spec.name.removesuffix(_TURKISH) + _TURKISH
    return proto.SerializeToString()


def _is_turkish(proto: Any) -> bool:
    return proto.normalizer_spec.name.endswith(_TURKISH)


def import_model(path: Path) -> bytes:
    """A user's model with its ids as they are, and BERT's special pieces added if it lacks them."""
    try:
        proto = schema.ModelProto.FromString(path.read_bytes())
        sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString()).encode("a")
    except OSError as error:
        raise UserError(f"--vocab_file: {path} cannot be read: {error.strerror}.") from None
    except (DecodeError, RuntimeError, ValueError):
        raise UserError(
            f"--vocab_file: {path} is not a SentencePiece model. Name the .model file, "
            "not a .vocab or vocab.txt."
        ) from None
    if proto.trainer_spec.model_type not in (schema.TrainerSpec.UNIGRAM, schema.TrainerSpec.BPE):
        raise UserError(f"--vocab_file: {path} is a word or character model. Use unigram or BPE.")
    by_name = {piece.piece: piece for piece in proto.pieces}
    for names in _SPECIAL_NAMES.values():
        piece = next((by_name[name] for name in names if name in by_name), None)
        if piece is None:
            log.warning("%s has no %s: it is added as id %d.", path, names[0], len(proto.pieces))
            piece = proto.pieces.add(piece=names[0])
        piece.type = _Piece.CONTROL  # so that it never matches in the corpus
    return proto.SerializeToString()


class SentencePieceTokenizer(Tokenizer):
    cleans = opens_with_space = True

    def __init__(self, model: bytes, lower_case: bool) -> None:
        self.model = model
        self.lower_case = lower_case
        self._proto = proto = schema.ModelProto.FromString(model)
        rules = proto.normalizer_spec  # an imported model may have its own way with spaces
        self._turkish = _is_turkish(proto)
        self._keeps_spaces = rules.add_dummy_prefix and not rules.precompiled_charsmap
        names = {piece.piece for piece in proto.pieces}
        special = {k: next(n for n in known if n in names) for k, known in _SPECIAL_NAMES.items()}
        special["unk"] = next(p.piece for p in proto.pieces if p.type == _Piece.UNKNOWN)
        spec = json.dumps(_tokenizer_json(proto, special, lower_case), ensure_ascii=False)
        super().__init__(spec, [special[role] for role in ("pad", "unk", "cls", "sep", "mask")])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.lower_case)

    @functools.cached_property
    def _processor(self) -> sentencepiece.SentencePieceProcessor:
        """One that leaves the first space to the caller, so that a text can run on."""
        proto = schema.ModelProto.FromString(self.model)
        if self._keeps_spaces:
            proto.normalizer_spec.add_dummy_prefix = False
            proto.normalizer_spec.remove_extra_whitespaces = False
        return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())

    def exported_spec(self) -> str:
        """To tokenizers' unigram, an unknown character costs more than any piece, so it would take
        `<s>` or `[SEP]` in a text for the special token. Such characters are split off first."""
        spec, pieces = json.loads(super().exported_spec()), self._proto.pieces
        reserved = "".join(piece.piece for piece in pieces if piece.type not in _MATCHED)
        unknown = "".join(sorted(set(reserved) - set(self.tokens)))
        if unknown and spec["model"]["type"] == "Unigram" and spec["model"]["byte_fallback"]:
            pattern = {"Regex": f"[{re.escape(unknown)}]"}
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            steps = [spec["pre_tokenizer"], split]
            spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        return json.dumps(spec, ensure_ascii=False)

    def normalize(self, text: str) -> str:
        return normalize(text, self.lower_case, self._turkish)

    def encode_corpus(self, texts: Sequence[str]) -> Encoded:
        normal = [self.normalize(text) for text in texts]
        if not self._keeps_spaces:
            normal = [text.lstrip() for text in normal]
        return Encoded.of(self._processor.encode(normal, num_threads=1, return_type="numpy"))

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        """Beside the four letters of DNA, the 256 bytes would be nearly all of the replacements."""
        pieces = self._proto.pieces
        if _CHARACTERS not in self._proto.normalizer_spec.name:
            return np.array([x.type in (*_MATCHED, _Piece.BYTE) for x in pieces])
        has_words = self._keeps_spaces
        return np.array([x.type in _MATCHED and (has_words or x.piece != SPACE) for x in pieces])


def _tokenizer_json(proto: Any, special: dict[str, str], lower_case: bool) -> dict[str, Any]:
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    normalizers = _normalizer_steps(lower_case, _is_turkish(proto))
    if rules := proto.normalizer_spec.precompiled_charsmap:
        encoded = base64.b64encode(rules).decode()
        normalizers += [{"type": "Precompiled", "precompiled_charsmap": encoded}, *_space_steps()]
    if _CHARACTERS in proto.normalizer_spec.name and not proto.normalizer_spec.add_dummy_prefix:
        normalizers.append(replacing(r"\A ", ""))
    metaspace = {
        "type": "Metaspace",
        "replacement": SPACE,
        # "always" would put a stray space after the mask in `[MASK]의`.
        "prepend_scheme": "first" if proto.normalizer_spec.add_dummy_prefix else "never",
        "split": not any(SPACE in piece.lstrip(SPACE) for piece in ids),  # no token spans words
    }
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    is_bpe, unk = proto.trainer_spec.model_type == schema.TrainerSpec.BPE, special["unk"]
    model = _bpe(proto, ids, unk) if is_bpe else _unigram(proto, ids[unk])
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[name], "content": name, "special": True, **plain}
            for name in sorted(special.values(), key=lambda name: ids[name])
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "model": model | {"byte_fallback": proto.trainer_spec.byte_fallback},
        "post_processor": _template(special["cls"], special["sep"], ids),
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    }


def _bpe(proto: Any, ids: dict[str, int], unk: str) -> dict[str, Any]:
    """The merges are every split of a piece into two pieces, best score first."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": unk, "fuse_unk": True}


def _unigram(proto: Any, unk_id: int) -> dict[str, Any]:
    """tokenizers would match `<s>` or `<0x41>` in text, unless any other spelling scores higher."""
    never = 20 * min(piece.score for piece in proto.pieces) - 100
    vocab = [[p.piece, p.score if p.type in _MATCHED else never] for p in proto.pieces]
    return {"type": "Unigram", "vocab": vocab, "unk_id": unk_id}


def _template(cls: str, sep: str, ids: dict[str, int]) -> dict[str, Any]:
    def part(name: str, segment: int) -> dict[str, Any]:
        kind = "Sequence" if name in ("A", "B") else "SpecialToken"
        return {kind: {"id": name, "type_id": segment}}

    single = [part(cls, 0), part("A", 0), part(sep, 0)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, part("B", 1), part(sep, 1)],
        "special_tokens": {x: {"id": x, "ids": [ids[x]], "tokens": [x]} for x in (cls, sep)},
    }

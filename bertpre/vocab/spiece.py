"""A SentencePiece model as a Tokenizer, with a tokenizer.json that gives the same ids."""

import base64
import functools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2 as schema

from bertpre.errors import UserError
from bertpre.vocab.normalize import SPACE, normalize, normalizer_steps, space_steps
from bertpre.vocab.tokenizer import Encoded, Tokenizer

log = logging.getLogger(__name__)

_Piece = schema.ModelProto.SentencePiece
_SPECIAL_NAMES = {
    "pad": ["<pad>", "[PAD]"],
    "cls": ["[CLS]", "<cls>"],
    "sep": ["[SEP]", "<sep>"],
    "mask": ["[MASK]", "<mask>"],
}
# Ends the name of a model's normalizer, which SentencePiece does not act on. So the casing
# goes wherever the model goes, and a model without it is tokenized as it always was.
_TURKISH = "+turkish_casing"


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

    def normalize(self, text: str) -> str:
        return normalize(text, self.lower_case, self._turkish)

    def encode_corpus(self, texts: Sequence[str]) -> Encoded:
        normal = [self.normalize(text) for text in texts]
        if not self._keeps_spaces:
            normal = [text.lstrip() for text in normal]
        rows = self._processor.encode(normal, num_threads=1, return_type="numpy")
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Encoded(np.concatenate([np.zeros(0, np.int32), *rows], dtype=np.int32), lengths)

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        ordinary = (_Piece.NORMAL, _Piece.USER_DEFINED, _Piece.BYTE)
        return np.array([piece.type in ordinary for piece in self._proto.pieces])


def _spans_words(proto: Any) -> bool:
    return any(SPACE in piece.piece.lstrip(SPACE) for piece in proto.pieces)


def _tokenizer_json(proto: Any, special: dict[str, str], lower_case: bool) -> dict[str, Any]:
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    normalizers = normalizer_steps(lower_case, _is_turkish(proto))
    if rules := proto.normalizer_spec.precompiled_charsmap:
        encoded = base64.b64encode(rules).decode()
        normalizers += [{"type": "Precompiled", "precompiled_charsmap": encoded}, *space_steps()]
    metaspace = {
        "type": "Metaspace",
        "replacement": SPACE,
        # "always" would put a stray space after the mask in `[MASK]의`.
        "prepend_scheme": "first" if proto.normalizer_spec.add_dummy_prefix else "never",
        "split": not _spans_words(proto),
    }
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    is_bpe = proto.trainer_spec.model_type == schema.TrainerSpec.BPE
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[name], "content": name, "special": True, **plain}
            for name in sorted(special.values(), key=lambda name: ids[name])
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace,
        "model": {
            **(
                _bpe(proto, ids, special["unk"]) if is_bpe else _unigram(proto, ids[special["unk"]])
            ),
            "byte_fallback": proto.trainer_spec.byte_fallback,
        },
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
    matched = (_Piece.NORMAL, _Piece.USER_DEFINED)
    vocab = [[p.piece, p.score if p.type in matched else never] for p in proto.pieces]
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

"""The tokenizer that training and inference use, over Hugging Face's tokenizer.json."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from bertpre.corpus.sentences import UNSPACED
from bertpre.vocab.normalize import SPACE

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class SpecialIds(NamedTuple):
    pad: int
    unk: int
    cls: int
    sep: int
    mask: int


class PairTemplate(NamedTuple):
    """A pair is `cls`, the first text, `between`, the second text and `sep`."""

    between: tuple[int, ...]  # they have the first text's type id, 0
    second_type_id: int


class Encoded(NamedTuple):
    ids: np.ndarray  # [tokens] of all the texts, end to end
    lengths: np.ndarray  # [texts]


class Tokenizer:
    """Turns text into ids and back. Only it knows which ids are special."""

    def __init__(self, spec: str, special_pieces: Sequence[str]) -> None:
        """`spec` is the content of tokenizer.json; `special_pieces` are in `SpecialIds`' order."""
        self.spec = spec
        self._engine = self._new_engine()
        self._engine.encode_special_tokens = True  # so that `[MASK]` in a text is ordinary text
        size = max(self._engine.get_vocab().values()) + 1
        self.tokens: list[str] = [self._engine.id_to_token(i) or "" for i in range(size)]
        self.special = SpecialIds(*map(self.tokens.index, special_pieces))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled engine forgets `encode_special_tokens`."""
        return type(self), (self.spec, [self.tokens[i] for i in self.special])

    def _new_engine(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self.spec)
        engine.no_padding()
        engine.no_truncation()
        return engine

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def pair_template(self) -> PairTemplate:
        """That of tokenizer.json, or BERT's if it has none."""
        text = self.tokens[self.special.mask]  # every vocabulary can spell it
        pair = self._engine.encode(text, text)
        owners = pair.sequence_ids  # 0 or 1 for a text's token, and None for the template's
        second = owners.index(1)
        between = tuple(pair.ids[at] for at in range(1, second) if owners[at] is None)
        if not between:
            return PairTemplate((self.special.sep,), 1)
        return PairTemplate(between, pair.type_ids[second])

    @property
    def is_byte_level(self) -> bool:
        """As RoBERTa's is: a token is bytes, each spelled as one character, a space as `Ġ`."""
        return isinstance(self._engine.decoder, tokenizers.decoders.ByteLevel)

    @property
    def adds_prefix_space(self) -> bool:
        """Whether a byte-level tokenizer puts a space before a text."""
        return bool(getattr(self._engine.pre_tokenizer, "add_prefix_space", False))

    @functools.cached_property
    def readable_tokens(self) -> list[str]:
        """Byte-level tokens as text, with `▁` for a space and `�` for part of a character."""
        if not self.is_byte_level:
            return self.tokens
        decoder = self._engine.decoder
        return [decoder.decode([token]).replace(" ", SPACE) for token in self.tokens]

    def encode(self, text: str) -> list[int]:
        """The ids that transformers gives, without `[CLS]` and `[SEP]`. `[MASK]` is the mask."""
        return self._marking_engine.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode([int(i) for i in ids], skip_special_tokens=False)

    @functools.cached_property
    def _marking_engine(self) -> tokenizers.Tokenizer:
        """Made only on demand, since a multilingual engine takes hundreds of megabytes."""
        return self._new_engine()

    def encode_corpus(self, texts: Sequence[str]) -> Encoded:
        """For users' data, in which `[MASK]` and `[SEP]` are ordinary text.

        A text that does not begin with a space runs on from the one before it.
        """
        found = self._engine.encode_batch_fast(list(texts), add_special_tokens=False)
        rows = [encoding.ids for encoding in found]
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return Encoded(ids, np.array([len(row) for row in rows], np.int64))

    def encode_texts(self, texts: Sequence[str]) -> Encoded:
        """Like `encode_corpus`, for texts that each stand alone, as transformers takes them."""
        return self.encode_corpus(texts if self.is_byte_level else [f" {text}" for text in texts])

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        """[vocabulary] False for special and reserved pieces: never a target or a replacement."""
        reserved = re.compile(r"\[unused\d+\]|\[SEG_[AB]\]|</?s>|<\S+>NOTUSED|madeupword\d+|")
        ordinary = np.array([not reserved.fullmatch(piece) for piece in self.tokens])
        added = self._engine.get_added_tokens_decoder()
        ordinary[[*self.special, *(i for i, token in added.items() if token.special)]] = False
        return ordinary

    @functools.cached_property
    def is_byte(self) -> np.ndarray:
        if self.is_byte_level:
            return np.array(["\ufffd" in piece for piece in self.readable_tokens])
        return np.array([bool(_BYTE_PIECE.fullmatch(piece)) for piece in self.tokens])

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        """[vocabulary] Punctuation is a word, and so is a piece of a script that has no spaces."""
        if self.is_byte_level:  # its bytes from 0xAE on are spelled as that code point
            opens = np.array(["\xe0" <= token[:1] <= "\xe9" for token in self.tokens])
            return (opens & self.is_byte) | [_starts_word(x) for x in self.readable_tokens]
        if json.loads(self.spec)["model"].get("continuing_subword_prefix"):
            return np.array([not p.startswith("##") or _is_unspaced(p[2:]) for p in self.tokens])
        return np.array([_starts_word(piece) for piece in self.tokens])


def _is_unspaced(piece: str) -> bool:
    return bool(_UNSPACED.match(piece))


def _starts_word(piece: str) -> bool:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return 0xE0 <= int(byte[1], 16) <= 0xE9  # opens a character of Thai, kana or Han
    is_punctuation = piece[:1] in tuple('.,;:!?()[]"“”。、，')
    return piece.startswith(SPACE) or is_punctuation or _is_unspaced(piece)

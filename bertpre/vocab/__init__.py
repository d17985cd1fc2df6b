"""The tokenizer that training and inference use, over Hugging Face's tokenizer.json."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers

from bertpre.read.text import SURROGATE, UNSPACED, clean

SPACE = "▁"  # SentencePiece's mark for a space
# What str.split() splits at, and what `clean` removes, as tokenizers' expressions spell them.
WHITE_SPACE = (
    r"\t-\r\x{1c}- \x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
)
_CONTROL = r"\e\[[\d;]*m|[\x00-\x08\x0e-\x1b\x{7f}-\x{84}\x{86}-\x{9f}\x{feff}\x{fffe}\x{ffff}]"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_UNSPACED = re.compile(f"[{UNSPACED}]")
# Puts a space before a text. `add_prefix_space` would also put one after each added token, and
# ModernBERT's indentation is added tokens.
_FIRST_SPACE = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False}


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

    @classmethod
    def of(cls, rows: Sequence[Any]) -> Self:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.concatenate([np.zeros(0, np.int32), *rows]).astype(np.int32), lengths)

    def rows(self) -> list[np.ndarray]:
        return np.split(self.ids, self.lengths.cumsum())[:-1]


class Tokenizer:
    """Turns text into ids and back. Only it knows which ids are special.

    `encode_texts` gives what transformers gives with the files that `write_tokenizer` exports.
    """

    cleans = False  # as the corpus is cleaned. A published tokenizer does only what it states.
    specials_are_text = False  # otherwise `[SEP]` in a text is the special token
    opens_with_space = False  # so that a byte-level tokenizer spells a first word like any other

    def __init__(self, spec: str, special_pieces: Sequence[str]) -> None:
        """`spec` is the content of tokenizer.json; `special_pieces` are in `SpecialIds`' order."""
        self.spec, self._special_pieces = spec, special_pieces
        self._engine = new_engine(spec, specials_are_text=True)
        size = max(self._engine.get_vocab().values()) + 1
        self.tokens: list[str] = [self._engine.id_to_token(i) or "" for i in range(size)]
        self.special = SpecialIds(*map(self.tokens.index, special_pieces))
        # It was trained on line breaks and indentation, so no corpus or table is cleaned for it.
        self.keeps_white_space = self.is_byte_level

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled engine forgets `encode_special_tokens`."""
        return type(self), (self.spec, self._special_pieces)

    def for_fine_tuning(self, opens_with_space: bool) -> Self:
        """A task's texts are data: no word in them is a special token.

        They are cleaned, unless the tokenizer `keeps_white_space`.
        """
        source, cleans = self, not self.keeps_white_space
        if opens_with_space and not cleans and not self.adds_prefix_space:
            source = self._with_first_space()
        tuned = object.__new__(type(self))
        vars(tuned).update(vars(source), cleans=cleans, specials_are_text=True)
        tuned.opens_with_space |= opens_with_space and cleans and self.is_byte_level
        return tuned

    def _with_first_space(self) -> Self:
        spec = json.loads(self.spec)
        steps = spec["pre_tokenizer"].get("pretokenizers", [spec["pre_tokenizer"]])
        if _FIRST_SPACE in steps:
            return self
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [_FIRST_SPACE, *steps]}
        _trim_no_first_letter(spec)
        return type(self)(json.dumps(spec, ensure_ascii=False), self._special_pieces)

    def exported_spec(self) -> str:
        """A tokenizer.json that does the cleaning itself."""
        spec = json.loads(self.spec)
        if self.cleans:
            own = [spec["normalizer"]] if spec.get("normalizer") else []
            steps = [cleaning_steps(self.is_byte_level), *own]
            spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        if self.is_byte_level and self.opens_with_space:
            spec["pre_tokenizer"]["add_prefix_space"] = True
            _trim_no_first_letter(spec)
        return json.dumps(spec, ensure_ascii=False)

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
        splitter = self._engine.pre_tokenizer
        return self.opens_with_space or getattr(splitter, "add_prefix_space", False)

    @functools.cached_property
    def readable_tokens(self) -> list[str]:
        """Byte-level tokens as text, with `▁` for a space and `�` for part of a character."""
        if not self.is_byte_level:
            return self.tokens
        decoder = self._engine.decoder
        return [decoder.decode([token]).replace(" ", SPACE) for token in self.tokens]

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode([int(i) for i in ids], skip_special_tokens=False)

    @functools.cached_property
    def _marking_engine(self) -> tokenizers.Tokenizer:
        """Made only on demand, since a multilingual engine takes hundreds of megabytes."""
        return new_engine(self.exported_spec(), specials_are_text=False)

    @functools.cached_property
    def _special_names(self) -> re.Pattern[str]:
        added = self._engine.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special))

    def encode_corpus(self, texts: Sequence[str]) -> Encoded:
        """For clean sentences, in which `[MASK]` and `[SEP]` are ordinary text.

        A text that does not begin with a space runs on from the one before it.
        """
        return _encoded(self._engine, texts)

    def encode_documents(self, documents: Sequence[Sequence[str]]) -> Encoded:
        """The ids of tokenizing each document whole, with the lengths of its sentences."""
        whole = ["".join(sentences) for sentences in documents]
        ids, lengths = [], []
        encodings = self._engine.encode_batch(whole, add_special_tokens=False)
        for sentences, encoding in zip(documents, encodings, strict=True):
            token_ends = np.array([end for _, end in encoding.offsets], np.int64)
            edges = token_ends.searchsorted(np.cumsum([len(x) for x in sentences]), "right")
            ids.append(encoding.ids)
            lengths.append(np.diff(edges, prepend=0))
        return Encoded(Encoded.of(ids).ids, np.concatenate(lengths))

    def engine_for(self, texts: Sequence[str]) -> tokenizers.Tokenizer:
        """One that finds special tokens, if these texts have any and they are not ordinary text."""
        marks = not self.specials_are_text and any(map(self._special_names.search, texts))
        return self._marking_engine if marks else self._engine

    def encode_texts(self, texts: Sequence[str]) -> Encoded:
        """For raw texts that each stand alone, without `[CLS]` and `[SEP]`."""
        engine = self.engine_for(texts)
        if engine is not self._engine or not self.cleans:  # the marking engine cleans by itself
            return _encoded(engine, texts)
        space, cleaned = " " * self.opens_with_space, (clean(text)[0] for text in texts)
        return self.encode_corpus([text and space + text for text in cleaned])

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
    def is_white_space(self) -> np.ndarray:
        """[vocabulary] A line break or indentation. One space is instead a part of its word."""
        pieces = self.readable_tokens
        return np.array([x != SPACE and x.replace(SPACE, " ").isspace() for x in pieces])

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        """[vocabulary] Punctuation is a word, and so is a piece of a script that has no spaces."""
        if self.is_byte_level:  # its bytes from 0xAE on are spelled as that code point
            opens = np.array(["\xe0" <= token[:1] <= "\xe9" for token in self.tokens])
            is_first = [_starts_word(x) for x in self.readable_tokens]
            return (opens & self.is_byte) | self.is_white_space | is_first
        if json.loads(self.spec)["model"].get("continuing_subword_prefix"):
            return np.array([not p.startswith("##") or _is_unspaced(p[2:]) for p in self.tokens])
        return np.array([_starts_word(piece) for piece in self.tokens])


def _trim_no_first_letter(spec: dict[str, Any]) -> None:
    """RoBERTa's offsets leave out a token's space, unless they know that it was added."""
    if "add_prefix_space" in (spec["post_processor"] or {}):
        spec["post_processor"]["add_prefix_space"] = True


def _is_unspaced(piece: str) -> bool:
    return bool(_UNSPACED.match(piece))


def _starts_word(piece: str) -> bool:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return 0xE0 <= int(byte[1], 16) <= 0xE9  # opens a character of Thai, kana or Han
    is_punctuation = piece[:1] in tuple('.,;:!?()[]"“”。、，')
    return piece.startswith(SPACE) or is_punctuation or _is_unspaced(piece)


def new_engine(spec: str, specials_are_text: bool) -> tokenizers.Tokenizer:
    engine = tokenizers.Tokenizer.from_str(spec)
    engine.no_padding()
    engine.no_truncation()
    engine.encode_special_tokens = specials_are_text
    return engine


def _encoded(engine: tokenizers.Tokenizer, texts: Sequence[str]) -> Encoded:
    texts = [SURROGATE.sub("", text) for text in texts]
    return Encoded.of([x.ids for x in engine.encode_batch_fast(texts, add_special_tokens=False)])


def replacing(pattern: str, content: str) -> dict[str, Any]:
    """A step of a normalizer in tokenizer.json."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def cleaning_steps(is_byte_level: bool) -> dict[str, Any]:
    """`clean` as a normalizer. Only a byte-level tokenizer minds a space before the text."""
    steps = [
        # Metaspace marks the first word only if the text's first character is still there.
        replacing(rf"\A(?:{_CONTROL})+", " "),
        replacing(_CONTROL, ""),
        {"type": "NFC"},
        replacing(f"[{WHITE_SPACE}]+", " "),
        replacing(r"\A | \z" if is_byte_level else rf"\A (?={SPACE})| \z", ""),
    ]
    return {"type": "Sequence", "normalizers": steps}

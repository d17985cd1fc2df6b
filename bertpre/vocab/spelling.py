"""Spells the tokens of one vocabulary with those of another."""

import numpy as np

from bertpre.vocab.extend import old_spellings
from bertpre.vocab.normalize import SPACE
from bertpre.vocab.tokenizer import Tokenizer

# A token from inside a word is spelled after one of these letters, or the old tokenizer would take
# it for a word's start. They are of several scripts, so that one of them does not merge with it.
_ANCHORS = "qжωx7"


def extends(new: Tokenizer, old: Tokenizer) -> bool:
    """Whether every old id keeps its token. An id that had none may have gained one."""
    pairs = zip(old.tokens, new.tokens, strict=False)
    return len(new) >= len(old) and all(before in ("", after) for before, after in pairs)


def spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new id, the old ids that spell it. There may be none: WordPiece has no space."""
    if extends(new, old):
        return [[index] for index in range(len(old))] + old_spellings(old, new)
    texts = [token.replace(SPACE, " ") for token in new.tokens]
    is_text = new.is_ordinary.copy()
    for index in np.flatnonzero(new.is_byte).tolist():  # as `<0x41>`; past ASCII, no character
        byte = int(new.tokens[index][3:5], 16)
        texts[index], is_text[index] = chr(byte), byte < 0x80
    found = _encode(old, texts)
    inner = [at for at in np.flatnonzero(is_text).tolist() if not texts[at].startswith(" ")]
    for anchor in _ANCHORS:
        (first,) = _encode(old, [f" {anchor}"])
        rows, left = _encode(old, [f" {anchor}{texts[index]}" for index in inner]), []
        for index, ids in zip(inner, rows, strict=True):
            if ids[: len(first)] == first and old.special.unk not in ids:
                found[index] = ids[len(first) :]
            else:
                left.append(index)
        inner = left
    for index in np.flatnonzero(~is_text).tolist():
        found[index] = [old.special.unk]
    for index, old_index in zip(new.special, old.special, strict=True):
        found[index] = [old_index]
    return found


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    ids, lengths = tokenizer.encode_corpus(texts)
    return [row.tolist() for row in np.split(ids, lengths.cumsum())[:-1]]

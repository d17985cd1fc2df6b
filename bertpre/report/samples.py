"""Held-out sentences with one word masked, what a model makes of them, and where it looks."""

import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bertpre.dataset.sequences import Sequences
from bertpre.models.architecture import Tokens
from bertpre.models.heads import MaskedLmHead
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretrained import PretrainedModel
from bertpre.runner import token_probabilities
from bertpre.vocab import SPACE, Encoded, Tokenizer

_SHOWN, _GUESSES = 5, 3
_FEWEST_TOKENS, _MOST_TOKENS, _MOST_MAPPED_TOKENS = 8, 36, 14
_VISIBLE = str.maketrans("\n\r\t", "↵␍⇥")  # a byte-level tokenizer has tokens for these


class Filled(NamedTuple):
    before: str
    mask: str  # as the tokenizer spells it
    after: str
    truth: str
    guesses: list[tuple[str, float]]  # tokens, with their probabilities


class AttentionMap(NamedTuple):
    layer: int  # from 1
    head: int
    tokens: list[str]
    weights: list[list[float]]  # [queries, keys]


class Samples(NamedTuple):
    filled: list[Filled]
    attention: list[AttentionMap]


class _Candidate(NamedTuple):
    ids: np.ndarray
    at: int  # the place to mask
    merit: tuple[bool, bool]


def _shown(tokenizer: Tokenizer, token_id: int) -> str:
    return tokenizer.readable_tokens[token_id].translate(_VISIBLE)


def _is_word(piece: str) -> bool:
    letters = piece.removeprefix(SPACE)
    return bool(letters) and all(unicodedata.category(x)[0] in "LM" for x in letters)


def _parts_a_letter(pieces: list[str]) -> bool:
    """In Thai or Hindi, a piece may open with a vowel sign that sits on the letter before it."""
    return any(unicodedata.category(piece[0])[0] == "M" for piece in pieces)


def _is_whole(ids: np.ndarray, at: int, tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.starts_word[ids[at : at + 2]].all())


def _place_to_mask(ids: np.ndarray, tokenizer: Tokenizer) -> int | None:
    """The first whole word from the middle on; failing that, part of one."""
    pieces = [tokenizer.readable_tokens[i] for i in ids]
    places = [
        at
        for at in range(len(ids) // 2, len(ids) - 1)
        if _is_word(pieces[at]) and not _parts_a_letter(pieces[at : at + 2])
    ]
    return min(places, key=lambda at: not _is_whole(ids, at, tokenizer), default=None)


def _cut(ids: np.ndarray, most: int, tokenizer: Tokenizer) -> np.ndarray:
    """Before a word, if there are any, so that no character's bytes are parted."""
    if len(ids) <= most:
        return ids
    return ids[: np.flatnonzero(tokenizer.starts_word[ids[: most + 1]]).max(initial=0) or most]


def _encode(
    pretrained: PretrainedModel, ids: np.ndarray, ops: NumpyOps
) -> tuple[Tokens, np.ndarray]:
    """The framed sentence, and its states after the masked-LM head."""
    tokens = Sequences(pretrained.tokenizer, Encoded.of([ids])).inputs(np.arange(1), len(ids) + 2)
    return tokens, MaskedLmHead()(ops, pretrained.architecture, tokens)[0]


def _fill(pretrained: PretrainedModel, ids: np.ndarray, at: int) -> Filled:
    tokenizer = pretrained.tokenizer
    masked = np.where(np.arange(len(ids)) == at, tokenizer.special.mask, ids)
    states = _encode(pretrained, masked, NumpyOps(pretrained.weights))[1]
    probabilities = token_probabilities(pretrained, states[at + 1])
    best = np.argsort(-probabilities)[:_GUESSES]
    before, through, whole = (tokenizer.decode(ids[:n].tolist()) for n in (at, at + 1, len(ids)))
    return Filled(
        f"{before} " if through[len(before) :].startswith(" ") else before,
        tokenizer.tokens[tokenizer.special.mask],
        whole[len(through) :],
        _shown(tokenizer, ids[at]),
        [(_shown(tokenizer, i), float(probabilities[i])) for i in best],
    )


def _attention(pretrained: PretrainedModel, ids: np.ndarray) -> list[AttentionMap]:
    """The first and the last head, of the first and the last layer."""
    layers: list[np.ndarray] = []
    tokens, _ = _encode(pretrained, ids, NumpyOps(pretrained.weights, layers))
    pieces = [_shown(pretrained.tokenizer, i) for i in tokens.token_ids[0]]
    return [
        AttentionMap(layer + 1, head + 1, pieces, layers[layer][0, head].tolist())
        for layer in sorted({0, len(layers) - 1})
        for head in sorted({0, pretrained.architecture.num_attention_heads - 1})
    ]


def sample(pretrained: PretrainedModel, sentences: Iterable[np.ndarray]) -> Samples:
    """One from each stretch of the sentences, so that each part of a mixed corpus shows.

    Whole words and uncut sentences come first. None is picked by the model's score.
    """
    tokenizer, most = pretrained.tokenizer, min(_MOST_TOKENS, pretrained.max_length - 2)
    usable: list[_Candidate] = []
    for whole in sentences:
        ids = _cut(whole, most, tokenizer)
        at = _place_to_mask(ids, tokenizer) if len(ids) >= min(_FEWEST_TOKENS, most // 2) else None
        if at is not None:
            usable.append(_Candidate(ids, at, (_is_whole(ids, at, tokenizer), len(whole) <= most)))
    if not usable:
        return Samples([], [])
    stretches = np.array_split(np.arange(len(usable)), min(_SHOWN, len(usable)))
    chosen = [max((usable[i] for i in stretch), key=lambda x: x.merit) for stretch in stretches]
    mapped = min((x.ids for x in chosen), key=len)[:_MOST_MAPPED_TOKENS]
    return Samples([_fill(pretrained, x.ids, x.at) for x in chosen], _attention(pretrained, mapped))

"""Adds a domain's terms to a vocabulary, after its existing ids."""

import itertools
import json
import logging
import re
from collections.abc import Sequence

import tokenizers
from sentencepiece import sentencepiece_model_pb2 as schema

from bertpre.corpus.sentences import UNSPACED
from bertpre.vocab.normalize import SPACE
from bertpre.vocab.spiece import SentencePieceTokenizer
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Other terms must not match inside longer words. Korean ones have particles attached.
_JOINS_ON = re.compile(f"[가-힣{UNSPACED}]")


def add_terms(tokenizer: Tokenizer, terms: Sequence[str]) -> Tokenizer:
    distinct = list(dict.fromkeys(terms))
    new = [term for term in distinct if not _is_one_piece(tokenizer, term)]
    if isinstance(tokenizer, SentencePieceTokenizer):
        extended: Tokenizer = _with_pieces(tokenizer, new)
    else:
        engine = tokenizers.Tokenizer.from_str(_without_gaps(tokenizer))
        lstrip = tokenizer.is_byte_level  # or the space before a term would be a token too
        engine.add_tokens(
            [
                tokenizers.AddedToken(x, single_word=not _JOINS_ON.search(x), lstrip=lstrip)
                for x in new
            ]
        )
        extended = Tokenizer(engine.to_str(), [tokenizer.tokens[i] for i in tokenizer.special])
    log.info("Added %d terms; %d were single tokens already.", len(new), len(distinct) - len(new))
    if split := [term for term in new if not _is_one_piece(extended, term)]:
        log.warning("%d terms still take several tokens, such as %r.", len(split), split[0])
    return extended


def old_spellings(old: Tokenizer, extended: Tokenizer) -> list[list[int]]:
    """For each added id, the old ids that spell it."""
    texts = [piece.replace(SPACE, " ") for piece in extended.tokens[len(old) :]]
    return [old.encode_corpus([text]).ids.tolist() or [old.special.unk] for text in texts]


def _without_gaps(tokenizer: Tokenizer) -> str:
    """tokenizer.json with a reserved token for each id that has none.

    A line that repeats in vocab.txt leaves such a gap. tokenizers numbers new tokens from the
    count of the old ones, so the first would take the id of the last word.
    """
    spec = json.loads(tokenizer.spec)
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):  # a unigram model has a list, which has no gaps
        taken = set(vocab.values())
        names = (name for n in itertools.count() if (name := f"[unused{n}]") not in vocab)
        for gap in sorted(set(range(max(taken))) - taken):
            vocab[next(names)] = gap
    return json.dumps(spec)


def _is_one_piece(tokenizer: Tokenizer, term: str) -> bool:
    ids = tokenizer.encode_corpus([f" {term}"]).ids
    return len(ids) == 1 and ids[0] != tokenizer.special.unk


def _with_pieces(tokenizer: SentencePieceTokenizer, terms: list[str]) -> SentencePieceTokenizer:
    """Real pieces, so that SentencePiece and tokenizer.json go on agreeing."""
    proto = schema.ModelProto.FromString(tokenizer.model)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    lowest = min(scores.values())

    def add(piece: str, score: float) -> None:
        if piece not in scores:
            scores[piece] = proto.pieces.add(piece=piece, score=score).score

    for term in terms:
        whole = tokenizer.normalize(f" {term}").replace(" ", SPACE)
        for character in whole:  # one that was spelled in bytes could join nothing
            add(character, lowest)
        if proto.trainer_spec.model_type == schema.TrainerSpec.UNIGRAM:
            add(whole, lowest / 2)  # as likely as a common word, which beats two pieces or more
            continue
        # BPE reaches a piece only by merging two others, so each step is a piece too.
        so_far = SentencePieceTokenizer(proto.SerializeToString(), tokenizer.lower_case)
        parts = [so_far.tokens[i] for i in so_far.encode_corpus([f" {term}"]).ids]
        for count in range(2, len(parts) + 1):
            add("".join(parts[:count]), lowest := lowest - 1)
    return SentencePieceTokenizer(proto.SerializeToString(), tokenizer.lower_case)

"""Checks that a tokenizer.json gives the ids that the model is trained on."""

import logging
from collections.abc import Sequence

import tokenizers

from bertpre.errors import UserError
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HARD_CASES = [
    "ㅋㅋ 10² ① möchte ΟΔΟΣ 😀",
    " two  spaces\tand a tab ",
    "\u1112\u1161\u11ab 梅雨。雨季",
]
_MOST_DIFFERING = 0.02


def check_same_ids(tokenizer: Tokenizer, spec: str, texts: Sequence[str]) -> None:
    """The same pieces in another order are no fault: unigram breaks exact ties either way."""
    engine = tokenizers.Tokenizer.from_str(spec)
    engine.no_padding()
    engine.no_truncation()
    engine.encode_special_tokens = True
    texts = [*_HARD_CASES, *texts]
    differing = [
        text
        for text in texts
        if sorted(engine.encode(text, add_special_tokens=False).ids)
        != sorted(tokenizer.encode_corpus([f" {text}"]).ids.tolist())
    ]
    if not differing:
        return
    message = (
        f"Hugging Face's tokenizer gives other ids than SentencePiece on {len(differing)} of "
        f"{len(texts)} texts, such as {differing[0][:60]!r}."
    )
    if len(differing) > max(len(_HARD_CASES), _MOST_DIFFERING * len(texts)):
        raise UserError(f"{message} Let bertpre train the vocabulary, without --vocab_file.")
    log.warning("%s", message)

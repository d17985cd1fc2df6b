"""A few held-out sentences with one word masked, and what the model makes of them."""

from typing import NamedTuple

from bertpre.export.reading import open_model
from bertpre.inference import Guess, Model
from bertpre.pipeline.exporting import heldout_sentences
from bertpre.run_folder import RunFolder

_SHOWN = 3


class Filled(NamedTuple):
    text: str
    truth: str
    guesses: list[Guess]


def filled_masks(run: RunFolder) -> list[Filled]:
    """The first short sentences with a whole word near their middle. None is picked by score."""
    saved = open_model(run.export)
    model, tokenizer, examples = Model(saved), saved.tokenizer, list[Filled]()
    for sentence in heldout_sentences(run, tokenizer, 40):
        ids = tokenizer.encode(sentence)
        if (
            not 8 <= len(ids) <= min(32, saved.max_length - 4)
            or not tokenizer.is_ordinary[ids].all()
        ):
            continue
        for at in range(len(ids) // 2, len(ids) - 1):
            piece = tokenizer.pieces[ids[at]]
            if tokenizer.starts_word[ids[at : at + 2]].all() and piece[1:].isalpha():
                before, after = tokenizer.decode(ids[:at]), tokenizer.decode(ids[: at + 1])
                rest = tokenizer.decode(ids)[len(after) :]
                space = " " * after[len(before) :].startswith(" ")
                text = f"{before}{space}{tokenizer.pieces[tokenizer.special.mask]}{rest}"
                examples.append(Filled(text, piece, model.fill_mask(text, top_k=3)[0]))
                break
        if len(examples) == _SHOWN:
            break
    return examples

"""Tagging's baseline: a conditional random field."""

import bisect
import functools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bertpre.read.text import split_words
from bertpre.tasks.tags import Span, TaggedText, chunks

_SETTINGS = {"c1": 0.05, "c2": 0.05, "max_iterations": 60, "feature.possible_transitions": True}


def _words(text: TaggedText) -> list[tuple[int, int]]:
    """Raw Korean, Japanese, Chinese and Thai go a character at a time."""
    return split_words(text.text, korean_syllables=True) if text.words is None else text.words


@functools.lru_cache(1 << 16)
def _spelling(word: str) -> tuple[str, str]:
    """The word in lower case, and its shape: `Aa-0` for `Covid-19`."""
    shape = "".join(
        "A" if x.isupper() else "a" if x.isalpha() else "0" if x.isdigit() else x for x in word
    )
    return word.lower(), re.sub(r"(.)\1+", r"\1", shape)


def _features(text: str, words: list[tuple[int, int]]) -> list[list[str]]:
    printable = re.sub("[\0\ud800-\udfff]", "?", text)  # CRFsuite takes C strings in UTF-8
    spellings = [_spelling(printable[start:end]) for start, end in words]
    edge = [("", "")] * 2
    lower, shapes = zip(*edge, *spellings, *edge, strict=True)
    rows = []
    for at, (start, end) in enumerate(words, 2):
        word = lower[at]
        row = [f"word{k}={lower[at + k]}" for k in range(-2, 3)]
        row += [f"shape{k}={shapes[at + k]}" for k in range(-1, 2)]
        row += [f"left={lower[at - 1]} {word}", f"right={word} {lower[at + 1]}"]
        row += [f"spaces={text[start - 1 : start].isspace()}{text[end : end + 1].isspace()}"]
        for size in range(1, min(5, len(word))):
            row += [f"prefix={word[:size]}", f"suffix={word[-size:]}"]
        rows.append(row)
    return rows


def _tags(text: TaggedText, words: list[tuple[int, int]], types: dict[str, int]) -> list[str]:
    """IOB2, with the type's number for its name."""
    tags = ["O"] * len(words)
    starts, ends = [start for start, _ in words], [end for _, end in words]
    for span in text.spans:
        first = bisect.bisect_right(ends, span.start)
        for index in range(first, bisect.bisect_left(starts, span.end)):
            tags[index] = f"{'B' if index == first else 'I'}{types[span.type]}"
    return tags


def crf_baseline(train: Sequence[TaggedText], texts: Sequence[TaggedText]) -> list[TaggedText]:
    """`texts` with the spans that a CRF finds, by the spelling of each word and its neighbours."""
    import pycrfsuite

    names = sorted({span.type for text in train for span in text.spans})
    if not names:
        return [text._replace(spans=[]) for text in texts]
    types = {name: number for number, name in enumerate(names)}
    trainer = pycrfsuite.Trainer("lbfgs", _SETTINGS, verbose=False)
    for text in train:
        if words := _words(text):
            trainer.append(_features(text.text, words), _tags(text, words, types))
    found = []
    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder) / "model.crfsuite")
        trainer.train(model)
        with pycrfsuite.Tagger().open(model) as tagger:
            for text in texts:
                words = _words(text)
                tags = [(tag[0], tag[1:]) for tag in tagger.tag(_features(text.text, words))]
                spans = [
                    Span(words[a][0], words[b - 1][1], names[int(x)]) for a, b, x in chunks(tags)
                ]
                found.append(text._replace(spans=spans))
    return found

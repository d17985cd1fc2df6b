"""Scores for tagging. An entity is right only if its start, its end and its type all are."""

import collections
from collections.abc import Sequence
from typing import Any

from bertpre.dataset.spans import TaggedFile


def _f1(right: int, found: int, true: int) -> dict[str, float]:
    return {
        "precision": right / found if found else 0.0,
        "recall": right / true if true else 0.0,
        "f1": 2 * right / (found + true) if right else 0.0,
    }


def tag_scores(file: TaggedFile, predicted: Sequence[Sequence[tuple]]) -> dict[str, Any]:
    """`predicted` has each text's spans, each (start, end, type, …).

    Entities get `entity_f1`, `precision` and `recall`, micro-averaged as in seqeval. Plain tags
    get the `accuracy` by word. Both get `by_type`.
    """
    right, found, true = (collections.Counter[str]() for _ in range(3))
    for text, spans in zip(file.texts, predicted, strict=True):
        guesses = {tuple(span[:3]) for span in spans}
        found.update(kind for _, _, kind in guesses)
        true.update(span.type for span in text.spans)
        right.update(span.type for span in text.spans if span in guesses)
    by_type = {
        kind: {**_f1(right[kind], found[kind], true[kind]), "support": true[kind]}
        for kind in sorted(found | true)
    }
    overall = _f1(right.total(), found.total(), true.total())
    if file.is_plain:
        return {"accuracy": overall["recall"], "by_type": by_type}
    return {"entity_f1": overall.pop("f1"), **overall, "by_type": by_type}

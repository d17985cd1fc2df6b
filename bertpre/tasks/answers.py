"""An answer as start and end positions in a window, and the best answer from windows' logits.

A window's sequence is `[CLS] question [SEP] context [SEP]`. Position 0 stands for no answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertpre.dataset.questions import Answer
from bertpre.tasks.trimming import Trims, span_of
from bertpre.vocab.offsets import Tokens, Window
from bertpre.vocab.words import word_starts


class WindowLogits(NamedTuple):
    window: Window
    context_position: int  # of the window's first context token in the sequence
    logits: np.ndarray  # [length, 2] for the start and the end, at each position of the sequence


class FoundAnswer(NamedTuple):
    start: int
    end: int
    text: str  # context[start:end], which is empty for no answer
    score: float  # the probability of its start times that of its end, within its window


def answer_positions(
    context: Tokens, answer: Answer | None, window: Window, context_position: int
) -> tuple[int, int]:
    """The answer's first and last position, or (0, 0) unless the window holds all of it."""
    covering = context.covering(answer.start, answer.end) if answer else range(0)
    if not covering or covering.start < window.start or covering.stop > window.end:
        return 0, 0
    shift = context_position - window.start
    return covering[0] + shift, covering[-1] + shift


def best_answer(
    context: Tokens,
    windows: Sequence[WindowLogits],
    max_answer_tokens: int = 30,
    no_answer_threshold: float | None = None,
    trims: Trims | None = None,
) -> FoundAnswer:
    """The span of whole words with the highest sum of start and end logits in any window.

    With a threshold, 0 as a rule, there is no answer if in every window the logits of `[CLS]`
    exceed that sum by more. Without one, only a context with no words has no answer.
    """
    may_start = word_starts(context)
    may_end = np.append(may_start[1:], True) & (context.starts < context.ends)
    best, best_sum = None, -np.inf
    null_sum, null_score = np.inf, 1.0
    for window, position, logits in windows:
        size = window.end - window.start
        own = np.concatenate([logits[:1], logits[position : position + size]], dtype=np.float64)
        normalizer = np.logaddexp.reduce(own, axis=0).sum()
        if own[0].sum() < null_sum:
            null_sum, null_score = own[0].sum(), float(np.exp(own[0].sum() - normalizer))
        if not size:
            continue
        starts = np.where(may_start[window.start : window.end], own[1:, 0], -np.inf)
        ends = np.where(may_end[window.start : window.end], own[1:, 1], -np.inf)
        ends = np.append(ends, np.full(max_answer_tokens - 1, -np.inf))
        # [start, answer length - 1]
        sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, max_answer_tokens)
        first, more = divmod(int(sums.argmax()), max_answer_tokens)
        if sums[first, more] > best_sum:
            best_sum = sums[first, more]
            first += window.start
            start, end = span_of(context, range(first, first + more + 1), trims)
            score = float(np.exp(best_sum - normalizer))
            best = FoundAnswer(start, end, context.text[start:end], score)
    declines = no_answer_threshold is not None and null_sum - best_sum > no_answer_threshold
    return FoundAnswer(0, 0, "", null_score) if best is None or declines else best

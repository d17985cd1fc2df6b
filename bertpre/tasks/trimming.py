"""Cuts a span inside its first or last token, which may hold a Korean particle or a bracket too."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bertpre.vocab.offsets import Tokens

# For tokens that no training span ended in. 은, 이, 가, 도 and 로 end too many names to be here.
_PARTICLE = re.compile(r"(?<=\w)(에서는|에서도|에서|에게|에는|으로|부터|까지|[을를는에])$")


class Trims(NamedTuple):
    """Characters to leave out, by the text of a span's first and last token. Fits in JSON."""

    first: dict[str, int]
    last: dict[str, int]


def _edge_tokens(tokens: Tokens, covering: range) -> tuple[str, str]:
    filled = [i for i in covering if tokens.starts[i] < tokens.ends[i]] or covering
    first, last = (tokens.text[tokens.starts[i] : tokens.ends[i]] for i in (filled[0], filled[-1]))
    return first, last


def _particle_length(token: str) -> int:
    match = _PARTICLE.search(token)
    return len(match[0]) if match else 0


def learn_trims(examples: Iterable[tuple[Tokens, Sequence[tuple]]]) -> Trims:
    """The usual cut for each token, from training texts and their spans, each (start, end, …)."""
    firsts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    lasts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for tokens, spans in examples:
        for start, end, *_ in spans:
            if covering := tokens.covering(start, end):
                first, last = _edge_tokens(tokens, covering)
                firsts[first][max(0, start - int(tokens.starts[covering[0]]))] += 1
                lasts[last][max(0, int(tokens.ends[covering[-1]]) - end)] += 1
    cuts_first = {token: cuts.most_common(1)[0][0] for token, cuts in firsts.items()}
    cuts_last = {token: cuts.most_common(1)[0][0] for token, cuts in lasts.items()}
    return Trims(
        {token: cut for token, cut in cuts_first.items() if cut},
        {token: cut for token, cut in cuts_last.items() if cut != _particle_length(token)},
    )


def span_of(tokens: Tokens, covering: range, trims: Trims | None) -> tuple[int, int]:
    """The characters that a run of tokens stands for. Without `trims`, all of them."""
    start, end = int(tokens.starts[covering[0]]), int(tokens.ends[covering[-1]])
    if trims is not None:
        first, last = _edge_tokens(tokens, covering)
        left, right = trims.first.get(first, 0), trims.last.get(last, _particle_length(last))
        if left + right < end - start:
            start, end = start + left, end - right
    part = tokens.text[start:end]
    start = end - len(part.lstrip())
    return start, start + len(part.strip())

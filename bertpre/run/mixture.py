"""A mixture's sources, each a record of `by_source`: in words, and their scores as one."""

import statistics
from collections.abc import Sequence

from bertpre.run.checkpoints import State
from bertpre.run.metrics import Record, counted, format_metrics

_MANY_EPOCHS = 10  # after which a text teaches little more
_FAVOURED = 1.25  # times the epochs of the whole text


def tokens_so_far(state: State, sizes: Sequence[int]) -> list[int]:
    """Of sources of these sizes. A run that has not counted them has read them evenly."""
    return state.source_tokens or [state.tokens * size // sum(sizes) for size in sizes]


def describe_sources(names: Sequence[str], sources: Sequence[Record]) -> list[str]:
    lines = []
    for name, source in zip(names, sources, strict=False):
        loss = format_metrics({k: v for k, v in source.items() if k.endswith("loss")})
        lines.append(
            f"  {name}: weight {source['weight']:.1%}, {source['tokens']:,} tokens, "
            f"{counted(source['epoch'], 'epoch')}{loss and f', held-out {loss}'}"
        )
    return lines


def repeated_sources(names: Sequence[str], sources: Sequence[Record], epochs: float) -> list[str]:
    """A warning for each that its weight has repeated too often. `epochs` are of the whole text."""
    return [
        f"{name} is repeated {source['epoch']:,.0f} times in this run, so the model may learn it "
        "by heart. Lower its share in --input_weights, or give it more text."
        for name, source in zip(names, sources, strict=False)
        if source["weight"] and source["epoch"] > max(_MANY_EPOCHS, _FAVOURED * epochs)
    ]


def weighted_mean(scores: Sequence[Record], weights: Sequence[float]) -> Record:
    """Of each score, over the sources that have it. Empty if no source with a weight has any."""
    counting = [(own, weight) for own, weight in zip(scores, weights, strict=True) if weight]
    means = {}
    for name in dict.fromkeys(name for own, _ in counting for name in own):
        known = [(own[name], weight) for own, weight in counting if own.get(name) is not None]
        means[name] = statistics.fmean(*zip(*known, strict=True)) if known else None
    return means

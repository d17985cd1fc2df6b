"""Runs a model over many sequences, in the back end that ends soonest."""

import collections
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from scipy import special

from bertpre.dataset.batches import PretrainingBatch
from bertpre.dataset.sequences import Encoding, Sequences, batches_by_length
from bertpre.errors import UserError
from bertpre.models.architecture import Architecture, ScoringOps, Shapes, Weights
from bertpre.models.heads import Head, pretraining_counts, pretraining_sums
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretrained import PretrainedModel

_BATCH_TOKENS, _FEWEST_ROWS = 4096, 4
# NumPy's products are as fast as TensorFlow's, but the rest of its work has only one core. This
# is what it loses by that, and what TensorFlow takes to start, as measured on 2 cores.
_NUMPY_SECONDS_AN_ACTIVATION = 5e-9
_IMPORTING_SECONDS, _TRACING_SECONDS = 3.0, 0.6

Forward = Callable[[Any], Any]  # from a batch to its outputs, both in NumPy
# Gives that function for a job of so many tokens, in sequences of about this length.
ForwardFor = Callable[[float, int], Forward]


def by_size_of_work(
    function: Callable[[Any, Any], Any],
    model: Architecture,
    shapes: Shapes,
    weights: Weights,
    start_tensorflow: Callable[[], object] | None = None,
    compiled: bool = False,
    logits: float = 0,
) -> ForwardFor:
    """`function(ops, batch)` in NumPy, unless TensorFlow would make up for its start.

    `start_tensorflow` is called before it is imported. `logits` are those of one token.
    """

    @functools.cache
    def in_tensorflow() -> Forward:
        if start_tensorflow:
            start_tensorflow()
        from bertpre.models.tensorflow_ops import Network

        return Network.of(shapes, weights).function(function, compiled)

    def forward_for(tokens: float, length: int) -> Forward:
        start = _TRACING_SECONDS + _IMPORTING_SECONDS * ("tensorflow" not in sys.modules)
        lost = tokens * (model.activations(length) + logits) * _NUMPY_SECONDS_AN_ACTIVATION
        return in_tensorflow() if lost > start else functools.partial(function, NumpyOps(weights))

    return forward_for


def head_by_size(
    head: Head,
    model: Architecture,
    weights: Weights,
    start_tensorflow: Callable[[], object] | None = None,
) -> ForwardFor:
    """The same for a head, whose batches are `Tokens`."""
    return by_size_of_work(
        lambda ops, tokens: head(ops, model, tokens),
        model,
        head.shapes(model),
        weights,
        start_tensorflow,
    )


class Runner:
    def __init__(
        self,
        forward_for: ForwardFor,
        encoding: Encoding,
        batch_size: int = _BATCH_TOKENS,
        name: str = "",
    ) -> None:
        """Given the model's `name`, it refuses outputs that are not finite."""
        self.encoding, self._batch_size, self._name = encoding, batch_size, name
        self._forward_for = forward_for
        self.parts = 1.0  # the whole job is so many calls like the next one
        self.report: Callable[[float], None] | None = None  # gets the fraction of a call done

    @classmethod
    def of(
        cls,
        pretrained: PretrainedModel,
        head: Head,
        length: int,
        start_tensorflow: Callable[[], object] | None = None,
    ) -> Self:
        weights = pretrained.weights_for(head.shapes(pretrained.architecture))
        forward_for = head_by_size(head, pretrained.architecture, weights, start_tensorflow)
        return cls(forward_for, Encoding(pretrained.tokenizer, length), name=pretrained.name)

    def _rows_at(self, length: Any) -> Any:
        return np.clip(_BATCH_TOKENS // length, _FEWEST_ROWS, self._batch_size)

    def _batches(self, sequences: Sequences) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        lengths, done = sequences.lengths, 0
        usual_length = int(np.average(lengths, weights=lengths))
        forward = self._forward_for(self.parts * lengths.sum(), usual_length)
        for indexes in batches_by_length(np.arange(len(lengths)), lengths, self._rows_at):
            length = int(lengths[indexes[-1]])
            # oneDNN keeps megabytes for each shape, so a large job's batches are filled up.
            filled = np.resize(indexes, self._rows_at(length)) if self.parts > 1 else indexes
            outputs = forward(sequences.inputs(filled, length))[: len(indexes)]
            if self._name and not np.isfinite(outputs).all():
                raise UserError(
                    f"{self._name} gives numbers that are not finite, so its weights are damaged. "
                    "Restore them, or export the run again."
                )
            yield indexes, outputs
            done += len(indexes)
            if self.report:
                self.report(done / len(lengths))

    def __call__(self, sequences: Sequences) -> np.ndarray:
        """[sequences, ...] in order."""
        indexes, outputs = map(np.concatenate, zip(*self._batches(sequences), strict=True))
        return outputs[np.argsort(indexes)]

    def by_token(self, sequences: Sequences) -> list[np.ndarray]:
        """[length, ...] for each sequence, without padding."""
        found = {i: x for batch in self._batches(sequences) for i, x in zip(*batch, strict=True)}
        return [found[i][:length] for i, length in enumerate(sequences.lengths)]


def mean_metrics(measured: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> dict[str, Any]:
    """From each batch's sums and counts. A metric with no targets is None."""
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for sums, counts in measured:
        for name, value in sums.items():
            totals[name] += [value, counts[name]]
    return {name: float(x / count) if count else None for name, (x, count) in totals.items()}


def token_probabilities(pretrained: PretrainedModel, states: np.ndarray) -> np.ndarray:
    """[..., tokens] From the states that `MaskedLmHead` gives."""
    model, ops = pretrained.architecture, NumpyOps(pretrained.weights)
    logits = ops.decode(model.token_table, model.output_bias, states)
    return special.softmax(logits, axis=-1)[..., : len(pretrained.tokenizer)]


def measure_pretraining(model: Architecture) -> Callable[[ScoringOps, PretrainingBatch], Any]:
    """Gives what `mean_metrics` takes."""
    return lambda ops, batch: (pretraining_sums(ops, model, batch), pretraining_counts(ops, batch))

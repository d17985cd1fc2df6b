"""Runs a model over many sequences, in the back end that ends soonest."""

import collections
import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy import special

from bertpre.config.resolve import batch_tokens
from bertpre.dataset.batches import PretrainingBatch
from bertpre.dataset.sequences import Encoding, Sequences, batches_by_length, power_of_two
from bertpre.errors import UserError
from bertpre.models.architecture import Architecture, ScoringOps, Shapes, Weights
from bertpre.models.heads import Head, pretraining_counts, pretraining_sums
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretrained import PretrainedModel
from bertpre.progress import Progress
from bertpre.run.timer import now

if TYPE_CHECKING:
    from bertpre.models.tensorflow_ops import Network

# NumPy's products are as fast as TensorFlow's, but the rest of its work has only one core. This
# is what it loses by that, and what TensorFlow takes to start, as measured on 2 cores.
_NUMPY_SECONDS_AN_ACTIVATION = 5e-9
_IMPORTING_SECONDS, _TRACING_SECONDS = 3.0, 0.6
# Estimates for a GPU: the passes over memory that fusing saves, and compiling one shape, which
# takes a CPU about as long.
_UNFUSED_SECONDS_AN_ACTIVATION, _COMPILING_SECONDS_A_LAYER = 2e-11, 1.5
_BATCHES_IN_FLIGHT = 32
_SHORTEST_SHAPE = 32
_AT_FIRST, _AT_ONCE = 32, 4096  # texts; the first show how fast the work is
T = TypeVar("T")


class Placement(NamedTuple):
    """Where TensorFlow runs a model."""

    # Called before TensorFlow is imported. It gives whether to use a GPU, and the precision.
    start: Callable[[], tuple[bool, str]]
    insists: bool = False  # on TensorFlow, however short the job


class Forward(NamedTuple):
    """From a batch in NumPy to its outputs, which a GPU may still be working on."""

    run: Callable[[Any], Any]
    on_gpu: bool = False
    precision: str = "float32"
    compiled: Callable[[Any], Any] | None = None  # the same, where compiling each shape can pay
    tokens_to_repay: float = math.inf  # the compiling of one shape
    # Any other that would end sooner with so many tokens, in sequences of about this length.
    sooner: Callable[[float, int], "Forward | None"] = lambda tokens, length: None

    @classmethod
    def of(
        cls,
        network: "Network",
        function: Callable[[Any, Any], Any],
        model: Architecture,
        on_gpu: bool,
        has_one_shape: bool = False,
    ) -> Self:
        """`function(ops, batch)` in TensorFlow. Batches of many shapes must be `Tokens`."""
        run = _on_device(on_gpu)(network.function(function, has_one_shape, waits=False))
        if not on_gpu:  # padding to few shapes would cost a CPU more than fusing saves
            return cls(run, on_gpu, network.precision)
        compiled = _on_device(on_gpu)(network.function(function, compiled=True, waits=False))
        saved = model.activations(0) * _UNFUSED_SECONDS_AN_ACTIVATION
        tokens = model.num_hidden_layers * _COMPILING_SECONDS_A_LAYER / saved
        return cls(run, on_gpu, network.precision, compiled, tokens)


@contextlib.contextmanager
def _on_device(on_gpu: bool) -> Iterator[None]:
    import tensorflow as tf

    avoids_gpu = not on_gpu and tf.config.get_visible_devices("GPU")
    try:
        with tf.device("CPU:0") if avoids_gpu else contextlib.nullcontext():
            yield
    except tf.errors.ResourceExhaustedError:
        fix = "Free some of it, or give --device=cpu" if on_gpu else "Free some of it"
        raise UserError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory. {fix}, or a lower "
            "--max_seq_length."
        ) from None


def by_size_of_work(
    function: Callable[[Any, Any], Any],
    model: Architecture,
    shapes: Shapes,
    weights: Weights,
    placement: Placement,
    has_one_shape: bool = False,
    logits: float = 0,
) -> Forward:
    """`function(ops, batch)` in NumPy, unless TensorFlow would make up for its start.

    `logits` are those of one token.
    """

    @functools.cache
    def in_tensorflow() -> Forward:
        on_gpu, precision = placement.start()
        from bertpre.models.tensorflow_ops import Network

        with _on_device(on_gpu):
            network = Network.of(shapes, weights, precision)
        return Forward.of(network, function, model, on_gpu, has_one_shape)

    def sooner(tokens: float, length: int) -> Forward | None:
        start = _TRACING_SECONDS + _IMPORTING_SECONDS * ("tensorflow" not in sys.modules)
        start += has_one_shape * model.num_hidden_layers * _COMPILING_SECONDS_A_LAYER
        scores = 2 * model.num_attention_heads * sum(model.keys_seen(length))
        lost = tokens * (model.activations(0) + scores + logits) * _NUMPY_SECONDS_AN_ACTIVATION
        return in_tensorflow() if placement.insists or lost > start else None

    return Forward(functools.partial(function, NumpyOps(weights)), sooner=sooner)


def head_by_size(
    head: Head, model: Architecture, weights: Weights, placement: Placement
) -> Forward:
    """The same for a head, whose batches are `Tokens`."""
    return by_size_of_work(
        lambda ops, tokens: head(ops, model, tokens), model, head.shapes(model), weights, placement
    )


def _ahead(results: Iterable[Any], count: int = _BATCHES_IN_FLIGHT) -> Iterator[Any]:
    """Starts so many at a time. Reading any result waits for all that a GPU has been given."""
    results = iter(results)
    while started := list(itertools.islice(results, count)):
        yield from started


class Runner:
    def __init__(
        self, forward: Forward, encoding: Encoding, most_rows: int | None = None, name: str = ""
    ) -> None:
        """Given the model's `name`, it refuses outputs that are not finite.

        `most_rows` is --eval_batch_size.
        """
        self.encoding, self.most_rows, self._name = encoding, most_rows, name
        self._forward = forward
        self._compiled_lengths: set[int] = set()
        self.parts = 1.0  # the whole job is so many calls like the next one
        self.report: Callable[[float], None] | None = None  # gets the fraction of a call done

    @classmethod
    def of(cls, pretrained: PretrainedModel, head: Head, length: int, placement: Placement) -> Self:
        weights = pretrained.weights_for(head.shapes(pretrained.architecture))
        forward = head_by_size(head, pretrained.architecture, weights, placement)
        return cls(forward, Encoding(pretrained.tokenizer, length), name=pretrained.name)

    def _started(self, forward: Forward, sequences: Sequences) -> Iterator[tuple[np.ndarray, Any]]:
        """Each batch's indexes and outputs. No sequence is padded past the next power of two."""
        lengths, tokens = sequences.lengths, batch_tokens(forward.on_gpu)
        tops = power_of_two(lengths).clip(min=_SHORTEST_SHAPE)

        def rows_at(length: Any) -> Any:
            return np.clip(tokens // length, 1, self.most_rows)

        for top in np.unique(tops).tolist():
            own, step = np.flatnonzero(tops == top), 1
            found = lengths[own].sum()
            if found >= tokens and self.parts * found > forward.tokens_to_repay:
                self._compiled_lengths.add(top)
            compiled = forward.compiled if top in self._compiled_lengths else None
            if compiled:
                step = top
            elif self.parts > 1:  # oneDNN keeps megabytes for each shape, so a large job has fewer
                step = max(1, top // 64)
            rounded = np.minimum(lengths + -lengths % step, self.encoding.length)
            padded = np.maximum(lengths, rounded)
            for indexes in batches_by_length(own, padded, rows_at):
                length, rows = int(padded[indexes[-1]]), len(indexes)
                if compiled or self.parts > 1:
                    rows = min(rows_at(length), tokens if compiled else power_of_two(rows))
                batch = sequences.inputs(np.resize(indexes, rows), length)
                yield indexes, (compiled or forward.run)(batch)

    def _batches(self, sequences: Sequences) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        lengths, done, total = sequences.lengths, 0, sequences.lengths.sum()
        usual = int(np.average(lengths, weights=lengths))
        forward = self._forward.sooner(self.parts * total, usual) or self._forward
        started = self._started(forward, sequences)
        for indexes, pending in _ahead(started) if forward.on_gpu else started:
            outputs = np.asarray(pending)[: len(indexes)]
            if self._name and not np.isfinite(outputs).all():
                cause = "Its weights are damaged. Restore them, or export the run again."
                if forward.precision == "float16":
                    cause = "They may be too large for float16. Give --precision=float32."
                raise UserError(f"{self._name} gives numbers that are not finite. {cause}")
            yield indexes, outputs
            done += lengths[indexes].sum()
            if self.report:
                self.report(done / total)

    def __call__(self, sequences: Sequences) -> np.ndarray:
        """[sequences, ...] in order."""
        indexes, outputs = map(np.concatenate, zip(*self._batches(sequences), strict=True))
        return outputs[np.argsort(indexes)]

    def by_token(self, sequences: Sequences) -> list[np.ndarray]:
        """[length, ...] for each sequence, without padding."""
        found = {i: x for batch in self._batches(sequences) for i, x in zip(*batch, strict=True)}
        return [found[i][:length] for i, length in enumerate(sequences.lengths)]


def in_time(
    work: Callable[[range], T], total: int, deadline: float, label: str, spared: int = 0
) -> list[T]:
    """Works through so many texts in parts, until `deadline` leaves time for only `spared` more."""
    found, done, started = list[T](), 0, now()
    count = _AT_ONCE if math.isinf(deadline) else _AT_FIRST
    with Progress(label) as progress:
        while done < total and count > 0:
            found.append(work(range(done, done := min(total, done + count))))
            progress.update(done / total)
            possible = (deadline - now()) * done / max(1e-9, now() - started)
            count = int(min(_AT_ONCE, 4 * count, possible - spared))
    return found


def mean_metrics(measured: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> dict[str, Any]:
    """From each batch's sums and counts. A metric with no targets is None."""
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for sums, counts in _ahead(measured):
        for name, value in sums.items():
            totals[name] += [float(value), float(counts[name])]
    return {name: float(x / count) if count else None for name, (x, count) in totals.items()}


def token_probabilities(pretrained: PretrainedModel, states: np.ndarray) -> np.ndarray:
    """[..., tokens] From the states that `MaskedLmHead` gives."""
    model, ops = pretrained.architecture, NumpyOps(pretrained.weights)
    logits = ops.decode(model.token_table, model.output_bias, states)
    return special.softmax(logits, axis=-1)[..., : len(pretrained.tokenizer)]


def measure_pretraining(model: Architecture) -> Callable[[ScoringOps, PretrainingBatch], Any]:
    """Gives what `mean_metrics` takes."""
    return lambda ops, batch: (pretraining_sums(ops, model, batch), pretraining_counts(ops, batch))

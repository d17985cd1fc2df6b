"""Runs a model over many sequences, in batches that hold little padding."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from bertpre.dataset.sequences import Encoding, Inputs, Sequences
from bertpre.errors import UserError
from bertpre.model.encoder import Tokens

_BATCH_TOKENS = 4096


class Runner:
    def __init__(
        self,
        forward: Callable[[Tokens], tf.Tensor],
        encoding: Encoding,
        batch_size: int = _BATCH_TOKENS,
        name: str = "",
    ) -> None:
        """Given the model's `name`, it refuses outputs that are not finite."""
        self.encoding, self._batch_size, self._name = encoding, batch_size, name
        spec = Tokens(*[tf.TensorSpec([None, None], tf.int32)] * 4)  # one graph for every length
        self._function = tf.function(forward, input_signature=[spec], autograph=False)
        self._report: Callable[[float], None] | None = None

    @contextlib.contextmanager
    def reporting(self, report: Callable[[float], None]) -> Iterator[None]:
        """After each batch, `report` gets the fraction of that call's sequences that is done."""
        self._report = report
        try:
            yield
        finally:
            self._report = None

    def _run(self, inputs: Inputs) -> np.ndarray:
        return self._function(Tokens(*inputs)).numpy()

    def _batches(self, sequences: Sequences) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        order, done = np.argsort(-sequences.lengths, kind="stable"), 0
        while done < len(order):
            length = int(sequences.lengths[order[done]])
            size = min(self._batch_size, max(4, _BATCH_TOKENS // length))
            indexes = order[done : done + size]
            # oneDNN keeps megabytes for each shape, so a last batch is filled up with repeats.
            filled = np.resize(indexes, size) if done else indexes
            outputs = self._run(sequences.inputs(filled, length))[: len(indexes)]
            if self._name and not np.isfinite(outputs).all():
                raise UserError(
                    f"{self._name} gives numbers that are not finite, so its weights are damaged. "
                    "Restore them, or export the run again."
                )
            yield indexes, outputs
            done += len(indexes)
            if self._report:
                self._report(done / len(order))

    def __call__(self, sequences: Sequences) -> np.ndarray:
        """[sequences, ...] in order."""
        indexes, outputs = map(np.concatenate, zip(*self._batches(sequences), strict=True))
        return outputs[np.argsort(indexes)]

    def by_token(self, sequences: Sequences) -> list[np.ndarray]:
        """[length, ...] for each sequence, without padding."""
        found = {i: x for batch in self._batches(sequences) for i, x in zip(*batch, strict=True)}
        return [found[i][:length] for i, length in enumerate(sequences.lengths)]
